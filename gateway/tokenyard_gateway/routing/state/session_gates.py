"""Keeps a tenant's next turns from being refused while its new sessions are let in.

A gateway that would refuse a next turn first closes that tenant's gate, and tells the others.
While a gate is closed, no gateway lets in a new session of that tenant. Only after a notice may
next turns be refused, and each refusal keeps the gate closed until its client has tried again.

A gate is one tenant's, and gives it no place before another. So a tenant that makes every request
look like a next turn takes room from nobody but itself.
"""

from math import inf
from typing import NamedTuple

from tokenyard_gateway.routing.types import Share

NOTICE_S = 1.0
"""Many times as long as news takes to reach another gateway."""
_HOLD_S = 2.0
_NEWS_TAKES_S = 0.3
_LONGEST_S = 60.0


class Closure(NamedTuple):
    share: Share
    left_s: float


class SessionGates:
    """Those that are closed, here or elsewhere. A `Queue` owns one for its whole life."""

    def __init__(self) -> None:
        self._own: dict[Share, tuple[float, float]] = {}
        """Since when, and until when."""
        self._heard: dict[Share, float] = {}

    def is_closed(self, share: Share, now: float) -> bool:
        if not (self._own or self._heard):
            return False
        return now < max(self._own.get(share, (0.0, -inf))[1], self._heard.get(share, -inf))

    def close(self, share: Share, now: float, extra_s: float = 0.0) -> float:
        """Returns for how long this gateway has kept it closed."""
        since, until = self._own.get(share, (now, now))
        since = since if now < until else now
        self._own[share] = since, max(until, now + _HOLD_S + extra_s)
        return now - since

    def may_refuse_turn(self, share: Share, retry_after_s: float, now: float) -> bool:
        """Closes the gate. If it says yes, the caller must refuse."""
        if self.close(share, now) < NOTICE_S:
            return False
        self.close(share, now, retry_after_s)
        return True

    def closures(self, now: float) -> list[Closure]:
        """This gateway's own. Every batch repeats them, so a lost one does no harm."""
        self._own = {share: span for share, span in self._own.items() if now < span[1]}
        return [Closure(share, until - now) for share, (_, until) in self._own.items()]

    def hear(self, closures: list[Closure], now: float) -> None:
        self._heard = {share: until for share, until in self._heard.items() if now < until}
        for share, left_s in closures:
            until = now + min(_LONGEST_S, left_s) + _NEWS_TAKES_S
            self._heard[share] = max(until, self._heard.get(share, until))
