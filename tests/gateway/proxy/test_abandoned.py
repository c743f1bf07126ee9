"""A request whose client leaves is a miss if it had passed its target, and otherwise not judged."""

import asyncio

import pytest

from tests.gateway.admin.test_demand import KEY, demand
from tests.support.scripted_engine import chunk, hang, streams, takes_time
from tests.support.tenants import ask
from tools.waiting import await_until

TIGHT, LOOSE = 1e-6, 600.0
STALLS = streams(takes_time, chunk("a"), hang)


@pytest.mark.parametrize(
    ("handler", "fields", "ttft_s", "tpot_s", "misses"),
    [
        (hang, {"stream": True}, TIGHT, LOOSE, 1),
        (hang, {"stream": True}, LOOSE, TIGHT, 0),
        (STALLS, {"stream": True}, TIGHT, LOOSE, 1),
        (STALLS, {"stream": True}, LOOSE, TIGHT, 1),
        (STALLS, {"stream": True}, LOOSE, LOOSE, 0),
        (hang, {}, TIGHT, TIGHT, 1),
        (hang, {}, TIGHT, LOOSE, 0),
        (hang, {"max_tokens": 1}, TIGHT, LOOSE, 1),
        (hang, {"stream": True}, None, None, 0),
    ],
)
async def test_metrics_and_the_autoscaler_agree(fleet, handler, fields, ttft_s, tpot_s, misses):
    gateway, [engine] = await fleet(handler, slo_ttft_s=ttft_s, slo_tpot_s=tpot_s, demand_key=KEY)
    asking = asyncio.create_task(ask(gateway, None, **fields))
    await await_until(lambda: engine.open_requests)
    await asyncio.sleep(0.05)
    asking.cancel()
    await await_until(gateway.idle)
    assert await gateway.metric("slo_requests_total", result="missed") == misses
    assert await gateway.metric("slo_requests_total", result="met") == 0
    counters = (await demand(gateway)).counters
    assert (counters.met, counters.missed) == (0, misses)
