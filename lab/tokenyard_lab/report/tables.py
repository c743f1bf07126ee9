"""A report's figures as cells of text, the same in a terminal and on a page."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tokenyard_lab.report.results import MOST_REFUSED, PROMPT_LENGTHS, Report, Run, Summary

_COMMONEST_ERRORS = 5


class Table(NamedTuple):
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    """The first cell of each is a name; the others are figures."""
    best: int | None = None
    """The row to mark, of those that meet the target."""
    missed: Collection[int] = ()
    """The rows that do not."""


def answer(report: Report) -> str:
    """The sentence that a report opens with."""
    target = f"{report.slo.attainment * 100:g}% in SLO with at most {MOST_REFUSED:.0%} refused"
    pairs = [pair for sweep in report.sweeps.values() for pair in sweep]
    if not pairs:
        return "No request was sent."
    run, summary = max(pairs, key=lambda pair: _merit(report, pair[1]))
    reached = f"{name(run, summary)} had {summary.attainment:.1%} in SLO"
    reached += f" and {summary.refused_share:.1%} refused" if summary.refused_share else ""
    if len(pairs) == 1:
        verdict = "met" if summary.attains(report.slo) else "missed"
        return f"The target of {target} was {verdict}: {reached}."
    if not summary.attains(report.slo):
        return f"Every run missed the target of {target}. The nearest: {reached}."
    return f"The best run that met the target of {target}: {reached}."


def _merit(report: Report, summary: Summary) -> tuple[bool, float, float]:
    """In a sweep, the highest rate that attains the target."""
    attains = summary.attains(report.slo)
    rate = summary.offered_per_s if attains and report.has_sweep else None
    return attains, float(f"{rate or 0:.3g}"), summary.attainment


def _marks(report: Report, summaries: Sequence[Summary | None]) -> tuple[int | None, list[int]]:
    met = {at: it for at, it in enumerate(summaries) if it and it.attains(report.slo)}
    best = max(met, key=lambda at: _merit(report, met[at]), default=None)
    missed = [at for at in range(len(summaries)) if at not in met]
    return best if len(summaries) > 1 else None, missed


def tables(report: Report) -> Iterator[Table]:
    slo = report.slo
    pairs = [pair for sweep in report.sweeps.values() for pair in sweep]
    yield Table(
        f"SLO: TTFT {duration(slo.ttft_s)}, TPOT {duration(slo.tpot_s)}; "
        "a request with no answer is a miss",
        [
            *("run", "sent /s", "in SLO", "refused", "failed"),
            *("TTFT p50", "TTFT p99", "TPOT p50", "TPOT p99", "cache hits"),
        ],
        [_run_row(run, summary) for run, summary in pairs],
        *_marks(report, [summary for _, summary in pairs]),
    )
    lengths = [it for it in PROMPT_LENGTHS if any(it in one.by_prompt_length for _, one in pairs)]
    if len(lengths) > 1:
        yield Table(
            "In SLO by prompt tokens, and by the prompt's length (with any share refused)",
            ["run", "sent /s", "all tokens", *lengths],
            [_lengths_row(run, summary, lengths) for run, summary in pairs],
        )
    if report.has_sweep:
        yield Table(
            f"Goodput: the highest rate tried with {slo.attainment * 100:g}% in SLO "
            f"and at most {MOST_REFUSED:.0%} refused",
            ["run", "goodput /s", "refused", "prompt tokens/s in SLO", "TTFT p99 at that rate"],
            [_goodput_row(report, label) for label in report.sweeps],
            *_marks(report, [pair and pair[1] for pair in map(report.best_run, report.sweeps)]),
        )
    errors = [
        [f"{name(run, summary)}: {message}", str(count)]
        for run, summary in pairs
        for message, count in list(summary.errors.items())[:_COMMONEST_ERRORS]
    ]
    if errors:
        yield Table("The commonest errors", ["error", "requests"], errors)


def name(run: Run, summary: Summary) -> str:
    return f"{run.label} at {_rate(summary)}/s" if summary.offered_per_s else run.label


def duration(seconds: float) -> str:
    return f"{_figure(seconds)}s" if seconds >= 0.9995 else f"{_figure(seconds * 1000)}ms"


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def _rate(summary: Summary) -> str:
    return _figure(summary.offered_per_s) if summary.offered_per_s else "-"


def _run_row(run: Run, summary: Summary) -> list[str]:
    row = [run.label, _rate(summary), f"{summary.attainment:.1%}"]
    row += [f"{summary.refused_share:.1%}", str(summary.failed)]
    for spread in (summary.ttft_s, summary.tpot_s):
        row += [duration(spread.p50), duration(spread.p99)] if spread else ["-", "-"]
    return [*row, "-" if summary.cache_hit_share is None else f"{summary.cache_hit_share:.1%}"]


def _lengths_row(run: Run, summary: Summary, lengths: Sequence[str]) -> list[str]:
    row = [run.label, _rate(summary), f"{summary.token_attainment:.1%}"]
    for own in map(summary.by_prompt_length.get, lengths):
        refused = f" ({own.refused_share:.1%})" if own and own.refused_share else ""
        row.append(f"{own.attainment:.1%}{refused}" if own else "-")
    return row


def _goodput_row(report: Report, label: str) -> list[str]:
    if (best := report.best_run(label)) is None:
        return [label, "none", "-", "-", "-"]
    _, summary = best
    # If the highest rate passed, the limit was not found.
    bound = "≥ " if summary is report.sweeps[label][-1][1] else ""
    row = [label, bound + _rate(summary), f"{summary.refused_share:.1%}"]
    row.append(f"{summary.tokens_within_slo_per_s or 0:,.0f}")
    return [*row, duration(summary.ttft_s.p99) if summary.ttft_s else "-"]
