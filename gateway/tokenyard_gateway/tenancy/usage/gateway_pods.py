"""Finds the other gateways of a release by their pods, which need not be ready."""

import os
import socket

from tokenyard_core.kube.client import ApiError, Client
from tokenyard_core.kube.credentials import Credentials
from tokenyard_core.kube.resources import GATEWAY_PODS, Object, admin_port, is_terminating, pod_url
from tokenyard_gateway.tenancy.usage.peers import Peer
from tokenyard_gateway.tenancy.usage.rows import StoreError


class GatewayPods:
    """A `FindPeers` that lives as long as the gateway."""

    def __init__(self, namespace: str) -> None:
        self._client = Client(Credentials.from_environment())
        self._path = GATEWAY_PODS.path(namespace)

    @classmethod
    def of_this_pod(cls) -> "GatewayPods | None":
        namespace = os.environ.get("TOKENYARD_NAMESPACE")
        return cls(namespace) if namespace and "KUBERNETES_SERVICE_HOST" in os.environ else None

    async def __call__(self) -> list[Peer]:
        try:
            listed = await self._client.request("GET", self._path, params=GATEWAY_PODS.selectors())
        except ApiError as error:
            raise StoreError(f"The other gateways cannot be listed: {error}") from error
        return [_peer(pod) for pod in listed["items"] or () if _is_running_elsewhere(pod)]


def _is_running_elsewhere(pod: Object) -> bool:
    status = pod["status"]
    is_running = status.get("phase") == "Running" and status.get("podIP") and admin_port(pod)
    return bool(is_running) and pod["metadata"]["name"] != socket.gethostname()


def _peer(pod: Object) -> Peer:
    status, containers = pod["status"], pod["spec"]["containers"]
    statuses = status.get("containerStatuses", ())
    restarts = sum(each["restartCount"] for each in statuses if each["name"] == "gateway")
    variables = (variable["name"] for each in containers for variable in each.get("env", ()))
    return Peer(
        process=f"{pod['metadata']['uid']}/{restarts}",
        url=pod_url(status["podIP"], admin_port(pod) or 0),
        has_redis="TOKENYARD_REDIS_URL" in variables,
        is_stopping=is_terminating(pod),
    )
