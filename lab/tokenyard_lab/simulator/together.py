"""Many models on the same pools and the same clock, under one `step`, which may share GPUs.

Each model's requests go through a `Simulation` of its own. What `step` decides first is running
when the first request comes. A GPU is paid for from when it is ordered until it has drained.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from tokenyard_autoscaler import Decision, Host, ModelState, Observed, Place, Scaling, Sharing, step
from tokenyard_autoscaler.observed import Standing
from tokenyard_core.wire.host_turns import Guest
from tokenyard_lab.simulator.clock import Clock
from tokenyard_lab.simulator.driver import History, Simulation
from tokenyard_lab.simulator.fleet import SimulatedEngine
from tokenyard_lab.simulator.hosts import SimulatedEndpoint, SimulatedHost
from tokenyard_lab.simulator.scenario import ElasticFleet, Scenario
from tokenyard_lab.traces import Trace


@dataclass(frozen=True, slots=True)
class SimulatedModel:
    name: str
    trace: Trace
    """It may be empty, or begin after time zero."""
    scenario: Scenario
    """Its fleet is elastic, and has no replicas or scaling of its own."""
    scaling: Scaling = field(default_factory=Scaling)
    standing: Standing = field(default_factory=Standing)
    sharing: Sharing | None = None

    @property
    def fleet(self) -> ElasticFleet:
        assert isinstance(self.scenario.fleet, ElasticFleet)
        return self.scenario.fleet


@dataclass(frozen=True, slots=True)
class JointHistory:
    models: Mapping[str, History]
    gpus: Sequence[tuple[float, Mapping[str, int]]]
    """From each of these times on: the GPUs that are paid for, by pool."""
    starts_s: Sequence[float]
    """When each engine was ordered, after the first fleet."""
    wakes: int

    def gpu_hours(self, from_s: float, until_s: float) -> dict[str, float]:
        """By pool."""
        hours: dict[str, float] = {}
        ends_s = [*(at_s for at_s, _ in self.gpus[1:]), until_s]
        for (at_s, gpus), end_s in zip(self.gpus, ends_s, strict=True):
            span_h = max(min(end_s, until_s) - max(at_s, from_s), 0) / 3600
            hours |= {pool: hours.get(pool, 0) + number * span_h for pool, number in gpus.items()}
        return hours


def simulate_together(models: Sequence[SimulatedModel]) -> JointHistory:
    return _JointSimulation(models).run()


class _JointSimulation:
    """The operator and the hosts of one call to `simulate_together`."""

    def __init__(self, models: Sequence[SimulatedModel]) -> None:
        self._models, self._clock = {each.name: each for each in models}, Clock()
        self._simulations = {
            each.name: Simulation(each.trace, each.scenario, None, self._clock) for each in models
        }
        self._operators = {n: it.operator for n, it in self._simulations.items() if it.operator}
        offered = (offering for each in models for offering in each.fleet.offerings)
        self._pools = list({each.pool.name: each.pool for each in offered}.values())
        self._decide_every_s = min(each.fleet.decide_every_s for each in models)
        self._state: dict[str, ModelState] = {}
        self._hosts: dict[tuple[str, str], SimulatedHost] = {}
        self._gpus: list[tuple[float, Mapping[str, int]]] = []
        self._starts_s: list[float] = []
        self._wakes_of_gone_hosts = 0
        self._numbers = count()

    def run(self) -> JointHistory:
        for operator in self._operators.values():
            operator.tell_routers()
        self._step()
        for simulation in self._simulations.values():
            simulation.begin()
        for simulation in self._simulations.values():
            simulation.finish()  # Until the last has, no history is whole.
        histories = {name: each.finish() for name, each in self._simulations.items()}
        wakes = self._wakes_of_gone_hosts + sum(host.wakes for host in self._hosts.values())
        return JointHistory(histories, self._gpus, self._starts_s, wakes)

    def _step(self) -> None:
        for key in [key for key, host in self._hosts.items() if host.is_empty]:
            self._wakes_of_gone_hosts += self._hosts.pop(key).wakes
        models = [
            replace(
                self._operators[name].observe(),
                name=name,
                scaling=each.scaling,
                standing=each.standing,
                sharing=each.sharing,
            )
            for name, each in self._models.items()
        ]
        hosts = [_as_observed(*key, host) for key, host in self._hosts.items()]
        now_s = self._clock.now_s
        decisions, self._state = step(
            Observed(models, self._pools, hosts=hosts), self._state, now_s
        )
        for seen in models:
            decision, model = decisions[seen.name], self._models[seen.name]
            startup_s = model.fleet.startup_s if now_s else 0.0
            self._operators[seen.name].apply(decision, startup_s)
            started = (Counter(decision.replicas) - Counter(seen.placed)).total()
            started += self._place_on_hosts(model, decision, startup_s)
            self._starts_s += [now_s] * started if now_s else []
        if not self._gpus or self._gpus[-1][1] != self._paid():
            self._gpus.append((now_s, self._paid()))
        self._clock.after(self._decide_every_s, self._step)

    def _place_on_hosts(self, model: SimulatedModel, decision: Decision, startup_s: float) -> int:
        """Returns the engines that it has ordered."""
        if model.sharing is None:
            return 0
        places = {(model.sharing.group, place.host): place for place in decision.places}
        for key, host in self._hosts.items():
            if model.name in host.endpoints and not places.pop(key, None):
                host.remove(model.name)
        for key, place in places.items():
            host = self._hosts.setdefault(key, SimulatedHost(place.pool, self._clock))
            host.add(model.name, self._endpoint(model, place, host), startup_s)
        return len(places)

    def _endpoint(
        self, model: SimulatedModel, place: Place, host: SimulatedHost
    ) -> SimulatedEndpoint:
        assert model.sharing
        footprint = model.sharing.footprints[place.pool]
        whole = next(it for it in model.fleet.offerings if it.name == footprint.offering.name)
        profile = whole.profile
        if room := footprint.room(place.memory_share):
            profile = replace(
                profile, kv_capacity_tokens=room.tokens, context_tokens=room.context_tokens
            )
        name = f"{place.host}/{model.name}/{next(self._numbers)}"
        guest = Guest(
            name,
            "cold",
            self._clock.now_s,
            place.memory_share,
            profile.wake_s,
            asleep_share=footprint.asleep_share,
        )
        described = SimulatedEngine(name, profile, whole.name, whole.offering.step)
        operator, ttft_s = self._operators[model.name], model.scenario.slo.ttft_s
        return SimulatedEndpoint(guest, described, operator, ttft_s, host.act_soon)

    def _paid(self) -> dict[str, int]:
        gpus = Counter(host.pool for host in self._hosts.values())
        for name, operator in self._operators.items():
            if paid := operator.moments[-1].paid:
                for each in self._models[name].fleet.offerings:
                    gpus[each.pool.name] += paid.get(each.name, 0) * each.offering.gpus
        return dict(+gpus)


def _as_observed(group: str, name: str, host: SimulatedHost) -> Host:
    return Host(
        group,
        name,
        host.pool,
        host.created_at,
        {model: each.guest.memory_share for model, each in host.endpoints.items()},
        [model for model, each in host.endpoints.items() if each.engine],
        is_terminating=not host.endpoints,
    )
