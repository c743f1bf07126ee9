"""The kinds of object that tokenyard reads and writes, and how it marks its own."""

from dataclasses import dataclass, field
from typing import Any

from tokenyard_core.addresses import url_host

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as JSON."""

Key = tuple[str, str]
"""Namespace and name. The namespace of a cluster-scoped object is empty."""

MODEL_LABEL = "tokenyard.dev/model"
POOL_LABEL = "tokenyard.dev/pool"
ROLE_LABEL = "tokenyard.dev/role"
"""`prefill` on those pods, and absent from the others."""
HOST_LABEL = "tokenyard.dev/host"
"""The name of the host, on a pod whose GPUs Models share. See `tokenyard_core.wire.host`."""
SHARING_GROUP_LABEL = "tokenyard.dev/sharing-group"
CONFIG_ANNOTATION = "tokenyard.dev/host-config"
MEMBER_LABEL = "apps.kubernetes.io/pod-index"
"""Kubernetes sets it on the pods of a group. Only member 0, the head, takes requests."""
QUARANTINE_LABEL = "tokenyard.dev/quarantined"
"""On a node that engine pods stay off."""
RESERVED_LABEL = "tokenyard.dev/reserved-for-gpus"
"""On a node that is being freed for a pod of so many GPUs. Smaller engine pods stay off."""
SERVED_NAME_ANNOTATION = "tokenyard.dev/served-name"
WEIGHTS_ANNOTATION = "tokenyard.dev/weights"
"""A digest of the source that a pod runs, and of its commit or else its Model's `revision`."""
KV_IDENTITY_ANNOTATION = "tokenyard.dev/kv-identity"
OFFERING_ANNOTATION = "tokenyard.dev/offering"
"""The name of the offering that a pod runs: `h100/tp4`."""
CLAIMED_GPUS_ANNOTATION = "tokenyard.dev/claimed-gpus"
"""On a pod whose GPUs come from a ResourceClaim, and so are in no limit: how many."""
ENGINE_CONTAINER = "engine"
ENGINE_PORT_NAME = "http"
SIDECAR_CONTAINER = "sidecar"
SIDECAR_PORT_NAME = "sidecar"
ENGINE_KEY_SECRET = "tokenyard-engine-key"


@dataclass(frozen=True, slots=True)
class Resource:
    group: str
    version: str
    plural: str
    label_selector: str | None = field(default=None, kw_only=True)
    field_selector: str | None = field(default=None, kw_only=True)
    """The API server applies both selectors to every list and watch."""

    def path(self, namespace: str = "", name: str = "") -> str:
        root = f"/apis/{self.group}" if self.group else "/api"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}/{self.version}{scope}/{self.plural}/{name}".removesuffix("/")

    def selectors(self) -> dict[str, str]:
        selectors = {"labelSelector": self.label_selector, "fieldSelector": self.field_selector}
        return {name: value for name, value in selectors.items() if value}


@dataclass(frozen=True, slots=True)
class InNamespace(Resource):
    """A kind that may be listed in one namespace only."""

    namespace: str

    def path(self, namespace: str = "", name: str = "") -> str:
        return Resource.path(self, namespace or self.namespace, name)


MODELS = Resource("tokenyard.dev", "v1alpha1", "models")
GPU_POOLS = Resource("tokenyard.dev", "v1alpha1", "gpupools")
ADAPTERS = Resource("tokenyard.dev", "v1alpha1", "adapters")
KV_CACHES = Resource("tokenyard.dev", "v1alpha1", "kvcaches")
TENANTS = Resource("tokenyard.dev", "v1alpha1", "tenants")
MODEL_ROUTES = Resource("tokenyard.dev", "v1alpha1", "modelroutes")
NODES = Resource("", "v1", "nodes")
ENGINE_PODS = Resource("", "v1", "pods", label_selector=MODEL_LABEL)
HOST_PODS = Resource("", "v1", "pods", label_selector=HOST_LABEL)
GATEWAY_PODS = Resource(
    "",
    "v1",
    "pods",
    label_selector="app.kubernetes.io/name=tokenyard,app.kubernetes.io/component=gateway",
)
ENGINE_DEPLOYMENTS = Resource("apps", "v1", "deployments", label_selector=MODEL_LABEL)
ENGINE_KEYS = Resource("", "v1", "secrets", field_selector=f"metadata.name={ENGINE_KEY_SECRET}")
EVENTS = Resource("", "v1", "events")
LEASES = Resource("coordination.k8s.io", "v1", "leases")


def key_of(obj: Object) -> Key:
    return obj["metadata"].get("namespace", ""), obj["metadata"]["name"]


def is_terminating(obj: Object) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def condition_of(obj: Object, condition_type: str) -> Object:
    """The object's condition of that type; empty if it has none."""
    conditions = obj.get("status", {}).get("conditions") or ()
    return next((entry for entry in conditions if entry["type"] == condition_type), {})


def has_ended(pod: Object) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def is_serving(pod: Object) -> bool:
    return condition_of(pod, "Ready").get("status") == "True" and not is_terminating(pod)


def admin_port(pod: Object) -> int | None:
    ports = (port for each in pod["spec"]["containers"] for port in each.get("ports", ()))
    return next((port["containerPort"] for port in ports if port.get("name") == "admin"), None)


def pod_url(address: str, port: int) -> str:
    return f"http://{url_host(address)}:{port}"


def engine_container(pod_spec: Object) -> Object:
    """The container that runs the engine; empty in a pod that only borrowed our labels."""
    return next((each for each in pod_spec["containers"] if each["name"] == ENGINE_CONTAINER), {})


def engine_limits(pod_spec: Object) -> Object:
    return dict(engine_container(pod_spec).get("resources", {}).get("limits", {}))


def gpu_count(limits: Object, resource_name: str) -> int:
    count = str(limits.get(resource_name, 0))
    return int(count) if count.isdecimal() else 0


def claimed_gpus(pod: Object) -> int:
    """Of a pod, or of a template of pods."""
    return gpu_count(pod["metadata"].get("annotations", {}), CLAIMED_GPUS_ANNOTATION)
