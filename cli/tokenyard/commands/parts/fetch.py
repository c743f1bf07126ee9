"""`tokenyard fetch`: download weights into a cache."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tokenyard.commands.options import SourceArgument, Volumes, exit_on

_HANDOVER_S = 600
"""How long the entry is safe from eviction, for a sidecar to start and hold it."""
_PROGRESS_INTERVAL_S = 1.0
_TOKEN_VARIABLE = "TOKENYARD_PEER_TOKEN"


def fetch(
    source: SourceArgument,
    cache: Annotated[Path, Option(metavar="DIR", help="The cache, which processes may share.")],
    link: Annotated[Path, Option(metavar="PATH", help="The symbolic link to make to the weights.")],
    commit: Annotated[
        str | None,
        Option(
            metavar="HEX", help="Fetch this state of the source, as `tokenyard facts` named it."
        ),
    ] = None,
    size: Annotated[
        str | None,
        Option(metavar="QUANTITY", help="The most to keep.", show_default="90% of the disk"),
    ] = None,
    one_file: Annotated[
        bool, Option("--one-file", help="Fetch one GGUF, and link to that file.")
    ] = False,
    mistral: Annotated[
        bool,
        Option("--mistral", help="Fetch the weights in Mistral's layout, if there are any."),
    ] = False,
    compile_cache: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Also make this folder, in which any user's engine may write. "
            "Under the cache's `compiled`, it counts in its size.",
        ),
    ] = None,
    volumes: Volumes = None,
    peer: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Copy from a `--serve` there, if it has this commit."),
    ] = None,
    serve: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Then stay, keep the weights, and serve them to peers."),
    ] = None,
) -> None:
    """Download a model's weights, unless the cache has them, and link to them.

    It resumes where it was stopped. On failure its last line is `error: REASON: message`.
    `--peer` and `--serve` need `--commit`, and the same TOKENYARD_PEER_TOKEN on both sides.
    """
    import os
    import signal
    from concurrent.futures import ThreadPoolExecutor, wait
    from urllib.parse import urlsplit

    from tokenyard_core.quantities import parse_quantity_bytes
    from tokenyard_core.sources.errors import from_os_error
    from tokenyard_runtime import downloads

    # Nothing needs tidying, and a container's first process ignores what it does not handle.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: os._exit(128 + received))
    progress = downloads.DownloadProgress()
    layout = downloads.Want.MISTRAL if mistral else downloads.Want.FOLDER
    want = downloads.Want.ONE_FILE if one_file else layout

    def peer_at(address: str | None) -> downloads.KeeperService | None:
        if address is None:
            return None
        url, token = urlsplit(f"//{address}"), os.environ.get(_TOKEN_VARIABLE)
        if not (url.hostname and url.port):
            raise ValueError(f"{address!r} is not HOST:PORT")
        if not (commit and token):
            raise ValueError(f"--peer and --serve need --commit and {_TOKEN_VARIABLE}")
        return downloads.KeeperService(url.hostname, url.port, token)

    with exit_on(ValueError):
        other, own = peer_at(peer), peer_at(serve)

    def fetch_and_link() -> downloads.Entry:
        try:
            store = downloads.Cache(cache, parse_quantity_bytes(size) if size else None)
        except ValueError as error:
            raise downloads.FetchError(downloads.Reason.INVALID, f"--size: {error}") from None
        entry = downloads.fetch(
            source, store, want, commit=commit, volumes=volumes, progress=progress, peer=other
        )
        entry.keep_for(_HANDOVER_S)
        downloads.make_link(link, entry, want)
        if compile_cache:
            try:
                with store.hold_compile_cache(compile_cache) as kernels:
                    kernels.keep_for(_HANDOVER_S)
                    store.trim()
            except OSError as error:
                raise from_os_error(error) from None
        return entry

    def report(done_bytes: int) -> None:
        if total_bytes := max(progress.total_bytes, done_bytes):
            typer.echo(f"progress: {done_bytes}/{total_bytes} bytes")

    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(fetch_and_link)
        while wait([work], _PROGRESS_INTERVAL_S).not_done:
            report(progress.done_bytes)
    with exit_on(downloads.FetchError, status=1):
        entry = work.result()
    report(progress.total_bytes or progress.done_bytes)
    typer.echo(f"{link} is ready" + (", copied from the keeper" if entry.is_copy else ""))
    with entry:
        if own and commit:
            from tokenyard_runtime.downloads import keeper

            with exit_on(OSError, status=1):
                keeper.serve(entry, downloads.copy_name(source, want, commit), own)
