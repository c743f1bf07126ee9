"""The pod of a host, whose GPU Models share, and the ReplicaSet that keeps it. Pure.

It is the pod that one of its Models would have alone, less all that is that Model's, and with the
supervisor as its command. What is a Model's goes into an `Endpoint`, in an annotation. Annotations
change on a running pod, and a ReplicaSet restarts nothing when its template does.

The operator may not read Secrets, so the kubelet mounts those of the whole group, in a folder that
only the supervisor can enter. A running pod takes no new mount: another Secret needs another host.
"""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec

from tokenyard_core.engines.images import COMPATIBILITY_VARIABLE
from tokenyard_core.kube import resources
from tokenyard_core.kube.resources import CONFIG_ANNOTATION, Object, engine_container
from tokenyard_core.sources import VolumeSource, parse_source
from tokenyard_core.specs import GPUPool, Model
from tokenyard_core.wire.host import HEALTH_PATH, HOST_PORT, KEY_VARIABLE, Endpoint, HostConfig
from tokenyard_operator.cluster import kinds
from tokenyard_operator.cluster.drift import digest
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.render import devices, engine_pod, multi_node, objects, own_image, weights
from tokenyard_operator.render.overrides import field_at

SECRETS_PATH = "/tokenyard/secrets"
_CONFIG_PATH, _HOMES_PATH = "/tokenyard/host", "/tokenyard/home"
_ANY_DOWNLOAD = "hf://any/model"
_SUPERVISOR = {
    "runAsUser": 0,
    "runAsNonRoot": False,
    "allowPrivilegeEscalation": False,
    # To give each engine a user and a home, and to end them. `baseline` allows all of these.
    "capabilities": {
        "drop": ["ALL"],
        "add": ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID"],
    },
}
_GIB = 2**30


@dataclass(frozen=True, slots=True)
class HostNeeds:
    """What follows from a host's guests, and so is no reason to replace its pod."""

    endpoints: Sequence[Endpoint]
    mounts: Collection[str]
    """Each is `secret/NAME` or `configMap/NAME`, and so is its path under `SECRETS_PATH`."""
    memory_bytes: float
    disk_bytes: float
    is_cache_path_refused: bool


def group_key(model: Model) -> str:
    """The same for Models that can be in one pod."""
    # Without defaults, so that a release which adds a field moves no Model.
    common = _common_part(model).model_dump(mode="json", exclude_unset=True)
    return digest([common, _source_claims(model)])


def template(model: Model, pool: GPUPool, installation: Installation) -> Object:
    """The same for every Model with that `group_key`. `replica_set` fills in the rest."""
    common = _common_part(model)
    blueprint = engine_pod.Blueprint(common, adapter_claims=_source_claims(model))
    made = engine_pod.pod_template(blueprint, pool, installation)
    labels, annotations = made["metadata"]["labels"], made["metadata"]["annotations"]
    labels[resources.SHARING_GROUP_LABEL] = labels.pop(resources.MODEL_LABEL)
    for name in (resources.SERVED_NAME_ANNOTATION, resources.WEIGHTS_ANNOTATION):
        del annotations[name]
    annotations[resources.OFFERING_ANNOTATION] = f"{pool.name}/tp1"
    annotations[kinds.HOST_GROUP_ANNOTATION] = group_key(model)

    pod = made["spec"]
    config = {"path": "config.json", "fieldRef": {"fieldPath": _field_of(CONFIG_ANNOTATION)}}
    devices.rename_claim_template(pod, group_key(model))
    pod["volumes"] += [
        {"name": "tokenyard-host", "downwardAPI": {"items": [config]}},
        {"name": "tokenyard-homes", "emptyDir": {}},
        {"name": "tokenyard-secrets", "emptyDir": {"medium": "Memory"}},
    ]
    pod["initContainers"] = [
        _as_fetcher(each, is_shared=weights.is_cache_shared(common, pool))
        if each["name"] == weights.FETCH_CONTAINER
        else each
        for each in pod["initContainers"]
        if each["name"] != resources.SIDECAR_CONTAINER
    ]
    _supervise(engine_container(pod), common, "::" if installation.ipv6 else "0.0.0.0")
    annotations[kinds.REVISION_ANNOTATION] = ""
    annotations[kinds.REVISION_ANNOTATION] = digest(made)
    return made


def replica_set_name(group: str, key: str, host: str) -> str:
    return objects.object_name(group, host, unique_by=key)


def replica_set(
    made: Object, model: Model, host: str, needs: HostNeeds, owners: Sequence[Object]
) -> Object:
    """`made` is from `template`, with tokenyard's image filled in, and `model` is any guest."""
    made = copy.deepcopy(made)
    labels, annotations = made["metadata"]["labels"], made["metadata"]["annotations"]
    group, key = labels[resources.SHARING_GROUP_LABEL], annotations[kinds.HOST_GROUP_ANNOTATION]
    labels[resources.HOST_LABEL] = name = replica_set_name(group, key, host)
    annotations[kinds.HOST_NAME_ANNOTATION] = host
    annotations[CONFIG_ANNOTATION] = config_text(needs.endpoints)
    if needs.is_cache_path_refused:
        annotations[kinds.NO_CACHE_PATH_ANNOTATION] = "true"
    pod = made["spec"]
    _mount(pod, needs.mounts)
    if model.engine.needs_gpu:
        _ask_for_room(engine_container(pod), model, needs)
    drain_s = math.ceil(max(each.drain_s for each in needs.endpoints))
    pod["terminationGracePeriodSeconds"] = max(
        pod["terminationGracePeriodSeconds"],
        engine_pod.PRE_STOP_S + drain_s + engine_pod.EXIT_MARGIN_S,
    )
    selected = resources.HOST_LABEL, resources.SHARING_GROUP_LABEL, resources.POOL_LABEL
    selector = {each: labels[each] for each in selected}
    spec = {"replicas": 1, "selector": {"matchLabels": selector}, "template": made}
    return objects.shared_by(owners, ("apps/v1", "ReplicaSet"), name, spec, selector)


def claim_templates(owners: Sequence[Object], made: Object) -> list[Object]:
    return [
        objects.shared_by(
            owners, (it["apiVersion"], it["kind"]), it["metadata"]["name"], it["spec"], {}
        )
        for it in devices.claim_templates(owners[0], made)
    ]


def config_text(endpoints: Sequence[Endpoint]) -> str:
    config = HostConfig(endpoints=sorted(endpoints, key=lambda each: each.name))
    return msgspec.json.encode(config).decode()


def _common_part(model: Model) -> Model:
    """A Model that has only what belongs to the pod, and is named after the group."""
    spec = model.spec.model_dump(mode="json", exclude_none=True)
    engine = {name: spec["engine"][name] for name in ("name", "image") if name in spec["engine"]}
    # It decides which nodes the image can use.
    engine["env"] = [it for it in spec["engine"]["env"] if it["name"] == COMPATIBILITY_VARIABLE]
    common: Object = {
        name: spec[name] for name in ("podTemplate", "priorityClassName") if name in spec
    }
    common |= {"source": _ANY_DOWNLOAD, "engine": engine}
    if model.spec.storage.claim:
        common["storage"] = {"claim": model.spec.storage.claim}
    metadata = {
        "name": spec["gpuSharing"]["group"],
        "namespace": model.metadata.namespace,
        "labels": multi_node.for_schedulers(model.metadata.labels or {}),
    }
    return Model.model_validate(
        {"apiVersion": model.api_version, "kind": "Model", "metadata": metadata, "spec": common}
    )


def _source_claims(model: Model) -> list[str]:
    source = parse_source(model.spec.source)
    return [source.claim] if isinstance(source, VolumeSource) else []


def _field_of(annotation: str) -> str:
    return f"metadata.annotations['{annotation}']"


def is_for_one_engine(variable: Object, model: Model) -> bool:
    """Whether it is a variable of ours that a host's engines have no use for."""
    is_cache = str(variable.get("value")).startswith(weights.COMPILE_CACHE_PATH)
    return is_cache or variable["name"] == model.engine.api_key_variable


def _supervise(container: Object, common: Model, address: str) -> None:
    is_ours = container["image"] == own_image.PLACEHOLDER
    program = ["-m", "tokenyard_runtime.host"] if is_ours else [f"{engine_pod.INJECTED_PATH}/host"]
    container["command"] = ["python3", *program]
    container["args"] = [
        *(f"--config={_CONFIG_PATH}/config.json", f"--state={_HOMES_PATH}"),
        *(f"--host={address}", f"--port={HOST_PORT}"),
        *(f"--fetched={weights.LINK_FOLDER}", f"--private={SECRETS_PATH}"),
    ]
    container["env"] = [
        *(
            each
            for each in container["env"]
            if each != weights.token_variable(common) and not is_for_one_engine(each, common)
        ),
        objects.from_secret(KEY_VARIABLE, objects.API_KEY_FIELD),
    ]
    for port in container["ports"]:
        if port.get("name") == resources.ENGINE_PORT_NAME:
            port["containerPort"] = HOST_PORT
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        container[probe]["httpGet"] = {"path": HEALTH_PATH, "port": resources.ENGINE_PORT_NAME}
    container["securityContext"] = container.get("securityContext", {}) | _SUPERVISOR
    # Compiled kernels are code, so each engine keeps its own in its home.
    container["volumeMounts"] = [
        *(it for it in container["volumeMounts"] if it["mountPath"] != weights.COMPILE_CACHE_PATH),
        {"name": "tokenyard-host", "mountPath": _CONFIG_PATH, "readOnly": True},
        {"name": "tokenyard-homes", "mountPath": _HOMES_PATH},
        {"name": "tokenyard-secrets", "mountPath": SECRETS_PATH},
    ]


def _as_fetcher(fetch: Object, *, is_shared: bool) -> Object:
    options = [f"--config={_CONFIG_PATH}/config.json", f"--cache={weights.CACHE_PATH}"]
    options += [] if is_shared else ["--own-cache"]
    config = {"name": "tokenyard-host", "mountPath": _CONFIG_PATH, "readOnly": True}
    default_token = weights.DEFAULT_SOURCE_SECRET
    variables = [
        each
        for each in fetch["env"]
        if each.get("valueFrom", {}).get("secretKeyRef", {}).get("name") != default_token
    ]
    return fetch | {
        "command": ["python3", "-m", "tokenyard_runtime.host.fetcher"],
        "args": [*options, f"--fetched={weights.LINK_FOLDER}"],
        "restartPolicy": "Always",
        "env": [*variables, weights.PEER_TOKEN],
        "volumeMounts": [*fetch["volumeMounts"], config],
    }


def _mount(pod: Object, mounts: Collection[str]) -> None:
    """Optional, so that one Model's missing Secret stops no neighbour."""
    readers = [it for it in pod["initContainers"] if it["name"] == weights.FETCH_CONTAINER]
    for path in sorted(mounts):
        kind, _, name = path.partition("/")
        volume = f"{kinds.GUEST_VOLUME_PREFIX}{digest(path)}"
        source = {"secretName" if kind == "secret" else "name": name, "optional": True}
        pod["volumes"].append({"name": volume, kind: source})
        for container in (engine_container(pod), *readers):
            mount = {"name": volume, "mountPath": f"{SECRETS_PATH}/{path}", "readOnly": True}
            container["volumeMounts"].append(mount)


def _ask_for_room(container: Object, model: Model, needs: HostNeeds) -> None:
    """All the memory that guests may come to take, since a pod's request cannot grow."""
    stated = engine_overrides(model).get("resources") or {}
    theirs = {name for side in ("requests", "limits") for name in stated.get(side) or ()}
    requests, limits = (field_at(container, dict, "resources", it) for it in ("requests", "limits"))
    if "memory" not in theirs:
        memory_gib = max(int(needs.memory_bytes / _GIB), 1)
        requests["memory"] = f"{memory_gib}Gi"
        # An edit runs a Model twice for a while, and the kernel would end all engines for one.
        limits["memory"] = f"{max(2 * memory_gib, 32)}Gi"
    if needs.disk_bytes and "ephemeral-storage" not in theirs:
        requests["ephemeral-storage"] = f"{math.ceil(needs.disk_bytes / _GIB)}Gi"


def engine_overrides(model: Model) -> Object:
    """What `podTemplate` says of the engine's container."""
    containers = ((model.spec.pod_template or {}).get("spec") or {}).get("containers") or []
    return engine_container({"containers": containers})
