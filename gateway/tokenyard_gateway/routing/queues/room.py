"""Whether a replica has room for a request now.

An engine serves in order of arrival, so a request that has been sent can no longer be overtaken.
A tenant alone may fill the engines right up to the targets. Tenants that compete must each leave
room for the others' next requests.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf

from tokenyard_gateway.routing.policies.base import MatchedRequest, RoutingContext
from tokenyard_gateway.routing.policies.slo import Forecast, Slo
from tokenyard_gateway.routing.state.replica import Replica

_SPARE_MISSES = 0.3
_SPARE_START_DEADLINES = 0.35
"""A replica has room to spare if a request would cost fewer misses there, and start this soon."""
_LEFT_OVER_MISSES = 0.1
_LEFT_OVER_START_DEADLINES = 0.25
"""The same, for a request that is late already."""
_MISSES_FOR_WAITING = 0.25
"""It may cost this many more by the end of its wait, when it would be sent in any case."""
_PACED_DEADLINES = 0.7
_HARMLESS = 0.03
_PACED_MISSES = 0.15
"""A request whose first token would come this early waits while it would cost others this much.
Meanwhile their streams get ahead of their TPOT, and can then afford the stall."""
_PACE_DEADLINES = 0.04
_QUIET_WEIGHT = 10.0
"""A quiet tenant's miss counts for this many of a flood's."""
_MISSES_PER_HIT = 4.0
"""Holding a request back only puts off the harm that it does, so it must save more than one."""


class Room:
    """Asks the latency model for the queue, which owns it. It remembers when a request last fit."""

    def __init__(self, context: RoutingContext) -> None:
        self._context = context
        self.slo = Slo(context)
        self._in_reach_at = -inf

    def targets_in_reach(self, now: float) -> bool:
        """False where nothing is ever in time, as on a slow engine."""
        return now - self._in_reach_at <= self._context.patience_s

    def alone(
        self, matched: MatchedRequest, replicas: Sequence[Replica], now: float, is_late: bool
    ) -> tuple[Forecast, bool]:
        """The best placement, and whether to take it."""
        context = self._context
        if is_late:
            within_s = _LEFT_OVER_START_DEADLINES * context.deadline_s
            forecast = self.slo.forecast(matched, replicas, now, within_s, is_lost=True)
            waited = (now - matched.arrived_at) / context.patience_s
            if forecast.misses < _LEFT_OVER_MISSES + _MISSES_FOR_WAITING * waited:
                return forecast, True
        else:
            forecast = self.slo.forecast(matched, replicas, now)
            worth = _MISSES_PER_HIT * matched.weight * (1.0 - forecast.own_miss)
            used = (now - matched.arrived_at + forecast.ttft_s) / context.deadline_s
            if used < _PACED_DEADLINES:
                worth = min(worth, _HARMLESS + _PACED_MISSES * (used / (1.0 - used)) ** 2)
                matched.paced_until = now + _PACE_DEADLINES * context.deadline_s
                self._in_reach_at = now if forecast.own_miss < 0.5 else self._in_reach_at
            if forecast.misses - forecast.own_miss < worth:
                self._in_reach_at = now
                return forecast, True
        # Waiting for a replica that is already idle would gain nothing.
        return forecast, not forecast.replica.requests

    def to_share(
        self, matched: MatchedRequest, replicas: Sequence[Replica], now: float, precedence: int
    ) -> Replica | None:
        """While the fleet keeps up. As for a tenant alone, but no engine's line may grow long."""
        forecast, has_room = self.alone(matched, replicas, now, is_late=False)
        if forecast.own_miss >= 1.0:
            matched.paced_until = now + _PACE_DEADLINES * self._context.deadline_s
            return self.to_spare(matched, replicas, now, precedence)
        within_s = _SPARE_START_DEADLINES * self._context.deadline_s * (1 + precedence / 2)
        return forecast.replica if has_room and forecast.replica.backlog_s(now) < within_s else None

    def to_take(
        self, matched: MatchedRequest, replicas: Sequence[Replica], now: float
    ) -> Replica | None:
        """For a quiet tenant beside a flood, which never leaves room for a long prompt. It may
        stall the flood's streams, and from then on they must take more care of its own."""
        matched.weight = matched.stream_weight = _QUIET_WEIGHT
        forecast = self.slo.forecast(matched, replicas, now)
        deadline_s, waited_s = self._context.deadline_s, now - matched.arrived_at
        if (ttft_s := waited_s + forecast.ttft_s) < _PACED_DEADLINES * deadline_s:
            goes = forecast.misses - forecast.own_miss < _SPARE_MISSES * _QUIET_WEIGHT
        else:
            starts_soon = forecast.replica.backlog_s(now) < _SPARE_START_DEADLINES * deadline_s
            goes = starts_soon or ttft_s < deadline_s
        return forecast.replica if goes else None

    def to_spare(
        self, matched: MatchedRequest, replicas: Sequence[Replica], now: float, precedence: int
    ) -> Replica | None:
        """With `precedence`, a request may use room that those whom it precedes must leave."""
        within_s = _SPARE_START_DEADLINES * self._context.deadline_s
        forecast = self.slo.forecast(matched, replicas, now, within_s)
        if forecast.misses < _SPARE_MISSES:
            self._in_reach_at = now
            return forecast.replica
        if precedence:
            forecast = self.slo.forecast(matched, replicas, now, within_s * (1 + precedence / 2))
        if forecast.misses < _SPARE_MISSES * (1 + precedence) or not forecast.replica.requests:
            return forecast.replica
        if self.slo.within_reach(matched, replicas):
            self._in_reach_at = now
        elif not self.targets_in_reach(now):
            # No TPOT can be protected here, so only the engine's own line counts.
            untargeted = Slo(replace(self._context, slo_tpot_s=inf))
            forecast = untargeted.forecast(matched, replicas, now, within_s)
            if forecast.own_miss < _SPARE_MISSES:
                return forecast.replica
        return None
