"""The admin port's demand report. `tokenyard_core.wire.demand.polling` is its reader."""

import asyncio
import secrets
import time
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tokenyard_core.wire.demand import BackendLoad, GatewayReport, ModelDemand, PoolSpeed
from tokenyard_core.wire.demand.polling import DEMAND_PATH, WAKES_HEADER
from tokenyard_gateway.fleet.catalogue import Catalogue
from tokenyard_gateway.fleet.health import Fault
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.pacing import paced
from tokenyard_gateway.tenancy.api_keys import KeyRing

MAX_WAIT_S = 30


def demand_routes(catalogue: Catalogue, key: str) -> APIRouter:
    routes, keys = APIRouter(), KeyRing([key])
    gateway_id, started_at = secrets.token_hex(8), time.time()

    @routes.get(DEMAND_PATH)
    async def demand(
        request: Request, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_S)] = 0, wakes: int = 0
    ) -> Response:
        keys.check(dict(request.headers.raw))
        await catalogue.wake_calls.wait_for_other_than(wakes, wait)
        if not catalogue.loaded:
            return Response("starting\n", 503, media_type="text/plain")
        # Read first, so that a model that is woken meanwhile ends the next poll at once.
        woken, clock = catalogue.wake_calls.count, asyncio.get_running_loop().time
        roles = paced(list(catalogue.roles.items()))
        models = {name: _demand(model, clock()) async for name, model in roles}
        return Response(
            GatewayReport(gateway_id, started_at, models).to_json(),
            headers={WAKES_HEADER: str(woken)},
            media_type="application/json",
        )

    return routes


def _demand(model: LiveModel, now: float) -> ModelDemand:
    counters, backends = model.meter.counters(now), []
    speeds: dict[str, PoolSpeed] = {}
    for routed in model.router.snapshot():
        pod = model.pods[routed.name]
        backends.append(
            BackendLoad(
                name=pod.name,
                in_flight=routed.in_flight,
                waiting=pod.stats.waiting and round(routed.online_part(pod.stats.waiting) or 0),
                cache_value=model.meter.cache_value(pod.name),
                metric=routed.online_part(pod.gauge.value) if model.spec.scaling_metric else None,
                available=routed.available,
                slow=pod.health.ejected_for is Fault.SLOW,
                hung=pod.health.is_hung,
            )
        )
        if pod.engine:
            continue  # It has a part of the memory, and neighbours slow it.
        offering = pod.backend.offering or ""
        if (known := speeds.get(offering)) and known.learned and known.kv_capacity_tokens:
            continue
        info = model.describe(pod)
        if routed.learned or info.prior:
            kv_tokens = pod.stats.kv_capacity_tokens or info.kv_capacity_tokens
            speeds[offering] = PoolSpeed(routed.model, kv_tokens, routed.learned)
    awaited = model.router.awaited_contexts
    return ModelDemand(
        counters,
        queued=model.router.waiting,
        held=model.admission.held,
        backends=backends,
        speeds=speeds,
        adapters=model.adapter_meter.loads(now),
        too_long=len(awaited),
        context_tokens=max([model.meter.context_tokens(now), *awaited]),
        background_queued=model.router.background[0],
        background_running=model.router.background[1],
        backlogs=dict(model.backlogs),
    )
