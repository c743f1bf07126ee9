"""Two days of production rates under `slo`, against an oracle and the smallest fixed fleet that
attains the target. Simulated.

    python -m benchmarks.autoscaling.day servegen-day-rate.csv azure-conversation.csv

Both days have the file's rates, with different Poisson arrivals. Prompts are twice and answers four
times the Azure trace's, as a reasoning model's might be, so that a few requests fill many GPUs and
a day is quick to simulate. The oracle and the fixed fleet run the second day, and are the
cheapest that attain the target in hindsight. `slo` starts from one replica.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.autoscaling.runs import SEEDS, STARTUPS_S, Result, Runs
from tokenyard_autoscaler import ModelObservation, Scaling
from tokenyard_autoscaler.policies.rules import level
from tokenyard_core.durations import DAY_S
from tokenyard_lab import traces
from tokenyard_lab.traces import Trace, TraceRequest
from tokenyard_lab.traces.arrivals import rate_steps

RUNG = 1.03
"""Between the rates per replica that the oracle tries."""


class Oracle:
    """Knows every future rate. Each replica is ready just when it is needed, and goes at once."""

    def __init__(self, rates_per_s: Sequence[float], replica_per_s: float) -> None:
        self.needs = [max(ceil(rate / replica_per_s), 1) for rate in rates_per_s]

    def __call__(self, model: ModelObservation, now: float) -> int:
        return self.needs[min(int(now / DAY_S * len(self.needs)), len(self.needs) - 1)]

    def starting(self, startup_s: float) -> float:
        """The replicas that it pays for while they start, on average. It orders them that much
        earlier, or keeps them through a shorter dip, so one run serves for every start-up time."""
        needs = np.repeat(self.needs, DAY_S // len(self.needs))
        padded = np.pad(needs, (0, int(startup_s)), "edge")
        ahead = np.lib.stride_tricks.sliding_window_view(padded, int(startup_s) + 1)
        return float(ahead.max(axis=1).mean() - needs.mean())


def best_oracle(runs: Runs, rates_per_s: Sequence[float], guess: float) -> tuple[float, Result]:
    """The highest rate per replica that attains the target, and that run."""

    def run(replica_per_s: float) -> Result | None:
        oracle = Oracle(rates_per_s, replica_per_s)
        history = runs.attaining(oracle.needs[0], oracle)
        return history and Result.of(history, 0, DAY_S)

    replica_per_s = guess
    while not (best := run(replica_per_s)):
        replica_per_s /= RUNG
    while guess <= replica_per_s < max(rates_per_s) and (thriftier := run(replica_per_s * RUNG)):
        best, replica_per_s = thriftier, replica_per_s * RUNG
    return replica_per_s, best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", help="a file of a day's rates at even times, or `office`")
    parser.add_argument("lengths", type=Path)
    parser.add_argument("--rate", type=float, default=0.5, help="mean requests a second")
    parser.add_argument("--startups", nargs="+", type=float, default=STARTUPS_S)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    options = parser.parse_args()
    rates = [step.rate_per_s for step in rate_steps(options.rates, DAY_S, options.rate, 0)]
    print("| seed | day | scaling | replicas | in SLO | refused | over fixed | over oracle |")
    print("|---" * 8 + "|")
    given = traces.load(options.lengths)
    replica_per_s = 0.19  # Only a guess for the searches, which each seed improves.
    for seed in options.seeds:
        times_s = traces.arrival_times(options.rates, 2 * DAY_S, options.rate, seed)
        if not (rates[0] and rates[-1]):  # A run lasts from its first request to its last.
            times_s = sorted([*times_s, 0, DAY_S, 2 * DAY_S])
        requests = [
            TraceRequest(at_s, 2 * one.prompt_tokens, 4 * one.output_tokens)
            for at_s, one in zip(
                times_s, Random(seed).choices(given.requests, k=len(times_s)), strict=True
            )
        ]
        both = Runs(Trace.of("two days", requests, given.block_tokens), seed)
        later = (one for one in requests if one.arrival_s >= DAY_S)
        second = replace(both, trace=Trace.of("second day", later, given.block_tokens))
        replica_per_s, instant = best_oracle(second, rates, replica_per_s)
        oracle = Oracle(rates, replica_per_s)
        fixed = second.smallest_fixed(level(np.array(rates), 0.05) / replica_per_s)
        print(f"| {seed} | 2 | fixed | {fixed} | | |", flush=True)
        for startup_s in options.startups:
            best = instant._replace(replicas=instant.replicas + oracle.starting(startup_s))
            history = both.history(1, Scaling(), startup_s)
            rows = [(2, "oracle", best)]
            rows += [(n, "slo", Result.of(history, (n - 1) * DAY_S, n * DAY_S)) for n in (1, 2)]
            for day, name, result in rows:
                ratios = " | ".join(f"{result.replicas / it.replicas:.2f}" for it in (fixed, best))
                cells = f"{day} | {name}, {startup_s:g} s | {result} | {ratios}"
                print(f"| {seed} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
