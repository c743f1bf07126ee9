"""Every benchmark behind a figure in the docs."""

from typing import NamedTuple

DATA = {
    "MOONCAKE": "mooncake-conversation.jsonl",
    "LENGTHS": "azure-conversation.csv",
    "RATES": "servegen-day-rate.csv",
    "TIMINGS": "aiconfigurator-silicon.csv",
    "CONFIGS": "model-configs",
}
"""The word that stands for each public file in a command, here and in the docs."""


class Benchmark(NamedTuple):
    name: str
    minutes: int
    """Roughly, on two cores."""
    command: str
    """What follows `python -m`."""
    needs: str = ""
    """`peers`, and the suite whose downloads it uses. It then runs with no route out."""


_FOUR_AND_FOUR = "--mooncake MOONCAKE --models 8B --fleets 4xH100,4xA100"
BENCHMARKS = [
    Benchmark("gateway-cost", 16, "benchmarks.gateway.cost", "peers test"),
    Benchmark("gateway-chunks", 5, "benchmarks.gateway.chunk_kinds", "test"),
    Benchmark("gateway-streams", 1, "benchmarks.gateway.open_streams", "peers test"),
    Benchmark("gateway-pauses", 2, "benchmarks.gateway.pauses", "test"),
    Benchmark("gateway-memory", 1, "benchmarks.gateway.body_memory", "test"),
    Benchmark("gateway-batch", 5, "benchmarks.gateway.batch_memory", "test"),
    Benchmark("gateway-soak", 5, "benchmarks.gateway.soak 50000", "test"),
    Benchmark("gateway-metrics", 1, "benchmarks.metrics_parser"),
    Benchmark("routing-cost", 1, "benchmarks.routing_cost"),
    Benchmark("routing-goodput", 40, "benchmarks.routing goodput --mooncake MOONCAKE"),
    Benchmark("routing-plain", 20, "benchmarks.routing goodput --mooncake MOONCAKE --no-refusals"),
    Benchmark("routing-lengths", 5, f"benchmarks.routing lengths {_FOUR_AND_FOUR}"),
    Benchmark("routing-gateways", 10, f"benchmarks.routing gateways {_FOUR_AND_FOUR}"),
    Benchmark("routing-overload", 5, f"benchmarks.routing overload {_FOUR_AND_FOUR}"),
    Benchmark("routing-live", 20, "benchmarks.live.goodput MOONCAKE", "peers test"),
    Benchmark("simulator-speed", 2, "benchmarks.routing speed --mooncake MOONCAKE"),
    Benchmark("simulator-fit", 1, "benchmarks.engine_speeds TIMINGS"),
    Benchmark("latency-tpot", 1, "benchmarks.latency_model TIMINGS"),
    Benchmark("latency-ttft", 5, "benchmarks.live.ttft_error", "test-real"),
    Benchmark("models-kv", 20, "benchmarks.kv_bytes CONFIGS"),
    Benchmark("models-parsers", 1, "benchmarks.parsers CONFIGS"),
    Benchmark("autoscaling-bursts", 20, "benchmarks.autoscaling.bursts LENGTHS MOONCAKE"),
    Benchmark("autoscaling-day", 45, "benchmarks.autoscaling.day RATES LENGTHS"),
    Benchmark("autoscaling-savings", 15, "benchmarks.autoscaling.savings"),
    Benchmark("autoscaling-shapes", 10, "benchmarks.autoscaling.shapes best CONFIGS"),
    Benchmark(
        "autoscaling-models", 3, "benchmarks.autoscaling.shapes many CONFIGS --check --requests 400"
    ),
    Benchmark("autoscaling-sharing", 5, "benchmarks.autoscaling.sharing"),
    Benchmark("autoscaling-solver", 1, "benchmarks.autoscaling.solver"),
    Benchmark("cache-store", 1, "benchmarks.kv_cache.store", "peers test-real"),
    Benchmark("cache-tiers", 10, "benchmarks.kv_cache.tiers coding MOONCAKE"),
    Benchmark("cache-one-offs", 1, "benchmarks.kv_cache.one_offs mixed --rate 3.8"),
    Benchmark("cache-split", 10, "benchmarks.kv_cache.split MOONCAKE"),
    Benchmark("cache-real", 10, "benchmarks.kv_cache.real", "test-real"),
    Benchmark("cache-identity", 4, "benchmarks.kv_cache.identity", "test-real"),
    Benchmark("adapters-placement", 1, "benchmarks.adapters.placement"),
    Benchmark("adapters-settling", 2, "benchmarks.adapters.settling", "test"),
    Benchmark("adapters-goodput", 3, "benchmarks.adapters.goodput"),
    Benchmark("tenants-limits", 3, "benchmarks.tenancy.limits", "test"),
    Benchmark("tenants-budgets", 3, "benchmarks.tenancy.budgets", "test"),
    Benchmark("tenants-fairness", 5, "benchmarks.tenancy.fairness"),
    Benchmark("tenants-next-turns", 4, "benchmarks.tenancy.next_turns"),
    Benchmark("background-simulated", 4, "benchmarks.background.simulated"),
    Benchmark("background-real", 5, "benchmarks.background.real", "test-real"),
    Benchmark("faults-slowness", 5, "benchmarks.slowness MOONCAKE LENGTHS"),
    Benchmark("faults-laptop", 4, "benchmarks.drills laptop", "test"),
    Benchmark("faults-cluster", 10, "benchmarks.drills cluster", "test-real"),
    Benchmark("faults-crowded", 25, "benchmarks.crowded_pools", "test"),
    Benchmark("operator-scale", 5, "benchmarks.operator_scale", "test"),
    Benchmark("operator-clients", 2, "benchmarks.kube_clients", "test"),
    Benchmark("cluster-scenarios", 20, "benchmarks.cluster", "test-real"),
]
