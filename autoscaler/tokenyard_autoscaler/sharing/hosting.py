"""Shared GPUs as a part of `step`.

Each host is put to the rest of `step` as a model with one fixed replica and its highest guest's
standing, so limits, quotas and priorities hold for it as for any other. A model that lives on a
host asks for no replicas. Whichever way a model moves, what it had serves until the new does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from tokenyard_autoscaler.decision import Contention, Decision, Explanation, Place
from tokenyard_autoscaler.observed import Host, ModelObservation, Observed, Pod, Scaling
from tokenyard_autoscaler.sharing.groups import arrange, closing
from tokenyard_autoscaler.sharing.homes import GroupMember, member_of
from tokenyard_autoscaler.state import ModelState, Saved
from tokenyard_core.offerings import Offering, Shape

Result = tuple[dict[str, Decision], dict[str, ModelState]]
Step = Callable[[Observed, Mapping[str, ModelState], float], Result]

_ASK_AGAIN_S = 60.0


def with_hosts(
    step: Step, observed: Observed, state: Mapping[str, ModelState], now: float
) -> Result:
    """`step` decides on replicas, and knows nothing of sharing."""
    groups = {name: (it, arrange(it, now)) for name, it in _groups(observed, state, now).items()}
    parts = {name: part for it in groups.values() for name, part in _own_parts(*it, now)}
    claims = [claim for name, it in groups.items() for claim in _claims(name, *it)]
    models = [parts.get(each.name, each) for each in observed.models]
    everyone = [*(model for model, _ in claims), *filter(None, models)]
    # The earlier wins a tie, and a host that runs carries many models.
    everyone.sort(key=lambda it: (not it.standing.is_pinned, _is_host(it) and not it.placed))
    known = {**state, **{model.name: memory for model, memory in claims}}
    answers, stepped = step(replace(observed, models=everyone), known, now)

    decisions, states = {}, {}
    for group, (before, wished) in groups.items():
        granted = [_granted(*pair, answers, now) for pair in zip(before, wished, strict=True)]
        for each, wish in zip(granted, wished, strict=True):
            name, place = each.model.name, wish.lodging.place
            host = _key(group, place.host if place else "")
            decisions[name] = _decision(each, granted, answers, answers.get(host))
            states[name] = _next_state(each, stepped.get(name), stepped.get(host), now)
    for model in observed.models:
        if not model.sharing:
            decisions[model.name] = answers[model.name]
            states[model.name] = stepped[model.name]
    return decisions, states


def _groups(
    observed: Observed, state: Mapping[str, ModelState], now: float
) -> dict[str, list[GroupMember]]:
    pools = {pool.name: pool for pool in observed.pools}
    hosts: dict[str, dict[str, Host]] = defaultdict(dict)
    for host in observed.hosts:
        hosts[host.group][host.name] = host
    groups: dict[str, list[GroupMember]] = defaultdict(list)
    for model in observed.models:
        if sharing := model.sharing:
            known = state.get(model.name) or ModelState()
            groups[sharing.group].append(member_of(model, known, pools, hosts[sharing.group], now))
    return groups


def _key(group: str, host: str) -> str:
    return f"\0{group}\0{host}"


def _is_host(model: ModelObservation) -> bool:
    return model.name.startswith("\0")


def _held(member: GroupMember) -> list[Place]:
    """The place that it is moving to, if any, and those that serve until then."""
    place = member.lodging.place
    if member.is_at_home or member.lodging.home == "none":
        return [place] if place else []
    old = (it for it in member.serving if not (place and it.host == place.host))
    return [*filter(None, [place]), *(replace(each, is_leaving=True) for each in old)]


def _claims(
    group: str, before: Sequence[GroupMember], wished: Sequence[GroupMember]
) -> Iterator[tuple[ModelObservation, ModelState]]:
    hosts, pools = wished[0].hosts, wished[0].demand.pools
    guests: dict[tuple[str, str], list[GroupMember]] = {(n, it.pool): [] for n, it in hosts.items()}
    for each in wished:
        for place in _held(each):
            guests.setdefault((place.host, place.pool), []).append(each)
    promised = {each.lodging.place.host for each in before if each.lodging.place}
    for (name, pool), hosted in guests.items():
        if pool not in pools:
            continue
        offering, host = Offering(pool, Shape(), pools[pool].price_per_hour), hosts.get(name)
        highest = max(hosted or wished, key=lambda each: each.model.standing.priority)
        model = ModelObservation(
            _key(group, name),
            Scaling("fixed", replicas=int(bool(hosted))),
            offerings=[offering],
            revisions={offering.name: group},
            standing=replace(highest.model.standing, is_admitted=True),
        )
        if host and host.is_terminating:
            model = replace(model, draining_gpus={pool: 1})
        elif host:
            ready_at = host.created_at if host.serving else None
            pod = Pod(name, offering.name, host.created_at, ready_at, host.unschedulable)
            model = replace(model, placed={offering.name: 1}, pods=[pod])
        failed = next(filter(None, (each.lodging.failed_start for each in hosted)), None)
        planned = {offering.name: 1} if name in promised else None
        yield model, ModelState(Saved(planned, failed_start=failed))


def _own_parts(
    before: Sequence[GroupMember], wished: Sequence[GroupMember], now: float
) -> Iterator[tuple[str, ModelObservation | None]]:
    """What each asks for by way of replicas. None if it has none, and wants none.

    In a full pool, no host can start before a replica stops. One does so for a model that has
    nothing at all, and its requests wait for the host.
    """
    refused = [it for it in before if it.lodging.home == "host" and it.lodging.place is None]
    refused = [it for it in refused if any(at > now for at in it.usage.closed_until.values())]
    has_nothing = any(not (each.serving or each.model.ready) for each in refused)
    is_freeing = any(each.model.draining_gpus for each in refused)
    holders = [each.model.name for each in refused if each.model.ready]
    giving_up = holders[-1:] if has_nothing and not is_freeing else []
    for each in wished:
        model, home = each.model, each.lodging.home
        is_moving_in = home == "host" and not each.is_at_home and model.name not in giving_up
        if home == "own" and not each.serving:
            yield model.name, model
        elif home == "own" or (is_moving_in and model.ready):
            yield model.name, replace(model, scaling=replace(model.scaling, min_replicas=1))
        elif model.pods or model.draining_gpus or any(model.placed.values()):
            yield model.name, replace(model, scaling=Scaling("fixed", replicas=0))
        else:
            yield model.name, None


def _granted(
    before: GroupMember, wish: GroupMember, answers: Mapping[str, Decision], now: float
) -> GroupMember:
    """A model whose new host is refused stays where it was."""
    assert wish.model.sharing
    group, place, old = wish.model.sharing.group, wish.lodging.place, before.lodging.place
    if place is None or _is_given(answers.get(_key(group, place.host))):
        return wish
    may_stay = old and old != place and _is_given(answers.get(_key(group, old.host)))
    lodging = before.lodging if may_stay else structs.replace(wish.lodging, place=None)
    if not may_stay and old is None and before.lodging.home == "host":
        lodging = before.lodging
    return closing(replace(wish, lodging=lodging), place.pool, now + _ASK_AGAIN_S)


def _is_given(host: Decision | None) -> bool:
    return host is not None and bool(host.replicas or host.contention.awaits)


def _decision(
    member: GroupMember,
    group: Sequence[GroupMember],
    answers: Mapping[str, Decision],
    wished_host: Decision | None,
) -> Decision:
    assert member.model.sharing
    lodging, own = member.lodging, answers.get(member.model.name)
    places = [
        each
        for each in _held(member)
        if (host := answers.get(_key(member.model.sharing.group, each.host))) and host.replicas
    ]
    if own and lodging.home == "own":
        seen = f"{lodging.why} {own.explanation.seen}".strip()
        return replace(own, explanation=replace(own.explanation, seen=seen), places=places)
    offerings = member.demand.offerings
    decision = Decision(
        own.replicas if own else {},
        _explanation(member, group),
        own.drain if own else (),
        own.shares if own else {},
        longest_context_tokens=max((each.context_tokens or 0 for each in offerings), default=0),
        places=places,
    )
    if lodging.home == "none" or wished_host is None:
        return decision
    if lodging.place is None and not (places or decision.replicas):
        shortfall = (
            "No shared GPU has the memory for it, and the limits leave no GPU for another. "
            "Raise maxGPUs or hostMemoryPerGPU, or add a pool."
        )
        explanation = replace(decision.explanation, limit=wished_host.explanation.limit)
        decision = replace(decision, explanation=explanation, shortfall=shortfall)
    is_relevant = _is_given(wished_host) or decision.shortfall
    return replace(decision, contention=wished_host.contention if is_relevant else Contention())


def _explanation(member: GroupMember, group: Sequence[GroupMember]) -> Explanation:
    lodging = member.lodging
    if lodging.home == "none":
        return Explanation("Asleep", lodging.why, "no replicas", 0.0)
    if (place := lodging.place) is None:
        return Explanation("Shared", f"{lodging.why} No GPU is free for a host.", "to wait")
    guests = sum(
        it.lodging.place is not None and it.lodging.place.host == place.host for it in group
    )
    company = {1: "no other Model yet", 2: "1 other Model"}.get(
        guests, f"{guests - 1} other Models"
    )
    chosen = f"{place.memory_share:.0%} of the GPU of {place.host}, shared with {company},"
    price = member.demand.pools[place.pool].price_per_hour
    if price is None:
        return Explanation("Shared", lodging.why, chosen.rstrip(","))
    return Explanation("Shared", lodging.why, chosen, price / guests)


def _next_state(
    member: GroupMember, stepped: ModelState | None, host: ModelState | None, now: float
) -> ModelState:
    state = stepped or member.state
    lodging = structs.replace(
        member.lodging, failed_start=host.saved.failed_start if host else None
    )
    saved = structs.replace(state.saved, lodging=lodging)
    if stepped is None:
        saved = structs.replace(saved, planned={}, shares={}, explanation=None, shortfall=None)
        state = replace(state, traffic=state.traffic.after(member.model.demand, now))
    return replace(state, saved=saved, usage=member.usage, stepped_at=now)
