"""Moving one engine's event stream to the sink. This is the code that runs for every token."""

import asyncio
from collections.abc import Callable
from math import inf

from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.protocol.streams.reader import StreamReader
from tokenyard_gateway.proxy.reply_memory import ReplyMemory
from tokenyard_gateway.proxy.sink import Renames, Sink, renamed
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.transport.client.connection import Connection

_UNBUFFERED = {b"cache-control": b"no-cache", b"x-accel-buffering": b"no"}
_WEIGH_EVERY_BYTES = 64 * 1024


class StreamRelay:
    """Belongs to one attempt. The connection calls it for each read, without waking a task."""

    def __init__(
        self,
        connection: Connection,
        reader: StreamReader,
        sink: Sink,
        in_flight: InFlightRequest,
        pod: Pod,
        memory: ReplyMemory,
        *,
        on_first_token: Callable[[float], None],
        idle_timeout_s: float,
        renames: Renames,
    ) -> None:
        self._connection = connection
        self._reader = reader
        self._sink = sink
        self._in_flight = in_flight
        self._pod = pod
        self._memory = memory
        self._unweighed_bytes = 0
        self._renames = renames
        self._on_first_token = on_first_token
        self._idle_timeout_s = idle_timeout_s
        self._clock = asyncio.get_running_loop().time
        self._deadline = 0.0
        self._client_caught_up: asyncio.Future[None] | None = None
        self.last_events = b""
        self._token_at = inf
        self._paused_at = self._pause_s = 0.0

    async def run(self, first_token_deadline: float) -> None:
        """Return when the reader has ended or failed, or the engine's reply has ended."""
        connection, reader = self._connection, self._reader
        self._deadline = first_token_deadline
        while True:
            if self._forward(connection.take()):
                if connection.complete:
                    return
                await connection.follow(self._forward, self._deadline)
            if reader.ended or reader.failure:
                return
            if self._unweighed_bytes > _WEIGH_EVERY_BYTES:
                self._unweighed_bytes = 0
                self._memory.weigh(reader)
            if self._client_caught_up is not None:
                # Meanwhile the connection fills, and stops reading. That time is not the engine's.
                await self._client_caught_up
                self._client_caught_up = None
                self._token_at = max(self._token_at, self._clock())
                self._deadline = max(self._deadline, self._clock() + self._idle_timeout_s)

    def longest_pause(self) -> tuple[float, float]:
        """When the engine's longest silence after a token began, and its length so far."""
        silence_s = self._clock() - self._token_at
        if silence_s > self._pause_s and self._client_caught_up is None:
            return self._token_at, silence_s
        return self._paused_at, self._pause_s

    def wrap_up(self) -> bytes:
        """The last events of a whole answer. They may be all of it, if it was held back."""
        if not self._sink.status:
            self._start()
        return self._reader.wrap_up()

    def _start(self) -> None:
        headers = _UNBUFFERED | dict(self._connection.headers)
        self._sink.start([*headers.items(), self._pod.header])

    def _forward(self, data: bytes) -> bool:
        """Say whether more may follow at once."""
        reader, in_flight, sink = self._reader, self._in_flight, self._sink
        out = reader.feed(data)
        if reader.tokens > in_flight.output_tokens:
            self._pod.health.heard_at = now = self._clock()
            if not in_flight.output_tokens:
                self._on_first_token(now)
            elif now - self._token_at > self._pause_s:
                self._paused_at, self._pause_s = self._token_at, now - self._token_at
            self._token_at = now
            in_flight.output_tokens = reader.tokens
            self._deadline = now + self._idle_timeout_s
            self._connection.set_deadline(self._deadline)
        if out and not sink.status:
            self._start()
        if reader.ended:
            self.last_events = out
            return False
        if out:
            out = renamed(out, self._renames) if self._renames else out
            self._client_caught_up = sink.write(out)
        self._unweighed_bytes = unweighed_bytes = self._unweighed_bytes + len(data)
        if unweighed_bytes > _WEIGH_EVERY_BYTES:
            return False
        return self._client_caught_up is None and not reader.failure
