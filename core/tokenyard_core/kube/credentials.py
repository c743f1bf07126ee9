"""Where the API server is and how to sign in: from a kubeconfig, or as the pod's ServiceAccount.

The official client reads kubeconfigs, exec plugins included. It is imported only for that,
so a gateway in a pod is spared its memory.
"""

import asyncio
import math
import os
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import proxy_bypass

from tokenyard_core.addresses import url_host

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TOKEN_MAX_AGE_S = 60.0


class ConfigurationError(Exception):
    """The environment lacks something that a process needs in order to start."""


@dataclass
class Credentials:
    """Made once at start-up, and shared by a process's connections. It caches the token."""

    server: str
    tls: ssl.SSLContext
    read_authorization: Callable[[], str | None]
    """Reads the Authorization header from its source. May block."""
    namespace: str = "default"
    tls_server_name: str | None = None
    proxy: str | None = None
    _authorization: str | None = field(default=None, init=False, repr=False)
    _read_at: float = field(default=-math.inf, init=False)
    _reading: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    @classmethod
    def from_environment(cls) -> "Credentials":
        kubeconfig = os.environ.get("KUBECONFIG")
        if not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
            return _from_service_account()
        return cls.from_kubeconfig(kubeconfig or "~/.kube/config")

    @classmethod
    def from_kubeconfig(cls, path: str) -> "Credentials":
        try:
            return _from_kubeconfig(path)
        except Exception as error:  # The loader has no common base for its errors.
            raise ConfigurationError(
                f"Cannot use the kubeconfig {path}: {error} "
                "Set KUBECONFIG to a file with which kubectl works, or run in a pod."
            ) from error

    async def headers(self) -> dict[str, str]:
        """Tokens rotate, so ask again for every request."""
        async with self._reading:
            if time.monotonic() - self._read_at > TOKEN_MAX_AGE_S:
                self._authorization = await asyncio.to_thread(self.read_authorization)
                self._read_at = time.monotonic()
        return {"Authorization": self._authorization} if self._authorization else {}

    def note_status(self, status: int) -> None:
        """After a refusal, read the token again. A file caught empty, mid-rewrite, earns a 403."""
        if status in (401, 403):
            self._read_at = -math.inf


def _from_service_account() -> Credentials:
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    try:
        return Credentials(
            server=f"https://{url_host(host)}:{port}",
            tls=_tls_context(str(SERVICE_ACCOUNT / "ca.crt")),
            read_authorization=lambda: f"Bearer {(SERVICE_ACCOUNT / 'token').read_text().strip()}",
            namespace=(SERVICE_ACCOUNT / "namespace").read_text().strip(),
        )
    except OSError as error:
        raise ConfigurationError(
            f"Cannot read this pod's ServiceAccount in {SERVICE_ACCOUNT}: {error}. "
            "Set automountServiceAccountToken on the pod, or set KUBECONFIG."
        ) from error


def _from_kubeconfig(path: str) -> Credentials:
    from kubernetes.client import Configuration
    from kubernetes.config import list_kube_config_contexts, load_kube_config

    def load() -> Configuration:
        loaded = Configuration()
        load_kube_config(path, client_configuration=loaded, persist_config=False)  # type: ignore[no-untyped-call]
        return loaded

    def read_authorization() -> str | None:
        try:
            return load().get_api_key_with_prefix("BearerToken", alias="authorization")
        except Exception as error:
            raise OSError(f"cannot read the kubeconfig {path} again: {error}") from error

    loaded = load()
    _, context = list_kube_config_contexts(path)  # type: ignore[no-untyped-call]
    tls = _tls_context(loaded.ssl_ca_cert)
    if not loaded.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    if loaded.cert_file:
        tls.load_cert_chain(loaded.cert_file, loaded.key_file)
    return Credentials(
        server=loaded.host.rstrip("/"),
        tls=tls,
        read_authorization=read_authorization,
        namespace=context["context"].get("namespace", "default"),
        tls_server_name=loaded.tls_server_name,
        proxy=None if proxy_bypass(urlsplit(loaded.host).netloc) else loaded.proxy,
    )


def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=ca_file)
    # Python 3.13 turned this on. The CAs of many clusters lack the extensions that it demands.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls
