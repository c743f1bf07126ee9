"""A request's answer as a line of a batch's output, and what such lines add to a batch. No I/O."""

import json
from collections.abc import Iterable, Sequence
from copy import copy
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from tokenyard_gateway.batches.records import Batch, Tokens
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.tenancy.usage.rows import Used

_MAX_ANSWER_BYTES = 256 * 2**20
_MAX_QUOTED_BYTES = 1000


class Result(NamedTuple):
    request: int
    """Its place in the input."""
    line: bytes
    is_ok: bool = False
    charges: Sequence[tuple[str, Used]] = ()
    """By model."""
    reasoning_tokens: int = 0


class AnswerSink:
    """The `Sink` for one try at one request. It keeps the answer."""

    def __init__(self) -> None:
        self.status = 0
        self.ended = False
        self.header_lines = b""
        self.body = bytearray()
        self.refusal: GatewayError | None = None
        """Set if the answer is the gateway's own."""

    def whole(self, status: int, headers: Iterable[tuple[bytes, bytes]], body: bytes) -> None:
        self.status, self.body, self.ended = status, bytearray(body), True

    def refuse(self, error: GatewayError) -> None:
        self.whole(error.status, (), error.body)
        self.refusal = error

    def start(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.status = 200

    def write(self, data: bytes) -> None:
        if len(self.body) + len(data) > _MAX_ANSWER_BYTES:
            message = f"The answer is over {_MAX_ANSWER_BYTES // 2**20} MiB. Split the request."
            self.refuse(GatewayError(413, "answer_too_large", message))
        elif not self.refusal:
            self.body += data

    def end(self, data: bytes) -> None:
        self.write(data)
        self.ended = True

    def abort(self) -> None:
        self.refuse(GatewayError(502, "stream_cut", "The pod failed while it sent its answer."))


class _Details(Struct):
    reasoning_tokens: int | None = None


class _Usage(Struct):
    completion_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Answer(Struct):
    usage: _Usage | None = None


_decode_answer = msgspec.json.Decoder(_Answer).decode


def request_id(batch_id: str, request: int) -> str:
    """The same on every try and every gateway, so that logs can be searched for it."""
    return f"batch_req_{batch_id.removeprefix('batch_')}_{request}"


def answered(
    batch_id: str,
    request: int,
    custom_id: str,
    sink: AnswerSink,
    charges: Sequence[tuple[str, Used]],
) -> Result:
    status, body = sink.status, _on_one_line(sink.body)
    if body is None:
        said = sink.body[:_MAX_QUOTED_BYTES].decode(errors="replace")
        status = 502 if status == 200 else status
        body = GatewayError(status, "invalid_answer", f"The engine answered: {said}").body
    own_id = request_id(batch_id, request)
    response = {"status_code": status, "request_id": own_id, "body": Raw(body)}
    line = _line(own_id, custom_id, response, None)
    return Result(request, line, status == 200, charges, _reasoning_tokens(body))


def unanswered(batch_id: str, request: int, custom_id: str, code: str, message: str) -> Result:
    error = {"code": code, "message": message}
    return Result(request, _line(request_id(batch_id, request), custom_id, None, error))


def with_results(batch: Batch, results: Sequence[Result], day: str) -> Batch:
    """Counts them, and adds them to its bill."""
    bill = {(day, model): copy(used) for day, model, used in batch.bill}
    added = Used()
    for result in results:
        for model, used in result.charges:
            bill.setdefault((day, model), Used()).add(used)
            added.add(used)
    before, completed = batch.tokens, sum(it.is_ok for it in results)
    return replace(
        batch,
        completed=batch.completed + completed,
        failed=batch.failed + len(results) - completed,
        bill=[(*key, used) for key, used in bill.items()],
        tokens=Tokens(
            before.input + added.prompt_tokens,
            before.cached + added.cached_tokens,
            before.output + added.output_tokens,
            before.reasoning + sum(it.reasoning_tokens for it in results),
        ),
    )


def _line(own_id: str, custom_id: str, response: object, error: object) -> bytes:
    fields = {"id": own_id, "custom_id": custom_id, "response": response, "error": error}
    return msgspec.json.encode(fields) + b"\n"


def _on_one_line(body: bytearray) -> bytes | None:
    """None unless it is a JSON object."""
    if not body.lstrip().startswith(b"{"):
        return None
    try:
        return msgspec.json.format(body, indent=-1)
    except (ValueError, RecursionError):
        pass
    try:
        # Engines write -Infinity for some log probabilities, which most readers of JSON refuse.
        return msgspec.json.encode(json.loads(body))
    except (ValueError, RecursionError):
        return None


def _reasoning_tokens(body: bytes) -> int:
    try:
        usage = _decode_answer(body).usage
    except (ValueError, RecursionError):
        return 0
    details = usage and (usage.completion_tokens_details or usage.output_tokens_details)
    return (details.reasoning_tokens or 0) if details else 0
