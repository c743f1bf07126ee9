"""One gateway's copy of usage, in SQLite so that a year of it takes no memory."""

import asyncio
import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import astuple

from tokenyard_gateway.tenancy.usage.rows import Row, StoreError, Used

T = TypeVar("T")

_FORMAT = 1
_TIMEOUT_S = 5.0
_TABLE = """
    CREATE TABLE IF NOT EXISTS usage (
        day, tenant, model, run, requests, prompt_tokens, cached_tokens, output_tokens, cost,
        PRIMARY KEY (day, tenant, model, run))
"""
_MERGE = """
    INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO UPDATE
    SET requests = ?5, prompt_tokens = ?6, cached_tokens = ?7, output_tokens = ?8, cost = ?9
    WHERE ?5 + ?6 + ?8 > requests + prompt_tokens + output_tokens
"""
_BY_TENANT = """
    SELECT tenant, sum(requests), sum(cost) FROM usage WHERE day BETWEEN ? AND ? GROUP BY tenant
"""
_SELECT = "SELECT * FROM usage WHERE day BETWEEN ?1 AND ?2 AND (?3 IS NULL OR tenant = ?3)"


class Ledger:
    """The `UsageRecorder` owns it. Without a path, it lasts as long as the process.

    Several gateways may share one file. Every method raises StoreError.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._temporary: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    async def merge(self, rows: Sequence[Row]) -> None:
        values = ((*key, run, *astuple(used)) for run, key, used in rows)
        if rows:
            await self._use(lambda database: database.executemany(_MERGE, values).close())

    async def read(
        self, first: str, last: str, tenant: str | None, take: Callable[[Iterator[Row]], T]
    ) -> T:
        """What `take` makes, in a thread, of the rows of those days."""

        def read(database: sqlite3.Connection) -> T:
            found = database.execute(_SELECT, (first, last, tenant))
            return take((row[3], row[:3], Used(*row[4:])) for row in found)

        return await self._use(read)

    async def by_tenant(self, first: str, last: str) -> dict[str, Used]:
        """Only requests and cost."""

        def read(database: sqlite3.Connection) -> dict[str, Used]:
            found = database.execute(_BY_TENANT, (first, last))
            return {tenant: Used(requests, cost=cost) for tenant, requests, cost in found}

        return await self._use(read)

    async def days(self) -> list[str]:
        query = "SELECT DISTINCT day FROM usage ORDER BY day DESC"
        return await self._use(lambda database: [day for [day] in database.execute(query)])

    async def forget_before(self, day: str) -> None:
        query = "DELETE FROM usage WHERE day < ?"
        await self._use(lambda database: database.execute(query, [day]).close())

    def close(self) -> None:
        with self._lock:
            if self._temporary:
                self._temporary.close()

    async def _use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        def use() -> T:
            with self._lock, self._connect() as database, database:
                [version] = database.execute("PRAGMA user_version").fetchone()
                if version > _FORMAT:
                    raise StoreError(f"{self._path} is from a newer tokenyard; upgrade this one")
                if not version:
                    database.execute(_TABLE)
                    database.execute(f"PRAGMA user_version = {_FORMAT}")
                return work(database)

        try:
            return await asyncio.to_thread(use)
        except (sqlite3.Error, OSError, OverflowError) as error:
            raise StoreError(f"{self._path or 'A temporary file'}: {error}") from error

    def _connect(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        if self._path is None:
            self._temporary = self._temporary or sqlite3.connect("", check_same_thread=False)
            return contextlib.nullcontext(self._temporary)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return contextlib.closing(sqlite3.connect(self._path, _TIMEOUT_S))
