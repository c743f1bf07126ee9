"""The operator's plans for Models that share GPUs, in a cluster in memory."""

import contextlib
from datetime import timedelta
from itertools import count

import pytest

from tests.support.planned_cluster import READY, TICK_S, BusyWorld
from tokenyard_core.kube.priority_classes import PriorityClass
from tokenyard_core.kube.resources import HOST_PODS, engine_container
from tokenyard_core.wire.host import EndpointState, HostState
from tokenyard_operator.cluster.kinds import REPLICA_SETS
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.cluster.pods import HostPod

START_S = 10
BROKEN = "--no-such-flag"


class SharingWorld(BusyWorld):
    """Also has hosts, whose engines take time to start. No serving Model may lose its place."""

    def __init__(self, **pool):
        super().__init__()
        self.pool("h100", accelerator="H100", pricePerHour=4, **pool)
        self.objects, self.host_pods, self.started_at, self.may_stop = {}, {}, {}, set()
        self.pod_status, self.classes, self.hardware = READY, [], []
        self.are_supervisors_heard = True
        self._skipped = timedelta()
        self._names, self._available = count(), set()

    def guest(self, name, **spec):
        self.model(name, status=self.status(name), gpuSharing={"group": "quiet"}, **spec)
        self.rates.setdefault(name, [0])

    def status(self, name):
        known = self.cluster.models.items.get(("ns", name))
        return known and known.status

    def engines(self):
        """Each that has started, as its Model, its pod and its name."""
        return {
            (endpoint.model, pod.key[1], endpoint.name)
            for pod in self.cluster.host_pods.values()
            for endpoint in pod.host.endpoints
            if self._state(pod, endpoint).has_served
        }

    def settle(self, seconds=40):
        return self.run(seconds)[-1]

    @contextlib.contextmanager
    def hurrying(self):
        """Each tick then lasts five times as long."""
        self._skipped = timedelta(seconds=4 * TICK_S)
        yield
        self._skipped = timedelta()

    def step(self, **known):
        states = {
            pod.uid: HostState(0, {it.name: self._state(pod, it) for it in pod.host.endpoints})
            for pod in self.cluster.host_pods.values()
            if self.are_supervisors_heard
        }
        known["nodes"] = self.hardware
        guests = self.planned.guests if self.planned else {}
        plans = super().step(
            host_states=states, guests=guests, priority_classes=self.classes, **known
        )
        self._carry_out(self.planned.hosts)
        available = {each[0] for each in self.engines()}
        available |= {pod.model for pod in self.cluster.pods.items.values() if pod.is_ready}
        assert self._available - available <= self.may_stop
        self._available = available
        self.now += self._skipped
        return plans

    def _state(self, pod, endpoint):
        since = self.started_at.setdefault((pod.uid, endpoint.name), self.now)
        if BROKEN in endpoint.command:
            said = f"vllm: error: unrecognized arguments: {BROKEN}"
            return EndpointState("failed", failure="its engine exited with status 2", log_tail=said)
        has_served = pod.is_ready and self.now - since >= timedelta(seconds=START_S)
        return EndpointState("asleep" if has_served else "starting", has_served=has_served)

    def _carry_out(self, changes):
        self.objects |= {each["metadata"]["name"]: each for each in changes.apply}
        for each in changes.apply:
            self.keep(each)
        for resource, (_, name), patch in changes.annotate:
            if resource is HOST_PODS:
                pod = next(it for it in self.host_pods.values() if it["metadata"]["name"] == name)
                pod["metadata"]["annotations"] |= patch["metadata"]["annotations"]
            else:
                marks = patch["spec"]["template"]["metadata"]["annotations"]
                self.objects[name]["spec"]["template"]["metadata"]["annotations"] |= marks
                self.keep(self.objects[name])
        for removal in changes.delete:
            if removal.resource is REPLICA_SETS:
                self.cluster.replica_sets.forget(removal.key)
                del self.objects[removal.key[1]]
        gone = {each.key[1] for each in changes.delete}
        pods = {k: v for k, v in self.host_pods.items() if v["metadata"]["name"] not in gone}
        self.host_pods = {name: pods.get(name) or self._new_pod(name) for name in self.objects}
        read = map(HostPod.read, self.host_pods.values())
        self.cluster.host_pods = {pod.key: pod for pod in read}

    def _new_pod(self, owner):
        template, name = self.objects[owner]["spec"]["template"], f"{owner}-{next(self._names)}"
        metadata = template["metadata"] | {"namespace": "ns", "name": name, "uid": name}
        metadata |= {"annotations": dict(metadata["annotations"])}
        metadata["creationTimestamp"] = self.now.isoformat()
        return template | {"metadata": metadata, "status": self.pod_status}


@pytest.fixture
def world():
    world = SharingWorld()
    for name in "ab":
        world.guest(name)
    world.settle()
    return world


def endpoints_of(world, model):
    pods = world.cluster.host_pods.values()
    return [it for pod in pods for it in pod.host.endpoints if it.model == model]


def pods_in(engines):
    return {pod for _, pod, _ in engines}


def test_quiet_models_get_one_pod_and_say_where_they_live(world):
    plans = world.settle(TICK_S)
    (pod,) = world.cluster.host_pods.values()

    assert not world.cluster.deployments.items
    assert pod.gpus("nvidia.com/gpu") == 1
    for each in plans.values():
        (place,) = each.status["places"]
        assert (each.reason, place["pod"], place["state"]) == ("Ready", pod.key[1], "Asleep")
        assert {"type": "Available", "status": "True"}.items() <= each.status["conditions"][
            1
        ].items()
    a, b = pod.host.endpoints
    assert len({a.port, b.port}) == len({a.user, b.user}) == 2
    for each in (a, b):
        given = dict(zip(each.command, each.command[1:], strict=False))
        assert given["--port"] == str(each.port)
        assert float(given["--gpu-memory-utilization"]) == each.memory_share
        assert 0 < int(given["--kv-cache-memory-bytes"]) < each.memory_share * 80 * 2**30
        assert f"--link={given['serve']}" in each.fetch
        assert each.name in given["serve"]
        assert "--enable-sleep-mode" in each.command
    changes = world.planned.hosts
    assert [*changes.apply, *changes.annotate, *changes.delete] == []


def test_a_model_comes_is_edited_and_goes_and_its_neighbours_notice_nothing(world):
    before = world.engines()

    world.guest("c")
    world.settle()
    (first,) = world.engines() - before
    world.guest("c", engine={"args": ["--seed=1"]})
    assert world.settle(3 * TICK_S)["c"].reason == "Loading"
    assert first in world.engines()
    assert world.settle()["c"].reason == "Ready"
    (second,) = world.engines() - before
    assert second != first
    assert len(pods_in(before | {first, second})) == 1

    world.may_stop = {"c"}
    world.cluster.models.forget(("ns", "c"))
    world.settle()
    assert world.engines() == before
    (owned,) = world.objects.values()
    assert [each["name"] for each in owned["metadata"]["ownerReferences"]] == ["a", "b"]


def test_a_bad_edit_leaves_the_old_engine_serving_and_says_what_is_wrong(world):
    before = world.engines()
    world.guest("a", engine={"args": [BROKEN]})

    plan = world.settle()["a"]

    assert (plan.reason, world.engines()) == ("CrashLoop", before)
    assert f"unrecognized arguments: {BROKEN}" in plan.message
    world.guest("a")
    assert (world.settle()["a"].reason, world.engines()) == ("Ready", before)
    assert len(endpoints_of(world, "a")) == 1


def test_held_models_keep_their_engines_and_their_gpu():
    world = SharingWorld(maxGPUs=1)
    world.guest("a")
    world.settle()
    before = world.engines()

    world.guest("a", kvCache={"name": "c"})
    world.model("own", replicas=1)
    plans = world.settle()

    assert (plans["a"].reason, plans["own"].reason) == ("InvalidSpec", "GPULimit")
    assert world.engines() == before


def test_a_host_counts_against_its_pools_limit():
    world = SharingWorld(maxGPUs=2)
    world.guest("a")
    world.settle()
    world.model("own", replicas=2)

    assert world.settle()["own"].reason == "GPULimit"
    assert len(world.pods("h100")) == 1


def test_a_busy_model_moves_to_replicas_of_its_own_and_back(world):
    neighbour = {each for each in world.engines() if each[0] == "b"}

    world.rates["a"] = [40]
    assert any(world.settle(TICK_S) and world.pods("h100") for _ in range(120))
    # As when a new operator's first question to a supervisor goes unanswered.
    world.are_supervisors_heard = False
    world.settle(TICK_S)
    world.are_supervisors_heard = True
    world.settle(20)
    assert world.pods("h100")
    assert world.engines() == neighbour

    world.rates["a"] = [0]
    with world.hurrying():
        world.settle(200)
    plan = world.settle()["a"]
    assert (plan.reason, len(plan.status["places"]), world.pods("h100")) == ("Ready", 1, [])
    assert neighbour < world.engines()


@pytest.mark.parametrize(
    "edit", [{"engine": {"image": "vllm/vllm-openai:v0.35.1"}}, {"gpuSharing": None, "replicas": 1}]
)
def test_an_edit_that_needs_another_pod_starts_it_first(world, edit):
    neighbour = {each for each in world.engines() if each[0] == "b"}
    spec = {"gpuSharing": {"group": "quiet"}} | edit
    world.model("a", status=world.status("a"), **{k: v for k, v in spec.items() if v})

    assert world.settle()["a"].reason == "Ready"
    assert {each for each in world.engines() if each[1] in pods_in(neighbour)} == neighbour


def test_a_model_with_a_new_secret_gets_a_new_pod_and_the_others_follow(world):
    before = world.engines()
    world.guest("c", sourceSecret="of-c")

    assert {each.reason for each in world.settle().values()} == {"Ready"}
    assert len(pods_in(world.engines())) == 1
    assert pods_in(world.engines()) != pods_in(before)
    (a,), (c,) = endpoints_of(world, "a"), endpoints_of(world, "c")
    assert "of-c" in c.fetch_secret
    assert "of-c" in c.environment_files["HF_TOKEN"]
    assert "of-c" not in str(a)
    (pod,) = world.host_pods.values()
    for container in (engine_container(pod["spec"]), *pod["spec"]["initContainers"]):
        assert "of-c" not in str([container.get("env"), container.get("envFrom")])


def test_with_no_gpu_for_a_new_pod_the_old_one_serves_on_and_the_status_says_what_to_do():
    world = SharingWorld(maxGPUs=1)
    world.guest("a")
    world.settle()
    before = world.engines()
    world.guest("c", sourceSecret="of-c")

    plans = world.settle()

    assert (world.engines(), plans["a"].reason) == (before, "Ready")
    assert f"Pod {min(pods_in(before))} lacks a Secret" in plans["c"].message
    world.may_stop, world.host_pods = {"a"}, {}
    assert {each.reason for each in world.settle(120).values()} == {"Ready"}


def test_a_model_whose_source_is_read_late_finds_its_secrets_mounted():
    world = SharingWorld(maxGPUs=1)
    world.facts["hf://org/slow"] = None
    world.guest("a")
    world.guest("b", source="hf://org/slow", sourceSecret="of-b", engine={"env": [FROM_SECRET]})
    assert world.settle()["b"].reason == "ReadingSource"
    before = world.engines()

    world.facts.clear()

    assert world.settle()["b"].reason == "Ready"
    assert before < world.engines()


def test_a_host_waits_for_a_node_for_as_long_as_it_takes():
    world = SharingWorld()
    why = {"type": "PodScheduled", "reason": "Unschedulable", "message": "Insufficient memory"}
    world.pod_status = {"conditions": [why]}
    world.guest("a")
    world.settle(TICK_S)
    pods = set(world.cluster.host_pods)

    plan = world.settle(90)["a"]

    assert (plan.reason, set(world.cluster.host_pods)) == ("Unschedulable", pods)
    assert "Insufficient memory" in plan.message


def test_a_host_whose_node_dies_is_replaced_without_waiting_for_kubernetes(world):
    (pod,) = world.host_pods.values()
    pod |= {"spec": pod["spec"] | {"nodeName": "dead"}, "status": {"phase": "Running"}}
    world.hardware = [NodeHardware({}, {"nvidia.com/gpu": 1}, "dead", {}, False, True)]
    world.may_stop = {"a", "b"}

    assert {each.reason for each in world.settle().values()} == {"Ready"}
    assert pod not in world.host_pods.values()


def test_when_its_pool_goes_a_host_serves_until_its_successor_does(world):
    world.cluster.pools.forget(("", "h100"))
    world.pool("l40s", accelerator="L40S")

    plans = world.settle()

    assert [it["pool"] for each in plans.values() for it in each.status["places"]] == ["l40s"] * 2


def test_a_higher_priority_takes_a_hosts_gpu():
    world = SharingWorld(maxGPUs=1)
    world.guest("a")
    world.settle()
    world.may_stop, world.classes = {"a"}, [PriorityClass("urgent", 1000)]
    world.model("own", replicas=1, priorityClassName="urgent")

    plans = world.settle()

    assert (plans["own"].reason, plans["a"].reason, world.objects) == ("Ready", "GPULimit", {})
    assert "ns/own" in plans["a"].message


def engine(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "engine", **fields}]}}}


FROM_SECRET = {"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        (engine(command=["sh", "start.sh"]), "command"),
        (engine(livenessProbe=None), "livenessProbe"),
        (engine(securityContext={"capabilities": {"add": ["SYS_PTRACE"]}}), "capabilities"),
        (engine(resources={"limits": {"nvidia.com/gpu": 2}}), "GPU"),
        ({"podTemplate": {"spec": {"securityContext": {"runAsUser": 1000}}}}, "runAsUser"),
        ({"engine": {"env": [{"name": "VLLM_SERVER_DEV_MODE", "value": "1"}]}}, "DEV_MODE"),
        ({"engine": {"args": ["--api-server-count=2"]}}, "--api-server-count"),
        ({"engine": {"args": ["--hf-token=$(KEY)"], "env": [FROM_SECRET]}}, "$(KEY)"),
        ({"engine": {"env": [{"name": "N", "valueFrom": {"fieldRef": {}}}]}}, "variable N"),
        (
            {
                "engine": {
                    "env": [
                        {"name": "N", "valueFrom": {"secretKeyRef": {"name": "s", "key": "../t/k"}}}
                    ]
                }
            },
            "variable N",
        ),
    ],
)
def test_what_cannot_share_a_pod_is_refused_by_name(spec, named):
    world = SharingWorld()
    world.guest("a", **spec)

    plan = world.settle(TICK_S)["a"]

    assert (plan.reason, world.objects) == ("InvalidSpec", {})
    assert named in plan.message


def test_variables_are_expanded_as_a_kubelet_would():
    world = SharingWorld()
    env = [{"name": "PYTHONPATH", "value": "/mine"}, {"name": "A", "value": "$$(A) $(NO) 1"}]
    world.guest("a", engine={"env": env, "args": ["--seed=$(A)"]})
    world.settle(TICK_S)

    (endpoint,) = endpoints_of(world, "a")
    assert endpoint.environment["PYTHONPATH"] == "/tokenyard/python:/mine"
    assert "--seed=$(A) $(NO) 1" in endpoint.command
