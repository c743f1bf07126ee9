"""Copies of weights from the pod that keeps them, as `keeper` serves them.

Both sides derive two things from a token that they share, and neither sends it: the copy's
address, and a signature of its content's digest. So a stranger can neither read nor supply weights.
"""

import hmac
import logging
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial

import httpx
import msgspec

from tokenyard_core.sources.errors import FetchError, Reason
from tokenyard_core.sources.files import BLOCK_BYTES, SourceFile, require_inside

_TIMEOUT = httpx.Timeout(30, connect=2)

log = logging.getLogger(__name__)


class Listing(msgspec.Struct, frozen=True):
    digest: str
    """The name of the cache's entry, which follows from its content."""
    signature: str
    files: list[tuple[str, int]]
    """Paths and sizes. A file is asked for by its position here."""


@dataclass(frozen=True, slots=True)
class KeeperService:
    host: str
    """A name for any number of keepers."""
    port: int
    token: str = field(repr=False)

    def path_of(self, name: str) -> str:
        return f"/{self.sign(name, '')}"

    def sign(self, name: str, digest: str) -> str:
        return hmac.new(self.token.encode(), f"{name}/{digest}".encode(), "sha256").hexdigest()

    def find(self, name: str) -> tuple[str, list[SourceFile]] | None:
        """The digest and the files of a keeper's copy of these weights."""
        try:
            addresses = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except OSError:
            return None
        for *_, (address, *_) in addresses:
            url = httpx.URL(scheme="http", host=address, port=self.port, path=self.path_of(name))
            try:
                reply = _client().get(url).raise_for_status()
                listing = msgspec.json.decode(reply.content, type=Listing)
            except (httpx.HTTPError, msgspec.DecodeError) as error:
                log.debug("No copy at %s: %s", address, type(error).__name__)
                continue
            if hmac.compare_digest(
                listing.signature.encode(), self.sign(name, listing.digest).encode()
            ):
                return listing.digest, [
                    SourceFile(require_inside(path), size, "", partial(_read, f"{url}/{number}"))
                    for number, (path, size) in enumerate(listing.files)
                ]
        return None


@cache
def _client() -> httpx.Client:
    """A proxy for the internet cannot reach a pod."""
    return httpx.Client(trust_env=False, timeout=_TIMEOUT)


def _read(url: str, start: int, end: int | None) -> Iterator[bytes]:
    headers = {"Range": f"bytes={start}-{'' if end is None else end - 1}"}
    try:
        with _client().stream("GET", url, headers=headers) as reply:
            yield from reply.raise_for_status().iter_raw(BLOCK_BYTES)
    except httpx.HTTPError as error:
        raise FetchError(Reason.UNREACHABLE, f"the keeper failed: {type(error).__name__}") from None
