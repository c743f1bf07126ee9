"""The records of the last requests, which are also what is logged and traced."""

import logging
from collections import deque
from typing import TYPE_CHECKING

from tokenyard_core.wire.explanation import outcome
from tokenyard_core.wire.request_record import RequestRecord
from tokenyard_gateway.settings import Settings

if TYPE_CHECKING:
    from tokenyard_gateway.telemetry.tracing import Tracing

MAX_RECORDS = 20_000
_MAX_NOTABLE = 2_000
_SHORTEST_PREFIX = 6
_MAX_NOTABLE_LINES_PER_S = 50
_log = logging.getLogger("tokenyard.requests")


class RequestLog:
    """A gateway's latest records, in memory. The accountant adds, and the admin port reads."""

    def __init__(self, settings: Settings) -> None:
        self.recent: deque[RequestRecord] = deque(maxlen=MAX_RECORDS)
        self.notable: deque[RequestRecord] = deque(maxlen=_MAX_NOTABLE)
        """These are the ones that get asked about, so they outlast the rest."""
        self.limited: deque[RequestRecord] = deque(maxlen=_MAX_NOTABLE)
        """Tenants' own 429s, which are kept apart so that they push out no failure."""
        self.tracing: Tracing | None = None
        if settings.traces:
            from tokenyard_gateway.telemetry import tracing

            self.tracing = tracing.Tracing()
        self._logs_all = settings.logs_every_request
        self._log_at = 0.0

    def add(self, record: RequestRecord, is_batch: bool = False) -> None:
        """A batch would push every online request out, so only its notable ones are kept."""
        if not is_batch:
            self.recent.append(record)
        if record.is_notable:
            (self.limited if outcome(record) == "limited" else self.notable).append(record)
            # Overload makes every request notable, and is no time to be writing more.
            if self._logs_all or record.ended_at >= self._log_at - 1:
                self._log_at = max(self._log_at, record.ended_at) + 1 / _MAX_NOTABLE_LINES_PER_S
                _write(record)
        elif self._logs_all:
            _write(record)

    def find(self, request_id: str) -> list[RequestRecord]:
        """Those with that id, or else those whose id starts so.

        One id has several if a route fell back to another model, or a client used it again.
        """
        kept = (*self.notable, *self.limited, *self.recent)
        found = {id(it): it for it in kept if it.id == request_id}
        if not found and len(request_id) >= _SHORTEST_PREFIX:
            found = {id(it): it for it in kept if it.id.startswith(request_id)}
        return sorted(found.values(), key=lambda record: record.ended_at)


def _write(record: RequestRecord) -> None:
    fields = {
        "request_id": record.id,
        "status": record.status,
        "error": record.error,
        "tenant": record.tenant,
        "model": record.model,
        "adapter": record.adapter,
        "backend": record.attempts[-1].backend if record.attempts else None,
        "tries": len(record.attempts),
        "queue_s": round(record.queue_s, 4),
        "ttft_s": record.ttft_s and round(record.ttft_s, 4),
        "total_s": round(record.total_s, 4),
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "output_tokens": record.output_tokens,
        "met_slo": record.met_slo,
    }
    _log.info("Request", extra={"fields": fields})
