"""tokenyard as a user installs it: its image built from the Dockerfile, its chart on real nodes."""

import base64
import contextlib
import sys
from pathlib import Path

import openai

from tokenyard_core.engines import ENGINES
from tokenyard_core.kube.resources import condition_of
from tokenyard_core.specs import API_VERSION
from tokenyard_core.specs.kv_cache import DEFAULT_IMAGE as REDIS_IMAGE
from tools.cluster.images import CHECKOUT, ImageBuilder
from tools.cluster.nodes import real_cluster, require_node_support
from tools.cpu_vllm.build import vllm_environment
from tools.cpu_vllm.server import CPU_ARGUMENTS, cpu_variables
from tools.small_model import REPOSITORY, hub_cache
from tools.waiting import wait_until

RELEASE_NAMESPACE = "inference"
IMAGE_REPOSITORY = "localhost/tokenyard"
_HOPELESS = (
    "InvalidSpec",
    "NoPoolFits",
    "ApplyFailed",
    "CrashLoop",
    "Unreachable",
    "AccessDenied",
    "DiskFull",
)


@contextlib.contextmanager
def cluster_with_images(folder, tags=("test",)):
    require_node_support()
    (folder / "images").mkdir()
    builder = ImageBuilder(folder / "images")
    archives = [
        builder.pause(),
        builder.vllm_stand_in(f"docker.io/{ENGINES['vllm'].image}", vllm_environment()),
        builder.redis_stand_in(f"docker.io/library/{REDIS_IMAGE}"),
        *builder.product(*(f"{IMAGE_REPOSITORY}:{tag}" for tag in tags)),
    ]
    with real_cluster(folder, archives) as cluster:
        yield cluster


def install_chart(cluster, *values):
    cluster.helm(
        *("install", "tokenyard", CHECKOUT / "charts/tokenyard"),
        *(f"--namespace={RELEASE_NAMESPACE}", "--create-namespace"),
        f"--set=image.repository={IMAGE_REPOSITORY},image.tag=test,hubLookup=false",
        *(f"--set={value}" for value in values),
        *("--wait", "--timeout=5m"),
    )


def gateway_client(cluster):
    """The official client, for the gateway's Service, with the key that the chart generated."""
    service = cluster.get("service", "tokenyard-gateway", namespace=RELEASE_NAMESPACE)["spec"]
    secret = cluster.get("secret", "tokenyard-api-key", namespace=RELEASE_NAMESPACE)
    return openai.OpenAI(
        base_url=f"http://{service['clusterIP']}:{service['ports'][0]['port']}/v1",
        api_key=base64.b64decode(secret["data"]["api-key"]).decode(),
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def model(name, **spec):
    return {
        "apiVersion": API_VERSION,
        "kind": "Model",
        "metadata": {"name": name},
        "spec": {"source": f"hf://{REPOSITORY}", **spec},
    }


def cpu_vllm_model(name, *, args=(), limits=None, hub=None, **spec):
    """A Model on the default engine and image, with this machine's CPU build mounted into it."""
    folders = [Path("/usr"), vllm_environment()]
    if not Path(sys.base_prefix).is_relative_to("/usr"):
        folders.append(Path(sys.base_prefix))
    volumes = {f"host-{number}": str(folder) for number, folder in enumerate(folders)}
    # The download runs as a user who may not enter this one's home.
    mounts = volumes | {"hub": "/hub"}
    volumes["hub"] = str(hub or hub_cache())
    variables = cpu_variables() | {"HF_HUB_CACHE": "/hub"}
    if spec.get("parallelism", {}).get("nodes", 1) > 1:
        del variables["VLLM_HOST_IP"], variables["GLOO_SOCKET_IFNAME"]
        variables["VLLM_CPU_SIM_MULTI_NUMA"] = "1"  # Or each worker wants a NUMA node of its own.
    container = {
        "name": "engine",
        "resources": {"limits": {"memory": "6Gi", **(limits or {})}},
        "volumeMounts": [
            {"name": volume, "mountPath": path, "readOnly": True} for volume, path in mounts.items()
        ],
    }
    pod = {
        "containers": [container],
        "volumes": [
            {"name": volume, "hostPath": {"path": path}} for volume, path in volumes.items()
        ],
    }
    engine = {
        "args": [*CPU_ARGUMENTS, *args],
        "env": [{"name": variable, "value": value} for variable, value in variables.items()],
    }
    return model(name, engine=engine, podTemplate={"spec": pod}, **spec)


def wait_until_served(cluster, name, timeout_s=600):
    """Until the current spec is: `kubectl wait` may still see an earlier Ready."""

    def is_ready():
        found = cluster.get("model", name)
        ready = condition_of(found, "Ready")
        is_current = ready.get("observedGeneration") == found["metadata"]["generation"]
        assert not (is_current and ready["reason"] in _HOPELESS), ready["message"]
        return is_current and ready["reason"] == "Ready"

    wait_until(is_ready, f"{name} to be ready", timeout_s=timeout_s)


def describe(cluster):
    """What to read when a test on the cluster fails."""
    yield cluster.kubectl("get", "models,pods", "--all-namespaces", "-owide")
    yield cluster.kubectl("get", "events", "--all-namespaces", "--field-selector=type=Warning")
    for log in sorted(cluster.folder.glob("node-*/log/pods/*/*/*.log")):
        yield "\n".join([f"--- {log}", *log.read_text(errors="replace").splitlines()[-30:]])
