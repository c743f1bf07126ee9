"""Models compete for GPUs while clients stream without retries. Exits 1 if a case ends wrongly.

    python -m tools.isolation python -m benchmarks.crowded_pools [CASE...]

The API server, the scheduler, the operator and the gateway are real. The nodes are not: this plays
their kubelet, and runs a simulated engine for each pod, on a loopback address of its own.
"""

import base64
import contextlib
import ipaddress
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from anyio.from_thread import start_blocking_portal

from tests.support.gateways import GatewayProcess
from tests.support.operator_process import Operator
from tests.support.release import NAMESPACE, ROOT_KEY, Admin, installed
from tokenyard_core.kube import resources
from tokenyard_core.kube.priority_classes import PRIORITY_CLASSES
from tokenyard_core.kube.resources import ENGINE_PODS, GPU_POOLS, MODELS, NODES, condition_of
from tokenyard_lab.bench.client import BenchClient, Target
from tokenyard_lab.drills.load import StreamingLoad
from tokenyard_operator.render.engine_pod import ENGINE_PORT
from tools.cluster.control_plane import ControlPlane
from tools.isolation import require_isolation
from tools.processes import Process
from tools.waiting import wait_until

_NOTICE_S, _NODE_SILENT_S, _SPOT_START_S, _STEADY_S = 30, 50, 60, 600
_AFTERMATH_S, _PATIENCE_S, _POLL_S = 20, 400, 0.5
# An answer then takes 7 to 20 s, which is longer than a pod's preStop.
_ENGINE = {"name": "simulated", "args": ["--speed=0.1"]}
_SLO = {"ttft": "10s", "tpot": "500ms"}


class EngineKubelet:
    """Runs the engine pods of every fake node, for one case. Each member of a group runs alone."""

    def __init__(self, admins, folder):
        self._admins, self._folder = admins, folder
        self._addresses = ipaddress.ip_network("127.1.0.0/16").hosts()
        self._is_ending = threading.Event()
        self._threads = ThreadPoolExecutor(100)
        self.pods = {}
        """Those on a node now, by uid."""
        self.runs = {}
        """One for each pod that was ever on a node."""
        self.start_s = 0
        """The least time that a new pod takes to be ready."""
        self.dead_nodes = set()

    def __enter__(self):
        self._watching = self._threads.submit(self._watch)
        return self

    def __exit__(self, *_):
        self._is_ending.set()
        self._threads.shutdown()
        for run in self._watching, *self.runs.values():
            run.result()

    def _watch(self):
        while not self._is_ending.wait(_POLL_S):
            pods = self._admins[""].items(ENGINE_PODS)
            self.pods = {it["metadata"]["uid"]: it for it in pods if "nodeName" in it["spec"]}
            for uid in self.pods.keys() - self.runs.keys():
                address = str(next(self._addresses))
                self.runs[uid] = self._threads.submit(self._run, self.pods[uid], address)

    def _run(self, pod, address):
        namespace, name = resources.key_of(pod)
        admin, uid = self._admins[namespace], pod["metadata"]["uid"]
        container = resources.engine_container(pod["spec"])
        secret = admin.get(resources.ENGINE_KEYS, resources.ENGINE_KEY_SECRET)
        env = {"TOKENYARD_ENGINE_API_KEY": base64.b64decode(secret["data"]["api-key"]).decode()}
        command = [sys.executable, "-m", "tokenyard", "engine", *container["args"], "--host"]
        ready_at, deleted_at = time.monotonic() + self.start_s, None
        is_ready = is_told = False
        with Process([*command, address], self._folder / f"{name}.log", env=env) as engine:
            while not self._is_ending.wait(_POLL_S) and (pod := self.pods.get(uid)):
                if pod["spec"]["nodeName"] in self.dead_nodes:
                    with engine.frozen():  # A machine that is switched off closes no connection.
                        while uid in self.pods and not self._is_ending.wait(_POLL_S):
                            pass
                elif resources.is_terminating(pod):
                    deleted_at = deleted_at or time.monotonic()
                    waited_s = time.monotonic() - deleted_at
                    if (
                        not engine.running
                        or waited_s > pod["metadata"]["deletionGracePeriodSeconds"]
                    ):
                        engine.kill()
                        admin.delete(ENGINE_PODS, name)
                        return
                    if (
                        not is_told
                        and waited_s > container["lifecycle"]["preStop"]["sleep"]["seconds"]
                    ):
                        engine.child.terminate()
                        is_told = True
                elif not is_ready and time.monotonic() > ready_at and _is_healthy(address):
                    admin.set_pod_ready(name, address=address)
                    is_ready = True
                else:
                    assert engine.running, engine.output()


def _is_healthy(address):
    with contextlib.suppress(httpx.TransportError):
        url = f"http://{address}:{ENGINE_PORT}/health"
        return httpx.get(url, trust_env=False, verify=False).is_success
    return False


class Cluster:
    """What one case acts on. Models are named `namespace/name`."""

    def __init__(self, kube, admins, kubelet, gateway):
        self._kube, self._admins, self._gateway = kube, admins, gateway
        self.admin, self.kubelet = admins[""], kubelet

    def add_pool(self, name, nodes, **spec):
        for number in range(nodes):
            self._kube.add_fake_node(f"{name}-{number}", gpus=8, labels={"pool": name})
        defaults = {"accelerator": "H100", "nodeSelector": {"pool": name}, "maxGPUs": 8 * nodes}
        self.admin.create_pool(name, **defaults | spec)

    def add_model(self, model, gpus=1, **spec):
        namespace, name = model.split("/")
        defaults = {"engine": _ENGINE, "slo": _SLO, "parallelism": {"tensor": gpus}}
        self._admins[namespace].create_model(name, **defaults | spec)

    def delete_model(self, model):
        namespace, name = model.split("/")
        self._admins[namespace].delete(MODELS, name)

    def nodes_of(self, model):
        """One entry for each of its pods."""
        pods = self.kubelet.pods.values()
        return sorted(it["spec"]["nodeName"] for it in pods if _model_of(it) == model)

    def state(self):
        """Each Model's pods, if they all serve, and the reason of its Ready condition."""
        pods = self.kubelet.pods.values()
        serving = Counter(_model_of(it) for it in pods if resources.is_serving(it))
        state = {}
        for model in self.admin.items(MODELS):
            name = "/".join(resources.key_of(model))
            count = serving[name] if serving[name] == len(self.nodes_of(name)) else None
            state[name] = count, condition_of(model, "Ready").get("reason")
        return state

    def settle(self, expected):
        """A bare number of pods stands for that many, and the reason Ready."""
        self.expected = {k: (v, "Ready") if isinstance(v, int) else v for k, v in expected.items()}
        try:
            wait_until(lambda: self.state() == self.expected, expected, timeout_s=_PATIENCE_S)
        except TimeoutError as error:
            raise AssertionError(f"{error}, and the Models are {self.state()}") from None

    @contextlib.contextmanager
    def streaming(self, streams, *, most_stopped):
        """Keeps `streams[model]` answers open during the block, and prints what came of it."""
        before, started = set(self.kubelet.runs), time.monotonic()
        running = set(self.kubelet.pods)
        with start_blocking_portal() as portal, contextlib.ExitStack() as stack:
            loads = []
            for model, count in streams.items():
                target = Target(self._gateway.url, model.split("/")[1], timeout_s=_PATIENCE_S)
                connecting = portal.wrap_async_context_manager(BenchClient.connect(target))
                load = StreamingLoad(stack.enter_context(connecting), count)
                loads.append(stack.enter_context(portal.wrap_async_context_manager(load)))
            wait_until(lambda: all(it.ended for it in loads), "answers", timeout_s=_PATIENCE_S)
            yield
            time.sleep(_AFTERMATH_S)
            state = self.state()
        new = self.kubelet.runs.keys() - before
        stopped = len((running | new) - self.kubelet.pods.keys())
        losses = sum((it.losses for it in loads), Counter())
        self.continued = self._gateway.metric("resumes_total")
        for model, (pods, reason) in state.items():
            print(f"  {model}: {reason}, {pods} pods on {' '.join(self.nodes_of(model))}")
        print(
            f"  {time.monotonic() - started:.0f} s: {sum(it.ended for it in loads)} requests, "
            f"{losses.total()} lost, {self.continued:.0f} continued on another pod, the slowest in "
            f"{max(it.slowest_s for it in loads):.0f} s; {len(new)} pods started, {stopped} stopped"
        )
        assert not losses, losses
        assert state == self.expected, f"expected {self.expected}"
        assert stopped <= most_stopped, f"at most {most_stopped} pods had to stop"


def _model_of(pod):
    return f"{pod['metadata']['namespace']}/{pod['metadata']['labels'][resources.MODEL_LABEL]}"


def priority(cluster):
    """Research holds all six nodes, and production needs half of one."""
    cluster.add_pool("h100", 6)
    cluster.add_model("research/sweep", 8, scaling={"minReplicas": 6})
    cluster.settle({"research/sweep": 6})
    with cluster.streaming({"research/sweep": 12}, most_stopped=1):
        cluster.add_model("prod/coder", 4, priorityClassName="critical")
        cluster.settle({"research/sweep": (5, "GPULimit"), "prod/coder": 1})


def quota(cluster):
    """A higher priority borrows an idle guarantee, gives it back, and borrows it again."""
    cluster.add_pool("h100", 2, quotas=[{"namespace": "research", "guaranteedGPUs": 8}])
    cluster.add_model("prod/borrower", 4, replicas=4, priorityClassName="critical")
    cluster.settle({"prod/borrower": 4})
    with cluster.streaming({"prod/borrower": 8}, most_stopped=2):
        cluster.add_model("research/owner", 4, replicas=3)
        cluster.settle({"prod/borrower": (2, "GPULimit"), "research/owner": (2, "GPULimit")})
    with cluster.streaming({"prod/borrower": 8}, most_stopped=2):
        cluster.delete_model("research/owner")
        cluster.settle({"prod/borrower": 4})


def packing(cluster):
    """Six Models of one GPU leave whole nodes to one of eight."""
    cluster.add_pool("h100", 6)
    engine = {"name": "engine", "resources": {"requests": {"cpu": 4, "memory": "2Gi"}}}
    small = {f"prod/small-{number}": 1 for number in range(6)}
    for model in small:
        cluster.add_model(model, podTemplate={"spec": {"containers": [engine]}})
    cluster.settle(small)
    with cluster.streaming(small, most_stopped=0):
        cluster.add_model("prod/big", 8)
        cluster.settle(small | {"prod/big": 1})
    assert len({node for model in small for node in cluster.nodes_of(model)}) == 1


def freeing(cluster):
    """Every node has a small replica, and a Model needs a whole one."""
    cluster.add_pool("h100", 3)
    cluster.add_model("prod/small", replicas=3)
    cluster.settle({"prod/small": 3})
    assert len(set(cluster.nodes_of("prod/small"))) == 3
    with cluster.streaming({"prod/small": 9}, most_stopped=1):
        cluster.add_model("prod/big", 8)
        cluster.settle({"prod/small": 3, "prod/big": 1})


def pool_edit(cluster):
    """A new toleration reaches four Models of one replica. The one spare node fits no group."""
    cluster.add_pool("h100", 6)
    single = {"prod/a": 1, "prod/b": 1, "prod/d": 1}
    for model in single:
        cluster.add_model(model, 8)
    group = {"tensor": 8, "pipeline": 2, "nodes": 2, "backend": "native"}
    cluster.add_model("prod/c", parallelism=group)
    cluster.settle(single | {"prod/c": 2})
    old = set(cluster.kubelet.pods)
    with cluster.streaming(dict.fromkeys([*single, "prod/c"], 2), most_stopped=3):
        tolerations = [{"key": "maintenance", "operator": "Exists"}]
        cluster.admin.patch(GPU_POOLS, "h100", {"spec": {"tolerations": tolerations}})
        wait_until(
            lambda: len(old - cluster.kubelet.pods.keys()) >= 3, "roll-outs", timeout_s=_PATIENCE_S
        )
        cluster.settle(single | {"prod/c": (2, "RolloutBlocked")})


def spot(cluster):
    """Every spot node goes silent 30 s after its notice, before any replacement is ready."""
    cluster.add_pool("h100", 1, pricePerHour=3)
    cluster.add_pool("spot", 2, pricePerHour=1, spot=True)
    cluster.add_model("prod/chat", replicas=8)
    cluster.settle({"prod/chat": 8})
    nodes = ["spot-0", "spot-1"]
    assert cluster.nodes_of("prod/chat") == ["h100-0"] * 6 + nodes
    cluster.kubelet.start_s = _SPOT_START_S
    with cluster.streaming({"prod/chat": 16}, most_stopped=2):
        taint = {"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"}
        for node in nodes:
            cluster.admin.patch(NODES, node, {"spec": {"taints": [taint]}})
        time.sleep(_NOTICE_S)
        cluster.kubelet.dead_nodes.update(nodes)
        time.sleep(_NODE_SILENT_S)  # Kubernetes takes as long to miss a node's heartbeats.
        for node in nodes:
            cluster.admin.delete(NODES, node)
        cluster.settle({"prod/chat": 8})
    assert cluster.nodes_of("prod/chat") == ["h100-0"] * 8
    assert cluster.continued, "no stream was open on a spot node, so this shows nothing"


def steady(cluster):
    """Three autoscaled Models fill the pool, and the lowest priority wants more."""
    cluster.add_pool("h100", 2, pricePerHour=3, quotas=[{"namespace": "prod", "guaranteedGPUs": 8}])
    cluster.add_model("prod/coder", 4, priorityClassName="critical")
    cluster.add_model("prod/chat", 2, scaling={"minReplicas": 2})
    cluster.settle({"prod/coder": 1, "prod/chat": 2})
    cluster.add_model("research/sweep", 4, scaling={"minReplicas": 3})
    cluster.settle({"prod/coder": 1, "prod/chat": 2, "research/sweep": (2, "GPULimit")})
    with cluster.streaming({"prod/coder": 2, "prod/chat": 3, "research/sweep": 3}, most_stopped=0):
        time.sleep(_STEADY_S)


@contextlib.contextmanager
def _cluster(folder):
    with contextlib.ExitStack() as stack:
        kube = installed(stack.enter_context(ControlPlane(folder)))
        admins = {name: Admin(kube, name) for name in ("", "prod", "research", NAMESPACE)}
        for name in ("prod", "research"):
            kube.kubectl("create", "namespace", name)
        admins[""].create(PRIORITY_CLASSES, {"metadata": {"name": "critical"}, "value": 1000})
        account = kube.service_account_kubeconfig(NAMESPACE, "tokenyard-gateway")
        env = {"KUBECONFIG": account, "TOKENYARD_ENGINE_ROOT_KEY": ROOT_KEY, "HF_HUB_OFFLINE": 1}
        gateway = GatewayProcess(folder, [], "--kubernetes", "--allow-anonymous", env=env)
        _announce(admins[NAMESPACE], stack.enter_context(gateway))
        account = kube.service_account_kubeconfig(NAMESPACE, "tokenyard-operator")
        operator = Operator(account, folder / "operator.log")
        stack.callback(operator.kill)
        operator.start()
        operator.wait_for_log("Leading")
        yield Cluster(kube, admins, stack.enter_context(EngineKubelet(admins, folder)), gateway)


def _announce(admin, gateway):
    """The pod by which the operator finds the gateway, and so learns the load."""
    labels = dict(it.split("=") for it in resources.GATEWAY_PODS.label_selector.split(","))
    port = {"name": "admin", "containerPort": httpx.URL(gateway.admin_url).port}
    containers = [{"name": "gateway", "image": "gateway", "ports": [port]}]
    spec = {"schedulerName": "none", "containers": containers}
    admin.create_pod({"metadata": {"name": "gateway", "labels": labels}, "spec": spec})
    admin.set_pod_ready("gateway", address="127.0.0.1")


CASES = {
    case.__name__.replace("_", "-"): case
    for case in (priority, quota, packing, freeing, pool_edit, spot, steady)
}


def main(names) -> int:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"error: no case is named {min(unknown)}. There are: {', '.join(CASES)}")
    require_isolation()
    failed = False
    for name in names or CASES:
        print(f"{name}: {CASES[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder, _cluster(Path(folder)) as cluster:
            try:
                CASES[name](cluster)
            except (AssertionError, TimeoutError) as error:
                failed = True
                print(f"  FAILED: {error!r}", (Path(folder) / "operator.log").read_text()[-4000:])
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
