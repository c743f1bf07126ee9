"""A trace: when requests arrive, how long they are, and which prefixes they share."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class TraceError(ValueError):
    """Says what is wrong with a trace, and where."""


class TraceRequest(NamedTuple):
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()
    """One for each leading, full block of the prompt. Equal ids mean equal prompts up to there."""
    session: str | None = None
    number: int = 0
    """Its place in the trace."""
    pause_s: float | None = None
    """If set, it is also held until this long after its session's last request has ended."""

    def due_s(self, last_ended_s: float) -> float:
        return max(self.arrival_s, last_ended_s + (self.pause_s or 0.0))


@dataclass(frozen=True, slots=True)
class Trace:
    name: str
    requests: Sequence[TraceRequest]
    """In order of arrival, the first at time zero."""
    block_tokens: int
    regenerate: Callable[[float], "Trace"] | None = field(default=None, compare=False)
    """Makes it for another rate, where that means more sessions and not less time."""

    @classmethod
    def of(cls, name: str, requests: Iterable[TraceRequest], block_tokens: int) -> "Trace":
        """From requests in any order, timed from any origin."""
        # Ties are broken by content, so that the order of a file's rows never matters.
        ordered = sorted(requests, key=lambda one: (one.arrival_s, one.hash_ids, one[1:3]))
        if not ordered:
            raise TraceError(f"{name}: there are no requests in it")
        origin_s = ordered[0].arrival_s
        numbered = [
            request._replace(arrival_s=round(request.arrival_s - origin_s, 6), number=number)
            for number, request in enumerate(ordered)
        ]
        return cls(name, numbered, block_tokens)

    @property
    def duration_s(self) -> float:
        return self.requests[-1].arrival_s

    @property
    def rate_per_s(self) -> float:
        """Infinite if every request arrives at once."""
        return len(self.requests) / self.duration_s if self.duration_s else math.inf

    def next_turns(self) -> dict[int, TraceRequest]:
        """The requests that wait for another to end, by the number of that other."""
        last: dict[str | None, int] = {}
        turns = {}
        for request in self.requests:
            if request.pause_s is not None and request.session in last:
                turns[last[request.session]] = request
            last[request.session] = request.number
        return turns

    def at_rate(self, rate_per_s: float) -> "Trace":
        """Unless it is regenerated, time is stretched or squeezed, so bursts keep their shape."""
        check_rate(rate_per_s)
        if self.regenerate:
            return self.regenerate(rate_per_s)
        scale = self.rate_per_s / rate_per_s
        requests = [
            one._replace(
                arrival_s=one.arrival_s * scale if self.duration_s else one.number / rate_per_s
            )
            for one in self.requests
        ]
        return replace(self, requests=requests)


def check_rate(rate_per_s: float) -> None:
    if not 0 < rate_per_s < math.inf:
        raise TraceError(f"cannot replay at {rate_per_s} requests a second: give a rate above 0")
