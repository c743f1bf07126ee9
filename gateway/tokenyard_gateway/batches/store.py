"""The `--files` folder or bucket, as the few operations that every kind of store has."""

import asyncio
import contextlib
import logging
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec

from tokenyard_core.logs import RateLimitedLog
from tokenyard_gateway.errors import GatewayError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

T = TypeVar("T")
U = TypeVar("U")

FORMAT = "v1"
"""The folder that everything is in. A layout that this code could not read takes another."""

_AT_ONCE = 32
_TIMEOUT_S = 30.0


class StoreUnavailableError(GatewayError):
    def __init__(self) -> None:
        message = "The gateway cannot use its file store (--files). Its log says why."
        super().__init__(503, "files_unavailable", message, retry_after_s=2)


class Listed(NamedTuple):
    path: str
    size: int
    written_at: float


class Store:
    """A gateway has one for its life. Every method raises `StoreUnavailableError`.

    An object appears whole or not at all. A folder is made only once something is written to it.
    """

    def __init__(self, url: str) -> None:
        self.failures = 0
        self._url = f"{url.rstrip('/')}/{FORMAT}"
        self._folder = None if "://" in url else Path(self._url)
        self._opened: ObjectStore | None = None
        self._log = RateLimitedLog(logging.getLogger(__name__))

    async def put(self, path: str, data: bytes | bytearray, *, if_absent: bool = False) -> bool:
        """Says whether it was written. A write that raises may have been made all the same."""
        from obstore.exceptions import AlreadyExistsError

        with self._reported():
            try:
                await self._open().put_async(
                    path, data, mode="create" if if_absent else "overwrite", use_multipart=False
                )
            except AlreadyExistsError:
                return False
            if self._folder:
                await asyncio.to_thread(_flush_to_disk, self._folder / path)
        return True

    async def get(self, path: str) -> bytes | None:
        if not self._is_unused():
            with self._reported(), contextlib.suppress(FileNotFoundError):
                return bytes(await (await self._open().get_async(path)).bytes_async())
        return None

    async def get_range(self, path: str, start: int, end: int) -> bytes | None:
        with self._reported(), contextlib.suppress(FileNotFoundError):
            return bytes(await self._open().get_range_async(path, start=start, end=end))
        return None

    async def read(self, path: str, kind: type[T]) -> T | None:
        data = await self.get(path)
        try:
            return None if data is None else msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise self.failure(f"{path} holds what no gateway wrote: {error}") from None

    async def walk(self, folder: str) -> AsyncIterator[Listed]:
        """At any depth, and in no order."""
        if not self._is_unused():
            with self._reported():
                async for page in self._open().list(folder, chunk_size=500):
                    for it in page:
                        yield Listed(it["path"], it["size"], it["last_modified"].timestamp())

    async def names(self, folder: str) -> list[str]:
        return [it.path.removeprefix(f"{folder}/") async for it in self.walk(folder)]

    async def delete(self, path: str) -> None:
        with self._reported(), contextlib.suppress(FileNotFoundError):
            await self._open().delete_async(path)

    async def delete_folder(self, folder: str) -> None:
        async for _ in each(self.delete, [it.path async for it in self.walk(folder)]):
            pass

    def failure(self, cause: str) -> StoreUnavailableError:
        self.failures += 1
        self._log.warning("Cannot use %s for batches: %s", self._url, cause)
        return StoreUnavailableError()

    def _is_unused(self) -> bool:
        return not (self._opened or self._folder is None or os.path.exists(self._folder))

    def _open(self) -> "ObjectStore":
        if self._opened is None and self._folder:
            from obstore.store import LocalStore

            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._opened = LocalStore(self._folder, automatic_cleanup=True)
        elif self._opened is None:
            from tokenyard_core.sources.buckets import connect

            self._opened = connect(self._url, timeout_s=_TIMEOUT_S)
        return self._opened

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        from tokenyard_core.sources.errors import FetchError

        try:
            yield
        except (BaseError, FetchError, OSError, ValueError) as error:
            # The body of a bucket's reply may quote a key's id.
            raise self.failure(re.split(r"\n|<", str(error))[0]) from None


async def each(call: Callable[[T], Awaitable[U]], items: Sequence[T]) -> AsyncIterator[U]:
    """In order, but several at once, since a bucket takes tens of milliseconds over each."""
    for at in range(0, len(items), _AT_ONCE):
        for result in await asyncio.gather(*map(call, items[at : at + _AT_ONCE])):
            yield result


def _flush_to_disk(path: Path) -> None:
    """Or a power cut could leave it empty."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        os.fsync(file.fileno())
