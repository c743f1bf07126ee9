"""The router's picture of one engine: the work on it, and how long more work would take.

Engines prefill in order of arrival, a chunk per step, and every step also decodes one token for
each running stream. So a request is first *prefilling*, in a line whose length is a time, and then
*decoding*, where it makes every step a little longer. An unstreamed request never shows its first
token, so it counts as decoding at once and its prefill is timed by the model alone.

A replica's own figures leave out its `background` work. Only its steps are timed with both.

Every update is O(1). Streams advance on one modelled step counter per replica, which
`reconciler` sets right from the tokens really seen and from the engine's own metrics.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, inf

from tokenyard_core.latency import attention_pairs
from tokenyard_core.wire.request_record import CandidateEstimate
from tokenyard_gateway.routing.state.background_load import SHARE_WINDOW_S, BackgroundLoad
from tokenyard_gateway.routing.state.kv_tiers import Link
from tokenyard_gateway.routing.state.lora import Adapters
from tokenyard_gateway.routing.state.odometer import Odometer, Work
from tokenyard_gateway.routing.state.prefix_index import CacheView
from tokenyard_gateway.routing.state.speed import Speed
from tokenyard_gateway.routing.types import ReplicaInfo, RoutingRequest

CHUNK_TOKENS = 4096.0
"""Prefill tokens per step. Engines do not say; vLLM's defaults are 2,048 and 8,192."""


def steps_to_first_token(new_tokens: float, is_busy: bool) -> float:
    """On a busy engine, half a step passes before a request can join one."""
    return new_tokens / CHUNK_TOKENS + (1.5 if is_busy else 1.0)


@dataclass(slots=True, eq=False)
class InFlightRequest:
    """A request on a replica, from `route` to `finish`. Its driver adds to `output_tokens`."""

    request: RoutingRequest
    replica: "Replica"
    prompt_tokens: float
    cached_tokens: float
    output_tokens: int = 0
    new_tokens: float = 0.0
    pairs: float = 0.0
    charged_tokens: float = 0.0
    """The estimate that its tenant's account holds until it ends."""
    placed_at: float = 0.0
    due_at: float = 0.0
    first_token_at: float | None = None
    prefill_s: float = 0.0
    predicted_ttft_s: float = 0.0
    lead_s: float = 0.0
    """Before its prefill can start: for its engine to wake, or KV or an adapter to load."""
    fetch_limit: int | None = None
    """The most tokens that its engine should load from Redis. None is any number."""
    one_off_from: int | None = None
    """The token from which its engine should evict it before other prompts."""
    local_tokens: float = 0.0
    hoped_tokens: float = 0.0
    """What Redis should add to the `local_tokens` that the replica is believed to hold."""
    estimates: Sequence[CandidateEstimate] = ()
    late: bool = False
    """It has missed its TTFT target, or will, so slowing it down loses nothing more."""
    evictable: bool = True
    """For background work. Its driver clears this if stopping would cut a client's answer."""
    evicted: bool = False
    """Its driver has been told to stop it."""
    weight: float = 1.0
    """How many misses its own counts for."""
    work_ahead: Work | None = None
    """Prefill tokens and pairs ahead of it, then sequences and context beside it."""
    odometer: Work | None = None
    step_mark: float = 0.0
    shared_mark_s: float = 0.0

    @property
    def equal_share_s(self) -> float:
        """Of its replica's time, up to when that last advanced."""
        return self.replica.shared_s - self.shared_mark_s

    def replica_s(self, now: float) -> float:
        """Its part of its replica's time: all of its prefill, and an equal share of the rest."""
        replica = self.replica
        replica.advance(now)
        decoding = max(1.0 - replica.prefill_share(now) - replica.background.prefill_share(now), 0)
        return min(self.prefill_s + self.equal_share_s * decoding, now - self.placed_at)


class Replica:
    """The ledger of one engine's requests. A `Router` keeps it for as long as its name stays."""

    def __init__(self, info: ReplicaInfo, cache: CacheView, speed: Speed) -> None:
        self.name = info.name
        self.info = info
        self.cache = cache
        self.speed = speed
        self.available = True
        self.wake_s = 0.0
        """How long a request would wait for it to wake. 0 while it is awake."""
        self.adapters = Adapters()
        self.link: Link | None = None
        """Set once its metrics show that it has joined the KV cache."""
        self.kv_capacity_tokens: float = info.kv_capacity_tokens or inf
        self.slots = inf
        """The most requests that the engine runs at once, if it has been seen to have a limit."""
        self.own_requests = 0
        self.requests = 0
        """Everything on the engine but background work, whoever sent it."""
        self.context_tokens = 0.0
        """The prompts and answers so far of all those requests."""
        self.prefilling: dict[InFlightRequest, None] = {}
        self.prefill_tokens = 0.0
        self.decoding: dict[InFlightRequest, None] = {}
        self.background = BackgroundLoad()
        self.written_tokens = 0.0
        """A running count of what has entered its cache, but for `KeptPrefixes`' own."""
        self.steps = 0.0
        self.shared_s = 0.0
        """A clock that runs as many times slower as there are requests."""
        self.updated_at = 0.0
        self.unseen_requests = 0
        """Requests that only the engine's metrics tell of."""
        self.unseen_waiting = 0
        self.unseen_share = 0.0
        """Their share of its recent load. Their prefills never show in its line."""
        self.kv_per_context_token = 1.0
        self.prefilling_context_tokens = 0.0
        self.prefill_pairs = 0.0
        self.line_s = 0.0
        """The prefill time of all that are `prefilling`."""
        self.head_started_at = 0.0
        self.untimed_until = 0.0
        """The end of the prefills that show no first token."""
        self.odometer = Odometer()
        self._recent_prefill_s = self._last_placed_at = 0.0

    @property
    def kv_tokens(self) -> float:
        """The cache that its requests need. Those with a common prefix hold it once."""
        return self.context_tokens * self.kv_per_context_token

    @property
    def kv_usage(self) -> float:
        return self.kv_tokens / self.kv_capacity_tokens

    @property
    def waiting(self) -> int:
        """Requests in line behind the one being prefilled."""
        return max(len(self.prefilling) - 1, 0) + self.unseen_waiting

    def step_s(self) -> float:
        """A step without prefill, once every request here is decoding."""
        load = self.background
        tokens = self.context_tokens + load.context_tokens
        return self.speed.model.step_s(0.0, self.requests + len(load.running), tokens)

    def backlog_s(self, now: float) -> float:
        """How long until a new request's prefill could start."""
        backlog_s = self.untimed_until - now if self.untimed_until > now else 0.0
        for head in self.prefilling:
            backlog_s += self.line_s - min(now - self.head_started_at, head.prefill_s)
            # An overdue head shows a wait that the model lacks: no free slot, or a stalled engine.
            return backlog_s + now - head.due_at if now > head.due_at else backlog_s
        return backlog_s

    def longest_chunk_s(self, chunk_tokens: float) -> float:
        """The last chunk of the longest prompt that may still be being computed here."""
        everything = (*self.prefilling, *self.decoding, *self.background.running)
        unstarted = (it for it in everything if it.first_token_at is None)
        tokens = max((it.prompt_tokens for it in unstarted), default=0.0)
        chunk_tokens = min(chunk_tokens, tokens)
        return self.speed.model.prefill_s(chunk_tokens, tokens - chunk_tokens)

    def prefill_share(self, now: float) -> float:
        """The share of its time that has lately gone to prefill."""
        since_s = now - self._last_placed_at
        fading = exp(-since_s / SHARE_WINDOW_S) if since_s > 0.0 else 1.0
        return self._recent_prefill_s * fading / SHARE_WINDOW_S

    def remember(self, blocks: Sequence[int]) -> int | None:
        """A prompt has been sent here. Returns the first block that is one-off, if any is."""
        self.cache.touch(blocks)
        first = self.link.shared.note(blocks) if self.link else None
        if first is not None:
            self.cache.demote(blocks[first:])
        return first

    def place(self, sent: InFlightRequest, now: float) -> None:
        self.advance(now)
        step_s, backlog_s = self.step_s(), self.backlog_s(now)
        load = self.background
        background_s = load.backlog_s(now) if load.running else 0.0
        sent.placed_at = now
        sent.shared_mark_s = self.shared_s
        sent.new_tokens = new_tokens = sent.prompt_tokens - sent.cached_tokens
        sent.pairs = attention_pairs(new_tokens, sent.cached_tokens)
        compute_s = self.speed.model.prefill_s(new_tokens, sent.cached_tokens)
        sent.prefill_s = prefill_s = compute_s + step_s * new_tokens / CHUNK_TOKENS
        steps_s = step_s * steps_to_first_token(new_tokens, bool(self.requests or load.running))
        alone_s = background_s + sent.lead_s + self.speed.overhead_s + compute_s + steps_s
        sent.predicted_ttft_s = backlog_s + alone_s
        sent.due_at = now + min(backlog_s, self.line_s) + alone_s
        if sent.request.adapter:
            self.adapters.start(sent.request.adapter, bool(sent.request.tier))
        if sent.request.tier:
            load.add(sent, self.steps, now)
            if sent not in load.prefilling:
                self._count_prefilled(sent)
            return
        self._recent_prefill_s = self.prefill_share(now) * SHARE_WINDOW_S + prefill_s
        self._last_placed_at = now
        self.requests += 1
        self.context_tokens += sent.prompt_tokens
        if sent.request.streamed and sent.request.generates:
            if not self.prefilling:
                self.head_started_at = now
            self.prefilling[sent] = None
            self._count_prefill(sent, 1.0)
        else:
            self.untimed_until = max(self.untimed_until, now) + prefill_s
            self._start_decoding(sent)

    def first_token(self, sent: InFlightRequest, now: float) -> None:
        if sent in self.prefilling:
            self.advance(now)
            sent.first_token_at = now
            self._leave_line(sent, now)
            self._start_decoding(sent)
        elif sent in self.background.prefilling:
            self.advance(now)
            sent.first_token_at = now
            self.background.first_token(sent, self.steps, now)
            self._count_prefilled(sent)

    def remove(self, sent: InFlightRequest, now: float) -> None:
        self.advance(now)
        if sent.request.adapter:
            self.adapters.stop(sent.request.adapter, bool(sent.request.tier))
        if sent.request.tier:
            self.background.remove(sent, self.steps, now)
            return
        self.requests -= 1
        self.context_tokens -= sent.prompt_tokens
        if sent in self.prefilling:
            self._leave_line(sent, now)
            self._recent_prefill_s = max(self._recent_prefill_s - sent.prefill_s, 0.0)
        else:
            if sent.first_token_at is None and now < sent.due_at:
                self.untimed_until -= min(sent.prefill_s, sent.due_at - now)
            del self.decoding[sent]
            self.context_tokens -= self.steps - sent.step_mark
        if not self.requests:
            self.context_tokens = self.untimed_until = 0.0

    def advance(self, now: float) -> None:
        elapsed_s, self.updated_at = now - self.updated_at, now
        load = self.background
        if requests := self.requests + len(load.running):
            self.shared_s += elapsed_s / requests
        if elapsed_s <= 0.0 or not (self.decoding or load.running):
            return
        streams, background_streams = len(self.decoding), load.streams if load.running else 0
        step_s, prefill_tokens = self.step_s(), self.prefill_tokens
        unread_tokens = self.prefilling_context_tokens
        for sent in load.prefilling:
            prefill_tokens += sent.new_tokens
            unread_tokens += sent.prompt_tokens
        if prefill_tokens:
            step_s += self.speed.model.prefill_token_s * min(prefill_tokens, CHUNK_TOKENS)
        steps = elapsed_s / step_s
        self.steps += steps
        self.context_tokens += steps * streams
        load.context_tokens += steps * background_streams
        if streams := streams + background_streams:
            self.odometer.sequence_seconds += elapsed_s * (streams + self.unseen_requests)
            self.odometer.context_seconds += elapsed_s * (
                self.context_tokens + load.context_tokens - unread_tokens - steps * streams / 2
            )

    def _start_decoding(self, sent: InFlightRequest) -> None:
        self.decoding[sent] = None
        sent.step_mark = self.steps
        self._count_prefilled(sent)

    def _count_prefilled(self, sent: InFlightRequest) -> None:
        self.odometer.prefill_tokens += sent.new_tokens
        self.odometer.attention_pairs += sent.pairs

    def _leave_line(self, sent: InFlightRequest, now: float) -> None:
        del self.prefilling[sent]
        self.head_started_at = now
        if self.prefilling:
            self._count_prefill(sent, -1.0)
        else:
            self.prefill_tokens = self.prefill_pairs = self.line_s = 0.0
            self.prefilling_context_tokens = 0.0

    def _count_prefill(self, sent: InFlightRequest, sign: float) -> None:
        self.prefill_tokens += sign * sent.new_tokens
        self.prefill_pairs += sign * sent.pairs
        self.line_s += sign * sent.prefill_s
        self.prefilling_context_tokens += sign * sent.prompt_tokens
