"""The overview and a request's record, for a terminal. Names are shown as text, never as markup."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tokenyard_core.wire.overview import ModelView, Overview
from tokenyard_core.wire.request_record import AttemptRecord, RequestRecord

_AT_REST = ("Ready", "ScaledToZero", "Asleep")
_TAKING_TURNS = ("serving", "cold", "starting", "draining", "asleep", "waking")


def overview_view(overview: Overview) -> RenderableType:
    if not overview.models:
        return _text("No model is being served. Apply a Model.")
    head = "model", "state", "replicas", "req/s", "in SLO", "TTFT p90", "TPOT p90", "cached", "$/h"
    parts: list[RenderableType] = [_table(head, map(_model_row, overview.models))]
    for model in overview.models:
        parts += _remarks(model)
    for node, findings in overview.gpu_faults.items():
        parts += [_text(f"node {node}: {finding}", "red") for finding in findings]
    if overview.tenants:
        rows = (
            [
                it.name,
                *map(_rate, (it.requests_per_s, it.tokens_per_s, it.limited_per_s)),
                _percent(it.attainment),
            ]
            for it in overview.tenants
        )
        parts += ["", _table(["tenant", "req/s", "tokens/s", "limited/s", "in SLO"], rows)]
    if overview.notable:
        ids = " ".join(record.id for record in overview.notable[:3])
        parts += ["", _text(f"Lately slow, retried or failed, for `tokenyard explain`: {ids}")]
    scope = f"{overview.gateways} gateways; percentiles are the worst one's"
    note = f"Traffic is for the last minute{f', over {scope}' if overview.gateways > 1 else ''}."
    return Group(*parts, "", _text(note, "dim"))


def _model_row(model: ModelView) -> list[str]:
    traffic = model.traffic
    replicas = [f"{it.name} {it.ready}/{it.wanted}" for it in model.offerings]
    replicas += ["shared" for pod in model.pods if pod.host][:1]
    return [
        model.name + " (simulated)" * (model.engine == "simulated"),
        model.state,
        ", ".join(replicas) or "0",
        _rate(traffic.requests_per_s),
        _percent(traffic.attainment),
        _duration(traffic.ttft_p90_s),
        _duration(traffic.tpot_p90_s),
        _percent(sum(model.cache_hits.values()) if model.cache_hits else None),
        "-" if model.cost_per_hour is None else f"{model.cost_per_hour:.2f}",
    ]


def _remarks(model: ModelView) -> Iterator[Text]:
    if model.message and model.state not in _AT_REST:
        yield _text(f"{model.name}: {model.message}", "yellow")
    for pod in model.pods:
        if pod.host and pod.state in _TAKING_TURNS:
            state = "awake" if pod.state == "serving" else pod.state
            yield _text(f"{model.name}: {state} on {pod.host}; wakes so far: {pod.wakes}", "dim")
        elif pod.state != "serving":
            yield _text(f"{model.name}: {pod.name} is out of routing ({pod.state})", "red")
    for decision in model.decisions[:1]:
        at = f"{datetime.fromtimestamp(decision.at):%H:%M:%S}"
        yield _text(f"{model.name}: {decision.reason} at {at}. {decision.message}", "dim")


def record_view(record: RequestRecord) -> RenderableType:
    called = f"{record.adapter} on {record.model}" if record.adapter else record.model or "no model"
    at = f"{datetime.fromtimestamp(record.at):%Y-%m-%d %H:%M:%S}"
    parts: list[RenderableType] = [
        _text(f"Request {record.id}, at {at}, from {record.tenant}, for {called}", "bold")
    ]
    if record.began_s:
        parts.append(_text(f"It fell back to this model after {_duration(record.began_s)}."))
    if record.model:
        parts.append(_text(f"It waited {_duration(record.queue_s)} at the gateway."))
    for each in record.attempts:
        parts += ["", *_attempt_view(each)]
    return Group(*parts, "", *_result(record))


def _attempt_view(it: AttemptRecord) -> Iterator[RenderableType]:
    purpose = " for prefill" * it.is_prefill
    yield _text(f"At {_duration(it.started_s)} it went to {it.backend}{purpose}. {it.why}")
    if it.candidates:
        rows = (
            [
                f"{'>' if pod.backend == it.backend else ' '} {pod.backend}",
                str(pod.requests),
                _percent(pod.cached_share),
                _duration(pod.ttft_s) + (f" (wake {_duration(pod.wake_s)})" if pod.wake_s else ""),
                _duration(pod.tpot_s),
            ]
            for pod in it.candidates
        )
        yield _table(["  pod", "requests", "cached", "predicted TTFT", "predicted TPOT"], rows)
    if it.wake_s:
        yield _text(f"It waited {_duration(it.wake_s)} there for the engine to wake.")
    if it.first_token_s is not None:
        sent_s = it.started_s + it.wake_s
        took, predicted = map(_duration, (it.first_token_s - sent_s, it.predicted_ttft_s))
        yield _text(f"Its first token there took {took}, against {predicted} predicted.")
    if it.outcome != "ok":
        how = _ENDINGS.get(it.outcome, it.outcome)
        yield _text(f"At {_duration(it.ended_s)} {how}.", "red")


_ENDINGS = {
    "left": "the client left",
    "detour": "it had to go elsewhere, for its adapter, its prefill pod or its shared GPU",
    "evicted": "online requests needed its room",
    "unreachable": "the pod could not be reached",
    "unauthorized": "the engine refused the gateway's key",
    "error": "the pod gave a server error",
    "lost": "the pod dropped it",
    "timeout": "the pod had been silent for too long",
}


def _result(record: RequestRecord) -> Iterator[Text]:
    error = f" ({record.error})" if record.error else ""
    yield _text(f"It ended with status {record.status}{error} after {_duration(record.total_s)}.")
    if record.prompt_tokens:
        yield _text(
            f"Tokens: {record.prompt_tokens:,} in, of which {record.cached_tokens:,} were cached, "
            f"and {record.output_tokens:,} out."
        )
    for name, took_s, target_s in (
        ("TTFT", record.ttft_s, record.slo_ttft_s),
        ("TPOT", record.tpot_s, record.slo_tpot_s),
    ):
        if took_s is not None and target_s is None:
            yield _text(f"{name}: {_duration(took_s)}.")
        elif took_s is not None and target_s is not None:
            verdict, style = ("within", "green") if took_s <= target_s else ("over", "red")
            yield _text(f"{name}: {_duration(took_s)}, {verdict} {_duration(target_s)}.", style)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, title in enumerate(head):
        table.add_column(title, justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(words: str, style: str = "") -> Text:
    return Text("".join(each if each.isprintable() else " " for each in words), style)


def _rate(value: float) -> str:
    return f"{value:,.{int(value < 100)}f}"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.{int(0.9 < share < 1)}%}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.{int(seconds < 0.1)}f} ms"
