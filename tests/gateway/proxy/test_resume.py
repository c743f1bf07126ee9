"""A stream outlives its pod, or ends with an error that clients raise."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web
from openai.types.chat import ChatCompletionChunk

from tests.support.engines import SimulatedEngine
from tests.support.scripted_engine import (
    DONE,
    Cutter,
    chunk,
    event,
    hang,
    in_turn,
    replies,
    reset,
    streams,
)
from tools.waiting import await_until

MESSAGES = [{"role": "user", "content": "Tell me a story."}]
STORY = {"model": "m", "messages": MESSAGES, "stream": True, "max_tokens": 60}
WITH_USAGE = {"stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def trimming_engine(tmp_path_factory):
    flags = ("--speed", 1000, "--trim-messages")
    with SimulatedEngine(tmp_path_factory.mktemp("engine"), *flags, model="m") as engine:
        yield engine


@pytest.fixture
async def client(stack):
    def connect(gateway):
        made = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="-", max_retries=0)
        stack.push_async_callback(made.close)
        return made

    return connect


@pytest.fixture
def cut_fleet(fleet, trimming_engine):
    async def start(*, tokenizes, pods=2):
        cutter = Cutter(trimming_engine.url)
        gateway, engines = await fleet(*[cutter] * pods)
        cutter.http = gateway.http
        for engine in engines if tokenizes else ():
            engine.routes.clear()
        return gateway, cutter

    return start


async def outcome(gateway, path, body):
    reply = await gateway.http.post(path, json=body)
    assert reply.content.endswith(DONE)
    chunks = [json.loads(each[6:]) for each in reply.text.split("\n\n")[:-2]]
    choices = [choice for each in chunks for choice in each["choices"]]
    assert len({(each["id"], each["object"], each["created"]) for each in chunks}) == 1
    if "chat" in path:
        for each in chunks:
            ChatCompletionChunk.model_validate(each, strict=True)
    usage = chunks[-1]["usage"]
    return {
        "pieces": [c["delta"].get("content") or "" if "delta" in c else c["text"] for c in choices],
        "token_ids": [token for c in choices for token in c.get("token_ids") or ()],
        "finishes": [c["finish_reason"] for c in choices if c["finish_reason"]],
        "usage": (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]),
    }


def whole(result):
    return {**result, "pieces": "".join(result["pieces"])}


@pytest.mark.parametrize(
    ("path", "fields", "tokenizes"),
    [
        ("/v1/chat/completions", {}, True),
        ("/v1/chat/completions", {}, False),
        ("/v1/chat/completions", {"return_token_ids": True}, False),
        ("/v1/chat/completions", {"max_tokens": None}, True),
        ("/v1/completions", {"prompt": "Once"}, True),
        ("/v1/completions", {"prompt": ["Once"]}, False),
        ("/v1/completions", {"prompt": [5, 6, 7]}, True),
    ],
)
async def test_a_cut_anywhere_gives_the_undisturbed_answer(cut_fleet, path, fields, tokenizes):
    gateway, cutter = await cut_fleet(tokenizes=tokenizes)
    body = {**STORY, **WITH_USAGE, **fields}
    if "prompt" in fields:
        del body["messages"]
    expected = await outcome(gateway, path, body)
    pieces = expected["pieces"]
    after_whitespace = [n + 1 for n, piece in enumerate(pieces) if piece.endswith("\n")]
    assert after_whitespace
    for count in {1, 2, 3, 17, *after_whitespace, len(pieces) - 1, len(pieces), len(pieces) + 1}:
        cutter.cuts = [count]
        assert whole(await outcome(gateway, path, body)) == whole(expected), count
        assert not cutter.cuts
        await outcome(gateway, path, body)
    assert await gateway.metric("resumes_total") >= 4


@pytest.mark.parametrize("tokenizes", [True, False])
async def test_a_stream_outlives_several_pods_and_is_charged_once(cut_fleet, tokenizes):
    gateway, cutter = await cut_fleet(tokenizes=tokenizes, pods=4)
    body = {**STORY, **WITH_USAGE, "max_tokens": None}
    expected = await outcome(gateway, "/v1/chat/completions", body)
    cutter.cuts = [10, 10, 10]
    assert whole(await outcome(gateway, "/v1/chat/completions", body)) == whole(expected)
    assert expected["finishes"] == ["stop"]
    await await_until(gateway.idle)
    assert await gateway.metric("tokens_total", kind="prompt") == 2 * expected["usage"][0]
    assert await gateway.metric("tokens_total", kind="output") == 2 * expected["usage"][1]


@pytest.mark.parametrize(
    "ending",
    [
        (reset,),
        (),
        (hang,),
        (chunk("", "abort"), DONE),
        (event({"error": {"message": "dead", "code": 500}}), DONE),
    ],
    ids=["reset", "clean close", "silence", "abort", "error event"],
)
async def test_every_kind_of_cut_is_continued(fleet, client, ending):
    script = in_turn(streams(chunk("One"), *ending), streams(chunk(" two", "stop", id="2"), DONE))
    gateway, _ = await fleet(script, script, idle_timeout_s=0.5)
    chunks = [each async for each in await client(gateway).chat.completions.create(**STORY)]
    assert "".join(each.choices[0].delta.content for each in chunks) == "One two"
    assert {each.id for each in chunks} == {"chatcmpl-1"}


@pytest.mark.parametrize("limit", [{}, {"max_tokens": None}])
@pytest.mark.parametrize(("engine", "left"), [("vllm", {"max_tokens": 15}), ("llamacpp", {})])
async def test_a_completion_with_no_limit_keeps_its_engines_default(fleet, limit, engine, left):
    script = in_turn(streams(event({"choices": [{"text": "One"}]}), reset), REST)
    gateway, engines = await fleet(script, script, model={"engine": engine})
    await gateway.http.post("/v1/completions", json={"prompt": "a", "stream": True, **limit})
    [resumed] = [r.json for e in engines for r in e.requests if r.json["prompt"] == "aOne"]
    assert {name: resumed[name] for name in resumed.keys() & {"max_tokens"}} == left


TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "first", "engine", "says"),
    [
        ({"tools": [TOOL]}, chunk("a"), "vllm", "--enable-scale-out"),
        ({"tools": [TOOL], "stop": "x"}, chunk("a"), "vllm", "--enable-scale-out"),
        ({"n": 2}, chunk("a"), "vllm", "more than one choice"),
        ({}, chunk(tool_calls=[{"index": 0}]), "vllm", "tool calls"),
        ({}, chunk(reasoning="hm"), "vllm", "reasoning"),
        ({"include_reasoning": False}, chunk("a"), "vllm", "reasoning"),
        ({"structured_outputs": {"regex": "a"}}, chunk(reasoning="a"), "vllm", "structured output"),
        ({"n": 2}, chunk("a", "stop"), "vllm", "more than one choice"),
        ({"logprobs": True}, chunk("a"), "vllm", "logprobs"),
        ({}, chunk("a"), "llamacpp", "this engine"),
        ({}, chunk("a"), "generic", "this engine"),
    ],
)
async def test_what_cannot_be_continued_raises(fleet, client, fields, first, engine, says):
    script = streams(first, reset)
    gateway, engines = await fleet(script, script, model={"engine": engine})
    stream = await client(gateway).chat.completions.create(**STORY, extra_body=fields)
    await anext(stream)
    with pytest.raises(openai.APIError, match=says):
        await anext(stream)
    assert sum(len(each.requests) for each in engines) == 1


@pytest.mark.parametrize("others", [(), (replies(400),), (replies(500),), (reset,)])
async def test_a_cut_that_no_pod_takes_over_raises(fleet, client, others):
    script = in_turn(streams(chunk("a"), reset), *others)
    gateway, _ = await fleet(*[script] * (1 + len(others)))
    with pytest.raises(openai.APIError, match="incomplete"):
        async for _ in await client(gateway).chat.completions.create(**STORY):
            pass


async def tokenize(request):
    return web.json_response({"tokens": [1, 2, 3] if "messages" in await request.json() else [9]})


REST = streams(
    event({"choices": [{"text": " two", "finish_reason": "length"}]}),
    event({"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 1}}),
    DONE,
)
MESSAGE = {"id": "1", "type": "message", "role": "assistant", "content": [], "model": "m"}
MESSAGES_CUT = streams(
    event({"type": "message_start", "message": {**MESSAGE, "usage": {"input_tokens": 3}}}),
    event(
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    ),
    event(
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "One"}}
    ),
    event({"type": "content_block_stop", "index": 0}),
    event({"type": "error", "error": {"type": "api_error", "message": "dead"}}),
)
PART = {"item_id": "i", "output_index": 0, "content_index": 0}
RESPONSE_START = (
    event({"type": "response.created", "response": {"id": "resp_1", "output": []}}),
    event({"type": "response.output_item.added", "output_index": 0, "item": MESSAGE}),
    event(
        {"type": "response.content_part.added", **PART, "part": {"type": "output_text", "text": ""}}
    ),
    event({"type": "response.output_text.delta", **PART, "delta": "One", "sequence_number": 3}),
)
RESPONSES_CUT = streams(*RESPONSE_START, reset)
COMPLETED = event({"type": "response.completed", "response": {"status": "completed"}})
MESSAGE_STOP = event({"type": "message_stop"})


async def dying_then_continuing(fleet, first):
    gateway, engines = await fleet(first, first)
    for engine in engines:
        engine.routes = {"/tokenize": tokenize, "/v1/completions": REST}
    return gateway, engines


async def test_an_anthropic_stream_is_continued(fleet):
    gateway, engines = await dying_then_continuing(fleet, MESSAGES_CUT)
    async with (
        anthropic.AsyncAnthropic(base_url=gateway.url, api_key="-") as client,
        client.messages.stream(model="m", messages=MESSAGES, max_tokens=2) as stream,
    ):
        kinds = [each.type async for each in stream]
        message = await stream.get_final_message()
    assert [block.text for block in message.content] == ["One two"]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 2)
    assert kinds.count("content_block_stop") == 1
    [resumed] = [r.json for e in engines for r in e.requests if r.target == "/v1/completions"]
    assert (resumed["prompt"], resumed["max_tokens"]) == ([1, 2, 3, 9], 1)


async def test_a_responses_stream_is_continued(fleet, client):
    gateway, _ = await dying_then_continuing(fleet, RESPONSES_CUT)
    stream = await client(gateway).responses.create(model="m", input="Count", stream=True)
    events = [each async for each in stream]
    response = events[-1].response
    assert (response.id, response.output_text, response.status) == (
        "resp_1",
        "One two",
        "incomplete",
    )
    assert (response.usage.input_tokens, response.usage.output_tokens) == (3, 2)
    assert [each.sequence_number for each in events[3:]] == list(range(3, len(events)))


async def test_both_other_apis_raise_on_a_cut_that_cannot_be_continued(fleet, client):
    gateway, [engine] = await fleet(MESSAGES_CUT)
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="-") as other:
        with pytest.raises(anthropic.APIStatusError, match="incomplete"):
            async for _ in await other.messages.create(**STORY):
                pass
    engine.handler = RESPONSES_CUT
    with pytest.raises(openai.APIError, match="incomplete"):
        async for _ in await client(gateway).responses.create(model="m", input="a", stream=True):
            pass


async def test_every_stream_of_a_dying_pod_is_continued_however_many(fleet):
    die = asyncio.Event()
    gateway, [doomed, other] = await fleet(*[streams(chunk("a"), lambda _: die.wait(), reset)] * 2)
    other.handler = streams(chunk("b", "stop"), DONE)
    calls = [gateway.http.post("/v1/chat/completions", json=STORY) for _ in range(90)]
    answers = asyncio.gather(*calls)
    await await_until(lambda: doomed.open_requests == 45)
    die.set()
    assert all(answer.content.endswith(DONE) for answer in await answers)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"response_format": {"type": "json_object"}}),
        ("/v1/chat/completions", {"tools": [TOOL], "tool_choice": "required", "n": 2}),
        ("/v1/completions", {"structured_outputs": {"regex": "a"}}),
        ("/v1/messages", {"output_config": {"format": {"type": "json_schema"}}}),
        ("/v1/responses", {"text": {"format": {"type": "json_object"}}}),
    ],
)
async def test_output_under_a_grammar_starts_afresh_on_any_engine(fleet, path, fields):
    cut = {"/v1/messages": MESSAGES_CUT, "/v1/responses": RESPONSES_CUT}.get(path)
    ending = {"/v1/messages": MESSAGE_STOP, "/v1/responses": COMPLETED}.get(path, DONE)
    script = in_turn(cut or streams(chunk("One"), reset), streams(ending))
    gateway, _ = await fleet(script, script, model={"engine": "generic"})
    assert (await gateway.http.post(path, json={**STORY, **fields})).content == ending


@pytest.mark.parametrize(
    ("aborts", "pods", "ending", "text"),
    [(0, 2, "completed", "One"), (1, 2, "incomplete", "One two"), (1, 1, "failed", "One")],
)
async def test_a_response_that_vllm_aborts_is_never_completed(fleet, aborts, pods, ending, text):
    async def stop(_):
        for engine in engines:
            engine.aborted_requests += aborts

    script = streams(RESPONSE_START[0], stop, b"".join((*RESPONSE_START[1:], COMPLETED)))
    gateway, engines = await fleet(*[script] * pods)
    for engine in engines:
        engine.routes = {"/tokenize": tokenize, "/v1/completions": REST}
        engine.aborted_requests, engine.metrics_reads = 3, 0
    await await_until(lambda: all(engine.metrics_reads > 1 for engine in engines))
    reply = await gateway.http.post("/v1/responses", json={"input": "a", "stream": True})
    events = [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data")]
    assert [it["type"] for it in events if "response" in it][1:] == [f"response.{ending}"]
    assert "".join(it.get("delta", "") for it in events) == text
