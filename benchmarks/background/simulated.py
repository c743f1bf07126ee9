"""What a batch adds to a fleet's tokens a second, and what it costs online requests. Simulated.

    python -m benchmarks.background.simulated [WORKLOAD...]

Capacity is the online rate at which 90% of requests are in time. Tokens are those of prompts and
answers, counted once, of the requests that had ended by the last online arrival. Each batch has
more work than the fleet can do, and shares no text with the online traffic.
"""

import sys
from dataclasses import replace

from tokenyard_lab import traces
from tokenyard_lab.report import SLO
from tokenyard_lab.simulator import (
    BatchWork,
    History,
    Scenario,
    attained,
    parse_fleet,
    search_goodput,
    simulate,
)
from tokenyard_lab.traces import Trace

TARGETS = SLO(ttft_s=2.0, tpot_s=0.05)
_FLEET = "2xH100"
_LOADS = (0.3, 0.45, 0.6)
_SECONDS_AND_GUESSES = {
    "chat": (300, 11),
    "shared-prompt": (300, 14),
    "agents": (900, 4),
    "coding": (1200, 1.5),
}
_BATCH_REQUESTS = 20_000


def batches() -> dict[str, BatchWork]:
    chat = traces.load("chat", _BATCH_REQUESTS, 1)
    distinct = replace(chat, requests=[each._replace(hash_ids=()) for each in chat.requests])
    shared = traces.load("shared-prompt", _BATCH_REQUESTS, 1)
    return {"distinct prompts": BatchWork(distinct), "shared prompts": BatchWork(shared)}


def tokens(history: History, until_s: float) -> int:
    ends = [
        (each.arrival_s + each.total_s, each.prompt_tokens, each.output_tokens)
        for each in history.outcomes
        if each.total_s is not None
    ]
    ends += history.batch.finished if history.batch else ()
    return sum(prompt + output for at_s, prompt, output in ends if at_s <= until_s)


def in_time(history: History) -> float:
    return 100 * sum(each.meets(TARGETS) for each in history.outcomes) / len(history.outcomes)


def compare(label: str, trace: Trace, scenario: Scenario, beside: dict[str, BatchWork]) -> None:
    alone = simulate(trace, scenario)
    line = f"  {label}: {in_time(alone):.1f}% in time alone"
    for name, batch in beside.items():
        both = simulate(trace, replace(scenario, batch=batch))
        ratio = tokens(both, trace.duration_s) / tokens(alone, trace.duration_s)
        line += f"; with {name} {ratio:.2f}x the tokens, {in_time(both):.1f}%"
    print(line, flush=True)


def measure(workload: str, beside: dict[str, BatchWork]) -> None:
    seconds, guess = _SECONDS_AND_GUESSES[workload]
    scenario = Scenario(parse_fleet(_FLEET), TARGETS)

    def at_rate(rate_per_s: float) -> Trace:
        return traces.load(workload, int(rate_per_s * seconds), 0).at_rate(rate_per_s)

    capacity = search_goodput(lambda rate: bool(attained(at_rate(rate), scenario)), guess, stride=4)
    assert capacity
    print(f"Simulated: {workload} on {_FLEET}, capacity {capacity:.2f} a second", flush=True)
    for load in _LOADS:
        compare(f"{load:.0%}", at_rate(load * capacity), scenario, beside)
    if workload == "chat":
        middle = at_rate(_LOADS[1] * capacity)
        compare(f"{_LOADS[1]:.0%}, 3 gateways", middle, replace(scenario, gateways=3), beside)
        compare(f"{_LOADS[1]:.0%}, no slo", middle, replace(scenario, slo=SLO(0, 0)), beside)


if __name__ == "__main__":
    work = batches()
    for name in sys.argv[1:] or _SECONDS_AND_GUESSES:
        measure(name, work)
