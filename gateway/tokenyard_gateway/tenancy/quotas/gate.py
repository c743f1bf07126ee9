"""Gives the quota book a clock, a Redis channel, and requests that can wait."""

import asyncio
import contextlib
import logging
import time
from functools import partial

from tokenyard_core.logs import RateLimitedLog
from tokenyard_core.waiting import wait_at_most
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.tenancy.quotas.book import CHANNEL, QuotaBook, QuotaDecision, Waiter
from tokenyard_gateway.tenancy.quotas.quota import Quota, Reservation
from tokenyard_gateway.tenancy.usage.peers import FindPeers
from tokenyard_gateway.tenancy.usage.rows import StoreError

_IDLE_TICK_S = 0.1
_BUSY_TICK_S = 0.01
_LIST_EVERY_S = 5.0


class QuotaGate:
    """One for each gateway, whose `run` lasts as long as the process."""

    def __init__(self, redis_url: str | None, find_peers: FindPeers | None = None) -> None:
        self.book = QuotaBook(shared=bool(redis_url))
        self._redis_url = redis_url
        self._find_peers = find_peers
        self._loop = asyncio.get_running_loop()
        # Gateways then agree on which second it is, and a step of the wall clock changes nothing.
        self._epoch = time.time() - self._loop.time()
        self._wakeup = asyncio.Event()
        self._log = RateLimitedLog(logging.getLogger(__name__))

    def now(self) -> float:
        return self._epoch + self._loop.time()

    async def reserve(
        self, quota: Quota, prompt_tokens: int, max_output_tokens: int | None, answers: int
    ) -> Reservation:
        """Raises the refusal."""
        quota.check_prompt(prompt_tokens)
        cost = partial(quota.cost, prompt_tokens, max_output_tokens, answers)
        tokens, guess = cost(), cost if max_output_tokens is None else None
        if granted := self.book.enter(quota, tokens, self.now(), is_guess=guess is not None):
            return granted
        decided: asyncio.Future[QuotaDecision] = self._loop.create_future()
        self.book.wait(Waiter(quota, tokens, self.now(), decided.set_result, guess))
        self._wakeup.set()
        try:
            outcome = await asyncio.shield(decided)
        except asyncio.CancelledError:
            decided.add_done_callback(self._give_back)
            raise
        if isinstance(outcome, GatewayError):
            raise outcome
        return outcome

    def settle(self, reservation: Reservation, tokens: int) -> None:
        self.book.settle(reservation, tokens, self.now())
        if self.book.urgent:
            self._wakeup.set()

    async def run(self) -> None:
        if not self._redis_url:
            await self._time_out_waiters()
            return
        from tokenyard_gateway.transport.redis_channel import RedisChannel

        channel = RedisChannel(self._redis_url, CHANNEL, self._hear, "Holding limits")
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(channel.run())
            if self._find_peers:
                tasks.create_task(self._count_others(self._find_peers))
            while True:
                self._wakeup.clear()
                self.book.tick(channel.connected, self.now())
                if message := self.book.write(self.now()):
                    channel.send(message)
                pause_s = _BUSY_TICK_S if self.book.has_waiters else _IDLE_TICK_S
                await wait_at_most(self._wakeup, pause_s)

    async def _count_others(self, find_peers: FindPeers) -> None:
        """Otherwise one that starts while Redis is down would allow the whole of every limit."""
        is_needed = True
        while True:
            if is_needed:
                with contextlib.suppress(StoreError):
                    self.book.listed_others = sum(not it.is_stopping for it in await find_peers())
            await asyncio.sleep(_LIST_EVERY_S)
            is_needed = self.book.is_cut_off

    async def _time_out_waiters(self) -> None:
        while await self._wakeup.wait():
            self._wakeup.clear()
            while self.book.has_waiters:
                await asyncio.sleep(_IDLE_TICK_S)
                self.book.tick(False, self.now())

    def _give_back(self, decided: asyncio.Future[QuotaDecision]) -> None:
        if isinstance(reservation := decided.result(), Reservation):
            self.settle(reservation, 0)

    def _hear(self, data: bytes) -> None:
        try:
            self.book.read(data, self.now())
        except (ValueError, RecursionError) as error:
            self._log.warning("Ignoring what no gateway wrote to Redis: %.200r", str(error))
        self._wakeup.set()
