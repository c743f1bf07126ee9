"""Flex requests yield to online ones, and their clients cannot tell."""

import asyncio

import openai
import pytest
from openai.types.chat import ChatCompletion

from tests.support.engines import SimulatedEngine
from tests.support.scripted_engine import DONE, chunk, hang, in_turn, model_on, replies, streams
from tokenyard_core.wire.demand import GatewayReport
from tokenyard_gateway.discovery.source import Backend, ServedModel
from tools.waiting import await_until

MESSAGES = [{"role": "user", "content": "Tell me a story."}]
TOOLS = [{"name": "clock", "parameters": {"type": "object", "properties": {}}}]
FLEX = {"service_tier": "flex"}
TOKENS = 120
NO_ROOM = {"slo_tpot_s": 1e-6, "policy": "round-robin"}
"""Any online request then needs a whole pod."""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    flags = ("--speed", 2, "--enable-scale-out")
    with SimulatedEngine(tmp_path_factory.mktemp("engine"), *flags, model="m") as engine:
        yield engine


@pytest.fixture
async def gateway(engine, start_gateway):
    model = ServedModel("m", (Backend("pod", engine.url),), **NO_ROOM)
    return await start_gateway(model, demand_key="key")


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
    reply = await client.completions.create(
        model="m", prompt="Once", max_tokens=TOKENS, temperature=0, extra_body=fields
    )
    return getattr(reply, "service_tier", None), (reply.choices[0].text, reply.usage.total_tokens)


async def response(client, **fields):
    reply = await client.responses.create(
        model="m", input="Hello", max_output_tokens=TOKENS, temperature=0, **fields
    )
    return reply.service_tier, (reply.output_text, reply.status, reply.usage.output_tokens)


def ask(gateway, **fields):
    body = {"model": "m", "messages": MESSAGES, "max_tokens": 30, **fields}
    return asyncio.create_task(gateway.http.post("/v1/chat/completions", json=body))


def made(engine):
    return engine.metric("vllm:generation_tokens_total")


async def interrupt(gateway, engine, after_tokens):
    await await_until(lambda: made(engine) >= after_tokens, "the flex request to be under way")
    assert (await ask(gateway, messages=[{"role": "user", "content": "Hi"}])).status_code == 200


async def demand(gateway):
    reply = await gateway.http.get(f"{gateway.admin_url}/demand", headers={"x-api-key": "key"})
    return GatewayReport.from_json(reply.content).models["m"]


@pytest.mark.parametrize("call", [chat, chat_stream, completion, response])
async def test_an_evicted_request_goes_on_to_the_same_answer(gateway, engine, client, call):
    tier, expected = await call(client)
    assert tier != "flex"
    before = made(engine)
    answer = asyncio.create_task(call(client, **FLEX))
    await interrupt(gateway, engine, before + 30)
    assert await answer == ("flex", expected)
    assert await gateway.metric("evictions_total") == 1
    assert made(engine) - before < TOKENS + 30 + 20, "what it had made is not made again"
    assert await gateway.metric("tokens_total", kind="output") == 2 * TOKENS + 30


async def test_an_unstreamed_tool_call_is_the_same_as_online(client):
    fields = {"tools": [{"type": "function", "function": it} for it in TOOLS]}
    _, expected = await chat(client, **fields, tool_choice="required")
    assert expected[0][1]
    assert await chat(client, **fields, tool_choice="required", **FLEX) == ("flex", expected)


async def test_an_answer_that_cannot_be_continued_starts_again(gateway, engine):
    answer = ask(gateway, n=2, max_tokens=TOKENS, **FLEX)
    await interrupt(gateway, engine, made(engine) + 20)
    assert (await answer).json()["usage"]["completion_tokens"] == 2 * TOKENS
    assert await gateway.metric("evictions_total") == 1


async def test_a_stream_that_cannot_be_continued_is_left_to_end(gateway, engine):
    answer = ask(gateway, n=2, max_tokens=TOKENS, stream=True, **FLEX)
    await interrupt(gateway, engine, made(engine) + 20)
    assert (await answer).content.endswith(DONE)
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
    await await_until(pod.requests, "the flex request to arrive")
    other = ask(gateway)
    await await_until(lambda: gateway.metric("background_queued_requests"), "its eviction")
    online_ends.set()
    assert (await other).status_code == (await answer).status_code == 200
    assert [each.json().get("stream") for each in pod.requests()] == [True, None, None]


async def test_it_is_refused_after_the_stated_wait_and_is_no_demand(fleet):
    gateway, [pod] = await fleet(hang, model=NO_ROOM, flex_wait_s=0.05, demand_key="key")
    online = ask(gateway)
    await await_until(pod.requests, "the online request to arrive")
    refused = await ask(gateway, **FLEX)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "resource_unavailable")
    assert "0.05 s" in refused.text
    assert refused.headers["retry-after"]
    counters = (await demand(gateway)).counters
    assert (sum(counters.offered), counters.missed, len(pod.requests())) == (1, 0, 1)
    assert await gateway.metric("slo_requests_total") == 0
    online.cancel()


async def test_it_waits_for_a_sleeping_model(start_gateway, engine):
    gateway = await start_gateway(model_on(may_sleep=True), demand_key="key")
    answer = ask(gateway, **FLEX)
    await await_until(lambda: gateway.metric("background_queued_requests"), "it to wait")
    report = await demand(gateway)
    assert (report.background, report.held, report.queued) == (1, 0, 0)
    gateway.publish([ServedModel("m", (Backend("pod", engine.url),))])
    assert (await answer).json()["service_tier"] == "flex"


async def test_an_engines_refusal_reaches_the_client(gateway):
    refused = await ask(gateway, max_tokens=10**7, **FLEX)
    assert (refused.status_code, "context" in refused.text) == (400, True)
