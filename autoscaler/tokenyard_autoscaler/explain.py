"""Puts a decision into words. The words stay as they are until the decision changes."""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil

from tokenyard_autoscaler.decision import Explanation, Limit, Reason
from tokenyard_autoscaler.fleet_plan import FleetPlan, is_kept, wanted
from tokenyard_autoscaler.observed import label
from tokenyard_autoscaler.policies import reasons
from tokenyard_autoscaler.policies.hindsight import SPARE_TO_SHRINK
from tokenyard_autoscaler.solver.offers import cost_per_hour
from tokenyard_autoscaler.solver.placement import Ledger


def describe(replicas: Mapping[str, int]) -> str:
    parts = [f"{n} on {label(name)}" if label(name) else f"{n}" for name, n in replicas.items()]
    return " + ".join(parts) or "no replicas"


def explain(plan: FleetPlan, ledger: Ledger) -> tuple[Explanation, str | None]:
    """Also returns the shortfall. `ledger` is what is left once every model has its plan."""
    round_, asked, saved = plan.round, plan.asked, plan.round.state.saved
    before = saved.explanation
    if before and asked.kind == "unmeasured" and plan.replicas == round_.previous:
        return before, saved.shortfall
    if asked.kind == "load" and not (plan.solved or plan.solver_failed):
        limit, shortfall = before.limit if before else None, saved.shortfall
    else:
        limit, shortfall = _limit(plan, ledger)
    unreachable = before.unreachable if before and not asked.count.has_data else None
    if asked.kind == "load" and plan.slo.capacity:
        unreachable = plan.slo.capacity.unreachable
    holders, tokens = round_.shortlist.holders, round_.shortlist.long_tokens
    if plan.replicas and holders and holders.isdisjoint(plan.replicas):
        needed = label(next(name for name in round_.offerings if name in holders))
        unreachable = f"Prompts of {tokens:,} tokens need {needed}, for which there is no room."
    cost = cost_per_hour(plan.replicas, round_.offerings, round_.pools)
    explanation = Explanation(_reason(plan), "", describe(plan.replicas), cost, limit, unreachable)
    # The first traffic outdates what was said before it, even if the fleet stays.
    is_first = before and _has_demand(plan) and reasons.ARRIVALS not in before.seen
    if before and _grounds(before) == _grounds(explanation) and not is_first:
        return before, shortfall
    sentences = [asked.count.seen.strip()]
    if asked.kind == "load":
        sentences += _why_so_many(plan)
    seen = " ".join(filter(None, [*sentences, *_why_moved(plan, cost)]))
    return replace(explanation, seen=seen), shortfall


def _has_demand(plan: FleetPlan) -> bool:
    return plan.asked.kind == "load" and max(plan.slo.rate_per_s, plan.slo.expected_per_s) > 0


def _why_so_many(plan: FleetPlan) -> list[str]:
    round_, known, total = plan.round, plan.asked.state.experience, sum(plan.replicas.values())
    is_measured = all(n in round_.speeds and round_.speeds[n].learned for n in plan.replicas)
    supply, needed = reasons.supply(plan.slo, known, plan.replicas, is_measured)
    sentences = [reasons.demand(plan.slo, known, round_.model.targets), supply]
    if not _has_demand(plan):
        sentences, needed = ["No demand is measured or expected, so one replica is enough."], 1
    if needed is None or needed >= total:
        return sentences
    if total == round_.least:
        return [*sentences, f"minReplicas asks for {total}."]
    if not round_.may_shrink or round_.now < (plan.slo.inherited_until or 0):
        return [*sentences, "The others stay until the traffic has been watched for longer."]
    if is_kept(plan):
        return [*sentences, "The others stay because a replica was started only lately."]
    return [*sentences, f"No more go, so that {SPARE_TO_SHRINK - 1:.0%} stays spare."]


def _why_moved(plan: FleetPlan, cost: float | None) -> list[str]:
    round_, choice, before = plan.round, plan.round.shortlist, plan.round.previous
    left = [name for name, count in before.items() if plan.replicas.get(name, 0) < count]
    known = {**choice.leaving, **choice.dropped}
    sentences = list(dict.fromkeys(known[name] for name in left if name in known))
    if noticed := [pod for pod in round_.model.pods if pod.is_reclaimed]:
        return [*sentences, f"Spot nodes under {len(noticed)} of its replicas have had notice."]
    if not any(count > before.get(name, 0) for name, count in plan.replicas.items()):
        return sentences
    if choice.holders.isdisjoint(before) and not choice.holders.isdisjoint(plan.replicas):
        sentences.append(
            f"Prompts of {choice.long_tokens:,} tokens need a replica that holds them."
        )
    cost_before = cost_per_hour(before, round_.offerings, round_.pools)
    if left and cost is not None and cost_before is not None and cost < cost_before:
        sentences.append(f"Leaving {describe(before)} saves ${cost_before - cost:.2f}/h.")
    elif left and not sentences and plan.solved and not round_.blocked_at:
        sentences.append(f"With {describe(before)}, the target would be missed.")
    return sentences


def _grounds(one: Explanation) -> tuple[object, ...]:
    kind = one.reason if one.reason in ("Fixed", "NoData") else None
    return kind, one.chosen, one.cost_per_hour, one.limit, one.unreachable is None


def _reason(plan: FleetPlan) -> Reason:
    before, after = plan.round.previous, plan.replicas
    if plan.asked.kind == "fixed":
        return "Fixed"
    if not plan.asked.count.has_data:
        return "NoData"
    if plan.asked.kind == "asleep":
        return "Asleep"
    if after and not before and plan.round.state.saved.planned is not None:
        return "Woke"
    grew = any(count > before.get(name, 0) for name, count in after.items())
    shrank = any(count > after.get(name, 0) for name, count in before.items())
    if grew:
        return "Moved" if shrank else "ScaledUp"
    return "ScaledDown" if shrank else "Steady"


def _limit(plan: FleetPlan, ledger: Ledger) -> tuple[Limit | None, str | None]:
    round_, asked = plan.round, plan.asked
    total, needed = sum(plan.replicas.values()), wanted(round_, asked)
    gpus: dict[str, int] = {}  # By pool, of the replica that it would get next.
    for name in (*plan.replicas, *round_.shortlist.ranked):
        gpus.setdefault(round_.offerings[name].pool, round_.offerings[name].gpus)
    if asked.kind == "asleep" or not (needed or asked.count.replicas):
        return None, None
    if not round_.offerings:
        return "noPool", "None of the model's pools exists."
    if plan.solver_failed:
        return "solver", None
    short = plan.solved.short if plan.solved else total < max(needed, asked.count.replicas)
    placed = f"{total} replicas" if asked.kind == "load" else f"{total} of {needed} replicas"
    if short and total >= round_.most:
        return "maxReplicas", f"Demand needs more than maxReplicas allows ({total}). Raise it."
    if blocked := ", ".join(pool for pool in gpus if pool in round_.blocked_at):
        why = f"{placed} placed: {blocked} cannot start another. Add nodes, or another pool."
        return "unschedulable", why if short else None
    with_gpus = [pool for pool in gpus if ledger.gpus[pool] >= gpus[pool]]
    if any(gpus[pool] * (round_.pools[pool].watts or 0) > ledger.watts for pool in with_gpus):
        why = f"{placed} placed: the power budget has no room for more. Raise it."
        return "powerBudget", why if short else None
    if short:
        room = ", ".join(f"{ledger.gpus[pool]:.0f} in {pool}" for pool in gpus)
        each = " or ".join(map(str, sorted(set(gpus.values()))))
        each += " GPU" if each == "1" else " GPUs"
        advice = "add a pool or lower replicas" if asked.kind == "fixed" else "or add a pool"
        return "maxGPUs", (
            f"{placed} placed: each needs {each}, and maxGPUs leaves {room}. "
            f"Raise maxGPUs, {advice}."
        )
    in_use = {round_.offerings[name].pool for name in plan.replicas}
    if len(in_use) > 1 and not in_use.issubset(with_gpus):
        return "maxGPUs", None
    at_floor = total == round_.model.scaling.min_replicas > max(_replicas_for_demand(plan), 1)
    return "minReplicas" if at_floor and asked.kind != "fixed" else None, None


def _replicas_for_demand(plan: FleetPlan) -> int:
    """About how many replicas demand alone asks for."""
    if plan.asked.kind != "load":
        return plan.asked.count.replicas
    use = plan.asked.load_per_s / max(plan.slo.planned_per_s, 1e-12)
    return ceil(min(use, 1e6) * sum(plan.replicas.values()) - 1e-9)
