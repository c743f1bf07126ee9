"""Keeps the issuers' signing keys current, and keeps the last ones while an issuer is down."""

import asyncio
import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Awaitable, Callable
from math import inf
from pathlib import Path
from typing import Any

import httpx

from tokenyard_core.kube.client import ApiError
from tokenyard_gateway.settings import Settings, is_trusted_url
from tokenyard_gateway.tenancy.oidc.tokens import SigningKeys, signing_keys

AskCluster = Callable[[str], Awaitable[Any]]
"""Gets a path from the API server, with the gateway's own credentials."""

REFRESH_S = 300.0
MIN_PAUSE_S = 1.0
"""Anyone can make up a key's id, and the issuer must not be asked for each."""
_RETRY_S = 10.0
_TIMEOUT_S = 5.0
_MAX_DOCUMENT_BYTES = 2**20
_DISCOVERY_PATH, _CLUSTER_KEYS_PATH = "/.well-known/openid-configuration", "/openid/v1/jwks"

_log = logging.getLogger(__name__)


class Issuers:
    """One for each gateway that trusts any. `run` lasts as long as the process."""

    def __init__(
        self, settings: Settings, on_change: Callable[[], None], cluster: AskCluster | None
    ) -> None:
        self.keys: dict[str, SigningKeys] = dict.fromkeys(settings.oidc_issuers, ())
        self.is_down = dict.fromkeys(self.keys, False)
        self._folder = settings.state_dir
        self._on_change = on_change
        self._cluster = cluster
        self._documents: dict[str, object] = {}
        self._asked_at = dict.fromkeys(self.keys, -inf)
        self._next: dict[str, asyncio.Task[None]] = {}
        for issuer in self.keys:
            with contextlib.suppress(OSError, ValueError):
                if path := self._path_of(issuer):
                    self._take(issuer, json.loads(path.read_bytes()))

    async def run(self) -> None:
        try:
            while True:
                await asyncio.gather(*map(self.refresh, self.keys))
                await asyncio.sleep(_RETRY_S if any(self.is_down.values()) else REFRESH_S)
        finally:
            for task in self._next.values():
                task.cancel()

    async def refresh(self, issuer: str) -> None:
        """Returns after the next time that the issuer is asked. Callers share that."""
        await asyncio.shield(self.ask(issuer))

    def ask(self, issuer: str) -> asyncio.Task[None]:
        if issuer not in self._next or self._next[issuer].done():
            self._next[issuer] = asyncio.create_task(self._refresh(issuer))
        return self._next[issuer]

    async def _refresh(self, issuer: str) -> None:
        await asyncio.sleep(max(self._asked_at[issuer] + MIN_PAUSE_S - time.monotonic(), 0))
        try:
            document = await self._from_cluster(issuer) or await _from_issuer(issuer)
            if self._take(issuer, document):
                await asyncio.to_thread(self._save, issuer, document)
            self.is_down[issuer] = False
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, TimeoutError) as error:
            if not self.is_down[issuer]:
                why = str(error) or "it does not answer"
                _log.warning("Keeping the last signing keys of %s: %s", issuer, why)
            self.is_down[issuer] = True
        self._asked_at[issuer] = time.monotonic()

    async def _from_cluster(self, issuer: str) -> object:
        """A cluster's issuer is often only a name, and its keys are always on its API server."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_TIMEOUT_S):
                if self._cluster and _names(await self._cluster(_DISCOVERY_PATH), issuer):
                    return await self._cluster(_CLUSTER_KEYS_PATH)
        return None

    def _take(self, issuer: str, document: object) -> bool:
        """Says whether it is new."""
        if document == self._documents.get(issuer):
            return False
        self.keys[issuer] = signing_keys(document)
        self._documents[issuer] = document
        self._on_change()
        return True

    def _save(self, issuer: str, document: object) -> None:
        """For a gateway that starts while the issuer is down."""
        if path := self._path_of(issuer):
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(document))

    def _path_of(self, issuer: str) -> Path | None:
        digest = hashlib.sha256(issuer.encode()).hexdigest()[:12]
        return self._folder and self._folder / f"signing-keys-{digest}.json"


def _names(discovery: Any, issuer: str) -> bool:
    return isinstance(discovery, dict) and str(discovery.get("issuer")).rstrip("/") == issuer


async def _from_issuer(issuer: str) -> object:
    try:
        # Making a client reads the certificate authorities, which would stall streams.
        client = await asyncio.to_thread(httpx.AsyncClient)
    except OSError as error:
        why = f"the certificate authorities cannot be read ({error}); check SSL_CERT_FILE"
        raise ValueError(why) from None
    async with asyncio.timeout(_TIMEOUT_S), client:
        discovery = await _get(client, issuer + _DISCOVERY_PATH)
        if not _names(discovery, issuer):
            raise ValueError("its discovery document names another issuer")
        if not is_trusted_url(url := str(discovery.get("jwks_uri"))):
            raise ValueError("its jwks_uri is not an https:// address")
        return await _get(client, url)


async def _get(client: httpx.AsyncClient, url: str) -> Any:
    body = bytearray()
    async with client.stream("GET", url) as reply:
        async for part in reply.raise_for_status().aiter_bytes():
            if len(body := body + part) > _MAX_DOCUMENT_BYTES:
                raise ValueError(f"{url} is over {_MAX_DOCUMENT_BYTES} bytes")
    return json.loads(body)
