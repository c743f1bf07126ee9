"""Fetches what `facts_from` needs from any source: a listing and a few small files, no weights."""

import io
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from tokenyard_core.facts import gguf
from tokenyard_core.facts.model_facts import ModelFacts, facts_from
from tokenyard_core.facts.model_files import ModelFiles, small_files
from tokenyard_core.sources import Source, archives
from tokenyard_core.sources.commits import commit_of
from tokenyard_core.sources.errors import FetchError, Reason, from_os_error
from tokenyard_core.sources.files import BLOCK_BYTES, SourceFile
from tokenyard_core.sources.listing import (
    chosen_files,
    is_archive,
    list_source,
    list_without_network,
    parsed_source,
)
from tokenyard_core.sources.selection import Want, select

MAX_SMALL_FILE_BYTES = 64 * 2**20
_MAX_STREAMED_BYTES = 256 * 2**20
"""An archive that cannot be read in parts is looked into only if it is this small."""


def read_facts(
    source: str,
    want: Want = Want.FOLDER,
    *,
    variables: Mapping[str, str] | None = None,
    volumes: Path | None = None,
) -> ModelFacts:
    """Blocks, writes nothing, and raises only `FetchError`. See `list_source` for the options."""
    return facts_from(read_files(source, want, variables=variables, volumes=volumes))


def read_files(
    source: str,
    want: Want = Want.FOLDER,
    *,
    variables: Mapping[str, str] | None = None,
    volumes: Path | None = None,
) -> ModelFiles:
    parsed = parsed_source(source)
    try:
        listed, named = _list(parsed, variables, volumes)
        chosen = chosen_files(listed, named, want)
        if is_archive(listed, named):
            files = _from_archive(chosen[0], want)
        else:
            openers = {file.path: partial(_open, file) for file in listed}
            files = _gather(openers, {file.path: file.size or 0 for file in chosen}, want)
        return replace(files, commit=commit_of(parsed, listed, named))
    except OSError as error:
        raise from_os_error(error) from None


def _list(
    source: Source, variables: Mapping[str, str] | None, volumes: Path | None
) -> tuple[list[SourceFile], str | None]:
    try:
        return list_source(source, variables=variables, volumes=volumes)
    except FetchError as error:
        # As a download would. Someone else's credentials do not open this machine's cache.
        may_use_cache = error.reason is Reason.UNREACHABLE and variables is None
        if may_use_cache and (listing := list_without_network(source)):
            return listing
        raise


def _gather(openers: Mapping[str, Any], sizes: Mapping[str, int], want: Want) -> ModelFiles:
    paths = tuple(sorted(openers))
    if want is Want.ONE_FILE:
        first = min(sizes, key=lambda path: ("mmproj" in path, path))
        with openers[first]() as file:
            return ModelFiles(paths, sizes, gguf=gguf.read_metadata(file, first))
    contents = {}
    for path in small_files(sizes):
        with openers[path]() as file:
            contents[path] = file.read(MAX_SMALL_FILE_BYTES + 1)
        if len(contents[path]) > MAX_SMALL_FILE_BYTES:
            raise FetchError(Reason.INVALID, f"{path} is over 64 MiB, which is too large for it")
    return ModelFiles(paths, sizes, contents)


def _from_archive(archive: SourceFile, want: Want) -> ModelFiles:
    size = archive.size or 0
    file = _open(archive)
    if not (archive.has_ranges and archive.path.endswith((".zip", ".tar"))):
        if not 0 < size <= _MAX_STREAMED_BYTES:
            return ModelFiles((), {}, packed_bytes=size)
        file = io.BytesIO(file.read(size))
    with file, archives.opened(file, archive.path) as members:
        sizes = {path: members[path].size for path in select(members.keys(), want)}
        return _gather({path: member.open for path, member in members.items()}, sizes, want)


def _open(file: SourceFile) -> IO[bytes]:
    return io.BufferedReader(_RangeReader(file), BLOCK_BYTES)


class _RangeReader(io.RawIOBase):
    """A source's file as a file object, for as long as its head or its index is being read."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._position = 0
        is_streamed = not file.has_ranges or file.size is None
        self._stream = iter(file.read(0, None)) if is_streamed else None
        self._unread = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream is None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._file.size or 0)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._stream is not None:
            self._unread = self._unread or next(self._stream, b"")
            data, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        else:
            data = self._range(min(self._position + len(buffer), self._file.size or 0))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _range(self, end: int) -> bytes:
        wanted = end - self._position
        if wanted <= 0:
            return b""
        is_whole = wanted == self._file.size
        data = bytearray()
        for piece in self._file.read(self._position, None if is_whole else end):
            data += piece
            if len(data) >= wanted:
                break
        return bytes(data[:wanted])
