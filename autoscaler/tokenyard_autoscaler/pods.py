"""What a model's pods tell: how long a start takes, which pools are full, and who should go."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import inf
from statistics import median

from tokenyard_autoscaler.observed import ModelObservation, Pod
from tokenyard_core.offerings.names import pool_in

USUAL_STARTUP_S = 120.0
"""Until a start has been measured."""
_LONGEST_UNSEEN_START_S = 1800.0
RETRY_POOL_AFTER_S = 300.0
_SCHEDULING_GRACE_S = 5.0


@dataclass(frozen=True, slots=True)
class Starts:
    """A pod is timed as it is seen to start, since one that lost readiness would seem slow. Until
    then, pods that already ran can only show that starts take longer than usual."""

    starting: frozenset[str] = frozenset()
    known: frozenset[str] = frozenset()

    def after(
        self, model: ModelObservation, startup_s: Mapping[str, float]
    ) -> tuple["Starts", dict[str, float]]:
        """Also returns the start-up time of each offering, brought up to date."""
        timed: dict[str, list[float]] = {}
        unseen: dict[str, list[float]] = {}
        starting = set()
        for pod in model.pods:
            is_new = pod.name not in self.known
            if pod.ready_at is None:
                if (is_new or pod.name in self.starting) and not pod.unschedulable:
                    starting.add(pod.name)
            elif pod.name in self.starting or (is_new and self.known):
                took_s = max(pod.ready_at - pod.created_at, 0.0)
                timed.setdefault(pod.offering, []).append(took_s)
            elif is_new and pod.offering not in startup_s:
                unseen.setdefault(pod.offering, []).append(pod.ready_at - pod.created_at)
        for name, times_s in unseen.items():
            if USUAL_STARTUP_S < min(times_s) <= _LONGEST_UNSEEN_START_S:
                timed.setdefault(name, [min(times_s)])
        updated = dict(startup_s)
        for name, times_s in timed.items():
            updated[name] = round((median(times_s) + startup_s.get(name, median(times_s))) / 2, 0)
        return Starts(frozenset(starting), frozenset(pod.name for pod in model.pods)), updated


def blocked_pools(
    model: ModelObservation,
    out_of_memory: Collection[str],
    blocked_at: Mapping[str, float],
    now: float,
) -> dict[str, float]:
    """When each pool was found unable to schedule, for those that are still taken to be.

    The block ends when its Pending pod finds a node, or else a while after that pod is given up.
    An offering that is `out_of_memory` fails through no fault of its pool.
    """
    pending_s, counts = model.scaling.pending_s, scheduled(model)
    lacking = {name for name, count in model.placed.items() if counts[name] < count}
    lacking.difference_update(out_of_memory)
    served = set(map(pool_in, model.placed)) - set(map(pool_in, lacking))
    blocked = {
        pool: at
        for pool, at in blocked_at.items()
        if now - at < pending_s + RETRY_POOL_AFTER_S
        and (pool not in served or now - at >= pending_s)
    }
    for pod in model.pods:
        is_late = now - pod.created_at >= _SCHEDULING_GRACE_S
        if pod.unschedulable and pod.offering in lacking and is_late:
            blocked.setdefault(pool_in(pod.offering), now)
    return blocked


def scheduled(model: ModelObservation) -> Counter[str]:
    return Counter(pod.offering for pod in model.pods if not pod.unschedulable)


def victims(model: ModelObservation, replicas: Mapping[str, int]) -> list[str]:
    """Those that serve nothing go first, then those with the least work and cache to lose."""
    surplus = Counter(pod.offering for pod in model.pods)
    surplus.subtract(replicas)
    if not +surplus:
        return []
    work: dict[str, float] = {}
    cache: dict[str, float] = {}
    ejected = set()
    for report in model.reports:
        for backend in report.backends:
            work[backend.name] = work.get(backend.name, 0) + backend.in_flight
            cache[backend.name] = cache.get(backend.name, 0) + backend.cache_value
            if not backend.available:
                ejected.add(backend.name)
    all_work, all_cache = sum(work.values()) or inf, sum(cache.values()) or inf

    def worth(pod: Pod) -> tuple[bool, bool, bool, bool, float, float]:
        share = work.get(pod.name, 0) / all_work + cache.get(pod.name, 0) / all_cache
        is_ready = pod.ready_at is not None
        is_routed, stays = pod.name not in ejected, not pod.is_leaving
        return not pod.unschedulable, is_ready, stays, is_routed, share, -pod.created_at

    chosen = []
    for pod in sorted(model.pods, key=worth):
        if surplus[pod.offering] > 0:
            surplus[pod.offering] -= 1
            chosen.append(pod.name)
    return chosen
