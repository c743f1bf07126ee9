"""A pod in a long prefill is left to work, and a hung one loses its requests."""

import asyncio
import itertools

import pytest

from tests.support.engines import SimulatedEngine
from tests.support.routers import CPU, GPU, prompt, router_for, teach
from tests.support.scripted_engine import DONE, chunk, hang, model_on, streams
from tokenyard_gateway.discovery.source import Backend, ServedModel
from tokenyard_gateway.fleet import monitor
from tokenyard_gateway.fleet.catalogue import Catalogue
from tokenyard_gateway.fleet.health import Fault, PodHealth
from tools.waiting import await_until

CHAT = "/v1/chat/completions"
STREAM = {"model": "m", "messages": [{"role": "user", "content": "hello"}], "stream": True}
ANSWER = streams(chunk("b", "stop"), DONE)


@pytest.fixture(autouse=True)
def ten_times_as_fast(monkeypatch):
    for limit in "_SILENCE_S", "_PROBE_TIMEOUT_S":
        monkeypatch.setattr(monitor, limit, 0.5)
    monkeypatch.setattr(Catalogue, "_scrape_interval_s", lambda _: 0.1)


def rising(steps=10**6):
    """KV in use, which rises at each of so many scrapes and then stands still."""
    scrapes = itertools.count()
    return lambda: min(next(scrapes), steps) / 10**6


async def test_a_long_prefill_is_neither_ejected_nor_timed_out(
    start_engine, start_gateway, tmp_path
):
    flags = ("--max-num-batched-tokens", 256, "--max-num-seqs", 8, "--speed", 0.2)
    body = {"model": "m", "prompt": [1] * 10_000, "max_tokens": 1, "stream": True}
    with SimulatedEngine(tmp_path, *flags, model="m") as engine:
        busy = Backend("busy", engine.url)
        gateway = await start_gateway(ServedModel("m", (busy,)), first_token_timeout_s=1)
        asking = asyncio.create_task(gateway.http.post("/v1/completions", json=body))
        await await_until(lambda: gateway.metric("backend_in_flight_requests"))
        gateway.publish([ServedModel("m", (busy, (await start_engine()).backend))])
        assert (await asking).content.endswith(DONE)
    assert await gateway.metric("ttft_seconds_sum") > 1.5
    assert await gateway.metric("ejections_total") == await gateway.metric("retries_total") == 0


@pytest.mark.parametrize("prefill_steps", [0, 15])
async def test_requests_leave_a_hung_gpu_whose_web_server_lives(fleet, start_engine, prefill_steps):
    async def stalls(request):
        is_streamed = (await request.json()).get("stream")
        return await (streams(chunk("a"), hang) if is_streamed else hang)(request)

    gateway, [hung] = await fleet(stalls, first_token_timeout_s=3600, idle_timeout_s=3600)
    hung.kv_usage = rising(prefill_steps)
    bodies = STREAM, STREAM | {"stream": False}
    calls = [asyncio.create_task(gateway.http.post(CHAT, json=body)) for body in bodies]
    await await_until(lambda: len(hung.requests) == 2)
    gateway.publish([model_on(hung, await start_engine(ANSWER))])
    for reply in await asyncio.gather(*calls):
        assert reply.content.endswith(DONE)
    assert hung.kv_usage() == prefill_steps / 10**6
    assert await gateway.metric("resumes_total") == await gateway.metric("retries_total") == 1


async def test_a_step_that_looks_like_a_hang_on_every_pod_is_waited_for_on_the_second(fleet):
    step_ends = asyncio.Event()

    async def one_long_step(request):
        await step_ends.wait()
        return await ANSWER(request)

    async def ejected(count):
        return await gateway.metric("backend_available") == 3 - count

    gateway, engines = await fleet(*[one_long_step] * 3)
    for engine in engines:
        engine.kv_usage = rising(0)
    asking = asyncio.create_task(gateway.http.post(CHAT, json=STREAM))
    await await_until(lambda: ejected(2))
    for engine in engines:
        engine.kv_usage = rising()
    await await_until(lambda: ejected(0), "pods that show work to return, though probes wait")
    step_ends.set()
    assert (await asking).content.endswith(DONE)
    assert await gateway.metric("retries_total") == 1


async def test_a_stream_that_anothers_prefill_holds_up_is_not_timed_out(fleet):
    async def held_up(_):
        scrapes = []
        engine.kv_usage = lambda: scrapes.append(None) or len(scrapes) / 100
        await await_until(lambda: len(scrapes) > 15)

    gateway, [engine] = await fleet(
        streams(chunk("a"), held_up, chunk("b", "stop"), DONE), idle_timeout_s=0.8
    )
    assert (await gateway.http.post(CHAT, json=STREAM)).content.endswith(DONE)


@pytest.mark.parametrize(("speed", "least_s", "most_s"), [(GPU, 0, 10), (CPU, 40, 1000)])
def test_patience_follows_the_step_that_the_latency_model_expects(speed, least_s, most_s):
    router = router_for("a")
    now = teach(router, {"a": speed})
    sent = router.route(prompt(400_000), now, may_wait=False)
    assert (
        least_s < PodHealth().patience_s(now, router.replicas.longest_chunk_s("a", 8192)) < most_s
    )
    router.first_token(sent, now + 1)
    assert router.replicas.longest_chunk_s("a", 8192) == 0


@pytest.mark.parametrize(("was_hung", "patience_s"), [(False, 12), (True, 0)])
def test_patience_follows_a_long_step_for_a_while_and_never_a_hang(was_hung, patience_s):
    health = PodHealth()
    health.asked(100)
    health.stood_still(108, in_flight=1)
    if was_hung:
        health.failed(Fault.TIMEOUT, 108)
    health.stepped(109, made_tokens=False)
    assert health.patience_s(110, 0) == patience_s
    assert health.patience_s(1000, 0) == 0
