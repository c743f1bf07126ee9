"""The end of the queue, where flex and batch requests wait until no online request does.

Their lines take turns as online ones do, by accounts of their own, so a tenant's batch costs it no
standing online. Nothing here is late or shed. A request that only background work keeps out holds
up those after it. One that online work keeps out, such as a very long prompt, is passed over: it
moves to its line's `late` part, where it is offered room first.
"""

from collections.abc import Callable, Iterator, Sequence
from math import inf

from tokenyard_gateway.routing.policies.base import MatchedRequest, RoutingContext
from tokenyard_gateway.routing.queues.lines import Line, Lines, Outcomes, Waiting
from tokenyard_gateway.routing.queues.spare_room import SpareRoom
from tokenyard_gateway.routing.queues.tenant_accounts import TenantAccounts
from tokenyard_gateway.routing.state.replica import InFlightRequest, Replica
from tokenyard_gateway.routing.types import NO_BACKEND, Refusal, ServiceTier, Share

MAX_BACKGROUND = 4096

_NO_ROOM = Refusal("no-spare-room", retry_after_s=30.0)
_TOO_MANY = Refusal("too-much-background", retry_after_s=10.0)
_SERVE_EVERY_S = 0.005
_SWEEP_EVERY_S = 0.25
_LOOKS = 4
_REPLICAS_COMPARED = 16


class BackgroundQueue:
    """Says when and where background work goes, and when it leaves. A `Router` owns one."""

    def __init__(
        self,
        context: RoutingContext,
        accounts: TenantAccounts,
        candidates: Callable[[MatchedRequest, float], Sequence[Replica]],
    ) -> None:
        self.flex_wait_s = inf
        self.running: dict[InFlightRequest, None] = {}
        """This gateway's own."""
        self._context = context
        self._accounts = accounts
        self._candidates = candidates
        self.room = SpareRoom(context)
        self._lines = Lines()
        self._pushed_out: list[Waiting] = []
        self._give_up_at: dict[Waiting, float] = {}
        self._held_up: Share | None = None
        self._serve_at = self._sweep_at = -inf

    def __len__(self) -> int:
        return self._lines.waiting + len(self._pushed_out)

    @property
    def held_up(self) -> Share | None:
        """Whose turn it is, if only background work keeps them out."""
        return self._held_up if self._held_up in self._lines.by_share else None

    def admit(self, matched: MatchedRequest, now: float) -> Waiting | Refusal:
        request = matched.request
        assert request.share
        waiting = Waiting(matched, request.share)
        if self._lines.waiting >= MAX_BACKGROUND and not request.made_tokens:
            if (newest := self._lines.surplus(waiting)) is waiting:
                return _TOO_MANY
            self._lines.remove(newest)
            self._pushed_out.append(newest)
        if request.tier is ServiceTier.FLEX:
            self._give_up_at[waiting] = now + self.flex_wait_s - request.fruitless_s
        self._lines.insert(waiting)
        return waiting

    def cancel(self, waiting: Waiting) -> None:
        self._give_up_at.pop(waiting, None)
        self._lines.remove(waiting)
        if waiting in self._pushed_out:
            self._pushed_out.remove(waiting)

    def clear(self) -> list[Waiting]:
        self._give_up_at.clear()
        return self._lines.clear()

    def release(self, replicas: Sequence[Replica], now: float) -> Outcomes:
        """Lazy, as `Queue.release` is. `replicas` are those that online requests do not await."""
        for waiting, outcome in self._decide(replicas, now):
            self.cancel(waiting)
            yield waiting, outcome

    def evictions(self, now: float) -> Iterator[InFlightRequest]:
        for replica in dict.fromkeys(sent.replica for sent in self.running):
            for sent in self.room.surplus(replica, now):
                if sent in self.running and not sent.evicted:
                    sent.evicted = True
                    yield sent

    def _decide(self, replicas: Sequence[Replica], now: float) -> Outcomes:
        yield from [(waiting, _TOO_MANY) for waiting in self._pushed_out]
        if now >= self._serve_at:
            self._serve_at = now + _SERVE_EVERY_S
            yield from self._serve(replicas, now)
        if now >= self._sweep_at:
            self._sweep_at = now + _SWEEP_EVERY_S
            yield from [(it, _NO_ROOM) for it, at in self._give_up_at.items() if now >= at]

    def _serve(self, replicas: Sequence[Replica], now: float) -> Outcomes:
        lines, accounts, room = self._lines.by_share, self._accounts, self.room
        has_room = {replica for replica in replicas if room.is_open(replica, now)}
        passed_over: set[Share] = set()
        self._held_up = None
        while shares := [share for share in lines if share not in passed_over]:
            share = min(shares, key=lambda each: accounts.rank(each, now))
            if accounts.gives_way(share, now):
                return
            if not has_room:
                self._held_up = next((it for it in (share, *shares) if lines[it].hopeful), None)
                return
            if not (turn := self._next_of(lines[share], has_room, now)):
                passed_over.add(share)
                continue
            waiting, outcome = turn
            if outcome is None:
                self._held_up = share
                return
            yield waiting, outcome
            if isinstance(outcome, Replica) and not room.is_open(outcome, now):
                has_room.remove(outcome)

    def _next_of(
        self, line: Line, has_room: set[Replica], now: float
    ) -> tuple[Waiting, Replica | Refusal | None] | None:
        """The first that online work does not keep out, and where it can start now."""
        room, rng = self.room, self._context.rng
        passed = dict.fromkeys([*line.late[:1], rng.choice(line.late)] if line.late else ())
        for waiting in [*passed, *line.hopeful[:_LOOKS]]:
            matched = waiting.matched
            if not (replicas := self._candidates(matched, now)):
                return waiting, NO_BACKEND
            ranked = sorted(replicas, key=lambda it: (it not in has_room, *_cost(matched, it)))
            del ranked[_REPLICAS_COMPARED:]
            for replica in ranked:
                if replica in has_room and room.fits(matched, replica, now, alone=False):
                    return waiting, replica
            if any(room.fits(matched, replica, now, alone=True) for replica in ranked):
                return waiting, None
            if waiting not in passed:
                self._lines.demote(waiting)
        return None


def _cost(matched: MatchedRequest, replica: Replica) -> tuple[float, bool, float, float]:
    """A replica that is awake, has its adapter and its prefix, and then the least busy."""
    adapter = matched.request.adapter
    must_load = adapter is not None and adapter not in replica.adapters.loaded
    return replica.wake_s, must_load, matched.new_tokens(replica), replica.step_s()
