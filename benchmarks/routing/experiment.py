"""One trace on one fleet, at any rate, and the search for the best baseline there."""

import gc
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.latency_model import CONFIGS
from tokenyard_core.latency.architecture import Architecture
from tokenyard_lab import traces
from tokenyard_lab.baselines import BASELINES
from tokenyard_lab.report import SLO, Summary, summarize
from tokenyard_lab.simulator import (
    ROUGH,
    Scenario,
    attained,
    parse_fleet,
    replay,
    rough_capacity_per_s,
    search_goodput,
)
from tokenyard_lab.simulator.goodput import RUNG
from tokenyard_lab.traces import Trace


class Served(NamedTuple):
    config: str
    tensor: int
    slo: SLO


MODELS = {
    "8B": Served("Llama-3.1-8B", 1, SLO(2.0, 0.05)),
    # It prefills a third as fast, so that under the others' targets no rule has any goodput.
    "70B": Served("Llama-3.1-70B", 4, SLO(6.0, 0.1)),
    "MoE": Served("gpt-oss-120b", 2, SLO(2.0, 0.05)),
}
_LIKELIEST = ("llm-d-latency", "data-sheet", "llm-d-weighted", "dynamo", "sglang")
_FINALIST_RUNGS = 4
"""A rule that comes this near the best is also tried with more admission rules, and other seeds."""


def scenario_for(model: str, fleet: str, seed: int) -> Scenario:
    config, tensor, slo = MODELS[model]
    architecture = Architecture.from_config(CONFIGS[config] | {"max_position_embeddings": 131072})
    return Scenario(parse_fleet(fleet, ROUGH, architecture, tensor), slo, seed=seed)


def seeded_trace(source: str | Path, requests: int, seed: int) -> Trace:
    """Of a file, each seed has a stretch of its own."""
    if isinstance(source, str):
        return traces.load(source, None if source == "coding" else requests, seed)
    whole = traces.load(source, requests * (seed + 1))
    return Trace.of(whole.name, whole.requests[-requests:], whole.block_tokens)


class Experiment:
    """It remembers the replays that it has made, for as long as one row takes."""

    def __init__(self, trace: Trace, scenario: Scenario) -> None:
        self.trace = trace
        self.scenario = scenario
        self._summaries: dict[float, Summary | None] = {}

    def at(self, rate_per_s: float) -> Summary:
        gc.collect()
        return self._summaries.get(round(rate_per_s, 6)) or summarize(
            replay(self.trace.at_rate(round(rate_per_s, 6)), self.scenario), self.scenario.slo
        )

    def attains(self, rate_per_s: float) -> bool:
        if (rate_per_s := round(rate_per_s, 6)) not in self._summaries:
            gc.collect()
            self._summaries[rate_per_s] = attained(self.trace.at_rate(rate_per_s), self.scenario)
        return self._summaries[rate_per_s] is not None

    def goodput(self, close_guess_per_s: float | None = None) -> float:
        """0 if it misses the SLO at any rate."""
        guess_per_s = close_guess_per_s or rough_capacity_per_s(self.trace, self.scenario.fleet)
        # Slower replays take ever longer, and past this they find nothing new.
        least_per_s = guess_per_s / 10
        found = search_goodput(
            lambda rate: rate > least_per_s and self.attains(rate),
            guess_per_s,
            stride=2 if close_guess_per_s else 8,
        )
        return found or 0.0

    def but(self, **changes: object) -> "Experiment":
        return Experiment(self.trace, replace(self.scenario, **changes))


class Rival(NamedTuple):
    """The best baseline, at its goodput."""

    policy: str
    rate_per_s: float
    refused_share: float
    token_attainment: float
    tokens_per_s: float
    finalists: list[str]


def screen_baselines(ours: Experiment, may_refuse: bool) -> Rival:
    """Every rule with a size cap, which nearly always helps; then the best with the others."""
    rules = dict.fromkeys([*_LIKELIEST, *BASELINES])
    if not may_refuse:
        return best_of(ours, rules, None, _FINALIST_RUNGS)
    names = [f"{rule}+cap" for rule in rules]
    first = best_of(ours, [*names, "dynamo+busy", "llm-d-latency+shed"], None, _FINALIST_RUNGS)
    near = dict.fromkeys(name.partition("+")[0] for name in first.finalists)
    names = [rule + admission for rule in near for admission in ("", "+busy", "+shed")]
    better = [name for name in names if ours.but(policy=name).attains(first.rate_per_s * RUNG)]
    best = best_of(ours, better, first.rate_per_s * RUNG) if better else first
    return best._replace(finalists=list(dict.fromkeys([best.policy, *first.finalists])))


def best_of(
    ours: Experiment, names: Iterable[str], guess_per_s: float | None, rungs_under: int = -1
) -> Rival:
    """A rule is dropped once it misses the SLO `rungs_under` the best goodput so far."""
    best, *rivals = (ours.but(policy=name) for name in names)
    best_rate = best.goodput(guess_per_s)
    reached = {best.scenario.policy: best_rate}
    for rival in rivals:
        rate = best_rate / RUNG**rungs_under
        if best_rate and not rival.attains(rate):
            continue
        if not best_rate or rival.attains(best_rate * RUNG):
            rate = rival.goodput(best_rate * RUNG)
            if rate > best_rate:
                best, best_rate = rival, rate
        reached[rival.scenario.policy] = rate
    if not best_rate:
        raise SystemExit(f"no baseline attains the SLO on {ours.trace.name} at any rate")
    floor = best_rate / RUNG ** (_FINALIST_RUNGS + 0.5)
    finalists = [name for name, rate in reached.items() if rate > floor]
    there = best.at(best_rate)
    figures = there.refused_share, there.token_attainment, there.tokens_within_slo_per_s
    return Rival(best.scenario.policy, best_rate, *figures, finalists)
