"""What the gateway serves, and the one interface through which it learns that.

Kubernetes watches, laptop mode and `--backend` URLs each implement `FleetSource`. A source
publishes whole snapshots, so the gateway has nothing to undo when a source fails: it keeps
serving the last one. A snapshot holds only what `served_names` accepts, so no name is in it twice.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from tokenyard_core.engines import ENGINES
from tokenyard_core.engines.launch import TRANSFER_PORT
from tokenyard_core.facts import ModelFacts
from tokenyard_core.offerings import Offering
from tokenyard_core.offerings.names import pool_in
from tokenyard_core.served_names import NameRefusal
from tokenyard_core.specs import Adapter, GPUPool, Model, ModelRoute, Tenant
from tokenyard_core.specs.model import SLO
from tokenyard_core.wire.gpu_findings import Finding
from tokenyard_core.wire.overview import LastStart, ScalingDecision
from tokenyard_core.wire.sidecar import AdapterRef

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Host:
    """GPUs that several models share."""

    name: str
    url: str
    """Of its supervisor, which takes its engines' key."""
    price_per_hour: float | None = None


@dataclass(frozen=True, slots=True)
class Hosted:
    """Where an engine lives that has no GPU of its own."""

    host: Host
    endpoint: str
    """What the host knows it by."""
    memory_share: float
    context_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Backend:
    """One engine server that is ready for traffic, or that its host will make ready."""

    name: str
    """Unique within a model, and the same on every gateway: a pod's name, or host and port."""
    url: str
    """The server's root, without `/v1` or a trailing slash."""
    api_key: str | None = field(default=None, repr=False)
    offering: str | None = None
    """By name: `h100/tp4`. None for an engine that someone else runs."""
    sidecar_url: str | None = None
    """Set if it can load adapters. The sidecar takes `api_key` too."""
    transfer_port: int = TRANSFER_PORT
    price_per_hour: float | None = None
    """Of the whole replica, or of its share of a host."""
    kv_identity: str | None = None
    """A prefill pod hands over only to a pod whose value is the same."""
    weights_identity: str | None = None
    """An answer that it began goes on only where this is the same, or is not known."""
    hosted: Hosted | None = None

    @property
    def pool(self) -> str | None:
        return self.offering and pool_in(self.offering)

    def is_same_server(self, other: "Backend") -> bool:
        """A new price leaves its health, connections and leases as they are."""
        if bool(self.hosted) != bool(other.hosted):
            return False
        return self == replace(other, price_per_hour=self.price_per_hour, hosted=self.hosted)


@dataclass(frozen=True, slots=True)
class ServedAdapter:
    ref: AdapterRef
    max_replicas: int | None = None


@dataclass(frozen=True, slots=True)
class Standing:
    """What whoever runs a model says of it. It is only shown."""

    reason: str = ""
    message: str = ""
    replicas: Mapping[str, int] = field(default_factory=dict)
    """By offering, whether or not they are ready."""
    decision: ScalingDecision | None = None
    last_start: LastStart | None = None


@dataclass(frozen=True, slots=True)
class ServedModel:
    """A name that clients may ask for. Without backends it is known, but unavailable."""

    name: str
    backends: tuple[Backend, ...]
    engine: str = "vllm"
    policy: str | None = None
    """None takes the gateway's own setting, as do the two targets below."""
    slo_ttft_s: float | None = None
    slo_tpot_s: float | None = None
    slo_attainment: float = SLO().attainment
    stored_responses: bool = False
    guards_media: bool = False
    """Its engines are known to fetch from no internal address."""
    may_sleep: bool = False
    """While it has no backends, requests wait for one."""
    scaling_metric: str | None = None
    """An engine metric to put in the demand report."""
    shares: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The autoscaler's plan: for each offering, its share of each prompt class."""
    offerings: Mapping[str, Offering] = field(default_factory=dict)
    """By name: those of its backends, where the model's facts are known."""
    adapters: tuple[ServedAdapter, ...] = ()
    adapters_per_batch: int = 0
    prefill: "ServedModel | None" = None
    """Its prefill pods, under the same name. `backends` are then those that decode."""
    min_prefill_tokens: int = 0
    standing: Standing = Standing()
    unready_prices: tuple[float | None, ...] = ()
    """By the hour, of replicas that hold GPUs without serving: starting, crashing or stopping."""
    are_pools_priced: bool = False
    """All those on which a replica might be started."""
    longest_context_tokens: int = 0
    """A request waits for a replica to be started with up to this context."""
    allowed_context_tokens: int | None = None
    """By the model's own files."""
    preloaded_adapters: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """Those that someone else loads on its engines, with the backends that list each."""

    @property
    def names(self) -> list[str]:
        return [self.name, *self.preloaded_adapters]


@dataclass(frozen=True, slots=True, kw_only=True)
class RoleAdvice:
    """What whoever runs a role has worked out. The gateway serves it without any of this too."""

    facts: ModelFacts | None = None
    shares: Mapping[str, Sequence[float]] = field(default_factory=dict)
    longest_context_tokens: int = 0
    standing: Standing = Standing()


def served_model(
    model: Model,
    backends: Sequence[Backend],
    offerings: Iterable[Offering],
    advice: RoleAdvice,
    adapters: Sequence[Adapter] = (),
) -> ServedModel:
    spec, room = model.spec, model.with_adapters().spec.adapters
    engine = ENGINES[spec.engine.name]
    by_name = {each.name: each for each in offerings}
    return ServedModel(
        model.served_name,
        tuple(backends),
        engine=spec.engine.name,
        policy=spec.routing.policy,
        slo_ttft_s=spec.slo.ttft_s,
        slo_tpot_s=spec.slo.tpot_s,
        slo_attainment=spec.slo.attainment,
        stored_responses=spec.stored_responses,
        guards_media=engine.needs_guard or engine.is_simulated,
        may_sleep=spec.may_sleep,
        scaling_metric=spec.scaling.metric,
        shares=advice.shares,
        offerings=by_name,
        are_pools_priced=all(each.price_per_hour is not None for each in by_name.values()),
        adapters=tuple(ServedAdapter(it.ref, it.spec.max_replicas) for it in adapters),
        adapters_per_batch=room.limits.per_batch if room else 0,
        standing=advice.standing,
        longest_context_tokens=advice.longest_context_tokens,
        allowed_context_tokens=advice.facts.context_tokens if advice.facts else None,
        min_prefill_tokens=spec.disaggregation.min_prompt_tokens if spec.disaggregation else 0,
    )


def log_new_refusals(refusals: Sequence[NameRefusal], before: Sequence[NameRefusal]) -> None:
    logged = {(each.claim.key, each.claim.kind, each.message) for each in before}
    for each in refusals:
        if (each.claim.key, each.claim.kind, each.message) not in logged:
            kind, name = each.claim.kind.__name__, each.claim.key[1]
            _log.warning("Refusing the %s %s: %s", kind, name, each.message)


class Publish(Protocol):
    def __call__(
        self,
        models: Sequence[ServedModel],
        tenants: Sequence[Tenant] = (),
        routes: Sequence[ModelRoute] = (),
        gpu_faults: Mapping[str, Sequence[Finding]] = {},
        pools: Sequence[GPUPool] = (),
        *,
        is_partial: bool = False,
    ) -> None:
        """`is_partial` while a backend has yet to say what it serves."""


class FleetSource(Protocol):
    async def run(self, publish: Publish) -> None:
        """Publish the fleet, and again on every change, until cancelled.

        Call `publish` on the running event loop. The gateway is not ready before the first call.
        """
