"""When requests arrive, apart from what they ask. A trace's requests can be given other times.

Times come from a named pattern, a file of rates, or another trace. The first two are steps of
constant rate, within which arrivals are Poisson. A file repeats until the duration is filled.
"""

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, cycle
from pathlib import Path
from random import Random
from typing import NamedTuple

from tokenyard_core.durations import DAY_S
from tokenyard_lab.traces.files import read_file
from tokenyard_lab.traces.rate_files import RateStep, read_rates
from tokenyard_lab.traces.trace import Trace, TraceError, check_rate

MAX_ARRIVALS = 2_000_000
MAX_DURATION_S = 7 * DAY_S

_RATES_FORMAT = "a CSV header with second and requests_per_second"
_HOUR_S = 3600.0
_OFFICE_HOURS = (0.5, 0.9, 1.0, 0.9, 0.6, 0.8, 1.0, 0.9, 0.6, 0.2, *[0.0] * 14)


def _steady(_: Random) -> Iterator[RateStep]:
    return cycle([RateStep(_HOUR_S, 1.0)])


def _bursts(source: Random) -> Iterator[RateStep]:
    while True:
        yield RateStep(source.uniform(60, 120), source.uniform(2, 10))
        yield RateStep(source.expovariate(1 / 180), 0.0)


def _spikes(source: Random) -> Iterator[RateStep]:
    while True:
        yield RateStep(source.expovariate(1 / 600), 1.0)
        yield RateStep(source.uniform(20, 40), source.uniform(3, 8))


def _waves(source: Random) -> Iterator[RateStep]:
    """The rate's logarithm wanders, and forgets where it was in about ten minutes."""
    kept, level = math.exp(-20 / 600), 0.0
    while True:
        yield RateStep(20.0, math.exp(0.6 * level))
        level = kept * level + math.sqrt(1 - kept**2) * source.gauss()


def _clumps(source: Random) -> Iterator[RateStep]:
    while True:
        yield RateStep(5.0, source.gammavariate(0.3, 1 / 0.3))


def _office(_: Random) -> Iterator[RateStep]:
    return cycle([RateStep(_HOUR_S, rate) for rate in _OFFICE_HOURS])


class _Pattern(NamedTuple):
    steps: Callable[[Random], Iterator[RateStep]]
    usual_duration_s: float = 3 * _HOUR_S


PATTERNS = {
    "steady": _Pattern(_steady),
    "bursts": _Pattern(_bursts),
    "spikes": _Pattern(_spikes),
    "waves": _Pattern(_waves),
    "clumps": _Pattern(_clumps),
    "office": _Pattern(_office, 48 * _HOUR_S),
}


def arrival_times(
    source: str | Path,
    duration_s: float | None = None,
    rate_per_s: float | None = None,
    seed: int = 0,
) -> list[float]:
    """In order. `rate_per_s` is the mean to scale to: time is never stretched."""
    random = Random(f"arrivals {seed}")
    if source in PATTERNS or _read_rates(source):
        return _poisson_times(rate_steps(source, duration_s, rate_per_s, seed), random)
    trace = read_file(Path(source).expanduser(), other_format=_RATES_FORMAT)
    if not trace.duration_s:
        raise TraceError(f"{source}: all its requests arrive at once, so it has no rate")
    period_s = trace.duration_s + 1 / trace.rate_per_s
    duration_s = _checked_s(duration_s or period_s)
    mean_per_s = len(trace.requests) / period_s
    copies, times_s = _scale(duration_s, mean_per_s, rate_per_s), []
    for lap in range(math.ceil(duration_s / period_s)):
        for request in trace.requests:
            at_s = lap * period_s + request.arrival_s
            times_s += [
                at_s + random.random() * bool(copy) for copy in range(int(copies + random.random()))
            ]
    return sorted(at_s for at_s in times_s if at_s < duration_s)


def rate_steps(
    source: str | Path, duration_s: float | None, rate_per_s: float | None, seed: int
) -> list[RateStep]:
    """Of a pattern or a file of rates."""
    if isinstance(source, str) and source in PATTERNS:
        pattern = PATTERNS[source]
        endless, usual_s = pattern.steps(Random(f"{source} {seed}")), pattern.usual_duration_s
    else:
        given = _read_rates(source)
        if given is None:
            raise TraceError(f"{source}: it has no columns named second and requests_per_second")
        endless, usual_s = cycle(given), sum(step.length_s for step in given)
    duration_s = left_s = _checked_s(duration_s or usual_s)
    steps = []
    while left_s > 0:
        step = next(endless)
        steps.append(step._replace(length_s=min(step.length_s, left_s)))
        left_s -= step.length_s
    mean_per_s = sum(length_s * rate for length_s, rate in steps) / duration_s
    if not mean_per_s:
        raise TraceError(f"{source}: every rate is zero, so no request arrives")
    scale = _scale(duration_s, mean_per_s, rate_per_s)
    return [RateStep(length_s, rate * scale) for length_s, rate in steps]


def _read_rates(source: str | Path) -> list[RateStep] | None:
    path = Path(source).expanduser()
    if not path.exists():
        close = difflib.get_close_matches(str(source), PATTERNS, n=1)
        advice = f"did you mean {close[0]}?" if close else f"patterns: {', '.join(PATTERNS)}"
        raise TraceError(f"{source}: no such file or pattern of arrivals; {advice}")
    return read_rates(path)


def _poisson_times(steps: Iterable[RateStep], random: Random) -> list[float]:
    times_s, start_s = [], 0.0
    for length_s, rate in steps:
        at_s = 0.0
        while rate and (at_s := at_s + random.expovariate(rate)) < length_s:
            times_s.append(start_s + at_s)
        start_s += length_s
    return times_s


def retimed(trace: Trace, times_s: Sequence[float]) -> Trace:
    """Its requests in their order, at these times. When they run out they start again, as
    strangers that share no prefix or session with the last lap."""
    laps = ((lap, request) for lap in count() for request in trace.requests)
    requests = (
        request._replace(
            arrival_s=at_s,
            hash_ids=tuple(hash((it, lap)) for it in request.hash_ids) if lap else request.hash_ids,
            session=request.session and f"{request.session} {lap}",
            pause_s=None,
        )
        for at_s, (lap, request) in zip(times_s, laps, strict=False)
    )
    return Trace.of(trace.name, requests, trace.block_tokens)


def _checked_s(duration_s: float) -> float:
    if not 0 < duration_s <= MAX_DURATION_S:
        raise TraceError("arrivals must last between a moment and a week")
    return duration_s


def _scale(duration_s: float, mean_per_s: float, wanted_per_s: float | None) -> float:
    rate_per_s = mean_per_s if wanted_per_s is None else wanted_per_s
    check_rate(rate_per_s)
    if (requests := duration_s * rate_per_s) > MAX_ARRIVALS:
        raise TraceError(
            f"that is {requests:,.0f} requests, and the limit is {MAX_ARRIVALS:,}: "
            "lower --rate or --duration"
        )
    return rate_per_s / mean_per_s
