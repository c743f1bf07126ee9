"""Goodput with and without the KV cache, on four replicas of H100s. Simulated, at GPU speeds.

python -m benchmarks.kv_cache.tiers [--ttft SECONDS] coding [TRACE_FILE]...

Of a file, each seed has a stretch of its own. Rates are those that were really offered, which are
lower where turns wait for answers.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

from benchmarks.routing.experiment import Experiment, seeded_trace
from tests.support.model_configs import LLAMA_8B, LLAMA_70B
from tokenyard_core.latency.architecture import Architecture
from tokenyard_lab import traces
from tokenyard_lab.report import SLO, Summary
from tokenyard_lab.simulator import Scenario, parse_fleet
from tokenyard_lab.simulator.tiers import Tiers

GIB = 2**30
REQUESTS = 3000
REDIS_BYTES = 1024 * GIB
MODELS = {"8B": (LLAMA_8B, 1), "70B": (LLAMA_70B, 4)}
"""With the GPUs of a replica."""


def scenarios(model: str, slo: SLO) -> dict[str, Scenario]:
    config, gpus = MODELS[model]
    fleet = parse_fleet("4xH100", None, Architecture.from_config(config), gpus)
    tiers = {
        "no cache": None,
        "192 GiB for each GPU": Tiers(192 * GIB * gpus, REDIS_BYTES),
        "default host memory": Tiers(None, REDIS_BYTES),
    }
    return {name: Scenario(fleet, slo, tiers=each) for name, each in tiers.items()}


def load(source: str, seed: int = 0) -> traces.Trace:
    return seeded_trace(source if source in traces.GENERATORS else Path(source), REQUESTS, seed)


def cell(summary: Summary | None, plain: Summary | None) -> str:
    if summary is None:
        return "never meets the SLO"
    text = f"{summary.offered_per_s:.2f}/s, {summary.refused_share:.1%} refused"
    if plain in (None, summary):
        return text
    return f"{text}, {summary.offered_per_s / plain.offered_per_s:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--ttft", type=float, default=2.0)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    slo = SLO(options.ttft)
    print(f"| trace | model | seed | {' | '.join(scenarios('8B', slo))} |")
    for source, model in product(options.sources, options.models):
        rates: dict[str, float] = {}
        for seed in options.seeds:
            trace, found = load(source, seed), []
            rate_per_s = trace.rate_per_s
            for way, scenario in scenarios(model, slo).items():
                one = Experiment(trace, replace(scenario, seed=seed))
                rates[way] = rate_per_s = one.goodput(rates.get(way) or rate_per_s)
                found.append(one.at(rate_per_s) if rate_per_s else None)
            cells = " | ".join(cell(each, found[0]) for each in found)
            print(f"| {Path(source).stem} | {model} | {seed} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
