"""One attempt at a request, on one pod: send it, and relay what comes back."""

import asyncio
from collections import deque
from collections.abc import Awaitable
from functools import partial
from types import TracebackType

from msgspec import Struct

from tokenyard_core.wire.host import ASLEEP_HEADER
from tokenyard_core.wire.request_record import AttemptRecord
from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.fleet.health import KEY_REFUSED, Fault
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.protocol.keep_alives import as_error
from tokenyard_gateway.protocol.large_reply import LargeReply
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.protocol.streams.reader import StreamReader
from tokenyard_gateway.protocol.upstream import UpstreamRequest
from tokenyard_gateway.proxy.lifecycle import AttemptLog
from tokenyard_gateway.proxy.relay import StreamRelay
from tokenyard_gateway.proxy.reply_memory import ReplyMemory
from tokenyard_gateway.proxy.sink import Renames, Sink, renamed
from tokenyard_gateway.routing.queues.queue import MAX_HELD
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import Usage
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.transport.client.connection import Connection, ConnectionLostError
from tokenyard_gateway.transport.client.pool import UnreachableError
from tokenyard_gateway.transport.server.messages import Headers

_DROPPED = (Fault.LOST.value, Fault.TIMEOUT.value)
_ASLEEP_HEADER = ASLEEP_HEADER.encode()


class EngineReply(Struct):
    status: int
    headers: Headers
    body: bytes
    usage: Usage | None = None
    unsent: deque[bytes] | None = None
    """What has arrived of an answer that is too large to keep. `body` is then only its start."""


class AttemptFailedError(Exception):
    def __init__(self, fault: Fault, detail: str, reply: EngineReply | None = None) -> None:
        super().__init__(detail)
        self.fault = fault
        self.reply = reply


class TryElsewhereError(Exception):
    """The attempt cannot go on, though its pod is healthy. If no other can, `refusal` is sent."""

    def __init__(self, refusal: GatewayError, *, avoids_pod: bool) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal
        self.avoids_pod = avoids_pod


class EvictedError(Exception):
    """The attempt was stopped, to make room for online requests."""


class Attempt:
    """A `with` block of an exchange. Leaving it, in any way, frees the pod and the connection."""

    def __init__(
        self,
        model: LiveModel,
        in_flight: InFlightRequest,
        request: InferenceRequest,
        log: AttemptLog,
        settings: Settings,
        *,
        is_prefill: bool = False,
    ) -> None:
        self._is_prefill = is_prefill
        self._model = model
        self.in_flight = in_flight
        self._request = request
        self._log = log
        self._settings = settings
        self._clock = asyncio.get_running_loop().time
        self._connection: Connection | None = None
        self._deadline = 0.0
        self._reply_ended = self._holds_lease = False
        self._wake_s = self._paused_at = self._pause_s = 0.0
        self._sleeps = 0
        self._is_evicted = False
        self._is_generating = not is_prefill
        self._memory = ReplyMemory(request.http)
        self.pod = model.pods[in_flight.replica.name]
        self.started_at = self._sent_at = self._clock()
        self._meter_mark = self.pod.output_meter
        self.first_token_at: float | None = None
        self.met_stale_connection = False
        self.usage: Usage | None = None
        """The engine's own count for an attempt that ended well, for the router to learn from."""

    def __enter__(self) -> None:
        pod, probe = self.pod, self._request.endpoint.probe
        pod.in_flight += 1
        if probe is not None:
            pod.probe = pod.probe or probe
            if pod.engine is None:
                pod.health.asked(self.started_at)

    async def lease_engine(self, deadline: float, timeout_s: float) -> None:
        """For a pod on a shared GPU: wait until its engine is awake, and keep it so."""
        pod, engine, name = self.pod, self.pod.engine, self._model.name
        assert engine
        if engine.waiting >= MAX_HELD:
            message = f"{MAX_HELD:,} requests already wait for '{name}' to wake."
            refusal = GatewayError(429, "too_many_waiting", message, retry_after_s=10.0)
            raise TryElsewhereError(refusal, avoids_pod=True)
        was_awake, wakes = engine.is_awake, engine.wakes
        pod.in_flight -= 1  # An engine that has not been sent a request owes no tokens for it.
        try:
            async with asyncio.timeout(timeout_s):
                self._holds_lease = await engine.lease(deadline)
        except TimeoutError:
            message = f"'{name}' shares a GPU, and has not had its turn within {timeout_s:g} s."
            refusal = unavailable("wake_timeout", f"{message} Try again.", 10.0)
            raise TryElsewhereError(refusal, avoids_pod=True) from None
        finally:
            pod.in_flight += 1
            now = self._clock()
            if not (was_awake and engine.is_awake and engine.wakes == wakes):
                self._wake_s = now - self.started_at
        if not self._holds_lease:
            refusal = unavailable("no_ready_pod", f"The model '{name}' has lost its shared GPU.")
            raise TryElsewhereError(refusal, avoids_pod=True)
        self._sleeps = engine.sleeps
        if self._wake_s:
            self._model.router.woke(self.in_flight, now)
        if self._request.endpoint.probe is not None:
            pod.health.asked(now)

    async def engine_restarts(self) -> bool:
        """After a failure: whether its engine has exited, on a host that will start it again."""
        engine = self.pod.engine
        return engine is not None and await engine.has_exited(self._sleeps)

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        pod, connection = self.pod, self._connection
        pod.in_flight -= 1
        self._memory.release()
        if self._holds_lease and pod.engine:
            pod.engine.release()
        if connection is not None:
            pod.last_chances.discard(connection)
            if kind is asyncio.CancelledError and self._is_generating:
                self._log.estimated_output_tokens = self._estimate_output()
            if self._reply_ended:
                pod.pool.release(connection)
            else:
                # Closing the connection is how an engine is told to stop working.
                connection.close()
        probe = self._request.endpoint.probe
        # A refusal comes from the engine's web server, which outlives a hung GPU.
        if error is None and probe is not None and connection and connection.status == 200:
            pod.probe = probe
            pod.health.worked(self._clock())
        if (price := pod.backend.price_per_hour) is not None:
            used_s, sent = 0.0, self.in_flight
            if self._holds_lease or pod.engine is None:
                estimated_s = sent.replica_s(self._clock())
                used_s = pod.charged_time.charge_s(estimated_s, sent.equal_share_s)
            self._log.cost = (self._log.cost or 0.0) + price * used_s / 3600
        self._model.admission.finish(self.in_flight, self.usage, ok=error is None)
        failure = self._as_failure(error) if error else None
        self._log.records.append(self._as_record(failure or error))
        if failure is not None and failure is not error:
            raise failure from error

    def evict(self) -> None:
        """An answer that has been made in full is still read."""
        connection = self._connection
        if connection is None or (self._is_generating and not connection.complete):
            self._is_evicted = True
            if connection:
                # What is unread could turn it into an answer that cannot be continued.
                connection.take()
                connection.close()

    def _estimate_output(self) -> int:
        """From the engine's own counter if it has one, and otherwise from the latency model."""
        request, pod, now = self._request, self.pod, self._clock()
        began_at = self.first_token_at or self._sent_at + self.in_flight.predicted_ttft_s
        if not (request.endpoint.prompt_fields and request.may_go_quiet) or now <= began_at:
            return 0
        tokens = pod.output_meter.made_since(self._meter_mark, began_at, now)
        if tokens is None:
            tokens = 0 if request.streamed else (now - began_at) / self.in_flight.replica.step_s()
        limit = request.route.max_output_tokens or pod.context_tokens or tokens
        return round(min(tokens, limit)) * request.count_answers()

    def _as_failure(self, error: BaseException) -> AttemptFailedError | EvictedError | None:
        if self._is_evicted and isinstance(error, ConnectionLostError):
            return EvictedError()
        if isinstance(error, UnreachableError):
            return AttemptFailedError(Fault.UNREACHABLE, str(error))
        if isinstance(error, ConnectionLostError):
            connection = self._connection
            self.met_stale_connection = bool(connection and connection.unanswered_reuse)
            return AttemptFailedError(Fault.LOST, str(error))
        if isinstance(error, TimeoutError):
            return AttemptFailedError(Fault.TIMEOUT, self._timeout_detail())
        return error if isinstance(error, AttemptFailedError) else None

    def _as_record(self, error: BaseException | None) -> AttemptRecord:
        origin, first_at = self._request.arrived_at, self.first_token_at
        outcome = "ok"
        if isinstance(error, AttemptFailedError):
            outcome = error.fault.value
        elif isinstance(error, TryElsewhereError):
            outcome = "detour"
        elif isinstance(error, EvictedError):
            outcome = "evicted"
        elif isinstance(error, asyncio.CancelledError):
            outcome = "left"
        elif error is not None:
            outcome = Fault.ERROR.value
        return AttemptRecord(
            self.pod.name,
            self._is_prefill,
            self.started_at - origin,
            None if first_at is None else first_at - origin,
            self._clock() - origin,
            outcome,
            self.in_flight.predicted_ttft_s,
            self.in_flight.estimates,
            wake_s=self._wake_s,
            paused_at_s=max(self._paused_at - origin, 0.0),
            pause_s=self._pause_s,
        )

    async def send(self, upstream: UpstreamRequest) -> bool:
        """Send the request, and say whether the reply is an event stream."""
        headers = self._request.headers + upstream.headers
        if labels := self.pod.labels:
            headers += labels.header(self.in_flight.request)
        method = self._request.method
        connection = await self.pod.pool.send(method, upstream.target, headers, upstream.body)
        del upstream  # A rewritten body may be large, and the reply may take minutes.
        self._connection = connection
        if self._is_evicted:
            connection.close()
        self._sent_at, self._meter_mark = self._clock(), self.pod.output_meter
        self._deadline = self._sent_at + self._settings.first_token_timeout_s
        for earlier in self._log.records:
            if earlier.outcome in _DROPPED and earlier.first_token_s is None:
                self.pod.last_chances.add(connection)
        while not connection.status:
            try:
                await connection.more(self._deadline)
            except TimeoutError:
                if not self._extend_deadline():
                    raise
        for name, value in connection.headers:
            if name == b"content-type":
                return connection.status == 200 and value.startswith(b"text/event-stream")
        return False

    async def read_whole(self) -> EngineReply:
        """Of a reply that is too large to keep, an error is cut short, and an answer only begun."""
        connection = self._connection
        assert connection is not None
        headers = [*connection.headers, self.pod.header]
        parts, reply_bytes = [], 0
        while part := await self._read():
            parts.append(part)
            reply_bytes += len(part)
            if not (connection.complete or self._memory.holds_whole(reply_bytes)):
                reply = EngineReply(connection.status, headers, parts[0], unsent=deque(parts))
                break
        else:
            self._reply_ended = True
            reply = EngineReply(connection.status, headers, b"".join(parts))
        if reply.unsent and (reply.status != 200 or self._request.streamed):
            error = as_error(reply.status, reply.body)
            reply = EngineReply(error.status, [*error.headers, self.pod.header], error.body)
        # The key is the gateway's own, so the client is not told that it has a wrong one.
        if reply.status == 401:
            raise AttemptFailedError(Fault.UNAUTHORIZED, KEY_REFUSED)
        if reply.status == 503 and self.pod.engine and _ASLEEP_HEADER in dict(headers):
            self.pod.engine.was_found_asleep()
            message = f"The model '{self._model.name}' keeps falling asleep on its shared GPU."
            raise TryElsewhereError(unavailable("no_ready_pod", message), avoids_pod=False)
        # 501 says that this kind of engine lacks the route, so no other pod will do better.
        if reply.status >= 500 and reply.status != 501:
            raise AttemptFailedError(Fault.ERROR, f"the engine gave status {reply.status}", reply)
        return reply

    async def relay_large(self, reply: EngineReply, sink: Sink, renames: Renames) -> bytes:
        """Pass on the answer that `read_whole` began, but for its last bytes."""
        self._log.estimated_output_tokens, self._is_generating = self._estimate_output(), False
        large, unsent = LargeReply(partial(renamed, renames=renames)), reply.unsent
        sink.start(reply.headers)
        try:
            while part := unsent.popleft() if unsent else await self._read():
                if caught_up := sink.write(large.feed(part)):
                    await caught_up
                if not unsent:
                    self._memory.release()
        except (ConnectionLostError, TimeoutError):
            raise unavailable("stream_cut", "The pod failed while it sent its answer.") from None
        finally:
            reply.usage = large.usage
        self._reply_ended = True
        return large.rest

    def _read(self) -> Awaitable[bytes]:
        assert self._connection is not None
        return self._connection.read(self._clock() + self._settings.idle_timeout_s)

    async def relay_stream(self, reader: StreamReader, sink: Sink, renames: Renames) -> bytes:
        """Relay all but the last events, which are returned."""
        assert self._connection is not None
        relay = StreamRelay(
            self._connection,
            reader,
            sink,
            self.in_flight,
            self.pod,
            self._memory,
            on_first_token=self._note_first_token,
            idle_timeout_s=self._settings.idle_timeout_s,
            renames=renames,
        )
        while True:
            try:
                await relay.run(self._deadline)
            except (ConnectionLostError, TimeoutError) as error:
                if not reader.whole:
                    if isinstance(error, TimeoutError) and self._extend_deadline():
                        continue
                    raise
            finally:
                self._paused_at, self._pause_s = relay.longest_pause()
            break
        if reader.ended:
            self._reply_ended = True
            return relay.last_events
        if reader.whole:
            return relay.wrap_up()
        fault = Fault.ERROR if reader.failure and not reader.tokens else Fault.LOST
        raise AttemptFailedError(fault, reader.failure or "the stream ended early")

    def _extend_deadline(self) -> bool:
        """The time-outs must not be a hidden limit on the length of a prompt or an answer.

        So they leave out the pod's prefills, which on SGLang hold up every stream, and for a
        request that may go quiet they run only while its pod shows no progress at all.
        """
        settings, health = self._settings, self.pod.health
        since = health.heard_at if self._request.may_go_quiet else health.prefilling_at
        if self.first_token_at is None:
            due_at = self._sent_at + self.in_flight.predicted_ttft_s
            self._deadline = max(since, due_at) + settings.first_token_timeout_s
        else:
            self._deadline = since + settings.idle_timeout_s
        return self._deadline > self._clock()

    def _note_first_token(self, now: float) -> None:
        self.first_token_at = now
        self._model.admission.first_token(self.in_flight, now)

    def _timeout_detail(self) -> str:
        if self.first_token_at is None:
            return f"no first token within {self._settings.first_token_timeout_s:g} s"
        return f"no token for {self._settings.idle_timeout_s:g} s"
