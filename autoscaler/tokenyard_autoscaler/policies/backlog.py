"""Replicas for batches that would miss their window. Background work buys nothing else.

The latency model says how much work is left, and the backlog's own fall says how fast the fleet's
spare room does it. What that leaves undone is bought as late as is safe, since a quiet hour may yet
do it for nothing, and where it costs least. These replicas stand outside the model's plan, and
take only the GPUs that every plan has left, so any model's online demand takes them back.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import ceil, inf

from msgspec import structs

from tokenyard_autoscaler import pods
from tokenyard_autoscaler.decision import Decision
from tokenyard_autoscaler.explain import describe
from tokenyard_autoscaler.fleet_plan import FleetPlan
from tokenyard_autoscaler.policies.speeds import with_guesses
from tokenyard_autoscaler.scaling_round import ScalingRound
from tokenyard_autoscaler.shortlist import holding, on_target
from tokenyard_autoscaler.solver.offers import cost_per_hour
from tokenyard_autoscaler.solver.placement import Ledger
from tokenyard_autoscaler.state import BacklogReview, ModelState
from tokenyard_core.wire.demand import Backlog, PoolSpeed

_REVIEW_EVERY_S = 60.0
_HANDOVER_S = 30.0
"""For this long, a batch that nobody reports may be changing gateways."""
_BUY_AT = 0.5
"""Buying begins once a fleet of twice the size would need this share of the time left."""
_MARGIN, _MARGIN_TO_SHRINK = 1.25, 1.75
_USABLE_KV, _MOST_SEQUENCES = 0.7, 256
_FULL_SEQUENCES = 64
"""With fewer running on each replica, and none waiting, it is not GPUs that a batch lacks."""


def for_backlog(
    plan: FleetPlan, decision: Decision, state: ModelState, left: Ledger
) -> tuple[Decision, ModelState]:
    """Adds the replicas, and takes them from `left`."""
    round_ = plan.round
    backlogs = {name: it for report in round_.model.reports for name, it in report.backlogs.items()}
    bought, review = round_.state.saved.for_batches, round_.state.backlog
    if not (backlogs or bought) or plan.asked.kind == "fixed" or not plan.replicas:
        return decision, replace(state, backlog=None) if review else state
    if review is None or not round_.model.ready:
        review = _review_of(backlogs, round_.now)
    elif backlogs and round_.now >= review.at + _REVIEW_EVERY_S:
        bought = _to_buy(plan, backlogs, _brought_up_to_date(review, plan), left)
        review = _review_of(backlogs, round_.now)
    elif backlogs or None in round_.model.demand.values():
        review = _brought_up_to_date(review, plan)
    elif round_.now >= review.heard_at + _HANDOVER_S:
        bought = {}
    decision, bought = _with_replicas(plan, decision, bought, left)
    saved = structs.replace(state.saved, for_batches=bought)
    has_given_back = round_.state.saved.for_batches and not bought
    if has_given_back and plan.replicas == round_.previous and plan.asked.count.has_data:
        why = replace(decision.explanation, reason="ScaledDown")
        decision, saved = (
            replace(decision, explanation=why),
            structs.replace(saved, explanation=why),
        )
    return decision, replace(state, saved=saved, backlog=review)


def replica_s(backlog: Backlog, speed: PoolSpeed) -> float:
    """How long one of its requests takes a replica that is full of them."""
    requests = max(backlog.requests, 1)
    prompt, output = backlog.prompt_tokens / requests, backlog.output_tokens / requests
    context = max(prompt + output / 2, 1.0)
    sequences = min(
        max(_USABLE_KV * (speed.kv_capacity_tokens or inf) / context, 1), _MOST_SEQUENCES
    )
    step_s = speed.step.step_s(0, sequences, sequences * context)
    return speed.step.prefill_s(prompt, 0.0) + (output + 1) * step_s / sequences


def _review_of(backlogs: Mapping[str, Backlog], now: float) -> BacklogReview:
    return BacklogReview(now, now, {name: each.requests for name, each in backlogs.items()})


def _brought_up_to_date(review: BacklogReview, plan: FleetPlan) -> BacklogReview:
    """A replica that starts between two reviews counts from then, or its work would seem free."""
    round_, ready_s = plan.round, dict(review.ready_s)
    beyond_plan = round_.model.ready - Counter(plan.replicas)
    for name, count in (beyond_plan & Counter(round_.state.saved.for_batches)).items():
        ready_s[name] = ready_s.get(name, 0.0) + count * (round_.now - review.heard_at)
    return replace(review, heard_at=round_.now, ready_s=ready_s)


def _to_buy(
    plan: FleetPlan, backlogs: Mapping[str, Backlog], last: BacklogReview, left: Ledger
) -> dict[str, int]:
    round_, bought = plan.round, plan.round.state.saved.for_batches
    speeds = with_guesses(round_.speeds, round_.usable)
    if not (names := _able(round_, speeds, backlogs)):
        return {}
    total_s = {
        name: sum(it.requests * replica_s(it, speed) for it in backlogs.values()) or 1e-9
        for name, speed in speeds.items()
    }
    names.sort(key=lambda name: _price(round_, name) * total_s[name])
    # From here on, work is counted in replicas of the cheapest.
    worth = {name: total_s[names[0]] / seconds for name, seconds in total_s.items()}
    each_s = {name: replica_s(it, speeds[names[0]]) for name, it in backlogs.items()}
    done_s = sum(
        max(last.requests.get(n, 0) - it.requests, 0) * each_s[n] for n, it in backlogs.items()
    )
    promised_s = sum(worth.get(name, 0.0) * seconds for name, seconds in last.ready_s.items())
    # Bought replicas that do less than was promised are made up for, but only so far.
    spare = max(done_s - promised_s, -promised_s / 2) / (round_.now - last.at)
    held = sum(worth.get(name, 0.0) * count for name, count in bought.items())
    works = [
        (it.requests * each_s[n], it.due_at - round_.now - round_.lead_s)
        for n, it in backlogs.items()
    ]
    if all(left_s <= 0 for _, left_s in works):
        return bought
    lacking = _needed(works) - spare

    planned, namespace = sum(plan.replicas.values()), round_.model.standing.namespace
    most = min(round_.most - planned, planned + 2 * sum(bought.values()))
    if not bought:
        within_reach = sum(
            worth[name] * int(min(left.room_for(round_.offerings[name], namespace), most))
            for name in names
        )
        if lacking < _BUY_AT * min(within_reach, most):
            return {}
    if held >= _MARGIN * lacking:
        return _trimmed(bought, worth, _MARGIN_TO_SHRINK * lacking)
    if not _is_full(round_):
        return bought
    more, lacking = Counter(bought), _MARGIN * lacking - held
    for name in names:
        room = left.room_for(round_.offerings[name], namespace) - more[name]
        count = int(max(min(ceil(lacking / worth[name]), room, most - more.total()), 0))
        more[name] += count
        lacking -= count * worth[name]
    return dict(+more)


def _needed(works: list[tuple[float, float]]) -> float:
    """Replicas, for each batch's work and time left. Batches run side by side, so one that is due
    later is taken to get as much as one that is due sooner."""
    return max(
        sum(other if other_s <= left_s else min(other, work) for other, other_s in works) / left_s
        for work, left_s in works
        if left_s > 0
    )


def _trimmed(bought: Mapping[str, int], worth: Mapping[str, float], least: float) -> dict[str, int]:
    kept = {}
    for name, count in bought.items():
        if least > 0 and name in worth:
            kept[name] = min(count, ceil(least / worth[name]))
            least -= kept[name] * worth[name]
    return kept


def _able(
    round_: ScalingRound, speeds: Mapping[str, PoolSpeed], backlogs: Mapping[str, Backlog]
) -> list[str]:
    """Online requests will be sent to them too, so they must be able to meet the targets."""
    tokens = max(
        (it.prompt_tokens + it.output_tokens) / max(it.requests, 1) for it in backlogs.values()
    )
    able = on_target(speeds, speeds, round_.model.targets) & holding(
        round_.usable, speeds, int(tokens)
    )
    return [
        name
        for name in round_.shortlist.ranked
        if name in able and name not in round_.shortlist.leaving and name not in round_.ceilings
    ]


def _price(round_: ScalingRound, name: str) -> float:
    price = cost_per_hour({name: 1}, round_.offerings, round_.pools)
    return inf if price is None else price


def _is_full(round_: ScalingRound) -> bool:
    reports, ready = round_.model.reports, round_.model.ready.total()
    running = sum(report.background_running for report in reports)
    return any(report.background_queued for report in reports) or running >= _FULL_SEQUENCES * ready


def _with_replicas(
    plan: FleetPlan, decision: Decision, bought: Mapping[str, int], left: Ledger
) -> tuple[Decision, dict[str, int]]:
    """Also returns those for which there is room."""
    round_, replicas, granted = plan.round, Counter(decision.replicas), Counter[str]()
    for name in filter(round_.usable.__contains__, bought):
        lingering = max(replicas[name] - plan.replicas.get(name, 0), 0)
        ceiling = round_.ceilings.get(name, inf) - replicas[name]
        wanted = int(min(bought[name] - lingering, round_.most - replicas.total(), ceiling))
        taken = left.take(round_.offerings[name], wanted, round_.model.standing.namespace)
        replicas[name] += taken
        granted[name] = min(lingering + taken, bought[name])
    if not (granted := +granted):
        return decision, {}
    why, fleet = decision.explanation, Counter(plan.replicas) + granted
    why = replace(
        why,
        reason="ScaledUp",
        seen=f"{why.seen} A batch needs {describe(granted)} more to end within its window.",
        chosen=describe(fleet),
        cost_per_hour=cost_per_hour(fleet, round_.offerings, round_.pools),
    )
    drain = pods.victims(round_.model, +replicas)
    return replace(decision, replicas=dict(+replicas), explanation=why, drain=drain), dict(granted)
