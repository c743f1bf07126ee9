"""The dashboard's files, and the data behind it. The files are public, and hold no data."""

import time
from importlib.resources import files

import msgspec
from fastapi import APIRouter, Request, Response

from tokenyard_core.wire.admin_paths import OVERVIEW_PATH, REQUESTS_PATH
from tokenyard_core.wire.request_record import why_chosen
from tokenyard_gateway.admin.auth import check_admin
from tokenyard_gateway.admin.batches import batch_views
from tokenyard_gateway.admin.overview import overview
from tokenyard_gateway.app import Gateway
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.pacing import paced

_MAX_RECORDS_SHOWN = 8
_FILES = {
    "/": ("index.html", "text/html"),
    "/dashboard.css": ("dashboard.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("main", "dom", "fleet", "chat")
    },
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def insight_routes(gateway: Gateway) -> APIRouter:
    routes, started_at, key = APIRouter(), time.time(), gateway.settings.admin_key

    async def file(request: Request) -> Response:
        name, kind = _FILES[request.scope["path"]]
        content = files(__package__).joinpath("dashboard", name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=kind)

    for path in _FILES:
        routes.add_api_route(path, file, include_in_schema=False)

    @routes.get(OVERVIEW_PATH)
    async def fleet(request: Request) -> Response:
        check_admin(dict(request.headers.raw), key)
        known = gateway.catalogue.roles, gateway.tenant_names, gateway.gpu_faults
        view = await overview(*known, gateway.request_log, started_at, time.time())
        models = [msgspec.Raw(msgspec.json.encode(each)) async for each in paced(view.models)]
        return _json(msgspec.structs.replace(view, models=models, batches=batch_views(gateway)))

    @routes.get(REQUESTS_PATH)
    async def records(request: Request, id: str = "") -> Response:
        check_admin(dict(request.headers.raw), key)
        if not (found := gateway.request_log.find(id)[-_MAX_RECORDS_SHOWN:]):
            message = "This gateway has not answered that request, or no longer remembers it."
            raise GatewayError(404, "request_not_found", message)
        for record in found:
            for each in record.attempts:
                each.why = why_chosen(each, record.policy)
        return _json(found)

    return routes


def _json(value: object) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(value), headers=headers, media_type="application/json")
