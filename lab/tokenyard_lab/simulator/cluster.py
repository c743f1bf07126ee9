"""Simulated engines, the production routers in front of them, and the timers between the two.

The routers are told only what reaches a real gateway: a prompt's size and hashes, tokens as they
stream, usage at the end, and each engine's metrics once a second.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from random import Random
from typing import Protocol

from tokenyard_core.engines import EngineStats
from tokenyard_core.wire.demand import Backlog
from tokenyard_gateway.routing.peers.updates import Updates
from tokenyard_gateway.routing.policies import POLICIES
from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import Refusal, ReplicaInfo, RoutingRequest
from tokenyard_lab.baselines import BASELINES
from tokenyard_lab.baselines.admission import ADMISSIONS
from tokenyard_lab.engine import Job, Scheduler
from tokenyard_lab.report import SLO
from tokenyard_lab.simulator.clock import Clock
from tokenyard_lab.simulator.fleet import SimulatedEngine
from tokenyard_lab.simulator.lora import SimulatedSidecar
from tokenyard_lab.simulator.scenario import Scenario
from tokenyard_lab.simulator.tiers import Blocks, EngineTiers, RedisLink

ALL_POLICIES = POLICIES | BASELINES

_SCRAPE_EVERY_S = 1.0
_RELEASE_EVERY_S = 0.02
_SHARE_EVERY_S = 0.05
_DELIVERY_S = 0.002


@dataclass(slots=True)
class SimulatedGateway:
    """One gateway's router for the engines of one role, and the requests that wait in it."""

    name: str
    router: Router
    waiting: dict[Waiting, int] = field(default_factory=dict)
    """With each one's number in the trace."""
    is_release_due: bool = False
    backlogs: dict[str, Backlog] = field(default_factory=dict)


@dataclass(slots=True)
class EngineRequest:
    """One request on one engine. A split request has one for each role."""

    number: int
    gateway: SimulatedGateway
    in_flight: InFlightRequest
    engine: "RunningEngine"


class Gate(Protocol):
    """What stands before an engine on a shared GPU."""

    held: list[Job[EngineRequest]]

    def admits(self, job: Job[EngineRequest]) -> bool:
        """If not, it holds the job, and submits it again once the engine is awake."""

    def notice(self) -> None:
        """The engine's jobs may have changed."""


@dataclass(slots=True)
class RunningEngine:
    """One engine, from when it is ready until it has drained."""

    info: ReplicaInfo
    scheduler: Scheduler[EngineRequest]
    tiers: EngineTiers | None
    prefills_only: bool
    sidecar: SimulatedSidecar = field(default_factory=SimulatedSidecar)
    link_free_at_s: float = 0.0
    wake_at_s: float = inf
    on_drained: Callable[[], None] | None = None
    """Set once it takes no new requests."""
    gate: Gate | None = None

    def halve_speed(self) -> None:
        profile = self.scheduler.profile
        self.scheduler.profile = replace(profile, step=profile.step.scaled(2))


class SimulatedCluster:
    """Every engine and gateway of one simulation, which owns it. It calls `on_routed` when a router
    has decided on a request, and `on_finished` when an engine has ended one."""

    def __init__(
        self,
        scenario: Scenario,
        block_tokens: int,
        on_routed: Callable[[SimulatedGateway, int, InFlightRequest | Refusal], None],
        on_finished: Callable[[Job[EngineRequest]], None],
        clock: Clock | None = None,
    ) -> None:
        self.clock = clock or Clock()
        self.engines: dict[str, RunningEngine] = {}
        self._scenario, self._block_tokens = scenario, block_tokens
        self._on_routed, self._on_finished = on_routed, on_finished
        self._random = Random(f"timers {scenario.seed}")
        self._redis: Blocks | None = None
        self._links: dict[object, RedisLink] = defaultdict(RedisLink)
        fixed = scenario.fleet if isinstance(scenario.fleet, Sequence) else ()
        self.gateways = self._add_role("gateway", fixed, scenario.slo)
        self.prefill_gateways = []
        """In the same order as `gateways`."""
        if split := scenario.split:
            slo = replace(scenario.slo, tpot_s=inf)
            self.prefill_gateways = self._add_role("prefill", split.prefill, slo)
        self.all_gateways = self.gateways + self.prefill_gateways

    def _add_role(
        self, role: str, fleet: Sequence[SimulatedEngine], slo: SLO
    ) -> list[SimulatedGateway]:
        scenario, gateways, replicas = self._scenario, [], []
        for position, each in enumerate(fleet):
            engine = self.start(each, len(self.engines), prefills_only=role == "prefill")
            replicas.append(engine.info)
            self.clock.at(_SCRAPE_EVERY_S * position / len(fleet), self.scrape, engine)
        policy = ALL_POLICIES[scenario.policy.partition("+")[0]]
        kind = ADMISSIONS[scenario.admission] if scenario.admission else Router
        for position in range(scenario.gateways):
            seed = scenario.seed << 16 | position
            router = kind(seed=seed)
            router.configure(policy, slo.ttft_s, slo.tpot_s, slo.attainment)
            router.set_replicas(replicas)
            gateways.append(SimulatedGateway(f"{role}-{position}", router))
            if scenario.sharing and scenario.gateways > 1:
                phase_s = _SHARE_EVERY_S * position / scenario.gateways
                self.clock.at(phase_s, self._share, gateways[-1], gateways)
        return gateways

    def start(
        self, engine: SimulatedEngine, number: int, prefills_only: bool = False
    ) -> RunningEngine:
        """`number` chooses its seed and its Redis shard."""
        profile, own_tiers = replace(engine.profile, block_tokens=self._block_tokens), None
        if tiers := self._scenario.tiers:
            blocks = int(tiers.redis_bytes // (profile.block_tokens * profile.token_bytes))
            self._redis = self._redis or Blocks(blocks)
            link = self._links[number % tiers.shards if tiers.shards else engine.name]
            own_tiers = EngineTiers(tiers, self._redis, link, profile)
        info = ReplicaInfo(
            engine.name,
            engine.pool,
            engine.accelerator,
            context_tokens=profile.longest_tokens,
            prior=engine.prior,
            adapters_per_batch=profile.adapters_per_batch,
        )
        scheduler = Scheduler[EngineRequest](profile, seed=self._scenario.seed << 16 | number)
        self.engines[engine.name] = RunningEngine(info, scheduler, own_tiers, prefills_only)
        return self.engines[engine.name]

    def serving(self, prefills_only: bool = False) -> dict[str, RunningEngine]:
        """The engines of one role that take new requests."""
        return {
            name: engine
            for name, engine in self.engines.items()
            if engine.prefills_only == prefills_only and not engine.on_drained
        }

    def route(
        self, gateway: SimulatedGateway, number: int, request: RoutingRequest, only: str | None
    ) -> None:
        decision = gateway.router.route(request, self.clock.now_s, only=only)
        if isinstance(decision, Waiting):
            gateway.waiting[decision] = number
            self._keep_releasing(gateway)
        else:
            self._on_routed(gateway, number, decision)

    def submit(self, job: Job[EngineRequest]) -> None:
        if (gate := job.owner.engine.gate) and not gate.admits(job):
            return
        self._advance(engine := job.owner.engine)
        if not job.owner.in_flight.evicted:
            engine.scheduler.submit(job)
        self._plan_wake(engine)

    def abort(self, job: Job[EngineRequest]) -> int:
        """Returns the tokens that it has made. If those are all, `on_finished` has been called."""
        self._advance(engine := job.owner.engine)
        engine.scheduler.abort(job)
        self._plan_wake(engine)
        return engine.scheduler.generated(job)

    def stall(self, engine: RunningEngine, seconds: float) -> None:
        self._advance(engine)
        engine.scheduler.stall(seconds)
        self._plan_wake(engine)

    def scrape(self, engine: RunningEngine) -> None:
        """Repeats until the engine has drained."""
        scheduler = engine.scheduler
        is_idle = not (scheduler.running + scheduler.waiting or (engine.gate and engine.gate.held))
        if engine.on_drained and is_idle:
            del self.engines[engine.info.name]
            engine.on_drained()
            return
        self._advance(engine)
        self._plan_wake(engine)
        # A gateway counts tokens as they pass, but a router reads the counts only now.
        for job in scheduler.decoding:
            job.owner.in_flight.output_tokens = scheduler.generated(job)
        stats = EngineStats(
            running=scheduler.running,
            waiting=scheduler.waiting,
            kv_usage=scheduler.kv_usage,
            kv_capacity_tokens=scheduler.profile.kv_capacity_tokens,
            tiers=engine.tiers.stats if engine.tiers else None,
        )
        for gateway in self.all_gateways:
            gateway.router.observe(engine.info.name, stats, self.clock.now_s)
        self.clock.after(_SCRAPE_EVERY_S, self.scrape, engine)

    def _advance(self, engine: RunningEngine) -> bool:
        events = engine.scheduler.advance(now_s := self.clock.now_s)
        for kind, job, _ in events:
            if kind == "first-token":
                job.owner.gateway.router.first_token(job.owner.in_flight, now_s)
                if engine.tiers:
                    engine.tiers.save(job.block_hashes, now_s, job.owner.in_flight.one_off_from)
            else:
                self._on_finished(job)
        return bool(events)

    def _plan_wake(self, engine: RunningEngine) -> None:
        if engine.gate:
            engine.gate.notice()
        at_s = engine.scheduler.next_event_s
        if at_s != engine.wake_at_s:
            engine.wake_at_s = at_s
            if at_s < inf:
                self.clock.at(at_s, self._wake, engine)

    def _wake(self, engine: RunningEngine) -> None:
        if engine.wake_at_s == self.clock.now_s:
            changed = self._advance(engine)
            self._plan_wake(engine)
            for gateway in self.all_gateways if changed else ():
                self._release(gateway)

    def _release(self, gateway: SimulatedGateway) -> None:
        if gateway.waiting:
            for waiting, decision in gateway.router.release(self.clock.now_s):
                self._on_routed(gateway, gateway.waiting.pop(waiting), decision)

    def _keep_releasing(self, gateway: SimulatedGateway) -> None:
        if gateway.waiting and not gateway.is_release_due:
            gateway.is_release_due = True
            self.clock.after(_RELEASE_EVERY_S, self._release_on_timer, gateway)

    def _release_on_timer(self, gateway: SimulatedGateway) -> None:
        gateway.is_release_due = False
        self._release(gateway)
        self._keep_releasing(gateway)

    def _share(self, sender: SimulatedGateway, peers: Sequence[SimulatedGateway]) -> None:
        if updates := sender.router.drain_updates(self.clock.now_s):
            self.clock.after(_DELIVERY_S, self._deliver, sender.name, peers, updates)
        # Real timers drift, so gateways' batches sometimes cross.
        interval_s = _SHARE_EVERY_S * self._random.uniform(0.9, 1.1)
        self.clock.after(interval_s, self._share, sender, peers)

    def _deliver(self, sender: str, peers: Sequence[SimulatedGateway], updates: Updates) -> None:
        for gateway in peers:
            if gateway.name != sender:
                gateway.router.apply_updates(sender, updates, self.clock.now_s)
