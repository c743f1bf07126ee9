"""What `step` is told. Times are seconds on the clock that gives it `now`."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from tokenyard_core.offerings import Offering, Shape
from tokenyard_core.offerings.footprints import Footprint
from tokenyard_core.offerings.names import pool_in
from tokenyard_core.wire.demand import ModelDemand

Value = TypeVar("Value")
Amount = TypeVar("Amount", int, float)


def label(offering: str) -> str:
    """An offering's name for people, in which one GPU goes without saying: `l4`, `h100/tp4`."""
    return offering.removesuffix(f"/{Shape().name}").removeprefix("/")


def by_pool(amounts: Mapping[str, Amount]) -> dict[str, Amount]:
    """From amounts by offering."""
    totals: dict[str, Amount] = {}
    for name, amount in amounts.items():
        totals[pool_in(name)] = totals.get(pool_in(name), 0) + amount
    return totals


@dataclass(frozen=True, slots=True)
class Quota:
    namespace: str
    guaranteed_gpus: int = 0
    max_gpus: int | None = None


@dataclass(frozen=True, slots=True)
class Pool:
    name: str
    price_per_hour: float | None = None
    """Of one GPU. A pool without a price is used after every pool that has one."""
    max_gpus: int | None = None
    watts: float | None = None
    """Of one GPU. A pool that does not say is outside the power budget."""
    quotas: tuple[Quota, ...] = ()
    is_spot: bool = False
    host_bytes: float | None = None
    """The host memory that comes with one GPU, if that is known."""


@dataclass(frozen=True, slots=True)
class Standing:
    """What a model may claim where GPUs are short."""

    namespace: str = ""
    title: str = ""
    """What other models' explanations call it."""
    priority: int = 0
    may_preempt: bool = True
    """If not, its priority only puts it first in line for free GPUs."""
    is_admitted: bool = True
    """Kubernetes has let it have a pod of this priority. Until then it takes for one replica."""
    is_refused: bool = False
    """Its pods are refused, so it takes nothing, and anyone may have the GPUs that it leaves."""
    is_stuck: bool = False
    """It cannot start, so it takes nothing, and those that it outranks may have its GPUs."""
    is_pinned: bool = False
    """Its replicas cannot be stopped."""


LEAST_ALLOWED_MISSES = 0.002
"""The share of requests that may miss, however near to 1 the `attainment` is."""


@dataclass(frozen=True, slots=True)
class Targets:
    """Without either latency, replicas are kept from saturating."""

    ttft_s: float | None = None
    tpot_s: float | None = None
    attainment: float = 0.9


@dataclass(frozen=True, slots=True)
class Scaling:
    policy: Literal["slo", "kpa", "apa", "fixed"] = "slo"
    replicas: int = 1
    """For `fixed`, which ignores everything below."""
    min_replicas: int = 1
    max_replicas: int | None = None
    """A move may exceed it by one, as a rollout does."""
    target: float = 1.0
    """For `kpa` and `apa`: the value of `BackendLoad.metric` to hold each replica at."""
    counts_queue: bool = False
    """The metric is of waiting requests, so those that wait at the gateways are added to it."""
    idle_s: float = 300.0
    """With `min_replicas` 0: how long a model goes without a request before it sleeps."""
    pending_s: float = 300.0
    """How long one pod stays Pending on a pool that cannot schedule, for a node autoscaler."""


@dataclass(frozen=True, slots=True)
class Pod:
    """One that is not terminating."""

    name: str
    """As in `BackendLoad.name`."""
    offering: str
    created_at: float
    ready_at: float | None = None
    """None while it is not ready."""
    unschedulable: bool = False
    """Its pool cannot run it: no node has room, or every engine there keeps crashing."""
    is_failing: bool = False
    """It keeps crashing or cannot be started, so waiting will not make it ready."""
    is_leaving: bool = False
    """It must leave its node, once a successor serves."""
    is_reclaimed: bool = False
    """It is leaving because its spot node has had notice, as the pool's others soon may."""


@dataclass(frozen=True, slots=True)
class Sharing:
    group: str
    """Any key. Models with the same one may be in one pod, so they are of one namespace."""
    footprints: Mapping[str, Footprint]
    """By pool, for those in which one GPU holds it."""


@dataclass(frozen=True, slots=True)
class Host:
    """A pod with one GPU, which the Models of a group share."""

    group: str
    name: str
    """As in `Place.host`."""
    pool: str
    created_at: float = 0.0
    guests: Mapping[str, float] = field(default_factory=dict)
    """The memory share of each model that it has been told to run."""
    serving: Collection[str] = ()
    """Those of them that have started, and are now awake or asleep."""
    unschedulable: bool = False
    """No node has room for it, or it keeps crashing."""
    is_leaving: bool = False
    """It must leave its node, once its models serve elsewhere."""
    is_terminating: bool = False
    failing: Collection[str] = ()
    """Guests whose engines keep failing there."""


@dataclass(frozen=True, slots=True)
class ModelObservation:
    name: str
    """Any unique key. States and decisions go by it."""
    scaling: Scaling = Scaling()
    targets: Targets = Targets()
    offerings: Sequence[Offering] = ()
    """The ways in which it may run, those that already run included."""
    placed: Mapping[str, int] = field(default_factory=dict)
    """Replicas by offering, as now applied."""
    pods: Sequence[Pod] = ()
    demand: Mapping[str, ModelDemand | None] = field(default_factory=dict)
    """The latest report of every gateway that should have one, under a key that changes when the
    gateway restarts. None for a gateway that does not answer. Repeating a report is harmless."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """By offering: changes when its replicas would run something else, at another speed."""
    out_of_memory: Collection[str] = ()
    """Offerings whose current revision has run out of memory, and has no ready replica."""
    standing: Standing = Standing()
    draining_gpus: Mapping[str, int] = field(default_factory=dict)
    """By pool: those that its terminating pods still hold."""
    sharing: Sharing | None = None
    """Set if it may live on hosts. `placed` and `pods` are still only of its own replicas."""

    @property
    def reports(self) -> list[ModelDemand]:
        return [report for report in self.demand.values() if report]

    @property
    def open_requests(self) -> int:
        """At all gateways, waiting or running. Each one's background work counts as one."""
        return sum(
            report.held
            + report.queued
            + report.too_long
            + report.has_background
            + sum(it.in_flight for it in report.backends)
            for report in self.reports
        )

    @property
    def ready(self) -> Counter[str]:
        """Ready pods, by offering."""
        return Counter(pod.offering for pod in self.pods if pod.ready_at is not None)

    def by_offering(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Earlier releases went by pool. Such a key means the offering that runs there."""
        if all("/" in key for key in values):
            return dict(values)
        running = Counter(pod.offering for pod in self.pods) + Counter(self.placed)
        names: dict[str, str] = {}
        for each in sorted(self.offerings, key=lambda each: -running[each.name]):
            names.setdefault(each.pool, each.name)
        return {names.get(key, key): value for key, value in values.items()}


@dataclass(frozen=True, slots=True)
class Observed:
    models: Sequence[ModelObservation]
    """Oldest first."""
    pools: Sequence[Pool]
    power_budget_w: float | None = None
    hosts: Sequence[Host] = ()
