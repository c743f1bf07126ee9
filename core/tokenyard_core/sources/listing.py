"""From a source of any kind to its files, and to those of them that an engine needs."""

from collections.abc import Mapping
from pathlib import Path

from tokenyard_core.sources import (
    HubSource,
    PathSource,
    Source,
    VolumeSource,
    archives,
    local,
    parse_source,
)
from tokenyard_core.sources.errors import FetchError, Reason
from tokenyard_core.sources.files import SourceFile, require_inside
from tokenyard_core.sources.selection import Want, select


def parsed_source(text: str) -> Source:
    """As `parse_source`, but it raises `FetchError`."""
    try:
        return parse_source(text)
    except ValueError as error:
        raise FetchError(Reason.INVALID, str(error)) from None


def list_source(
    source: Source, *, variables: Mapping[str, str] | None = None, volumes: Path | None = None
) -> tuple[list[SourceFile], str | None]:
    """Its files, and the one of them that the source itself names, if any.

    `variables` are the credentials to use in place of this process's own, named as in a pod:
    `HF_TOKEN`, `HF_ENDPOINT`, `AWS_ACCESS_KEY_ID`... With none in it, the source is read as a
    stranger would read it. `volumes` has a folder for each claim that is mounted.
    """
    # Each client is imported on first use, since a sidecar runs beside every engine.
    if isinstance(source, PathSource):
        return local.list_path(Path(source.path))
    if isinstance(source, VolumeSource):
        if volumes is None or not (volumes / source.claim).is_dir():
            raise FetchError(Reason.NOT_FOUND, f"the claim {source.claim} is not mounted here")
        return local.list_path(volumes / source.claim / source.path, within=volumes / source.claim)
    if isinstance(source, HubSource):
        from tokenyard_core.sources.hub import list_repository

        return list_repository(source, variables), source.gguf_file
    if source.url.startswith("https:"):
        from tokenyard_core.sources.web import list_url

        return list_url(source.url)
    from tokenyard_core.sources.buckets import list_bucket

    return list_bucket(source.url, variables)


def list_without_network(source: Source) -> tuple[list[SourceFile], str | None] | None:
    """As `list_source`, from this machine's Hugging Face cache. None if that lacks it."""
    if not isinstance(source, HubSource):
        return None
    from tokenyard_core.sources.hub import list_snapshot

    return (files, source.gguf_file) if (files := list_snapshot(source)) else None


def is_archive(listed: list[SourceFile], named: str | None) -> bool:
    return any(file.path == named for file in listed) and str(named).endswith(archives.SUFFIXES)


def chosen_files(listed: list[SourceFile], named: str | None, want: Want) -> list[SourceFile]:
    """What a download takes. An archive is taken whole."""
    by_path = {require_inside(file.path): file for file in listed}
    if is_archive(listed, named):
        return listed
    if named and want is not Want.ONE_FILE:
        advice = "name a folder, or a tar or zip archive of one"
        if named.endswith(".gguf") and want is not Want.ADAPTER:
            advice = "set engine.name to llamacpp"
        raise FetchError(Reason.INVALID, f"{named} is a single file: {advice}")
    return [by_path[path] for path in select(by_path.keys(), want, named)]
