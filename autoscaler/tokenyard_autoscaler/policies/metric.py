"""The policies that count replicas by a measurement of the engines, with no latency model.

kpa    Knative's: the metric's total over its target, averaged over 180 s. When the last 60 s call
       for twice the ready replicas it panics: it follows that window, and does not shrink.
apa    AIBrix's: replicas times usage over target, with 10% tolerance. Every 10 s it may double or
       halve, and it shrinks only to the most that was wanted in the last 300 s.
queue  what `slo` falls back on while no speed is known: one more replica while requests queue, and
       one fewer after a long time without a queue.
"""

from dataclasses import dataclass, field, replace
from math import ceil, inf
from statistics import fmean

from tokenyard_autoscaler.observed import ModelObservation
from tokenyard_autoscaler.policies.peaks import Peaks

_STABLE_S, _PANIC_S, _PANIC_RATIO = 180.0, 60.0, 2.0
_APA_WINDOW_S, _APA_EVERY_S, _APA_TOLERANCE, _COOLDOWN_S = 30.0, 10.0, 0.1, 300.0
_QUEUE_PATIENCE_S = 5.0


@dataclass(frozen=True, slots=True)
class MetricMemory:
    totals: tuple[tuple[float, float], ...] = ()
    """Times, and the metric's sum over the ready pods."""
    wanted: Peaks = field(default_factory=Peaks)
    panicked_at: float = -inf
    decided_at: float = -inf
    queueing: bool = False
    since: float = inf
    """Since when the metric has been complete, or `queueing` has been as it is."""


@dataclass(frozen=True, slots=True)
class Count:
    replicas: int
    seen: str
    has_data: bool = True


def by_metric(
    model: ModelObservation, current: int, memory: MetricMemory, now: float
) -> tuple[Count, MetricMemory]:
    ready = {pod.name for pod in model.pods if pod.ready_at is not None}
    values = {
        backend.name: backend.metric
        for report in model.reports
        for backend in report.backends
        if backend.name in ready and backend.metric is not None and 0 <= backend.metric < inf
    }
    if not values:
        why = "No ready pod reports the metric that it scales on." if ready else "No pod is ready."
        return Count(current, why, has_data=not ready), replace(memory, since=inf)
    # A silent pod is taken to be like the others. A new one soon speaks, so a few may be silent.
    total = fmean(values.values()) * len(ready)
    if model.scaling.counts_queue:
        total += sum(report.queued for report in model.reports)
    totals = (*(each for each in memory.totals if now - each[0] < _STABLE_S), (now, total))
    since = min(memory.since, now) if 2 * len(values) > len(ready) else inf
    memory = replace(memory, totals=totals, since=since)
    policy = _kpa if model.scaling.policy == "kpa" else _apa
    count, memory = policy(model.scaling.target, len(ready), current, memory, now)
    seen = (
        f"The metric is {total / len(ready):.3g} a pod on {len(ready)} ready, "
        f"for a target of {model.scaling.target:g}."
    )
    return replace(count, seen=f"{seen} {count.seen}"), memory


def _kpa(
    target: float, ready: int, current: int, memory: MetricMemory, now: float
) -> tuple[Count, MetricMemory]:
    stable, panic = (ceil(_mean(memory, s, now) / target) for s in (_STABLE_S, _PANIC_S))
    if panic >= _PANIC_RATIO * ready:
        memory = replace(memory, panicked_at=now)
    if now - memory.panicked_at < _STABLE_S:
        why = f"It has surged, so none is removed. Its mean over {_PANIC_S:g} s takes {panic}."
        return Count(max(current, panic, stable), why), memory
    why = f"Its mean over {_STABLE_S:g} s takes {stable}."
    is_whole = now - memory.since >= _STABLE_S
    if (least := ready // 2 if is_whole else current) > max(stable, 1):
        why += " At most half go at once." if is_whole else " None goes before it is seen so long."
    return Count(max(stable, least), why), memory


def _apa(
    target: float, ready: int, current: int, memory: MetricMemory, now: float
) -> tuple[Count, MetricMemory]:
    if now - memory.decided_at < _APA_EVERY_S:
        return Count(current, f"The fleet changes at most every {_APA_EVERY_S:g} s."), memory
    needed = _mean(memory, _APA_WINDOW_S, now) / target
    wanted = current if abs(needed / ready - 1) <= _APA_TOLERANCE else ceil(needed)
    wanted = min(max(wanted, ceil(current / 2)), 2 * max(current, 1))
    memory = replace(memory, wanted=memory.wanted.adding(wanted, now, _COOLDOWN_S), decided_at=now)
    least = int(memory.wanted.highest) if now - memory.since >= _COOLDOWN_S else current
    why = f"Its mean over {_APA_WINDOW_S:g} s takes {ceil(needed)}."
    if min(least, current) > wanted:
        why += f" The fleet shrinks only to the most wanted in {_COOLDOWN_S:g} s."
    elif wanted == current != ceil(needed):
        why += " That is too small a change to make."
    elif wanted != ceil(needed):
        why += " The fleet at most doubles or halves at once."
    return Count(max(wanted, min(least, current)), why), memory


def _mean(memory: MetricMemory, window_s: float, now: float) -> float:
    return fmean(total for at, total in memory.totals if now - at < window_s)


def queue_length(model: ModelObservation) -> int:
    """Requests waiting at gateways and in engines. Every gateway sees the same engines."""
    in_engines = (sum(each.waiting or 0 for each in report.backends) for report in model.reports)
    return sum(report.queued for report in model.reports) + max(in_engines, default=0)


def by_queue(
    model: ModelObservation, current: int, memory: MetricMemory, may_shrink: bool, now: float
) -> tuple[Count, MetricMemory]:
    waiting, ready = queue_length(model), model.ready.total()
    queueing = waiting > ready
    if queueing != memory.queueing or ready < current or not (queueing or may_shrink):
        memory = replace(memory, queueing=queueing, since=inf)
    memory = replace(memory, since=min(memory.since, now))
    if now - memory.since >= (_QUEUE_PATIENCE_S if queueing else _COOLDOWN_S):
        current, memory = current + (1 if queueing else -1), replace(memory, since=now)
    why = (
        f"The model's speed is not known yet, so a replica is added while requests queue, and one "
        f"is removed after {_COOLDOWN_S:g} s without a queue. The queue now holds {waiting}."
    )
    return Count(current, why), memory
