"""One model's turn at a request: from admission to the last byte, on as many pods as it takes."""

import asyncio
from collections import ChainMap
from dataclasses import replace
from functools import partial
from math import inf

from tokenyard_core.wire.demand import prompt_class
from tokenyard_core.wire.request_record import CLIENT_LEFT
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.fleet.health import Fault
from tokenyard_gateway.fleet.retries import RequestFailures
from tokenyard_gateway.protocol.endpoints import Api
from tokenyard_gateway.protocol.json_values import Fields
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.protocol.service_tier import SAYS_FLEX
from tokenyard_gateway.protocol.streams.chunks import ABORTED
from tokenyard_gateway.protocol.streams.reader import ClientStream, StreamReader
from tokenyard_gateway.protocol.streams.responses import ResponsesStream
from tokenyard_gateway.protocol.streams.resumption import Resumption
from tokenyard_gateway.protocol.unstreamed import summarise
from tokenyard_gateway.protocol.upstream import Changes, UpstreamRequest, upstream_request
from tokenyard_gateway.proxy import failover, long_context, resume
from tokenyard_gateway.proxy.attempt import (
    Attempt,
    AttemptFailedError,
    EngineReply,
    EvictedError,
    TryElsewhereError,
)
from tokenyard_gateway.proxy.disaggregation import fetch_params, remote_prefill
from tokenyard_gateway.proxy.lifecycle import NEXT_STATES, AttemptLog, Destination, Outcome, State
from tokenyard_gateway.proxy.lora import LoraLease, preloaded_route
from tokenyard_gateway.proxy.parsed_streams.generation import begin, continue_tokens
from tokenyard_gateway.proxy.sink import Renames, Sink, renamed
from tokenyard_gateway.routing.policies.base import USUAL_TTFT_S
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import ServiceTier, Usage
from tokenyard_gateway.settings import Settings

_MAX_DETOURS = 3


class Exchange:
    """Made by the dispatcher, which calls `run` and then, however that ends, `outcome`."""

    def __init__(
        self,
        request: InferenceRequest,
        to: Destination,
        sink: Sink,
        settings: Settings,
        renames: Renames | None = None,
        attempts: AttemptLog | None = None,
    ) -> None:
        self._request = request
        self._to = to
        self._model = model = to.model
        self._sink = sink
        self._settings = settings
        self._changes = _changes_for(request, to)
        self._attempts = attempts or AttemptLog()
        route = request.route
        if model.follows_sessions and not request.caller.may_steer:
            route = replace(route, session=request.conversation().hex())
        self._lora = LoraLease(to.adapter, request.endpoint, model) if to.adapter else None
        if self._lora:
            route = self._lora.route(route)
        elif hosts := model.spec.preloaded_adapters.get(to.name):
            route = preloaded_route(route, to.name, hosts)
        self._prefill = remote_prefill(request, route, model, self._lora, self._attempts, settings)
        self._route = self._prefill.decode_route if self._prefill else route
        self.renames: Renames = self._lora.renames if self._lora else renames or {}
        if request.tier is ServiceTier.FLEX and request.endpoint.api is not Api.RESPONSES:
            self.renames = ChainMap(SAYS_FLEX, self._lora.renames) if self._lora else SAYS_FLEX

        self._state = State.UNANSWERED
        self._status = CLIENT_LEFT
        self._error: str | None = None
        self._pod: str | None = None
        self._weights: str | None = None
        self._first_token_at: float | None = None
        self._stream: ClientStream | None = None
        self._whole: EngineReply | None = None
        self._resume_from: Fields | None = None
        self._kept_tokens, self._advanced_at = 0, to.began_at

    async def run(self) -> None:
        model, route, to = self._model, self._route, self._to
        if self._request.endpoint.runs_model and not (route.is_retry or route.tier):
            model.meter.offered(prompt_class(route.prompt_tokens, route.prompt_bytes), to.began_at)
        try:
            if self._prefill:
                await self._prefill.before_admission(self._upstream)
            ending = await self._try_contexts()
        except GatewayError as error:
            if to.has_fallback and self._state is State.UNANSWERED:
                self._end(State.FELL_BACK, error.status, error.code)
            else:
                self.fail(error)
            return
        if isinstance(ending, bytes):
            self._sink.end(renamed(ending, self.renames))
            self._end(State.ANSWERED, 400 if self._stream and self._stream.refused else 200)
            return
        self._whole, status = ending, ending.status
        # A fallback's 4xx need not be the client's mistake: its context may be shorter.
        if to.has_fallback and (status == 429 or status >= (400 if to.is_fallback else 500)):
            self._end(State.FELL_BACK, status)
        else:
            self._sink.whole(status, ending.headers, renamed(ending.body, self.renames))
            self._end(State.ANSWERED, status)

    def fail(self, error: GatewayError) -> None:
        if self._sink.ended:
            return
        self._end(State.FAILED, error.status, error.code)
        if self._to.name != self._model.name and not self._request.caller.may_use(self._model.name):
            error = error.naming(self._to.name, instead_of=self._model.name)
        if self._stream and self._sink.status:
            self._sink.end(renamed(self._stream.error_event(error), self.renames))
        elif self._sink.status:
            self._sink.abort()
        else:
            self._sink.refuse(error)

    def outcome(self) -> Outcome:
        if self._state in NEXT_STATES:
            self._enter(State.CANCELLED)
        usage = self._whole.usage if self._whole else None
        if stream := self._stream:
            usage = stream.usage
            if usage is None and stream.tokens:
                usage = Usage(self._request.guess_prompt_tokens(), None, stream.tokens)
        return Outcome(
            destination=self._to,
            state=self._state,
            status=self._status,
            error=self._error,
            pod=self._pod,
            usage=usage,
            prefilled=self._route.prefilled,
            outgrew_replica=self._route.least_context_tokens > 0,
            first_token_at=self._first_token_at,
            ended_at=asyncio.get_running_loop().time(),
            attempts=self._attempts,
        )

    @property
    def response_json(self) -> bytes:
        """For the Responses API, the engine's JSON that has the response's id."""
        if isinstance(self._stream, ResponsesStream):
            return self._stream.opening_data
        return self._whole.body if self._whole else b""

    @property
    def _prefers_fallback(self) -> bool:
        """To waiting for a model that is full or asleep. Background work is in no hurry."""
        return self._to.has_fallback and not self._route.tier

    def _enter(self, state: State) -> None:
        assert state in NEXT_STATES[self._state], f"{self._state} cannot become {state}"
        self._state = state

    def _end(self, state: State, status: int, error: str | None = None) -> None:
        self._enter(state)
        self._status = status
        self._error = error

    async def _try_contexts(self) -> EngineReply | bytes:
        """Each turn asks for a longer context than the last pod had."""
        model, to = self._model, self._to
        admission = model.admission
        admit = admission.admit_soon if self._prefers_fallback else admission.admit
        while True:
            ending = await self._try_pods(await admit(self._route, to.only_pod))
            if isinstance(ending, bytes) or to.only_pod or not long_context.is_too_long(ending):
                return ending
            pod = model.pods.get(self._pod or "")
            if not (pod and (had := model.describe(pod).context_tokens)):
                return ending
            had = max(had, self._route.least_context_tokens)
            if not (tokens := long_context.context_to_ask_for(model, self._route, had)):
                return long_context.explained(ending, model, to.name, had)
            self._prepare_retry()
            self._pod = None
            self._route = replace(self._route, least_context_tokens=tokens)

    async def _try_pods(self, in_flight: InFlightRequest) -> EngineReply | bytes:
        """Returns a whole reply, or the last events of a stream."""
        failures: RequestFailures | None = None
        detours: list[str] = []
        rerouted: InFlightRequest | None
        while True:
            attempt = Attempt(self._model, in_flight, self._request, self._attempts, self._settings)
            self._pod = attempt.pod.name
            if self._state is State.UNANSWERED or self._weights is None:
                self._weights = attempt.pod.backend.weights_identity
            if self._route.tier:
                self._model.admission.on_eviction(in_flight, partial(self._evict, attempt))
            try:
                with attempt:
                    if attempt.pod.engine:
                        await self._lease_engine(attempt)
                    if self._lora is None:
                        return await self._ask(attempt)
                    may_switch = self._state is State.UNANSWERED
                    async with self._lora.loaded_on(attempt.pod, may_switch=may_switch):
                        return await self._ask(attempt)
            except EvictedError:
                self._prepare_retry()
                rerouted = await self._wait_again()
            except TryElsewhereError as detour:
                self._prepare_retry()
                detours.append(attempt.pod.name if detour.avoids_pod else "")
                avoid = [*detours, *(failures.faults if failures else ())]
                if len(avoid) > _MAX_DETOURS or not (rerouted := await self._detour(avoid)):
                    raise detour.refusal from None
            except AttemptFailedError as failure:
                self._model.ejector.pod_failed(attempt.pod, failure.fault, str(failure))
                self._prepare_retry()
                failures = failures or RequestFailures()
                restarts = self._may_await_restart(attempt) and await attempt.engine_restarts()
                if not (rerouted := self._retry(failures, attempt, failure.fault, restarts)):
                    is_resuming = self._state is State.RESUMING
                    return failover.give_up(self._model, failures, failure, is_resuming=is_resuming)
            in_flight = rerouted

    async def _lease_engine(self, attempt: Attempt) -> None:
        model, to, deadline = self._model, self._to, inf
        if self._route.tier is ServiceTier.ONLINE:
            deadline = to.began_at + (model.slo_ttft_s or USUAL_TTFT_S)
        may_fall_back = self._prefers_fallback and self._state is State.UNANSWERED
        timeout_s = model.admission.brief_wait_s if may_fall_back else self._settings.wake_timeout_s
        if self._state is State.UNANSWERED:
            self._pod = None  # A request that was never sent is not charged.
        await attempt.lease_engine(deadline, timeout_s)
        self._pod = attempt.pod.name

    async def _ask(self, attempt: Attempt) -> EngineReply | bytes:
        plan = None
        if self._state is State.RESUMING and self._stream:
            self._stream.rewind()
            if self._resume_from is None:
                return await self._continue_tokens(attempt, self._stream)
            dialect = self._model.dialect
            plan = await resume.plan(self._resume_from, self._stream, dialect, attempt.pod)
            if plan.body.get("max_tokens") == 0:
                return self._stream.finish("length", None)
        if self._prefill is None:
            return await self._send(attempt, plan, {})
        upstream = partial(resume.upstream, plan) if plan else self._upstream
        async with self._prefill.paired_with(attempt.pod.backend, upstream) as changes:
            return await self._send(attempt, plan, changes)

    async def _continue_tokens(self, attempt: Attempt, stream: ClientStream) -> bytes:
        relay = partial(self._relay, attempt)
        return await continue_tokens(
            attempt, self._request, self._upstream, stream, relay, self._write
        )

    async def _send(
        self, attempt: Attempt, plan: Resumption | None, changes: Changes
    ) -> EngineReply | bytes:
        if plan:
            if await attempt.send(resume.upstream(plan, changes)):
                return await self._relay(attempt, plan.reader)
        else:
            if params := fetch_params(attempt.in_flight):
                handed_over = changes.get("kv_transfer_params") or {}
                changes = {**changes, "kv_transfer_params": {**handed_over, **params}}
            if begun := await begin(attempt, self._request, self._model, self._upstream, changes):
                self._stream, reader = begun
                return await self._relay(attempt, reader)
        reply = await attempt.read_whole()
        if self._lora:
            self._lora.check_known(attempt.pod, reply)
        if plan:
            raise resume.cut(f"the next pod refused to continue it, with status {reply.status}")
        if reply.unsent:
            self._whole = reply
            self._enter(State.STREAMING)
            return await attempt.relay_large(reply, self._sink, self.renames)
        if reply.status == 200:
            summary = summarise(reply.body)
            if summary.aborted:
                raise AttemptFailedError(Fault.LOST, ABORTED)
            reply.usage = attempt.usage = summary.usage
        return reply

    def _upstream(self, changes: Changes, without: tuple[str, ...] = ()) -> UpstreamRequest:
        changes = {**self._model_changes(), **changes}
        return upstream_request(self._request, self._model.dialect, changes, without)

    def _model_changes(self) -> Changes:
        return {**self._changes, "model": self._lora.as_model} if self._lora else self._changes

    async def _relay(self, attempt: Attempt, reader: StreamReader) -> bytes:
        stats = attempt.pod.stats
        try:
            last_events = await attempt.relay_stream(reader, self._sink, self.renames)
        finally:
            self._first_token_at = self._first_token_at or attempt.first_token_at
            if self._sink.status and self._state is State.UNANSWERED:
                self._enter(State.STREAMING)
        says_completed = isinstance(reader, ResponsesStream) and reader.completion
        if says_completed and await resume.has_aborted(attempt.pod, self._model.dialect, stats):
            assert isinstance(reader, ResponsesStream)
            if deltas := reader.withdraw_completion(last_events):
                self._write(deltas)
            raise AttemptFailedError(Fault.LOST, ABORTED)
        # A continuation's prompt is not the one that the router was told of.
        if self._state is not State.RESUMING and reader.whole:
            attempt.usage = reader.reported
        return last_events

    def _write(self, events: bytes) -> asyncio.Future[None] | None:
        return self._sink.write(renamed(events, self.renames))

    def _prepare_retry(self) -> None:
        if self._prefill:
            self._prefill.withdraw()
        if self._state is State.UNANSWERED:
            self._stream = self._first_token_at = None
        elif self._stream:
            if self._stream.transcript.trace is None:
                self._resume_from = self._resume_from or resume.resumable_request(
                    self._request, self._model_changes(), self._model, self._stream
                )
                resume.check_still_resumable(self._resume_from, self._stream)
            if self._state is State.STREAMING:
                self._enter(State.RESUMING)

    def _evict(self, attempt: Attempt) -> None:
        if self._may_stop():
            attempt.evict()
        else:
            attempt.in_flight.evictable = attempt.in_flight.evicted = False

    def _may_stop(self) -> bool:
        """Whether the client would still get a whole answer."""
        if not (self._sink.status and self._stream):
            return True
        return resume.is_possible(self._request, self._model_changes(), self._model, self._stream)

    async def _wait_again(self) -> InFlightRequest:
        """After an eviction. It keeps its place in line, and its weights."""
        model, admission = self._model, self._model.admission
        model.metrics.evictions += 1
        now = asyncio.get_running_loop().time()
        made_tokens = self._stream.tokens if self._stream else 0
        if made_tokens > self._kept_tokens:
            self._kept_tokens, self._advanced_at = made_tokens, now
        waited_s, fruitless_s = now - self._to.began_at, now - self._advanced_at
        route = replace(
            self._route, waited_s=waited_s, made_tokens=made_tokens, fruitless_s=fruitless_s
        )
        in_flight = await admission.admit(route, self._to.only_pod)
        weights = model.pods[in_flight.replica.name].backend.weights_identity
        if self._state is State.RESUMING and self._weights and weights not in (self._weights, None):
            admission.finish(in_flight, None, ok=False)
            if not (alike := self._reroute([])):
                raise resume.cut("no pod with the same weights is left")
            return alike
        return in_flight

    async def _detour(self, avoid: list[str]) -> InFlightRequest | None:
        """If its model was scaled to zero meanwhile, it waits as a new request would."""
        admission, to = self._model.admission, self._to
        may_wait = self._state is State.UNANSWERED and not to.only_pod
        if may_wait and not self._prefers_fallback and admission.awake_since == inf:
            return await admission.admit(self._route, None)
        return self._reroute(avoid)

    def _reroute(self, avoid: list[str]) -> InFlightRequest | None:
        is_resuming = self._state is State.RESUMING
        return failover.reroute(
            self._to,
            self._route,
            avoid,
            weights=self._weights if is_resuming else None,
            needs_token_routes=is_resuming and self._resume_from is None,
        )

    def _may_await_restart(self, attempt: Attempt) -> bool:
        """Only if nothing else could serve it sooner."""
        if attempt.pod.engine is None or (self._to.has_fallback and not self._sink.status):
            return False
        return failover.others_are_stalled(self._model, attempt.pod)

    def _retry(
        self, failures: RequestFailures, attempt: Attempt, fault: Fault, restarts: bool
    ) -> InFlightRequest | None:
        model = self._model
        if not failover.may_retry(model, failures, attempt, fault, restarts):
            return None
        in_flight = self._reroute([*failures.faults])
        if in_flight is None and attempt.met_stale_connection:
            in_flight = self._reroute([])
        if in_flight is not None:
            if self._state is State.RESUMING:
                model.metrics.resumes += 1
            else:
                model.metrics.retries += 1
        return in_flight


def _changes_for(request: InferenceRequest, to: Destination) -> Changes:
    """The fields that every attempt on this destination sets."""
    changes, caller = {}, request.caller
    is_renamed = to.name != request.model and (request.model or caller.is_tenant)
    # Naming the model has a form rewritten, which drops what a tenant may not send.
    if is_renamed or (request.form and caller.is_tenant):
        changes["model"] = to.name
    if caller.is_tenant and request.stores_response(to.model.spec):
        changes["request_id"] = caller.new_response_id()
    return changes
