"""Goodput with prefill split from decode. Simulated, at GPU speeds.

python -m benchmarks.kv_cache.split [TRACE_FILE]...
"""

import sys
from itertools import product
from pathlib import Path

from benchmarks.routing.experiment import Experiment
from tokenyard_lab import traces
from tokenyard_lab.report import SLO
from tokenyard_lab.simulator import Scenario, Split, parse_fleet

REQUESTS = 5000


def with_split(name: str, tpot_s: float) -> str:
    """Eight H100s either way. The best division is climbed to, and then tried through Redis."""
    trace, slo, fleet = traces.load(name, REQUESTS, 0), SLO(2.0, tpot_s), parse_fleet("8xH100")
    unsplit = Experiment(trace, Scenario(fleet, slo))
    base_per_s = unsplit.goodput()

    def split(prefill: int, through_cache: bool = False) -> tuple[float, Experiment]:
        one = unsplit.but(fleet=fleet[prefill:], split=Split(fleet[:prefill], through_cache))
        # Redis's link can be the limit, far below the lowest rate that a search from there tries.
        return one.goodput(base_per_s / 8 if through_cache else base_per_s), one

    def cell(rate_per_s: float, one: Experiment) -> str:
        if not rate_per_s:
            return "misses the SLO at every rate tried"
        gain = f" ({rate_per_s / base_per_s:.2f}x)" if base_per_s else ""
        return f"{rate_per_s:.1f}/s{gain}, {one.at(rate_per_s).refused_share:.1%} refused"

    found = {3: split(3), 4: split(4)}
    while 1 < (best := max(found, key=lambda n: found[n][0])) < 7:
        if min(found) < best < max(found):
            break
        step = best - 1 if best == min(found) else best + 1
        found[step] = split(step)
    cells = cell(base_per_s, unsplit), str(best), cell(*found[best]), cell(*split(best, True))
    return f"| {Path(name).stem} | {tpot_s * 1000:g} ms | {' | '.join(cells)} |"


def main(*files: str) -> None:
    print("| trace | TPOT target | unsplit | prefill GPUs | by NIXL | through Redis |")
    for name, tpot_s in product(["chat", *files], (0.05, 0.015)):
        print(with_split(name, tpot_s), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
