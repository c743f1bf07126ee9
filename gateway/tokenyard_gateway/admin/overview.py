"""From records and the fleet to the overview. No I/O."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from tokenyard_core.offerings.names import pool_in
from tokenyard_core.wire.gpu_findings import Finding
from tokenyard_core.wire.overview import (
    ModelView,
    Overview,
    PodView,
    ReplicaCount,
    TenantView,
    Traffic,
)
from tokenyard_core.wire.overview.health import is_faulty, judged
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
        judged(_model(name, role, by_model[name], quiet, known_s, now))
        async for name, role in paced(sorted(roles.items()))
    ]
    return Overview(
        models,
        [_tenant(name, by_tenant[name], window_s) async for name in paced(sorted(by_tenant))],
        dict(faults),
        _notable(request_log),
    )


def _notable(request_log: RequestLog) -> list[RequestRecord]:
    """With only the last refusal of each tenant that is at a limit."""
    limited = {record.tenant: record for record in request_log.limited}
    latest = [*list(request_log.notable)[-_MAX_NOTABLE_SHOWN:], *limited.values()]
    return sorted(latest, key=lambda it: -it.ended_at)[:_MAX_NOTABLE_SHOWN]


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
    last_minute = [it for it in records if now - it.ended_at < window_s]
    used = {attempt.backend for it in last_minute for attempt in it.attempts}
    requests = {it.name: it.in_flight + it.other_in_flight for it in model.router.snapshot()}
    views = [_pod(pod, requests.get(pod.name, 0), was_used=pod.name in used) for pod in pods]
    replicas = [pod for pod in views if not pod.host]
    ready = Counter(pod.offering or "default" for pod in replicas if not is_faulty(pod))
    wanted = standing.replicas or Counter(pod.offering or "default" for pod in replicas)
    is_asleep = spec.may_sleep and not any(wanted.values())
    return ModelView(
        name=name,
        engine=spec.engine,
        reason=standing.reason or ("Ready" if pods else "Asleep" if is_asleep else "Starting"),
        message=standing.message,
        slo_ttft_s=model.slo_ttft_s,
        slo_tpot_s=model.slo_tpot_s,
        slo_attainment=spec.slo_attainment,
        traffic=_traffic(last_minute, window_s),
        history=_history(records, known_s, now) if records else quiet_history,
        queued=model.router.waiting + model.admission.held + len(model.router.awaited_contexts),
        cache_hits=_cache_hits(model, records),
        cost_per_hour=model.cost_per_hour,
        pools=_counts(_by_pool(ready), _by_pool(wanted)),
        offerings=_counts(ready, wanted),
        pods=views,
        decisions=list(reversed(model.decisions)),
        adapters=[each.ref.name for each in spec.adapters],
        last_start=standing.last_start,
    )


def _pod(pod: Pod, requests: int, *, was_used: bool) -> PodView:
    quiet_s = asyncio.get_running_loop().time() - pod.busy_at
    return PodView(
        name=pod.name,
        pool=pod.backend.pool or "default",
        offering=pod.backend.offering,
        state=_state(pod),
        requests=requests,
        kv_usage=pod.stats.kv_usage,
        adapters=len(pod.sidecar.loaded) if pod.sidecar else None,
        host=pod.backend.hosted.host.name if pod.backend.hosted else None,
        wakes=pod.engine.wakes if pod.engine else None,
        cost_per_hour=pod.cost_per_hour,
        is_idle=not (requests or was_used) and quiet_s >= _WINDOW_S,
    )


def _state(pod: Pod) -> str:
    if pod.engine and not pod.engine.is_awake:
        return Fault.UNREACHABLE.value if pod.engine.is_host_silent else pod.engine.state
    return fault.value if (fault := pod.health.fault) else "serving"


def _counts(ready: Counter[str], wanted: Mapping[str, int]) -> list[ReplicaCount]:
    return [
        ReplicaCount(name, ready[name], wanted.get(name, 0)) for name in sorted({*ready, *wanted})
    ]


def _by_pool(by_offering: Mapping[str, int]) -> Counter[str]:
    return Counter(pool_in(name) for name in Counter(by_offering).elements())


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
    failed = sum(record.status >= 500 for record in records)
    refused = sum(record.status == 429 for record in records)
    return Traffic(
        len(records) / seconds,
        (failed + refused) / seconds,
        _attainment(records),
        *_percentiles([record.ttft_s for record in records]),
        *_percentiles([record.tpot_s for record in records]),
        len(records),
        failed,
        refused,
    )


def _tenant(name: str, records: Sequence[RequestRecord], seconds: float) -> TenantView:
    limited = sum(record.status == 429 and record.model is None for record in records)
    return TenantView(
        name,
        len(records) / seconds,
        sum(record.prompt_tokens + record.output_tokens for record in records) / seconds,
        limited / seconds,
        _attainment(records),
        limited,
    )


def _attainment(records: Sequence[RequestRecord]) -> float | None:
    judged = [record.met_slo for record in records if record.met_slo is not None]
    return sum(judged) / len(judged) if judged else None


def _percentiles(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    known = sorted(each for each in values if each is not None)
    return (known[len(known) // 2], known[len(known) * 9 // 10]) if known else (None, None)
