"""The list of requests that the dashboard shows: newest first, and filtered."""

import heapq
from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec import Struct

from tokenyard_core.wire.explanation import Outcome, outcome, verdict
from tokenyard_core.wire.request_record import RequestRecord
from tokenyard_gateway.pacing import paced
from tokenyard_gateway.telemetry.request_log import RequestLog

MAX_ROWS = 1000
TROUBLE, ANY = "trouble", "any"


@dataclass(frozen=True, slots=True)
class Search:
    outcome: str = TROUBLE
    model: str = ""
    tenant: str = ""
    limit: int = 50


class RequestRow(Struct):
    id: str
    ended_at: float
    tenant: str
    model: str | None
    outcome: Outcome
    verdict: str
    repeats: int = 0
    """Earlier refusals of the same tenant, for which this row stands too."""


async def search(log: RequestLog, wanted: Search) -> list[RequestRow]:
    """A tenant at its limit takes one row, unless its refusals are what is asked for."""
    rows: list[RequestRow] = []
    folded: dict[str, RequestRow] = {}
    async for record in _newest_first(log, wanted):
        kind = outcome(record)
        if kind == "limited" and record.tenant in folded:
            folded[record.tenant].repeats += 1
        elif wanted.outcome in (TROUBLE, ANY, kind):
            if len(rows) == wanted.limit:
                break
            called = record.adapter or record.model
            row = RequestRow(
                record.id, record.ended_at, record.tenant, called, kind, verdict(record)
            )
            rows.append(row)
            if kind == "limited" and wanted.outcome != kind:
                folded[record.tenant] = row
    return rows


async def _newest_first(log: RequestLog, wanted: Search) -> AsyncIterator[RequestRecord]:
    kept = [log.notable, log.limited] + ([] if wanted.outcome == TROUBLE else [log.recent])
    copies = [reversed(list(each)) for each in kept]
    seen: set[int] = set()
    async for record in paced(heapq.merge(*copies, key=lambda it: -it.ended_at)):
        is_called = not wanted.model or wanted.model in (record.model, record.adapter)
        if is_called and wanted.tenant in ("", record.tenant) and id(record) not in seen:
            seen.add(id(record))
            yield record
