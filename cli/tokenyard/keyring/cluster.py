"""Tenants in the gateway's namespace."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from tokenyard.keyring import KeysError, StoredKey, keys_in
from tokenyard_core.kube.client import ApiError, Client
from tokenyard_core.kube.credentials import ConfigurationError, Credentials
from tokenyard_core.kube.resources import TENANTS, Object, Resource
from tokenyard_core.specs import API_VERSION

_GATEWAYS = Resource(
    "",
    "v1",
    "services",
    label_selector="app.kubernetes.io/name=tokenyard,app.kubernetes.io/instance",
)
_TRIES = 10


class ClusterTenants:
    """The Tenants of one namespace, for one `tokenyard keys` command. It caches nothing."""

    def __init__(self, namespace: str | None) -> None:
        self._namespace = namespace or os.environ.get("TOKENYARD_NAMESPACE") or self._find_gateway()
        self.place = f"the namespace {self._namespace}"

    def by_tenant(self) -> dict[str, list[StoredKey]]:
        listed = _ask("GET", TENANTS.path(self._namespace))["items"]
        return {each["metadata"]["name"]: keys_in(each.get("spec", {})) for each in listed}

    def add(self, tenant: str, key: StoredKey, *, is_new: bool) -> None:
        if is_new:
            head = {"apiVersion": API_VERSION, "kind": "Tenant", "metadata": {"name": tenant}}
            _ask("POST", TENANTS.path(self._namespace), head | {"spec": _fields([key], [])})
        else:
            self._change(tenant, lambda keys: [*keys, key])

    def remove(self, tenant: str, key_hash: str) -> None:
        self._change(tenant, lambda keys: [each for each in keys if each.hash != key_hash])

    def _change(self, tenant: str, change: Callable[[list[StoredKey]], list[StoredKey]]) -> None:
        """The resourceVersion keeps two people's changes from undoing each other."""
        path = TENANTS.path(self._namespace, tenant)
        for _ in range(_TRIES):
            current = _ask("GET", path)
            before = keys_in(current.get("spec", {}))
            patch = {
                "metadata": {"resourceVersion": current["metadata"]["resourceVersion"]},
                "spec": _fields(change(before), before),
            }
            with contextlib.suppress(_ConflictError):
                _ask("PATCH", path, patch)
                return
        raise KeysError(f"the Tenant {tenant} keeps being changed by someone else; try again")

    @staticmethod
    def _find_gateway() -> str:
        try:
            services = _ask("GET", _GATEWAYS.path(), params=_GATEWAYS.selectors())["items"]
        except KeysError:
            services = []
        homes = sorted({each["metadata"]["namespace"] for each in services})
        if len(homes) > 1:
            raise KeysError(f"tokenyard is installed in {' and '.join(homes)}; choose one with -n")
        return homes[0] if homes else _credentials().namespace


class _ConflictError(KeysError):
    pass


def _fields(keys: list[StoredKey], before: list[StoredKey]) -> Object:
    """Only the lists that change."""
    lists = {
        "keyHashes": [each.hash for each in keys if not each.name],
        "keys": [each.as_item() for each in keys if each.name],
    }
    changed = {"keys" if each.name else "keyHashes" for each in set(keys) ^ set(before)}
    return {field: lists[field] for field in changed}


def _credentials() -> Credentials:
    try:
        return Credentials.from_environment()
    except ConfigurationError as error:
        raise KeysError(f"{error} For Tenants in a manifest, pass -f FILE.") from None


def _ask(
    method: str, path: str, body: Object | None = None, params: dict[str, str] | None = None
) -> Object:
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"

    async def ask() -> Object:
        async with contextlib.aclosing(Client(_credentials())) as client:
            return await client.request(method, path, body, params=params, content_type=kind)

    try:
        return asyncio.run(ask())
    except ApiError as error:
        if error.status == 409:
            raise _ConflictError(str(error)) from None
        advice = "; is tokenyard installed, and is that its namespace?" * (error.status == 404)
        raise KeysError(f"{error}{advice}") from None
