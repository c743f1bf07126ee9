"""Times, counts and ids, however a person or a spreadsheet wrote them."""

import math
import re
import warnings
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser as dates

MAX_TOKENS = 10_000_000

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_GROUPED = re.compile(r"\d{1,3}(?:([,.' \u2019\u00a0\u202f\ufffd])\d{3})(?:\1\d{3})*")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})\b,?")
_SPREADSHEET_DAYS = (36_526, 54_789)  # 2000 to 2050
_EPOCH_UNITS_S = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3), (1e9, 1.0))
_TIME_ADVICE = "write it as 2023-11-16 18:15:46.680"


class BadLine(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Cell(NamedTuple):
    line: int
    text: str

    def error(self, problem: str) -> BadLine:
        return BadLine(self.line, f"{self.text[:40]!r} {problem}")


def token_count(cell: Cell) -> int:
    """Zero is read as one: an engine reads and writes at least one token for any request."""
    if re.fullmatch(r"\d{1,3}\.000", cell.text):
        raise cell.error("could be units or thousands; write it without the point")
    count = _number(cell.text, grouped=True)
    if count is None or not (0 <= count <= MAX_TOKENS and count.is_integer()):
        raise cell.error(f"is not a number of tokens (a whole number up to {MAX_TOKENS})")
    return max(int(count), 1)


def amount(cell: Cell) -> float:
    number = _number(cell.text, grouped=False)
    if number is None or not 0 <= number < math.inf:
        raise cell.error("is not a number of zero or more")
    return number


def check_marks(column: Sequence[Cell], marks: str) -> None:
    """Refuses a column in which every number with one of these marks could be in thousands."""
    for mark in marks:
        marked = [cell for cell in column if mark in cell.text]
        if marked and all(_THOUSANDS.fullmatch(cell.text) for cell in marked):
            text = marked[0].text
            readings = f"{text.replace(mark, '')} or {text.replace(mark, '.')}0"
            raise marked[0].error(f"could be thousands or a fraction; write {readings}")


def block_ids(line: int, value: object) -> list[int]:
    if isinstance(value, list) and all(type(item) is int for item in value):
        return value
    text = "" if value is None else str(value)
    words = re.findall(r"[^\s,;|\[\]'\"]+", text)
    if not all(re.fullmatch(r"-?\d{1,40}(\.0)?", word) for word in words):
        raise Cell(line, text).error("is not a list of whole numbers, as hash_ids must be")
    return [int(word.removesuffix(".0")) for word in words]


def times_s(column: Sequence[Cell], number_unit_s: float) -> list[float]:
    """Seconds from any origin. A column is read in one way throughout."""
    if not column:
        return []
    if sum(":" in cell.text or "T" in cell.text for cell in column) < len(column) / 2:
        return _numeric_times_s(column, number_unit_s)
    readings, errors = [], []
    for day_first in (False, True):
        try:
            moments = [_moment(cell, day_first) for cell in column]
        except BadLine as error:
            errors.append(error)
        else:
            readings.append([(moment - moments[0]).total_seconds() for moment in moments])
    if not readings:
        raise max(errors, key=lambda error: error.line)
    for cell, one_way, other_way in zip(column, readings[0], readings[-1], strict=True):
        if one_way != other_way:
            raise cell.error(f"could have the day or the month first; {_TIME_ADVICE}")
    return readings[0]


def _numeric_times_s(column: Sequence[Cell], unit_s: float) -> list[float]:
    # In a time, 1.234 is a fraction unless something else in the column proves otherwise.
    grouped = any(_number(cell.text, grouped=False) is None for cell in column)
    if not grouped:
        check_marks(column, ",")
    numbers = []
    for cell in column:
        if (number := _number(cell.text, grouped)) is None or not math.isfinite(number):
            raise cell.error(f"is not a time: give a number, or {_TIME_ADVICE}")
        numbers.append(number)
    first = min(numbers)
    if unit_s == 1 and _SPREADSHEET_DAYS[0] < first and max(numbers) < _SPREADSHEET_DAYS[1]:
        raise column[0].error(f"could be seconds or a spreadsheet's days; {_TIME_ADVICE}")
    unit_s = next((unit for least, unit in _EPOCH_UNITS_S if first >= least), unit_s)
    return [(number - first) * unit_s for number in numbers]


def _number(text: str, grouped: bool) -> float | None:
    if grouped and (match := _GROUPED.fullmatch(text)):
        return float(text.replace(match[1], ""))
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _moment(cell: Cell, day_first: bool) -> datetime:
    text = cell.text[:100]
    if not re.search(r"\d", text):
        raise cell.error("is not a date and a time; if the line is a total or a note, remove it")
    if not re.search(r"\d:\d\d:\d\d|\d[T ]\d{6}", text):
        raise cell.error(f"is not a date and a time with seconds; {_TIME_ADVICE}")
    if match := _DAY_AND_MONTH.match(text):
        first, second, year = match.groups()
        day, month = (first, second) if day_first else (second, first)
        text = f"{('20' + year)[-4:]}-{month:0>2}-{day:0>2}{text[match.end() :]}"
    try:
        moment = _parse(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise cell.error(f"is not a date and a time; {_TIME_ADVICE}") from None


def _parse(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if iso_date := re.match(r"\d{4}-\d\d-\d\d", text):
            datetime.fromisoformat(iso_date[0])  # dateutil would swap a 13th month with the day
    with warnings.catch_warnings():
        # A zone's name that dateutil does not know shifts every row alike.
        warnings.simplefilter("ignore", dates.UnknownTimezoneWarning)
        return dates.parse(text)
