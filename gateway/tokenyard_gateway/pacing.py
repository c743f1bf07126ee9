"""Work that grows with the fleet, cut into turns so that streams keep flowing meanwhile."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_TURN_S = 0.002


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Other tasks run between items, so `items` must not be something that they resize."""
    turn_ends_at = time.monotonic() + _TURN_S
    for item in items:
        yield item
        if time.monotonic() > turn_ends_at:
            await asyncio.sleep(0)
            turn_ends_at = time.monotonic() + _TURN_S


class Turnstile:
    """Lets waiting tasks through one at a time, so that thousands never wake in one turn."""

    def __init__(self, gap_s: float) -> None:
        self._gap_s = gap_s
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        await self._lock.acquire()
        asyncio.get_running_loop().call_later(self._gap_s, self._lock.release)
