"""The values that pass between the router and whoever drives it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from tokenyard_core.latency import StepModel

MAX_TOKENS = 1 << 28

Order = tuple[int, int]


class ServiceTier(IntEnum):
    """A request's class. All but online requests are *background* work, which yields to them."""

    ONLINE = 0
    FLEX = 1
    BATCH = 2


class Share(NamedTuple):
    """Whose request it is, and what they are due while others wait too."""

    tenant: str
    priority: int = 0
    weight: int = 1
    tier: ServiceTier = ServiceTier.ONLINE
    """The router sets it from the request's."""

    @property
    def order(self) -> Order:
        """The queue's leading key, lowest first. A whole line waits for those before it."""
        return self.tier, -self.priority


NO_SHARE = Share("")
"""For requests whose tenants are not told apart."""


@dataclass(slots=True)
class RoutingRequest:
    """What the router is told of a request."""

    blocks: Sequence[int]
    """From `block_hashes`."""
    prompt_bytes: int
    prompt_tokens: int | None = None
    """The exact count, when the client sent token ids."""
    max_output_tokens: int | None = None
    session: str | None = None
    generates: bool = True
    """False when the body's size says nothing of its cost. It is load, but teaches nothing."""
    streamed: bool = True
    has_media: bool = False
    """It costs at least what its text does, so it is routed by that, but teaches nothing."""
    adapter: str | None = None
    """By its name in the engine."""
    adapter_spread: int | None = None
    """The most replicas that it may be loaded on."""
    hosts: frozenset[str] | None = None
    """The only replicas that can answer it, if not all can."""
    prefilled: bool = False
    """A prefill pod has computed its prompt."""
    waited_s: float = 0.0
    """How much of its TTFT has gone before it is routed."""
    share: Share | None = None
    is_retry: bool = False
    """Its client says that it has sent it before."""
    least_context_tokens: int = 0
    """Set once an engine has refused it as too long. It waits for a replica that has this many."""
    tier: ServiceTier = ServiceTier.ONLINE
    made_tokens: int = 0
    """Of its answer, before it was evicted. They are now part of its prompt."""
    fruitless_s: float = 0.0
    """For how long its evictions have left it no further on. That counts as waiting."""
    tools_bytes: int = 0
    """Of `prompt_bytes`. They are in no block, but prompts that share a block share them too."""
    earlier_answers: int = 0
    """How many of the model's messages and calls the conversation holds."""

    @property
    def text_bytes(self) -> int:
        """What `blocks` were cut from."""
        return self.prompt_bytes - self.tools_bytes

    def share_through(self, matched_bytes: int) -> float:
        """How much of the prompt has been read after so much of its text, to just under 1."""
        read_bytes = matched_bytes and matched_bytes + self.tools_bytes
        size = self.prompt_bytes
        return read_bytes / (size if size > read_bytes else read_bytes + 1)


@dataclass(frozen=True, slots=True)
class ReplicaInfo:
    name: str
    offering: str | None = None
    """Replicas of one offering and accelerator share a latency model."""
    accelerator: str | None = None
    context_tokens: int | None = None
    prior: StepModel | None = None
    """A roofline estimate to start from."""
    kv_capacity_tokens: int | None = None
    """An estimate, used until the engine's metrics give the true size."""
    adapters_per_batch: int = 0
    is_shared: bool = False
    """Other models' engines use its GPU too, so its speed says nothing of its offering's."""


class Usage(Struct, gc=False):
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int

    def plausible(self) -> bool:
        return (
            0 <= (self.cached_tokens or 0) <= self.prompt_tokens < MAX_TOKENS
            and 0 <= self.output_tokens < MAX_TOKENS
        )


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: Literal[
        "overloaded",
        "no-backend",
        "wake-timeout",
        "context-timeout",
        "too-many-waiting",
        "no-spare-room",
        "too-much-background",
    ]
    retry_after_s: float


NO_BACKEND = Refusal("no-backend", retry_after_s=1.0)


@dataclass(frozen=True, slots=True)
class ReplicaSnapshot:
    name: str
    available: bool
    in_flight: int
    """Online requests from this gateway."""
    background: int
    """Flex and batch requests, from any gateway."""
    other_in_flight: int
    """Online requests from other gateways, or known only from the engine's metrics."""
    indexed_blocks: int
    model: StepModel
    learned: bool
    ttft_error: float | None
    """Median relative error of recent TTFT predictions, as made when routing."""
    tpot_error: float | None
    """Median relative error of recent TPOT predictions, given the load that each stream met."""

    def online_part(self, amount: float | None) -> float | None:
        """Of one of its engine's gauges, which count background work as any other."""
        online = self.in_flight + self.other_in_flight
        return (
            amount * online / (online + self.background) if amount and self.background else amount
        )
