"""`tokenyard usage`: what each tenant has used, as CSV."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tokenyard.commands.options import AdminUrls, InstalledIn, exit_on

if TYPE_CHECKING:
    import httpx


def usage(
    since: Annotated[str | None, Option(metavar="DAY", help="The first day, in UTC.")] = None,
    until: Annotated[str | None, Option(metavar="DAY", help="The last, as in 2026-01-31.")] = None,
    tenant: Annotated[str | None, Option(help="Only this tenant's.")] = None,
    by_key: Annotated[bool, Option("--by-key", help="Add a column for the API key.")] = False,
    admin_url: AdminUrls = None,
    namespace: InstalledIn = None,
) -> None:
    """Print tokens and estimated cost by day, tenant and model, as CSV.

    It asks a running `tokenyard up`, or else the gateways of the current cluster.
    """
    import asyncio

    from tokenyard.admin_ports import AdminError, admin_ports
    from tokenyard_gateway.tenancy.usage import ROWS_TYPE, USAGE_PATH

    asked = {"since": since, "until": until, "tenant": tenant}

    async def read() -> str:
        async with admin_ports(admin_url or (), namespace) as ports:
            query = {name: value for name, value in asked.items() if value is not None}
            replies = await ports.get(USAGE_PATH, query, accept=ROWS_TYPE)
        return _merged(replies, len(ports.urls), by_key)

    with exit_on(AdminError, status=1):
        typer.echo(asyncio.run(read()).encode(), nl=False)


def _merged(replies: "list[httpx.Response]", gateways: int, by_key: bool) -> str:
    """A row counts once, however many gateways have it."""
    from tokenyard.admin_ports import AdminError, refusal
    from tokenyard_gateway.tenancy.usage import DURABLE_HEADER, SHARED_HEADER
    from tokenyard_gateway.tenancy.usage.csv_export import as_csv, from_export
    from tokenyard_gateway.tenancy.usage.rows import newest

    answers = [each for each in replies if DURABLE_HEADER in each.headers]
    if not answers:
        raise refusal(replies[0])
    durable = [each for each in answers if each.headers[DURABLE_HEADER] == "true"]
    if durable and len(answers) > 1 and any(SHARED_HEADER not in it.headers for it in answers):
        raise AdminError("a gateway is of an earlier release. Ask again once it is upgraded.")
    counted = f"{len(answers)} of {gateways} gateways"
    if len(durable) < len(answers):
        typer.echo(f"warning: without Redis, this is only since {counted} started", err=True)
    elif len(answers) < gateways and all(it.headers.get(SHARED_HEADER) != "true" for it in answers):
        raise AdminError(f"only {counted} gave their usage, and the others' would be missing.")
    rows = (
        row
        for each in answers
        for row in from_export(each.content, each.headers["content-type"], str(each.url))
    )
    return as_csv(newest(rows), by_key=by_key)
