"""etcd, kube-apiserver, the controller manager and the scheduler, as plain processes."""

import contextlib
import ssl
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import httpx
import yaml

from tools.cluster.certificates import write_certificates
from tools.cluster.client import ClusterClient
from tools.processes import Process, free_port
from tools.programs import find_program

PROGRAMS = [
    "etcd",
    "helm",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubectl",
    "openssl",
]
SERVICE_NETWORK = "10.96.0.0/16"
API_SERVICE_ADDRESS = "10.96.0.1"
LOOPBACK = "127.0.0.1"


class ControlPlane(ClusterClient):
    """A control plane with RBAC on, and an admin's client of it. It needs no privileges.

    On loopback it expects fake nodes. Pods are scheduled to those, but no kubelet runs them: a test
    writes their status itself, and a deleted pod stays Terminating until it is forced.
    """

    def __init__(self, folder: Path, address: str = LOOPBACK) -> None:
        super().__init__(folder / "admin.kubeconfig")
        for program in PROGRAMS:
            find_program(program)
        self.folder = folder
        self.address = address
        self.port = free_port()
        self.url = f"https://{address}:{self.port}"
        self.ca_file = folder / "ca.crt"
        self._etcd_url = f"http://{LOOPBACK}:{free_port()}"
        self.api_server = self._process("kube-apiserver", self._api_server_flags())
        self._client_flags = [
            f"--kubeconfig={self.kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
        ]
        self._controllers = self._process(
            "kube-controller-manager", [*self._client_flags, *self._controller_flags()]
        )
        self._running = contextlib.ExitStack()

    def __enter__(self) -> Self:
        write_certificates(self.folder, [self.address, API_SERVICE_ADDRESS])
        admin = {
            "client-certificate": str(self.folder / "admin.crt"),
            "client-key": str(self.folder / "admin.key"),
        }
        self._write_kubeconfig(self.kubeconfig, admin, "default")
        with contextlib.ExitStack() as running:
            running.enter_context(self._process("etcd", self._etcd_flags()))
            running.enter_context(self.api_server)
            self._wait_for_api_server()
            running.enter_context(self._process("kube-scheduler", self._client_flags))
            controllers = running.enter_context(self._controllers)
            controllers.wait_until(
                lambda: self.get("serviceaccount", "default"), "the controllers", timeout_s=120
            )
            self._running = running.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    @contextlib.contextmanager
    def api_server_down(self) -> Iterator[None]:
        """Kill the API server for the block. It comes back on the same port with the same data."""
        self.api_server.kill()
        # In a real cluster the controller manager loses its Lease, and restarts. One that ran on
        # would blame the nodes for the silence, and mark every pod as not ready.
        if has_real_nodes := self.address != LOOPBACK:
            self._controllers.kill()
        try:
            yield
        finally:
            self.api_server.start()
            self._wait_for_api_server()
            if has_real_nodes:
                self._controllers.start()

    def service_account_token(self, namespace: str, name: str) -> str:
        return self.kubectl("create", "token", name, f"--namespace={namespace}").strip()

    def service_account_kubeconfig(self, namespace: str, name: str) -> Path:
        """Return a kubeconfig that has the rights of an existing ServiceAccount, and no more."""
        path = self.folder / f"{namespace}.{name}.kubeconfig"
        user = {"token": self.service_account_token(namespace, name)}
        self._write_kubeconfig(path, user, namespace)
        return path

    def add_fake_node(
        self, name: str, *, gpus: int = 8, labels: Mapping[str, str] | None = None
    ) -> None:
        capacity = {"cpu": "256", "memory": "2Ti", "pods": "250", "nvidia.com/gpu": str(gpus)}
        capacity["ephemeral-storage"] = "30Ti"
        self.apply(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {
                    "name": name,
                    "labels": {"kubernetes.io/hostname": name, **(labels or {})},
                },
                "status": {
                    "capacity": capacity,
                    "conditions": [{"type": "Ready", "status": "True"}],
                },
            }
        )

    def _process(self, program: str, flags: Sequence[str]) -> Process:
        log = self.folder / f"{program}.log"
        return Process([find_program(program), *flags], log, cwd=self.folder)

    def _etcd_flags(self) -> list[str]:
        return [
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls=http://{LOOPBACK}:{free_port()}",
        ]

    def _api_server_flags(self) -> list[str]:
        flags = [
            f"--etcd-servers={self._etcd_url}",
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            f"--secure-port={self.port}",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--client-ca-file=ca.crt",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=tokens.key",
            "--service-account-signing-key-file=tokens.key",
            f"--service-cluster-ip-range={SERVICE_NETWORK}",
            "--kubelet-client-certificate=admin.crt",
            "--kubelet-client-key=admin.key",
            "--kubelet-preferred-address-types=InternalIP",
        ]
        if self.address == LOOPBACK:
            # A loopback address is no valid endpoint, and no controller would untaint a fake node.
            flags += [
                "--endpoint-reconciler-type=none",
                "--disable-admission-plugins=TaintNodesByCondition",
            ]
        return flags

    def _controller_flags(self) -> list[str]:
        flags = [
            "--root-ca-file=ca.crt",
            "--service-account-private-key-file=tokens.key",
            f"--flex-volume-plugin-dir={self.folder / 'volume-plugins'}",
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        ]
        if self.address == LOOPBACK:
            # Fake nodes send no heartbeats, and this controller would declare them dead.
            flags.append("--controllers=*,-node-lifecycle-controller")
        return flags

    def _wait_for_api_server(self) -> None:
        trust = ssl.create_default_context(cafile=self.ca_file)
        trust.load_cert_chain(self.folder / "admin.crt", self.folder / "admin.key")
        with httpx.Client(verify=trust, trust_env=False) as http:
            self.api_server.wait_until(
                lambda: http.get(f"{self.url}/readyz").is_success,
                "the API server",
                timeout_s=120,
                ignore=httpx.TransportError,
            )

    def _write_kubeconfig(self, path: Path, user: Mapping[str, str], namespace: str) -> None:
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": dict(user)}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(config))
