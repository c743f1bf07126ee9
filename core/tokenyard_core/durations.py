"""Durations as Kubernetes writes them: `50ms`, `1.5s`, `1m30s`."""

import re

_MILLISECONDS = {"ms": 1, "s": 1_000, "m": 60_000, "h": 3_600_000}
_PART = r"([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)"

DURATION_PATTERN = rf"^(?:{_PART})+$"
MAX_DURATION_LENGTH = 32
DAY_S = 86_400


def parse_duration_s(text: str) -> float:
    """The seconds in `text`. Only zero may lack a unit: a bare 50 could be either ms or s."""
    if text == "0":
        return 0.0
    if len(text) > MAX_DURATION_LENGTH or not re.fullmatch(DURATION_PATTERN, text):
        raise ValueError(
            f"{text[:MAX_DURATION_LENGTH]!r} is not a duration: "
            "write a number and a unit (ms, s, m or h), such as 50ms, 1.5s or 1m30s"
        )
    return sum(float(n) * _MILLISECONDS[unit] for n, unit in re.findall(_PART, text)) / 1_000
