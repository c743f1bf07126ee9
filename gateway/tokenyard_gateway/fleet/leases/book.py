"""Which leases this gateway holds from one grantor, and which its requests need. No I/O."""

from collections import Counter
from collections.abc import Iterable

_MARGIN_S = 1.5
"""A request that is sent now has this long for its lease to be renewed."""


class LeaseBook:
    """By name. The client of a sidecar or of a host owns one for its life."""

    def __init__(self, lease_s: float) -> None:
        self.in_use: Counter[str] = Counter()
        self._lease_s = lease_s
        self._held_until: dict[str, float] = {}

    def holds(self, name: str, now: float) -> bool:
        return now <= self._held_until.get(name, 0.0)

    def granted(self, names: Iterable[str], since: float, now: float) -> None:
        self._held_until = {name: at for name, at in self._held_until.items() if at > now}
        self._held_until |= dict.fromkeys(names, since + self._lease_s - _MARGIN_S)

    def lost(self, name: str) -> None:
        self._held_until.pop(name, None)

    def start(self, name: str) -> None:
        self.in_use[name] += 1

    def stop(self, name: str) -> None:
        self.in_use[name] -= 1
        if not self.in_use[name]:
            del self.in_use[name]
