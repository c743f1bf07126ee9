"""Gateways joined by a real Redis."""

import asyncio
import logging

import msgspec
import pytest
import redis
from typer.testing import CliRunner

from tests.support.gateways import GatewayProcess
from tests.support.scripted_engine import chunk, hang, model_on, streams
from tokenyard.main import app
from tokenyard_gateway.fleet.peer_messages import CHANNEL, PeerCodec
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.types import ReplicaInfo, RoutingRequest
from tokenyard_gateway.transport import redis_channel
from tools.waiting import await_until


async def reaches(gateway, metric, value):
    async def has_it():
        return await gateway.metric(metric) == value

    await await_until(has_it, f"{metric} to be {value}")


async def pod_for(gateway, text):
    reply = await gateway.http.post("/v1/completions", json={"prompt": text * 640})
    assert reply.status_code == 200
    return reply.headers["x-tokenyard-backend"]


@pytest.fixture
def pair(start_engine, start_gateway, redis_server, monkeypatch):
    monkeypatch.setattr(redis_channel, "_RETRY_S", 0.05)

    async def start(handler=None, url=redis_server.url):
        model = model_on(*[await start_engine(handler) for _ in range(4)], policy="prefix")
        gateways = [await start_gateway(model, redis_url=url) for _ in range(2)]
        for gateway in gateways:
            await reaches(gateway, "redis_connected", 1)
        return gateways

    return start


async def assert_prefixes_are_shared(first, second, texts):
    known = await second.metric("backend_cached_blocks")
    pods = [await pod_for(first, text) for text in texts]
    await reaches(second, "backend_cached_blocks", known + 10 * len(texts))
    assert [await pod_for(second, text) for text in texts] == pods


async def test_a_prompt_goes_where_another_gateway_sent_it_and_no_text_reaches_redis(
    pair, redis_server
):
    first, second = await pair()
    with redis.Redis.from_url(redis_server.url) as client, client.pubsub() as listener:
        listener.subscribe(f"{CHANNEL}:0")
        await assert_prefixes_are_shared(first, second, "abcdef")
        heard = [each["data"] for each in iter(listener.get_message, None)][1:]
        assert heard
        assert b"aaaaaaaa" not in b"".join(heard)
        for key in client.scan_iter():
            assert key.startswith(b"tokenyard:usage:")
            stored = client.hgetall(key) if client.type(key) == b"hash" else client.dump(key)
            assert "aaaaaaaa" not in repr([key, stored])


async def test_load_is_shared_while_a_stream_is_open(pair):
    first, second = await pair(streams(chunk("Hi"), hang))
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    async with first.http.stream("POST", "/v1/chat/completions", json=body):
        await reaches(second, "backend_other_in_flight_requests", 1)
        assert await first.metric("backend_other_in_flight_requests") == 0
    await reaches(second, "backend_other_in_flight_requests", 0)


async def test_requests_go_on_while_redis_hangs_or_is_down_and_gateways_rejoin(
    pair, redis_server, monkeypatch
):
    first, second = await pair()
    with redis_server.frozen(), monkeypatch.context() as patch:
        patch.setattr(redis_channel, "_TIMEOUT_S", 0.2)
        while await first.metric("redis_connected"):
            await pod_for(first, "")
        await pod_for(second, "")
    await reaches(first, "redis_connected", 1)
    redis_server.kill()
    for gateway in (first, second):
        await reaches(gateway, "redis_connected", 0)
        await pod_for(gateway, "")
    await asyncio.to_thread(redis_server.start)
    for gateway in (first, second):
        await reaches(gateway, "redis_connected", 1)
    await assert_prefixes_are_shared(first, second, "abc")


def placing(**changes):
    router = Router()
    router.set_replicas([ReplicaInfo("pod-0")])
    router.drain_updates(0)
    router.route(RoutingRequest([1], 64), 0)
    updates = router.drain_updates(0)
    updates.placed[0] = msgspec.structs.replace(updates.placed[0], **changes)
    return {"m": updates}


async def test_garbage_is_ignored_with_one_warning(pair, redis_server, caplog):
    first, second = await pair()
    impossible = [{"prompt_tokens": -1}, {"cached_tokens": 2**60}, {"blocks": list(range(1000))}]
    garbage = [b"", b"\xc1", b"\x91" * 100_000, b"\x93\xa1\xff\x01\x80"]
    garbage += [PeerCodec().write(placing(**changes)) for changes in impossible]
    with redis.Redis.from_url(redis_server.url) as client:
        client.set(f"{CHANNEL}:0", "a key of the same name")
        for data in garbage:
            assert client.publish(f"{CHANNEL}:0", data) == 2
    await assert_prefixes_are_shared(first, second, "ab")
    warnings = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert [text.partition(":")[0] for text in warnings] == [
        "Ignoring what no gateway wrote to Redis"
    ] * 2


def test_a_gateway_hears_neither_itself_nor_an_overtaken_message():
    sender, listener = PeerCodec(), PeerCodec()
    older, newer = sender.write(placing()), sender.write(placing())
    assert sender.read(older) is None
    assert listener.read(newer).by_model["m"].placed[0].replica == "pod-0"
    assert listener.read(older) is None


async def test_a_wrong_password_is_reported_and_never_logged(start_engine, redis_server, tmp_path):
    engine = await start_engine()
    env = {"TOKENYARD_REDIS_URL": redis_server.url.replace("//", "//:hunter%402@") + "/3"}
    gateway = GatewayProcess(tmp_path, [engine.backend.url], env=env)
    with redis.Redis.from_url(redis_server.url) as client:
        client.config_set("requirepass", "another")
        await asyncio.to_thread(gateway.start)
        try:
            await await_until(lambda: "Routing without Redis" in gateway.output(), "a warning")
            client.config_set("requirepass", "hunter@2")
            await await_until(lambda: gateway.metric("redis_connected"), "it to join")
            assert client.pubsub_channels("*routing*") == [f"{CHANNEL}:3".encode()]
            assert gateway.stop() == 0
        finally:
            gateway.kill()
    assert "hunter" not in gateway.output()


@pytest.mark.parametrize(
    "url",
    [
        "hunter2@localhost",
        "http://:hunter2@localhost",
        "redis://:hunter2/x@localhost",
        "redis://localhost:1/hunter2@localhost",
        "redis://:hunter2@localhost:port",
        "redis://:hunter2@localhost/one",
        "redis://:hunter2@localhost?pasword=hunter2",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    flags = ["gateway", "--backend", "127.0.0.1:1", "--redis", url]
    result = CliRunner(env={"COLUMNS": "300"}).invoke(app, flags)
    assert result.exit_code == 2
    assert "percent-encode" in result.output
    assert "hunter2" not in result.output
