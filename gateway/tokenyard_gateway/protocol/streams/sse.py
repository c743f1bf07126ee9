"""Server-sent events: cutting a byte stream into whole events, and writing them."""

import msgspec

MAX_EVENT_BYTES = 64 * 1024 * 1024
DONE = b"data: [DONE]\n\n"

_encode = msgspec.json.Encoder().encode


class EventTooLongError(ValueError):
    pass


class EventSplitter:
    """Yields only whole events, so a cut never leaves a client half of one, or half a character."""

    __slots__ = ("_after_cr", "_pending", "between_events")

    def __init__(self) -> None:
        self._pending = bytearray()
        self._after_cr = False
        self.between_events = True

    @property
    def pending_bytes(self) -> int:
        return len(self._pending)

    def feed(self, data: bytes) -> list[bytes]:
        """Return the events that `data` completes, with LF line ends and no closing blank line."""
        if self._after_cr or b"\r" in data:
            data = self._with_lf_line_ends(data)
        pending = self._pending
        if pending:
            # Only the new bytes are searched, so a long event costs linear time.
            searched = len(pending) - 1
            pending += data
            if pending.find(b"\n\n", searched) < 0:
                if len(pending) > MAX_EVENT_BYTES:
                    raise EventTooLongError(f"an event was over {MAX_EVENT_BYTES} bytes long")
                return []
            data = bytes(pending)
            pending.clear()
        events = data.split(b"\n\n")
        pending += events.pop()
        self.between_events = not (pending or self._after_cr)
        return events

    def _with_lf_line_ends(self, data: bytes) -> bytes:
        rest = data.removeprefix(b"\n") if self._after_cr else data
        if data:
            self._after_cr = data.endswith(b"\r")
        return rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def data_of(event: bytes) -> bytes:
    """The event's data lines, joined. Empty for a comment."""
    if event.startswith(b"data: ") and b"\n" not in event:
        return event[6:]
    lines = event.split(b"\n")
    return b"\n".join(line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:"))


def data_event(payload: object) -> bytes:
    return b"data: %b\n\n" % _encode(payload)


def typed_event(kind: str, **fields: object) -> bytes:
    """An event as the Responses and Messages APIs write them, named twice."""
    return b"event: %b\n%b" % (kind.encode(), data_event({"type": kind, **fields}))
