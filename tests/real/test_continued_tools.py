"""Answers with tools and reasoning, cut at every token, on real vLLM and its real parsers."""

import asyncio
import contextlib
import json
from collections import Counter
from functools import partial

import httpx
import openai
import pytest

from tests.support.agent_answers import (
    APIS,
    CODEX_TOOLS,
    REQUIRED,
    SCRIPTS,
    TOOLS,
    Clients,
    CuttingFleet,
    chunks_of,
    stopping_at,
    with_picture,
)
from tests.support.programs import required
from tests.support.scripted_model import scripted_server

AT_ONCE = 12
SCHEMA = {"type": "json_schema", "name": "clock", "schema": TOOLS["clock"]}
NAMED = {
    "chat": {"type": "function", "function": {"name": "weather"}},
    "messages": {"type": "tool", "name": "weather"},
    "responses": {"type": "function", "name": "weather"},
}
FORMATS = {
    "chat": {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    "messages": {"output_config": {"format": SCHEMA}},
    "responses": {"text": {"format": SCHEMA}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with required():
        server = scripted_server(tmp_path_factory.mktemp("vllm"), SCRIPTS, sees=True)
    with server:
        server.wait_ready()
        yield server


class Relay:
    """Makes the stream that is to be cut once. Every continuation is made anew."""

    def __init__(self, http):
        self._http = http
        self._first_streams = {}

    async def __call__(self, path, body):
        if body.get("output_mode") == "tokens" or not body.get("stream") or "render" in path:
            return await self._fetch(path, body)
        key = json.dumps({**body, "cache_salt": None, "request_id": None})
        if key not in self._first_streams:
            self._first_streams[key] = await self._token_by_token(path, body)
        return self._first_streams[key]

    async def _token_by_token(self, path, body):
        """vLLM joins tokens into one chunk when its web server falls behind."""
        for _ in range(3):
            reply = await self._fetch(path, body)
            chunks = chunks_of(reply[2])
            if len(chunks) >= chunks[-1]["usage"]["completion_tokens"] + ("chat" in path):
                break
        return reply

    async def _fetch(self, path, body):
        reply = await self._http.post(path, json=body)
        return reply.status_code, reply.headers["content-type"], reply.content


def settled(answer):
    """Less what vLLM's parsers vary with the size of a chunk, which a loaded machine changes.

    That is their count of reasoning tokens, and whether text between two calls precedes the second.
    """
    counts = {name: Counter(answer.get(name, ())) for name in ("blocks", "events")}
    return {**answer, **counts, "reasoning_tokens": bool(answer.get("reasoning_tokens"))}


async def usual_answer(ask):
    """The first that vLLM gives twice.

    Its own streams can break where it joins the end of a call and the text after it in one chunk.
    """
    answers = []
    for _ in range(8):
        with contextlib.suppress(openai.APIConnectionError):
            answer = await ask()
            if settled(answer) in answers:
                return answer
            answers.append(settled(answer))
    pytest.fail(f"vLLM gave no answer twice: {answers}")


@pytest.fixture
async def compare(server):
    """Checks that the gateway answers as vLLM itself does, uncut and with each of the cuts."""
    async with (
        httpx.AsyncClient(base_url=server.url, timeout=120, trust_env=False) as http,
        Clients(server.url) as direct,
        CuttingFleet(Relay(http)) as fleet,
    ):
        room = asyncio.Semaphore(AT_ONCE)

        async def compare(api, cue, all_cuts=None, every=1, **fields):
            expected = await usual_answer(partial(getattr(direct, api), cue, **fields))

            async def check(cuts):
                async with room:
                    answer = await fleet.cut(api, cue, cuts, **fields)
                assert settled(answer) == settled(expected), cuts

            await check([])
            places = range(0, expected["usage"][1] + 1, every)
            await asyncio.gather(*map(check, all_cuts or ([place] for place in places)))
            assert await fleet.gateway.metric("resumes_total")
            return expected

        yield compare


@pytest.mark.parametrize("api", APIS)
async def test_a_cut_at_every_token_of_reasoning_text_and_parallel_calls(compare, api):
    answer = await compare(api, "two calls")
    assert (answer["reasoning"].strip(), answer["text"].strip()) == ("Two cités.", "I will look.")
    assert [(name, json.loads(arguments)) for name, arguments in answer["calls"]] == [
        ("weather", {"city": 'Köln "🌧"', "days": 2}),
        ("clock", {"zone": "UTC"}),
    ]
    await compare(api, "two calls", [[4, 26, 12]])


@pytest.mark.parametrize("api", APIS)
async def test_a_cut_in_text_that_only_looks_like_a_marker(compare, api):
    answer = await compare(api, "prose")
    assert (answer["text"].strip(), answer["calls"]) == ("It is <b>fine</b> <tool é.", [])


async def test_a_long_answer(compare):
    await compare("messages", "at length", [[140], [225], [240]])


@pytest.mark.parametrize("api", APIS)
async def test_the_token_limit_holds_across_a_cut(compare, api):
    answer = await compare(api, "two calls", [[5], [14], [16]], limit=17)
    assert answer["usage"][1] == 17


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("grammar", ["required", "named", "strict", "format"])
async def test_output_under_a_grammar_is_made_again(compare, api, grammar):
    cue, fields = {
        "required": ("one call", {"tool_choice": REQUIRED[api]}),
        "named": ("one call", {"tool_choice": NAMED[api]}),
        "strict": ("one call", {"strict": True}),
        "format": (
            "as json",
            {**FORMATS[api], "tool_choice": {"type": "none"} if api == "messages" else "none"},
        ),
    }[grammar]
    answer = await compare(api, cue, every=7, **fields)
    said = answer["text"] if grammar == "format" else answer["calls"][0][1]
    assert json.loads(said) in ({"zone": "UTC"}, {"city": "Oslo", "days": 1})


async def test_custom_tools_and_namespaces_as_codex_declares_them(compare):
    answer = await compare("responses", "codex", every=3, tools=CODEX_TOOLS)
    assert answer["calls"] == [["apply_patch", '+ "é"\n- \\b'], ["read", '{"line": 3}']]


async def test_a_client_that_asks_for_token_ids_gets_each_once(compare):
    answer = await compare("chat", "one call", every=4, return_token_ids=True)
    assert len(answer["ids"]) == answer["usage"][1]


@pytest.mark.parametrize("api", APIS)
async def test_a_prompt_with_a_picture(compare, api):
    answer = await compare(api, "two calls", [[4], [35, 9]], **with_picture(api, "two calls"))
    assert len(answer["calls"]) == 2


@pytest.mark.parametrize(
    ("api", "stop", "cuts", "text"),
    [
        ("chat", "ill look", range(10, 15), "I w"),
        ("messages", " look.\n", range(12, 16), "I will"),
        ("responses", "ill look!", [6, 13, 14, 40, 70], "I will look."),
    ],
)
async def test_a_stop_string_that_lies_across_the_cut(compare, api, stop, cuts, text):
    answer = await compare(api, "two calls", [[it] for it in cuts], **stopping_at(api, stop))
    assert answer["text"].strip() == text


async def test_stop_strings_with_a_grammar_and_with_several_cuts(compare):
    await compare("chat", "two calls", [[20, 9, 14]], stop="never")
    await compare("chat", "one call", [[12], [30]], stop="z", strict=True)


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_hidden_reasoning_stays_hidden(compare, api):
    answer = await compare(api, "two calls", [[4], [13], [35]], include_reasoning=False)
    assert (answer["reasoning"], len(answer["calls"])) == ("", 2)
