import asyncio
import csv
import io
import re
import sqlite3
from dataclasses import replace
from datetime import date, datetime
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.scripted_engine import hang, replies
from tests.support.tenants import as_, ask, tenant
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.tenancy.usage import recorder
from tokenyard_gateway.tenancy.usage.csv_export import as_csv
from tokenyard_gateway.tenancy.usage.rows import Used
from tools.waiting import await_until

USAGE = {
    "prompt_tokens": 30,
    "completion_tokens": 5,
    "prompt_tokens_details": {"cached_tokens": 16},
}
ADMIN = {"admin_key": "key-of-admin"}


def export(gateway, who="admin", **query):
    return gateway.http.get(f"{gateway.admin_url}/usage.csv", headers=as_(who), params=query)


async def rows(gateway, **query):
    return [row[1:-1] for row in csv.reader(io.StringIO((await export(gateway, **query)).text))][1:]


@pytest.mark.parametrize("store", ["file", "redis"])
async def test_usage_is_summed_over_gateways_and_their_restarts(
    serve, start_engine, tmp_path, request, store
):
    engines, tenants = (
        {"m": await start_engine(replies(body={"usage": USAGE}))},
        [tenant("a"), tenant("b")],
    )
    where = {"state_dir": tmp_path / "state"}
    if store == "redis":
        where = {"redis_url": request.getfixturevalue("redis_server").url}
    for callers in "aab", "a":
        gateway = await serve(engines, tenants, **ADMIN, **where)
        for who in callers:
            await ask(gateway, who)
        if callers == "aab":
            assert await gateway.metric("tenant_tokens_total", tenant="a", kind="cached") == 32
            gateway.stop.set()
            await gateway.task
    of_a, of_b = ["a", "m", "3", "90", "48", "15"], ["b", "m", "1", "30", "16", "5"]
    assert await rows(gateway) == [of_a, of_b]
    assert await rows(gateway, tenant="b", since="2020-01-01") == [of_b]
    assert await rows(gateway, until="2020-01-01") == []


async def test_a_gateway_gives_redis_its_usage_again_once_redis_has_lost_it(
    serve, start_engine, redis_server
):
    engines, tenants = {"m": await start_engine()}, [tenant("a"), tenant("b")]
    busy, other = [await serve(engines, tenants, **ADMIN, redis_url=redis_server.url) for _ in "12"]
    await ask(busy, "a")
    await await_until(lambda: rows(other))
    redis_server.kill()
    assert (await export(other)).status_code == 503
    await ask(busy, "b")
    redis_server.start()

    async def has_both():
        return [row[:3] for row in await rows(other)] == [["a", "m", "1"], ["b", "m", "1"]]

    await await_until(has_both)


@pytest.mark.parametrize("settings", [ADMIN, {}])
async def test_metrics_name_tenants_only_to_the_admin(serve, start_engine, settings):
    limited = tenant("acme", limits={"requestsPerMinute": 1})
    gateway = await serve({"m": await start_engine()}, [limited], **settings)
    assert [(await ask(gateway, "acme")).status_code for _ in range(2)] == [200, 429]
    for who in None, "acme", "prometheus", "admin":
        page = await gateway.http.get(f"{gateway.admin_url}/metrics", headers=who and as_(who))
        assert "\ntokenyard_requests_total{" in page.text
        assert ("acme" in page.text) == (who == "admin" and settings == ADMIN)


async def test_requests_that_share_a_pod_share_its_price(serve, start_engine):
    async def slow(request):
        await asyncio.sleep(0.3)
        return await replies()(request)

    priced = await start_engine(slow)
    priced.backend = replace(priced.backend, price_per_hour=3600.0)
    gateway = await serve({"m": priced, "free": await start_engine()}, [tenant("a")], **ADMIN)
    began = asyncio.get_running_loop().time()
    await asyncio.gather(*(ask(gateway, "a") for _ in range(8)), ask(gateway, "a", "free"))
    busy_s = asyncio.get_running_loop().time() - began
    cost = await gateway.metric("tenant_cost_total", tenant="a")
    assert 0.25 < cost < 1.2 * busy_s
    costs = [
        row["estimated_cost"] for row in csv.DictReader(io.StringIO((await export(gateway)).text))
    ]
    assert costs == ["", f"{cost:.6f}"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_before_any_count_pays_for_its_prompt(
    serve, start_engine, stream
):
    gateway = await serve({"m": (engine := await start_engine(hang))}, [tenant("a")], **ADMIN)
    fields = {"path": "/v1/completions", "prompt": "word" * 500, "stream": stream}
    leaving = asyncio.create_task(ask(gateway, "a", **fields))
    await await_until(lambda: engine.open_requests)
    leaving.cancel()
    await await_until(gateway.idle)
    [[*counts, output]] = await rows(gateway)
    assert counts == ["a", "m", "1", "500", "0"]
    assert output == "0" or not stream


async def test_the_export_needs_the_admin_key_and_real_days(serve, start_engine):
    engines = {"m": await start_engine()}
    gateway = await serve(engines, [tenant("a")], **ADMIN, api_keys=("key-of-install",))
    assert [(await export(gateway, who)).status_code for who in ("a", "install")] == [401, 401]
    for query in {"since": "yesterday"}, {"since": "2026-02-01", "until": "2026-01-01"}:
        assert (await export(gateway, **query)).status_code == 400
    assert (await export(gateway)).headers["x-tokenyard-durable"] == "false"
    assert "TOKENYARD_ADMIN_KEY" in (await export(await serve(engines))).text


async def test_a_newer_or_broken_file_is_left_alone_and_requests_go_on(
    serve, start_engine, tmp_path
):
    with sqlite3.connect(file := tmp_path / "usage.sqlite") as database:
        database.execute("PRAGMA user_version = 2")
    for content in file.read_bytes(), b"not a database" * 100:
        file.write_bytes(content)
        gateway = await serve({"m": await start_engine()}, **ADMIN, state_dir=tmp_path)
        assert (await ask(gateway, None)).is_success
        assert str(file) in (await export(gateway)).json()["error"]["message"]
        gateway.stop.set()
        await gateway.task
        assert file.read_bytes() == content


@given(st.text('=+-@\t\r\n ,;"\N{FULLWIDTH EQUALS SIGN}a', max_size=8))
@example("=cmd|'/c calc'!A1")
def test_no_cell_starts_a_formula_whatever_the_delimiter(name):
    page = as_csv([("run", ("2026-01-01", name, name), Used(1, -2))])
    assert len(list(csv.reader(io.StringIO(page)))) == 2
    assert not re.search(r'(^|[,;\t\r\n])[\s"]*[=+@\N{FULLWIDTH EQUALS SIGN}-]', page)


async def test_old_days_leave_memory_and_stay_in_the_export_and_the_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_WRITE_EVERY_S", 0.01)
    monkeypatch.setattr(recorder, "_RETIRE_EVERY_S", 0.001)
    writer, reader = (recorder.UsageRecorder(Settings(state_dir=tmp_path)) for _ in range(2))
    writing = asyncio.create_task(writer.run())

    def days_in(each):
        return each.export(date.min, date.max, None, lambda rows: [it[1][0] for it in rows])

    for day in "1970-01-03", "1970-01-31":
        now = datetime.fromisoformat(f"{day}T23:59:59Z").timestamp()
        monkeypatch.setattr(recorder, "time", SimpleNamespace(time=lambda now=now: now))
        writer.record("a", "m", None, 1.0)

        async def is_written(day=day):
            return day in await days_in(reader)

        await await_until(is_written)
    writing.cancel()
    await asyncio.wait([writing])
    assert await days_in(writer) == ["1970-01-03", "1970-01-31"]
    assert sum(used.requests for _, used in writer.served()) == 2
