# Generated from the specs by: python -m tokenyard_core.specs
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpupools.tokenyard.dev
spec:
  group: tokenyard.dev
  scope: Cluster
  names:
    kind: GPUPool
    plural: gpupools
    singular: gpupool
    categories:
    - tokenyard
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Accelerator
      type: string
      jsonPath: .spec.accelerator
    - name: Price
      type: number
      jsonPath: .spec.pricePerHour
    - name: Max GPUs
      type: integer
      jsonPath: .spec.maxGPUs
    - name: Resource
      type: string
      jsonPath: .spec.resourceName
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A set of nodes with one type of GPU, which Models in any namespace may use.
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            type: object
            description: The GPUs, where to find them and what they cost.
            properties:
              accelerator:
                type: string
                description: The GPU type, such as `H100`. It says which models fit, and about how fast
                  they run. Unset, it is read from the pool's nodes.
                maxLength: 63
                pattern: ^(?:[A-Za-z0-9][A-Za-z0-9 ._-]*)$
              nodeSelector:
                description: The labels of the pool's nodes.
                type: object
                maxProperties: 32
                x-kubernetes-validations:
                - message: each key must be a label key, such as example.com/gpu-type
                  rule: self.all(key, key.matches(r'^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                additionalProperties:
                  type: string
                  maxLength: 63
                  pattern: ^(?:(?:[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?)$
              tolerations:
                description: The taints of the pool's nodes that engine pods tolerate.
                type: array
                items:
                  type: object
                  properties:
                    key:
                      type: string
                      description: 'The taint''s key. Unset, with `operator: Exists`, every taint is tolerated.'
                      maxLength: 317
                      pattern: ^(?:(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*/)?[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)$
                    operator:
                      description: Whether the taint must have `value`, or may have any.
                      type: string
                      enum:
                      - Equal
                      - Exists
                      default: Equal
                    value:
                      type: string
                      description: The taint's value.
                      maxLength: 63
                      pattern: ^(?:(?:[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?)$
                    effect:
                      type: string
                      description: The taint's effect. Unset, any.
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                    tolerationSeconds:
                      type: integer
                      description: How long a pod stays on a node after it gets a `NoExecute` taint. Unset,
                        for ever.
                      maximum: 2147483647
                      minimum: 0
                  x-kubernetes-validations:
                  - fieldPath: .operator
                    message: 'a toleration without a key needs operator: Exists'
                    rule: has(self.key) || self.operator == 'Exists'
                  - fieldPath: .value
                    message: 'operator: Exists takes no value; remove it, or use operator: Equal'
                    rule: self.operator != 'Exists' || !has(self.value) || self.value == ''
                  - fieldPath: .tolerationSeconds
                    message: 'tolerationSeconds needs effect: NoExecute'
                    rule: '!has(self.tolerationSeconds) || (has(self.effect) && self.effect == ''NoExecute'')'
                maxItems: 32
              resourceName:
                type: string
                description: The extended resource by which a pod asks for these GPUs. Unset, `nvidia.com/gpu`,
                  or `amd.com/gpu` for AMD's cards.
                maxLength: 317
                pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*/[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)$
              deviceClassName:
                type: string
                description: A DeviceClass, such as `gpu.nvidia.com`. Pods then claim their GPUs by Dynamic
                  Resource Allocation, which needs Kubernetes 1.34.
                maxLength: 253
                pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
              runtimeClassName:
                type: string
                description: The RuntimeClass that gives containers their GPUs, where the default one
                  does not.
                maxLength: 253
                pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
              engineImages:
                type: object
                description: The image of each engine on these nodes. A Model's `engine.image` comes first.
                properties:
                  vllm:
                    type: string
                    description: vLLM's. Unset, the CUDA image, or the ROCm one on AMD's cards.
                    maxLength: 512
                    pattern: ^(?:[!-~]+)$
                  sglang:
                    type: string
                    description: SGLang's. Unset, the CUDA image. On AMD it must be set, since each card
                      has its own.
                    maxLength: 512
                    pattern: ^(?:[!-~]+)$
                  llamacpp:
                    type: string
                    description: llama.cpp's. Unset, the CUDA image, or the ROCm one on AMD's cards.
                    maxLength: 512
                    pattern: ^(?:[!-~]+)$
              pricePerHour:
                type: number
                description: The price of one GPU for an hour, in the same currency for every pool.
                maximum: 1000000
                minimum: 0
              spot:
                description: Its nodes may be taken away at short notice. A Model that has other pools
                  too keeps enough there to ride that out, and starts replacements there at the first
                  notice.
                type: boolean
              maxGPUs:
                type: integer
                description: The most GPUs that all Models together may take from the pool. Unset, no
                  limit.
                maximum: 1000000
                minimum: 0
              quotas:
                description: Each namespace's guarantee and ceiling. A namespace that is not listed has
                  neither.
                type: array
                items:
                  type: object
                  properties:
                    namespace:
                      description: The namespace whose Models it counts.
                      type: string
                      maxLength: 63
                      pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
                    guaranteedGPUs:
                      type: integer
                      description: The GPUs that they can always have. Others borrow those that they leave
                        idle.
                      maximum: 1000000
                      minimum: 0
                    maxGPUs:
                      type: integer
                      description: The most GPUs that they may take together. Unset, no limit but the
                        pool's.
                      maximum: 1000000
                      minimum: 0
                  required:
                  - namespace
                  x-kubernetes-validations:
                  - fieldPath: .guaranteedGPUs
                    message: guaranteedGPUs is over this quota's maxGPUs; lower it, or raise maxGPUs
                    rule: '!has(self.guaranteedGPUs) || !has(self.maxGPUs) || self.guaranteedGPUs <= self.maxGPUs'
                maxItems: 256
                x-kubernetes-list-map-keys:
                - namespace
                x-kubernetes-list-type: map
              gpusPerNode:
                type: integer
                description: The GPUs in each node, which is the most that one pod can take. Unset, it
                  is read from the pool's nodes.
                maximum: 64
                minimum: 1
              hostMemoryPerGPU:
                type: string
                description: The host memory that a pod may take with each GPU, in which Models that share
                  it sleep. Unset, it is read from the pool's nodes, or else taken to be twice the GPU's.
                maxLength: 12
                pattern: ^(?:([1-9][0-9]{0,5}([.][0-9]{1,3})?|0[.][1-9][0-9]{0,2})[MGT]i?)$
              cachePath:
                type: string
                description: A folder on each node, in which the pods of a namespace share downloads.
                  They mount it as a `hostPath`, which the `baseline` Pod Security level forbids.
                maxLength: 255
                pattern: ^(?:(?:/[A-Za-z0-9_][A-Za-z0-9._-]*)+)$
            x-kubernetes-validations:
            - fieldPath: .quotas
              message: the guarantees must fit in the pool; set its maxGPUs to at least their sum
              rule: '!has(self.quotas) || self.quotas.map(it, has(it.guaranteedGPUs) ? it.guaranteedGPUs
                : 0).sum() <= (has(self.maxGPUs) ? self.maxGPUs : 0)'
        required:
        - spec
