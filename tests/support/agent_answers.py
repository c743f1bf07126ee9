"""Answers with tools and reasoning, asked for and read through the official clients."""

import contextlib
import json
from collections import Counter
from itertools import takewhile
from unittest import mock

import anthropic
import openai
from aiohttp import web

from tests.support.gateways import LocalGateway
from tests.support.scripted_engine import ScriptedEngine, model_on, reset, streams
from tests.support.scripted_model import MODEL, call, thought
from tokenyard_gateway.fleet.retries import RetryBudget
from tokenyard_gateway.protocol.streams.token_routes import trial_request
from tools.waiting import await_until

APIS = ["chat", "messages", "responses"]
REQUIRED = {"chat": "required", "messages": {"type": "any"}, "responses": "required"}
WEATHER = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = {
    "weather": {"type": "object", "properties": WEATHER, "required": list(WEATHER)},
    "clock": {"type": "object", "properties": {"zone": {"type": "string"}}},
}
SCRIPTS = {
    "two calls": thought("Two cités.")
    + "I will look.\n\n"
    + call("weather", city='Köln "🌧"', days=2)
    + "\n"
    + call("clock", zone="UTC"),
    "prose": thought("No tool.") + "It is <b>fine</b> <tool é.",
    "one call": thought("Must call.").rstrip() + call("weather", city="Oslo", days=1),
    "as json": thought("As JSON.") + '{"zone": "UTC"}',
    "codex": thought("Edit.")
    + call("apply_patch", input='+ "é"\n- \\b')
    + "\n"
    + call("files__read", line=3),
    "at length": thought("Hm, well. " * 40)
    + call("weather", city="Bath, " * 9, days=3)
    + "\n"
    + call("clock", zone="CET"),
}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
CODEX_TOOLS = [
    {"type": "custom", "name": "apply_patch"},
    {
        "type": "namespace",
        "name": "files",
        "description": "",
        "tools": [
            {
                "type": "function",
                "name": "read",
                "parameters": {"type": "object", "properties": {"line": {"type": "integer"}}},
            }
        ],
    },
]


def with_picture(api, cue):
    """The fields that add one to the request for `cue`."""
    url = f"data:image/png;base64,{PNG}"
    picture = {
        "chat": {"type": "image_url", "image_url": {"url": url}},
        "messages": {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": PNG},
        },
        "responses": {"type": "input_image", "image_url": url, "detail": "auto"},
    }[api]
    field, kind = ("input", "input_text") if api == "responses" else ("messages", "text")
    return {field: [{"role": "user", "content": [picture, {"type": kind, "text": cue}]}]}


def stopping_at(api, *strings):
    return {"stop_sequences" if api == "messages" else "stop": list(strings)}


class Clients:
    """Each API's method asks for the script `cue`, checks the stream's form, and sums it up."""

    def __init__(self, url):
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="-", max_retries=0)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.openai.close()
        await self.anthropic.close()

    async def chat(self, cue, *, strict=None, limit=500, name="-", **fields):
        functions = [{"name": n, "parameters": it, "strict": strict} for n, it in TOOLS.items()]
        stream = await self.openai.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": cue}],
            tools=[{"type": "function", "function": it} for it in functions],
            max_tokens=limit,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"cache_salt": name, **fields},
        )
        *chunks, last = [chunk async for chunk in stream]
        assert len({(it.id, it.created, it.model) for it in (*chunks, last)}) == 1
        choices = [chunk.choices[0] for chunk in chunks]
        deltas = [choice.delta for choice in choices]
        assert [it.role for it in deltas if it.role] == ["assistant"]
        calls = []
        for part in (part for it in deltas for part in it.tool_calls or ()):
            if part.id:
                assert part.index == len(calls)
                calls.append([part.function.name, ""])
            calls[part.index][1] += part.function.arguments or ""
        usage = last.usage
        return {
            "reasoning": "".join(getattr(it, "reasoning", None) or "" for it in deltas),
            "text": "".join(it.content or "" for it in deltas),
            "calls": calls,
            "ids": [token for it in choices for token in getattr(it, "token_ids", None) or ()],
            "ending": [it.finish_reason for it in choices if it.finish_reason],
            "usage": (usage.prompt_tokens, usage.completion_tokens),
            "reasoning_tokens": usage.completion_tokens_details.reasoning_tokens,
        }

    async def messages(self, cue, *, strict=None, limit=500, name="-", **fields):
        async with self.anthropic.messages.stream(
            model=MODEL,
            messages=[{"role": "user", "content": cue}],
            tools=[{"name": n, "input_schema": it, "strict": strict} for n, it in TOOLS.items()],
            max_tokens=limit,
            extra_body={"temperature": 0, "cache_salt": name, **fields},
        ) as stream:
            events = [event async for event in stream]
            message = await stream.get_final_message()
        blocks, usage = message.content, message.usage
        edges = [(it.type, it.index) for it in events if it.type.endswith(("k_start", "k_stop"))]
        sides = ("content_block_start", "content_block_stop")
        assert edges == [(side, index) for index in range(len(blocks)) for side in sides]
        kinds = Counter(it.type for it in events)
        assert kinds["message_start"] == kinds["message_delta"] == kinds["message_stop"] == 1
        assert all(it.signature for it in blocks if it.type == "thinking")
        calls = {i: [it.name, ""] for i, it in enumerate(blocks) if it.type == "tool_use"}
        for event in events:
            if event.type == "content_block_delta" and event.index in calls:
                calls[event.index][1] += event.delta.partial_json
        cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        return {
            "reasoning": "".join(it.thinking for it in blocks if it.type == "thinking"),
            "text": "".join(it.text for it in blocks if it.type == "text"),
            "calls": list(calls.values()),
            "blocks": [it.type for it in blocks],
            "ending": message.stop_reason,
            "usage": (usage.input_tokens + cached, usage.output_tokens),
        }

    async def responses(self, cue, *, strict=None, limit=500, name="-", **fields):
        tools = [
            {"type": "function", "name": n, "parameters": it, "strict": strict}
            for n, it in TOOLS.items()
        ]
        async with self.openai.responses.stream(
            model=MODEL,
            input=cue,
            max_output_tokens=limit,
            temperature=0,
            extra_body={"tools": tools, "cache_salt": name, **fields},
        ) as stream:
            events = [event async for event in stream]
        response = events[-1].response
        items, usage = response.output, response.usage
        assert [it.sequence_number for it in events] == list(range(len(events)))
        assert events[0].response.id == response.id
        for side in "added", "done":
            edges = (it for it in events if it.type == f"response.output_item.{side}")
            assert [(it.output_index, it.item.id) for it in edges] == [
                (index, item.id) for index, item in enumerate(items)
            ]
        said = dict.fromkeys([it.id for it in items], "")
        for event in events:
            if event.type.endswith(".delta"):
                said[event.item_id] += event.delta
        assert list(said.values()) == [_content(it) for it in items]
        return {
            "reasoning": "".join(said[it.id] for it in items if it.type == "reasoning"),
            "text": response.output_text,
            "calls": [[it.name, said[it.id]] for it in items if it.type.endswith("_call")],
            "blocks": [(it.type, getattr(it, "namespace", None)) for it in items],
            "events": [it.type for it in events if not it.type.endswith(".delta")],
            "ending": response.status,
            "usage": (usage.input_tokens, usage.output_tokens),
        }


def _content(item):
    if item.type.endswith("_call"):
        return item.input if item.type == "custom_tool_call" else item.arguments
    return item.content[0].text


class CuttingFleet:
    """A gateway in front of pods that relay one engine, and die where they are told to.

    `ask(path, body)` gives the engine's status, content type and body. A request is known by its
    `cache_salt`, which every pod that goes on with it must therefore be sent.
    """

    def __init__(self, ask, pods=4, settings=None, **model_fields):
        self._settings = settings or {}
        self._model_fields = model_fields
        self._ask = ask
        self._cuts = {}
        self._parser_calls = 0
        self._stack = contextlib.AsyncExitStack()
        self.pods = [ScriptedEngine(self._serve, f"pod-{i}", model=MODEL) for i in range(pods)]
        for pod in self.pods:
            pod.has_token_routes = True
            pod.routes.clear()

    async def __aenter__(self):
        enter = self._stack.enter_async_context
        # Far more streams are cut here than a model may retry.
        self._stack.enter_context(mock.patch.object(RetryBudget, "spend", return_value=True))
        # Asked ahead, since the gateway gives a pod little time to answer it.
        path, trial = trial_request(MODEL)
        self._trial = json.loads(trial), await self._ask(path.decode(), json.loads(trial))
        for pod in self.pods:
            self._stack.push_async_callback((await pod.start()).stop)
        model = model_on(*self.pods, name=MODEL, **self._model_fields)
        self.gateway = await enter(LocalGateway([model], keep_alive_s=0, **self._settings))
        self.clients = await enter(Clients(self.gateway.url))
        # A pod's metrics are read once its routes are known.
        await await_until(lambda: all(pod.metrics_reads for pod in self.pods))
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def cut(self, api, cue, cuts, **fields):
        """The answer whose nth pod dies when it has made `cuts[n]` tokens."""
        name = self.plan_cuts(cuts)
        answer = await getattr(self.clients, api)(cue, name=name, **fields)
        assert not self._cuts[name]
        return answer

    def plan_cuts(self, cuts):
        """Returns the `cache_salt` of the request that will meet them."""
        name = f"cut after {cuts}"
        self._cuts[name] = list(cuts)
        return name

    async def _serve(self, request):
        body = await request.json()
        self._parser_calls += request.path.endswith(("/derender", "/detokenize"))
        trial, reply = self._trial
        status, kind, content = reply if body == trial else await self._ask(request.path, body)
        if "event-stream" not in kind:
            return web.Response(body=content, status=status, content_type="application/json")
        if not (cuts := self._cuts.get(body["cache_salt"])):
            return await streams(content)(request)
        events, tokens = events_of(content), cuts.pop(0)
        kept = list(takewhile(lambda it: _tokens_by(it) <= tokens, events))
        enough = self._parser_calls + (body.get("output_mode") == "tokens")

        async def parsed(_):
            """Else a pod that continues would die before the client had anything from it."""
            await await_until(lambda: self._parser_calls >= enough)

        return await streams(b"".join(kept) + events[len(kept)][:30], parsed, reset)(request)


def events_of(stream):
    return [each + b"\n\n" for each in stream.split(b"\n\n")[:-1]]


def chunks_of(stream):
    """Those of a chat or token stream that have a choice."""
    chunks = (json.loads(each[6:]) for each in events_of(stream)[:-1])
    return [chunk for chunk in chunks if chunk["choices"]]


def _tokens_by(event):
    """How many had been made by this event. The events that end a stream come after any cut."""
    data = event.partition(b"data: ")[2]
    chunk = {} if data.startswith(b"[DONE]") else json.loads(data)
    return chunk["usage"]["completion_tokens"] if chunk.get("choices") else float("inf")
