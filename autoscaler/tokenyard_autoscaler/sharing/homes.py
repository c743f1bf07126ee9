"""Whether a model that may share GPUs should do so now.

It gets replicas of its own when it has needed `BUSY` of a GPU for a while, and goes back when it
has needed under `QUIET` for much longer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from msgspec import structs

from tokenyard_autoscaler.decision import Place
from tokenyard_autoscaler.observed import Host, ModelObservation, Pool
from tokenyard_autoscaler.policies.traffic import TrafficHistory
from tokenyard_autoscaler.sharing.demand import GpuDemand, doubled_to
from tokenyard_autoscaler.sharing.misses import REMEDY_S, ROOM, MissTally, Remedy
from tokenyard_autoscaler.sharing.usage import Home, Lodging, ModelActivity
from tokenyard_autoscaler.state import ModelState
from tokenyard_core.durations import DAY_S

BUSY, QUIET = 0.7, 0.35
BUSY_FOR_S, QUIET_FOR_S = 30.0, 600.0
_RETRY_FAILED_S = 3600.0
_LONGEST_START_S = 1800.0
_CONTEXT_MEMORY_DAYS = 3


@dataclass(frozen=True)
class GroupMember:
    """One model of a group, as one step sees it."""

    model: ModelObservation
    state: ModelState
    usage: ModelActivity
    lodging: Lodging
    demand: GpuDemand
    hosts: Mapping[str, Host]
    """Its group's."""
    serving: Sequence[Place]
    """Where its engine has started."""
    needs_room: bool = False
    """This step has found that it must leave its host."""

    @property
    def traffic(self) -> TrafficHistory:
        return self.state.traffic

    @property
    def is_at_home(self) -> bool:
        if self.lodging.home == "own":
            return bool(self.model.ready)
        place = self.lodging.place
        return place is not None and any(each.host == place.host for each in self.serving)

    def going(self, home: Home, why: str, now: float) -> "GroupMember":
        lodging = structs.replace(self.lodging, home=home, why=why, place=None, moved_at=now)
        usage = replace(self.usage, busy_since=inf, quiet_since=inf, tally=MissTally())
        return replace(self, lodging=lodging, usage=usage)


def member_of(
    model: ModelObservation,
    state: ModelState,
    pools: Mapping[str, Pool],
    hosts: Mapping[str, Host],
    now: float,
) -> GroupMember:
    """With what has been seen since the last step."""
    lodging = state.saved.lodging or _adopted(model, hosts, now)
    usage = state.usage or ModelActivity.inherited(lodging)
    serving = [
        Place(host.name, host.pool, host.guests[model.name])
        for host in hosts.values()
        if model.name in host.serving and model.name in host.guests and not host.is_terminating
    ]
    opened, traffic = model.open_requests, state.traffic
    can_serve = bool(serving or model.ready)
    if _is_disturbed(model, lodging, hosts):
        usage = replace(usage, disturbed_at=now)
    if lodging.remedy and now >= lodging.remedy_until:
        lodging = structs.replace(lodging, remedy=None, remedy_until=0.0)
    if can_serve and traffic.heard:
        usage = usage.judged(*traffic.just_judged, now)
        usage = usage.after(opened, traffic.just_offered, now)
    is_starting = not can_serve and now - lodging.moved_at < _LONGEST_START_S
    is_called = opened or traffic.just_offered
    if is_called or is_starting or traffic.whole_since == inf or usage.active_at is None:
        usage = replace(usage, active_at=now)
    lodging = usage.noted_in(_with_context(lodging, model, now))
    tokens, tolerance = lodging.context_tokens, ROOM if lodging.remedy == "room" else 1.0
    demand = GpuDemand(model, pools, usage, traffic, tokens, state.saved.speeds, tolerance)
    return GroupMember(model, state, usage, lodging, demand, hosts, serving)


def _is_disturbed(model: ModelObservation, lodging: Lodging, hosts: Mapping[str, Host]) -> bool:
    if lodging.home == "own":
        return not model.ready
    host = hosts.get(lodging.place.host) if lodging.place else None
    return host is None or bool({model.name, *host.guests} - {*host.serving, *host.failing})


def _with_context(lodging: Lodging, model: ModelObservation, now: float) -> Lodging:
    """Rounded up, so that a growing conversation is not a write for every turn."""
    day = int(now // DAY_S)
    tokens = max((report.context_tokens for report in model.reports), default=0)
    is_forgotten = lodging.context_tokens and day - lodging.context_day > _CONTEXT_MEMORY_DAYS
    if tokens > lodging.context_tokens or is_forgotten:
        limits = [each.context_tokens or inf for each in model.offerings]
        kept = min([doubled_to(tokens), *(each for each in limits if each >= tokens)])
        return structs.replace(lodging, context_tokens=int(kept), context_day=day)
    if 2 * tokens > lodging.context_tokens and day != lodging.context_day:
        return structs.replace(lodging, context_day=day)
    return lodging


def _adopted(model: ModelObservation, hosts: Mapping[str, Host], now: float) -> Lodging:
    """With nothing saved, it stays where it is found."""
    if any(model.placed.values()):
        return Lodging("own", "It has replicas of its own, until it is quiet.", moved_at=now)
    for host in sorted(hosts.values(), key=lambda host: model.name not in host.serving):
        if model.name in host.guests and not host.is_terminating:
            place = Place(host.name, host.pool, host.guests[model.name])
            return Lodging("host", "It was found on a shared GPU.", place, now)
    return Lodging("host", "It is new, and taken to be quiet.", moved_at=now)


def woken(member: GroupMember, now: float) -> GroupMember:
    """Asked at every step, since a request waits for the answer."""
    is_called = member.model.open_requests or member.traffic.just_offered
    if member.lodging.home == "none" and (is_called or member.model.scaling.min_replicas):
        return member.going("host", "It is wanted again.", now)
    return member


def rehomed(member: GroupMember, now: float) -> GroupMember:
    lodging, scaling = member.lodging, member.model.scaling
    if lodging.home == "none":
        return member
    if why := member.demand.why_it_cannot_share:
        is_known = lodging.home == "own" and lodging.why == why
        return member if is_known else member.going("own", why, now)
    host = member.hosts.get(lodging.place.host) if lodging.place else None
    if host and member.model.name in host.failing:
        member = member.going("own", "Its engine kept failing on a shared GPU.", now)
        return replace(member, usage=replace(member.usage, quiet_since=now + _RETRY_FAILED_S))
    rate_per_s = member.traffic.rate_per_s(BUSY_FOR_S) if member.traffic.has_rate else 0.0
    needed, usage = member.demand.gpus_needed(rate_per_s, lodging.place), member.usage
    is_quiet = needed < QUIET and member.traffic.whole_since < inf
    usage = replace(
        usage,
        busy_since=min(usage.busy_since, now) if needed > BUSY else inf,
        quiet_since=(now if usage.quiet_since == inf else usage.quiet_since) if is_quiet else inf,
    )
    member = replace(member, usage=usage)
    if not scaling.min_replicas and now - (usage.active_at or 0) >= max(scaling.idle_s, 1e-9):
        return member.going("none", f"No request for {scaling.idle_s:g} s.", now)
    if lodging.remedy != "nothing" and usage.tally.falls_short_of(member.model.targets.attainment):
        return _remedied(member, host, now)
    if lodging.remedy == "replicas":
        why = "It has lately missed its SLO on a shared GPU."
        return member if lodging.home == "own" else member.going("own", why, now)
    if lodging.home == "host" and now - usage.busy_since >= BUSY_FOR_S:
        why = f"It left its shared GPU, since its requests needed {needed:.0%} of one."
        return member.going("own", why, now)
    if lodging.home == "own" and now - usage.quiet_since >= QUIET_FOR_S:
        why = f"It has needed under {QUIET:.0%} of a GPU for {QUIET_FOR_S / 60:g} minutes."
        return member.going("host", why, now)
    return member


def _remedied(member: GroupMember, host: Host | None, now: float) -> GroupMember:
    lodging, in_time = member.lodging, member.usage.tally.in_time

    def given(remedy: Remedy) -> GroupMember:
        return replace(
            member, lodging=structs.replace(lodging, remedy=remedy, remedy_until=now + REMEDY_S)
        )

    member = replace(member, usage=replace(member.usage, tally=MissTally()))
    if host is None:
        # Replicas that it has for its load miss for other reasons, such as a slow scale-up.
        return given("nothing") if lodging.remedy == "replicas" else member
    why = f"On {host.name}, only {in_time:.0%} of its requests met its SLO."
    if lodging.remedy or len(host.guests) == 1:
        return given("replicas").going("own", why, now)
    lodging = structs.replace(lodging, why=why)
    demand = replace(member.demand, tolerance=ROOM)
    return replace(given("room"), demand=demand, needs_room=True)
