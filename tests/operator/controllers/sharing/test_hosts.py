"""A host with the real operator, API server, scheduler and supervisor."""

import sys

import msgspec
import pytest
from msgspec import structs

from tests.support import sleeping_engine
from tests.support.host import Host
from tests.support.operator_process import wait_for_reason
from tests.support.release import ROOT_KEY
from tokenyard_core.kube.engine_keys import engine_key
from tokenyard_core.kube.resources import CONFIG_ANNOTATION, HOST_PODS, MODELS, is_terminating
from tokenyard_core.wire.host import HOST_PORT, HostConfig
from tokenyard_operator.cluster.kinds import REPLICA_SETS
from tools.processes import free_port
from tools.waiting import wait_until

ADDRESS = "127.0.18.1"


def endpoints_in(pod):
    text = pod["metadata"]["annotations"][CONFIG_ANNOTATION]
    return msgspec.json.decode(text, type=HostConfig).endpoints


@pytest.mark.usefixtures("operator")
def test_a_host_passes_baseline_takes_models_as_it_runs_and_goes_with_the_last(
    kube, admin, kubelet, tmp_path
):
    def live_pods():
        return [it for it in admin.items(HOST_PODS) if not is_terminating(it)]

    def follow_annotation():
        """As the kubelet would, but with engines that start at once."""
        for each in (it for pod in live_pods() for it in endpoints_in(pod)):
            if each.name not in host.endpoints:
                command = [
                    sys.executable,
                    sleeping_engine.__file__,
                    str(port := free_port()),
                    ADDRESS,
                ]
                light = structs.replace(each, command=command, port=port, user=None, fetch=[])
                host.configure(*host.endpoints.values(), light)

    level = "pod-security.kubernetes.io/enforce=baseline"
    kube.kubectl("label", "namespace", admin.namespace, level)
    kubelet.add_node("node", gpus=1)
    admin.create_pool("l4", accelerator="L4", cachePath="/var/lib/weights")
    admin.create_model("a", gpuSharing={"group": "quiet"})
    (pod,) = wait_until(lambda: [it for it in live_pods() if "nodeName" in it["spec"]], "a host")
    name, key = pod["metadata"]["name"], engine_key(ROOT_KEY, admin.namespace)

    with Host(tmp_path, address=(ADDRESS, HOST_PORT), key=key) as host:
        admin.set_pod_ready(name, address=ADDRESS)
        wait_for_reason(admin, "a", "Ready", follow_annotation)
        admin.create_model("b", gpuSharing={"group": "quiet"})
        assert name in wait_for_reason(admin, "b", "Ready", follow_annotation)["message"]
    (place,) = admin.get(MODELS, "b")["status"]["places"]
    assert (place["pod"], place["pool"], place["state"]) == (name, "l4", "Awake")

    admin.delete(MODELS, "a")
    wait_until(lambda: [it.model for it in endpoints_in(live_pods()[0])] == ["b"], "a to leave")
    assert [it["metadata"]["name"] for it in live_pods()] == [name]
    assert len(admin.items(REPLICA_SETS)) == 1, "b knows too that cachePath was refused"
    admin.delete(HOST_PODS, name)
    (successor,) = wait_until(live_pods, "the pod's successor")
    assert [each.model for each in endpoints_in(successor)] == ["b"]

    admin.delete(MODELS, "b")
    wait_until(lambda: not (admin.items(REPLICA_SETS) or live_pods()), "the host to go")
