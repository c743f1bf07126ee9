"""What routing needs to know about a request, from a body in any shape.

Nothing here refuses a body: whether it is valid is the engine's to say.
"""

import re
from typing import Any

from msgspec import Raw, Struct

from tokenyard_gateway.protocol.endpoints import Api, Endpoint
from tokenyard_gateway.protocol.json_body import JsonBody
from tokenyard_gateway.protocol.json_values import (
    LARGE_BYTES,
    is_numbers,
    is_text,
    number_slices,
    opened,
    opened_if_small,
    plain,
)
from tokenyard_gateway.protocol.media_urls import TOP_LEVEL_FIELDS, add_hosts_of_request
from tokenyard_gateway.protocol.prompt_text import PromptText
from tokenyard_gateway.routing.state.block_hashes import block_hashes
from tokenyard_gateway.routing.types import RoutingRequest

# These change the tokens or the cache key from the first block on.
_NAMESPACE_FIELDS = ("cache_salt", "tools", "chat_template", "chat_template_kwargs", "documents")
# An enum's members are slow to look up.
_MESSAGES, _COMPLETIONS, _CHAT_BATCH = Api.MESSAGES, Api.COMPLETIONS, Api.CHAT_BATCH
_SESSION_FIELDS = ("session_id", "prompt_cache_key", "user")
# Of embeddings, scores, reranking and token counts.
_INPUT_FIELDS = frozenset(
    (
        *("input", "messages", "system", "prompt", "query", "queries", "documents", "items"),
        *("text_1", "text_2", "data_1", "data_2", "content", "inputs"),
    )
)
_MAX_SESSION_CHARS = 256
_MAX_TOKENS = 2**31
_SYSTEM_FIELDS = ("system", "instructions")
_CACHE_MARK = re.compile(rb'"cache_control"\s*:\s*(\{[^{}]*\}|null)(?P<comma>\s*,\s*)?')


class Prompt(Struct, frozen=True):
    route: RoutingRequest
    media_hosts: set[str]
    """From which an engine would fetch something."""
    batch_size: int = 1
    batch_tokens: int = 0
    """Of a batch that is sent as token ids."""
    input_bytes: int = 0
    """Of a body that has no prompt, but for its media."""
    media_count: int = 0


def read_prompt(
    endpoint: Endpoint, body: JsonBody | None, session: str | None, streamed: bool
) -> Prompt:
    if body is None or not endpoint.prompt_fields:
        route = RoutingRequest((), 0, None, None, session, False, streamed)
        return _read_inputs(body, route) if body else Prompt(route, set())
    fields, api = body.fields, endpoint.api
    text = PromptText(api is _MESSAGES)
    value = None
    for name in endpoint.prompt_fields:
        value = body.peek(name)
        if name in _SYSTEM_FIELDS:
            text.add_system(value)
        else:
            text.add(value)
    if not TOP_LEVEL_FIELDS.isdisjoint(fields):
        _add_top_level_media(text, body)
    hosts = text.media_hosts
    has_media = text.media_count > 0
    # A completion's media is `prompt_embeds`, each of which is a prompt of its own.
    sized = not (has_media and api is _COMPLETIONS) and "previous_response_id" not in fields
    tokens, batch_size, batch_tokens = 0, 1, 0
    if api is _CHAT_BATCH:
        sized, batch_size = False, len(_prompts(value))
    elif api is _COMPLETIONS and (prompts := _prompts(value)):
        # Routing reads only the first of several lists of token ids.
        ids, batch_size = PromptText(), len(prompts)
        if _may_be_ids(prompts[0]) and (tokens := ids.add_token_ids(opened_if_small(prompts[0]))):
            text = ids
            batch_tokens = tokens + sum(map(_count_ids, prompts[1:]))
    namespace = b"ids" if tokens else b""
    for name in _NAMESPACE_FIELDS:
        if name in fields:
            written: bytes | memoryview = memoryview(fields[name])[:LARGE_BYTES]
            if api is _MESSAGES and name == "tools":
                written = _without_cache_marks(bytes(written))
            namespace += b"\0%b=" % name.encode() + written
    tools_bytes = len(fields["tools"]) if "tools" in fields else 0
    route = RoutingRequest(
        blocks=block_hashes(text.start(), namespace),
        prompt_bytes=text.size + tools_bytes,
        prompt_tokens=tokens or None,
        max_output_tokens=_output_limit(endpoint, body),
        session=session or _session(body),
        generates=sized and batch_size == 1 and ("n" not in fields or body.get("n") in (None, 1)),
        streamed=streamed,
        has_media=has_media,
        tools_bytes=tools_bytes,
        earlier_answers=text.answers,
    )
    return Prompt(route, hosts, batch_size, batch_tokens, media_count=text.media_count)


def one_choice(n: object, prompt: object) -> bool:
    return n in (None, 1) and len(_prompts(prompt)) <= 1


def _read_inputs(body: JsonBody, route: RoutingRequest) -> Prompt:
    fields, size = body.fields, len(body.raw)
    has_objects = body.raw.find(b"{", body.raw.find(b"{") + 1) > 0
    if not has_objects and TOP_LEVEL_FIELDS.isdisjoint(fields):
        return Prompt(route, set(), input_bytes=size)
    text = PromptText()
    media_fields = _add_top_level_media(text, body)
    read = _INPUT_FIELDS.intersection(fields) if has_objects else frozenset()
    for name in read:
        text.add(body.peek(name))
    if text.media_count:
        text.start()
        size = text.size + sum(len(fields[name]) for name in fields.keys() - read - media_fields)
    return Prompt(route, text.media_hosts, input_bytes=size)


def _add_top_level_media(text: PromptText, body: JsonBody) -> frozenset[str]:
    """Returns the names of the fields that may hold some."""
    if not (names := TOP_LEVEL_FIELDS.intersection(body.fields)):
        return names
    add_hosts_of_request(text.media_hosts, body.fields)
    # A chat's `audio` is an object, which chooses a voice for the answer.
    values = (opened_if_small(body.fields[name]) for name in names)
    text.media_count += any(value and type(value) is not dict for value in values)
    return names


def _without_cache_marks(tools: bytes) -> bytes:
    """As if the client had not written them. Decoding every tool would take far longer."""
    if tools.rfind(b"cache_control") < 0:
        return tools
    pieces, start = [], 0
    for mark in _CACHE_MARK.finditer(tools):
        before, start = tools[start : mark.start()], mark.end()
        pieces.append(before if mark["comma"] else before.rstrip(b", \t\r\n"))
    return b"".join((*pieces, tools[start:]))


def _prompts(value: Any) -> list[Any]:
    """A completion's `prompt` is text or token ids, or a list of either."""
    if type(value) is Raw and not (is_text(value) or is_numbers(value)):
        value = opened(value)
    is_batch = type(value) is list and value and type(value[0]) is not int
    return value if is_batch else [value]


def _may_be_ids(prompt: Any) -> bool:
    return is_numbers(prompt) if type(prompt) is Raw else type(prompt) is list


def _count_ids(prompt: Any) -> int:
    if not _may_be_ids(prompt):
        return 0
    return sum(map(len, number_slices(prompt))) if type(prompt) is Raw else len(prompt)


def _output_limit(endpoint: Endpoint, body: JsonBody) -> int | None:
    for name in endpoint.limit_fields:
        limit = body.get(name)
        if type(limit) is int and 0 < limit < _MAX_TOKENS:
            return limit
    return None


def _session(body: JsonBody) -> str | None:
    for name in _SESSION_FIELDS:
        if name in body.fields and type(value := body.get(name)) is str:
            return value[:_MAX_SESSION_CHARS].encode(errors="replace").decode()
    return None


def opening_turn(endpoint: Endpoint, body: JsonBody | None) -> bytes | None:
    """The first thing that the user said, which every later turn repeats.

    The system prompt is left out, since applications put the time and the like in it.
    """
    if body is None or endpoint.api not in (Api.CHAT, Api.MESSAGES, Api.RESPONSES):
        return None
    turns, text = body.peek(endpoint.prompt_fields[-1]), PromptText()
    if type(turns := plain(turns)) is list:
        objects = (it for it in map(plain, turns) if type(it) is dict)
        turns = next((it.get("content") for it in objects if plain(it.get("role")) == "user"), None)
    text.add(turns)
    return text.start() or None
