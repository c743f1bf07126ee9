"""One endpoint's engine through its states. The supervisor says when, and this says how.

cold -> starting -> awake -> draining -> asleep -> waking -> awake
                             draining -> cold, if it is not kept started or is taken out
any  -> failed   -> cold, after a pause that doubles
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from math import inf
from pathlib import Path

import aiohttp

from tokenyard_core.wire.host import SLEEP_PATH, WAKE_PATH, Endpoint, State
from tokenyard_runtime.host.claims import ClaimTotals
from tokenyard_runtime.host.process import Process, StartError, start_engine

_HOLDS_MEMORY = ("starting", "awake", "draining", "waking")
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1.0, 300.0
_LONGEST_PAUSE_IN_STARTS = 30
"""A start that fails has kept neighbours from the GPU for nothing, so it sets the pause's unit."""
_STEADY_S = 600.0
"""An engine that ran this long is not in a loop of crashes."""
_START_LIMIT_S, _WAKE_LIMIT_S, _SLEEP_LIMIT_S = 3600.0, 300.0, 1800.0
"""The last includes requests whose gateway no longer renews its claim."""
_PROBE_EVERY_S, _PROBE_TIMEOUT_S, _SILENCE_LIMIT_S = 5.0, 5.0, 120.0
_EXIT_LIMIT_S = 10.0
_START_POLL_S = 0.1
_TAIL_CHARACTERS = 8000

log = logging.getLogger(__name__)


class EngineError(Exception):
    """It ends the engine's process."""


class Engine:
    """The supervisor owns one for each endpoint, until that is taken out and has stopped."""

    def __init__(
        self,
        endpoint: Endpoint,
        url: str,
        home: Path,
        http: aiohttp.ClientSession,
        on_change: Callable[[], None],
    ) -> None:
        self.endpoint = endpoint
        self.home = home
        self.state: State = "cold"
        self.since = time.monotonic()
        self.used_at, self.waiting_since = -inf, inf
        self.wake_s, self.start_s = endpoint.wake_s, endpoint.start_s
        self.sleeps = 0
        self.has_served = False
        self.removed_at: float | None = None
        self.failure: str | None = None
        self.failures = 0
        self.log_tail = ""
        self.retry_at = 0.0
        self._url, self._http, self._on_change = url, http, on_change
        self._held_s = 0.0
        self._sleep_key = ""
        self._run: asyncio.Task[None] | None = None
        self._orders: asyncio.Queue[Callable[[], Coroutine[None, None, None]]] = asyncio.Queue()
        self._is_let_go = False
        self._end: asyncio.Future[str | None] | None = None

    @property
    def awake_s(self) -> float:
        return self._held_s + (time.monotonic() - self.since) * (self.state in _HOLDS_MEMORY)

    @property
    def is_running(self) -> bool:
        return self._run is not None and not self._run.done()

    def wake(self) -> None:
        if self.state == "asleep":
            self._enter("waking")
            self._orders.put_nowait(self._wake)
        elif self.state == "cold" and not self.is_running:
            self._enter("starting")
            self._orders, self._end = asyncio.Queue(), asyncio.get_running_loop().create_future()
            self._run = asyncio.create_task(self._live(self._end))

    def drain(self) -> None:
        if self.state == "awake":
            self._is_let_go = False
            self._enter("draining")

    def follow(self, demand: ClaimTotals, now: float) -> None:
        """Take each step that needs no memory from a neighbour."""
        self.used_at = now if demand.open else self.used_at
        self.waiting_since = min(self.waiting_since, now) if demand.waiting else inf
        if self.removed_at:
            self.drain()
            if (
                self.state in ("starting", "asleep")
                or now > self.removed_at + self.endpoint.drain_s
            ):
                self._stop()
        if self.state == "failed" and now >= self.retry_at:
            self._enter("cold")
        elif demand.oldest_at <= self.since:
            pass  # A gateway has not heard of this state, and may still send a request.
        elif self.state in ("awake", "draining") and demand.is_hung:
            self._stop("made no progress on its requests")
        elif self.state == "draining" and not demand.open:
            self._let_go()

    def _let_go(self) -> None:
        if not self._is_let_go:
            self._is_let_go = True
            self._orders.put_nowait(self._sleep)

    def _stop(self, fault: str | None = None) -> None:
        if self._end and not self._end.done():
            self._end.set_result(fault)

    def _enter(self, state: State) -> None:
        self._held_s = self.awake_s
        self.state, self.since = state, time.monotonic()
        log.info("%s is %s", self.endpoint.name, state)
        self._on_change()

    async def _live(self, end: "asyncio.Future[str | None]") -> None:
        """One process, from its start until it has gone."""
        began, self._sleep_key = time.monotonic(), secrets.token_hex(32)
        try:
            process = start_engine(self.endpoint, self.home, self._sleep_key)
        except StartError as error:
            return self._fail(str(error), began)
        tasks = [asyncio.create_task(it) for it in (process.wait(), self._obey(), self._watch())]
        try:
            ends: list[asyncio.Future[str] | asyncio.Future[str | None]] = [end, *tasks]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            fault = next(each.result() for each in ends if each.done())
        finally:
            for each in tasks:
                each.cancel()
        wasted_s = time.monotonic() - began if self.state == "starting" else 0.0
        await self._finish(process, is_graceful=fault is None)
        if fault is None:
            return self._enter("cold")
        self.log_tail = "\n".join(process.tail)[-_TAIL_CHARACTERS:]
        return self._fail(f"its engine {fault}", began, wasted_s)

    async def _finish(self, process: Process, *, is_graceful: bool) -> None:
        self._is_let_go = True
        self.sleeps += 1
        if self.state != "draining":
            self._enter("draining" if self.state in _HOLDS_MEMORY else "cold")
        if is_graceful:  # Or it would leave its shared memory behind.
            process.terminate()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_LIMIT_S):
                    await process.wait()
        await process.kill()

    def _fail(self, failure: str, began: float, wasted_s: float = 0.0) -> None:
        now = time.monotonic()
        self.failures = 1 if self.has_served and now - began > _STEADY_S else self.failures + 1
        unit_s = max(FIRST_PAUSE_S, round(min(wasted_s, LONGEST_PAUSE_S)))
        longest_s = max(LONGEST_PAUSE_S, _LONGEST_PAUSE_IN_STARTS * unit_s)
        pause_s = min(unit_s * 2.0 ** min(self.failures - 1, 20), longest_s)
        self.failure, self.retry_at = failure, now + pause_s
        log.warning("%s: %s. It may start again in %g s", self.endpoint.name, failure, pause_s)
        self._enter("failed")

    async def _obey(self) -> str:
        """Returns only with a fault."""
        try:
            await self._start()
            while True:
                await (await self._orders.get())()
        except EngineError as error:
            return str(error)

    async def _start(self) -> None:
        while not await self._is_healthy():
            if time.monotonic() - self.since > _START_LIMIT_S:
                raise EngineError(f"did not start within {_START_LIMIT_S:.0f} s")
            await asyncio.sleep(_START_POLL_S)
        self.start_s = time.monotonic() - self.since
        self.has_served, self.failure, self.log_tail = True, None, ""
        self._enter("awake")

    async def _sleep(self) -> None:
        # Also before a stop, as the one way to wait for requests that no gateway told of.
        await self._call(SLEEP_PATH, "fall asleep", _SLEEP_LIMIT_S)
        if self.removed_at or not self.endpoint.is_kept_started:
            self._stop()
        else:
            self.sleeps += 1
            self._enter("asleep")

    async def _wake(self) -> None:
        await self._call(WAKE_PATH, "wake", _WAKE_LIMIT_S)
        self.wake_s = time.monotonic() - self.since
        self._enter("awake")

    async def _call(self, path: str, purpose: str, limit_s: float) -> None:
        headers = {"Authorization": f"Bearer {self._sleep_key}"}
        try:
            async with (
                asyncio.timeout(limit_s),
                self._http.post(self._url + path, headers=headers) as reply,
            ):
                if reply.status != 200:
                    raise EngineError(f"answered {reply.status} when told to {purpose}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise EngineError(f"did not {purpose} ({type(error).__name__})") from None

    async def _watch(self) -> str:
        """Returns once a started engine has long failed its health check."""
        healthy_at = time.monotonic()
        while time.monotonic() - healthy_at < _SILENCE_LIMIT_S:
            await asyncio.sleep(_PROBE_EVERY_S)
            if self.state == "starting" or await self._is_healthy():
                healthy_at = time.monotonic()
        return f"failed its health check for {_SILENCE_LIMIT_S:.0f} s"

    async def _is_healthy(self) -> bool:
        try:
            async with (
                asyncio.timeout(_PROBE_TIMEOUT_S),
                self._http.get(self._url + self.endpoint.health_path) as reply,
            ):
                return reply.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False
