"""`tokenyard batch`: send a file of requests, and wait for the results."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tokenyard.commands.options import INTERRUPTED, ApiKey, endpoint_and_key, exit_on


def batch(
    file: Annotated[
        Path, Argument(metavar="FILE", exists=True, dir_okay=False, help="OpenAI's batch format.")
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            dir_okay=False,
            help="For the results, in the order of FILE.",
            show_default="NAME.results.jsonl",
        ),
    ] = None,
    url: Annotated[str, Option(help="The endpoint.")] = "http://127.0.0.1:8080",
    api_key: ApiKey = None,
    window: Annotated[str, Option(metavar="DURATION", help="How long it may take.")] = "24h",
    resume: Annotated[
        str | None, Option(metavar="ID", help="Wait for a batch that was made from FILE earlier.")
    ] = None,
) -> None:
    """Run a file of requests in spare capacity, show progress, and write the results.

    It exits with 1 unless every request succeeded. After Ctrl-C the batch goes on.
    """
    from tokenyard.batch_client import BatchClient, BatchError, read_input, report

    output = output or file.with_name(f"{file.stem}.results.jsonl")
    with exit_on(ValueError, OSError):
        client = BatchClient(*endpoint_and_key(url, api_key))
        if output.exists() and output.samefile(file):
            raise ValueError("--output cannot be FILE itself")
        if not output.parent.is_dir():
            raise ValueError(f"--output: there is no folder {output.parent}")
        endpoint, places = read_input(file)
    batch_id = resume
    try:
        with exit_on(BatchError, OSError, status=1), closing(client):
            batch_id = batch_id or client.send(file, endpoint, window)
            typer.echo(f"Waiting for {batch_id}", err=True)
            ended = client.wait(batch_id)
            failures = client.save_results(ended, places, output) if ended.file_ids else []
            # Or a nightly job would use up its tenant's room. One that is resumed may be another's.
            for file_id in () if resume else ended.file_ids:
                client.delete(file_id)
    except KeyboardInterrupt:
        if batch_id:
            typer.echo(f"It goes on. For its results, add --resume {batch_id}", err=True)
        raise typer.Exit(INTERRUPTED) from None
    for line in report(ended, failures, file, output):
        typer.echo(line, err=True)
    if ended.status != "completed" or ended.request_counts.failed:
        raise typer.Exit(1)
