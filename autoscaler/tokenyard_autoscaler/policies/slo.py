"""The default policy: the request rate to be ready for, and what serving it takes in each offering.

`rules` has the ways to follow demand, `hindsight` chooses one by what `budget` allows, and
`capacity` says what a replica carries. This module feeds them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf

from tokenyard_autoscaler.observed import LEAST_ALLOWED_MISSES, ModelObservation, Targets
from tokenyard_autoscaler.policies.budget import Correction, ErrorBudget, Evidence
from tokenyard_autoscaler.policies.capacity import Capacity, Floats, Sizes, capacity
from tokenyard_autoscaler.policies.hindsight import Hindsight, Terms
from tokenyard_autoscaler.policies.metric import queue_length
from tokenyard_autoscaler.policies.rules import RULES, SURGE, RateHistory, with_surge
from tokenyard_autoscaler.policies.traffic import STALE_AFTER_S, TrafficHistory
from tokenyard_core.wire.demand import PoolSpeed

_SHORTEST_HOLD_S, _LONGEST_HOLD_S = 30.0, 600.0
_ABSORBED_S = 24.0
"""About as long as a request runs, so a shorter burst is spread out by the replicas themselves."""
_RAMP = 0.15
"""A rate that keeps climbing by this share in a start-up time is not expected to pass."""
_RATE_LAG_S = 15.0
"""About how far behind a ramp the measured rate is."""
_WINDOW_STARTUPS = 4
"""The shortest window while the budget is overspent, for each time that it is."""
_MOST_OVERSPENT, _LONGEST_FORCED_S = 8, 2700.0
"""One burst may be a load test, and should not buy hours of an idle fleet."""
_WORTH_WAKING = 10
"""Requests that would otherwise wait for the start."""


@dataclass(frozen=True, slots=True)
class Experience:
    """What is learned of a model's traffic. It outlasts a sleep."""

    history: RateHistory = field(default_factory=RateHistory)
    hindsight: Hindsight = field(default_factory=Hindsight)
    budget: ErrorBudget = field(default_factory=ErrorBudget)
    correction: Correction = field(default_factory=Correction)

    def sampling(self, traffic: TrafficHistory, targets: Targets, now: float) -> "Experience":
        if not (self.history.is_due(now) and traffic.has_rate):
            return self
        history = self.history.after(traffic.rate_per_s(_ABSORBED_S), budget_of(targets), now)
        return replace(self, history=history)

    def expects_requests(self, startup_s: float) -> bool:
        """Only a pattern that has proved itself may wake a model."""
        if not (RULES[self.hindsight.rule].is_daily and len(self.history.rates)):
            return False
        return (self.history.usual_per_s(startup_s) or 0) * hold_s(startup_s) >= _WORTH_WAKING


@dataclass(frozen=True, slots=True)
class SloMemory:
    """Of a model that is awake."""

    rate_per_s: float = 0.0
    levels: Floats | None = None
    """What each rule was ready for at the last sample."""
    expected_per_s: float = 0.0
    is_surging: bool = False
    wanted_per_s: float = 1e-6
    """With headroom."""
    capacity: Capacity | None = None
    sizes: Sizes | None = None
    reviewed_at: float = -inf
    updated_at: float = inf
    changed_at: float = -inf
    grown_at: float = -inf
    inherited_until: float | None = None
    """A fleet that was taken over is kept until then, or until it grows. None at first."""
    planned_per_s: float = 0.0
    ready_per_s: float = 0.0
    """The rates that the planned fleet, and the ready one, are predicted to carry."""


def hold_s(startup_s: float) -> float:
    return min(max(startup_s, _SHORTEST_HOLD_S), _LONGEST_HOLD_S)


def budget_of(targets: Targets) -> float:
    return min(max(1 - targets.attainment, LEAST_ALLOWED_MISSES), 0.5)


def account(
    model: ModelObservation,
    traffic: TrafficHistory,
    memory: SloMemory,
    known: Experience,
    may_grow: bool,
    now: float,
) -> Experience:
    """`may_grow` is False while a limit binds. Misses that no plan could avoid are not repaid."""
    elapsed_s = now - memory.updated_at
    if not 0 < elapsed_s <= STALE_AFTER_S or traffic.whole_since > memory.updated_at:
        return known
    if memory.capacity is None or memory.capacity.unreachable:
        return replace(known, budget=known.budget.after(Evidence(elapsed_s)))
    met, missed = traffic.just_judged
    if not (model.targets.ttft_s or model.targets.tpot_s):
        queueing = queue_length(model) > model.ready.total()
        met, missed = (0.0, met + missed) if queueing else (met + missed, 0.0)
    seen = Evidence(elapsed_s, met, missed, memory.rate_per_s, memory.ready_per_s)
    correction = known.correction.after(seen, budget_of(model.targets), memory.capacity.lost_share)
    budget = known.budget.after(seen if may_grow else Evidence(elapsed_s))
    return Experience(known.history, known.hindsight, budget, correction)


def look_ahead(
    model: ModelObservation,
    traffic: TrafficHistory,
    memory: SloMemory,
    known: Experience,
    replicas: int,
    startup_s: float,
    now: float,
) -> tuple[SloMemory, Experience]:
    """`replicas` are those that were last planned."""
    rate, levels, hindsight = traffic.rate_per_s(_ABSORBED_S), memory.levels, known.hindsight
    climb = min(traffic.climb_per_s2(startup_s) * (startup_s + _RATE_LAG_S), rate)
    backlog = sum(report.queued + report.held for report in model.reports) / hold_s(startup_s)
    latest = traffic.rate_per_s()
    coming = latest + climb if climb > _RAMP * rate else (latest + backlog) / SURGE
    if known.history.sampled_at == now:
        levels = known.history.levels(budget_of(model.targets), startup_s)
        if replicas and 0 < memory.planned_per_s < inf:
            terms = _terms(model, known, memory.planned_per_s / replicas, startup_s)
            hindsight = hindsight.after(rate, with_surge(levels, coming), terms)
            known = replace(known, hindsight=hindsight)
    expected = (
        max(coming, latest) if levels is None else float(with_surge(levels, coming)[hindsight.rule])
    )
    memory = replace(
        memory,
        rate_per_s=rate,
        levels=levels,
        expected_per_s=expected,
        is_surging=levels is None or expected > levels[hindsight.rule],
        wanted_per_s=max(hindsight.headroom * expected, 1e-6),
        updated_at=now,
    )
    return memory, known


def _terms(
    model: ModelObservation, known: Experience, predicted_per_s: float, startup_s: float
) -> Terms:
    budget = budget_of(model.targets)
    overspent = min(known.budget.committed(budget, startup_s), _MOST_OVERSPENT)
    forced_s = min(_WINDOW_STARTUPS * startup_s * overspent, _LONGEST_FORCED_S)
    return Terms(
        startup_s,
        budget,
        allowed=known.budget.allowed(budget, startup_s),
        least_window_s=forced_s if overspent > 1 else 0.0,
        unevenness=known.history.unevenness(budget),
        peaks_pass=known.history.peaks_pass(budget, startup_s),
        knows_day=known.history.usual_per_s(startup_s) is not None,
        replica_per_s=predicted_per_s * known.correction.factor,
        least_replicas=model.scaling.min_replicas,
    )


def review(
    model: ModelObservation,
    traffic: TrafficHistory,
    memory: SloMemory,
    speeds: Mapping[str, PoolSpeed],
    contexts: Mapping[str, int],
    now: float,
) -> SloMemory:
    sizes = traffic.sizes()
    found = None
    if sizes and speeds:
        found = capacity(sizes, speeds, model.targets, memory.wanted_per_s, contexts)
    return replace(memory, sizes=sizes, capacity=found, reviewed_at=now)
