"""The GPU-hours of forty mostly quiet Models: on shared GPUs, a replica each, and scaled to zero.

    python -m benchmarks.autoscaling.sharing

Simulated. Sizes are dealt to the ranks of popularity at random, and each Model has bursts of its
own. The first half hour of each run is left out.

The ways `each` and `zero=IDLE_S` run the autoscaler without sharing. `ideal-zero` is a bound that
is quick to search: one GPU serves any load at once, only a wait for a start is a miss, and the idle
time is the shortest that attains the target.
"""

import argparse
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from tokenyard_autoscaler import Scaling
from tokenyard_autoscaler.from_specs import sharing_of
from tokenyard_core.facts import ModelFacts
from tokenyard_core.latency.architecture import Architecture
from tokenyard_core.specs import API_VERSION, GPUPool, Model
from tokenyard_lab.planning.offerings import simulated_offerings
from tokenyard_lab.planning.workloads import steady
from tokenyard_lab.report import SLO
from tokenyard_lab.simulator import ElasticFleet, Scenario
from tokenyard_lab.simulator.together import SimulatedModel, simulate_together
from tokenyard_lab.traces import arrival_times

SIZES = {
    "1b": (16, 2048, 8192, 32, 64, 128_256, 131_072),
    "3b": (28, 3072, 8192, 24, 128, 128_256, 131_072),
    "8b": (32, 4096, 14_336, 32, 128, 128_256, 131_072),
    "14b": (40, 5120, 17_408, 40, 128, 151_936, 40_960),
    "32b": (64, 5120, 25_600, 64, 128, 151_936, 40_960),
}
"""Of Llama 3.2, Llama 3.1 and Qwen3, by `_KEYS`."""
_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
)
MODELS, LENGTHS, WARM_UP_S = 40, [(1.0, 1000, 250)], 1800.0


def _resource(kind: str, spec: dict[str, object]) -> dict[str, object]:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": "h100"}, "spec": spec}


POOL = GPUPool.model_validate(
    _resource("GPUPool", {"accelerator": "H100", "pricePerHour": 3, "hostMemoryPerGPU": "224Gi"})
)
MODEL = Model.model_validate(_resource("Model", {"source": "/model", "gpuSharing": {"group": "a"}}))


def models(options: argparse.Namespace, slo: SLO, seed: int) -> Iterator[SimulatedModel]:
    sizes = list(SIZES) * (MODELS // len(SIZES))
    random.Random(seed).shuffle(sizes)
    weights = [rank**-options.zipf for rank in range(1, MODELS + 1)]
    for rank, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        config = dict(zip(_KEYS, SIZES[size], strict=True)) | {"num_key_value_heads": 8}
        config["tie_word_embeddings"] = size in ("1b", "3b")
        facts, own_seed = ModelFacts(Architecture.from_config(config)), seed * MODELS + rank
        rate_per_s = options.rate * weight / sum(weights)
        times_s = arrival_times("bursts", WARM_UP_S + options.hours * 3600, rate_per_s, own_seed)
        drawn = steady(1.0, LENGTHS, len(times_s) + 2, own_seed)
        requests = [
            it._replace(arrival_s=at) for it, at in zip(drawn.requests, times_s, strict=False)
        ]
        offered = simulated_offerings(MODEL, facts, [POOL])[0]
        fleet = ElasticFleet(offered, {}, startup_s=options.startup_s, decide_every_s=5.0)
        yield SimulatedModel(
            f"{size}-{rank}",
            replace(drawn, requests=requests),
            Scenario(fleet, slo, seed=own_seed),
            Scaling(max_replicas=8),
            sharing=sharing_of("a", MODEL.spec, facts, [POOL]),
        )


def ideal_zero(fleet: list[SimulatedModel], slo: SLO, options: argparse.Namespace) -> list[object]:
    end_s = WARM_UP_S + options.hours * 3600
    for idle_s in count(0, 10):
        paid_s, met = 0.0, []
        for model in fleet:
            ready_s, paid_until_s, hits = 0.0, float(idle_s), list[bool]()
            paid_s += max(min(paid_until_s, end_s) - WARM_UP_S, 0)
            for at_s in (each.arrival_s for each in model.trace.requests):
                ready_s = at_s + options.startup_s if at_s > paid_until_s else ready_s
                from_s, paid_until_s = max(at_s, paid_until_s), max(at_s, ready_s) + idle_s
                paid_s += max(min(paid_until_s, end_s) - max(from_s, WARM_UP_S), 0)
                hits += [ready_s - at_s <= slo.ttft_s] * (at_s >= WARM_UP_S)
            met.append(hits)
        if sum(map(sum, met)) >= slo.attainment * sum(map(len, met)):
            break
    return [f"ideal-zero={idle_s}", *figures(paid_s / 3600, met, slo), "-", "-"]


def figures(gpu_hours: float, met: list[list[bool]], slo: SLO) -> list[object]:
    shares = [sum(each) / len(each) for each in met if each]
    attained = sum(each >= slo.attainment for each in shares)
    overall = sum(map(sum, met)) / sum(map(len, met))
    return [
        f"{gpu_hours:.1f}",
        f"{overall:.1%}",
        f"{attained} of {len(shares)}",
        f"{min(shares):.0%}",
    ]


def simulated(
    way: str, fleet: list[SimulatedModel], slo: SLO, options: argparse.Namespace
) -> list[object]:
    if way != "shared":
        fleet = [replace(each, sharing=None) for each in fleet]
    if way.startswith("zero="):
        scaling = Scaling(min_replicas=0, max_replicas=8, idle_s=float(way.removeprefix("zero=")))
        fleet = [replace(each, scaling=scaling) for each in fleet]
    history = simulate_together(fleet)
    met = [
        [it.meets(slo) for it in each.outcomes if it.arrival_s >= WARM_UP_S]
        for each in history.models.values()
    ]
    hours = sum(history.gpu_hours(WARM_UP_S, WARM_UP_S + options.hours * 3600).values())
    starts = sum(at_s >= WARM_UP_S for at_s in history.starts_s)
    return [way, *figures(hours, met, slo), starts, history.wakes]


def row(way: str, seed: int, options: argparse.Namespace) -> str:
    slo = SLO(options.ttft_s, options.tpot_s, 0.95)
    fleet = list(models(options, slo, seed))
    cells = (
        ideal_zero(fleet, slo, options)
        if way == "ideal-zero"
        else simulated(way, fleet, slo, options)
    )
    return f"| {seed} | {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", default=["shared", "ideal-zero"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--hours", type=float, default=1.0)
    parser.add_argument("--rate", type=float, default=5.0, help="Requests a second, in all.")
    parser.add_argument("--zipf", type=float, default=1.5)
    parser.add_argument("--ttft-s", type=float, default=10.0)
    parser.add_argument("--tpot-s", type=float, default=0.1)
    parser.add_argument("--startup-s", type=float, default=120.0)
    options = parser.parse_args()
    titles = ["seed", "way", "GPU-hours", "in SLO", "Models at 95%", "worst", "starts", "wakes"]
    print(f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", sep="\n")
    for seed in options.seeds:
        for way in options.ways:
            print(row(way, seed, options), flush=True)


if __name__ == "__main__":
    main()
