"""From keys to callers, kept in step with the Tenants."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from typing import cast

from tokenyard_core.specs import Tenant
from tokenyard_core.specs.tenant import Limits
from tokenyard_gateway.errors import unavailable
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.tenancy.api_keys import key_holder
from tokenyard_gateway.tenancy.caller import SOLE_CALLER, UNRESTRICTED, Caller, caller_for
from tokenyard_gateway.tenancy.quotas.book import QuotaBook
from tokenyard_gateway.tenancy.secret import lasting_secret

_log = logging.getLogger(__name__)


class Directory:
    """A gateway's callers by key digest, kept in step with the Tenants that discovery reports."""

    def __init__(self, settings: Settings, book: QuotaBook) -> None:
        self.has_tenants = False
        """Stays true once it is, so that deleting the last Tenant opens the gateway to nobody."""
        self._settings = settings
        self._book = book
        self._secret = settings.tenant_secret or ""
        self._own = {hashlib.sha256(k.encode()).digest(): UNRESTRICTED for k in settings.api_keys}
        self._holders: dict[bytes, Caller | Tenant] = dict(self._own)
        self._callers: dict[str, Caller] = {}
        """Made at a tenant's first request, since making thousands at once would stall streams."""
        self._tenants: dict[str, Tenant] | None = None
        self._limits: dict[str, Limits] = {}
        self._claimants: dict[str, dict[str, Tenant]] = {}
        """By key hash, then by name. A key that two Tenants list works for neither."""

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        if self._tenants is None:
            raise unavailable("starting", "The gateway has not found its models and tenants yet.")
        if not self.has_tenants:
            if self._own:
                key_holder(headers, self._own)
            return SOLE_CALLER
        holder = key_holder(headers, self._holders)
        if type(holder) is Caller:
            return holder
        tenant = cast(Tenant, holder)
        return self._callers.get(tenant.metadata.name) or self._new_caller(tenant)

    def named(self, name: str) -> Caller | None:
        """For work that outlasts the request that asked for it."""
        if self._tenants is None:
            return None
        if name == UNRESTRICTED.name:
            return UNRESTRICTED if self.has_tenants else SOLE_CALLER
        tenant = self._tenants.get(name)
        return self._callers.get(name) or self._new_caller(tenant) if tenant else None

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
        if tenants:
            self.has_tenants = True
            self._secret = self._secret or lasting_secret(self._settings.state_dir)

    def _add(self, tenant: Tenant) -> None:
        if any(vars(tenant.spec.limits).values()):
            self._limits[tenant.name] = tenant.spec.limits
        for key_hash in tenant.spec.key_hashes:
            claimants = self._claimants.setdefault(key_hash, {})
            claimants[tenant.name] = tenant
            if len(claimants) > 1:
                _log.warning("Refusing a key of %s, which another Tenant has too", tenant.name)
            self._assign(key_hash)

    def _remove(self, tenant: Tenant) -> None:
        self._limits.pop(tenant.name, None)
        self._callers.pop(tenant.name, None)
        for key_hash in set(tenant.spec.key_hashes):
            del self._claimants[key_hash][tenant.name]
            self._assign(key_hash)

    def _assign(self, key_hash: str) -> None:
        digest, claimants = bytes.fromhex(key_hash), self._claimants[key_hash]
        if len(claimants) == 1:
            (self._holders[digest],) = claimants.values()
        elif digest in self._own:
            self._holders[digest] = self._own[digest]
        else:
            self._holders.pop(digest, None)
        if not claimants:
            del self._claimants[key_hash]

    def _new_caller(self, tenant: Tenant) -> Caller:
        quota = self._book.quotas[tenant.name] if tenant.name in self._limits else None
        self._callers[tenant.name] = caller = caller_for(tenant, self._secret, quota)
        return caller
