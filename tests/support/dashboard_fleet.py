"""A gateway with 40 models on scripted engines, on its own thread, for a browser to look at."""

import asyncio
import contextlib
import threading
from dataclasses import replace

import msgspec
from aiohttp import web

from tests.support.gateways import LocalGateway
from tests.support.release import manifest
from tests.support.scripted_engine import DONE, ScriptedEngine, chunk, hang, reset, streams
from tests.support.tenants import ask, route, tenant
from tokenyard_core.specs import GPUPool
from tokenyard_core.wire.host import Endpoint, EndpointState, HostState
from tokenyard_core.wire.overview import ScalingDecision
from tokenyard_gateway.discovery.hosts import hosted_backend
from tokenyard_gateway.discovery.source import Backend, Host, ServedModel, Standing
from tools.processes import free_port

KEY = "admin"
WIDTHS = {"desktop": 1440, "phone": 390}
SCALING_REASON = (
    "Requests arrive at 0.888/s, with 4,330 tokens in (0% cached) and 128 out. By its estimated "
    "speed, one replica on h100 carries 0.6/s of these, so that takes 2."
)
_USAGE = {"prompt_tokens": 278, "completion_tokens": 3, "total_tokens": 281}
_USAGE["prompt_tokens_details"] = {"cached_tokens": 256}
_END = chunk(" there.", "stop", usage=_USAGE), DONE


def _pause(seconds):
    return lambda _: asyncio.sleep(seconds)


_SCRIPTS = {
    "slowly": streams(chunk("Hello"), _pause(0.1), chunk(" out"), _pause(0.1), *_END),
    "stall": streams(chunk("Hello"), chunk(" out"), _pause(0.05), _pause(0.8), *_END),
    "for ever": streams(chunk("Hello"), hang),
    "at length": streams(chunk("Hello\n" * 100), *_END),
}


class DashboardFleet:
    """What a request's last message says picks how it is answered."""

    def __init__(self, folder):
        self._folder, self._version = folder, 0
        self._dropped = self._is_woken = False

    def __enter__(self):
        self._loop, self._exits = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._start())
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self.gateway.stop.set)
        self._run(self._exits.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    def ask(self, model, words="Hi", who="search", times=1):
        """Returns the last request's id."""
        fields = {"messages": [{"role": "user", "content": words}], "stream": True}
        replies = [self._run(ask(self.gateway, who, model, **fields)) for _ in range(times)]
        return replies[-1].headers["x-request-id"]

    def report_gpu_faults(self, faults):
        self._loop.call_soon_threadsafe(self._publish, faults)

    def has_no_open_answer(self):
        return self._run(self.gateway.idle())

    def run_batch(self):
        async def submit():
            line = b'{"custom_id": "a", "method": "POST", "url": "/v1/embeddings", '
            line += b'"body": {"model": "chat", "input": "a"}}\n'
            post, key = self.gateway.http.post, {"x-api-key": "key-of-search"}
            form = {"files": {"file": line}, "data": {"purpose": "batch"}}
            file = (await post("/v1/files", headers=key, **form)).json()["id"]
            body = {"input_file_id": file, "endpoint": "/v1/embeddings", "completion_window": "24h"}
            return (await post("/v1/batches", headers=key, json=body)).json()["id"]

        return self._run(submit())

    async def _answer(self, request):
        body = await request.json()
        if not body.get("stream"):
            return web.json_response({"usage": _USAGE})
        words = body["messages"][-1]["content"] if "messages" in body else ""
        if words == "drop once":
            self._dropped = not self._dropped
            if self._dropped:
                await reset(request)
        if words == "overload":
            return web.json_response({"error": {"message": "Full.", "code": 429}}, status=429)
        return await _SCRIPTS.get(words, streams(chunk("Hello"), chunk(" out"), *_END))(request)

    async def _lease(self, request):
        """A host whose `embed` stays awake, and whose `rerank` wakes 0.3 s after it is claimed."""
        call = await request.json()
        claim = call.get("claims", {}).get("rerank")
        if claim or call.get("seen") is not None:
            await asyncio.sleep(0.3)
        if call["sequence"] > self._version:
            self._version, self._is_woken = call["sequence"], claim is not None
        states = {"embed": "awake", "rerank": "awake" if self._is_woken else "asleep"}
        state = HostState(self._version, {it: EndpointState(word) for it, word in states.items()})
        return web.Response(body=msgspec.json.encode(state))

    async def _engine(self, handler):
        engine = await ScriptedEngine(handler, "engine").start()
        self._exits.push_async_callback(engine.stop)
        return engine

    async def _start(self):
        self.engine, frozen = await self._engine(self._answer), await self._engine(hang)
        self.engine.routes["/endpoints/lease"], frozen.is_frozen = self._lease, True
        url = self.engine.backend.url

        def model(name, *urls, offering="h100/tp1", price=3.0, **fields):
            pods = tuple(
                Backend(f"{name}-7d9f8b6c5-x2k4{at}", it, offering=offering, price_per_hour=price)
                for at, it in enumerate(urls)
            )
            standing = Standing("Ready", "", {offering: len(pods)})
            return ServedModel(name, pods, "simulated", standing=standing, **fields)

        def guest(name):
            place = {"port": self.engine.port, "command": [], "memory_share": 0.5}
            endpoint = Endpoint(name=name, model=name, served_name=name, **place)
            backend = hosted_backend(Host("shared-1", url, 1.0), endpoint, "key", "l40s/tp1")
            return ServedModel(name, (backend,), "simulated", slo_ttft_s=0.1)

        dead = Backend("127.0.0.1:8000", f"http://127.0.0.1:{free_port()}")
        crash = Standing("CrashLoop", "Pod yi-34b-0 exits: CUDA error.", {"h100/tp2": 1})
        scaled = Standing(
            "Ready", "", {"h100/tp1": 2}, ScalingDecision(0, "ScaledUp", SCALING_REASON)
        )
        models = [
            replace(model("chat", url, url), standing=scaled),
            model("coder", url, offering="l40s/tp1", price=1.0, slo_tpot_s=0.03),
            model("busy", url),
            model("deepseek-ai/DeepSeek-V3.1-Terminus", url, offering="h100/tp8", price=24.0),
            model("whisper", url, frozen.backend.url),
            guest("embed"),
            guest("rerank"),
            ServedModel("zephyr", (dead,)),
            replace(model("yi-34b"), standing=crash, unready_prices=(6.0,)),
            *(ServedModel(f"tuned-{number:02}", (), may_sleep=True) for number in range(31)),
        ]
        tenants = [
            tenant("search", budget={"amount": 500, "period": "month"}),
            tenant("scraper", limits={"requestsPerMinute": 1}),
            tenant("trial", budget={"amount": 0, "period": "day"}),
        ]
        pools = [
            GPUPool.model_validate(
                manifest("GPUPool", name, {"accelerator": card, "maxGPUs": most})
            )
            for name, card, most in (("h100", "H100", 16), ("l40s", "L40S", 4))
        ]
        stores = {"state_dir": self._folder, "files_url": str(self._folder / "files")}
        self.gateway = LocalGateway(models, admin_key=KEY, drain_timeout_s=1, **stores)
        await self._exits.enter_async_context(self.gateway)
        routes = [route("assistant", {"chat": 1})]
        self._publish = lambda faults: self.gateway.publish(models, tenants, routes, faults, pools)
        self._publish({})
        self.url = f"{self.gateway.admin_url}/"
