"""How GPUs change hands: who has given way to whom, and who must wait for a drain.

A taker's pod is not made until its victim's is gone. The pool would be over its limit meanwhile,
and the scheduler, seeing a pod of high priority with no room, would evict a victim of its own.

All of it follows from what runs now, so a restarted operator says and does the same.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import ceil

from tokenyard_autoscaler.decision import Contention, Decision
from tokenyard_autoscaler.fleet_plan import FleetPlan
from tokenyard_autoscaler.observed import Pool, Standing, by_pool
from tokenyard_autoscaler.solver.allotment import may_outrank
from tokenyard_autoscaler.solver.placement import Ledger
from tokenyard_core.offerings.names import pool_in


def hand_over(
    plans: Mapping[str, FleetPlan], decisions: Mapping[str, Decision], left: Ledger
) -> dict[str, Decision]:
    """The decisions with their `contention`, less the replicas that must wait. `left` is what the
    decisions leave."""
    standings = {name: plan.round.model.standing for name, plan in plans.items()}
    replicas = {name: Counter(each.replicas) for name, each in decisions.items()}
    yields_to: dict[str, list[str]] = defaultdict(list)
    displaces: dict[str, list[str]] = defaultdict(list)
    awaits: dict[str, list[str]] = defaultdict(list)
    vacates: dict[str, list[str]] = defaultdict(list)
    departing = {name: _departing_gpus(plans[name], it) for name, it in decisions.items()}
    for pool in left.pools.values():
        # The youngest first, since it is most likely the one that has just taken something.
        holders = [name for name in reversed(list(plans)) if _holds(plans[name], pool)]
        leaving = {name: gpus[pool.name] for name, gpus in departing.items() if gpus[pool.name]}
        for name, plan in plans.items():
            if not standings[name].is_pinned and _lacks_gpus_of(pool, plan, decisions[name]):
                for other in holders:
                    if _is_in_the_way(standings[other], plan, pool, left):
                        yields_to[name].append(standings[other].title)
                        displaces[other].append(standings[name].title)
        withheld = Counter[str]()
        for name in holders if leaving else ():
            taker = standings[name]
            victims = [it for it in leaving if may_outrank(taker, standings[it], pool)]
            kin = [it for it in victims if standings[it].namespace == taker.namespace]
            over = max(
                sum(leaving[it] for it in victims) - left.gpus[pool.name] - withheld.total(),
                sum(leaving[it] for it in kin)
                - left.under_ceiling(pool.name, taker.namespace)
                - withheld[taker.namespace],
            )
            if (
                victims
                and over > 0
                and (gpus := _withhold(plans[name], replicas[name], pool, over))
            ):
                withheld[taker.namespace] += gpus
                awaits[name] += [standings[it].title for it in victims]
                for it in victims:
                    vacates[it].append(pool.name)
    return {
        name: replace(
            each,
            replicas=dict(+replicas[name]),
            shortfall=_with_cause(each.shortfall, plans[name], left),
            contention=Contention(
                *(tuple(dict.fromkeys(it[name])) for it in (yields_to, displaces, awaits, vacates))
            ),
        )
        for name, each in decisions.items()
    }


def _with_cause(shortfall: str | None, plan: FleetPlan, left: Ledger) -> str | None:
    """Says so where a refusal, a failed start or the namespace's ceiling is what binds."""
    if shortfall and plan.round.model.standing.is_refused:
        shortfall += " Its pods were refused, so it takes from nobody. An edit tries again."
    elif shortfall and plan.round.model.standing.is_stuck:
        shortfall += (
            " Its pods could not start, so it takes from nobody for now. An edit tries again."
        )
    capped = [it.name for it in left.pools.values() if shortfall and _is_capped(plan, it, left)]
    if not capped:
        return shortfall
    namespace = plan.round.model.standing.namespace
    return f"{shortfall} In {', '.join(capped)}, it is the maxGPUs of the quota for {namespace}."


def _holds(plan: FleetPlan, pool: Pool) -> bool:
    return pool.name in by_pool(plan.replicas)


def _least_gpus(plan: FleetPlan, pool: Pool) -> int:
    """Of a replica there. 0 if it cannot run there."""
    return min((it.gpus for it in plan.round.usable.values() if it.pool == pool.name), default=0)


def _is_capped(plan: FleetPlan, pool: Pool, left: Ledger) -> bool:
    namespace = plan.round.model.standing.namespace
    return left.under_ceiling(pool.name, namespace) < _least_gpus(plan, pool)


def _lacks_gpus_of(pool: Pool, plan: FleetPlan, decision: Decision) -> bool:
    """Where nodes run out before a limit does, it is the scheduler that preempts."""
    if decision.is_at_gpu_limit:
        return _least_gpus(plan, pool) > 0
    pods = plan.round.model.pods
    return any(
        pod.unschedulable and not pod.is_failing and pool_in(pod.offering) == pool.name
        for pod in pods
    )


def _is_in_the_way(holder: Standing, plan: FleetPlan, pool: Pool, left: Ledger) -> bool:
    own = plan.round.model.standing
    is_relevant = holder.namespace == own.namespace or not _is_capped(plan, pool, left)
    return is_relevant and not holder.is_pinned and may_outrank(holder, own, pool)


def _departing_gpus(plan: FleetPlan, decision: Decision) -> Counter[str]:
    """By pool: those that it holds beyond the decision."""
    model = plan.round.model
    gpus = Counter(model.draining_gpus)
    for name, count in ((Counter(model.placed) | model.ready) - Counter(decision.replicas)).items():
        if offering := plan.round.offerings.get(name):
            gpus[offering.pool] += count * offering.gpus
    return gpus


def _withhold(plan: FleetPlan, replicas: Counter[str], pool: Pool, gpus: float) -> int:
    """Takes new replicas out of `replicas`, to free that many GPUs. Returns the GPUs freed."""
    freed = 0
    for name, new in (replicas - Counter(plan.round.model.placed)).items():
        offering = plan.round.offerings[name]
        if offering.pool == pool.name and offering.gpus and freed < gpus:
            count = min(new, ceil((gpus - freed) / offering.gpus))
            replicas[name] -= count
            freed += count * offering.gpus
    return freed
