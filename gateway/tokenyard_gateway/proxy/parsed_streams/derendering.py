"""Turning the token ids of a continued answer into the events of its client."""

import asyncio
import sys
from collections.abc import Awaitable, Callable

import msgspec

from tokenyard_gateway.fleet.health import Fault
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.protocol.streams.chunks import Chunk, Delta
from tokenyard_gateway.protocol.streams.continuation import RawTokens
from tokenyard_gateway.protocol.streams.reader import ClientStream, StreamReader
from tokenyard_gateway.protocol.streams.replay import DERENDER_PATH, ParserReplay
from tokenyard_gateway.protocol.streams.token_routes import Rendered
from tokenyard_gateway.protocol.streams.transcript import Trace
from tokenyard_gateway.proxy.attempt import AttemptFailedError
from tokenyard_gateway.proxy.parsed_streams.pod_calls import call
from tokenyard_gateway.proxy.parsed_streams.stop_scanner import StopStringScanner

_SLOW_CALL_S = 0.1
Relay = Callable[[StreamReader], Awaitable[bytes]]
Write = Callable[[bytes], asyncio.Future[None] | None]
_encode = msgspec.json.Encoder().encode


class Derendering:
    """Has a pod parse the ids that it generates, and writes the result. Lasts for one attempt."""

    def __init__(
        self, pod: Pod, rendered: Rendered, stream: ClientStream, trace: Trace, write: Write
    ) -> None:
        self._pod, self._stream, self._write = pod, stream, write
        self._replay = ParserReplay(rendered, trace)
        self._progress = asyncio.Event()
        self._reader = RawTokens(stream, self._progress.set)
        self._scanner = None if trace.sent_text is None else StopStringScanner(pod, rendered, trace)
        self._waiting = [] if self._scanner else self._reader.steps
        self._written_tokens = stream.tokens
        self._parsed_tokens = 0 if self._scanner else stream.tokens
        self._clock = asyncio.get_running_loop().time

    async def run(self, relay: Relay) -> bytes:
        generating = asyncio.ensure_future(relay(self._reader))
        generating.add_done_callback(lambda _: self._progress.set())
        try:
            return await self._follow(generating)
        except (ValueError, RecursionError):
            raise AttemptFailedError(Fault.LOST, "the engine parsed its tokens badly") from None
        finally:
            generating.cancel()
            await asyncio.gather(generating, return_exceptions=True)

    async def _follow(self, generating: asyncio.Future[bytes]) -> bytes:
        steps, waiting, scanner = self._reader.steps, self._waiting, self._scanner
        if warm_up := self._replay.warm_up():
            self._replay.warmed_up(await self._call(warm_up))
        while True:
            while not (steps or waiting or generating.done()):
                self._progress.clear()
                await self._progress.wait()
            if generating.done():
                generating.result()
                if not (steps or waiting):
                    raise AttemptFailedError(Fault.LOST, "the stream ended early")
            if scanner and not waiting:
                arrived, steps[:] = steps[:], []
                waiting += await scanner.check(arrived)
                if scanner.has_stopped:
                    generating.cancel()
                    return await self._end_at_stop(scanner.ids)
            if waiting and (chunk := await self._parse_next()).choices[0].finish_reason:
                await generating
                return self._finish(chunk)

    async def _end_at_stop(self, ids: list[int]) -> bytes:
        """What waits now was spelled anew, so the model's own `ids` are written in its place."""
        unwritten = _encode(ids[self._written_tokens :])
        self._written_tokens = sys.maxsize
        while self._waiting:
            chunk = await self._parse_next()
        self._stream.count_only(len(ids))
        return self._stream.write(Delta(), unwritten) + self._finish(chunk)

    def _finish(self, chunk: Chunk) -> bytes:
        choice = chunk.choices[0]
        self._stream.reasoning_tokens = chunk.usage.reasoning_tokens if chunk.usage else None
        return self._stream.finish(choice.finish_reason or "stop", choice.stop_reason)

    async def _parse_next(self) -> Chunk:
        """Each call has the pod's web server replay the whole answer, so it takes all that wait."""
        waiting = self._waiting
        async with self._pod.parser_turn:
            began_at, steps = self._clock(), waiting[:]
            while True:
                body, ids = self._replay.request(steps)
                if chunk := self._replay.parsed(await self._call(body), len(steps)):
                    break
                steps = steps[: len(steps) // 2]
            del waiting[: len(steps)]
            unwritten = ids[self._written_tokens - self._parsed_tokens :]
            self._parsed_tokens += len(ids)
            self._written_tokens += len(unwritten)
            events = self._stream.write(chunk.choices[0].delta or Delta(), _encode(unwritten))
            caught_up = self._write(events) if events else None
            # So that slow calls leave the pod's other requests half of that server's time.
            if (took_s := self._clock() - began_at) > _SLOW_CALL_S and not self._reader.whole:
                await asyncio.sleep(took_s)
        if caught_up:
            await caught_up
        return chunk

    async def _call(self, body: bytes) -> bytes:
        return await call(self._pod, DERENDER_PATH, body)
