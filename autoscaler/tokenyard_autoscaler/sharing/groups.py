"""Where one group's models would like to be, before anyone else's claim on GPUs is heard."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from tokenyard_autoscaler.decision import Place
from tokenyard_autoscaler.observed import Host, Pool
from tokenyard_autoscaler.pods import RETRY_POOL_AFTER_S
from tokenyard_autoscaler.sharing import homes
from tokenyard_autoscaler.sharing.homes import GroupMember
from tokenyard_autoscaler.sharing.misses import MissTally
from tokenyard_autoscaler.sharing.packing import HostPool, Layout, Occupancy, Packer, places_in
from tokenyard_core.offerings.footprints import Footprint

REVIEW_EVERY_S = 30.0
SETTLE_S = 900.0
"""After a move, a model is not moved again to save a host for this long."""
_RELIEF_SETTLE_S = 120.0
_SCHEDULING_GRACE_S = 15.0
_UNPRICED = 1e7
_HOST_MEMORY_IN_GPUS = 2.0
_USUAL_HOST_BYTES = 32 * 2**30


def host_bytes(pool: Pool, footprint: Footprint) -> float:
    """The host memory that one host's guests may take together."""
    gpu = footprint.offering.gpu
    guess = _HOST_MEMORY_IN_GPUS * gpu.memory_gib * 2**30 if gpu else _USUAL_HOST_BYTES
    return pool.host_bytes or guess


def host_pool(pool: Pool, footprint: Footprint) -> HostPool:
    price = _UNPRICED if pool.price_per_hour is None else max(pool.price_per_hour, 1e-9)
    return HostPool(price, host_bytes(pool, footprint))


def arrange(members: Sequence[GroupMember], now: float) -> list[GroupMember]:
    """Each with the home and the place that it should have."""
    members = _with_fresh_tallies([_evicted(homes.woken(each, now), now) for each in members])
    if not any(_is_due(each, now) for each in members):
        return members
    members = [_outgrown(homes.rehomed(each, now), now) for each in members]
    hosted = {each.model.name: each for each in members if each.lodging.home == "host"}
    packer = Packer(
        _host_pools(members, now), {name: it.demand.choices for name, it in hosted.items()}
    )

    def settled(for_s: float) -> set[str]:
        return {
            name
            for name, each in hosted.items()
            if each.is_at_home and now - each.lodging.moved_at >= for_s and each.traffic.heard
        }

    unplaced = [name for name, each in hosted.items() if each.lodging.place is None]
    seated = packer.seat(_layout(members), unplaced)
    cramped = [name for name, it in hosted.items() if it.needs_room and name not in unplaced]
    rehoused = packer.rehouse(seated, cramped)
    relieved = packer.relieve(rehoused, settled(_RELIEF_SETTLE_S).difference(cramped))
    is_heard = all(each.traffic.whole_since <= now - SETTLE_S for each in hosted.values())
    is_still = is_heard and relieved == seated and not (unplaced or cramped)
    spared = {name for name, each in hosted.items() if each.lodging.remedy == "room"}
    final = packer.consolidate(relieved, settled(SETTLE_S), spared) if is_still else relieved
    places, moved = places_in(final), []
    for each in members:
        old, new, why = each.lodging.place, places.get(each.model.name), each.lodging.why
        if old and new and old != new and not each.needs_room:
            why = f"On {old.host}, too many requests would have waited for a neighbour."
            why = f"Leaving {old.host} makes the group's GPUs cheaper." if is_still else why
        lodging = structs.replace(each.lodging, place=new, why=why, moved_at=now)
        usage = replace(each.usage, tally=MissTally())
        moved.append(each if old == new else replace(each, lodging=lodging, usage=usage))
    return moved


def closing(member: GroupMember, pool: str, until: float) -> GroupMember:
    closed = {**member.usage.closed_until, pool: until}
    return replace(member, usage=replace(member.usage, closed_until=closed))


def _with_fresh_tallies(members: Sequence[GroupMember]) -> list[GroupMember]:
    """Misses beside a neighbour that is leaving say nothing of the host without it."""
    left = {old.host for each in members for old in _left_behind(each, each.lodging.place)}
    return [
        replace(each, usage=replace(each.usage, tally=MissTally()))
        if each.lodging.place and each.lodging.place.host in left
        else each
        for each in members
    ]


def _is_due(member: GroupMember, now: float) -> bool:
    at, lodging = member.state.stepped_at, member.lodging
    is_unplaced = lodging.home == "host" and lodging.place is None
    saved = member.state.saved.lodging
    if is_unplaced or at is None or not saved or lodging.context_tokens > saved.context_tokens:
        return True
    return at // REVIEW_EVERY_S != now // REVIEW_EVERY_S


def _evicted(member: GroupMember, now: float) -> GroupMember:
    """Without its place, if that is gone or going."""
    if (place := member.lodging.place) is None:
        return member
    if place.pool not in member.demand.footprints:
        return member.going("host", f"It may no longer run in {place.pool}.", now)
    if (host := member.hosts.get(place.host)) is None:
        return member
    if host.is_leaving or host.is_terminating:
        return member.going("host", f"{host.name} is leaving its node.", now)
    # One that serves elsewhere can wait for a node autoscaler.
    can_wait = member.serving or member.model.ready
    patience_s = member.model.scaling.pending_s if can_wait else _SCHEDULING_GRACE_S
    is_new = member.usage.closed_until.get(host.pool, 0.0) <= now
    if host.unschedulable and is_new and now - host.created_at >= patience_s:
        member = closing(member, host.pool, now + RETRY_POOL_AFTER_S)
        old = next((it for it in member.serving if _is_usable(member.hosts[it.host])), None)
        member = member.going("host", f"{host.pool} could not start another host.", now)
        return replace(member, lodging=structs.replace(member.lodging, place=old))
    return member


def _outgrown(member: GroupMember, now: float) -> GroupMember:
    """If nothing larger can be had, it serves on where it is."""
    place = member.lodging.place
    if place and member.demand.has_outgrown(place):
        why = f"Its requests need a larger KV cache than it had on {place.host}."
        return member.going("host", why, now)
    return member


def _is_usable(host: Host) -> bool:
    return not (host.unschedulable or host.is_leaving or host.is_terminating)


def _host_pools(members: Sequence[GroupMember], now: float) -> dict[str, HostPool]:
    closed = {pool for it in members for pool, at in it.usage.closed_until.items() if at > now}
    return {
        name: replace(host_pool(pool, footprint), is_open=name not in closed)
        for each in members
        for name, footprint in each.demand.footprints.items()
        if (pool := each.demand.pools.get(name))
    }


def _layout(members: Sequence[GroupMember]) -> Layout:
    layout = {
        name: Occupancy(
            host.pool,
            takes_guests=_is_usable(host),
            is_pending=host.unschedulable and not (host.is_leaving or host.is_terminating),
        )
        for name, host in members[0].hosts.items()
    }
    for each in members:
        name, place = each.model.name, each.lodging.place
        if place:
            host = layout.get(place.host) or Occupancy(place.pool)
            layout[place.host] = host.with_guest(
                name, each.demand.as_guest(place.pool, place.memory_share)
            )
        for old in _left_behind(each, place):
            guest = each.demand.as_guest(old.pool, old.memory_share)
            leaving = {**layout[old.host].leaving, name: guest}
            layout[old.host] = replace(layout[old.host], leaving=leaving)
    return layout


def _left_behind(member: GroupMember, place: Place | None) -> list[Place]:
    return [
        each
        for each in member.serving
        if each.pool in member.demand.footprints and not (place and each.host == place.host)
    ]
