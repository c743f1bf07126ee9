# A plain Prometheus rule file. It expects the jobs tokenyard-gateway and tokenyard-operator.
groups:
  - name: tokenyard
    rules:
      - alert: TokenyardGatewayDown
        expr: absent(up{job="tokenyard-gateway"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway answers, so no model can be reached.
          description: Run `tokenyard preflight`, and read the gateway pods' events and logs.

      - alert: TokenyardRequestsFailing
        expr: |
          sum by (model) (rate(tokenyard_requests_total{status=~"5.."}[5m]))
            / sum by (model) (rate(tokenyard_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail."
          description: Run `tokenyard status`, and `tokenyard explain` with a failed request's id.

      # The long window makes it matter, and the short one ends it soon after the cause.
      - alert: TokenyardSLOMissed
        expr: |
          sum by (model) (rate(tokenyard_slo_requests_total{result="met"}[30m]))
            / sum by (model) (rate(tokenyard_slo_requests_total[30m]))
            < max by (model) (tokenyard_slo_attainment_target_ratio)
          and
          sum by (model) (rate(tokenyard_slo_requests_total{result="met"}[5m]))
            / sum by (model) (rate(tokenyard_slo_requests_total[5m]))
            < max by (model) (tokenyard_slo_attainment_target_ratio)
          and
          sum by (model) (increase(tokenyard_slo_requests_total[30m])) >= 50
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the requests for {{ $labels.model }} meet its SLO."
          description: The Model's `status.scaling` says what keeps it from growing.

      - alert: TokenyardModelNotWaking
        expr: sum by (model) (tokenyard_held_requests) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests have waited 15 minutes for {{ $labels.model }} to start."
          description: The Model's Ready condition says what it waits for.

      - alert: TokenyardPodEjected
        expr: min by (model, backend) (tokenyard_backend_available) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A gateway keeps the pod {{ $labels.backend }} of {{ $labels.model }} out of routing."
          description: It fails or is slow, or that gateway cannot reach it. Read the pod's log.

      - alert: TokenyardGatewayBusy
        expr: rate(process_cpu_seconds_total{job="tokenyard-gateway"}[5m]) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} has nearly used up its one core."
          description: Raise gateway.replicas, or turn gateway.autoscaling on.

      - alert: TokenyardRedisUnreachable
        expr: tokenyard_redis_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot reach Redis."
          description: It still serves, but shares no load, limits or usage with the others.

      - alert: TokenyardTenantLimited
        expr: sum by (tenant) (rate(tokenyard_tenant_limited_requests_total[5m])) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The Tenant {{ $labels.tenant }} has been at its limits for 30 minutes."
          description: Raise its `limits`, or have its clients slow down.

      - alert: TokenyardOperatorDown
        expr: absent(tokenyard_operator_leading)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No operator leads. Models keep serving, but none is changed, scaled or woken.
          description: Run `tokenyard preflight`, and read the operator pods' logs.

      # Without the reason, which changes with each turn of a crash loop.
      - alert: TokenyardBudgetNearlySpent
        expr: max by (tenant) (tokenyard_tenant_budget_spent) / max by (tenant) (tokenyard_tenant_budget) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} has spent {{ $value | humanizePercentage }} of its budget."
          description: Once it is spent, its requests are refused until it renews. `tokenyard usage --by-key` shows where it went.

      - alert: TokenyardResourceNotReady
        expr: max by (kind, resource) (tokenyard_resource_ready) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.kind }} {{ $labels.resource }} has not been ready for 30 minutes."
          description: Its Ready condition says why, and what to do.

      - alert: TokenyardGPUFault
        expr: max by (node, gpu, code, action) (tokenyard_gpu_finding{action!="none"})
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.code }} on {{ $labels.node }}, {{ $labels.gpu }}, calls for {{ $labels.action }}."
          description: The Node's events say what tokenyard has done, and what is left to do.

      - alert: TokenyardNodeQuarantined
        expr: max by (node) (tokenyard_node_quarantined)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The GPUs of {{ $labels.node }} have been out of use for an hour."
          description: The Node's events say how to repair it, and how to lift the quarantine.
