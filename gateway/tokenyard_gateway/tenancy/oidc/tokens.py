"""Whether a token is good, and what it claims. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any

import jwt

from tokenyard_gateway.errors import GatewayError

Claims = Mapping[str, Any]
SigningKeys = Sequence[jwt.PyJWK]

MAX_TOKEN_BYTES = 32 * 1024
_ALGORITHMS = [*(f"{it}{bits}" for it in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA"]
"""None that is symmetric, with which anyone who knows the public key could sign."""
_CLOCK_SKEW_S = 30
"""For a token from a clock that is ahead. An expired one gets none."""


class UnknownKeyError(Exception):
    """The token names a signing key that its issuer was not known to have."""

    def __init__(self, issuer: str) -> None:
        self.issuer = issuer


def refused(why: str) -> GatewayError:
    return GatewayError(401, "invalid_api_key", f"The token is not valid: {why}.")


def signing_keys(document: object) -> SigningKeys:
    """Raises ValueError if this is no key set, or none of its keys can sign."""
    try:
        keys = jwt.PyJWKSet(document["keys"] if isinstance(document, dict) else []).keys
    except (jwt.PyJWTError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"it has no usable signing key ({error})") from None
    return [it for it in keys if it.public_key_use != "enc" and it.algorithm_name in _ALGORITHMS]


def verify(token: bytes, keys: Mapping[str, SigningKeys], audience: str, now: float) -> Claims:
    """`keys` is by issuer. Raises the refusal, or `UnknownKeyError`."""
    if len(token) > MAX_TOKEN_BYTES:
        raise refused(f"it is over {MAX_TOKEN_BYTES} bytes")
    try:
        unverified = jwt.decode_complete(token, options={"verify_signature": False})
        header, issuer = unverified["header"], unverified["payload"].get("iss")
        if header.get("alg") not in _ALGORITHMS:
            raise refused("it is not signed with a public-key algorithm")
        if not isinstance(issuer, str) or (issuer := issuer.rstrip("/")) not in keys:
            raise refused("its issuer is not one that the gateway trusts")
        named = [it for it in keys[issuer] if header.get("kid") in (None, it.key_id)]
        if not named:
            raise UnknownKeyError(issuer)
        claims = _decode(token, named, audience)
    except jwt.InvalidAudienceError:
        raise refused(f"its audience is not '{audience}'") from None
    except jwt.ExpiredSignatureError:
        raise refused("it has expired") from None
    except (jwt.PyJWTError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise refused(str(error)[:200].rstrip(".")) from None
    if float(claims["exp"]) <= now:
        raise refused("it has expired")
    return claims


def _decode(token: bytes, keys: SigningKeys, audience: str) -> Claims:
    def with_key(key: jwt.PyJWK) -> Claims:
        return jwt.decode(
            token,
            key.key,
            _ALGORITHMS,
            {"require": ["exp", "aud"]},
            audience=audience,
            leeway=_CLOCK_SKEW_S,
        )

    for key in keys[:-1]:
        try:
            return with_key(key)
        except (jwt.InvalidSignatureError, jwt.InvalidKeyError, TypeError):
            continue
    return with_key(keys[-1])


def values_of(claims: Claims, name: str) -> list[str]:
    """A name that is not a claim's own is a path, as in `kubernetes.io/namespace`."""
    if name == "email" and claims.get("email_verified") in (False, "false"):
        return []
    found: object = claims
    for step in [name] if name in claims else name.split("/"):
        found = found.get(step) if isinstance(found, Mapping) else None
    return [each for each in (found if isinstance(found, list) else [found]) if type(each) is str]
