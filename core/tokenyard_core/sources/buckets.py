"""Objects in S3, in anything that speaks its API, and in Google Cloud Storage."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from obstore.exceptions import BaseError, PermissionDeniedError, UnauthenticatedError
from obstore.store import ObjectStore, from_url

from tokenyard_core.sources.errors import FetchError, Reason, from_status
from tokenyard_core.sources.files import Checksum, SourceFile, require_few
from tokenyard_core.sources.selection import gguf_parts

if TYPE_CHECKING:
    from obstore import ObjectMeta

_ACCESS_ADVICE = "give credentials that may list and read it, in the Model's sourceSecret"
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_SETTINGS = {
    "s3": {
        "AWS_ACCESS_KEY_ID": "access_key_id",
        "AWS_SECRET_ACCESS_KEY": "secret_access_key",
        "AWS_SESSION_TOKEN": "session_token",
        "AWS_DEFAULT_REGION": "region",
        "AWS_REGION": "region",
        **dict.fromkeys(reversed(_ENDPOINT_VARIABLES), "endpoint"),
    },
    "gs": {"GOOGLE_SERVICE_ACCOUNT_KEY": "service_account_key"},
}


def list_bucket(
    url: str, variables: Mapping[str, str] | None = None
) -> tuple[list[SourceFile], str | None]:
    scheme, _, location = url.rstrip("/").partition("://")
    bucket, _, path = location.partition("/")
    with _translated(url):
        store = connect(f"{scheme}://{bucket}", variables)
        folder, named = path, None
        if not (found := _list_folder(store, path)):
            if not path:
                raise FileNotFoundError
            folder, _, named = path.rpartition("/")
            found = [store.head(part) for part in gguf_parts(path)]
    files = []
    for info in found:
        name, tag = info["path"], (info["e_tag"] or "").strip('"')
        address = f"{scheme}://{bucket}/{name}"
        version = f"{address} {tag or info['last_modified']}"
        checksum = Checksum("md5", tag) if re.fullmatch("[0-9a-f]{32}", tag) else None
        read = partial(_read, store, address, name)
        inner = name.removeprefix(f"{folder}/")
        files.append(SourceFile(inner, info["size"], version, read, checksum))
    return files, named


def connect(
    bucket_url: str, variables: Mapping[str, str] | None = None, timeout_s: float = 300.0
) -> ObjectStore:
    """Without `variables`, as this process's environment says. Raises FetchError."""
    options: Any = {
        "timeout": timedelta(seconds=timeout_s),
        "connect_timeout": timedelta(seconds=10),
    }
    _trim_settings()
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        try:
            options["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            message = f"AWS_CA_BUNDLE names {bundle}: {error.strerror}"
            raise FetchError(Reason.INVALID, message) from None
    known = {**os.environ, **(variables or {})}
    if any(known.get(name, "").startswith("http://") for name in _ENDPOINT_VARIABLES):
        options["allow_http"] = True
    config: Any = None if variables is None else _settings(bucket_url[:2], variables)
    return from_url(
        bucket_url, config=config, client_options=options, retry_config={"max_retries": 2}
    )


def _settings(scheme: str, variables: Mapping[str, str]) -> dict[str, str | bool]:
    """Without a key it is unsigned, or the client would fall back on this process's identity."""
    given = {
        setting: value
        for name, setting in _SETTINGS[scheme].items()
        if (value := variables.get(name, "").strip())
    }
    has_key = "service_account_key" in given or {"access_key_id", "secret_access_key"} <= {*given}
    return {**given, "skip_signature": not has_key}


def _trim_settings() -> None:
    """A Secret made by `echo` ends in a newline, and obstore panics on one in a header."""
    for name, value in list(os.environ.items()):
        if name.startswith(("AWS_", "GOOGLE_")):
            os.environ[name] = value = value.strip()
            is_json = value.startswith("{")
            if not (is_json or value.isprintable()):
                message = f"{name} holds a line break or a control character: set it again"
                raise FetchError(Reason.INVALID, message)


def _list_folder(store: ObjectStore, folder: str) -> list["ObjectMeta"]:
    found: list[ObjectMeta] = []
    for page in store.list(folder or None, chunk_size=1000):
        found += page
        require_few(len(found))
    # Consoles mark a folder with an empty object of the same name.
    folders = {folder, *(str(up) for each in found for up in PurePosixPath(each["path"]).parents)}
    return [each for each in found if each["path"] not in folders]


def _read(store: ObjectStore, url: str, path: str, start: int, end: int | None) -> list[bytes]:
    with _translated(url):
        data = store.get_range(path, start=start, end=end) if end else store.get(path).bytes()
        return [bytes(data)]


@contextlib.contextmanager
def _translated(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise from_status(404, url, _ACCESS_ADVICE) from None
    except (PermissionDeniedError, UnauthenticatedError):
        raise from_status(403, url, _ACCESS_ADVICE) from None
    except (BaseError, ValueError) as error:
        # A listing's failures all come as one class. The reply's body may quote a key's id.
        said = re.split(r"\n|<", str(error))[0]
        if status := re.search(r"status code: ([0-9]{3})", said):
            raise from_status(int(status[1]), url, _ACCESS_ADVICE) from None
        if "redirect" in said.lower():
            raise FetchError(Reason.INVALID, f"{url} is elsewhere: set AWS_REGION") from None
        advice = "check the endpoint, and that credentials are given"
        raise FetchError(Reason.UNREACHABLE, f"{url} cannot be read; {advice}: {said}") from None
