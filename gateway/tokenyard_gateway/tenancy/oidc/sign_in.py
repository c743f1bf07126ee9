"""From a token to the Tenant that its claims name."""

import time
from collections import defaultdict
from collections.abc import Iterable

from tokenyard_core.specs import Tenant
from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.tenancy.api_keys import UnverifiedError
from tokenyard_gateway.tenancy.caller import OIDC_KEY_PREFIX, Credential
from tokenyard_gateway.tenancy.oidc import tokens
from tokenyard_gateway.tenancy.oidc.issuers import AskCluster, Issuers

_MAX_REMEMBERED = 10_000


class SignIn:
    """The `Directory` has one if issuers are trusted. It remembers checked tokens."""

    def __init__(self, settings: Settings, cluster: AskCluster | None) -> None:
        self.known: dict[bytes | tuple[bytes, str], Credential] = {}
        """By token, with `chosen` if there was one. New keys or Tenants empty it."""
        self.issuers = Issuers(settings, self.known.clear, cluster)
        self._audience = settings.oidc_audience
        self._tenants: dict[str, dict[str, list[Tenant]]] = {}
        """By claim, and then by value."""

    def update(self, tenants: Iterable[Tenant]) -> None:
        self.known.clear()
        self._tenants = defaultdict(lambda: defaultdict(list))
        for tenant in tenants:
            if oidc := tenant.spec.oidc:
                for value in oidc.values:
                    self._tenants[oidc.claim][value].append(tenant)

    def check(self, token: bytes, chosen: str) -> Credential:
        """Raises the refusal. `chosen` names the Tenant that the token is to act for, if any."""
        if credential := self.known.get((token, chosen)):
            return credential
        try:
            claims = tokens.verify(token, self.issuers.keys, self._audience, time.time())
        except tokens.UnknownKeyError as unknown:
            answer = tokens.refused("its issuer does not list the key that signed it")
            if self.issuers.is_down[unknown.issuer]:
                message = "The token's signing key is new, and its issuer cannot be reached."
                answer = unavailable("issuer_unavailable", message, 5)
            raise UnverifiedError(answer, unknown.issuer) from None
        matches = {
            tenant.name: Credential(tenant, OIDC_KEY_PREFIX + value, float(claims["exp"]))
            for claim, by_value in self._tenants.items()
            for value in tokens.values_of(claims, claim)
            for tenant in by_value.get(value, ())
        }
        if not matches:
            message = "The token is valid, but no Tenant's `oidc` matches its claims."
            raise GatewayError(403, "no_tenant", message)
        if (chosen or len(matches) > 1) and chosen not in matches:
            message = (
                f"The token may act for: {', '.join(sorted(matches)[:20])}. Name one tenant in "
                "the header OpenAI-Project, which OpenAI's clients send for `project`."
            )
            raise GatewayError(403, "mismatched_project" if chosen else "several_tenants", message)
        if len(self.known) >= _MAX_REMEMBERED:
            self.known.clear()
        if chosen:
            self.known[token, chosen] = credential = matches[chosen]
        else:
            self.known[token] = credential = matches.popitem()[1]
        return credential
