"""Where requests stand while they wait: a line for each `Share`, in order of deadline."""

from bisect import insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from tokenyard_gateway.routing.policies.base import MatchedRequest
from tokenyard_gateway.routing.state.replica import Replica
from tokenyard_gateway.routing.types import Order, Refusal, Share

_by_deadline = attrgetter("matched.arrived_at")


@dataclass(slots=True, eq=False)
class Waiting:
    """A request's place in the queue. Unless cancelled, `Router.release` returns it once."""

    matched: MatchedRequest
    share: Share
    sheddable: bool = True
    """False if even an idle replica would miss, so that a retry would not help."""
    counted_late: bool = False
    is_quiet: bool = False
    """Its tenant is no cause of an overload, so it is refused only if its patience runs out."""
    was_held: bool = False
    """It has waited for a replica to start."""


Outcomes = Iterator[tuple[Waiting, Replica | Refusal]]


@dataclass(slots=True)
class Line:
    """The waiting requests of one share. `Lines` drops it once it is empty."""

    hopeful: list[Waiting] = field(default_factory=list)
    late: list[Waiting] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.hopeful) + len(self.late)


class Lines:
    """Keeps the order, and decides nothing. A `Queue` owns it for its whole life."""

    def __init__(self) -> None:
        self.by_share: dict[Share, Line] = {}
        self.waiting = 0

    def insert(self, waiting: Waiting, is_late: bool = False) -> None:
        line = self.by_share.setdefault(waiting.share, Line())
        insort(line.late if is_late else line.hopeful, waiting, key=_by_deadline)
        self.waiting += 1

    def demote(self, waiting: Waiting) -> None:
        line = self.by_share[waiting.share]
        line.hopeful.remove(waiting)
        insort(line.late, waiting, key=_by_deadline)

    def remove(self, waiting: Waiting) -> None:
        line = self.by_share.get(waiting.share)
        for part in (line.hopeful, line.late) if line else ():
            if waiting in part:
                part.remove(waiting)
                self.waiting -= 1
        if not line:
            self.by_share.pop(waiting.share, None)

    def clear(self) -> list[Waiting]:
        everyone = [each for line in self.by_share.values() for each in line.late + line.hopeful]
        self.by_share.clear()
        self.waiting = 0
        return everyone

    def time_out(
        self, line: Line, arrived_before: float, refuse: Callable[[Waiting], Refusal | None]
    ) -> Outcomes:
        while (
            line
            and (oldest := (line.late or line.hopeful)[0]).matched.arrived_at < arrived_before
            and (refusal := refuse(oldest))
        ):
            self.remove(oldest)
            yield oldest, refusal

    def surplus(self, newcomer: Waiting) -> Waiting:
        """Who must leave a full queue: the newest of the last and most crowded line."""
        last = max(self.by_share, key=self._crowding)
        if self._crowding(last) <= self._crowding(newcomer.share):
            return newcomer
        line = self.by_share[last]
        return (line.hopeful or line.late)[-1]

    def _crowding(self, share: Share) -> tuple[Order, float]:
        return share.order, len(self.by_share.get(share, ())) / share.weight
