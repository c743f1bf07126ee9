"""Line charts as inline SVG, so that a report is one file with no script."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from tokenyard_lab.report.tables import duration

_WIDTH, _HEIGHT = 520, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 496, 16, 236
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_DASHES = ("none", "7 3", "2 3")
_SEE_THROUGH = "4 6"
"""For a curve that would hide an earlier one."""
_MOST_MARKERS = 16


class Curve(NamedTuple):
    name: str
    points: Sequence[tuple[float, float]]


class _Axis(NamedTuple):
    ticks: Sequence[float]
    logarithmic: bool

    def place(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return _LEFT + (_RIGHT - _LEFT) * (scale(max(value, self.ticks[0])) - low) / (high - low)


def share_chart(
    title: str,
    x_label: str,
    series: Sequence[Curve],
    *,
    latency_limit_s: float | None = None,
    target_share: float | None = None,
) -> str:
    """Of shares from 0 to 1. With `latency_limit_s`, x is a time on a logarithmic axis."""
    xs = [x for one in series for x, _ in one.points]
    if not xs:
        return ""
    axis = _log_axis([*xs, latency_limit_s]) if latency_limit_s else _linear_axis(max(xs))
    marks = list(_grid(axis, x_label, {share: f"{share:.0%}" for share in (0, 0.25, 0.5, 0.75, 1)}))
    if latency_limit_s:
        x = axis.place(latency_limit_s)
        marks += [_line(x, _TOP, x, _BOTTOM, "limit"), _text(x, _TOP - 5, "SLO", "middle")]
    if target_share:
        marks += [_line(_LEFT, _y(target_share), _RIGHT, _y(target_share), "limit")]
    return _figure(title, axis, marks, series)


def amount_chart(title: str, x_label: str, series: Sequence[Curve]) -> str:
    """Of any amounts, on an axis from zero."""
    points = [point for one in series for point in one.points]
    if not points:
        return ""
    axis, ticks = (
        _linear_axis(max(x for x, _ in points)),
        _linear_axis(max(y for _, y in points)).ticks,
    )
    marks = list(_grid(axis, x_label, {tick / ticks[-1]: f"{tick:g}" for tick in ticks}))
    scaled = [Curve(one.name, [(x, y / ticks[-1]) for x, y in one.points]) for one in series]
    return _figure(title, axis, marks, scaled)


def _figure(title: str, axis: _Axis, marks: list[str], series: Sequence[Curve]) -> str:
    legend = []
    drawn: set[tuple[float, float]] = set()
    for index, one in enumerate(series):
        colour = _COLOURS[index % len(_COLOURS)]
        dashes = _DASHES[index // len(_COLOURS) % len(_DASHES)]
        if len(series) <= len(_COLOURS) and len(drawn.intersection(one.points)) > 1:
            dashes = _SEE_THROUGH
        drawn.update(one.points)
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        placed = [(axis.place(x), _y(share)) for x, share in one.points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in placed)
        marks.append(f'<polyline points="{path}" {stroke}/>')
        if len(placed) <= _MOST_MARKERS:
            marks += [
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in placed
            ]
        sample = f'<svg width="22" height="8"><path d="M0 4H22" {stroke}/></svg>'
        legend.append(f"<span>{sample} {escape(one.name)}</span>")
    return (
        f"<figure><h2>{escape(title)}</h2>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(marks)}</svg><figcaption>{' '.join(legend)}</figcaption></figure>"
    )


def _linear_axis(highest: float) -> _Axis:
    highest = highest or 1.0
    unit = 10 ** math.floor(math.log10(highest / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= highest)
    return _Axis([step * index for index in range(math.ceil(highest / step) + 1)], False)


def _log_axis(values_s: Sequence[float]) -> _Axis:
    low = math.floor(math.log10(max(min(values_s), 1e-4)))
    high = max(math.ceil(math.log10(max(values_s))), low + 1)
    return _Axis([10.0**power for power in range(low, high + 1)], True)


def _grid(axis: _Axis, x_label: str, y_labels: Mapping[float, str]) -> Iterator[str]:
    for share, label in y_labels.items():
        yield _line(_LEFT, _y(share), _RIGHT, _y(share), "grid")
        yield _text(_LEFT - 6, _y(share) + 4, label, "end")
    for tick in axis.ticks:
        x = axis.place(tick)
        yield _line(x, _TOP, x, _BOTTOM, "grid")
        yield _text(x, _BOTTOM + 16, duration(tick) if axis.logarithmic else f"{tick:g}", "middle")
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, x_label, "middle")


def _y(share: float) -> float:
    return _BOTTOM - (_BOTTOM - _TOP) * share


def _line(x1: float, y1: float, x2: float, y2: float, kind: str) -> str:
    return f'<path class="{kind}" d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
