"""A request that has arrived, and the means to answer it."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Protocol

from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.transport.server.body_memory import BodyMemory
from tokenyard_gateway.transport.server.body_stream import BodyStream

Headers = list[tuple[bytes, bytes]]

_OPENING = b"HTTP/1.1 "
_STATUS_LINES = {s.value: b"HTTP/1.1 %d %b\r\n" % (s.value, s.phrase.encode()) for s in HTTPStatus}
# Facts about another connection, or ones that are stated here.
_OWN_HEADERS = frozenset(
    (
        b"access-control-allow-credentials",
        b"access-control-allow-origin",
        b"access-control-expose-headers",
        b"connection",
        b"content-length",
        b"date",
        b"keep-alive",
        b"request-id",
        b"server",
        b"set-cookie",
        b"transfer-encoding",
        b"x-request-id",
    )
)


@dataclass(slots=True)
class HttpRequest:
    """Filled in by its connection as it is read, and kept until it has been answered."""

    id: bytes
    method: str
    path: str
    query: bytes
    headers: dict[bytes, bytes]
    """Names are in lower case."""
    body: bytes = b""
    memory: BodyMemory | None = None
    """Where `held_bytes` are counted until its answer ends, if it came by a socket."""
    held_bytes: int = 0
    tenant: str | None = None
    needs_key: bool = True
    """Cleared by its site's screen if anyone may send it."""
    encoding: str | None = None
    """How its body was compressed. A handler gets it unpacked."""
    stream: BodyStream | None = None
    """Set by its site's screen, in place of `body`. The handler reads it all before it answers."""

    @property
    def announces_body(self) -> bool:
        headers = self.headers
        return b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > 0

    def hold(self, more_bytes: int) -> None:
        """Until its answer ends. Raises `GatewayError` if there is no room."""
        if self.memory:
            self.memory.hold(self.tenant, more_bytes)
            self.held_bytes += more_bytes

    def count(self, change_bytes: int) -> None:
        """For bytes that cannot be refused. The caller takes them off again."""
        if self.memory:
            self.memory.add(self.tenant, change_bytes)


class Wire(Protocol):
    """What a reply needs of its connection."""

    transport: asyncio.Transport
    chunked: bool
    writable: asyncio.Future[None] | None

    def general_headers(self) -> bytes: ...

    def reply_ended(self) -> None: ...


class HttpReply:
    """Writes never fail: when the client leaves, the task that is answering it is cancelled."""

    __slots__ = ("_head", "_request", "_sent_ahead", "_wire", "ended", "header_lines", "status")

    def __init__(self, wire: Wire, request: HttpRequest) -> None:
        self._wire = wire
        self._request = request
        self._head = b""
        self._sent_ahead = 0
        self.status = 0
        """Zero until the reply has been started."""
        self.ended = False
        self.header_lines = b""
        """Added to whatever the reply turns out to be."""

    def whole(self, status: int, headers: Iterable[tuple[bytes, bytes]], body: bytes) -> None:
        head = self._make_head(status, headers, b"content-length: %d\r\n" % len(body))
        self._end(head if self._request.method == "HEAD" else head + body)

    def refuse(self, error: GatewayError) -> None:
        self.whole(error.status, error.headers, error.body)

    def start(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        """Begin a stream. Its head goes out with its first data."""
        framing = b"transfer-encoding: chunked\r\n" if self._wire.chunked else b""
        self._head = self._make_head(200, headers, framing)

    def write(self, data: bytes) -> asyncio.Future[None] | None:
        """If the client has fallen behind, returns what to await before writing more."""
        wire = self._wire
        if not wire.transport.is_closing():
            wire.transport.write(self._framed(data))
        return wire.writable

    def end(self, data: bytes) -> None:
        self._end(self._framed(data) + (b"0\r\n\r\n" if self._wire.chunked else b""))

    def abort(self) -> None:
        """For a body that cannot be finished, so that its client does not take it for whole."""
        self.ended = True
        self._wire.transport.abort()

    def send_byte_ahead(self) -> None:
        """The next of those that open every reply, if it has not begun and any is left."""
        if not self.status and self._sent_ahead < len(_OPENING):
            self._wire.transport.write(_OPENING[self._sent_ahead :][:1])
            self._sent_ahead += 1

    def _framed(self, data: bytes) -> bytes:
        head, self._head = self._head, b""
        if data and self._wire.chunked:
            return b"%b%x\r\n%b\r\n" % (head, len(data), data)
        return head + data

    def _end(self, data: bytes) -> None:
        self.ended = True
        if not self._wire.transport.is_closing():
            self._wire.transport.write(data)
            self._wire.reply_ended()

    def _make_head(
        self, status: int, headers: Iterable[tuple[bytes, bytes]], framing: bytes
    ) -> bytes:
        self.status = status
        lines = [b"%b: %b\r\n" % header for header in headers if header[0] not in _OWN_HEADERS]
        # OpenAI's clients read the first id, and Anthropic's the second.
        head = b"%b%b%bx-request-id: %b\r\nrequest-id: %b\r\n%b%b\r\n" % (
            _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status,
            b"".join(lines),
            self.header_lines,
            self._request.id,
            self._request.id,
            self._wire.general_headers(),
            framing,
        )
        return head[self._sent_ahead :]
