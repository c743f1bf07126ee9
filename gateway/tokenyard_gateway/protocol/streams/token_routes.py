"""vLLM's token routes (`--enable-scale-out`), by which tool calls and reasoning outlive a pod.

A parser has taken the markup out of such an answer, so only its token ids can be continued:

    ROUTE/render                    a request of any API -> prompt ids and sampling parameters
    /inference/v1/generate          prompt ids and the answer so far -> more ids
    /v1/chat/completions/derender   those ids -> deltas, from a parser that replays the answer first

A chat stream carries its ids if asked. Messages and Responses streams never do, and Responses hides
an abort. So those are rendered and generated from their start, and the gateway writes their events.
This module makes the bodies, and does no I/O.
"""

import time
from enum import Enum, auto
from typing import Any

import msgspec
from msgspec import Raw

from tokenyard_gateway.protocol.endpoints import Api
from tokenyard_gateway.protocol.json_body import JsonBody
from tokenyard_gateway.protocol.json_values import Fields
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.protocol.streams.grammar import Hold, output_to_hold
from tokenyard_gateway.protocol.streams.messages import MessagesStream
from tokenyard_gateway.protocol.streams.reader import ClientStream
from tokenyard_gateway.protocol.streams.response_items import Tools
from tokenyard_gateway.protocol.streams.responses import ResponsesStream
from tokenyard_gateway.protocol.streams.resumption import CHAT_PATH, CannotResumeError
from tokenyard_gateway.protocol.streams.transcript import Trace
from tokenyard_gateway.protocol.upstream import Changes
from tokenyard_gateway.transport.client.connection import Body

RENDER = b"/render"
GENERATE_PATH = b"/inference/v1/generate"
PING: Changes = {"messages": [{"role": "user", "content": "ping"}]}
MOST_ROUTINE_BYTES = 48 * 2**20
"""Of a prompt that is rendered before any cut. Qwen-VL's tensors are 8 bytes for each pixel."""
_MOST_ROUTINE_MEDIA = 2

_UNTRACED_FIELDS = ("logprobs", "top_logprobs", "logprob_token_ids", "use_beam_search", "echo")
_NATIVE_RESPONSE_FIELDS = ("top_logprobs", "enable_response_messages", "prompt", "background")
# An engine may run tools of other types itself.
_CLIENT_TOOL_TYPES = ("function", "custom", "namespace", "tool_search", "web_search")
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
_ECHOED_FIELDS: Fields = {
    **dict.fromkeys(("instructions", "metadata", "max_tool_calls", "reasoning", "text", "user")),
    **dict.fromkeys(("prompt_cache_key", "prompt_cache_retention", "safety_identifier")),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "service_tier": "auto",
    "truncation": "disabled",
    "background": False,
}
_ECHOED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_STREAMED = {
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "return_token_ids": False,
}
_NULL = Raw(b"null")
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder().encode


class TokenRoutes(Enum):
    """What a pod has."""

    ABSENT = auto()
    PRESENT = auto()
    WITH_REASONING = auto()


class _Settings(msgspec.Struct):
    request_id: str
    token_ids: Raw
    sampling_params: Fields
    model: str | None = None
    reasoning_ended: bool | None = None
    reasoning_parser_kwargs: Fields | None = None
    parse_context: Fields | None = None


_decode_settings = msgspec.json.Decoder(_Settings).decode


def trial_request(model: str) -> tuple[bytes, bytes]:
    """Its reply is for `routes_shown_by`."""
    return CHAT_PATH + RENDER, _encode({"model": model, **PING, "max_tokens": 1})


def routes_shown_by(rendered: bytes) -> TokenRoutes:
    try:
        settings = _decode_settings(rendered)
    except (ValueError, RecursionError):
        return TokenRoutes.ABSENT
    # An older vLLM renders too, but generates bare ids whatever `output_mode` says.
    if settings.parse_context is None:
        return TokenRoutes.ABSENT
    reasons = settings.reasoning_parser_kwargs is not None
    return TokenRoutes.WITH_REASONING if reasons else TokenRoutes.PRESENT


def is_parsed(request: InferenceRequest, routes: TokenRoutes) -> bool:
    """Whether its answer is a stream that may have reasoning or calls."""
    if request.body is None or not request.streamed:
        return False
    has_markup = routes is TokenRoutes.WITH_REASONING or bool(_offers_tools(request))
    return has_markup and request.endpoint.api in (Api.CHAT, Api.MESSAGES, Api.RESPONSES)


def _offers_tools(request: InferenceRequest) -> object:
    assert request.body is not None
    is_response = request.endpoint.api is Api.RESPONSES
    return request.body.peek("tools") or (is_response and _response_tools(request.body))


def hides_reasoning(request: InferenceRequest) -> bool:
    """vLLM would hide the ids with it. So it is asked to show both, and the gateway hides them."""
    body = request.body
    return bool(
        body
        and request.endpoint.api is not Api.MESSAGES
        and (body.get("include_reasoning") is False)
    )


def shown_reasoning(request: InferenceRequest) -> Changes:
    return {"include_reasoning": True} if hides_reasoning(request) else {}


def is_traced(request: InferenceRequest, routes: TokenRoutes) -> bool:
    """Whether to keep the token ids of its answer, on a pod that has `routes`."""
    body, api = request.body, request.endpoint.api
    if routes is TokenRoutes.ABSENT or body is None or not request.streamed:
        return False
    if not (api is Api.RESPONSES or is_parsed(request, routes)) or request.count_answers() > 1:
        return False
    # There vLLM lets the model do no reasoning. The whole answer is held, so it can start afresh.
    if api is Api.CHAT and hides_reasoning(request) and output_to_hold(body) is Hold.ANSWER:
        return False
    return not any(map(body.get, _UNTRACED_FIELDS))


def is_generated(request: InferenceRequest, routes: TokenRoutes) -> bool:
    """Whether its first pod is to render and generate it. The response must not be a stored one."""
    body, api = request.body, request.endpoint.api
    if routes is TokenRoutes.ABSENT or body is None or not request.route.generates:
        return False
    # Rendered media is tensors, and every turn would carry them all. Plain text needs none.
    media = request.prompt.media_count
    if media and (media > _MOST_ROUTINE_MEDIA or not is_parsed(request, routes)):
        return False
    if api is not Api.RESPONSES or not request.streamed:
        return api is Api.MESSAGES and is_traced(request, routes)
    if any(map(body.get, _NATIVE_RESPONSE_FIELDS)) or "logprobs" in str(body.get("include")):
        return False
    match body.get("tool_choice"):
        case None | str() | {"type": "function" | "custom", "name": str()}:
            return all(tool.get("type") in _CLIENT_TOOL_TYPES for tool in _response_tools(body))
    return False


class Rendered:
    """A pod's reply to `ROUTE/render`. It lasts for one attempt."""

    def __init__(self, reply: bytes | bytearray, request: InferenceRequest) -> None:
        """Raises `ValueError` if it is no such reply."""
        assert request.body is not None
        self._body = request.body
        self._fields = _decode_fields(reply)
        self._features = self._fields.pop("features", _NULL)
        self.settings = settings = _decode_settings(_encode(self._fields))
        self.prompt_tokens = bytes(settings.token_ids).count(b",") + 1
        is_response = request.endpoint.api is Api.RESPONSES
        self._tools = Tools(_response_tools(self._body) if is_response else [])
        self.parse_context = settings.parse_context or self._response_context()
        self._opening = self._response() if is_response else {}

    def begin(self, stream: ClientStream, served_name: str) -> None:
        model = self.settings.model or served_name
        if isinstance(stream, MessagesStream):
            stream.begin(self.settings.request_id, model)
        elif isinstance(stream, ResponsesStream):
            stream.begin(self._opening | {"model": model}, self._tools)

    def answer(self, changes: Changes) -> Body:
        """The body that generates it, as deltas with their ids."""
        own = {"output_mode": "derender", "parse_context": self.parse_context}
        return self._generation({**own, **changes})

    def remaining_tokens(self, stream: ClientStream) -> int:
        return max(0, int(self.settings.sampling_params["max_tokens"]) - stream.tokens)

    def rest_of_answer(self, stream: ClientStream, trace: Trace) -> Body:
        """The body that generates the ids after those of `trace`."""
        if stream.reported and stream.reported.prompt_tokens != self.prompt_tokens:
            raise CannotResumeError("a prompt that the next pod reads differently")
        sampling = {**self.settings.sampling_params, "max_tokens": self.remaining_tokens(stream)}
        if least := sampling.get("min_tokens"):
            sampling["min_tokens"] = max(0, least - stream.tokens)
        if trace.sent_text is not None:
            sampling.pop("stop", None)
        if stream.hold is Hold.NOTHING:
            # One that the engine adds unasked was not held back, so it would start in its middle.
            sampling.pop("structured_outputs", None)
        elif stream.is_mid_grammar or (trace.has_reasoning and self.has_reasoning_in_grammar):
            raise CannotResumeError("a grammar that covers this model's reasoning")
        made = b"".join([b",%d" % token for step in trace.steps() for token in step])
        own = {
            "token_ids": Raw(b"%b%b]" % (bytes(self.settings.token_ids)[:-1], made)),
            "sampling_params": sampling,
            "output_mode": "tokens",
            # Unset, the engine looks for the end of reasoning in what is now the prompt.
            "reasoning_ended": self.settings.reasoning_ended or None,
        }
        return self._generation(own)

    def _generation(self, own: Changes) -> Body:
        """Only once: it lets go of the reply, so that media's tensors are freed with the body."""
        fields, features = self._fields, self._features
        self._fields, self._features = {}, _NULL
        rest = memoryview(_encode({**fields, **_STREAMED, **own}))[1:]
        return [b'{"features":', memoryview(features), b",", rest]

    @property
    def has_reasoning_in_grammar(self) -> bool:
        grammar = self.settings.sampling_params.get("structured_outputs")
        return bool(grammar and self.settings.reasoning_ended) or self.has_text_in_grammar

    @property
    def has_text_in_grammar(self) -> bool:
        """gpt-oss's covers the markup around all of its output."""
        return "<|channel|>" in str(self.settings.sampling_params.get("structured_outputs"))

    def _response_context(self) -> Fields:
        """vLLM renders none for a Responses request."""
        body, functions = self._body, self._tools.take_functions()
        choice = body.get("tool_choice") or "auto"
        if isinstance(choice, dict):
            choice = {"type": "function", "function": {"name": choice.get("name")}}
        return {
            "tools": functions or None,
            "tool_choice": choice if functions else "none",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "include_reasoning": True,
            **(self.settings.reasoning_parser_kwargs or {}),
        }

    def _response(self) -> Fields:
        given, sampling = self._body.fields, self.settings.sampling_params
        asked = {name: msgspec.json.decode(given[name]) for name in _ECHOED_FIELDS if name in given}
        return {
            "id": self.settings.request_id,
            "object": "response",
            "created_at": int(time.time()),
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id")),
            **_ECHOED_FIELDS,
            **{name: it for name, it in asked.items() if it is not None},
            **{name: sampling.get(name) for name in _ECHOED_SAMPLING},
            "max_output_tokens": sampling.get("max_tokens"),
        }


def _response_tools(body: JsonBody) -> list[Fields]:
    """Codex declares some in the conversation."""
    declared: list[Any] = [body.get("tools")]
    if any(kind.encode() in body.raw for kind in _ITEMS_WITH_TOOLS):
        items = (it for it in _listed(body.get("input")) if it.get("type") in _ITEMS_WITH_TOOLS)
        declared += [item.get("tools") for item in items]
    return [tool for tools in declared for tool in _listed(tools)]


def _listed(value: object) -> list[Fields]:
    return [it for it in value if isinstance(it, dict)] if isinstance(value, list) else []
