"""A short cut that reads an event's text without parsing it, whichever engine wrote it.

Within a stream, events that carry no count usually differ only in their text.
"""

import re

_UNESCAPED = re.compile(rb'[^"\\\x00-\x1f]+')


class EventLayout:
    """An event but for its text. A stream keeps one until an event of text or reasoning differs."""

    def __init__(self, before: bytes, after: bytes) -> None:
        self._before = before
        self._after = after
        self._size = len(before) + len(after)

    def text_of(self, data: bytes) -> str | None:
        """None unless `data` is one whole event of this layout, with no escape in its text."""
        text = data.removeprefix(self._before).removesuffix(self._after)
        if len(data) - len(text) != self._size or not _UNESCAPED.fullmatch(text):
            return None
        return text.decode("utf-8", "replace")


def layout_of(event: bytes, text: str) -> EventLayout | None:
    """Of an event that decodes to `text`. None if its place there is not certain."""
    written = b'"%b"' % text.encode()
    start = event.find(written)
    if start < 0 or start != event.rfind(written) or b"\\" in event:
        return None
    return EventLayout(event[: start + 1], event[start + len(written) - 1 :] + b"\n\n")
