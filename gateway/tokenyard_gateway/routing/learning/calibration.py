"""Keeps each replica's speed true: picks what to time, feeds the fits, and spreads their results.

A router only learns about replicas that it uses, so a wrong belief that one is slow would last
for ever. Two rules prevent that. A barely tried replica with no roofline estimate is taken to be
as fast as the best, and so, for one request, is a replica that has long been passed over.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from tokenyard_core.latency.fit import OnlineFit, Span
from tokenyard_gateway.routing.learning import spans
from tokenyard_gateway.routing.state.odometer import Work
from tokenyard_gateway.routing.state.replica import InFlightRequest, Replica
from tokenyard_gateway.routing.state.speed import Speed
from tokenyard_gateway.routing.state.traffic_stats import TrafficStats
from tokenyard_gateway.routing.types import ReplicaInfo, RoutingRequest, Usage

_SAMPLE_EVERY_S = 0.1
_FLEET_SAMPLE_EVERY_S = 0.01
"""These bound the cost of learning, once there is a fit, however fast requests come."""
_MIN_DECODE_STEPS = 4
_MAX_LINE_TO_LEARN_FROM = 3
"""Behind a longer line, a wait may be for a free slot, which says nothing about speed."""
_BLURRED_SPAN_S = 1.5
_TRIED_AFTER_SPANS = 4
_PASSED_OVER_S = 30.0
_PASSED_OVER_SPANS = 200
_MENDED_RATIO = 0.6


class _Witness(NamedTuple):
    """A running stream, whose tokens count its engine's steps."""

    sent: InFlightRequest
    tokens: int
    odometer: Work
    since: float


def _teaches(request: RoutingRequest) -> bool:
    return request.generates and not request.has_media


def _fit_key(info: ReplicaInfo) -> Hashable:
    return (
        info.name if info.offering is None or info.is_shared else (info.offering, info.accelerator)
    )


class Calibration:
    """All that a router learns from its requests. The `Router` owns one for its whole life."""

    def __init__(self, workload: TrafficStats) -> None:
        self._workload = workload
        self.learned = False
        """Whether predictions are good enough to make a request wait."""
        self.on_span: Callable[[str, Span, float], None] | None = None
        self._fits: dict[Hashable, OnlineFit] = {}
        self._replicas: list[Replica] = []
        self._fastest: OnlineFit | None = None
        self._witnesses: dict[Replica, _Witness] = {}
        self._spans_seen = 0
        self._next_sample_at = 0.0

    def speed_for(self, info: ReplicaInfo) -> Speed:
        key = _fit_key(info)
        fit = self._fits.get(key)
        if fit is None or (not fit.spans_seen and info.prior and info.prior != fit.model):
            fit = self._fits[key] = OnlineFit(info.prior)
        return Speed(fit)

    def track(self, replicas: Iterable[Replica]) -> None:
        """Keep the fits of these replicas, and of every offering, which may be used again."""
        self._replicas = list(replicas)
        names = {replica.name for replica in self._replicas}
        self._witnesses = {r: w for r, w in self._witnesses.items() if r.name in names}
        self._fits = {k: f for k, f in self._fits.items() if isinstance(k, tuple) or k in names}
        for replica in self._replicas:
            replica.speed.fit = self._fits[_fit_key(replica.info)]
        self._spread()

    def watch(self, sent: InFlightRequest, now: float) -> None:
        """Decide, just before it is placed, whether to time a request."""
        replica = sent.replica
        speed = replica.speed
        due = now >= speed.next_sample_at and now >= self._next_sample_at
        if (due or not speed.fit.learned) and _teaches(sent.request):
            speed.next_sample_at = now + _SAMPLE_EVERY_S
            self._next_sample_at = now + _FLEET_SAMPLE_EVERY_S
            speed.tried_at, speed.tried_at_span = now, self._spans_seen
            speed.follow(self._best_guess(replica))
            load = replica.background
            has_room = replica.requests + len(load.running) < replica.slots
            has_room = has_room and replica.kv_usage < 0.9 and not load.backlog_s(now)
            replica.advance(now)
            sent.odometer = spans.work_done(replica)
            if has_room and not sent.lead_s and len(replica.prefilling) <= _MAX_LINE_TO_LEARN_FROM:
                sent.work_ahead = spans.work_ahead(replica, now)

    def first_token(self, sent: InFlightRequest) -> None:
        if sent.odometer is not None:
            sent.odometer = spans.work_done(sent.replica)

    def finished(self, sent: InFlightRequest, usage: Usage, now: float) -> None:
        """Learn from a request that was answered in full."""
        replica, request, workload = sent.replica, sent.request, self._workload
        if not (_teaches(request) and usage.plausible()):
            return
        if sent.hoped_tokens and replica.link and usage.cached_tokens is not None:
            cached_tokens = usage.cached_tokens * sent.prompt_tokens / (usage.prompt_tokens or 1)
            replica.link.shared.learn(sent.hoped_tokens, cached_tokens - sent.local_tokens)
        if request.blocks:
            answer_bytes = int(usage.output_tokens / workload.tokens_per_byte)
            replica.cache.extend(request.blocks[-1], answer_bytes)
        if sent.odometer is not None:
            if request.prompt_tokens is None and usage.prompt_tokens > 0:
                workload.learn_prompt(request.prompt_bytes, usage.prompt_tokens)
            if not request.tier:
                workload.learn_output(usage.output_tokens)
            self._time(sent, usage, sent.odometer, now)

    def _time(self, sent: InFlightRequest, usage: Usage, start: Work, now: float) -> None:
        replica, first_token_at = sent.replica, sent.first_token_at
        speed = replica.speed
        if first_token_at is None:
            elapsed_s = now - sent.placed_at
            if not sent.request.streamed and usage.output_tokens > 0 and elapsed_s > 0:
                span = spans.whole_span(sent, usage, start, elapsed_s)
                speed.tpot_errors.append(self._measured(replica, span, elapsed_s))
            return
        if (ttft_s := first_token_at - sent.placed_at) > 0:
            speed.ttft_errors.append(abs(sent.predicted_ttft_s / ttft_s - 1))
            if sent.work_ahead is not None:
                span = spans.first_token_span(sent, usage, sent.work_ahead)
                self._measured(replica, span, ttft_s)
        if usage.output_tokens > _MIN_DECODE_STEPS and (elapsed_s := now - first_token_at) > 0:
            span = spans.decode_span(
                start, spans.work_done(replica), usage.output_tokens - 1, elapsed_s
            )
            speed.tpot_errors.append(self._measured(replica, span, elapsed_s))

    def learn(self, replica: Replica, span: Span, elapsed_s: float) -> None:
        """Learn from one span, measured here or by another gateway."""
        speed, fit = replica.speed, replica.speed.fit
        if not span.could_take(elapsed_s):
            return
        if speed.on_trial and elapsed_s < _MENDED_RATIO * fit.predict_s(span):
            fit.forget()
            speed.slowdown = 1.0
        speed.on_trial = False
        if fit.learned:
            speed.compare(fit.predict_s(span), elapsed_s)
            if span.steps >= _MIN_DECODE_STEPS:
                speed.timings.append((replica.updated_at, span, elapsed_s))
        fit.add(span, elapsed_s)
        self._spans_seen += 1
        self.learned = self.learned or fit.learned
        if fit.spans_seen <= _TRIED_AFTER_SPANS:
            self._spread()
        else:
            if self._fastest is None or _slowness(fit) < _slowness(self._fastest):
                self._fastest = fit
            speed.follow(fit)

    def refresh(self, replica: Replica, now: float) -> None:
        """Call about once a second, after the replica has been reconciled."""
        self._hear_witness(replica, now)
        speed = replica.speed
        speed.slowdown += 0.02 * (1 - speed.slowdown)
        speed.follow(self._best_guess(replica))
        if (
            self._fastest
            and (_fit_key(replica.info) == replica.name or not speed.fit.learned)
            and not replica.requests
            and now - speed.tried_at > _PASSED_OVER_S
            and self._spans_seen - speed.tried_at_span > _PASSED_OVER_SPANS
        ):
            speed.on_trial = True
            speed.follow(self._fastest, slowdown=0.9)

    def _measured(self, replica: Replica, span: Span, elapsed_s: float) -> float:
        """Returns the relative error of the prediction made without this span."""
        speed = replica.speed
        error = abs(speed.fit.predict_s(span) * speed.slowdown / elapsed_s - 1)
        self.learn(replica, span, elapsed_s)
        if self.on_span:
            self.on_span(replica.name, span, elapsed_s)
        return error

    def _hear_witness(self, replica: Replica, now: float) -> None:
        """Time steps on a running stream, so that learning need not wait for answers to end."""
        witness = self._witnesses.get(replica)
        if witness and (
            witness.sent in replica.decoding or witness.sent in replica.background.running
        ):
            elapsed_s = now - witness.since
            # A prefill in progress blurs the span's end, which matters less in a long span.
            if (
                replica.prefilling or replica.background.prefilling
            ) and elapsed_s < _BLURRED_SPAN_S:
                return
            steps = witness.sent.output_tokens - witness.tokens
            if steps >= _MIN_DECODE_STEPS and elapsed_s > 0:
                span = spans.decode_span(
                    witness.odometer, spans.work_done(replica), steps, elapsed_s
                )
                self._measured(replica, span, elapsed_s)
        self._witnesses.pop(replica, None)
        for sent in reversed(replica.decoding or replica.background.running):
            if sent.output_tokens and _teaches(sent.request):
                odometer = spans.work_done(replica)
                self._witnesses[replica] = _Witness(sent, sent.output_tokens, odometer, now)
                break

    def _best_guess(self, replica: Replica) -> OnlineFit:
        fit = replica.speed.fit
        if fit.spans_seen >= _TRIED_AFTER_SPANS or replica.info.prior or self._fastest is None:
            return fit
        return self._fastest

    def _spread(self) -> None:
        timed = [fit for fit in self._fits.values() if fit.spans_seen]
        self._fastest = min(timed, key=_slowness, default=None)
        for replica in self._replicas:
            replica.speed.follow(self._best_guess(replica))


def _slowness(fit: OnlineFit) -> float:
    return fit.model.base_s * fit.model.prefill_token_s
