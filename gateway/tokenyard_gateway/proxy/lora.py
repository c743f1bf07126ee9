"""A request for an adapter: which version of it answers, and having that loaded on its pod."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import replace

import xxhash

from tokenyard_gateway.discovery.source import ServedAdapter
from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.fleet.leases.sidecar import NotLoadedError, Sidecar
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.protocol.endpoints import Endpoint
from tokenyard_gateway.proxy.attempt import EngineReply, TryElsewhereError
from tokenyard_gateway.routing.types import RoutingRequest

_LOAD_TIMEOUT_S = 300.0


def preloaded_route(base: RoutingRequest, name: str, hosts: frozenset[str]) -> RoutingRequest:
    """For an adapter that someone else has loaded on `hosts`."""
    return replace(base, blocks=_blocks_under(name, base), hosts=hosts)


def _blocks_under(adapter: str, base: RoutingRequest) -> list[int]:
    """The same prompt under another adapter has other KV, so its blocks get other hashes."""
    mask = xxhash.xxh3_64_intdigest(adapter.encode())
    return [block ^ mask for block in base.blocks]


class LoraLease:
    """The version of an adapter that one exchange uses.

    The old weights answer until the new ones have loaded somewhere, and for good if they cannot.
    """

    def __init__(self, adapter: ServedAdapter, endpoint: Endpoint, model: LiveModel) -> None:
        self.renames: dict[bytes, bytes] = {}
        self._ref = adapter.ref
        self._max_replicas = adapter.max_replicas
        self._endpoint = endpoint
        self._model = model
        self._older: str | None = None
        if not _is_loaded(adapter.ref.engine_name, model):
            for sidecar in (pod.sidecar for pod in model.pods.values() if pod.sidecar):
                if older := next(filter(self._can_pair, self._older_on(sidecar)), None):
                    sidecar.load(adapter.ref, _LOAD_TIMEOUT_S)
                    self._older = older
                    break
        self._use(self._older or adapter.ref.engine_name)

    def route(self, base: RoutingRequest) -> RoutingRequest:
        blocks = _blocks_under(self._name, base)
        spread = 1 if self._older else self._max_replicas
        return replace(base, blocks=blocks, adapter=self._name, adapter_spread=spread)

    @contextlib.asynccontextmanager
    async def loaded_on(self, pod: Pod, *, may_switch: bool = True) -> AsyncIterator[None]:
        try:
            if (sidecar := pod.sidecar) is None:
                raise NotLoadedError("it was started without room for adapters")
            self._use(await self._lease(sidecar, may_switch))
        except NotLoadedError as error:
            message = f"The adapter '{self._ref.name}' cannot be loaded on {pod.name}: {error}."
            refusal = unavailable("adapter_not_loaded", message)
            if error.is_refused:
                refusal = GatewayError(422, "adapter_refused", message, param="model")
            raise TryElsewhereError(refusal, avoids_pod=True) from None
        with sidecar.using(self._name):
            yield

    def check_known(self, pod: Pod, reply: EngineReply) -> None:
        """An engine that has just restarted has no adapters, and its sidecar may not know yet."""
        if reply.status in (400, 404) and pod.sidecar and self._name.encode() in reply.body:
            pod.sidecar.forget(self._name)
            message = f"The adapter '{self._ref.name}' keeps being lost by its engine."
            raise TryElsewhereError(unavailable("adapter_not_loaded", message), avoids_pod=False)

    async def _lease(self, sidecar: Sidecar, may_switch: bool) -> str:
        """Returns the version that is now leased there."""
        older, is_old = self._older, self._name == self._older
        # While requests renew the old weights' lease, the new ones cannot have their slot.
        needs_slot = self._ref.engine_name in sidecar.crowded_out
        gives_way = is_old and may_switch and (needs_slot or not self._can_pair(self._name))
        if not gives_way and await sidecar.lease(self._name):
            return self._name
        if is_old and not may_switch:
            raise NotLoadedError("it has only newer weights")
        if (failure := await self._load(sidecar)) is None:
            return self._ref.engine_name
        if may_switch and older and self._can_pair(older) and await sidecar.lease(older):
            return older
        raise NotLoadedError(str(failure), is_refused=failure.is_refused)

    async def _load(self, sidecar: Sidecar) -> NotLoadedError | None:
        """The old weights' slot comes free when their last answer ends, so it is waited for."""
        deadline = time.monotonic() + _LOAD_TIMEOUT_S
        while failure := await sidecar.load(self._ref, _LOAD_TIMEOUT_S):
            is_next = self._ref.engine_name in sidecar.crowded_out and self._older_on(sidecar)
            if not is_next or time.monotonic() > deadline:
                break
        return failure

    def _can_pair(self, older: str) -> bool:
        """Old weights cannot be loaded again, and some engines never decode without a prefill."""
        prefill = self._model.prefill
        if prefill and self._model.dialect.pairs_at_once and self._endpoint.prompt_fields:
            return _is_loaded(older, prefill)
        return True

    def _older_on(self, sidecar: Sidecar) -> list[str]:
        """The last loaded first. Not those of a deleted Adapter that had the same name."""
        ref = self._ref
        stem = f"{ref.name}@{ref.version.partition('-')[0]}-"
        versions = (it for it in reversed(sidecar.load_order) if it.startswith(stem))
        return [it for it in versions if it in sidecar.loaded and it != ref.engine_name]

    def _use(self, engine_name: str) -> None:
        self._name = engine_name
        self.as_model = self._model.dialect.adapter_as_model(self._model.name, engine_name)
        for inner in self.as_model, engine_name:
            self.renames[inner.encode()] = self._ref.name.encode()


def _is_loaded(engine_name: str, model: LiveModel) -> bool:
    return any(pod.sidecar and engine_name in pod.sidecar.loaded for pod in model.pods.values())
