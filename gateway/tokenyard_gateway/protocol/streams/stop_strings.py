"""Continuing a parsed answer that has stop strings.

An engine keeps back the last characters of such an answer, in case they begin a stop string. So
the client has less than its token ids spell, and a stop string may lie across the cut, where
neither pod would see it. The next pod is therefore given no stop strings. The gateway looks for
them itself, has the answer parsed from its first token, and leaves out what the client has.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenyard_gateway.protocol.json_body import JsonBody
from tokenyard_gateway.protocol.streams.chunks import CallDelta, Delta, Function
from tokenyard_gateway.protocol.streams.transcript import Part, Trace

_MOST_TOKENS_PER_CHARACTER = 4


def as_list(stop: object) -> list[str]:
    return [it for it in (stop if isinstance(stop, list) else [stop]) if it and type(it) is str]


def lag_tokens(body: JsonBody) -> int:
    """How far the ids may run ahead of the text. Zero only if there is no stop string."""
    stops = as_list(body.get("stop")) + as_list(body.get("stop_sequences"))
    return _MOST_TOKENS_PER_CHARACTER * max(map(len, stops), default=0)


def first_stop(text: str, stops: Sequence[str], after: int) -> tuple[str, int] | None:
    """As vLLM chooses: the first to end, past `after` characters. Returns it and where it ends."""
    starts = [(stop, text.find(stop, max(0, after + 1 - len(stop)))) for stop in stops]
    ends = [(stop, start + len(stop)) for stop, start in starts if start >= 0]
    return min(ends, key=lambda it: it[1], default=None)


def may_be_stopping(text: str, stops: Sequence[str]) -> bool:
    """Whether it ends inside a character, or inside what could become a stop string."""
    return text.endswith("\ufffd") or any(
        text.endswith(stop[:size])
        for stop in stops
        for size in range(1, min(len(stop), len(text) + 1))
        if stop[size - 1] == text[-1]
    )


@dataclass(frozen=True, slots=True)
class Repetition:
    """What the client has, and a parser that began again has yet to repeat."""

    texts: dict[Part, str]
    calls: int

    @classmethod
    def of(cls, trace: Trace) -> "Repetition":
        texts = {part: text.decode() for part, text in (trace.sent_text or {}).items()}
        return cls(texts, len(trace.call_ids))

    def take_from(self, delta: Delta) -> tuple[Delta, "Repetition"]:
        """What is new in `delta`, and what is left to repeat. `ValueError` if the two disagree."""
        texts = dict(self.texts)

        def new(part: Part, text: str | None) -> str | None:
            texts[part], rest = _past_overlap(texts.get(part, ""), text or "")
            return rest or None

        calls = []
        for call in delta.tool_calls or ():
            if call.index >= self.calls:
                calls.append(call)
            elif call.function and (arguments := new(call.index, call.function.arguments)):
                calls.append(CallDelta(call.index, function=Function(arguments=arguments)))
        reasoning, content = new("reasoning", delta.reasoning), new("content", delta.content)
        return Delta(content, calls or None, reasoning=reasoning), Repetition(texts, self.calls)


def _past_overlap(had: str, again: str) -> tuple[str, str]:
    """Parsers keep or drop the whitespace around markup by how their input is divided."""
    old = new = 0
    while old < len(had) and new < len(again):
        if had[old] == again[new]:
            old, new = old + 1, new + 1
        elif had[old].isspace():
            old += 1
        elif again[new].isspace():
            new += 1
        else:
            raise ValueError("the answer reads differently the second time")
    return had[old:], again[new:]
