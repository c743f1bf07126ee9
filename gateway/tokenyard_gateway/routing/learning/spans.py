"""Works out what an engine did during a stretch of time that the gateway measured.

A streamed request gives two spans: the wait for its first token, and its decoding. An unstreamed
one gives a single span. What else the engine did meanwhile comes from the replica's odometer.
"""

from tokenyard_core.latency import attention_pairs
from tokenyard_core.latency.fit import Span
from tokenyard_gateway.routing.state.odometer import Work
from tokenyard_gateway.routing.state.replica import InFlightRequest, Replica, steps_to_first_token
from tokenyard_gateway.routing.types import Usage


def work_done(replica: Replica) -> Work:
    """Its odometer, with the part of the current prefill that should be done by now."""
    odometer = replica.odometer
    tokens, pairs = odometer.prefill_tokens, odometer.attention_pairs
    head = next(iter(replica.prefilling), None)
    # An overdue head may be waiting for memory, and not have started at all.
    if head and (spent_s := replica.updated_at - replica.head_started_at) < head.prefill_s:
        tokens += head.new_tokens * spent_s / head.prefill_s
        pairs += head.pairs * spent_s / head.prefill_s
    return tokens, pairs, odometer.sequence_seconds, odometer.context_seconds


def work_ahead(replica: Replica, now: float) -> Work:
    """What a request placed now would wait for, and share its steps with."""
    left = min(replica.backlog_s(now) / replica.line_s, 1.0) if replica.line_s > 0 else 0.0
    return (
        replica.prefill_tokens * left,
        replica.prefill_pairs * left,
        replica.requests - len(replica.prefilling) + len(replica.background.running),
        max(replica.context_tokens - replica.prefilling_context_tokens, 0.0)
        + replica.background.context_tokens,
    )


def decode_span(start: Work, end: Work, steps: int, elapsed_s: float) -> Span:
    tokens, pairs, sequence_seconds, context_seconds = (
        max(after - before, 0.0) for before, after in zip(start, end, strict=True)
    )
    steps_per_s = steps / elapsed_s
    return Span(steps, tokens, sequence_seconds * steps_per_s, context_seconds * steps_per_s, pairs)


def first_token_span(sent: InFlightRequest, usage: Usage, ahead: Work) -> Span:
    tokens_ahead, pairs_ahead, sequences, context_tokens = ahead
    new_tokens, pairs = _true_prefill(sent, usage)
    tokens = tokens_ahead + new_tokens
    steps = steps_to_first_token(tokens, bool(sequences or tokens_ahead))
    return Span(steps, tokens, steps * sequences, steps * context_tokens, pairs_ahead + pairs, 1)


def whole_span(sent: InFlightRequest, usage: Usage, start: Work, elapsed_s: float) -> Span:
    span = decode_span(start, work_done(sent.replica), usage.output_tokens, elapsed_s)
    new_tokens, pairs = _true_prefill(sent, usage)
    return span._replace(
        prefill_tokens=max(span.prefill_tokens - sent.new_tokens, 0.0) + new_tokens,
        attention_pairs=max(span.attention_pairs - sent.pairs, 0.0) + pairs,
        round_trips=1,
    )


def _true_prefill(sent: InFlightRequest, usage: Usage) -> tuple[float, float]:
    cached_tokens: float | None = usage.cached_tokens
    if cached_tokens is None:
        cached_tokens = usage.prompt_tokens * (1 - sent.new_tokens / sent.prompt_tokens)
    new_tokens = max(usage.prompt_tokens - cached_tokens, 1)
    return new_tokens, attention_pairs(new_tokens, cached_tokens)
