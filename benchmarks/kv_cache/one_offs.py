"""What evicting one-off prompts first is worth, against evicting all alike. Simulated.

python -m benchmarks.kv_cache.one_offs [OPTIONS] mixed coding [TRACE_FILE]...
"""

import argparse
import itertools
import random
from dataclasses import replace
from math import inf
from pathlib import Path
from unittest import mock

from benchmarks.kv_cache.tiers import GIB, load, scenarios
from tokenyard_gateway.routing.state import returns
from tokenyard_lab.report import SLO
from tokenyard_lab.simulator import Scenario
from tokenyard_lab.simulator.driver import replay
from tokenyard_lab.simulator.tiers import Tiers
from tokenyard_lab.traces import Trace, TraceRequest, coding
from tokenyard_lab.traces.generators import LogNormal

ONE_OFF_SHARE = 0.25
DOCUMENT_TOKENS, SUMMARY_TOKENS = LogNormal(8000, 0.6), LogNormal(150, 0.5)
RULES = {"all alike": inf, "one-offs first": returns.ONE_OFF_AFTER}


def mixed(seed: int, rate_per_s: float) -> Trace:
    """Coding agents, beside an application that summarises a new document in each request."""
    agents = coding.generate(None, seed, rate_per_s * (1 - ONE_OFF_SHARE))
    source, block_ids = random.Random(seed), itertools.count(2**40)
    instructions, summaries, at_s = next(block_ids), [], 0.0
    while (at_s := at_s + source.expovariate(rate_per_s * ONE_OFF_SHARE)) < agents.duration_s:
        tokens = DOCUMENT_TOKENS.tokens(source)
        ids = instructions, *itertools.islice(block_ids, tokens // agents.block_tokens)
        tokens += agents.block_tokens
        summaries.append(TraceRequest(at_s, tokens, SUMMARY_TOKENS.tokens(source), ids))
    return Trace.of("mixed", [*agents.requests, *summaries], agents.block_tokens)


def cell(trace: Trace, scenario: Scenario) -> str:
    outcomes = replay(trace, scenario)
    met = sum(one.meets(scenario.slo) for one in outcomes) / len(outcomes)
    answered = [one for one in outcomes if one.status == "ok"]
    cached = sum(one.cached_tokens or 0 for one in answered)
    return f"{met:.1%} met, {cached / sum(one.prompt_tokens for one in answered):.1%} cached"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--rate", type=float, default=3.4)
    parser.add_argument("--host-gib", type=int, default=96)
    parser.add_argument("--redis-gib", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tiers = Tiers(options.host_gib * GIB, options.redis_gib * GIB)
    scenario = replace(scenarios("8B", SLO(2.0))["no cache"], tiers=tiers, seed=options.seed)
    print(f"| trace | {' | '.join(RULES)} |")
    for source in options.sources:
        rate = options.rate
        trace = mixed(options.seed, rate) if source == "mixed" else load(source).at_rate(rate)
        cells = []
        for after in RULES.values():
            with mock.patch.object(returns, "ONE_OFF_AFTER", after):
                cells.append(cell(trace, scenario))
        print(f"| {Path(source).stem} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
