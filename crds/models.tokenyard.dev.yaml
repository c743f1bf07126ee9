# Generated from the specs by: python -m tokenyard_core.specs
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: models.tokenyard.dev
spec:
  group: tokenyard.dev
  scope: Namespaced
  names:
    kind: Model
    plural: models
    singular: model
    categories:
    - tokenyard
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Replicas
      type: integer
      jsonPath: .status.replicas
    - name: Available
      type: integer
      jsonPath: .status.readyReplicas
    - name: Served As
      type: string
      jsonPath: .status.servedName
    - name: Cost/h
      type: number
      jsonPath: .status.scaling.costPerHour
    - name: Scaling
      type: string
      jsonPath: .status.scaling.reason
      priority: 1
    - name: Engine
      type: string
      jsonPath: .spec.engine.name
      priority: 1
    - name: Source
      type: string
      jsonPath: .spec.source
      priority: 1
    - name: Commit
      type: string
      jsonPath: .status.facts.commit
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A language model, served under one name by one or more engine replicas.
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
            description: What to serve, and how well.
            properties:
              pools:
                description: The GPUPools that the Model may use. Unset, it may use any that its weights
                  fit, and with no GPUPool at all, any node that offers `nvidia.com/gpu`.
                type: array
                items:
                  type: string
                  maxLength: 63
                  pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
                maxItems: 32
                x-kubernetes-list-type: set
              replicas:
                type: integer
                description: A fixed number of engine servers. Setting it, as `kubectl scale` does, selects
                  the `fixed` policy until it is removed. Unset, `scaling` decides.
                maximum: 1000
                minimum: 0
              scaling:
                type: object
                description: How the number of replicas follows demand.
                properties:
                  policy:
                    type: string
                    description: '`slo` runs the cheapest fleet that holds the latency targets. `kpa`
                      and `apa` hold `metric` at `target`. `fixed` runs `replicas`, or one, and uses no
                      other field here. Unset, it is `slo`, or `fixed` while `replicas` is set.'
                    enum:
                    - slo
                    - kpa
                    - apa
                    - fixed
                  minReplicas:
                    description: The fewest replicas. With 0 an idle Model sleeps, and the request that
                      wakes it waits.
                    type: integer
                    maximum: 1000
                    minimum: 0
                    default: 1
                  maxReplicas:
                    type: integer
                    description: The most replicas, on all pools together. Unset, 8, or `minReplicas`
                      if that is more.
                    maximum: 1000
                    minimum: 1
                  metric:
                    type: string
                    description: 'For `kpa` and `apa`: a gauge or a counter on the engine''s metrics page,
                      such as `vllm:num_requests_running`. A counter is read as a rate per second.'
                    maxLength: 200
                    pattern: ^(?:[A-Za-z_][A-Za-z0-9_:]*)$
                  target:
                    type: number
                    description: 'For `kpa` and `apa`: the value of `metric` to hold each replica at.
                      For a share such as `kv_cache_usage_perc`, it is below 1.'
                    exclusiveMinimum: true
                    maximum: 1000000000000000.0
                    minimum: 0
                  idleTimeout:
                    description: 'With `minReplicas: 0`: how long a ready Model goes without a request
                      before it sleeps.'
                    type: string
                    maxLength: 32
                    pattern: ^(?:([0-9]+(?:\.[0-9]+)?)(ms|s|m|h))+$
                    x-kubernetes-validations:
                    - message: must be longer than zero
                      rule: self.matches('[1-9]')
                    default: 5m
                  pendingTimeout:
                    description: How long one pod stays Pending on a pool without room, so that a node
                      autoscaler can act.
                    type: string
                    maxLength: 32
                    pattern: ^(?:([0-9]+(?:\.[0-9]+)?)(ms|s|m|h))+$
                    x-kubernetes-validations:
                    - message: must be longer than zero
                      rule: self.matches('[1-9]')
                    default: 5m
                x-kubernetes-validations:
                - fieldPath: .maxReplicas
                  message: maxReplicas is below minReplicas; raise it, or lower minReplicas
                  rule: '!has(self.maxReplicas) || self.maxReplicas >= self.minReplicas'
                - fieldPath: .policy
                  message: kpa and apa need a metric and a target, such as vllm:num_requests_running and
                    16
                  rule: '!(has(self.policy) && self.policy in [''kpa'', ''apa'']) || (has(self.metric)
                    && has(self.target))'
                - fieldPath: .policy
                  message: only kpa and apa take a metric and a target; choose one of them, or remove
                    both
                  rule: (has(self.policy) && self.policy in ['kpa', 'apa']) || !(has(self.metric) || has(self.target))
                - fieldPath: .target
                  message: this metric runs from 0 to 1, so it never passes this target; for 50% write
                    0.5
                  rule: '!has(self.metric) || !has(self.target) || self.target < 1.0 || !self.metric.matches(''^(vllm:|sglang:)?([a-z_]+_perc|([a-z]+_)?token_usage|mamba_usage|cache_hit_rate|utilization|spec_accept_rate)$'')'
                default:
                  minReplicas: 1
                  idleTimeout: 5m
                  pendingTimeout: 5m
              source:
                description: 'The weights: `hf://ORG/NAME[@REVISION][/FOLDER or /FILE.gguf]`, `s3://BUCKET/PATH`,
                  `gs://BUCKET/PATH`, `https://HOST/FILE`, `pvc://CLAIM/PATH`, or a path in the engine''s
                  pod.'
                type: string
                maxLength: 1024
                pattern: ^(?:hf://([A-Za-z0-9_][A-Za-z0-9._-]*/[A-Za-z0-9_][A-Za-z0-9._-]*)(?:@(refs/pr/[0-9]+|[A-Za-z0-9_][A-Za-z0-9._-]*))?((?:/[A-Za-z0-9_][A-Za-z0-9._-]*)*)/?|((?:s3|gs)://[a-z0-9][a-z0-9._-]*(?:/[A-Za-z0-9_][A-Za-z0-9._=+@%~-]*)*/?|https://[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?(?:/[A-Za-z0-9_][A-Za-z0-9._=+@%~-]*)+(?:\?[!-\"$-~]*)?(?:#sha256=[0-9a-f]{64})?)|pvc://([a-z0-9][a-z0-9.-]*)((?:/[A-Za-z0-9_][A-Za-z0-9._=+@%~-]*)*)/?|(?:file://)?(/[^\x00-\x1f]+)|(\.\.?/[^\x00-\x1f]+))$
                x-kubernetes-validations:
                - message: write a Hugging Face repository as hf://ORG/NAME
                  rule: '!self.matches(''^https://(?:huggingface|hf)[.]co/'')'
              revision:
                type: string
                description: Any text. Change it to roll out what `source` holds now. Until then, every
                  replica gets what it held when it was first read.
                maxLength: 128
              sourceSecret:
                type: string
                description: A Secret with a Hugging Face token under the key `token`, or with variables
                  for a bucket, such as `AWS_ACCESS_KEY_ID`. Unset, `hf-token` if it exists.
                maxLength: 253
                pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
              storage:
                type: object
                description: Where downloads are kept.
                properties:
                  claim:
                    type: string
                    description: A PersistentVolumeClaim in which pods share downloads. Unset, they share
                      the pool's `cachePath`, and without that each downloads for itself.
                    maxLength: 253
                    pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
                  size:
                    type: string
                    description: The most to keep there. Unset, up to 90% of the disk.
                    maxLength: 12
                    pattern: ^(?:([1-9][0-9]{0,5}([.][0-9]{1,3})?|0[.][1-9][0-9]{0,2})[MGT]i?)$
                  keep:
                    type: boolean
                    description: Unless false, a pod without a GPU fetches the weights and the engine's
                      image first, and keeps them on a node while the Model may sleep or grow.
                default: {}
              servedName:
                type: string
                description: What clients send as `model`. Unset, it is the Model's name. Names are cluster-wide,
                  and whoever serves one keeps it.
                maxLength: 253
                pattern: ^(?:[A-Za-z0-9][A-Za-z0-9._:/@+-]*)$
              engine:
                type: object
                description: The inference server, and additions to its command.
                properties:
                  name:
                    description: The inference server. `simulated` needs no GPU or weights, and makes
                      up its text.
                    type: string
                    enum:
                    - vllm
                    - sglang
                    - llamacpp
                    - simulated
                    default: vllm
                  image:
                    type: string
                    description: The container image, in place of the engine's default.
                    maxLength: 512
                    pattern: ^(?:[!-~]+)$
                  args:
                    description: More command-line arguments, one word each. They override tokenyard's
                      defaults.
                    type: array
                    items:
                      type: string
                      maxLength: 16384
                      pattern: ^(?:[^\x00]*)$
                    maxItems: 128
                  env:
                    description: More environment variables. They override tokenyard's defaults.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          type: string
                          maxLength: 253
                          pattern: ^(?:[A-Za-z_][A-Za-z0-9_.-]*)$
                        value:
                          type: string
                          description: The variable's value.
                          maxLength: 32768
                          pattern: ^(?:[^\x00]*)$
                        valueFrom:
                          type: object
                          description: Takes the value from a Secret, a ConfigMap or the pod, as in a
                            container's `env`.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      x-kubernetes-validations:
                      - fieldPath: .valueFrom
                        message: value and valueFrom exclude each other; remove one
                        rule: '!(has(self.value) && has(self.valueFrom))'
                    maxItems: 128
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                x-kubernetes-validations:
                - fieldPath: .args
                  message: 'remove these flags, which tokenyard controls: --model, --served-model-name,
                    --api-key, --config, --host, --port, --uds, --headless, --grpc, --ssl-certfile, --tensor-parallel-size,
                    -tp, --pipeline-parallel-size, -pp, --nnodes, --max-loras, --max-cpu-loras, --max-lora-rank'
                  rule: self.name != 'vllm' || !has(self.args) || self.args.all(a, !(a.split('=', 2)[0].replace('_',
                    '-') in ['--model', '--served-model-name', '--api-key', '--config', '--host', '--port',
                    '--uds', '--headless', '--grpc', '--ssl-certfile', '--tensor-parallel-size', '-tp',
                    '--pipeline-parallel-size', '-pp', '--nnodes', '--max-loras', '--max-cpu-loras', '--max-lora-rank']))
                - fieldPath: .args
                  message: 'remove these flags, which tokenyard controls: --model, --model-path, --served-model-name,
                    --api-key, --admin-api-key, --host, --port, --ssl-certfile, --tp-size, --tensor-parallel-size,
                    --pp-size, --pipeline-parallel-size, --max-lora-rank, --max-device-loras, --max-host-loras,
                    --disaggregation-mode'
                  rule: self.name != 'sglang' || !has(self.args) || self.args.all(a, !(a.split('=', 2)[0].replace('_',
                    '-') in ['--model', '--model-path', '--served-model-name', '--api-key', '--admin-api-key',
                    '--host', '--port', '--ssl-certfile', '--tp-size', '--tensor-parallel-size', '--pp-size',
                    '--pipeline-parallel-size', '--max-lora-rank', '--max-device-loras', '--max-host-loras',
                    '--disaggregation-mode']))
                - fieldPath: .args
                  message: 'remove these flags, which tokenyard controls: --model, -m, --hf-repo, -hf,
                    --hf-file, --alias, -a, --api-key, --api-key-file, --host, --port, --api-prefix, --ssl-cert-file'
                  rule: self.name != 'llamacpp' || !has(self.args) || self.args.all(a, !(a.split('=',
                    2)[0].replace('_', '-') in ['--model', '-m', '--hf-repo', '-hf', '--hf-file', '--alias',
                    '-a', '--api-key', '--api-key-file', '--host', '--port', '--api-prefix', '--ssl-cert-file']))
                - fieldPath: .args
                  message: 'remove these flags, which tokenyard controls: --model, --host, --port'
                  rule: self.name != 'simulated' || !has(self.args) || self.args.all(a, !(a.split('=',
                    2)[0].replace('_', '-') in ['--model', '--host', '--port']))
                - fieldPath: .env
                  message: 'VLLM_API_KEY cannot be set here; remove it: tokenyard generates the engine''s
                    key, and clients use the gateway''s'
                  rule: '!has(self.env) || self.env.all(e, e.name != ''VLLM_API_KEY'')'
                - fieldPath: .env
                  message: 'SGLANG_API_KEY cannot be set here; remove it: tokenyard generates the engine''s
                    key, and clients use the gateway''s'
                  rule: '!has(self.env) || self.env.all(e, e.name != ''SGLANG_API_KEY'')'
                - fieldPath: .env
                  message: 'LLAMA_API_KEY cannot be set here; remove it: tokenyard generates the engine''s
                    key, and clients use the gateway''s'
                  rule: '!has(self.env) || self.env.all(e, e.name != ''LLAMA_API_KEY'')'
                - fieldPath: .env
                  message: 'TOKENYARD_ENGINE_API_KEY cannot be set here; remove it: tokenyard generates
                    the engine''s key, and clients use the gateway''s'
                  rule: '!has(self.env) || self.env.all(e, e.name != ''TOKENYARD_ENGINE_API_KEY'')'
                - fieldPath: .env
                  message: VLLM_ENABLE_RESPONSES_API_STORE cannot be set here; set spec.storedResponses
                    instead
                  rule: '!has(self.env) || self.env.all(e, e.name != ''VLLM_ENABLE_RESPONSES_API_STORE'')'
                - fieldPath: .args
                  message: 'a flag and its value are two items: write [--flag, value], not [--flag value]'
                  rule: '!has(self.args) || self.args.all(a, !a.matches(''^--[A-Za-z0-9_.-]+ ''))'
                default:
                  name: vllm
              slo:
                type: object
                description: Latency targets. The gateway routes by them, and the `slo` policy scales
                  by them.
                properties:
                  ttft:
                    type: string
                    description: The longest wait for the first token, such as `2s`.
                    maxLength: 32
                    pattern: ^(?:([0-9]+(?:\.[0-9]+)?)(ms|s|m|h))+$
                    x-kubernetes-validations:
                    - message: must be longer than zero
                      rule: self.matches('[1-9]')
                  tpot:
                    type: string
                    description: The longest mean time per output token after the first, such as `50ms`.
                    maxLength: 32
                    pattern: ^(?:([0-9]+(?:\.[0-9]+)?)(ms|s|m|h))+$
                    x-kubernetes-validations:
                    - message: must be longer than zero
                      rule: self.matches('[1-9]')
                  attainment:
                    description: 'The share of requests that should meet both targets: 0.99 is 99%.'
                    type: number
                    exclusiveMinimum: true
                    maximum: 1
                    minimum: 0
                    default: 0.9
                default:
                  attainment: 0.9
              parallelism:
                type: object
                description: How one replica spreads over GPUs. It takes `tensor` times `pipeline` times
                  `data` GPUs. Unset, tokenyard chooses for each pool.
                properties:
                  tensor:
                    description: The GPUs over which each layer is split.
                    type: integer
                    maximum: 64
                    minimum: 1
                    default: 1
                  pipeline:
                    description: The stages into which the layers are divided.
                    type: integer
                    maximum: 64
                    minimum: 1
                    default: 1
                  data:
                    description: The ranks that each run attention for their own requests, and share a
                      mixture's experts. Unset, one.
                    type: integer
                    maximum: 64
                    minimum: 1
                  expert:
                    description: Gives each GPU whole experts, in place of a slice of every one.
                    type: boolean
                  nodes:
                    description: The pods, each on a node of its own, over which those GPUs are spread
                      evenly.
                    type: integer
                    maximum: 64
                    minimum: 1
                    default: 1
                  backend:
                    type: string
                    description: What joins the nodes. Unset, `ray`, which needs an image that has it.
                      `native` is the engine's own `--nnodes` mode, and runs on the stock image.
                    enum:
                    - ray
                    - native
                x-kubernetes-validations:
                - fieldPath: .nodes
                  message: nodes must divide tensor times pipeline, and a node must hold whole stages
                    or an even part of one; for example, make pipeline equal to nodes
                  rule: (self.tensor * self.pipeline) % self.nodes == 0 && (self.pipeline % self.nodes
                    == 0 || self.nodes % self.pipeline == 0)
                - fieldPath: .data
                  message: data-parallel ranks share one node; remove data or nodes, or add replicas
                  rule: '!has(self.data) || self.data == 1 || self.nodes == 1'
                - fieldPath: .backend
                  message: backend joins several nodes; remove it, or raise nodes
                  rule: '!has(self.backend) || self.nodes > 1'
              quantization:
                type: string
                description: '`fp8` halves 16-bit weights as they are loaded. Pools that cannot compute
                  in it are left out, so that every replica gives the same answers.'
                enum:
                - none
                - fp8
              contextLength:
                type: integer
                description: The tokens of prompt and answer that every replica serves. Unset, each serves
                  as many as it can hold, and at least 32,768 or the model's whole context.
                maximum: 100000000
                minimum: 1
              routing:
                type: object
                description: How the gateway spreads requests over the replicas.
                properties:
                  policy:
                    type: string
                    description: How a replica is chosen for a request. Unset, the gateway's own `--policy`
                      applies.
                    enum:
                    - slo
                    - prefix
                    - least-request
                    - least-kv
                    - power-of-two
                    - session
                    - round-robin
                    - random
                  kvEvents:
                    description: Has engines publish what their caches hold, for the gateway to route
                      by. vLLM only. The events carry prompts' token ids, on ports that ask for no key.
                    type: boolean
                    default: false
                default:
                  kvEvents: false
              storedResponses:
                description: Lets `/v1/responses` store replies, for `previous_response_id`. vLLM only.
                  The engine frees that memory only when it restarts.
                type: boolean
                default: false
              kvCache:
                type: object
                description: Keeps computed prompts in host memory and in Redis, for all pods. vLLM only.
                properties:
                  name:
                    description: A KVCache in the Model's namespace.
                    type: string
                    maxLength: 63
                    pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
                  hostMemory:
                    type: string
                    description: Each pod's own tier, where paused sessions wait and through which all
                      loads pass. Unset, it is sized to hold the KV of the longest prompt.
                    maxLength: 12
                    pattern: ^(?:([1-9][0-9]{0,5}([.][0-9]{1,3})?|0[.][1-9][0-9]{0,2})[MGT]i?)$
                required:
                - name
              disaggregation:
                type: object
                description: Computes long prompts on pods of their own, so that they never stall a stream.
                properties:
                  prefill:
                    type: object
                    description: The prefill pods. The Model's own `pools`, `replicas` and `scaling` are
                      for decode.
                    properties:
                      pools:
                        description: The GPUPools that the Model may use. Unset, it may use any that its
                          weights fit, and with no GPUPool at all, any node that offers `nvidia.com/gpu`.
                        type: array
                        items:
                          type: string
                          maxLength: 63
                          pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
                        maxItems: 32
                        x-kubernetes-list-type: set
                      replicas:
                        type: integer
                        description: A fixed number of engine servers. Setting it, as `kubectl scale`
                          does, selects the `fixed` policy until it is removed. Unset, `scaling` decides.
                        maximum: 1000
                        minimum: 0
                      scaling:
                        type: object
                        description: How the number of replicas follows demand.
                        properties:
                          policy:
                            type: string
                            description: '`slo` runs the cheapest fleet that holds the latency targets.
                              `kpa` and `apa` hold `metric` at `target`. `fixed` runs `replicas`, or one,
                              and uses no other field here. Unset, it is `slo`, or `fixed` while `replicas`
                              is set.'
                            enum:
                            - slo
                            - kpa
                            - apa
                            - fixed
                          minReplicas:
                            description: The fewest replicas. With 0 an idle Model sleeps, and the request
                              that wakes it waits.
                            type: integer
                            maximum: 1000
                            minimum: 0
                            default: 1
                          maxReplicas:
                            type: integer
                            description: The most replicas, on all pools together. Unset, 8, or `minReplicas`
                              if that is more.
                            maximum: 1000
                            minimum: 1
                          metric:
                            type: string
                            description: 'For `kpa` and `apa`: a gauge or a counter on the engine''s metrics
                              page, such as `vllm:num_requests_running`. A counter is read as a rate per
                              second.'
                            maxLength: 200
                            pattern: ^(?:[A-Za-z_][A-Za-z0-9_:]*)$
                          target:
                            type: number
                            description: 'For `kpa` and `apa`: the value of `metric` to hold each replica
                              at. For a share such as `kv_cache_usage_perc`, it is below 1.'
                            exclusiveMinimum: true
                            maximum: 1000000000000000.0
                            minimum: 0
                          idleTimeout:
                            description: 'With `minReplicas: 0`: how long a ready Model goes without a
                              request before it sleeps.'
                            type: string
                            maxLength: 32
                            pattern: ^(?:([0-9]+(?:\.[0-9]+)?)(ms|s|m|h))+$
                            x-kubernetes-validations:
                            - message: must be longer than zero
                              rule: self.matches('[1-9]')
                            default: 5m
                          pendingTimeout:
                            description: How long one pod stays Pending on a pool without room, so that
                              a node autoscaler can act.
                            type: string
                            maxLength: 32
                            pattern: ^(?:([0-9]+(?:\.[0-9]+)?)(ms|s|m|h))+$
                            x-kubernetes-validations:
                            - message: must be longer than zero
                              rule: self.matches('[1-9]')
                            default: 5m
                        x-kubernetes-validations:
                        - fieldPath: .maxReplicas
                          message: maxReplicas is below minReplicas; raise it, or lower minReplicas
                          rule: '!has(self.maxReplicas) || self.maxReplicas >= self.minReplicas'
                        - fieldPath: .policy
                          message: kpa and apa need a metric and a target, such as vllm:num_requests_running
                            and 16
                          rule: '!(has(self.policy) && self.policy in [''kpa'', ''apa'']) || (has(self.metric)
                            && has(self.target))'
                        - fieldPath: .policy
                          message: only kpa and apa take a metric and a target; choose one of them, or
                            remove both
                          rule: (has(self.policy) && self.policy in ['kpa', 'apa']) || !(has(self.metric)
                            || has(self.target))
                        - fieldPath: .target
                          message: this metric runs from 0 to 1, so it never passes this target; for 50%
                            write 0.5
                          rule: '!has(self.metric) || !has(self.target) || self.target < 1.0 || !self.metric.matches(''^(vllm:|sglang:)?([a-z_]+_perc|([a-z]+_)?token_usage|mamba_usage|cache_hit_rate|utilization|spec_accept_rate)$'')'
                        default:
                          minReplicas: 1
                          idleTimeout: 5m
                          pendingTimeout: 5m
                    x-kubernetes-validations:
                    - fieldPath: .replicas
                      message: replicas belongs to the fixed policy; remove replicas or scaling.policy
                      rule: '!has(self.replicas) || !has(self.scaling.policy) || self.scaling.policy ==
                        ''fixed'''
                    - fieldPath: .scaling.policy
                      message: the fixed policy takes one pool; list a single pool, or choose another
                        policy
                      rule: '!has(self.scaling.policy) || self.scaling.policy != ''fixed'' || !has(self.pools)
                        || size(self.pools) <= 1'
                    - fieldPath: .replicas
                      message: replicas takes one pool; list a single pool, or remove replicas
                      rule: '!has(self.replicas) || !has(self.pools) || size(self.pools) <= 1'
                    default:
                      scaling:
                        minReplicas: 1
                        idleTimeout: 5m
                        pendingTimeout: 5m
                  transfer:
                    description: 'How KV reaches the decode pod: directly, or through `kvCache` where
                      no network is fast.'
                    type: string
                    enum:
                    - nixl
                    - cache
                    default: nixl
                  minPromptTokens:
                    description: A prompt of which fewer tokens are uncached skips the prefill pods. With
                      SGLang none can.
                    type: integer
                    maximum: 10000000
                    minimum: 0
                    default: 512
              adapters:
                type: object
                description: Room for Adapters. Unset, the first Adapter turns on the defaults, which
                  rolls the pods.
                properties:
                  slots:
                    description: The adapters that a pod keeps loaded, in host memory.
                    type: integer
                    maximum: 4096
                    minimum: 1
                    default: 64
                  perBatch:
                    description: The adapters that a pod runs at once, for each of which GPU memory is
                      set aside. At most `slots` are used.
                    type: integer
                    maximum: 256
                    minimum: 1
                    default: 16
                  maxRank:
                    description: The highest rank that an adapter may have.
                    type: integer
                    enum:
                    - 8
                    - 16
                    - 32
                    - 64
                    - 128
                    - 256
                    default: 64
              gpuSharing:
                type: object
                description: Shares GPUs with other Models, asleep in host memory while they need the
                  room. It gets replicas of its own while it is busy. vLLM only.
                properties:
                  group:
                    description: The Models of one namespace that name the same group share GPUs.
                    type: string
                    maxLength: 63
                    pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
                required:
                - group
              priorityClassName:
                type: string
                description: A PriorityClass. Where a pool is full, a higher priority takes GPUs from
                  a lower one. One in `podTemplate` comes first.
                maxLength: 253
                pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
              podTemplate:
                type: object
                description: A partial pod template, merged over the one that tokenyard renders.
                x-kubernetes-preserve-unknown-fields: true
            required:
            - source
            x-kubernetes-validations:
            - fieldPath: .replicas
              message: replicas belongs to the fixed policy; remove replicas or scaling.policy
              rule: '!has(self.replicas) || !has(self.scaling.policy) || self.scaling.policy == ''fixed'''
            - fieldPath: .scaling.policy
              message: the fixed policy takes one pool; list a single pool, or choose another policy
              rule: '!has(self.scaling.policy) || self.scaling.policy != ''fixed'' || !has(self.pools)
                || size(self.pools) <= 1'
            - fieldPath: .replicas
              message: replicas takes one pool; list a single pool, or remove replicas
              rule: '!has(self.replicas) || !has(self.pools) || size(self.pools) <= 1'
            - fieldPath: .storedResponses
              message: this engine lacks stored responses; change storedResponses, or set engine.name
                to vllm
              rule: '!(self.storedResponses) || self.engine.name in [''vllm'']'
            - fieldPath: .routing.kvEvents
              message: this engine lacks KV events; change routing.kvEvents, or set engine.name to vllm
                or simulated
              rule: '!(self.routing.kvEvents) || self.engine.name in [''vllm'', ''simulated'']'
            - fieldPath: .source
              message: this engine lacks GGUF files; change source, or set engine.name to llamacpp or
                simulated
              rule: '!(self.source.endsWith(''.gguf'')) || self.engine.name in [''llamacpp'', ''simulated'']'
            - fieldPath: .parallelism.tensor
              message: this engine lacks tensor parallelism; change parallelism.tensor, or set engine.name
                to vllm or sglang or simulated
              rule: '!(has(self.parallelism) && self.parallelism.tensor > 1) || self.engine.name in [''vllm'',
                ''sglang'', ''simulated'']'
            - fieldPath: .parallelism
              message: this engine lacks tensor parallelism; change parallelism, or set engine.name to
                vllm or sglang or simulated
              rule: '!(has(self.parallelism) && (has(self.parallelism.data) && self.parallelism.data >
                1 || has(self.parallelism.expert) && self.parallelism.expert)) || self.engine.name in
                [''vllm'', ''sglang'', ''simulated'']'
            - fieldPath: .quantization
              message: this engine lacks quantisation at load; change quantization, or set engine.name
                to vllm or sglang or simulated
              rule: '!(has(self.quantization) && self.quantization != ''none'') || self.engine.name in
                [''vllm'', ''sglang'', ''simulated'']'
            - fieldPath: .parallelism.nodes
              message: this engine lacks replicas on several nodes; change parallelism.nodes, or set engine.name
                to vllm or simulated
              rule: '!(has(self.parallelism) && self.parallelism.nodes > 1) || self.engine.name in [''vllm'',
                ''simulated'']'
            - fieldPath: .kvCache
              message: this engine lacks the shared KV cache; change kvCache, or set engine.name to vllm
              rule: '!(has(self.kvCache)) || self.engine.name in [''vllm'']'
            - fieldPath: .adapters
              message: this engine lacks adapters that load while it runs; change adapters, or set engine.name
                to vllm or sglang or simulated
              rule: '!(has(self.adapters)) || self.engine.name in [''vllm'', ''sglang'', ''simulated'']'
            - fieldPath: .disaggregation
              message: this engine lacks prefill and decode roles; change disaggregation, or set engine.name
                to vllm or sglang or simulated
              rule: '!(has(self.disaggregation)) || self.engine.name in [''vllm'', ''sglang'', ''simulated'']'
            - fieldPath: .kvCache
              message: the KV cache passes through one node's memory; remove kvCache, or parallelism.nodes
              rule: '!has(self.kvCache) || !(has(self.parallelism) && self.parallelism.nodes > 1)'
            - fieldPath: .adapters
              message: a sidecar loads adapters on one node; remove adapters, or parallelism.nodes
              rule: '!has(self.adapters) || !(has(self.parallelism) && self.parallelism.nodes > 1)'
            - fieldPath: .disaggregation
              message: a role's replica runs on one node; remove disaggregation, or parallelism.nodes
              rule: '!has(self.disaggregation) || !(has(self.parallelism) && self.parallelism.nodes >
                1)'
            - fieldPath: .disaggregation.transfer
              message: 'a transfer through the cache needs one; set kvCache, or use transfer: nixl'
              rule: '!has(self.disaggregation) || self.disaggregation.transfer != ''cache'' || has(self.kvCache)'
            - fieldPath: .engine.args
              message: kvCache and disaggregation set --kv-transfer-config; remove it
              rule: '!(has(self.kvCache) || has(self.disaggregation)) || !has(self.engine.args) || self.engine.args.all(a,
                !a.replace(''_'', ''-'').startsWith(''--kv-transfer-config''))'
            - fieldPath: .gpuSharing
              message: this engine lacks the sleep by which Models share a GPU; change gpuSharing, or
                set engine.name to vllm or simulated
              rule: '!(has(self.gpuSharing)) || self.engine.name in [''vllm'', ''simulated'']'
            - fieldPath: .parallelism
              message: Models share single GPUs; remove parallelism, or gpuSharing
              rule: '!has(self.gpuSharing) || !(has(self.parallelism) && (self.parallelism.tensor > 1
                || self.parallelism.pipeline > 1 || has(self.parallelism.data) && self.parallelism.data
                > 1))'
            - fieldPath: .disaggregation
              message: an engine that transfers KV cannot sleep; remove disaggregation, or gpuSharing
              rule: '!has(self.gpuSharing) || !(has(self.disaggregation))'
            - fieldPath: .kvCache
              message: sleeping Models take the host memory that the KV cache would; remove kvCache, or
                gpuSharing
              rule: '!has(self.gpuSharing) || !(has(self.kvCache))'
            - fieldPath: .adapters
              message: a shared pod has no sidecar to load adapters; remove adapters, or gpuSharing
              rule: '!has(self.gpuSharing) || !(has(self.adapters))'
            - fieldPath: .routing.kvEvents
              message: a shared pod publishes no KV events; remove routing.kvEvents, or gpuSharing
              rule: '!has(self.gpuSharing) || !(self.routing.kvEvents)'
            - fieldPath: .storedResponses
              message: stored responses would be lost whenever the Model moves; remove storedResponses,
                or gpuSharing
              rule: '!has(self.gpuSharing) || !(self.storedResponses)'
            - fieldPath: .replicas
              message: a Model that shares GPUs gets replicas by its demand; remove replicas, or gpuSharing
              rule: '!has(self.gpuSharing) || !(has(self.replicas))'
            - fieldPath: .scaling.policy
              message: a Model that shares GPUs is scaled by the slo policy; remove scaling.policy, or
                gpuSharing
              rule: '!has(self.gpuSharing) || !(has(self.scaling.policy) && self.scaling.policy != ''slo'')'
            - fieldPath: .scaling.minReplicas
              message: a quiet Model has one place on a shared GPU, which counts as one replica; remove
                scaling.minReplicas, or gpuSharing
              rule: '!has(self.gpuSharing) || !(self.scaling.minReplicas > 1)'
          status:
            type: object
            properties:
              replicas:
                type: integer
                description: The engine pods that exist.
              readyReplicas:
                type: integer
                description: The engine pods that can serve.
              pools:
                description: Where the replicas are placed.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The GPUPool; `default` while the cluster has none.
                      type: string
                    replicas:
                      description: The replicas placed on it.
                      type: integer
                    readyReplicas:
                      description: Its engine pods that can serve.
                      type: integer
                    shares:
                      description: The share of requests that gateways should send to it, for prompts
                        of up to 128 tokens, 256, and so on by doubling. Unset unless the plan divides
                        requests between pools.
                      type: array
                      items:
                        type: number
                        minimum: 0
                  required:
                  - name
                  - replicas
                  - readyReplicas
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              offerings:
                description: The shapes in which those replicas run.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: The pool and the shape, such as `h100/tp4`. Its pods carry this in
                        an annotation.
                      type: string
                    pool:
                      description: The GPUPool.
                      type: string
                    parallelism:
                      type: object
                      description: How one replica spreads over GPUs.
                      properties:
                        tensor:
                          description: The GPUs over which each layer is split.
                          type: integer
                        pipeline:
                          description: The stages into which the layers are divided.
                          type: integer
                        data:
                          description: The ranks that each run attention for their own requests.
                          type: integer
                        expert:
                          description: Whether each GPU holds whole experts.
                          type: boolean
                        nodes:
                          description: The pods of one replica.
                          type: integer
                      required:
                      - tensor
                      - pipeline
                      - data
                      - expert
                      - nodes
                    gpus:
                      description: The GPUs of one replica.
                      type: integer
                    replicas:
                      description: The replicas placed on it.
                      type: integer
                    readyReplicas:
                      description: Those that can serve.
                      type: integer
                    kvTokens:
                      type: integer
                      description: The tokens that one replica's KV cache should hold. Unset if that cannot
                        be estimated.
                    contextTokens:
                      type: integer
                      description: The longest sequence that one replica should serve. Unset likewise.
                    pricePerHour:
                      type: number
                      description: The price of one replica.
                    shares:
                      description: As in `pools`, for this offering alone.
                      type: array
                      items:
                        type: number
                        minimum: 0
                  required:
                  - name
                  - pool
                  - parallelism
                  - gpus
                  - replicas
                  - readyReplicas
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              longestContext:
                type: integer
                description: The longest sequence for which a replica runs, or would be started.
              sizedFor:
                type: string
                description: A digest of the fields that decided those shapes. They are kept until it
                  changes.
              scaling:
                type: object
                description: The last decision about replicas.
                properties:
                  policy:
                    description: The policy in force.
                    type: string
                  reason:
                    description: The kind of decision, in one CamelCase word. `NoData` means that the
                      fleet is held.
                    type: string
                  message:
                    description: What was seen, and what was chosen.
                    type: string
                  costPerHour:
                    type: number
                    description: The price of what was chosen. Unset if a pool in use has no price.
                  limit:
                    type: string
                    description: What kept the fleet from being the one that demand alone asks for.
                  decidedAt:
                    description: When the decision was made, in RFC 3339.
                    type: string
                  state:
                    description: 'What a restarted operator carries on from: the plan, fitted latency
                      models and start-up times. Its format may change.'
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - policy
                - reason
                - message
                - decidedAt
              conditions:
                description: '`Ready` is true when the Model serves its current spec, or sleeps, and otherwise
                  says why not. `Available` is true when at least one replica takes requests. `FactsRead`
                  says whether the source could be read. `PoolsAsWritten` appears, as false, while it
                  does without some of a pool''s settings. `Contended` names the Models that it gives
                  way to, and those that give way to it. `KVCacheSupported` says whether its vLLM can
                  use `kvCache`.'
                type: array
                items:
                  type: object
                  properties:
                    type:
                      description: The aspect of the resource that this condition describes.
                      type: string
                    status:
                      description: Whether the condition holds.
                      type: string
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                    reason:
                      description: Why, in one CamelCase word.
                      type: string
                    message:
                      description: Why, and what to do about it.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed, in RFC 3339.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The `metadata.generation` that this condition describes.
                  required:
                  - type
                  - status
                  - reason
                  - lastTransitionTime
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              facts:
                type: object
                description: 'What the source''s files say of the model: its sizes, its task and its context.
                  `commit` is the state of the source that every replica runs.'
                x-kubernetes-preserve-unknown-fields: true
              factsOf:
                type: string
                description: A digest of the source that `facts` describes.
              nodes:
                description: What was last seen of each pool's nodes, for while it has none.
                type: array
                items:
                  type: object
                  properties:
                    pool:
                      description: The GPUPool.
                      type: string
                    gpus:
                      description: The GPUs of its largest node.
                      type: integer
                    accelerator:
                      type: string
                      description: The card that its nodes' labels name, or the smallest of several.
                    mixed:
                      description: Whether its nodes have different cards.
                      type: boolean
                      default: false
                  required:
                  - pool
                  - gpus
                x-kubernetes-list-map-keys:
                - pool
                x-kubernetes-list-type: map
              lastStart:
                type: object
                description: Where the time went, for the newest replica that became ready.
                properties:
                  pod:
                    description: The replica's pod, or its group's head.
                    type: string
                  createdAt:
                    description: In RFC 3339.
                    type: string
                  totalSeconds:
                    description: From then until it was ready. The others are its parts.
                    type: integer
                  schedulingSeconds:
                    description: Waiting for a node.
                    type: integer
                  imageSeconds:
                    description: Pulling images, mounting volumes and starting containers.
                    type: integer
                  downloadSeconds:
                    description: Downloading the weights, or copying them from the keeper.
                    type: integer
                  loadSeconds:
                    description: From the engine's start until it was ready, less `compileSeconds`.
                    type: integer
                  compileSeconds:
                    type: integer
                    description: Compiling kernels and capturing graphs, if the engine's log says.
                required:
                - pod
                - createdAt
                - totalSeconds
                - schedulingSeconds
                - imageSeconds
                - downloadSeconds
                - loadSeconds
              observedGeneration:
                type: integer
                description: The `metadata.generation` that this status describes.
              places:
                description: 'With `gpuSharing`: its engines on shared GPUs, which are not counted as
                  replicas. It has two while it moves, or takes an edit.'
                type: array
                items:
                  type: object
                  properties:
                    host:
                      description: The host's name in its group.
                      type: string
                    pool:
                      description: The GPUPool.
                      type: string
                    pod:
                      type: string
                      description: The host's pod.
                    memoryShare:
                      description: The part of the GPU's memory that the Model takes while it is awake.
                      type: number
                    state:
                      description: '`Awake` or `Asleep` once it serves. Before that `Pending`, `Cold`,
                        `Starting` or `Failed`.'
                      type: string
                  required:
                  - host
                  - pool
                  - memoryShare
                  - state
              prefill:
                type: object
                description: 'With `disaggregation`: the prefill pods, which the other fields here leave
                  out.'
                properties:
                  replicas:
                    type: integer
                    description: The engine pods that exist.
                  readyReplicas:
                    type: integer
                    description: The engine pods that can serve.
                  pools:
                    description: Where the replicas are placed.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The GPUPool; `default` while the cluster has none.
                          type: string
                        replicas:
                          description: The replicas placed on it.
                          type: integer
                        readyReplicas:
                          description: Its engine pods that can serve.
                          type: integer
                        shares:
                          description: The share of requests that gateways should send to it, for prompts
                            of up to 128 tokens, 256, and so on by doubling. Unset unless the plan divides
                            requests between pools.
                          type: array
                          items:
                            type: number
                            minimum: 0
                      required:
                      - name
                      - replicas
                      - readyReplicas
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  offerings:
                    description: The shapes in which those replicas run.
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          description: The pool and the shape, such as `h100/tp4`. Its pods carry this
                            in an annotation.
                          type: string
                        pool:
                          description: The GPUPool.
                          type: string
                        parallelism:
                          type: object
                          description: How one replica spreads over GPUs.
                          properties:
                            tensor:
                              description: The GPUs over which each layer is split.
                              type: integer
                            pipeline:
                              description: The stages into which the layers are divided.
                              type: integer
                            data:
                              description: The ranks that each run attention for their own requests.
                              type: integer
                            expert:
                              description: Whether each GPU holds whole experts.
                              type: boolean
                            nodes:
                              description: The pods of one replica.
                              type: integer
                          required:
                          - tensor
                          - pipeline
                          - data
                          - expert
                          - nodes
                        gpus:
                          description: The GPUs of one replica.
                          type: integer
                        replicas:
                          description: The replicas placed on it.
                          type: integer
                        readyReplicas:
                          description: Those that can serve.
                          type: integer
                        kvTokens:
                          type: integer
                          description: The tokens that one replica's KV cache should hold. Unset if that
                            cannot be estimated.
                        contextTokens:
                          type: integer
                          description: The longest sequence that one replica should serve. Unset likewise.
                        pricePerHour:
                          type: number
                          description: The price of one replica.
                        shares:
                          description: As in `pools`, for this offering alone.
                          type: array
                          items:
                            type: number
                            minimum: 0
                      required:
                      - name
                      - pool
                      - parallelism
                      - gpus
                      - replicas
                      - readyReplicas
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
                  longestContext:
                    type: integer
                    description: The longest sequence for which a replica runs, or would be started.
                  sizedFor:
                    type: string
                    description: A digest of the fields that decided those shapes. They are kept until
                      it changes.
                  scaling:
                    type: object
                    description: The last decision about replicas.
                    properties:
                      policy:
                        description: The policy in force.
                        type: string
                      reason:
                        description: The kind of decision, in one CamelCase word. `NoData` means that
                          the fleet is held.
                        type: string
                      message:
                        description: What was seen, and what was chosen.
                        type: string
                      costPerHour:
                        type: number
                        description: The price of what was chosen. Unset if a pool in use has no price.
                      limit:
                        type: string
                        description: What kept the fleet from being the one that demand alone asks for.
                      decidedAt:
                        description: When the decision was made, in RFC 3339.
                        type: string
                      state:
                        description: 'What a restarted operator carries on from: the plan, fitted latency
                          models and start-up times. Its format may change.'
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    required:
                    - policy
                    - reason
                    - message
                    - decidedAt
              rollout:
                type: object
                description: What tells an edit of the Model from a change around it.
                properties:
                  specDigest:
                    type: string
                    description: A digest of the fields that go into its pods.
                  adapterNeeds:
                    description: What its Adapters ask of its pods.
                    type: array
                    items:
                      type: string
                  isEdit:
                    type: boolean
                    description: Whether an edit of the Model, or a new Adapter, is being rolled out.
                      Only that may stop the last ready replica.
                  startedAt:
                    type: string
                    description: When a change of its pool or of tokenyard got its turn, in RFC 3339.
                  usesPools:
                    type: boolean
                    description: Whether it has run on a GPUPool. If so, it runs on no other node when
                      all pools are gone.
                  fetched:
                    type: string
                    description: A digest of the weights and the image that it need not wait for before
                      it takes GPUs.
                  isCachePathRefused:
                    type: boolean
                    description: Whether its namespace has refused a pod that mounts a pool's `cachePath`.
                  podsRefusedAt:
                    type: string
                    description: When Kubernetes refused its pods, in RFC 3339. After that it takes no
                      GPUs from other Models for a while.
              selector:
                type: string
                description: The label selector of the engine pods.
              servedName:
                type: string
                description: What clients send as `model`. Unset while something else has that name.
            description: What the operator last saw.
        required:
        - spec
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
