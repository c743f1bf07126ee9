"""Why a request went as it did, from its record. The dashboard and `explain` both show this."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from tokenyard_core.wire.request_record import CLIENT_LEFT, AttemptRecord, RequestRecord

Outcome = Literal["failed", "limited", "refused", "slow", "retried", "rejected", "left", "ok"]
"""`limited` is a tenant at its own limit, `refused` a full model, and `rejected` another 4xx."""
Phase = Literal["fallback", "queue", "wake", "prefill", "decode", "stall", "lost"]

_SHORTEST_STALL_S = 0.5
_SHORTEST_QUEUE_S = 0.001
ENDINGS = {
    "left": "the client left",
    "detour": "it had to go elsewhere, for its adapter, its prefill pod or its shared GPU",
    "evicted": "online requests needed its room",
    "unreachable": "the pod could not be reached",
    "unauthorized": "the engine refused the gateway's key",
    "error": "the pod gave a server error",
    "lost": "the pod dropped it",
    "timeout": "the pod had been silent for too long",
    "slow": "the pod was far slower than its peers",
}
_REFUSALS = {
    "overloaded": "could not answer within its latency target",
    "too_many_waiting": "had too many requests waiting for it to start",
    "resource_unavailable": "had no spare capacity for flex and batch requests",
}


class MeasuredLatency(Struct, frozen=True):
    name: str
    took_s: float
    target_s: float | None

    @property
    def over_s(self) -> float:
        return max(self.took_s - self.target_s, 0.0) if self.target_s else 0.0


class TimelineSpan(Struct, frozen=True):
    phase: Phase
    start_s: float
    end_s: float
    label: str


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.{int(seconds < 0.1)}f} ms"


def outcome(record: RequestRecord) -> Outcome:
    if record.status == 429:
        return "refused" if record.model else "limited"
    if record.status >= 500:
        return "failed"
    if record.met_slo is False:
        return "slow"
    if record.is_notable:
        return "retried"
    return "left" if record.status == CLIENT_LEFT else "rejected" if record.status >= 400 else "ok"


def latencies(record: RequestRecord) -> list[MeasuredLatency]:
    """An answer that was not streamed is held to the sum of both targets."""
    if record.ttft_s is not None:
        first = MeasuredLatency("TTFT", record.ttft_s, record.slo_ttft_s)
        later = record.tpot_s
        return (
            [first] if later is None else [first, MeasuredLatency("TPOT", later, record.slo_tpot_s)]
        )
    if record.status != 200:
        return []
    target_s = None
    if record.slo_ttft_s and record.slo_tpot_s and record.met_slo is not None:
        target_s = record.slo_ttft_s + record.slo_tpot_s * max(record.output_tokens - 1, 0)
    return [MeasuredLatency("The whole answer", record.total_s, target_s)]


def verdict(record: RequestRecord) -> str:
    kind, took = outcome(record), duration(record.total_s)
    if kind == "limited":
        return record.limit or f"The tenant '{record.tenant}' was at one of its limits."
    if kind == "refused":
        why = _REFUSALS.get(record.error or "", "was full")
        return f"'{record.model}' {why}, and refused the tenant '{record.tenant}'."
    if kind == "slow":
        misses = [_miss(record, it) for it in latencies(record) if it.over_s]
        return " ".join(misses) or f"The client left after {took}, too late for its target."
    if kind == "left":
        return f"The client left after {took}."
    failures = [it for it in record.attempts if it.has_failed]
    cause = "".join(f" On {it.backend}, {ENDINGS[it.outcome]}." for it in failures[-1:])
    if record.status >= 400:
        error = f" ({record.error})" if record.error else ""
        return f"It ended with status {record.status}{error}.{cause}"
    return f"It was answered in {took}{', within its SLO' if record.met_slo else ''}.{cause}"


def why_chosen(chosen: AttemptRecord, policy: str | None) -> str:
    """The policy weighs several things. This names the one in which its choice stood out."""
    own = next((each for each in chosen.candidates if each.backend == chosen.backend), None)
    others = [each for each in chosen.candidates if each is not own]
    if own is None:
        return "The candidates were not recorded, since requests were coming too fast."
    if not others:
        return "It was the only pod that could take the request."
    if not own.wake_s and all(each.wake_s for each in others):
        return "It was the only one awake."
    if policy != "slo":
        return f"The {policy} policy chose it."
    if own.cached_share > max(each.cached_share for each in others) + 0.05:
        return f"It had the most of the prompt cached: {own.cached_share:.0%}."
    if own.is_planned and not all(each.is_planned for each in others):
        return "The autoscaler's plan counts on its pool for prompts of this size."
    if own.ttft_s <= min(each.ttft_s for each in others):
        return "It was expected to give the first token soonest."
    if own.tpot_s <= min(each.tpot_s for each in others):
        return "It was expected to decode fastest."
    return "It was expected to add the least delay, counting that to the requests already there."


def _miss(record: RequestRecord, latency: MeasuredLatency) -> str:
    took, over, target = map(duration, (latency.took_s, latency.over_s, latency.target_s))
    words, spans = f"{latency.name} took {took}, {over} over its {target} target.", timeline(record)
    if latency.name == "TPOT":
        # Decoding is nearly always the longest part, so name a pause if one explains the miss.
        lost_s = latency.over_s * (record.output_tokens - 1)
        spans = [it for it in spans if it.start_s >= (record.ttft_s or 0) and it.phase != "decode"]
        if 2 * sum(it.end_s - it.start_s for it in spans) < lost_s:
            return f"{words} {_crowd(record.attempts[-1])}" if record.attempts else words
    else:
        spans = [it for it in spans if it.start_s < latency.took_s]
    if not spans:
        return words
    longest = max(spans, key=lambda it: it.end_s - it.start_s)
    return f"{words} Longest delay: {longest.label}, {duration(longest.end_s - longest.start_s)}."


def _crowd(attempt: AttemptRecord) -> str:
    others = sum(it.requests for it in attempt.candidates if it.backend == attempt.backend)
    beside = f", beside {others} other request{'s' * (others > 1)}" if others else ""
    return f"Decoding was slow on {attempt.backend}{beside}."


def timeline(record: RequestRecord) -> list[TimelineSpan]:
    spans, at_s = [], record.began_s
    if at_s:
        spans.append(TimelineSpan("fallback", 0.0, at_s, "other models, which failed"))
    for attempt in record.attempts:
        if attempt.started_s - at_s >= _SHORTEST_QUEUE_S:
            spans.append(TimelineSpan("queue", at_s, attempt.started_s, "queue at the gateway"))
        spans += (it for it in _spans_of(attempt) if it.end_s > it.start_s or it.phase == "lost")
        at_s = max(at_s, attempt.ended_s)
    if record.total_s - at_s >= _SHORTEST_QUEUE_S and not (
        record.attempts and record.status == 200
    ):
        spans.append(TimelineSpan("queue", at_s, record.total_s, "queue at the gateway"))
    return spans


def _spans_of(it: AttemptRecord) -> Iterator[TimelineSpan]:
    pod, at_s = it.backend, it.started_s + it.wake_s
    yield TimelineSpan("wake", it.started_s, at_s, f"wake of {pod}")
    if it.first_token_s is not None:
        yield TimelineSpan("prefill", at_s, it.first_token_s, f"first token on {pod}")
        at_s = it.first_token_s
        if it.pause_s >= _SHORTEST_STALL_S:
            yield TimelineSpan("decode", at_s, it.paused_at_s, f"decoding on {pod}")
            at_s = min(it.paused_at_s + it.pause_s, it.ended_s)
            yield TimelineSpan("stall", it.paused_at_s, at_s, f"stall on {pod}")
        yield TimelineSpan("decode", at_s, it.ended_s, f"decoding on {pod}")
        at_s = it.ended_s
    elif it.is_prefill and not it.has_failed:
        yield TimelineSpan("prefill", at_s, it.ended_s, f"prefill on {pod}")
    elif not it.has_failed:
        yield TimelineSpan("decode", at_s, it.ended_s, f"waiting for the answer of {pod}")
    if it.has_failed:
        yield TimelineSpan("lost", at_s, it.ended_s, f"try on {pod} ({ENDINGS[it.outcome]})")
