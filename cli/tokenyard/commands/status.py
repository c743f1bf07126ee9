"""`tokenyard status`"""

from typing import Annotated

import typer
from typer import Option

from tokenyard.commands.options import AdminUrls, InstalledIn, exit_on

_REFRESH_S = 2.0


def status(
    watch: Annotated[bool, Option("--watch", "-w", help="Keep it current, until Ctrl-C.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON: a line for each update.")] = False,
    admin_url: AdminUrls = None,
    namespace: InstalledIn = None,
) -> None:
    """Show the fleet at a glance, trouble first: models, pools, tenants and batches.

    It asks a running `tokenyard up`, or else every gateway of the current cluster.
    """
    import asyncio
    import contextlib

    import msgspec
    from rich.live import Live
    from rich.text import Text

    from tokenyard.admin_ports import AdminError, admin_ports, refusal
    from tokenyard.views.cells import console
    from tokenyard.views.status import overview_view
    from tokenyard_core.wire.admin_paths import OVERVIEW_PATH
    from tokenyard_core.wire.overview import Overview
    from tokenyard_core.wire.overview.merging import merged

    async def read() -> Overview:
        async with admin_ports(admin_url or (), namespace) as ports:
            replies = await ports.get(OVERVIEW_PATH)
        if not (answers := [each.content for each in replies if each.is_success]):
            raise refusal(replies[0])
        try:
            return merged([msgspec.json.decode(each, type=Overview) for each in answers])
        except msgspec.DecodeError as error:
            raise AdminError(f"the answer is not one of this release's gateway: {error}") from None

    async def follow(overview: Overview) -> None:
        with contextlib.nullcontext() if as_json else Live(auto_refresh=False) as screen:
            shown: Overview | AdminError = overview
            while True:
                if isinstance(shown, AdminError) and screen:
                    screen.update(Text(str(shown), "red"), refresh=True)
                elif isinstance(shown, AdminError):
                    typer.echo(f"error: {shown}", err=True)
                elif screen:
                    screen.update(overview_view(shown), refresh=True)
                else:
                    typer.echo(msgspec.json.encode(shown))
                await asyncio.sleep(_REFRESH_S)
                try:
                    shown = await read()
                except AdminError as error:
                    shown = error

    with exit_on(AdminError, status=1):
        first = asyncio.run(read())
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(follow(first))
    elif as_json:
        typer.echo(msgspec.json.encode(first))
    else:
        console().print(overview_view(first))
