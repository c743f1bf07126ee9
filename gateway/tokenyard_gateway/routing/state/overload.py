"""Tells a fleet that is overloaded from one that has met a burst or a few awkward requests."""

from math import exp, inf
from typing import NamedTuple

_LATE_SHARE = 0.05
_LATE_COUNT = 5
_UPDATE_EVERY_S = 0.25
_LULL_S = 30.0
"""A flood that has been shut out for less than this has not ended."""
_MAX_STEP = 100_000


class Tally(NamedTuple):
    """One gateway's counts since it started."""

    arrivals: int = 0
    late: int = 0
    overloaded: bool = False


class Overload:
    """Begins when a request's wait runs out while many are late, and lasts until few are."""

    def __init__(self) -> None:
        self.active = False
        self.arrivals = self.late = 0
        self._counted = Tally()
        self._active_at = -inf
        self._recent_arrivals = self._recent_late = self._updated_at = 0.0

    def tally(self) -> Tally:
        return Tally(self.arrivals, self.late, self.active)

    def arrived(self, window_s: float, now: float) -> None:
        if now >= self._updated_at + _UPDATE_EVERY_S:
            self.update(window_s, now)
        self.arrivals += 1

    def many_are_late(self, budget: float = 0.0) -> bool:
        share = budget if budget > _LATE_SHARE else _LATE_SHARE
        return self._recent_late > max(share * self._recent_arrivals, _LATE_COUNT)

    def is_within(self, budget: float) -> bool:
        """No more are late than a fleet shows that was sized to miss `budget` of its requests."""
        is_lull = self._updated_at < self._active_at + _LULL_S
        return not (self.active or is_lull or self.many_are_late(budget))

    def far_too_many_are_late(self, budget: float) -> bool:
        """Well over what a fleet shows that was sized to miss `budget` of its requests. Refusals
        spend that budget too, so the smaller it is, the later they start: 25% late for an SLO of
        90%, and nearly half for one of 99%."""
        share = max(0.5 - 2.5 * budget, min(2 * budget, (1 + budget) / 2))
        return self._recent_late > max(share * self._recent_arrivals, _LATE_COUNT)

    def update(self, window_s: float, now: float) -> None:
        kept = exp(min(self._updated_at - now, 0.0) / window_s)
        self._recent_arrivals *= kept
        self._recent_late *= kept
        self._updated_at = now
        if self.active:
            self._active_at = now
        before, self._counted = self._counted, self.tally()
        self.include(before, self._counted)

    def include(self, before: Tally, after: Tally) -> None:
        """Count what one gateway, this or another, has seen between two tallies."""
        self._recent_arrivals += min(max(after.arrivals - before.arrivals, 0), _MAX_STEP)
        self._recent_late += min(max(after.late - before.late, 0), _MAX_STEP)
        self.active = (self.active or after.overloaded) and self.many_are_late()
