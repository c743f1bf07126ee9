"""The other gateways of a cluster, reached on their admin ports when Redis cannot carry usage."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

import httpx

from tokenyard_gateway.tenancy.usage import ROWS_TYPE, USAGE_PATH
from tokenyard_gateway.tenancy.usage.csv_export import from_export
from tokenyard_gateway.tenancy.usage.rows import Row, StoreError, as_lines

_TIMEOUT_S = 2.0
_BATCH_ROWS = 1000
_COPIES = 2


class Peer(NamedTuple):
    process: str
    """Names it for as long as it runs."""
    url: str
    has_redis: bool
    is_stopping: bool


FindPeers = Callable[[], Awaitable[Sequence[Peer]]]
"""Raises StoreError. It is asked each time, so that no key goes to an address that was reused."""


class UsagePeers:
    """The `Replicator`'s client for other gateways."""

    def __init__(self, find: FindPeers, admin_key: str, demand_key: str) -> None:
        self._find = find
        headers = {"x-api-key": admin_key, "authorization": f"Bearer {demand_key}"}
        # Admin ports have no TLS, and loading certificates takes a while.
        self._http = httpx.AsyncClient(
            headers=headers, timeout=_TIMEOUT_S, trust_env=False, verify=False
        )

    async def give(self, rows: Sequence[Row]) -> bool:
        """Says whether any has taken them."""
        takers = 0
        with contextlib.suppress(StoreError):
            for peer in await self._find():
                if peer.has_redis and not peer.is_stopping and takers < _COPIES:
                    takers += await self._give_to(peer, rows)
        return bool(takers)

    async def collect(self) -> list[Row] | None:
        """What gateways without Redis have counted, or None if there are none."""
        if not (peers := [peer for peer in await self._find() if not peer.has_redis]):
            return None
        rows: list[Row] = []
        for peer in peers:
            with contextlib.suppress(httpx.HTTPError, ValueError):
                reply = await self._http.get(peer.url + USAGE_PATH, headers={"accept": ROWS_TYPE})
                content_type = reply.raise_for_status().headers.get("content-type", "")
                rows += from_export(reply.content, content_type, peer.process)
        return rows

    async def close(self) -> None:
        await self._http.aclose()

    async def _give_to(self, peer: Peer, rows: Sequence[Row]) -> bool:
        try:
            for at in range(0, len(rows), _BATCH_ROWS):
                lines = as_lines(rows[at : at + _BATCH_ROWS])
                (await self._http.post(peer.url + USAGE_PATH, content=lines)).raise_for_status()
        except httpx.HTTPError:
            return False
        return True
