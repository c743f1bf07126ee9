"""The states of a request on one model, and the value that it ends in. No I/O.

One fact decides what a failure leads to: whether the client has been sent any of the answer.
Until then another pod or a fallback model can start afresh, and an error is an HTTP status.
After that another pod can only continue the same answer, and an error is an event in the stream.
Keep-alives change no state: the sink that sent them turns a status into an event.
"""

from enum import StrEnum, auto

from msgspec import Struct

from tokenyard_core.wire.request_record import AttemptRecord
from tokenyard_gateway.discovery.source import ServedAdapter
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.routing.types import Usage


class State(StrEnum):
    UNANSWERED = auto()
    """Queued or on a pod. The client has been sent none of the answer."""
    STREAMING = auto()
    RESUMING = auto()
    """Its stream was cut, and later pods continue from the transcript."""
    ANSWERED = auto()
    """The client has an engine's answer, which may be a refusal."""
    FAILED = auto()
    """The client has the gateway's error."""
    FELL_BACK = auto()
    """It failed before any of the answer was sent, so the fallback model will answer."""
    CANCELLED = auto()


_ENDINGS = {State.ANSWERED, State.FAILED, State.CANCELLED}
NEXT_STATES: dict[State, set[State]] = {
    State.UNANSWERED: {State.STREAMING, State.FELL_BACK, *_ENDINGS},
    State.STREAMING: {State.RESUMING, *_ENDINGS},
    State.RESUMING: _ENDINGS,
}
"""A state that has no row is final."""


class Destination(Struct, frozen=True):
    """A Model or Adapter whose turn it is to answer a request."""

    name: str
    model: LiveModel
    adapter: ServedAdapter | None
    began_at: float
    """When its turn came. For a fallback, that is later than the request's arrival."""
    only_pod: str | None = None
    has_fallback: bool = False
    is_fallback: bool = False


class AttemptLog(Struct):
    """The ended attempts of one exchange, on prefill and decode pods. Each attempt adds itself."""

    records: list[AttemptRecord] = []
    cost: float | None = None
    """Of their time on pods that have a price."""
    estimated_output_tokens: int = 0
    """What the last had made when its client left, if some of that may not have been seen."""


class Outcome(Struct, frozen=True):
    """How a request ended on one destination."""

    destination: Destination
    state: State
    status: int
    error: str | None
    pod: str | None
    """The last that was tried."""
    usage: Usage | None
    """All that was generated, whether or not the client stayed to the end."""
    prefilled: bool
    outgrew_replica: bool
    """It was too long for its first pod, and so may have waited for another to start."""
    first_token_at: float | None
    ended_at: float
    attempts: AttemptLog

    def times_since(self, origin: float) -> tuple[float | None, float]:
        """To the first token, and to the end."""
        first_at = self.first_token_at
        return None if first_at is None else first_at - origin, self.ended_at - origin
