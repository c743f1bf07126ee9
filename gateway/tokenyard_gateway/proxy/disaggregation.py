"""Having a prefill pod compute a prompt for the pod that will decode it."""

import asyncio
import contextlib
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

import msgspec

from tokenyard_core.wire.demand import Meter, prompt_class
from tokenyard_gateway.discovery.source import Backend
from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.protocol.unstreamed import summarise
from tokenyard_gateway.protocol.upstream import Changes, UpstreamRequest
from tokenyard_gateway.proxy.attempt import Attempt, AttemptFailedError, TryElsewhereError
from tokenyard_gateway.proxy.lifecycle import AttemptLog
from tokenyard_gateway.proxy.lora import LoraLease
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import RoutingRequest
from tokenyard_gateway.settings import Settings

_log = logging.getLogger(__name__)
_ASKS_FOR_PROMPT_LOGITS = ("echo", "prompt_logprobs")
_REFUSAL_GRACE_S = 1.0
_LEFT_OUT = ("stream_options", "min_tokens", "background")
_Derive = Callable[..., UpstreamRequest]
"""Makes the upstream request, given the fields to change and, optionally, those to leave out."""


class _Prefilled(msgspec.Struct):
    kv_transfer_params: dict[str, object] | None = None


@dataclass
class RemotePrefill(ABC):
    """The prefill pods' part in one exchange, which owns it."""

    decode_route: RoutingRequest
    """Its own copy, in which it tells the decode pods' router whether the prompt is computed."""
    _request: InferenceRequest
    _decode: LiveModel
    _prefill: LiveModel
    _lora: LoraLease | None
    _attempts: AttemptLog
    _settings: Settings
    _failed_pods: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._clock = asyncio.get_running_loop().time
        self._began_at = self._clock()
        # Background work is no demand, so nobody reads its meter.
        self._meter = Meter(self._began_at) if self._request.tier else self._prefill.meter
        self._size = prompt_class(self.decode_route.prompt_tokens, self.decode_route.prompt_bytes)

    @abstractmethod
    async def before_admission(self, derive: _Derive) -> None: ...

    @abstractmethod
    def paired_with(
        self, decode: Backend, derive: _Derive
    ) -> contextlib.AbstractAsyncContextManager[Changes]:
        """Encloses an attempt on a decode pod, and gives the fields that lead it to the KV."""

    def withdraw(self) -> None:  # noqa: B027
        """An attempt on a decode pod has failed."""

    def _route(self) -> RoutingRequest:
        return replace(self.decode_route, max_output_tokens=1, streamed=True, prefilled=False)

    async def _admit(self, *, is_needed: bool) -> InFlightRequest:
        prefill, route, failed = self._prefill, self._route(), self._failed_pods
        if failed and (in_flight := prefill.admission.reroute(route, failed, None)):
            return in_flight
        self._meter.offered(self._size, self._clock())
        if not (prefill.pods or is_needed):
            raise unavailable("no_ready_pod", "No prefill pod is ready.")
        try:
            admit = prefill.admission.admit if is_needed else prefill.admission.admit_soon
            return await admit(route, None)
        except GatewayError:
            self._meter.judged(False)
            raise

    async def _run(self, in_flight: InFlightRequest, derive: _Derive) -> bytes:
        """Raises ValueError if the engine refuses the request."""
        prefill, lora, size = self._prefill, self._lora, self._size
        attempt = Attempt(
            prefill, in_flight, self._request, self._attempts, self._settings, is_prefill=True
        )
        try:
            with attempt:
                async with contextlib.AsyncExitStack() as held:
                    if lora:
                        may_switch = not prefill.dialect.pairs_at_once
                        loaded = lora.loaded_on(attempt.pod, may_switch=may_switch)
                        await held.enter_async_context(loaded)
                    await attempt.send(derive())
                    reply = await attempt.read_whole()
                if reply.status != 200:
                    self._meter.withdraw(size)
                    if lora:
                        lora.check_known(attempt.pod, reply)
                    raise ValueError(f"status {reply.status}")
                prefill.admission.first_token(in_flight, self._clock())
                attempt.usage = usage = summarise(reply.body).usage
        except AttemptFailedError as failure:
            prefill.ejector.pod_failed(attempt.pod, failure.fault, str(failure))
            raise
        if usage:
            cached_tokens = usage.cached_tokens or 0
            self._meter.answered(size, attempt.pod.name, usage.prompt_tokens, cached_tokens, 1)
        elapsed_s = self._clock() - self._began_at
        self._meter.judged(elapsed_s <= (prefill.spec.slo_ttft_s or elapsed_s))
        return reply.body


class SequentialPrefill(RemotePrefill):
    """vLLM's way. The prefill pod answers first, with one token and where its KV is.

    Whatever goes wrong, the decode pod can compute the prompt itself.
    """

    _params: dict[str, object] | None = None
    _weights: tuple[str | None, str | None] | None = None

    async def before_admission(self, derive: _Derive) -> None:
        request, route, body = self._request, self.decode_route, self._request.body
        if body is None or not route.generates or any(map(body.get, _ASKS_FOR_PROMPT_LOGITS)):
            return
        # Its KV would not be kept for as long as it may wait for a decode pod.
        if request.tier:
            return
        # Each pod would fetch a URL for itself, and might get another picture.
        if request.prompt.media_hosts:
            return
        if (
            self._decode.router.replicas.uncached_tokens(route)
            < self._decode.spec.min_prefill_tokens
        ):
            self._prefill.metrics.count_remote_prefill("skipped")
            return
        limits = request.endpoint.limit_fields
        changes: dict[str, object] = {name: 1 for name in limits if name in body.fields}
        changes = (changes or {limits[-1]: 1}) | {"stream": False}
        if request.stores_response(self._decode.spec):
            changes["store"] = False
        try:
            in_flight = await self._admit(is_needed=False)
            backend = self._prefill.pods[in_flight.replica.name].backend
            asked = {"do_remote_decode": True, "do_remote_prefill": False} | fetch_params(in_flight)
            changes["kv_transfer_params"] = asked
            reply = await self._run(in_flight, lambda: derive(changes, _LEFT_OUT))
            self._params = msgspec.json.decode(reply, type=_Prefilled).kv_transfer_params
            self._weights = self._weights_on(backend)
        except (GatewayError, AttemptFailedError, TryElsewhereError, ValueError) as error:
            _log.debug("Decoding without a prefill pod: %s", error)
        self._prefill.metrics.count_remote_prefill("done" if self._params else "failed")
        route.waited_s = self._clock() - self._began_at
        route.prefilled = bool(self._params)

    @contextlib.asynccontextmanager
    async def paired_with(self, decode: Backend, derive: _Derive) -> AsyncIterator[Changes]:
        # During an upgrade, the decode pod may have other weights or another adapter version.
        if self._weights_on(decode) != self._weights:
            self.withdraw()
        yield {"kv_transfer_params": self._params} if self._params else {}

    def withdraw(self) -> None:
        """KV is fetched once: after that, its blocks may hold another prompt's."""
        self._params = None
        self.decode_route.prefilled = False

    def _weights_on(self, backend: Backend) -> tuple[str | None, str | None]:
        return backend.kv_identity, self._lora.as_model if self._lora else None


class ConcurrentPrefill(RemotePrefill):
    """SGLang's way. Both pods get the request at once and meet in a numbered room.

    Neither can answer alone, so a failed prefill ends the decode pod's attempt.
    """

    async def before_admission(self, derive: _Derive) -> None:
        self.decode_route.prefilled = True

    @contextlib.asynccontextmanager
    async def paired_with(self, decode: Backend, derive: _Derive) -> AsyncIterator[Changes]:
        in_flight = await self._admit_like(decode)
        backend = self._prefill.pods[in_flight.replica.name].backend
        room = {
            "bootstrap_host": urlsplit(backend.url).hostname,
            "bootstrap_port": backend.transfer_port,
            "bootstrap_room": secrets.randbits(63),
        }
        is_open = True
        failure: Exception | None = None

        async def prefill() -> None:
            nonlocal failure
            unstreamed = {**room, "stream": False, "stream_options": None}
            try:
                await self._run(in_flight, lambda: derive(unstreamed))
                self._prefill.metrics.count_remote_prefill("done")
            except ValueError as error:
                # If it is the client's mistake, the decode pod says so meanwhile.
                if is_open:
                    failure = error
                    patience.reschedule(self._clock() + _REFUSAL_GRACE_S)
            except (AttemptFailedError, TryElsewhereError) as error:
                self._prefill.metrics.count_remote_prefill("failed")
                self._failed_pods.append(in_flight.replica.name)
                if is_open:
                    failure = error
                    patience.reschedule(0)

        try:
            async with asyncio.timeout(None) as patience:
                task = asyncio.create_task(prefill())
                try:
                    await asyncio.sleep(0)  # Only a task that has begun releases its pod.
                    yield room
                finally:
                    is_open = False
                    task.cancel()
        except TimeoutError:
            if failure is None:
                raise
            refusal = unavailable("engine_unavailable", f"No prefill pod could answer: {failure}.")
            raise TryElsewhereError(refusal, avoids_pod=False) from None

    async def _admit_like(self, decode: Backend) -> InFlightRequest:
        prefill = self._prefill
        in_flight = await self._admit(is_needed=True)
        pods = prefill.pods.items()
        unlike = [name for name, it in pods if it.backend.kv_identity != decode.kv_identity]
        if in_flight.replica.name not in unlike:
            return in_flight
        prefill.admission.finish(in_flight, None, ok=False)
        if other := prefill.admission.reroute(self._route(), unlike, None):
            return other
        refusal = unavailable("no_ready_pod", "No prefill pod has the decode pod's weights.")
        raise TryElsewhereError(refusal, avoids_pod=True)


def remote_prefill(
    request: InferenceRequest,
    route: RoutingRequest,
    model: LiveModel,
    lora: LoraLease | None,
    attempts: AttemptLog,
    settings: Settings,
) -> RemotePrefill | None:
    if not (model.prefill and request.endpoint.prompt_fields):
        return None
    kind = ConcurrentPrefill if model.dialect.pairs_at_once else SequentialPrefill
    return kind(replace(route), request, model, model.prefill, lora, attempts, settings)


def fetch_params(in_flight: InFlightRequest) -> dict[str, object]:
    """Tells an engine's cache tier how much to load from Redis, and what to evict first."""
    params: dict[str, object] = {}
    if in_flight.fetch_limit is not None:
        params["max_fetch_tokens"] = in_flight.fetch_limit
    if in_flight.one_off_from is not None:
        params["one_off_from"] = in_flight.one_off_from
    return params
