"""How a host's price is divided between its engines. No I/O.

Each pays for its share of the GPU's memory while it is awake, busy or not, and all pay equally for
the memory that none holds. So the parts always add up to the price.
"""

from dataclasses import dataclass
from math import exp

_WINDOW_S = 300.0


@dataclass(slots=True)
class _Holding:
    memory_share: float
    last: tuple[float, float] | None = None
    """The host's last count of its time awake, and when that came."""
    awake_s: float = 0.0
    seen_s: float = 0.0

    @property
    def held_share(self) -> float:
        return self.memory_share * min(self.awake_s / self.seen_s, 1.0) if self.seen_s else 0.0


class HostCosts:
    """The last few minutes of one host's engines, by name. It lasts as long as its `HostClient`."""

    def __init__(self) -> None:
        self._holdings: dict[str, _Holding] = {}

    def add(self, name: str, memory_share: float) -> None:
        self._holdings[name] = _Holding(memory_share)

    def remove(self, name: str) -> None:
        del self._holdings[name]

    def report(self, name: str, total_awake_s: float, now: float) -> None:
        if (holding := self._holdings.get(name)) is None:
            return
        if holding.last and total_awake_s >= holding.last[0]:
            elapsed_s = now - holding.last[1]
            fading = exp(-elapsed_s / _WINDOW_S)
            holding.awake_s = holding.awake_s * fading + total_awake_s - holding.last[0]
            holding.seen_s = holding.seen_s * fading + elapsed_s
        holding.last = total_awake_s, now

    def share_of(self, name: str) -> float:
        if name not in self._holdings:
            return 0.0
        held = sum(each.held_share for each in self._holdings.values())
        unheld = max(1.0 - held, 0.0) / len(self._holdings)
        return self._holdings[name].held_share / max(held, 1.0) + unheld
