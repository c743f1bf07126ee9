"""OpenAI's `service_tier`, in requests and in replies."""

from tokenyard_gateway.protocol.endpoints import Endpoint
from tokenyard_gateway.protocol.json_body import JsonBody
from tokenyard_gateway.routing.types import ServiceTier

SAYS_FLEX = {
    b',"service_tier":null': b"",
    b',"service_tier":"flex"': b"",
    **{
        b'"object":"%b"' % kind: b'"object":"%b","service_tier":"flex"' % kind
        for kind in (b"chat.completion", b"chat.completion.chunk", b"text_completion")
    },
}
"""Replacements for a completion, which may be made twice. A string's own quotes are escaped, so no
text can match. Engines echo the tier themselves in the Responses API."""


def tier_of(endpoint: Endpoint, body: JsonBody | None, given: ServiceTier) -> ServiceTier:
    """Every value but `flex` is online."""
    if not endpoint.runs_model:
        return ServiceTier.ONLINE
    if not given and body and "service_tier" in body.fields and body.get("service_tier") == "flex":
        return ServiceTier.FLEX
    return given
