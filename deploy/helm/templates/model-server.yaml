{{- $tier := .Values.modelServer }}
{{- $gpus := int $tier.gpus }}
{{- $image := ternary $tier.gpuImage $tier.image (gt $gpus 0) | quote }}
{{- $resources := deepCopy ($tier.resources | default dict) }}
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
        checksum/secrets: {{ list (omit .Values.secrets "apiKeys") (include "tokenport.backendKey" $) | toJson | sha256sum | quote }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "9400"
        {{- with $tier.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "tokenport.pod" (list $ $tier "model-server") | nindent 6 }}
      {{- with $tier.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- if and $tier.cache.enabled $tier.cache.chown (or $tier.cache.existingClaim (eq $tier.cache.accessMode "ReadWriteMany")) }}
      # fsGroup does not apply to most shared volumes, so a new one belongs to root. One that refuses may be writable anyway.
      initContainers:
        - name: own-cache
          image: {{ $image }}
          command: [sh, -c, "find /cache -maxdepth 0 -user 0 -exec chown 10001:10001 {} + || true"]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN] }
          resources:
            limits: { cpu: 100m, memory: 64Mi }
          volumeMounts:
            - { name: cache, mountPath: /cache }
      {{- end }}
      containers:
        - name: model-server
          image: {{ $image }}
          args:
            {{- with $tier.model }}
            - {{ quote . }}
            {{- end }}
            - --health-port=50052
            - --metrics-port=9400
            - --grace-period={{ .Values.gracePeriod }}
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
            - { name: TOKENPORT_LOG_FORMAT, value: {{ quote .Values.logFormat }} }
            {{- if not ($resources.limits).cpu }}
            # With no limit to go by, each pool would start a thread for each core of the node.
            {{- range $name := list "TOKENPORT_THREADS" "OMP_NUM_THREADS" "RAYON_NUM_THREADS" }}
            {{- if not (regexMatch (printf "%q|llama[-_]url|LLAMA_URL" $name) (toJson (list $tier.env $tier.args))) }}
            - { name: {{ $name }}, value: {{ include "tokenport.threads" $resources | quote }} }
            {{- end }}
            {{- end }}
            {{- end }}
            {{- include "tokenport.secretVariable" (list $ "HF_TOKEN" .Values.secrets.hubToken "hubToken") | nindent 12 }}
            {{- include "tokenport.secretVariable" (list $ "TOKENPORT_API_KEY" (include "tokenport.backendKey" $) "backendKey") | nindent 12 }}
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
