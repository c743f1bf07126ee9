"""A request's body that its handler reads as it arrives, for one too large to keep."""

import asyncio
from collections.abc import Callable

from tokenyard_gateway.errors import GatewayError

_PAUSE_BYTES = 2**18


class BodyStream:
    """One upload. Its connection feeds it, and stops reading while the handler is behind."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.set_reading: Callable[[bool], None] = lambda _: None
        self._parts: list[bytes] = []
        self._unread_bytes = self._total_bytes = 0
        self._has_ended = False
        self._arrived = asyncio.Event()

    def too_large(self) -> GatewayError:
        message = f"The upload is over {self.limit_bytes // 2**20:,} MiB. Split it."
        return GatewayError(413, "body_too_large", message)

    def feed(self, part: bytes) -> None:
        self._total_bytes += len(part)
        if self._total_bytes > self.limit_bytes:
            raise self.too_large()
        self._parts.append(part)
        self._unread_bytes += len(part)
        self._arrived.set()
        self.set_reading(self._unread_bytes < _PAUSE_BYTES)

    def end(self) -> None:
        self._has_ended = True
        self.set_reading = lambda _: None
        self._arrived.set()

    async def read(self) -> bytes:
        """Empty at the end. If the client leaves first, the handler's task is cancelled."""
        while not (self._parts or self._has_ended):
            self._arrived.clear()
            await self._arrived.wait()
        data, self._parts, self._unread_bytes = b"".join(self._parts), [], 0
        self.set_reading(True)
        return data

    async def skip(self) -> None:
        """Most clients read no reply, not even a refusal, until they have sent everything."""
        while await self.read():
            pass
