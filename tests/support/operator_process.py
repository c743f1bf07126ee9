"""The real operator process, and a stand-in for the kubelet of the nodes that it fills."""

import functools
import http.server
import ssl
import sys
import threading

import httpx

from tests.support.model_hub import TINY, ModelHub
from tests.support.release import IMAGE, NODES, ROOT_KEY
from tokenyard_core.kube.resources import ENGINE_PODS, MODELS, condition_of, is_serving
from tokenyard_operator.cluster.kinds import KEEPER_PODS
from tokenyard_operator.cluster.writer import ALTERED_STATUS
from tools.processes import Process, free_port
from tools.waiting import wait_until


@functools.cache
def _hub_of_tiny_models():
    return ModelHub(default=TINY).__enter__()  # Its thread ends with the process.


class Operator(Process):
    def __init__(self, kubeconfig, log, *options, hub=None):
        self._port = free_port()
        command = [sys.executable, "-m", "tokenyard", "operator", f"--image={IMAGE}:1"]
        env = {"KUBECONFIG": kubeconfig, "TOKENYARD_ENGINE_ROOT_KEY": ROOT_KEY}
        env |= {"HF_ENDPOINT": (hub or _hub_of_tiny_models()).url, "HF_HUB_OFFLINE": 0}
        super().__init__([*command, f"--admin-port={self._port}", *options], log, env=env)

    def __exit__(self, *_):
        if self.running:
            self.stop()  # It hands the Lease over, so the next one need not wait.
        print(self.output()[-6000:])
        assert not [line for line in self.output().splitlines() if ALTERED_STATUS in line]

    def probe(self, path):
        return httpx.get(f"http://127.0.0.1:{self._port}{path}", trust_env=False, timeout=30)

    def wait_for_log(self, text, times=1):
        self.wait_until(lambda: self.output().count(text) >= times, f"{text!r} in the log")


def wait_for_reason(admin, name, reason, meanwhile=lambda: None):
    """The Ready condition, once it describes the current spec and has that reason."""
    seen = [None]

    def has_reason():
        meanwhile()
        model = admin.get(MODELS, name)
        seen[0] = ready = condition_of(model, "Ready")
        is_current = ready.get("observedGeneration") == model["metadata"]["generation"]
        return is_current and ready["reason"] == reason

    try:
        wait_until(has_reason, f"{name} to be {reason}")
    except TimeoutError as error:
        raise TimeoutError(f"{error}; its condition is {seen[0]}") from None
    return seen[0]


class Kubelet(http.server.ThreadingHTTPServer):
    """Serves `log` as every container's log. The test decides when pods start and stop."""

    def __init__(self, kube, admin):
        super().__init__(("127.0.0.1", 0), _LogHandler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(kube.folder / "server.crt", kube.folder / "server.key")
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self._admin = admin
        self.log = ""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add_node(self, name, gpus, labels=None, taints=(), resource="nvidia.com/gpu"):
        status = {
            "capacity": {
                "cpu": "64",
                "memory": "1Ti",
                "ephemeral-storage": "30Ti",
                "pods": "250",
                resource: str(gpus),
            },
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.server_address[1]}},
        }
        metadata = {"name": name, "labels": labels}
        self._admin.create(
            NODES, {"metadata": metadata, "spec": {"taints": taints}, "status": status}
        )

    def run_pods(self):
        """Make scheduled pods ready, and finish terminating ones."""
        for pod in [*self._admin.items(KEEPER_PODS), *self._admin.items(ENGINE_PODS)]:
            if "deletionTimestamp" in pod["metadata"]:
                self._admin.delete(ENGINE_PODS, pod["metadata"]["name"])
            elif "nodeName" in pod["spec"] and not is_serving(pod):
                self._admin.set_pod_ready(pod["metadata"]["name"])


class _LogHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.log.encode())

    def log_message(self, *_):
        pass
