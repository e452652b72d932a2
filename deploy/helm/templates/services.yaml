apiVersion: v1
kind: Service
metadata: {{- include "tokenport.metadata" (list $ "gateway") | nindent 2 }}
  annotations: {{ toJson .Values.gateway.service.annotations }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector: {{- include "tokenport.selector" (list $ "gateway") | nindent 4 }}
  ports:
    - name: {{ ternary "http" "https" (empty .Values.gateway.tlsSecret) }}
      port: {{ .Values.gateway.service.port }}
      targetPort: http
---
# An address for each replica. Gateways watch health themselves, which is quicker than DNS.
apiVersion: v1
kind: Service
metadata: {{- include "tokenport.metadata" (list $ "model-server-headless") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tokenport.selector" (list $ "model-server") | nindent 4 }}
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
---
# One address for all, for a service mesh.
apiVersion: v1
kind: Service
metadata: {{- include "tokenport.metadata" (list $ "model-server") | nindent 2 }}
spec:
  type: ClusterIP
  selector: {{- include "tokenport.selector" (list $ "model-server") | nindent 4 }}
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: {{ ternary "grpc" "tls" (empty .Values.mutualTlsSecret) }} }
