"""Gateways that share a store, and stop, freeze or lose it at the worst moments."""

import asyncio
import itertools
import os

import openai
import pytest

from tests.support.batches import ended, numbered, reaches, results, submit, upload, usage_of
from tests.support.scripted_engine import hang, in_turn, model_on, replies
from tests.support.tenants import tenant
from tokenyard_gateway.batches import sending, worker
from tokenyard_gateway.batches.store import Store
from tools.waiting import await_until

REQUESTS = 2


async def slowly(request):
    await asyncio.sleep(0.03)
    return await replies()(request)


class Fault:
    """Comes between a gateway whose store is reached through `faulty`, and that store."""

    def __init__(self, monkeypatch, tmp_path):
        (tmp_path / "files").mkdir()
        (link := tmp_path / "faulty").symlink_to(tmp_path / "files")
        self.url = str(link)
        self.thawed = asyncio.Event()
        self._monkeypatch = monkeypatch
        self.thaw()
        self.kind, self.writes_left = None, -1
        put, get = Store.put, Store.get

        async def faulty_put(store, path, data, **options):
            if not store._url.startswith(self.url):
                return await put(store, path, data, **options)
            await self.thawed.wait()
            is_counted = not path.startswith("gateways/")
            self.writes_left -= is_counted
            is_struck = is_counted and self.writes_left == 0
            is_written = await put(store, path, data, **options)
            if is_struck and self.kind == "freezes after":
                await self._freeze()
            if is_struck and self.kind == "hears no reply to":
                raise store.failure("timed out")
            return is_written

        async def faulty_get(store, path):
            if store._url.startswith(self.url):
                await self.thawed.wait()
            return await get(store, path)

        monkeypatch.setattr(Store, "put", faulty_put)
        monkeypatch.setattr(Store, "get", faulty_get)

    def thaw(self):
        self._monkeypatch.setattr(worker, "SILENCE_S", 3600)
        self.thawed.set()

    async def _freeze(self):
        self._monkeypatch.setattr(worker, "SILENCE_S", 0)
        self.thawed.clear()
        await self.thawed.wait()


@pytest.fixture
def pair(start_engine, start_gateway, shared, connect):
    async def start(handler, first=None):
        engine = await start_engine(handler)
        one = await start_gateway(model_on(engine), **shared | (first or {}))
        other = await start_gateway(model_on(engine), **shared)
        return engine, (one, other), (await connect(one), await connect(other))

    return start


@pytest.mark.parametrize("kind", ["freezes after", "hears no reply to"])
async def test_whichever_write_goes_wrong_each_request_counts_once(
    pair, monkeypatch, tmp_path, kind
):
    """A frozen gateway is as good as dead, until it wakes and believes that it has the batch."""
    monkeypatch.setattr(sending, "_OPEN_PER_POD", 1)
    fault = Fault(monkeypatch, tmp_path)
    _, (faulty, sound), (maker, client) = await pair(slowly, {"files_url": fault.url})
    file = await upload(client, numbered(REQUESTS))
    asked = {"input_file_id": file.id, "endpoint": "/v1/chat/completions"}

    async def is_at_rest():
        fault.thaw()
        is_open = any(names for _, _, names in os.walk(tmp_path / "files/v1/open"))
        return not (is_open or await faulty.metric("open_batches"))

    for number in itertools.count(1):
        # Making the batch takes two writes.
        fault.kind, fault.writes_left = kind, 2 + number
        batch = await ended(client, await maker.batches.create(**asked, completion_window="1h"))
        output, _ = await results(client, batch)
        assert (batch.status, len(output)) == ("completed", REQUESTS)
        bill = {("(none)", "m"): tuple(number * REQUESTS * it for it in (1, 7, 2))}
        assert await usage_of(sound) == bill
        await await_until(is_at_rest)
        assert await usage_of(faulty) == bill
        assert (await results(client, await client.batches.retrieve(batch.id)))[0] == output
        if fault.writes_left > 0:
            break
    assert number > 7


async def test_a_gateway_that_stops_hands_over_at_once(pair, monkeypatch):
    monkeypatch.setattr(worker, "SILENCE_S", 3600)
    engine, (one, _), (maker, client) = await pair(in_turn(replies(), hang))
    batch = await submit(maker, numbered(REQUESTS))
    await reaches(client, batch, lambda it: it.request_counts.completed)
    await await_until(lambda: len(engine.requests) == REQUESTS)
    engine.handler = replies()
    one.stop.set()
    output, _ = await results(client, await ended(client, batch))
    assert (len(output), len(engine.requests)) == (REQUESTS, 2 * REQUESTS - 1)


async def test_a_store_that_ignores_conditions_runs_no_batch(serving, monkeypatch, caplog):
    put = Store.put
    monkeypatch.setattr(Store, "put", lambda store, path, data, **_: put(store, path, data))
    client, _, _ = await serving()
    with pytest.raises(openai.InternalServerError):
        await submit(client, numbered(1))
    assert "does not honour conditional writes" in caplog.text


async def test_any_gateway_can_cancel(pair):
    engine, _, (maker, client) = await pair(hang)
    batch = await submit(maker, numbered(REQUESTS))
    await await_until(lambda: engine.open_requests)
    await client.batches.cancel(batch.id)
    batch = await ended(client, batch)
    assert (batch.status, len((await results(client, batch))[1])) == ("cancelled", REQUESTS)


async def test_a_gateway_in_front_of_other_models_leaves_it(
    start_engine, start_gateway, shared, connect
):
    engine = await start_engine(hang)
    first = await start_gateway(model_on(engine), **shared)
    stranger = await start_gateway(model_on(await start_engine(hang), name="other"), **shared)
    client = await connect(stranger)
    batch = await submit(await connect(first), numbered(1))
    await await_until(lambda: engine.open_requests)
    first.stop.set()
    await first.task
    # It takes a few rounds for this one to expire, and the stranger looks at both in each.
    await ended(client, await submit(client, numbered(1, model="other"), window="2s"))
    engine.handler = replies()
    await start_gateway(model_on(engine), **shared)
    assert (await ended(client, batch)).request_counts.completed == 1


async def test_one_whose_tenant_has_lost_its_model_is_carried_to_an_end(pair, connect):
    engine, (one, other), _ = await pair(hang)
    one.publish(one._fleet, [tenant("a")])
    other.publish(other._fleet, [tenant("a", models=["another"])])
    batch = await submit(await connect(one, "key-of-a"), numbered(1))
    await await_until(lambda: engine.open_requests)
    one.stop.set()
    client = await connect(other, "key-of-a")
    _, errors = await results(client, await ended(client, batch))
    assert errors["r0"]["response"]["status_code"] == 404


async def test_a_bill_reaches_redis_though_it_was_down_when_the_batch_ended(
    start_engine, start_gateway, shared, connect, redis_server, tmp_path
):
    model, shared = model_on(await start_engine()), shared | {"redis_url": redis_server.url}
    first = await start_gateway(model, **shared | {"state_dir": tmp_path / "first"})
    client = await connect(first)
    redis_server.kill()
    await ended(client, await submit(client, numbered(REQUESTS)))
    first.stop.set()
    await first.task
    redis_server.start()
    second = await start_gateway(model, **shared | {"state_dir": tmp_path / "second"})
    assert await await_until(lambda: usage_of(second)) == {("(none)", "m"): (2, 14, 4)}
