"""Adds or removes a Tenant's key in a manifest. The file's other documents are not touched."""

import io
import json
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from tokenyard.keyring import StoredKey, keys_in
from tokenyard_core.specs import API_VERSION

_FIELD = "keyHashes"
_DOCUMENT_MARK = re.compile(r"^(---[ \t]*(?:#.*)?\n)", re.MULTILINE)


def with_new_tenant(text: str, tenant: str) -> str:
    start = "" if not text.strip() else "---\n" if text.endswith("\n") else "\n---\n"
    head = f"apiVersion: {API_VERSION}\nkind: Tenant\nmetadata:\n  name: {json.dumps(tenant)}\n"
    return text + start + head


def with_keys(text: str, tenant: str, keys: list[StoredKey]) -> str:
    parts = _DOCUMENT_MARK.split(text)
    at = next(at for at, part in enumerate(parts) if tenant in part and _load(part, tenant)[1])
    before = keys_in(_load(parts[at], tenant)[1].get("spec") or {})
    changed = {each.hash for each in keys} ^ {each.hash for each in before}
    kinds = {each.name is None for each in (*keys, *before) if each.hash in changed}
    if True in kinds:
        hashes = [each.hash for each in keys if each.name is None]
        parts[at] = _with_hashes(parts[at], tenant, hashes)
    if False in kinds:
        parts[at] = _with_named(parts[at], tenant, [each for each in keys if each.name])
    return "".join(parts)


def _with_named(text: str, tenant: str, keys: list[StoredKey]) -> str:
    document, resource, _ = _load(text, tenant)
    spec = resource["spec"] = resource.get("spec") or {}
    listed = spec["keys"] = spec.get("keys") or []
    for at in reversed(range(len(listed))):
        if all(str(listed[at].get("hash")) != key.hash for key in keys):
            del listed[at]
    for key in keys:
        if all(str(item.get("hash")) != key.hash for item in listed):
            listed.append({k: DoubleQuotedScalarString(v) for k, v in key.as_item().items()})
    return _dump(document, like=text)


def _with_hashes(text: str, tenant: str, hashes: list[str]) -> str:
    for old in _load(text, tenant)[2]:
        if old not in hashes:
            # ruamel.yaml would drop the comments on the following lines along with the item.
            line = rf"^ *- +['\"]?{re.escape(old)}['\"]? *(#.*)?$\n?"
            text = re.sub(line, "", text, count=1, flags=re.MULTILINE)
    document, resource, listed = _load(text, tenant)
    for old in set(listed) - set(hashes):
        listed.remove(old)
    if (comments := getattr(listed, "ca", None)) and comments.comment and comments.comment[0]:
        comments.comment[0].column = 0  # Or it would stay as far right as the list once pushed it.
    # Unquoted, a hash of digits and one `e` would be a number.
    listed.extend(DoubleQuotedScalarString(new) for new in hashes if new not in listed)
    # To kubectl apply, an empty list removes the last key, and an absent one may not.
    resource["spec"] = resource.get("spec") or {}
    resource["spec"][_FIELD] = listed
    return _dump(document, like=text)


def _load(text: str, tenant: str) -> tuple[Any, Any, list[str]]:
    """The document, the Tenant in it if there is one, and that Tenant's hashes."""
    yaml = YAML()
    yaml.preserve_quotes = True
    document = yaml.load(text)
    resource = _find(document, tenant)
    listed = ((resource or {}).get("spec") or {}).get(_FIELD)
    return document, resource, [] if listed is None else listed


def _find(value: Any, tenant: str) -> Any:
    match value:
        case list(items) | {"items": list(items)}:
            return next(filter(None, (_find(item, tenant) for item in items)), None)
        case {"kind": "Tenant", "metadata": {"name": name}} if name == tenant:
            return value
    return None


def _dump(document: Any, like: str) -> str:
    indent = match[1] if (match := re.search(r"^([ \t]+)[\w\"]", like, re.MULTILINE)) else "  "
    if like.lstrip().startswith(("{", "[")) and "#" not in like:
        text = json.dumps(document, indent=indent, ensure_ascii=False)
        return text + like[len(like.rstrip()) :]
    first_list = re.search(r"^( *)\w+:.*\n(?: *#.*\n)*\1( *)- ", like, re.MULTILINE)
    offset = len(first_list[2]) if first_list else 0
    yaml, stream = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.indent(mapping=len(indent), sequence=offset + 2, offset=offset)
    yaml.dump(document, stream)
    return stream.getvalue()
