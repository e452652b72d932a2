{{- $tier := .Values.gateway }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $tier.tlsSecret) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tokenport.metadata" (list $ "gateway") | nindent 2 }}
spec:
  {{- if not $tier.autoscaling.enabled }}
  replicas: {{ $tier.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxSurge: 25%, maxUnavailable: 0 }
  # A gateway is ready only once a model server is.
  progressDeadlineSeconds: {{ add .Values.modelServer.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "tokenport.selector" (list $ "gateway") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenport.selector" (list $ "gateway") | nindent 8 }}
      annotations:
        checksum/secrets: {{ toJson .Values.secrets | sha256sum | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/scheme: {{ lower $scheme }}
        {{- with $tier.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "tokenport.pod" (list $ $tier "gateway") | nindent 6 }}
      containers:
        - name: gateway
          image: {{ quote $tier.image }}
          args:
            {{- if .Values.mesh }}
            - --mesh
            - --backend={{ include "tokenport.name" $ }}-model-server.{{ .Release.Namespace }}.svc:50051
            {{- else }}
            - --backend={{ include "tokenport.name" $ }}-model-server-headless.{{ .Release.Namespace }}.svc:50051
            {{- end }}
            - --grace-period={{ .Values.gracePeriod }}
            {{- if .Values.mutualTlsSecret }}
            - --backend-ca=/tls/grpc/ca.crt
            - --backend-cert=/tls/grpc/tls.crt
            - --backend-cert-key=/tls/grpc/tls.key
            {{- end }}
            {{- if $tier.tlsSecret }}
            - --tls-cert=/tls/http/tls.crt
            - --tls-key=/tls/http/tls.key
            {{- end }}
            {{- if $tier.keyFileSecret }}
            - --api-key-file=/keys/keys.txt
            {{- end }}
            {{- range $tier.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - { name: TOKENPORT_LOG_FORMAT, value: {{ quote .Values.logFormat }} }
            {{- include "tokenport.secretVariable" (list $ "TOKENPORT_API_KEY" (include "tokenport.apiKeys" $) "apiKeys") | nindent 12 }}
            {{- include "tokenport.secretVariable" (list $ "TOKENPORT_BACKEND_KEY" (include "tokenport.backendKey" $) "backendKey") | nindent 12 }}
            {{- with $tier.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /live, port: http, scheme: {{ $scheme }} }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /health, port: http, scheme: {{ $scheme }} }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /live, port: http, scheme: {{ $scheme }} }
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $tier.resources }}
          {{- include "tokenport.container" $ | nindent 10 }}
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.mutualTlsSecret }}
            - { name: grpc-tls, mountPath: /tls/grpc, readOnly: true }
            {{- end }}
            {{- if $tier.tlsSecret }}
            - { name: http-tls, mountPath: /tls/http, readOnly: true }
            {{- end }}
            {{- if $tier.keyFileSecret }}
            - { name: keys, mountPath: /keys, readOnly: true }
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- with .Values.mutualTlsSecret }}
        - { name: grpc-tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- with $tier.keyFileSecret }}
        - { name: keys, secret: { secretName: {{ quote . }} } }
        {{- end }}
        {{- with $tier.tlsSecret }}
        - { name: http-tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
