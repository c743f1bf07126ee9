"""Replays a trace against a scenario, in virtual time. The same inputs give the same result.

A request passes through the methods of `Simulation` from top to bottom, and skips the stages that
its scenario lacks. One that a prefill engine computes passes twice, once for each role.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Literal

from tokenyard_autoscaler import Explanation
from tokenyard_autoscaler.lora_placement import AdapterNeed, place_adapters
from tokenyard_gateway.fleet.lora_usage import AdapterMeter
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import Refusal, RoutingRequest, Usage
from tokenyard_lab.baselines.admission import REFUSED, over_the_cap
from tokenyard_lab.engine import Job
from tokenyard_lab.report import Outcome
from tokenyard_lab.simulator.autoscaling import Moment, SimulatedOperator
from tokenyard_lab.simulator.batch import BatchProgress, SimulatedBatch
from tokenyard_lab.simulator.clock import Clock
from tokenyard_lab.simulator.cluster import (
    EngineRequest,
    RunningEngine,
    SimulatedCluster,
    SimulatedGateway,
)
from tokenyard_lab.simulator.lora import AdapterTraffic, hash_salt
from tokenyard_lab.simulator.prompts import as_seen_by_gateway
from tokenyard_lab.simulator.retries import MAX_RETRIES, retry_delay_s
from tokenyard_lab.simulator.scenario import ElasticFleet, Scenario
from tokenyard_lab.traces import Trace

_PLACE_ADAPTERS_EVERY_S = 5.0
_RETRY_ADAPTER_S = 0.25
_LOOK_FOR_SLOW_EVERY_S = 3.0
_SETTLE_S = 30.0
"""Of a long pause in traffic, only this much at each end is simulated, for a fixed fleet."""

OnOutcome = Callable[[Outcome], None]


@dataclass(frozen=True, slots=True)
class History:
    outcomes: list[Outcome]
    """One for each request, in the trace's order."""
    found_slow_at_s: Mapping[str, float]
    waited_for_wake: int
    moments: Sequence[Moment] = ()
    """Empty, like the next two, unless the fleet is elastic."""
    decisions: Sequence[tuple[float, Explanation]] = ()
    replica_hours: Mapping[str, float] = field(default_factory=dict)
    """By offering, up to the last arrival."""
    decided: Sequence[tuple[float, int, bool]] = ()
    """For each try: when it was placed or refused, its request's number, and whether placed."""
    batch: BatchProgress | None = None
    """How far it had come when the last request of the trace ended."""


def simulate(trace: Trace, scenario: Scenario, on_outcome: OnOutcome | None = None) -> History:
    return Simulation(trace, scenario, on_outcome).run()


def replay(trace: Trace, scenario: Scenario, on_outcome: OnOutcome | None = None) -> list[Outcome]:
    """Only the outcomes of `simulate`."""
    return simulate(trace, scenario, on_outcome).outcomes


class Simulation:
    """One model's requests, known by their numbers in the trace. It lives for one replay, in which
    other models may run on the same `clock`."""

    def __init__(
        self,
        trace: Trace,
        scenario: Scenario,
        on_outcome: OnOutcome | None,
        clock: Clock | None = None,
    ) -> None:
        self._is_alone = clock is None
        self._trace, self._scenario, self._on_outcome = trace, scenario, on_outcome
        self._cluster = SimulatedCluster(
            scenario, trace.block_tokens, self._dispatch, self._finish, clock
        )
        self._clock = self._cluster.clock
        # A Service spreads connections at random, not in turn.
        service, gateways = Random(scenario.seed), range(scenario.gateways)
        self._gateway_of = [service.choice(gateways) for _ in trace.requests]
        self._arrivals_s = [request.arrival_s for request in trace.requests]
        self._sent_at_s = self._arrivals_s.copy()
        """Of the latest try."""
        self._retries: Counter[int] = Counter()
        self._jitter = Random(f"retries {scenario.seed}")
        self._too_large = over_the_cap(trace) if scenario.admission == "cap" else set()
        self._next_turns = trace.next_turns()
        self._follow_ups = {turn.number for turn in self._next_turns.values()}
        self._outcomes: dict[int, Outcome] = {}
        self._answers_by_session: Counter[str | None] = Counter()
        self._decided: list[tuple[float, int, bool]] = []
        self._held: set[int] = set()
        self._found_slow_at_s: dict[str, float] = {}
        self._adapter_meter = AdapterMeter()
        self._batch = None
        if scenario.batch:
            self._batch = SimulatedBatch(
                scenario.batch, trace.block_tokens, self._cluster, self._fetch_kv
            )
        self._operator = None
        if isinstance(scenario.fleet, ElasticFleet):
            self._operator = SimulatedOperator(scenario.fleet, scenario.slo, self._cluster)
        if scenario.adapters and scenario.adapters.is_known:
            self._clock.at(_PLACE_ADAPTERS_EVERY_S, self._place_adapters, scenario.adapters)
        if scenario.slowdowns is not None:
            self._clock.at(0.0, self._look_for_slow)
            for name, at_s in scenario.slowdowns.items():
                self._clock.at(at_s, self._slow_down, name)

    def run(self) -> History:
        self.begin()
        return self.finish()

    @property
    def operator(self) -> SimulatedOperator | None:
        return self._operator

    def begin(self) -> None:
        if requests := self._trace.requests:
            self._clock.at(requests[0].arrival_s, self._arrive, 0)

    def finish(self) -> History:
        """Runs the clock until every request has ended."""
        requests, operator = self._trace.requests, self._operator
        while len(self._outcomes) < len(requests):
            self._clock.run_next()
        outcomes = [self._outcomes[number] for number in range(len(requests))]
        history = partial(
            History, outcomes, self._found_slow_at_s, len(self._held), decided=self._decided
        )
        if self._batch:
            history = partial(history, batch=self._batch.progress)
        if operator is None:
            return history()
        hours = operator.replica_hours(self._trace.duration_s if requests else 0.0)
        return history(operator.moments, operator.decisions, hours)

    def _arrive(self, number: int) -> None:
        requests = self._trace.requests
        if number + 1 < len(requests):
            self._clock.at(requests[number + 1].arrival_s, self._arrive, number + 1)
        if number not in self._follow_ups:
            self._send(number)

    def _send(self, number: int) -> None:
        self._sent_at_s[number] = self._clock.now_s
        if self._operator and not self._retries[number]:
            tokens = self._trace.requests[number].prompt_tokens
            self._operator.offered(self._gateway_of[number], tokens)
        if number in self._too_large:
            return self._refuse(number, REFUSED)
        return self._route(number)

    def _route(self, number: int, prefilled: bool | None = None) -> None:
        """`prefilled` is None until the prefill engines have been tried."""
        position, cluster = self._gateway_of[number], self._cluster
        if self._operator and self._operator.is_asleep:
            self._held.add(number)
        gateway, request = cluster.gateways[position], self._as_seen(number)
        split, adapters = self._scenario.split, self._scenario.adapters
        if prefilled is not None:
            request.prefilled = prefilled
            request.waited_s = self._clock.now_s - self._sent_at_s[number]
        elif split and gateway.router.replicas.uncached_tokens(request) >= split.min_prompt_tokens:
            request.max_output_tokens = 1
            return cluster.route(cluster.prefill_gateways[position], number, request, None)
        pinned = adapters.pin(adapters.names[number]) if adapters and adapters.pin else None
        return cluster.route(gateway, number, request, pinned)

    def _as_seen(self, number: int) -> RoutingRequest:
        request = as_seen_by_gateway(self._trace.requests[number], self._trace.block_tokens)
        request.is_retry = self._retries[number] > 0
        request.earlier_answers = self._answers_by_session[request.session]
        request.share = self._scenario.shares[number] if self._scenario.shares else None
        if adapters := self._scenario.adapters:
            salt = hash_salt(adapters.names[number])
            request.blocks = [block ^ salt for block in request.blocks]
            request.adapter = adapters.names[number] if adapters.is_known else None
        return request

    def _dispatch(
        self, gateway: SimulatedGateway, number: int, decision: InFlightRequest | Refusal
    ) -> None:
        if self._batch and number < 0:
            return self._batch.dispatch(gateway, number, decision)
        self._decided.append((self._clock.now_s, number, isinstance(decision, InFlightRequest)))
        if isinstance(decision, Refusal):
            if gateway is self._cluster.gateways[self._gateway_of[number]]:
                return self._refuse(number, decision)
            return self._route(number, prefilled=False)
        request, engine = self._trace.requests[number], self._cluster.engines[decision.replica.name]
        tokens = request.prompt_tokens + request.output_tokens
        if tokens > engine.scheduler.profile.kv_capacity_tokens:
            gateway.router.finish(decision, self._clock.now_s, None, ok=False)
            return self._record(number, self._unanswered(number, "failed"))
        owner = EngineRequest(number, gateway, decision, engine)
        output_tokens = 1 if engine.prefills_only else request.output_tokens
        job = Job(owner, request.prompt_tokens, output_tokens, request.hash_ids)
        if adapters := self._scenario.adapters:
            return self._wait_for_adapter(job, adapters)
        return self._fetch_kv(job)

    def _wait_for_adapter(self, job: Job[EngineRequest], adapters: AdapterTraffic) -> None:
        engine, name = job.owner.engine, adapters.names[job.owner.number]
        if self._load_adapter(engine, name, adapters, spare_warm=False):
            job.adapter, salt = name, hash_salt(name)
            job.block_hashes = [hash((block, salt)) for block in job.block_hashes]
            self._clock.at(engine.sidecar.acquire(name, self._clock.now_s), self._fetch_kv, job)
        else:
            self._clock.after(_RETRY_ADAPTER_S, self._wait_for_adapter, job, adapters)

    def _fetch_kv(self, job: Job[EngineRequest]) -> None:
        engine, in_flight, now_s = job.owner.engine, job.owner.in_flight, self._clock.now_s
        cache, chain = engine.scheduler.cache, job.block_hashes
        if in_flight.request.prefilled:
            job.loaded_tokens = job.prompt_tokens
            missing = job.prompt_tokens - cache.match(chain)[0] * cache.block_tokens
            return self._clock.at(self._transfer(engine, missing), self._cluster.submit, job)
        if engine.tiers:
            on_gpu, limit = cache.match(chain)[0], in_flight.fetch_limit
            job.loaded_tokens, ready_s = engine.tiers.load(chain, on_gpu, limit, now_s)
            if ready_s > now_s:
                return self._clock.at(ready_s, self._cluster.submit, job)
        return self._cluster.submit(job)

    def _finish(self, job: Job[EngineRequest]) -> None:
        number, in_flight, engine = job.owner.number, job.owner.in_flight, job.owner.engine
        if self._batch and number < 0:
            return self._batch.finish(job)
        now_s, sent_at_s = self._clock.now_s, self._sent_at_s[number]
        if self._operator and engine.info.name in self._operator.lost:
            # A gateway would carry on from where the pod broke off. Here it starts again, later.
            job.owner.gateway.router.finish(in_flight, now_s, None, ok=False)
            return self._route(number)
        if not engine.prefills_only:
            in_flight.output_tokens = job.output_tokens
        usage = Usage(job.prompt_tokens, job.cached_tokens, job.output_tokens)
        job.owner.gateway.router.finish(in_flight, now_s, usage, ok=True)
        if job.adapter:
            engine.sidecar.release(job.adapter, now_s)
            self._adapter_meter.used(job.adapter, now_s - in_flight.placed_at, now_s)
        if (split := self._scenario.split) and engine.prefills_only:
            unsaved = (job.prompt_tokens - (job.cached_tokens or 0)) * split.through_cache
            return self._clock.at(self._transfer(engine, unsaved), self._route, number, True)
        assert in_flight.first_token_at is not None
        outcome = Outcome(
            arrival_s=sent_at_s,
            status="ok",
            prompt_tokens=job.prompt_tokens,
            output_tokens=job.output_tokens,
            cached_tokens=job.cached_tokens,
            ttft_s=in_flight.first_token_at - sent_at_s,
            total_s=now_s - sent_at_s,
            backend=engine.info.name,
        )
        return self._record(number, outcome)

    def _refuse(self, number: int, refusal: Refusal) -> None:
        outcome = self._unanswered(number, "failed" if refusal.reason == "wake-timeout" else "shed")
        if (retries := self._retries[number]) == MAX_RETRIES:
            return self._record(number, outcome)
        self._meter(number, outcome)
        self._retries[number] += 1
        delay_s = retry_delay_s(refusal.retry_after_s, retries, self._jitter)
        return self._clock.after(delay_s, self._send, number)

    def _unanswered(self, number: int, status: Literal["shed", "failed"]) -> Outcome:
        return Outcome(self._sent_at_s[number], status, self._trace.requests[number].prompt_tokens)

    def _meter(self, number: int, outcome: Outcome) -> None:
        """A gateway counts only first tries, so that a retry is not demand twice."""
        if self._operator and not self._retries[number]:
            self._operator.ended(self._gateway_of[number], outcome, number in self._held)

    def _record(self, number: int, outcome: Outcome) -> None:
        """`outcome` is that of the last try. The client has waited since the first."""
        self._meter(number, outcome)
        if retries := self._retries[number]:
            lost_s = outcome.arrival_s - self._arrivals_s[number]
            outcome = replace(outcome, arrival_s=self._arrivals_s[number], retries=retries)
            if outcome.ttft_s is not None and outcome.total_s is not None:
                outcome.ttft_s, outcome.total_s = outcome.ttft_s + lost_s, outcome.total_s + lost_s
        self._outcomes[number] = outcome
        if outcome.status == "ok" and (session := self._trace.requests[number].session):
            self._answers_by_session[session] += 1
        if self._on_outcome:
            self._on_outcome(outcome)
        if turn := self._next_turns.get(number):
            self._arrivals_s[turn.number] = due_s = turn.due_s(self._clock.now_s)
            self._clock.at(due_s, self._send, turn.number)
        if self._is_alone:
            self._skip_pause()

    def _skip_pause(self) -> None:
        """With no request, a fleet that has settled only repeats its scrapes and decisions."""
        requests, ended = self._trace.requests, len(self._outcomes)
        # While any request is open, the next in the trace has arrived already.
        if ended < len(requests) and not (self._batch and self._batch.backlog):
            settle_s = self._operator.settles_in_s if self._operator else _SETTLE_S
            idle_s = requests[ended].arrival_s - self._clock.now_s - settle_s - _SETTLE_S
            if idle_s >= 1:
                self._clock.after(settle_s, self._skip, int(idle_s))

    def _skip(self, most_s: int) -> None:
        seconds = self._operator.skip(most_s) if self._operator else most_s
        self._clock.postpone(seconds, but=(self._arrive, self._send, self._slow_down))

    def _transfer(self, engine: RunningEngine, tokens: int) -> float:
        """When their KV will have crossed the engine's link."""
        assert self._scenario.split
        seconds = tokens * engine.scheduler.profile.token_bytes / self._scenario.split.bytes_per_s
        engine.link_free_at_s = max(engine.link_free_at_s, self._clock.now_s) + seconds
        return engine.link_free_at_s

    def _load_adapter(
        self, engine: RunningEngine, name: str, adapters: AdapterTraffic, spare_warm: bool
    ) -> bool:
        """False if no slot can be had."""
        sidecar, now_s = engine.sidecar, self._clock.now_s
        if name not in sidecar.slots and sidecar.load(name, adapters, now_s, spare_warm):
            self._clock.at(now_s, self._cluster.stall, engine, adapters.stall_s)
            for gateway in self._cluster.all_gateways:
                gateway.router.replicas.report_adapters(
                    engine.info.name, sidecar.slots, adapters.load_s
                )
        return name in sidecar.slots

    def _place_adapters(self, adapters: AdapterTraffic) -> None:
        loads = self._adapter_meter.loads(self._clock.now_s)
        needs = [AdapterNeed(name, load) for name, load in loads.items()]
        for engines in self._cluster.serving(), self._cluster.serving(prefills_only=True):
            loaded = {name: engine.sidecar.slots.keys() for name, engine in engines.items()}
            for name, warm in place_adapters(needs, loaded, adapters.slots).items():
                engines[name].sidecar.warm = warm
                for adapter in warm:
                    self._load_adapter(engines[name], adapter, adapters, spare_warm=True)
        self._clock.after(_PLACE_ADAPTERS_EVERY_S, self._place_adapters, adapters)

    def _slow_down(self, name: str) -> None:
        if name not in self._cluster.engines:
            raise ValueError(f"cannot slow {name} down: it does not run at {self._clock.now_s:g} s")
        self._cluster.engines[name].halve_speed()

    def _look_for_slow(self) -> None:
        for gateway in self._cluster.all_gateways:
            for name in gateway.router.replicas.slow_replicas(self._clock.now_s):
                self._found_slow_at_s.setdefault(name, self._clock.now_s)
        self._clock.after(_LOOK_FOR_SLOW_EVERY_S, self._look_for_slow)
