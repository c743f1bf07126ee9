"""Anthropic's Messages API, as vLLM serves it."""

import json
import secrets
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from tokenyard_gateway.protocol.streams.sse import typed_event
from tokenyard_lab.engine import bodies
from tokenyard_lab.engine.answers.parser import Delta, opens_part
from tokenyard_lab.engine.bodies import RequestError
from tokenyard_lab.engine.replies import Json, PendingChoice, ReplyWriter, parser_for

_BILLING_LINE = "x-anthropic-billing-header"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Block(Struct, omit_defaults=True):
    type: str
    text: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    content: str | list[dict[str, Any]] | None = None
    source: dict[str, Any] | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = False


class _Thinking(Struct):
    type: str
    budget_tokens: int | None = None


class _OutputConfig(Struct):
    effort: str | None = None


class Conversation(bodies.Body, kw_only=True):
    """All that `count_tokens` needs."""

    messages: list[_Message]
    system: str | list[_Block] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def as_chat(self) -> bodies.Chat:
        return bodies.convert(self._chat_fields(), bodies.Chat)

    def _chat_fields(self) -> Json:
        system = [_Message("system", self.system)] if self.system else []
        choice = self.tool_choice or _ToolChoice()
        named = {"function": {"name": choice.name}}
        effort = self.output_config and self.output_config.effort
        if self.thinking:
            effort = (effort or "high") if self.thinking.type in ("enabled", "adaptive") else "none"
        return {
            "model": self.model,
            "cache_salt": self.cache_salt,
            "session_id": self.session_id,
            "messages": [turn for each in [*system, *self.messages] for turn in _turns(each)],
            "tools": [
                {"function": bodies.Function(tool.name, tool.description, tool.input_schema)}
                for tool in self.tools or ()
            ],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }


class Request(Conversation, kw_only=True):
    max_tokens: bodies.Positive
    min_tokens: int = 0
    stop_sequences: list[str] | None = None
    stream: bool | None = False
    kv_transfer_params: dict[str, Any] | None = None

    def _chat_fields(self) -> Json:
        return super()._chat_fields() | {
            "max_tokens": self.max_tokens,
            "min_tokens": self.min_tokens,
            "stop": self.stop_sequences,
            "stream": self.stream,
            "kv_transfer_params": self.kv_transfer_params,
        }


def _turns(message: _Message) -> Iterator[Json]:
    blocks = message.content
    if isinstance(blocks, str):
        yield {"role": message.role, "content": blocks}
        return
    if message.role == "system":
        texts = [block.text for block in blocks if not block.text.startswith(_BILLING_LINE)]
        yield {"role": "system", "content": "".join(texts)}
        return
    for block in blocks:
        if block.type == "tool_result":
            yield {"role": "tool", "content": block.content}
    content = [block for block in blocks if block.type in ("text", "image")]
    calls = [
        {"function": {"name": block.name, "arguments": json.dumps(block.input)}}
        for block in blocks
        if block.type == "tool_use"
    ]
    if content or message.role == "assistant":
        yield {"role": message.role, "content": content, "tool_calls": calls}


def error_body(refusal: RequestError) -> Json:
    kind = "not_found_error" if refusal.status == 404 else "invalid_request_error"
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


class Writer(ReplyWriter):
    def __init__(self, model: str, body: bodies.Chat, choice: PendingChoice) -> None:
        self.choices = [choice]
        self._parser = parser_for(body)
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(8)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._open: Delta | None = None
        self._index = -1

    def whole(self) -> Json:
        (choice,) = self.choices
        tokens = choice.job.output_tokens
        parts = self._parser.feed(choice.answer.visible(0, tokens)) or [Delta("content", "")]
        content = [block for part in parts if (block := _whole_block(part))]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage(tokens)}

    def next_events(self, choice: PendingChoice, stop: int) -> bytes:
        events = b""
        if not choice.sent_tokens:
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = {**self._head, **empty, "usage": self._usage(0)}
            events = typed_event("message_start", message=message)
        for delta in self._parser.feed(choice.answer.visible(choice.sent_tokens, stop)):
            if opens_part(delta, self._open):
                events += self._close_block()
                self._open, self._index = delta, self._index + 1
                block = _empty_block(delta)
                events += typed_event("content_block_start", content_block=block, index=self._index)
            if delta.text:
                events += self._block_delta(*_DELTAS[delta.kind], delta.text)
        return events

    def last_events(self) -> bytes:
        usage = self._usage(self.choices[0].job.output_tokens)
        ending = typed_event("message_delta", delta=self._ending(), usage=usage)
        return self._close_block() + ending + typed_event("message_stop")

    def _block_delta(self, kind: str, field: str, text: str) -> bytes:
        delta = {"type": kind, field: text}
        return typed_event("content_block_delta", delta=delta, index=self._index)

    def _close_block(self) -> bytes:
        if self._open is None:
            return b""
        events = b""
        if self._open.kind == "reasoning":
            events = self._block_delta("signature_delta", "signature", secrets.token_hex(16))
        return events + typed_event("content_block_stop", index=self._index)

    def _ending(self) -> Json:
        answer = self.choices[0].answer
        if answer.finish_reason == "length":
            reason = "max_tokens"
        elif answer.stop_reason:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._parser.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": answer.stop_reason}

    def _usage(self, output_tokens: int) -> Json:
        job = self.choices[0].job
        cached_tokens = job.cached_tokens or 0
        return {
            "input_tokens": job.prompt_tokens - cached_tokens,
            "output_tokens": output_tokens,
            "cache_read_input_tokens": cached_tokens,
        }


def _empty_block(delta: Delta) -> Json:
    if delta.kind == "call":
        return {"type": "tool_use", "id": delta.call_id, "name": delta.name, "input": {}}
    kind = _DELTAS[delta.kind][1]
    return {"type": kind, kind: ""}


def _whole_block(part: Delta) -> Json | None:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": secrets.token_hex(16)}
    if part.kind == "content":
        return {"type": "text", "text": part.text}
    try:
        return _empty_block(part) | {"input": json.loads(part.text)}
    except ValueError:
        return None  # The call was cut short.
