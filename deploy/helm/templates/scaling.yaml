{{- range $component, $tier := dict "gateway" .Values.gateway "model-server" .Values.modelServer }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tokenport.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tokenport.selector" (list $ $component) | nindent 6 }}
{{- if $tier.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tokenport.metadata" (list $ $component) | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "tokenport.name" $ }}-{{ $component }}
  minReplicas: {{ $tier.replicas }}
  maxReplicas: {{ max $tier.replicas $tier.autoscaling.maxReplicas }}
  metrics:
    {{- if eq $component "gateway" }}
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: {{ $tier.autoscaling.cpuPercent }} }
    {{- else }}
    - type: Pods
      pods:
        metric: { name: tokenport_waiting_requests }
        target: { type: AverageValue, averageValue: {{ quote $tier.autoscaling.queueDepth }} }
  # The queue is empty whenever there are enough replicas, so it cannot say how many are spare. They go one by one.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - { type: Pods, value: 1, periodSeconds: 300 }
    {{- end }}
{{- end }}
{{- end }}
