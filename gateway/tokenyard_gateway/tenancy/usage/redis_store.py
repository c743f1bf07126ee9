"""Usage in Redis: a hash for each day. Each command names one key, as a Redis Cluster needs."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from redis.asyncio import Redis, RedisCluster
from redis.exceptions import AskError, RedisClusterException, RedisError

from tokenyard_core.durations import DAY_S
from tokenyard_gateway.tenancy.usage.rows import Row, StoreError, Used
from tokenyard_gateway.transport.redis_channel import cluster_client, redis_client

KEPT_DAYS = 400

_PREFIX = "tokenyard:usage:1"
_TIMEOUT_S = 3.0
_BATCH_ROWS = 500
_MERGE = """
local function progress(json)
    local used = cjson.decode(json)
    return used[1] + used[2] + used[4]
end
for at = 1, #ARGV, 2 do
    local held = redis.call('HGET', KEYS[1], ARGV[at])
    if not held or progress(held) < progress(ARGV[at + 1]) then
        redis.call('HSET', KEYS[1], ARGV[at], ARGV[at + 1])
    end
end
"""

_encode = msgspec.json.encode
_decode_field = msgspec.json.Decoder(tuple[str, str, str]).decode
_decode_used = msgspec.json.Decoder(Used).decode


class RedisStore:
    """The `Replicator`'s connection. Every method raises StoreError."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._node = redis_client(url)
        self._cluster: RedisCluster | None = None

    async def write(self, rows: Sequence[Row]) -> None:
        """Only for the newest there are: a gateway's own."""
        for name, fields in _batches(rows):
            await self._ask("HSET", name, *fields)
            await self._ask("EXPIRE", name, KEPT_DAYS * DAY_S)

    async def merge(self, rows: Sequence[Row]) -> None:
        for name, fields in _batches(rows):
            await self._ask("EVAL", _MERGE, 1, name, *fields)
            await self._ask("EXPIRE", name, KEPT_DAYS * DAY_S)

    async def read(self, day: str) -> list[Row]:
        rows: list[Row] = []
        name, cursor = f"{_PREFIX}:{day}", 0
        while True:
            cursor, fields = await self._ask("HSCAN", name, cursor, "COUNT", _BATCH_ROWS)
            try:
                for field, used in fields.items():
                    run, tenant, model = _decode_field(field)
                    rows.append((run, (day, tenant, model), _decode_used(used)))
            except msgspec.DecodeError as error:
                raise StoreError(f"Redis: {name} holds what no gateway wrote: {error}") from error
            if not cursor:
                return rows

    async def mark(self, name: str) -> bytes | None:
        found: bytes | None = await self._ask("GET", f"{_PREFIX}:{name}")
        return found

    async def set_mark(self, name: str, value: bytes) -> None:
        await self._ask("SET", f"{_PREFIX}:{name}", value, "EX", DAY_S)

    async def close(self) -> None:
        await self._node.aclose()
        if self._cluster is not None:
            await self._cluster.aclose()

    async def _ask(self, *command: Any) -> Any:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                try:
                    return await self._client.execute_command(*command)
                except AskError:  # Also MOVED. Only a Redis Cluster says either.
                    if self._cluster is None:
                        self._cluster = cluster_client(self._url)
                    return await self._client.execute_command(*command)
        except (RedisError, RedisClusterException, OSError) as error:
            raise StoreError(f"Redis: {str(error) or 'it does not answer'}") from error

    @property
    def _client(self) -> Any:
        client: Redis | RedisCluster = self._node if self._cluster is None else self._cluster
        return client


def _batches(rows: Sequence[Row]) -> Iterator[tuple[str, list[bytes]]]:
    by_day: dict[str, list[Row]] = {}
    for row in rows:
        by_day.setdefault(row[1][0], []).append(row)
    for day, of_day in by_day.items():
        for at in range(0, len(of_day), _BATCH_ROWS):
            fields = []
            for run, (_, tenant, model), used in of_day[at : at + _BATCH_ROWS]:
                fields += [_encode([run, tenant, model]), _encode(used)]
            yield f"{_PREFIX}:{day}", fields
