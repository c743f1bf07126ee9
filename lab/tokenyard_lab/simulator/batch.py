"""A batch beside a simulation's trace. Its requests have the numbers below zero.

One gateway runs it, as one does in a cluster. It keeps a window of requests open, stops those that
the router evicts, and routes them again with what they have made.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokenyard_core.wire.demand import Backlog
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import Refusal, ServiceTier, Usage
from tokenyard_lab.engine import Job
from tokenyard_lab.simulator.cluster import EngineRequest, SimulatedCluster, SimulatedGateway
from tokenyard_lab.simulator.prompts import as_seen_by_gateway
from tokenyard_lab.simulator.scenario import BatchWork
from tokenyard_lab.traces import TraceRequest

_TICK_S = 0.02
_OPEN_PER_ENGINE = 256
_MOST_OPEN = 2000


@dataclass(slots=True)
class BatchProgress:
    requests: int
    finished: list[tuple[float, int, int]] = field(default_factory=list)
    """When each answer ended, and its prompt and output tokens."""
    failed: int = 0
    evictions: int = 0

    def describe(self) -> str:
        tokens = sum(prompt + output for _, prompt, output in self.finished)
        at_s = self.finished[-1][0] if self.finished else 0.0
        too_long = f" {self.failed:,} fitted no engine." if self.failed else ""
        return (
            f"the batch had {len(self.finished):,} of {self.requests:,} answers by {at_s:,.0f} s, "
            f"with {tokens:,} tokens and {self.evictions:,} evictions.{too_long}"
        )


@dataclass(slots=True)
class _OpenRequest:
    request: TraceRequest
    opened_at_s: float
    made_tokens: int = 0


class SimulatedBatch:
    """A simulation owns one, and hands it the decisions and the ends of its requests."""

    def __init__(
        self,
        batch: BatchWork,
        block_tokens: int,
        cluster: SimulatedCluster,
        submit: Callable[[Job[EngineRequest]], None],
    ) -> None:
        requests = batch.work.requests
        self.progress = BatchProgress(len(requests))
        self._batch, self._block_tokens = batch, block_tokens
        self._cluster, self._submit, self._clock = cluster, submit, cluster.clock
        self._gateway = cluster.gateways[0]
        self._unopened = iter(sorted(requests, key=lambda each: each.hash_ids))
        """Those that share a prefix are together, as the Batch API orders them."""
        self._open: dict[int, _OpenRequest] = {}
        self._jobs: dict[InFlightRequest, Job[EngineRequest]] = {}
        self.backlog: Backlog | None = Backlog(
            len(requests),
            sum(each.prompt_tokens for each in requests),
            sum(each.output_tokens for each in requests),
            batch.window_s,
        )
        """None once it has ended."""
        self._clock.at(0.0, self._tick)

    def dispatch(
        self, gateway: SimulatedGateway, number: int, decision: InFlightRequest | Refusal
    ) -> None:
        if isinstance(decision, Refusal):
            return self._clock.after(decision.retry_after_s, self._route, number)
        request, made = self._open[number].request, self._open[number].made_tokens
        engine = self._cluster.engines[decision.replica.name]
        if (
            request.prompt_tokens + request.output_tokens
            > engine.scheduler.profile.kv_capacity_tokens
        ):
            gateway.router.finish(decision, self._clock.now_s, None, ok=False)
            self.progress.failed += 1
            return self._close(number)
        owner = EngineRequest(number, gateway, decision, engine)
        job = Job(
            owner, request.prompt_tokens + made, request.output_tokens - made, request.hash_ids
        )
        self._jobs[decision] = job
        return self._submit(job)

    def finish(self, job: Job[EngineRequest]) -> None:
        in_flight, now_s = job.owner.in_flight, self._clock.now_s
        del self._jobs[in_flight]
        opened = self._open[job.owner.number]
        in_flight.output_tokens = job.output_tokens
        usage = Usage(job.prompt_tokens, job.cached_tokens, job.output_tokens)
        self._gateway.router.finish(in_flight, now_s, None if opened.made_tokens else usage, True)
        request = opened.request
        self.progress.finished.append((now_s, request.prompt_tokens, request.output_tokens))
        self._close(job.owner.number)

    def _tick(self) -> None:
        for in_flight in self._gateway.router.evictions(self._clock.now_s):
            self._evict(in_flight)
        window = min(_OPEN_PER_ENGINE * max(len(self._cluster.engines), 1), _MOST_OPEN)
        while len(self._open) < window and (request := next(self._unopened, None)):
            request = self._as_own_text(request)
            self._open[request.number] = _OpenRequest(request, self._clock.now_s)
            self._route(request.number)
        self._gateway.backlogs = {"batch": self.backlog} if self.backlog else {}
        if self.backlog:
            self._clock.after(_TICK_S, self._tick)

    def _evict(self, in_flight: InFlightRequest) -> None:
        # Bringing an engine up to date can end any of its jobs.
        made = self._cluster.abort(job) if (job := self._jobs.get(in_flight)) else 0
        if job and self._jobs.pop(in_flight, None):
            self._gateway.router.finish(in_flight, self._clock.now_s, None, ok=False)
            self._open[job.owner.number].made_tokens += made
            self.progress.evictions += 1
            self._route(job.owner.number)

    def _route(self, number: int) -> None:
        opened = self._open[number]
        request = as_seen_by_gateway(opened.request, self._block_tokens)
        request.tier, request.made_tokens = ServiceTier.BATCH, opened.made_tokens
        request.waited_s = self._clock.now_s - opened.opened_at_s
        self._cluster.route(self._gateway, number, request, None)

    def _close(self, number: int) -> None:
        request, left = self._open.pop(number).request, self.backlog
        assert left
        prompt, output = request.prompt_tokens, request.output_tokens
        left = Backlog(
            left.requests - 1, left.prompt_tokens - prompt, left.output_tokens - output, left.due_at
        )
        self.backlog = left if left.requests else None

    def _as_own_text(self, request: TraceRequest) -> TraceRequest:
        """In the simulation's blocks. All are named, so that an engine keeps them past eviction."""
        size, number, named = self._block_tokens, ~request.number, request.hash_ids
        ends = range(size - 1, request.prompt_tokens + request.output_tokens, size)
        places = (end // self._batch.work.block_tokens for end in ends)
        ids = (
            hash((named[at], n) if at < len(named) else (number, n, 1))
            for n, at in enumerate(places)
        )
        return request._replace(number=number, hash_ids=tuple(ids), session=None)
