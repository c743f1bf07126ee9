"""Stored values in the shapes of OpenAI's API. No I/O."""

from collections.abc import Sequence

from tokenyard_gateway.batches.records import Batch, File, created_at, file_expires_at

View = dict[str, object]


def file_view(file: File) -> View:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": created_at(file.id),
        "expires_at": file_expires_at(file.id),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def batch_view(batch: Batch) -> View:
    """What does not apply is left out, since OpenAI's schema allows no null there."""
    tokens = batch.tokens
    output_id, error_id = batch.file_ids if batch.file_ids and batch.ended_at else (None, None)
    counts = {"total": batch.total, "completed": batch.completed, "failed": batch.failed}
    view: View = {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.models[0] if len(batch.models) == 1 else None,
        "input_file_id": batch.input.id,
        "completion_window": batch.window,
        "status": batch.status,
        "errors": {"object": "list", "data": batch.problems} if batch.problems else None,
        "output_file_id": output_id if batch.completed else None,
        "error_file_id": error_id if batch.failed else None,
        "created_at": created_at(batch.id),
        "in_progress_at": batch.in_progress_at,
        "expires_at": batch.expires_at,
        "cancelling_at": batch.cancelling_at,
        "finalizing_at": batch.finalizing_at if batch.in_progress_at else None,
        f"{batch.ending}_at": batch.ended_at,
        "request_counts": counts,
        "usage": {
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.input + tokens.output,
        },
        "metadata": batch.metadata,
    }
    return {name: value for name, value in view.items() if value is not None}


def page_view(items: Sequence[View], has_more: bool) -> View:
    first, last = (items[0]["id"], items[-1]["id"]) if items else ("", "")
    ends = {"first_id": first, "last_id": last}
    return {"object": "list", "data": items, **ends, "has_more": has_more}
