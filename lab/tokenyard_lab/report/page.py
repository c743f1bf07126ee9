"""A report as one HTML page that loads nothing."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

import numpy as np

from tokenyard_lab.report.charts import Curve, share_chart
from tokenyard_lab.report.results import SLO, Outcome, Report, Run, Summary
from tokenyard_lab.report.tables import Table, answer, name, tables

_MOST_CURVES = 7
_CURVE_POINTS = 200
_TIME_SLICES = 40
_REQUESTS_PER_SLICE = 25

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1100px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1rem; margin: 1.6rem 0 .4rem }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #8884; text-align: right }
th + th, td + td { white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0; min-width: 7rem }
.charts { display: flex; flex-wrap: wrap; gap: 0 2rem }
figure { margin: 0; width: 520px; max-width: 100% }
figcaption span { display: inline-block; margin-right: 1rem; font-size: .85rem }
text { font-size: 12px; fill: currentColor }
.grid { stroke: #8884 } .limit { stroke: currentColor; stroke-dasharray: 3 3 }
.answer { font-size: 1.15rem; font-weight: 600 }
.best { background: #009e7322; font-weight: 600 }
td small { border: 1px solid; border-radius: .6rem; padding: 0 .4rem; white-space: nowrap }
.best small { color: #009e73 } .missed small { color: #d55e00 }
@media (max-width: 700px) {
  table, tbody { display: block }
  tr:first-child { display: none }
  tr + tr { display: grid; grid-template-columns: repeat(3, 1fr); border-bottom: 1px solid #8884 }
  td, td + td { border: 0; padding: .15rem .3rem; text-align: left; white-space: normal }
  td:first-child { grid-column: 1 / -1; padding: .4rem .3rem 0; font-weight: 600 }
  td + td::before { content: attr(data-column); display: block; font-size: .75rem; opacity: .7 }
}
"""


def html_page(report: Report) -> str:
    shown = _runs_to_plot(report)
    charts = list(_charts(report, shown))
    return page(
        report.heading, answer(report), report.notes, tables(report), charts, _backend_table(shown)
    )


def page(
    title: str,
    opening: str,
    notes: Sequence[str],
    shown: Iterable[Table],
    charts: Sequence[str],
    end: str = "",
) -> str:
    """`charts` and `end` are HTML."""
    heading = escape(title)
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{heading}</title><style>{_STYLE}</style></head><body><h1>{heading}</h1>",
            f'<p class="answer">{escape(opening)}</p>',
            *map(_table, shown),
            *(f"<p>{escape(note)}</p>" for note in notes),
            '<div class="charts">',
            *charts,
            "</div>",
            end,
            "</body></html>\n",
        ]
    )


def _runs_to_plot(report: Report) -> list[tuple[Run, Summary]]:
    """All if they are few, else each label's at its goodput."""
    if len(report.runs) <= _MOST_CURVES:
        return [pair for sweep in report.sweeps.values() for pair in sweep]
    return [report.best_run(label) or sweep[0] for label, sweep in report.sweeps.items()]


def _charts(report: Report, shown: Sequence[tuple[Run, Summary]]) -> Iterator[str]:
    slo = report.slo
    if report.has_sweep:
        by_rate = [
            Curve(label, [(one.offered_per_s or 0.0, one.attainment) for _, one in sweep])
            for label, sweep in report.sweeps.items()
        ]
        yield share_chart("In SLO, by load", "requests /s", by_rate, target_share=slo.attainment)
    over_time, ttft, tpot = [], [], []
    for run, summary in shown:
        answered = [one for one in run.outcomes if one.status == "ok"]
        lost = len(run.outcomes) - len(answered)
        label = name(run, summary)
        over_time.append(Curve(label, _attainment_over_time(run.outcomes, slo)))
        ttft.append(Curve(label, _distribution([one.ttft_s for one in answered], lost)))
        tpot.append(Curve(label, _distribution([one.tpot_s for one in answered], lost)))
    yield share_chart("In SLO, over the run", "seconds", over_time, target_share=slo.attainment)
    yield share_chart("Requests within a TTFT", "TTFT", ttft, latency_limit_s=slo.ttft_s)
    yield share_chart("Requests within a TPOT", "TPOT", tpot, latency_limit_s=slo.tpot_s)


def _attainment_over_time(outcomes: Sequence[Outcome], slo: SLO) -> list[tuple[float, float]]:
    points = sorted((one.arrival_s, float(one.meets(slo))) for one in outcomes)
    slices = min(max(len(points) // _REQUESTS_PER_SLICE, 1), _TIME_SLICES)
    return [tuple(part.mean(axis=0)) for part in np.array_split(points, slices) if len(part)]


def _distribution(values: Sequence[float | None], lost: int) -> list[tuple[float, float]]:
    """Requests that got no answer keep the curve below 100%."""
    known = [value for value in values if value is not None]
    if not known:
        return []
    shares = np.linspace(0, 1, _CURVE_POINTS)
    answered_share = len(known) / (len(known) + lost)
    return list(zip(np.quantile(known, shares), shares * answered_share, strict=True))


def _backend_table(shown: Sequence[tuple[Run, Summary]]) -> str:
    backends = sorted({backend for _, summary in shown for backend in summary.backends})
    rows = [[one, *(str(summary.backends.get(one, 0)) for _, summary in shown)] for one in backends]
    header = ["backend", *(name(run, summary) for run, summary in shown)]
    return _table(Table("Requests by backend", header, rows)) if rows else ""


def _table(table: Table) -> str:
    rows = [f"<tr>{''.join(f'<th>{escape(title)}</th>' for title in table.header)}</tr>"]
    for at, cells in enumerate(table.rows):
        mark = "best" if at == table.best else "missed" if at in table.missed else ""
        rows.append(_row(table.header, cells, mark))
    return f"<section><h2>{escape(table.caption)}</h2><table>{''.join(rows)}</table></section>"


def _row(header: Sequence[str], cells: Sequence[str], mark: str) -> str:
    """On a phone each row is a card, so each cell carries its column's title."""
    first = f"<td>{escape(cells[0])}{mark and f' <small>{mark}</small>'}</td>"
    others = (
        f'<td data-column="{escape(title)}">{escape(cell)}</td>'
        for title, cell in zip(header[1:], cells[1:], strict=True)
    )
    return f'<tr class="{mark}">{first}{"".join(others)}</tr>'
