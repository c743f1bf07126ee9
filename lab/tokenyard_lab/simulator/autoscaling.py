"""Replicas that come and go: the production autoscaler, told only what production meters count.

A replica is paid for from the moment that it is ordered, through its start-up, until it has
drained.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from math import inf
from typing import NamedTuple

from tokenyard_autoscaler import (
    Decision,
    Explanation,
    ModelObservation,
    ModelState,
    Observed,
    Pod,
    Scaling,
    step,
)
from tokenyard_autoscaler.observed import Standing, label
from tokenyard_core.durations import DAY_S
from tokenyard_core.wire.demand import BackendLoad, Meter, ModelDemand, PoolSpeed, prompt_class
from tokenyard_lab.engine import Scheduler
from tokenyard_lab.report import SLO, Outcome
from tokenyard_lab.simulator.cluster import EngineRequest, SimulatedCluster
from tokenyard_lab.simulator.fleet import SimulatedEngine
from tokenyard_lab.simulator.scenario import ElasticFleet, as_targets

_LONGEST_HOLD_S = 600.0
_FORGET_S = 4 * 3600.0
"""After this long without a request, the autoscaler remembers only the daily pattern."""
_CYCLE_S = DAY_S
"""A multiple of every period in the autoscaler and the simulator, so a skip keeps their phases."""
_MODEL = "model"
_SPOT_NOTICE_S = 30.0

METRICS: Mapping[str, Callable[[Scheduler[EngineRequest], float], float]] = {
    "requests": lambda engine, queued: engine.running + engine.waiting + queued,
    "running": lambda engine, _: engine.running,
    "waiting": lambda engine, _: engine.waiting,
    "kv-usage": lambda engine, _: engine.cache.usage,
}
"""Of an engine and its part of the gateways' queues, which would otherwise hide an overload."""


class Moment(NamedTuple):
    at_s: float
    paid: Mapping[str, int]
    """Replicas by offering, whether loading, ready or draining."""
    ready: int


def metric_named(name: str | None) -> str:
    """Which of `METRICS` an engine's metric is. Raises ValueError for one that is not simulated."""
    if name is None:
        return "requests"
    for word, metric in ("running", "running"), ("waiting", "waiting"), ("cache_usage", "kv-usage"):
        if word in name:
            return metric
    raise ValueError(f"cannot simulate {name}: only running and waiting requests and KV usage are")


class SimulatedOperator:
    """Starts and drains the engines of an `ElasticFleet`, for the simulation that owns it. It also
    keeps the gateways' demand meters."""

    def __init__(self, fleet: ElasticFleet, slo: SLO, cluster: SimulatedCluster) -> None:
        self.moments: list[Moment] = []
        self.decisions: list[tuple[float, Explanation]] = []
        self.is_asleep = False
        self._fleet, self._slo = fleet, slo
        self.cluster, self._clock = cluster, cluster.clock
        self._offerings = {each.name: each for each in fleet.offerings}
        self._pools = list(dict.fromkeys(each.pool for each in fleet.offerings))
        self._longest_tokens = max(each.profile.longest_tokens for each in fleet.offerings)
        self._pods: dict[str, Pod] = {}
        self._draining: dict[str, Pod] = {}
        self._numbers = count()
        self._prefill_engines = len(cluster.engines)
        self._meters = [Meter(0.0) for _ in cluster.gateways]
        self._state: dict[str, ModelState] = {}
        self._skipped_s = 0
        self.lost: set[str] = set()
        """Engines whose spot nodes are gone."""
        self._has_spot_nodes = True
        if fleet.spot_notice_at_s is not None:
            self._clock.at(fleet.spot_notice_at_s, self._give_notice)
        for offering, replicas in fleet.initial.items():
            for _ in range(replicas):
                self._become_ready(*self._create(offering, -fleet.startup_s))
        for gateway in cluster.gateways:
            gateway.router.set_shares(fleet.shares)
        self._note_moment()
        if fleet.scaling is not None:
            self.tell_routers()
            self._clock.at(0.0, self._step)

    def offered(self, gateway: int, prompt_tokens: int) -> None:
        self._meters[gateway].offered(prompt_class(prompt_tokens), self._now_s)
        if prompt_tokens < self._longest_tokens:
            self._meters[gateway].needed(prompt_tokens + 1, self._now_s)

    def ended(self, gateway: int, outcome: Outcome, was_held: bool) -> None:
        meter = self._meters[gateway]
        if outcome.backend:
            tokens = outcome.prompt_tokens, outcome.cached_tokens or 0, outcome.output_tokens
            meter.answered(prompt_class(outcome.prompt_tokens), outcome.backend, *tokens)
        if outcome.status != "failed" and not was_held:
            meter.judged(outcome.meets(self._slo))

    def replica_hours(self, until_s: float) -> dict[str, float]:
        hours = dict.fromkeys(self._offerings, 0.0)
        ends_s = [*(moment.at_s for moment in self.moments[1:]), until_s]
        for moment, end_s in zip(self.moments, ends_s, strict=True):
            for offering, replicas in moment.paid.items():
                hours[offering] += replicas * max(min(end_s, until_s) - moment.at_s, 0) / 3600
        return hours

    @property
    def settles_in_s(self) -> float:
        """From the last answer. A rule of the caller's own may go by the clock, so never."""
        scaling = self._fleet.scaling or Scaling()
        if callable(scaling):
            return inf
        return _FORGET_S + (0 if scaling.min_replicas else scaling.idle_s)

    def skip(self, most_s: float) -> int:
        """The seconds of a pause that the autoscaler will never see. 0 if the fleet still moves."""
        latest = self.moments[-1]
        is_recent = self._clock.now_s - latest.at_s < _FORGET_S / 2
        if is_recent or latest.ready != sum(latest.paid.values()):
            return 0
        seconds = int(most_s // _CYCLE_S) * _CYCLE_S
        self._skipped_s += seconds
        return seconds

    @property
    def _now_s(self) -> float:
        """As the autoscaler and the meters know it."""
        return self._clock.now_s - self._skipped_s

    def _step(self) -> None:
        observed = Observed([self.observe()], self._pools)
        decisions, self._state = step(observed, self._state, self._now_s)
        self.apply(decisions[_MODEL], self._fleet.startup_s)
        self._clock.after(self._fleet.decide_every_s, self._step)

    def apply(self, decision: Decision, startup_s: float) -> None:
        now, placed = self._now_s, Counter(pod.offering for pod in self._pods.values())
        if not self.decisions or decision.explanation != self.decisions[-1][1]:
            self.decisions.append((self._clock.now_s, decision.explanation))
        for name in decision.drain:
            self._drain(name)
        for offering, replicas in decision.replicas.items():
            for _ in range(replicas - placed[offering]):
                self._clock.after(startup_s, self._become_ready, *self._create(offering, now))
        if decision.drain:
            self.tell_routers()
        for gateway in self.cluster.gateways:
            gateway.router.set_shares(decision.shares)
        self._note_moment()

    def observe(self) -> ModelObservation:
        fleet = self._fleet
        model = ModelObservation(
            _MODEL,
            targets=as_targets(self._slo),
            offerings=[each.offering for each in fleet.offerings],
            placed=Counter(pod.offering for pod in self._pods.values()),
            pods=list(self._pods.values()),
            standing=Standing(fleet.namespace),
            demand={str(gateway): self._report(gateway) for gateway in range(len(self._meters))},
        )
        if callable(fleet.scaling):
            return replace(model, scaling=Scaling("fixed", fleet.scaling(model, self._now_s)))
        return replace(model, scaling=fleet.scaling or Scaling())

    def _report(self, position: int) -> ModelDemand:
        gateway, meter = self.cluster.gateways[position], self._meters[position]
        snapshots, backends, speeds = gateway.router.snapshot(), [], {}
        queued = sum(it.router.waiting for it in self.cluster.gateways) / max(len(snapshots), 1)
        for each in snapshots:
            engine = self.cluster.engines[each.name].scheduler
            metric = each.online_part(METRICS[self._fleet.metric](engine, queued))
            waiting = round(each.online_part(engine.waiting) or 0)
            cached = meter.cache_value(each.name)
            backends.append(BackendLoad(each.name, each.in_flight, waiting, cached, metric))
            if each.learned and each.name in self._pods:
                speed = PoolSpeed(each.model, engine.profile.kv_capacity_tokens, learned=True)
                speeds[self._pods[each.name].offering] = speed
        counters = meter.counters(self._now_s)
        router, longest = gateway.router, meter.context_tokens(self._now_s)
        return ModelDemand(
            counters,
            router.waiting,
            router.held,
            backends,
            speeds,
            context_tokens=longest,
            background_queued=router.background[0],
            background_running=router.background[1],
            backlogs=gateway.backlogs,
        )

    def _create(self, offering: str, at_s: float) -> tuple[str, int]:
        name = f"{label(offering)}/{(number := next(self._numbers))}"
        has_node = self._has_spot_nodes or not self._offerings[offering].pool.is_spot
        self._pods[name] = Pod(name, offering, created_at=at_s, unschedulable=not has_node)
        return name, number

    def _become_ready(self, name: str, number: int) -> None:
        if (pod := self._pods.get(name)) is None or pod.unschedulable:
            return
        self._pods[name] = replace(pod, ready_at=self._now_s)
        kind = self._offerings[pod.offering]
        described = SimulatedEngine(name, kind.profile, pod.offering, kind.offering.step)
        engine = self.cluster.start(described, self._prefill_engines + number)
        self.tell_routers()
        self.cluster.scrape(engine)

    def _drain(self, name: str) -> None:
        if (pod := self._pods.pop(name)).ready_at is not None:
            self._draining[name] = pod
            self.cluster.engines[name].on_drained = partial(self._drained, name)

    def _give_notice(self) -> None:
        self._has_spot_nodes = False
        names = [n for n, pod in self._pods.items() if self._offerings[pod.offering].pool.is_spot]
        for name in names:
            self._pods[name] = replace(self._pods[name], is_leaving=True, is_reclaimed=True)
        self._clock.after(_SPOT_NOTICE_S, self._lose, names)

    def _lose(self, names: list[str]) -> None:
        self.lost.update(names)
        for name in filter(self._pods.__contains__, names):
            self._drain(name)
        self.tell_routers()

    def _drained(self, name: str) -> None:
        del self._draining[name]
        self._note_moment()

    def tell_routers(self) -> None:
        replicas = [engine.info for engine in self.cluster.serving().values()]
        self.is_asleep = not replicas
        wake_timeout_s = self._fleet.startup_s + _LONGEST_HOLD_S if self.is_asleep else None
        for gateway in self.cluster.gateways:
            gateway.router.set_replicas(replicas)
            gateway.router.set_asleep(wake_timeout_s, self._clock.now_s)

    def _note_moment(self) -> None:
        pods = [*self._pods.values(), *self._draining.values()]
        paid = Counter(pod.offering for pod in pods if not pod.unschedulable)
        ready = sum(pod.ready_at is not None for pod in self._pods.values())
        if not self.moments or self.moments[-1][1:] != (paid, ready):
            self.moments.append(Moment(self._clock.now_s, paid, ready))
