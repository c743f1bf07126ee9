"""The KV cache's tier in Redis: what it is believed to hold, and how fast a replica reads it.

A replica's host memory needs no model of its own. It holds what the GPU's cache does and more, and
loads from it cost little, so it only makes that replica's `CacheView` larger.
"""

from collections.abc import Sequence
from math import exp

from tokenyard_core.engines import TierStats
from tokenyard_gateway.routing.state.block_hashes import whole_blocks
from tokenyard_gateway.routing.state.prefix_index import PrefixIndex
from tokenyard_gateway.routing.state.returns import Returns

_USUAL_BYTES_PER_S = 1e9
_SPEED_MEMORY_S = 60.0
_PRIOR_S = 0.02
"""The usual speed counts for this much measuring. So a link that was slow is tried again."""
_LEAST_TRUST = 0.05
_TRUST_GAIN = 0.05


class SharedTier:
    """Redis's size is not known, nor whether it is up. Both show in how many promises it keeps."""

    def __init__(self) -> None:
        self._index = PrefixIndex()
        [self._view] = self._index.resize(add=1)
        self._view.capacity_bytes = 1 << 62
        self.trust = 1.0
        self.returns = Returns()

    def note(self, blocks: Sequence[int]) -> int | None:
        """Of a one-off prompt, returns how many blocks it shares with earlier ones."""
        known_blocks = whole_blocks(self.matched_bytes(blocks))
        is_one_off = self.returns.note(blocks, known_blocks)
        self._view.touch(blocks)
        return known_blocks if is_one_off else None

    def matched_bytes(self, blocks: Sequence[int]) -> int:
        matches = self._index.match(blocks)
        return matches[0][0] if matches else 0

    def learn(self, hoped_tokens: float, loaded_tokens: float) -> None:
        kept = min(max(loaded_tokens / hoped_tokens, _LEAST_TRUST), 1.0)
        self.trust += _TRUST_GAIN * (kept - self.trust)


class Link:
    """One replica's way to Redis. Loads share it, so each waits for those before it."""

    def __init__(self, shared: SharedTier, stats: TierStats, now: float) -> None:
        self.shared = shared
        self.token_s = stats.token_bytes / _USUAL_BYTES_PER_S
        self.free_at = 0.0
        self.stats, self._seen_at = stats, now
        self._bytes = self._seconds = 0.0

    def observe(self, stats: TierStats, now: float) -> None:
        before, kept = self.stats, exp(min(self._seen_at - now, 0.0) / _SPEED_MEMORY_S)
        self.stats, self._seen_at = stats, now
        self._bytes = kept * self._bytes + max(stats.read_bytes - before.read_bytes, 0.0)
        self._seconds = kept * self._seconds + max(stats.read_s - before.read_s, 0.0)
        bytes_per_s = (self._bytes + _PRIOR_S * _USUAL_BYTES_PER_S) / (self._seconds + _PRIOR_S)
        self.token_s = stats.token_bytes / bytes_per_s

    def fetch_s(self, tokens: float, now: float) -> float:
        return max(self.free_at - now, 0.0) + tokens * self.token_s

    def worth_fetching(
        self, tokens: float, compute_token_s: float, gpu_weight: float, spare_s: float, now: float
    ) -> float:
        """How many of `tokens` to fetch, and not compute.

        A second of the GPU's time counts `gpu_weight` times, since other requests wait for it too.
        So a fetch may be the slower way and still pay, but only within `spare_s`: the time that
        the request would have left before its TTFT target, were it all computed.
        """
        fetch_s, compute_s = self.fetch_s(tokens, now), tokens * compute_token_s
        if fetch_s >= compute_s * gpu_weight:
            return 0.0
        if spare_s < 0 or fetch_s - compute_s <= spare_s:
            return tokens
        dearer_s = self.token_s - compute_token_s
        return max(spare_s - self.fetch_s(0, now), 0.0) / dearer_s if dearer_s > 0 else 0.0
