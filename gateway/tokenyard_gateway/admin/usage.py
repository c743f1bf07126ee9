"""The admin port's export of usage, and where other gateways leave theirs."""

from collections.abc import Iterator
from datetime import date

from fastapi import APIRouter, Request, Response

from tokenyard_gateway.admin.auth import check_admin
from tokenyard_gateway.errors import bad_request, unavailable
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.tenancy.api_keys import KeyRing
from tokenyard_gateway.tenancy.usage import DURABLE_HEADER, ROWS_TYPE, SHARED_HEADER, USAGE_PATH
from tokenyard_gateway.tenancy.usage.bill import Bill
from tokenyard_gateway.tenancy.usage.csv_export import as_csv
from tokenyard_gateway.tenancy.usage.recorder import UsageRecorder
from tokenyard_gateway.tenancy.usage.rows import BILL, IDLE, Row, StoreError, as_lines, from_lines


def usage_routes(recorder: UsageRecorder, bill: Bill, settings: Settings) -> APIRouter:
    routes = APIRouter()

    @routes.get(USAGE_PATH)
    async def usage(
        request: Request, since: str = "", until: str = "", tenant: str | None = None, by: str = ""
    ) -> Response:
        check_admin(dict(request.headers.raw), settings.admin_key)
        first, last = _day(since, "since", date.min), _day(until, "until", date.max)
        if first > last:
            raise bad_request("'since' is after 'until'.", "since")
        if by not in ("", "key"):
            raise bad_request("'by' can only be 'key'.", "by")
        if tenant in (BILL, IDLE):
            raise bad_request("Idle time is no tenant's. Ask without 'tenant'.", "tenant")
        await bill.write()

        def summed(rows: Iterator[Row]) -> bytes:
            return as_csv(rows, by_key=bool(by)).encode()

        by_run = request.headers.get("accept") == ROWS_TYPE
        try:
            page = await recorder.export(first, last, tenant, as_lines if by_run else summed)
        except StoreError as cause:
            raise unavailable("usage_unavailable", f"Usage cannot be read. {cause}") from None
        headers = {
            "content-disposition": 'attachment; filename="usage.csv"',
            DURABLE_HEADER: str(recorder.is_durable).lower(),
            SHARED_HEADER: str(recorder.replicator is not None).lower(),
        }
        return Response(page, headers=headers, media_type=ROWS_TYPE if by_run else "text/csv")

    if (replicator := recorder.replicator) and settings.demand_key:
        # The admin key reads the bill. To write it takes one that only tokenyard's pods have.
        gateways = KeyRing([settings.demand_key])

        @routes.post(USAGE_PATH, status_code=204)
        async def adopt(request: Request) -> None:
            gateways.check(dict(request.headers.raw))
            try:
                await replicator.adopt(from_lines(await request.body()))
            except ValueError as cause:
                raise bad_request(f"These are not rows of usage: {cause}") from None
            except StoreError as cause:
                raise unavailable("usage_unavailable", f"Usage cannot be kept. {cause}") from None

    return routes


def _day(text: str, name: str, default: date) -> date:
    try:
        return date.fromisoformat(text) if text else default
    except ValueError:
        raise bad_request(f"'{name}' must be a day, such as 2026-01-31.", name) from None
