"""Sends a batch's requests through the dispatcher, a lane for each model.

When a request runs is the queue's to say. This only keeps enough of them open to fill the fleet,
within a budget of memory, and sends again those that failed through no fault of their own.
"""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tokenyard_core.waiting import wait_at_most
from tokenyard_core.wire.demand import Backlog
from tokenyard_gateway.batches.files import Files
from tokenyard_gateway.batches.input_file import Request, read_request
from tokenyard_gateway.batches.plan import Lane, Plan
from tokenyard_gateway.batches.records import Batch, owner_of
from tokenyard_gateway.batches.results import AnswerSink, Result, answered, request_id
from tokenyard_gateway.batches.store import StoreUnavailableError
from tokenyard_gateway.errors import INTERNAL_ERROR, GatewayError, unavailable
from tokenyard_gateway.fleet.catalogue import Catalogue
from tokenyard_gateway.fleet.health import Fault
from tokenyard_gateway.protocol.endpoints import POST_ENDPOINTS
from tokenyard_gateway.proxy.dispatch import Dispatcher
from tokenyard_gateway.proxy.lifecycle import Outcome
from tokenyard_gateway.routing.types import ServiceTier, Usage
from tokenyard_gateway.tenancy.caller import Caller
from tokenyard_gateway.tenancy.directory import Directory
from tokenyard_gateway.tenancy.usage.rows import Used
from tokenyard_gateway.transport.server.body_memory import BodyMemory
from tokenyard_gateway.transport.server.messages import HttpRequest

_log = logging.getLogger(__name__)
_OPEN_BYTES = 24 * 2**20
"""For all of a gateway's batches together."""
_BYTES_PER_REQUEST = 16 * 1024
"""Beside its body: a task, a connection, and the router's account of it."""
_OPEN_PER_POD = 256
_READ_AHEAD_BYTES, _READ_AHEAD_LINES = 2**18, 32
_SHARE_OF_LIMITS = 0.75
"""The rest of a tenant's limits is left for its online requests."""
_MAX_FAILURES = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 15.0
_LOOK_AGAIN_S = 0.25
_FINAL_REFUSALS = ("request_too_large", "insufficient_quota")


@dataclass(slots=True)
class SendContext:
    """What all of a gateway's batches send through, for as long as it runs."""

    dispatcher: Dispatcher
    catalogue: Catalogue
    directory: Directory
    memory: BodyMemory
    lanes: int = 0
    """Those that are sending. Each has an equal part of the memory."""
    held_retries: Counter[str] = field(default_factory=Counter)
    """By tenant, those that wait for its limits. They go before new requests."""

    def caller_of(self, batch: Batch) -> Caller | None:
        """None if its Tenant is gone, or this gateway has yet to hear of it."""
        caller = self.directory.named(batch.tenant)
        return caller if caller and owner_of(caller) == batch.owner else None


@dataclass(slots=True)
class _Try:
    """One trip through the dispatcher."""

    sink: AnswerSink = field(default_factory=AnswerSink)
    charges: list[tuple[str, Used]] = field(default_factory=list)
    reached_engine: bool = False

    def charge(self, outcome: Outcome, usage: Usage | None) -> None:
        used = Used(requests=1, cost=outcome.attempts.cost)
        if usage and usage.plausible():
            used.add(Used(0, usage.prompt_tokens, usage.cached_tokens or 0, usage.output_tokens))
        self.charges.append((outcome.destination.name, used))
        outcomes = {it.outcome for it in outcome.attempts.records}
        self.reached_engine = bool(outcomes - {Fault.UNREACHABLE.value, "detour"})

    @property
    def must_wait(self) -> bool:
        """Whether there was no room or no pod for it, which may last until the window ends."""
        refusal = self.sink.refusal
        if self.sink.status == 429:
            return not (refusal and refusal.code in _FINAL_REFUSALS)
        return self.sink.status == 503 and not self.reached_engine


class LaneSender:
    """Sends one lane of one batch. A `BatchRun` makes it, and cancels `run` to stop it."""

    def __init__(
        self,
        context: SendContext,
        files: Files,
        batch: Batch,
        plan: Plan,
        lane: Lane,
        on_result: Callable[[Result], None],
        is_backed_up: Callable[[], bool],
    ) -> None:
        self._context = context
        self._files = files
        self._batch = batch
        self._plan = plan
        self._lane = lane
        self._on_result = on_result
        self._is_backed_up = is_backed_up
        self._open = self._open_bytes = self._answers = self._output_tokens = 0
        self._left = len(lane.order)
        self._prompt_tokens_left = sum(plan.prompt_tokens[it] for it in lane.order)
        self._is_limited = False
        self._freed = asyncio.Event()

    async def run(self) -> None:
        self._context.lanes += 1
        try:
            async with asyncio.TaskGroup() as tasks:
                for group in self._groups():
                    for index, request in zip(group, await self._read(group), strict=True):
                        size = len(request.body) + _BYTES_PER_REQUEST
                        await self._wait_for_room(size)
                        self._open += 1
                        self._open_bytes += size
                        tasks.create_task(self._answer(index, request, size))
                        # It reserves its quota now, and online requests get their turn.
                        await asyncio.sleep(0)
        finally:
            self._context.lanes -= 1
            if model := self._context.catalogue.models.get(self._lane.model):
                model.backlogs.pop(self._batch.id, None)

    def report_backlog(self) -> None:
        """What its tenant's limits hold back is left out, since no GPU would bring it sooner."""
        if not (model := self._context.catalogue.models.get(self._lane.model)):
            return
        requests = self._open if self._is_limited else self._left
        if not (requests and self._context.caller_of(self._batch)):
            model.backlogs.pop(self._batch.id, None)
            return
        # The estimate counts as one answer.
        guess = self._lane.output_tokens / len(self._lane.order)
        model.backlogs[self._batch.id] = Backlog(
            requests,
            prompt_tokens=requests * self._prompt_tokens_left / self._left,
            output_tokens=requests * (guess + self._output_tokens) / (1 + self._answers),
            due_at=self._batch.expires_at,
        )

    def _groups(self) -> Iterator[list[int]]:
        group, size = list[int](), 0
        for index in self._lane.order:
            group.append(index)
            size += self._plan.sizes[index]
            if size >= _READ_AHEAD_BYTES or len(group) == _READ_AHEAD_LINES:
                yield group
                group, size = [], 0
        yield group

    async def _read(self, group: list[int]) -> list[Request]:
        batch, plan = self._batch, self._plan

        async def read(index: int) -> Request:
            start = plan.starts[index]
            line = await self._files.read(
                batch.owner, batch.input, start, start + plan.sizes[index]
            )
            return read_request(line, plan.encoding, batch.endpoint)

        while True:
            try:
                return await asyncio.gather(*map(read, group))
            except StoreUnavailableError as error:
                await asyncio.sleep(error.retry_after_s or 0)

    async def _wait_for_room(self, size: int) -> None:
        while not self._has_room(size):
            self._freed.clear()
            await wait_at_most(self._freed, _LOOK_AGAIN_S)

    def _has_room(self, size: int) -> bool:
        context = self._context
        if self._is_backed_up() or not (caller := context.caller_of(self._batch)):
            return False
        self._is_limited = caller.name in context.held_retries or not _leaves_enough(caller)
        if self._is_limited or not self._open:
            return not self._is_limited
        model = context.catalogue.models.get(self._lane.model)
        return (
            self._open < _OPEN_PER_POD * max(len(model.pods) if model else 0, 1)
            and self._open_bytes + size <= _OPEN_BYTES / context.lanes
        )

    async def _answer(self, index: int, request: Request, size: int) -> None:
        failures, pause_s = 0, _FIRST_PAUSE_S
        while True:
            tried = await self._try(index, request.body, is_retry=pause_s > _FIRST_PAUSE_S)
            if not tried.must_wait:
                failures += 1
                if tried.sink.status < 500 or failures == _MAX_FAILURES:
                    break
            await asyncio.sleep(pause_s * random.uniform(0.5, 1.5))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            await self._wait_for_limits()
        result = answered(self._batch.id, index, request.custom_id, tried.sink, tried.charges)
        self._open -= 1
        self._open_bytes -= size
        self._left -= 1
        self._prompt_tokens_left -= self._plan.prompt_tokens[index]
        self._answers += result.is_ok
        self._output_tokens += sum(used.output_tokens for _, used in result.charges)
        self._freed.set()
        self._on_result(result)

    async def _wait_for_limits(self) -> None:
        """Every try counts towards them, even one that finds no pod."""
        context, tenant = self._context, self._batch.tenant
        while (caller := context.caller_of(self._batch)) and not _leaves_enough(caller):
            context.held_retries[tenant] += 1
            try:
                await asyncio.sleep(_LOOK_AGAIN_S * random.uniform(0.5, 1.5))
            finally:
                context.held_retries -= Counter([tenant])

    async def _try(self, index: int, body: bytes, *, is_retry: bool) -> _Try:
        context, path, tried = self._context, self._batch.endpoint, _Try()
        if not (caller := context.caller_of(self._batch)):
            tried.sink.refuse(unavailable("unknown_tenant", "Its Tenant is gone."))
            return tried
        own_id = request_id(self._batch.id, index)
        headers = {b"x-stainless-retry-count": b"1"} if is_retry else {}
        http = HttpRequest(own_id.encode(), "POST", path, b"", headers, body, context.memory)
        http.tenant = caller.name if caller.is_tenant else None
        try:
            http.hold(len(body))
            await context.dispatcher.infer(
                POST_ENDPOINTS[path], http, tried.sink, caller, ServiceTier.BATCH, tried.charge
            )
        except GatewayError as error:
            tried.sink.refuse(error)
        except Exception:
            _log.exception("Request %s failed", own_id)
            tried.sink.refuse(INTERNAL_ERROR)
        finally:
            http.count(-http.held_bytes)
            http.body = b""
        return tried


def _leaves_enough(caller: Caller) -> bool:
    allowances = caller.quota.allowances if caller.quota else ()
    return all(it.used + 1 <= max(_SHARE_OF_LIMITS * it.limit, 1) for it in allowances if it.limit)
