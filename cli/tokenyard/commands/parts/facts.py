"""`tokenyard facts`: read a model's sizes from its source."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tokenyard.commands.options import SourceArgument, Volumes


def facts(
    source: SourceArgument,
    one_file: Annotated[bool, Option("--one-file", help="Read one GGUF.")] = False,
    volumes: Volumes = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write the JSON here too, as a pod's report.")
    ] = None,
) -> None:
    """Print what a model is, as JSON, without downloading its weights.

    On failure its last line is `error: REASON: message`.
    """
    import msgspec

    from tokenyard_core.facts.reader import read_facts
    from tokenyard_core.sources.errors import FetchError, from_os_error
    from tokenyard_core.sources.selection import Want

    try:
        found = read_facts(source, Want.ONE_FILE if one_file else Want.FOLDER, volumes=volumes)
        report = msgspec.json.encode(found.to_json())
        if output:
            output.write_bytes(report)
    except (FetchError, OSError) as error:
        failure = from_os_error(error) if isinstance(error, OSError) else error
        typer.echo(f"error: {failure}", err=True)
        raise typer.Exit(1) from None
    typer.echo(report)
