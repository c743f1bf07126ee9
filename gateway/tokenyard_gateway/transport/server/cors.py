"""Which web pages may call the gateway from a browser, and the headers that say so. No I/O."""

import re
from collections.abc import Iterable, Mapping

from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.transport.server.messages import Headers, HttpRequest

_ANY = b"*"
_VARY = b"vary: origin\r\n"
# The wildcard holds because keys are sent in headers, never as cookies.
_ALLOWED = _VARY + b"access-control-allow-origin: %b\r\naccess-control-expose-headers: *\r\n"
_HEADER_NAMES = re.compile(rb"[\w.,\t -]+")


class Cors:
    """A `Site`'s allowed origins, which never change."""

    def __init__(self, origins: Iterable[str]) -> None:
        self._lines = {it: _ALLOWED % it for it in map(str.encode, origins)}
        self._otherwise = self._lines.get(_ANY, _VARY)

    def header_lines(self, request_headers: Mapping[bytes, bytes]) -> bytes:
        """For every reply, since a page cannot read even an error without them."""
        return self._lines.get(request_headers.get(b"origin", b""), self._otherwise)

    def preflight_headers(self, request: HttpRequest) -> Headers:
        if self.header_lines(request.headers) == _VARY:
            origin = request.headers.get(b"origin", b"")[:256].decode("latin-1")
            message = f"Pages from '{origin}' may not call this gateway. See --cors-origin."
            raise GatewayError(403, "origin_not_allowed", message)
        headers = [
            (b"access-control-allow-methods", b"GET, HEAD, POST, DELETE"),
            (b"access-control-max-age", b"7200"),
        ]
        # Each SDK adds headers of its own, and a wildcard would not cover `authorization`.
        asked = request.headers.get(b"access-control-request-headers", b"")
        if _HEADER_NAMES.fullmatch(asked):
            headers.append((b"access-control-allow-headers", asked))
        return headers


def is_preflight(request: HttpRequest) -> bool:
    return request.method == "OPTIONS" and b"access-control-request-method" in request.headers
