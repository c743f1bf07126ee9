"""The fleet's hosts: what each says of its engines goes to their models' routers and costs."""

import asyncio
from collections.abc import Mapping
from functools import partial

from tokenyard_core.wire.host import EndpointState
from tokenyard_gateway.discovery.source import Host
from tokenyard_gateway.fleet.leases.host_client import HostClient
from tokenyard_gateway.fleet.leases.hosted_engine import HostedEngine
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.transport.client.pool import ConnectionPool


class HostClients:
    """A client for each host that a model's pod is on. The catalogue has one for its life."""

    def __init__(self, connect_timeout_s: float) -> None:
        self._connect_timeout_s = connect_timeout_s
        self._clients: dict[tuple[str, str], tuple[HostClient, asyncio.Task[None]]] = {}
        self._engines: dict[Pod, HostedEngine] = {}

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [task for _, task in self._clients.values()]

    def follow(self, owners: Mapping[Pod, LiveModel]) -> None:
        """Call it with every pod, whenever any has changed."""
        self._clients = {key: it for key, it in self._clients.items() if not it[1].done()}
        for pod in self._engines.keys() - owners.keys():
            self._engines.pop(pod).leave()
        for pod, model in owners.items():
            if (hosted := pod.backend.hosted) is None:
                continue
            if pod not in self._engines:
                client = self._client_of(hosted.host, pod.backend.api_key)
                engine = self._engines[pod] = pod.engine = client.engine(hosted.endpoint)
                engine.join(hosted.memory_share, partial(_take_report, model, pod, engine))
            _redirect_waiting(model)

    def _client_of(self, host: Host, api_key: str | None) -> HostClient:
        if (key := (host.name, host.url)) not in self._clients:
            pool = ConnectionPool(host.url, api_key, self._connect_timeout_s)
            client = HostClient(host.name, pool)
            self._clients[key] = client, asyncio.create_task(client.run())
        return self._clients[key][0]


def _take_report(
    model: LiveModel, pod: Pod, engine: HostedEngine, before: EndpointState | None
) -> None:
    model.router.replicas.report_wake(pod.name, engine.wake_s)
    now = engine.reported
    if now and before and (now.state, now.sleeps) != (before.state, before.sleeps):
        if now.sleeps != before.sleeps and before.state == "awake":
            model.router.replicas.report_cache(pod.name, cleared=True)
        if before.state == "starting" and len(model.pods) == 1:
            model.admission.started()
        # Only a request wakes it, so it must be in routing to get another chance.
        if now.state != "draining":
            model.ejector.readmit(pod)
    _redirect_waiting(model)


def _redirect_waiting(model: LiveModel) -> None:
    """Nobody waits for an engine to start while another can serve, now or after a wake."""

    def is_stalled(pod: Pod) -> bool:
        return pod.engine.is_stalled if pod.engine else pod.backend.hosted is not None

    pods = model.pods.values()
    if any(model.ejector.in_service(pod) and not is_stalled(pod) for pod in pods):
        for pod in pods:
            if pod.engine and pod.engine.is_stalled:
                pod.engine.send_away()
