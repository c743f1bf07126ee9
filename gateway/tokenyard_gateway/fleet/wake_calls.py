"""Tells the operator at once that a sleeping model is wanted."""

import asyncio

from tokenyard_core.waiting import wait_at_most


class WakeCalls:
    """Counts the times that a model got its first waiting request. One for each gateway."""

    def __init__(self) -> None:
        self.count = 0
        self._called = asyncio.Event()

    def call(self) -> None:
        self.count += 1
        self._called.set()
        self._called = asyncio.Event()

    async def wait_for_other_than(self, count: int, timeout_s: float) -> None:
        if count == self.count:
            await wait_at_most(self._called, timeout_s)
