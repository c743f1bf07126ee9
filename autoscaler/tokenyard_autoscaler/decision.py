"""What `step` answers for each model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Reason = Literal[
    "Fixed", "Steady", "ScaledUp", "ScaledDown", "Moved", "Woke", "Asleep", "Shared", "NoData"
]
Limit = Literal[
    "minReplicas", "maxReplicas", "maxGPUs", "powerBudget", "unschedulable", "noPool", "solver"
]
Shares = Mapping[str, Sequence[float]]
"""For each offering, the share of each prompt class that it should get."""


@dataclass(frozen=True, slots=True)
class Explanation:
    """It changes only with the decision or its grounds, so it can be written whenever it does."""

    reason: Reason
    seen: str
    chosen: str
    cost_per_hour: float | None = None
    """None if a pool in use has no price."""
    limit: Limit | None = None
    """What kept the fleet from being the one that demand alone asks for."""
    unreachable: str | None = None
    """Set if no fleet can attain the SLO. It gives the best that can be had."""

    @property
    def message(self) -> str:
        cost = "" if self.cost_per_hour is None else f" at ${self.cost_per_hour:.2f}/h"
        limit = f", bound by {self.limit}" if self.limit else ""
        return f"{self.seen} Chose {self.chosen}{cost}{limit}. {self.unreachable or ''}".strip()


@dataclass(frozen=True, slots=True)
class Contention:
    """A model's part in a contest for GPUs. Other models go by their titles."""

    yields_to: Sequence[str] = ()
    """Those that come before it, and hold GPUs that it lacks."""
    displaces: Sequence[str] = ()
    """Those that yield to it."""
    awaits: Sequence[str] = ()
    """Those that must drain before more of its replicas start."""
    vacates: Sequence[str] = ()
    """Pools in which it may keep nothing beyond the decision, not even a last replica."""


@dataclass(frozen=True, slots=True)
class Place:
    """A model's engine on a host. A host runs for as long as any model has a place on it."""

    host: str
    """Unique in its group, and never that of a host which is still terminating: `h100-0`."""
    pool: str
    memory_share: float
    """Of the GPU, while it is awake. It stays the same for as long as the place does."""
    is_leaving: bool = False
    """It serves only until its successor does."""


@dataclass(frozen=True, slots=True)
class Decision:
    replicas: Mapping[str, int]
    """To apply now, by offering. Those without a replica are left out."""
    explanation: Explanation
    drain: Sequence[str] = ()
    """The pods that should be the ones to go, where `replicas` is below the pods that exist."""
    shares: Shares = field(default_factory=dict)
    """For the router. Empty unless the plan divides requests between offerings."""
    shortfall: str | None = None
    """Why there are fewer replicas than are wanted, and what to do about it."""
    longest_context_tokens: int = 0
    """Of the replicas that run, or would be started for a long prompt. 0 if none is known."""
    contention: Contention = Contention()
    places: Sequence[Place] = ()
    """On shared GPUs, beside `replicas`. While it moves, it has the old place and the new."""

    @property
    def is_at_gpu_limit(self) -> bool:
        """It lacks replicas for a limit that someone has set, and not for want of nodes."""
        return bool(self.shortfall) and self.explanation.limit in ("maxGPUs", "powerBudget")

    @property
    def is_idle(self) -> bool:
        """It has no replica, and wants none."""
        return not (self.replicas or self.places or self.shortfall or self.contention.awaits)
