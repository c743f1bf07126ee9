"""One gateway's account of the demand on each model.

Counters are cumulative, so a lost report loses nothing, and any number of readers may ask.
"""

import msgspec
from msgspec import Struct

from tokenyard_core.latency import StepModel


class Answered(Struct, array_like=True):
    """Totals over the answered requests of one size."""

    prompt_class: int
    output_class: int
    requests: float = 0
    prompt_tokens: float = 0
    cached_tokens: float = 0
    output_tokens: float = 0


class Counters(Struct, frozen=True):
    age_s: float
    """For how long they have been counting, by the gateway's own clock."""
    offered: list[int]
    """Arrivals by prompt class, whether they were then answered, held, shed or failed. Those that
    an engine refused as invalid are taken out again."""
    answered: list[Answered]
    met: int
    missed: int
    """Requests that were late or shed."""
    squared_steps: int
    """The sum of squared differences between one second's arrivals and the next's. Steady random
    traffic adds 2 for each request and bursts add more, while a slow trend adds nothing."""


class BackendLoad(Struct, frozen=True):
    name: str
    in_flight: int = 0
    """Requests from this gateway."""
    waiting: int | None = None
    """Requests in the engine's own queue, if it says."""
    cache_value: float = 0.0
    """Prompt tokens that its cache has lately saved this gateway."""
    metric: float | None = None
    """The latest value of the engine metric that the model scales on, if it names one."""
    available: bool = True
    """False while it is ejected."""
    slow: bool = False
    """It has stayed far slower than its peers, and should be replaced."""
    hung: bool = False
    """It timed out, and has shown no work since. The last pod may be so and still `available`."""


class PoolSpeed(Struct, frozen=True):
    """One replica of one offering."""

    step: StepModel
    kv_capacity_tokens: int | None = None
    learned: bool = False
    """Fitted to traffic, where False is an estimate from data sheets."""


class Backlog(Struct, frozen=True):
    """What one batch has yet to ask of one model, whether or not that has been sent."""

    requests: int
    prompt_tokens: float
    output_tokens: float
    """Totals over those requests. Both are estimates."""
    due_at: float
    """Unix time."""


class ModelDemand(Struct, frozen=True):
    counters: Counters
    queued: int = 0
    """Requests waiting for room on a replica."""
    held: int = 0
    """Requests waiting for the model to have any replica."""
    backends: list[BackendLoad] = []
    speeds: dict[str, PoolSpeed] = {}
    """By offering. One of which nothing is known is left out."""
    adapters: dict[str, float] = {}
    """By name: the requests open at once, averaged over a minute or so. One that has not been
    called for five minutes is left out."""
    too_long: int = 0
    """Requests waiting for a replica with a longer context than any that runs."""
    context_tokens: int = 0
    """The longest sequence that has lately been served or has waited. A replica should hold it."""
    background_queued: int = 0
    background_running: int = 0
    """Flex and batch requests. They are in no other figure."""
    backlogs: dict[str, Backlog] = {}
    """By batch. While one changes hands, two gateways may report it."""

    @property
    def has_background(self) -> bool:
        return bool(self.background_queued or self.background_running or self.backlogs)


def prefill_name(served_name: str) -> str:
    """What a model's prefill role is reported as. No client can name it."""
    return f"{served_name}#prefill"


class GatewayReport(Struct, frozen=True):
    gateway_id: str
    started_at: float
    """Unix time. With the id, it tells a restarted gateway from one that kept counting."""
    models: dict[str, ModelDemand]
    """By served name."""

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def from_json(cls, text: bytes) -> "GatewayReport":
        """Raises ValueError for anything else."""
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(f"not a demand report: {error}") from None
