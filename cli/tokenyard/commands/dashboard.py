"""`tokenyard dashboard`"""

from typing import Annotated

import typer

from tokenyard.commands.options import InstalledIn, exit_on


def dashboard(
    port: Annotated[
        int, typer.Option(min=1, max=65535, help="The local port for a cluster's dashboard.")
    ] = 9090,
    namespace: InstalledIn = None,
) -> None:
    """Print the dashboard's address, with its key.

    It is that of a running `tokenyard up`, or else of the current cluster. For a cluster it runs
    `kubectl port-forward` until Ctrl-C, and moves to another gateway when that one goes.
    """
    import asyncio
    import contextlib
    from functools import partial
    from urllib.parse import quote

    from tokenyard.admin_ports import AdminError, GatewayPod, on_this_machine, ready_gateway
    from tokenyard.dashboard.port_forward import keep_forwarding

    def show(url: str, key: str) -> None:
        typer.echo(f"{url}/" + (f"#key={quote(key, safe='')}" if key else ""))

    def on_open(pod: GatewayPod) -> None:
        typer.echo(f"Forwarding to {pod.name}, until Ctrl-C.", err=True)
        show(f"http://127.0.0.1:{port}", pod.key)

    def on_problem(problem: str) -> None:
        typer.echo(f"Reconnecting: {problem}", err=True)

    if not namespace and (local := on_this_machine()):
        show(local["url"], local["key"])
        return
    with exit_on(AdminError, status=1), contextlib.suppress(KeyboardInterrupt):
        asyncio.run(keep_forwarding(partial(ready_gateway, namespace), port, on_open, on_problem))
