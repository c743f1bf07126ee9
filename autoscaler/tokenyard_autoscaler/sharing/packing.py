"""Which host each guest of one group lives on.

A move costs an engine's start, so guests stay where they are unless one of these holds:

1. A guest has no place. It joins the host that it crowds least, if that stays under `ROOMY`, and
   else a new host in the pool that does most for its price. Where no new host can be had, any
   with the memory will do.
2. A host is over `CROWDED`. Those whose leaving helps most move out, if they have somewhere to go.
   So does a guest that has been seen to miss its SLO.
3. A host's guests, or two hosts', could all live under `ROOMY` for less.

The gap between the two bounds is what keeps steady load from causing moves.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, pairwise

from tokenyard_autoscaler.decision import Place
from tokenyard_autoscaler.sharing.crowding import GuestLoad, crowding, has_memory

ROOMY, CROWDED = 0.6, 1.5


@dataclass(frozen=True, slots=True)
class HostPool:
    """A pool, as a place for hosts."""

    price: float
    host_bytes: float
    is_open: bool = True
    """A new host may well be had there."""


@dataclass(frozen=True)
class Occupancy:
    """Who is on one host."""

    pool: str
    guests: Mapping[str, GuestLoad] = field(default_factory=dict)
    leaving: Mapping[str, GuestLoad] = field(default_factory=dict)
    """They still take memory, and none of them may come back."""
    takes_guests: bool = True
    is_pending: bool = False
    """It waits for a node."""

    def with_guest(self, name: str, guest: GuestLoad) -> "Occupancy":
        return replace(self, guests={**self.guests, name: guest})

    def without(self, *names: str) -> "Occupancy":
        gone = {name: self.guests[name] for name in names}
        staying = {name: it for name, it in self.guests.items() if name not in gone}
        return replace(self, guests=staying, leaving={**self.leaving, **gone})

    @cached_property
    def crowding(self) -> float:
        return crowding(list(self.guests.values()))


Layout = dict[str, Occupancy]
"""By host. One without guests only keeps its name from being used again."""


@dataclass(frozen=True, slots=True)
class Packer:
    host_pools: Mapping[str, HostPool]
    choices: Mapping[str, Mapping[str, GuestLoad]]
    """For each model, what it would be in each pool that it may move to."""

    def seat(self, layout: Layout, names: Collection[str]) -> Layout:
        """Places them all. The last resort is a host that may never run."""
        layout, left = self._seat_well(layout, names)
        for name in left:
            if host := self._best_host(layout, name, None) or self._pending_host(layout, name):
                layout = self._joined(layout, host, name)
            else:
                pool = min(self.choices[name], key=lambda pool: self.host_pools[pool].price)
                layout = self._joined(*_with_new_host(layout, pool), name)
        return layout

    def rehouse(self, layout: Layout, names: Collection[str]) -> Layout:
        """Each leaves its host, if it has somewhere to go."""
        for name in names:
            host = next(host for host, each in layout.items() if name in each.guests)
            moved, left = self._seat_well({**layout, host: layout[host].without(name)}, [name])
            layout = layout if left else moved
        return layout

    def relieve(self, layout: Layout, movable: Collection[str]) -> Layout:
        for host in list(layout):
            trial, moving = layout[host], []
            if trial.crowding <= CROWDED:
                continue
            while trial.crowding > ROOMY and (able := [n for n in trial.guests if n in movable]):
                moving.append(min((trial.without(name).crowding, name) for name in able)[1])
                trial = trial.without(moving[-1])
            moved, left = self._seat_well({**layout, host: trial}, moving)
            layout = {**moved, host: layout[host].without(*(n for n in moving if n not in left))}
        return layout

    def consolidate(
        self, layout: Layout, movable: Collection[str], spared: Set[str] = frozenset()
    ) -> Layout:
        """The hosts of the `spared` stay as they are, since predictions have failed for those."""
        movable = set(movable) - spared
        layout = {
            host: each if spared.isdisjoint(each.guests) else replace(each, takes_guests=False)
            for host, each in layout.items()
        }
        able = [n for n, it in layout.items() if it.guests and set(it.guests).issubset(movable)]
        able.sort(key=lambda host: sum(it.memory_share for it in layout[host].guests.values()))
        pairs = pairwise(able) if len(self.host_pools) > 1 else ()
        untouched = dict(layout)
        for hosts in (*((host,) for host in able), *pairs):
            if any(layout[host] is not untouched[host] for host in hosts):
                continue
            names = [name for host in hosts for name in layout[host].guests]
            emptied = {host: layout[host].without(*layout[host].guests) for host in hosts}
            trial, left = self._seat_well({**layout, **emptied}, names)
            if not left and self.price(trial) < self.price(layout) - 1e-9:
                layout = trial
        return layout

    def price(self, layout: Layout) -> float:
        return sum(self.host_pools[each.pool].price for each in layout.values() if each.guests)

    def _seat_well(self, layout: Layout, names: Collection[str]) -> tuple[Layout, list[str]]:
        """Also returns those for which there is no good place."""
        waiting, left = sorted(names, key=self._hardest_first), []
        while waiting:
            name = waiting.pop(0)
            if host := self._best_host(layout, name, ROOMY):
                layout = self._joined(layout, host, name)
            elif pool := self._best_pool(name, waiting):
                layout = self._joined(*_with_new_host(layout, pool), name)
            else:
                left.append(name)
        return layout, left

    def _hardest_first(self, name: str) -> tuple[float, str]:
        size = min(it.memory_share * it.presence for it in self.choices[name].values())
        return -size, name

    def _best_host(self, layout: Layout, name: str, most: float | None) -> str | None:
        def added() -> Iterator[tuple[float, str]]:
            for host, each in layout.items():
                if each.guests and (joined := self._admitting(each, name, most)):
                    yield joined.crowding - each.crowding, host

        return min(added(), default=(0.0, None))[1]

    def _pending_host(self, layout: Layout, name: str) -> str | None:
        pending = {n: replace(it, takes_guests=True) for n, it in layout.items() if it.is_pending}
        return next((n for n, it in pending.items() if self._admitting(it, name, None)), None)

    def _admitting(self, host: Occupancy, name: str, most: float | None) -> Occupancy | None:
        guest = self.choices[name].get(host.pool)
        if guest is None or name in host.leaving or not host.takes_guests:
            return None
        joined = host.with_guest(name, guest)
        everyone = [*joined.guests.values(), *host.leaving.values()]
        if not has_memory(everyone, self.host_pools[host.pool].host_bytes):
            return None
        return joined if most is None or joined.crowding <= most else None

    def _best_pool(self, name: str, others: Sequence[str]) -> str | None:
        """A new host is worth what its guests would cost on a GPU each."""

        def price_for_worth(pool: str) -> tuple[float, float, str]:
            host = Occupancy(pool, {name: self.choices[name][pool]})
            for other in others:
                host = self._admitting(host, other, ROOMY) or host
            worth = sum(
                min(self.host_pools[it].price for it in self.choices[n]) for n in host.guests
            )
            return self.host_pools[pool].price / (worth or 1), self.host_pools[pool].price, pool

        pools = [pool for pool in self.choices[name] if self.host_pools[pool].is_open]
        return min(pools, key=price_for_worth) if len(pools) > 1 else next(iter(pools), None)

    def _joined(self, layout: Layout, host: str, name: str) -> Layout:
        return {
            **layout,
            host: layout[host].with_guest(name, self.choices[name][layout[host].pool]),
        }


def places_in(layout: Layout) -> dict[str, Place]:
    """By model."""
    return {
        name: Place(host, each.pool, guest.memory_share)
        for host, each in layout.items()
        for name, guest in each.guests.items()
    }


def _with_new_host(layout: Layout, pool: str) -> tuple[Layout, str]:
    host = next(name for number in count() if (name := f"{pool}-{number}") not in layout)
    return {**layout, host: Occupancy(pool)}, host
