"""Rules for refusing a request, which can go in front of any policy: `dynamo+busy`."""

from collections.abc import Collection
from heapq import nlargest

from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import Refusal, RoutingRequest
from tokenyard_lab.baselines.speed_aware import predict
from tokenyard_lab.report.results import MOST_REFUSED
from tokenyard_lab.traces import Trace

REFUSED = Refusal("overloaded", retry_after_s=0.0)
"""With no Retry-After, so a client backs off by its own rule."""

_BUSY_KV_USAGE = 0.85
_BUSY_PREFILL_TOKENS = 10_000


class RejectsWhenBusy(Router):
    """Dynamo's request rejection, at the thresholds in its guide. Busy replicas are passed over."""

    def route(
        self,
        request: RoutingRequest,
        now: float,
        *,
        exclude: Collection[str] = (),
        only: str | None = None,
        may_wait: bool = True,
    ) -> InFlightRequest | Waiting | Refusal:
        replicas = self.replicas.candidates.available
        busy = [
            each.name
            for each in replicas
            if each.kv_usage > _BUSY_KV_USAGE or each.prefill_tokens > _BUSY_PREFILL_TOKENS
        ]
        if busy and len(busy) == len(replicas):
            return REFUSED
        return super().route(request, now, exclude=[*exclude, *busy], only=only, may_wait=may_wait)


class ShedsPredictedMisses(Router):
    """llm-d's SLO shedding: it refuses what no replica is predicted to serve within the SLO."""

    def route(
        self,
        request: RoutingRequest,
        now: float,
        *,
        exclude: Collection[str] = (),
        only: str | None = None,
        may_wait: bool = True,
    ) -> InFlightRequest | Waiting | Refusal:
        if self._calibration.learned and (replicas := self.replicas.candidates.available):
            matched, context = self.replicas.match(request, now), self._context
            latencies = (predict(matched, replica, context, now) for replica in replicas)
            if not any(it.is_within(context.slo_ttft_s, context.slo_tpot_s) for it in latencies):
                return REFUSED
        return super().route(request, now, exclude=exclude, only=only, may_wait=may_wait)


def over_the_cap(trace: Trace) -> set[int]:
    """The requests with the most text that was never sent before, as many as goodput lets a rule
    refuse. It is a size cap set with hindsight."""
    seen: set[int] = set()
    new_tokens = []
    for request in trace.requests:
        known_blocks = len(seen.intersection(request.hash_ids))
        new_tokens.append(request.prompt_tokens - known_blocks * trace.block_tokens)
        seen.update(request.hash_ids)
    count = int(MOST_REFUSED * len(new_tokens))
    return set(nlargest(count, range(len(new_tokens)), key=new_tokens.__getitem__))


ADMISSIONS: dict[str, type[Router]] = {
    "cap": Router,
    "busy": RejectsWhenBusy,
    "shed": ShedsPredictedMisses,
}
"""With `cap`, the simulation itself refuses `over_the_cap`."""
