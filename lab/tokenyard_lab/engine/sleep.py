"""Taking an engine's memory off its GPU and back: by vLLM's routes, or on a host by the guard's."""

import asyncio
import hmac

from aiohttp import web
from aiohttp.typedefs import Handler

from tokenyard_core.wire.host import ASLEEP_HEADER, SLEEP_PATH, WAKE_PATH
from tokenyard_lab.engine import fake_model
from tokenyard_lab.engine.bodies import RequestError
from tokenyard_lab.engine.runner import Runner, json_response


class SleepMode:
    """The sleep routes of one server, for as long as it runs. Calls take their turns."""

    def __init__(self, runner: Runner, wake_s: float) -> None:
        self._runner = runner
        self._wake_s = wake_s
        self._turn = asyncio.Lock()
        self._is_offloaded = False

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/sleep", self._sleep),
            web.post("/wake_up", self._wake_up),
            web.get("/is_sleeping", self._is_sleeping),
        ]

    async def _sleep(self, request: web.Request) -> web.Response:
        level, mode = request.query.get("level", "1"), request.query.get("mode", "abort")
        if level not in ("0", "1") or mode not in ("abort", "wait"):
            raise RequestError("A simulated engine sleeps at level 0 or 1, in mode abort or wait.")
        # An engine finishes what it has begun, whether or not the caller waits.
        await asyncio.shield(self.fall_asleep(offloads=level == "1", aborts=mode == "abort"))
        return json_response({"status": "sleeping", "level": int(level)})

    async def _wake_up(self, request: web.Request) -> web.Response:
        await asyncio.shield(self.wake())
        return json_response({"status": "awake", "tags": None})

    async def _is_sleeping(self, request: web.Request) -> web.Response:
        return json_response({"is_sleeping": not self._runner.awake.is_set()})

    async def fall_asleep(self, *, offloads: bool, aborts: bool) -> None:
        async with self._turn:
            await self._runner.pause(aborts=aborts)
            if offloads and not self._is_offloaded:
                self._is_offloaded = True
                self._runner.engine.scheduler.cache.clear()
                await asyncio.sleep(self._wake_s)

    async def wake(self) -> None:
        async with self._turn:
            if self._is_offloaded:
                await asyncio.sleep(self._wake_s)
            self._is_offloaded = False
            self._runner.awake.set()


class SimulatedSleepGate:
    """What the guard is to vLLM on a host, for as long as the server runs."""

    def __init__(self, mode: SleepMode, key: str) -> None:
        self._mode = mode
        self._authorization = fake_model.encode(f"Bearer {key}")
        self._is_shut = False
        self._open = 0
        self._one_order = asyncio.Lock()

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "POST" and request.path in (SLEEP_PATH, WAKE_PATH):
            given = fake_model.encode(request.headers.get("Authorization", ""))
            if not hmac.compare_digest(given, self._authorization):
                return json_response({"error": "Unauthorized"}, 401)
            await asyncio.shield(self._obey(request.path))
            return web.Response()
        if request.path in ("/health", "/metrics"):
            return await handler(request)
        if self._is_shut:
            refusal = json_response({"error": {"message": "This engine is asleep."}}, 503)
            refusal.headers[ASLEEP_HEADER] = "1"
            return refusal
        self._open += 1
        try:
            return await handler(request)
        finally:
            self._open -= 1

    async def _obey(self, path: str) -> None:
        async with self._one_order:
            if path == SLEEP_PATH:
                self._is_shut = True
                while self._open:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                await self._mode.fall_asleep(offloads=True, aborts=False)
            else:
                await self._mode.wake()
                self._is_shut = False
