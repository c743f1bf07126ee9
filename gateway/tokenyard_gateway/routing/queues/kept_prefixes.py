"""The room in a prefix cache that paused online sessions will come back for.

An engine's free KV cache is not empty: it holds earlier prompts, and drops the least recently used.
Background work at full speed turns it over in seconds, and a long session's next turn would then
miss its target by computing its context again. So such a prompt is *kept*: background work may not
write so much after it that it is dropped, for as long as nearly all such sessions have paused.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tokenyard_gateway.routing.policies.base import RoutingContext
from tokenyard_gateway.routing.state.replica import InFlightRequest, Replica

_COSTLY_DEADLINES = 0.25
"""A prompt is kept if computing it takes longer."""
_MISSED_SHARE = 0.003
"""Of online requests: those that may miss by returning after their prompt is no longer kept."""
_REQUESTS_REMEMBERED = 1000
_FIRST_PAUSE_S = 30.0
_FIRST_REQUESTS = 100
"""Until so many have been seen, sessions are taken to pause for at least that long."""
_LONGEST_PAUSE_S = 600.0
_MOST_KEPT = 8192
_USABLE = 0.95
_REVIEW_EVERY_S = 0.5


class _Prefix(NamedTuple):
    replica: Replica
    tokens: float
    used_at: float
    written_tokens: float
    """Its replica's count then, less what was still in use and so will be dropped after it."""


class KeptPrefixes:
    """Follows what all gateways place. A `SpareRoom` owns one for its whole life."""

    def __init__(self, context: RoutingContext) -> None:
        self._context = context
        self._prefixes: dict[int, _Prefix] = {}
        """By a block near the end, least recently used first."""
        self._pauses: deque[tuple[float, float, int]] = deque(maxlen=_REQUESTS_REMEMBERED)
        """With the chance of a miss had its prompt been lost, and the request that ended it."""
        self._requests = 0
        self._claims: dict[Replica, float] = {}
        """The tokens that are kept, less the count at which the oldest of them was used."""
        self._review_at = 0.0

    def placed(self, sent: InFlightRequest, blocks: Sequence[int], now: float) -> None:
        replica, context, is_online = sent.replica, self._context, not sent.request.tier
        self._requests += is_online
        prefill_s = replica.speed.model.prefill_s(sent.prompt_tokens, 0.0) if is_online else 0.0
        if prefill_s < _COSTLY_DEADLINES * context.deadline_s or len(blocks) < 2:
            replica.written_tokens += sent.new_tokens + context.workload.mean_output_tokens
            return
        for block in filter(self._prefixes.__contains__, reversed(blocks)):
            last = self._prefixes.pop(block)
            miss = min(replica.speed.model.prefill_s(last.tokens, 0.0) / context.deadline_s, 1) ** 2
            self._pauses.append((now - last.used_at, miss, self._requests))
            break
        in_use = replica.background.context_tokens * replica.kv_per_context_token
        written = replica.written_tokens - in_use
        self._prefixes[blocks[-2]] = _Prefix(replica, sent.prompt_tokens, now, written)
        if len(self._prefixes) > _MOST_KEPT:
            del self._prefixes[next(iter(self._prefixes))]

    def spare_tokens(self, replica: Replica, now: float) -> float:
        """How much more may be written to the replica's cache."""
        if now >= self._review_at:
            self._review_at = now + _REVIEW_EVERY_S
            self._review(now)
        if replica not in self._claims:
            return float("inf")
        host_tokens = replica.link.stats.host_tokens if replica.link else 0
        capacity = _USABLE * max(replica.kv_capacity_tokens, host_tokens)
        return capacity - self._claims[replica] - replica.written_tokens

    def _review(self, now: float) -> None:
        since, self._claims = now - self._pause_s(), {}
        for prefix in self._prefixes.values():
            if prefix.used_at > since:
                claim = self._claims.get(prefix.replica, -prefix.written_tokens)
                self._claims[prefix.replica] = claim + prefix.tokens

    def _pause_s(self) -> float:
        """From one turn's start to the next's."""
        least_s = _FIRST_PAUSE_S if self._requests < _FIRST_REQUESTS else 0.0
        misses = _MISSED_SHARE * min(self._requests, _REQUESTS_REMEMBERED)
        for pause_s, miss, request in sorted(self._pauses, reverse=True):
            if request > self._requests - _REQUESTS_REMEMBERED and (misses := misses - miss) < 0:
                return min(max(pause_s, least_s), _LONGEST_PAUSE_S)
        return least_s
