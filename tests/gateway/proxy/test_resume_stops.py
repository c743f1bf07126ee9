"""Answers with tools and stop strings outlive their pod."""

import random

import httpx
import pytest

from tests.support.agent_answers import APIS, CuttingFleet, chunks_of, stopping_at
from tests.support.engines import SimulatedEngine
from tests.support.scripted_model import MODEL
from tokenyard_gateway.protocol.streams.chunks import CallDelta, Delta, Function
from tokenyard_gateway.protocol.streams.stop_strings import Repetition, first_stop, may_be_stopping

CALL = 'Call weather with {"city": "Oslo", "days": 2}.'


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    flags = ["--speed", 500, "--enable-scale-out", "--model", MODEL]
    with SimulatedEngine(tmp_path_factory.mktemp("engine"), *flags) as engine:
        yield engine


@pytest.fixture
async def cutting(engine):
    async with httpx.AsyncClient(base_url=engine.url) as http:

        async def ask(path, body):
            reply = await http.post(path, json=body)
            return reply.status_code, reply.headers["content-type"], reply.content

        async with CuttingFleet(ask) as fleet:
            yield fleet


@pytest.mark.parametrize("api", APIS)
async def test_a_stop_string_that_never_comes_changes_nothing(cutting, api):
    whole = await cutting.cut(api, CALL, [])
    assert whole["calls"]
    for place in range(1, whole["usage"][1], 3):
        assert await cutting.cut(api, CALL, [place], **stopping_at(api, "Oslo!")) == whole, place


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_stop_string_ends_the_answer_wherever_it_was_cut(cutting, api):
    fields = {"limit": 12, "tool_choice": {"type": "none"} if api == "messages" else "none"}
    text = (await cutting.cut(api, "Hello", [], **fields))["text"]
    fields |= stopping_at(api, text[21:31])
    whole = await cutting.cut(api, "Hello", [], **fields)
    assert whole["text"] == text[:21]
    for place in range(1, whole["usage"][1]):
        assert await cutting.cut(api, "Hello", [place], **fields) == whole, place


async def test_several_choices_stream_as_they_are_made(cutting):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    body = {"messages": [{"role": "user", "content": CALL}], "tools": tools, "n": 2}
    body |= {"model": MODEL, "stream": True, "cache_salt": cutting.plan_cuts([8])}
    reply = await cutting.gateway.http.post("/v1/chat/completions", json=body)
    assert any(it["choices"][0]["delta"].get("tool_calls") for it in chunks_of(reply.content))
    assert "more than one choice" in reply.text


def test_text_that_is_passed_on_never_holds_the_start_of_the_first_stop():
    rng = random.Random(0)
    for _ in range(2000):
        text, *stops = ("".join(rng.choices("ab", k=k)) for k in (12, 4, rng.randint(1, 5)))
        ends = [end for end in range(13) if text[:end].endswith(tuple(stops))]
        found = first_stop(text, stops, 0)
        assert (found and found[1]) == min(ends, default=None)
        for size in range(found[1] - len(found[0]) + 1, found[1]) if found else ():
            assert may_be_stopping(text[:size], stops)


def test_a_huge_stop_string_costs_no_more_than_the_text():
    assert not may_be_stopping("ab" * 1000, ["c" * 30_000_000])


def test_what_the_client_has_is_not_repeated():
    def call(index, arguments, **fields):
        return CallDelta(index, function=Function(fields.pop("name", None), arguments), **fields)

    repetition = Repetition({"reasoning": "Hm.\n", "content": "I wi", 0: '{"a'}, calls=1)
    second = call(1, "{}", id="y", name="g")
    again = Delta("\n\nI will", [call(0, '{"a": 1}', id="x", name="f"), second], reasoning="Hm.")
    assert repetition.take_from(again)[0] == Delta("ll", [call(0, '": 1}'), second])
    with pytest.raises(ValueError, match="differently"):
        repetition.take_from(Delta("We will"))
