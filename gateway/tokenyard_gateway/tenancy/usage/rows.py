"""Usage by day, tenant and model, as it is stored and exchanged."""

from collections.abc import Iterable

from msgspec import Struct, json

Key = tuple[str, str, str]
"""The day in UTC as ISO 8601, the tenant and the model."""

BILL, IDLE = "(bill)", "(idle)"
"""In place of a tenant: of the rows that `bill` keeps, and of what the export makes of them."""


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


def tagged(run: str, tag: str) -> str:
    """A run's rows are kept apart by a tag, which is the name of an API key."""
    return f"{run} {tag}" if tag else run
