"""The fleet that a model is given: what is asked of the solver, and what comes of its answer."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from tokenyard_autoscaler.policies.budget import RESERVE_STARTUPS
from tokenyard_autoscaler.policies.hindsight import KEEP_STARTUPS, SPARE_TO_SHRINK
from tokenyard_autoscaler.policies.slo import SloMemory, hold_s
from tokenyard_autoscaler.recommendation import Recommendation
from tokenyard_autoscaler.scaling_round import ScalingRound
from tokenyard_autoscaler.solver import offers
from tokenyard_autoscaler.solver.allotment import Claim
from tokenyard_autoscaler.solver.optimizer import Fleet, Need, Room
from tokenyard_autoscaler.solver.placement import PlacementRequest
from tokenyard_core.offerings.names import pool_in

_PAYBACK_S = 900.0
"""A move must earn back its start-up in this long."""
_LEAST_SAVING = 0.03
_LONGEST_KEEP_S = 3600.0
_LAST_RESORT = 100
"""An offering that is being left is priced at this many times the dearest."""


@dataclass(frozen=True, slots=True)
class FleetPlan:
    round: ScalingRound
    asked: Recommendation
    replicas: Mapping[str, int]
    shares: dict[str, list[float]]
    slo: SloMemory
    """The policy's memory, with the rates that these replicas carry."""
    solved: Fleet | None = None
    """What the optimizer has just chosen, if it was asked."""
    solver_failed: bool = False


def wanted(round_: ScalingRound, asked: Recommendation) -> int:
    """The recommended replicas, within the model's own bounds."""
    if asked.kind in ("fixed", "asleep"):
        return asked.count.replicas
    return int(min(max(asked.count.replicas, round_.least), round_.most))


def placement_request(round_: ScalingRound, asked: Recommendation) -> PlacementRequest:
    """The optimizer places its own new replicas, so a load only keeps those that it has."""
    replicas, ceilings, running = wanted(round_, asked), _ceilings(round_), round_.previous
    choice = round_.shortlist
    if asked.kind == "load":
        replicas = min(replicas, asked.count.replicas)
        ceilings = {n: min(running.get(n, 0), ceilings.get(n, replicas)) for n in choice.ranked}
    ranked = [round_.offerings[name] for name in choice.ranked]
    namespace = round_.model.standing.namespace
    return PlacementRequest(
        replicas, ranked, running, ceilings, choice.leaving, choice.holders, namespace
    )


def _ceilings(round_: ScalingRound) -> dict[str, int]:
    """A spot pool that has given notice gets no replacements, if the model has any other kind."""
    ceilings, pods = round_.ceilings, round_.model.pods
    noticed = {pool_in(pod.offering) for pod in pods if pod.is_reclaimed}
    if noticed and any(not round_.pools[each.pool].is_spot for each in round_.usable.values()):
        staying = Counter(it.offering for it in pods if not (it.is_reclaimed or it.unschedulable))
        ceilings |= {n: staying[n] for n, each in round_.usable.items() if each.pool in noticed}
    return ceilings


def needs_solving(plan: FleetPlan) -> bool:
    if plan.asked.kind != "load":
        return False
    is_outgrown = plan.asked.load_per_s > plan.slo.planned_per_s
    is_too_few = sum(plan.replicas.values()) < plan.round.least
    may_grow = (is_outgrown or is_too_few) and not plan.round.state.saved.shortfall
    is_called_for = plan.round.state.saved.lessons.long_at == plan.round.now
    return (
        plan.asked.is_reviewed or may_grow or is_called_for or plan.replicas != plan.round.previous
    )


def claim_of(plan: FleetPlan, room: Room | None) -> Claim:
    """`room` is given if the plan needs solving."""
    round_, standing = plan.round, plan.round.model.standing
    wants: Need | PlacementRequest | None = need_of(plan, room) if room else None
    if plan.asked.kind != "load":
        wants = placement_request(round_, plan.asked)
    with_pods = Counter(pod.offering for pod in round_.model.pods)
    running = with_pods if standing.is_refused else round_.previous
    return Claim(standing, round_.offerings, plan.replicas, running, wants)


def need_of(plan: FleetPlan, room: Room) -> Need:
    """A new shape gets only the GPUs that the model's ready replicas leave in its pool, so that
    it can start before they go."""
    need, offerings, bounded = _need_with_spare(plan), plan.round.offerings, {}
    ready = {name: count for name, count in plan.round.model.ready.items() if name in offerings}
    for name, offer in need.offers.items():
        others = (n for n in ready if n != name and offerings[n].pool == offer.pool)
        taken = sum(ready[other] * offerings[other].gpus for other in others)
        left = min(room.gpus.get(each, inf) for each in offer.accounts)
        beside = (left - taken) / offer.gpus if taken else inf
        bounded[name] = replace(offer, most=min(offer.most, max(beside, offer.running)))
    return offers.undominated(replace(need, offers=bounded))


def _need_with_spare(plan: FleetPlan) -> Need:
    round_, load_per_s = plan.round, plan.asked.load_per_s
    exact = _need_at(plan, load_per_s)
    use = offers.spread(exact, plan.replicas)[1]
    if use > 1:
        return exact
    spare = min(inf if is_kept(plan) else SPARE_TO_SHRINK, 0.9999 / max(use, 1e-12))
    need = _need_at(plan, load_per_s * spare)
    is_settling = round_.now - plan.slo.changed_at < 2 * hold_s(round_.lead_s)
    is_enough = sum(plan.replicas.values()) >= round_.least and not _must_move(plan)
    if is_settling and len(need.offers) > 1 and is_enough:
        # A fleet that has just changed, and is enough, may shrink but not move again.
        capped = {name: replace(each, most=each.running) for name, each in need.offers.items()}
        return replace(need, offers=capped)
    return need


def is_kept(plan: FleetPlan) -> bool:
    """Whether the fleet is too new, or too newly taken over, to shrink."""
    until = max(plan.slo.grown_at + KEEP_STARTUPS * plan.round.lead_s, _inherited_until(plan))
    return plan.round.now < until and not _must_move(plan)


def _inherited_until(plan: FleetPlan) -> float:
    """A fleet that is taken over, as after a restart, may be waiting for bursts not yet seen."""
    round_ = plan.round
    if plan.slo.inherited_until is not None:
        return plan.slo.inherited_until
    if sum(round_.previous.values()) <= round_.least:
        return round_.now
    rule = round_.state.saved.rule
    window_s = rule.window_s if rule else RESERVE_STARTUPS * round_.lead_s
    return round_.now + min(window_s, _LONGEST_KEEP_S)


def _must_move(plan: FleetPlan) -> bool:
    choice = plan.round.shortlist
    lacks_holder = bool(choice.holders) and choice.holders.isdisjoint(plan.replicas)
    return lacks_holder or any(name in choice.leaving for name in plan.replicas)


def adopt(plan: FleetPlan, solved: Fleet | None) -> FleetPlan:
    """None says that the solver failed, and the running fleet is kept."""
    round_, rate, replicas = plan.round, plan.asked.load_per_s, plan.replicas
    if solved:
        replicas = {name: n for name in round_.offerings if (n := solved.replicas.get(name))}
    need = _need_at(plan, rate)
    shares, planned_use = offers.spread(need, replicas)
    ready_use = planned_use
    if (ready := round_.model.ready) != replicas:
        shares, ready_use = offers.spread(need, ready)
    has_grown = any(count > round_.previous.get(name, 0) for name, count in replicas.items())
    slo = replace(
        plan.slo,
        grown_at=round_.now if has_grown else plan.slo.grown_at,
        inherited_until=round_.now if has_grown else _inherited_until(plan),
        planned_per_s=rate / max(planned_use, 1e-12) if solved else inf,
        ready_per_s=rate / max(ready_use, 1e-12),
        changed_at=plan.slo.changed_at if replicas == round_.previous else round_.now,
    )
    loads = np.min([offer.loads for offer in need.offers.values()], axis=0)
    if not offers.differ(shares, plan.shares, np.nan_to_num(loads, posinf=0)):
        shares = plan.shares
    return FleetPlan(round_, plan.asked, replicas, shares, slo, solved, solved is None)


def _need_at(plan: FleetPlan, load_per_s: float) -> Need:
    assert plan.slo.capacity
    round_, choice, offered = plan.round, plan.round.shortlist, {}
    fresh = offers.offers_for(plan.slo.capacity, load_per_s, round_.offerings, round_.pools)
    last_resort = _LAST_RESORT * max(offer.price_per_hour for offer in fresh.values())
    ceilings, lead_s, may_shrink = _ceilings(round_), round_.lead_s, round_.may_shrink
    for name, offer in fresh.items():
        running, startup_s = plan.replicas.get(name, 0), round_.startup_s.get(name, lead_s)
        offered[name] = replace(
            offer,
            price_per_hour=offer.price_per_hour + last_resort * (name in choice.leaving),
            running=running,
            start_cost=offer.price_per_hour * (_LEAST_SAVING + startup_s / _PAYBACK_S),
            least=0 if may_shrink else running,
            most=ceilings.get(name, inf),
            namespace=round_.model.standing.namespace,
        )
    return Need(offered, round_.least, round_.most, one_of=choice.holders)
