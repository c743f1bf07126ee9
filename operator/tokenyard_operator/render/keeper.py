"""A keeper: a pod without a GPU that holds a Model's weights and its engine's image on a node.

It downloads into its own `emptyDir` and serves that to the `fetch` of engine pods, since `baseline`
Pod Security lets pods share no folder of a node. It is a DaemonSet of one node, because node
autoscalers and drains ignore those: it neither buys a GPU node nor keeps one.
"""

from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube.resources import Object, engine_container
from tokenyard_core.specs import Model
from tokenyard_operator.cluster.drift import digest
from tokenyard_operator.cluster.kinds import KEEPER_LABEL, KEY_DIGEST_ANNOTATION
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.render import engine_resources, facts_job, objects, own_image, weights

IMAGE_CONTAINER = "image"
_INHERITED = (*facts_job.INHERITED, "tolerations", "imagePullSecrets")
_IDLE = {"cpu": "100m", "memory": "128Mi"}
_HOSTNAME = "kubernetes.io/hostname"
_KEEP_NODE = ("karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict")


def disk_bytes(template: Object, facts: ModelFacts) -> int:
    """What a keeper for these engine pods requests of its node. Nothing if they share a cache."""
    volumes = {each["name"]: each for each in template["spec"]["volumes"]}
    mounts = weights.fetch_container(template["spec"])["volumeMounts"]
    cache = next(each["name"] for each in mounts if each["mountPath"] == weights.CACHE_PATH)
    return engine_resources.disk_gib(facts) * 2**30 if "emptyDir" in volumes[cache] else 0


def service(owner: Object, model: Model) -> Object:
    name = weights.keeper_service(model)
    return objects.headless_service(owner, name, {KEEPER_LABEL: model.name})


def daemon_set(
    owner: Object,
    model: Model,
    template: Object,
    disk: int,
    node: NodeHardware,
    image: str,
    host: str,
) -> Object:
    """`template` is that of the engine pods. Another pod or node gives another name."""
    pod = _pod(template["spec"], disk, host)
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}}
    pod["affinity"] = {"nodeAffinity": required}
    if _HOSTNAME in node.labels:
        # Karpenter ignores `matchFields`, and would leave room for every keeper on each new node.
        pod["nodeSelector"] = {_HOSTNAME: node.labels[_HOSTNAME]}
    labels, annotations = facts_job.users_marks(template)
    annotations = {key: value for key, value in annotations.items() if key not in _KEEP_NODE}
    annotations[KEY_DIGEST_ANNOTATION] = template["metadata"]["annotations"][KEY_DIGEST_ANNOTATION]
    content = digest([pod, labels, annotations])
    selected = {KEEPER_LABEL: model.name, f"{KEEPER_LABEL}-revision": content}
    metadata = {"labels": labels | selected, "annotations": annotations}
    spec = {
        "selector": {"matchLabels": selected},
        # A new release of tokenyard must not make every keeper download again.
        "updateStrategy": {"type": "OnDelete"},
        "revisionHistoryLimit": 1,
        "template": own_image.filled_in({"metadata": metadata, "spec": pod}, image),
    }
    name = objects.object_name(model.name, "keeper", unique_by=content)
    return objects.owned(owner, ("apps/v1", "DaemonSet"), name, spec, selected)


def _pod(engine: Object, disk: int, host: str) -> Object:
    fetch = weights.fetch_container(engine)
    # Compiled kernels go by the engine's arguments, which must not cost a new download.
    arguments = [it for it in fetch["args"] if not it.startswith(("--compile-cache=", "--peer="))]
    resources = dict(fetch.get("resources", {}))
    if disk:
        resources["requests"] = resources.get("requests", {}) | {"ephemeral-storage": str(disk)}
    fetch = fetch | {
        "args": [*arguments, f"--serve={host}:{weights.KEEPER_PORT}"],
        "resources": resources,
        "readinessProbe": {"tcpSocket": {"port": weights.KEEPER_PORT}, "periodSeconds": 2},
    }
    owns = [it for it in engine["initContainers"] if it["name"] == weights.OWN_CACHE_CONTAINER]
    mounted = {mount["name"] for mount in fetch["volumeMounts"]}
    pod = {field: engine[field] for field in _INHERITED if field in engine}
    pod.pop("priorityClassName", None)  # It is not worth another pod's eviction.
    return pod | {
        "initContainers": owns,
        # In this order, the image is pulled while the weights download.
        "containers": [fetch, _image_holder(engine)],
        "volumes": [each for each in engine["volumes"] if each["name"] in mounted],
        "terminationGracePeriodSeconds": 1,
    }


def _image_holder(engine: Object) -> Object:
    """The kubelet never removes the image of a running container."""
    source = engine_container(engine)
    context = engine["securityContext"] | source.get("securityContext", {})
    user = context.get("runAsUser") or own_image.USER
    return {
        "name": IMAGE_CONTAINER,
        **{field: source[field] for field in ("image", "imagePullPolicy") if field in source},
        "command": ["sleep", "2147483647"],
        # CUDA's images ask NVIDIA's runtime for every GPU of the node.
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": _IDLE, "limits": _IDLE},
        "securityContext": {"runAsUser": user, "runAsNonRoot": True, **own_image.CONFINED},
    }
