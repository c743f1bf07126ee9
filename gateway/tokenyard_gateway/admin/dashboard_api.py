"""The data behind the dashboard, `status` and `explain`. All of it needs the admin key."""

import time
from typing import get_args

import msgspec
from fastapi import APIRouter, Request, Response

from tokenyard_core.wire.admin_paths import OVERVIEW_PATH, REQUESTS_PATH, SEARCH_PATH
from tokenyard_core.wire.explanation import (
    Outcome,
    latencies,
    outcome,
    timeline,
    verdict,
    why_chosen,
)
from tokenyard_core.wire.overview import BudgetView, Overview
from tokenyard_core.wire.overview.health import trouble_first
from tokenyard_core.wire.request_record import RequestRecord
from tokenyard_gateway.admin.auth import check_admin
from tokenyard_gateway.admin.batches import batch_views
from tokenyard_gateway.admin.overview import overview
from tokenyard_gateway.admin.pools import pool_views
from tokenyard_gateway.admin.request_search import ANY, MAX_ROWS, TROUBLE, Search, search
from tokenyard_gateway.app import Gateway
from tokenyard_gateway.errors import GatewayError, bad_request
from tokenyard_gateway.pacing import paced
from tokenyard_gateway.tenancy.budget_tracker import BudgetTracker

_MAX_RECORDS_SHOWN = 8
_OUTCOMES = (TROUBLE, ANY, *get_args(Outcome))


def insight_routes(gateway: Gateway) -> APIRouter:
    routes, started_at, key = APIRouter(), time.time(), gateway.settings.admin_key

    @routes.get(OVERVIEW_PATH)
    async def fleet(request: Request) -> Response:
        check_admin(dict(request.headers.raw), key)
        view = trouble_first(await _whole_overview(gateway, started_at))
        models = [msgspec.Raw(msgspec.json.encode(each)) async for each in paced(view.models)]
        return _json(msgspec.structs.replace(view, models=models))

    @routes.get(REQUESTS_PATH)
    async def records(request: Request, id: str = "") -> Response:
        check_admin(dict(request.headers.raw), key)
        if not (found := gateway.request_log.find(id)):
            message = "This gateway has not answered that request, or no longer remembers it."
            raise GatewayError(404, "request_not_found", message)
        if len(ids := sorted({record.id for record in found})) > 1:
            message = f"{len(ids):,} ids start so, such as {ids[0]} and {ids[1]}. Give more of it."
            raise GatewayError(409, "ambiguous_id", message)
        return _json([_explained(record) for record in found[-_MAX_RECORDS_SHOWN:]])

    @routes.get(SEARCH_PATH)
    async def rows(
        request: Request, outcome: str = TROUBLE, model: str = "", tenant: str = "", limit: int = 50
    ) -> Response:
        check_admin(dict(request.headers.raw), key)
        if outcome not in _OUTCOMES:
            raise bad_request(f"'outcome' must be one of {', '.join(_OUTCOMES)}.", "outcome")
        if not 0 < limit <= MAX_ROWS:
            raise bad_request(f"'limit' must be from 1 to {MAX_ROWS}.", "limit")
        return _json(await search(gateway.request_log, Search(outcome, model, tenant, limit)))

    return routes


async def _whole_overview(gateway: Gateway, started_at: float) -> Overview:
    catalogue, trackers = gateway.catalogue, gateway.budgets.trackers
    known = catalogue.roles, gateway.tenant_names, gateway.gpu_faults
    view = await overview(*known, gateway.request_log, started_at, time.time())
    return msgspec.structs.replace(
        view,
        tenants=[
            msgspec.structs.replace(it, budget=_budget(trackers[it.name]))
            if it.name in trackers
            else it
            for it in view.tenants
        ],
        batches=batch_views(gateway),
        pools=await pool_views(gateway.pools, view.models),
        routes=sorted(catalogue.routes.served),
        is_partial=catalogue.is_partial or not catalogue.loaded,
    )


def _budget(tracker: BudgetTracker) -> BudgetView:
    spent = tracker.spent if tracker.is_known else None
    return BudgetView(tracker.budget.amount, tracker.budget.period, spent, tracker.renews_on)


def _explained(record: RequestRecord) -> dict[str, object]:
    for each in record.attempts:
        each.why = why_chosen(each, record.policy)
    return {
        **msgspec.to_builtins(record),
        "outcome": outcome(record),
        "verdict": verdict(record),
        "latencies": latencies(record),
        "timeline": timeline(record),
    }


def _json(value: object) -> Response:
    headers = {"cache-control": "no-store"}
    return Response(msgspec.json.encode(value), headers=headers, media_type="application/json")
