"""Everything that is recorded of a request: metrics, demand, usage, quota, log and trace."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from tokenyard_core.wire.demand import prompt_class
from tokenyard_core.wire.request_record import CLIENT_LEFT, RequestRecord
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.protocol.endpoints import STORED_RESPONSE, Endpoint
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.proxy.lifecycle import Outcome, State
from tokenyard_gateway.proxy.sink import Sink
from tokenyard_gateway.proxy.stored_responses import StoredResponse
from tokenyard_gateway.routing.types import Usage
from tokenyard_gateway.telemetry.request_log import RequestLog
from tokenyard_gateway.tenancy.budget_tracker import BudgetTracker
from tokenyard_gateway.tenancy.budgets import Budgets
from tokenyard_gateway.tenancy.quotas.gate import QuotaGate
from tokenyard_gateway.tenancy.quotas.quota import Quota, Reservation
from tokenyard_gateway.tenancy.usage.recorder import UsageRecorder
from tokenyard_gateway.transport.server.messages import HttpRequest

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_UNCOUNTED_TOKENS = 256
"""An answer whose engine counts no tokens, as for audio."""
_SURELY_UNSEEN = 2
"""An estimate replaces a stream's own count only if it is this many times as much."""

Charge = Callable[[Outcome, Usage | None], None]
"""Takes what a model's turn used, for a caller that bills it only once the answer is stored."""


class Account(Struct):
    """One open request. Only the `Accountant` writes to it, from `open` to `close`."""

    request_id: str
    span: "Span | None"
    charge: Charge | None = None
    records: list[RequestRecord] = []
    """One for each model that was tried."""
    reservation: Reservation | None = None
    used_tokens: int = 0
    tracker: BudgetTracker | None = None
    estimated_cost: float = 0.0
    cost: float = 0.0


class Accountant:
    """Records the outcomes of all of a gateway's requests."""

    def __init__(
        self, gate: QuotaGate, budgets: Budgets, usage: UsageRecorder, log: RequestLog
    ) -> None:
        self._gate = gate
        self._budgets = budgets
        self._usage = usage
        self._log = log

    def open(self, endpoint: Endpoint, http: HttpRequest, charge: Charge | None) -> Account:
        tracing = self._log.tracing
        span = tracing.begin(endpoint.name, http.headers) if tracing else None
        return Account(http.id.decode(), span, charge)

    async def reserve(
        self, account: Account, request: InferenceRequest, quota: Quota, sink: Sink
    ) -> None:
        gate = self._gate
        try:
            prompt, output = request.expected_tokens(quota.tokens.limit)
            if output is None and request.body is None:
                output = _UNCOUNTED_TOKENS
            account.reservation = await gate.reserve(quota, prompt, output, request.count_answers())
        except GatewayError:
            self._usage.limited(quota.name)
            raise
        finally:
            sink.header_lines = quota.headers(gate.now())

    async def enter_budget(
        self, account: Account, request: InferenceRequest, tracker: BudgetTracker, model: LiveModel
    ) -> None:
        account.estimated_cost = _estimated_cost(request, model)
        try:
            await self._budgets.enter(tracker, request.tier, account.estimated_cost)
        except GatewayError:
            self._usage.limited(tracker.tenant)
            raise
        account.tracker = tracker

    def record(self, account: Account, request: InferenceRequest, outcome: Outcome) -> None:
        """A model's failure is recorded at once, so that it scales up while a fallback answers."""
        destination, usage = outcome.destination, outcome.usage
        destination.model.metrics.count(request.endpoint.name, outcome.status, usage)
        met_slo = None
        if request.endpoint.runs_model:
            if not request.tier:
                _record_demand(request, outcome)
                if request.endpoint.prompt_fields:
                    met_slo = _record_latency(request, outcome)
            if outcome.pod is not None and outcome.state is not State.FELL_BACK:
                billed, cost = _billed_usage(request, outcome), outcome.attempts.cost
                if account.charge is None:
                    caller = request.caller
                    self._usage.record(caller.name, destination.name, billed, cost, 1, caller.key)
                else:
                    account.charge(outcome, billed)
                if account.tracker:
                    account.cost += cost or 0.0
                if account.reservation:
                    account.used_tokens = _charge(account.reservation, request, outcome, billed)
        account.records.append(_as_record(account.request_id, request, outcome, met_slo))

    def record_refusal(
        self, account: Account, endpoint: Endpoint, tenant: str, error: GatewayError
    ) -> None:
        record = RequestRecord(account.request_id, time.time(), error.status, tenant)
        record.endpoint = endpoint.name
        record.error = error.code
        if error.status == 429:  # Other messages may quote the request.
            record.limit = error.message
        account.records.append(record)

    def close(self, account: Account) -> None:
        if account.reservation:
            self._gate.settle(account.reservation, account.used_tokens)
        if account.tracker:
            now, estimate = time.monotonic(), account.estimated_cost
            account.tracker.settle(account.cost, now, estimate, is_recorded=not account.charge)
        for record in account.records:
            self._log.add(record, account.charge is not None)
        if self._log.tracing and account.span:
            self._log.tracing.end(account.span, account.records)

    def record_fetch(self, stored: StoredResponse, outcome: Outcome) -> None:
        """A background response is charged the first time that a fetch shows its usage."""
        usage = None if stored.is_charged else outcome.usage
        outcome.destination.model.metrics.count(STORED_RESPONSE.name, outcome.status, usage)
        if usage:
            stored.is_charged = True
            if stored.maker:
                name = stored.destination or stored.model
                self._usage.record(stored.maker.name, name, usage, None, requests=0)


def _estimated_cost(request: InferenceRequest, model: LiveModel) -> float:
    output_tokens = 0
    if request.endpoint.prompt_fields:
        each = model.metrics.likely_output_tokens(request.route.max_output_tokens)
        output_tokens = each * request.count_answers()
    return model.cost_of(request.guess_prompt_tokens(), output_tokens)


def _record_demand(request: InferenceRequest, outcome: Outcome) -> None:
    destination, status, usage = outcome.destination, outcome.status, outcome.usage
    model = destination.model
    if adapter := destination.adapter:
        held_s = outcome.ended_at - destination.began_at
        model.adapter_meter.used(adapter.ref.name, held_s, outcome.ended_at)
    size = prompt_class(request.route.prompt_tokens, request.route.prompt_bytes)
    if 400 <= status < CLIENT_LEFT and status != 429 and not request.is_retry:
        model.meter.withdraw(size)
    elif status == 200 and usage is not None:
        spared = usage.cached_tokens or 0
        # vLLM reports how much prefilled KV arrived. SGLang's decode pods compute no prompt.
        if outcome.prefilled and (usage.cached_tokens is None or model.dialect.pairs_at_once):
            spared = usage.prompt_tokens
        pod = outcome.pod or ""
        model.meter.answered(size, pod, usage.prompt_tokens, spared, usage.output_tokens)
        if request.route.generates and (held := model.pods.get(pod)) and held.context_tokens:
            tokens = usage.prompt_tokens + (request.route.max_output_tokens or usage.output_tokens)
            model.meter.needed(min(tokens, held.context_tokens), outcome.ended_at)


def _record_latency(request: InferenceRequest, outcome: Outcome) -> bool | None:
    """Returns whether the request met its SLO, or None if it is not judged."""
    model, began_at = outcome.destination.model, outcome.destination.began_at
    if outcome.status == 200:
        tokens = outcome.usage.output_tokens if outcome.usage else 0
        met_slo = in_time = model.metrics.answered(*outcome.times_since(request.arrived_at), tokens)
        if began_at != request.arrived_at:
            # More replicas of a fallback would not win back the time that another model lost.
            in_time = model.metrics.is_in_time(*outcome.times_since(began_at), tokens)
    elif outcome.status >= 500 or outcome.status == 429:
        met_slo = model.metrics.failed(streamed=request.streamed)
        in_time = False
    elif outcome.status == CLIENT_LEFT and _was_late(request, outcome, request.arrived_at):
        met_slo = model.metrics.failed(streamed=request.streamed)
        if not _was_late(request, outcome, began_at):
            return met_slo
        in_time = False
    else:
        return None
    if began_at >= model.admission.awake_since and not (
        outcome.outgrew_replica or request.is_retry
    ):
        model.meter.judged(in_time is not False)
    return met_slo


def _was_late(request: InferenceRequest, outcome: Outcome, origin: float) -> bool:
    """Whether it would have missed its SLO, had what it waited for come as its client left."""
    metrics = outcome.destination.model.metrics
    ttft_s, total_s = outcome.times_since(origin)
    if ttft_s is not None:
        tokens = 1 + (outcome.usage.output_tokens if outcome.usage else 0)
    elif request.streamed or outcome.pod is None:
        ttft_s, tokens = total_s, 1
    else:
        tokens = metrics.likely_output_tokens(request.route.max_output_tokens)
    return metrics.is_in_time(ttft_s, total_s, tokens) is False


def _billed_usage(request: InferenceRequest, outcome: Outcome) -> Usage | None:
    """The engine's count, or an estimate if the client left before most of it was given."""
    usage, estimate = outcome.usage, outcome.attempts.estimated_output_tokens
    if usage is None and outcome.status == 200 and request.asks_for_bytes:
        return Usage(request.guess_prompt_tokens(), None, 0)
    # A background response goes on, and is counted when it is fetched.
    if outcome.status != CLIENT_LEFT or request.body is None or request.body.get("background"):
        return usage
    if usage is None:
        return Usage(request.guess_prompt_tokens(), None, estimate)
    if estimate > _SURELY_UNSEEN * (usage.output_tokens + 1):
        return Usage(usage.prompt_tokens, usage.cached_tokens, estimate)
    return usage


def _charge(
    reservation: Reservation, request: InferenceRequest, outcome: Outcome, billed: Usage | None
) -> int:
    """The tokens that count towards the tenant's limit."""
    tokens, answer = 0, _UNCOUNTED_TOKENS
    if billed and billed.plausible():
        tokens = billed.prompt_tokens + billed.output_tokens
        answer = billed.output_tokens // request.count_answers()
    was_unlimited = request.endpoint.prompt_fields and request.route.max_output_tokens is None
    if was_unlimited and outcome.status == 200:
        reservation.quota.learn(answer)
    # No count will come if the client left early, and audio is counted in seconds.
    is_counted = tokens and outcome.usage
    if not is_counted and outcome.status in (200, CLIENT_LEFT):
        return max(tokens, reservation.tokens)
    return tokens


def _as_record(
    request_id: str, request: InferenceRequest, outcome: Outcome, met_slo: bool | None
) -> RequestRecord:
    destination, model = outcome.destination, outcome.destination.model
    ttft_s, total_s = outcome.times_since(request.arrived_at)
    record = RequestRecord(
        id=request_id,
        at=time.time() - total_s,
        status=outcome.status,
        tenant=request.caller.name,
        model=model.name,
        adapter=destination.adapter.ref.name if destination.adapter else None,
        endpoint=request.endpoint.name,
        error=outcome.error,
        fell_back=outcome.state is State.FELL_BACK,
        policy=model.policy,
        began_s=destination.began_at - request.arrived_at,
        ttft_s=ttft_s,
        total_s=total_s,
        met_slo=met_slo,
        slo_ttft_s=model.slo_ttft_s,
        slo_tpot_s=model.slo_tpot_s,
        attempts=outcome.attempts.records,
    )
    if (usage := outcome.usage) and usage.plausible():
        record.prompt_tokens = usage.prompt_tokens
        record.cached_tokens = usage.cached_tokens or 0
        record.output_tokens = usage.output_tokens
    return record
