"""Stored files.

    files/OWNER/ID         a `File`, written last
    content/OWNER/KEY/N    its bytes, in parts of one size

Parts are objects of their own, so an upload that is cut off leaves nothing that a listing misses.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection

import msgspec

from tokenyard_core.durations import DAY_S
from tokenyard_gateway.batches.records import FILE_ID, File, content_key, file_expires_at
from tokenyard_gateway.batches.store import Store, StoreUnavailableError
from tokenyard_gateway.errors import GatewayError

PART_BYTES = 4 * 2**20
READ_BYTES = 2**20

_LEAST_OBJECT_BYTES = 4096
"""So that the limit on bytes is also one on the number of files."""
_ABANDONED_S = DAY_S


class ContentGoneError(Exception):
    pass


class ContentWriter:
    """Takes one file's bytes. It holds at most a part of them."""

    def __init__(self, store: Store, owner: str, key: str) -> None:
        self.size = 0
        self._store = store
        self._folder = content_folder(owner, key)
        self._part = bytearray()
        self._writing: asyncio.Task[bool] | None = None

    async def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            taken = rest[: PART_BYTES - len(self._part)]
            self._part += taken
            self.size += len(taken)
            rest = rest[len(taken) :]
            if len(self._part) == PART_BYTES:
                await self.flush()

    async def flush(self) -> None:
        """For the caller, only at the end."""
        if part := self._part:
            self._part = bytearray()
            path = f"{self._folder}/{(self.size - 1) // PART_BYTES}"
            self._writing = asyncio.create_task(self._store.put(path, part))
            await asyncio.shield(self._writing)

    async def discard(self) -> None:
        """A write cannot be called back, so one that is under way ends first."""
        if self._writing:
            await asyncio.gather(self._writing, return_exceptions=True)
            with contextlib.suppress(StoreUnavailableError):
                await self._store.delete_folder(self._folder)


class Files:
    """A gateway's view of every tenant's files. It keeps nothing itself."""

    def __init__(self, store: Store, limit_bytes: int) -> None:
        self._store = store
        self._limit_bytes = limit_bytes

    def writer(self, owner: str, key: str) -> ContentWriter:
        return ContentWriter(self._store, owner, key)

    async def add(self, owner: str, file: File) -> None:
        await self._store.put(f"files/{owner}/{file.id}", msgspec.json.encode(file))

    async def find(self, owner: str, file_id: str) -> File | None:
        if not _is_live(file_id):
            return None
        return await self._store.read(f"files/{owner}/{file_id}", File)

    async def ids(self, owner: str) -> list[str]:
        """Oldest first."""
        return sorted(filter(_is_live, await self._store.names(f"files/{owner}")))

    async def read(self, owner: str, file: File, start: int, end: int) -> bytes:
        folder, pieces = content_folder(owner, content_key(file.id)), []
        while start < end:
            number, offset = divmod(start, PART_BYTES)
            stop = min(offset + end - start, PART_BYTES)
            if not (piece := await self._store.get_range(f"{folder}/{number}", offset, stop)):
                raise ContentGoneError
            pieces.append(piece)
            start += len(piece)
        return b"".join(pieces)

    async def stream(self, owner: str, file: File) -> AsyncIterator[bytes]:
        for start in range(0, file.size, READ_BYTES):
            yield await self.read(owner, file, start, min(start + READ_BYTES, file.size))

    async def unlist(self, owner: str, file_id: str) -> None:
        await self._store.delete(f"files/{owner}/{file_id}")

    async def delete_content(self, owner: str, key: str) -> None:
        await self._store.delete_folder(content_folder(owner, key))

    async def room_bytes(self, owner: str) -> int:
        """Uploads under way, and the results of open batches, take room too."""
        room = self._limit_bytes
        async for part in self._store.walk(f"content/{owner}"):
            room -= max(part.size, _LEAST_OBJECT_BYTES)
        return room

    def no_room(self) -> GatewayError:
        message = (
            f"Your files may take {self._limit_bytes:,} bytes in all. "
            "Delete some with DELETE /v1/files/ID, or ask for a higher --files-limit."
        )
        return GatewayError(413, "storage_limit_exceeded", message)

    async def sweep(self, in_use: Collection[str], now: float) -> None:
        """Deletes what has expired, and content that no file has. `in_use` has content keys."""
        kept = set(in_use)
        for name in await self._store.names("files"):
            owner, _, file_id = name.partition("/")
            if FILE_ID.fullmatch(file_id) and file_expires_at(file_id) <= now:
                await self.unlist(owner, file_id)
                if content_key(file_id) not in in_use:
                    await self.delete_content(owner, content_key(file_id))
            else:
                kept.add(content_key(file_id))
        written_at: dict[str, float] = {}
        async for part in self._store.walk("content"):
            folder = part.path.rpartition("/")[0]
            written_at[folder] = max(written_at.get(folder, 0.0), part.written_at)
        for folder, last_at in written_at.items():
            if folder.rpartition("/")[2] not in kept and now - last_at > _ABANDONED_S:
                await self._store.delete_folder(folder)


def content_folder(owner: str, key: str) -> str:
    return f"content/{owner}/{key}"


def _is_live(file_id: str) -> bool:
    return bool(FILE_ID.fullmatch(file_id)) and time.time() < file_expires_at(file_id)
