"""One trace on a fleet of L4s under some way of scaling, and the fixed fleet to compare it with."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from tokenyard_autoscaler import Pool, Scaling
from tokenyard_lab.planning.offerings import llama_8b_on
from tokenyard_lab.report import SLO, Outcome, summarize
from tokenyard_lab.simulator import ElasticFleet, History, Scenario, simulate
from tokenyard_lab.simulator.scenario import Controller
from tokenyard_lab.traces import Trace

TARGET = SLO(ttft_s=5.0, tpot_s=0.12, attainment=0.95)
L4 = llama_8b_on(Pool("l4", price_per_hour=0.70), "L4")
STARTUPS_S = [120.0, 600.0]
SEEDS = [10, 11, 12]
"""Kept for reporting. Try changes to the policy on others."""
DECIDE_EVERY_S = 10.0
"""The operator decides every second or two, which would take twice as long to simulate."""


class Result(NamedTuple):
    replicas: float
    """Paid for, on average."""
    attainment: float
    refused_share: float

    @classmethod
    def of(cls, history: History, start_s: float, end_s: float) -> "Result":
        ends_s = [*(moment.at_s for moment in history.moments[1:]), end_s]
        paid_s = sum(
            sum(moment.paid.values()) * max(min(until_s, end_s) - max(moment.at_s, start_s), 0)
            for moment, until_s in zip(history.moments, ends_s, strict=True)
        )
        outcomes = [each for each in history.outcomes if start_s <= each.arrival_s <= end_s]
        summary = summarize(outcomes, TARGET)
        return cls(paid_s / (end_s - start_s), summary.attainment, summary.refused_share)

    def __str__(self) -> str:
        return f"{self.replicas:.2f} | {self.attainment:.1%} | {self.refused_share:.1%}"


class _Missed(Exception):
    """Ends a run that can no longer attain the target."""


@dataclass(frozen=True)
class Runs:
    trace: Trace
    seed: int

    def history(self, first: int, scaling: Scaling | Controller, startup_s: float) -> History:
        return simulate(self.trace, self._scenario(first, scaling, startup_s))

    def attaining(
        self, first: int, scaling: Scaling | Controller | None = None, startup_s: float = 0.0
    ) -> History | None:
        """None as soon as the target is out of reach."""
        left = (1 - TARGET.attainment) * len(self.trace.requests)

        def count(outcome: Outcome) -> None:
            nonlocal left
            if (left := left - (not outcome.meets(TARGET))) < 0:
                raise _Missed

        try:
            return simulate(self.trace, self._scenario(first, scaling, startup_s), count)
        except _Missed:
            return None

    def smallest_fixed(self, guess: float) -> Result:
        """It attains the target, and one replica fewer does not."""
        replicas = tried = max(ceil(guess), 1)
        while not (history := self.attaining(replicas)):
            replicas += 1
        while 1 < replicas <= tried and (fewer := self.attaining(replicas - 1)):
            history, replicas = fewer, replicas - 1
        return Result.of(history, 0, self.trace.duration_s)

    def _scenario(
        self, first: int, scaling: Scaling | Controller | None, startup_s: float
    ) -> Scenario:
        timing = {"startup_s": startup_s, "decide_every_s": DECIDE_EVERY_S}
        return Scenario(
            ElasticFleet([L4], {L4.name: first}, scaling, **timing), TARGET, seed=self.seed
        )
