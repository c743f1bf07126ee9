# Generated from the specs by: python -m tokenyard_core.specs
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tenants.tokenyard.dev
spec:
  group: tokenyard.dev
  scope: Namespaced
  names:
    kind: Tenant
    plural: tenants
    singular: tenant
    categories:
    - tokenyard
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Priority
      type: integer
      jsonPath: .spec.priority
    - name: Weight
      type: integer
      jsonPath: .spec.weight
    - name: Requests/min
      type: integer
      jsonPath: .spec.limits.requestsPerMinute
    - name: Tokens/min
      type: integer
      jsonPath: .spec.limits.tokensPerMinute
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A team, with its keys and limits. Only those in the gateway's namespace count.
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
            description: Its keys, and what they may use.
            properties:
              keyHashes:
                description: The SHA-256 of each key that has no name and never expires.
                type: array
                items:
                  type: string
                  maxLength: 64
                  pattern: ^(?:[0-9a-f]{64})$
                maxItems: 256
                x-kubernetes-list-type: set
              keys:
                description: Its other keys.
                type: array
                items:
                  type: object
                  properties:
                    name:
                      description: What usage calls it.
                      type: string
                      maxLength: 63
                      pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
                    hash:
                      description: Its SHA-256.
                      type: string
                      maxLength: 64
                      pattern: ^(?:[0-9a-f]{64})$
                    expires:
                      type: string
                      description: The day, such as 2027-01-31, or the time from which it is refused.
                        UTC, unless it says.
                      maxLength: 40
                      pattern: ^(?:([1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|([1-9][0-9](0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29)([T
                        ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?(Z|[+-]([01][0-9]|2[0-3])(:?[0-5][0-9])?)?)?)$
                  required:
                  - name
                  - hash
                maxItems: 256
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              oidc:
                type: object
                description: Which tokens of the gateway's `--oidc-issuer` count as its keys.
                properties:
                  claim:
                    description: Such as `groups`, `sub`, or `kubernetes.io/namespace` for a ServiceAccount's
                      namespace.
                    type: string
                    maxLength: 253
                    minLength: 1
                  values:
                    description: A token belongs to this Tenant if that claim is, or lists, one of these.
                    type: array
                    items:
                      type: string
                      maxLength: 512
                      minLength: 1
                    maxItems: 1024
                    minItems: 1
                required:
                - claim
                - values
              budget:
                type: object
                description: The most that its requests may cost, over all gateways and models.
                properties:
                  amount:
                    description: In the currency of the pools' `pricePerHour`.
                    type: number
                    maximum: 1000000000000
                    minimum: 0
                  period:
                    description: It renews at the start of each, in UTC.
                    type: string
                    enum:
                    - day
                    - month
                required:
                - amount
                - period
              models:
                type: array
                description: The served names that it may see and call, in which `*` stands for any text.
                  Unset, all.
                items:
                  type: string
                  maxLength: 253
                  pattern: ^(?:[A-Za-z0-9*][A-Za-z0-9._:/@+*-]*)$
                maxItems: 1024
                x-kubernetes-list-type: set
              limits:
                type: object
                description: Summed over all gateways and models.
                properties:
                  requestsPerMinute:
                    type: integer
                    description: Unset, no limit, as for the others.
                    maximum: 1000000000
                    minimum: 1
                  tokensPerMinute:
                    type: integer
                    description: Prompt and output tokens together.
                    maximum: 1000000000000
                    minimum: 1
                  concurrency:
                    type: integer
                    description: Requests open at once.
                    maximum: 1000000
                    minimum: 1
                default: {}
              priority:
                description: Where requests wait, a higher priority goes first, and a lower one is shed
                  first.
                type: integer
                maximum: 100
                minimum: -100
                default: 0
              weight:
                description: Its share of tokens among the waiting tenants of its priority.
                type: integer
                maximum: 1000
                minimum: 1
                default: 1
              cacheGroup:
                type: string
                description: Tenants that name the same group share cached prompts. Unset, it shares with
                  none.
                maxLength: 63
                pattern: ^(?:[a-z0-9](?:[-a-z0-9]*[a-z0-9])?(?:\.[a-z0-9](?:[-a-z0-9]*[a-z0-9])?)*)$
              maySteer:
                description: Lets its requests set the engine's `priority`, and choose a session.
                type: boolean
                default: false
            default:
              limits: {}
              priority: 0
              weight: 1
              maySteer: false
