"""Routing quality in simulation: the simulated tables of docs/routing-results.md.

    python -m benchmarks.routing goodput --mooncake FILE [--azure FILE] [--baselines FILE]
    python -m benchmarks.routing lengths|gateways|overload|speed --mooncake FILE

Goodput is the highest rate at which 90% of requests are in SLO, and at most 1% is ever refused.
"""

import argparse
import gc
import json
import time
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import geometric_mean, mean
from typing import NamedTuple

from benchmarks.routing.experiment import (
    MODELS,
    Experiment,
    Rival,
    best_of,
    scenario_for,
    screen_baselines,
    seeded_trace,
)
from tokenyard_lab import traces
from tokenyard_lab.report import SLO, summarize
from tokenyard_lab.report.results import PROMPT_LENGTHS
from tokenyard_lab.simulator import Scenario, parse_fleet, replay, rough_capacity_per_s
from tokenyard_lab.traces import Trace


class Case(NamedTuple):
    names: tuple[str, str, str]
    """Of its model, fleet and trace."""
    seeds: Sequence[Experiment]
    rivals_may_refuse: bool = True
    rivals: Sequence[str] = ()
    """The only baselines to try, if not all."""


def row(*cells: object) -> None:
    texts = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def header(*titles: str) -> None:
    row("model", "fleet", "trace", *titles)
    print("|---" * (3 + len(titles)) + "|")


def ease(one: Experiment) -> float:
    return rough_capacity_per_s(one.trace, one.scenario.fleet)


def rivals_in(case: Case, path: Path | None) -> Iterator[Rival]:
    """For each seed. All are screened on the first, and its finalists run on the others."""
    first = None
    for ours in case.seeds:
        key = " ".join([*case.names, str(len(ours.trace.requests)), str(ours.scenario.seed)])
        key += "" if case.rivals_may_refuse else " without refusals"
        key = " ".join([key, *case.rivals])
        lines = path.read_text().splitlines() if path and path.exists() else []
        if kept := dict(map(json.loads, lines)).get(key):
            rival = Rival(*kept)
        elif first:
            rival = best_of(
                ours, first.finalists, first.rate_per_s * ease(ours) / ease(case.seeds[0])
            )
        elif case.rivals:
            rival = best_of(ours, case.rivals, None)._replace(finalists=list(case.rivals))
        else:
            rival = screen_baselines(ours, case.rivals_may_refuse)
        if path and not kept:
            with path.open("a") as file:
                print(json.dumps([key, rival]), file=file)
        first = first or rival
        yield rival


def goodput(cases: Iterator[Case], baselines: Path | None) -> None:
    header(
        *("`slo` /s", "refused", "best baseline", "/s", "refused", "ratio (seeds)", "by tokens"),
        *("tokens in SLO: `slo`, baseline", "slowest first token s: `slo`"),
    )
    for case in cases:
        rivals, rates, ratios = list(rivals_in(case, baselines)), [], []
        for ours, rival in zip(case.seeds, rivals, strict=True):
            rates.append(ours.goodput(rival.rate_per_s * (ratios[-1] if ratios else 1.06)))
            ratios.append(rates[-1] / rival.rate_per_s)
        best = [ours.at(rate) for ours, rate in zip(case.seeds, rates, strict=True)]
        by_tokens = geometric_mean(
            ours.tokens_within_slo_per_s / rival.tokens_per_s
            for ours, rival in zip(best, rivals, strict=True)
        )
        row(
            *(*case.names, mean(rates), f"{mean(it.refused_share for it in best):.1%}"),
            ", ".join(dict.fromkeys(f"`{it.policy}`" for it in rivals)),
            mean(it.rate_per_s for it in rivals),
            f"{mean(it.refused_share for it in rivals):.1%}",
            f"**{geometric_mean(ratios):.2f}** ({min(ratios):.2f}-{max(ratios):.2f})",
            f"{by_tokens:.2f}",
            ", ".join(f"{mean(it.token_attainment for it in of):.0%}" for of in (best, rivals)),
            round(max(it.slowest_ttft_s for it in best)),
        )


def lengths(cases: Iterator[Case], baselines: Path | None) -> None:
    header("policy", "/s", "refused", *PROMPT_LENGTHS, "p99 TTFT s")
    for case in cases:
        ours, rival = case.seeds[0], next(rivals_in(case, baselines))
        theirs, own_rate = ours.but(policy=rival.policy), ours.goodput(rival.rate_per_s * 1.15)
        for one, rate in (theirs, rival.rate_per_s), (ours, rival.rate_per_s), (ours, own_rate):
            summary = one.at(rate)
            classes = map(summary.by_prompt_length.get, PROMPT_LENGTHS)
            shares = (f"{it.attainment:.0%}" if it else "-" for it in classes)
            refused = f"{summary.refused_share:.1%}"
            row(*case.names, f"`{one.scenario.policy}`", rate, refused, *shares, summary.ttft_s.p99)


def gateways(cases: Iterator[Case], _: Path | None) -> None:
    header("one gateway /s (refused)", "four, sharing", "four, without Redis")
    for names, (one, *_), *_ in cases:
        rate, cells = None, []
        for each in one, one.but(gateways=4), one.but(gateways=4, sharing=False):
            rate = each.goodput(rate)
            cells.append(f"{rate:.1f} ({each.at(rate).refused_share:.1%})" if rate else "none")
        row(*names, *cells)


def overload(cases: Iterator[Case], _: Path | None) -> None:
    loads = (1.0, 1.5, 2.0, 3.0)
    header(*(f"{load:g}x" for load in loads), "`llm-d-latency+shed` at 2x", "`sglang` at 2x")
    for names, (ours, *_), *_ in cases:
        rate = ours.goodput()
        runs = [ours.at(rate * load) for load in loads]
        runs += [ours.but(policy=name).at(rate * 2) for name in ("llm-d-latency+shed", "sglang")]
        row(*names, *(f"{it.within_slo_per_s:.1f} ({it.refused_share:.0%})" for it in runs))


def speed(mooncake: Trace) -> None:
    """Ten times the trace is ten copies that share no text, each shifted in time."""
    copies = (
        one._replace(
            arrival_s=(one.arrival_s + copy * mooncake.duration_s / 10) % mooncake.duration_s,
            hash_ids=tuple(block * 10 + copy for block in one.hash_ids),
        )
        for copy in range(10)
        for one in mooncake.requests
    )
    tenfold = Trace.of("tenfold", copies, mooncake.block_tokens)
    row("requests", "engines", "in SLO", "CPU s", "over the first")
    first_s = None
    # The short replay is repeated, so that both are timed over a like stretch of a noisy machine.
    for trace, fleet, repeats in (mooncake, "4xH100,4xA100", 10), (tenfold, "40xH100,40xA100", 1):
        started_s = time.process_time()
        for _ in range(repeats):
            outcomes = replay(trace, Scenario(parse_fleet(fleet), SLO()))
        cpu_s = (time.process_time() - started_s) / repeats
        first_s = first_s or cpu_s
        attainment = summarize(outcomes, SLO()).attainment
        row(len(outcomes), fleet, f"{attainment:.1%}", cpu_s, cpu_s / first_s)


def main() -> None:
    tables = {"goodput": goodput, "lengths": lengths, "gateways": gateways, "overload": overload}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=[*tables, "speed"])
    parser.add_argument("--mooncake", type=Path, help="the Mooncake conversation trace")
    parser.add_argument("--azure", type=Path, help="the Azure conversation trace")
    parser.add_argument("--generators", nargs="*", default=["agents"], choices=traces.GENERATORS)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--fleets", nargs="+", default=["4xH100,4xA100", "8xH100"])
    parser.add_argument("--requests", type=int, default=3000, help="for each seed")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--baselines", type=Path, help="keeps their results between runs")
    parser.add_argument("--no-refusals", action="store_true", help="no baseline may refuse")
    parser.add_argument("--rivals", nargs="+", default=[], help="only these, such as sglang+cap")
    options = parser.parse_args()

    if options.table == "speed":
        if not options.mooncake:
            parser.error("speed needs --mooncake")
        speed(traces.load(options.mooncake))
        return
    sources = {"Mooncake": options.mooncake, "Azure": options.azure}
    sources |= {name: name for name in options.generators}

    def cases() -> Iterator[Case]:
        for name in filter(sources.get, sources):
            loaded = {n: seeded_trace(sources[name], options.requests, n) for n in options.seeds}
            for model, fleet in product(options.models, options.fleets):
                seeds = [Experiment(loaded[n], scenario_for(model, fleet, n)) for n in loaded]
                yield Case((model, fleet, name), seeds, not options.no_refusals, options.rivals)

    gc.disable()  # Each run collects once instead, which is faster.
    tables[options.table](cases(), options.baselines)


if __name__ == "__main__":
    main()
