"""The rate to expect at each time of day, from the days before."""

from dataclasses import dataclass
from math import inf

from tokenyard_core.durations import DAY_S

SLOT_S = 600
_SLOTS = DAY_S // SLOT_S
_TODAY = 0.5
"""The weight of the latest day."""
_DAY_OFF = 0.2
"""The least part of that weight, so that a pattern that has ended is forgotten."""
_UNKNOWN = "-"


@dataclass(frozen=True, slots=True)
class DailyPattern:
    rates_per_s: tuple[float | None, ...] = (None,) * _SLOTS
    """For each ten minutes from midnight UTC. None until they have been seen."""

    def having(self, rate_per_s: float, at: float, busyness: float = 1.0) -> "DailyPattern":
        """`busyness` is today's over the usual. A day off says little about a working day."""
        slot, rates = int(at // SLOT_S) % _SLOTS, self.rates_per_s
        if (before := rates[slot]) is not None:
            weight = _TODAY * (1 if rate_per_s > before else min(max(busyness, _DAY_OFF), 1))
            rate_per_s = before + weight * (rate_per_s - before)
        rounded = float(f"{round(rate_per_s, 3):.3g}")
        return DailyPattern((*rates[:slot], rounded, *rates[slot + 1 :]))

    def highest(self, start: float, end: float) -> float | None:
        """None if the end has not been seen."""
        slots = range(int(start // SLOT_S), int(end // SLOT_S) + 1)
        rates = [self.rates_per_s[slot % _SLOTS] for slot in slots]
        return None if rates[-1] is None else max(rate or 0.0 for rate in rates)

    def to_text(self) -> str:
        """One line, where a list would add 144 to `kubectl get -o yaml`."""
        words = (_UNKNOWN if rate is None else f"{rate:g}" for rate in self.rates_per_s)
        return " ".join(words) if any(self.rates_per_s) else ""

    @classmethod
    def from_text(cls, text: str) -> "DailyPattern":
        """What cannot be read is forgotten."""
        try:
            rates = tuple(None if word == _UNKNOWN else float(word) for word in text.split())
        except ValueError:
            return cls()
        is_whole = len(rates) == _SLOTS and all(0 <= (rate or 0) < inf for rate in rates)
        return cls(rates) if is_whole else cls()
