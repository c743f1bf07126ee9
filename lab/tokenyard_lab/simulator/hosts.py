"""A GPU that several models' engines share, under the production rule for taking turns.

Engines that compute at once are time-sliced: with n of them, each step takes n times as long. A
sleep takes as long as a wake. A start holds the engine's memory throughout.
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf

from tokenyard_core.wire.host import State
from tokenyard_core.wire.host_turns import Guest, ready_in_s, turns
from tokenyard_lab.engine import EngineProfile, Job
from tokenyard_lab.engine.cache import PrefixCache
from tokenyard_lab.simulator.autoscaling import SimulatedOperator
from tokenyard_lab.simulator.clock import Clock
from tokenyard_lab.simulator.cluster import EngineRequest, RunningEngine
from tokenyard_lab.simulator.fleet import SimulatedEngine

_TICK_S, _COLD_TICK_S = 0.2, 1.0


class SimulatedEndpoint:
    """One model's engine on a host, which owns it from its placement until it has drained."""

    def __init__(
        self,
        guest: Guest,
        described: SimulatedEngine,
        operator: SimulatedOperator,
        ttft_s: float,
        on_change: Callable[[], None],
    ) -> None:
        self.guest = guest
        self.engine: RunningEngine | None = None
        self.held: list[Job[EngineRequest]] = []
        self.is_computing = False
        self._described, self._operator, self._ttft_s = described, operator, ttft_s
        self._cluster, self._clock = operator.cluster, operator.cluster.clock
        self._on_change = on_change
        self._profiles: dict[int, EngineProfile] = {}
        self._used_at = -inf

    def admits(self, job: Job[EngineRequest]) -> bool:
        if self.guest.state != "awake":
            self.held.append(job)
            self._on_change()
        return self.guest.state == "awake"

    def notice(self) -> None:
        assert self.engine
        if self.is_computing != bool(self.engine.scheduler.running + self.engine.scheduler.waiting):
            self.is_computing, self._used_at = not self.is_computing, self._clock.now_s
            self._on_change()

    def as_claimed(self) -> Guest:
        if self.guest.state == "asleep" and not self.held:
            return self.guest
        since = min((job.owner.in_flight.placed_at for job in self.held), default=inf)
        if self.engine is None and any(it.router.held for it in self._cluster.gateways):
            since = self.guest.since
        return replace(
            self.guest,
            open=int(self.is_computing),
            waiting=int(since < inf),
            waiting_since=since,
            deadline=since + self._ttft_s,
            used_at=self._used_at,
        )

    def enter(self, state: State) -> None:
        self.guest = replace(self.guest, state=state, since=self._clock.now_s)
        if state == "asleep" and self.engine:
            profile = self.engine.scheduler.profile
            self.engine.scheduler.cache = PrefixCache(
                profile.kv_capacity_tokens, profile.block_tokens, None
            )

    def start(self, number: int) -> None:
        self.engine = engine = self._cluster.start(self._described, number)
        engine.info, engine.gate = replace(engine.info, is_shared=True), self
        self._profiles[1] = engine.scheduler.profile
        self._operator.tell_routers()
        self._cluster.scrape(engine)

    def report_wake(self, wake_s: float) -> None:
        for gateway in self._cluster.gateways:
            gateway.router.replicas.report_wake(self._described.name, wake_s)

    def submit_held(self) -> None:
        held, self.held = self.held, []
        for job in held:
            job.owner.gateway.router.woke(job.owner.in_flight, self._clock.now_s)
            self._cluster.submit(job)

    def slow_by(self, engines: int) -> None:
        assert self.engine
        if engines not in self._profiles:
            alone = self._profiles[1]
            self._profiles[engines] = replace(alone, step=alone.step.scaled(engines))
        if self.engine.scheduler.profile is not self._profiles[engines]:
            self._cluster.stall(self.engine, 0.0)  # The next step is planned afresh.
            self.engine.scheduler.profile = self._profiles[engines]

    def retire(self, on_gone: Callable[[], None]) -> None:
        if self.engine is None:
            return on_gone()
        self.engine.on_drained = on_gone
        return self._operator.tell_routers()


class SimulatedHost:
    """It does what the supervisor does, from the first placement on it until the last has gone."""

    def __init__(self, pool: str, clock: Clock) -> None:
        self.pool, self.created_at = pool, clock.now_s
        self.endpoints: dict[str, SimulatedEndpoint] = {}
        """By model, without those that are being removed."""
        self.wakes = 0
        self._clock = clock
        self._all: dict[str, SimulatedEndpoint] = {}
        self._start_s: dict[str, float] = {}
        self._falling_asleep: set[str] = set()
        self._acts_at = inf

    @property
    def is_empty(self) -> bool:
        return not self._all

    def add(self, model: str, endpoint: SimulatedEndpoint, start_s: float) -> None:
        self.endpoints[model] = self._all[endpoint.guest.name] = endpoint
        self._start_s[endpoint.guest.name] = start_s
        if not start_s:
            endpoint.start(len(self._start_s))
            self._enter(endpoint, "asleep")
        self.act_soon()

    def remove(self, model: str) -> None:
        endpoint = self.endpoints.pop(model)

        def forget() -> None:
            del self._all[endpoint.guest.name]
            self.act_soon()

        endpoint.retire(forget)

    def act_soon(self, delay_s: float = 0.0) -> None:
        if (at_s := self._clock.now_s + delay_s) < self._acts_at:
            self._acts_at = at_s
            self._clock.at(at_s, self._act)

    def _act(self) -> None:
        if self._acts_at != self._clock.now_s:
            return
        self._acts_at = inf
        computing = [each for each in self._all.values() if each.is_computing]
        for each in computing:
            each.slow_by(len(computing))
        if any(each.held and each.guest.state == "asleep" for each in self._all.values()):
            self._take_turns(_TICK_S)
        elif any(each.guest.state == "cold" for each in self._all.values()):
            self._take_turns(_COLD_TICK_S)
        for name, each in self._all.items():
            is_drained = each.guest.state == "draining" and not each.is_computing
            if is_drained and name not in self._falling_asleep:
                self._falling_asleep.add(name)
                self._clock.after(each.guest.wake_s, self._enter, each, "asleep")

    def _take_turns(self, again_in_s: float) -> None:
        decided = turns([each.as_claimed() for each in self._all.values()], self._clock.now_s)
        for name in decided.drain:
            self._enter(self._all[name], "draining")
        for name in decided.wake:
            each = self._all[name]
            self.wakes += each.engine is not None
            takes_s = each.guest.wake_s if each.engine else self._start_s[name]
            self._enter(each, "waking" if each.engine else "starting")
            self._clock.after(takes_s, self._enter, each, "awake")
        self.act_soon(again_in_s)

    def _enter(self, endpoint: SimulatedEndpoint, state: State) -> None:
        name = endpoint.guest.name
        if name not in self._all:
            return
        endpoint.enter(state)
        self._falling_asleep.discard(name)
        if state == "awake":
            if endpoint.engine is None:
                endpoint.start(len(self._start_s))
            endpoint.report_wake(0.0)
            endpoint.submit_held()
        else:
            guests = [each.guest for each in self._all.values()]
            endpoint.report_wake(ready_in_s(endpoint.guest, guests, self._clock.now_s))
        self.act_soon()
