"""Keeps a gateway's ledger and Redis equal, so that either can be rebuilt from the other.

Each round compares today, yesterday and one older day in turn. It compares all days when there is
reason to: Redis has failed, has forgotten this gateway's last round, or another has repaired it.
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from functools import partial
from math import inf

from tokenyard_gateway.tenancy.usage.ledger import Ledger
from tokenyard_gateway.tenancy.usage.peers import UsagePeers
from tokenyard_gateway.tenancy.usage.redis_store import KEPT_DAYS, RedisStore
from tokenyard_gateway.tenancy.usage.rows import Row, StoreError

_log = logging.getLogger(__name__)
_ROUND_S = 1.0
_LONGEST_PAUSE_S = 30.0
_PAUSE_PER_WORK = 20
"""With many tenants a round takes long, and rounds become rarer."""
_COLLECT_EVERY_S = 0.25
_RECENT_DAYS = 3
"""Tomorrow, for clocks that are ahead, today and yesterday."""
_REPAIRED = "repaired"
_LAST_CHANCE_S = 20.0


class Replicator:
    """The `UsageRecorder` of a gateway with Redis has one, for as long as it runs."""

    def __init__(self, run: str, ledger: Ledger, redis_url: str, peers: UsagePeers | None) -> None:
        self._ledger = ledger
        self._redis = RedisStore(redis_url)
        self._peers = peers
        self._own_mark = f"run:{run}"
        self._marks: tuple[bytes | None, bytes | None] | None = None
        """Its own and `_REPAIRED`, as of the last round. None when every day is in doubt."""
        self._has_unsent_rows = False
        """Kept apart from `_marks`, which a round that is under way would overwrite."""
        self._older_days: list[str] = []
        self.heard_at = -inf
        """When it last read today's rows, by the monotonic clock."""

    async def send(self, rows: Sequence[Row]) -> None:
        """The gateway's own. Raises StoreError unless they now outlive it."""
        try:
            await self._redis.write(rows)
        except StoreError:
            self._has_unsent_rows = True
            if not (self._peers and await self._peers.give(rows)):
                raise

    async def share(self, rows: Sequence[Row]) -> None:
        """Those of which Redis may have a newer copy. Raises StoreError."""
        await self._redis.merge(rows)

    async def adopt(self, rows: Sequence[Row]) -> None:
        """Another gateway's. Raises StoreError."""
        await self._ledger.merge(rows)
        oldest_recent = _kept_days()[_RECENT_DAYS - 1]
        if any(day < oldest_recent for _, (day, _, _), _ in rows):
            self._has_unsent_rows = True

    async def refresh(self, first: date, last: date) -> None:
        """Raises StoreError unless the ledger now has all that Redis has of those days."""
        await self._compare(it for it in _kept_days() if str(first) <= it <= str(last))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            if self._peers:
                tasks.create_task(self._collect(self._peers))
            while True:
                began_at, pause_s = time.monotonic(), 0.0
                with contextlib.suppress(StoreError):
                    if not await self._round():
                        pause_s = _PAUSE_PER_WORK * (time.monotonic() - began_at)
                await asyncio.sleep(min(max(pause_s, _ROUND_S), _LONGEST_PAUSE_S))

    async def leave(self) -> None:
        """A pod's ledger goes with it, so in a cluster this waits for someone to take its rows."""
        give_up_at = time.monotonic() + (_LAST_CHANCE_S if self._peers else 0.0)
        try:
            while await self._ledger.days() and not await self._hand_over():
                if time.monotonic() >= give_up_at:
                    raise StoreError("Redis does not take it")
                await asyncio.sleep(_ROUND_S)
        except StoreError as error:
            _log.warning("Usage is left in the state folder, for the next gateway there: %s", error)
        finally:
            await self._redis.close()
            if self._peers:
                await self._peers.close()

    async def _round(self) -> bool:
        """Says whether it compared every day."""
        expected = None if self._has_unsent_rows else self._marks
        self._marks, self._has_unsent_rows = None, False
        found = await self._redis.mark(self._own_mark), await self._redis.mark(_REPAIRED)
        await self._redis.set_mark(self._own_mark, mark := secrets.token_bytes(8))
        days = _kept_days()
        if not self._older_days:
            await self._ledger.forget_before(days[-1])
            held = set(await self._ledger.days())
            self._older_days = [day for day in days[_RECENT_DAYS:] if day in held]
        if found == expected:
            days = days[:_RECENT_DAYS] + self._older_days[-1:]
            del self._older_days[-1:]
        await self._compare(days)
        # Only now, so that a round that fails or is cancelled leaves every day in doubt.
        self._marks = mark, found[1]
        return found != expected

    async def _compare(self, days: Iterable[str]) -> None:
        held, recent = set(await self._ledger.days()), _kept_days()[:_RECENT_DAYS]
        is_repaired = False
        for day in days:
            asked_at, theirs = time.monotonic(), await self._redis.read(day)
            if theirs or day in held:
                to_take, to_give = await self._ledger.read(day, day, None, partial(_ahead, theirs))
                await self._ledger.merge(to_take)
                await self._redis.merge(to_give)
                is_repaired = is_repaired or (bool(to_give) and day not in recent)
            if day == recent[1]:
                self.heard_at = max(self.heard_at, asked_at)
        if is_repaired:
            await self._redis.set_mark(_REPAIRED, secrets.token_bytes(8))

    async def _hand_over(self) -> bool:
        """Says whether all its rows are also elsewhere."""
        try:
            await self._round()
            is_in_redis = True
        except StoreError:
            is_in_redis = False
        if self._peers is None:
            return is_in_redis
        # Redis may be the next to stop, before the others have read the latest rows from it.
        days = await self._ledger.days()
        for day in days[:_RECENT_DAYS] if is_in_redis else days:
            if not await self._peers.give(await self._ledger.read(day, day, None, list)):
                return is_in_redis
        return True

    async def _collect(self, peers: UsagePeers) -> None:
        """Gateways without Redis forget their usage when those that have it replace them."""
        while True:
            try:
                if (rows := await peers.collect()) is None:
                    return
                await self.adopt(rows)
            except StoreError:
                await asyncio.sleep(_ROUND_S)
            await asyncio.sleep(_COLLECT_EVERY_S)


def _kept_days() -> list[str]:
    """The latest first."""
    tomorrow = datetime.now(UTC).date() + timedelta(days=1)
    return [str(tomorrow - timedelta(days=back)) for back in range(KEPT_DAYS + 3)]


def _ahead(theirs: Sequence[Row], ours: Iterator[Row]) -> tuple[list[Row], list[Row]]:
    """The rows that are newer in theirs, and those that are newer in ours."""
    newer_there = {row[:2]: row for row in theirs}
    newer_here = []
    for row in ours:
        other = newer_there.get(row[:2])
        if other is None or other[2].progress < row[2].progress:
            newer_here.append(row)
        if other is not None and other[2].progress <= row[2].progress:
            del newer_there[row[:2]]
    return list(newer_there.values()), newer_here
