"""A client's request, parsed once. `upstream.py` derives from it what each engine is sent."""

import random

import msgspec
import xxhash

from tokenyard_core.wire.demand.sizes import BYTES_PER_TOKEN
from tokenyard_gateway.discovery.source import ServedModel
from tokenyard_gateway.errors import bad_request
from tokenyard_gateway.protocol.endpoints import STORED_RESPONSE, Api, Endpoint
from tokenyard_gateway.protocol.json_body import JsonBody
from tokenyard_gateway.protocol.multipart import Form
from tokenyard_gateway.protocol.prompt import Prompt, opening_turn, read_prompt
from tokenyard_gateway.protocol.service_tier import tier_of
from tokenyard_gateway.protocol.tenant_isolation import confine
from tokenyard_gateway.routing.types import RoutingRequest, ServiceTier
from tokenyard_gateway.tenancy.caller import UNRESTRICTED, Caller
from tokenyard_gateway.transport.server.messages import HttpRequest

# Credentials, cookies and anything that steers an engine stay behind.
_FORWARDED_HEADERS = frozenset(
    (b"anthropic-beta", b"anthropic-version", b"traceparent", b"tracestate")
)
# These name hosts for the engine to call, or choose an adapter other than by `model`.
DROPPED_FIELDS = (
    *("kv_transfer_params", "ec_transfer_params", "lora_path", "lora"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room"),
)
_UNCOUNTED_BYTES = 4096
_MAX_CHOICES = 2**31
"""For estimates alone, which a larger `n` could overflow. The engine refuses it."""


class InferenceRequest(msgspec.Struct, frozen=True):
    """What a client asked for. Every model and pod that tries it reads this same value."""

    endpoint: Endpoint
    caller: Caller
    arrived_at: float
    method: bytes
    target: bytes
    headers: bytes
    """The header lines that engines are sent."""
    body: JsonBody | None
    form: Form | None
    """In place of `body`, for audio. A request for a stored response has neither."""
    model: str | None
    streamed: bool
    route: RoutingRequest
    """What the router needs to know. Whoever has more to tell it makes a copy."""
    prompt: Prompt
    http: HttpRequest
    """Counts the memory that answering it takes."""

    @property
    def is_retry(self) -> bool:
        """As OpenAI's and Anthropic's SDKs say. Its first try has been counted as demand."""
        return self.route.is_retry

    @property
    def tier(self) -> ServiceTier:
        return self.route.tier

    def conversation(self) -> bytes:
        """An id that is the same for every turn, on any gateway. Random if there are no turns."""
        session = self.route.session
        mark = session.encode() if session else opening_turn(self.endpoint, self.body)
        whose = self.caller.name.encode()
        return xxhash.xxh3_64_digest(b"%b\0%b" % (whose, mark)) if mark else random.randbytes(8)

    def expected_tokens(self, most: int) -> tuple[int, int | None]:
        """Prompt tokens, and the limit for each answer. A guess from size is capped at `most`."""
        if not (most and self.endpoint.runs_model):
            return 0, 0
        if self.body is None:
            return 0, None
        if not self.endpoint.prompt_fields:
            return min(self.guess_prompt_tokens(), most), 0
        return self.guess_prompt_tokens(), self.route.max_output_tokens

    def count_answers(self) -> int:
        body = self.body
        if self.route.generates or body is None or not self.endpoint.prompt_fields:
            return 1
        choices = min(max(n, 1), _MAX_CHOICES) if type(n := body.get("n")) is int else 1
        return choices * self.prompt.batch_size

    def guess_prompt_tokens(self) -> int:
        route = self.route
        if not self.endpoint.prompt_fields:
            return self.prompt.input_bytes // BYTES_PER_TOKEN
        return self.prompt.batch_tokens or route.prompt_bytes // BYTES_PER_TOKEN

    @property
    def may_go_quiet(self) -> bool:
        """Whether its engine can make tokens for a long time and send none of them."""
        if self.body is None or not self.streamed:
            return True
        return bool(self.body.peek("tools")) or self.body.get("include_reasoning") is False

    @property
    def asks_for_bytes(self) -> bool:
        """Embeddings as raw bytes, which leave no place for `usage`."""
        return bool(self.body and self.body.get("encoding_format") in ("bytes", "bytes_only"))

    def stores_response(self, model: ServedModel) -> bool:
        responses = model.stored_responses and self.endpoint.api is Api.RESPONSES
        return responses and (self.body is None or self.body.get("store") is not False)


def parse_request(
    endpoint: Endpoint,
    http: HttpRequest,
    caller: Caller = UNRESTRICTED,
    now: float = 0.0,
    tier: ServiceTier = ServiceTier.ONLINE,
) -> InferenceRequest:
    method, target = http.method.encode(), http.path.encode()
    headers = b"x-request-id: %b\r\n" % http.id
    for name in _FORWARDED_HEADERS.intersection(http.headers):
        headers += b"%b: %b\r\n" % (name, http.headers[name])
    body = form = model = None
    if endpoint.api is Api.AUDIO:
        form = Form(http.headers.get(b"content-type", b""), http.body)
        model = form.model()
    elif endpoint is not STORED_RESPONSE:
        body = _parse_body(http, caller)
        if (model := body.get("model")) is not None and type(model) is not str:
            raise bad_request("'model' must be a string.", "model")
    elif http.query:
        target += b"?" + http.query
    streamed = body is not None and body.get("stream") in (True, "true")
    named = http.headers.get(b"x-session-id") or http.headers.get(b"x-claude-code-session-id", b"")
    session = named[:256].decode("latin-1")
    prompt = read_prompt(endpoint, body, session or None, streamed)
    route = prompt.route
    route.is_retry = http.headers.get(b"x-stainless-retry-count", b"0") != b"0"
    route.tier = tier_of(endpoint, body, tier)
    if endpoint.runs_model and caller.has_rivals:
        route.share = caller.share
    if not caller.may_steer:
        route.session = None
    return InferenceRequest(
        endpoint,
        caller,
        now,
        method,
        target,
        headers,
        body,
        form,
        model,
        streamed,
        route,
        prompt,
        http,
    )


def _parse_body(http: HttpRequest, caller: Caller) -> JsonBody:
    body = JsonBody(http.body, http.memory)
    if caller.is_tenant:
        confine(body, caller)
    # vLLM also takes the dropped fields from there, unchecked.
    if "vllm_xargs" in body.fields and type(extra := body.get("vllm_xargs")) is dict:
        body.set("vllm_xargs", {k: v for k, v in extra.items() if k not in DROPPED_FIELDS})
    if body.copied_bytes > _UNCOUNTED_BYTES:
        http.hold(body.copied_bytes)
    return body
