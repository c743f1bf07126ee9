"""The fleet at a glance, as one gateway sees it. Traffic figures are for its last minute."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from tokenyard_core.wire.gpu_findings import Finding
from tokenyard_core.wire.request_record import RequestRecord


class ScalingDecision(Struct, frozen=True):
    at: float
    reason: str
    message: str


class Traffic(Struct, frozen=True):
    requests_per_s: float = 0.0
    failed_per_s: float = 0.0
    attainment: float | None = None
    ttft_p50_s: float | None = None
    ttft_p90_s: float | None = None
    tpot_p50_s: float | None = None
    tpot_p90_s: float | None = None


class ReplicaCount(Struct, frozen=True):
    """On one pool, or of one offering."""

    name: str
    ready: int
    wanted: int


class PodView(Struct, frozen=True):
    name: str
    pool: str
    offering: str | None
    state: str
    """`serving`, or the fault for which it is ejected."""
    requests: int
    kv_usage: float | None
    adapters: int | None
    host: str | None = None
    """Set if it shares that host's GPU. `state` may then be the host's word, such as `asleep`."""
    wakes: int | None = None


class ModelView(Struct, frozen=True):
    name: str
    """A prefill role is listed after its model, as `NAME#prefill`."""
    engine: str
    state: str
    message: str
    slo_ttft_s: float | None
    slo_tpot_s: float | None
    slo_attainment: float
    traffic: Traffic
    history: list[Traffic | None]
    """The last five minutes in equal steps, oldest first. None before the gateway's memory."""
    queued: int
    cache_hits: dict[str, float]
    """The share of prompt tokens that each tier has had, since the pods started."""
    cost_per_hour: float | None
    pools: list[ReplicaCount]
    offerings: list[ReplicaCount]
    """The same replicas by pool and shape: `h100/tp4`."""
    pods: list[PodView]
    decisions: list[ScalingDecision]
    """Newest first."""
    adapters: list[str]


class TenantView(Struct, frozen=True):
    name: str
    requests_per_s: float
    tokens_per_s: float
    limited_per_s: float
    attainment: float | None


class BatchView(Struct, frozen=True):
    id: str
    tenant: str
    models: list[str]
    status: str
    """As in OpenAI's API."""
    total: int
    completed: int
    failed: int
    tokens: int
    created_at: int
    expires_at: int
    ended_at: int | None


class Overview(Struct, frozen=True):
    models: list[ModelView]
    tenants: list[TenantView]
    gpu_faults: dict[str, Sequence[Finding]]
    """By node."""
    notable: list[RequestRecord]
    """The last requests that failed, were retried or missed their SLO."""
    gateways: int = 1
    batches: list[BatchView] = []
    """Those that are open at any gateway, and the last that ended. Newest first."""


def merged(overviews: Sequence[Overview]) -> Overview:
    """Rates add up. Of percentiles, which cannot be merged, the worst is kept."""
    first = overviews[0]
    models = []
    for model in first.models:
        views = [view for each in overviews for view in each.models if view.name == model.name]
        traffic, queued = _sum([view.traffic for view in views]), sum(it.queued for it in views)
        models.append(structs.replace(model, traffic=traffic, queued=queued, history=[]))
    tenants = []
    for name in sorted({tenant.name for each in overviews for tenant in each.tenants}):
        own = [tenant for each in overviews for tenant in each.tenants if tenant.name == name]
        rates = ((it.requests_per_s, it.tokens_per_s, it.limited_per_s) for it in own)
        requests, tokens, limited = map(sum, zip(*rates, strict=True))
        tenants.append(TenantView(name, requests, tokens, limited, _attainment(own)))
    notable = sorted((s for each in overviews for s in each.notable), key=lambda it: -it.at)
    return Overview(models, tenants, first.gpu_faults, notable, len(overviews), first.batches)


def _sum(parts: Sequence[Traffic]) -> Traffic:
    def worst(values: Iterable[float | None]) -> float | None:
        return max((each for each in values if each is not None), default=None)

    return Traffic(
        sum(each.requests_per_s for each in parts),
        sum(each.failed_per_s for each in parts),
        _attainment(parts),
        *map(worst, zip(*(structs.astuple(each)[3:] for each in parts), strict=True)),
    )


def _attainment(parts: Sequence[Traffic | TenantView]) -> float | None:
    judged = [(it.attainment, it.requests_per_s) for it in parts if it.attainment is not None]
    rate = sum(weight for _, weight in judged)
    return sum(share * weight for share, weight in judged) / rate if rate else None
