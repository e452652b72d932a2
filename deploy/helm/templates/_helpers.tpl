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

{{/* It takes (list $ VARIABLE KEY). */}}
{{- define "tokenport.secretVariable" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ (first .).Values.secrets.existing | default (printf "%s-secrets" (include "tokenport.name" (first .))) }}
      key: {{ last . }}
{{- end }}
