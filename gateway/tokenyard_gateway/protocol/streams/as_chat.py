"""Plain-text Messages and Responses requests, restated as the chat requests that engines run.

Only resuming needs this, so anything without an exact equivalent is refused, not approximated.
"""

from typing import Any

from tokenyard_core.engines import Dialect
from tokenyard_gateway.protocol.endpoints import Api
from tokenyard_gateway.protocol.json_values import Fields
from tokenyard_gateway.protocol.request import DROPPED_FIELDS, InferenceRequest
from tokenyard_gateway.protocol.streams.resumption import CannotResumeError
from tokenyard_gateway.protocol.upstream import Changes, usage_options

_SHARED_FIELDS = (
    "model",
    "stream",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "min_tokens",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "logit_bias",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "skip_special_tokens",
    "top_logprobs",
    "structured_outputs",
    "tools",
    "priority",
    "cache_salt",
    "chat_template_kwargs",
    "vllm_xargs",
)
_TEXT_PARTS = ("text", "input_text", "output_text")
_DEFAULT_COMPLETION_TOKENS = 16


def as_completion_request(request: InferenceRequest, dialect: Dialect, changes: Changes) -> Fields:
    """The chat or text completion request from which to resume."""
    body, api = request.body, request.endpoint.api
    if body is None or not request.endpoint.prompt_fields:
        raise CannotResumeError("this endpoint")
    fields = {name: body.get(name) for name in body.fields if name not in DROPPED_FIELDS}
    fields.update(changes)
    if api is Api.MESSAGES:
        fields = _messages_as_chat(fields)
    elif api is Api.RESPONSES:
        fields = _responses_as_chat(fields)
    elif api is Api.COMPLETIONS:
        fields.pop("messages", None)
        if dialect.resumes_streams and fields.get("max_tokens") is None:
            fields["max_tokens"] = _DEFAULT_COMPLETION_TOKENS
    return {**fields, "stream_options": usage_options(dialect)}


def _messages_as_chat(request: Fields) -> Fields:
    if request.get("output_config") or request.get("thinking") not in (None, {"type": "disabled"}):
        raise CannotResumeError("reasoning or structured output")
    system = request.get("system")
    if isinstance(system, list):
        system = "".join(part["text"] for part in system)
    chat = _chat(request, system, request["messages"], request.get("max_tokens"))
    return {**chat, "stop": request.get("stop_sequences")}


def _responses_as_chat(request: Fields) -> Fields:
    for name in ("previous_response_id", "reasoning", "include", "prompt"):
        if request.get(name):
            raise CannotResumeError(f"'{name}'")
    if (request.get("text") or {}).get("format") not in (None, {"type": "text"}):
        raise CannotResumeError("structured output")
    items = request["input"]
    turns = [{"role": "user", "content": items}] if isinstance(items, str) else items
    return _chat(request, request.get("instructions"), turns, request.get("max_output_tokens"))


def _chat(request: Fields, system: str | None, turns: list[Fields], limit: object) -> Fields:
    messages = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        if turn.get("type", "message") != "message":
            raise CannotResumeError("tool calls or reasoning in the conversation")
        messages.append({"role": turn["role"], "content": _text_content(turn["content"])})
    shared = {name: request[name] for name in _SHARED_FIELDS if name in request}
    return {**shared, "messages": messages, "max_tokens": limit}


def _text_content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    if any(part.get("type") not in _TEXT_PARTS for part in content):
        raise CannotResumeError("content other than text")
    return [{"type": "text", "text": part["text"]} for part in content]
