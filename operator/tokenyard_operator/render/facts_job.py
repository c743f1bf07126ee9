"""The Job that reads a Model's facts where the operator cannot, and asks for no GPU.

Its pod is cut out of an engine pod, so it reaches the source exactly as that will: with the
same variables, service account and volumes.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath

from tokenyard_core.kube.resources import MODEL_LABEL, Object, engine_container
from tokenyard_core.sources import PathSource, parse_source
from tokenyard_core.specs import GPUPool, Model
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.render import engine_pod, multi_node, objects, own_image, pod_user, weights

FACTS_LABEL = "tokenyard.dev/facts-of"
"""In place of the label of engine pods, which gateways and disruption budgets select."""
DEADLINE_S = 300

_REPORT = "/dev/termination-log"
_RESOURCES = {"cpu": "500m", "memory": "512Mi", "ephemeral-storage": "64Mi"}
INHERITED = (
    *("serviceAccountName", "automountServiceAccountToken", "enableServiceLinks"),
    *("securityContext", "hostAliases", "dnsConfig", "dnsPolicy", "priorityClassName"),
)
_FILLED_BY_THE_POD = {"emptyDir", "ephemeral"}
_FOREIGN_DOMAINS = ("tokenyard.dev", *multi_node.SCHEDULER_DOMAINS)


def facts_job(
    owner: Object, model: Model, pools: Sequence[GPUPool], installation: Installation
) -> Object | None:
    """None if the source is a path that exists only in an engine's pod. Raises `RenderError`."""
    # Of a pool, only where its nodes are matters here: not its images, devices or download cache.
    nodes = objects.ANY_NODE.spec.model_copy(update={"node_selector": pools[0].spec.node_selector})
    pool = objects.ANY_NODE.model_copy(update={"spec": nodes})
    template = engine_pod.pod_template(engine_pod.Blueprint(model), pool, installation)
    engine = template["spec"]
    container = _container(model, engine)
    mounts = _mounts_for(model, container["volumeMounts"], engine["volumes"])
    if mounts is None:
        return None
    volumes = [it for it in engine["volumes"] if it["name"] in {each["name"] for each in mounts}]
    pod = {field: engine[field] for field in INHERITED if field in engine}
    pod |= {
        "containers": [container | {"volumeMounts": mounts}],
        "volumes": volumes,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
    }
    pod["securityContext"] = {"seccompProfile": {"type": "RuntimeDefault"}} | pod.get(
        "securityContext", {}
    )
    secrets = [*engine.get("imagePullSecrets", ())]
    secrets += [{"name": name} for name in installation.image_pull_secrets]
    pod["imagePullSecrets"] = list({each["name"]: each for each in secrets}.values())
    pod |= _placement(model, engine, volumes, pools)

    labels, annotations = users_marks(template)
    ours = {FACTS_LABEL: model.name}
    template = {"metadata": {"labels": labels | ours, "annotations": annotations}, "spec": pod}
    spec = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": DEADLINE_S,
        "ttlSecondsAfterFinished": DEADLINE_S,
        "template": own_image.filled_in(template, installation.image or own_image.PLACEHOLDER),
    }
    name = objects.object_name(model.name, "facts")
    return objects.owned(owner, ("batch/v1", "Job"), name, spec, ours)


def users_marks(template: Object) -> tuple[Object, Object]:
    """The labels and annotations of `podTemplate`, which cloud identities and policies go by."""
    labels, annotations = (
        {key: value for key, value in marks.items() if not _is_for_engines(key)}
        for marks in (template["metadata"]["labels"], template["metadata"]["annotations"])
    )
    return labels, annotations


def _container(model: Model, engine: Object) -> Object:
    arguments = ["facts", model.spec.source, f"--volumes={weights.VOLUMES_PATH}"]
    arguments += [f"--output={_REPORT}", *["--one-file"] * model.engine.reads_one_file]
    container = own_image.container(weights.FETCH_CONTAINER, arguments, [])
    download = weights.fetch_container(engine)
    inherited = ("env", "envFrom", "volumeMounts", "securityContext")
    container |= {field: download[field] for field in inherited if field in download}
    pod_user.keep_off_root(container, engine)
    weights.share_engine_settings(
        {"containers": [engine_container(engine)], "initContainers": [container]}
    )
    if engine["securityContext"].get("runAsUser") == 0:
        container["securityContext"] = {"runAsUser": own_image.USER} | container["securityContext"]
    # A quota may insist on both, and a LimitRange on a small ratio between them.
    return container | {
        "name": "facts",
        "resources": {"requests": _RESOURCES, "limits": _RESOURCES},
    }


def _mounts_for(model: Model, mounts: list[Object], volumes: list[Object]) -> list[Object] | None:
    """Without the download cache, or anything else that it does not need and may have to await."""
    by_name = {each["name"]: each for each in volumes}
    usable: list[Object] = [
        mount | {"readOnly": True}
        for mount in mounts
        if not mount["mountPath"].startswith("/tokenyard/")
        and mount.get("name") in by_name
        and _FILLED_BY_THE_POD.isdisjoint(by_name[mount["name"]])
    ]
    if isinstance(source := parse_source(model.spec.source), PathSource):
        path = PurePosixPath(source.path)
        if not any(path.is_relative_to(mount["mountPath"]) for mount in usable):
            return None
    return usable


def _placement(
    model: Model, engine: Object, volumes: list[Object], pools: Sequence[GPUPool]
) -> Object:
    """Any node, GPU nodes included, unless a volume is on only some."""
    tolerations = [*engine.get("tolerations", ())]
    for pool in pools:
        tolerations += [each for each in engine_pod.tolerations(pool) if each not in tolerations]
    placement: Object = {"tolerations": tolerations}
    if any("hostPath" in each for each in volumes):
        return placement | {it: engine[it] for it in ("nodeSelector", "affinity") if it in engine}
    if any("persistentVolumeClaim" in each for each in volumes):
        # A ReadWriteOnce claim can be mounted only where the Model's pods have it.
        term = {
            "labelSelector": {"matchLabels": {MODEL_LABEL: model.name}},
            "topologyKey": "kubernetes.io/hostname",
        }
        preferred = [{"weight": 100, "podAffinityTerm": term}]
        placement["affinity"] = {
            "podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        }
    return placement


def _is_for_engines(key: str) -> bool:
    return key.partition("/")[0].endswith(_FOREIGN_DOMAINS)
