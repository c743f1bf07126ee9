"""What is done for a model that gateways see miss its SLO, whatever `crowding` predicts.

Each time that it is found to, it gets the next remedy, and keeps that for `REMEDY_S`:

    room      another host, where its neighbours may cost it only `ROOM` of the usual misses
    replicas  of its own
    nothing   it missed there too, so sharing is not to blame, and it may go back
"""

from dataclasses import dataclass
from math import exp, sqrt
from typing import Literal

Remedy = Literal["room", "replicas", "nothing"]

REMEDY_S = 6 * 3600.0
ROOM = 0.25
_MEMORY_S = 1800.0
_SHORTEST_WATCH_S = 300.0
_FEWEST_MISSES = 3.0
_SURPRISE = 2.0
"""In standard deviations."""


@dataclass(frozen=True, slots=True)
class MissTally:
    """Fading counts of the requests that were judged where it now lives."""

    judged: float = 0.0
    missed: float = 0.0
    watched_s: float = 0.0

    def after(self, met: float, missed: float, elapsed_s: float) -> "MissTally":
        kept = exp(-elapsed_s / _MEMORY_S)
        judged = self.judged * kept + met + missed
        return MissTally(judged, self.missed * kept + missed, self.watched_s + elapsed_s)

    def falls_short_of(self, attainment: float) -> bool:
        """By more than chance, or one bad moment, would explain."""
        allowed = (1 - attainment) * self.judged
        most = max(allowed + _SURPRISE * sqrt(allowed), _FEWEST_MISSES)
        return self.watched_s >= _SHORTEST_WATCH_S and self.missed > most

    @property
    def in_time(self) -> float:
        return 1 - self.missed / self.judged
