"""`tokenyard dashboard` in a cluster, with a script in kubectl's place."""

import asyncio
import sys

import pytest

from tokenyard.admin_ports import AdminError, GatewayPod
from tokenyard.dashboard import port_forward
from tools.waiting import await_until


def write_kubectl(folder, script):
    (folder / "kubectl").write_text(f'#!/bin/sh\necho "$@" >> {folder}/calls\n{script}\n')
    (folder / "kubectl").chmod(0o700)
    return folder / "calls"


@pytest.fixture
def kubectl(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(port_forward, "_PAUSE_S", 0.01)
    return lambda script: write_kubectl(tmp_path, script)


def finding(*names):
    """None stands for a cluster with no ready gateway, as it has from then on."""
    remaining = iter(names)

    async def find():
        if name := next(remaining, None):
            return GatewayPod("ours", name, 9090, "key")
        raise AdminError("no ready gateway")

    return find


async def test_it_moves_to_the_next_gateway_on_the_same_port(kubectl):
    calls, opened, problems = kubectl("echo Forwarding from 127.0.0.1"), [], []
    find = finding("old", None, None, "new")

    task = asyncio.create_task(
        port_forward.keep_forwarding(find, 7, opened.append, problems.append)
    )
    await await_until(lambda: asyncio.sleep(0, len(problems) == 2), "both pods to have gone")
    task.cancel()

    assert [pod.name for pod in opened] == ["old", "new"]
    assert calls.read_text().splitlines() == [
        f"port-forward --address=127.0.0.1 --namespace=ours pod/{name} 7:9090"
        for name in ("old", "new")
    ]


@pytest.mark.parametrize(
    ("script", "advice"), [("echo port is in use >&2", "port is in use"), (None, "on PATH")]
)
async def test_no_address_is_given_for_a_port_that_is_not_ours(kubectl, script, advice):
    opened = []
    if script:
        kubectl(script)

    with pytest.raises(AdminError, match=advice):
        await port_forward.keep_forwarding(finding("pod"), 7, opened.append, print)

    assert not opened


def test_it_finds_a_ready_gateway_and_its_key_in_a_real_cluster(kube, namespace, spawn, tmp_path):
    key = {"secretKeyRef": {"name": "admin", "key": "admin-key"}}
    container = {
        "name": "gateway",
        "image": "none",
        "ports": [{"name": "admin", "containerPort": 91}],
    }
    container["env"] = [{"name": "TOKENYARD_ADMIN_KEY", "valueFrom": key}]
    labels = {"app.kubernetes.io/name": "tokenyard", "app.kubernetes.io/component": "gateway"}
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container]}}
    pods = (pod | {"metadata": {"name": name, "labels": labels}} for name in ("a", "b"))
    kube.apply(*pods, namespace=namespace)
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    kube.patch_status("pod", "b", ready, namespace=namespace)
    kube.kubectl(
        "create", "secret", "generic", "admin", "--from-literal=admin-key=a+/", "-n", namespace
    )
    calls = write_kubectl(tmp_path, "echo Forwarding from 127.0.0.1")
    command = [sys.executable, "-m", "tokenyard", "dashboard", "--port=7", "--namespace", namespace]

    shown = spawn(command, env={"PATH": tmp_path, "KUBECONFIG": kube.kubeconfig})

    shown.wait_until(lambda: "http://127.0.0.1:7/#key=a%2B%2F\n" in shown.output(), "the address")
    assert f"--namespace={namespace} pod/b 7:91" in calls.read_text()
