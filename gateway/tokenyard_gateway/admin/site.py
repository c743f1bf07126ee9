"""The admin port: probes, metrics, demand, usage and the dashboard. It is not for clients."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tokenyard_gateway.admin.auth import check_admin, is_admin
from tokenyard_gateway.admin.dashboard_api import insight_routes
from tokenyard_gateway.admin.dashboard_files import file_routes
from tokenyard_gateway.admin.demand import demand_routes
from tokenyard_gateway.admin.metrics import metrics_page
from tokenyard_gateway.admin.usage import usage_routes
from tokenyard_gateway.app import Gateway
from tokenyard_gateway.transport.server.asgi import through_asgi
from tokenyard_gateway.transport.server.body_memory import BodyMemory
from tokenyard_gateway.transport.server.messages import HttpReply, HttpRequest
from tokenyard_gateway.transport.server.site import Site

_CHAT_PATH = "/chat"
_MAX_CHAT_BYTES = 2**20


def admin_site(gateway: Gateway) -> Site:
    routes = _routes(gateway)

    def screen(request: HttpRequest) -> None:
        request.needs_key = request.method == "POST" or request.announces_body
        if request.needs_key:
            check_admin(request.headers, gateway.settings.admin_key)

    async def handle(request: HttpRequest, reply: HttpReply) -> None:
        if (request.method, request.path) == ("POST", _CHAT_PATH):
            await gateway.chat_as_admin(request, reply)
        else:
            await through_asgi(routes, request, reply)

    memory = BodyMemory(8 * _MAX_CHAT_BYTES, _MAX_CHAT_BYTES)
    return Site(handle=handle, screen=screen, memory=memory)


def _routes(gateway: Gateway) -> FastAPI:
    app = FastAPI(title="tokenyard admin", docs_url=None, redoc_url=None)
    app.include_router(usage_routes(gateway.recorder, gateway.bill, gateway.settings))
    app.include_router(insight_routes(gateway))
    app.include_router(file_routes())
    if demand_key := gateway.settings.demand_key:
        app.include_router(demand_routes(gateway.catalogue, demand_key))

    @app.get("/healthz")
    async def healthz() -> Response:
        return Response("ok\n", media_type="text/plain")

    @app.get("/readyz")
    async def readyz() -> Response:
        state = "ready" if gateway.ready else "draining" if gateway.site.draining else "starting"
        return Response(f"{state}\n", 200 if gateway.ready else 503, media_type="text/plain")

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        # Another key is no error: Prometheus is often set to send its own token to every target.
        names_tenants = is_admin(dict(request.headers.raw), gateway.settings.admin_key)
        page = await metrics_page(gateway, names_tenants=names_tenants)
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app
