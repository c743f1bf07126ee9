"""One step of autoscaling, for all models together. The operator, a laptop and the simulator
differ only in how they observe, and in what they start.

Each stage is a pure function, and gives each model a value for the next:

1. `ScalingRound`: what is known, and the shortlist of offerings that follows from it.
2. `Recommendation`: what its policy asks for. `slo` asks for a load, and the others for replicas.
3. `FleetPlan`: replicas are placed in the shortlist's order, around those that already run.
   Loads then go to the optimizer, with the room that is left. Where that is too little, priorities
   and guarantees take from others.
4. `Decision`: a move towards the plan, which starts new replicas before it gives up old ones.
   Batches that would miss their window then get replicas from what is left.

Models that share GPUs are first put on hosts, which then go through these stages: see `sharing`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tokenyard_autoscaler import pods
from tokenyard_autoscaler.decision import Decision
from tokenyard_autoscaler.explain import explain
from tokenyard_autoscaler.fleet_plan import (
    FleetPlan,
    adopt,
    claim_of,
    needs_solving,
    placement_request,
)
from tokenyard_autoscaler.handover import hand_over
from tokenyard_autoscaler.moves import with_successors
from tokenyard_autoscaler.observed import Observed
from tokenyard_autoscaler.policies.backlog import for_backlog
from tokenyard_autoscaler.recommendation import recommend
from tokenyard_autoscaler.scaling_round import ScalingRound, begin_round
from tokenyard_autoscaler.sharing.hosting import with_hosts
from tokenyard_autoscaler.shortlist import context_limits
from tokenyard_autoscaler.solver.allotment import allot
from tokenyard_autoscaler.solver.optimizer import Room
from tokenyard_autoscaler.solver.placement import Ledger, fill
from tokenyard_autoscaler.state import ModelState, Saved

SOLVER_TIME_LIMIT_S = 5.0
_FACTOR_WORTH_SAVING = 0.05
_SAVE_EXPERIENCE_EVERY_S = 3600.0


def step(
    observed: Observed, state: Mapping[str, ModelState], now: float
) -> tuple[dict[str, Decision], dict[str, ModelState]]:
    """Call it every second or two, with the state that it last returned."""
    if any(model.sharing for model in observed.models):
        return with_hosts(_step, observed, state, now)
    return _step(observed, state, now)


def _step(
    observed: Observed, state: Mapping[str, ModelState], now: float
) -> tuple[dict[str, Decision], dict[str, ModelState]]:
    plans = _allot(observed, _place(observed, state, now))
    ledger = _ledger(observed, plans.values())
    explained = {
        name: explain(plan, ledger.seen_by(plan.round.model.standing.namespace))
        for name, plan in plans.items()
    }
    short = {name for name, (_, shortfall) in explained.items() if shortfall is not None}
    towards = {name: _towards_plan(plan, ledger, name in short) for name, plan in plans.items()}
    decisions = {}
    for name, replicas in with_successors(plans, towards, short, ledger).items():
        plan, (explanation, shortfall) = plans[name], explained[name]
        model = plan.round.model
        shares = plan.shares if model.scaling.policy == "slo" and len(replicas) > 1 else {}
        drain = pods.victims(model, replicas)
        longest = _longest_context_tokens(plan, ledger)
        decisions[name] = Decision(replicas, explanation, drain, shares, shortfall, longest)
    states = {name: _next_state(plan, decisions[name]) for name, plan in plans.items()}
    for name, plan in plans.items():
        decisions[name], states[name] = for_backlog(plan, decisions[name], states[name], ledger)
    return hand_over(plans, decisions, ledger), states


def _place(observed: Observed, state: Mapping[str, ModelState], now: float) -> dict[str, FleetPlan]:
    ledger = _ledger(observed)
    rounds = [
        begin_round(model, ledger.pools, state.get(model.name) or ModelState(), now)
        for model in observed.models
    ]
    asks = [recommend(round_) for round_ in rounds]
    placed = fill(list(map(placement_request, rounds, asks)), ledger)
    return {
        round_.model.name: FleetPlan(round_, ask, replicas, ask.state.saved.shares, ask.state.slo)
        for round_, ask, replicas in zip(rounds, asks, placed, strict=True)
    }


def _allot(observed: Observed, plans: Mapping[str, FleetPlan]) -> dict[str, FleetPlan]:
    to_solve = {name for name, plan in plans.items() if needs_solving(plan)}
    left = _ledger(observed, (plan for name, plan in plans.items() if name not in to_solve))
    room = Room(left.gpus, left.watts)
    claims = [claim_of(plan, room if name in to_solve else None) for name, plan in plans.items()]
    allotments = allot(claims, observed.pools, observed.power_budget_w, SOLVER_TIME_LIMIT_S)
    allotted = dict(plans)
    for (name, plan), given in zip(plans.items(), allotments, strict=True):
        if plan.asked.kind != "load":
            allotted[name] = replace(plan, replicas=given.fleet.replicas)
        elif name in to_solve or given.fleet.replicas != plan.replicas:
            kept = replace(plan, replicas=given.fleet.replicas)
            allotted[name] = adopt(kept, None if given.solver_failed else given.fleet)
    return allotted


def _ledger(observed: Observed, plans: Iterable[FleetPlan] = ()) -> Ledger:
    """What `plans` leave."""
    ledger = Ledger(observed.pools, observed.power_budget_w)
    for plan in plans:
        for name, count in plan.replicas.items():
            ledger.take(plan.round.offerings[name], count, plan.round.model.standing.namespace)
    return ledger


def _longest_context_tokens(plan: FleetPlan, left: Ledger) -> int:
    round_ = plan.round
    namespace = round_.model.standing.namespace
    may_start = plan.asked.kind != "fixed" or plan.asked.count.replicas > 0
    within_reach = {
        name: each
        for name, each in round_.usable.items()
        if name in plan.replicas
        or (
            may_start and each.pool not in round_.blocked_at and left.room_for(each, namespace) >= 1
        )
    }
    return max(context_limits(within_reach, round_.speeds).values(), default=0)


def _next_state(plan: FleetPlan, decision: Decision) -> ModelState:
    round_, state = plan.round, plan.asked.state
    speeds = {name: it for name, it in state.saved.speeds.items() if name in round_.offerings}
    startup_s = {name: it for name, it in round_.startup_s.items() if name in round_.offerings}
    tried = {*speeds, *startup_s, *state.saved.lessons.offerings}
    headroom = state.saved.headroom
    if plan.solved and plan.replicas != round_.previous:
        headroom = round(state.experience.hindsight.headroom, 3)
    saved = Saved(
        planned=dict(plan.replicas),
        shares=plan.shares if decision.shares else {},
        explanation=decision.explanation,
        shortfall=decision.shortfall,
        speeds=speeds,
        revisions={name: it for name, it in round_.model.revisions.items() if name in tried},
        startup_s=startup_s,
        correction=_settled(state.experience.correction.factor, state.saved.correction),
        headroom=headroom,
        budget=state.saved.budget,
        rule=state.saved.rule,
        day=state.saved.day,
        blocked_at=round_.blocked_at,
        failed_start=round_.state.saved.failed_start,
        lessons=state.saved.lessons,
    )
    hour = round_.now // _SAVE_EXPERIENCE_EVERY_S
    if state.stepped_at is not None and state.stepped_at // _SAVE_EXPERIENCE_EVERY_S != hour:
        saved = saved.with_experience(state.experience)
    return replace(state, saved=saved, slo=plan.slo, stepped_at=round_.now)


def _settled(factor: float, saved: float) -> float:
    return saved if abs(factor - saved) < _FACTOR_WORTH_SAVING else round(factor, 2)


def _towards_plan(plan: FleetPlan, ledger: Ledger, is_short: bool) -> dict[str, int]:
    """The plan, and for a while some replicas beyond it, where the limits have room for them."""
    round_, planned = plan.round, plan.replicas
    model, ready = round_.model, round_.model.ready
    namespace = model.standing.namespace
    if plan.asked.kind == "asleep":
        return dict(planned)
    replicas = {name: planned.get(name, 0) for name in round_.offerings}
    arrived = sum(min(count, ready[name]) for name, count in planned.items())
    if arrived < sum(planned.values()):
        may_linger = (
            sum(planned.values()) if plan.asked.kind == "fixed" else round_.most
        ) - arrived
        for name, offering in round_.offerings.items():
            leaving = min(ready[name], model.placed.get(name, 0)) - replicas[name]
            # Within an offering, a ready replica is simply kept in place of one that is loading.
            kept = ledger.take(offering, int(min(leaving, may_linger)), namespace)
            replicas[name] += kept
            may_linger -= kept
        for name in planned:
            excess = max(sum(replicas.values()) - round_.most - 1, 0)
            replicas[name] -= int(min(excess, max(planned[name] - ready[name], 0)))
    for pool, name in _waiting_for_nodes(round_).items():
        is_waited_for = is_short or round_.now - round_.blocked_at[pool] < model.scaling.pending_s
        # Those that run there stay too, or the Pending pod would just take one's node.
        extra = round_.ceilings[name] + 1 - replicas[name]
        if is_waited_for and extra > 0 and sum(replicas.values()) + extra <= round_.most + 1:
            replicas[name] += ledger.take(round_.offerings[name], extra, namespace)
    return {name: count for name, count in replicas.items() if count}


def _waiting_for_nodes(round_: ScalingRound) -> dict[str, str]:
    """For each pool that cannot schedule, the offering of the one pod that stays Pending."""
    pending = [pod.offering for pod in round_.model.pods if pod.unschedulable]
    ceilings, waiting = round_.ceilings, dict[str, str]()
    for name in (*pending, *round_.shortlist.ranked) if ceilings else ():
        if name in ceilings:
            waiting.setdefault(round_.offerings[name].pool, name)
    return waiting
