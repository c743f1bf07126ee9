"""One model's engine on a host: its state, and this gateway's requests that wait for it to wake."""

import asyncio
import contextlib
from collections.abc import Callable
from math import inf

from tokenyard_core.wire.host import Claim, EndpointState, State
from tokenyard_gateway.fleet.leases.book import LeaseBook
from tokenyard_gateway.fleet.leases.host_costs import HostCosts

_SHORTEST_WAKE_S = 0.01
_UNKNOWN_START_S = 60.0
_NEWS_OF_EXIT_S = 5.0
"""vLLM fails its requests first, and exits a moment later."""


class HostedEngine:
    """Its `HostClient` keeps it while it is in the fleet, and until its last request has ended."""

    def __init__(
        self, name: str, book: LeaseBook, costs: HostCosts, on_claim: Callable[[], None]
    ) -> None:
        self.name = name
        self.reported: EndpointState | None = None
        """None until the host has told of it."""
        self.is_host_silent = False
        self.is_hung = False
        self._on_report: Callable[[EndpointState | None], None] | None = None
        self._costs = costs
        self._book = book
        self._on_claim = on_claim
        self._loop = asyncio.get_running_loop()
        self._deadlines: dict[asyncio.Future[bool], float] = {}
        self._reported = asyncio.Event()

    def join(self, memory_share: float, on_report: Callable[[EndpointState | None], None]) -> None:
        """It is in the fleet. `on_report` is given what was reported before."""
        self._on_report = on_report
        self._costs.add(self.name, memory_share)
        on_report(None)

    def leave(self) -> None:
        self._on_report = None
        self._costs.remove(self.name)
        self.send_away()

    @property
    def is_needed(self) -> bool:
        return bool(self._on_report or self._book.in_use[self.name] or self._deadlines)

    @property
    def cost_share(self) -> float:
        return self._costs.share_of(self.name)

    @property
    def state(self) -> State:
        return self.reported.state if self.reported else "cold"

    @property
    def is_awake(self) -> bool:
        return self.state == "awake"

    @property
    def is_stalled(self) -> bool:
        """It needs more than a wake."""
        is_cut_off = self.is_host_silent and not self.is_awake
        return is_cut_off or self.state in ("cold", "starting", "failed")

    @property
    def wake_s(self) -> float:
        """How long a request that came now would wait."""
        if self.is_awake:
            return 0.0
        if self.reported is None or self.is_host_silent or self.state == "failed":
            return _UNKNOWN_START_S
        return max(self.reported.ready_in_s, _SHORTEST_WAKE_S)

    @property
    def sleeps(self) -> int:
        """By the host's count, so the same at every gateway. An exit is one too."""
        return self.reported.sleeps if self.reported else 0

    @property
    def wakes(self) -> int:
        return self.sleeps if self.state in ("awake", "draining") else max(self.sleeps - 1, 0)

    @property
    def waiting(self) -> int:
        return len(self._deadlines)

    def claim(self, now: float) -> Claim | None:
        sent, waiting = self._book.in_use[self.name], self.waiting
        if not (sent or waiting or self.is_hung):
            return None
        if self.is_awake or not waiting:
            return Claim(open=sent + waiting, is_hung=self.is_hung)
        deadline = min(self._deadlines.values())
        return Claim(sent, waiting, deadline - now if deadline < inf else None)

    async def lease(self, deadline: float) -> bool:
        """Waits until it is awake, and will stay so until `release`. False if it was sent away."""
        if self._may_send():
            self._book.start(self.name)
            return True
        decided: asyncio.Future[bool] = self._loop.create_future()
        self._deadlines[decided] = deadline
        self._on_claim()
        try:
            # Shielded, so that a lease granted just as the client leaves is given back.
            return await asyncio.shield(decided)
        except asyncio.CancelledError:
            if self._deadlines.pop(decided, None) is not None:
                self._on_claim()
            elif decided.result():
                self.release()
            raise

    def release(self) -> None:
        self._book.stop(self.name)
        if not self._book.in_use[self.name]:
            self._on_claim()

    async def has_exited(self, sleeps: int) -> bool:
        """For a request that it has just failed, and had leased at that count of `sleeps`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_NEWS_OF_EXIT_S):
                while self.sleeps == sleeps and self._on_report and not self.is_host_silent:
                    await self._reported.wait()
        return self.sleeps != sleeps

    def send_away(self) -> None:
        """Its waiting requests have a better place, or it has left the fleet."""
        if self._deadlines:
            self._decide(False)
            self._on_claim()

    def was_found_asleep(self) -> None:
        """By a request whose lease had run out. The host's next answer says more."""
        if self.reported and self.is_awake:
            self.report(EndpointState("asleep", sleeps=self.reported.sleeps))

    def report(self, state: EndpointState | None, *, is_host_silent: bool = False) -> None:
        before, was_awake = self.reported, self.is_awake
        self.reported, self.is_host_silent = state, is_host_silent
        self._reported.set()
        self._reported.clear()
        if not self.is_awake:
            self._book.lost(self.name)
            self.is_hung = False
        if self._on_report:
            self._on_report(before)
        if self._deadlines and was_awake != self.is_awake:
            self._on_claim()
        if self._may_send():
            self._decide(True)

    def _may_send(self) -> bool:
        """A supervisor that is down puts nothing to sleep."""
        is_leased = self._book.holds(self.name, self._loop.time())
        return self.is_awake and (is_leased or self.is_host_silent)

    def _decide(self, is_granted: bool) -> None:
        waiting, self._deadlines = self._deadlines, {}
        for decided in waiting:
            if is_granted:
                self._book.start(self.name)
            decided.set_result(is_granted)
