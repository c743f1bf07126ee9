"""A size-bounded folder of downloads, which any number of processes share through file locks.

entries/DIGEST/   Whole and verified. It appears by one rename, and is named by its content.
partial/KEY/      A download under way, or one that was killed and can be resumed.
compiled/NAME/    An engine's compiled kernels.
*/NAME.lock       Locked by whoever uses NAME. It holds NAME's size, and its time of
                  modification is that of the last use. NAME stays until that time has passed.
known/KEY         A link to the entry that a source, or one state of it, last gave.
room.lock         Locked while room is counted and made.
"""

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Self

from tokenyard_core.sources.errors import FetchError, Reason
from tokenyard_runtime.downloads import compile_caches
from tokenyard_runtime.downloads.locks import lock, try_lock

_DEFAULT_DISK_SHARE = 0.9
_LOCK_POLL_S = 0.1


class Entry:
    """A folder that no process evicts until this is released."""

    def __init__(self, folder: Path, held: FileIO) -> None:
        self.folder, self._held = folder, held
        self.commit: str | None = None
        """The state of its source, where `fetch` has learnt that."""
        self.is_copy = False
        """Whether `fetch` has just had it from a keeper."""

    def keep_for(self, seconds: float) -> None:
        """Count it as used, and keep it this long even once it is released."""
        until = max(time.time() + seconds, os.fstat(self._held.fileno()).st_mtime)
        try:
            os.utime(self._held.fileno(), (until, until))
        except PermissionError:  # Only a file's owner may choose its time.
            os.utime(self._held.fileno())

    def release(self) -> None:
        if not self._held.closed:
            with self._held, contextlib.suppress(OSError):
                self.keep_for(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


@dataclass(frozen=True, slots=True, order=True)
class _Item:
    used_at: float
    size: int
    folder: Path


class Cache:
    """A handle on the folder, which holds all state. With no limit, 10% of the disk stays free."""

    def __init__(self, root: Path, limit_bytes: int | None = None) -> None:
        self.root, self._limit_bytes = root.resolve(), limit_bytes

    def hold(self, path: Path) -> Entry | None:
        """The entry that this path is in, or that it links into."""
        path, entries = Path(os.path.realpath(path)), self.root / "entries"
        folder = next((each for each in (path, *path.parents) if each.parent == entries), None)
        if folder is None or not folder.is_dir():
            return None
        entry = Entry(folder, lock(_lock_of(folder), shared=True))
        if folder.is_dir():
            return entry
        entry.release()
        return None

    def hold_compile_cache(self, folder: Path) -> Entry:
        """Make it, for an engine whose user is not known here."""
        folder.parent.mkdir(parents=True, exist_ok=True)
        entry = Entry(folder, lock(_lock_of(folder), shared=True))
        compile_caches.make(folder)
        return entry

    def trim(self) -> None:
        """Evict kernels, by which engines pass the bound with no download.

        Weights go only for a download: in a cache that was filled ahead, they are the one copy.
        """
        with lock(self.root / "room.lock"):
            if (wished := self._shortfalls(None, 0, 0)[1]) > 0:
                kernels = [it for it in self._items() if it.folder.parent.name == "compiled"]
                self._evict(kernels, 0, wished)

    def clear_unused(self) -> None:
        """Evict all weights that nobody holds."""
        with lock(self.root / "room.lock"):
            weights = [it for it in self._items() if it.folder.parent.name == "entries"]
            self._evict(weights, 0, sum(each.size for each in weights))

    def recall(self, key: str) -> Entry | None:
        return self.hold(self.root / "known" / key)

    def remember(self, key: str, entry: Entry) -> None:
        replace_link(self.root / "known" / key, Path("..", "entries", entry.folder.name))

    @contextlib.contextmanager
    def workspace(self, key: str, while_waiting: Callable[[], object]) -> Iterator[Path]:
        """A folder for one download, once no other process is in it. It outlasts a failure."""
        folder = self.workspace_path(key)
        for name in ("entries", "partial", "known"):
            (self.root / name).mkdir(parents=True, exist_ok=True)
        while (held := try_lock(_lock_of(folder))) is None:
            while_waiting()
            time.sleep(_LOCK_POLL_S)
        with held:
            folder.mkdir(exist_ok=True)
            try:
                yield folder
            except FetchError as error:
                if error.reason in (Reason.CORRUPT, Reason.INVALID):
                    _remove(folder)
                raise
            _remove(folder)

    def abandon(self, key: str) -> None:
        """Free what a failed download left, unless another process has taken it up."""
        if held := try_lock(_lock_of(self.workspace_path(key))):
            with held:
                _remove(self.workspace_path(key))

    def workspace_path(self, key: str) -> Path:
        return self.root / "partial" / key

    def reserve(self, workspace: Path, total_bytes: int, unwritten_bytes: int) -> int:
        """Make room for a workspace to grow to this size. Return the bytes to spare."""
        with lock(self.root / "room.lock"):
            short, wished = self._shortfalls(workspace, total_bytes, unwritten_bytes)
            if wished > 0:
                short -= self._evict(self._items(), short, wished)
            if short > 0:
                raise FetchError(
                    Reason.DISK_FULL,
                    f"{total_bytes:,} bytes do not fit in {self.root}, which is {short:,} short "
                    "even without all that is unused: raise storage.size, or use a larger disk",
                )
            _lock_of(workspace).write_text(str(total_bytes))
        return -short

    def publish(self, files: Path, digest: str) -> Entry:
        folder = self.root / "entries" / digest
        size = sum(path.stat().st_size for path in files.rglob("*") if path.is_file())
        entry = Entry(folder, lock(_lock_of(folder), shared=True))
        with lock(self.root / "room.lock"):
            # Another source may have given the same content.
            if not folder.is_dir():
                _lock_of(folder).write_text(str(size))
                files.rename(folder)
            _lock_of(files.parent).write_text("0")
        return entry

    def _shortfalls(
        self, workspace: Path | None, total_bytes: int, unwritten_bytes: int
    ) -> tuple[int, int]:
        """The bytes that must go, and those that should."""
        disk = shutil.disk_usage(self.root)
        short = unwritten_bytes - disk.free
        if self._limit_bytes is None:
            return short, short + int(disk.total * (1 - _DEFAULT_DISK_SHARE))
        taken = sum(item.size for item in self._items() if item.folder != workspace)
        short = max(short, taken + total_bytes - self._limit_bytes)
        return short, short

    def _items(self) -> list[_Item]:
        items = []
        for path in [*self.root.glob("entries/*.lock"), *self.root.glob("partial/*.lock")]:
            with contextlib.suppress(FileNotFoundError):
                text = path.read_bytes()
                size = int(text) if text.isdigit() else 0
                items.append(_Item(path.stat().st_mtime, size, path.with_suffix("")))
        for folder in self.root.glob("compiled/*/"):
            with contextlib.suppress(FileNotFoundError):
                used_at = (
                    (_lock_of(folder) if _lock_of(folder).exists() else folder).stat().st_mtime
                )
                items.append(_Item(used_at, compile_caches.size_of(folder), folder))
        return items

    def _evict(self, items: list[_Item], needed_bytes: int, wished_bytes: int) -> int:
        """Free the least recently used, but nothing if too little is free to go."""
        unused = [item for item in sorted(items) if _is_unused(item)]
        freed = 0
        if (possible := sum(item.size for item in unused)) < needed_bytes:
            return possible
        for item in unused:
            if freed < wished_bytes and (held := _lock_unused(item.folder)):
                with held:
                    freed += item.size - self._discard(item.folder)
        for link in (self.root / "known").iterdir() if freed else ():
            if not link.exists():
                link.unlink(missing_ok=True)
        return freed

    def _discard(self, folder: Path) -> int:
        """Returns the bytes that are left."""
        if folder.parent.name == "compiled":
            left_bytes = compile_caches.discard(folder)
            _lock_of(folder).unlink()
            return left_bytes
        # It leaves by a rename, so that a kill never leaves half of it under its name.
        trash = self.root / "trash"
        shutil.rmtree(trash, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            folder.rename(trash)
        _lock_of(folder).unlink()
        shutil.rmtree(trash, ignore_errors=True)
        return 0


def replace_link(link: Path, target: Path) -> None:
    fresh = link.with_name(f".{secrets.token_hex(8)}")
    fresh.symlink_to(target)
    try:
        fresh.replace(link)
    except OSError:
        fresh.unlink()
        raise


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _lock_unused(folder: Path) -> FileIO | None:
    held = try_lock(_lock_of(folder))
    if held and os.fstat(held.fileno()).st_mtime > time.time():
        held.close()
        return None
    return held


def _is_unused(item: _Item) -> bool:
    if held := _lock_unused(item.folder):
        held.close()
    return held is not None


def _remove(workspace: Path) -> None:
    # The journal goes first, so that it never vouches for bytes that are gone.
    (workspace / "journal").unlink(missing_ok=True)
    shutil.rmtree(workspace, ignore_errors=True)
    _lock_of(workspace).unlink(missing_ok=True)
