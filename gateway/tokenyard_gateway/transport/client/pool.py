"""Keep-alive connections to one engine."""

import asyncio
import functools
import ssl
import weakref
from collections import deque
from collections.abc import Callable, Container
from urllib.parse import urlsplit

from tokenyard_gateway.transport.client.connection import Body, Connection

# vLLM closes an idle connection after 5 s. Leaving first avoids sending into a closing one.
_KEEP_ALIVE_S = 4.0
JSON_HEADERS = b"content-type: application/json\r\n"


class UnreachableError(Exception):
    """No connection could be made, so the engine never saw the request."""


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class ConnectionPool:
    """Owned by a pod or its sidecar, for as long as that is in the fleet."""

    def __init__(self, url: str, api_key: str | None, connect_timeout_s: float) -> None:
        parts = urlsplit(url)
        self._tls = parts.scheme == "https"
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if self._tls else 80)
        self._root = parts.path.encode()
        self._connect_timeout_s = connect_timeout_s
        self._headers = b"host: %b\r\n" % parts.netloc.encode()
        if api_key:
            self._headers += b"authorization: Bearer %b\r\n" % api_key.encode()
        self._idle: deque[Connection] = deque()
        self._all: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._loop = asyncio.get_running_loop()

    async def send(self, method: bytes, target: bytes, headers: bytes, body: Body) -> Connection:
        """Start an exchange. The caller must `release` or `close` the connection."""
        connection = self._reuse() or await self._connect()
        head = b"%b %b%b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n" % (
            method,
            self._root,
            target,
            self._headers,
            headers,
            len(body) if isinstance(body, bytes) else sum(map(len, body)),
        )
        connection.send(head, body)
        return connection

    def release(self, connection: Connection) -> None:
        """Take back a connection whose reply has ended, or is a few bytes from ending."""
        while self._idle and self._idle[0].closed:
            self._idle.popleft()
        if not connection.closed:
            connection.park(self._loop.time() + _KEEP_ALIVE_S)
            self._idle.append(connection)

    async def fetch(self, target: bytes, body: Body | None, timeout_s: float) -> tuple[int, bytes]:
        """GET, or POST a JSON body, and return the whole reply."""
        parts: list[bytes] = []
        return await self.fetch_into(parts.append, target, body, timeout_s), b"".join(parts)

    async def fetch_into(
        self, keep: Callable[[bytes], None], target: bytes, body: Body | None, timeout_s: float
    ) -> int:
        """Returns the status. `keep` is given each part of the reply, and may raise to end it."""
        deadline = self._loop.time() + timeout_s
        if body is None:
            connection = await self.send(b"GET", target, b"", b"")
        else:
            connection = await self.send(b"POST", target, JSON_HEADERS, body)
        try:
            while part := await connection.read(deadline):
                keep(part)
        except BaseException:
            connection.close()
            raise
        self.release(connection)
        return connection.status

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def abandon(self, reason: str, sparing: Container[Connection] = ()) -> None:
        """Fail every exchange that is open."""
        for connection in list(self._all):
            if connection not in sparing:
                connection.close(reason)

    def _reuse(self) -> Connection | None:
        while self._idle:
            connection = self._idle.popleft()
            if connection.reusable:
                return connection
            connection.close()
        return None

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(self._connect_timeout_s):
                _, connection = await self._loop.create_connection(
                    Connection, self._host, self._port, ssl=_tls_context() if self._tls else None
                )
        except OSError as error:
            raise UnreachableError(str(error) or "connecting timed out") from error
        self._all.add(connection)
        return connection
