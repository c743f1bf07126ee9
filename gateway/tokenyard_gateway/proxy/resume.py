"""Continuing a cut stream on another pod. `protocol/streams/resumption.py` has the rules."""

import contextlib
import json
from collections.abc import Iterator

from tokenyard_core.engines import Dialect, EngineStats
from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.protocol.json_values import Fields
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.protocol.streams import resumption
from tokenyard_gateway.protocol.streams.as_chat import as_completion_request
from tokenyard_gateway.protocol.streams.reader import ClientStream
from tokenyard_gateway.protocol.streams.resumption import CannotResumeError, Resumption
from tokenyard_gateway.protocol.streams.transcript import BYTES_PER_TOKEN_ID
from tokenyard_gateway.protocol.upstream import Changes, UpstreamRequest
from tokenyard_gateway.transport.client.connection import ConnectionLostError
from tokenyard_gateway.transport.client.pool import UnreachableError

NO_ROOM = "--body-memory has no room to continue it"
_TOKENIZE_TIMEOUT_S = 10.0
_METRICS_TIMEOUT_S = 5.0


def resumable_request(
    request: InferenceRequest, changes: Changes, model: LiveModel, stream: ClientStream
) -> Fields:
    """The plain text request to go on from."""
    with or_cut():
        if request.stores_response(model.spec):
            raise CannotResumeError("a stored response")
        fields = as_completion_request(request, model.dialect, changes)
        resumption.check_resumable(fields, stream.transcript)
    assert request.body is not None
    ids_bytes = BYTES_PER_TOKEN_ID * request.guess_prompt_tokens()
    hold_memory(request, request.body.decoded_bytes() + ids_bytes)
    return fields


def is_possible(
    request: InferenceRequest, changes: Changes, model: LiveModel, stream: ClientStream
) -> bool:
    """Whether a stream could be continued, were it cut now."""
    if stream.transcript.trace is not None:
        return not stream.is_mid_grammar
    try:
        fields = as_completion_request(request, model.dialect, changes)
        resumption.check_resumable(fields, stream.transcript)
    except CannotResumeError:
        return False
    is_text = isinstance(fields.get("prompt"), str)
    return (model.dialect.resumes_streams or is_text) and not request.stores_response(model.spec)


def check_still_resumable(request: Fields, stream: ClientStream) -> None:
    """Since the first cut, the transcript may have been forgotten for want of memory."""
    with or_cut():
        resumption.check_resumable(request, stream.transcript)


def hold_memory(request: InferenceRequest, size_bytes: int) -> None:
    try:
        request.http.hold(size_bytes)
    except GatewayError:
        raise cut(NO_ROOM) from None


async def plan(request: Fields, stream: ClientStream, dialect: Dialect, pod: Pod) -> Resumption:
    """Asks the pod that takes over for any token ids that the transcript lacks."""
    transcript = stream.transcript
    if dialect.resumes_streams:
        prompt_ids = resumption.known_prompt_ids(request, transcript)
        if prompt_ids is None and (prompt := resumption.prompt_to_tokenize(request)):
            prompt_ids = await _tokenize(pod, prompt)
        if prompt_ids:
            output = resumption.output_to_tokenize(request, transcript)
            output_ids = transcript.output_ids or await _tokenize(pod, output)
            if output_ids is not None and (
                by_ids := resumption.from_token_ids(
                    request, stream, prompt_ids, list(output_ids), pod.context_tokens
                )
            ):
                return by_ids
    with or_cut():
        return resumption.from_text(request, stream, continues_messages=dialect.resumes_streams)


def upstream(plan: Resumption, changes: Changes) -> UpstreamRequest:
    return UpstreamRequest(plan.path, json.dumps({**plan.body, **changes}).encode())


async def has_aborted(pod: Pod, dialect: Dialect, before: EngineStats) -> bool:
    """vLLM ends a Responses stream that it aborts as `completed`. Only its metrics tell."""
    if before.aborted_total is None:
        return False
    try:
        _, page = await pod.pool.fetch(dialect.metrics_path.encode(), None, _METRICS_TIMEOUT_S)
    except (UnreachableError, ConnectionLostError):
        return True
    except TimeoutError:
        return False
    now = dialect.read_stats(page.decode(errors="replace"))
    return (now.aborted_total or 0) > before.aborted_total


def cut(reason: str) -> GatewayError:
    return unavailable("stream_cut", f"The answer is incomplete: its pod failed, and {reason}.")


@contextlib.contextmanager
def or_cut() -> Iterator[None]:
    try:
        yield
    except CannotResumeError as obstacle:
        raise cut(f"an answer cannot be continued with {obstacle}") from None


async def _tokenize(pod: Pod, body: Fields) -> list[int] | None:
    payload = json.dumps(body).encode()
    status, reply = await pod.pool.fetch(b"/tokenize", payload, _TOKENIZE_TIMEOUT_S)
    try:
        tokens = json.loads(reply)["tokens"] if status == 200 else None
    except (ValueError, LookupError, TypeError):
        return None
    return tokens if isinstance(tokens, list) else None
