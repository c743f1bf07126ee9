"""Metrics that are read when scraped, so that they cost requests nothing and cannot drift."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from tokenyard_gateway.admin.batches import batch_metrics
from tokenyard_gateway.app import Gateway
from tokenyard_gateway.fleet.leases.hosted_engine import HostedEngine
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.pacing import paced
from tokenyard_gateway.telemetry.exposition import counter, gauge, labels
from tokenyard_gateway.tenancy.usage.recorder import UsageRecorder
from tokenyard_gateway.tenancy.usage.rows import Used

_Row = tuple[str, Sequence[float | None]]
"""Labels, and a value for each metric of one table below."""

_NO_LINE = ""
"""Yielded while gathering, so that requests can run."""

_MODEL_GAUGES = {
    "queued_requests": "Requests that wait at the gateway for a pod.",
    "held_requests": "Requests that wait for a sleeping model to start.",
    "background_queued_requests": "Flex and batch requests that wait for spare capacity.",
    "background_running_requests": "Flex and batch requests on pods.",
    "slo_attainment_ratio": "The share of the last 1,000 requests that met the SLO.",
    "slo_attainment_target_ratio": "The share that should.",
}
_BACKEND_GAUGES = {
    "backend_in_flight_requests": "This gateway's online requests on a pod.",
    "backend_available": "1 while a pod is in routing, 0 while it is ejected.",
    "backend_ttft_prediction_error_ratio": "Median relative error of recent TTFT predictions.",
    "backend_tpot_prediction_error_ratio": "Median relative error of recent TPOT predictions.",
    "backend_other_in_flight_requests": "Requests on a pod that this gateway did not send.",
    "backend_cached_blocks": "Blocks of prompt text that a pod's cache is believed to hold.",
    "backend_kv_events": "1 while a pod's KV events are followed, 0 while its cache is modelled.",
}
_ENGINE_GAUGES = {
    "engine_running_requests": "Requests that an engine is running, whoever sent them.",
    "engine_waiting_requests": "Requests in an engine's own queue.",
    "engine_kv_usage_ratio": "The share of an engine's KV cache that its requests hold.",
    "engine_loaded_adapters": "Adapters that a pod has loaded.",
}
_ENGINE_COUNTERS = {
    "engine_tokens": ("kind", "Tokens that an engine has processed: prompt or output."),
    "engine_cache_hit_tokens": ("tier", "Prompt tokens found in a tier: gpu, host or redis."),
    "engine_prefill_saved_seconds": ("tier", "How long computing those would have taken."),
    "engine_redis_bytes": ("direction", "KV that an engine has loaded from Redis, or saved."),
}


async def metrics_page(gateway: Gateway, *, names_tenants: bool) -> bytes:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    page = bytearray(generate_latest(registry))
    usage = chain(_usage(gateway.recorder), _budgets(gateway)) if names_tenants else ()
    for lines in gateway.metrics.lines(), _current_state(gateway), batch_metrics(gateway), usage:
        async for line in paced(lines):
            page += line.encode(errors="replace")
    return bytes(page)


def _current_state(gateway: Gateway) -> Iterator[str]:
    site = gateway.site
    yield from gauge("open_requests", "Requests being served.", [("", len(site.answering))])
    yield from gauge("held_body_bytes", "Request bodies in memory.", [("", site.memory.held_bytes)])
    if peers := gateway.catalogue.peers:
        text = "1 while Redis carries messages."
        yield from gauge("redis_connected", text, [("", peers.channel.connected)])
    models: list[_Row] = []
    backends: list[_Row] = []
    engines: list[_Row] = []
    hosted: list[tuple[str, HostedEngine, float | None]] = []
    totals: list[tuple[str, Sequence[Mapping[str, float | None]]]] = []
    for name, model in list(gateway.catalogue.roles.items()):
        slo = model.metrics
        waiting = (model.router.waiting, model.admission.held, *model.router.background)
        models.append((slo.label, (*waiting, slo.attainment, slo.attainment_target)))
        for routed in model.router.snapshot():
            pod, which = model.pods[routed.name], labels(backend=routed.name, model=name)
            values = (routed.in_flight, routed.available, routed.ttft_error, routed.tpot_error)
            knowledge = (routed.other_in_flight, routed.indexed_blocks, pod.labels is not None)
            backends.append((which, (*values, *knowledge)))
            engines.append((which, _engine_gauges(pod)))
            totals.append((which, _engine_totals(pod)))
            if pod.engine and pod.backend.hosted:
                where = labels(backend=pod.name, host=pod.backend.hosted.host.name, model=name)
                hosted.append((where, pod.engine, pod.cost_per_hour))
        yield _NO_LINE
    yield from _shared_engines(hosted)
    tables = (_MODEL_GAUGES, models), (_BACKEND_GAUGES, backends), (_ENGINE_GAUGES, engines)
    for texts, rows in tables:
        for column, (name, text) in enumerate(texts.items()):
            yield from gauge(name, text, ((which, row[column]) for which, row in rows))
    for column, (name, (label, text)) in enumerate(_ENGINE_COUNTERS.items()):
        samples = (
            (f"{which},{labels(**{label: part})}", total)
            for which, row in totals
            for part, total in row[column].items()
        )
        yield from counter(name, text, samples)


def _shared_engines(rows: Sequence[tuple[str, HostedEngine, float | None]]) -> Iterator[str]:
    text = "1 while an engine on a shared GPU is awake."
    yield from gauge("shared_engine_awake", text, ((it, each.is_awake) for it, each, _ in rows))
    text = "Times that its host has woken or restarted it."
    yield from counter("shared_engine_wakes", text, ((it, each.wakes) for it, each, _ in rows))
    text = "Its part of its host's price, idle time included."
    yield from gauge("shared_engine_cost_per_hour", text, ((it, cost) for it, _, cost in rows))


def _usage(recorder: UsageRecorder) -> Iterator[str]:
    sums: defaultdict[str, Used] = defaultdict(Used)
    for (*_, tenant, model), used in recorder.served():
        sums[labels(model=model, tenant=tenant)].add(used)
        yield _NO_LINE
    requests = ((which, used.requests) for which, used in sums.items())
    yield from counter("tenant_requests", "Requests that reached a pod.", requests)
    tokens = (
        (f'kind="{kind}",{which}', getattr(used, f"{kind}_tokens"))
        for which, used in sums.items()
        for kind in ("prompt", "cached", "output")
    )
    yield from counter("tenant_tokens", "Tokens charged: prompt, cached or output.", tokens)
    costs = ((which, used.cost) for which, used in sums.items())
    yield from counter("tenant_cost", "Estimated, in the currency of pools' prices.", costs)
    limited = ((labels(tenant=it), count) for it, count in list(recorder.times_limited.items()))
    yield from counter("tenant_limited_requests", "Refused by the tenant's limits.", limited)


def _budgets(gateway: Gateway) -> Iterator[str]:
    """Each gateway reports the same figures."""
    trackers = [(labels(tenant=name), it) for name, it in gateway.budgets.trackers.items()]
    amounts = ((which, it.budget.amount) for which, it in trackers)
    yield from gauge("tenant_budget", "For its day or month.", amounts)
    spent = ((which, it.spent) for which, it in trackers if it.is_known)
    yield from gauge("tenant_budget_spent", "So far in that period, through all gateways.", spent)


def _engine_gauges(pod: Pod) -> Sequence[float | None]:
    """The same names for every kind of engine. Each gateway reports the same figures."""
    stats, adapters = pod.stats, len(pod.sidecar.loaded) if pod.sidecar else None
    return stats.running, stats.waiting, stats.kv_usage, adapters


def _engine_totals(pod: Pod) -> Sequence[Mapping[str, float | None]]:
    stats, tiers = pod.stats, pod.stats.tiers
    tokens = {"prompt": stats.prompt_tokens_total, "output": stats.generated_tokens_total}
    moved = {"loaded": tiers.read_bytes, "saved": tiers.written_bytes} if tiers else {}
    return tokens, stats.hit_tokens or {}, dict(pod.saved_s), moved
