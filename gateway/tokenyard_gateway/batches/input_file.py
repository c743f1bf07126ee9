"""A batch's input: JSON Lines as editors and scripts save it, read in pieces. No I/O."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from msgspec import Raw

from tokenyard_gateway.errors import GatewayError

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
OTHER_FORMAT = "not_json_lines"
MAX_FILE_BYTES = 200 * 2**20
MAX_CUSTOM_ID_CHARS = 512

_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_SHAPE = '{"custom_id": ..., "method": "POST", "url": ..., "body": {...}}'
_OTHER_FORMATS = {
    b"\x1f\x8b": "The file is compressed with gzip. Upload it unpacked.",
    b"PK\x03\x04": "The file is a zip archive or a workbook. Upload JSON Lines.",
    b"{\n": "This request is spread over several lines. Write each on one, as `jq -c` does.",
    b"```": "This is a Markdown fence. Keep only the lines of JSON.",
    b"[": f"This opens a JSON array. Write each request on a line of its own: {_SHAPE}.",
}


class Line(NamedTuple):
    number: int
    """From one, as an editor counts."""
    start: int
    data: bytes
    """As it is in the file."""


class Request(NamedTuple):
    custom_id: str
    body: bytes


class Fields(msgspec.Struct):
    custom_id: object = None
    method: object = None
    url: object = None
    body: Raw = Raw()


_decode = msgspec.json.Decoder(Fields).decode


class LineSplitter:
    """For one pass over one file. It leaves out blank lines, and holds only an unfinished one."""

    def __init__(self, max_line_bytes: int) -> None:
        self.encoding = "utf-8"
        self.number = 1
        """Of the unfinished line."""
        self._max_line_bytes = max_line_bytes
        self._held = bytearray()
        self._start = 0

    def feed(self, piece: bytes) -> Iterator[Line]:
        """Raises `GatewayError` at a line that is too long."""
        held, at = self._held, max(len(self._held) - 1, 0)
        held += piece
        if not self._start:
            self.encoding = _UTF_16.get(bytes(held[:2]), "utf-8")
        newline = "\n".encode(self.encoding)
        while (at := held.find(newline, at)) >= 0:
            if at % len(newline):  # Halves of two characters.
                at += 1
            else:
                yield from self._take(at, len(newline))
                at = 0
        self._check_length(len(held))

    def end(self) -> Iterator[Line]:
        return self._take(len(self._held), 0)

    def _take(self, length: int, newline_bytes: int) -> Iterator[Line]:
        self._check_length(length)
        line = Line(self.number, self._start, bytes(memoryview(self._held)[:length]))
        del self._held[: length + newline_bytes]
        self.number += 1
        self._start += length + newline_bytes
        if line.data[:1] == b"{" or line.data.decode(self.encoding, "replace").strip("\ufeff \t\r"):
            yield line

    def _check_length(self, length: int) -> None:
        if length > self._max_line_bytes:
            message = f"The line is over {self._max_line_bytes:,} bytes, the limit for a request."
            raise GatewayError(413, "body_too_large", message)


def read_request(data: bytes, encoding: str, endpoint: str) -> Request:
    """Raises `GatewayError`, which says what is wrong with the line."""
    fields = read_fields(data, encoding)
    custom_id = fields.custom_id
    if type(custom_id) is not str or not 0 < len(custom_id) <= MAX_CUSTOM_ID_CHARS:
        message = f"'custom_id' must be a string of 1 to {MAX_CUSTOM_ID_CHARS} characters."
        raise _wrong("invalid_custom_id", f"{message} A line is {_SHAPE}.", "custom_id")
    if fields.method not in ("POST", "post"):
        raise _wrong("invalid_method", "'method' must be \"POST\".", "method")
    if fields.url != endpoint:
        raise _wrong("mismatched_url", f"'url' must be the batch's endpoint, {endpoint}.", "url")
    if not (body := bytes(fields.body)).startswith(b"{"):
        raise _wrong("invalid_body", "'body' must be a JSON object.", "body")
    return Request(custom_id, body)


def read_fields(data: bytes, encoding: str) -> Fields:
    try:
        if encoding != "utf-8" or not data.isascii():
            # Files that were joined have a byte order mark in the middle too.
            data = data.decode(encoding).lstrip("\ufeff").encode()
        return _decode(data)
    except UnicodeError:
        cause = f"The line is not valid {encoding.upper()}. Save the file as UTF-8."
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"The line is not one whole JSON object: {error}."
        if b"}\r{" in data:
            cause = "Lines end in a carriage return alone. Save the file with LF or CRLF."
        elif data.lstrip().startswith((b"#", b"//")):
            cause = "JSON Lines has no comments. Remove this line."
        elif re.search(rb"[:,\[]\s*(NaN|-?Infinity)\s*[,}\]]", data):
            cause = "JSON has no NaN or Infinity. Write a number, or leave the field out."
    for start, text in _OTHER_FORMATS.items():
        if (data.strip() + b"\n").startswith(start):
            raise _wrong(OTHER_FORMAT, text)
    raise _wrong("invalid_json_line", cause)


def _wrong(code: str, message: str, param: str | None = None) -> GatewayError:
    return GatewayError(400, code, message, param=param)
