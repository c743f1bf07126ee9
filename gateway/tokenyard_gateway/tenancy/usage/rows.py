"""Usage by day, tenant and model, and its CSV."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator

from msgspec import Struct, json

from tokenyard_gateway.tenancy.usage import ROWS_TYPE

Key = tuple[str, str, str]
"""The day in UTC as ISO 8601, the tenant and the model."""

_COLUMNS = "day tenant model requests prompt_tokens cached_tokens output_tokens estimated_cost"


class StoreError(Exception):
    """Rows cannot be read or written."""


class Used(Struct, array_like=True, gc=False):
    """The totals of one day, tenant and model, which grow as its requests end."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """A part of the prompt tokens."""
    output_tokens: int = 0
    cost: float | None = None
    """None unless some request ran on a pool with a price."""

    @property
    def progress(self) -> int:
        """Of two copies of one run's row, the newer has more."""
        return self.requests + self.prompt_tokens + self.output_tokens

    def add(self, other: "Used") -> None:
        self.requests += other.requests
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.output_tokens += other.output_tokens
        if other.cost is not None:
            self.cost = (self.cost or 0.0) + other.cost


Row = tuple[str, Key, Used]
"""Begins with the run of a gateway, or the batch, that counted it."""

as_lines = json.Encoder().encode_lines
from_lines = json.Decoder(Row).decode_lines


def newest(rows: Iterable[Row]) -> list[Row]:
    """One copy of each row."""
    by_age = sorted(rows, key=lambda row: row[2].progress)
    return list({row[:2]: row for row in by_age}.values())


def as_csv(rows: Iterable[tuple[Key, Used]]) -> str:
    """Rows with one key are summed."""
    sums: dict[Key, Used] = {}
    for key, used in rows:
        sums.setdefault(key, Used()).add(used)
    page = io.StringIO()
    writer = csv.writer(page)
    writer.writerow(_COLUMNS.split())
    for key in sorted(sums):
        used = sums[key]
        counts = used.requests, used.prompt_tokens, used.cached_tokens, used.output_tokens
        cost = "" if used.cost is None else f"{used.cost:.6f}"
        writer.writerow([*map(_inert, key), *(max(count, 0) for count in counts), cost])
    return page.getvalue()


def from_export(page: bytes, content_type: str, gateway: str) -> list[Row]:
    """CSV names no runs, so its rows count as one, named for the gateway. Raises ValueError."""
    if content_type == ROWS_TYPE:
        return from_lines(page)
    return [(gateway, key, used) for key, used in _from_csv(page.decode())]


def _from_csv(page: str) -> Iterator[tuple[Key, Used]]:
    for day, tenant, model, *counts, cost in list(csv.reader(io.StringIO(page)))[1:]:
        requests, prompt, cached, output = map(int, counts)
        used = Used(requests, prompt, cached, output, float(cost) if cost else None)
        yield (day, tenant, model), used


def _inert(text: str) -> str:
    """Some spreadsheets also start a cell after a semicolon, a tab or a line break."""
    out, may_start_cell = [], True
    for character in text:
        if may_start_cell and unicodedata.normalize("NFKC", character) in ("=", "+", "-", "@"):
            out.append("'")
        out.append(character if character.isprintable() else " ")
        is_blank = character in ' "' or not character.isprintable()
        may_start_cell = character in ",;" or (may_start_cell and is_blank)
    return "".join(out)
