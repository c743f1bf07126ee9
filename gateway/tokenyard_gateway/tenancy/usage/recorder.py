"""Counts usage in memory as requests end, and writes it out off the request path."""

import asyncio
import hashlib
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import UTC, date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from tokenyard_core.durations import DAY_S
from tokenyard_gateway.routing.types import Usage
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.tenancy.usage.ledger import Ledger
from tokenyard_gateway.tenancy.usage.peers import FindPeers, UsagePeers
from tokenyard_gateway.tenancy.usage.rows import Row, StoreError, Used, tagged

if TYPE_CHECKING:
    from tokenyard_gateway.tenancy.usage.replicator import Replicator

T = TypeVar("T")

_Key = tuple[str, str, str, str]
"""The day, the name of the API key, the tenant and the model."""

_log = logging.getLogger(__name__)
_WRITE_EVERY_S = 0.5
_RETIRE_EVERY_S = 60.0


class _Outbox:
    """The recorder's rows that one place has yet to be told of."""

    def __init__(
        self, row_of: Callable[[_Key], Row], write: Callable[[Sequence[Row]], Awaitable[None]]
    ) -> None:
        self.keys: set[_Key] = set()
        self._keys_under_way: set[_Key] = set()
        self._row_of = row_of
        self._write = write
        self._writing = asyncio.Lock()
        self._warned = False

    def owes(self, key: _Key) -> bool:
        return key in self.keys or key in self._keys_under_way

    async def flush(self) -> None:
        """Raises StoreError."""
        async with self._writing:
            # Those of a write that failed are still here. A row that grows meanwhile is added anew.
            self._keys_under_way |= self.keys
            self.keys.clear()
            if self._keys_under_way:
                await self._write(list(map(self._row_of, self._keys_under_way)))
                self._keys_under_way.clear()

    async def try_flush(self) -> None:
        try:
            await self.flush()
            self._warned = False
        except StoreError as error:
            if not self._warned:
                _log.warning("Keeping usage until it can be written: %s", error)
            self._warned = True

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_EVERY_S)
            await self.try_flush()


class UsageRecorder:
    """What this gateway process has served, by day, tenant and model."""

    def __init__(self, settings: Settings, find_peers: FindPeers | None = None) -> None:
        self.is_durable = bool(settings.redis_url or settings.state_dir)
        self._run = secrets.token_hex(8)
        self._rows: dict[_Key, Used] = {}
        self._retired: dict[tuple[str, str], Used] = {}
        self.times_limited: dict[str, int] = {}
        self._day = ""
        self._day_ends_at = 0.0
        self.ledger = Ledger(_ledger_path(settings))
        self._outboxes = [_Outbox(self._row_of, self.ledger.merge)]
        self.replicator: Replicator | None = None
        if url := settings.redis_url:
            from tokenyard_gateway.tenancy.usage import replicator

            peers = None
            if find_peers and settings.admin_key and settings.demand_key:
                peers = UsagePeers(find_peers, settings.admin_key, settings.demand_key)
            self.replicator = replicator.Replicator(self._run, self.ledger, url, peers)
            self._outboxes.append(_Outbox(self._row_of, self.replicator.send))

    def record(
        self,
        tenant: str,
        model: str,
        usage: Usage | None,
        cost: float | None,
        requests: int = 1,
        api_key: str = "",
    ) -> None:
        if (now := time.time()) >= self._day_ends_at:
            self._day = datetime.fromtimestamp(now, UTC).date().isoformat()
            self._day_ends_at = (now // DAY_S + 1) * DAY_S
        key = self._day, api_key, tenant, model
        if (used := self._rows.get(key)) is None:
            used = self._rows[key] = Used()
        for outbox in self._outboxes:
            outbox.keys.add(key)
        used.requests += requests
        if usage is not None and usage.plausible():
            used.prompt_tokens += usage.prompt_tokens
            used.cached_tokens += usage.cached_tokens or 0
            used.output_tokens += usage.output_tokens
        if cost is not None:
            used.cost = (used.cost or 0.0) + cost

    def show(self, tenant: str, model: str, used: Used) -> None:
        """In this gateway's metrics alone, for usage that `restate` bills."""
        self._retired.setdefault((tenant, model), Used()).add(used)

    async def restate(self, rows: Sequence[Row]) -> None:
        """The totals so far of a run that is no gateway's. Repeating them bills nothing more.

        Raises StoreError unless they now outlive this gateway.
        """
        await self.ledger.merge(rows)
        if self.replicator:
            await self.replicator.share(rows)

    def limited(self, tenant: str) -> None:
        self.times_limited[tenant] = self.times_limited.get(tenant, 0) + 1

    async def export(
        self, first: date, last: date, tenant: str | None, take: Callable[[Iterator[Row]], T]
    ) -> T:
        """Raises StoreError, since a bill with rows missing is worse than none."""
        await self._outboxes[0].flush()
        if self.replicator:
            await self.replicator.refresh(first, last)
        return await self.ledger.read(str(first), str(last), tenant, take)

    async def by_tenant(self, first: date, last: date) -> dict[str, Used]:
        """All of its own, and what it has heard of the others'. Raises StoreError."""
        await self._outboxes[0].flush()
        return await self.ledger.by_tenant(str(first), str(last))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for writer in (*self._outboxes, self.replicator):
                    if writer:
                        tasks.create_task(writer.run())
                while True:
                    await asyncio.sleep(_RETIRE_EVERY_S)
                    self._retire_past_days()
        finally:
            for outbox in self._outboxes:
                await outbox.try_flush()
            if self.replicator:
                await self.replicator.leave()
            self.ledger.close()

    def _row_of(self, key: _Key) -> Row:
        day, api_key, tenant, model = key
        return tagged(self._run, api_key), (day, tenant, model), replace(self._rows[key])

    def _retire_past_days(self) -> None:
        # Yesterday stays, for a clock that is set back over midnight.
        yesterday = str(datetime.fromtimestamp(time.time() - DAY_S, UTC).date())
        for key in [it for it in self._rows if it[0] < yesterday]:
            if not any(outbox.owes(key) for outbox in self._outboxes):
                self._retired.setdefault(key[2:], Used()).add(self._rows.pop(key))

    def served(self) -> list[tuple[tuple[str, ...], Used]]:
        """By keys that end in a tenant and a model. A pair's total is the sum of its entries."""
        return [*self._retired.items(), *self._rows.items()]


def _ledger_path(settings: Settings) -> Path | None:
    folder = settings.state_dir
    if folder is None or not settings.redis_url:
        return folder and folder / "usage.sqlite"
    from tokenyard_gateway.transport.redis_channel import database_of

    if not os.access(next(it for it in (folder, *folder.parents) if os.path.exists(it)), os.W_OK):
        _log.warning("%s cannot be written, so its copy of usage ends with this gateway", folder)
        return None
    # Installations may share a state folder, and must not be given each other's rows.
    digest = hashlib.sha256(database_of(settings.redis_url).encode()).hexdigest()
    return folder / f"usage-{digest[:12]}.sqlite"
