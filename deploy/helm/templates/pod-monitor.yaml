{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "tokenport.name" $ }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tokenport
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  podMetricsEndpoints:
    - port: http-metrics
    - port: http
      {{- if .Values.gateway.tlsSecret }}
      scheme: https
      tlsConfig: { insecureSkipVerify: true } # a certificate names no pod's address, and no secret is sent
      {{- end }}
{{- end }}
