"""Reading JSON in bounded memory. Decoded, a value can take twenty times the size of its text.

So a value over `LARGE_BYTES` stays a `Raw`, a view of the body, and is opened a level at a time.
"""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

from tokenyard_gateway.errors import GatewayError, bad_request

Fields = dict[str, Any]
"""A JSON object, decoded."""

LARGE_BYTES = 2**20
MAX_DEPTH = 128
MAX_OPENED_DEPTH = 12
"""Opening a level reads all that is inside it. No API puts anything this deep."""
MAX_MARKS = 2_000_000
"""Brackets, braces, commas and quotes outside strings: a bound on what decoding can allocate."""

_SLICE_BYTES = 2**16
_LONGEST_ESCAPE = len(r"\ud83d\ude42")
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NUMBERS = re.compile(rb"\[[\d\s,]*\]")
_COMMA = re.compile(rb",")
_decode = msgspec.json.Decoder().decode
_decode_level = msgspec.json.Decoder(list[Raw] | dict[str, Raw]).decode


def decoded(raw: Raw) -> Any:
    try:
        return _decode(raw)
    except ValueError:
        return decoded_leniently(bytes(raw))


def decoded_leniently(text: bytes) -> Any:
    """Engines parse with Python's `json`, which also takes a BOM, NaN and half a surrogate pair."""
    try:
        # Not UTF-16, which `json` would take as bytes but `count_marks` cannot measure.
        return json.loads(text.decode("utf-8-sig", "surrogatepass"))
    except (ValueError, RecursionError) as error:
        raise bad_request(f"The request body is not valid JSON: {error}.") from None


def opened(raw: Raw) -> Any:
    """A small value whole. Of a large one, its items as `Raw`s, or the start of its text."""
    if len(raw) <= LARGE_BYTES:
        return decoded(raw)
    if is_text(raw):
        return next(text_slices(raw))
    if is_numbers(raw):
        return next(number_slices(raw))
    try:
        return _decode_level(raw)
    except ValueError as error:
        raise bad_request(f"A value in the request body cannot be read: {error}.") from None


def plain(value: Any) -> Any:
    return opened(value) if type(value) is Raw else value


def opened_if_small(value: Any) -> Any:
    return decoded(value) if type(value) is Raw and len(value) <= LARGE_BYTES else value


def is_text(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord('"')


def is_numbers(raw: Raw) -> bool:
    return _NUMBERS.fullmatch(memoryview(raw)) is not None


def text_slices(raw: Raw) -> Iterator[str]:
    inside, start = memoryview(raw)[1:-1], 0
    while start < len(inside):
        end = start + _SLICE_BYTES
        # A cut inside an escape or a character does not decode, but one just after it does.
        for cut in range(end, end + _LONGEST_ESCAPE):
            try:
                text = _decode(b'"%b"' % bytes(inside[start:cut]))
                break
            except ValueError:
                continue
        else:
            text = str(inside[start:cut], "utf-8", "replace")
        yield text
        start = cut


def number_slices(raw: Raw) -> Iterator[list[int]]:
    """Of a list that `is_numbers`."""
    inside, start = memoryview(raw)[1:-1], 0
    while start < len(inside):
        comma = _COMMA.search(inside, start + _SLICE_BYTES)
        end = comma.start() if comma else len(inside)
        if end - start > LARGE_BYTES:
            raise bad_request("A list of numbers has an item that is over 1 MiB long.")
        yield decoded(Raw(b"[%b]" % bytes(inside[start:end])))
        start = end + 1


def count_marks(raw: bytes) -> int:
    """Refuses a body that is too deep or too finely divided, before a parser allocates for it."""
    view = memoryview(raw)
    count = depth = 0
    in_string, escape = False, b""
    for start in range(0, len(view), _SLICE_BYTES):
        text = (escape + view[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.replace(b'\\"', b"").translate(None, _NOT_MARKS).split(b'"')
        marks = b"".join(pieces[in_string::2])
        in_string ^= len(pieces) % 2 == 0
        count += len(pieces) - 1 + len(marks)
        changes = map(_DEPTH_CHANGE.__getitem__, marks.replace(b",", b""))
        depths = list(accumulate(changes, initial=depth))
        depth = depths[-1]
        if count > MAX_MARKS:
            message = f"The request body has over {MAX_MARKS:,} brackets, commas and quotes."
            raise GatewayError(413, "too_many_values", f"{message} Split it.")
        if max(depths) > MAX_DEPTH:
            raise bad_request(f"The request body is nested more than {MAX_DEPTH} levels deep.")
    return count
