# Three quiet Models on one L40S. Those that do not fit sleep in host memory until they are called.
# The engines are simulated, so this also runs without GPUs: tokenyard up -f examples/gpu-sharing.yaml
# Remove `engine` to serve the real model.
apiVersion: tokenyard.dev/v1alpha1
kind: GPUPool
metadata: {name: l40s-shared}
spec:
  accelerator: L40S
  nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
  pricePerHour: 1.00
---
apiVersion: tokenyard.dev/v1alpha1
kind: Model
metadata: {name: support}
spec:
  source: hf://meta-llama/Llama-3.1-8B-Instruct
  engine: {name: simulated}
  gpuSharing: {group: quiet}
  slo: {ttft: 5s, tpot: 100ms}
---
apiVersion: tokenyard.dev/v1alpha1
kind: Model
metadata: {name: search}
spec:
  source: hf://meta-llama/Llama-3.1-8B-Instruct
  engine: {name: simulated}
  gpuSharing: {group: quiet}
  slo: {ttft: 5s, tpot: 100ms}
---
apiVersion: tokenyard.dev/v1alpha1
kind: Model
metadata: {name: summaries}
spec:
  source: hf://meta-llama/Llama-3.1-8B-Instruct
  engine: {name: simulated}
  gpuSharing: {group: quiet}
  slo: {ttft: 5s, tpot: 100ms}
