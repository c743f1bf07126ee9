"""Starting an answer so that it can be continued, and continuing it."""

import contextlib
from collections.abc import Callable
from functools import partial

from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.protocol.endpoints import Api
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.protocol.streams.blocks import BlockStream
from tokenyard_gateway.protocol.streams.continuation import ParsedTokens
from tokenyard_gateway.protocol.streams.grammar import output_to_hold
from tokenyard_gateway.protocol.streams.reader import ClientStream, StreamReader
from tokenyard_gateway.protocol.streams.stop_strings import lag_tokens
from tokenyard_gateway.protocol.streams.token_routes import (
    GENERATE_PATH,
    MOST_ROUTINE_BYTES,
    PING,
    Rendered,
    TokenRoutes,
    hides_reasoning,
    is_generated,
    is_traced,
    shown_reasoning,
)
from tokenyard_gateway.protocol.upstream import Changes, UpstreamRequest, client_stream
from tokenyard_gateway.proxy import resume
from tokenyard_gateway.proxy.attempt import Attempt
from tokenyard_gateway.proxy.parsed_streams.derendering import Derendering, Relay, Write
from tokenyard_gateway.proxy.parsed_streams.pod_calls import NoRoomError, Rendering, refusal

_Derive = Callable[[Changes], UpstreamRequest]


async def begin(
    attempt: Attempt,
    request: InferenceRequest,
    model: LiveModel,
    derive: _Derive,
    changes: Changes,
) -> tuple[ClientStream, StreamReader] | None:
    """Send a request to its first pod. None if the reply is not a stream."""
    routes = TokenRoutes.ABSENT if request.stores_response(model.spec) else attempt.pod.token_routes
    traced = is_traced(request, routes)
    shown = shown_reasoning(request) if traced else {}
    rendered, sample, is_stream = None, None, False
    if is_generated(request, routes) and (traced or not hides_reasoning(request)):
        # Where it is refused, the ordinary route says why, in its own API's words.
        with contextlib.suppress(NoRoomError), Rendering(attempt.pod, request) as rendering:
            if rendered := await rendering.of(derive(shown), MOST_ROUTINE_BYTES):
                generation = partial(UpstreamRequest, GENERATE_PATH)
                is_stream = await attempt.send(generation(rendered.answer(changes)))
    if rendered is None:
        traced = traced and request.endpoint.api is Api.CHAT
        if traced:
            changes = {**changes, **shown, "return_token_ids": True}
            if routes is TokenRoutes.WITH_REASONING:
                sample = await _with_same_grammar(attempt.pod, request, derive)
        is_stream = await attempt.send(derive(changes))
    if not is_stream:
        return None
    stream = client_stream(request)
    if traced:
        assert request.body is not None
        stream.trace_tokens(lag_tokens=lag_tokens(request.body), hides_reasoning=bool(shown))
        if known := rendered or sample:
            stream.holds_reasoning = known.has_reasoning_in_grammar
            stream.has_text_in_grammar = known.has_text_in_grammar
    if rendered is None:
        return stream, stream
    assert isinstance(stream, BlockStream)
    rendered.begin(stream, model.name)
    return stream, ParsedTokens(stream)


async def _with_same_grammar(
    pod: Pod, request: InferenceRequest, derive: _Derive
) -> Rendered | None:
    """The conversation has no part in a grammar, so a short one is rendered."""
    assert request.body is not None
    if output_to_hold(request.body):
        with contextlib.suppress(NoRoomError), Rendering(pod, request) as rendering:
            return await rendering.of(derive({**PING, **shown_reasoning(request)}))
    return None


async def continue_tokens(
    attempt: Attempt,
    request: InferenceRequest,
    derive: _Derive,
    stream: ClientStream,
    relay: Relay,
    write: Write,
) -> bytes:
    """Write the rest of a traced answer, and return its last events."""
    trace = stream.transcript.trace
    assert trace is not None
    with Rendering(attempt.pod, request) as rendering:
        try:
            rendered = await rendering.of(derive(shown_reasoning(request)))
        except NoRoomError:
            raise resume.cut(resume.NO_ROOM) from None
        if rendered is None:
            raise refusal(rendering.status)
        if has_tokens_left := rendered.remaining_tokens(stream) > 0:
            with resume.or_cut():
                rest = UpstreamRequest(GENERATE_PATH, rendered.rest_of_answer(stream, trace))
            if not await attempt.send(rest):
                raise refusal((await attempt.read_whole()).status)
            del rest
        elif trace.sent_text is None:
            return stream.finish("length", None)
    resume.hold_memory(request, len(rendered.settings.token_ids))
    derendering = Derendering(attempt.pod, rendered, stream, trace, write)
    return await derendering.run(relay if has_tokens_left else _at_its_limit)


async def _at_its_limit(reader: StreamReader) -> bytes:
    return reader.feed(b'data: {"choices":[{"finish_reason":"length"}]}\n\n')
