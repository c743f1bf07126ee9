"""What a policy is given, and what it must answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from random import Random

from tokenyard_gateway.routing.state.prefix_index import Matches
from tokenyard_gateway.routing.state.replica import Replica
from tokenyard_gateway.routing.state.size_budgets import SizeBudgets
from tokenyard_gateway.routing.state.traffic_stats import TrafficStats
from tokenyard_gateway.routing.types import RoutingRequest

USUAL_TTFT_S = 2.0
USUAL_TPOT_S = 0.05
"""These set the scale of things where a target is missing. They are never enforced."""

_SAMPLE_SIZE = 128
_SHORTLIST_SIZE = 16
_SHORTLISTED_HOLDERS = 4


@dataclass(slots=True)
class MatchedRequest:
    """A request, with what the router has worked out about it."""

    request: RoutingRequest
    arrived_at: float
    prompt_tokens: float
    matches: Matches
    popularity: int = 1
    """How many recent requests shared its longest cached prefix."""
    is_follow_up: bool = False
    """It is the next turn of a session that has been served."""
    weight: float = 1.0
    """How many misses its own counts for."""
    stream_weight: float = 1.0
    """The same, once it is running and others would stall it."""
    paced_until: float = -inf
    """It waits to spare others, and is not worth another forecast before this."""
    planned_offering: str | None = None
    shared_tokens: float = 0.0
    """How much of the prompt Redis was given, or a prefill pod has computed."""
    predictions: dict[Replica, tuple[float, float, float]] | None = None
    """If set, each forecast leaves here the cached share, TTFT and TPOT that it judged by."""

    def cached_share(self, replica: Replica) -> float:
        """How much of the prompt the replica is believed to hold, from 0 to just under 1."""
        for matched_bytes, holders in self.matches:
            if holders & replica.cache.bit:
                return self.request.share_through(matched_bytes)
        return 0.0

    def longest_share(self) -> float:
        """The highest `cached_share` of any replica."""
        return self.request.share_through(self.matches[0][0]) if self.matches else 0.0

    def new_tokens(self, replica: Replica) -> float:
        return self.prompt_tokens * (1 - self.cached_share(replica))


@dataclass(slots=True)
class RoutingContext:
    """What stays the same from one choice to the next."""

    rng: Random
    workload: TrafficStats
    slo_ttft_s: float = inf
    slo_tpot_s: float = inf
    """Like the one above, infinite when there is no target."""
    replicas_by_slot: dict[int, Replica] = field(default_factory=dict)
    sizes: SizeBudgets = field(default_factory=SizeBudgets)
    has_target: bool = False
    deadline_s: float = USUAL_TTFT_S
    patience_s: float = inf
    """How long a request may wait before it is sent regardless, or shed."""

    def set_targets(self, slo_ttft_s: float | None, slo_tpot_s: float | None) -> None:
        self.slo_ttft_s = slo_ttft_s or inf
        self.slo_tpot_s = slo_tpot_s or inf
        self.has_target = bool(slo_ttft_s or slo_tpot_s)
        self.deadline_s = slo_ttft_s or USUAL_TTFT_S
        self.patience_s = self.deadline_s + min(max(4 * self.deadline_s, 4.0), 30.0)


class Policy(ABC):
    """A rule for choosing a replica. A router makes one, and keeps it until the rule changes."""

    weighs_loads = False
    """It chooses by the latency model, so it can judge when an adapter is worth loading."""
    queues = False
    """It wants a request held back while sending it is predicted to cause a miss."""

    def __init__(self, context: RoutingContext) -> None:
        self.context = context

    @abstractmethod
    def choose(self, matched: MatchedRequest, replicas: Sequence[Replica], now: float) -> Replica:
        """Pick one of `replicas`, all of which are available and fit the prompt."""

    def rotated(self, replicas: Sequence[Replica]) -> list[Replica]:
        """The same replicas from a random start, so that ties do not all fall on the first."""
        start = int(self.context.rng.random() * len(replicas))
        return [*replicas[start:], *replicas[:start]]

    def sample(self, replicas: Sequence[Replica]) -> list[Replica]:
        """All the replicas, or as many as can be compared quickly."""
        if len(replicas) <= _SAMPLE_SIZE:
            return self.rotated(replicas)
        return self.context.rng.choices(replicas, k=_SAMPLE_SIZE)

    def shortlist(self, matched: MatchedRequest, replicas: Sequence[Replica]) -> list[Replica]:
        """All of a small fleet. Of a large one, the best prefix holders and a random sample."""
        if len(replicas) <= _SHORTLIST_SIZE:
            return self.rotated(replicas)
        everyone = len(replicas) == len(self.context.replicas_by_slot)
        chosen = [holder for holder in self._holders(matched) if everyone or holder in replicas]
        if adapter := matched.request.adapter:
            loaded = [replica for replica in replicas if adapter in replica.adapters.loaded]
            chosen += self.rotated(loaded)[:_SHORTLISTED_HOLDERS]
        return chosen + self.context.rng.choices(replicas, k=_SHORTLIST_SIZE - len(chosen))

    def _holders(self, matched: MatchedRequest) -> Iterator[Replica]:
        by_slot, seen, wanted = self.context.replicas_by_slot, 0, _SHORTLISTED_HOLDERS
        for _, holders in matched.matches:
            while left := holders & ~seen:
                # The first holder at or above a random slot: a popular prefix has hundreds.
                start = int(self.context.rng.random() * left.bit_length())
                above = left >> start
                slot = start + (above & -above).bit_length() - 1
                seen |= 1 << slot
                yield by_slot[slot]
                if not (wanted := wanted - 1):
                    return
