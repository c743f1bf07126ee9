"""Flex requests yield to online ones, and their clients cannot tell."""

import asyncio
import re

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.engines import SimulatedEngine
from tests.support.scripted_engine import (
    DONE,
    USAGE,
    Cutter,
    chunk,
    event,
    hang,
    in_turn,
    model_on,
    replies,
    streams,
)
from tokenyard_core.wire.demand import GatewayReport
from tokenyard_gateway.discovery.source import Backend, ServedModel
from tokenyard_gateway.routing.router import Router
from tools.waiting import await_until

MESSAGES = [{"role": "user", "content": "Tell me a story."}]
TOOLS = [{"name": "clock", "parameters": {"type": "object", "properties": {}}}]
FLEX = {"service_tier": "flex"}
TOKENS = 120
NO_ROOM = {"slo_tpot_s": 1e-6, "policy": "round-robin"}
"""Any online request then needs a whole pod."""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    flags = ("--speed", 1000, "--enable-scale-out")
    with SimulatedEngine(tmp_path_factory.mktemp("engine"), *flags, model="m") as engine:
        yield engine


class Pod(Cutter):
    """Relays the engine. Once `stalls` is set, the next answer stops part of the way through."""

    def __init__(self, url):
        super().__init__(url)
        self.stalls = False
        self.stalled, self.goes_on = asyncio.Event(), asyncio.Event()
        self.limits = []

    async def __call__(self, request):
        body = await request.text()
        if "online" in body:
            await self.goes_on.wait()
            return await replies()(request)
        self.limits += map(int, re.findall(r'"max_tokens": ?(\d+)', body))
        if not self.stalls or request.path.endswith(("render", "tokenize")):
            return await super().__call__(request)
        self.stalls = False
        reply = await self.http.post(self.url + request.path, json=await request.json())
        if "event-stream" not in reply.headers["content-type"]:
            await self._stall(request)
            return await super().__call__(request)
        events = [each + b"\n\n" for each in reply.content.split(b"\n\n")[:-1]]
        return await streams(b"".join(events[:40]), self._stall, b"".join(events[40:]))(request)

    async def _stall(self, request):
        self.stalled.set()
        await self.goes_on.wait()


@pytest.fixture
def pod(engine):
    return Pod(engine.url)


@pytest.fixture(params=["token routes", "plain"])
async def gateway(request, pod, start_engine, start_gateway):
    scripted = await start_engine(pod)
    scripted.routes.clear()
    scripted.has_token_routes = request.param == "token routes"
    gateway = await start_gateway(model_on(scripted, **NO_ROOM))
    pod.http = gateway.http
    return gateway


@pytest.fixture
async def client(gateway):
    async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="-", max_retries=0) as made:
        yield made


async def chat(client, **fields):
    reply = await client.chat.completions.create(
        model="m", messages=MESSAGES, max_tokens=TOKENS, temperature=0, **fields
    )
    ChatCompletion.model_validate(reply.to_dict())
    [choice], usage = reply.choices, reply.usage
    calls = [(it.function.name, it.function.arguments) for it in choice.message.tool_calls or ()]
    said = choice.message.content or None, calls, choice.finish_reason
    return reply.service_tier, (said, usage.prompt_tokens, usage.completion_tokens)


async def chat_stream(client, **fields):
    stream = await client.chat.completions.create(
        model="m", messages=MESSAGES, max_tokens=TOKENS, temperature=0, stream=True, **fields
    )
    chunks = [each async for each in stream]
    [tier] = {each.service_tier for each in chunks}
    return tier, "".join(each.choices[0].delta.content or "" for each in chunks)


async def completion(client, **fields):
    body = {"model": "m", "prompt": "Once", "max_tokens": TOKENS, "temperature": 0, **fields}
    reply = await client.post("/completions", cast_to=Completion, body=body)
    return getattr(reply, "service_tier", None), (reply.choices[0].text, reply.usage.total_tokens)


async def response(client, **fields):
    reply = await client.responses.create(
        model="m", input="Hello", max_output_tokens=TOKENS, temperature=0, **fields
    )
    assert reply.id.startswith("resp_")
    return reply.service_tier, (reply.output_text, reply.status, reply.usage.output_tokens)


def ask(gateway, **fields):
    body = {"model": "m", "messages": MESSAGES, "max_tokens": 30, **fields}
    return asyncio.create_task(gateway.http.post("/v1/chat/completions", json=body))


async def evict(gateway, pod):
    await pod.stalled.wait()
    online = ask(gateway, user="online")
    await await_until(lambda: gateway.metric("evictions_total"), "the eviction")
    pod.goes_on.set()
    assert (await online).status_code == 200


async def demand(gateway):
    reply = await gateway.http.get(f"{gateway.admin_url}/demand", headers={"x-api-key": "key"})
    return GatewayReport.from_json(reply.content).models["m"]


@pytest.mark.parametrize("call", [chat, chat_stream, completion, response])
async def test_an_evicted_request_goes_on_to_the_same_answer(gateway, pod, client, call):
    tier, expected = await call(client)
    assert tier != "flex"
    pod.stalls = True
    answer = asyncio.create_task(call(client, **FLEX))
    await evict(gateway, pod)
    assert await answer == ("flex", expected)
    assert await gateway.metric("evictions_total") == 1
    assert pod.limits[-1] < TOKENS - 30, "what it had made is not made again"
    assert (
        await gateway.metric("tokens_total", kind="output")
        == 2 * TOKENS + USAGE["completion_tokens"]
    )


async def test_an_unstreamed_tool_call_is_the_same_as_online(client):
    fields = {"tools": [{"type": "function", "function": it} for it in TOOLS]}
    _, expected = await chat(client, **fields, tool_choice="required")
    assert expected[0][1]
    assert await chat(client, **fields, tool_choice="required", **FLEX) == ("flex", expected)


async def test_an_answer_that_cannot_be_continued_starts_again(gateway, pod):
    pod.stalls = True
    answer = ask(gateway, n=2, max_tokens=TOKENS, **FLEX)
    await evict(gateway, pod)
    assert (await answer).json()["usage"]["completion_tokens"] == 2 * TOKENS
    assert await gateway.metric("evictions_total") == 1


async def test_a_stream_that_cannot_be_continued_is_left_to_end(gateway, pod, monkeypatch):
    asked, evictions = [], Router.evictions
    monkeypatch.setattr(Router, "evictions", lambda *it: asked.append(evictions(*it)) or asked[-1])
    pod.stalls = True
    body = {"model": "m", "messages": MESSAGES, "n": 2, "max_tokens": TOKENS, "stream": True}
    async with gateway.http.stream("POST", "/v1/chat/completions", json=body | FLEX) as answer:
        online = ask(gateway, user="online")
        await await_until(lambda: any(asked), "the router to ask for its room")
        pod.goes_on.set()
        assert (await answer.aread()).endswith(DONE)
    assert (await online).status_code == 200
    assert await gateway.metric("evictions_total") == 0


async def test_reasoning_without_token_routes_is_asked_for_again_whole(fleet):
    thinking = streams(chunk(reasoning="Hm"), hang)
    whole = replies(body={"object": "chat.completion", "choices": []})
    online_ends = asyncio.Event()

    async def online(request):
        await online_ends.wait()
        return await replies()(request)

    gateway, [pod] = await fleet(in_turn(thinking, online, whole), model=NO_ROOM)
    answer = ask(gateway, **FLEX)
    await await_until(lambda: pod.requests, "the flex request to arrive")
    other = ask(gateway)
    await await_until(lambda: gateway.metric("background_queued_requests"), "its eviction")
    online_ends.set()
    assert (await other).status_code == (await answer).status_code == 200
    assert [each.json.get("stream") for each in pod.requests] == [True, None, None]


async def test_it_is_refused_after_the_stated_wait_and_is_no_demand(fleet):
    gateway, [pod] = await fleet(hang, model=NO_ROOM, flex_wait_s=0.05, demand_key="key")
    online = ask(gateway)
    await await_until(lambda: pod.requests, "the online request to arrive")
    refused = await ask(gateway, **FLEX)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "resource_unavailable")
    assert "0.05 s" in refused.text
    assert refused.headers["retry-after"]
    counters = (await demand(gateway)).counters
    assert (sum(counters.offered), counters.missed, len(pod.requests)) == (1, 0, 1)
    assert await gateway.metric("slo_requests_total") == 0
    online.cancel()


async def test_those_that_wait_leave_memory_for_online_requests(start_engine, start_gateway):
    models = model_on(await start_engine()), model_on(name="asleep", may_sleep=True)
    gateway = await start_gateway(*models, body_memory_bytes=2**20, max_body_bytes=2**20)
    large = {"messages": [{"role": "user", "content": "word " * 20_000}]}
    flood = []

    async def is_taken_in():
        waiting = await gateway.metric("background_queued_requests")
        return waiting + sum(it.done() for it in flood) == len(flood)

    for _ in range(12):
        flood.append(ask(gateway, model="asleep", **large, **FLEX))
        await await_until(is_taken_in)
    assert (await ask(gateway, **large)).status_code == 200
    assert not flood[0].done()
    assert flood[-1].result().json()["error"]["code"] == "resource_unavailable"
    for each in flood:
        each.cancel()


async def test_it_waits_for_a_sleeping_model(start_gateway, engine):
    gateway = await start_gateway(model_on(may_sleep=True), demand_key="key")
    answer = ask(gateway, **FLEX)
    await await_until(lambda: gateway.metric("background_queued_requests"), "it to wait")
    report = await demand(gateway)
    assert (report.background_queued, report.held, report.queued) == (1, 0, 0)
    gateway.publish([ServedModel("m", (Backend("pod", engine.url),))])
    assert (await answer).json()["service_tier"] == "flex"


@pytest.mark.parametrize("in_stream", [False, True])
async def test_an_engines_refusal_reaches_the_client(fleet, in_stream):
    error = {"error": {"code": 400, "message": "No."}}
    gateway, _ = await fleet(in_turn(*[streams(event(error))] * in_stream, replies(400, error)))
    refused = await ask(gateway, **FLEX)
    assert (refused.status_code, refused.json()) == (400, error)
