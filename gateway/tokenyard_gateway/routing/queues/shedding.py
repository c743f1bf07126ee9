"""Who is refused when a fleet cannot serve everyone in time.

The fleet is *overloaded* once a request expires while far more are late than its SLO allows, and
until few are. Only then, or with the queue full, is anything refused. A lone tenant's newcomers are
then refused while its line is long, whatever their size: retries first, and the next turns of
sessions last. Of competing tenants, whoever turns out late is refused, and so is a new session
while its tenant has the next turn of another waiting.
"""

from math import inf

from tokenyard_gateway.routing.policies.base import MatchedRequest, RoutingContext
from tokenyard_gateway.routing.queues.lines import Lines, Waiting
from tokenyard_gateway.routing.state.overload import Overload
from tokenyard_gateway.routing.types import Refusal

_NEW_SESSION_PLACES = 1
_FOLLOW_UP_PLACES = 2
"""In overload, a newcomer is refused once this many wait for each replica."""


class Shedding:
    """The rules of refusal. A `Queue` owns one for its whole life, and asks it at each step."""

    def __init__(self, context: RoutingContext, overload: Overload, lines: Lines) -> None:
        self._context = context
        self._overload = overload
        self._lines = lines
        self._first_try_refused_at = -inf

    def refusal(self) -> Refusal:
        return Refusal("overloaded", retry_after_s=min(self._context.patience_s / 2, 30.0))

    def on_arrival(self, matched: MatchedRequest, now: float, competing: bool) -> Refusal | None:
        if self._overload.active and not competing and self._turns_away(matched, now):
            self._overload.late += 1
            return self.refusal()
        return None

    def on_turn(self, waiting: Waiting, competing: bool) -> Refusal | None:
        """In overload, a tenant starts no session while a turn of another of its own waits."""
        if waiting.matched.is_follow_up or not (competing and self._overload.active):
            return None
        line = self._lines.by_share[waiting.share]
        overtakes = any(each.matched.is_follow_up for each in line.late + line.hopeful)
        return self.refusal() if overtakes else None

    def on_late(self, waiting: Waiting, competing: bool) -> Refusal | None:
        if not waiting.sheddable:
            return None
        self._overload.late += not waiting.counted_late
        waiting.counted_late = True
        if self._overload.active and (competing or self._is_surplus(waiting)):
            return self.refusal()
        return None

    def on_expiry(self, waiting: Waiting, competing: bool) -> Refusal | None:
        """Among competing tenants nothing is spared, or huge prompts would get round the order."""
        if competing and self._overload.many_are_late():
            self._overload.active = True
            return self.refusal()
        if waiting.sheddable and self._overload.far_too_many_are_late(self._context.sizes.budget):
            self._overload.active = True
            if self._is_surplus(waiting):
                return self.refusal()
        return None

    def _turns_away(self, matched: MatchedRequest, now: float) -> bool:
        """Any test of its own cost would leave all the refusals to long prompts."""
        request, replicas = matched.request, len(self._context.replicas_by_slot)
        if request.prefilled:
            return False
        if matched.is_follow_up:
            return self._lines.waiting >= _FOLLOW_UP_PLACES * replicas
        is_full = self._lines.waiting >= _NEW_SESSION_PLACES * replicas
        if request.is_retry:
            # It is late already, so it must not take the place of one that can be in time.
            return is_full or now < self._first_try_refused_at + self._context.deadline_s
        if is_full:
            self._first_try_refused_at = now
        return is_full

    def _is_surplus(self, waiting: Waiting) -> bool:
        """Overload begins with a line that is far longer than it lets one grow."""
        places = _FOLLOW_UP_PLACES + (2 if waiting.matched.is_follow_up else 1)
        return self._lines.waiting > places * len(self._context.replicas_by_slot)
