"""One shared GPU: the supervisor and the fetcher that a host pod would run, and their file."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import httpx
import msgspec

from tokenyard.laptop.console import say, warn
from tokenyard.laptop.desired_state import LOOPBACK, ReplicaTemplate
from tokenyard.laptop.host_plan import DesiredGuest, GuestState
from tokenyard.laptop.machine import free_port
from tokenyard.laptop.processes.command_lines import CommandLines
from tokenyard.laptop.processes.guard import GuardedProcess
from tokenyard.laptop.processes.replica import EXIT_TIMEOUT_S, restart_delay_s
from tokenyard_core.wire.host import STATE_PATH, Endpoint, EndpointState, HostConfig, HostState
from tokenyard_gateway.discovery.hosts import hosted_backend
from tokenyard_gateway.discovery.source import Backend, Host

_POLL_S = 0.2
_FAILURES_TO_GIVE_UP = 4


@dataclass(slots=True)
class LocalGuest:
    """An engine as its `LocalHost` last heard of it, until it is taken out."""

    template: ReplicaTemplate
    endpoint: Endpoint
    backend: Backend | None = None
    """Set once it has served. From then on the gateway asks the host itself."""
    failure: str | None = None
    failures: int = 0

    @property
    def name(self) -> str:
        return self.endpoint.name

    @property
    def state(self) -> GuestState:
        has_served = self.backend is not None
        return GuestState(has_served, self.failures >= _FAILURES_TO_GIVE_UP and not has_served)


class LocalHost:
    """The supervisor of `tokenyard up` owns it, until it has no guests and they have drained."""

    def __init__(
        self,
        name: str,
        folder: Path,
        commands: CommandLines,
        client: httpx.AsyncClient,
        on_change: Callable[[], None],
    ) -> None:
        self.name = name
        self.guests: dict[DesiredGuest, LocalGuest] = {}
        self._folder, self._log = folder, folder.with_name(f"{folder.name}.log")
        self._commands = commands
        self._client = client
        self._on_change = on_change
        self._port = free_port()
        self._address = Host(name, f"http://{LOOPBACK}:{self._port}")
        self._supervisor: GuardedProcess | None = None
        self._fetcher: GuardedProcess | None = None
        self._told = b""
        (folder / "fetched").mkdir(parents=True, mode=0o700)

    def add(self, guest: DesiredGuest, name: str) -> None:
        endpoint = self._commands.endpoint(guest, name, self._folder / "fetched")
        self.guests[guest] = LocalGuest(guest.template, endpoint)
        say(f"{name}: starting {guest.template.engine.name} engine on the shared GPU {self.name}")

    def remove(self, guest: DesiredGuest) -> None:
        say(f"{self.guests.pop(guest).name}: leaving {self.name}")

    def apply(self, price_per_hour: float | None) -> None:
        """Call it after any `add` or `remove`."""
        self._address = Host(self.name, self._address.url, price_per_hour)
        for guest in self.guests.values():
            guest.backend = guest.backend and self._backend(guest)
        config = HostConfig(endpoints=[each.endpoint for each in self.guests.values()])
        if (content := msgspec.json.encode(config)) != self._told:
            (fresh := self._folder / "config.new").write_bytes(content)
            fresh.replace(self._folder / "config.json")
            self._told = content

    async def run(self) -> None:
        """If cancelled, it stops without draining."""
        delay_s = 0.0
        try:
            while self.guests:
                started = time.monotonic()
                if reason := await self._run_once():
                    delay_s = restart_delay_s(delay_s, time.monotonic() - started)
                    warn(f"{self.name}: {reason}\n  restarting in {delay_s:g}s; see {self._log}")
                    self._kill()
                    await asyncio.sleep(delay_s)
            await self._stop(timeout_s=None)
        finally:
            try:
                await self._stop(EXIT_TIMEOUT_S)
            finally:
                self._kill()
        say(f"{self.name}: stopped")

    async def _run_once(self) -> str | None:
        """Returns why its supervisor ended, or None once it has no guests."""
        env = self._commands.host_environment()
        try:
            command = self._commands.host(self._folder, self._port)
            self._supervisor = GuardedProcess(command, env, self._log)
            while self.guests:
                if reason := self._supervisor.exit_reason():
                    return f"its supervisor {reason}"
                self._keep_fetcher(env)
                await self._read_state()
                self._supervisor.trim_log()
                await asyncio.sleep(_POLL_S)
        except OSError as error:
            return f"cannot start: {error}"
        return None

    def _keep_fetcher(self, env: Mapping[str, str]) -> None:
        if self._fetcher and self._fetcher.exit_reason():
            self._fetcher.kill()
            self._fetcher = None
        if self._fetcher is None and any(each.endpoint.fetch for each in self.guests.values()):
            self._fetcher = GuardedProcess(self._commands.fetcher(self._folder), env, self._log)

    async def _read_state(self) -> None:
        headers = {"Authorization": f"Bearer {self._commands.engine_key}"}
        try:
            reply = await self._client.get(self._address.url + STATE_PATH, headers=headers)
            states = msgspec.json.decode(reply.content, type=HostState).endpoints
        except (httpx.HTTPError, ValueError):
            return
        for guest in self.guests.values():
            if state := states.get(guest.name):
                self._note(guest, state)

    def _note(self, guest: LocalGuest, state: EndpointState) -> None:
        if state.has_served and guest.backend is None:
            guest.backend = self._backend(guest)
            say(f"{guest.name}: ready on {self.name}")
            self._on_change()
        failure, guest.failures = state.failure, state.failures
        if failure and (error := guest.template.engine.read_log(state.log_tail).error):
            failure += f"; last output: {error}"
        if failure != guest.failure:
            guest.failure = failure
            self._on_change()
            if failure:
                warn(f"{guest.name}: {failure}\n  it will be started again; see {self._log}")

    def _backend(self, guest: LocalGuest) -> Backend:
        key, offering = self._commands.engine_key, guest.template.offering
        return hosted_backend(self._address, guest.endpoint, key, offering)

    async def _stop(self, timeout_s: float | None) -> None:
        """The supervisor drains its engines, each within its own limit."""
        if process := self._supervisor:
            process.terminate()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while process.exit_reason() is None:  # noqa: ASYNC110
                        await asyncio.sleep(_POLL_S / 4)

    def _kill(self) -> None:
        for process in filter(None, (self._supervisor, self._fetcher)):
            process.kill()
        self._supervisor = self._fetcher = None
