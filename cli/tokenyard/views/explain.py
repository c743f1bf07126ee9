"""A request's record, for a terminal: the verdict first."""

from collections.abc import Iterator
from datetime import datetime

from rich.console import Group, RenderableType
from rich.text import Text

from tokenyard.views.cells import percent, table, text
from tokenyard_core.wire.explanation import (
    ENDINGS,
    TimelineSpan,
    duration,
    latencies,
    timeline,
    verdict,
)
from tokenyard_core.wire.request_record import AttemptRecord, CandidateEstimate, RequestRecord

_BAR_CELLS = 30


def record_view(record: RequestRecord) -> RenderableType:
    called = f"{record.adapter} on {record.model}" if record.adapter else record.model or "no model"
    at = f"{datetime.fromtimestamp(record.at):%Y-%m-%d %H:%M:%S}"
    parts: list[RenderableType] = [
        text(f"Request {record.id}, at {at}, from {record.tenant}, for {called}", "bold"),
        text(verdict(record), "red" if record.is_notable else ""),
    ]
    if spans := timeline(record):
        parts += ["", *(_span_view(each, record.total_s) for each in spans)]
    for each in record.attempts:
        parts += ["", *_attempt_view(each)]
    return Group(*parts, "", *_result(record))


def _span_view(span: TimelineSpan, total_s: float) -> Text:
    scale = _BAR_CELLS / max(total_s, span.end_s, 1e-9)
    start = min(int(span.start_s * scale), _BAR_CELLS - 1)
    bar = " " * start + "█" * max(int(span.end_s * scale) - start, 1)
    line = f"{bar:{_BAR_CELLS}} {duration(span.end_s - span.start_s):>8}  {span.label}"
    return text(line, "red" if span.phase in ("stall", "lost") else "")


def _attempt_view(it: AttemptRecord) -> Iterator[RenderableType]:
    purpose = " for prefill" * it.is_prefill
    yield text(f"At {duration(it.started_s)} it went to {it.backend}{purpose}. {it.why}")
    if it.candidates:
        head = ["  pod", "requests", "predicted TTFT", "predicted TPOT", "predicted cached"]
        # An engine may have more cached than the router knows of, so a column of 0% misleads.
        shown = len(head) - (not any(pod.cached_share for pod in it.candidates))
        yield table(
            head[:shown], (_candidate_row(pod, it.backend)[:shown] for pod in it.candidates)
        )
    if it.first_token_s is not None:
        sent_s = it.started_s + it.wake_s
        took, predicted = map(duration, (it.first_token_s - sent_s, it.predicted_ttft_s))
        yield text(f"Its first token there took {took}, against {predicted} predicted.")
    if it.outcome != "ok":
        yield text(f"At {duration(it.ended_s)} {ENDINGS[it.outcome]}.", "red")


def _candidate_row(pod: CandidateEstimate, chosen: str) -> list[str]:
    return [
        f"{'>' if pod.backend == chosen else ' '} {pod.backend}",
        str(pod.requests),
        duration(pod.ttft_s) + (f" (wake {duration(pod.wake_s)})" if pod.wake_s else ""),
        duration(pod.tpot_s),
        percent(pod.cached_share),
    ]


def _result(record: RequestRecord) -> Iterator[Text]:
    error = f" ({record.error})" if record.error else ""
    yield text(f"Status {record.status}{error} after {duration(record.total_s)}.")
    if record.prompt_tokens:
        yield text(
            f"Tokens: {record.prompt_tokens:,} in, of which {record.cached_tokens:,} were cached, "
            f"and {record.output_tokens:,} out."
        )
    for it in latencies(record):
        if it.target_s is None:
            yield text(f"{it.name}: {duration(it.took_s)}.")
        else:
            word, style = ("over", "red") if it.over_s else ("within", "green")
            yield text(f"{it.name}: {duration(it.took_s)}, {word} {duration(it.target_s)}.", style)
