"""From a source to an entry of the cache: list, select, transfer, verify, publish."""

import hashlib
import json
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenyard_core.sources import HubSource, Source, archives
from tokenyard_core.sources.commits import at_commit, commit_of, is_commit, is_hub_commit
from tokenyard_core.sources.errors import FetchError, NoSuchRevisionError, Reason, from_os_error
from tokenyard_core.sources.files import SourceFile
from tokenyard_core.sources.listing import (
    chosen_files,
    is_archive,
    list_source,
    list_without_network,
    parsed_source,
)
from tokenyard_core.sources.selection import Want
from tokenyard_runtime.downloads.cache import Cache, Entry
from tokenyard_runtime.downloads.peers import KeeperService
from tokenyard_runtime.downloads.retries import MAX_RATE_LIMIT_WAIT_S, with_retries
from tokenyard_runtime.downloads.transfer import DownloadProgress, Transfer, hash_file

_MOVE_ON = (
    "Other replicas may run the earlier weights, so none are mixed in. To roll out what the "
    "source holds now, set spec.revision to any new text"
)
CHANGED_IN_PLACE = f"the files have changed in place. {_MOVE_ON}"

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Plan:
    files: list[SourceFile]
    is_archive: bool
    key: str
    """Names this state of the source before its content is known."""
    commit: str | None
    digest: str | None = None
    """What the files must add up to, where that is known."""


def fetch(
    source: str,
    cache: Cache,
    want: Want = Want.FOLDER,
    *,
    commit: str | None = None,
    revision: str = "",
    volumes: Path | None = None,
    progress: DownloadProgress | None = None,
    connections: int = 8,
    peer: KeeperService | None = None,
) -> Entry:
    """Blocks, and raises only `FetchError`. The caller releases the entry.

    With a `commit`, it gives that state of the source or none, and asks `peer` first.
    What was fetched under one `revision` never stands in for another when the source is silent.
    """
    parsed = parsed_source(source)
    if commit is not None and not is_commit(commit):
        raise FetchError(Reason.INVALID, f"{commit!r} is not a whole commit")
    source_key = _digest([source, want.value, revision])
    wanted = at_commit(parsed, commit)
    settled = commit or _named_commit(parsed)

    def commit_key(commit: str) -> str:
        return _digest([repr(at_commit(parsed, commit)), want.value, commit])

    def plan_of(listed: list[SourceFile], named: str | None) -> _Plan:
        found = commit_of(parsed, listed, named)
        if commit and found != commit:
            raise FetchError(Reason.NOT_FOUND, CHANGED_IN_PLACE)
        return _plan(listed, named, want, source_key, found)

    def plan_now() -> _Plan:
        try:
            return plan_of(*list_source(wanted, volumes=volumes))
        except NoSuchRevisionError:
            if wanted == parsed:
                raise
            message = f"{source} no longer has the commit {commit}. {_MOVE_ON}"
            raise FetchError(Reason.NOT_FOUND, message) from None

    progress = progress or DownloadProgress()
    try:
        # A checksum settles the content, so it does not matter if the address has expired.
        if source.startswith("https:") and "#" in source and (entry := cache.recall(source_key)):
            return entry
        if settled and (entry := cache.recall(commit_key(settled))):
            entry.commit = settled
            return entry
        name = copy_name(source, want, commit or "")
        if commit and peer and (entry := _copy(peer, name, cache, want, progress, connections)):
            entry.commit, entry.is_copy = commit, True
            cache.remember(commit_key(commit), entry)
            return entry
        plan_again = partial(with_retries, plan_now)
        try:
            plan = plan_now()
        except FetchError as error:
            if error.reason is not Reason.UNREACHABLE:
                raise
            # What a branch last gave may be any commit.
            if commit in (None, _named_commit(parsed)) and (entry := cache.recall(source_key)):
                log.warning("Using the cached copy. %s", error)
                return entry
            if listing := list_without_network(wanted):
                log.warning("Using the Hugging Face cache. %s", error)
                plan_again = partial(plan_of, *listing)
            elif error.retry_after_s and error.retry_after_s <= MAX_RATE_LIMIT_WAIT_S:
                log.warning("Waiting. %s", error)
                time.sleep(error.retry_after_s)
            else:
                raise
            plan = plan_again()
        entry = _obtain(plan, plan_again, cache, want, progress, connections)
        cache.remember(source_key, entry)
        if plan.commit:
            entry.commit = plan.commit
            cache.remember(commit_key(plan.commit), entry)
    except OSError as error:
        raise from_os_error(error) from None
    return entry


def copy_name(source: str, want: Want, commit: str) -> str:
    """What a keeper and its peers know these weights by."""
    return _digest([source, want.value, commit])


def _copy(
    peer: KeeperService,
    name: str,
    cache: Cache,
    want: Want,
    progress: DownloadProgress,
    connections: int,
) -> Entry | None:
    """None if no keeper has it, or one fails on the way: the source is still there to ask."""
    if (found := peer.find(name)) is None:
        return None
    digest, files = found
    plan = _Plan(files, False, _digest(["copy", digest]), None, digest)
    try:
        return _obtain(plan, lambda: plan, cache, want, progress, connections)
    except FetchError as error:
        log.warning("Cannot copy from the keeper. %s", error)
        cache.abandon(plan.key)
        return None


def _named_commit(source: Source) -> str | None:
    revision = source.revision if isinstance(source, HubSource) else None
    return revision if is_hub_commit(revision) else None


def _plan(
    listed: list[SourceFile], named: str | None, want: Want, source_key: str, commit: str | None
) -> _Plan:
    files = chosen_files(listed, named, want)
    states = [(file.path, file.size, file.version or source_key) for file in files]
    return _Plan(files, is_archive(listed, named), _digest([want.value, states]), commit)


def _obtain(
    plan: _Plan,
    plan_again: Callable[[], _Plan],
    cache: Cache,
    want: Want,
    progress: DownloadProgress,
    connections: int,
) -> Entry:
    transfer = Transfer(plan.files, cache.workspace_path(plan.key), progress, connections)
    if entry := cache.recall(plan.key):
        return entry
    with cache.workspace(plan.key, transfer.note_progress) as workspace:
        if entry := cache.recall(plan.key):
            return entry
        spare_bytes = cache.reserve(workspace, progress.total_bytes, transfer.note_progress())
        folder, digests = transfer.target, transfer.run(spare_bytes)
        is_proven = all(f.checksum and f.checksum.algorithm != "md5" for f in plan.files)
        if not is_proven and plan_again().key != plan.key:
            raise FetchError(Reason.CORRUPT, "the source changed while it was read: try again")
        if plan.is_archive:
            archive, folder = folder / plan.files[0].path, workspace / "unpacked"
            shutil.rmtree(folder, ignore_errors=True)

            def reserve(size: int) -> None:
                cache.reserve(workspace, archive.stat().st_size + size, size)

            paths = archives.unpack(archive, folder, want, reserve)
            digests = {path: hash_file(folder / path)[0] for path in paths}
        digest = _digest(sorted(digests.items()))
        if plan.digest not in (None, digest):
            raise FetchError(Reason.CORRUPT, "the copy differs from what was downloaded")
        transfer.forget()
        entry = cache.publish(folder, digest)
        cache.remember(plan.key, entry)
        return entry


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:40]
