"""What files of requests and files of rates have in common."""

import csv
import functools
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tokenyard_lab.traces.cells import BadLine
from tokenyard_lab.traces.trace import TraceError

# A spreadsheet's #N/A or ##### is a lost value, not a comment.
COMMENT = re.compile(r"#(?!###|[A-Z]+[/!?])|```")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever is wrong with the file becomes a `TraceError` that names it."""
    try:
        yield
    except BadLine as error:
        raise TraceError(f"{path}, line {error.line}: {error}") from None
    except (OSError, EOFError, zlib.error, UnicodeError, csv.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise TraceError(f"{path}: cannot read it: {reason}") from None


def check_width(line: int, header: Sequence[str], values: Sequence[str]) -> None:
    if any(value.strip() for value in values[len(header) :]):
        raise BadLine(line, f"{len(values)} values under {len(header)} column names")


@functools.lru_cache(256)
def letters(name: str) -> str:
    """A column's name as it is compared: in lower case, with everything but letters dropped."""
    return re.sub(r"[^a-z]", "", name.lower())
