"""Options that several commands take, and how they all refuse bad input."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from tokenyard_core.durations import parse_duration_s
from tokenyard_core.logs import LogFormat

ManifestFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--file",
        "-f",
        metavar="FILE",
        help="A manifest, a folder of them, or - for standard input.",
    ),
]
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="FILE")]
"""A shell expands `-f *.yaml` to one option and several arguments."""
AdminUrls = Annotated[
    list[str] | None,
    typer.Option(
        "--admin-url",
        metavar="URL",
        envvar="TOKENYARD_ADMIN_URL",
        help="A gateway's admin port, whose key is in TOKENYARD_ADMIN_KEY. Repeatable.",
    ),
]
InstalledIn = Annotated[
    str | None,
    typer.Option("--namespace", "-n", help="Where tokenyard is installed.", show_default="any"),
]
CorsOrigins = Annotated[
    list[str] | None,
    typer.Option(metavar="URL", help="A site whose pages may call from a browser. Repeatable."),
]
OidcIssuers = Annotated[
    list[str] | None,
    typer.Option(metavar="URL", help="An issuer whose tokens count as Tenants' keys. Repeatable."),
]
OidcAudience = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="The `aud` that tokens of an --oidc-issuer must have."),
]
FilesUrl = Annotated[
    str | None,
    typer.Option(
        "--files",
        metavar="URL",
        help="Where batches and their files are kept: a folder, s3:// or gs://.",
        show_default="in the state folder",
    ),
]
Logs = Annotated[LogFormat, typer.Option(help="How log lines are written.")]
Source = Annotated[
    str | None,
    typer.Option(help="The model whose speed and memory to take.", show_default="Llama-3.1-8B"),
]
SourceArgument = Annotated[
    str, typer.Argument(help="hf://, s3://, gs://, https://, pvc:// or a path.")
]
Volumes = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where pvc://CLAIM is mounted, as DIR/CLAIM.")
]
Tensor = Annotated[
    int | None, typer.Option(min=1, help="GPUs that each engine is split over.", show_default="1")
]
Network = Annotated[
    float | None,
    typer.Option(
        metavar="GB/S",
        help="The speed at which KV reaches a pod.",
        show_default="1.5 from Redis, 25 by NIXL",
    ),
]
ApiKey = Annotated[
    str | None, typer.Option(envvar="TOKENYARD_API_KEY", help="The endpoint's API key.")
]
TraceSource = Annotated[
    str, typer.Option(help="A trace file, or a generator: chat, shared-prompt, agents or coding.")
]
Requests = Annotated[
    int | None,
    typer.Option(
        min=1, help="Replay only this many.", show_default="all of a file; generators choose"
    ),
]
Rates = Annotated[
    list[float] | None,
    typer.Option(help="Requests a second. Repeat it for a sweep.", show_default="the trace's own"),
]
JsonPath = Annotated[Path | None, typer.Option("--json", help="Write the figures here.")]
HtmlPath = Annotated[Path | None, typer.Option("--html", help="Write a report with plots.")]

INTERRUPTED = 130
"""The exit status after Ctrl-C."""


@contextmanager
def exit_on(*kinds: type[Exception], status: int = 2, prefix: str = "error: ") -> Iterator[None]:
    """End the command with the message of such an error, and no traceback."""
    try:
        yield
    except kinds as error:
        typer.echo(f"{prefix}{error}", err=True)
        raise typer.Exit(status) from None


@contextmanager
def parsing(flag: str | None = None) -> Iterator[None]:
    """Report a ValueError as typer reports a bad value, with the command's usage."""
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def endpoint_and_key(url: str, api_key: str | None) -> tuple[str, str]:
    """From `--url` and `--api-key`."""
    from tokenyard_gateway.discovery.urls import backend_from_url

    if "@" in url:
        raise ValueError("--url cannot hold a password: use --api-key")
    # The gateway reads a list of keys from the same variable; any of them will do.
    key = (api_key or "").split(",")[0].strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key has a line break or a character that is not ASCII")
    return backend_from_url(url).url, key


def network_bytes_per_s(gb_per_s: float | None) -> float | None:
    if gb_per_s is not None and not 1e-3 <= gb_per_s <= 1e4:
        raise ValueError(f"--network {gb_per_s:g}: give from 0.001 to 10,000 GB a second")
    return gb_per_s and gb_per_s * 1e9


def positive_s(flag: str, text: str) -> float:
    try:
        seconds = parse_duration_s(text)
    except ValueError as error:
        raise ValueError(f"{flag}: {error}") from None
    if not seconds:
        raise ValueError(f"{flag} must be longer than zero")
    return seconds
