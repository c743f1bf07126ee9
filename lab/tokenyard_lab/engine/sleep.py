"""vLLM's sleep mode: the routes that take an engine's memory off its GPU, and bring it back."""

import asyncio

from aiohttp import web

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
        await asyncio.shield(self._fall_asleep(offloads=level == "1", aborts=mode == "abort"))
        return json_response({"status": "sleeping", "level": int(level)})

    async def _wake_up(self, request: web.Request) -> web.Response:
        await asyncio.shield(self._wake())
        return json_response({"status": "awake", "tags": None})

    async def _is_sleeping(self, request: web.Request) -> web.Response:
        return json_response({"is_sleeping": not self._runner.awake.is_set()})

    async def _fall_asleep(self, *, offloads: bool, aborts: bool) -> None:
        async with self._turn:
            await self._runner.pause(aborts=aborts)
            if offloads and not self._is_offloaded:
                self._is_offloaded = True
                self._runner.engine.scheduler.cache.clear()
                await asyncio.sleep(self._wake_s)

    async def _wake(self) -> None:
        async with self._turn:
            if self._is_offloaded:
                await asyncio.sleep(self._wake_s)
            self._is_offloaded = False
            self._runner.awake.set()
