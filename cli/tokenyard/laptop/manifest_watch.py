"""Manifests as they are now, and after each edit.

Files are read again, not watched: that sees editors that replace a file, and network mounts.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenyard.laptop.machine import obstacles
from tokenyard_core.manifests import (
    STDIN,
    File,
    Loaded,
    Manifest,
    ManifestError,
    Problem,
    load,
    read_files,
    readable_files,
    valid_manifests,
)
from tokenyard_core.specs import Tenant

POLL_S = 0.25

_KEY_HASH = re.compile(r'(?<=")[0-9a-f]{64}(?=")')


class _Reading(NamedTuple):
    files: Sequence[File]
    problems: Sequence[Problem]


class ManifestWatch:
    """The files that a command was given. The command owns it, for as long as it runs."""

    def __init__(self, paths: Sequence[Path]) -> None:
        """Raises ManifestError unless the manifests can run."""
        self._paths = [
            path for path in paths if path != STDIN and (path.is_file() or path.is_dir())
        ]
        # Standard input and pipes can be read only once.
        self._read_once = read_files(path for path in paths if path not in self._paths)
        self._files = read_files(self._paths)
        self.first = self._load(self._files)
        self._tenants = [it for it in self.first.manifests if isinstance(it.resource, Tenant)]

    @property
    def tenants(self) -> list[Tenant]:
        """These follow an edit that is refused too, so that a key that was removed never works."""
        return Loaded(self._tenants, ()).of(Tenant)

    async def edits(self) -> AsyncIterator[Loaded | ManifestError]:
        """An edit counts once two readings agree, so that half a save is not acted on."""
        handled = last = _Reading(self._files, [])
        while True:
            await asyncio.sleep(POLL_S)
            before, last = last, _Reading(*readable_files(self._paths))
            if last == before and last != handled:
                handled = last
                yield await asyncio.to_thread(self._take, last)

    def _take(self, reading: _Reading) -> Loaded | ManifestError:
        try:
            if reading.problems:
                raise ManifestError(reading.problems)
            loaded = self._load(reading.files)
        except ManifestError as error:
            self._keep(_surviving(self._tenants, [*reading.files, *self._read_once]))
            return error
        self._keep([it for it in loaded.manifests if isinstance(it.resource, Tenant)])
        return loaded

    def _keep(self, tenants: Sequence[Manifest]) -> None:
        """An unchanged Tenant stays the same object, which the gateway then skips."""
        old = {it.resource.name: it.resource for it in self._tenants}
        self._tenants = [
            replace(it, resource=old[it.resource.name])
            if old.get(it.resource.name) == it.resource
            else it
            for it in tenants
        ]

    def _load(self, files: Sequence[File]) -> Loaded:
        loaded = load([*files, *self._read_once])
        if problems := list(obstacles(loaded)):
            raise ManifestError(problems)
        return loaded


def _surviving(tenants: Sequence[Manifest], files: Sequence[File]) -> list[Manifest]:
    """Each as it is now written. One that cannot be read stays only while all its keys do.

    What `oidc` matches counts as its keys.
    """
    valid = {
        (each.document.file, each.resource.name): each
        for each in valid_manifests(files)
        if isinstance(each.resource, Tenant)
    }
    texts = {file.name: _without_comments(file) for file in files}
    words = {name: set(re.findall(r"[\w.-]+", text)) for name, text in texts.items()}
    kept = []
    for old in tenants:
        file, name = old.document.file, old.resource.name
        if new := valid.get((file, name)):
            kept.append(new)
        elif {name, *_key_hashes(old)} <= words.get(file, set()) and all(
            re.search(rf"""(?<![^\s,:\['"]){re.escape(value)}(?![^\s,\]}}'"])""", texts[file])
            for value in _oidc_values(old)
        ):
            kept.append(old)
    return kept


def _key_hashes(tenant: Manifest) -> list[str]:
    return _KEY_HASH.findall(tenant.resource.model_dump_json(include={"spec"}))


def _oidc_values(tenant: Manifest) -> Sequence[str]:
    oidc = tenant.resource.spec.oidc if isinstance(tenant.resource, Tenant) else None
    return oidc.values if oidc else ()


def _without_comments(file: File) -> str:
    text = file.content.decode(file.encoding, errors="replace")
    return re.sub(r"(?m)(^|\s)#.*", "", text)
