"""What a client has been sent of an answer, in terms that belong to no one API."""

from dataclasses import dataclass, field

import msgspec

from tokenyard_gateway.protocol.streams.chunks import Delta

Part = str | int
"""Of an answer: "reasoning", "content", or the index of a call, for its arguments."""
BYTES_PER_TOKEN_ID = 40
"""In a list."""
_decode_steps = msgspec.json.Decoder(list[list[int]]).decode


@dataclass(slots=True)
class Trace:
    """The tokens behind what the client has, markup included. Part of a `Transcript`."""

    written_steps: bytearray = field(default_factory=bytearray)
    """A JSON array of token ids for each of the engine's steps, with nothing between them."""
    call_ids: list[str] = field(default_factory=list)
    has_reasoning: bool = False
    sent_text: dict[Part, bytearray] | None = None
    """The client's text, kept only where stop strings let the tokens run ahead of it."""

    def note_text(self, delta: Delta) -> None:
        assert self.sent_text is not None
        pieces: list[tuple[Part, str | None]]
        pieces = [("reasoning", delta.reasoning), ("content", delta.content)]
        pieces += [
            (it.index, it.function.arguments) for it in delta.tool_calls or () if it.function
        ]
        for part, piece in pieces:
            if piece:
                self.sent_text.setdefault(part, bytearray()).extend(str(piece).encode())

    @property
    def held_bytes(self) -> int:
        return len(self.written_steps) + sum(map(len, (self.sent_text or {}).values()))

    def steps(self) -> list[list[int]]:
        steps = _decode_steps(b"[%b]" % bytes(self.written_steps).replace(b"][", b"],["))
        return [step for step in steps if step]


@dataclass(slots=True)
class Transcript:
    """Owned by a `ClientStream`. It outlives attempts, so that another pod can continue from it.

    Plain text is continued from its text. Anything that a parser reads needs a `trace` instead.
    """

    prompt_ids: list[int] | None = None
    output_ids: list[int] = field(default_factory=list)
    """Both are known only if the client asked for token ids."""
    text: bytearray = field(default_factory=bytearray)
    tokens_to_last_word: int = 0
    """How many tokens had been made when the text last gained anything but whitespace."""
    is_complete: bool = True
    """False if the client may have been sent something that `text` lacks, such as a tool call."""
    trace: Trace | None = None

    def add_text(self, delta: str, tokens_so_far: int) -> None:
        if delta and self.is_complete:
            self.text += delta.encode()
            if not delta.isspace():
                self.tokens_to_last_word = tokens_so_far

    @property
    def held_bytes(self) -> int:
        ids = len(self.prompt_ids or ()) + len(self.output_ids)
        traced_bytes = self.trace.held_bytes if self.trace else 0
        return BYTES_PER_TOKEN_ID * ids + len(self.text) + traced_bytes
