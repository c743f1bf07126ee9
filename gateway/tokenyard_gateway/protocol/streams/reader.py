"""The rules that every stream follows, whatever its API.

A `StreamReader` is fed one engine reply and returns the bytes to send on. Its state says what the
relay must do when the reply stops:

    ended     the last event has been returned; nothing more will be
    whole     the answer is complete, and `wrap_up` supplies any missing closing events
    neither   the stream was cut; `failure` says why, if the engine did

Events before the first token are held back, so until then another pod can start afresh. So are
events that close a block of text, because engines send those on their way to an error too. Output
under a grammar is held until the answer is whole. `rewind` drops whatever a cut left unsent.
"""

from abc import ABC, abstractmethod

import msgspec

from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.protocol.streams.chunks import Delta
from tokenyard_gateway.protocol.streams.grammar import Hold
from tokenyard_gateway.protocol.streams.sse import EventSplitter, EventTooLongError, data_of
from tokenyard_gateway.protocol.streams.transcript import Trace, Transcript
from tokenyard_gateway.routing.types import Usage

_MAX_HELD_EVENTS = 64
_BYTES_PER_HELD_STEP = 600
_EVENT_COPIES = 5
"""Made of an event as it is cut out, read and sent."""


class StreamReader(ABC):
    """Reads one engine reply. The relay of one attempt feeds it."""

    def __init__(self) -> None:
        self._splitter = EventSplitter()
        self.tokens = 0
        """Output tokens so far: the engine's own count if it gives one, else one per event."""
        self.reported: Usage | None = None
        self.whole = False
        self.ended = False
        self.failure: str | None = None

    def feed(self, data: bytes) -> bytes:
        try:
            events = self._splitter.feed(data)
        except EventTooLongError as error:
            self.failure = str(error)
            return b""
        if len(events) == 1:
            return self._accept(events[0], data_of(events[0]))
        out = []
        for event in events:
            out.append(self._accept(event, data_of(event)))
            if self.ended or self.failure:
                break
        return b"".join(out)

    @property
    def usage(self) -> Usage | None:
        """What was made so far, or None if the prompt's length is not known."""
        if self.reported is None or self.reported.output_tokens >= self.tokens:
            return self.reported
        return Usage(self.reported.prompt_tokens, self.reported.cached_tokens, self.tokens)

    @property
    def held_bytes(self) -> int:
        """Roughly what it keeps in memory."""
        return _EVENT_COPIES * self._splitter.pending_bytes

    @abstractmethod
    def forget(self) -> None:
        """Free what is kept only so that the answer can be continued."""

    @abstractmethod
    def _accept(self, event: bytes, data: bytes) -> bytes: ...

    def wrap_up(self) -> bytes:
        return b""


class ClientStream(StreamReader):
    """A reader in the client's own API, which can also write an answer that other routes make.

    An exchange keeps it from the first event that the client is sent to the last.
    """

    def __init__(self, hold: Hold = Hold.NOTHING) -> None:
        super().__init__()
        self.hold = hold
        self.holds_reasoning = False
        """Whether `hold` takes in the reasoning too, as where one grammar covers all output."""
        self.has_text_in_grammar = False
        self.is_mid_grammar = False
        """The client has the start of such output, so no other pod can go on with it."""
        self._hides_reasoning = False
        self._lag_tokens = 0
        self.refused = False
        self.reasoning_tokens: int | None = None
        self.transcript = Transcript()
        self._held: list[bytes] = []
        self._unsent: list[tuple[Delta, bytes, bytes | None]] = []
        self._has_begun = False
        self._is_under_grammar = False

    def trace_tokens(self, *, lag_tokens: int = 0, hides_reasoning: bool = False) -> None:
        """Call it before the first read, if each step will come with its token ids.

        They may run `lag_tokens` ahead of the step's text.
        """
        self._lag_tokens, self._hides_reasoning = lag_tokens, hides_reasoning
        trace = Trace(sent_text={} if lag_tokens else None)
        self.transcript = Transcript(is_complete=False, trace=trace)

    def write(self, delta: Delta, token_ids: bytes, events: bytes | None = None) -> bytes:
        """Take one step of the answer, and return what the client may be sent now.

        `token_ids` is a JSON array. `events` is the step as an engine wrote it for this client.
        """
        has_output = delta.content or delta.reasoning or delta.tool_calls or delta.more_than_text
        if has_output and not (self.hold or self._unsent):
            return self.send(delta, token_ids, events)
        self._unsent.append((delta, token_ids, events))
        if not has_output or self._withholds(is_call=delta.tool_calls, is_text=delta.content):
            return b""
        # A step may end in the grammar's first tokens. Only the next one shows that it did not.
        return self._release(
            keep=1 + self._lag_tokens if self.hold and self.transcript.trace else 0
        )

    def finish(self, finish_reason: str, stop_reason: int | str | None) -> bytes:
        """All that is left of an answer that was given to `write`."""
        return self._release() + self._closing_events(finish_reason, stop_reason)

    def rewind(self) -> None:
        """After a cut: go back to what the client has."""
        self._held.clear()
        self._unsent.clear()
        self._is_under_grammar = False
        if trace := self.transcript.trace:
            self.count_only(sum(map(len, trace.steps())))

    def count_only(self, tokens: int) -> None:
        """Those that were made after them are no part of the answer."""
        self.tokens = tokens
        if had := self.reported:
            self.reported = Usage(had.prompt_tokens, had.cached_tokens, tokens)

    @property
    def held_bytes(self) -> int:
        held_bytes = sum(map(len, self._held[:_MAX_HELD_EVENTS]))
        if self._is_under_grammar:
            held_bytes += _BYTES_PER_HELD_STEP * (len(self._held) + len(self._unsent))
        return super().held_bytes + held_bytes + self.transcript.held_bytes

    def forget(self) -> None:
        """What was held back goes out with the next delta."""
        self.transcript = Transcript(is_complete=False)
        self.hold, self._is_under_grammar = Hold.NOTHING, False

    def _withholds(self, *, is_call: object, is_text: object) -> bool:
        if self.holds_reasoning and self.hold is Hold.CALLS and (is_call or is_text):
            # Text has to stream, or strict tools would turn every answer into a whole one.
            self.holds_reasoning = False
            self.is_mid_grammar = not is_call and (
                self._is_under_grammar or self.has_text_in_grammar
            )
            self._is_under_grammar = False
        is_held = self.hold is Hold.ANSWER if is_text else self.holds_reasoning
        if self.hold and (is_call or is_held):
            # Holding is of use only if another pod could carry on from what was sent.
            self._is_under_grammar = self.transcript.trace is not None or not self._has_begun
        return self._is_under_grammar

    def _release(self, keep: int = 0) -> bytes:
        count = max(0, len(self._unsent) - keep)
        steps, self._unsent = self._unsent[:count], self._unsent[count:]
        return b"".join([self.send(*step) for step in steps])

    def send(self, delta: Delta, token_ids: bytes, events: bytes | None = None) -> bytes:
        """As `write`, for a step that is never held."""
        transcript = self.transcript
        if trace := transcript.trace:
            trace.written_steps += token_ids
            if not token_ids:
                transcript.trace = None
            elif delta.reasoning:
                trace.has_reasoning = True
            for call in delta.tool_calls or ():
                if call.id and call.index == len(trace.call_ids):
                    trace.call_ids.append(call.id)
            if trace.sent_text is not None:
                trace.note_text(delta)
        if events is None:
            if self._hides_reasoning:
                delta = msgspec.structs.replace(delta, reasoning=None)
            events = self._delta_events(delta, token_ids)
        if not events:
            return b""
        self._has_begun = True
        if self._held:
            events = b"\n\n".join((*self._held, events))
            self._held.clear()
        return events

    def _hold(self, event: bytes) -> bytes:
        if len(self._held) >= _MAX_HELD_EVENTS and not self._is_under_grammar:
            self.transcript.is_complete = False
            return self._pass(event)
        self._held.append(event)
        return b""

    def _pass(self, event: bytes) -> bytes:
        self._has_begun = True
        if not self._held:
            return event + b"\n\n"
        events = b"\n\n".join((*self._held, event, b""))
        self._held.clear()
        return events

    def _pass_delta(self, event: bytes, *, is_call: bool, is_text: bool) -> bytes:
        if self.hold and self._withholds(is_call=is_call, is_text=is_text):
            return self._hold(event)
        return self._pass(event)

    def _pass_once_started(self, event: bytes) -> bytes:
        return self._pass(event) if self.tokens and not self._held else self._hold(event)

    def _pass_unread(self, event: bytes, data: bytes) -> bytes:
        if data:
            self.transcript.is_complete = False
        return self._pass_once_started(event)

    def _engine_error(self, event: bytes, error: object) -> bytes:
        """The client's mistake reaches the client. The engine's is a cut."""
        if blames_request(error):
            self.ended = self.refused = True
            return self._pass(event)
        self.failure = describe(error)
        return b""

    @abstractmethod
    def _delta_events(self, delta: Delta, token_ids: bytes) -> bytes: ...

    @abstractmethod
    def _closing_events(self, finish_reason: str, stop_reason: int | str | None) -> bytes:
        """Everything from the last delta to the end, given OpenAI's `finish_reason`."""

    @abstractmethod
    def error_event(self, error: GatewayError) -> bytes:
        """An event on which this API's clients raise."""


def blames_request(error: object) -> bool:
    match error:
        case {"code": int(status)}:
            return 400 <= status < 500
        case {"type": "invalid_request_error" | "not_found_error" | "request_too_large"}:
            return True
    return False


def describe(error: object) -> str:
    message = error.get("message") if isinstance(error, dict) else error
    return f"the engine reported: {str(message)[:300]}"
