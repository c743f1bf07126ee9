"""One connection to an engine's ZeroMQ publisher: every batch, once and in order, or an error."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from tokenyard_core.addresses import url_host
from tokenyard_gateway.kv_events.events import Ports

_TIMEOUT_MS = 5000
_QUIET_MS = 2000
_MAX_BATCH_BYTES = 16 * 2**20
_MAX_QUEUED_BATCHES = 256
_END_OF_REPLAY = 2**64 - 1
# ZeroMQ's own heartbeats are not used: they time out on a subscriber whose queue is full.
_OPTIONS = {
    zmq.LINGER: 0,
    zmq.MAXMSGSIZE: _MAX_BATCH_BYTES,
    zmq.RCVHWM: _MAX_QUEUED_BATCHES,
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 5,
    zmq.TCP_KEEPALIVE_INTVL: 2,
    zmq.TCP_KEEPALIVE_CNT: 3,
}
# Each pod takes four sockets, and the default allows 1,023.
_context = zmq.asyncio.Context()
_context.set(zmq.MAX_SOCKETS, 2**15)


class DisconnectedError(ConnectionError):
    """The publisher lives in the process that holds the cache, so that has probably ended."""


class Subscription:
    """`on_batch` gets each payload. `on_loss` says that some before the next are gone for good."""

    def __init__(
        self,
        host: str,
        ports: Ports,
        on_batch: Callable[[bytes], None],
        on_loss: Callable[[], None],
    ) -> None:
        self._host, self._ports = host, ports
        self._on_batch, self._on_loss = on_batch, on_loss
        self._replay: zmq.asyncio.Socket | None = None
        self._next = 0

    async def run(self, on_connected: Callable[[], None]) -> None:
        """Ends only with an OSError, or a ValueError for a message that is not a batch."""
        try:
            async with contextlib.AsyncExitStack() as sockets:
                events, link = await sockets.enter_async_context(self._subscribe())
                if self._ports.replay is not None:
                    self._replay = sockets.enter_context(self._socket(zmq.DEALER))
                    self._replay.connect(self._address(self._ports.replay))
                    await self._catch_up()
                on_connected()
                await self._listen(events, link)
        except zmq.ZMQError as error:
            raise ConnectionError(str(error)) from error

    @contextlib.asynccontextmanager
    async def _subscribe(self) -> AsyncIterator[tuple[zmq.asyncio.Socket, zmq.asyncio.Socket]]:
        watched = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with self._socket(zmq.SUB) as events, events.get_monitor_socket(watched) as link:
            try:
                events.subscribe(b"")
                events.connect(self._address(self._ports.events))
                if not await link.poll(_TIMEOUT_MS):
                    raise TimeoutError(f"port {self._ports.events} does not answer")
                if await _link_event(link) != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    raise ConnectionError(f"port {self._ports.events} is not a publisher")
                yield events, link
            finally:
                # ZeroMQ's I/O thread blocks for ever on a monitor that nobody reads.
                events.disable_monitor()

    async def _listen(self, events: zmq.asyncio.Socket, link: zmq.asyncio.Socket) -> None:
        poller = zmq.asyncio.Poller()
        poller.register(events, zmq.POLLIN)
        poller.register(link, zmq.POLLIN)
        while True:
            ready = dict(await poller.poll(_QUIET_MS))
            if link in ready:
                raise DisconnectedError("the engine closed the connection")
            if events in ready:
                number, payload = _numbered(await events.recv_multipart())
                if number > self._next:
                    await self._catch_up()
                await self._take(number, payload)
            else:
                # Finds a loss that no later batch has revealed, and a publisher that hangs.
                await self._catch_up()

    async def _catch_up(self) -> None:
        if (replay := self._replay) is None:
            return
        await replay.send_multipart([b"", self._next.to_bytes(8)])
        while await replay.poll(_TIMEOUT_MS):
            number, payload = _numbered(await replay.recv_multipart())
            if number == _END_OF_REPLAY:
                return
            await self._take(number, payload)
        raise TimeoutError(f"port {self._ports.replay} does not answer")

    async def _take(self, number: int, payload: bytes) -> None:
        if number > self._next:
            self._on_loss()
        if number >= self._next:
            self._next = number + 1
            self._on_batch(payload)
        # Receiving what has already arrived does not yield, and a backlog must not stall requests.
        await asyncio.sleep(0)

    def _socket(self, kind: int) -> zmq.asyncio.Socket:
        socket = _context.socket(kind)
        for option, value in {**_OPTIONS, zmq.IPV6: int(":" in self._host)}.items():
            socket.set(option, value)
        return socket

    def _address(self, port: int) -> str:
        return f"tcp://{url_host(self._host)}:{port}"


async def _link_event(link: zmq.asyncio.Socket) -> int:
    return int(parse_monitor_message(await link.recv_multipart())["event"])


def _numbered(frames: list[bytes]) -> tuple[int, bytes]:
    if len(frames) < 3 or len(frames[-2]) != 8:
        raise ValueError("a message has no sequence number")
    return int.from_bytes(frames[-2]), frames[-1]
