"""Keeps a host's engines as its configuration says, and as gateways' claims ask."""

import asyncio
import shutil
import time
from math import inf
from pathlib import Path

import aiohttp

from tokenyard_core.waiting import wait_at_most
from tokenyard_core.wire.host import MAX_WAIT_S, Claims, EndpointState, HostConfig, HostState
from tokenyard_core.wire.host_turns import Guest, ready_in_s, turns
from tokenyard_runtime.host.claims import ClaimBook
from tokenyard_runtime.host.config_file import ConfigFile
from tokenyard_runtime.host.downloads import Download
from tokenyard_runtime.host.engine import Engine

_TICK_S = 0.1


class Supervisor:
    """Owns every engine of the host, for the life of the process."""

    def __init__(
        self,
        config: ConfigFile,
        address: str,
        homes: Path,
        fetched: Path | None,
        http: aiohttp.ClientSession,
    ) -> None:
        self._config, self._address, self._http = config, address, http
        self._homes, self._fetched = homes, fetched
        self._engines: dict[str, Engine] = {}
        self._claims = ClaimBook()
        self._downloading: dict[str, str | None] = {}
        """By endpoint, with why the last try failed."""
        self._is_shutting_down = False
        # From the clock, so that a gateway never takes a new process's version for the old one's.
        self._version = time.time_ns() // 10**6
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Until it has been shut down, and every engine has gone."""
        while self._engines or not self._is_shutting_down:
            if not self._is_shutting_down and (config := self._config.read_if_changed()):
                self._configure(config)
            self._follow_downloads()
            self._act()
            await wait_at_most(self._changed, _TICK_S)

    def shut_down(self) -> None:
        self._is_shutting_down = True
        self._configure(HostConfig())

    async def claim(self, claims: Claims) -> None:
        self._claims.record(claims, time.monotonic())
        self._act()
        if claims.seen == self._version:
            await wait_at_most(self._changed, MAX_WAIT_S)

    def state(self, *, with_logs: bool = False) -> HostState:
        now = time.monotonic()
        guests = {name: self._guest(engine, now) for name, engine in self._engines.items()}
        return HostState(
            self._version,
            {
                name: EndpointState(
                    state="failed" if self._downloading.get(name) else engine.state,
                    ready_in_s=_ready_in_s(engine, guests, now),
                    sleeps=engine.sleeps,
                    awake_s=engine.awake_s,
                    has_served=engine.has_served,
                    failure=self._downloading.get(name) or engine.failure,
                    failures=engine.failures,
                    log_tail=engine.log_tail if with_logs else "",
                    is_downloading=name in self._downloading,
                )
                for name, engine in self._engines.items()
            },
        )

    def _configure(self, config: HostConfig) -> None:
        wanted = {each.name: each for each in config.endpoints}
        for name, engine in self._engines.items():
            if name in wanted:
                engine.endpoint, engine.removed_at = wanted[name], None
            else:
                engine.removed_at = engine.removed_at or time.monotonic()
        for name in wanted.keys() - self._engines.keys():
            url, home = f"http://{self._address}:{wanted[name].port}", self._homes / name
            self._engines[name] = Engine(wanted[name], url, home, self._http, self._note_change)
            if wanted[name].fetch:
                self._downloading[name] = None
        self._note_change()

    def _follow_downloads(self) -> None:
        for name, before in list(self._downloading.items()):
            download = Download(self._fetched or self._homes, name)
            if download.is_done or name not in self._engines:
                del self._downloading[name]
                self._note_change()
            elif (failure := download.failure) != before:
                self._downloading[name] = failure
                self._note_change()

    def _act(self) -> None:
        now = time.monotonic()
        for engine in list(self._engines.values()):
            engine.follow(self._claims.demand(engine.endpoint.name, now), now)
            if engine.removed_at and not engine.is_running:
                self._forget(engine)
        guests = [self._guest(it, now) for it in self._engines.values() if self._takes_turns(it)]
        decided = turns(guests, now)
        for name in decided.drain:
            self._engines[name].drain()
        for name in decided.wake:
            self._engines[name].wake()

    def _takes_turns(self, engine: Engine) -> bool:
        if engine.state != "cold":
            return not (engine.removed_at and engine.state == "asleep")
        # One that was taken out may not yet have left its port, or its user, to this one.
        port, user = engine.endpoint.port, engine.endpoint.user
        return engine.endpoint.name not in self._downloading and not any(
            it.is_running and (it.endpoint.port == port or (user and it.endpoint.user == user))
            for it in self._engines.values()
        )

    def _guest(self, engine: Engine, now: float) -> Guest:
        demand = self._claims.demand(engine.endpoint.name, now)
        return Guest(
            engine.endpoint.name,
            engine.state,
            engine.since,
            engine.endpoint.memory_share,
            engine.wake_s,
            # Each starts once, so that a fault shows before anything depends on it.
            is_kept_started=engine.endpoint.is_kept_started or not engine.has_served,
            asleep_share=engine.endpoint.asleep_share,
            open=demand.open,
            waiting=demand.waiting,
            waiting_since=engine.waiting_since,
            deadline=inf if demand.deadline is None else demand.deadline,
            used_at=engine.used_at,
        )

    def _forget(self, engine: Engine) -> None:
        del self._engines[engine.endpoint.name]
        shutil.rmtree(engine.home, ignore_errors=True)
        self._note_change()

    def _note_change(self) -> None:
        self._version += 1
        self._changed.set()
        self._changed = asyncio.Event()


def _ready_in_s(engine: Engine, guests: dict[str, Guest], now: float) -> float:
    guest, others = guests[engine.endpoint.name], list(guests.values())
    match engine.state:
        case "awake":
            return 0.0
        case "starting" | "waking":
            takes_s = engine.start_s if engine.state == "starting" else engine.wake_s
            return max(engine.since + takes_s - now, _TICK_S)
        case "asleep" | "draining":
            return ready_in_s(guest, others, now)
    return max(engine.retry_at - now, 0.0) + ready_in_s(guest, others, now) + engine.start_s
