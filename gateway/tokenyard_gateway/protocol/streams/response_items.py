"""The output items of the Responses API, and the tools that vLLM shows a model as functions."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import msgspec

from tokenyard_gateway.protocol.json_values import Fields
from tokenyard_gateway.protocol.streams.blocks import new_id

Events = dict[str, Fields]
"""Their fields by type, in order."""

_TOOL_SEARCH = "tool_search"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
}
_INPUT_START = re.compile(rb'\s*\{\s*"input"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    rb"""(?:[^"\\]++ | \\["\\/bfnrt] | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
        | \\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+""",
    re.VERBOSE,
)


class Item(ABC):
    """The item that a `ResponsesStream` is writing, from its first event to its last."""

    id_prefix: ClassVar[str]
    piece_event: ClassVar[str]
    piece_fields: ClassVar[Fields] = {}

    def __init__(self, item_id: str = "", text: bytearray | None = None) -> None:
        self.id = item_id or new_id(self.id_prefix)
        self.text = text or bytearray()

    def add(self, piece: str) -> str:
        """Returns what the client is shown of it."""
        self.text += piece.encode()
        return piece

    def opening(self) -> Events:
        return {}

    def closing(self) -> Events:
        return {}

    @abstractmethod
    def fields(self, status: str) -> Fields: ...


class _Prose(Item):
    part_type: ClassVar[str]
    part_fields: ClassVar[Fields] = {}
    item_fields: ClassVar[Fields]

    def opening(self) -> Events:
        return {"response.content_part.added": {"content_index": 0, "part": self._part()}}

    def closing(self) -> Events:
        part = self._part()
        return {
            f"response.{self.part_type}.done": {**self.piece_fields, "text": part["text"]},
            "response.content_part.done": {"content_index": 0, "part": part},
        }

    def fields(self, status: str) -> Fields:
        content = [self._part()] if self.text else []
        return {"id": self.id, **self.item_fields, "status": status, "content": content}

    def _part(self) -> Fields:
        return {"type": self.part_type, "text": self.text.decode(), **self.part_fields}


class Message(_Prose):
    id_prefix = "msg"
    part_type = "output_text"
    piece_event = "response.output_text.delta"
    piece_fields: ClassVar = {"content_index": 0, "logprobs": []}
    part_fields: ClassVar = {"annotations": [], "logprobs": []}
    item_fields: ClassVar = {"type": "message", "role": "assistant"}


class Reasoning(_Prose):
    id_prefix = "rs"
    part_type = "reasoning_text"
    piece_event = "response.reasoning_text.delta"
    piece_fields: ClassVar = {"content_index": 0}
    item_fields: ClassVar = {"type": "reasoning", "summary": [], "encrypted_content": None}


class _FunctionCall(Item):
    id_prefix = "fc"
    piece_event = "response.function_call_arguments.delta"

    def __init__(self, call_id: str, names: Fields) -> None:
        super().__init__()
        self._names = names
        self._identity = {"id": self.id, "call_id": call_id, **names}

    def closing(self) -> Events:
        done = {"name": self._names["name"], "arguments": self.text.decode()}
        return {"response.function_call_arguments.done": done}

    def fields(self, status: str) -> Fields:
        arguments = self.text.decode()
        return {"type": "function_call", **self._identity, "arguments": arguments, "status": status}


class _CustomCall(_FunctionCall):
    """The model calls a function with one string, `input`, and the client is shown that string."""

    id_prefix = "ctc"
    piece_event = "response.custom_tool_call_input.delta"
    _shown_to = 0

    def add(self, piece: str) -> str:
        super().add(piece)
        if not self._shown_to and (start := _INPUT_START.match(self.text)):
            self._shown_to = start.end()
        if not (self._shown_to and (more := _WHOLE_CHARACTERS.match(self.text, self._shown_to))):
            return ""
        self._shown_to = more.end()
        return str(json.loads(b'"%b"' % more[0], strict=False))

    def closing(self) -> Events:
        return {"response.custom_tool_call_input.done": {"input": self._input()}}

    def fields(self, status: str) -> Fields:
        return {"type": "custom_tool_call", **self._identity, "input": self._input()}

    def _input(self) -> str:
        match _decoded(self.text):
            case {"input": str(text)}:
                return text
        return self.text.decode()


class _SearchCall(_FunctionCall):
    """It has no deltas: its arguments come with its last event."""

    id_prefix = "tsc"

    def add(self, piece: str) -> str:
        super().add(piece)
        return ""

    def closing(self) -> Events:
        return {}

    def fields(self, status: str) -> Fields:
        arguments = _decoded(self.text or bytearray(b"{}"))
        own = {"execution": "client", "status": status, "arguments": arguments}
        return {"type": "tool_search_call", **self._identity, **own}


class Tools:
    """The tools of one request, by the names that the model calls. Its stream keeps them."""

    def __init__(self, tools: list[Fields]) -> None:
        self._calls: dict[str, tuple[type[_FunctionCall], Fields]] = {}
        self._parameters: Fields = {}
        for name, kind, names, parameters in _flattened(tools):
            self._calls[name] = kind, names
            self._parameters[name] = parameters

    def take_functions(self) -> list[Fields]:
        """As a chat request lists them. Parsers read the types of arguments there."""
        parameters, self._parameters = self._parameters, {}
        functions = ({"name": name, "parameters": it} for name, it in parameters.items())
        return [{"type": "function", "function": function} for function in functions]

    def call(self, call_id: str, name: str) -> Item:
        kind, names = self._calls.get(name) or (_FunctionCall, {"name": name})
        return kind(call_id, names)


def _flattened(tools: list[Fields]) -> Iterator[tuple[str, type[_FunctionCall], Fields, object]]:
    for tool in tools:
        match tool:
            case {"type": "function", "name": str(name)}:
                yield name, _FunctionCall, {"name": name}, tool.get("parameters")
            case {"type": "custom", "name": str(name)}:
                yield name, _CustomCall, {"name": name}, _CUSTOM_PARAMETERS
            case {"type": "tool_search", "execution": "client"}:
                yield _TOOL_SEARCH, _SearchCall, {}, tool.get("parameters")
            case {"type": "namespace", "name": str(space), "tools": list(members)}:
                for name, kind, names, parameters in _flattened(members):
                    if kind is _FunctionCall:
                        yield f"{space}__{name}", kind, {**names, "namespace": space}, parameters


def _decoded(text: bytearray) -> object:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text.decode()
