"""The chart, installed once on the shared control plane, and a quick client for what it runs."""

import functools
import re
import secrets
import ssl
from pathlib import Path

import httpx
import yaml

from tokenyard_core.kube.name_records import name_records_in
from tokenyard_core.kube.resources import (
    ADAPTERS,
    ENGINE_DEPLOYMENTS,
    ENGINE_PODS,
    GPU_POOLS,
    KV_CACHES,
    MODEL_ROUTES,
    MODELS,
    NODES,
    TENANTS,
    Resource,
)
from tokenyard_operator.cluster.kinds import DAEMON_SETS, KEEPER_PODS, STATEFUL_SETS
from tools.waiting import wait_until

CHART = Path(__file__).parents[2] / "charts" / "tokenyard"
NAMESPACE = "tokenyard-system"
IMAGE = "registry.example/tokenyard"
ROOT_KEY = "a root key that is long enough to be accepted"
STRANGER_BYTES = 100_000
KEEPERS = DAEMON_SETS, KEEPER_PODS
OUR_KINDS = (ADAPTERS, MODEL_ROUTES, TENANTS, MODELS, KV_CACHES, GPU_POOLS)


def helm_install(kube, chart=CHART):
    """No kubelet would run its pods, so tests start the processes, under its ServiceAccounts."""
    values = f"image.repository={IMAGE},operator.replicas=0,gateway.replicas=0"
    values += ",redis.bundled.nodeSelector.no-node=has-this"
    where = [f"--namespace={NAMESPACE}", "--create-namespace"]
    notes = kube.helm("upgrade", "--install", "tokenyard", chart, *where, "--set", values)
    crds = [f"crd/{kind.plural}.{kind.group}" for kind in OUR_KINDS]
    kube.kubectl("wait", "--for=condition=Established", *crds)
    return notes


@functools.cache
def installed(kube):
    helm_install(kube)
    return kube


def write_kubeconfig(path, kube, token_file, url=None):
    """As in a pod, the token is in a file of its own, where it can be rotated."""
    cluster = {"server": url or kube.url, "certificate-authority": str(kube.ca_file)}
    context = {"cluster": "it", "user": "it", "namespace": NAMESPACE}
    config = {
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": {"tokenFile": str(token_file)}}],
        "contexts": [{"name": "it", "context": context}],
        "current-context": "it",
    }
    path.write_text(yaml.safe_dump(config))
    return path


class Admin:
    """Acts in one namespace. Plain HTTP, because polling with kubectl is slow."""

    def __init__(self, kube, namespace):
        self.namespace = namespace
        tls = ssl.create_default_context(cafile=kube.ca_file)
        tls.load_cert_chain(kube.folder / "admin.crt", kube.folder / "admin.key")
        self.http = httpx.Client(base_url=kube.url, verify=tls, trust_env=False, timeout=60)

    def get(self, kind, name):
        response = self.http.get(self._path(kind, name))
        return None if response.status_code == 404 else _checked(response)

    def items(self, kind):
        return _checked(self.http.get(self._path(kind), params=kind.selectors()))["items"]

    def create(self, kind, obj):
        return _checked(self.http.post(self._path(kind), json=obj))

    def patch(self, kind, name, changes, content_type="merge-patch"):
        headers = {"Content-Type": f"application/{content_type}+json"}
        return _checked(self.http.patch(self._path(kind, name), json=changes, headers=headers))

    def delete(self, kind, name="", **options):
        """Without a name, all of them."""
        options = {"gracePeriodSeconds": 0} | options
        response = self.http.request("DELETE", self._path(kind, name), json=options)
        assert response.is_success or response.status_code == 404, response.text

    def create_model(self, name, **spec):
        return self.create(MODELS, manifest("Model", name, {"source": "hf://org/model"} | spec))

    def create_pool(self, name, **spec):
        return self.create(GPU_POOLS, manifest("GPUPool", name, spec))

    def set_pod_ready(self, name, ready=True, address="127.0.0.9"):
        status = {
            "phase": "Running",
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        self.patch(ENGINE_PODS, f"{name}/status", {"status": status}, "strategic-merge-patch")

    def create_bulky_stranger(self):
        """A pod that is not ours, of `STRANGER_BYTES` even when compressed."""
        metadata = {"name": "stranger", "annotations": {"a": secrets.token_hex(STRANGER_BYTES)}}
        spec = {"containers": [{"name": "app", "image": "app"}]}
        self.create_pod({"metadata": metadata, "spec": spec})

    def create_pod(self, pod):
        accounts = Resource("", "v1", "serviceaccounts")
        wait_until(lambda: self.get(accounts, "default"), "the namespace's ServiceAccount")
        return self.create(ENGINE_PODS, pod)

    def requests(self, **labels):
        """How many the API server has answered, counted by patterns for its metrics' labels."""
        total = 0
        for line in self.http.get("/metrics").text.splitlines():
            if line.startswith("apiserver_request_total{") and all(
                re.search(f'[{{,]{name}="({pattern})"', line) for name, pattern in labels.items()
            ):
                total += int(line.rpartition(" ")[2])
        return total

    def clean_up(self):
        for kind in (*OUR_KINDS, ENGINE_DEPLOYMENTS, STATEFUL_SETS, NODES, ENGINE_PODS, *KEEPERS):
            self.delete(kind)
        self.release_names()
        self.http.close()

    def release_names(self):
        """Every test has a new namespace, and most call their Model `m`."""
        records = name_records_in(NAMESPACE)
        _checked(self.http.delete(records.path(), params=records.selectors()))

    def _path(self, kind, name=""):
        return kind.path("" if kind in (GPU_POOLS, NODES) else self.namespace, name)


def manifest(kind, name, spec):
    return {
        "apiVersion": "tokenyard.dev/v1alpha1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    }


def _checked(response):
    assert response.is_success, response.text
    return response.json()
