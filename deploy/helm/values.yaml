# No images are published: build them from deploy/*.Dockerfile, push them, and name them below.
imagePullSecrets: []

# Seconds that open requests get to finish when a pod is stopped. A model server's then move to another replica.
gracePeriod: 25
logFormat: json

# With a service mesh, gateways dial the ClusterIP Service and the mesh picks the replica.
# Without one, they follow the headless Service and keep each conversation on the replica that has its prefix.
mesh: false

secrets:
  hubToken: "" # for gated and private models
  apiKeys: [] # what callers of the gateway must show
  # What gateways show model servers. With apiKeys and no mutual TLS, the default is a digest of apiKeys, so changing
  # those then restarts the model servers too.
  backendKey: ""
  # Instead of those three: a Secret with all of the keys hubToken, apiKeys (separated by spaces) and backendKey.
  # Only hubToken may be empty. A missing or empty key stops the pods, so that a slip cannot leave a tier open.
  existing: ""

# For mutual TLS between the tiers: a Secret with tls.crt, tls.key and ca.crt. Both tiers show the certificate, so it
# must allow server and client use, and name the Service that gateways dial, as NAME.NAMESPACE.svc.
mutualTlsSecret: ""

# Pods have prometheus.io annotations. This adds a PodMonitor, for the Prometheus operator.
podMonitor:
  enabled: false
  labels: {}

gateway:
  image: tokenport-gateway:0.1.0
  replicas: 2 # the fewest, with autoscaling
  autoscaling:
    enabled: true
    maxReplicas: 10
    cpuPercent: 60
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  # A Secret whose keys.txt is a key file, with names and limits. Its changes need no restart.
  keyFileSecret: ""
  tlsSecret: "" # for HTTPS: a Secret with tls.crt and tls.key
  args: [] # more flags for `tokenport gateway`
  env: []
  resources:
    requests: { cpu: "1", memory: 256Mi }
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

modelServer:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  gpus: 0 # for each replica; several shard the model
  image: tokenport-model-server:0.1.0
  gpuImage: tokenport-model-server:0.1.0-gpu
  replicas: 2 # the fewest, with autoscaling
  autoscaling:
    enabled: true
    maxReplicas: 4
    # The mean of tokenport_waiting_requests to aim for. The cluster needs an adapter that serves it as a pod metric;
    # without one, the tier stays at `replicas`.
    queueDepth: 8
  startupSeconds: 1800 # a first start downloads the model and compiles the kernels
  sharedMemory: 2Gi
  # Models and compiled kernels. All replicas share the claim, and it outlives the release.
  cache:
    enabled: true # or else each pod downloads and compiles for itself
    existingClaim: ""
    storageClass: ""
    accessMode: ReadWriteMany # ReadWriteOnce will do where every replica is on one node
    size: 100Gi
    # An init container, as root, gives a shared volume that root owns to user 10001. Turn it off under the restricted
    # Pod Security Standard, and make the volume writable yourself.
    chown: true
  args: [] # more flags for `tokenport model-server`
  env: []
  resources: # with no CPU limit, the model gets a thread for each whole core of the request
    requests: { cpu: "2", memory: 4Gi }
  runtimeClassName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
