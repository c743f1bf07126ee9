"""Blocks of bytes in Redis. Nothing here raises for a fault of Redis: a block is just not there.

A value is `TYKV`, a format version, three spare bytes, a CRC-32 of the key and the payload, and
then the payload. The version is in the key too, so releases that differ never meet.

A key's time to live is its rank for eviction, which Redis follows under `volatile-ttl`:

- A block that is used again gains `REUSE_BONUS_S`, so a scan of new prompts displaces only itself.
- A new block of a one-off prompt loses `ONE_OFF_PENALTY_S`, so it goes before a session's newest.
- A block ranks lower the deeper it lies in its prompt, so a chain loses its tail first.
"""

import struct
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import inf
from typing import NamedTuple

from tokenyard_kvcache.resp import Address, ErrorReply, Reply, RespConnection, Word
from tokenyard_kvcache.shards import RedisShard, Server, shard_for

FORMAT_VERSION = 1
LIFETIME_S = 24 * 3600
REUSE_BONUS_S = 15 * 60
ONE_OFF_PENALTY_S = 15 * 60
SLOWEST_BYTES_PER_S = 20e6
"""A transfer that is slower than this, after its time-out, is given up."""

_RANK_S_PER_TOKEN = 0.001
_MARK_LIFETIME_S = 60
_HEADER = struct.Struct("<4sB3xI")
_BATCH_BYTES = 8 * 2**20
"""Redis holds a copy of each reply that has been asked for and not yet read."""
_BATCH_COMMANDS = 512


class Block(NamedTuple):
    key: bytes
    end_token: int
    """Where it ends in its prompt."""
    memory: memoryview = memoryview(b"")


Exchange = Callable[[RespConnection, Sequence[int]], Iterator[Reply]]
"""Sends the commands for some of the keys, by position, and yields a reply for each."""


class BlockStore:
    """Safe to share between threads. Calls block, for a bounded time.

    `since` is when the blocks' request began, on `time.monotonic`: ranking a whole prompt from one
    moment keeps its tail below its head, though the tail is written later.
    """

    def __init__(self, addresses: Sequence[Address], namespace: str, timeout_s: float) -> None:
        self._shards = [RedisShard(address, timeout_s) for address in addresses]
        self._prefix = f"tokenyard:kv{FORMAT_VERSION}:{namespace}:".encode()
        self._timeout_s = timeout_s

    def find(self, blocks: Sequence[Block], since: float | None = None) -> list[bool]:
        """Which of them exist. With `since`, those that do are ranked as used again."""
        names = [self._name(block) for block in blocks]

        def command(at: int) -> list[bytes]:
            if since is None:
                return [b"EXISTS", names[at]]
            return [b"PEXPIRE", names[at], _rank_ms(blocks[at], since + REUSE_BONUS_S)]

        return [reply == 1 for reply in self._ask(names, command)]

    def save(self, blocks: Sequence[Block], since: float, one_off_from: float = inf) -> list[bool]:
        names = [self._name(block) for block in blocks]

        def exchange(redis: RespConnection, batch: Sequence[int]) -> Iterator[Reply]:
            for at in batch:
                penalty_s = ONE_OFF_PENALTY_S * (blocks[at].end_token > one_off_from)
                memory, rank = blocks[at].memory, _rank_ms(blocks[at], since - penalty_s)
                value: list[Word] = [_header(names[at], memory), memory]
                redis.send_value([b"SET", names[at]], value, b"PX", rank)
            return (redis.read() for _ in batch)

        return [reply == b"OK" for reply in self._run(names, exchange, _largest(blocks))]

    def load(self, blocks: Sequence[Block]) -> list[bool]:
        """Fills each block's memory. That of one which fails may hold anything."""
        names, corrupt = [self._name(block) for block in blocks], []

        def exchange(redis: RespConnection, batch: Sequence[int]) -> Iterator[Reply]:
            redis.send([b"GET", names[at]] for at in batch)
            for at in batch:
                header, memory = bytearray(_HEADER.size), blocks[at].memory
                size = redis.read_value([memoryview(header), memory])
                is_whole = size == len(header) + len(memory)
                if is_whole and header == _header(names[at], memory):
                    yield b"OK"
                    continue
                if isinstance(size, int) or str(size).startswith("WRONGTYPE"):
                    corrupt.append(names[at])
                yield size

        loaded = [reply == b"OK" for reply in self._run(names, exchange, _largest(blocks))]
        # Saves skip a key that exists, so it would otherwise never be mended.
        self._ask(corrupt, lambda at: [b"UNLINK", corrupt[at]])
        return loaded

    def mark(self, label: str) -> None:
        """Leave a sign for another server."""
        name = self._mark_name(label)
        # Marks outrank every block, or a full Redis would evict them first. Reading one ends that.
        lifetime_s = LIFETIME_S + REUSE_BONUS_S + _MARK_LIFETIME_S
        self._ask([name], lambda _: [b"SET", name, b"1", b"EX", b"%d" % lifetime_s])

    def is_marked(self, label: str) -> bool | None:
        """None if Redis cannot say."""
        name = self._mark_name(label)
        [reply] = self._ask([name], lambda _: [b"EXPIRE", name, b"%d" % _MARK_LIFETIME_S])
        return reply == 1 if isinstance(reply, int) else None

    def close(self) -> None:
        for shard in self._shards:
            shard.close()

    def _name(self, block: Block) -> bytes:
        return self._prefix + block.key.hex().encode()

    def _mark_name(self, label: str) -> bytes:
        return self._prefix + b"mark:" + label.encode(errors="replace").hex().encode()

    def _ask(self, names: Sequence[bytes], command: Callable[[int], list[bytes]]) -> list[Reply]:
        def exchange(redis: RespConnection, batch: Sequence[int]) -> Iterator[Reply]:
            redis.send(map(command, batch))
            return (redis.read() for _ in batch)

        return self._run(names, exchange, 0)

    def _run(self, names: Sequence[bytes], exchange: Exchange, value_bytes: int) -> list[Reply]:
        """None for a key whose server failed."""
        deadline = time.monotonic() + self._timeout_s
        deadline += len(names) * value_bytes / SLOWEST_BYTES_PER_S
        batch_size = max(min(_BATCH_BYTES // (value_bytes + 1) + 1, _BATCH_COMMANDS), 1)
        replies: list[Reply] = [None] * len(names)
        unanswered: Sequence[int] = range(len(names))
        for _ in range(2):
            by_server: dict[tuple[RedisShard, Server], list[int]] = defaultdict(list)
            for at in unanswered:
                shard = shard_for(names[at], self._shards)
                by_server[shard, shard.server_for(names[at])].append(at)
            unanswered = []
            for (shard, server), positions in by_server.items():
                # A shard that hangs must not use up the time of those that come after it.
                deadline = max(deadline, time.monotonic() + self._timeout_s)
                try:
                    with server.connection(deadline) as redis:
                        for start in range(0, len(positions), batch_size):
                            batch = positions[start : start + batch_size]
                            for at, reply in zip(batch, exchange(redis, batch), strict=True):
                                replies[at] = reply
                except OSError:
                    shard.follow_cluster(was_redirected=False)
                    continue
                refused = {at: r for at in positions if isinstance(r := replies[at], ErrorReply)}
                if moved := [at for at, reply in refused.items() if reply.startswith("MOVED")]:
                    shard.follow_cluster(was_redirected=True)
                    unanswered = [*unanswered, *moved]
                elif refused:
                    server.warn(next(iter(refused.values())))
        return replies


def _header(name: bytes, payload: memoryview) -> bytes:
    return _HEADER.pack(b"TYKV", FORMAT_VERSION, zlib.crc32(payload, zlib.crc32(name)))


def _rank_ms(block: Block, since: float) -> bytes:
    left_s = since - time.monotonic() + LIFETIME_S - block.end_token * _RANK_S_PER_TOKEN
    return b"%d" % max(1000 * left_s, 1)


def _largest(blocks: Sequence[Block]) -> int:
    return max((len(block.memory) for block in blocks), default=0)
