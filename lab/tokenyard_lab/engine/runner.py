"""Runs requests on the scheduler, whatever their API.

An answer is written in full when its request arrives. The scheduler only decides when each of
its tokens may leave.
"""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator, Sequence

import msgspec
from aiohttp import web

from tokenyard_lab.engine import bodies, fake_model
from tokenyard_lab.engine.bodies import RequestError
from tokenyard_lab.engine.kv_events import Chain, Publisher
from tokenyard_lab.engine.metrics import EngineMetrics
from tokenyard_lab.engine.realtime import RealTimeEngine, Watch
from tokenyard_lab.engine.replies import PendingChoice, ReplyWriter
from tokenyard_lab.engine.scheduler import Job, Scheduler
from tokenyard_lab.engine.settings import EngineSettings

_MAX_OUTPUT_TOKENS_PER_REQUEST = 2**21


class Runner:
    """The one engine behind a server's routes, and its metrics, for as long as the server runs."""

    def __init__(self, settings: EngineSettings, publisher: Publisher | None) -> None:
        self._settings = settings
        self._publisher = publisher
        scheduler = Scheduler[Watch](settings.profile, settings.seed, publisher)
        self.metrics = EngineMetrics(scheduler, settings.model, settings.speed)
        self.engine = RealTimeEngine(scheduler, settings.speed, self.metrics.observe)
        self.awake = asyncio.Event()
        """As in vLLM, a request that comes while this is clear is accepted, and waits."""
        self.awake.set()
        self._open: dict[asyncio.Future[None], asyncio.Task[object]] = {}
        """The end of each request that runs, and its handler."""

    async def pause(self, *, aborts: bool) -> None:
        """Start no more requests, and return when those that run have ended or been cut off."""
        self.awake.clear()
        if aborts:
            for handler in self._open.values():
                handler.cancel()
        if self._open:
            await asyncio.wait(self._open)

    @contextlib.asynccontextmanager
    async def _running(self, jobs: Sequence[Job[Watch]]) -> AsyncIterator[None]:
        while not self.awake.is_set():
            await self.awake.wait()
        ended, handler = asyncio.get_running_loop().create_future(), asyncio.current_task()
        assert handler
        self._open[ended] = handler
        try:
            with self.engine.running(jobs):
                yield
        finally:
            del self._open[ended]
            ended.set_result(None)

    async def read_only(self, prompts: Sequence[bytes], body: bodies.Body) -> None:
        """The pass over each prompt that would yield a first token, as an embedding takes."""
        self.check_size(prompts, 1)
        progress, output = asyncio.Event(), bytes(fake_model.TOKEN_BYTES)
        await self._run_to_end([self._job(prompt, output, body, progress) for prompt in prompts])

    def adapter_of(self, body: bodies.Body) -> str:
        return body.model if body.model and body.model != self._settings.model else ""

    def check_size(self, prompts: Sequence[bytes], copies: int) -> None:
        if len(prompts) * copies > bodies.MAX_SEQUENCES_PER_REQUEST:
            raise RequestError(f"A request may hold {bodies.MAX_SEQUENCES_PER_REQUEST} sequences.")
        limit = self._settings.max_model_len
        if (tokens := max(map(fake_model.count, prompts))) >= limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens. However, your prompt "
                f"contains {tokens} input tokens, which leaves no room for output tokens. Please "
                f"reduce the length of the input prompt. (parameter=input_tokens, value={tokens})",
                "input_tokens",
            )

    def choices(
        self, prompts: Sequence[bytes], body: bodies.Generation, max_tokens: int | None
    ) -> list[PendingChoice]:
        self.check_size(prompts, body.n or 1)
        progress = asyncio.Event()
        choices: list[PendingChoice] = []
        output_tokens = 0
        style = zlib.crc32(fake_model.encode(self.adapter_of(body)))
        for prompt in prompts:
            limits = body.limits(
                max_tokens, self._settings.max_model_len - fake_model.count(prompt)
            )
            for variant in range(body.n or 1):
                answer = fake_model.generate(prompt, limits, variant ^ style, body.must_call())
                job = self._job(prompt, answer.tokens, body, progress)
                choices.append(PendingChoice(len(choices), prompt, answer, job))
                output_tokens += job.output_tokens
                if output_tokens > _MAX_OUTPUT_TOKENS_PER_REQUEST:
                    raise RequestError(
                        f"A request may make {_MAX_OUTPUT_TOKENS_PER_REQUEST} tokens."
                    )
        return choices

    def _job(
        self, prompt: bytes, output: bytes, body: bodies.Body, progress: asyncio.Event
    ) -> Job[Watch]:
        block_tokens = self._settings.profile.block_tokens
        salt = self._salt(body)
        hashes = fake_model.block_hashes(prompt + output, block_tokens, salt)
        if self._publisher:
            hashes = Chain(hashes, prompt + output, fake_model.count(prompt), body.session_id)
        output_tokens = fake_model.count(output)
        job = Job(Watch(progress, output_tokens), fake_model.count(prompt), output_tokens, hashes)
        job.adapter = self.adapter_of(body) or None
        handed = body.kv_transfer_params if isinstance(body, bodies.Generation) else None
        if handed and handed.get("remote_prompt") == _receipt(prompt, salt):
            job.loaded_tokens = job.prompt_tokens
        return job

    def _salt(self, body: bodies.Body) -> str:
        return self.adapter_of(body) + (body.cache_salt or "")

    async def answer(
        self, request: web.Request, body: bodies.Generation, reply: ReplyWriter
    ) -> web.StreamResponse:
        try:
            if body.stream:
                return await self._stream(request, reply)
            await self._run_to_end([choice.job for choice in reply.choices])
            whole = reply.whole()
            if (body.kv_transfer_params or {}).get("do_remote_decode"):
                receipt = _receipt(reply.choices[0].prompt, self._salt(body))
                whole["kv_transfer_params"] = {"do_remote_prefill": True, "remote_prompt": receipt}
            return json_response(whole)
        finally:
            for choice in reply.choices:
                finished = self._has_finished(choice.job)
                self.metrics.count_finish(choice.answer.finish_reason if finished else "abort")

    def _has_finished(self, job: Job[Watch]) -> bool:
        return self.engine.scheduler.generated(job) == job.output_tokens

    async def _run_to_end(self, jobs: Sequence[Job[Watch]]) -> None:
        progress = jobs[0].owner.progress
        async with self._running(jobs):
            while not all(map(self._has_finished, jobs)):
                await progress.wait()
                progress.clear()

    async def _stream(self, request: web.Request, reply: ReplyWriter) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        jobs = [choice.job for choice in reply.choices]
        progress = jobs[0].owner.progress
        for job in jobs:
            job.owner.wake_at_tokens = 1
        unsent = reply.choices
        with contextlib.suppress(ConnectionError):
            async with self._running(jobs):
                await response.prepare(request)
                await response.write(reply.first_events())
                while unsent:
                    await progress.wait()
                    progress.clear()
                    events = b"".join([self._due_events(reply, choice) for choice in unsent])
                    unsent = [one for one in unsent if one.sent_tokens < one.job.output_tokens]
                    await response.write(events if unsent else events + reply.last_events())
        return response

    def _due_events(self, reply: ReplyWriter, choice: PendingChoice) -> bytes:
        job, watch = choice.job, choice.job.owner
        generated = self.engine.scheduler.generated(job)
        events = []
        while choice.sent_tokens < watch.wake_at_tokens <= generated:
            events.append(reply.next_events(choice, watch.wake_at_tokens))
            choice.sent_tokens = watch.wake_at_tokens
            next_stop = choice.sent_tokens + self._settings.stream_interval
            watch.wake_at_tokens = min(next_stop, job.output_tokens)
        return b"".join(events)


def _receipt(prompt: bytes, salt: str) -> int:
    """Stands in for the KV that a prefill server hands over."""
    return zlib.crc32(prompt + fake_model.encode(salt))


def json_response(content: object, status: int = 200) -> web.Response:
    return web.Response(
        body=msgspec.json.encode(content), status=status, content_type="application/json"
    )
