"""Whom a host wakes, and whom it puts to sleep. The supervisor and the simulator both ask this.

1. Engines are awake together while their memory fits, and one sleeps only to make room.
2. Those with waiting requests go in the order of their deadlines. Memory that is being freed for
   one is not given to a later one, and no deadline counts as more than `PATIENCE_S` away, so none
   starves.
3. Idle engines make room first, the longest unused first. A busy one is drained: it gets no new
   request, and sleeps when its last has ended.
4. An engine keeps its turn for twice what a sleep and a wake cost it, so that swaps take at most a
   third of the time. Only an idle one gives it up early, and only if that saves a deadline.
5. A start holds memory for long, so one that no request waits for comes last. It displaces only
   idle engines, until it has been put off for `START_PATIENCE_S`. So does a wake for requests
   that have no deadline, which are flex or batch work, for `PATIENCE_S`.
6. Such starts run together only if that shuts out no engine that could be awake beside each alone.

This module is copied into engines' images, so it imports only the standard library and `host`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from tokenyard_core.wire.host import State

PATIENCE_S = 30.0
START_PATIENCE_S = 120.0
_TURN_IN_SWAPS = 2.0
_SHORTEST_TURN_S = 1.0
_SPARE_S = 1.0
"""Of a deadline, left for the request's own prefill."""
_ROUNDING = 1e-6


@dataclass(frozen=True, slots=True)
class Guest:
    """One engine on the host. Times are seconds on the clock that gives `now`."""

    name: str
    state: State
    since: float
    """When it entered that state."""
    memory_share: float
    """Of the GPU, from the start of its wake to the end of its sleep."""
    wake_s: float = 1.0
    """A sleep takes as long."""
    is_kept_started: bool = True
    open: int = 0
    """Requests that it has, or is about to be sent."""
    waiting: int = 0
    """Requests that wait for it to wake."""
    waiting_since: float = inf
    """Since when there have been any."""
    deadline: float = inf
    """The earliest of theirs."""
    used_at: float = -inf
    asleep_share: float = 0.0
    """The part of `memory_share` that it keeps while it sleeps."""

    @property
    def is_busy(self) -> bool:
        return bool(self.open or self.waiting)

    @property
    def turn_ends_at(self) -> float:
        return self.since + max(_TURN_IN_SWAPS * 2 * self.wake_s, _SHORTEST_TURN_S)


@dataclass(frozen=True, slots=True)
class Turns:
    wake: tuple[str, ...] = ()
    """To wake, or to start if cold. Their memory is free now."""
    drain: tuple[str, ...] = ()
    """To drain, and then put to sleep."""


def turns(guests: Sequence[Guest], now: float) -> Turns:
    """Call it whenever anything changes, and every so often while a request waits."""
    guests = _beyond_sleep(guests)
    awake = [each for each in guests if each.state in ("awake", "waking")]
    starting = _held([each for each in guests if each.state == "starting"])
    soon = 1 + _ROUNDING - _held(awake) - starting
    free = soon - _held([each for each in guests if each.state == "draining"])
    wake, drain = list[str](), list[str]()
    for guest in sorted(filter(_is_wanted, guests), key=lambda it: (_due(it, now), it.name)):
        if not guest.waiting and _shuts_out(guests, starting, guest.memory_share):
            continue
        is_pressing = bool(guest.waiting and guest.deadline < inf) or _due(guest, now) <= now
        able = awake if is_pressing else [each for each in awake if not each.is_busy]
        victims = _victims(guest.memory_share - soon, able, now)
        if victims is None:
            if wake and is_pressing:
                break  # It is asked again once those are waking.
            continue  # A start is in its way, and others may use the time.
        if all(_yields(each, guest, victims, now) for each in victims):
            drain += [each.name for each in victims]
        elif not is_pressing:
            continue
        awake = [each for each in awake if each not in victims]
        if guest.memory_share <= free and not victims:
            wake.append(guest.name)
            free -= guest.memory_share
        starting += guest.memory_share * (guest.state == "cold")
        soon += _held(victims) - guest.memory_share
        free = min(free, soon)
    return Turns(tuple(wake), tuple(drain))


def ready_in_s(guest: Guest, guests: Sequence[Guest], now: float) -> float:
    """For a sleeping guest, the least that a request would wait. Drains add to it."""
    guest, *guests = _beyond_sleep([guest, *(it for it in guests if it.name != guest.name)])
    awake = [each for each in guests if each.state in ("awake", "waking", "draining")]
    victims = _victims(guest.memory_share + _held(awake) - 1 - _ROUNDING, awake, now) or []
    sleep_s = max((it.wake_s for it in victims), default=0.0)
    last_chance = guest.deadline - guest.wake_s - sleep_s

    def yields_at(victim: Guest) -> float:
        if victim.state == "draining":
            return now
        if victim.state == "waking":
            return victim.turn_ends_at + victim.wake_s
        earliest = max(victim.since + _SHORTEST_TURN_S, last_chance - _SPARE_S, now)
        is_early = not victim.is_busy and earliest <= last_chance
        return min(victim.turn_ends_at, earliest) if is_early else victim.turn_ends_at

    return max([now, *map(yields_at, victims)]) - now + sleep_s + guest.wake_s


def _beyond_sleep(guests: Sequence[Guest]) -> list[Guest]:
    """With shares of what is left once all are asleep. Each can at least be awake alone."""
    room = max(1 - sum(each.asleep_share for each in guests), _ROUNDING)
    return [
        replace(each, memory_share=min((each.memory_share - each.asleep_share) / room, 1.0))
        for each in guests
    ]


def _held(guests: Sequence[Guest]) -> float:
    return sum(each.memory_share for each in guests)


def _is_wanted(guest: Guest) -> bool:
    if guest.state == "cold":
        return bool(guest.waiting) or guest.is_kept_started
    return guest.state == "asleep" and bool(guest.waiting)


def _shuts_out(guests: Sequence[Guest], starting: float, share: float) -> bool:
    started = (it for it in guests if it.state not in ("cold", "starting", "failed"))
    rooms = (1 + _ROUNDING - each.memory_share for each in started)
    return any(max(starting, share) <= room < starting + share for room in rooms)


def _due(guest: Guest, now: float) -> float:
    if not guest.waiting:
        due = guest.since + START_PATIENCE_S
        return due if due <= now else inf
    # Requests that came while it drained count from its sleep, or it could keep its place for ever.
    waits_since = max(min(guest.waiting_since, now), guest.since)
    return min(max(guest.deadline, guest.since), waits_since + PATIENCE_S)


def _victims(lacking: float, awake: Sequence[Guest], now: float) -> list[Guest] | None:
    """Those that it costs least to lose, with none to spare. None if all would not be enough."""

    def worth(guest: Guest) -> tuple[bool, bool, bool, float]:
        has_turn = guest.is_busy and now < guest.turn_ends_at
        last = guest.since if guest.is_busy else max(guest.used_at, guest.since)
        return guest.state == "waking", guest.is_busy, has_turn, last

    chosen: list[Guest] = []
    for each in sorted(awake, key=worth):
        if _held(chosen) < lacking:
            chosen.append(each)
    if _held(chosen) < lacking:
        return None
    for each in chosen[::-1]:
        if _held(chosen) - each.memory_share >= lacking:
            chosen.remove(each)
    return chosen


def _yields(victim: Guest, guest: Guest, victims: Sequence[Guest], now: float) -> bool:
    if victim.state != "awake":
        return False
    if now >= victim.turn_ends_at:
        return True
    if victim.is_busy or now < victim.since + _SHORTEST_TURN_S:
        return False
    last_chance = guest.deadline - guest.wake_s - max(each.wake_s for each in victims)
    return guest.state == "asleep" and last_chance - _SPARE_S <= now <= last_chance
