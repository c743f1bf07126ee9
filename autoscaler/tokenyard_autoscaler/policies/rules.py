"""Ways to turn a model's past rates into the rate to be ready for one start-up time from now."""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from tokenyard_autoscaler.policies.capacity import Floats
from tokenyard_autoscaler.policies.daily import SLOT_S, DailyPattern

SAMPLE_S = 10.0
SURGE = 1.2
"""A rate this far above a rule's own is followed, without waiting for its window to fill."""
_PATIENCE_S = 180.0
_PASSED = 0.6


class Rule(NamedTuple):
    window_s: float
    """It is ready for the `level` of this long."""
    is_patient: bool = False
    """A surge must last before it is followed."""
    is_daily: bool = False
    """It expects what earlier days had next, scaled by how today's window compares with theirs."""


RULES = (
    *(Rule(window_s) for window_s in (30, 120, 300, 900, 2700, 10_800)),
    *(Rule(window_s, is_patient=True) for window_s in (900, 2700, 10_800)),
    *(Rule(window_s, is_daily=True) for window_s in (900, 10_800)),
    *(Rule(window_s, is_patient=True, is_daily=True) for window_s in (2700, 10_800)),
)
WINDOWS_S, IS_PATIENT, IS_DAILY = (np.array(column) for column in zip(*RULES, strict=True))
_SAMPLES = int(WINDOWS_S.max() / SAMPLE_S)


def level(rates: Floats, budget: float) -> float:
    """The steady rate whose fleet would have missed just the budget of these. That is the rate
    itself if it is steady, and about the height of the bursts if it is not."""
    totals = np.sort(rates)[::-1].cumsum()
    cuts = (totals - budget * totals[-1]) / np.arange(1, len(rates) + 1)
    return float(cuts.max()) / (1 - budget)


def with_surge(levels: Floats, coming_per_s: float) -> Floats:
    return np.where(IS_PATIENT, levels, np.maximum(levels, coming_per_s))


@dataclass(frozen=True, slots=True)
class RateHistory:
    """One sample for each `SAMPLE_S`, the latest last."""

    rates: Floats = field(default_factory=lambda: np.zeros(0))
    expected: Floats = field(default_factory=lambda: np.zeros(0))
    """By the daily pattern."""
    day: DailyPattern = field(default_factory=DailyPattern)
    sampled_at: float = -inf

    @property
    def span_s(self) -> float:
        return len(self.rates) * SAMPLE_S

    def unevenness(self, budget: float) -> float:
        """The part of a standing fleet that would have idled between one peak and another. So it
        is 0 for a steady rate, and also for a single rise, fall or burst."""
        highest = level(self.rates, budget)
        rates = np.minimum(self.rates, highest)
        before, after = np.maximum.accumulate(rates), np.maximum.accumulate(rates[::-1])[::-1]
        return float((np.minimum(before, after) - rates).mean()) / (highest + 1e-9)

    def peaks_pass(self, budget: float, startup_s: float) -> bool:
        """Whether replicas ordered at the peaks would have found most of the demand gone."""
        lead = max(round(startup_s / SAMPLE_S), 1)
        then, later = self.rates[:-lead], self.rates[lead:]
        is_peak = then > level(self.rates, budget) / SURGE
        return bool(later[is_peak].sum() < _PASSED * then[is_peak].sum())

    def is_due(self, now: float) -> bool:
        return now // SAMPLE_S != self.sampled_at // SAMPLE_S

    def after(self, rate_per_s: float, budget: float, now: float) -> "RateHistory":
        rates, expected, day = self.rates, self.expected, self.day
        if not 0 <= now - self.sampled_at < SLOT_S:
            rates = expected = np.zeros(0)
        in_slot = int(SLOT_S / SAMPLE_S)
        if now // SLOT_S != self.sampled_at // SLOT_S and len(rates) > in_slot / 2:
            busyness = float(rates.sum() / (expected.sum() + 1e-9))
            day = day.having(level(rates[-in_slot:], budget), self.sampled_at, busyness)
        usual = day.highest(now, now)
        return RateHistory(
            np.append(rates[1 - _SAMPLES :], rate_per_s),
            np.append(expected[1 - _SAMPLES :], rate_per_s if usual is None else usual),
            day,
            now,
        )

    def usual_per_s(self, startup_s: float) -> float | None:
        """The most that earlier days had from now until a new replica would be ready."""
        return self.day.highest(self.sampled_at, self.sampled_at + startup_s + SAMPLE_S)

    def levels(self, budget: float, startup_s: float) -> Floats:
        """What each of `RULES` is ready for."""

        def over(rates: Floats, window_s: float) -> float:
            return level(rates[-int(window_s / SAMPLE_S) :], budget)

        today = {window_s: over(self.rates, window_s) for window_s in set(WINDOWS_S.tolist())}
        levels = np.array([today[rule.window_s] for rule in RULES])
        if (usual := self.usual_per_s(startup_s)) is not None:
            doubt = 0.1 * usual + 1e-9  # A quiet night says little about the morning.
            levels[IS_DAILY] = [
                usual * (today[window_s] + doubt) / (over(self.expected, window_s) + doubt)
                for window_s in WINDOWS_S[IS_DAILY].tolist()
            ]
        lasting = self.rates[-int(_PATIENCE_S / SAMPLE_S) :].min()
        return np.asarray(np.maximum(levels, lasting / SURGE))
