"""The supervisor's API, which `tokenyard_core.wire.host` describes."""

import hmac

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from tokenyard_core.wire.host import HEALTH_PATH, LEASE_PATH, STATE_PATH, Claims, HostState
from tokenyard_runtime.host.supervisor import Supervisor


def application(supervisor: Supervisor, key: str) -> web.Application:
    @web.middleware
    async def require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path == HEALTH_PATH or hmac.compare_digest(given, f"Bearer {key}".encode()):
            return await handler(request)
        raise web.HTTPUnauthorized(text="give the engines' key as a bearer token\n")

    async def lease(request: web.Request) -> web.Response:
        try:
            claims = msgspec.json.decode(await request.read(), type=Claims)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise web.HTTPBadRequest(text=f"not valid Claims: {error}\n") from None
        await supervisor.claim(claims)
        return _reply(supervisor.state())

    async def state(_: web.Request) -> web.Response:
        return _reply(supervisor.state(with_logs=True))

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    app = web.Application(middlewares=[require_key])
    app.add_routes(
        [web.post(LEASE_PATH, lease), web.get(STATE_PATH, state), web.get(HEALTH_PATH, health)]
    )
    return app


def _reply(state: HostState) -> web.Response:
    return web.Response(body=msgspec.json.encode(state), content_type="application/json")
