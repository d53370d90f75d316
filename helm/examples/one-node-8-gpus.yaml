# Two prefill and six decode workers in one pod, so that KV can move over NVLink.
# First: kubectl create secret generic hub-token --from-file=token=FILE
model: meta-llama/Llama-3.1-8B-Instruct

baton:
  max_model_len: 32768

prefill:
  replicas: 2
  workersPerPod: 2
  shareDecodePods: true

decode:
  replicas: 6
  workersPerPod: 6
  resources:
    limits:
      memory: 256Gi

secrets:
  hubToken:
    name: hub-token

upgrade:
  strategy: None  # a second cluster would wait for ever for eight more GPUs
