"""The fleet at a glance, as one gateway sees it. Traffic figures are for its last minute."""

from collections.abc import Sequence
from datetime import date
from typing import Literal

from msgspec import Struct

from tokenyard_core.wire.gpu_findings import Finding
from tokenyard_core.wire.request_record import RequestRecord

Health = Literal["failing", "degraded", "starting", "ok", "resting"]


class ScalingDecision(Struct, frozen=True):
    at: float
    reason: str
    message: str


class LastStart(Struct, frozen=True):
    """Where the time went, for a model's newest replica that became ready."""

    total_s: int
    parts_s: dict[str, int]


class Traffic(Struct, frozen=True):
    requests_per_s: float = 0.0
    failed_per_s: float = 0.0
    attainment: float | None = None
    ttft_p50_s: float | None = None
    ttft_p90_s: float | None = None
    tpot_p50_s: float | None = None
    tpot_p90_s: float | None = None
    requests: int = 0
    failed: int = 0
    refused: int = 0
    """With a 429. `failed_per_s` counts these too."""


class ReplicaCount(Struct, frozen=True):
    """On one pool, or of one offering."""

    name: str
    ready: int
    """Without those that the gateway has found faulty."""
    wanted: int


class PodView(Struct, frozen=True):
    name: str
    pool: str
    offering: str | None
    state: str
    """`serving`, or the fault that the gateway has found in it."""
    requests: int
    kv_usage: float | None
    adapters: int | None
    host: str | None = None
    """Set if it shares that host's GPU. `state` may then be the host's word, such as `asleep`."""
    wakes: int | None = None
    cost_per_hour: float | None = None
    is_idle: bool = False
    """It has done no work in the last minute."""


class ModelView(Struct, frozen=True):
    name: str
    """A prefill role is listed after its model, as `NAME#prefill`."""
    engine: str
    reason: str
    """What whoever runs it says, with `message`. The gateway may know of worse."""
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
    last_start: LastStart | None = None
    state: str = ""
    """One CamelCase word. This and the next two are filled in by `health.judged`."""
    health: Health = "ok"
    problems: list[str] = []


class BudgetView(Struct, frozen=True):
    amount: float
    period: str
    spent: float | None
    """By all gateways. None while usage cannot be read."""
    renews_on: date


class TenantView(Struct, frozen=True):
    name: str
    requests_per_s: float
    tokens_per_s: float
    limited_per_s: float
    attainment: float | None
    limited: int = 0
    budget: BudgetView | None = None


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


class Holding(Struct, frozen=True):
    """GPUs of a pool: one replica's, or a host's that several models share."""

    name: str
    is_shared: bool
    gpus: int
    models: dict[str, str]
    """With the state of each one's pod."""
    is_idle: bool
    cost_per_hour: float | None


class PoolView(Struct, frozen=True):
    name: str
    accelerator: str | None
    max_gpus: int | None
    awaited_gpus: int
    """Of replicas that are wanted and not ready. The costs here leave them out."""
    cost_per_hour: float | None
    idle_cost_per_hour: float | None
    holdings: list[Holding]
    awaited_by: list[str] = []
    """The models that `awaited_gpus` are for."""


class Alert(Struct, frozen=True):
    """Trouble that is no single model's."""

    about: Literal["fleet", "gpu", "tenant"]
    health: Health
    message: str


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
    pools: list[PoolView] = []
    routes: list[str] = []
    is_partial: bool = False
    """Discovery has yet to hear from a backend, or from the cluster."""
    alerts: list[Alert] = []
