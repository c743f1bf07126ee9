"""Stored batches.

batches/OWNER/ID          a `Batch` as it was made, and later as it ended
journal/ID/SERIAL         each state in between. It is written only if it is absent
content/OWNER/ID/NAME     the segments of results that entries name
open/OWNER.ID.FILE        marks a batch that has work, a bill or tidying left
"""

import re
import secrets
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokenyard_core.durations import DAY_S
from tokenyard_gateway.batches.files import content_folder
from tokenyard_gateway.batches.records import BATCH_ID, FILE_ID, KEPT_S, Batch, Segment, created_at
from tokenyard_gateway.batches.store import Store, each

MAX_WINDOW_S = 7 * DAY_S

_MARK = re.compile(rf"([0-9a-f]+)\.({BATCH_ID.pattern})\.({FILE_ID.pattern})")
_HALF_MADE_S = 3600


class Mark(NamedTuple):
    owner: str
    batch_id: str
    file_id: str

    @classmethod
    def of(cls, batch: Batch) -> "Mark":
        return cls(batch.owner, batch.id, batch.input.id)

    @property
    def path(self) -> str:
        return f"open/{'.'.join(self)}"


class Journals:
    """A gateway's view of every tenant's batches. It keeps nothing itself."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def create(self, batch: Batch) -> None:
        # The mark is first, so that no batch exists which gateways would not find.
        await self._store.put(Mark.of(batch).path, b"")
        await self._store.put(_saved_path(batch), msgspec.json.encode(batch), if_absent=True)

    async def save(self, batch: Batch) -> None:
        await self._store.put(_saved_path(batch), msgspec.json.encode(batch))

    async def find(self, owner: str, batch_id: str, known: Batch | None = None) -> Batch | None:
        """As it is now. An earlier state that is `known` shortens the search."""
        if not BATCH_ID.fullmatch(batch_id):
            return None
        if known is None or known.owner != owner:
            known = await self._saved(owner, batch_id)
        if known is None or known.ended_at:
            return known
        last = await self.last_entry(known)
        saved = await self._saved(owner, batch_id)
        return last if saved and not saved.ended_at else saved

    async def last_entry(self, batch: Batch) -> Batch:
        """Serials have no gaps, so it is found by doubling and then halving."""
        step, is_overshot = 1, False
        while step:
            found = await self._entry(batch.id, batch.serial + step)
            batch, is_overshot = found or batch, is_overshot or not found
            step = step // 2 if is_overshot else step * 2
        return batch

    async def append(self, changed: Batch, segment: Segment | None = None) -> Batch | None:
        """Makes the entry after the one that `changed` was made from, unless another has."""
        entry = replace(changed, serial=changed.serial + 1, segment=segment)
        path = f"journal/{entry.id}/{entry.serial}"
        if not await self._store.put(path, msgspec.json.encode(entry), if_absent=True):
            return None
        # The journal of a batch that has ended is deleted, and then every serial is free again.
        saved = await self._saved(entry.owner, entry.id)
        if saved is None or saved.ended_at:
            await self._store.delete(path)
            return None
        return entry

    async def add_segment(
        self, batch: Batch, requests: list[int], output: bytes, errors: bytes
    ) -> Segment:
        """It counts for nothing until an entry names it."""
        segment = Segment(secrets.token_hex(8), requests, len(output), len(errors))
        await self._store.put(_segment_path(batch, segment), output + errors)
        return segment

    async def segments(self, batch: Batch, after_serial: int = 0) -> AsyncIterator[Segment]:
        serials = range(after_serial + 1, batch.serial + 1)
        async for entry in each(partial(self._entry, batch.id), serials):
            if entry is None:
                raise self._store.failure(f"an entry of {batch.id} is missing")
            if entry.segment:
                yield entry.segment

    async def read_segment(self, batch: Batch, segment: Segment) -> bytes:
        if (data := await self._store.get(_segment_path(batch, segment))) is None:
            raise self._store.failure(f"results of {batch.id} are missing")
        return data

    async def ids(self, owner: str) -> list[str]:
        """Oldest first."""
        return sorted(filter(BATCH_ID.fullmatch, await self._store.names(f"batches/{owner}")))

    async def marks(self) -> list[Mark]:
        found = map(_MARK.fullmatch, await self._store.names("open"))
        return [Mark(*it.groups()) for it in found if it]

    async def close(self, mark: Mark) -> None:
        await self._store.delete_folder(f"journal/{mark.batch_id}")
        await self._store.delete_folder(content_folder(mark.owner, mark.batch_id))
        await self._store.delete(mark.path)

    async def sweep(self, now: float) -> None:
        for name in await self._store.names("batches"):
            batch_id = name.partition("/")[2]
            if BATCH_ID.fullmatch(batch_id) and now > created_at(batch_id) + MAX_WINDOW_S + KEPT_S:
                await self._store.delete(f"batches/{name}")
        for mark in await self.marks():
            is_old = now > created_at(mark.batch_id) + _HALF_MADE_S
            if is_old and not await self._saved(mark.owner, mark.batch_id):
                await self.close(mark)

    async def _saved(self, owner: str, batch_id: str) -> Batch | None:
        return await self._store.read(f"batches/{owner}/{batch_id}", Batch)

    async def _entry(self, batch_id: str, serial: int) -> Batch | None:
        return await self._store.read(f"journal/{batch_id}/{serial}", Batch)


def _saved_path(batch: Batch) -> str:
    return f"batches/{batch.owner}/{batch.id}"


def _segment_path(batch: Batch, segment: Segment) -> str:
    return f"{content_folder(batch.owner, batch.id)}/{segment.name}"
