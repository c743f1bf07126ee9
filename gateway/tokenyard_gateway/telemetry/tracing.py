"""OpenTelemetry traces, set up by the standard `OTEL_*` variables. Imported only if on."""

import os
from collections.abc import Mapping, Sequence

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenyard_core.wire.request_record import RequestRecord

_HEADERS = b"traceparent", b"tracestate"


class Tracing:
    """A gateway's tracer and its exporting thread, which `serve` closes on the way out."""

    def __init__(self) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME") or "tokenyard-gateway"
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("tokenyard")
        self._propagator = TraceContextTextMapPropagator()

    def begin(self, endpoint: str, headers: dict[bytes, bytes]) -> Span:
        """Rewrites `headers`, so that the engine's spans come under this one."""
        given = {k.decode(): headers.pop(k).decode("latin-1") for k in _HEADERS if k in headers}
        span = self._tracer.start_span(endpoint, self._propagator.extract(given), SpanKind.SERVER)
        onward: dict[str, str] = {}
        self._propagator.inject(onward, set_span_in_context(span))
        headers.update((name.encode(), value.encode()) for name, value in onward.items())
        return span

    def end(self, span: Span, records: Sequence[RequestRecord]) -> None:
        """Its parts are made now, from its records, so that no token pays for them."""
        if records and span.is_recording():
            # The client saw only the last.
            span.set_attributes(_attributes(records[-1]))
            if records[-1].status >= 500:
                span.set_status(StatusCode.ERROR)
            for record in records:
                self._add_parts(span, record)
        span.end()

    def _add_parts(self, span: Span, record: RequestRecord) -> None:
        parent = set_span_in_context(span)

        def at(seconds: float) -> int:
            return int((record.at + seconds) * 1e9)

        queue = self._tracer.start_span("queue", parent, start_time=at(record.began_s))
        queue.end(at(record.began_s + record.queue_s))
        for each in record.attempts:
            part = self._tracer.start_span(
                "prefill" if each.is_prefill else "engine",
                parent,
                SpanKind.CLIENT,
                {"tokenyard.backend": each.backend, "tokenyard.outcome": each.outcome},
                start_time=at(each.started_s),
            )
            if each.first_token_s is not None:
                part.add_event("first token", timestamp=at(each.first_token_s))
            if each.has_failed:
                part.set_status(StatusCode.ERROR)
            part.end(at(each.ended_s))

    def close(self) -> None:
        self._provider.shutdown()


def _attributes(record: RequestRecord) -> Mapping[str, str | int]:
    known: dict[str, str | int | None] = {
        "tokenyard.request_id": record.id,
        "tokenyard.tenant": record.tenant,
        "http.response.status_code": record.status,
        "error.type": record.error,
        "gen_ai.request.model": record.adapter or record.model,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
    }
    return {name: value for name, value in known.items() if value is not None}
