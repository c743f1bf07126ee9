"""Where `tokenyard keys` finds Tenants: in manifests, or in a cluster."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class KeysError(Exception):
    """Its text says what was wrong, and what to do."""


class StoredKey(NamedTuple):
    """One with a name is listed in `keys`, and any other in `keyHashes`."""

    hash: str
    name: str | None = None
    expires: str | None = None

    def as_item(self) -> dict[str, str]:
        fields = {"name": self.name, "hash": self.hash, "expires": self.expires}
        return {field: value for field, value in fields.items() if value}


def keys_in(spec: Mapping[str, Any]) -> list[StoredKey]:
    """A Tenant's, however much else is wrong with it."""
    lists = spec.get("keyHashes"), spec.get("keys")
    short, named = (each if isinstance(each, list) else [] for each in lists)
    return [StoredKey(str(each)) for each in short] + [
        StoredKey(str(it.get("hash")), str(it.get("name")), str(it.get("expires") or "") or None)
        for it in named
        if isinstance(it, Mapping)
    ]


class Tenants(Protocol):
    @property
    def place(self) -> str:
        """Completes the sentence 'there is no such Tenant in ...'."""

    def by_tenant(self) -> Mapping[str, Sequence[StoredKey]]: ...

    def add(self, tenant: str, key: StoredKey, *, is_new: bool) -> None: ...

    def remove(self, tenant: str, key_hash: str) -> None: ...
