"""ASGI middleware by which a host's supervisor, and nobody else, puts the engine to sleep.

vLLM has routes for this only in its development mode, which opens much else. These call the engine
directly, so that mode stays off. `tokenyard_core.wire.host` describes them.
"""

import asyncio
import os

from .keys import App, Message, Receive, RequireKey, Send, is_open

KEY_VARIABLE = "TOKENYARD_SLEEP_KEY"
SLEEP_PATH, WAKE_PATH = "/tokenyard/sleep", "/tokenyard/wake"
_ASLEEP = b'{"error":{"message":"This engine is asleep.","type":"server_error","code":503}}'
_ASLEEP_HEADERS = [(b"content-type", b"application/json"), (b"x-tokenyard-asleep", b"1")]


def guarded(app: App, key: str) -> App:
    """The app behind the engine's key, with sleep if it runs on a host."""
    sleep_key = os.environ.get(KEY_VARIABLE)
    if not sleep_key:
        return RequireKey(app, key)
    gate = SleepGate(app)
    requests, orders = RequireKey(gate.serve, key), RequireKey(gate.obey, sleep_key)

    async def route(scope: Message, receive: Receive, send: Send) -> None:
        is_order = scope.get("method") == "POST" and scope["path"] in (SLEEP_PATH, WAKE_PATH)
        await (orders if is_order else requests)(scope, receive, send)

    return route


class SleepGate:
    """Counts the API server's open requests for as long as it serves, and shuts while it sleeps.

    A sleeping vLLM would take a request and hold it, with no word, until its next wake.
    """

    def __init__(self, app: App) -> None:
        self._app = app
        self._is_shut = False
        self._open = 0
        self._one_order = asyncio.Lock()

    async def serve(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_open(scope):
            await self._app(scope, receive, send)
        elif not self._is_shut:
            self._open += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._open -= 1
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1013})
        else:
            await _answer(send, 503, _ASLEEP, _ASLEEP_HEADERS)

    async def obey(self, scope: Message, _: Receive, send: Send) -> None:
        engine = scope["app"].state.engine_client
        async with self._one_order:
            if scope["path"] == SLEEP_PATH and not self._is_shut:
                self._is_shut = True
                while self._open:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                await engine.sleep(level=1, mode="wait")
            elif scope["path"] == WAKE_PATH and self._is_shut:
                await engine.wake_up()
                self._is_shut = False
        await _answer(send, 200, b"", [])


async def _answer(send: Send, status: int, body: bytes, headers: list[tuple[bytes, bytes]]) -> None:
    length = b"content-length", b"%d" % len(body)
    await send({"type": "http.response.start", "status": status, "headers": [*headers, length]})
    await send({"type": "http.response.body", "body": body})
