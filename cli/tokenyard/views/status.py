"""The overview, for a terminal: trouble first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.text import Text

from tokenyard.views.cells import money, percent, rate, table, text
from tokenyard_core.wire.explanation import duration, verdict
from tokenyard_core.wire.overview import BatchView, ModelView, Overview, PoolView, TenantView

_STYLES = {"failing": "red", "degraded": "yellow", "starting": "cyan", "ok": "", "resting": "dim"}
_LEAST_NEEDED = ("cached", "$/h", "TPOT p90", "TTFT p90", "req/s", "refused", "failed")
_POOLS = "pool,GPUs held,idle,awaited,most,$/h,idle $/h"
_TENANTS = "tenant,req/s,tokens/s,limited,in SLO,budget"
_BATCHES = "batch,tenant,status,done,failed,due"
_NOTABLE_SHOWN = 3
_CALM_REMARKED_ON = 3


def overview_view(overview: Overview) -> RenderableType:
    trouble = [text(it.message, _STYLES[it.health]) for it in overview.alerts]
    if not overview.models:
        return Group(*trouble or [text("No model is being served. Apply a Model.")])
    problems = [
        text(f"{model.name}: {words}", _STYLES[model.health])
        for model in overview.models
        for words in model.problems
    ]
    open_batches = [it for it in overview.batches if it.ended_at is None]
    active = [it for it in overview.models if not _is_dormant(it)]
    sections: list[list[RenderableType]] = [
        [*problems, *trouble],
        [_ModelTable(active)] if active else [],
        [*_dormant(list(filter(_is_dormant, overview.models))), *_hosts(active)],
        [*_remarks(overview.models)],
    ]
    for head, rows in (
        (_POOLS, list(map(_pool_row, overview.pools))),
        (_TENANTS, list(map(_tenant_row, overview.tenants))),
        (_BATCHES, list(map(_batch_row, open_batches))),
    ):
        sections.append([table(head.split(","), rows)] if rows else [])
    if notable := overview.notable[:_NOTABLE_SHOWN]:
        lines = (text(f"{it.id}  {verdict(it)}") for it in notable)
        sections.append([text("Lately slow, retried or failed, for `tokenyard explain`:"), *lines])
    scope = f"{overview.gateways} gateways; percentiles are the worst one's"
    note = f"Traffic is for the last minute{f', over {scope}' if overview.gateways > 1 else ''}."
    last = Text.assemble(_summary(overview), " ", text(note, "dim"))
    return Group(*(Group(*each, "") for each in sections if each), last)


def _summary(overview: Overview) -> Text:
    """It comes last, since the first lines of a long answer scroll out of view."""
    among = Counter(it.health for it in overview.models)
    notes = [f"{among[it]} {it}" for it in ("failing", "degraded", "starting") if among[it]]
    words = f"Models: {', '.join(notes)}, of {len(overview.models)}." if notes else ""
    alerts = f"Alerts: {len(overview.alerts)}." if overview.alerts else ""
    return text(f"{words} {alerts}".strip() or "All healthy.", "bold")


def _is_dormant(model: ModelView) -> bool:
    return model.health == "resting" and not (model.pods or model.traffic.requests)


def _dormant(models: Sequence[ModelView]) -> Iterator[Text]:
    for state in sorted({it.state for it in models}):
        yield text(f"{state}: {', '.join(it.name for it in models if it.state == state)}", "dim")


@dataclass(frozen=True)
class _ModelTable:
    """It leaves out columns rather than break names and figures across lines."""

    models: Sequence[ModelView]

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        rows = [_model_row(it, is_brief=False) for it in self.models]
        head, spare = list(rows[0]), list(_LEAST_NEEDED)

        def is_too_wide() -> bool:
            widths = (max(len(title), *(len(row[title]) for row in rows)) for title in head)
            return sum(width + 2 for width in widths) - 2 > options.max_width

        if is_brief := is_too_wide():
            rows = [_model_row(it, is_brief=True) for it in self.models]
        while spare and is_too_wide():
            head.remove(spare.pop(0))
        made = table(head, ([row[title] for title in head] for row in rows))
        made.columns[1].justify = "left"
        yield made
        simulated = [it.name for it in self.models if it.engine == "simulated"]
        if is_brief and simulated:
            names = "all of these" if len(simulated) == len(rows) else ", ".join(simulated)
            yield text(f"Simulated: {names}", "dim")


def _model_row(model: ModelView, *, is_brief: bool) -> dict[str, str | Text]:
    traffic, offerings = model.traffic, model.offerings
    replicas = [f"{it.name} {it.ready}/{it.wanted}" for it in offerings]
    if is_brief and offerings:
        replicas = [f"{sum(it.ready for it in offerings)}/{sum(it.wanted for it in offerings)}"]
    replicas += ["shared" for pod in model.pods if pod.host][:1]
    return {
        "model": model.name + " (simulated)" * (model.engine == "simulated" and not is_brief),
        "state": text(model.state, _STYLES[model.health]),
        "replicas": ", ".join(replicas) or "0",
        "req/s": rate(traffic.requests_per_s),
        "failed": f"{traffic.failed:,}",
        "refused": f"{traffic.refused:,}",
        "in SLO": percent(traffic.attainment),
        "TTFT p90": duration(traffic.ttft_p90_s),
        "TPOT p90": duration(traffic.tpot_p90_s),
        "cached": percent(sum(model.cache_hits.values()) if model.cache_hits else None),
        "$/h": money(model.cost_per_hour),
    }


def _hosts(models: Sequence[ModelView]) -> Iterator[Text]:
    guests: dict[str, list[str]] = defaultdict(list)
    for model in models:
        for pod in model.pods:
            if pod.host:
                state = "awake" if pod.state == "serving" else pod.state
                guests[pod.host].append(f"{model.name} {state} (wakes: {pod.wakes or 0})")
    for host, each in sorted(guests.items()):
        yield text(f"On {host}: {', '.join(each)}", "dim")


def _remarks(models: Sequence[ModelView]) -> Iterator[Text]:
    """For the models in trouble, and the few others that were scaled last."""
    calm = [it for it in models if it.health in ("ok", "resting") and any(_remarks_on(it))]
    calm.sort(key=lambda it: -it.decisions[0].at if it.decisions else 0)
    left_out = {it.name for it in calm[_CALM_REMARKED_ON:]}
    for model in models:
        if model.name not in left_out:
            yield from (text(f"{model.name}: {words}", "dim") for words in _remarks_on(model))


def _remarks_on(model: ModelView) -> Iterator[str]:
    if start := model.last_start:
        parts = "".join(f", {name} {seconds} s" for name, seconds in start.parts_s.items())
        yield f"its last start took {start.total_s} s{parts}"
    for decision in model.decisions[:1]:
        if decision.reason != "Fixed":
            at = f"{datetime.fromtimestamp(decision.at):%H:%M:%S}"
            yield f"{decision.reason} at {at}. {decision.message}"


def _pool_row(pool: PoolView) -> list[str]:
    return [
        pool.name,
        str(sum(it.gpus for it in pool.holdings)),
        str(sum(it.gpus for it in pool.holdings if it.is_idle)),
        str(pool.awaited_gpus),
        "-" if pool.max_gpus is None else str(pool.max_gpus),
        money(pool.cost_per_hour),
        money(pool.idle_cost_per_hour),
    ]


def _tenant_row(it: TenantView) -> list[str]:
    budget = it.budget
    return [
        it.name,
        rate(it.requests_per_s),
        rate(it.tokens_per_s),
        f"{it.limited:,}",
        percent(it.attainment),
        f"{money(budget.spent)} of {money(budget.amount)} a {budget.period}" if budget else "-",
    ]


def _batch_row(it: BatchView) -> list[str]:
    due = f"{datetime.fromtimestamp(it.expires_at):%b %d %H:%M}"
    return [it.id, it.tenant, it.status, f"{it.completed:,}/{it.total:,}", f"{it.failed:,}", due]
