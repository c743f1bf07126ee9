"""The KV cache's lower tiers, in virtual time: each engine's host memory, and Redis."""

from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import inf

from tokenyard_core.engines import TierStats
from tokenyard_core.offerings.host_tier import LEAST_HOST_BYTES, room_for
from tokenyard_kvcache.store import ONE_OFF_PENALTY_S, REUSE_BONUS_S
from tokenyard_lab.engine import EngineProfile

REDIS_BYTES_PER_S = 1.5e9
"""As `benchmarks.kv_cache.store` measures it."""

_HOST_BYTES_PER_S = 20e9
"""For each GPU: all of a replica's copy their own parts at once."""
_LOOKUP_S = 0.01
"""Redis is asked in one step of the engine, and its answer is read in the next."""


@dataclass(frozen=True, slots=True)
class Tiers:
    host_bytes: int | None
    """None is what a pod gets by default."""
    redis_bytes: int
    redis_bytes_per_s: float = REDIS_BYTES_PER_S
    """For each engine, in each direction."""
    shards: int | None = None
    """Each is that fast, for all engines together. None is as many as there are engines."""

    def host_bytes_of(self, engine: EngineProfile) -> int:
        longest_bytes = engine.longest_tokens * engine.token_bytes
        return self.host_bytes or max(room_for(longest_bytes), LEAST_HOST_BYTES)


@dataclass(slots=True)
class RedisLink:
    """When a shard, or an engine's own way to Redis, is next free. The cluster owns it."""

    loading_until_s: float = 0.0
    saving_until_s: float = 0.0


class Blocks:
    """What one tier holds. It evicts the lowest in rank, a chain's tail before its head.

    A rank is the time of the last use, moved by `one_off_s` or `reused_s` for such a block.
    """

    def __init__(
        self, capacity: int, one_off_s: float = -ONE_OFF_PENALTY_S, reused_s: float = REUSE_BONUS_S
    ) -> None:
        self.capacity = capacity
        self._there_from_s: dict[int, float] = {}
        self._one_off_s, self._reused_s = one_off_s, reused_s
        self._lines: dict[float, OrderedDict[int, float]] = {
            shift_s: OrderedDict() for shift_s in (one_off_s, 0.0, reused_s)
        }
        """The ranks of the blocks that have each shift, lowest first."""

    def held(self, chain: Sequence[int], now_s: float) -> int:
        there_from_s = self._there_from_s
        return sum(1 for _ in takewhile(lambda it: there_from_s.get(it, now_s + 1) <= now_s, chain))

    def count_new(self, chain: Sequence[int]) -> int:
        return sum(block not in self._there_from_s for block in chain)

    def put(self, chain: Sequence[int], at_s: float, one_off: Container[int] = ()) -> None:
        there_from_s, lines = self._there_from_s, self._lines.values()
        chain = chain[: self.capacity]
        new = {block for block in chain if block not in there_from_s}
        # Taken out first, since a chain cannot make room for itself.
        for line in filter(None, lines):
            for block in chain:
                line.pop(block, None)
        for _ in range(len(there_from_s) + len(new) - self.capacity):
            lowest = min(filter(None, lines), key=lambda line: next(iter(line.values())))
            del there_from_s[lowest.popitem(last=False)[0]]
        there_from_s.update(dict.fromkeys(new, at_s))
        for block in reversed(chain):
            shift_s = self._reused_s
            if block in new:
                shift_s = self._one_off_s if block in one_off else 0.0
            self._lines[shift_s][block] = at_s + shift_s


class EngineTiers:
    """One engine's host tier and its use of Redis, for as long as the engine runs."""

    def __init__(self, tiers: Tiers, redis: Blocks, link: RedisLink, engine: EngineProfile) -> None:
        self._tiers, self._redis, self._link = tiers, redis, link
        self._block_tokens = engine.block_tokens
        self._block_bytes = engine.block_tokens * engine.token_bytes
        self._host_bytes = tiers.host_bytes_of(engine)
        self._host_bytes_per_s = _HOST_BYTES_PER_S * engine.tensor
        self._host = Blocks(int(self._host_bytes // self._block_bytes), -inf, reused_s=0.0)
        self._read_bytes = self._reading_s = self._read_until_s = 0.0

    @property
    def stats(self) -> TierStats:
        return TierStats(
            self._host.capacity * self._block_tokens,
            int(self._block_bytes / self._block_tokens),
            self._read_bytes,
            self._reading_s,
        )

    def load(
        self, chain: Sequence[int], on_gpu: int, fetch_limit: int | None, now_s: float
    ) -> tuple[int, float]:
        """How many of a prompt's tokens the engine will have without computing, and when."""
        local = on_gpu + self._host.held(chain[on_gpu:], now_s)
        ready_s, fetched = now_s, 0
        if self._redis.capacity and fetch_limit != 0 and local < len(chain):
            ready_s += _LOOKUP_S
            # What is fetched passes through host memory, all of it at once.
            room = max(self._host.capacity - (local - on_gpu), 0)
            allowed = room if fetch_limit is None else fetch_limit // self._block_tokens
            fetched = min(self._redis.held(chain[local:], now_s), room, allowed)
        if fetched:
            self._read_bytes += (size := fetched * self._block_bytes)
            start_s = max(ready_s, self._link.loading_until_s)
            ready_s = self._link.loading_until_s = start_s + size / self._tiers.redis_bytes_per_s
            self._reading_s += ready_s - max(now_s + _LOOKUP_S, self._read_until_s)
            self._read_until_s = ready_s
        ready_s += (local + fetched - on_gpu) * self._block_bytes / self._host_bytes_per_s
        return (local + fetched) * self._block_tokens, ready_s

    def save(self, chain: Sequence[int], now_s: float, one_off_from: int | None) -> None:
        one_off = () if one_off_from is None else set(chain[one_off_from // self._block_tokens :])
        self._host.put(chain, now_s, one_off)
        speed = self._tiers.redis_bytes_per_s
        unsaved_bytes = max(self._link.saving_until_s - now_s, 0.0) * speed
        size = self._redis.count_new(chain) * self._block_bytes
        if not unsaved_bytes or unsaved_bytes + size <= self._host_bytes / 2:
            self._link.saving_until_s = max(self._link.saving_until_s, now_s) + size / speed
            self._redis.put(chain, self._link.saving_until_s, one_off)
