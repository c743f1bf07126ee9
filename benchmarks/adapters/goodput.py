"""Goodput with 1,000 adapters of Zipf popularity on 8 H100s, by how they are routed. Simulated.

python -m benchmarks.adapters.goodput [TRACE]
"""

import random
import sys
from dataclasses import replace

from benchmarks.routing.experiment import Experiment
from tokenyard_core.specs.adapter import AdapterRoom
from tokenyard_lab import traces
from tokenyard_lab.report import SLO
from tokenyard_lab.simulator import Scenario, parse_fleet
from tokenyard_lab.simulator.lora import AdapterTraffic

ADAPTERS, REQUESTS = 1000, 5000
WAYS = "tokenyard", "least-request, blind to adapters", "one pod per adapter", "slo, blind"


def experiment(name: str, exponent: float, per_batch: int, way: str) -> Experiment:
    trace, source = traces.load(name, REQUESTS, 0), random.Random(0)
    names = [str(rank) for rank in range(ADAPTERS)]
    weights = [1 / (rank + 1) ** exponent for rank in range(ADAPTERS)]
    by_session: dict[object, str] = {}
    adapters = [
        by_session.setdefault(each.session or each.number, source.choices(names, weights)[0])
        for each in trace.requests
    ]
    fleet = [
        replace(each, profile=replace(each.profile, adapters_per_batch=per_batch))
        for each in parse_fleet("8xH100")
    ]
    # The fixed placement is as even as can be, since it is made knowing each adapter's popularity.
    loads, homes = dict.fromkeys((each.name for each in fleet), 0.0), {}
    for adapter, weight in zip(names, weights, strict=True):
        homes[adapter] = min(loads, key=loads.__getitem__)
        loads[homes[adapter]] += weight
    is_ours = way == WAYS[0]
    pin = homes.__getitem__ if way == WAYS[2] else None
    lora = AdapterTraffic(adapters, AdapterRoom().slots, is_known=is_ours, pin=pin)
    policy = "slo" if way in (WAYS[0], WAYS[3]) else "least-request"
    return Experiment(trace, Scenario(fleet, SLO(), policy, adapters=lora))


def main(name: str = "chat") -> None:
    print(f"| Zipf exponent | adapters in a batch | {' | '.join(WAYS)} |")
    rates: dict[str, float] = {}
    for exponent, per_batch in (0.8, 16), (1.0, 16), (1.2, 16), (1.0, 8):
        cells = []
        for way in WAYS:
            one = experiment(name, exponent, per_batch, way)
            rates[way] = rate_per_s = one.goodput(rates.get(way))
            refused = f", {one.at(rate_per_s).refused_share:.1%} refused" if rate_per_s else ""
            cells.append(f"{rate_per_s:.1f}/s{refused}")
        print(f"| {exponent} | {per_batch} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
