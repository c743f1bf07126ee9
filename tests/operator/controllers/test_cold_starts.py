"""Keepers, the wait for them, and where a start's time went."""

from dataclasses import replace
from datetime import timedelta
from random import Random

import pytest

from tests.support.model_configs import LLAMA_8B, facts_of
from tests.support.model_hub import ModelHub
from tests.support.operator_process import Operator, wait_for_reason
from tests.support.planned_cluster import START, World
from tests.support.release import NAMESPACE, installed
from tokenyard_core.kube.resources import ENGINE_DEPLOYMENTS, ENGINE_PODS
from tokenyard_operator.cluster.kinds import KEEPER_PODS
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.controllers.cold_starts.keepers import NO_SIGN_S
from tools.waiting import wait_until

GPU, GIB = "nvidia.com/gpu", 2**30
SLEEPS = {"slo": {"ttft": "2s"}, "scaling": {"minReplicas": 0}}
READY = {"conditions": [{"type": "Ready", "status": "True"}]}
DOWNLOADING = {"containerStatuses": [{"name": "fetch", "state": {"running": {}}}]}


def node(name, disk_gib=500, taints=()):
    room = {GPU: "8", "cpu": "64", "memory": "1Ti", "ephemeral-storage": f"{disk_gib}Gi"}
    status = READY | {"capacity": room, "allocatable": room}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": f"host-{name}"}}
    return NodeHardware.read({"metadata": metadata, "spec": {"taints": taints}, "status": status})


class Nodes(World):
    """Has nodes, and keepers' pods with the status that the test gives."""

    def __init__(self, *nodes):
        super().__init__()
        self.nodes, self.keeper_status = nodes or [node("a")], None
        self.usual_facts = replace(facts_of(LLAMA_8B), commit="c" * 40, download_bytes=15 * GIB)
        self.pool("p", accelerator="H100")

    @property
    def keepers(self):
        return {it.model: it.node for it in self.cluster.daemon_sets.items.values()}

    def tick(self, seconds=1, **known):
        self.now += timedelta(seconds=seconds)
        metadata = {"namespace": "ns", "creationTimestamp": START.isoformat()}
        pods = [
            Pod.read(
                {"metadata": metadata | {"name": f"{name}-x"}, "status": self.keeper_status}
                | {"spec": {"containers": []}}
            )
            for _, name in self.cluster.daemon_sets.items
            if self.keeper_status
        ]
        return self.step_and_report(nodes=self.nodes, keeper_pods=pods, **known)


def test_a_new_model_takes_no_gpu_until_its_keeper_is_ready_and_a_fixed_one_then_drops_it():
    world = Nodes()
    world.model("m", replicas=1)
    world.keeper_status = DOWNLOADING
    for _ in range(3):
        held = world.tick(600)["m"]
        assert (held.reason, held.applied(), world.keepers) == ("Downloading", [], {"m": "a"})

    world.keeper_status = READY
    [deployment] = world.tick()["m"].applied()
    world.tick()
    assert world.keepers == {"m": "a"}
    world.start_pod(deployment, "m-1")
    assert (world.tick()["m"].reason, world.keepers) == ("Ready", {})
    assert (world.tick()["m"].reason, world.keepers) == ("Ready", {})


def test_a_model_that_shares_gets_no_host_until_its_keeper_has_the_weights_to_copy():
    world = Nodes()
    world.model("m", gpuSharing={"group": "quiet"})
    world.keeper_status = DOWNLOADING
    for _ in range(2):
        assert (world.tick(60)["m"].reason, list(world.planned.hosts.apply)) == ("Downloading", [])

    world.keeper_status = READY
    world.tick()
    [host] = (it for it in world.planned.hosts.apply if it["kind"] == "ReplicaSet")
    template = host["spec"]["template"]
    assert "--peer=" in str(template["metadata"]["annotations"])
    assert "TOKENYARD_PEER_TOKEN" in str(template["spec"]["initContainers"])
    assert "TOKENYARD_PEER_TOKEN" not in str(template["spec"]["containers"])
    world.tick()
    assert world.keepers == {"m": "a"}


@pytest.mark.parametrize(
    "container",
    [
        None,
        {"name": "fetch", "state": {"terminated": {"exitCode": 1}}},
        {"name": "fetch", "state": {"running": {}}, "restartCount": 1},
        {"name": "image", "state": {"waiting": {"reason": "ErrImagePull"}}},
    ],
)
def test_a_keeper_that_fails_or_never_shows_holds_no_model(container):
    world = Nodes()
    world.model("m", replicas=1)
    assert not world.tick()["m"].applied()
    world.keeper_status = container and {"containerStatuses": [container]}
    assert world.tick(1 if container else NO_SIGN_S)["m"].applied()

    world.keeper_status = DOWNLOADING  # Its next try.
    assert world.tick()["m"].reason != "Downloading"


def test_a_sleeping_model_keeps_its_node_unless_it_opts_out():
    world = Nodes(node("a"), node("b"))
    world.keeper_status = READY
    world.model("m", **SLEEPS)
    world.model("off", storage={"keep": False}, **SLEEPS)
    world.tick()
    world.tick()
    for _ in range(3):
        world.tick(3600)
        assert (world.keepers, world.planned.keepers.apply) == ({"m": "a"}, [])

    world.nodes = [node("b")]
    world.tick()
    assert world.keepers == {"m": "b"}


@pytest.mark.parametrize("seed", range(3))
def test_keepers_take_at_most_half_of_a_disk_and_then_stay_put(seed):
    random = Random(seed)
    disks = {name: random.choice([10, 40, 80, 120]) for name in "abc"}
    world = Nodes(*(node(*each) for each in disks.items()))
    for number in range(8):
        world.model(f"m{number}", **SLEEPS)
    world.tick()
    placed = world.keepers

    assert len(placed) == min(8, sum(gib // 2 // 17 for gib in disks.values()))
    assert all(17 * list(placed.values()).count(name) <= gib / 2 for name, gib in disks.items())
    world.tick(NO_SIGN_S)
    assert world.keepers == placed


def test_a_keeper_gives_way_to_an_engine_that_needs_its_disk():
    world = Nodes()
    world.keeper_status = READY
    world.model("idle", **SLEEPS)
    world.model("busy", replicas=1, storage={"keep": False})
    [deployment] = world.tick()["busy"].applied()
    assert world.keepers == {"idle": "a"}

    refusal = {"type": "PodScheduled", "reason": "Unschedulable"}
    refusal["message"] = "1 Insufficient ephemeral-storage"
    world.start_pod(deployment, "busy-1", {"conditions": [refusal]})
    world.tick()
    assert world.keepers == {}


def test_a_serving_model_goes_on_scaling_while_its_new_weights_download():
    world = Nodes()
    world.keeper_status = READY
    world.model("m", replicas=1)
    world.tick()
    [deployment] = world.tick()["m"].applied()
    world.start_pod(deployment, "m-1")
    raw = world.tick()["m"].writes.subject.raw
    status = world.cluster.models.items["ns", "m"].status

    world.keeper_status = DOWNLOADING
    edited = raw | {"spec": {"source": "hf://org/next", "replicas": 3}, "status": status}
    world.put(world.cluster.models, edited, generation=2)
    for _ in range(3):
        waiting = world.tick(600)["m"]
        assert (waiting.reason, waiting.applied()) == ("Downloading", [])
        assert list(waiting.writes.shrink.values()) == [3]

    world.keeper_status = READY
    [deployment] = world.tick()["m"].applied()
    assert "hf://org/next" in str(deployment)


def test_a_keeper_stays_until_the_prefill_pods_have_started_too():
    world = Nodes()
    world.keeper_status = READY
    world.model("m", replicas=1, disaggregation={"prefill": {"replicas": 1}})
    world.tick()
    deployments = world.tick()["m"].applied()
    for number, deployment in enumerate(deployments):
        world.tick()
        assert world.keepers == {"m": "a"}
        world.start_pod(deployment, f"m-{number}")
        world.tick()
    world.tick()
    assert (len(deployments), world.keepers) == (2, {})


@pytest.mark.parametrize(
    ("requested", "stays"),
    [
        (f"requests.{GPU}=1", True),
        (f"limits.cpu=8,requests.{GPU}=1", True),
        ("limits.cpu=8,requests.memory=9Gi", False),
        ("pods=1", False),
    ],
)
def test_keepers_give_way_only_to_a_quota_that_they_take_from(requested, stays):
    world = Nodes()
    world.keeper_status = READY
    world.model("idle", **SLEEPS)
    world.model("busy", replicas=1, storage={"keep": False})
    [deployment] = world.tick()["busy"].applied()
    message = f'pods "x" is forbidden: exceeded quota: q, requested: {requested}, used: {requested}'
    failure = {"type": "ReplicaFailure", "status": "True", "message": message}
    world.keep(deployment | {"status": {"conditions": [failure]}})
    world.tick()
    assert bool(world.keepers) == stays


@pytest.mark.parametrize(
    ("taint", "chosen"),
    [
        ({"key": "team", "value": "ads", "effect": "NoSchedule"}, "b"),
        ({"key": GPU, "effect": "NoExecute"}, "b"),
        ({"key": "team", "value": "search", "effect": "NoExecute"}, "a"),
        ({"key": "team", "value": "ads", "effect": "PreferNoSchedule"}, "a"),
        ({"key": GPU, "value": "present", "effect": "NoSchedule"}, "a"),
    ],
)
def test_a_keeper_goes_only_where_its_pod_is_let_in(taint, chosen):
    world = Nodes(node("a", taints=[taint]), node("b"))
    world.pool("p", accelerator="H100", tolerations=[{"key": "team", "value": "search"}])
    world.model("m", **SLEEPS)
    world.tick()
    assert world.keepers == {"m": chosen}


def test_a_keeper_leaves_a_tainted_node_only_once_its_pod_is_gone():
    world = Nodes(node("a"), node("b"))
    world.keeper_status = READY
    world.model("m", **SLEEPS)
    world.tick()
    world.nodes = [node("a", taints=[{"key": "repair", "effect": "NoSchedule"}]), node("b")]
    world.tick()
    assert world.keepers == {"m": "a"}

    world.keeper_status = None
    world.tick()
    assert world.keepers == {"m": "b"}


def test_a_keeper_fits_what_its_model_fits_and_sways_no_node_autoscaler():
    limits, user = {"cpu": "1", "memory": "1Gi"}, 1000840000
    pod = {
        "containers": [{"name": "engine", "securityContext": {"runAsUser": user}}],
        "initContainers": [{"name": "fetch", "resources": {"limits": limits}}],
    }
    marks = {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}
    world = Nodes()
    world.model("m", podTemplate={"metadata": marks, "spec": pod}, **SLEEPS)
    world.tick()

    template = world.planned.keepers.apply[-1]["spec"]["template"]
    fetch, image = template["spec"]["containers"]
    assert (fetch["resources"]["limits"], image["securityContext"]["runAsUser"]) == (limits, user)
    assert template["spec"]["nodeSelector"] == {"kubernetes.io/hostname": "host-a"}
    assert "karpenter" not in str(template["metadata"])


def test_status_says_where_a_starts_time_went():
    def at(seconds):
        return (START + timedelta(seconds=seconds)).isoformat()

    world = Nodes()
    world.model("m", replicas=1, storage={"keep": False})
    [deployment] = world.tick(0)["m"].applied()
    deployment["spec"]["template"]["spec"]["nodeName"] = "a"
    fetched = {"terminated": {"startedAt": at(10), "finishedAt": at(70), "exitCode": 0}}
    status = {
        "conditions": [
            {"type": "PodScheduled", "status": "True", "lastTransitionTime": at(7)},
            {"type": "Ready", "status": "True", "lastTransitionTime": at(200)},
        ],
        "initContainerStatuses": [{"name": "fetch", "ready": True, "state": fetched}],
        "containerStatuses": [
            {"name": "engine", "ready": True, "state": {"running": {"startedAt": at(100)}}}
        ],
    }
    world.start_pod(deployment, "m-1", status)
    world.tick(201)
    [query] = world.planned.logs
    log = "(EngineCore pid=9) INFO 01-02 03:04:05 [core.py:446] init engine (profile, create kv "
    log += "cache, warmup model) took 41.20 s (compilation: 30.00 s)"
    world.tick(logs={query: query.read(log)})

    parts = {"scheduling": 7, "image": 33, "download": 60, "load": 59, "compile": 41, "total": 200}
    start = world.tick(3600)["m"].status["lastStart"]
    assert {name: start[f"{name}Seconds"] for name in parts} == parts
    assert not world.planned.logs


def test_under_baseline_the_scheduler_puts_a_replica_beside_its_keeper(
    kube, admin, kubelet, tmp_path
):
    kube.kubectl("label", "ns", admin.namespace, "pod-security.kubernetes.io/enforce=baseline")
    for number in range(4):
        kubelet.add_node(name := f"node-{number}", 8, {"kubernetes.io/hostname": name})
    admin.create_pool("p", accelerator="H100")
    kubeconfig = installed(kube).service_account_kubeconfig(NAMESPACE, "tokenyard-operator")

    def scheduled(kind):
        return [pod for pod in admin.items(kind) if "nodeName" in pod["spec"]]

    with ModelHub(default=LLAMA_8B) as hub, Operator(kubeconfig, tmp_path / "log", hub=hub):
        admin.create_model("m", source="hf://org/m", replicas=2)
        [keeper] = wait_until(lambda: scheduled(KEEPER_PODS), "a keeper")
        wait_for_reason(admin, "m", "Downloading")
        assert not admin.items(ENGINE_DEPLOYMENTS)
        assert GPU not in str([each["resources"] for each in keeper["spec"]["containers"]])

        admin.set_pod_ready(keeper["metadata"]["name"])
        wait_until(lambda: len(scheduled(ENGINE_PODS)) == 2, "both replicas")

    nodes = [pod["spec"]["nodeName"] for pod in scheduled(ENGINE_PODS)]
    assert nodes.count(keeper["spec"]["nodeName"]) == 1
