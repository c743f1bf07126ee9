"""ASGI middleware that asks for the engine's key on every route but health and metrics."""

import hmac
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

OPEN_PATHS = frozenset({"/health", "/metrics"})
"""The kubelet and Prometheus have no key."""

_REFUSAL = (
    b'{"error":{"message":"This engine needs its key. Send requests to the tokenyard gateway.",'
    b'"type":"authentication_error","code":401}}'
)
_REFUSAL_HEADERS = [
    (b"content-type", b"application/json"),
    (b"content-length", b"%d" % len(_REFUSAL)),
    (b"www-authenticate", b"Bearer"),
]


class RequireKey:
    """Wraps the engine's whole app for as long as it serves, so that a new route is closed too."""

    def __init__(self, app: App, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_open(scope) or self._has_key(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})  # The handshake gets 403.
        else:
            await send({"type": "http.response.start", "status": 401, "headers": _REFUSAL_HEADERS})
            await send({"type": "http.response.body", "body": _REFUSAL})

    def _has_key(self, scope: Message) -> bool:
        given = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        scheme, _, token = given.partition(b" ")
        return scheme.lower() == b"bearer" and bool(token) and hmac.compare_digest(token, self._key)


def is_open(scope: Message) -> bool:
    return scope.get("method") in ("GET", "HEAD") and scope["path"] in OPEN_PATHS
