"""One client's connection. It is in one of four states:

    idle        between requests
    receiving   from a request's first byte to its last; an upload's handler already runs
    answering   until the reply ends; a pipelined request is ignored, and the connection closed
    discarding  after a refusal in mid-request; closing on unread data would lose the refusal

Each state but `answering` has a deadline, which the listener checks. So has a client that has
stopped reading.
"""

import asyncio
import io
import random
import re
from collections.abc import Callable
from functools import lru_cache
from math import inf
from typing import NamedTuple, cast
from urllib.parse import unquote

import httptools

from tokenyard_gateway.errors import GatewayError, bad_request
from tokenyard_gateway.transport.server.body_stream import BodyStream
from tokenyard_gateway.transport.server.connection_slots import ConnectionSlots
from tokenyard_gateway.transport.server.content_encoding import encoding_of
from tokenyard_gateway.transport.server.half_close import HalfCloseWatch
from tokenyard_gateway.transport.server.messages import HttpReply, HttpRequest
from tokenyard_gateway.transport.server.site import Site

MAX_HEAD_BYTES = 64 * 1024
_HEAD_TIMEOUT_S = 30.0
_DISCARD_S = 5.0
# Longer than cloud load balancers keep a connection, so that they are the ones to close it.
_KEEP_ALIVE_S = 620.0
_CLOSE = b"connection: close\r\n"
_CLIENT_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")


class _Upload(NamedTuple):
    stream: BodyStream
    reply: HttpReply
    task: asyncio.Task[None]


class ClientConnection(asyncio.Protocol):
    """Owned by a `Listener`, from accept until the socket closes."""

    def __init__(
        self,
        site: Site,
        slots: ConnectionSlots["ClientConnection"],
        on_lost: Callable[["ClientConnection"], None],
    ) -> None:
        self._site = site
        self._slots = slots
        self._memory = site.memory
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self.transport: asyncio.Transport
        self.chunked = True
        self.writable: asyncio.Future[None] | None = None
        self.deadline = inf
        self._keep_alive = self._receiving = self._discarding = self._used = False
        self._progressed = False
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._request: HttpRequest | None = None
        self._tenant: str | None = None
        self._reply: HttpReply | None = None
        self._body = io.BytesIO()
        self._body_bytes = self._head_bytes = self._unsent_bytes = 0
        self._answering: asyncio.Task[None] | None = None
        self._upload: _Upload | None = None

    def general_headers(self) -> bytes:
        site = self._site
        self._keep_alive = self._keep_alive and not site.draining
        lines = site.date_header if self._keep_alive else site.date_header + _CLOSE
        return lines + site.cors.header_lines(self._headers) if site.cors else lines

    def reply_ended(self) -> None:
        self._answering = self._reply = None
        self._used = True
        self.deadline = self._loop.time() + (_DISCARD_S if self._receiving else _KEEP_ALIVE_S)
        if self.writable is not None:
            self._hold_unsent()
        else:
            self._slots.release(self)
        if not self._receiving and (self._site.draining or not self._keep_alive):
            self.transport.close()

    def close_if_idle(self, grace_s: float) -> None:
        """A connection that has only just been made is about to bring a request."""
        if self._answering is None and not self._receiving:
            if self._used:
                self.transport.close()
            else:
                self.deadline = min(self.deadline, self._loop.time() + grace_s)

    def expire(self) -> None:
        if self._receiving and not self._discarding:
            self._refuse(GatewayError(408, "request_timeout", "The request stopped arriving."))
        elif self.transport.get_write_buffer_size() < self._unsent_bytes:
            self._hold_unsent()
        else:
            self.transport.abort()

    def _hold_unsent(self) -> None:
        """A reply that its client is slow to read takes memory as a request's body does."""
        self._drop_unsent()
        self._unsent_bytes = self.transport.get_write_buffer_size()
        self._memory.add(self._tenant, self._unsent_bytes)
        self.deadline = self._loop.time() + self._site.body_stall_s

    def _drop_unsent(self) -> None:
        self._memory.add(self._tenant, -self._unsent_bytes)
        self._unsent_bytes = 0

    def _refuse(self, error: GatewayError) -> None:
        request = self._request or HttpRequest(_request_id({}), "", "", b"", {})
        self._drop_body()
        self._receiving, self._discarding, self._keep_alive = True, True, False
        self._site.refuse(HttpReply(self, request), error)
        if not self.transport.is_closing():
            self.transport.write_eof()

    def _drop_body(self) -> None:
        self._memory.add(self._tenant, -self._body_bytes)
        self._body = io.BytesIO()
        self._body_bytes = 0
        if upload := self._upload:
            self._end_upload(upload)
            upload.task.cancel()

    def _set_reading(self, is_reading: bool) -> None:
        """A client that waits for its upload's handler has not stalled."""
        self.deadline = self._loop.time() + self._site.body_stall_s if is_reading else inf
        if is_reading:
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()

    def _end_upload(self, upload: _Upload) -> None:
        self._upload = None
        upload.stream.end()
        if not self.transport.is_closing():
            self.transport.resume_reading()

    # asyncio's callbacks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.deadline = self._loop.time() + _HEAD_TIMEOUT_S
        self._slots.add(self)

    def data_received(self, data: bytes) -> None:
        if self._discarding or self._parser is None:
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            if self._answering is not None:
                self._keep_alive, self._discarding = False, True
            elif not self._discarding:
                invalid = bad_request("The request is not valid HTTP/1.1.")
                self._refuse(cause if isinstance(cause, GatewayError) else invalid)
        else:
            # The parser holds an unfinished header or trailer itself, without a bound.
            self._head_bytes = 0 if self._progressed else self._head_bytes + len(data)
            self._progressed = False
            if self._head_bytes > MAX_HEAD_BYTES and self._receiving:
                self._refuse(_head_too_long())

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers h2c with every request, and the parser then skips the body."""
        assert self._parser is not None
        if self._discarding:
            return
        if self._headers.pop(b"upgrade", None) is None:
            self._refuse(bad_request("CONNECT is not supported."))
            return
        head = b"%b %b HTTP/1.1\r\n" % (self._parser.get_method(), self._target)
        head += b"".join(b"%b: %b\r\n" % header for header in self._headers.items())
        self._parser = httptools.HttpRequestParser(self)
        self.data_received(head + b"\r\n" + rest)

    def eof_received(self) -> bool:
        """Says whether to stay open. A client that closes in mid-answer has left."""
        if self._reply is None or self._reply.status:
            return False
        self._keep_alive = False
        HalfCloseWatch(self.transport, self._reply).look()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._drop_body()
        self._drop_unsent()
        # The parser holds our bound methods; without it the connection is freed at once.
        self._parser = self._reply = None
        if self._answering is not None:
            self._answering.cancel()
            self._answering = None
        self._on_lost(self)

    def pause_writing(self) -> None:
        self.writable = self._loop.create_future()
        self.deadline = self._loop.time() + _KEEP_ALIVE_S

    def resume_writing(self) -> None:
        self._drop_unsent()
        if self._answering is None:
            self._slots.release(self)
        if not self._receiving:
            self.deadline = inf if self._answering else self._loop.time() + _KEEP_ALIVE_S
        if self.writable is not None and not self.writable.done():
            self.writable.set_result(None)
        self.writable = None

    # httptools' callbacks. What they raise comes out of `feed_data`.

    def on_message_begin(self) -> None:
        if self._answering is not None or self.writable is not None:
            raise bad_request("Read each reply before sending the next request.")
        self._receiving = self._progressed = True
        self._target, self._headers, self._request = b"", {}, None
        self.deadline = self._loop.time() + _HEAD_TIMEOUT_S

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._request is None:
            self._headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        assert parser is not None
        if parser.should_upgrade():
            return
        if len(b"".join((self._target, *headers, *headers.values()))) > MAX_HEAD_BYTES:
            raise _head_too_long()
        self.chunked = parser.get_http_version() == "1.1"
        self._keep_alive = self.chunked and parser.should_keep_alive()
        path, query = _path_and_query(self._target)
        method = parser.get_method().decode()
        request = HttpRequest(_request_id(headers), method, path, query, headers)
        self._request = request
        self._tenant = request.tenant = self._site.screen(request)
        if request.needs_key:
            self._slots.claim(self, self._tenant)
        if b"content-encoding" in headers:
            request.encoding = encoding_of(headers[b"content-encoding"])
        if (stream := request.stream) is not None:
            if int(headers.get(b"content-length", 0)) > stream.limit_bytes:
                raise stream.too_large()
            request.memory, stream.set_reading = self._memory, self._set_reading
            reply = HttpReply(self, request)
            self._upload = _Upload(stream, reply, self._site.start(request, reply))
        elif int(headers.get(b"content-length", 0)) > self._memory.max_body_bytes:
            raise self._memory.too_large()
        self.deadline = self._loop.time() + self._site.body_stall_s
        if b"expect" in headers and self.chunked:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._progressed = True
        if self._upload is not None:
            self._upload.stream.feed(part)
            return
        size = len(part)
        if self._body_bytes + size > self._memory.max_body_bytes:
            raise self._memory.too_large()
        self._memory.hold(self._tenant, size)
        self._body_bytes += size
        self._body.write(part)
        self.deadline = self._loop.time() + self._site.body_stall_s

    def on_message_complete(self) -> None:
        request, self._request = self._request, None
        if (upload := self._upload) is not None:
            self._end_upload(upload)
            self._receiving, self.deadline = False, inf
            self._reply, self._answering = upload.reply, upload.task
        elif request is not None:
            # `getvalue` hands over its buffer, where joining parts would hold the body twice.
            request.body = self._body.getvalue()
            request.memory = self._memory
            request.held_bytes = self._body_bytes
            self._body = io.BytesIO()
            self._body_bytes = 0
            self._receiving, self.deadline = False, inf
            self._reply = HttpReply(self, request)
            self._answering = self._site.start(request, self._reply)


@lru_cache(maxsize=32)
def _path_and_query(target: bytes) -> tuple[str, bytes]:
    url = httptools.parse_url(target)
    return unquote((url.path or b"/").decode("latin-1")), url.query or b""


def _request_id(headers: dict[bytes, bytes]) -> bytes:
    given = headers.get(b"x-request-id")
    if given and _CLIENT_REQUEST_ID.fullmatch(given):
        return given
    return b"%024x" % random.getrandbits(96)


def _head_too_long() -> GatewayError:
    return GatewayError(431, "headers_too_long", f"Headers are over {MAX_HEAD_BYTES:,} bytes.")
