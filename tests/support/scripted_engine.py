"""An HTTP server that answers as a test tells it to, for faults that no engine has on demand."""

import asyncio
import json
from dataclasses import dataclass

from aiohttp import web

from tokenyard_gateway.discovery.source import Backend, ServedModel
from tools.processes import free_port

USAGE = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}


@dataclass
class Received:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def event(payload) -> bytes:
    name = f"event: {payload['type']}\n" if "type" in payload else ""
    return f"{name}data: {json.dumps(payload, ensure_ascii=False)}\n\n".encode()


def chunk(content=None, finish=None, id="chatcmpl-1", usage=None, **delta) -> bytes:
    delta = delta if content is None else {"content": content, **delta}
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    head = {"id": id, "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return event({**head, "choices": choices} | ({"usage": usage} if usage else {}))


DONE = b"data: [DONE]\n\n"


def replies(status=200, body=None, **headers):
    async def handler(request):
        return web.json_response(body or {"usage": USAGE}, status=status, headers=headers)

    return handler


def streams(*steps):
    """Each step is bytes to send, or a coroutine function to await, such as `reset`."""

    async def handler(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            await (response.write(step) if isinstance(step, bytes) else step(request))
        return response

    return handler


async def takes_time(request):
    """The event loop's clock counts milliseconds. A quicker answer takes no time, at no cost."""
    await asyncio.sleep(0.02)


async def reset(request):
    request.transport.close()
    await hang(request)


async def hang(request):
    await asyncio.Event().wait()


class Cutter:
    """A handler for pods that relay the engine at `url`, and die after each of `cuts` events."""

    def __init__(self, url, http=None):
        self.url, self.http, self.cuts = url, http, []

    async def __call__(self, request):
        reply = await self.http.post(self.url + request.path, json=await request.json())
        if "event-stream" not in reply.headers["content-type"]:
            return web.json_response(reply.json(), status=reply.status_code)
        if not self.cuts:
            return await streams(reply.content)(request)
        events = [each + b"\n\n" for each in reply.content.split(b"\n\n")]
        count = self.cuts.pop(0)
        return await streams(b"".join(events[:count]) + events[count][:30], reset)(request)


class ScriptedEngine:
    """`handler` answers every inference route, but for those given their own in `routes`."""

    def __init__(self, handler, name, max_model_len=4096, model="m"):
        self.handler, self.name, self.port = handler, name, free_port()
        self.routes = {"/tokenize": replies(404)}
        self.model, self.max_model_len = model, max_model_len
        self.metrics_reads = 0
        self.aborted_requests = None
        self.adapters = []
        self.received: list[Received] = []
        self.open_requests = 0
        self.tokens_made = None
        self.kv_usage = None
        self.is_frozen = False
        self.has_token_routes = False
        self.kv_event_sources = {}
        self.backend = Backend(name, f"http://127.0.0.1:{self.port}", "engine-key")

    async def start(self, tls=None):
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=tls).start()
        return self

    async def stop(self):
        await self._runner.cleanup()

    @property
    def requests(self):
        """What clients sent, without the gateway's own probes and tokenizer calls."""
        return [each for each in self.received if "x-request-id" in each.headers]

    async def _serve(self, request):
        if self.is_frozen:
            return await hang(request)
        self.metrics_reads += request.path == "/metrics"
        if request.path == "/v1/models":
            card = {"id": self.model, "owned_by": "vllm", "max_model_len": self.max_model_len}
            adapters = [{"id": name, "parent": "m"} for name in self.adapters]
            return web.json_response({"data": [card, *adapters]})
        if request.path == "/kv_event_sources":
            return web.json_response(self.kv_event_sources)
        if request.path == "/metrics" and self.tokens_made:
            return web.Response(text=f"vllm:generation_tokens_total {self.tokens_made()}\n")
        if request.path == "/metrics" and self.kv_usage:
            return web.Response(text=f"vllm:kv_cache_usage_perc {self.kv_usage()}\n")
        if request.path == "/metrics" and self.aborted_requests is not None:
            name = 'vllm:request_success_total{finished_reason="abort"}'
            return web.Response(text=f"{name} {self.aborted_requests}\n")
        if request.path in ("/health", "/metrics"):
            return web.Response()
        if request.path == "/kv_event_sources":
            return web.Response(status=404)
        if request.path.endswith("/render") and not self.has_token_routes:
            return web.Response(status=403)
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.received.append(
            Received(request.method, request.raw_path, headers, await request.read())
        )
        self.open_requests += 1
        try:
            return await self.routes.get(request.path, self.handler)(request)
        finally:
            self.open_requests -= 1


def model_on(*engines, name="m", policy="round-robin", **fields):
    return ServedModel(name, tuple(engine.backend for engine in engines), policy=policy, **fields)


def in_turn(*handlers):
    """One script for a whole fleet: the nth request gets the nth handler, on whichever pod."""
    remaining = list(handlers)

    async def handler(request):
        return await (remaining.pop(0) if len(remaining) > 1 else remaining[0])(request)

    return handler
