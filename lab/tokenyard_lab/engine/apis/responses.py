"""OpenAI's Responses API, as vLLM serves it when it stores nothing.

Only function tools are shown to the model. One in a namespace is shown as `namespace__name`.
"""

import secrets
import time
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tokenyard_gateway.protocol.streams.sse import typed_event
from tokenyard_lab.engine import bodies
from tokenyard_lab.engine.answers.parser import Delta, opens_part
from tokenyard_lab.engine.bodies import RequestError
from tokenyard_lab.engine.replies import Json, PendingChoice, ReplyWriter, parser_for

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}


class _Item(Struct):
    type: str = "message"
    role: str = "user"
    content: str | list[dict[str, Any]] | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Any = ""
    output: str | list[dict[str, Any]] | None = None


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    tools: list["_Tool"] = []


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class Request(bodies.Body, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = True
    reasoning: dict[str, Any] | None = None
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    max_output_tokens: bodies.Positive | None = None
    ignore_eos: bool = False
    stop: str | list[str] | None = None
    stream: bool | None = False
    metadata: dict[str, str] | None = None
    service_tier: str | None = None
    previous_response_id: str | None = None
    kv_transfer_params: dict[str, Any] | None = None

    def as_chat(self) -> bodies.Chat:
        if self.previous_response_id:
            raise RequestError(
                f"Response with id '{self.previous_response_id}' not found.",
                "response_id",
                kind="invalid_request_error",
                status=404,
            )
        same = (
            "model cache_salt session_id parallel_tool_calls include_reasoning "
            "chat_template_kwargs ignore_eos stop stream kv_transfer_params"
        )
        choice = self.tool_choice
        fields = {name: getattr(self, name) for name in same.split()} | {
            "messages": self._messages(),
            "tools": [
                {"function": bodies.Function(name, tool.description, tool.parameters)}
                for name, (_, tool) in self.functions().items()
            ],
            "tool_choice": {"function": choice} if isinstance(choice, dict) else choice,
            "reasoning_effort": (self.reasoning or {}).get("effort"),
            "max_tokens": self.max_output_tokens,
        }
        return bodies.convert(fields, bodies.Chat)

    def functions(self) -> dict[str, tuple[str | None, _Tool]]:
        """By the name that the model sees, each with its namespace."""
        try:
            tools = msgspec.convert(self.tools or [], list[_Tool])
        except msgspec.ValidationError as error:
            raise RequestError(str(error), "body.tools") from None
        each: list[tuple[str | None, _Tool]] = []
        for tool in tools:
            each += [(tool.name, inner) for inner in tool.tools] or [(None, tool)]
        return {
            _flat_name(ns, tool.name): (ns, tool) for ns, tool in each if tool.type == "function"
        }

    def _messages(self) -> list[Json]:
        turns: list[Json] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        for item in [_Item(content=self.input)] if isinstance(self.input, str) else self.input:
            if item.type == "message":
                turns.append({"role": item.role, "content": item.content})
            elif item.type.endswith("_call_output"):
                turns.append({"role": "tool", "content": item.output})
            elif item.type.endswith("_call"):
                if not turns or turns[-1]["role"] != "assistant":
                    turns.append({"role": "assistant"})
                name = _flat_name(item.namespace, item.name)
                function = {"name": name, "arguments": str(item.arguments)}
                turns[-1].setdefault("tool_calls", []).append({"function": function})
        return turns


class Writer(ReplyWriter):
    def __init__(
        self, model: str, request: Request, body: bodies.Chat, choice: PendingChoice
    ) -> None:
        self.choices = [choice]
        self._parser = parser_for(body)
        self._head = {
            "id": f"resp_{secrets.token_hex(8)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": request.instructions,
            "metadata": request.metadata,
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "tool_choice": request.tool_choice or "auto",
            "tools": request.tools or [],
            "reasoning": request.reasoning,
            "max_output_tokens": request.max_output_tokens,
            "background": False,
            "service_tier": request.service_tier or "auto",
            "truncation": "disabled",
        }
        self._functions = request.functions()
        self._events = 0
        self._output: list[Json] = []
        self._open: Delta | None = None
        self._item_id = ""
        self._texts: list[str] = []

    def whole(self) -> Json:
        (choice,) = self.choices
        self.next_events(choice, choice.job.output_tokens)
        self._close_item(self._status())
        return self._final_response()

    def first_events(self) -> bytes:
        empty: Json = {
            "status": "in_progress",
            "output": [],
            "usage": None,
            "incomplete_details": None,
        }
        return b"".join(
            self._event(kind, response=self._head | empty)
            for kind in ("response.created", "response.in_progress")
        )

    def next_events(self, choice: PendingChoice, stop: int) -> bytes:
        events = b""
        for delta in self._parser.feed(choice.answer.visible(choice.sent_tokens, stop)):
            if opens_part(delta, self._open):
                events += self._close_item("completed") + self._open_item(delta)
            if delta.text:
                self._texts.append(delta.text)
                events += self._text_event(delta, "delta", delta=delta.text)
        return events

    def last_events(self) -> bytes:
        events = self._close_item(self._status())
        return events + self._event(f"response.{self._status()}", response=self._final_response())

    def _open_item(self, first: Delta) -> bytes:
        self._open, self._texts = first, []
        self._item_id = f"{_ID_PREFIXES[first.kind]}_{secrets.token_hex(8)}"
        item = self._item(first, None, "in_progress")
        events = self._event(
            "response.output_item.added", output_index=len(self._output), item=item
        )
        return events + self._part_event(first, "added", "")

    def _close_item(self, status: str) -> bytes:
        if (first := self._open) is None:
            return b""
        text = "".join(self._texts)
        item = self._item(first, text, status)
        whole = {"arguments": text, "name": item["name"]} if "name" in item else {"text": text}
        events = self._text_event(first, "done", **whole) + self._part_event(first, "done", text)
        events += self._event(
            "response.output_item.done", output_index=len(self._output), item=item
        )
        self._output.append(item)
        return events

    def _item(self, first: Delta, text: str | None, status: str) -> Json:
        item = {"id": self._item_id, "status": status}
        if first.kind == "call":
            namespace, tool = self._functions[first.name or ""]
            call = {"call_id": first.call_id, "name": tool.name, "arguments": text or ""}
            return {**item, "type": "function_call", "namespace": namespace, **call}
        content = [] if text is None else [_part(first, text)]
        if first.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content or None}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _text_event(self, delta: Delta, stage: str, /, **fields: object) -> bytes:
        if delta.kind != "call":
            fields["content_index"] = 0
        if delta.kind == "content":
            fields["logprobs"] = []
        return self._item_event(f"{_TEXT_EVENTS[delta.kind]}.{stage}", **fields)

    def _part_event(self, first: Delta, stage: str, text: str) -> bytes:
        if first.kind == "call":
            return b""
        part = _part(first, text)
        return self._item_event(f"response.content_part.{stage}", content_index=0, part=part)

    def _item_event(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, item_id=self._item_id, output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._events += 1
        return typed_event(kind, sequence_number=self._events - 1, **fields)

    def _status(self) -> str:
        return "incomplete" if self.choices[0].answer.finish_reason == "length" else "completed"

    def _final_response(self) -> Json:
        job, status = self.choices[0].job, self._status()
        return self._head | {
            "status": status,
            "incomplete_details": None
            if status == "completed"
            else {"reason": "max_output_tokens"},
            "output": self._output,
            "usage": {
                "input_tokens": job.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": job.cached_tokens or 0,
                    "cache_write_tokens": 0,
                },
                "output_tokens": job.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
                "total_tokens": job.prompt_tokens + job.output_tokens,
            },
        }


def _part(first: Delta, text: str) -> Json:
    if first.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}
