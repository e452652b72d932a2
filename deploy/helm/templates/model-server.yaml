{{- $tier := .Values.modelServer }}
{{- $gpus := int $tier.gpus }}
{{- $resources := deepCopy $tier.resources }}
{{- if $gpus }}{{ $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $gpus)) }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tokenport.metadata" (list $ "model-server") | nindent 2 }}
spec:
  {{- if not $tier.autoscaling.enabled }}
  replicas: {{ $tier.replicas }}
  {{- end }}
  # An old pod goes before its successor comes, so a rollout needs no spare GPU.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  progressDeadlineSeconds: {{ add $tier.startupSeconds 600 }}
  selector:
    matchLabels: {{- include "tokenport.selector" (list $ "model-server") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tokenport.selector" (list $ "model-server") | nindent 8 }}
      annotations:
        checksum/secrets: {{ toJson (omit .Values.secrets "apiKeys") | sha256sum | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9400"
        {{- with $tier.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "tokenport.pod" (list $ $tier "model-server") | nindent 6 }}
      {{- with $tier.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      containers:
        - name: model-server
          image: {{ ternary $tier.gpuImage $tier.image (gt $gpus 0) | quote }}
          args:
            {{- with $tier.model }}
            - {{ quote . }}
            {{- end }}
            - --health-port=50052
            - --metrics-port=9400
            - --grace-period={{ .Values.gracePeriod }}
            - --log-format={{ .Values.logFormat }}
            {{- if $gpus }}
            - --device=cuda
            - --tensor-parallel={{ $gpus }}
            {{- end }}
            {{- if .Values.mutualTlsSecret }}
            - --tls-client-ca=/tls/grpc/ca.crt
            - --tls-cert=/tls/grpc/tls.crt
            - --tls-key=/tls/grpc/tls.key
            {{- end }}
            {{- range $tier.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "tokenport.secretVariable" (list $ "HF_TOKEN" "hubToken") | nindent 12 }}
            {{- include "tokenport.secretVariable" (list $ "TOKENPORT_API_KEY" "backendKey") | nindent 12 }}
            {{- with $tier.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: grpc-health, containerPort: 50052 }
            - { name: http-metrics, containerPort: 9400 }
          # The kubelet has no certificate, so it asks the plain health port.
          startupProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $tier.startupSeconds 4) 5 }}
          readinessProbe:
            grpc: { port: 50052 }
            periodSeconds: 5
            timeoutSeconds: 5
          # The server restarts a failed engine by itself, and is alive meanwhile.
          livenessProbe:
            grpc: { port: 50052, service: liveness }
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $resources }}
          {{- include "tokenport.container" $ | nindent 10 }}
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            {{- if .Values.mutualTlsSecret }}
            - { name: grpc-tls, mountPath: /tls/grpc, readOnly: true }
            {{- end }}
      volumes:
        - name: cache
          {{- if $tier.cache.enabled }}
          persistentVolumeClaim:
            claimName: {{ $tier.cache.existingClaim | default (printf "%s-cache" (include "tokenport.name" $)) }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: {{ $tier.sharedMemory }} } }
        - { name: tmp, emptyDir: {} }
        {{- with .Values.mutualTlsSecret }}
        - { name: grpc-tls, secret: { secretName: {{ quote . }} } }
        {{- end }}
