"""From keys to callers, kept in step with the Tenants."""

import hashlib
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from math import inf
from typing import TYPE_CHECKING

from tokenyard_core.api_keys import ID_CHARS
from tokenyard_core.specs import Tenant
from tokenyard_core.specs.tenant import Budget, Limits
from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.tenancy.api_keys import KeyRing, no_such_key, presented_keys
from tokenyard_gateway.tenancy.budgets import Budgets
from tokenyard_gateway.tenancy.caller import (
    OIDC_KEY_PREFIX,
    SOLE_CALLER,
    UNRESTRICTED,
    Caller,
    Credential,
    caller_for,
)
from tokenyard_gateway.tenancy.quotas.book import QuotaBook
from tokenyard_gateway.tenancy.secret import lasting_secret

if TYPE_CHECKING:
    from tokenyard_gateway.tenancy.oidc.sign_in import SignIn

_OWN_KEY = Credential(None, caller=UNRESTRICTED)
_log = logging.getLogger(__name__)


class Directory:
    """A gateway's callers by key digest, kept in step with the Tenants that discovery reports."""

    def __init__(
        self,
        settings: Settings,
        book: QuotaBook,
        budgets: Budgets | None = None,
        sign_in: "SignIn | None" = None,
    ) -> None:
        self.has_tenants = sign_in is not None
        """Stays true once it is, so that deleting the last Tenant opens the gateway to nobody."""
        self._settings = settings
        self._book = book
        self._budgets = budgets
        self._sign_in = sign_in
        self._secret = settings.tenant_secret or ""
        self._own = KeyRing(settings.api_keys)
        self._holders = dict.fromkeys(self._own.digests, _OWN_KEY)
        self._callers: dict[str, Caller] = {}
        self._tenants: dict[str, Tenant] | None = None
        self._limits: dict[str, Limits] = {}
        self._stated_budgets: dict[str, Budget] = {}
        self._claimants: dict[str, dict[str, Credential]] = {}
        """By key hash, then by name. A key that two Tenants list works for neither."""

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        if self._tenants is None:
            raise unavailable("starting", "The gateway has not found its models and tenants yet.")
        if not self.has_tenants:
            self._own.check(headers)
            return SOLE_CALLER
        credential = self._credential(headers)
        if credential.expires_at != inf and credential.expires_at <= time.time():
            when = datetime.fromtimestamp(credential.expires_at, UTC).strftime("%Y-%m-%d %H:%M UTC")
            is_token = credential.name.startswith(OIDC_KEY_PREFIX)
            what = "token" if is_token else f"API key '{credential.name}'"
            raise GatewayError(401, "invalid_api_key", f"The {what} expired on {when}.")
        if credential.caller is None:
            assert credential.tenant
            credential.caller = replace(self._caller_of(credential.tenant), key=credential.name)
        return credential.caller

    def _credential(self, headers: Mapping[bytes, bytes]) -> Credential:
        token, sign_in, project = None, self._sign_in, headers.get(b"openai-project", b"")
        for key in (presented := presented_keys(headers)):
            if not key:
                continue
            if sign_in and not project and (found := sign_in.known.get(key)):
                return found
            if found := self._holders.get(hashlib.sha256(key).digest()):
                return found
            if token is None and key.count(b".") == 2:
                token = key
        if sign_in and token:
            return sign_in.check(token, project.decode(errors="replace"))
        raise no_such_key(presented)

    def named(self, name: str) -> Caller | None:
        """For work that outlasts the request that asked for it."""
        if self._tenants is None:
            return None
        if name == UNRESTRICTED.name:
            return UNRESTRICTED if self.has_tenants else SOLE_CALLER
        tenant = self._tenants.get(name)
        return self._caller_of(tenant) if tenant else None

    def has_revoked(self, name: str, key: str) -> bool:
        """Whether that Tenant no longer lists what usage calls `key`. Expiry is no revocation."""
        if not (key and (tenant := (self._tenants or {}).get(name))):
            return False
        spec = tenant.spec
        if key.startswith(OIDC_KEY_PREFIX):
            return not (spec.oidc and key.removeprefix(OIDC_KEY_PREFIX) in spec.oidc.values)
        ids = (it[:ID_CHARS] for it in spec.all_hashes)
        return key not in ids and all(it.name != key for it in spec.keys)

    def update(self, tenants: Sequence[Tenant]) -> None:
        """Only a Tenant that is a new object costs time, since there may be thousands."""
        before = self._tenants or {}
        now = self._tenants = {it.metadata.name: it for it in tenants}
        gone = [it for name, it in before.items() if now.get(name) is not it]
        added = [it for name, it in now.items() if before.get(name) is not it]
        for tenant in gone:
            self._remove(tenant)
        for tenant in added:
            self._add(tenant)
        if gone or added:
            self._book.configure(self._limits)
            if self._budgets:
                self._budgets.configure(self._stated_budgets)
            if self._sign_in:
                self._sign_in.update(tenants)
        if tenants:
            self.has_tenants = True
            self._secret = self._secret or lasting_secret(self._settings.state_dir)

    def _add(self, tenant: Tenant) -> None:
        if any(vars(tenant.spec.limits).values()):
            self._limits[tenant.name] = tenant.spec.limits
        if tenant.spec.budget:
            self._stated_budgets[tenant.name] = tenant.spec.budget
        if tenant.spec.oidc and not self._sign_in:
            _log.warning("The Tenant %s has `oidc`, and this gateway no --oidc-issuer", tenant.name)
        keys = {it: Credential(tenant, it[:ID_CHARS]) for it in tenant.spec.key_hashes}
        # Of one hash that is listed twice, the earlier expiry counts.
        for key in sorted(tenant.spec.keys, key=lambda each: -each.expires_at):
            keys[key.hash] = Credential(tenant, key.name, key.expires_at)
        for key_hash, credential in keys.items():
            claimants = self._claimants.setdefault(key_hash, {})
            claimants[tenant.name] = credential
            if len(claimants) > 1:
                _log.warning("Refusing a key of %s, which another Tenant has too", tenant.name)
            self._assign(key_hash)

    def _remove(self, tenant: Tenant) -> None:
        self._limits.pop(tenant.name, None)
        self._stated_budgets.pop(tenant.name, None)
        self._callers.pop(tenant.name, None)
        for key_hash in set(tenant.spec.all_hashes):
            del self._claimants[key_hash][tenant.name]
            self._assign(key_hash)

    def _assign(self, key_hash: str) -> None:
        digest, claimants = bytes.fromhex(key_hash), self._claimants[key_hash]
        if len(claimants) == 1:
            (self._holders[digest],) = claimants.values()
        elif digest in self._own.digests:
            self._holders[digest] = _OWN_KEY
        else:
            self._holders.pop(digest, None)
        if not claimants:
            del self._claimants[key_hash]

    def _caller_of(self, tenant: Tenant) -> Caller:
        if known := self._callers.get(tenant.name):
            return known
        tracker = self._budgets.trackers.get(tenant.name) if self._budgets else None
        quota = self._book.quotas[tenant.name] if tenant.name in self._limits else None
        self._callers[tenant.name] = caller = caller_for(tenant, self._secret, quota, tracker)
        return caller
