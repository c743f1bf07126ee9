"""Chooses how to follow demand, by which way would have been cheapest within the error budget.

A *rule* turns past rates into a rate to be ready for, and a *headroom* multiplies it. Every rule
is tried at every headroom on the model's own traffic, on paper: its replicas are paid for from
their order, and serve one start-up later. The real fleet follows the cheapest pair that missed no
more than is allowed. So smooth traffic is followed closely, bursts that end before a replica
starts are met by a standing fleet, and earlier days count only if days really repeat.
"""

from dataclasses import dataclass, field, replace
from math import ceil, exp, inf
from typing import NamedTuple

import numpy as np

from tokenyard_autoscaler.policies.budget import missed_share
from tokenyard_autoscaler.policies.capacity import Floats
from tokenyard_autoscaler.policies.rules import (
    IS_DAILY,
    IS_PATIENT,
    RULES,
    SAMPLE_S,
    WINDOWS_S,
    Rule,
)

USUAL_HEADROOM = 1.1
SPARE_TO_SHRINK = 1.05
"""Without it, a load near a whole number of replicas would stop and start one by turns."""
KEEP_STARTUPS = 1.5
"""A replica is kept this long from its order, so it never goes about when it becomes ready."""

_HEADROOMS = USUAL_HEADROOM * 1.04 ** np.arange(-6, 11)
_RECORD_S = 8 * 3600.0
_LONGEST_LEAD_S = 1800.0
_CLUMP_S = 120.0
"""Misses this close together are one piece of luck."""
_FIRST_S = 600.0
"""The record opens as if with this much steady traffic."""
_CAREFUL = RULES.index(Rule(WINDOWS_S.max())), int(np.searchsorted(_HEADROOMS, 1.15))
_LEARNING_S = 3600.0
"""For about this long, what even a careful pair misses is put down to not knowing the traffic."""
_LOYALTY = 0.99
_PREFERENCE = (1 + 0.01 * ~IS_DAILY + 0.01 * IS_PATIENT)[:, None] + 0.02 * np.abs(
    np.log(_HEADROOMS / USUAL_HEADROOM)
)
"""Settles near ties for what would be ready soonest if traffic changed."""
_RISKS = (WINDOWS_S.max() > WINDOWS_S).astype(float) + ~IS_PATIENT
"""A rule may let go between bursts, and it may chase them. Both look good until they go wrong."""
_RISK_COST, _UNPROVED_S = 0.15, 6 * 3600.0
"""On uneven traffic, a young record must show this saving for each risk."""
_BURSTY = 0.3
"""The unevenness beyond which peaks are the nature of the traffic, and no exception."""
_BURST_HEADROOM = 0.25
"""The next burst may top the few on record, and an overspent budget cannot pay for that."""


class Terms(NamedTuple):
    startup_s: float
    budget: float
    """The share of requests that the SLO lets miss."""
    allowed: float
    """The share that may miss now, given how much of the budget is spent."""
    least_window_s: float
    """0 unless the budget is overspent."""
    unevenness: float
    peaks_pass: bool
    knows_day: bool
    replica_per_s: float
    """What one replica carries."""
    least_replicas: int


def _by_pair() -> Floats:
    return np.zeros((len(RULES), len(_HEADROOMS)))


@dataclass(frozen=True, slots=True)
class Hindsight:
    """The record of every pair, and the choice. A fleet is counted as the rate that it carries."""

    rule: int = _CAREFUL[0]
    """In `RULES`."""
    headroom: float = USUAL_HEADROOM
    inherited_headroom: float = inf
    """Of the fleet that ran before a restart. An empty record is no reason to exceed it."""
    orders: Floats | None = None
    """The fleets of the last start-up time, the latest last."""
    keep_s: Floats = field(default_factory=_by_pair)
    age_s: float = 0.0
    # Fading sums.
    offered: float = 0.0
    paid: Floats = field(default_factory=_by_pair)
    missed: Floats = field(default_factory=_by_pair)
    clump: Floats = field(default_factory=_by_pair)
    variance: Floats = field(default_factory=_by_pair)
    """Of `missed`. A pair that loses a whole burst now and then may only have been lucky."""

    def after(self, rate_per_s: float, levels: Floats, terms: Terms) -> "Hindsight":
        """Call it for each sample, with what each rule is now ready for."""
        unit, lead_s = terms.replica_per_s, min(terms.startup_s, _LONGEST_LEAD_S)
        needed = np.maximum(np.outer(levels, _HEADROOMS) / unit, 1e-9)
        least = np.maximum(np.ceil(needed), terms.least_replicas)
        orders = least[None] * unit if self.orders is None else self.orders
        orders = orders[-max(ceil(lead_s / SAMPLE_S), 1) :]
        before = np.rint(orders[-1] / unit)
        most = np.where(self.keep_s > 0, inf, np.ceil(needed * SPARE_TO_SHRINK))
        replicas = np.maximum(np.minimum(before, most), least)

        missed = rate_per_s * missed_share(rate_per_s / orders.min(axis=0), terms.budget)
        missed = np.maximum(missed - missed[_CAREFUL] * exp(-self.age_s / _LEARNING_S), 0)
        clump, kept = self.clump * exp(-SAMPLE_S / _CLUMP_S) + missed, exp(-SAMPLE_S / _RECORD_S)
        record = replace(
            self,
            orders=np.concatenate([orders, replicas[None] * unit]),
            keep_s=np.where(replicas > before, KEEP_STARTUPS * lead_s, self.keep_s) - SAMPLE_S,
            age_s=self.age_s + SAMPLE_S,
            offered=self.offered * kept + rate_per_s,
            # An order is charged when it could first serve, or being early would look like waste.
            paid=self.paid * kept + orders[0],
            missed=self.missed * kept + missed,
            clump=clump,
            variance=self.variance * kept**2 + missed * (2 * clump - missed),
        )
        if not terms.knows_day:
            # A daily rule has no record until it has a pattern. It starts level with the best.
            for sums in record.paid, record.missed, record.variance:
                sums[IS_DAILY] = sums[self.rule]
        return record._choosing(float(levels.max()), terms)

    def _choosing(self, highest_per_s: float, terms: Terms) -> "Hindsight":
        first = highest_per_s * _FIRST_S / SAMPLE_S + 1e-9
        feared = self.missed + np.sqrt(self.variance)
        shares = (feared + first * missed_share(1 / _HEADROOMS, terms.budget)) / (
            self.offered + first
        )
        is_long_enough = terms.least_window_s <= WINDOWS_S
        shares[~np.where(IS_DAILY, terms.knows_day, is_long_enough)] = inf
        doubt = terms.unevenness * exp(-self.age_s / _UNPROVED_S)
        if terms.least_window_s:
            shares[:, USUAL_HEADROOM + _BURST_HEADROOM * doubt > _HEADROOMS] = inf
        if terms.peaks_pass and terms.unevenness > _BURSTY:
            shares[~IS_PATIENT] = inf
        cost = (self.paid + first * _HEADROOMS) * _PREFERENCE
        cost *= 1 + _RISK_COST * doubt * _RISKS[:, None]
        cost[self.rule] *= _LOYALTY
        # Where no pair is good enough, the last few misses are not worth any price.
        is_within = shares <= max(terms.allowed, shares.min() + terms.allowed / 2)
        rule, headroom = np.unravel_index(np.where(is_within, cost, inf).argmin(), cost.shape)
        most = self.inherited_headroom if self.age_s < _FIRST_S else inf
        return replace(self, rule=int(rule), headroom=min(float(_HEADROOMS[headroom]), most))
