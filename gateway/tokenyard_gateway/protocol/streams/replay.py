"""The bodies that have a pod parse the rest of an answer, by `/v1/chat/completions/derender`."""

import msgspec
from msgspec import Raw

from tokenyard_gateway.protocol.json_values import Fields
from tokenyard_gateway.protocol.streams.chunks import Choice, Chunk, Delta
from tokenyard_gateway.protocol.streams.stop_strings import Repetition
from tokenyard_gateway.protocol.streams.token_routes import Rendered
from tokenyard_gateway.protocol.streams.transcript import Trace

DERENDER_PATH = b"/v1/chat/completions/derender"

_DECODING_FIELDS = (
    *("stop_token_ids", "ignore_eos"),
    *("skip_special_tokens", "include_stop_str_in_output"),
)
_encode = msgspec.json.Encoder().encode


class _Derendered(msgspec.Struct):
    chunk: Chunk
    stream_state: dict[str, Raw]


_decode_derendered = msgspec.json.Decoder(_Derendered).decode


class ParserReplay:
    """The parser's state, which the gateway carries between calls to derender in one attempt."""

    def __init__(self, rendered: Rendered, trace: Trace) -> None:
        settings, context = rendered.settings, rendered.parse_context
        with_tools = ("tools", "tool_choice", "parallel_tool_calls") if context.get("tools") else ()
        sampling = settings.sampling_params
        chat_request = {
            "messages": [{"role": "user", "content": ""}],
            "chat_template_kwargs": context.get("chat_template_kwargs"),
            **{name: context[name] for name in with_tools},
            **{name: sampling[name] for name in _DECODING_FIELDS if name in sampling},
        }
        self._constant = {
            "stream": True,
            "model": settings.model,
            "prompt_token_ids": settings.token_ids,
            "chat_request": Raw(_encode(chat_request)),
        }
        self._repetition = None if trace.sent_text is None else Repetition.of(trace)
        steps = [] if self._repetition else trace.steps()
        self._earlier_ids = [token for step in steps for token in step]
        self._is_plain = not (trace.call_ids or trace.has_reasoning or self._repetition)
        self._state: Fields = {
            "output_token_ids": self._earlier_ids,
            "output_chunk_lens": [len(step) for step in steps],
            "role_sent": True,
            "tools_streamed": bool(trace.call_ids),
            "last_tool_call_ids": list(trace.call_ids),
        }

    def warm_up(self) -> bytes | None:
        """A model with no parser replays nothing, so its decoder must be shown the text so far."""
        return self._body(Choice(token_ids=self._earlier_ids), None) if self._is_plain else None

    def warmed_up(self, reply: bytes) -> None:
        self._state = _decode_derendered(reply).stream_state | self._state

    def request(self, steps: list[Choice]) -> tuple[bytes, list[int]]:
        """The body that parses `steps` as one, and their ids."""
        ids = [token for step in steps for token in step.token_ids or ()]
        return self._body(msgspec.structs.replace(steps[-1], token_ids=ids), self._state), ids

    def parsed(self, reply: bytes, steps: int) -> Chunk | None:
        """None if fewer steps must be tried, since text and calls in one delta have no order."""
        derendered = _decode_derendered(reply)
        if len(derendered.chunk.choices) != 1:
            raise ValueError("not one choice")
        choice, repetition = derendered.chunk.choices[0], self._repetition
        delta = choice.delta or Delta()
        if repetition:
            delta, repetition = repetition.take_from(delta)
        if steps > 1 and delta.tool_calls and (delta.content or delta.reasoning):
            return None
        choice.delta, self._state, self._repetition = delta, derendered.stream_state, repetition
        return derendered.chunk

    def _body(self, step: Choice, state: Fields | None) -> bytes:
        ending = {"finish_reason": step.finish_reason, "stop_reason": step.stop_reason}
        choice = {"index": 0, "token_ids": step.token_ids, **ending}
        # Given any usage, it counts the tokens of reasoning in the whole answer.
        chunk: Fields = {"choices": [choice], "usage": {} if step.finish_reason else None}
        return _encode({**self._constant, "generate_chunk": chunk, "stream_state": state})
