"""Which engines each shared GPU runs, from the places that `step` gives. Pure."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenyard.laptop.desired_state import DesiredState, ReplicaTemplate
from tokenyard.laptop.sizing import as_simulated
from tokenyard_autoscaler import Decision, Host, Place
from tokenyard_core.offerings.launches import on_host


class HostKey(NamedTuple):
    group: str
    name: str
    pool: str


@dataclass(frozen=True, slots=True)
class DesiredGuest:
    """One Model's engine on a host. Another value is another process."""

    host: HostKey
    template: ReplicaTemplate
    memory_share: float
    asleep_share: float
    wake_s: float
    context_tokens: int | None


class GuestState(NamedTuple):
    has_served: bool
    is_failing: bool


def observed_hosts(running: Mapping[DesiredGuest, GuestState]) -> list[Host]:
    by_host: defaultdict[HostKey, list[DesiredGuest]] = defaultdict(list)
    for guest in running:
        by_host[guest.host].append(guest)
    return [
        Host(
            *key,
            guests={each.template.model: each.memory_share for each in guests},
            serving={each.template.model for each in guests if running[each].has_served},
            failing={each.template.model for each in guests if running[each].is_failing},
        )
        for key, guests in by_host.items()
    ]


def plan_guests(
    desired: DesiredState,
    decisions: Mapping[str, Decision],
    running: Mapping[DesiredGuest, GuestState],
    served_by_replicas: Collection[str],
) -> Sequence[DesiredGuest]:
    """All that should run. After an edit, an engine stays until its successor serves."""
    wanted = [
        _guest(desired, name, place)
        for name, decision in decisions.items()
        for place in decision.places
    ]
    serving = [each for each, state in running.items() if state.has_served]
    awaited = {desired.roles[name].demand_name for name, it in decisions.items() if it.replicas}
    awaited |= {each.template.demand_name for each in wanted}
    awaited -= {*served_by_replicas, *(it.template.demand_name for it in serving if it in wanted)}
    return wanted + [each for each in serving if each.template.demand_name in awaited]


def _guest(desired: DesiredState, name: str, place: Place) -> DesiredGuest:
    sharing, template = desired.sharing[name], desired.guest_templates[name, place.pool]
    footprint = sharing.footprints[place.pool]
    launch = on_host(template.launch, footprint, place.memory_share)
    room = footprint.room(place.memory_share)
    if template.engine.is_simulated and room:
        part = replace(
            footprint.offering, kv_tokens=room.tokens, context_tokens=room.context_tokens
        )
        launch = as_simulated(launch, desired.facts.get(name), part)
    return DesiredGuest(
        HostKey(sharing.group, place.host, place.pool),
        replace(template, launch=launch),
        place.memory_share,
        footprint.asleep_share,
        footprint.wake_s,
        launch.context_tokens or (room.context_tokens if room else None),
    )
