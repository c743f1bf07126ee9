"""Sorting chat deltas into blocks that open and close in turn, as Messages and Responses do."""

import secrets
from abc import abstractmethod
from enum import Enum, auto

from tokenyard_gateway.protocol.streams.chunks import CallDelta, Delta
from tokenyard_gateway.protocol.streams.grammar import Hold
from tokenyard_gateway.protocol.streams.reader import ClientStream


class Block(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class BlockStream(ClientStream):
    """Remembers which block is open, so that whichever pod goes on adds to that one."""

    def __init__(self, hold: Hold = Hold.NOTHING) -> None:
        super().__init__(hold)
        self._block: Block | None = None
        self._call_index = -1
        self._call_ids: dict[int, str] = {}
        self._text_after_call = ""

    def extend(self, block: Block, call_index: int, piece: str, token_ids: bytes) -> bytes | None:
        """A short cut for `write`. None unless the step simply adds to the open block."""
        trace = self.transcript.trace
        if trace is None or block is not self._block or self.hold or self._unsent:
            return None
        if self._lag_tokens:
            return None
        if block is Block.CALL and call_index != self._call_index:
            return None
        trace.written_steps += token_ids
        return self._piece_events(piece)

    def _delta_events(self, delta: Delta, token_ids: bytes) -> bytes:
        events, calls = b"", delta.tool_calls
        if calls and self._block is Block.CALL and calls[0].index == self._call_index:
            events, calls = self._add_call(calls[0]), calls[1:]
        if delta.reasoning:
            events += self._add(Block.REASONING, str(delta.reasoning))
        if delta.content and self._block is Block.CALL:
            # The call may not have ended, and a block cannot be opened again.
            self._text_after_call += delta.content
        elif delta.content:
            events += self._add(Block.TEXT, delta.content)
        for call in calls or ():
            events += self._add_call(call)
        return events

    def _add(self, block: Block, text: str) -> bytes:
        if self._block is block:
            return self._piece_events(text)
        events = self._close()
        self._block = block
        return events + self._open_events(call_id="", name="") + self._piece_events(text)

    def _add_call(self, call: CallDelta) -> bytes:
        events, function = b"", call.function
        if call.id:
            self._call_ids.setdefault(call.index, call.id)
        if function is None:
            return b""
        if call.index != self._call_index and function.name:
            events = self._close()
            self._block, self._call_index = Block.CALL, call.index
            call_id = self._call_ids.get(call.index) or new_id("call")
            events += self._open_events(call_id=call_id, name=function.name)
        if function.arguments and call.index == self._call_index and self._block is Block.CALL:
            events += self._piece_events(function.arguments)
        return events

    def _close(self, *, is_cut_short: bool = False) -> bytes:
        if self._block is None:
            return b""
        text, self._text_after_call = self._text_after_call, ""
        events = self._close_events(is_cut_short=is_cut_short and not text)
        self._block = None
        if text:
            events += self._add(Block.TEXT, text) + self._close(is_cut_short=is_cut_short)
        return events

    @abstractmethod
    def _open_events(self, *, call_id: str, name: str) -> bytes: ...

    @abstractmethod
    def _piece_events(self, piece: str) -> bytes: ...

    @abstractmethod
    def _close_events(self, *, is_cut_short: bool) -> bytes: ...


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
