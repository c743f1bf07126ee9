"""The `tokenyard` command.

Each command is the function named after its module under `commands/`. It imports
what it needs when it runs, so that `tokenyard --help` stays quick.
"""

from collections.abc import Callable
from typing import Annotated

import typer

from tokenyard.commands.batch import batch
from tokenyard.commands.dashboard import dashboard
from tokenyard.commands.diagnose import diagnose
from tokenyard.commands.drill import drill
from tokenyard.commands.explain import explain
from tokenyard.commands.keys import keys
from tokenyard.commands.kv_config import kv_config
from tokenyard.commands.measure.bench import bench
from tokenyard.commands.measure.plan import plan
from tokenyard.commands.measure.simulate import simulate
from tokenyard.commands.parts.agent import agent
from tokenyard.commands.parts.engine import engine
from tokenyard.commands.parts.facts import facts
from tokenyard.commands.parts.fetch import fetch
from tokenyard.commands.parts.gateway import gateway
from tokenyard.commands.parts.inject import inject
from tokenyard.commands.parts.operator import operator
from tokenyard.commands.parts.sidecar import sidecar
from tokenyard.commands.preflight import preflight
from tokenyard.commands.render import render
from tokenyard.commands.status import status
from tokenyard.commands.up import up
from tokenyard.commands.usage import usage
from tokenyard.commands.validate import validate

app = typer.Typer(
    name="tokenyard",
    no_args_is_help=True,
    add_completion=False,
    # Rich tracebacks print local variables, and those hold API keys.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"tokenyard {version('tokenyard')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run language models behind one OpenAI-compatible endpoint, on Kubernetes or a laptop."""


_PANELS: dict[str, list[Callable[..., None] | typer.Typer]] = {
    "Serve": [up, batch, validate, render, keys, kv_config],
    "Operate": [preflight, status, dashboard, explain, usage, diagnose, drill],
    "Plan and measure": [plan, simulate, bench],
    "Parts of an installation": [gateway, operator, agent, engine, facts, fetch, sidecar, inject],
}
for panel, commands in _PANELS.items():
    for command in commands:
        if isinstance(command, typer.Typer):
            app.add_typer(command, name="keys", rich_help_panel=panel)
        else:
            app.command(rich_help_panel=panel)(command)
