"""What one attempt sends to an engine, and the stream that reads the reply. No I/O."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from tokenyard_core.engines import Dialect
from tokenyard_gateway.protocol.endpoints import Api
from tokenyard_gateway.protocol.request import DROPPED_FIELDS, InferenceRequest
from tokenyard_gateway.protocol.streams.completions import CompletionStream
from tokenyard_gateway.protocol.streams.grammar import Hold, output_to_hold
from tokenyard_gateway.protocol.streams.messages import MessagesStream
from tokenyard_gateway.protocol.streams.reader import ClientStream
from tokenyard_gateway.protocol.streams.responses import ResponsesStream
from tokenyard_gateway.protocol.tenant_isolation import barred_fields
from tokenyard_gateway.transport.client.connection import Body
from tokenyard_gateway.transport.client.pool import JSON_HEADERS

Changes = Mapping[str, Any]
"""Fields of a body that the gateway sets."""


class UpstreamRequest(Struct, frozen=True):
    target: bytes
    body: Body
    headers: bytes = JSON_HEADERS


def upstream_request(
    request: InferenceRequest, dialect: Dialect, changes: Changes, without: tuple[str, ...] = ()
) -> UpstreamRequest:
    """Its body is the client's own bytes, unless a field that the gateway owns must change."""
    if (body := request.body) is None:
        return _without_json(request, changes.get("model"))
    is_completion_stream = request.streamed and request.endpoint.api in (Api.CHAT, Api.COMPLETIONS)
    if is_completion_stream and "stream_options" not in without:
        asked = body.get("stream_options")
        if asked is None or type(asked) is dict:
            changes = {"stream_options": (asked or {}) | usage_options(dialect), **changes}
    return UpstreamRequest(request.target, body.encode(changes, DROPPED_FIELDS + without))


def _without_json(request: InferenceRequest, model: str | None) -> UpstreamRequest:
    if (form := request.form) is None:
        return UpstreamRequest(request.target, b"", b"")
    content_type = form.content_type
    body: Body = form.raw
    if model:
        barred = barred_fields(request.caller) if request.caller.is_tenant else ()
        content_type, body = form.rewritten(model, {*DROPPED_FIELDS, *barred})
    return UpstreamRequest(request.target, body, b"content-type: %b\r\n" % content_type)


def usage_options(dialect: Dialect) -> dict[str, bool]:
    # A count on every chunk is the only exact one for a stream that is cancelled or cut.
    if dialect.counts_each_chunk:
        return {"include_usage": True, "continuous_usage_stats": True}
    return {"include_usage": True}


def client_stream(request: InferenceRequest) -> ClientStream:
    api, body = request.endpoint.api, request.body
    hold = Hold.NOTHING if body is None else output_to_hold(body)
    if api is Api.MESSAGES:
        return MessagesStream(hold)
    if api is Api.RESPONSES:
        return ResponsesStream(hold)
    if body is None:
        return CompletionStream(chat=True, one_choice=False)
    options = body.get("stream_options")
    final_usage = type(options) is dict and bool(options.get("include_usage"))
    return CompletionStream(
        hold,
        chat=api is Api.CHAT,
        token_ids=bool(body.get("return_token_ids")),
        one_choice=request.route.generates or request.count_answers() == 1,
        final_usage=final_usage,
        running_usage=final_usage and bool(options.get("continuous_usage_stats")),
    )
