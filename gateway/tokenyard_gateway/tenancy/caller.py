"""Whoever presented a key, and what that lets them do."""

import hmac
import secrets
from dataclasses import dataclass, field, replace
from math import inf

from tokenyard_core.model_patterns import ModelPatterns
from tokenyard_core.specs import Tenant
from tokenyard_gateway.routing.types import Share
from tokenyard_gateway.tenancy.budget_tracker import BudgetTracker
from tokenyard_gateway.tenancy.quotas.quota import Quota

OIDC_KEY_PREFIX = "oidc:"
"""Usage names a token by this and the value that its Tenant lists."""

_MARK_CHARS = 24


@dataclass(frozen=True, slots=True)
class Caller:
    share: Share
    is_tenant: bool = False
    models: ModelPatterns | None = None
    """None allows all."""
    may_steer: bool = True
    has_rivals: bool = True
    """False where there are no Tenants, which spares routers the accounts for taking turns."""
    quota: Quota | None = None
    tracker: BudgetTracker | None = None
    key: str = ""
    """What usage calls the key that it presented."""
    cache_salt: str = field(default="", repr=False)
    signing_key: str = field(default="", repr=False)
    identity: str = ""
    """Whose stored files it sees. Unlike its name, no later Tenant has it."""

    @property
    def name(self) -> str:
        return self.share.tenant

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models

    def salt_within(self, own: bytes) -> str:
        """A client's own salt divides its tenant's cache further, and cannot lead out of it."""
        return _derived(self.cache_salt, own)

    def new_response_id(self) -> str:
        """It says whose it is to any gateway, with nothing stored."""
        stem = f"resp_{secrets.token_hex(12)}"
        return stem + self._mark(stem)

    def made(self, response_id: str) -> bool:
        stem, mark = response_id[:-_MARK_CHARS], response_id[-_MARK_CHARS:]
        return response_id.isascii() and hmac.compare_digest(mark, self._mark(stem))

    def _mark(self, stem: str) -> str:
        return _derived(self.signing_key, stem.encode())[:_MARK_CHARS]


UNRESTRICTED = Caller(Share("(none)"))
"""Has one of the install's own keys, or needs none. No Tenant can have its name."""
SOLE_CALLER = replace(UNRESTRICTED, has_rivals=False)


@dataclass(slots=True)
class Credential:
    """One key or token. The `Directory` keeps it until its Tenant changes."""

    tenant: Tenant | None
    name: str = ""
    expires_at: float = inf
    caller: Caller | None = None
    """Made at its first request, since making thousands at once would stall streams."""


def caller_for(
    tenant: Tenant, secret: str, quota: Quota | None, tracker: BudgetTracker | None
) -> Caller:
    spec = tenant.spec
    # A Tenant that is made again under an old name inherits nothing.
    identity = f"tenant/{tenant.name}/{tenant.metadata.uid or ''}"
    cache = f"group/{spec.cache_group}" if spec.cache_group else identity
    return Caller(
        Share(tenant.name, spec.priority, spec.weight),
        is_tenant=True,
        models=None if spec.models is None else ModelPatterns(spec.models),
        may_steer=spec.may_steer,
        quota=quota,
        tracker=tracker,
        cache_salt=_derived(secret, f"cache/{cache}".encode()),
        signing_key=_derived(secret, f"responses/{identity}".encode()),
        identity=identity,
    )


def _derived(key: str, purpose: bytes) -> str:
    return hmac.digest(key.encode(errors="replace"), purpose, "sha256").hex()[:32]
