"""A CSV file of request rates over time, such as a day exported from a dashboard."""

import csv
from collections.abc import Iterable
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from tokenyard_core.text_files import open_text
from tokenyard_lab.traces import cells
from tokenyard_lab.traces.cells import BadLine, Cell
from tokenyard_lab.traces.tables import COMMENT, check_width, letters, reading

_COLUMNS = "second", "requestspersecond"
_PREAMBLE_LINES, _MAX_ROWS, _MAX_LINE_CHARS = 50, 1_000_000, 4096
_SHORTEST_STEP_S = 1.0


class RateStep(NamedTuple):
    length_s: float
    rate_per_s: float


def read_rates(path: Path) -> list[RateStep] | None:
    """None if it is not such a file. A rate holds until the next row's time, and the last for as
    long as the one before."""
    with reading(path), path.open("rb") as file:
        text = open_text(file)
        lines = iter(lambda: text.readline(_MAX_LINE_CHARS).replace("\ufeff", ""), "")
        for number, line in enumerate(islice(lines, _PREAMBLE_LINES), 1):
            for delimiter in ",;\t|":
                if set(_COLUMNS) <= set(map(letters, line.split(delimiter))):
                    return _steps(chain([line], lines), number, delimiter)
    return None


def _steps(lines: Iterable[str], first_line: int, delimiter: str) -> list[RateStep]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    header, rates = list(map(letters, next(reader))), dict[float, float]()
    times: list[Cell] = []
    amounts: list[Cell] = []
    for values in reader:
        line, written = first_line + reader.line_num - 1, "".join(values).strip("\x1a \t")
        if not written or COMMENT.match(written) or list(map(letters, values)) == header:
            continue
        check_width(line, header, values)
        if reader.line_num > _MAX_ROWS:
            raise BadLine(line, f"more than {_MAX_ROWS:,} rates; keep fewer")
        row = dict(zip(header, values, strict=False))
        for column, name in zip((times, amounts), _COLUMNS, strict=True):
            column.append(Cell(line, row.get(name, "").strip()))
    cells.check_marks(times, ",.")
    cells.check_marks(amounts, ",")
    for time, amount in zip(times, amounts, strict=True):
        at_s, rate = cells.amount(time), cells.amount(amount)
        if rates.setdefault(at_s, rate) != rate:
            raise BadLine(time.line, f"two different rates for second {at_s:g}")
    times_s = sorted(rates)
    lengths_s = [later - earlier for earlier, later in pairwise(times_s)]
    if min(lengths_s, default=0) < _SHORTEST_STEP_S:
        raise BadLine(first_line, "give two rates or more, at least a second apart")
    lengths_s.append(lengths_s[-1])
    return [RateStep(length, rates[at_s]) for length, at_s in zip(lengths_s, times_s, strict=True)]
