"""The cheapest fleet that attains the SLO in simulation.

The optimizer proposes and the simulator checks. Planning for a little more or less than the true
rate gives a ladder of fleets, which is climbed until one attains the SLO, or descended while they
still do. Each pool alone gets the same search, so a mix is never compared with a padded rival.
So does each shape that is predicted to cost nearly the least, since predictions are rough.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from tokenyard_autoscaler import Shares
from tokenyard_autoscaler.policies.capacity import Capacity, Sizes, capacity
from tokenyard_autoscaler.solver.offers import cost_per_hour, offers_for, spread, undominated
from tokenyard_autoscaler.solver.optimizer import Need, Room, cheapest
from tokenyard_autoscaler.solver.placement import Ledger
from tokenyard_core.wire.demand import PoolSpeed
from tokenyard_lab.planning.workloads import sizes_of
from tokenyard_lab.report import SLO, Outcome, summarize
from tokenyard_lab.simulator import (
    ElasticFleet,
    Scenario,
    SimulatedEngine,
    SimulatedOffering,
    Split,
    replay,
)
from tokenyard_lab.simulator.fleet import MAX_ENGINES
from tokenyard_lab.simulator.scenario import as_targets
from tokenyard_lab.simulator.tiers import Tiers
from tokenyard_lab.traces import Trace

_SOLVER_TIME_LIMIT_S = 10.0
_RUNG = 1.04
_RUNGS = 40
_WORTH_TRYING = 1.35
"""A shape is simulated unless it is predicted to cost this many times the best so far."""


@dataclass(frozen=True, slots=True)
class Question:
    trace: Trace
    offerings: Sequence[SimulatedOffering]
    """Cheapest first."""
    slo: SLO
    min_replicas: int = 1
    max_replicas: int = MAX_ENGINES
    power_budget_w: float = inf
    seed: int = 0
    tiers: Tiers | None = None
    namespace: str = "default"
    """Whose quotas apply."""

    @property
    def pools(self) -> dict[str, list[str]]:
        """The names of each one's offerings."""
        names: dict[str, list[str]] = {}
        for each in self.offerings:
            names.setdefault(each.pool.name, []).append(each.name)
        return names

    @property
    def room(self) -> Room:
        pools = (each.pool for each in self.offerings)
        limits = Ledger(list(pools), None).seen_by(self.namespace).gpus
        return Room({pool: n for pool, n in limits.items() if n < inf}, self.power_budget_w)

    def replay(
        self, fleet: Sequence[SimulatedEngine] | ElasticFleet, split: Split | None = None
    ) -> list[Outcome]:
        scenario = Scenario(fleet, self.slo, seed=self.seed, tiers=self.tiers, split=split)
        return replay(self.trace, scenario)


@dataclass(frozen=True, slots=True)
class Candidate:
    replicas: Mapping[str, int]
    """By offering."""
    cost_per_hour: float
    shares: Shares
    attainment: float | None = None
    """In simulation, once it has been checked."""


@dataclass(frozen=True, slots=True)
class SearchResult:
    fleet: Candidate | None
    """The cheapest that attains the SLO, or else the one that came nearest."""
    problem: str | None = None
    """Why none attains it."""

    @property
    def cost_per_hour(self) -> float:
        return self.fleet.cost_per_hour if self.fleet and not self.problem else inf


@dataclass(frozen=True, slots=True)
class FleetComparison:
    cheapest: SearchResult
    alone: Mapping[str, SearchResult]
    """By pool."""


class Planner:
    """The search for one question's answer. It remembers each fleet that it has simulated."""

    def __init__(
        self,
        question: Question,
        on_check: Callable[[Candidate], None] | None = None,
        cached_tokens: Sequence[int] | None = None,
    ):
        """`cached_tokens` are each request's. If the trace has prefixes, they are else measured."""
        self._question, self._on_check = question, on_check
        self._offered = {each.name: each for each in question.offerings}
        self._offerings = {each.name: each.offering for each in question.offerings}
        self._pools = {each.pool.name: each.pool for each in question.offerings}
        self._contexts = {each.name: each.profile.longest_tokens for each in question.offerings}
        lengths = [one.prompt_tokens + one.output_tokens for one in question.trace.requests]
        self.limit_tokens = max(self._contexts.values())
        self.past_limit = sum(tokens > self.limit_tokens for tokens in lengths)
        """Requests that no offering holds. They count as misses."""
        self._longest_tokens = max((n for n in lengths if n <= self.limit_tokens), default=0)
        self._holders = [name for name, n in self._contexts.items() if n >= self._longest_tokens]
        self.cached_tokens = cached_tokens
        self.sizes: Sizes = sizes_of(question.trace, cached_tokens)
        self._checked: dict[tuple[tuple[str, int], ...], Candidate] = {}
        if not cached_tokens and any(request.hash_ids for request in question.trace.requests):
            self._measure_cache_hits()

    def plan(self) -> FleetComparison:
        alone = {pool: self._best_in(names) for pool, names in self._question.pools.items()}
        # The autoscaler never runs on spot alone while it has another pool.
        steady = [result for pool, result in alone.items() if not self._pools[pool].is_spot]
        best = min(steady or alone.values(), key=_rank)
        if len(alone) > 1:
            best = min(best, self.search(list(self._offered), best.cost_per_hour), key=_rank)
        return FleetComparison(best, alone)

    def predicted(self, names: Sequence[str], slo: SLO, margin: float = 1.0) -> Candidate | None:
        """The optimizer's own answer, unchecked. None if it has none."""
        found = self.capacity(names, slo)
        fleet, short = self._propose(found, margin)
        return None if short or found.unreachable else fleet

    def margin_of(self, names: Sequence[str], result: SearchResult) -> float:
        """The multiple of the true rate at which the optimizer predicts what simulation found."""
        found, margin = self.capacity(names, self._question.slo), 1.0
        rung = None
        for _ in range(_RUNGS if result.cost_per_hour < inf and not found.unreachable else 0):
            fleet, _ = self._propose(found, margin)
            cost = fleet.cost_per_hour if fleet else inf
            step = _RUNG if cost < result.cost_per_hour else 1 / _RUNG
            if cost == result.cost_per_hour or rung not in (None, step):
                break
            rung, margin = step, margin * step
        return margin

    def _best_in(self, names: Sequence[str]) -> SearchResult:
        """Among the offerings of one pool."""
        if not (holders := [name for name in names if name in self._holders]):
            held = max(self._contexts[name] for name in names)
            why = f"It holds {held:,} tokens, and a request has {self._longest_tokens:,}."
            return SearchResult(None, why)
        best = self.search(names)
        groups = [[name] if name in holders else [name, holders[0]] for name in names]
        guesses = [(self.predicted(it, self._question.slo), it) for it in groups if len(names) > 1]
        for cost, group in sorted((fleet.cost_per_hour, it) for fleet, it in guesses if fleet):
            if cost < _WORTH_TRYING * best.cost_per_hour:
                best = min(best, self.search(group, best.cost_per_hour), key=_rank)
        return best

    def search(self, names: Sequence[str], cost_to_beat: float = inf) -> SearchResult:
        """The cheapest fleet of these offerings."""
        found = self.capacity(names, self._question.slo)
        if found.unreachable:
            return SearchResult(None, found.unreachable)
        best = nearest = None
        for fleet in self._ladder(found, _RUNG):
            if fleet.cost_per_hour >= cost_to_beat:
                break
            nearest = self.check(fleet)
            if self._attains(nearest):
                best = nearest
                break
        # Near a whole number of replicas, one fleet may fail and a cheaper one still do.
        tries = 1 if len(names) == 1 else 3
        for fleet in self._ladder(found, 1 / _RUNG):
            if fleet.cost_per_hour < min(cost_to_beat, best.cost_per_hour if best else inf):
                if self._attains(checked := self.check(fleet)):
                    best = checked
                elif not (tries := tries - 1):
                    break
        if best:
            return SearchResult(best)
        if nearest is None:
            return SearchResult(None, "The limits leave room for no replica.")
        reached = f"The nearest fleet attains {nearest.attainment:.1%}."
        if self._propose(found, _RUNG**_RUNGS)[1]:
            return SearchResult(
                nearest, f"{reached} Raise maxGPUs, maxReplicas or the power budget."
            )
        return SearchResult(nearest, f"{reached} Loosen the SLO, or add a faster pool.")

    def _ladder(self, found: Capacity, rung: float) -> Iterator[Candidate]:
        """Distinct fleets for ever more, or ever less, than the true rate."""
        last = None
        for step in range(_RUNGS + 1):
            fleet, short = self._propose(found, rung**step)
            if fleet and fleet.replicas != last:
                last = fleet.replicas
                yield fleet
            if short and rung > 1:
                return

    def capacity(self, names: Iterable[str], slo: SLO) -> Capacity:
        profiles = {name: self._offered[name].profile for name in names}
        speeds = {name: PoolSpeed(p.step, p.kv_capacity_tokens) for name, p in profiles.items()}
        rate_per_s = self._question.trace.rate_per_s
        return capacity(self.sizes, speeds, as_targets(slo), rate_per_s, self._contexts)

    def need(self, found: Capacity, margin: float) -> Need:
        """For `margin` times the true rate."""
        question = self._question
        offers = offers_for(found, question.trace.rate_per_s * margin, self._offerings, self._pools)
        bounds = question.min_replicas, question.max_replicas
        return undominated(Need(offers, *bounds, one_of=self._holders))

    def candidate(self, need: Need, replicas: Mapping[str, int]) -> Candidate:
        cost = cost_per_hour(replicas, self._offerings, self._pools) or 0.0
        return Candidate(replicas, cost, spread(need, replicas)[0])

    def _propose(self, found: Capacity, margin: float) -> tuple[Candidate | None, bool]:
        """Also returns whether limits left it short."""
        need = self.need(found, margin)
        fleets = cheapest([need], self._question.room, _SOLVER_TIME_LIMIT_S)
        if not fleets or not fleets[0].replicas:
            return None, True
        return self.candidate(need, fleets[0].replicas), fleets[0].short

    def check(self, fleet: Candidate) -> Candidate:
        key = tuple(sorted(fleet.replicas.items()))
        if key not in self._checked:
            attainment = summarize(self._replay(fleet), self._question.slo).attainment
            self._checked[key] = replace(fleet, attainment=attainment)
            if self._on_check:
                self._on_check(self._checked[key])
        return self._checked[key]

    def _attains(self, fleet: Candidate) -> bool:
        return (fleet.attainment or 0) >= self._question.slo.attainment

    def _replay(self, fleet: Candidate) -> list[Outcome]:
        question = self._question
        return question.replay(
            ElasticFleet(question.offerings, fleet.replicas, shares=fleet.shares)
        )

    def _measure_cache_hits(self) -> None:
        """On a fleet that would do without any."""
        fleet, _ = self._propose(self.capacity(self._offered, self._question.slo), 1.0)
        if fleet:
            self.cached_tokens = [outcome.cached_tokens or 0 for outcome in self._replay(fleet)]
            self.sizes = sizes_of(self._question.trace, self.cached_tokens)


def _rank(result: SearchResult) -> tuple[float, float]:
    fleet = result.fleet
    return result.cost_per_hour, -(fleet.attainment or 0) if fleet else 0.0
