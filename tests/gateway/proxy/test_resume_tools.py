"""Answers with tools and reasoning outlive their pod. The engine here replays vLLM's recordings."""

import json
import random
from pathlib import Path

import anthropic
import openai
import pytest

from tests.support.agent_answers import (
    APIS,
    REQUIRED,
    Clients,
    CuttingFleet,
    chunks_of,
    events_of,
    with_picture,
)
from tests.support.scripted_engine import (
    DONE,
    USAGE,
    ScriptedEngine,
    event,
    model_on,
    replies,
    streams,
)
from tests.support.scripted_model import MODEL
from tokenyard_gateway.proxy.parsed_streams import generation

RECORDINGS = {
    path.name: path.read_bytes()
    for path in (Path(__file__).parents[1] / "recordings/vllm-tools").iterdir()
}
CHOICES = [chunk["choices"][0] for chunk in chunks_of(RECORDINGS["generate.sse"])]
IDS = [token for choice in CHOICES for token in choice["token_ids"]]
PROMPT = json.loads(RECORDINGS["messages-render.json"])["token_ids"]
IN_FIRST_CALL = 35
CUE = "two calls"
TENSORS = {"features": {"kwargs_data": {"image": ["A" * 2**20]}}}


class RecordedVllm:
    """Says the rest of the recorded answer, if it is given exactly the start of it."""

    def __init__(self):
        self.rendered_sampling = {}
        self.rendered = {}
        self.continuations = []

    async def __call__(self, path, body):
        if path.endswith("/derender"):
            return 200, "application/json", json.dumps(self._derender(body)).encode()
        if path.endswith("/render"):
            api = "responses" if "responses" in path else "messages"
            reply = json.loads(RECORDINGS[f"{api}-render.json"]) | self.rendered
            reply["sampling_params"] |= self.rendered_sampling
            reply["cache_salt"] = body.get("cache_salt")
            return 200, "application/json", json.dumps(reply).encode()
        if body.get("output_mode") == "tokens":
            return 200, "text/event-stream", self._generate(body)
        name = "generate" if "generate" in path else path.split("/")[2]
        return 200, "text/event-stream", RECORDINGS[f"{name}.sse"]

    def _generate(self, body):
        self.continuations.append(body)
        given = body["token_ids"]
        assert given == (PROMPT + IDS)[: len(given)]
        events = []
        for count, choice in enumerate(CHOICES[len(given) - len(PROMPT) :], 1):
            usage = {"prompt_tokens": len(given), "completion_tokens": count}
            events.append(event({"choices": [{**choice, "delta": None}], "usage": usage}))
        return b"".join(events) + event({"choices": [], "usage": usage}) + DONE

    def _derender(self, body):
        [step], state = body["generate_chunk"]["choices"], body["stream_state"]
        ids = state["output_token_ids"] + step["token_ids"]
        assert (ids, body["prompt_token_ids"]) == (IDS[: len(ids)], PROMPT)
        usage = {"completion_tokens_details": {"reasoning_tokens": 7}}
        deltas = [it["delta"] for it in CHOICES[len(state["output_token_ids"]) : len(ids)]]
        chunk = {"choices": [{**CHOICES[len(ids) - 1], "delta": joined(deltas)}], "usage": usage}
        return {"chunk": chunk, "stream_state": {"output_token_ids": ids}}


def joined(deltas):
    calls = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        call = calls.setdefault(part["index"], {**part, "function": {"arguments": ""}})
        arguments = call["function"]["arguments"] + part["function"].get("arguments", "")
        call["function"] |= {**part["function"], "arguments": arguments}
    texts = {name: "".join(it.get(name, "") for it in deltas) for name in ("reasoning", "content")}
    return {**texts, "tool_calls": list(calls.values())}


@pytest.fixture
def vllm():
    return RecordedVllm()


@pytest.fixture
async def cutting(vllm):
    async with CuttingFleet(vllm) as fleet:
        yield fleet


@pytest.fixture
async def expected(stack, api):
    """What a client makes of the stream that vLLM itself wrote in this API."""
    engine = await ScriptedEngine(streams(RECORDINGS[f"{api}.sse"]), "direct").start()
    stack.push_async_callback(engine.stop)
    async with Clients(engine.backend.url) as clients:
        answer = await getattr(clients, api)(CUE)
    assert len(answer["calls"]) == 2
    return answer | {"ids": []} if api == "chat" else answer


@pytest.mark.parametrize("api", APIS)
async def test_a_cut_anywhere_gives_the_answer_that_vllm_gives_uncut(cutting, expected, api):
    """Between them, the APIs are cut at every token."""
    for place in range(APIS.index(api), len(IDS) + 1, len(APIS)):
        assert await cutting.cut(api, CUE, [place]) == expected, place


@pytest.mark.parametrize("api", APIS)
async def test_several_cuts_give_that_answer_too_and_it_is_charged_once(cutting, expected, api):
    rng = random.Random(api)
    assert await cutting.cut(api, CUE, []) == expected
    for _ in range(4):
        cuts = [rng.randrange(2, 30) for _ in range(rng.randint(1, 3))]
        assert await cutting.cut(api, CUE, cuts) == expected, cuts
    assert await cutting.gateway.metric("tokens_total", kind="output") == 5 * len(IDS)
    assert await cutting.gateway.metric("tokens_total", kind="prompt") == 5 * len(PROMPT)


@pytest.mark.parametrize("api", APIS)
async def test_output_under_a_grammar_is_made_again_from_its_start(cutting, vllm, expected, api):
    vllm.rendered_sampling = grammar = {"structured_outputs": {"structural_tag": "{}"}}
    for fields, free_tokens in ({"tool_choice": REQUIRED[api]}, 8), ({"strict": True}, 17):
        assert await cutting.cut(api, CUE, [IN_FIRST_CALL], **fields) == expected
        asked = vllm.continuations.pop()
        assert len(asked["token_ids"]) - len(PROMPT) == free_tokens
        assert grammar.items() <= asked["sampling_params"].items()
        assert asked["reasoning_ended"] is None


async def test_a_grammar_that_the_client_did_not_ask_for_is_not_begun_in_its_middle(cutting, vllm):
    vllm.rendered_sampling = {"structured_outputs": {"structural_tag": "{}"}, "min_tokens": 50}
    await cutting.cut("chat", CUE, [IN_FIRST_CALL])
    [asked] = vllm.continuations
    made, sampling = len(asked["token_ids"]) - len(PROMPT), asked["sampling_params"]
    assert "structured_outputs" not in sampling
    assert (sampling["max_tokens"], sampling["min_tokens"]) == (500 - made, 50 - made)


@pytest.mark.parametrize("api", APIS)
async def test_a_grammar_that_covers_the_reasoning_starts_afresh(cutting, vllm, expected, api):
    vllm.rendered_sampling = {"structured_outputs": {"structural_tag": "<|channel|>analysis"}}
    assert await cutting.cut(api, CUE, [4, IN_FIRST_CALL], tool_choice=REQUIRED[api]) == expected
    assert await cutting.cut(api, CUE, [4, 6], strict=True) == expected
    assert not vllm.continuations


@pytest.mark.parametrize("api", APIS)
async def test_text_beside_strict_tools_streams_under_such_a_grammar(cutting, vllm, expected, api):
    vllm.rendered_sampling = {"structured_outputs": {"structural_tag": "<|channel|>analysis"}}
    assert await cutting.cut(api, CUE, [], strict=True) == expected
    with pytest.raises((openai.APIError, anthropic.APIError), match="covers this model's reason"):
        await cutting.cut(api, CUE, [15], strict=True)


@pytest.mark.parametrize("api", APIS)
async def test_such_a_grammar_is_not_begun_inside_text_that_had_no_reasoning(vllm, api):
    async def without_reasoning(path, body):
        status, kind, content = await vllm(path, body)
        return status, kind, content.replace(b'{"reasoning":', b'{"content":')

    vllm.rendered_sampling = {"structured_outputs": {"structural_tag": "<|channel|>analysis"}}
    async with CuttingFleet(without_reasoning) as fleet:
        with pytest.raises((openai.APIError, anthropic.APIError), match="grammar that covers"):
            await fleet.cut(api, CUE, [15], strict=True)
    assert not vllm.continuations


@pytest.mark.parametrize("api", ["chat", "responses"])
async def test_hidden_reasoning_stays_hidden_across_a_cut(cutting, expected, api):
    for cuts in [], [4], [13], [IN_FIRST_CALL]:
        answer = await cutting.cut(api, CUE, cuts, include_reasoning=False, return_token_ids=True)
        assert (answer["reasoning"], answer.get("ids", [])) == ("", [])
        assert all(answer[name] == expected[name] for name in ("text", "calls", "usage"))


async def test_a_prompt_that_the_next_pod_reads_differently_is_an_error(cutting, vllm):
    vllm.rendered = {"token_ids": [1]}
    with pytest.raises(openai.APIError, match="prompt"):
        await cutting.cut("chat", CUE, [IN_FIRST_CALL], tool_choice="required")
    assert not vllm.continuations


@pytest.mark.parametrize("api", ["chat"])
async def test_a_pod_without_the_routes_is_passed_over(cutting, expected, api):
    for pod in cutting.pods[1:3]:
        pod.has_token_routes = False
    for _ in cutting.pods:
        assert await cutting.cut(api, CUE, [IN_FIRST_CALL]) == expected


@pytest.mark.parametrize("api", ["chat"])
async def test_the_few_pods_with_the_routes_are_found_among_many(vllm, expected, api):
    fleet = CuttingFleet(vllm, pods=12)
    for pod in fleet.pods:
        pod.has_token_routes = pod.backend.name in ("pod-0", "pod-7")
    async with fleet:
        assert await fleet.cut(api, CUE, [IN_FIRST_CALL]) == expected


@pytest.mark.parametrize("api", ["messages", "responses"])
async def test_a_vllm_that_renders_but_cannot_parse_gets_the_request_itself(vllm, expected, api):
    vllm.rendered = {"parse_context": None}
    async with CuttingFleet(vllm) as fleet:
        assert await fleet.cut(api, CUE, []) == expected
    assert not any("generate" in it.target for pod in fleet.pods for it in pod.requests)


@pytest.mark.parametrize("api", APIS)
async def test_the_next_pod_gets_the_tensors_of_media(cutting, vllm, expected, api):
    vllm.rendered = TENSORS
    assert await cutting.cut(api, CUE, [IN_FIRST_CALL], **with_picture(api, CUE)) == expected
    assert [it["features"] for it in vllm.continuations] == [TENSORS["features"]]


@pytest.mark.parametrize("api", ["messages"])
async def test_tensors_count_in_body_memory_until_they_are_sent(vllm, expected, api):
    limits = {"body_memory_bytes": 3 * 2**20, "max_body_bytes": 2**20}
    async with CuttingFleet(vllm, settings=limits) as fleet:
        vllm.rendered = TENSORS
        for _ in range(3):
            assert await fleet.cut(api, CUE, [IN_FIRST_CALL], **with_picture(api, CUE)) == expected
        vllm.rendered = {"features": {"kwargs_data": {"image": ["A" * 2**21]}}}
        # Without room it is still answered, by the engine's own route.
        assert await fleet.cut(api, CUE, [], **with_picture(api, CUE)) == expected
        with pytest.raises(openai.APIError, match="--body-memory has no room"):
            await fleet.cut("chat", CUE, [IN_FIRST_CALL], **with_picture("chat", CUE))
    assert sum(it.target == "/v1/messages" for pod in fleet.pods for it in pod.requests) == 1


@pytest.mark.parametrize("api", ["messages", "responses"])
async def test_a_session_of_screenshots_is_not_rendered_on_every_turn(cutting, expected, api):
    fields = {name: said * 3 for name, said in with_picture(api, CUE).items()}
    assert await cutting.cut(api, CUE, [], **fields) == expected
    assert [it.target for pod in cutting.pods for it in pod.requests] == [f"/v1/{api}"]


@pytest.mark.parametrize("api", ["messages"])
async def test_huge_tensors_pass_only_after_a_cut(cutting, vllm, expected, api, monkeypatch):
    monkeypatch.setattr(generation, "MOST_ROUTINE_BYTES", 2**19)
    vllm.rendered = TENSORS
    assert await cutting.cut(api, CUE, [], **with_picture(api, CUE)) == expected
    assert not any("generate" in it.target for pod in cutting.pods for it in pod.requests)
    await cutting.cut("chat", CUE, [IN_FIRST_CALL], **with_picture("chat", CUE))
    assert [it["features"] for it in vllm.continuations] == [TENSORS["features"]]


async def test_a_generated_response_names_its_model_where_the_request_does_not(cutting, vllm):
    vllm.rendered = {"model": None}
    reply = await cutting.gateway.http.post("/v1/responses", json={"input": CUE, "stream": True})
    events = [json.loads(it.partition(b"data: ")[2]) for it in events_of(reply.content)]
    assert {it["response"]["model"] for it in events if "response" in it} == {MODEL}


@pytest.mark.parametrize("api", APIS)
async def test_with_no_pod_to_go_on_every_client_raises(vllm, api):
    async with CuttingFleet(vllm, pods=1) as fleet:
        with pytest.raises((openai.APIError, anthropic.APIError), match="incomplete"):
            await fleet.cut(api, CUE, [IN_FIRST_CALL])


@pytest.mark.parametrize("api", ["messages"])
async def test_only_the_first_pod_fetches_a_prefill_pods_kv(vllm, start_engine, expected, api):
    params = {"do_remote_prefill": True, "remote_block_ids": [1, 2]}
    prefill = await start_engine(replies(body={"usage": USAGE, "kv_transfer_params": params}))
    roles = {"prefill": model_on(prefill, name=MODEL), "min_prefill_tokens": 0}
    async with CuttingFleet(vllm, **roles) as fleet:
        assert await fleet.cut(api, CUE, [IN_FIRST_CALL]) == expected
    sent = [request.json for pod in fleet.pods for request in pod.requests]
    fetched = {it["output_mode"]: it["kv_transfer_params"] for it in sent}
    assert fetched == {"derender": params, "tokens": None}


async def test_a_generated_response_that_is_aborted_ends_as_failed(vllm):
    async def aborting(path, body):
        status, kind, content = await vllm(path, body)
        if "generate" in path:
            abort = event({"choices": [{"finish_reason": "abort"}]})
            content = b"".join(events_of(content)[:IN_FIRST_CALL]) + abort + DONE
        return status, kind, content

    async with CuttingFleet(aborting, pods=1) as fleet:
        reply = await fleet.gateway.http.post("/v1/responses", json={"input": CUE, "stream": True})
    events = [json.loads(it.partition(b"data: ")[2]) for it in events_of(reply.content)]
    first, last = events[0]["response"], events[-1]["response"]
    assert [it["type"] for it in events[-2:]] == ["error", "response.failed"]
    assert (last["id"], last["status"]) == (first["id"], "failed")
    assert last["error"]["code"] == "server_error"
    assert [it["sequence_number"] for it in events] == list(range(len(events)))


@pytest.mark.parametrize(
    "path",
    [
        "/inference/v1/generate",
        "/v1/chat/completions/derender",
        "/v1/chat/completions/render",
        "/v1/messages/render",
        "/v1/responses/render",
        "/v1/completions/render",
    ],
)
async def test_callers_cannot_reach_the_token_routes(fleet, path):
    gateway, [engine] = await fleet(streams())
    assert (await gateway.http.post(path, json={"model": "m"})).status_code == 404
    assert not engine.received
