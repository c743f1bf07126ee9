"""One HTTP/1.1 connection to an engine, carrying one request at a time.

It is hand-written because a general client costs several times the gateway's whole CPU budget
per request. This one parses with httptools, wakes its reader once per socket read, and keeps one
lazy timer per connection instead of one per wait.
"""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools

Body = bytes | list[bytes | memoryview]
"""In pieces, a large one is sent without being copied."""

# Past this much unread data the socket is left alone, so a slow client slows its engine.
_HIGH_WATER_BYTES = 64 * 1024
_MAX_HEAD_BYTES = 256 * 1024


class ConnectionLostError(Exception):
    """The engine closed the connection, or sent something that is not HTTP, mid-reply."""


class Connection(asyncio.Protocol):
    """Owned by its pool while idle, and by one attempt or fetch while in use."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        """The parser's callback for each token, which runs no Python."""
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport
        self._waiter: asyncio.Future[None] | None = None
        self._sink: Callable[[bytes], bool] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = self._deadline = 0.0
        self._unread_bytes = self._head_bytes = 0
        self._paused = self._parked = self._keep_alive = False
        self._lost: str | None = None
        self._requests = 0
        self.status = 0
        """Zero until the reply's head has arrived."""
        self.headers: list[tuple[bytes, bytes]] = []
        self.complete = False
        """Whether the whole reply has arrived, read or not."""

    @property
    def reusable(self) -> bool:
        return self.complete and self._keep_alive and self._lost is None

    @property
    def unanswered_reuse(self) -> bool:
        """The engine may have been closing this connection as idle when the request was sent."""
        return self._requests > 1 and not self.status and not self._head_bytes

    @property
    def closed(self) -> bool:
        return self._lost is not None

    def send(self, head: bytes, body: Body) -> None:
        self._requests += 1
        self.status = self._head_bytes = 0
        self.headers = []
        self.complete = self._parked = False
        self.take()
        self._transport.writelines((head, body) if type(body) is bytes else (head, *body))

    def more(self, deadline: float) -> asyncio.Future[None]:
        """Resolves when anything arrives, or with `TimeoutError`, after which one may wait on."""
        if self._lost is not None:
            raise ConnectionLostError(self._lost)
        self.set_deadline(deadline)
        self._waiter = waiter = self._loop.create_future()
        return waiter

    async def read(self, deadline: float) -> bytes:
        """Return whatever has arrived of the body, or nothing at its end."""
        while not self._chunks:
            if self.complete:
                return b""
            await self.more(deadline)
        return self.take()

    async def follow(self, sink: Callable[[bytes], bool], deadline: float) -> None:
        """Like `more`, but hands the body to `sink` for as long as that returns True.

        Waking a task for every token would cost nearly as much as relaying the token.
        """
        self._sink = sink
        try:
            await self.more(deadline)
        finally:
            self._sink = None

    def park(self, until: float) -> None:
        """Close at `until`, unless used again by then."""
        self._parked = True
        self.set_deadline(until)

    def close(self, reason: str = "closed by the gateway") -> None:
        if self._lost is None:
            self._lost = reason
            self._transport.abort()
            self._wake()

    def take(self) -> bytes:
        """Whatever has arrived of the body, without waiting."""
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._unread_bytes = 0
        if self._paused and self._lost is None:
            self._paused = False
            self._transport.resume_reading()
        return data

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def set_deadline(self, deadline: float) -> None:
        self._deadline = deadline
        if self._timer is not None:
            if self._timer_at <= deadline:
                return
            self._timer.cancel()
        self._timer_at = deadline
        self._timer = self._loop.call_at(deadline, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._deadline > self._timer_at:
            self.set_deadline(self._deadline)
        elif self._parked:
            self.close()
        elif self._waiter is not None and not self._waiter.done():
            self._waiter.set_exception(TimeoutError())

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._parser is None:
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close("the reply was not valid HTTP")
        if self._sink is not None and self._chunks:
            if self._sink(self.take()) and not self.complete:
                return
            self._sink = None
        elif not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.close("the reply's headers were too long")
        elif self._chunks:
            self._unread_bytes += len(data)
            if self._unread_bytes > _HIGH_WATER_BYTES and not self._paused and self._lost is None:
                self._paused = True
                self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._lost is None:
            self._lost = str(exc) if exc else "the engine closed the connection"
            framed = any(n in (b"content-length", b"transfer-encoding") for n, _ in self.headers)
            if exc is None and self.status and not framed:
                self.complete = True
        if self._timer is not None:
            self._timer.cancel()
        # The parser holds our bound methods; without it the connection is freed at once.
        self._parser = self._timer = None
        self._wake()

    # httptools' callbacks

    def on_message_begin(self) -> None:
        if self.complete:
            raise ConnectionLostError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if status < 200:
            self.headers.clear()
        else:
            self.status = status
            self._keep_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.complete = self.status != 0
