"""What the tail of an engine's log says about a start that is slow or has failed."""

import re
from dataclasses import dataclass
from typing import Literal

MAX_ERROR_LENGTH = 500

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")

Phase = Literal["loading"]


@dataclass(frozen=True, slots=True)
class LogReading:
    phase: Phase | None = None
    """What the engine last said that it was doing."""
    out_of_memory: bool = False
    error: str | None = None
    """The line that best explains an exit: failing any error, the last one."""
    compile_s: float | None = None
    """What it says that compiling kernels and capturing graphs took."""


@dataclass(frozen=True, slots=True)
class LogPatterns:
    """Regular expressions, searched for in each line. The default matches nothing."""

    prefix: str = "$^"
    """Process names, levels and times, which are cut before the others are tried."""
    loading: str = "$^"
    compiled: str = "$^"
    """Its one group is the seconds."""
    out_of_memory: str = "$^"
    error: str = "$^"
    aftermath: str = "$^"
    """Errors that only report an earlier one, and so would hide the cause."""


def read_log(tail: str, patterns: LogPatterns) -> LogReading:
    phase: Phase | None = None
    out_of_memory = cause = aftermath = last = compile_s = None
    for raw_line in _COLOUR.sub("", tail).splitlines():
        line = re.sub(patterns.prefix, "", raw_line[: 2 * MAX_ERROR_LENGTH], count=1)
        line = line.strip().rstrip(" │")  # An error may be drawn in a box.
        if not line:
            continue
        last = line
        if compiled := re.search(patterns.compiled, line):
            compile_s = float(compiled[1])
        if re.search(patterns.out_of_memory, line):
            out_of_memory = line
        elif re.search(patterns.aftermath, line):
            aftermath = line
        elif re.search(patterns.error, line):
            cause = line
        elif re.search(patterns.loading, line):
            phase = "loading"
    error = out_of_memory or cause or aftermath or last
    return LogReading(
        phase, out_of_memory is not None, error and error[:MAX_ERROR_LENGTH], compile_s
    )
