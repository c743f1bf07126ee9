"""A JSON request body, split into top-level fields whose values stay the client's own bytes."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from tokenyard_gateway.errors import GatewayError, bad_request
from tokenyard_gateway.protocol.json_values import (
    LARGE_BYTES,
    MAX_DEPTH,
    count_marks,
    decoded,
    decoded_leniently,
)
from tokenyard_gateway.transport.client.connection import Body
from tokenyard_gateway.transport.server.body_memory import BodyMemory

MAX_FIELDS = 256

# The most that CPython takes: for an object, and for text that one emoji widens and is then copied.
_BYTES_PER_MARK = 80
_DECODED_BYTES_PER_BYTE = 12
_COPIED_BODY_BYTES = 2**16
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder().encode


class JsonBody:
    """Belongs to one `InferenceRequest`, and is edited only while that is being parsed."""

    __slots__ = ("_is_strict", "_marks", "_memory", "copied_bytes", "fields", "raw")

    def __init__(self, raw: bytes, memory: BodyMemory | None = None) -> None:
        self.raw = raw
        self.copied_bytes = 0
        """Of the fields that were edited, and so are no longer views of `raw`."""
        self._memory = memory if len(raw) > LARGE_BYTES else None
        self._marks = 0
        self._is_strict = True
        if len(raw) > LARGE_BYTES or _many_brackets(raw):
            self._marks = count_marks(raw)
            self._check_room(0)
        try:
            self.fields = _decode_fields(raw)
        except ValueError:
            self._read_leniently()
        if len(self.fields) > MAX_FIELDS:
            message = f"The request body has over {MAX_FIELDS} top-level fields."
            raise GatewayError(413, "too_many_values", message)

    def get(self, name: str) -> Any:
        """Decode one field, if there is memory for that. A missing one reads as null."""
        value = self.fields.get(name)
        if value is None:
            return None
        if self._memory and len(value) > LARGE_BYTES:
            self._check_room(len(value))
        try:
            return _decode(value)
        except ValueError:
            return decoded(value)

    def peek(self, name: str) -> Any:
        """As `get`, but a large field stays a `Raw` if it can be opened a level at a time."""
        value = self.fields.get(name)
        if value is not None and len(value) > LARGE_BYTES and self._is_strict:
            return value
        return self.get(name)

    def set(self, name: str, value: object) -> None:
        self.fields[name] = raw = _as_raw(value)
        self.copied_bytes += len(raw)

    def copy(self) -> "JsonBody":
        """To edit. It shares the client's bytes."""
        other = copy.copy(self)
        other.fields = self.fields.copy()
        return other

    def encode(self, changes: Mapping[str, object], without: tuple[str, ...] = ()) -> Body:
        if not (changes or self.copied_bytes) and self.fields.keys().isdisjoint(without):
            return self.raw
        fields = self.fields.copy()
        for name in without:
            if name in fields:
                del fields[name]
        for name, value in changes.items():
            fields[name] = _as_raw(value)
        if len(self.raw) <= _COPIED_BODY_BYTES or not fields:
            return _encode(fields)
        pieces: list[bytes | memoryview] = []
        for name, raw in fields.items():
            pieces += b"%b%b:" % (b"," if pieces else b"{", _encode(name)), memoryview(raw)
        return [*pieces, b"}"]

    def decoded_bytes(self) -> int:
        """About the most that it takes to keep all its fields decoded."""
        raw = self.raw
        bytes_per_character = 1 if raw.isascii() and b"\\u" not in raw else 4
        return _BYTES_PER_MARK * (self._marks or count_marks(raw)) + bytes_per_character * len(raw)

    def release(self) -> None:
        self.raw = b""
        self.fields = {}

    def _check_room(self, decoded_bytes: int) -> None:
        if self._memory:
            working_bytes = _BYTES_PER_MARK * self._marks + _DECODED_BYTES_PER_BYTE * decoded_bytes
            self._memory.check_room(working_bytes)

    def _read_leniently(self) -> None:
        self._is_strict = False
        self._check_room(len(self.raw))
        document = decoded_leniently(self.raw)
        if not isinstance(document, dict):
            raise bad_request("The request body must be a JSON object.")
        self.fields = {
            name.encode(errors="replace").decode(): Raw(json.dumps(value).encode())
            for name, value in document.items()
        }
        self.copied_bytes = len("{}") + sum(map(len, self.fields.values()))


def _as_raw(value: object) -> Raw:
    try:
        return Raw(_encode(value))
    except (ValueError, OverflowError):
        return Raw(json.dumps(value).encode())


def _many_brackets(raw: bytes) -> bool:
    # `replace` finds bytes with memchr and stops at a count, which `count` does neither of.
    trimmed = raw.replace(b"[", b"", MAX_DEPTH + 1).replace(b"{", b"", MAX_DEPTH + 1)
    return len(raw) - len(trimmed) > MAX_DEPTH
