"""The overview, for a terminal: trouble first."""

from collections.abc import Iterator
from datetime import datetime

from rich.console import Group, RenderableType
from rich.text import Text

from tokenyard.views.cells import money, percent, rate, table, text
from tokenyard_core.wire.explanation import duration, verdict
from tokenyard_core.wire.overview import BatchView, ModelView, Overview, PoolView, TenantView
from tokenyard_core.wire.overview.health import is_faulty

_STYLES = {"failing": "red", "degraded": "yellow", "starting": "cyan", "ok": "", "resting": "dim"}
_MODELS = "model,state,replicas,req/s,failed,refused,in SLO,TTFT p90,TPOT p90,cached,$/h"
_POOLS = "pool,GPUs held,idle,awaited,most,$/h,idle $/h"
_TENANTS = "tenant,req/s,tokens/s,limited,in SLO,budget"
_BATCHES = "batch,tenant,status,done,failed,due"
_NOTABLE_SHOWN = 3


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
    sections: list[list[RenderableType]] = [
        [*problems, *trouble],
        [table(_MODELS.split(","), map(_model_row, overview.models))],
        [remark for model in overview.models for remark in _remarks(model)],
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
    return Group(*(Group(*each, "") for each in sections if each), text(note, "dim"))


def _model_row(model: ModelView) -> list[str | Text]:
    traffic = model.traffic
    replicas = [f"{it.name} {it.ready}/{it.wanted}" for it in model.offerings]
    replicas += ["shared" for pod in model.pods if pod.host][:1]
    return [
        model.name + " (simulated)" * (model.engine == "simulated"),
        text(model.state, _STYLES[model.health]),
        ", ".join(replicas) or "0",
        rate(traffic.requests_per_s),
        f"{traffic.failed:,}",
        f"{traffic.refused:,}",
        percent(traffic.attainment),
        duration(traffic.ttft_p90_s),
        duration(traffic.tpot_p90_s),
        percent(sum(model.cache_hits.values()) if model.cache_hits else None),
        money(model.cost_per_hour),
    ]


def _remarks(model: ModelView) -> Iterator[Text]:
    for pod in model.pods:
        if pod.host and not is_faulty(pod):
            state = "awake" if pod.state == "serving" else pod.state
            yield text(f"{model.name}: {state} on {pod.host}; wakes so far: {pod.wakes}", "dim")
    if start := model.last_start:
        parts = "".join(f", {name} {seconds} s" for name, seconds in start.parts_s.items())
        yield text(f"{model.name}: its last start took {start.total_s} s{parts}", "dim")
    for decision in model.decisions[:1]:
        if decision.reason != "Fixed" or model.health != "ok":
            at = f"{datetime.fromtimestamp(decision.at):%H:%M:%S}"
            yield text(f"{model.name}: {decision.reason} at {at}. {decision.message}", "dim")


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
