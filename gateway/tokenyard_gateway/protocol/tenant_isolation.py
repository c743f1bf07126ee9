"""What is taken out of a tenant's request, and put into it, before anything else reads it."""

import re
from collections.abc import Iterator
from typing import Any

from tokenyard_gateway.errors import bad_request
from tokenyard_gateway.protocol.json_body import JsonBody
from tokenyard_gateway.tenancy.caller import Caller

# These name another request, or state that an engine keeps for one, whoever sent it.
_REACHING_FIELDS = frozenset(
    ("request_id", "rid", "session_params", "extra_key", "id_slot", "custom_labels")
)
# These choose a place in an engine's queue, or a part of the engine.
_STEERING_FIELDS = frozenset(
    (
        *("priority", "session_id", "vllm_xargs", "custom_params"),
        *("data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"),
    )
)
_BOTH = _REACHING_FIELDS | _STEERING_FIELDS
_ESCAPED_LETTER = re.compile(rb"\\u00[67]")
_UUID = re.compile(rb'"uuid"|' + _ESCAPED_LETTER.pattern)


def barred_fields(caller: Caller) -> frozenset[str]:
    return _REACHING_FIELDS if caller.may_steer else _BOTH


def confine(body: JsonBody, caller: Caller) -> None:
    """The body is then written out anew, so a repeated field reaches an engine once, as read."""
    fields, salt = body.fields, caller.cache_salt
    if "background" in fields and body.get("background"):
        message = "A tenant's response cannot run in the background, where its limits do not reach."
        raise bad_request(f"{message} Leave 'background' out, and stream a long one.", "background")
    for name in barred_fields(caller).intersection(fields):
        del fields[name]
    if "cache_salt" in fields and (own := body.get("cache_salt")) is not None:
        if type(own) is not str:
            raise bad_request("'cache_salt' must be a string.", "cache_salt")
        salt = caller.salt_within(own.encode(errors="surrogatepass"))
    body.set("cache_salt", salt)
    if _may_name_media(body.raw):
        _salt_media_ids(body, caller)


def _may_name_media(raw: bytes) -> bool:
    """Spares nearly every body a second decoding. JSON can spell a key with escapes."""
    # On prose and code, `rfind` is three times as quick as `find` or a regular expression.
    if raw.rfind(b'"uuid"') >= 0:
        return True
    return raw.rfind(rb"\u00") >= 0 and _ESCAPED_LETTER.search(raw) is not None


def _salt_media_ids(body: JsonBody, caller: Caller) -> None:
    """vLLM caches an image or a sound under its part's `uuid` alone, without `cache_salt`."""
    for name in [name for name, raw in body.fields.items() if _UUID.search(memoryview(raw))]:
        value = body.get(name)
        named = [part for part in _content_parts(value) if part.get("uuid") is not None]
        for part in named:
            if type(own := part["uuid"]) is not str:
                raise bad_request("A content part's 'uuid' must be a string.", name)
            part["uuid"] = caller.salt_within(own.encode(errors="surrogatepass"))
        if named:
            body.set(name, value)


def _content_parts(value: Any, is_content: bool = False) -> Iterator[dict[str, Any]]:
    """Of messages, tool results and documents to score. Schemas and tool calls hold none."""
    if type(value) is list:
        for item in value:
            yield from _content_parts(item, is_content)
    elif type(value) is dict:
        if is_content:
            yield value
        for name in "content", "output":
            yield from _content_parts(value.get(name), is_content=True)
