# A hub name, or a folder under /models (see modelCache).
model: HuggingFaceTB/SmolLM2-135M-Instruct

# Every setting of `baton serve --help` that has no value of its own here, under Baton's name in
# snake_case, such as `max_model_len: 8192`. The chart refuses ssl_certfile (see externalIngress),
# download_dir (see modelCache), and a folder as generation_config.
# While a change here replaces the workers, the autoscaler may add pods for the new ones.
# A deleted pod drains for drain_timeout_s, and its grace period is 30 s more.
baton: {}

# No image is published: build one from the Dockerfile.
image:
  repository: baton
  tag: ""  # by default the chart's appVersion, with -cuda or -cpu
  pullPolicy: IfNotPresent
  pullSecrets: []  # the names of Secrets
  rayVersion: 2.61.0  # it must be that of the Ray in the image

# prefill, decode, ingress and head also take nodeSelector, tolerations, affinity,
# topologySpreadConstraints, priorityClassName, runtimeClassName, podAnnotations and env.
prefill:
  replicas: 1  # workers, not pods; 0 is colocated serving. A pod with none goes after a minute.
  maxReplicas: 0  # above replicas, the role autoscales
  tensorParallel: 1  # ranks of each worker, all in one pod
  # For each rank, and at most 1. A fraction shares a GPU. 0 means CPU, for both roles or neither.
  gpus: 1
  cpus: 4  # for each rank; a pod requests their sum, with no limit
  workersPerPod: 1
  # Puts workersPerPod of these in each decode pod, under decode's resources and scheduling.
  # NVLink and CUDA IPC are reported not to cross pods.
  shareDecodePods: false
  resources:  # for each pod; the chart adds cores, GPUs and RDMA devices
    limits:
      memory: 32Gi  # it does not grow with workersPerPod, tensorParallel or baton.host_cache_gib

# As for prefill, but with at least one replica.
decode:
  replicas: 1
  maxReplicas: 0
  tensorParallel: 1
  gpus: 1
  cpus: 4
  workersPerPod: 1
  resources:
    limits:
      memory: 32Gi

# Baton's API processes, one in each pod. For a Kubernetes Ingress, see externalIngress.
ingress:
  replicas: 2
  port: 8000  # from 1024 to 10000, but not 8080: Ray has that, and the ports above
  resources:
    requests:
      cpu: 1
    limits:
      memory: 4Gi

# Ray's head, which runs no worker and no ingress.
head:
  # The host:port of your Redis. With it, the other pods serve on for 10 minutes without a head.
  # Without it, the loss of the head restarts everything.
  redisAddress: ""
  resources:
    requests:
      cpu: 1
    limits:
      memory: 8Gi

# The device plugin's name for a GPU. Pods with GPUs tolerate the taint of this name.
gpuResource: nvidia.com/gpu

# The workers' RDMA devices. The container runtime must not limit locked memory, since IPC_LOCK is
# reported not to lift that limit for a user other than root.
rdma:
  resource: ""  # as your device plugin names it; empty means none
  devicesPerPod: 1

# UCX_* variables for the workers, such as `UCX_NET_DEVICES: mlx5_0:1`.
# With a UCX_TLS that lacks tcp, KV never falls back to TCP, but NIXL starts only where RDMA works.
ucx: {}

modelCache:
  # Any volume source, mounted at /models. By default each pod downloads into an emptyDir.
  # A claim for several nodes must be ReadWriteMany.
  volume: {}

diskCache:
  # Any volume source, mounted in the workers' pods at `baton.disk_cache_dir` if that is set.
  # The default, an emptyDir, ends with its pod. A hostPath that the pods' user may write outlives
  # them, and a node's pods share it, but Pod Security allows one only in a privileged namespace.
  volume: {}

# Secrets that you have made, each by its name and its entry's key. An empty name means none.
secrets:
  hubToken: {name: "", key: token}  # Hugging Face's, for a gated model
  apiKey: {name: "", key: api-key}  # a key on each line; with none, the API is open
  redisPassword: {name: "", key: password}  # for head.redisAddress
  rayToken: {name: ""}  # Ray always has one. Its key is auth_token; with none, KubeRay makes it.

# For every pod.
env: []
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000  # the image's; another user needs a writable HOME
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

upgrade:
  # When pods change, NewCluster starts a second cluster, which needs as many GPUs again.
  # Its caches start cold, it autoscales from `replicas`, and it resolves hub revisions afresh.
  # None keeps the old pods, and their settings, until you delete their RayCluster.
  # A change of this value alone restarts nothing.
  strategy: NewCluster
  # From the new cluster being ready, with every replica running, to the old one starting to drain.
  overlapSeconds: 30

# The Service that clients call, which leads straight to the ingress pods.
service:
  type: ClusterIP
  port: 8000
  annotations: {}

# A Kubernetes Ingress before that Service. Turn off its controller's response buffering, which
# would hold streams back.
externalIngress:
  enabled: false
  className: ""
  host: ""  # required if enabled
  paths: [/v1]  # not /, because /metrics needs no key
  tlsSecretName: ""  # the certificate for host; the pods themselves speak only HTTP
  annotations: {}

# Admits to the pods only the release's own, and these peers.
networkPolicy:
  enabled: false
  apiFrom: []  # peers that may reach the API and /metrics, so Prometheus too; by default anyone
  operatorFrom:  # peers that may reach Ray's dashboard
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/component: kuberay-operator

podDisruptionBudget:
  enabled: false
  # In pods. A group that has no more than this many blocks the drain of its nodes.
  minAvailable: {head: 0, ingress: 1, prefill: 0, decode: 1}

# Has Prometheus scrape /metrics.
podMonitor:
  enabled: false  # needs the Prometheus operator
  interval: 15s
  labels: {}

grafanaDashboard:
  enabled: false  # as a ConfigMap, which Grafana's sidecar finds by its labels
  labels: {grafana_dashboard: "1"}

# The name of the RayService and the Service, of at most 47 characters. By default the release's.
fullnameOverride: ""
