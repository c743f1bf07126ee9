"""What is served on a port, its limits, and the state that all its connections share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from tokenyard_gateway.errors import INTERNAL_ERROR, GatewayError
from tokenyard_gateway.transport.server.body_memory import BodyMemory
from tokenyard_gateway.transport.server.content_encoding import unpack
from tokenyard_gateway.transport.server.cors import Cors
from tokenyard_gateway.transport.server.messages import HttpReply, HttpRequest

_log = logging.getLogger(__name__)


@dataclass(slots=True, kw_only=True)
class Site:
    """A gateway has two for as long as it runs: the public one and the admin one."""

    handle: Callable[[HttpRequest, HttpReply], Awaitable[None]]
    """Must end the reply, or raise a `GatewayError` before starting it."""
    screen: Callable[[HttpRequest], str | None] = lambda _: None
    """May refuse a request from its head, before any of its body is kept. Names its tenant."""
    on_refusal: Callable[[GatewayError], None] = lambda _: None
    memory: BodyMemory
    body_stall_s: float = 60.0
    cors: Cors | None = None

    answering: set[asyncio.Task[None]] = field(default_factory=set)
    draining: bool = False
    """Replies then close their connections, which moves clients to other gateways."""
    date_header: bytes = b""

    def refuse(self, reply: HttpReply, error: GatewayError) -> None:
        self.on_refusal(error)
        reply.refuse(error)

    def start(self, request: HttpRequest, reply: HttpReply) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(self._answer(request, reply))
        self.answering.add(task)

        # A callback, because a task that is cancelled before its first step runs no `finally`.
        def release(_: object) -> None:
            self.answering.discard(task)
            self.memory.add(request.tenant, -request.held_bytes)
            # A timer or a traceback may keep the request for a while yet.
            request.body = b""

        task.add_done_callback(release)
        return task

    async def _answer(self, request: HttpRequest, reply: HttpReply) -> None:
        try:
            if request.encoding and request.body:
                await unpack(request, request.encoding, self.memory)
            await self.handle(request, reply)
        except GatewayError as error:
            if request.stream:
                await request.stream.skip()
            self.refuse(reply, error)
        except Exception:
            _log.exception("Request %s failed", request.id.decode())
            if request.stream:
                await request.stream.skip()
            if not reply.status:
                self.refuse(reply, INTERNAL_ERROR)
