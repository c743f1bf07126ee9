"""What a model's policy asks for, before offerings and other models are considered."""

from dataclasses import dataclass, replace
from math import inf
from typing import Literal

from tokenyard_autoscaler.policies import metric, slo, speeds
from tokenyard_autoscaler.policies.metric import Count
from tokenyard_autoscaler.scaling_round import ScalingRound
from tokenyard_autoscaler.shortlist import context_limits
from tokenyard_autoscaler.state import ModelState

_REVIEW_EVERY_S = 10.0
LONGEST_START_S = 6 * 3600.0
"""Enough to download and load the largest models. A start that takes longer is stuck."""


@dataclass(frozen=True, slots=True)
class Recommendation:
    kind: Literal["fixed", "asleep", "unmeasured", "replicas", "load"]
    """`replicas` asks for `count`. `load` asks the optimizer to carry `load_per_s`: its `count`
    is of the replicas that already run, and its reasons wait for the optimizer's answer."""
    count: Count
    state: ModelState
    """With what the policy has learned in this step."""
    is_reviewed: bool = False
    """Capacity has just been worked out again."""

    @property
    def load_per_s(self) -> float:
        """The rate to plan for, were capacity as predicted."""
        return self.state.slo.wanted_per_s / self.state.experience.correction.factor


def recommend(round_: ScalingRound) -> Recommendation:
    model, current = round_.model, sum(round_.previous.values())
    if model.scaling.policy == "fixed":
        seen = f"The number of replicas is fixed at {model.scaling.replicas}."
        return Recommendation("fixed", Count(model.scaling.replicas, seen), round_.state)
    sleep, state = _sleep(round_, current)
    if sleep:
        return Recommendation("asleep", sleep, replace(state, slo=slo.SloMemory()))
    if not state.traffic.heard:
        count = Count(current, "No gateway reports demand, so the fleet is held.", has_data=False)
        state = replace(state, metric=replace(state.metric, since=inf))
        return Recommendation("replicas", count, state)
    if model.scaling.policy != "slo":
        count, memory = metric.by_metric(model, current, state.metric, round_.now)
        asked = Recommendation("replicas", count, replace(state, metric=memory))
    elif current and state.saved.planned and not state.traffic.has_rate:
        # A rate takes two reports, so a restarted operator knows none at first.
        count = Count(current, "Demand has not been measured yet.")
        return Recommendation("unmeasured", count, state)
    else:
        asked = _follow_slo(round_, state, current)
    count = asked.count
    if not current and (held := sum(report.held for report in model.reports)):
        waiting = "A request waits" if held == 1 else f"{held} requests wait"
        count = replace(count, seen=f"{waiting} for a replica. {count.seen}")
    elif (silent := len(model.demand) - state.traffic.heard) > 0:
        seen = f"{silent} of {len(model.demand)} gateways are silent, so nothing is removed."
        count = Count(max(count.replicas, current), f"{seen} {count.seen}", has_data=False)
    return replace(asked, count=count)


def _sleep(round_: ScalingRound, current: int) -> tuple[Count | None, ModelState]:
    """The count is None while the model should be awake."""
    model, state, now = round_.model, round_.state, round_.now
    is_called = state.traffic.just_offered > 0 or model.open_requests > 0
    if model.scaling.policy == "slo" and not model.scaling.min_replicas:
        is_called = is_called or state.experience.expects_requests(round_.lead_s)
    is_unwatched, active_at = state.traffic.whole_since == inf, state.active_at
    is_down = current > 0 and not model.ready
    since = now if is_called or state.starting_since is None else state.starting_since
    has_failed = bool(model.pods) and all(pod.is_failing for pod in model.pods)
    is_starting = is_down and not has_failed and now - since < LONGEST_START_S
    if is_called or is_unwatched or active_at is None or is_starting:
        active_at = now
    state = replace(state, active_at=active_at, starting_since=since if is_down else None)
    idle_s = model.scaling.idle_s
    # A new model starts one replica, which shows whether it can.
    if model.scaling.min_replicas or is_called or state.saved.planned is None:
        return None, state
    if (current or state.saved.shortfall) and now - active_at < max(idle_s, 1e-9 if current else 0):
        return None, state
    if is_unwatched:
        return Count(0, "Not every gateway reports, so a request may not wake it.", False), state
    if is_down:
        return Count(0, f"It did not start, and no request came for {idle_s:g} s."), state
    return Count(0, f"No request came for {idle_s:g} s, so it sleeps."), state


def _follow_slo(round_: ScalingRound, state: ModelState, current: int) -> Recommendation:
    model, traffic, saved, now = round_.model, state.traffic, state.saved, round_.now
    known = slo.account(model, traffic, state.slo, state.experience, not saved.shortfall, now)
    memory, known = slo.look_ahead(model, traffic, state.slo, known, current, round_.lead_s, now)
    # Every model is reviewed in the same step, so that they can make room for each other.
    is_due = (
        memory.capacity is None
        or memory.capacity.replica_s.keys() != round_.usable.keys()
        or now // _REVIEW_EVERY_S != memory.reviewed_at // _REVIEW_EVERY_S
    )
    if is_due:
        guessed = speeds.with_guesses(round_.speeds, round_.usable)
        contexts = context_limits(round_.usable, round_.speeds)
        memory = slo.review(model, traffic, memory, guessed, contexts, now)
    state = replace(state, slo=memory, experience=known)
    if memory.capacity is not None:
        return Recommendation("load", Count(current, ""), state, is_due)
    if memory.sizes is None:
        rule = "the fewest replicas run" if round_.may_shrink or not current else "none is added"
        reason = f"No online request has come yet, so {rule}."
        count = Count(0 if round_.may_shrink else current, reason)
        return Recommendation("replicas", count, state)
    count, queue = metric.by_queue(model, current, state.metric, round_.may_shrink, now)
    return Recommendation("replicas", count, replace(state, metric=queue))
