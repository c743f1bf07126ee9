"""Tenants in manifests, which are edited in place."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from tokenyard.keyring import KeysError, StoredKey, keys_in
from tokenyard.keyring.yaml_edit import with_keys, with_new_tenant
from tokenyard_core.manifests import STDIN, File, ManifestError, readable_files
from tokenyard_core.manifests.documents import read_documents

_KEY_FIELDS = "keyHashes", "keys"

Keys = dict[str, list[StoredKey]]


class TenantFiles:
    """Only Tenants are looked at, so a key can be revoked while something else is half written."""

    def __init__(self, path: Path) -> None:
        if path == STDIN:
            raise KeysError("name a file or a folder with -f, and not standard input")
        self._path = path
        self.place = str(path)
        self.unread: list[str] = []
        """The files that were passed over for a mistake."""

    def by_tenant(self) -> Keys:
        found: Keys = {}
        for _, keys in self._files():
            for name, of in keys.items():
                found[name] = list(dict.fromkeys([*found.get(name, ()), *of]))
        return found

    def add(self, tenant: str, key: StoredKey, *, is_new: bool) -> None:
        with self._editing():
            file = self._file_of(tenant)
            _rewrite(file, tenant, lambda keys: [*keys, key], is_new=is_new)

    def remove(self, tenant: str, key_hash: str) -> None:
        with self._editing():
            for file, keys in self._files():
                if any(each.hash == key_hash for each in keys.get(tenant, ())):
                    _rewrite(file, tenant, lambda of: [it for it in of if it.hash != key_hash])
            for file in readable_files([self._path])[0]:
                if file.name in self.unread and key_hash.encode() in file.content:
                    raise KeysError(
                        f"the key's hash is also in {file.name}, which has a mistake. "
                        "The key may work until you remove it there"
                    )

    def _files(self) -> list[tuple[File, Keys]]:
        """Raises ManifestError only if no file that can be read has a Tenant."""
        files, problems = readable_files([self._path])
        found = []
        for file in files:
            try:
                found.append((file, _split(file)[0]))
            except ManifestError as error:
                problems += error.problems
        if problems and not any(keys for _, keys in found):
            raise ManifestError(problems)
        self.unread = sorted({each.file for each in problems})
        return found

    @contextlib.contextmanager
    def _editing(self) -> Iterator[None]:
        try:
            with _locked(self._path):
                yield
        except OSError as error:
            raise KeysError(f"cannot write {self._path}: {error.strerror}") from None

    def _file_of(self, tenant: str) -> File:
        files = self._files()
        if holders := [file for file, keys in files if tenant in keys]:
            return holders[0]
        if self._path.is_dir():
            raise KeysError(f"{self._path} is a folder; name the file for the new Tenant with -f")
        return files[0][0]


def _rewrite(
    file: File,
    tenant: str,
    change: Callable[[list[StoredKey]], list[StoredKey]],
    *,
    is_new: bool = False,
) -> None:
    keys, rest = _split(file)
    changed = change(keys.get(tenant, []))
    wanted = keys | {tenant: sorted(changed, key=lambda each: each.name is not None)}
    content = _edited(file, tenant, wanted[tenant], is_new)
    if content is None or not _reads_as(File(file.name, content), wanted, rest):
        raise KeysError(
            f"cannot edit {file.name} without changing something else in it. Write "
            f"the Tenant {tenant} as plain YAML, without anchors, and try again"
        )
    _replace(Path(file.name), content)


def _split(file: File) -> tuple[Keys, list[Any]]:
    """The Tenants' keys, and everything else that the file says."""
    documents, problems = read_documents(file.name, file.text())
    if problems:
        raise ManifestError(problems)
    keys: Keys = {}

    def without_keys(value: Any) -> Any:
        match value:
            case list(items):
                return [without_keys(item) for item in items]
            case {"kind": "Tenant", "metadata": {"name": str(name)}}:
                spec = dict(value["spec"]) if isinstance(value.get("spec"), dict) else {}
                keys[name] = keys_in(spec)
                rest = {field: it for field, it in spec.items() if field not in _KEY_FIELDS}
                return {**value, "spec": rest}
            case {"items": list(items)}:
                return {**value, "items": without_keys(items)}
        return value

    return keys, [without_keys(document.value) for document in documents]


def _edited(file: File, tenant: str, keys: list[StoredKey], is_new: bool) -> bytes | None:
    text = with_new_tenant(file.text(), tenant) if is_new else file.text()
    try:
        text = with_keys(text, tenant, keys)
    except (StopIteration, AttributeError, TypeError, ValueError, YAMLError):
        return None
    return (text.replace("\n", "\r\n") if b"\r" in file.content else text).encode(file.encoding)


def _reads_as(file: File, keys: Keys, rest: list[Any]) -> bool:
    with contextlib.suppress(ManifestError):
        found_keys, found_rest = _split(file)
        return found_keys == keys and found_rest[: len(rest)] == rest
    return False


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The folder is locked, since each edit replaces the file."""
    folder = os.open(path if path.is_dir() else path.resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def _replace(path: Path, content: bytes) -> None:
    path = path.resolve()
    # `tokenyard up` passes over dot files.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as stream:
            stream.write(content)
            os.fsync(stream.fileno())
        shutil.copymode(path, draft)
        draft.replace(path)
