"""Who is refused when a fleet cannot serve everyone in time.

The fleet is *overloaded* once a request expires while far more are late than its SLO allows, and
until few are. Only then, or with the queue full, is anything refused. A lone tenant's newcomers are
then refused while its line is long, whatever their size: retries first, and the next turns of
sessions last. Of competing tenants, whoever turns out late is refused, and so is a new session
while its tenant has the next turn of another waiting.

All of that gives way to `SessionGates`: a next turn waits on, or joins its line, until its
tenant's new sessions have been shut out.
"""

from math import inf

from tokenyard_gateway.routing.policies.base import MatchedRequest, RoutingContext
from tokenyard_gateway.routing.queues.lines import Lines, Waiting
from tokenyard_gateway.routing.state.overload import Overload
from tokenyard_gateway.routing.state.session_gates import SessionGates
from tokenyard_gateway.routing.types import NO_SHARE, Refusal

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
        self.gates = SessionGates()

    def refuse(self, matched: MatchedRequest, now: float) -> Refusal | None:
        """None for a next turn that may not be refused yet."""
        retry_after_s = min(self._context.patience_s / 2, 30.0)
        share = matched.request.share or NO_SHARE
        if matched.is_follow_up and not self.gates.may_refuse_turn(share, retry_after_s, now):
            return None
        return Refusal("overloaded", retry_after_s)

    def at_gate(self, matched: MatchedRequest, now: float) -> Refusal | None:
        """Nothing is placed without passing here. A prefill pod's work is not thrown away."""
        request = matched.request
        is_new_session = request.generates and not (matched.is_follow_up or request.prefilled)
        if is_new_session and self.gates.is_closed(request.share or NO_SHARE, now):
            return self.refuse(matched, now)
        return None

    def on_arrival(self, matched: MatchedRequest, now: float, competing: bool) -> Refusal | None:
        refusal = self.at_gate(matched, now)
        if not refusal and self._overload.active and not competing:
            refusal = self._thin_out(matched, now) if self._turns_away(matched, now) else None
        self._overload.late += refusal is not None
        return refusal

    def on_turn(self, waiting: Waiting, now: float, competing: bool) -> Refusal | None:
        """In overload, a tenant starts no session while a turn of another of its own waits."""
        matched = waiting.matched
        if competing and self._overload.active and not (matched.is_follow_up or waiting.is_quiet):
            line = self._lines.by_share[waiting.share]
            if any(each.matched.is_follow_up for each in line.late + line.hopeful):
                return self.refuse(matched, now)
        return self.at_gate(matched, now)

    def on_late(self, waiting: Waiting, now: float, competing: bool) -> Refusal | None:
        if not waiting.sheddable:
            return None
        self._overload.late += not waiting.counted_late
        waiting.counted_late = True
        if self._overload.active and competing:
            return None if waiting.is_quiet else self.refuse(waiting.matched, now)
        if self._overload.active and self._is_surplus(waiting):
            return self._thin_out(waiting.matched, now)
        return None

    def sheds_expired(self, waiting: Waiting, competing: bool) -> bool:
        """Among competing tenants nothing is spared, or huge prompts would get round the order."""
        if competing and self._overload.many_are_late(self._context.sizes.budget):
            self._overload.active = True
            return True
        if waiting.sheddable and self._overload.far_too_many_are_late(self._context.sizes.budget):
            self._overload.active = True
            return self._is_surplus(waiting)
        return False

    def _thin_out(self, matched: MatchedRequest, now: float) -> Refusal | None:
        """A next turn only closes its gate, and may wait out its patience. With new sessions shut
        out, a line cut as short as theirs would leave engines idle."""
        if not matched.is_follow_up:
            return self.refuse(matched, now)
        self.gates.close(matched.request.share or NO_SHARE, now)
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
