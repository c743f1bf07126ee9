"""Finding the gateways' admin ports: where told, under `tokenyard up`, or else in the cluster."""

import asyncio
import base64
import contextlib
import json
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

from tokenyard.laptop.folders import state_folder
from tokenyard_core.kube.client import ApiError, Client
from tokenyard_core.kube.credentials import ConfigurationError, Credentials
from tokenyard_core.kube.resources import GATEWAY_PODS, Object, Resource, admin_port, is_serving

KEY_VARIABLE = "TOKENYARD_ADMIN_KEY"
_TIMEOUT_S = 60.0
_SECRETS = Resource("", "v1", "secrets")


class AdminError(Exception):
    """Says what is wrong, and what to do."""


@dataclass(frozen=True, slots=True)
class AdminPorts:
    http: httpx.AsyncClient
    urls: Sequence[str]
    key: str
    signing: Mapping[str, str]
    """For the API server, through which a cluster's gateways are reached."""

    async def get(
        self, path: str, params: Mapping[str, str] = {}, accept: str = "*/*"
    ) -> list[httpx.Response]:
        """Every gateway's reply. One that does not answer is left out, unless none does."""
        # The API server keeps the Authorization header for itself.
        headers = {**self.signing, "x-api-key": self.key, "accept": accept}
        asked = (self.http.get(url + path, params=params, headers=headers) for url in self.urls)
        outcomes = await asyncio.gather(*asked, return_exceptions=True)
        replies = [each for each in outcomes if isinstance(each, httpx.Response)]
        if answers := [each for each in replies if each.is_success or _error(each, "type")]:
            return answers
        reason = f"status {replies[0].status_code}" if replies else repr(outcomes[0])
        raise AdminError(f"no answer from {self.urls[0]} ({reason}). Is it a gateway's admin port?")


@dataclass(frozen=True, slots=True)
class GatewayPod:
    namespace: str
    name: str
    port: int
    """Its admin port."""
    key: str


def refusal(reply: httpx.Response) -> AdminError:
    advice = f" Set {KEY_VARIABLE} to the admin key." if reply.status_code == 401 else ""
    return AdminError(f"{_error(reply, 'message')}{advice}")


def _error(reply: httpx.Response, field: str) -> str | None:
    try:
        return str(reply.json()["error"][field])
    except (ValueError, LookupError, TypeError):
        return None


@contextlib.asynccontextmanager
async def admin_ports(urls: Sequence[str], namespace: str | None) -> AsyncIterator[AdminPorts]:
    key = _given_key()
    if not (urls or namespace) and (local := on_this_machine()):
        urls, key = [local["url"]], local["key"]
    if urls:
        roots = [_root(url) for url in urls]
        async with httpx.AsyncClient(trust_env=False, timeout=_TIMEOUT_S) as http:
            yield AdminPorts(http, roots, key, {})
        return
    async with _cluster("Start `tokenyard up`, choose a cluster, or give --admin-url") as reached:
        client, credentials = reached
        pods = await _gateway_pods(client, namespace)
        key = key or await _key_of(client, pods[0])
        paths = [_through_api_server(pod) for pod in pods]
        yield AdminPorts(client.http, paths, key, await credentials.headers())


async def ready_gateway(namespace: str | None) -> GatewayPod:
    async with _cluster("Start `tokenyard up`, or choose a cluster") as (client, _):
        pod = (await _gateway_pods(client, namespace))[0]
        key, metadata = _given_key() or await _key_of(client, pod), pod["metadata"]
        return GatewayPod(metadata["namespace"], metadata["name"], admin_port(pod) or 0, key)


@contextlib.asynccontextmanager
async def _cluster(advice: str) -> AsyncIterator[tuple[Client, Credentials]]:
    try:
        credentials = Credentials.from_environment()
        async with contextlib.aclosing(Client(credentials)) as client:
            yield client, credentials
    except (ConfigurationError, ApiError) as error:
        raise AdminError(f"no gateway was found: {error}. {advice}.") from None


def _given_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise AdminError(f"{KEY_VARIABLE} must be one line of ASCII")
    return key


@contextlib.contextmanager
def announced(url: str, key: str) -> Iterator[None]:
    """Let this user's other commands find a running `tokenyard up`."""
    path = state_folder() / "running" / f"{os.getpid()}.json"
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(json.dumps({"url": url, "key": key}))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def on_this_machine() -> dict[str, str] | None:
    """The newest `tokenyard up` that still runs."""
    notes = (state_folder() / "running").glob("*.json")
    for path in sorted(notes, key=_age):
        with contextlib.suppress(OSError, ValueError):
            os.kill(int(path.stem), 0)
            return dict(json.loads(path.read_text()))
    return None


def _age(path: Path) -> float:
    try:
        return -path.stat().st_mtime
    except OSError:
        return 0.0


def _root(typed: str) -> str:
    url = typed.strip().partition("#")[0].rstrip("/").removesuffix("/metrics")
    return url if "://" in url else f"http://{url}"


async def _gateway_pods(client: Client, namespace: str | None) -> list[Object]:
    path = GATEWAY_PODS.path(namespace or "")
    listed = await client.request("GET", path, params=GATEWAY_PODS.selectors())
    pods = [pod for pod in listed["items"] if is_serving(pod) and admin_port(pod)]
    if not pods:
        raise AdminError("the cluster has no ready gateway. `tokenyard preflight` says why.")
    if len(namespaces := {pod["metadata"]["namespace"] for pod in pods}) > 1:
        raise AdminError(
            f"choose an installation with --namespace: {', '.join(sorted(namespaces))}"
        )
    return pods


async def _key_of(client: Client, pod: Object) -> str:
    for container in pod["spec"]["containers"]:
        for variable in container.get("env", ()):
            reference = variable.get("valueFrom", {}).get("secretKeyRef")
            if variable["name"] == KEY_VARIABLE and reference:
                path = _SECRETS.path(pod["metadata"]["namespace"], reference["name"])
                encoded = (await client.request("GET", path))["data"][reference["key"]]
                return base64.b64decode(encoded).decode().strip()
    return ""


def _through_api_server(pod: Object) -> str:
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    return GATEWAY_PODS.path(namespace, f"{name}:{admin_port(pod)}/proxy")
