"""What the gateway keeps of an engine's reply, counted in `--body-memory`. No I/O."""

from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.protocol.streams.reader import StreamReader
from tokenyard_gateway.transport.server.messages import HttpRequest

_MAX_WHOLE_BYTES = 16 * 1024 * 1024
_WHOLE_COPIES = 3
"""Its parts, the parts joined, and that behind a head."""


class ReplyMemory:
    """An attempt's share, from its first large read until it ends."""

    __slots__ = ("_held_bytes", "_http")

    def __init__(self, http: HttpRequest) -> None:
        self._http = http
        self._held_bytes = 0

    def holds_whole(self, reply_bytes: int) -> bool:
        """Whether an unstreamed reply that has come this far may still be kept."""
        return reply_bytes <= _MAX_WHOLE_BYTES and self._resize(_WHOLE_COPIES * reply_bytes)

    def holds_rendered(self, reply_bytes: int) -> bool:
        """The same for a rendered prompt, which may take half of what is free."""
        memory = self._http.memory
        if memory and 2 * reply_bytes > memory.limit_bytes - memory.held_bytes + self._held_bytes:
            return False
        return self._resize(reply_bytes)

    def weigh(self, reader: StreamReader) -> None:
        """Without room, a stream first gives up what it keeps in order to be continued."""
        if not self._resize(reader.held_bytes):
            reader.forget()
            if not self._resize(reader.held_bytes):
                message = "--body-memory has no room for an event of this answer."
                raise unavailable("body_memory", message)

    def release(self) -> None:
        self._resize(0)

    def _resize(self, to_bytes: int) -> bool:
        http, more_bytes = self._http, to_bytes - self._held_bytes
        if more_bytes < 0:
            http.count(more_bytes)
        elif more_bytes and http.memory:
            try:
                http.memory.hold(http.tenant, more_bytes)
            except GatewayError:
                return False
        self._held_bytes = to_bytes
        return True
