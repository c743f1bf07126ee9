"""What the sidecar's API and the host's have in common: the engine's key, health, and JSON.

This module is copied into engines' images, so it imports only aiohttp and msgspec, which vLLM has.
"""

import hmac
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

Body = TypeVar("Body")


def keyed_application(key: str, health_path: str, max_body_bytes: int = 2**20) -> web.Application:
    """Every route that is added to it needs `key` as a bearer token."""

    @web.middleware
    async def require_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path == health_path or hmac.compare_digest(given, f"Bearer {key}".encode()):
            return await handler(request)
        raise web.HTTPUnauthorized(text="give the engine's key as a bearer token\n")

    app = web.Application(middlewares=[require_key], client_max_size=max_body_bytes)
    app.router.add_get(health_path, _health)
    return app


async def read_body(request: web.Request, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise web.HTTPBadRequest(text=f"not a valid {kind.__name__}: {error}\n") from None


def json_reply(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


async def _health(_: web.Request) -> web.Response:
    return web.Response(text="ok\n")
