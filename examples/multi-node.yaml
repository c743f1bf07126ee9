# Each replica takes two nodes of eight GPUs. Ray needs the chart's rayImage: see docs/large-models.md.
apiVersion: tokenyard.dev/v1alpha1
kind: Model
metadata: {name: llama-405b}
spec:
  source: hf://meta-llama/Llama-3.1-405B-Instruct
  parallelism: {tensor: 8, pipeline: 2, nodes: 2}
  replicas: 1
