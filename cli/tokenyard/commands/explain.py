"""`tokenyard explain`"""

from typing import Annotated

import typer

from tokenyard.commands.options import AdminUrls, InstalledIn, exit_on


def explain(
    request_id: Annotated[
        str, typer.Argument(help="The reply's x-request-id header, or its start.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    admin_url: AdminUrls = None,
    namespace: InstalledIn = None,
) -> None:
    """Explain one request: the target that it missed, where its time went, and why that pod.

    It asks a running `tokenyard up`, or else every gateway of the current cluster.
    """
    import asyncio

    import msgspec

    from tokenyard.admin_ports import AdminError, admin_ports, refusal
    from tokenyard.views.cells import console
    from tokenyard.views.explain import record_view
    from tokenyard_core.wire.admin_paths import REQUESTS_PATH
    from tokenyard_core.wire.request_record import RequestRecord

    async def read() -> list[RequestRecord]:
        async with admin_ports(admin_url or (), namespace) as ports:
            replies = await ports.get(REQUESTS_PATH, {"id": request_id.strip()})
        if answers := [each.content for each in replies if each.is_success]:
            return [
                it for each in answers for it in msgspec.json.decode(each, type=list[RequestRecord])
            ]
        if all(each.status_code == 404 for each in replies):
            raise AdminError(
                "no gateway remembers that request. Each keeps the last 20,000 that have ended, "
                "and slow or failed ones for longer, until it restarts."
            )
        raise refusal(next(each for each in replies if each.status_code != 404))

    with exit_on(AdminError, msgspec.DecodeError, status=1):
        records = sorted(asyncio.run(read()), key=lambda record: record.at)
    if as_json:
        typer.echo(msgspec.json.encode(records))
        return
    for position, record in enumerate(records):
        console().print(*[""] * bool(position), record_view(record))
