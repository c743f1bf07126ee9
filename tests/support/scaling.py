"""A cluster in miniature for `step`: steady arrivals, real meters, and pods that take time."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import count
from math import inf

from tokenyard_autoscaler import ModelObservation, Observed, Pod, Pool, Scaling, Targets, step
from tokenyard_autoscaler.observed import Standing, label
from tokenyard_core.latency import StepModel
from tokenyard_core.offerings import Offering, Shape
from tokenyard_core.offerings.names import pool_in
from tokenyard_core.wire.demand import BackendLoad, Meter, ModelDemand, PoolSpeed, prompt_class

SLOW = PoolSpeed(StepModel(0.03, 2e-4, 0, 2e-7), 100_000)
FAST = PoolSpeed(StepModel(0.007, 2e-5, 0, 5e-8), 450_000)
CHEAP, DEAR = Pool("cheap", 0.5, watts=100), Pool("dear", 8.0, watts=700)
STARTUP_S, TICK_S = 20, 2


def offering(pool, speed=None, tensor=1, **fields):
    known = {"step": speed.step, "kv_tokens": speed.kv_capacity_tokens} if speed else {}
    return Offering(pool, Shape(tensor), None, **known | fields)


@dataclass
class Service:
    name: str = "model"
    scaling: Scaling = field(default_factory=Scaling)
    targets: Targets = field(default_factory=lambda: Targets(5.0, 0.12, 0.95))
    estimates: dict = field(default_factory=lambda: {"cheap": SLOW, "dear": FAST})
    gpus: int = 1
    offerings: list | None = None
    """Unset, it has one in each pool, with those estimates and GPUs."""
    standing: Standing = field(default_factory=Standing)
    revision: str = "1"
    out_of_memory: tuple = ()
    context_tokens: int = 0
    speeds: dict = field(default_factory=dict)
    rate: float = 0
    tokens: tuple = (1000, 0, 100)
    """Prompt, cached and output."""
    missing: bool = False
    carries: float | None = None
    """Requests a second for each ready replica. If it is set, the rest miss."""
    held: int = 0
    queued: int = 0
    backlogs: dict = field(default_factory=dict)
    background_queued: int = 0
    total_metric: float | None = None
    silent: set = field(default_factory=set)
    gateways: int = 1
    loads: dict = field(default_factory=dict)
    pods: list = field(default_factory=list)
    decision: object = None
    meters: dict = field(default_factory=dict)
    _owed: float = 0
    _sent: int = 0

    @property
    def replicas(self):
        return dict(Counter(label(pod.offering) for pod in self.pods))

    @property
    def placed(self):
        return Counter(pod.offering for pod in self.pods)

    @property
    def ready(self):
        return Counter(label(pod.offering) for pod in self.pods if pod.ready_at is not None)

    def observe(self, now, pools):
        meters = [self.meters.setdefault(g, Meter(now - TICK_S)) for g in range(self.gateways)]
        self._owed += self.rate * TICK_S
        arrivals, size = int(self._owed), prompt_class(self.tokens[0])
        self._owed -= arrivals
        for position in range(arrivals):
            self._sent += 1
            meter = meters[self._sent % self.gateways]
            meter.offered(size, now - TICK_S + TICK_S * position / arrivals)
            meter.answered(size, "", *self.tokens)
            if self.missing:
                meter.judged(False)
            elif self.carries:
                meter.judged(position < self.carries * self.ready.total() * TICK_S)
        ready = [pod.name for pod in self.pods if pod.ready_at is not None]
        metric = None if self.total_metric is None else self.total_metric / max(len(ready), 1)
        backends = [self.loads.get(name) or BackendLoad(name, metric=metric) for name in ready]
        demand = {
            str(g): None
            if g in self.silent
            else ModelDemand(
                meter.counters(now),
                self.queued,
                self.held,
                backends,
                self.speeds,
                context_tokens=self.context_tokens,
                background_queued=self.background_queued,
                backlogs=self.backlogs,
            )
            for g, meter in enumerate(meters)
        }
        offerings = self.offerings or [
            offering(pool.name, self.estimates.get(pool.name), pod_gpus=self.gpus) for pool in pools
        ]
        revisions = {each.name: self.revision for each in offerings}
        return ModelObservation(
            *(self.name, self.scaling, self.targets, offerings),
            *(self.placed, self.pods, demand, revisions, self.out_of_memory),
            standing=self.standing,
        )


class World:
    def __init__(self, *services, pools=(CHEAP,), power_budget_w=None, nodes=None):
        self.services, self.pools, self.power_budget_w = services, list(pools), power_budget_w
        self.nodes = nodes or {}
        self.now, self.state, self._names = 1000.0, {}, count()

    def run(self, seconds):
        for _ in self.ticks(seconds):
            pass

    def ticks(self, seconds):
        for _ in range(0, seconds, TICK_S):
            self.now += TICK_S
            models = [service.observe(self.now, self.pools) for service in self.services]
            observed = Observed(models, self.pools, self.power_budget_w)
            decisions, self.state = step(observed, self.state, self.now)
            for service in self.services:
                self._apply(service, decisions[service.name])
            yield self.now

    def _apply(self, service, decision):
        service.decision = decision
        service.pods = [pod for pod in service.pods if pod.name not in decision.drain]
        for name, missing in (Counter(decision.replicas) - service.placed).items():
            service.pods += [
                Pod(f"pod-{next(self._names)}", name, self.now) for _ in range(missing)
            ]
        assert service.placed == decision.replicas
        seated = Counter()
        for position, pod in enumerate(service.pods):
            seated[pool_in(pod.offering)] += 1
            pending = seated[pool_in(pod.offering)] > self.nodes.get(pool_in(pod.offering), inf)
            loaded = not pending and self.now - pod.created_at >= STARTUP_S
            ready_at = pod.ready_at or (self.now if loaded else None)
            service.pods[position] = replace(pod, unschedulable=pending, ready_at=ready_at)
