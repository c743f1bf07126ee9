"""Turns the router's decisions into something that a request can await."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from math import inf

from tokenyard_core.wire.demand import Meter
from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.fleet.ejection import Ejector
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.fleet.retries import RetryBudget
from tokenyard_gateway.fleet.wake_calls import WakeCalls
from tokenyard_gateway.routing.peers.updates import Updates
from tokenyard_gateway.routing.queues.background import MAX_BACKGROUND
from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.queues.queue import MAX_HELD
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import NO_BACKEND, Refusal, RoutingRequest, Usage

_QUEUE_TICK_S = 0.02


class Admission:
    """The requests that wait for one model. A `LiveModel` owns one for its whole life."""

    def __init__(
        self,
        model: str,
        pods: Mapping[str, Pod],
        router: Router,
        ejector: Ejector,
        meter: Meter,
        calls: WakeCalls,
        wake_timeout_s: float,
        flex_wait_s: float,
    ) -> None:
        self.retry_budget = RetryBudget()
        self.brief_wait_s = 0.0
        self.awake_since = -inf
        """A request that arrived before this found the model asleep."""
        self._wake_timeout_s = wake_timeout_s
        self._flex_wait_s = flex_wait_s
        router.set_flex_wait(flex_wait_s)
        self._calls = calls
        self._model = model
        self._pods = pods
        self._router = router
        self._ejector = ejector
        self._meter = meter
        self._longest_context_tokens = 0
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Waiting, asyncio.Future[InFlightRequest | Refusal]] = {}
        self._evictable: dict[InFlightRequest, Callable[[], None]] = {}
        self._queue_tick: asyncio.TimerHandle | None = None

    @property
    def held(self) -> int:
        return self._router.held

    def set_asleep(self, is_asleep: bool) -> None:
        """While a model is asleep its requests are held, and the first of them calls for a pod."""
        now, held = self._loop.time(), self.held
        self.awake_since = inf if is_asleep else min(self.awake_since, now)
        self._router.set_asleep(self._wake_timeout_s if is_asleep else None, now)
        if self.held and not held:
            self._calls.call()

    def started(self) -> None:
        """Its only engine has, on a host. What came before waited as for a sleeping model."""
        self.awake_since = self._loop.time()

    def set_longest_context(self, tokens: int) -> None:
        """The longest for which a replica would be started."""
        self._longest_context_tokens = tokens
        self._router.set_longest_context(tokens, self._wake_timeout_s)

    async def admit(self, request: RoutingRequest, only: str | None) -> InFlightRequest:
        """The caller must `finish` what this returns."""
        self.retry_budget.earn()
        decision = self._router.route(request, self._loop.time(), only=only)
        if isinstance(decision, Waiting):
            self._ask_for_context(request)
            decision = await self._wait(decision)
        if isinstance(decision, InFlightRequest):
            return decision
        may_be_held = only is None and not request.least_context_tokens
        if decision is NO_BACKEND and self.awake_since == inf and may_be_held:
            # Its pod left, and the model fell asleep, just as it was placed.
            return await self.admit(request, None)
        raise self._error(decision, request)

    async def admit_soon(self, request: RoutingRequest, only: str | None) -> InFlightRequest:
        """For a request with a fallback, which is left half of its target."""
        try:
            async with asyncio.timeout(self.brief_wait_s):
                return await self.admit(request, only)
        except TimeoutError:
            raise GatewayError(429, "overloaded", f"'{self._model}' is full or asleep.") from None

    def reroute(
        self, request: RoutingRequest, exclude: Collection[str], only: str | None
    ) -> InFlightRequest | None:
        """Place a request whose pod failed it. It has waited once, so it is not queued again."""
        now = self._loop.time()
        decision = self._router.route(request, now, exclude=exclude, only=only, may_wait=False)
        if not isinstance(decision, InFlightRequest):
            self._ejector.readmit_possibly_recovered(exclude)
            decision = self._router.route(request, now, exclude=exclude, only=only, may_wait=False)
        return decision if isinstance(decision, InFlightRequest) else None

    def on_eviction(self, sent: InFlightRequest, evict: Callable[[], None]) -> None:
        """`evict` is called if online requests need the room of this background one."""
        self._evictable[sent] = evict
        self._keep_ticking()
        if sent.evicted:
            evict()

    def first_token(self, sent: InFlightRequest, now: float) -> None:
        self._router.first_token(sent, now)
        self._release()

    def finish(self, sent: InFlightRequest, usage: Usage | None, ok: bool) -> None:
        self._evictable.pop(sent, None)
        self._router.finish(sent, self._loop.time(), usage, ok)
        self._release()

    def drain_updates(self, now: float) -> Updates | None:
        """What other gateways should hear. Requests that waited for this turn are placed in it."""
        updates = self._router.drain_updates(now)
        self._release()
        return updates

    def _ask_for_context(self, request: RoutingRequest) -> None:
        """So that the replica that is started for a waiting request holds it."""
        if (tokens := request.least_context_tokens) and not request.tier:
            self._meter.needed(tokens, self._loop.time())
            if self._router.awaited_contexts.count(tokens) == 1:
                self._calls.call()
        elif self.awake_since == inf:
            needed = self._router.replicas.context_needed(request, self._longest_context_tokens)
            self._meter.needed(needed or 0, self._loop.time())

    async def _wait(self, waiting: Waiting) -> InFlightRequest | Refusal:
        decided: asyncio.Future[InFlightRequest | Refusal] = self._loop.create_future()
        self._waiting[waiting] = decided
        alike = self._router.background[0] if waiting.share.tier else self.held
        if alike == 1 and self.awake_since == inf:
            self._calls.call()
        self._keep_ticking()
        try:
            # Shielded, so that a request granted just as the client leaves is not dropped.
            decision = await asyncio.shield(decided)
        except asyncio.CancelledError:
            if self._waiting.pop(waiting, None) is not None:
                self._router.cancel(waiting)
            elif isinstance(granted := decided.result(), InFlightRequest):
                self.finish(granted, None, ok=False)
            raise
        if isinstance(decision, InFlightRequest) and decision.replica.name not in self._pods:
            self.finish(decision, None, ok=False)
            return NO_BACKEND
        return decision

    def _error(self, refusal: Refusal, request: RoutingRequest) -> GatewayError:
        name, retry_after_s = self._model, refusal.retry_after_s
        if refusal.reason == "overloaded":
            message = f"No pod of '{name}' can answer within its latency target now."
            return GatewayError(429, "overloaded", message, retry_after_s=retry_after_s)
        if refusal.reason == "too-many-waiting":
            message = f"{MAX_HELD:,} requests already wait for '{name}' to start."
            return GatewayError(429, "too_many_waiting", message, retry_after_s=retry_after_s)
        if refusal.reason == "no-spare-room":
            message = (
                f"'{name}' has had no spare capacity for this flex request within "
                f"{self._flex_wait_s:g} s. Try again later, or leave out service_tier."
            )
            return GatewayError(429, "resource_unavailable", message, retry_after_s=retry_after_s)
        if refusal.reason == "too-much-background":
            message = f"{MAX_BACKGROUND:,} flex and batch requests already wait for '{name}'."
            return GatewayError(429, "resource_unavailable", message, retry_after_s=retry_after_s)
        if refusal.reason == "wake-timeout":
            message = (
                f"The model '{name}' was asleep, and has not started within "
                f"{self._wake_timeout_s:g} s. Try again; its status says what it is waiting for."
            )
            return unavailable("wake_timeout", message, retry_after_s)
        if refusal.reason == "context-timeout":
            message = (
                f"No pod of '{name}' holds a request this long, and one that does has not started "
                f"within {self._wake_timeout_s:g} s. Try again, or shorten the prompt."
            )
            return unavailable("wake_timeout", message, retry_after_s)
        message = f"The model '{name}' has no pod ready for this request."
        if request.adapter and self._pods:
            message += " Its pods restart once, to make room for their first adapter."
        return unavailable("no_ready_pod", message, retry_after_s)

    def _release(self) -> None:
        if not self._waiting:
            return
        for waiting, decision in self._router.release(self._loop.time()):
            self._waiting.pop(waiting).set_result(decision)

    def _keep_ticking(self) -> None:
        if self._queue_tick is None and (self._waiting or self._evictable):
            self._queue_tick = self._loop.call_later(_QUEUE_TICK_S, self._tick)

    def _tick(self) -> None:
        self._queue_tick = None
        self._keep_ticking()
        for sent in self._router.evictions(self._loop.time()):
            if evict := self._evictable.get(sent):
                evict()
        self._release()
