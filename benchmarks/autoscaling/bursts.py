"""`slo` on bursty and recorded arrivals, against the smallest fixed fleet that attains the target.
Simulated.

    python -m benchmarks.autoscaling.bursts azure-conversation.csv mooncake-conversation.jsonl

Requests have the first file's lengths. They arrive in each generated pattern, and at each file's
recorded times. `slo` starts from one replica, and knows nothing of the traffic. No autoscaler can
help the requests of the first start-up time, so the last column leaves those out. All others
count the whole run.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.autoscaling.runs import SEEDS, STARTUPS_S, Result, Runs
from tokenyard_autoscaler import Scaling
from tokenyard_autoscaler.policies.rules import level
from tokenyard_lab import traces

PATTERNS = ["bursts", "spikes", "waves", "clumps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--arrivals", nargs="+", help="patterns or files, in place of them all")
    parser.add_argument("--hours", type=float, default=2.0, help="of a generated pattern")
    parser.add_argument("--rate", type=float, default=2.0, help="mean requests a second")
    parser.add_argument("--startups", nargs="+", type=float, default=STARTUPS_S)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    options = parser.parse_args()
    print("| arrivals | seed | scaling | replicas | in SLO | refused | over fixed | later in SLO |")
    print("|---" * 8 + "|")
    replica_per_s = 1.2  # Only a guess for the search, which each row improves.
    for seed, source in product(options.seeds, options.arrivals or [*PATTERNS, *options.traces]):
        duration_s = options.hours * 3600 if source in PATTERNS else None
        times_s = traces.arrival_times(source, duration_s, options.rate, seed)
        runs = Runs(traces.load_at(options.traces[0], times_s), seed)
        rates = np.bincount([int(each.arrival_s // 30) for each in runs.trace.requests]) / 30
        fixed = runs.smallest_fixed(round(level(rates, 0.05) / replica_per_s))
        replica_per_s = level(rates, 0.05) / fixed.replicas
        row, end_s = f"| {Path(source).stem} | {seed}", runs.trace.duration_s
        print(f"{row} | fixed | {fixed} | | |", flush=True)
        for startup_s in options.startups:
            history = runs.history(1, Scaling(), startup_s)
            slo, later = (Result.of(history, start_s, end_s) for start_s in (0, startup_s))
            cells = f"{slo} | {slo.replicas / fixed.replicas:.2f} | {later.attainment:.1%}"
            print(f"{row} | slo, {startup_s:g} s | {cells} |", flush=True)


if __name__ == "__main__":
    main()
