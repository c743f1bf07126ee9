"""Why `slo` chose its fleet, as a sum that the reader can follow: the rate that arrives, the rate
to be ready for, and what a replica carries."""

from collections.abc import Mapping
from math import ceil, inf

from tokenyard_autoscaler.observed import Targets, label
from tokenyard_autoscaler.policies.rules import RULES
from tokenyard_autoscaler.policies.slo import Experience, SloMemory, budget_of

ARRIVALS = "Requests arrive at"
_NOTABLE_CORRECTION = 0.1


def demand(memory: SloMemory, known: Experience, targets: Targets) -> str:
    sizes = memory.sizes
    assert sizes
    prompt, cached, output = (
        float(sizes.share @ tokens)
        for tokens in (sizes.prompt_tokens, sizes.cached_tokens, sizes.output_tokens)
    )
    rule, expected = RULES[known.hindsight.rule], _rate(memory.expected_per_s)
    if memory.levels is None:
        why = f"With no history yet, {expected} is expected"
    elif memory.is_surging and memory.expected_per_s < memory.rate_per_s:
        why = f"That is a burst, of which {expected} is expected to last"
    elif memory.is_surging:
        why = f"The rate is rising, so {expected} is expected"
    elif rule.is_daily and known.history.usual_per_s(0) is not None:
        why = f"Going by earlier days, {expected} will be needed next"
    else:
        window_s = min(rule.window_s, known.history.span_s)
        window = f"{window_s:.0f} s" if window_s < 120 else f"{window_s / 60:.0f} minutes"
        why = f"The busiest moments of the last {window} called for {expected}"
    margin = known.hindsight.headroom - 1
    side = "less" if margin < 0 else "more"
    return (
        f"{ARRIVALS} {_rate(memory.rate_per_s)}, with {prompt:,.0f} tokens in "
        f"({cached / max(prompt, 1):.0%} cached) and {output:,.0f} out. {why}. "
        f"With {known.budget.spent(budget_of(targets)):.0%} of the error budget spent, the plan "
        f"is for {abs(margin):.0%} {side}: {_rate(memory.wanted_per_s)}."
    )


def supply(
    memory: SloMemory, known: Experience, replicas: Mapping[str, int], is_measured: bool
) -> tuple[str, int | None]:
    """Also returns the replicas that demand alone takes, if they are all of one offering."""
    factor, total = known.correction.factor, sum(replicas.values())
    carried = memory.planned_per_s * factor
    if not (total and 0 < carried < inf):
        return "", None
    speed = "measured" if is_measured else "estimated"
    if abs(factor - 1) >= _NOTABLE_CORRECTION:
        speed += f" speed, {'lowered' if factor < 1 else 'raised'} {abs(factor - 1):.0%} because"
        speed += f" {'more' if factor < 1 else 'fewer'} requests were late than predicted"
    else:
        speed += " speed"
    if len(replicas) > 1:
        return f"By their {speed}, these replicas carry {_rate(carried)} together.", None
    needed = max(ceil(memory.wanted_per_s / carried * total - 1e-6), 1)
    where = f" on {name}" if (name := label(next(iter(replicas)))) else ""
    one = f"one replica{where} carries {_rate(carried / total)} of these"
    return f"By its {speed}, {one}, so that takes {needed}.", needed


def _rate(per_s: float) -> str:
    return f"{per_s:,.0f}/s" if per_s >= 100 else f"{round(per_s, 3):.3g}/s"
