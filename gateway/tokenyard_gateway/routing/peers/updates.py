"""Lets several gateways route as one, by telling each other what they placed.

This is the half without I/O: batches go out of one router and into the others, by any transport
that keeps one gateway's batches in order. Any batch may be lost. About once a second a batch
lists every open request, which repairs that, and a gateway that falls silent is forgotten.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from tokenyard_core.latency.fit import Span
from tokenyard_gateway.routing.learning.calibration import Calibration
from tokenyard_gateway.routing.peers.turn_taking import Turns
from tokenyard_gateway.routing.state.overload import Overload, Tally
from tokenyard_gateway.routing.state.replica import InFlightRequest, Replica
from tokenyard_gateway.routing.state.session_gates import Closure
from tokenyard_gateway.routing.state.sessions import Sessions
from tokenyard_gateway.routing.types import RoutingRequest, Share

_RESTATE_EVERY_S = 1.0
_FORGET_AFTER_S = 3.5
_MAX_UNSENT = 4096


class Placement(msgspec.Struct, array_like=True, frozen=True):
    request_id: int
    replica: str
    prompt_tokens: int
    cached_tokens: int
    streamed: bool
    past_first_token: bool
    late: bool
    blocks: Sequence[int] = ()
    adapter: str | None = None
    share: Share | None = None
    text_bytes: int = 0
    earlier_answers: int = 0


class Timing(msgspec.Struct, array_like=True, frozen=True):
    """Shared so that gateways learn as fast together as one would alone."""

    replica: str
    span: Span
    elapsed_s: Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class Updates(msgspec.Struct, array_like=True, frozen=True):
    """What one router did since its last batch. It holds hashes and counts, never text."""

    placed: list[Placement]
    first_tokens: list[int]
    finished: list[int]
    timings: list[Timing]
    tally: Tally
    open_requests: list[Placement] | None = None
    """If present, all of them."""
    held_up: Share | None = None
    """The tenant whose turn it is there, if it finds no room."""
    closures: list[Closure] = []


class Outbox:
    """What this router has done since its last batch. `Peers` makes it on the first drain."""

    def __init__(self) -> None:
        self._ids: dict[InFlightRequest, int] = {}
        self._last_id = 0
        self._placed: deque[tuple[int, InFlightRequest]] = deque(maxlen=_MAX_UNSENT)
        self._first_tokens: deque[int] = deque(maxlen=_MAX_UNSENT)
        self._finished: deque[int] = deque(maxlen=_MAX_UNSENT)
        self._timings: deque[Timing] = deque(maxlen=_MAX_UNSENT)
        self._restate_at = 0.0

    def placed(self, sent: InFlightRequest) -> None:
        self._ids[sent] = self._last_id = self._last_id + 1
        self._placed.append((self._last_id, sent))

    def first_token(self, sent: InFlightRequest) -> None:
        if sent in self._ids:
            self._first_tokens.append(self._ids[sent])

    def finished(self, sent: InFlightRequest) -> None:
        if sent in self._ids:
            self._finished.append(self._ids.pop(sent))

    def measured(self, replica: str, span: Span, elapsed_s: float) -> None:
        self._timings.append(Timing(replica, span, elapsed_s))

    def drain(
        self, tally: Tally, held_up: Share | None, closures: list[Closure], now: float
    ) -> Updates | None:
        open_requests = None
        if now >= self._restate_at:
            self._restate_at = now + _RESTATE_EVERY_S
            open_requests = [_describe(id_, sent, ()) for sent, id_ in self._ids.items()]
        elif not (self._placed or self._first_tokens or self._finished or held_up or closures):
            return None
        placed = [_describe(id_, sent, sent.request.blocks) for id_, sent in self._placed]
        updates = Updates(
            placed,
            [*self._first_tokens],
            [*self._finished],
            [*self._timings],
            tally,
            open_requests,
            held_up,
            closures,
        )
        for unsent in self._placed, self._first_tokens, self._finished, self._timings:
            unsent.clear()
        return updates


def _describe(request_id: int, sent: InFlightRequest, blocks: Sequence[int]) -> Placement:
    return Placement(
        request_id,
        sent.replica.name,
        round(sent.prompt_tokens),
        round(sent.cached_tokens),
        sent.request.streamed and sent.request.generates,
        sent.first_token_at is not None,
        sent.late,
        blocks,
        sent.request.adapter,
        sent.request.share,
        sent.request.text_bytes,
        sent.request.earlier_answers,
    )


@dataclass(slots=True)
class _Peer:
    tally: Tally
    heard_at: float = 0.0
    requests: dict[int, InFlightRequest] = field(default_factory=dict)


class Peers:
    """Other gateways' requests, kept on the replicas exactly as this gateway's own are.

    A `Router` owns one for its whole life.
    """

    def __init__(
        self,
        replicas: Mapping[str, Replica],
        calibration: Calibration,
        overload: Overload,
        sessions: Sessions,
    ) -> None:
        self._sessions = sessions
        self._overload = overload
        self._calibration = calibration
        self._replicas = replicas
        self._peers: dict[str, _Peer] = {}
        self.outbox: Outbox | None = None
        self.turns = Turns()
        self.on_placed: Callable[[InFlightRequest, Sequence[int], float], None] | None = None

    def open_outbox(self) -> Outbox:
        """Until the first call nothing is recorded, so a lone gateway pays nothing for sharing."""
        if self.outbox is None:
            self.outbox = Outbox()
            self._calibration.on_span = self.outbox.measured
        return self.outbox

    def drain(self, held_up: Share | None, closures: list[Closure], now: float) -> Updates | None:
        updates = self.open_outbox().drain(self._overload.tally(), held_up, closures, now)
        self.turns.taken(bool(updates and updates.placed), now)
        return updates

    def apply(self, gateway_id: str, updates: Updates, now: float) -> None:
        peer = self._peers.setdefault(gateway_id, _Peer(updates.tally))
        self._overload.include(peer.tally, updates.tally)
        peer.tally = updates.tally
        peer.heard_at = now
        requests = peer.requests
        placed_s = sum(self._place(requests, placement, now) for placement in updates.placed)
        first_tokens, finished = updates.first_tokens, updates.finished
        if updates.open_requests is not None:
            for placement in updates.open_requests:
                self._place(requests, placement, now)
            first_tokens = [p.request_id for p in updates.open_requests if p.past_first_token]
            finished = list(requests.keys() - {p.request_id for p in updates.open_requests})
        for request_id in first_tokens:
            if sent := requests.get(request_id):
                sent.replica.first_token(sent, now)
        for request_id in finished:
            if sent := requests.pop(request_id, None):
                sent.replica.remove(sent, now)
        for timing in updates.timings:
            if replica := self._replicas.get(timing.replica):
                self._calibration.learn(replica, timing.span, timing.elapsed_s)
        self.turns.heard(placed_s / max(len(self._replicas), 1))

    def forget_silent(self, now: float) -> None:
        for gateway_id, peer in list(self._peers.items()):
            if now - peer.heard_at > _FORGET_AFTER_S:
                del self._peers[gateway_id]
                for sent in peer.requests.values():
                    sent.replica.remove(sent, now)

    def _place(
        self, requests: dict[int, InFlightRequest], placement: Placement, now: float
    ) -> float:
        replica = self._replicas.get(placement.replica)
        if replica is None or placement.request_id in requests:
            return 0.0
        request = RoutingRequest((), 0, streamed=placement.streamed, adapter=placement.adapter)
        if placement.share:
            request.tier = placement.share.tier
        sent = InFlightRequest(request, replica, placement.prompt_tokens, placement.cached_tokens)
        sent.late = placement.late
        requests[placement.request_id] = sent
        replica.place(sent, now)
        if self.on_placed:
            self.on_placed(sent, placement.blocks, now)
        if not request.tier:
            self._sessions.note(placement.blocks, placement.text_bytes, placement.earlier_answers)
        replica.remember(placement.blocks)
        return 0.0 if request.tier else sent.prefill_s
