"""`tokenyard sidecar`: what runs beside an engine."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tokenyard.commands.options import Volumes, exit_on
from tokenyard_core.addresses import url_host
from tokenyard_core.wire.sidecar import SIDECAR_PORT

_KEY_VARIABLE = "TOKENYARD_ENGINE_API_KEY"


def sidecar(
    engine: Annotated[str, Option(metavar="NAME", help="The engine, as in `engine.name`.")],
    engine_url: Annotated[str, Option(metavar="URL", help="Where it listens.")],
    served_name: Annotated[str, Option(help="The name of its base model.")],
    base_source: Annotated[str, Option(metavar="SOURCE", help="That model's source.")],
    cache: Annotated[Path, Option(metavar="DIR", help="The cache, which the engine also reads.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = SIDECAR_PORT,
    size: Annotated[
        str | None,
        Option(metavar="QUANTITY", help="The most to cache.", show_default="90% of the disk"),
    ] = None,
    hold: Annotated[
        Path | None, Option(metavar="LINK", help="The model's weights, to keep from eviction.")
    ] = None,
    compile_cache: Annotated[
        Path | None, Option(metavar="DIR", help="The engine's compiled kernels, to keep likewise.")
    ] = None,
    volumes: Volumes = None,
    slots: Annotated[int, Option(min=0, help="The adapters that the engine has room for.")] = 0,
    max_rank: Annotated[int, Option(min=1, help="The highest rank that it takes.")] = 64,
) -> None:
    """Keep an engine's weights in the cache, and load and evict its adapters.

    The operator and `tokenyard up` start it. TOKENYARD_ENGINE_API_KEY is the engine's key, which
    its own callers must give too.
    """
    import asyncio
    import logging
    import signal

    from tokenyard_core.engines import ENGINES
    from tokenyard_core.quantities import parse_quantity_bytes
    from tokenyard_core.sources import parse_source
    from tokenyard_runtime.downloads import Cache
    from tokenyard_runtime.sidecar import server

    with exit_on(ValueError):
        if not (key := os.environ.get(_KEY_VARIABLE)):
            raise ValueError(f"set {_KEY_VARIABLE} to the engine's key")
        if engine not in ENGINES:
            raise ValueError(f"unknown engine {engine!r}: use one of {', '.join(ENGINES)}")
        if not engine_url.startswith(("http://", "https://")):
            raise ValueError("--engine-url must start with http:// or https://")
        if hold and not hold.exists():
            raise ValueError(f"--hold {hold} leads nowhere: run `tokenyard fetch` again")
        settings = server.SidecarSettings(
            host=host,
            port=port,
            key=key,
            engine=ENGINES[engine],
            engine_url=engine_url,
            served_name=served_name,
            base_source=parse_source(base_source),
            cache=Cache(cache, parse_quantity_bytes(size) if size else None),
            hold=hold,
            compile_cache=compile_cache,
            volumes=volumes,
            slots=slots,
            max_rank=max_rank,
        )

    # Only our own: httpx would log addresses with their signatures.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tokenyard_runtime").setLevel(logging.INFO)

    def announce(bound_port: int) -> None:
        address = url_host(host)
        typer.echo(f"Sidecar of {served_name} at http://{address}:{bound_port}")

    # A download in a thread cannot be cancelled, and all that matters is in the engine or on disk.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))
    try:
        asyncio.run(server.serve(settings, announce))
    except OSError as error:
        typer.echo(f"error: cannot start on {host} port {port}: {error}", err=True)
        raise typer.Exit(1) from None
