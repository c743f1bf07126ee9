"""Fetches an adapter, and reads enough of it and of the base model to judge it. It blocks."""

import contextlib
import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenyard_core.sources.commits import is_commit
from tokenyard_core.sources.errors import from_os_error
from tokenyard_core.sources.selection import ADAPTER_CONFIG
from tokenyard_core.wire.sidecar import AdapterRef
from tokenyard_runtime.downloads import Cache, Entry, FetchError, Reason, Want, fetch
from tokenyard_runtime.downloads.fetching import CHANGED_IN_PLACE
from tokenyard_runtime.sidecar.compatibility import Weights, incompatibility
from tokenyard_runtime.sidecar.torch_files import read_shapes

_MAX_JSON_BYTES = 16 * 2**20
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_CONNECTIONS = 2
"""Each holds a range in memory, and a sidecar has little."""
_UNPACKED_TYPES = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")


class RefusedError(Exception):
    def __init__(self, reason: str, *, is_transient: bool = False) -> None:
        super().__init__(reason)
        self.is_transient = is_transient
        """The network or the disk is at fault, and not the adapter."""


class CheckedAdapter(NamedTuple):
    folder: Path
    commit: str | None


class Inspector:
    """Checks adapters against the base model, whose shapes it keeps for the sidecar's life."""

    def __init__(
        self,
        cache: Cache,
        *,
        volumes: Path | None,
        base_folder: Path | None,
        base_repository: str | None,
        max_rank: int,
        needs_weights: bool,
    ) -> None:
        self._cache, self._volumes, self._max_rank = cache, volumes, max_rank
        self._base_folder, self._base_repository = base_folder, base_repository
        self._needs_weights = needs_weights

    def obtain(self, ref: AdapterRef, passed: CheckedAdapter | None) -> Entry:
        """`passed` is where this version was when it last passed, which saves asking its source."""
        try:
            is_same = passed is not None and ref.commit in (None, passed.commit)
            if passed and is_same and (entry := self._cache.hold(passed.folder)):
                entry.commit = passed.commit
                return entry
            entry = self._fetch(ref)
        except (FetchError, OSError) as error:
            failure = error if isinstance(error, FetchError) else from_os_error(error)
            is_transient = failure.reason in (Reason.UNREACHABLE, Reason.DISK_FULL)
            raise RefusedError(str(failure), is_transient=is_transient) from None
        if reason := self._incompatibility(entry.folder):
            entry.release()
            raise RefusedError(reason)
        return entry

    def _fetch(self, ref: AdapterRef) -> Entry:
        """Off the Hub, an adapter's commit is the digest of its content, which is cheap to read."""
        get = functools.partial(
            fetch,
            ref.source,
            self._cache,
            Want.ADAPTER,
            revision=ref.version,
            volumes=self._volumes,
            connections=_CONNECTIONS,
        )
        if ref.source.startswith("hf://"):
            return get(commit=ref.commit)
        cached = self._cache.root / "entries" / (ref.commit or "")
        entry = (is_commit(cached.name) and self._cache.hold(cached)) or get()
        entry.commit = entry.folder.name
        if ref.commit not in (None, entry.commit):
            entry.release()
            raise FetchError(Reason.NOT_FOUND, CHANGED_IN_PLACE)
        return entry

    def _incompatibility(self, folder: Path) -> str | None:
        if self._needs_weights and not any(folder.glob("adapter_model.*")):
            return "it has no adapter_model.safetensors"
        # The first that there is, as engines choose.
        files = [it for name in _ADAPTER_FILES if (it := folder / name).exists()][:1]
        try:
            adapter = _read_weights(folder / ADAPTER_CONFIG, files)
        except (OSError, ValueError) as error:
            return str(error)
        return incompatibility(adapter, self._base, self._base_repository, self._max_rank)

    @functools.cached_property
    def _base(self) -> Weights:
        if folder := self._base_folder:
            with contextlib.suppress(OSError, ValueError):
                return _read_weights(folder / "config.json", folder.glob("*.safetensors"))
        return Weights()


def _read_config(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return _parse(file.read(_MAX_JSON_BYTES), f"its {path.name} is not a JSON object")


def _read_weights(config_file: Path, files: Iterable[Path]) -> Weights:
    config = _read_config(config_file)
    matrices = {}
    names: set[str] | None = None
    for path in files:
        names = names or set()
        for name, shape in _shapes(path).items():
            # A mixture's experts are tens of thousands, so they count as one, of no known shape.
            before, experts, _ = name.partition(".experts.")
            names.add(before + experts)
            match shape:
                case [int(rows), int(columns)] if not experts:
                    matrices[name] = (rows, columns)
    return Weights(config, matrices, names)


def _shapes(path: Path) -> Mapping[str, object]:
    """None for a packed tensor. A safetensors file starts with the length of its JSON header."""
    if path.suffix != ".safetensors":
        return read_shapes(path)
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _MAX_JSON_BYTES)
        header = _parse(file.read(length), f"its {path.name} is not a safetensors file")
    return {
        name: it.get("shape") if type(it) is dict and it.get("dtype") in _UNPACKED_TYPES else None
        for name, it in header.items()
    }


def _parse(data: bytes, complaint: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(data), dict):
            return parsed
    raise ValueError(complaint)
