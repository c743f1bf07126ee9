"""A prompt's messages as bytes, in which equal prefixes mean equal tokens.

What an engine leaves out of the prompt is left out here, or an agent's turns would not match each
other. A picture, a sound or a file is only a short hash, since its size says nothing of its tokens.
"""

import re
import struct
from typing import Any

import xxhash
from msgspec import Raw

from tokenyard_gateway.protocol.json_values import (
    LARGE_BYTES,
    MAX_OPENED_DEPTH,
    is_text,
    number_slices,
    opened,
    opened_if_small,
    text_slices,
)
from tokenyard_gateway.protocol.media_urls import (
    INLINE_FIELDS,
    MEDIA_FIELDS,
    PART_FIELDS,
    UNCLEAR_HOST,
    add_hosts_of_part,
)
from tokenyard_gateway.routing.state.block_hashes import BLOCK_OFFSETS

_HASHED_BYTES = BLOCK_OFFSETS[-1]
_BILLING_LINE = "x-anthropic-billing-header"
"""Claude Code opens its system prompt with this, and a hash that is new in each request."""
# No engine puts these in a prompt, and clients move them or drop them between turns.
_UNREAD_FIELDS = frozenset(("cache_control", "signature", "encrypted_content", "id", "status"))
_FIELDS_OF_PARTS = frozenset(("output", "outputs", "source"))
_ANY_MEDIA_FIELD = MEDIA_FIELDS | INLINE_FIELDS
# `base64` and `url` are types of Anthropic's `source`.
_MEDIA_TYPE = re.compile(r"image|audio|video|file(?!_search)|screenshot|embeds|\A(base64|url)\Z")


class PromptText:
    """Built up while one request is parsed. Only the start of the text is kept."""

    __slots__ = (
        *("_depth", "_drops_billing_blocks", "_hosts_are_known", "_pieces", "_start"),
        *("answers", "media_count", "media_hosts", "size"),
    )

    def __init__(self, drops_billing_blocks: bool = False) -> None:
        self._drops_billing_blocks = drops_billing_blocks
        self._pieces: list[str] = []
        self._start: list[bytes] = []
        self._depth = 0
        self._hosts_are_known = False
        self.size = 0
        """Whole once `start` has been called."""
        self.answers = 0
        """The model's own messages, and the calls and results that stand apart from them."""
        self.media_count = 0
        self.media_hosts: set[str] = set()

    def start(self) -> bytes:
        self._encode_pieces()
        return b"".join(self._start)

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind is str:
            self._pieces.append(value)
        elif kind is list:
            for item in value:
                if type(item) is dict:
                    self._add_object(item)
                elif type(item) is not int:
                    self.add(item)
        elif kind is dict:
            self._add_object(value)
        elif kind is Raw:
            self._add_raw(value)

    def add_system(self, content: Any, is_message: bool = False) -> None:
        """vLLM drops the billing line. In Messages it drops a whole block or message with it."""
        is_list = type(content) is list
        for part in content if is_list else (content,):
            is_text_part = type(part) is dict and part.get("type") == "text"
            text = part.get("text") if is_text_part else part
            if type(text) is not str or not text.startswith(_BILLING_LINE):
                self.add(part)
                continue
            if is_text_part and not self._hosts_are_known:
                add_hosts_of_part(self.media_hosts, part)
            if not (self._drops_billing_blocks and (is_list or is_message)):
                self._pieces.append(text.partition("\n")[2])

    def add_token_ids(self, ids: list[Any] | Raw) -> int:
        """Returns how many there are, or 0 if it is not a list of them."""
        count = 0
        for some in number_slices(ids) if isinstance(ids, Raw) else [ids]:
            try:
                self._add_bytes(struct.pack(f">{len(some)}I", *some))
            except struct.error:
                return 0
            count += len(some)
        return count

    def _add_object(self, value: dict[str, Any]) -> None:
        may_be_media = not PART_FIELDS.isdisjoint(value)
        if may_be_media and not self._hosts_are_known:
            add_hosts_of_part(self.media_hosts, value)
        if "role" in value or "content" in value:
            role, content = value.get("role"), value.get("content")
            self._pieces.append(f"\n{role}\n")
            self.answers += role == "assistant"
            if type(content) is str and (role != "system" or content[:2] != "x-"):
                self._pieces.append(content)
            elif role == "system":
                self.add_system(opened_if_small(content), is_message=True)
            else:
                self.add(content)
            if "tool_calls" in value and (calls := value["tool_calls"]):
                self._add_verbatim(calls)
        elif "text" in value and not may_be_media:
            self.add(value["text"])
        else:
            self._add_item(value)

    def _add_item(self, item: dict[str, Any]) -> None:
        """Media, or a tool's call or result, or reasoning."""
        kind = item.get("type")
        if kind == "redacted_thinking":
            return
        is_media = (type(kind) is str and _MEDIA_TYPE.search(kind) is not None) or any(
            opened_if_small(item[name]) for name in _ANY_MEDIA_FIELD.intersection(item)
        )
        self.media_count += is_media
        self.answers += "call_id" in item
        for name, value in item.items():
            if name in _UNREAD_FIELDS or value is None:
                continue
            if name == "text":
                self.add(value)
            elif is_media:
                written = memoryview(value) if type(value) is Raw else repr(value).encode()
                self._pieces.append(xxhash.xxh3_64_hexdigest(written))
            elif name in _FIELDS_OF_PARTS:
                were_known, self._hosts_are_known = self._hosts_are_known, True
                self.add(value)
                self._hosts_are_known = were_known
            else:
                self._add_verbatim(value)

    def _add_raw(self, raw: Raw) -> None:
        if len(raw) <= LARGE_BYTES:
            self.add(opened(raw))
            self._encode_pieces()
        elif is_text(raw):
            for text in text_slices(raw):
                self._pieces.append(text)
                self._encode_pieces()
        elif self._depth >= MAX_OPENED_DEPTH:
            self.media_hosts.add(UNCLEAR_HOST)
            self._add_verbatim(raw)
        else:
            self._depth += 1
            if type(value := opened(raw)) is dict:
                for name in value.keys() & {"role", "type"}:
                    value[name] = opened(value[name])
            self.add(value)
            self._depth -= 1

    def _add_verbatim(self, value: Any) -> None:
        if type(value) is str:
            self._pieces.append(value)
        elif type(value) is Raw:
            self._encode_pieces()
            self._add_bytes(memoryview(value))
        else:
            self._pieces.append(repr(value))

    def _encode_pieces(self) -> None:
        if self._pieces:
            self._add_bytes("".join(self._pieces).encode(errors="replace"))
            self._pieces = []

    def _add_bytes(self, data: bytes | memoryview) -> None:
        if self.size < _HASHED_BYTES:
            self._start.append(bytes(data[:_HASHED_BYTES]))
        self.size += len(data)
