"""How many of a model's requests its neighbours on a GPU would make late.

Each model is *present*, with a request open, for some share of the time, and is taken to be so
independently of the others. A request finds some set of neighbours present, and can miss because:

    they leave it no memory    it waits for one to drain and sleep, and then for its own wake
    its wake is too slow       even an idle neighbour's sleep and its own wake pass its TTFT
    they take turns with it    each of n engines that compute at once gets 1/n of the GPU

The chances are summed over every set. That is why a host has at most `MOST_GUESTS`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from tokenyard_autoscaler.observed import LEAST_ALLOWED_MISSES
from tokenyard_autoscaler.policies.capacity import Floats

MOST_GUESTS = 12
_DRAIN_IN_REQUESTS = 2.0
"""A drain lasts as long as the longest open request."""


@dataclass(frozen=True, slots=True)
class GuestLoad:
    """One model, as it would be on one pool's GPU."""

    memory_share: float
    asleep_share: float
    host_bytes: float
    wake_s: float
    presence: float
    request_s: float
    prefill_s: float
    step_s: float
    """With no other work on the GPU."""
    work: float
    """The share of the GPU's time that its requests add to its steps, while it is present."""
    ttft_s: float
    tpot_s: float
    attainment: float


def has_memory(guests: Sequence[GuestLoad], host_bytes: float) -> bool:
    """Whether all can sleep in host memory, and each can wake beside the others asleep."""
    if len(guests) <= 1:
        return True
    asleep = sum(each.asleep_share for each in guests)
    return (
        len(guests) <= MOST_GUESTS
        and sum(each.host_bytes for each in guests) <= host_bytes
        and all(each.memory_share - each.asleep_share + asleep <= 1 + 1e-9 for each in guests)
    )


def crowding(guests: Sequence[GuestLoad]) -> float:
    """The most that any guest's neighbours cost it, where 1 is all the misses that it may have."""
    return _crowding(tuple(guests[:MOST_GUESTS])) if len(guests) > 1 else 0.0


@lru_cache(maxsize=4096)
def _crowding(guests: tuple[GuestLoad, ...]) -> float:
    def column(name: str) -> Floats:
        return np.array([getattr(each, name) for each in guests], dtype=float)

    sets = _sets(len(guests))
    presence, wake_s = column("presence").clip(1e-6, 1 - 1e-6), column("wake_s")
    shares, room = column("memory_share") - column("asleep_share"), 1 - column("asleep_share").sum()
    # Row s, column i: the chance that a request of guest i finds just the rest of set s present.
    chances = np.exp(sets @ np.log(presence) + (1 - sets) @ np.log1p(-presence))
    found = chances[:, None] * sets / presence

    def mean_of_others(values: Floats, weights: Floats) -> Floats:
        return np.asarray((weights @ values - weights * values) / (weights.sum() - weights))

    sleep_s = mean_of_others(wake_s, presence * shares)
    drain_s = _DRAIN_IN_REQUESTS * mean_of_others(column("request_s"), presence * shares)
    slack_s = column("ttft_s") - column("prefill_s") - sleep_s - wake_s
    too_late = np.exp(-np.maximum(slack_s, 0) / (drain_s + 1e-9))
    is_asleep = (1 - presence) * (shares.sum() > room + 1e-9)

    engines = sets.sum(axis=1)[:, None]
    step_s, work, tpot_s = column("step_s"), column("work"), column("tpot_s")
    too_slow = (engines > 1) & (engines * step_s > tpot_s * (1 - engines * work))
    with_memory = np.maximum(too_slow, is_asleep * (slack_s < 0))
    misses = (found * np.where((sets @ shares > room + 1e-9)[:, None], too_late, with_memory)).sum(
        0
    )
    return float((misses / np.maximum(1 - column("attainment"), LEAST_ALLOWED_MISSES)).max())


@cache
def _sets(count: int) -> Floats:
    """One row for each subset of so many guests."""
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(float)
