"""What the policy predicted for each replica when it placed a request, for `tokenyard explain`."""

from collections.abc import Sequence
from math import inf

from tokenyard_core.wire.request_record import CandidateEstimate
from tokenyard_gateway.routing.policies.base import MatchedRequest, RoutingContext
from tokenyard_gateway.routing.policies.slo import Slo
from tokenyard_gateway.routing.state.replica import Replica

_MOST_SHOWN = 8
_MOST_PER_S = 100
"""Bounds what this costs, at rates that only a benchmark or a very large fleet reaches."""


class Explainer:
    """Picks the requests whose predictions are kept. A gateway's `Router` owns one."""

    def __init__(self, context: RoutingContext) -> None:
        self._slo = Slo(context)
        self._next_at = -inf

    def watch(self, matched: MatchedRequest, now: float) -> None:
        if now >= self._next_at - 1.0:
            self._next_at = max(self._next_at, now) + 1 / _MOST_PER_S
            matched.predictions = {}

    def estimates(
        self, matched: MatchedRequest, chosen: Replica, others: Sequence[Replica], now: float
    ) -> list[CandidateEstimate]:
        """The chosen replica's comes first. Call it before the request counts as load."""
        if chosen not in (matched.predictions or ()):
            # The choice needed no prediction, so show what the latency model says.
            self._slo.forecast(matched, [chosen, *others[:_MOST_SHOWN]], now)
        predictions, offering = matched.predictions or {}, matched.planned_offering
        shown = sorted(predictions, key=lambda each: (each is not chosen, each.name))[:_MOST_SHOWN]
        return [
            CandidateEstimate(
                each.name,
                each.requests,
                *predictions[each],
                bool(offering) and offering == each.info.offering,
                each.wake_s,
            )
            for each in shown
        ]
