# Pods of four GPUs on several nodes, with KV over RDMA, autoscaling, and a head that may fail.
# It needs an RDMA device plugin, Redis, a ReadWriteMany claim, and the three Secrets below.
# The nodes' container runtime must not limit locked memory: see docs/kubernetes.md.
model: meta-llama/Llama-3.1-8B-Instruct

baton:
  max_model_len: 32768
  drain_timeout_s: 120

prefill:
  replicas: 4
  maxReplicas: 8
  workersPerPod: 4
  resources: &resources
    limits:
      memory: 128Gi

decode:
  replicas: 12
  maxReplicas: 24
  workersPerPod: 4
  resources: *resources

ingress:
  replicas: 3

head:
  redisAddress: redis:6379

rdma:
  resource: rdma/rdma_shared_device_a

ucx:
  # Without tcp, KV cannot fall back to it unnoticed.
  UCX_TLS: rc,cuda_copy,cuda_ipc,sm,self

modelCache:
  volume:
    persistentVolumeClaim:
      claimName: models

secrets:
  hubToken:
    name: hub-token
  apiKey:
    name: baton-api-key
  redisPassword:
    name: redis

networkPolicy:
  enabled: true

podDisruptionBudget:
  enabled: true
  minAvailable: {ingress: 2, decode: 2}
