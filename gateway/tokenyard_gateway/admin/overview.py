"""From records and the fleet to the overview. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from tokenyard_core.wire.gpu_findings import Finding
from tokenyard_core.wire.overview import (
    ModelView,
    Overview,
    PodView,
    ReplicaCount,
    TenantView,
    Traffic,
)
from tokenyard_core.wire.request_record import RequestRecord
from tokenyard_gateway.fleet.health import Fault
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.pacing import paced
from tokenyard_gateway.telemetry.request_log import MAX_RECORDS, RequestLog
from tokenyard_gateway.tenancy.caller import UNRESTRICTED

_WINDOW_S, _STEP_S, _STEPS = 60.0, 5.0, 60
_MAX_NOTABLE_SHOWN = 8


async def overview(
    roles: Mapping[str, LiveModel],
    tenants: Sequence[str],
    faults: Mapping[str, Sequence[Finding]],
    request_log: RequestLog,
    started_at: float,
    now: float,
) -> Overview:
    records = request_log.recent
    known_since = records[0].ended_at if len(records) == MAX_RECORDS else started_at
    known_s = max(now - known_since, 1.0)
    window_s = min(known_s, _WINDOW_S)
    by_model: dict[str | None, list[RequestRecord]] = defaultdict(list)
    by_tenant: dict[str, list[RequestRecord]] = {name: [] for name in tenants}
    async for record in paced(list(reversed(records))):
        if (age_s := now - record.ended_at) >= _STEP_S * _STEPS:
            break
        by_model[record.model].append(record)
        is_tenants = tenants or record.tenant != UNRESTRICTED.name
        if is_tenants and age_s < window_s and not record.fell_back:
            by_tenant.setdefault(record.tenant, []).append(record)
    quiet = _history([], known_s, now)
    models = [
        _model(name, role, by_model[name], quiet, known_s, now)
        async for name, role in paced(sorted(roles.items()))
    ]
    return Overview(
        models,
        [_tenant(name, by_tenant[name], window_s) async for name in paced(sorted(by_tenant))],
        dict(faults),
        list(request_log.notable)[: -_MAX_NOTABLE_SHOWN - 1 : -1],
    )


def _model(
    name: str,
    model: LiveModel,
    records: Sequence[RequestRecord],
    quiet_history: list[Traffic | None],
    known_s: float,
    now: float,
) -> ModelView:
    window_s = min(known_s, _WINDOW_S)
    spec, pods, standing = model.spec, model.pods.values(), model.spec.standing
    ready = Counter(pod.backend.offering or "default" for pod in pods if not pod.engine)
    wanted = standing.replicas
    is_asleep = spec.may_sleep and not any(wanted.values())
    requests = {it.name: it.in_flight + it.other_in_flight for it in model.router.snapshot()}
    return ModelView(
        name=name,
        engine=spec.engine,
        state=standing.reason or ("Ready" if pods else "Asleep" if is_asleep else "Starting"),
        message=standing.message,
        slo_ttft_s=model.slo_ttft_s,
        slo_tpot_s=model.slo_tpot_s,
        slo_attainment=spec.slo_attainment,
        traffic=_traffic([it for it in records if now - it.ended_at < window_s], window_s),
        history=_history(records, known_s, now) if records else quiet_history,
        queued=model.router.waiting + model.admission.held + len(model.router.awaited_contexts),
        cache_hits=_cache_hits(model, records),
        cost_per_hour=model.cost_per_hour,
        pools=_counts(_by_pool(ready), _by_pool(wanted)),
        offerings=_counts(ready, wanted),
        pods=[
            PodView(
                pod.name,
                pod.backend.pool or "default",
                pod.backend.offering,
                _state(pod),
                requests.get(pod.name, 0),
                pod.stats.kv_usage,
                len(pod.sidecar.loaded) if pod.sidecar else None,
                pod.backend.hosted.host.name if pod.backend.hosted else None,
                pod.engine.wakes if pod.engine else None,
            )
            for pod in pods
        ],
        decisions=list(reversed(model.decisions)),
        adapters=[each.ref.name for each in spec.adapters],
    )


def _state(pod: Pod) -> str:
    if pod.engine and not pod.engine.is_awake:
        return Fault.UNREACHABLE.value if pod.engine.is_host_silent else pod.engine.state
    return fault.value if (fault := pod.health.ejected_for) else "serving"


def _counts(ready: Counter[str], wanted: Mapping[str, int]) -> list[ReplicaCount]:
    return [
        ReplicaCount(name, ready[name], wanted.get(name, 0 if wanted else ready[name]))
        for name in sorted({*ready, *wanted})
    ]


def _by_pool(by_offering: Mapping[str, int]) -> Counter[str]:
    return Counter(name.partition("/")[0] for name in Counter(by_offering).elements())


def _history(records: Sequence[RequestRecord], known_s: float, now: float) -> list[Traffic | None]:
    steps: list[list[RequestRecord]] = [[] for _ in range(_STEPS)]
    for record in records:
        steps[int(max(now - record.ended_at, 0) // _STEP_S)].append(record)
    history: list[Traffic | None] = []
    for age, step in enumerate(steps):
        seconds = min(known_s - age * _STEP_S, _STEP_S)
        history.append(_traffic(step, seconds) if seconds >= 1 else None)
    return history[::-1]


def _cache_hits(model: LiveModel, records: Sequence[RequestRecord]) -> dict[str, float]:
    """From the engines where they tell tiers apart, and otherwise from recent answers."""
    hits: dict[str, float] = defaultdict(float)
    prompt_tokens = 0
    for pod in model.pods.values():
        if pod.stats.hit_tokens:
            prompt_tokens += pod.stats.prompt_tokens_total or 0
            for tier, tokens in pod.stats.hit_tokens.items():
                hits[tier] += tokens
    if not hits:
        hits["gpu"] = sum(record.cached_tokens for record in records)
        prompt_tokens = sum(record.prompt_tokens for record in records)
    whole = max(prompt_tokens, sum(hits.values()))
    return {tier: tokens / whole for tier, tokens in hits.items()} if whole else {}


def _traffic(records: Sequence[RequestRecord], seconds: float) -> Traffic:
    return Traffic(
        len(records) / seconds,
        sum(record.status >= 500 or record.status == 429 for record in records) / seconds,
        _attainment(records),
        *_percentiles([record.ttft_s for record in records]),
        *_percentiles([record.tpot_s for record in records]),
    )


def _tenant(name: str, records: Sequence[RequestRecord], seconds: float) -> TenantView:
    return TenantView(
        name,
        len(records) / seconds,
        sum(record.prompt_tokens + record.output_tokens for record in records) / seconds,
        sum(record.status == 429 and record.model is None for record in records) / seconds,
        _attainment(records),
    )


def _attainment(records: Sequence[RequestRecord]) -> float | None:
    judged = [record.met_slo for record in records if record.met_slo is not None]
    return sum(judged) / len(judged) if judged else None


def _percentiles(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    known = sorted(each for each in values if each is not None)
    return (known[len(known) // 2], known[len(known) * 9 // 10]) if known else (None, None)
