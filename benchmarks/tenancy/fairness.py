"""What a noisy tenant costs a quiet one, and how weights divide a full fleet. Simulated.

    python -m benchmarks.tenancy.fairness [WORKLOAD...]

A fleet's capacity is the rate at which two equal tenants have 90% of their requests in time. A
tenant's share is half of that. The noisy tenant joins while the quiet one is being measured.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mean

from tokenyard_gateway.routing.types import Share
from tokenyard_lab.report import SLO, Outcome
from tokenyard_lab.simulator import Scenario, parse_fleet, replay, search_goodput
from tokenyard_lab.traces import Trace
from tokenyard_lab.traces.generators import GENERATORS, generate

TARGETS = SLO(ttft_s=2.0, tpot_s=0.05)
QUIET, NOISY = Share("quiet"), Share("noisy")
_FLEET = "2xH100"
_QUIET_LOADS = (0.5, 0.8)
"""Of its share."""
_SECONDS = 130
_WARM_UP_S = 30
_JOINS_AT_S = 45
_SEEDS = 3


@dataclass(frozen=True)
class Sender:
    workload: str
    rate_per_s: float
    from_s: float = 0


def together(
    senders: Mapping[Share, Sender],
    scenario: Scenario,
    seconds: float = _SECONDS,
    *,
    told_apart: bool = True,
) -> dict[str, list[Outcome]]:
    """Each tenant's outcomes after the warm-up. No two tenants have a prompt in common."""
    sent = []
    for at, (share, sender) in enumerate(senders.items()):
        trace = generate(sender.workload, int(sender.rate_per_s * seconds), 10 * scenario.seed + at)
        for request in trace.at_rate(sender.rate_per_s).requests:
            own_ids = tuple(each * len(senders) + at for each in request.hash_ids)
            if request.arrival_s >= sender.from_s:
                sent.append((request._replace(hash_ids=own_ids), share))
    sent.sort()
    requests = [request._replace(number=number) for number, (request, _) in enumerate(sent)]
    shares = [share for _, share in sent]
    merged = Trace("tenants", requests, trace.block_tokens)
    outcomes = replay(merged, replace(scenario, shares=shares if told_apart else ()))
    by_tenant: dict[str, list[Outcome]] = {share.tenant: [] for share in senders}
    for share, outcome in zip(shares, outcomes, strict=True):
        if outcome.arrival_s > _WARM_UP_S:
            by_tenant[share.tenant].append(outcome)
    return by_tenant


def attainment(outcomes: Sequence[Outcome]) -> float:
    return 100 * sum(it.meets(TARGETS) for it in outcomes) / len(outcomes)


def tokens(outcomes: Sequence[Outcome]) -> int:
    return sum(it.prompt_tokens + it.output_tokens for it in outcomes if it.status == "ok")


def capacity_per_s(workload: str, scenario: Scenario, *, told_apart: bool) -> float:
    def attains(rate_per_s: float) -> bool:
        half = Sender(workload, rate_per_s / 2)
        both = together({QUIET: half, NOISY: half}, scenario, told_apart=told_apart)
        return attainment([*both["quiet"], *both["noisy"]]) >= 90

    return search_goodput(attains, 11, stride=8) or 0.0


def measure(workload: str) -> None:
    scenarios = [Scenario(parse_fleet(_FLEET), TARGETS, seed=seed) for seed in range(_SEEDS)]
    capacity, plain = (
        capacity_per_s(workload, scenarios[0], told_apart=it) for it in (True, False)
    )
    print(f"{workload}: capacity {capacity:.1f} a second, and {plain:.1f} without tenants")

    def beside(load: float, shares: float, gateways: int = 1, told_apart: bool = True) -> float:
        senders = {QUIET: Sender(workload, load * capacity / 2)}
        if shares:
            senders[NOISY] = Sender(workload, shares * capacity / 2, _JOINS_AT_S)
        runs = [replace(each, gateways=gateways) for each in scenarios]
        return mean(
            attainment(together(senders, it, told_apart=told_apart)["quiet"]) for it in runs
        )

    for load in _QUIET_LOADS:
        print(
            f"  at {load:.0%} of its share, % in time: alone {beside(load, 0):.1f}, "
            f"beside 1 share {beside(load, 1):.1f}, beside 10 {beside(load, 10):.1f}, "
            f"on 3 gateways {beside(load, 10, gateways=3):.1f}, "
            f"without tenants {beside(load, 10, told_apart=False):.1f}",
            flush=True,
        )
    # The lighter tenant sends another kind of request, so that counting requests would not do.
    other = Sender("agents" if workload == "chat" else "chat", 15)
    senders = {Share("heavy", weight=3): Sender(workload, 2 * capacity), Share("light"): other}
    served = together(senders, scenarios[0])
    print(
        f"  weights of 3:1 give tokens of {tokens(served['heavy']) / tokens(served['light']):.2f}"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or GENERATORS:
        measure(name)
