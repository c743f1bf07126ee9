# For `promtool test rules`: a healthy fleet raises nothing, and each fault raises its own alert.
rule_files: [../../charts/tokenyard/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: healthy, with a quiet model that has missed a few times and one that sleeps
    interval: 1m
    input_series:
      - {series: 'up{job="tokenyard-gateway", instance="a"}', values: 1x90}
      - {series: 'up{job="tokenyard-gateway", instance="b"}', values: 0x90}
      - {series: 'process_cpu_seconds_total{job="tokenyard-gateway"}', values: 0+30x90}
      - {series: 'process_cpu_seconds_total{job="other"}', values: 0+60x90}
      - {series: tokenyard_operator_leading, values: 1x90}
      - {series: 'tokenyard_requests_total{model="m", status="200"}', values: 0+99x90}
      - {series: 'tokenyard_requests_total{model="m", status="429"}', values: 0+50x90}
      - {series: 'tokenyard_requests_total{model="m", status="503"}', values: 0+1x90}
      - {series: 'tokenyard_slo_requests_total{model="m", result="met"}', values: 0+95x90}
      - {series: 'tokenyard_slo_requests_total{model="m", result="missed"}', values: 0+5x90}
      - {series: 'tokenyard_slo_attainment_target_ratio{model="m"}', values: 0.9x90}
      - {series: 'tokenyard_slo_requests_total{model="quiet", result="met"}', values: 0x90}
      - {series: 'tokenyard_slo_requests_total{model="quiet", result="missed"}', values: 0+1x90}
      - {series: 'tokenyard_slo_attainment_target_ratio{model="quiet"}', values: 0.9x90}
      - {series: 'tokenyard_held_requests{model="asleep"}', values: 0x80 3x9}
      - {series: 'tokenyard_backend_available{model="m", backend="p"}', values: 1x90}
      - {series: tokenyard_redis_connected, values: 1x90}
      - {series: 'tokenyard_tenant_limited_requests_total{tenant="t"}', values: 7x90}
      - {series: 'tokenyard_tenant_budget{tenant="t"}', values: 100x90}
      - {series: 'tokenyard_tenant_budget_spent{tenant="t"}', values: 79x90}
      - {series: 'tokenyard_resource_ready{kind="Model", resource="a/m"}', values: 1x90}
      - {series: 'tokenyard_gpu_finding{node="n", action="none"}', values: 1x90}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 90m, exp_samples: []}

  - name: everything is wrong
    interval: 1m
    input_series:
      - {series: 'up{job="tokenyard-gateway"}', values: 0x90}
      - {series: 'process_cpu_seconds_total{job="tokenyard-gateway"}', values: 0+58x90}
      - {series: 'tokenyard_requests_total{model="m", status="200"}', values: 0+90x90}
      - {series: 'tokenyard_requests_total{model="m", status="503"}', values: 0+10x90}
      - {series: 'tokenyard_slo_requests_total{model="m", result="met"}', values: 0+80x90}
      - {series: 'tokenyard_slo_requests_total{model="m", result="missed"}', values: 0+20x90}
      - {series: 'tokenyard_slo_attainment_target_ratio{model="m"}', values: 0.9x90}
      - {series: 'tokenyard_held_requests{model="m"}', values: 3x90}
      - {series: 'tokenyard_backend_available{model="m", backend="p"}', values: 0x90}
      - {series: tokenyard_redis_connected, values: 0x90}
      - {series: 'tokenyard_tenant_limited_requests_total{tenant="t"}', values: 0+1x90}
      - {series: 'tokenyard_tenant_budget{tenant="t"}', values: 100x90}
      - {series: 'tokenyard_tenant_budget_spent{tenant="t"}', values: 80x90}
      - {series: 'tokenyard_resource_ready{resource="a/m", reason="Loading"}', values: 0x69 stale}
      - {series: 'tokenyard_resource_ready{resource="a/m", reason="CrashLoop"}', values: _x70 0x20}
      - {series: 'tokenyard_gpu_finding{node="n", action="reset-gpu"}', values: 1x90}
      - {series: 'tokenyard_node_quarantined{node="n"}', values: 1x90}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 90m
        exp_samples: [{labels: "{}", value: 13}]
    alert_rule_test:
      - alertname: TokenyardSLOMissed
        eval_time: 90m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: Only 80% of the requests for m meet its SLO.
              description: The Model's `status.scaling` says what keeps it from growing.
