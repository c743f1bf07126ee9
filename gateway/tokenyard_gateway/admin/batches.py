"""Batches as the admin port shows them: in the metrics, and in the overview."""

from collections.abc import Iterator
from typing import get_args

from tokenyard_core.wire.overview import BatchView
from tokenyard_gateway.app import Gateway
from tokenyard_gateway.batches.records import Ending, created_at
from tokenyard_gateway.telemetry.exposition import counter, gauge, labels


def batch_metrics(gateway: Gateway) -> Iterator[str]:
    if (worker := gateway.batches) is None:
        return
    yield from gauge("open_batches", "Batches that this gateway runs.", [("", len(worker.runs))])
    backlogs = [
        (labels(model=name), sum(it.requests for it in model.backlogs.values()))
        for name, model in gateway.catalogue.models.items()
    ]
    yield from gauge("batch_backlog_requests", "Their requests that have no answer yet.", backlogs)
    results = [(labels(result=it), worker.context.results[it]) for it in ("completed", "failed")]
    yield from counter("batch_requests", "Results that this gateway has stored.", results)
    endings = [(labels(status=it), worker.endings[it]) for it in get_args(Ending)]
    yield from counter("batches", "Batches that ended at this gateway.", endings)
    text = "Reads and writes of --files that failed."
    yield from counter("files_errors", text, [("", worker.store.failures)])


def batch_views(gateway: Gateway) -> list[BatchView]:
    return [
        BatchView(
            id=it.id,
            tenant=it.tenant,
            models=it.models,
            status=it.status,
            total=it.total,
            completed=it.completed,
            failed=it.failed,
            tokens=it.tokens.input + it.tokens.output,
            created_at=created_at(it.id),
            expires_at=it.expires_at,
            ended_at=it.ended_at,
        )
        for it in (gateway.batches.recent() if gateway.batches else ())
    ]
