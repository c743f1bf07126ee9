"""Discovery from a real API server, under the gateway's RBAC. No operator runs."""

import asyncio
import subprocess
import sys

import msgspec
import pytest

from tests.support.relay import Relay
from tests.support.release import (
    NAMESPACE,
    ROOT_KEY,
    STRANGER_BYTES,
    Admin,
    installed,
    manifest,
    write_kubeconfig,
)
from tokenyard_core.kube.credentials import TOKEN_MAX_AGE_S, Credentials
from tokenyard_core.kube.engine_keys import engine_key
from tokenyard_core.kube.resources import (
    ADAPTERS,
    CONFIG_ANNOTATION,
    ENGINE_PODS,
    HOST_LABEL,
    HOST_PODS,
    MODEL_LABEL,
    MODELS,
    POOL_LABEL,
    SERVED_NAME_ANNOTATION,
)
from tokenyard_core.specs import Adapter
from tokenyard_core.wire.host import HOST_PORT, Endpoint, HostConfig
from tokenyard_gateway.discovery.kubernetes import KubernetesSource
from tokenyard_gateway.discovery.source import Backend, ServedModel
from tools.waiting import await_until


class Fleets(list):
    """All that a source has published."""

    async def settle_on(self, expected):
        def latest():
            return {model.name: [each.name for each in model.backends] for model in self[-1]}

        await await_until(lambda: self and latest() == expected, f"the fleet {expected}")


@pytest.fixture
def admin(kube, namespace):
    admin = Admin(installed(kube), namespace)
    yield admin
    admin.clean_up()


@pytest.fixture
def relay(kube):
    with Relay(kube.port) as relay:
        yield relay


@pytest.fixture
def token_file(kube, admin, tmp_path):
    path = tmp_path / "token"
    path.write_text(kube.service_account_token(NAMESPACE, "tokenyard-gateway"))
    return path


@pytest.fixture
async def watch(kube, relay, token_file, tmp_path):
    url = f"https://127.0.0.1:{relay.port}"
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", kube, token_file, url)
    tasks = []

    def start(**options):
        source = KubernetesSource(Credentials.from_kubeconfig(str(kubeconfig)), ROOT_KEY, **options)
        fleets = Fleets()
        tasks.append(asyncio.create_task(source.run(lambda models, *_: fleets.append(models))))
        return fleets

    yield start
    for task in tasks:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


def add_pod(admin, name, model="m", served_name=None, **status):
    engine = {
        "name": "engine",
        "image": "engine",
        "ports": [{"name": "http", "containerPort": 8000}],
        "resources": {"limits": {"amd.com/gpu": 2}},
    }
    metadata = {
        "name": name,
        "labels": {MODEL_LABEL: model, POOL_LABEL: "mi300"},
        "annotations": {SERVED_NAME_ANNOTATION: served_name or model},
    }
    admin.create_pod({"metadata": metadata, "spec": {"nodeName": "any", "containers": [engine]}})
    admin.set_pod_ready(name, **status)


@pytest.fixture(autouse=True)
def node(kube, admin):
    kube.add_fake_node("any")  # Pods of a node that does not exist are collected.


async def test_a_model_is_served_with_its_settings_its_pool_and_its_key(admin, watch):
    admin.create_pool("mi300", accelerator="MI300X", resourceName="amd.com/gpu")
    slo = {"ttft": "2s", "tpot": "50ms", "attainment": 0.99}
    admin.create_model(
        "m", servedName="org/chat", slo=slo, routing={"policy": "prefix"}, storedResponses=True
    )
    add_pod(admin, "v4", served_name="org/chat", address="127.0.0.4")
    add_pod(admin, "v6", served_name="org/chat", address="::1")
    fleets = watch()
    await await_until(lambda: fleets, "the first fleet")
    key = engine_key(ROOT_KEY, admin.namespace)
    backends = (
        Backend("v4", "http://127.0.0.4:8000", key, "mi300/tp1"),
        Backend("v6", "http://[::1]:8000", key, "mi300/tp1"),
    )
    settings = "vllm", "prefix", 2, 0.05, 0.99, True
    expected = ServedModel(
        "org/chat", backends, *settings, guards_media=True, adapters_per_batch=16
    )
    assert fleets[0] == [expected]
    assert key != engine_key(ROOT_KEY, "default")


async def test_scaling_settings_and_the_plans_shares_reach_the_gateway(admin, watch):
    scaling = {"policy": "apa", "metric": "vllm:x", "target": 1, "minReplicas": 0}
    admin.create_model("m", scaling=scaling)
    offering = {"name": "l4/tp1", "pool": "l4", "gpus": 1, "replicas": 1, "readyReplicas": 1}
    shape = {"tensor": 1, "pipeline": 1, "data": 1, "expert": False, "nodes": 1}
    offering |= {"parallelism": shape, "shares": [1, 0.25]}
    status = {"offerings": [offering], "longestContext": 9000}
    admin.patch(MODELS, "m/status", {"status": status})
    fleets = watch()
    await await_until(lambda: fleets, "the first fleet")
    (model,) = fleets[0]
    assert (model.may_sleep, model.scaling_metric) == (True, "vllm:x")
    assert (model.shares, model.longest_context_tokens) == ({"l4/tp1": [1, 0.25]}, 9000)


async def test_an_adapters_commit_reaches_the_gateway(admin, watch):
    admin.create_model("m")
    tuned = admin.create(ADAPTERS, manifest("Adapter", "a", {"model": "m", "source": "hf://o/a"}))
    status = Adapter.model_validate(tuned).at_commit("c" * 40).status
    admin.patch(ADAPTERS, "a/status", {"status": status})
    fleets = watch()
    await await_until(lambda: fleets, "the first fleet")
    assert fleets[0][0].adapters[0].ref.commit == "c" * 40


async def test_only_ready_pods_of_the_models_own_namespace_get_traffic(kube, admin, watch, relay):
    fleets = watch()
    await fleets.settle_on({})
    elsewhere = Admin(kube, "default")
    try:
        admin.create_model("m")
        await fleets.settle_on({"m": []})
        admin.patch(MODELS, "m/status", {"status": {"servedName": "m"}})
        elsewhere.create_model("m")
        add_pod(elsewhere, "impostor")
        add_pod(admin, "loading", ready=False)
        add_pod(admin, "renamed", served_name="old-name")
        add_pod(admin, "a")
        await fleets.settle_on({"m": ["a"]})

        before = relay.relayed_bytes
        admin.create_bulky_stranger()
        add_pod(admin, "b")
        await fleets.settle_on({"m": ["a", "b"]})
        assert relay.relayed_bytes - before < STRANGER_BYTES

        admin.delete(ENGINE_PODS, "a", gracePeriodSeconds=600)
        admin.set_pod_ready("b", ready=False)
        await fleets.settle_on({"m": []})
        assert "impostor" not in str(fleets)

        admin.delete(MODELS, "m")
        await fleets.settle_on({"m": ["impostor"]})
    finally:
        elsewhere.clean_up()


async def test_the_last_fleet_stands_through_an_outage_and_then_catches_up(
    admin, watch, relay, caplog
):
    admin.create_model("m")
    add_pod(admin, "before")
    fleets = watch()
    await fleets.settle_on({"m": ["before"]})
    with relay.down():
        admin.delete(ENGINE_PODS, "before")
        add_pod(admin, "during")
        await await_until(lambda: caplog.text.count("Cannot watch pods") >= 2, "two failures")
        assert len(fleets) == 1
    await fleets.settle_on({"m": ["during"]})
    assert len(fleets) == 2


async def test_a_refused_token_is_read_again_and_a_silent_watch_is_replaced(
    admin, watch, relay, token_file, caplog
):
    admin.create_model("m")
    token = token_file.read_text()
    token_file.write_text("expired")
    fleets = watch(watch_timeout_s=1)
    await await_until(lambda: "Unauthorized" in caplog.text, "the refusal")
    token_file.write_text("")
    await await_until(lambda: "anonymous" in caplog.text, "the refusal of no token")
    token_file.write_text(token)
    await await_until(lambda: fleets, "the new token's use", timeout_s=TOKEN_MAX_AGE_S / 2)
    add_pod(admin, "a")
    await fleets.settle_on({"m": ["a"]})

    relay.go_silent()
    add_pod(admin, "b")
    await fleets.settle_on({"m": ["a", "b"]})


def test_a_gateway_in_a_pod_does_not_import_the_official_client():
    check = (
        "import sys, tokenyard_gateway.discovery.kubernetes; assert 'kubernetes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


async def test_each_engine_of_a_host_serves_its_own_model_and_follows_the_live_pod(admin, watch):
    def config(*names):
        endpoints = [
            Endpoint(name=it, model=it, served_name=it, port=port, command=["x"], memory_share=0.4)
            for port, it in enumerate(names, 9000)
        ]
        return {CONFIG_ANNOTATION: msgspec.json.encode(HostConfig(endpoints=endpoints)).decode()}

    admin.create_pool("h100", accelerator="H100", pricePerHour=3.0)
    for name in "ab":
        admin.create_model(name, gpuSharing={"group": "small"})
    labels = {HOST_LABEL: "h100-0", POOL_LABEL: "h100"}
    spec = {"nodeName": "any", "containers": [{"name": "engine", "image": "engine"}]}
    metadata = {"name": "host", "labels": labels, "annotations": config("a", "b")}
    admin.create_pod({"metadata": metadata, "spec": spec})
    fleets = watch()
    try:
        await fleets.settle_on({"a": [], "b": []})
        await await_until(
            lambda: [it.unready_prices for it in fleets[-1]] == [(1.5,), (1.5,)], "its price"
        )
        admin.set_pod_ready("host")
        await fleets.settle_on({"a": ["host/a"], "b": ["host/b"]})
        (backend,) = fleets[-1][1].backends
        assert backend.url.endswith(":9001")
        assert backend.api_key == engine_key(ROOT_KEY, admin.namespace)
        assert backend.hosted.host.url.endswith(f":{HOST_PORT}")
        assert backend.hosted.host.price_per_hour == 3.0

        admin.patch(HOST_PODS, "host", {"metadata": {"annotations": config("a")}})
        await fleets.settle_on({"a": ["host/a"], "b": []})
    finally:
        admin.delete(HOST_PODS, "host", gracePeriodSeconds=0)
