"""Which of a model's offerings should get replicas, whatever its policy.

Memory made the offerings. What then happens to them narrows the choice: one runs out of memory,
misses the target, or is too small for the prompts that come.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tokenyard_autoscaler.observed import Targets
from tokenyard_core.latency import StepModel
from tokenyard_core.offerings import Offering
from tokenyard_core.wire.demand import PoolSpeed

_USUAL_PROMPT_TOKENS, _LIGHT_BATCH = 1024, 4
_NEAR_THE_BEST = 1.5
"""Where nothing can meet the target, those within this factor of the best are taken to."""


@dataclass(frozen=True, slots=True)
class Shortlist:
    ranked: tuple[str, ...]
    """The offerings that may run, in the order in which they get new replicas."""
    leaving: Mapping[str, str] = field(default_factory=dict)
    """Why each of these is used only for as long as no other has room."""
    dropped: Mapping[str, str] = field(default_factory=dict)
    """Why each of these may not run at all."""
    holders: frozenset[str] = frozenset()
    """Unless it is empty, one replica must be of these: the others cannot hold long prompts."""
    long_tokens: int = 0
    """The length of those prompts."""


def on_target(
    offerings: Collection[str], speeds: Mapping[str, PoolSpeed], targets: Targets
) -> set[str]:
    """Those that can meet the targets under a light load. One of unknown speed may."""
    lateness = {name: _lateness(speeds[name].step, targets) for name in offerings if name in speeds}
    best = min(lateness.values(), default=0.0)
    allowed = 1.0 if best <= 1 or len(lateness) < len(offerings) else _NEAR_THE_BEST * best
    return {name for name in offerings if lateness.get(name, 0.0) <= allowed}


def ranking(
    offerings: Mapping[str, Offering],
    running: Collection[str],
    able: Collection[str],
    leaving: Collection[str],
) -> tuple[str, ...]:
    """`offerings` come cheapest first. Within a pool, a shape that runs there is kept to."""
    position = {name: at for at, name in enumerate(offerings)}
    kept = {
        it.pool: position[n] for n, it in offerings.items() if n in running and n not in leaving
    }

    def rank(name: str) -> tuple[bool, bool, int, bool]:
        is_new = name not in running
        behind = kept.get(offerings[name].pool, 0) if is_new else 0
        return name in leaving, name not in able, max(position[name], behind), is_new

    return tuple(sorted(offerings, key=rank))


def holding(
    offerings: Mapping[str, Offering], speeds: Mapping[str, PoolSpeed], tokens: int
) -> frozenset[str]:
    """Those that can serve a sequence so long. One of unknown size may."""
    contexts = context_limits(offerings, speeds)
    return frozenset(name for name in offerings if contexts.get(name, tokens) >= tokens)


def context_limits(
    offerings: Mapping[str, Offering], speeds: Mapping[str, PoolSpeed]
) -> dict[str, int]:
    """The longest sequence of each, where that is known."""
    limits = {}
    for name, offering in offerings.items():
        room = speeds[name].kv_capacity_tokens if name in speeds else None
        context = offering.context_tokens
        # With a sliding window, a sequence can be longer than the cache is said to be.
        if context and offering.kv_tokens and context > offering.kv_tokens:
            limits[name] = context
        elif known := [tokens for tokens in (context, room) if tokens]:
            limits[name] = min(known)
    return limits


def _lateness(step: StepModel, targets: Targets) -> float:
    ttft_s = step.least_s + step.prefill_s(_USUAL_PROMPT_TOKENS, 0)
    tpot_s = step.step_s(0, _LIGHT_BATCH, _LIGHT_BATCH * _USUAL_PROMPT_TOKENS)
    pairs = (ttft_s, targets.ttft_s), (tpot_s, targets.tpot_s)
    return max((taken_s / target_s for taken_s, target_s in pairs if target_s), default=0.0)
