"""A pause that an event may cut short.

This module is copied into engines' images, so it imports only the standard library.
"""

import asyncio
import contextlib


async def wait_at_most(event: asyncio.Event, timeout_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
