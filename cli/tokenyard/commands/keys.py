"""`tokenyard keys`: tenants' API keys, in a cluster or in a manifest."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tokenyard.commands.options import parsing
from tokenyard_core.printable import printable

if TYPE_CHECKING:
    from tokenyard.keyring import StoredKey, Tenants

keys = typer.Typer(no_args_is_help=True, help="Create, list and revoke tenants' API keys.")

_MAX_KEYS = 256
TenantName = Annotated[str, Argument(metavar="TENANT", help="The Tenant's name.")]
InFile = Annotated[
    Path | None,
    Option("--file", "-f", metavar="FILE", help="A manifest or a folder, in place of a cluster."),
]
InNamespace = Annotated[
    str | None,
    Option("--namespace", "-n", help="The gateway's namespace.", show_default="where it runs"),
]


@keys.command()
def create(
    tenant: TenantName,
    new: Annotated[
        bool, Option("--new", help="Add the Tenant too, with every model and no limit.")
    ] = False,
    name: Annotated[str | None, Option(help="What usage calls it.", show_default="its id")] = None,
    expires: Annotated[
        str | None, Option(metavar="DAY", help="When it stops working, such as 2027-01-31 (UTC).")
    ] = None,
    file: InFile = None,
    namespace: InNamespace = None,
) -> None:
    """Print a new key, this once. Only its hash is stored."""
    from tokenyard.keyring import KeysError, StoredKey
    from tokenyard_core.api_keys import ID_CHARS, key_hash, new_key

    key = new_key()
    if name is not None:
        _check_name(name, "--name")
    elif expires is not None:
        name = key_hash(key)[:ID_CHARS]
    stored = StoredKey(key_hash(key), name, expires if expires is None else _future(expires))
    with _tenants(file, namespace) as tenants:
        if new:
            _check_name(tenant, "TENANT")
        is_new = new and tenant not in tenants.by_tenant()
        held = () if is_new else _keys_of(tenant, tenants, "; --new adds it")
        if name and any(each.name == name for each in held):
            raise KeysError(f"{tenant} has a key named {name}; revoke it, or choose another name")
        if len(held) >= _MAX_KEYS:
            raise KeysError(f"{tenant} has {_MAX_KEYS} keys, which is the most; revoke one first")
        tenants.add(tenant, stored, is_new=is_new)
    typer.echo(key)
    made = f"Key {key_hash(key)[:ID_CHARS]} of {tenant}, in {tenants.place}."
    typer.echo(f"{made} Keep it now: it cannot be shown again.", err=True)


@keys.command("list")
def list_(
    tenant: Annotated[str | None, Argument(metavar="[TENANT]", help="Only this one's.")] = None,
    file: InFile = None,
    namespace: InNamespace = None,
    as_json: Annotated[bool, Option("--json", help="Print key ids by tenant.")] = False,
) -> None:
    """List keys by their ids, which are the start of their hashes."""
    import json

    from tokenyard_core.api_keys import ID_CHARS

    with _tenants(file, namespace) as tenants:
        found = {tenant: _keys_of(tenant, tenants)} if tenant else tenants.by_tenant()
    ids = {name: [each.hash[:ID_CHARS] for each in found[name]] for name in sorted(found)}
    if as_json:
        typer.echo(json.dumps(ids, indent=2))
    elif not ids:
        typer.echo(f"There is no Tenant in {tenants.place}.", err=True)
    else:
        rows = [("TENANT", "KEY", "NAME", "EXPIRES")]
        for name in ids:
            own = [
                (name, it.hash[:ID_CHARS], it.name or "", it.expires or "") for it in found[name]
            ]
            rows += own or [(name, "none", "", "")]
        columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
        for at in range(len(rows)):
            cells = (column[at].ljust(max(map(len, column))) for column in columns)
            typer.echo(printable("  ".join(cells).rstrip()))


@keys.command()
def revoke(
    tenant: TenantName,
    key: Annotated[str, Argument(metavar="ID", help="A key's id or name, or - to read the key.")],
    file: InFile = None,
    namespace: InNamespace = None,
) -> None:
    """Make a key stop working. Requests that are already open finish."""
    import sys

    from tokenyard.keyring import KeysError
    from tokenyard_core.api_keys import ID_CHARS, key_hash

    key = (sys.stdin.readline(4096) if key == "-" else key).strip()
    with _tenants(file, namespace) as tenants:
        is_id = re.fullmatch(r"[0-9a-f]{6,64}", key)
        matching = list(
            {
                it.hash
                for it in _keys_of(tenant, tenants)
                if it.hash == key_hash(key) or it.name == key or (is_id and it.hash.startswith(key))
            }
        )
        if len(matching) != 1:
            # What was typed is not repeated, since it may be a key.
            problem = "several keys with that id" if matching else "no such key"
            raise KeysError(f"{tenant} has {problem}; `tokenyard keys list` shows their ids")
        tenants.remove(tenant, matching[0])
    typer.echo(f"Revoked key {matching[0][:ID_CHARS]} of {tenant}, in {tenants.place}.", err=True)


@contextlib.contextmanager
def _tenants(file: Path | None, namespace: str | None) -> "Iterator[Tenants]":
    from tokenyard.keyring import KeysError
    from tokenyard_core.manifests import ManifestError
    from tokenyard_core.specs.schema import DNS_LABEL

    if file and namespace:
        raise typer.BadParameter("give either -f FILE or -n NAMESPACE")
    if namespace and not re.fullmatch(DNS_LABEL, namespace):
        raise typer.BadParameter("use lower-case letters, digits and '-'", param_hint="-n")
    try:
        if file:
            from tokenyard.keyring.files import TenantFiles

            files = TenantFiles(file)
            try:
                yield files
            finally:
                for name in files.unread:
                    note = f"note: {name} was passed over; `tokenyard validate` says why"
                    typer.echo(printable(note), err=True)
        else:
            from tokenyard.keyring.cluster import ClusterTenants

            yield ClusterTenants(namespace)
    except ManifestError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
    except KeysError as error:
        typer.echo(printable(f"error: {error}"), err=True)
        raise typer.Exit(1) from None


def _keys_of(tenant: str, tenants: "Tenants", advice: str = "") -> "Sequence[StoredKey]":
    from tokenyard.keyring import KeysError
    from tokenyard_core.manifests.problems import closest

    known = tenants.by_tenant()
    if tenant not in known:
        if near := closest(tenant, known):
            advice = f"; did you mean {near}?"
        named = "" if tenant.startswith("ty-") else f" {tenant[:63]}"
        raise KeysError(f"there is no Tenant{named} in {tenants.place}{advice}")
    return known[tenant]


def _future(text: str) -> str:
    import time
    from datetime import UTC, datetime

    from tokenyard_core.specs.tenant import expiry_time

    with parsing("--expires"):
        if (at := expiry_time(text.strip())) <= time.time():
            raise ValueError(f"{text} has passed")
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%SZ").removesuffix("T00:00:00Z")


def _check_name(name: str, hint: str) -> None:
    from pydantic import ValidationError

    from tokenyard_core.specs.resource import Metadata

    try:
        Metadata(name=name)
    except ValidationError:
        advice = "use up to 63 lower-case letters, digits, '-' and '.'"
        raise typer.BadParameter(advice, param_hint=hint) from None
