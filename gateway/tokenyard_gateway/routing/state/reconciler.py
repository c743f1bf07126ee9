"""Corrects a replica's ledger from its engine's metrics, which also show load from elsewhere."""

from math import inf

from tokenyard_core.engines import EngineStats
from tokenyard_gateway.routing.state.replica import Replica

_GAIN = 0.1
_FEW_REQUESTS = 0.1
_NEGLIGIBLE_SHARE = 0.05


class Reconciler:
    """What earlier scrapes of one replica showed. A `Router` keeps it as long as the replica."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._last_surplus = self._prompt_tokens_total = self._most_running = self._times_full = 0
        self._recent_unseen = self._recent_known = 0.0

    def observe(self, stats: EngineStats, typical_prompt_tokens: float, now: float) -> None:
        replica = self._replica
        replica.advance(now)
        if stats.prompt_tokens_total is not None:
            if stats.prompt_tokens_total < self._prompt_tokens_total:  # It has restarted.
                replica.cache.clear()
                replica.slots = inf
                self._most_running = 0
            self._prompt_tokens_total = stats.prompt_tokens_total
        self._find_slots(stats)
        decoding_tokens = 0.0
        for sent in replica.decoding:
            if sent.output_tokens:
                sent.step_mark = replica.steps - sent.output_tokens
            decoding_tokens += sent.prompt_tokens + replica.steps - sent.step_mark

        load = replica.background
        load.recount(replica.steps)
        known = len(replica.prefilling) + len(replica.decoding)
        surplus = max(
            int((stats.running or 0) + (stats.waiting or 0)) - known - len(load.running), 0
        )
        # Metrics lag the ledger, so a surplus is believed once it has been seen twice.
        replica.unseen_requests = min(surplus, self._last_surplus)
        self._last_surplus = surplus
        self._weigh_unseen(known)
        in_line = len(replica.prefilling) + len(load.prefilling)
        replica.unseen_waiting = min(
            replica.unseen_requests, max(int(stats.waiting or 0) - in_line, 0)
        )
        if replica.unseen_waiting:
            wait_s = (
                replica.unseen_waiting * typical_prompt_tokens * replica.speed.model.prefill_token_s
            )
            replica.untimed_until = max(replica.untimed_until, now + wait_s)

        replica.kv_capacity_tokens = float(stats.kv_capacity_tokens or replica.kv_capacity_tokens)
        unseen_tokens = replica.unseen_requests * typical_prompt_tokens
        if stats.kv_usage is not None and replica.kv_capacity_tokens < inf:
            used_tokens = stats.kv_usage * replica.kv_capacity_tokens
            seen_tokens = decoding_tokens + load.context_tokens
            if replica.unseen_requests:
                unseen_tokens = max(unseen_tokens, used_tokens - seen_tokens)
            if running_tokens := seen_tokens + unseen_tokens:
                replica.kv_per_context_token = min(used_tokens / running_tokens, 1.0)
        replica.requests = known + replica.unseen_requests
        replica.context_tokens = decoding_tokens + replica.prefilling_context_tokens + unseen_tokens

    def _weigh_unseen(self, known: int) -> None:
        self._recent_unseen += _GAIN * (self._replica.unseen_requests - self._recent_unseen)
        self._recent_known += _GAIN * (known - self._recent_known)
        share = self._recent_unseen / (self._recent_unseen + self._recent_known + _FEW_REQUESTS)
        self._replica.unseen_share = share if share > _NEGLIGIBLE_SHARE else 0.0

    def _find_slots(self, stats: EngineStats) -> None:
        """A limit shows as requests that wait, with memory to spare, while a record number run."""
        replica = self._replica
        running = stats.running or 0
        if running > self._most_running:
            self._most_running = running
            self._times_full = 0
            replica.slots = inf
        if stats.waiting and 0 < running == self._most_running and (stats.kv_usage or 0) < 0.75:
            self._times_full += 1
            if self._times_full >= 3:
                replica.slots = float(running)
