# No GPU: a small model on about 7 cores and 16 GiB. It needs the Dockerfile's cpu target.
model: HuggingFaceTB/SmolLM2-135M-Instruct

prefill:
  gpus: 0
  cpus: 2
  resources:
    limits:
      memory: 4Gi

decode:
  gpus: 0
  cpus: 2
  resources:
    limits:
      memory: 4Gi

ingress:
  replicas: 1
  resources:
    limits:
      memory: 3Gi

head:
  resources:
    limits:
      memory: 4Gi
