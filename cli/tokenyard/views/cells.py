"""Tables and figures for a terminal. Names are shown as text, never as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenyard_core.printable import printable
from tokenyard_core.wire.overview.health import floored_percent

_WIDTH_WHEN_PIPED = 200


def console() -> Console:
    made = Console()
    made.width = made.width if made.is_terminal else _WIDTH_WHEN_PIPED
    return made


def table(head: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, title in enumerate(head):
        made.add_column(title, justify="right" if position else "left", overflow="fold")
    for row in rows:
        made.add_row(*(text(cell) if isinstance(cell, str) else cell for cell in row))
    return made


def text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def rate(value: float) -> str:
    return f"{value:,.{2 if 0 < value < 0.1 else int(value < 100)}f}"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{floored_percent(share):.1f}%" if 0.9 < share < 1 else f"{share:.0%}"


def money(amount: float | None) -> str:
    return "-" if amount is None else f"{amount:,.2f}"
