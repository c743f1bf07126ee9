"""Checking a client's API key."""

import hashlib
from collections.abc import Iterable, Mapping

from tokenyard_gateway.errors import GatewayError


class UnverifiedError(GatewayError):
    """A token's issuer may have a new key. This is the answer if, once asked, it has not."""

    def __init__(self, answer: GatewayError, issuer: str) -> None:
        super().__init__(answer.status, answer.code, answer.message)
        self.retry_after_s = answer.retry_after_s
        self.issuer = issuer


def presented_keys(headers: Mapping[bytes, bytes]) -> tuple[bytes | None, bytes | None]:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else None, headers.get(b"x-api-key")


def no_such_key(presented: Iterable[bytes | None]) -> GatewayError:
    if any(presented):
        return GatewayError(401, "invalid_api_key", "The API key is not valid.")
    return GatewayError(
        401, "missing_api_key", "Send an API key as 'Authorization: Bearer KEY' or 'x-api-key'."
    )


class KeyRing:
    """With no keys, it lets everyone in. Looking up digests reveals nothing through timing."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.digests = {hashlib.sha256(key.encode()).digest() for key in keys}

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        if self.digests:
            for key in (presented := presented_keys(headers)):
                if key and hashlib.sha256(key).digest() in self.digests:
                    return
            raise no_such_key(presented)
