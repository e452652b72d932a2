{{/* Leaves room for the longest suffix, -model-server-headless, in a name of 63 characters. */}}
{{- define "tokenport.name" -}}
{{ ternary .Release.Name (printf "%s-tokenport" .Release.Name) (contains "tokenport" .Release.Name) | trunc 41 | trimSuffix "-" }}
{{- end }}

{{/* The templates below take (list $ COMPONENT). */}}
{{- define "tokenport.selector" -}}
app.kubernetes.io/name: tokenport
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "tokenport.metadata" -}}
name: {{ include "tokenport.name" (first .) }}-{{ last . }}
labels:
  {{- include "tokenport.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* What the pods of both tiers have in common. It takes (list $ TIER_VALUES COMPONENT). */}}
{{- define "tokenport.pod" -}}
{{- $root := first . }}{{ $tier := index . 1 -}}
# A Service named tokenport would otherwise set TOKENPORT_PORT to a URL.
enableServiceLinks: false
automountServiceAccountToken: false
terminationGracePeriodSeconds: {{ add $root.Values.gracePeriod 15 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "tokenport.selector" (list $root (last .)) | nindent 8 }}
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
nodeSelector: {{ toJson $tier.nodeSelector }}
tolerations: {{ toJson $tier.tolerations }}
affinity: {{ toJson $tier.affinity }}
{{- end }}

{{- define "tokenport.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
# A draining server refuses new requests at once, so the signal waits until Services have dropped the pod.
lifecycle:
  preStop:
    exec: { command: [sleep, "5"] }
{{- end }}

{{/* It takes (list $ VARIABLE VALUE KEY). With no value there is no variable, since an empty key stops a server. */}}
{{- define "tokenport.secretVariable" -}}
{{- if or (first .).Values.secrets.existing (index . 2) -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ (first .).Values.secrets.existing | default (printf "%s-secrets" (include "tokenport.name" (first .))) }}
      key: {{ last . }}
{{- end }}
{{- end }}

{{/* Callers' keys, with spaces between them. Only an empty list means none. */}}
{{- define "tokenport.apiKeys" -}}
{{- $keys := .Values.secrets.apiKeys }}
{{- range ternary $keys (list $keys) (kindIs "slice" $keys) }}
{{- if or (kindIs "invalid" .) (kindIs "float64" .) (not (trim (toString .))) }}
{{- fail "secrets.apiKeys has a key that is empty, or a number that needs quotes. For no keys, give []." }}
{{- end }}
{{- end }}
{{- join " " $keys }}
{{- end }}

{{/* Keys at the gateway are worth nothing if the model servers take anyone, so they then get one too. */}}
{{- define "tokenport.backendKey" -}}
{{- $keys := include "tokenport.apiKeys" . }}
{{- if .Values.secrets.backendKey }}
{{- .Values.secrets.backendKey }}
{{- else if .Values.mutualTlsSecret }}
{{- else if $keys }}
{{- printf "backend %s/%s %s" .Release.Namespace .Release.Name $keys | sha256sum }}
{{- else if and (not .Values.secrets.existing) (or .Values.gateway.keyFileSecret (regexMatch "--api-key|TOKENPORT_API_KEY" (toJson .Values.gateway))) }}
{{- if not (regexMatch "--api-key|TOKENPORT_API_KEY|--tls-client-ca" (toJson .Values.modelServer)) }}
{{- fail "The gateway has keys, but the model servers would take anyone. Set secrets.backendKey." }}
{{- end }}
{{- end }}
{{- end }}

{{/* The whole cores that a model server with no CPU limit asks for. It takes the container's resources. */}}
{{- define "tokenport.threads" -}}
{{- $cpu := (.requests).cpu | default 2 | toString }}
{{- trimSuffix "m" $cpu | float64 | mulf (ternary 0.001 1.0 (hasSuffix "m" $cpu)) | int | max 1 }}
{{- end }}
