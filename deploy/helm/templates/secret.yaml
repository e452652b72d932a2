{{- if not .Values.secrets.existing }}
apiVersion: v1
kind: Secret
metadata: {{- include "tokenport.metadata" (list $ "secrets") | nindent 2 }}
data:
  hubToken: {{ .Values.secrets.hubToken | toString | b64enc | quote }}
  apiKeys: {{ include "tokenport.apiKeys" $ | b64enc | quote }}
  backendKey: {{ include "tokenport.backendKey" $ | b64enc | quote }}
{{- end }}
