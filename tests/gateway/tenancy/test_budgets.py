"""Budgets, and the usage that they go by: by key, and with idle time."""

import asyncio
import csv
import io
import time
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from random import Random

import pytest

from tests.support.batches import client_of, ended, numbered, results, submit
from tests.support.scripted_engine import replies, takes_time
from tests.support.tenants import as_, ask, route, tenant
from tokenyard_core.api_keys import key_hash
from tokenyard_core.durations import DAY_S
from tokenyard_core.specs.tenant import Budget
from tokenyard_gateway.discovery.source import ServedModel
from tokenyard_gateway.routing.types import ServiceTier
from tokenyard_gateway.tenancy.budget_tracker import BudgetTracker, period_of
from tokenyard_gateway.tenancy.budgets import BATCH_USAGE_LAG_S, USAGE_LAG_S
from tokenyard_gateway.tenancy.usage.bill import Sample, extended
from tokenyard_gateway.tenancy.usage.csv_export import as_csv
from tokenyard_gateway.tenancy.usage.ledger import Ledger
from tokenyard_gateway.tenancy.usage.rows import BILL, Used
from tools.waiting import await_until

PRICE = 3600.0
"""So that a second costs one."""


async def answers(request):
    await takes_time(request)
    return await replies()(request)


@pytest.fixture
def start(start_gateway, start_engine):
    async def start(*tenants, handler=answers, routes=(), **settings):
        backend = (await start_engine(handler)).backend
        models = [
            ServedModel("m", (replace(backend, price_per_hour=PRICE),), policy="round-robin"),
            ServedModel("unpriced", (backend,), policy="round-robin"),
            ServedModel("asleep", (), may_sleep=True),
        ]
        gateway = await start_gateway(*models, admin_key="key-of-admin", **settings)
        gateway.publish(models, tenants, routes)

        async def is_ready():
            return (await gateway.http.get("/health")).is_success

        await await_until(is_ready)
        return gateway

    return start


async def usage(gateway, **query):
    url = f"{gateway.admin_url}/usage.csv"
    page = await gateway.http.get(url, headers=as_("admin"), params=query)
    return list(csv.DictReader(io.StringIO(page.text)))


@pytest.mark.parametrize("store", ["file", "redis"])
async def test_a_spent_budget_is_refused_by_every_gateway_until_it_is_raised(
    start, store, tmp_path, request
):
    where = {"state_dir": tmp_path / "state"}
    if store == "redis":
        where = {"redis_url": request.getfixturevalue("redis_server").url}
    tenants = tenant("a", budget={"amount": 1e-9, "period": "month"}), tenant("b")
    first = await start(*tenants, **where)
    assert (await ask(first, "a")).status_code == 200
    refusal = await ask(first, "a")
    error = refusal.json()["error"]
    assert (refusal.status_code, refusal.headers["x-should-retry"]) == (429, "false")
    assert error["type"] == error["code"] == "insufficient_quota"
    renewal = (datetime.now(UTC).date().replace(day=1) + timedelta(days=31)).replace(day=1)
    assert str(renewal) in error["message"]
    assert await first.metric("tenant_budget_spent", tenant="a") > 0
    first.stop.set()
    await first.task

    second = await start(*tenants, **where)
    assert [(await ask(second, who)).status_code for who in "ab"] == [429, 200]
    third = await start(tenant("a", budget={"amount": 1000, "period": "month"}), **where)
    assert (await ask(third, "a")).status_code == 200


@pytest.mark.parametrize("small_requests_before", [0, 3])
async def test_a_burst_of_large_requests_does_not_all_start_on_a_small_budget(
    start, small_requests_before
):
    """Neither no cost so far, nor that of the small ones, says what these will cost."""
    started, may_answer = [], asyncio.Event()

    async def handler(request):
        if request.content_length > 10_000:
            started.append(request)
            await may_answer.wait()
        return await answers(request)

    gateway = await start(tenant("a", budget={"amount": 3, "period": "month"}), handler=handler)
    for _ in range(small_requests_before):
        assert (await ask(gateway, "a")).is_success
    large = [{"role": "user", "content": "word " * 16_000}]
    burst = asyncio.gather(*(ask(gateway, "a", messages=large) for _ in range(20)))

    async def have_arrived():
        return started and await gateway.metric("open_requests") == 20

    await await_until(have_arrived)
    at_once = await gateway.metric("backend_in_flight_requests")
    may_answer.set()
    await burst
    assert 1 <= at_once <= 3


@pytest.mark.parametrize("field", ["n", "max_tokens"])
@pytest.mark.parametrize("number", [10**400, -(10**400), 0], ids=["huge", "negative", "zero"])
async def test_an_absurd_count_is_left_to_the_engine_to_refuse(start, field, number):
    spec = {"budget": {"amount": 1000, "period": "month"}, "limits": {"tokensPerMinute": 10_000}}
    gateway = await start(tenant("a", **spec), handler=replies(400))
    assert (await ask(gateway, "a", **{field: number})).status_code == 400


async def test_a_tenant_with_a_budget_falls_back_from_a_model_that_is_gone(start):
    budgeted = tenant("a", budget={"amount": 100, "period": "month"})
    gateway = await start(budgeted, routes=[route("r", {"gone": 1}, "m")])
    assert (await ask(gateway, "a", "r")).status_code == 200


async def test_a_budget_cannot_use_gpus_that_have_no_price(start):
    gateway = await start(tenant("a", budget={"amount": 100, "period": "day"}), tenant("b"))
    for model in "unpriced", "asleep":
        refusal = await ask(gateway, "a", model)
        assert (refusal.status_code, "pricePerHour" in refusal.text) == (403, True)
    assert (await ask(gateway, "b", "unpriced")).status_code == 200


@pytest.mark.parametrize("seed", range(5))
def test_gateways_that_hear_of_each_other_late_hold_a_budget_within_two_percent(seed):
    """Left alone, they would spend all of it before the first news came."""
    random, amount = Random(seed), 1000.0
    trackers = [BudgetTracker("a", Budget(amount=amount, period="day")) for _ in range(3)]
    weights = [random.random() for _ in trackers]
    settled, running = [], []
    for tick in range(1200):
        now = tick / 20
        for each in [it for it in running if it[0] <= now]:
            running.remove(each)
            each[1].settle(cost := random.uniform(0.5, 1.5), now)
            settled.append((now, each[1], cost))
        for tracker in trackers if tick % 5 == 0 else ():
            heard = (
                cost for at, by, cost in settled if by is tracker or at < now - USAGE_LAG_S + 0.5
            )
            tracker.recorded, tracker.since_refresh, tracker.is_known = sum(heard), 0.0, True
            tracker.take_as_heard(now - USAGE_LAG_S)
        for tracker in random.choices(trackers, weights, k=25):
            if tracker.has_room(len(trackers)):
                tracker.open()
                running.append((now + random.uniform(0.05, 1), tracker))

    assert amount <= sum(cost for *_, cost in settled) <= 1.02 * amount


def known_tracker(amount):
    tracker = BudgetTracker("a", Budget(amount=amount, period="day"))
    tracker.is_known, tracker.usual_cost = True, 1.0
    return tracker


def test_a_batch_holds_a_budget_although_it_is_billed_only_every_ten_seconds():
    tracker, spent = known_tracker(500), 0
    for now in range(200):
        tracker.recorded = spent if now % 10 == 0 else tracker.recorded
        tracker.take_as_billed(now - BATCH_USAGE_LAG_S)
        for _ in range(30):
            if tracker.has_room(1, ServiceTier.BATCH):
                tracker.open()
                spent += 1
                tracker.settle(1.0, now, is_recorded=False)
    assert spent == 500


async def test_a_batch_ends_when_its_budget_is_spent(start, tmp_path):
    budgeted = tenant("a", budget={"amount": 0, "period": "day"})
    gateway = await start(budgeted, files_url=str(tmp_path / "files"))
    async with client_of(gateway, "key-of-a") as client:
        batch = await ended(client, await submit(client, numbered(2)))
        _, errors = await results(client, batch)
    assert ["insufficient_quota" in str(each) for each in errors.values()] == [True, True]


@pytest.mark.parametrize("tier", [ServiceTier.FLEX, ServiceTier.BATCH])
def test_queued_background_requests_leave_most_of_a_budget_to_online_ones(tier):
    tracker = known_tracker(1000)
    while tracker.has_room(3, tier):
        tracker.open()
    tracker.recorded = 850
    assert tracker.open_requests > 10
    assert tracker.has_room(3)


def test_a_budget_renews_while_redis_is_down():
    tracker = known_tracker(90)
    tracker.begin_period(date(2027, 1, 31))
    while tracker.has_room(3):
        tracker.open()
        tracker.settle(1.0, 0)
    assert tracker.spent == 30

    tracker.since_refresh = 0
    tracker.begin_period(date(2027, 2, 1))
    while tracker.has_room(3):
        tracker.open()
        tracker.settle(1.0, 0)
    assert tracker.spent == 30


def test_a_request_at_midnight_is_not_refused_for_the_day_before():
    tracker, today = known_tracker(0), datetime.now(UTC).date()
    tracker.begin_period(today - timedelta(days=1))
    assert not tracker.is_spent
    tracker.begin_period(today)
    assert tracker.is_spent


async def test_a_month_counts_each_of_its_days_and_none_before(start, tmp_path):
    today = datetime.now(UTC).date()
    days = [str(today - timedelta(days=back)) for back in range(35)]
    rows = [("old", (day, "a", "m"), Used(1, cost=1.0)) for day in days]
    await Ledger(tmp_path / "usage.sqlite").merge(rows)
    gateway = await start(tenant("a", budget={"amount": 99, "period": "month"}), state_dir=tmp_path)

    async def spent():
        return await gateway.metric("tenant_budget_spent", tenant="a")

    assert await await_until(spent) == today.day


@pytest.mark.parametrize(
    ("period", "today", "bounds"),
    [
        ("day", "2028-02-29", ("2028-02-29", "2028-03-01")),
        ("month", "2027-01-31", ("2027-01-01", "2027-02-01")),
        ("month", "2027-02-01", ("2027-02-01", "2027-03-01")),
        ("month", "2027-12-31", ("2027-12-01", "2028-01-01")),
    ],
)
def test_periods(period, today, bounds):
    found = period_of(Budget(amount=1, period=period), date.fromisoformat(today))
    assert tuple(map(str, found)) == bounds


async def test_usage_is_by_key_and_adds_up_to_one_bill_through_two_gateways(start, redis_server):
    named = [{"name": "ci", "hash": key_hash("key-of-ci")}]
    began_at = time.time()
    both = [await start(tenant("a", keys=named), redis_url=redis_server.url) for _ in range(2)]
    for who in "a", "ci", "ci":
        await ask(both[0], who)

    async def total():
        rows = await usage(both[0])
        return cost if (cost := sum(float(it["estimated_cost"]) for it in rows)) > 2 else None

    await asyncio.gather(*map(usage, both))
    assert await await_until(total) <= time.time() - began_at
    by_key = {(it["tenant"], it["key"]): it["requests"] for it in await usage(both[0], by="key")}
    assert by_key == {("(idle)", ""): "0", ("a", key_hash("key-of-a")[:12]): "1", ("a", "ci"): "2"}


async def test_a_pod_that_is_faster_than_predicted_charges_no_more_than_it_costs(start):
    async def all_at_once(request):
        await asyncio.sleep(0.5)
        return await replies()(request)

    gateway, random = await start(tenant("a"), handler=all_at_once), Random(0)
    prompts = [[{"role": "user", "content": random.randbytes(4000).hex()}] for _ in range(32)]
    began_at = time.monotonic()
    await asyncio.gather(*(ask(gateway, "a", messages=it) for it in prompts))
    busy_s = time.monotonic() - began_at

    [row] = await usage(gateway, tenant="a")
    assert 0.25 < float(row["estimated_cost"]) < 1.2 * busy_s


@pytest.mark.parametrize("seed", range(5))
def test_whichever_gateway_goes_on_with_the_bill_each_second_counts_once(seed):
    random, row = Random(seed), Used()
    for now in sorted(random.uniform(0, 100) for _ in range(30)):
        samples = [Sample(at - 1, at, {"m": PRICE}) for at in range(1, int(now) + 1)]
        samples.append(Sample(int(now), now, {"m": PRICE}))
        row = max(row, extended(row, "m", 0, samples), key=lambda each: each.progress)
    assert row.cost == pytest.approx(now, abs=0.03)


def test_a_model_that_wakes_after_midnight_has_no_bill_for_the_day_before():
    samples = [Sample(0, 1, {"other": PRICE}), Sample(DAY_S + 60, DAY_S + 61, {"m": PRICE})]
    assert [extended(Used(), "m", start, samples).cost for start in (0, DAY_S)] == [0, 1]


def test_an_adapters_requests_come_out_of_its_base_models_idle_time():
    page = as_csv(
        [
            (BILL, ("day", BILL, "base"), Used(cost=10.0)),
            ("base base", ("day", BILL, "tuned"), Used(1)),
            ("run", ("day", "a", "base"), Used(1, cost=2.0)),
            ("run ci", ("day", "a", "tuned"), Used(1, cost=3.0)),
        ]
    )
    costs = {(it[1], it[2]): float(it[-1]) for it in list(csv.reader(io.StringIO(page)))[1:]}
    assert costs == {("(idle)", "base"): 5, ("a", "base"): 2, ("a", "tuned"): 3}
