"""How much of a replica each request uses up, if the replica is to stay within the SLO.

A request brings *work*: the prefill of its uncached tokens, and what its context adds to each of
its decoding steps. If work fills a share `u` of a replica's time, the steps' fixed cost has to fit
in the rest, so a step takes `base / (1 - u)`. A sparse model's `base` grows with the batch, which
reads more of its experts. Around that mean a request can miss in three ways:

    TPOT   prefills happen to crowd into its few steps, or the batch happens to be large
    TTFT   it waits behind other prefills, as in an M/G/1 queue
    KV     the running requests happen to need more cache than there is

Capacity is the highest `u` at which those chances stay within what the SLO allows. It is found
for each size alone, as Mélange profiles it, and then scaled so that the sizes add up to the
capacity of the real mixture, in which long prompts stall short answers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

import numpy as np
from numpy.typing import NDArray

from tokenyard_autoscaler.observed import LEAST_ALLOWED_MISSES, Targets
from tokenyard_core.wire.demand import PROMPT_CLASSES, PoolSpeed

Floats = NDArray[np.float64]

_BUSY = np.concatenate([np.geomspace(0.002, 0.05, 8), np.linspace(0.075, 0.9, 34)])
"""The values of `u` that are tried."""
_USABLE_KV = 0.95
_TPOT_WITHOUT_TARGET = 4.0
"""In idle steps. Beyond it, throughput gains little and latency climbs fast."""
_RELAXED = 1.5
"""A target that nothing can meet is replaced by this many times the best that can be had."""


@dataclass(frozen=True, slots=True)
class Sizes:
    """A mixture of requests. Each array has one entry for each size: a share, or a mean."""

    prompt_class: NDArray[np.intp]
    share: Floats
    prompt_tokens: Floats
    cached_tokens: Floats
    output_tokens: Floats
    burstiness: float = 1.0
    """The variance of arrivals per second over their mean: 1 for Poisson traffic."""

    def by_class(self, values: Floats) -> Floats:
        """Each prompt class's part of the mean of `values`."""
        parts = np.bincount(self.prompt_class, self.share * values, PROMPT_CLASSES)
        return parts.astype(np.float64)


@dataclass(frozen=True, slots=True)
class Capacity:
    replica_s: Mapping[str, Floats]
    """By offering and prompt class: the replicas that the class needs for each request a second of
    the whole mixture. Infinite where it must not serve it. Classes go by prompt alone,
    because a router cannot know how long an answer will be."""
    lost_share: float = 0.0
    """Requests that miss the targets in any offering, however idle."""
    unreachable: str | None = None


def capacity(
    sizes: Sizes,
    speeds: Mapping[str, PoolSpeed],
    targets: Targets,
    rate_per_s: float,
    contexts: Mapping[str, int] | None = None,
) -> Capacity:
    """`contexts` are the longest sequences. Where one is not given, the cache is the limit."""
    allowed = max(1 - targets.attainment, LEAST_ALLOWED_MISSES)
    engines = {
        name: _Costs(sizes, speed, (contexts or {}).get(name)) for name, speed in speeds.items()
    }
    in_reach = np.any([engine.reaches(targets) for engine in engines.values()], axis=0)
    lost_share, unreachable = float(sizes.share[~in_reach].sum()), None
    if lost_share > allowed:
        targets, unreachable = _relax(sizes, list(engines.values()), targets, lost_share)
        in_reach = np.any([engine.reaches(targets) for engine in engines.values()], axis=0)
    spare = max(allowed - float(sizes.share[~in_reach].sum()), allowed / 4)

    fits_somewhere = np.any([engine.fits for engine in engines.values()], axis=0)
    replica_s = {}
    for name, engine in engines.items():
        # A thin tail may be served late, or it alone would call for a dearer GPU.
        tail = in_reach & ~engine.reaches(targets)
        tail_share = float(sizes.share[tail].sum())
        tolerated = tail_share <= spare / 2
        cost_s = engine.replica_s(targets, spare - tail_share * tolerated, rate_per_s)
        barred = (fits_somewhere & ~engine.fits) | (tail & (not tolerated))
        replica_s[name] = sizes.by_class(np.where(barred, inf, cost_s * fits_somewhere))
    # The sizes of one class may each have an offering, and yet have none in common.
    orphans = np.all([np.isinf(classes) for classes in replica_s.values()], axis=0)
    roomiest = max(engines, key=lambda name: engines[name].kv_tokens)
    fallback_s = engines[roomiest].replica_s(targets, spare, rate_per_s) if orphans.any() else None
    if fallback_s is not None:
        replica_s[roomiest][orphans] = sizes.by_class(fallback_s)[orphans]
    return Capacity(replica_s, lost_share, unreachable)


class _Costs:
    """What each size costs in one offering."""

    def __init__(self, sizes: Sizes, speed: PoolSpeed, context: int | None) -> None:
        step = speed.step
        new = np.maximum(sizes.prompt_tokens - sizes.cached_tokens, 1)
        self.sizes, self.base_s = sizes, max(step.base_s, 1e-6)
        self.experts_s = step.experts_s
        self.kv_tokens = speed.kv_capacity_tokens or inf
        self.fits = sizes.prompt_tokens + sizes.output_tokens <= (context or self.kv_tokens)
        self.steps = np.maximum(sizes.output_tokens - 1, 0)
        self.context = sizes.prompt_tokens + sizes.output_tokens / 2
        self.prefill_s = step.prefill_s(new, sizes.cached_tokens) + 1e-9
        self.drag_s = step.decode_s(self.context)
        self.work_s = self.prefill_s + self.steps * self.drag_s
        self.idle_ttft_s = self.prefill_s + step.least_s
        self.idle_tpot_s = np.where(self.steps >= 1, step.least_s + self.drag_s, 0.0)

    def reaches(self, targets: Targets) -> NDArray[np.bool_]:
        in_time = self.idle_ttft_s < (targets.ttft_s or inf)
        return self.fits & in_time & (self.idle_tpot_s < (targets.tpot_s or inf))

    def replica_s(self, targets: Targets, allowed: float, rate_per_s: float) -> Floats:
        """Replicas per request a second, for each size."""
        reached = self.reaches(targets)
        if not reached.any():
            return self.work_s / 0.5
        weights = self.sizes.share * reached / (self.sizes.share * reached).sum()
        mean_work_s, replicas, busy = float(weights @ self.work_s), 1.0, 0.0
        for _ in range(3):
            misses = weights @ self._misses(targets, replicas, weights)
            busy = float(_highest_busy(misses[None, :], allowed)[0])
            replicas = max((replicas * rate_per_s * mean_work_s / busy) ** 0.5, 1.0)
        # A size that barely fits its target would otherwise seem to need the whole fleet.
        busy_alone = _highest_busy(self._misses(targets, replicas, None), allowed)
        alone_s = self.work_s / np.maximum(busy_alone, busy / 3)
        scale = mean_work_s / busy / float(weights @ alone_s)
        return np.where(reached, alone_s * scale, self.work_s / max(busy, 0.25))

    def _misses(self, targets: Targets, replicas: float, weights: Floats | None) -> Floats:
        """Each size's chance to miss at each `u`, in the mixture or else among its own kind."""

        def mean(values: Floats) -> Floats:
            return values[:, None] if weights is None else np.asarray(weights @ values)

        # The more replicas a router can choose from, the more evenly each one is fed.
        spread = self.sizes.burstiness * (0.25 + 0.75 / replicas**0.7)
        rate = _BUSY / mean(self.work_s)
        tokens_per_s = rate * mean(self.steps)
        root = self._root_of_batch(tokens_per_s)
        step_s = (self.base_s + self.experts_s * root) / (1 - _BUSY)
        steps, drag_s = np.maximum(self.steps, 1)[:, None], self.drag_s[:, None]

        tpot_s = targets.tpot_s or _TPOT_WITHOUT_TARGET * self.idle_tpot_s[:, None]
        prefilling = rate * mean(self.prefill_s)
        stalls = rate * step_s * mean(self.prefill_s**2) / steps
        # One more sequence adds its drag to a step, and the experts that only it picks.
        own_experts_s = self.experts_s / (2 * root)
        batch = rate * step_s * mean(self.steps * self.drag_s**2)
        batch += 2 * own_experts_s * rate * step_s * mean(self.steps * self.drag_s)
        batch += own_experts_s**2 * tokens_per_s * step_s
        deviation_s = np.sqrt(spread * (stalls + batch)) / (1 - prefilling)
        too_slow = _chance_over(step_s + drag_s, deviation_s, tpot_s) * (self.steps >= 1)[:, None]

        slack_s = np.maximum((targets.ttft_s or inf) - self.prefill_s[:, None] - step_s, 0)
        residual_s = spread * mean(self.prefill_s**2) / (2 * mean(self.prefill_s))
        too_late = prefilling ** (replicas**0.3) * np.exp(-slack_s * (1 - prefilling) / residual_s)
        too_late = np.where(slack_s > 0, too_late, 1.0)

        held = rate * step_s * mean((self.steps + 1) * self.context)
        deviation = np.sqrt(spread * rate * step_s * mean((self.steps + 1) * self.context**2))
        no_room = _chance_over(held, deviation, _USABLE_KV * self.kv_tokens)
        misses: Floats = 1 - (1 - too_slow) * (1 - too_late) * (1 - no_room)
        return misses

    def _root_of_batch(self, tokens_per_s: Floats) -> Floats:
        """Solves batch = 1 + tokens_per_s * step, in which the step grows with the batch's root."""
        scaled = tokens_per_s / (1 - _BUSY)
        half = scaled * self.experts_s / 2
        return half + np.sqrt(half**2 + 1 + scaled * self.base_s)


def _chance_over(mean: Floats, deviation: Floats, limit: Floats | float) -> Floats:
    """The logistic curve nearest to the normal distribution's."""
    return 0.5 + 0.5 * np.tanh(0.85 * (mean - limit) / (deviation + 1e-12))


def _highest_busy(misses: Floats, allowed: float) -> Floats:
    return np.array([np.interp(allowed, row, _BUSY) for row in np.maximum.accumulate(misses, 1)])


def _relax(
    sizes: Sizes, engines: list[_Costs], targets: Targets, lost_share: float
) -> tuple[Targets, str]:
    """Targets to plan for instead, and the reason."""
    too_long = float(sizes.share[~np.any([engine.fits for engine in engines], axis=0)].sum())
    ttft_s = min(_quantile(e.idle_ttft_s, sizes.share, targets.attainment) for e in engines)
    tpot_s = min(_quantile(e.idle_tpot_s, sizes.share, targets.attainment) for e in engines)
    advice = "Loosen the SLO, or add a faster pool or more GPUs to a replica."
    if too_long > 1 - targets.attainment:
        advice = "Shorten them, or serve a longer context if the model has one."
    reason = (
        f"No fleet can attain the SLO: at most {1 - lost_share:.0%} of requests can meet it. "
        f"For {targets.attainment * 100:g}% of them, the best on an idle replica is TTFT "
        f"{ttft_s * 1000:,.0f}ms and TPOT {tpot_s * 1000:,.1f}ms"
        + (f", and {too_long:.0%} are longer than any replica holds" if too_long >= 0.005 else "")
        + f". {advice}"
    )
    relaxed = Targets(
        targets.ttft_s and max(targets.ttft_s, _RELAXED * ttft_s),
        targets.tpot_s and max(targets.tpot_s, _RELAXED * tpot_s),
        targets.attainment,
    )
    return relaxed, reason


def _quantile(values: Floats, shares: Floats, level: float) -> float:
    order = np.argsort(values)
    return float(values[order[np.searchsorted(np.cumsum(shares[order]), level - 1e-9)]])
