"""Trace files, as people save them: Mooncake and Qwen-Bailian (JSON), Azure and BurstGPT (CSV).

The format is told from the content, never from the file's name. Whatever can be read in only one
way is read; anything else is refused with its line.
"""

import contextlib
import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple, TextIO

from tokenyard_core.text_files import open_text
from tokenyard_lab.traces import cells
from tokenyard_lab.traces.cells import BadLine, Cell
from tokenyard_lab.traces.tables import COMMENT, check_width, letters, reading
from tokenyard_lab.traces.trace import Trace, TraceError, TraceRequest

MAX_FILE_BYTES = 512 * 2**20
LOOK_AHEAD_ROWS = 1000
"""Read beyond the requests that were asked for, to see whether the file is in order of time."""

_PREAMBLE_LINES = 50
_PIECE_CHARS = 2**20
_MAX_RECORD_CHARS = 16 * 2**20
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]\x1a]|(?:#|//|```).*)*+")
_MOONCAKE_BLOCK_TOKENS = 512
_BLOCK_SIZES = (_MOONCAKE_BLOCK_TOKENS, 256, 128, 64, 32, 16, 1024)

_FIELDS = {
    "timestamp": "time",
    "contexttokens": "prompt",
    "inputlength": "prompt",
    "requesttokens": "prompt",
    "responsetokens": "output",
    "generatedtokens": "output",
    "outputlength": "output",
    "hashids": "blocks",
}
_REQUIRED = {"time": "time", "prompt": "prompt length", "output": "output length"}
_FORMATS = (
    "a CSV header with TIMESTAMP, ContextTokens and GeneratedTokens (or Request tokens and "
    "Response tokens), "
    "or JSON lines with timestamp, input_length and output_length"
)


class _Row(NamedTuple):
    line: int
    fields: dict[str, object]
    time_unit_s: float
    """Of a time that is a bare number."""

    def cell(self, field: str) -> Cell:
        value = self.fields.get(field)
        return Cell(self.line, "" if value is None else str(value).strip())


class _Requests:
    """What is kept of the rows read so far, while one file is read. Times are read by column."""

    def __init__(self) -> None:
        self.times: list[Cell] = []
        self._untimed: list[tuple[int, int, tuple[int, ...]]] = []
        self._unit_s = 1.0
        self._block_sizes: Sequence[int] = _BLOCK_SIZES

    def add(self, rows: Iterable[_Row]) -> None:
        for row in rows:
            prompt, output = (cells.token_count(row.cell(it)) for it in ("prompt", "output"))
            ids = cells.block_ids(row.line, row.fields.get("blocks"))
            self._narrow_block_sizes(row, prompt, len(ids))
            if not self.times:
                self._unit_s = row.time_unit_s
            self.times.append(row.cell("time"))
            self._untimed.append((prompt, output, _chained(ids)))

    def are_enough(self, wanted: int) -> bool:
        """They are in order of time, and reach past every request that ties with the last one."""
        with contextlib.suppress(BadLine):  # Later rows may show how the column is to be read.
            times_s = cells.times_s(self.times, self._unit_s)
            is_sorted = all(earlier <= later for earlier, later in pairwise(times_s))
            return is_sorted and len(times_s) > wanted and times_s[wanted - 1] < times_s[-1]
        return False

    def trace(self, name: str) -> Trace:
        block_tokens = self._block_sizes[0]
        times_s = cells.times_s(self.times, self._unit_s)
        requests = (
            TraceRequest(arrival_s, prompt, output, ids[: prompt // block_tokens])
            for arrival_s, (prompt, output, ids) in zip(times_s, self._untimed, strict=True)
        )
        return Trace.of(name, requests, block_tokens)

    def _narrow_block_sizes(self, row: _Row, prompt: int, ids: int) -> None:
        """Files do not state their block size, but only one gives each row its count of ids."""
        sizes = self._block_sizes
        self._block_sizes = [size for size in sizes if not ids or abs(ids - prompt / size) < 1]
        if not self._block_sizes:
            problem = f"{ids} hash_ids do not cover {prompt} tokens in blocks of {sizes[0]}"
            raise BadLine(row.line, problem)


def read_file(path: Path, wanted: int | None = None, other_format: str = "") -> Trace:
    """At least the first `wanted` requests. A file that is in order of time is read no further.

    `other_format` is one more that the caller reads, for the message if the file has none of them.
    """
    formats = f"{other_format}, {_FORMATS}" if other_format else _FORMATS
    with reading(path):
        with path.open("rb") as file:
            if file.peek(4).startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
                advice = "save the trace as plain CSV"
                raise TraceError(f"{path}: a spreadsheet or an archive; {advice}")
            rows, requests = _rows(_lines(open_text(file), path), formats), _Requests()
            if wanted:
                requests.add(islice(rows, wanted + LOOK_AHEAD_ROWS))
            if not (wanted and requests.are_enough(wanted)):
                requests.add(rows)
        return requests.trace(path.name)


def _lines(stream: TextIO, path: Path) -> Iterator[str]:
    """A very long one, such as a whole JSON list, comes in pieces."""
    total = 0
    while line := stream.readline(_PIECE_CHARS):
        if (total := total + len(line)) > MAX_FILE_BYTES:
            advice = "take its start with --requests, or keep only a part of it"
            raise TraceError(f"{path}: larger than {MAX_FILE_BYTES >> 20} MiB; {advice}")
        # Files that were joined together have a byte order mark in the middle.
        yield line.replace("\ufeff", "")


def _rows(lines: Iterator[str], formats: str) -> Iterator[_Row]:
    preamble = []
    for number, line in enumerate(islice(lines, _PREAMBLE_LINES), 1):
        if re.match(r"\s*(\{|\[\s*(\{|$))", line):
            return _json_rows(chain([line], lines), number)
        for delimiter in ",;\t|":
            if set(_REQUIRED) <= set(map(_field, line.split(delimiter))):
                return _csv_rows(chain([line], lines), number, delimiter)
        preamble.append(line.rstrip("\n"))
    for number, line in enumerate(preamble, 1):
        absent = _REQUIRED.keys() - set(map(_field, re.split(r"[,;\t|]", line)))
        if len(absent) == 1:
            meaning = _REQUIRED[absent.pop()]
            raise BadLine(number, f"no column holds the {meaning}; expected {formats}")
    for number, line in enumerate(chain(preamble, lines), 1):
        if line.strip():
            raise BadLine(number, f"expected {formats}; found {line[:80]!r}")
    return iter(())


def _json_rows(lines: Iterator[str], line: int) -> Iterator[_Row]:
    """Objects one after another, however they are spread over lines or wrapped in a list."""
    decoder, text, at = json.JSONDecoder(), "", 0
    while gap := _BETWEEN_RECORDS.match(text, at):
        line += gap[0].count("\n")
        at = gap.end()
        try:
            record, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            # The object may go on in the lines that follow.
            text, at = text[at:], 0
            if len(text) < _MAX_RECORD_CHARS and (more := _take(lines, len(text))):
                text += more
                continue
            if not text:
                return
            reason = getattr(error, "msg", "too large or too deep")
            raise BadLine(line, f"not valid JSON ({reason}); mend or remove the line") from None
        if not isinstance(record, dict):
            raise BadLine(line, f"expected a JSON object; found {str(record)[:40]!r}")
        yield _row(line, record.items())
        line += text.count("\n", at, end)
        at = end


def _take(lines: Iterator[str], least_chars: int) -> str:
    taken, count = [], 0
    while count < max(least_chars, 2**16) and (line := next(lines, None)) is not None:
        taken.append(line)
        count += len(line)
    return "".join(taken)


def _csv_rows(lines: Iterable[str], first_line: int, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = next(reader)
        for values in reader:
            line = first_line + reader.line_num - 1
            written = "".join(values).strip("\x1a \t")
            if not written or COMMENT.match(written) or values == header:
                continue
            check_width(line, header, values)
            yield _row(line, zip(header, values, strict=False))
    except csv.Error as error:
        raise BadLine(first_line + reader.line_num - 1, f"not valid CSV ({error})") from None


def _row(line: int, pairs: Iterable[tuple[str, object]]) -> _Row:
    pairs = list(pairs)
    names = {letters(name) for name, _ in pairs}
    # Qwen-Bailian has Mooncake's names and a chat_id, but counts in seconds.
    row = _Row(line, {}, 0.001 if "inputlength" in names and "chatid" not in names else 1.0)
    for name, value in pairs:
        if field := _field(name):
            if field in row.fields and row.fields[field] != value:
                raise BadLine(line, f"two different values for {name.strip()}")
            row.fields[field] = value
    for field, meaning in _REQUIRED.items():
        if not row.cell(field).text:
            raise BadLine(line, f"it has no {meaning}; fill it in or remove the line")
    return row


def _field(name: str) -> str | None:
    return _FIELDS.get(letters(name))


def _chained(ids: Sequence[int]) -> tuple[int, ...]:
    """Ids that stand for a whole prefix, even if the file's stand only for one block's content."""
    parent = 0
    return tuple(parent := hash((parent, block)) & (2**63 - 1) for block in ids)
