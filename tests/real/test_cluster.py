"""The main job from end to end, and what only a real kubelet can show."""

import base64
import contextlib
import json
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import redis

from tests.support.billed_traffic import BilledTraffic, settled_pods
from tests.support.installation import (
    RELEASE_NAMESPACE,
    cluster_with_images,
    cpu_vllm_model,
    describe,
    gateway_client,
    install_chart,
    model,
    wait_until_served,
)
from tests.support.programs import required
from tests.support.release import CHART, manifest
from tests.support.scripted_model import write_model
from tests.support.tenants import tenant_manifest
from tokenyard_core.kube.resources import (
    CONFIG_ANNOTATION,
    ENGINE_KEY_SECRET,
    HOST_LABEL,
    MODEL_LABEL,
)
from tokenyard_operator.cluster.kinds import CACHE_LABEL, KEEPER_LABEL
from tools.small_model import hub_cache, snapshot
from tools.waiting import wait_until

OWNED_KINDS = "models,kvcaches,deployments,statefulsets,ds,replicasets,pods,secrets,pdb,netpol"
TOPICS = ["rivers", "mountains", "railways", "libraries"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with required(), cluster_with_images(tmp_path_factory.mktemp("cluster")) as cluster:
        try:
            install_chart(cluster)
        finally:
            print(*describe(cluster), sep="\n")
        yield cluster


@pytest.fixture(autouse=True)
def evidence(cluster):
    yield
    print(*describe(cluster), sep="\n")


@pytest.fixture
def apply_model(cluster):
    """Applies Models, and frees their GPUs afterwards."""
    yield cluster.apply
    delete_models(cluster)


def delete_models(cluster):
    cluster.kubectl("delete", "models,kvcaches", "--all")
    wait_until(lambda: not cluster.items(OWNED_KINDS), "an empty namespace", timeout_s=240)


def wait_for_reason(cluster, name, reason):
    """Return the message that comes with the reason."""

    def message():
        conditions = cluster.get("model", name).get("status", {}).get("conditions", [])
        return next((each["message"] for each in conditions if each["reason"] == reason), None)

    return wait_until(message, f"{name} to report {reason}", timeout_s=300)


def open_chat(client, messages, **options):
    """Return the pod that answers, and the stream."""
    reply = client.chat.completions.with_raw_response.create(
        model="smol",
        messages=messages,
        stream=True,
        stream_options={"include_usage": True},
        **{"temperature": 0, "max_tokens": 12, **options},
    )
    return reply.headers["x-tokenyard-backend"], reply.parse()


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@pytest.fixture(scope="class")
def pods(cluster):
    cluster.apply(
        manifest("GPUPool", "nodes", {"cachePath": "/var/lib/weights"}),
        manifest("KVCache", "shared", {"shardSize": "256Mi"}),
        cpu_vllm_model("smol", replicas=2, kvCache={"name": "shared", "hostMemory": "256Mi"}),
    )
    try:
        wait_until_served(cluster, "smol")
        yield {pod["metadata"]["name"]: pod for pod in cluster.items("pods", selector=MODEL_LABEL)}
    finally:
        print(*describe(cluster), sep="\n")
        delete_models(cluster)
        cluster.kubectl("delete", "gpupools", "--all")


@pytest.fixture
def client(cluster):
    with gateway_client(cluster) as client:
        yield client


@pytest.mark.usefixtures("pods")
class TestTwoVllmPods:
    def test_the_openai_client_streams_an_answer_through_the_service(self, client, pods):
        pod, stream = open_chat(
            client, [{"role": "user", "content": "What is the capital of France?"}]
        )
        chunks = list(stream)

        assert "Paris" in text_of(chunks)
        assert len(chunks) > 3
        assert pod in pods
        assert {each["spec"]["nodeName"] for each in pods.values()} == {"node-1", "node-2"}
        assert [each.id for each in client.models.list()] == ["smol"]

    @pytest.mark.parametrize("topic", TOPICS)
    def test_a_follow_up_reaches_the_same_pod_and_its_cache(self, cluster, client, topic):
        briefing = f"You know all about {topic}, and you answer in one short sentence. " * 12
        turns = [
            {"role": "system", "content": briefing},
            {"role": "user", "content": f"Name one of the world's great {topic}."},
        ]
        first_pod, stream = open_chat(client, turns)
        first = list(stream)
        turns += [
            {"role": "assistant", "content": text_of(first)},
            {"role": "user", "content": "And another?"},
        ]
        # On a new connection, as a real second turn would be: the chart runs two gateways.
        with gateway_client(cluster) as returning:
            second_pod, stream = open_chat(returning, turns)
            usage = list(stream)[-1].usage

        assert second_pod == first_pod
        assert usage.prompt_tokens_details.cached_tokens > first[-1].usage.prompt_tokens / 2

    def test_what_one_pod_computed_the_other_loads_from_the_managed_cache(self, cluster, pods):
        keys = cluster.get("secret", ENGINE_KEY_SECRET)["data"]
        key, password = (base64.b64decode(keys[it]).decode() for it in ("api-key", "kv-password"))
        cluster.kubectl("wait", "--for=condition=Ready", "kvcache/shared")
        (shard,) = (it["status"]["podIP"] for it in cluster.items("pods", selector=CACHE_LABEL))
        body = {
            "model": "smol",
            "prompt": list(range(1000, 1400)),
            "temperature": 0,
            "max_tokens": 8,
        }

        def ask(pod):
            url = f"http://{pod['status']['podIP']}:8000/v1/completions"
            headers = {"Authorization": f"Bearer {key}"}
            reply = httpx.post(url, json=body, headers=headers, trust_env=False, timeout=120).json()
            return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"][
                "cached_tokens"
            ]

        first, second = pods.values()
        with redis.Redis(shard, password=password) as store:
            store.flushall()
            text, cached = ask(first)
            assert not cached
            wait_until(lambda: store.dbsize() >= 3, "the blocks to be saved")
        loaded_text, cached = ask(second)

        assert loaded_text == text
        assert cached >= 128
        with redis.Redis(shard) as stranger, pytest.raises(redis.AuthenticationError):
            stranger.dbsize()

    def test_neither_the_gateway_nor_an_engine_answers_without_its_key(self, client, pods):
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        for pod in pods.values():
            url = f"http://{pod['status']['podIP']}:8000/v1/models"
            assert httpx.get(url, trust_env=False).status_code == 401

    def test_deleting_the_model_lets_a_stream_finish_and_leaves_nothing(self, cluster, client):
        story = [{"role": "user", "content": "Tell a long story."}]
        _, stream = open_chat(client, story, max_tokens=250, extra_body={"ignore_eos": True})
        next(stream)

        cluster.kubectl("delete", "model/smol", "kvcache/shared")

        assert list(stream)[-1].usage.completion_tokens == 250
        wait_until(lambda: not cluster.items(OWNED_KINDS), "an empty namespace", timeout_s=240)
        assert list(client.models.list()) == []


def test_helm_test_passes(cluster):
    assert "Succeeded" in cluster.helm("test", "tokenyard", f"--namespace={RELEASE_NAMESPACE}")


def test_status_tells_why_each_of_these_cannot_start(cluster, apply_model):
    no_gpu = {"nvidia.com/gpu": 0}
    cases = {
        "ImagePullFailed": (
            model("typo", source="/weights", engine={"image": "localhost:1/absent:1"}),
            "localhost:1/absent:1",
        ),
        "Unreachable": (
            cpu_vllm_model("offline", source="hf://no/such", limits=no_gpu),
            "lacks hf://no/such",
        ),
        "OutOfMemory": (
            cpu_vllm_model("hungry", source="/weights", limits=no_gpu | {"memory": "64Mi"}),
            "host memory",
        ),
        "CrashLoop": (
            cpu_vllm_model("crash", source="/weights", args=["--no-such-flag"]),
            "unrecognized arguments: --no-such-flag",
        ),
    }
    apply_model(*(each for each, _ in cases.values()))

    for reason, (each, said) in cases.items():
        assert said in wait_for_reason(cluster, each["metadata"]["name"], reason)
        cluster.kubectl("delete", "model", each["metadata"]["name"])


@pytest.fixture
def priced_pool(cluster):
    cluster.apply(manifest("GPUPool", "l4", {"accelerator": "L4", "pricePerHour": 1, "maxGPUs": 1}))
    yield
    cluster.kubectl("delete", "gpupools", "--all")


@pytest.mark.usefixtures("priced_pool")
def test_a_source_that_is_not_on_the_hub_is_sized_and_answers(cluster, client, apply_model):
    source = f"/hub/{snapshot().relative_to(hub_cache())}"
    apply_model(cpu_vllm_model("smol", source=source, slo={"ttft": "2s", "tpot": "50ms"}))
    wait_until_served(cluster, "smol")

    found = cluster.get("model", "smol")
    [offering] = found["status"]["offerings"]
    assert "parallelism" not in found["spec"]
    assert (offering["name"], offering["contextTokens"]) == ("l4/tp1", 8192)
    weight_bytes = (snapshot() / "model.safetensors").stat().st_size
    assert found["status"]["facts"]["architecture"]["weightBytes"] == weight_bytes
    assert not cluster.items("jobs")
    wait_until(lambda: list(client.models.list()), "the gateway to list it")
    _, stream = open_chat(client, [{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in text_of(stream)


@pytest.mark.usefixtures("priced_pool")
def test_a_wake_copies_the_weights_that_a_keeper_has_on_its_node(cluster, client, apply_model):
    scaling = {"minReplicas": 0, "idleTimeout": "5s"}
    apply_model(cpu_vllm_model("smol", slo={"ttft": "2s"}, scaling=scaling))
    assert "Before it takes a GPU" in wait_for_reason(cluster, "smol", "Downloading")
    wait_for_reason(cluster, "smol", "ScaledToZero")
    wait_until(lambda: not cluster.items("pods", selector=MODEL_LABEL), "no engine", timeout_s=240)
    cluster.kubectl("wait", "--for=condition=Ready", "pods", f"--selector={KEEPER_LABEL}")
    [keeper] = cluster.items("pods", selector=KEEPER_LABEL)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    # A keep-alive sends the headers before there is a pod for them to name.
    stream = client.chat.completions.create(
        model="smol", messages=question, temperature=0, max_tokens=12, stream=True, timeout=600
    )
    [woken] = wait_until(lambda: cluster.items("pods", selector=MODEL_LABEL), "an engine")
    pod = woken["metadata"]["name"]

    assert "Paris" in text_of(stream)
    assert cluster.get("pod", pod)["spec"]["nodeName"] == keeper["spec"]["nodeName"]
    assert "copied from the keeper" in cluster.kubectl("logs", pod, "--container=fetch")

    def whole_start():
        start = cluster.get("model", "smol")["status"].get("lastStart", {})
        return start if start.get("pod") == pod and "compileSeconds" in start else None

    print(start := wait_until(whole_start, "the start's times"))
    parts = ("scheduling", "image", "download", "load", "compile")
    assert sum(start[f"{each}Seconds"] for each in parts) == start["totalSeconds"] > 0


@pytest.fixture
def two_pools(cluster):
    for node, name, price in [("node-1", "l4", 0.70), ("node-2", "a10g", 1.01)]:
        spec = {"accelerator": name, "pricePerHour": price, "maxGPUs": 1}
        spec["nodeSelector"] = {"kubernetes.io/hostname": node}
        cluster.apply(manifest("GPUPool", name, spec))
    yield
    cluster.kubectl("delete", "gpupools", "--all")


@pytest.mark.usefixtures("two_pools")
def test_load_moves_a_model_from_zero_to_two_pools_and_back(cluster, client, apply_model):
    answered_by, enough = [], threading.Event()

    def keep_asking():
        """Any failure raises, since the client does not retry."""
        while not enough.is_set():
            # Some 4,000 uncached tokens keep a simulated L4 busy for most of a second.
            pod, stream = open_chat(client, [{"role": "user", "content": secrets.token_hex(8000)}])
            assert list(stream)[-1].usage.completion_tokens == 12
            answered_by.append(pod)

    def wait_until_asleep():
        wait_for_reason(cluster, "smol", "ScaledToZero")
        wait_until(lambda: not cluster.items("pods"), "the last pod to go", timeout_s=240)

    def pools_that_answered():
        return {pod.split("-")[1] for pod in list(answered_by)}

    scaling = {"minReplicas": 0, "idleTimeout": "5s"}
    apply_model(model("smol", engine={"name": "simulated"}, slo={"ttft": "30s"}, scaling=scaling))
    wait_until_asleep()

    with ThreadPoolExecutor(8) as threads:
        users = [threads.submit(keep_asking) for _ in range(8)]
        try:
            wait_until(
                lambda: len(pools_that_answered()) == 2 or any(user.done() for user in users),
                "answers from both pools",
                timeout_s=300,
            )
        finally:
            enough.set()
    for user in users:
        user.result()
    assert answered_by[0].startswith("smol-l4-")
    assert pools_that_answered() == {"l4", "a10g"}

    wait_until_asleep()
    events = cluster.kubectl("events", "--for=model/smol")
    print(f"{len(answered_by)} requests were answered", events, sep="\n")
    assert all(reason in events for reason in ("Woke", "ScaledUp", "Asleep"))
    assert cluster.get("model", "smol")["metadata"]["generation"] == 1


SCRIPTS = {"ant": "Ants carry leaves.", "bee": "Bees make honey.", "cat": "Cats chase mice."}
SECRETS_WITHIN_REACH = """
import glob, os, re, sys
os.setgroups([]), os.setgid(int(sys.argv[1])), os.setuid(int(sys.argv[1]))
patterns = "/proc/*/environ", "/proc/*/cmdline", "/tokenyard/secrets/*/*/*", "/tokenyard/host/*"
guessed = [f"/tokenyard/secrets/secret/{name}/token" for name in ("ant", "bee", "cat")]
for path in [*guessed, *(path for pattern in patterns for path in glob.glob(pattern))]:
    try:
        print(*re.findall("token-of-[a-z]+", open(path, errors="replace").read()))
    except OSError:
        pass
"""


@contextlib.contextmanager
def operator_down(cluster):
    within = f"--namespace={RELEASE_NAMESPACE}"
    replicas = cluster.get("deployment", "tokenyard-operator", namespace=RELEASE_NAMESPACE)["spec"]
    cluster.kubectl("scale", "deployment/tokenyard-operator", "--replicas=0", within)
    try:
        selector = "app.kubernetes.io/component=operator"
        wait_until(
            lambda: not cluster.items("pods", namespace=RELEASE_NAMESPACE, selector=selector),
            "the operator to stop",
        )
        yield
    finally:
        scale = "scale", "deployment/tokenyard-operator", f"--replicas={replicas['replicas']}"
        cluster.kubectl(*scale, within)


@pytest.fixture
def sharing_models(cluster, tmp_path):
    """No two fit the GPU together. Each has its own weights on a hub, and its own Secret."""
    cluster.apply(manifest("GPUPool", "one", {"maxGPUs": 1}))
    (hub := tmp_path / "hub").mkdir()
    models = []
    for name, script in SCRIPTS.items():
        repository, commit = hub / f"models--{name}--model", "c" * 40
        (repository / "snapshots").mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        write_model(repository / "snapshots" / commit, {"": script})
        cluster.kubectl(
            "create", "secret", "generic", name, f"--from-literal=token=token-of-{name}"
        )
        arguments = "--gpu-memory-utilization=0.51", "--max-model-len=512", "--no-enable-sleep-mode"
        spec = {
            "source": f"hf://{name}/model",
            "sourceSecret": name,
            "gpuSharing": {"group": "zoo"},
        }
        models.append(cpu_vllm_model(name, args=arguments, hub=hub, **spec))
    yield models
    cluster.kubectl("delete", "gpupools", "--all")
    cluster.kubectl("delete", "secrets", *SCRIPTS)


def test_three_models_take_turns_on_one_gpu_with_the_operator_down(cluster, sharing_models, client):
    def answer(name):
        messages = [{"role": "user", "content": "What do you do?"}]
        stream = client.chat.completions.create(model=name, messages=messages, stream=True)
        return text_of(stream)

    def places():
        return [cluster.get("model", name)["status"]["places"] for name in SCRIPTS]

    cluster.apply(*sharing_models)
    try:
        for name in SCRIPTS:
            wait_until_served(cluster, name)
        (pod,) = cluster.items("pods", selector=HOST_LABEL)
        name, metadata = pod["metadata"]["name"], pod["metadata"]
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
        assert not cluster.items("pods", selector=MODEL_LABEL)
        assert sorted(place["state"] for (place,) in places()) == ["Asleep", "Asleep", "Awake"]

        with operator_down(cluster):
            assert [answer(each) for each in [*SCRIPTS] * 2] == [*SCRIPTS.values()] * 2
            with ThreadPoolExecutor(9) as pool:
                assert list(pool.map(answer, [*SCRIPTS] * 3)) == [*SCRIPTS.values()] * 3

            log = cluster.kubectl("logs", name, "--container=engine")
            for each in json.loads(metadata["annotations"][CONFIG_ANNOTATION])["endpoints"]:
                assert log.count(f"{each['name']} is starting") == 1
                assert log.count(f"{each['name']} is waking") >= 2
                probe = "python3", "-c", SECRETS_WITHIN_REACH, each["user"]
                found = cluster.kubectl("exec", name, "--container=engine", "--", *probe)
                assert set(found.split()) == {f"token-of-{each['model']}"}

            cluster.kubectl("delete", "models", *SCRIPTS)
            wait_until(lambda: not cluster.items("pods"), "the host to go", timeout_s=240)
    finally:
        print(*describe(cluster), sep="\n")
        cluster.kubectl("delete", "models", "--all")


def test_a_model_joins_a_running_host_to_take_turns_and_is_edited_there(
    cluster, client, apply_model
):
    def guest(name, *args):
        return model(name, engine={"name": "simulated", "args": args}, gpuSharing={"group": "g"})

    def answering(name):
        reply = client.completions.with_raw_response.create(model=name, prompt="Hi", max_tokens=2)
        return reply.headers["x-tokenyard-backend"]

    apply_model(guest("stays"))
    wait_until_served(cluster, "stays")
    stays = answering("stays")
    pod, _, endpoint = stays.partition("/")

    apply_model(guest("joins"))
    wait_until_served(cluster, "joins")
    first = answering("joins")
    apply_model(guest("joins", "--speed=2"))
    wait_until(lambda: answering("joins") != first, "the edit to serve", timeout_s=120)

    assert answering("joins").startswith(f"{pod}/")
    assert answering("stays") == stays
    assert cluster.kubectl("logs", pod).count(f"{endpoint} is starting") == 1


def test_a_limit_holds_and_usage_outlives_an_upgrade_and_every_pod(cluster, apply_model):
    within = f"--namespace={RELEASE_NAMESPACE}"
    assert not cluster.items("storageclasses")
    limited = tenant_manifest("limited", limits={"requestsPerMinute": 100})
    cluster.apply(limited, tenant_manifest("billed"), namespace=RELEASE_NAMESPACE)
    apply_model(model("billed", engine={"name": "simulated"}, replicas=1))
    wait_until_served(cluster, "billed")
    traffic = BilledTraffic(cluster, "billed", "billed")
    wait_until(lambda: traffic.send(2) == {200: 2}, "both gateways to serve it")

    statuses = BilledTraffic(cluster, "limited", "billed").send(300)
    print(statuses)
    assert 95 <= statuses[200] <= 105
    assert statuses[200] + statuses[429] == 300

    # Redis restarts empty while the gateways are being replaced.
    changes = "--set=gateway.podAnnotations.new=pods,redis.bundled.podAnnotations.new=pods"
    assert traffic.send(10) == {200: 10}
    cluster.helm(
        "upgrade", "tokenyard", CHART, within, "--reset-then-reuse-values", changes, "--wait"
    )
    pods = settled_pods(cluster)
    traffic.wait_until_billed()

    assert len(pods) == 5
    for pod in pods:
        assert traffic.send(4) == {200: 4}
        cluster.kubectl("delete", "pod", pod["metadata"]["name"], within)
        settled_pods(cluster)
    traffic.wait_until_billed()
    cluster.kubectl("delete", "tenants", "--all", within)
