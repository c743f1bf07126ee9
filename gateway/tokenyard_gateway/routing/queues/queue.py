"""The one place where a model's requests wait: for room on a replica, or for a replica at all.

Each tenant and priority has a line, in order of deadline. Lines take turns in the order of
`TenantAccounts.rank`, and a line that finds no room holds up those after it. A request is

    hopeful   while it may still be in time
    late      once its deadline is lost: its line's room goes to hopeful requests first
    expired   once it has waited out `patience_s`: it goes to the best replica there is

`shedding.py` says who is refused in overload. Flex and batch requests wait behind all of these,
in `background.py`.

While the model is asleep nobody is late, and deadlines start again when it wakes. The same
goes for a request that waits, aside from the lines, for a replica with a longer context.
"""

import heapq
from collections.abc import Callable, Sequence
from math import inf

from tokenyard_gateway.routing.learning.calibration import Calibration
from tokenyard_gateway.routing.policies.base import MatchedRequest, Policy, RoutingContext
from tokenyard_gateway.routing.queues.lines import Line, Lines, Outcomes, Waiting
from tokenyard_gateway.routing.queues.long_prompts import LongPrompts
from tokenyard_gateway.routing.queues.room import Room
from tokenyard_gateway.routing.queues.shedding import Shedding
from tokenyard_gateway.routing.queues.tenant_accounts import TenantAccounts
from tokenyard_gateway.routing.state.overload import Overload
from tokenyard_gateway.routing.state.replica import Replica
from tokenyard_gateway.routing.types import NO_BACKEND, NO_SHARE, Refusal, Share

MAX_WAITING = 1024
MAX_HELD = 1000
"""The same, while the model is asleep."""

_FRUITLESS_LOOKS = {False: (6, 2), True: (3, 1)}
"""By whether tenants compete: how many hopeful and late requests of a line may be passed over."""
_HOPEFUL_FOR_DEADLINES = 0.6
"""Among competing tenants, a request that has waited longer will probably be late."""
_LONGEST_WAIT_S = 300.0
"""Where no request can be late."""
_TOO_MANY_HELD = Refusal("too-many-waiting", retry_after_s=10.0)
_WAKE_TIMEOUT = Refusal("wake-timeout", retry_after_s=10.0)


class Queue:
    """Says when each request goes; `policy` says where. A `Router` owns one for its whole life."""

    def __init__(
        self,
        context: RoutingContext,
        accounts: TenantAccounts,
        overload: Overload,
        calibration: Calibration,
        candidates: Callable[[MatchedRequest, float], Sequence[Replica]],
    ) -> None:
        self._context = context
        self._accounts = accounts
        self._overload = overload
        self._calibration = calibration
        self._candidates = candidates
        self._room = Room(context)
        self.policy: Policy = self._room.slo
        self.wake_timeout_s: float | None = None
        """Set while the model is asleep."""
        self.too_long = LongPrompts[Waiting]()
        self._lines = Lines()
        self._shedding = Shedding(context, overload, self._lines)
        self.gates = self._shedding.gates
        self._deferred: list[Waiting] = []
        self._pushed_out: dict[Waiting, Refusal] = {}
        self._held_up: Share | None = None
        self._serve_at = self._serve_late_at = self._sweep_at = -inf

    def __len__(self) -> int:
        return (
            self._lines.waiting + len(self._deferred) + len(self._pushed_out) + len(self.too_long)
        )

    @property
    def held(self) -> int:
        return 0 if self.wake_timeout_s is None else self._lines.waiting

    @property
    def held_up(self) -> Share | None:
        """Whose turn it is, if they have found no room."""
        return self._held_up if self._held_up in self._lines.by_share else None

    def set_asleep(self, wake_timeout_s: float | None, now: float) -> None:
        changes = (wake_timeout_s is None) != (self.wake_timeout_s is None)
        self.wake_timeout_s = wake_timeout_s
        if changes:
            self._serve_at = self._sweep_at = -inf
            for waiting in self.clear():
                self._start_again(waiting, now)

    def admit(
        self, matched: MatchedRequest, replicas: Sequence[Replica], now: float, defer: bool
    ) -> Replica | Waiting | Refusal:
        """With `defer`, a request that may wait is not placed before the next `release`."""
        share = matched.request.share or NO_SHARE
        if not replicas and (context_tokens := matched.request.least_context_tokens):
            if len(self.too_long) >= MAX_HELD:
                return _TOO_MANY_HELD
            self.too_long.add(waiting := Waiting(matched, share), context_tokens, now)
            return waiting
        if self.wake_timeout_s is not None:
            return self._join(Waiting(matched, share), now)
        competing = self._accounts.are_competing(
            now, self._guards_targets()
        ) or self._accounts.gives_way(share, now)
        if not self._may_wait(matched, competing):
            return self._shedding.at_gate(matched, now) or self.policy.choose(
                matched, replicas, now
            )
        self._overload.arrived(self._context.patience_s, now)
        if defer and not competing and len(self) < MAX_WAITING:
            self._deferred.append(waiting := Waiting(matched, share))
            return waiting
        must_join = competing and (defer or self._lines.waiting > 0)
        return self._admit(matched, share, replicas, now, competing, must_join)

    def release(self, now: float) -> Outcomes:
        """Lazy: each placement must be counted as load, and charged, before the next is drawn."""
        while self._pushed_out:
            yield self._pushed_out.popitem()
        if len(self._lines.by_share) - (NO_SHARE in self._lines.by_share) > 1:
            self._accounts.collided(now)
        competing = self._accounts.are_competing(now, self._guards_targets())
        deadline_s = min(self._context.deadline_s, 2.0)
        if now >= self._sweep_at:
            self._sweep_at = now + deadline_s / 20
            self._overload.update(self._context.patience_s, now)
            yield from self._recall_long_prompts(now)
            for line in list(self._lines.by_share.values()):
                yield from self._sweep(line, now, competing)
        if now >= self._serve_at and self.wake_timeout_s is None:
            self._serve_at = now + deadline_s / (200 if competing else 50)
            yield from self._serve(now, competing)
        deferred, self._deferred = self._deferred, []
        for waiting in deferred:
            replicas = self._candidates(waiting.matched, now)
            outcome = self._admit(
                waiting.matched, waiting.share, replicas, now, competing, competing, waiting
            )
            if not isinstance(outcome, Waiting):
                yield waiting, outcome

    def cancel(self, waiting: Waiting) -> None:
        if waiting in self._deferred:
            self._deferred.remove(waiting)
        elif not (self._pushed_out.pop(waiting, None) or self.too_long.discard(waiting)):
            self._lines.remove(waiting)

    def clear(self) -> list[Waiting]:
        everyone, self._deferred = self._lines.clear() + self._deferred, []
        return everyone

    def _start_again(self, waiting: Waiting, now: float) -> None:
        waiting.matched.arrived_at = now
        waiting.was_held = True
        self._lines.insert(waiting)

    def _recall_long_prompts(self, now: float) -> Outcomes:
        leaving = self.too_long.leaving(lambda it: bool(self._candidates(it.matched, now)), now)
        for waiting, refusal in leaving:
            if refusal:
                yield waiting, refusal
            else:
                self._start_again(waiting, now)

    def _may_wait(self, matched: MatchedRequest, competing: bool) -> bool:
        request = matched.request
        if competing:
            return request.generates or (self._calibration.learned and request.prompt_bytes > 0)
        return request.generates and self._guards_targets()

    def _guards_targets(self) -> bool:
        return self._calibration.learned and self.policy.queues and self._context.has_target

    def _keeps_up(self) -> bool:
        """The fleet is meeting its SLO, so no tenant is short of its share."""
        return self._guards_targets() and self._overload.is_within(self._context.sizes.budget)

    def _admit(
        self,
        matched: MatchedRequest,
        share: Share,
        replicas: Sequence[Replica],
        now: float,
        competing: bool,
        must_join: bool,
        waiting: Waiting | None = None,
    ) -> Replica | Waiting | Refusal:
        if not replicas:
            return NO_BACKEND
        if refusal := self._shedding.on_arrival(matched, now, competing):
            return refusal
        forecast = None
        if not (must_join or self._is_preceded(share, now)):
            if not competing:
                forecast, has_room = self._room.alone(matched, replicas, now, is_late=False)
                if has_room:
                    return forecast.replica
            elif replica := self._spare_room(matched, share, replicas, now):
                return replica
        waiting = waiting or Waiting(matched, share)
        waiting.is_quiet = competing and self._accounts.is_quiet(share, now)
        waiting.sheddable = self._room.slo.within_reach(matched, replicas)
        if forecast and not waiting.sheddable:
            if self._lines.waiting >= MAX_WAITING or not self._room.targets_in_reach(now):
                return forecast.replica
            return self._join(waiting, now, is_late=True)
        return self._join(waiting, now)

    def _is_preceded(self, share: Share, now: float) -> bool:
        """By another line, here or at another gateway. It may overtake its own."""
        if self._lines.by_share:
            rank = self._accounts.rank
            others = [other for other in self._lines.by_share if other != share]
            if others and min(rank(other, now) for other in others) < rank(share, now):
                return True
        return self._accounts.gives_way(share, now)

    def _spare_room(
        self, matched: MatchedRequest, share: Share, replicas: Sequence[Replica], now: float
    ) -> Replica | None:
        precedence = self._accounts.precedence(share, now)
        if precedence and self._accounts.is_quiet(share, now):
            replica = self._room.to_take(matched, replicas, now)
        elif self._keeps_up():
            replica = self._room.to_share(matched, replicas, now, precedence)
        else:
            replica = self._room.to_spare(matched, replicas, now, precedence)
        if replica and not self.policy.weighs_loads:
            return self.policy.choose(matched, replicas, now)
        return replica

    def _join(self, waiting: Waiting, now: float, is_late: bool = False) -> Waiting | Refusal:
        is_asleep = self.wake_timeout_s is not None
        if self._lines.waiting >= (MAX_HELD if is_asleep else MAX_WAITING):
            self._overload.late += not is_asleep
            last = self._lines.surplus(waiting)
            refusal = _TOO_MANY_HELD if is_asleep else self._shedding.refuse(last.matched, now)
            if refusal and last is waiting:
                return refusal
            if refusal:
                self._lines.remove(last)
                self._pushed_out[last] = refusal
        self._lines.insert(waiting, is_late)
        return waiting

    def _serve(self, now: float, competing: bool) -> Outcomes:
        turns = [
            (self._accounts.rank(share, now), number, share, self._offer(line, now, competing))
            for number, (share, line) in enumerate(self._lines.by_share.items())
        ]
        heapq.heapify(turns)
        self._held_up = None
        while turns:
            _, number, share, outcomes = heapq.heappop(turns)
            if self._accounts.gives_way(share, now):
                return
            if not (outcome := next(outcomes, None)):
                if self._keeps_up() and self._accounts.is_lowest(share, now):
                    continue
                # Letting others' smaller requests by would take the room that it waits for.
                self._held_up = share
                return
            yield outcome
            if share in self._lines.by_share:
                heapq.heappush(turns, (self._accounts.rank(share, now), number, share, outcomes))

    def _offer(self, line: Line, now: float, competing: bool) -> Outcomes:
        """The requests of one line that can leave now."""
        for part, looks in zip((line.hopeful, line.late), _FRUITLESS_LOOKS[competing], strict=True):
            if part is line.late and not competing:
                if now < self._serve_late_at:
                    return
                self._serve_late_at = now + min(self._context.deadline_s, 2.0) / 10
            for waiting in part.copy():
                if now < waiting.matched.paced_until:
                    continue
                if outcome := self._look_at(waiting, now, competing, part is line.late):
                    self._lines.remove(waiting)
                    yield waiting, outcome
                elif waiting in part and not (looks := looks - 1):
                    break

    def _look_at(
        self, waiting: Waiting, now: float, competing: bool, is_late: bool
    ) -> Replica | Refusal | None:
        matched = waiting.matched
        if not (replicas := self._candidates(matched, now)):
            return NO_BACKEND
        if refusal := self._shedding.on_turn(waiting, now, competing):
            return refusal
        if not self._may_wait(matched, competing) or (waiting.was_held and not competing):
            return self.policy.choose(matched, replicas, now)
        if competing:
            return self._spare_room(matched, waiting.share, replicas, now)
        forecast, has_room = self._room.alone(matched, replicas, now, is_late)
        if has_room:
            return forecast.replica
        if forecast.own_miss >= 1 and not is_late:
            self._lines.demote(waiting)
            return self._shedding.on_late(waiting, now, competing)
        return None

    def _sweep(self, line: Line, now: float, competing: bool) -> Outcomes:
        """Deals with those whose time has run out, room or no room."""
        deadline_s = self._context.deadline_s
        if self.wake_timeout_s is not None:
            yield from self._lines.time_out(
                line, now - self.wake_timeout_s, lambda _: _WAKE_TIMEOUT
            )
            return
        # Speeds that are not learned yet are good enough to wait on, but not to shed by.
        can_judge = self._context.has_target and self._calibration.learned
        if not can_judge or (competing and not self._room.targets_in_reach(now)):
            yield from self._lines.time_out(
                line, now - _LONGEST_WAIT_S, lambda it: self._shedding.refuse(it.matched, now)
            )
            return
        hopeful_since = now - deadline_s * (_HOPEFUL_FOR_DEADLINES if competing else 1.0)
        while line.hopeful and line.hopeful[0].matched.arrived_at < hopeful_since:
            self._lines.demote(line.hopeful[0])
        for waiting in line.late.copy():
            if (waited_s := now - waiting.matched.arrived_at) <= deadline_s:
                return
            outcome: Replica | Refusal | None = self._shedding.on_late(waiting, now, competing)
            if not outcome and waited_s > self._context.patience_s:
                outcome = self._expire(waiting, now, competing)
            if outcome:
                self._lines.remove(waiting)
                yield waiting, outcome

    def _expire(self, waiting: Waiting, now: float, competing: bool) -> Replica | Refusal | None:
        if refusal := self._shedding.at_gate(waiting.matched, now):
            return refusal
        replicas = self._candidates(waiting.matched, now)
        if replicas and not competing:
            # It may have spent its time elsewhere, as on a prefill pod, while there is room here.
            forecast, has_room = self._room.alone(waiting.matched, replicas, now, is_late=True)
            if has_room:
                return forecast.replica
        if self._shedding.sheds_expired(waiting, competing):
            return self._shedding.refuse(waiting.matched, now)
        return self.policy.choose(waiting.matched, replicas, now) if replicas else NO_BACKEND
