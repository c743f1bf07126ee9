"""Prints a report and writes its files."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tokenyard_core.printable import printable
from tokenyard_lab.report.page import html_page
from tokenyard_lab.report.results import Report
from tokenyard_lab.report.tables import Table as Cells
from tokenyard_lab.report.tables import answer, tables

_WIDTH_WHEN_PIPED = 200


def check_writable(*paths: Path | None, keep: Path | None = None) -> None:
    """Raises ValueError. Call it before a run, so that a typo does not cost the results."""
    given = [path for path in paths if path]
    if len({path.resolve() for path in given}) < len(given):
        raise ValueError("the reports would overwrite each other: give each a file of its own")
    for path in given:
        if keep and keep.exists() and path.exists() and path.samefile(keep):
            raise ValueError(f"cannot write {path}: that is the trace; name another file")
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder; name a file in it")
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: permission denied")


def publish(report: Report, json_path: Path | None = None, html_path: Path | None = None) -> None:
    print_tables(report.heading, answer(report), tables(report), report.notes)
    if json_path:
        write_json(json_path, _json(report))
    if html_path:
        html_path.write_text(html_page(report), encoding="utf-8")


def write_json(path: Path, figures: object) -> None:
    """NumPy's numbers and arrays may be among the figures."""
    encoded = msgspec.json.encode(figures, enc_hook=lambda number: number.tolist())
    path.write_bytes(msgspec.json.format(encoded) + b"\n")


def print_tables(heading: str, opening: str, shown: Iterable[Cells], notes: Iterable[str]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_WHEN_PIPED
    console.print(_plain(heading), style="bold")
    console.print(_plain(opening))
    for caption, header, rows, best, missed in shown:
        # On a narrow terminal names are folded, and headers wrap at their spaces.
        table = Table(Column(header[0], overflow="fold"), box=box.SIMPLE_HEAD, pad_edge=False)
        table.show_edge, table.collapse_padding = False, True
        for title in header[1:]:
            wrapped = title.replace(" ", "\n", 1)
            table.add_column(wrapped, justify="right", no_wrap=True)
        if best is not None:
            table.add_column(no_wrap=True)
        for at, row in enumerate(rows):
            style = "bold" if at == best else "red" if at in missed else None
            table.add_row(*map(_plain, row), *["best"] * (at == best), style=style)
        console.print("", _plain(caption), table, sep="\n")
    for note in notes:
        console.print("", _plain(note), sep="\n")


def _plain(text: str) -> Text:
    """Neither Rich's markup nor a terminal's escape codes: an endpoint wrote some of this."""
    return Text(printable(text))


def _json(report: Report) -> dict[str, object]:
    best = {label: report.best_run(label) for label in report.sweeps if report.has_sweep}
    return {
        "title": report.title,
        "simulated": report.simulated,
        "slo": report.slo,
        "runs": [
            {"label": run.label, **asdict(summary), "send_lag_s": run.send_lag_s}
            for sweep in report.sweeps.values()
            for run, summary in sweep
        ],
        "goodput_per_s": {label: pair and pair[1].offered_per_s for label, pair in best.items()},
        "goodput_tokens_per_s": {
            label: pair and pair[1].tokens_within_slo_per_s for label, pair in best.items()
        },
        "notes": report.notes,
    }
