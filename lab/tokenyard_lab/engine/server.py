"""The simulated engine's HTTP API: its routes, and who may call them."""

import asyncio
import hmac
import signal
import threading
import time
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from tokenyard_lab.engine import bodies, fake_model
from tokenyard_lab.engine.adapters import SimulatedAdapters
from tokenyard_lab.engine.apis import embeddings, messages, responses, token_routes
from tokenyard_lab.engine.bodies import RequestError
from tokenyard_lab.engine.kv_events import Publisher
from tokenyard_lab.engine.replies import ChatWriter, CompletionWriter, PendingChoice
from tokenyard_lab.engine.runner import Runner, json_response
from tokenyard_lab.engine.settings import EngineSettings
from tokenyard_lab.engine.sleep import SimulatedSleepGate, SleepMode

_MAX_BODY_BYTES = 128 * 2**20


async def serve(
    settings: EngineSettings, stop: asyncio.Event, on_listening: Callable[[int], None]
) -> None:
    """Serve until `stop` is set, then stop listening and let open requests finish."""
    publisher = None
    if settings.kv_events_port is not None:
        publisher = Publisher(settings.host, settings.kv_events_port, settings.profile.block_tokens)
    requests = Runner(settings, publisher)
    api = _Api(settings, publisher, requests)
    if threading.current_thread() is threading.main_thread():
        # Not through the loop, which would first run the timers that are overdue.
        signal.signal(signal.SIGCONT, lambda *_: requests.engine.resume())
    runner = web.AppRunner(
        api.application(),
        access_log=None,
        handler_cancellation=True,
        # aiohttp waits this long twice over, and takes zero to mean for ever.
        shutdown_timeout=max(settings.shutdown_timeout_s / 2, 0.001),
    )
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=4096).start()
        on_listening(runner.addresses[0][1])
        await stop.wait()
    finally:
        await runner.cleanup()
        if publisher:
            publisher.close()


class _Api:
    """The routes, and the adapters that they have loaded, for as long as `serve` runs."""

    def __init__(
        self, settings: EngineSettings, publisher: Publisher | None, runner: Runner
    ) -> None:
        self._settings = settings
        self._publisher = publisher
        self._created = int(time.time())
        self._adapters = SimulatedAdapters(
            settings.model, settings.adapter_slots, settings.max_adapter_rank
        )
        self._runner = runner

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY_BYTES)
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics_page),
                web.get("/kv_event_sources", self._kv_event_sources),
                web.get("/v1/models", self._models),
                web.post("/v1/chat/completions", self._chat),
                web.post("/v1/messages", self._messages),
                web.post("/v1/messages/count_tokens", self._count_tokens),
                web.post("/v1/responses", self._responses),
                web.post("/v1/completions", self._completion),
                web.post("/v1/embeddings", self._embeddings),
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
            ]
        )
        if self._settings.adapter_slots:
            app.router.add_post("/v1/load_lora_adapter", self._load_adapter)
            app.router.add_post("/v1/unload_lora_adapter", self._unload_adapter)
        if self._settings.token_routes:
            app.router.add_post(
                "/v1/{api:chat/completions|messages|responses}/render", self._render
            )
            app.router.add_post("/inference/v1/generate", self._generate)
            app.router.add_post("/v1/chat/completions/derender", self._derender)
        sleep = SleepMode(self._runner, self._settings.profile.wake_s / self._settings.speed)
        if self._settings.sleep_key:
            app.middlewares.append(SimulatedSleepGate(sleep, self._settings.sleep_key).middleware)
        elif self._settings.sleep_mode:
            app.add_routes(sleep.routes())
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Like vLLM, which leaves /tokenize and /metrics open.
        if request.path.startswith(("/v1", "/inference")) and not self._is_authorized(request):
            return json_response({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except RequestError as refusal:
            if request.path in ("/v1/messages", "/v1/messages/count_tokens"):
                return json_response(messages.error_body(refusal), refusal.status)
            return json_response(refusal.body, refusal.status)
        except web.HTTPClientError as error:
            return json_response({"detail": error.reason}, error.status)

    def _is_authorized(self, request: web.Request) -> bool:
        if not (key := self._settings.api_key):
            return True
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(fake_model.encode(given), fake_model.encode(key))
        return scheme.lower() == "bearer" and matches

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _metrics_page(self, request: web.Request) -> web.Response:
        return web.Response(
            body=self._runner.metrics.page(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def _kv_event_sources(self, request: web.Request) -> web.Response:
        return json_response({"0": self._publisher.source} if self._publisher else {})

    async def _models(self, request: web.Request) -> web.Response:
        card = {
            "id": self._settings.model,
            "object": "model",
            "created": self._created,
            "owned_by": "simulated",
            "root": self._settings.model,
            "parent": None,
            "max_model_len": self._settings.max_model_len,
        }
        adapters = [
            {**card, "id": name, "root": path, "parent": card["id"], "max_model_len": None}
            for name, path in self._adapters.paths.items()
        ]
        return json_response({"object": "list", "data": [card, *adapters]})

    async def _load_adapter(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.AdapterChange)
        self._adapters.load(body.lora_name, body.lora_path)
        return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.AdapterChange)
        self._adapters.unload(body.lora_name)
        return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' removed successfully.")

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.Tokenize)
        if body.messages:
            tokens = self._chat_tokens(body)
        elif body.prompt is not None:
            tokens = fake_model.encode(body.prompt)
        else:
            raise RequestError("Either prompt or messages is required.", "prompt")
        return json_response(
            {
                "count": fake_model.count(tokens),
                "max_model_len": self._settings.max_model_len,
                "tokens": fake_model.to_ids(tokens),
                "token_strs": None,
            }
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.Detokenize)
        return json_response({"prompt": fake_model.decode(fake_model.from_ids(body.tokens))})

    async def _embeddings(self, request: web.Request) -> web.Response:
        body = await self._read(request, bodies.Embedding)
        prompts = bodies.prompt_tokens(body.input)
        await self._runner.read_only(prompts, body)
        return json_response(embeddings.reply(self._name(body), body, prompts))

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, bodies.Chat)
        reply = ChatWriter(self._name(body), body, self._chat_choices(body))
        return await self._runner.answer(request, body, reply)

    async def _messages(self, request: web.Request) -> web.StreamResponse:
        body = (await self._read(request, messages.Request)).as_chat()
        (choice,) = self._chat_choices(body)
        reply = messages.Writer(self._name(body), body, choice)
        return await self._runner.answer(request, body, reply)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        body = (await self._read(request, messages.Conversation)).as_chat()
        tokens = fake_model.count(self._chat_tokens(body))
        return json_response(
            {"input_tokens": tokens, "context_management": {"original_input_tokens": tokens}}
        )

    async def _responses(self, request: web.Request) -> web.StreamResponse:
        asked = await self._read(request, responses.Request)
        body = asked.as_chat()
        (choice,) = self._chat_choices(body)
        reply = responses.Writer(self._name(body), asked, body, choice)
        return await self._runner.answer(request, body, reply)

    def _chat_choices(self, body: bodies.Chat) -> list[PendingChoice]:
        prompt = self._chat_tokens(body)
        return self._runner.choices([prompt], body, body.max_completion_tokens or body.max_tokens)

    async def _render(self, request: web.Request) -> web.Response:
        api = request.match_info["api"]
        if api == "messages":
            body = (await self._read(request, messages.Request)).as_chat()
        elif api == "responses":
            body = (await self._read(request, responses.Request)).as_chat()
        else:
            body = await self._read(request, bodies.Chat)
        prompt = self._chat_tokens(body)
        self._runner.check_size([prompt], 1)
        room = self._settings.max_model_len - fake_model.count(prompt)
        return json_response(
            token_routes.rendered(body, prompt, room, is_response=api == "responses")
        )

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, token_routes.Generate)
        prompts = [fake_model.from_ids(body.token_ids)]
        choices = self._runner.choices(prompts, body, body.sampling_params.max_tokens)
        return await self._runner.answer(
            request, body, token_routes.Writer(self._name(body), body, choices)
        )

    async def _derender(self, request: web.Request) -> web.Response:
        body = await self._read(request, token_routes.Derender)
        return json_response(token_routes.derendered(body, self._name(body)))

    async def _completion(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request, bodies.Completion)
        choices = self._runner.choices(bodies.prompt_tokens(body.prompt), body, body.max_tokens)
        reply = CompletionWriter(self._name(body), body, choices)
        return await self._runner.answer(request, body, reply)

    async def _read(self, request: web.Request, kind: type[bodies.AnyBody]) -> bodies.AnyBody:
        body = bodies.parse(await request.read(), kind)
        body.session_id = body.session_id or request.headers.get("X-Session-ID")
        if (name := self._runner.adapter_of(body)) and name not in self._adapters.paths:
            raise RequestError(
                f"The model `{body.model}` does not exist. Valid aliases: {self._settings.model}.",
                "model",
                kind="NotFoundError",
                status=404,
            )
        return body

    def _name(self, body: bodies.Body) -> str:
        return body.model or self._settings.model

    def _chat_tokens(self, body: bodies.Chat) -> bytes:
        return bodies.chat_tokens(body, trim=self._settings.trim_messages)
