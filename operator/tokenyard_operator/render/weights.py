"""How weights reach an engine pod: its volumes, the init container that downloads, and the sidecar.

Every path is the same in all pods and containers, since vLLM's KV keys hold an adapter's path.
"""

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from tokenyard_core.engines import Launch
from tokenyard_core.kube.resources import (
    MODEL_LABEL,
    SIDECAR_CONTAINER,
    SIDECAR_PORT_NAME,
    Object,
    engine_container,
)
from tokenyard_core.sources import PathSource, VolumeSource, parse_source, short_name
from tokenyard_core.specs import GPUPool, Model
from tokenyard_core.wire.sidecar import SIDECAR_PORT
from tokenyard_operator.cluster.drift import digest
from tokenyard_operator.cluster.kinds import CACHE_VOLUME, KEEPER_LABEL, NODE_BOUND_ANNOTATION
from tokenyard_operator.render import objects, own_image, packing
from tokenyard_operator.render.overrides import RenderError, field_at

FETCH_CONTAINER, OWN_CACHE_CONTAINER = "fetch", "own-cache"
KEEPER_PORT = 8101
PEER_TOKEN = objects.from_secret("TOKENYARD_PEER_TOKEN", objects.GROUP_TOKEN_FIELD)
DEFAULT_SOURCE_SECRET = "hf-token"
CACHE_PATH, LINK_FOLDER, VOLUMES_PATH = "/tokenyard/cache", "/tokenyard/model", "/volumes"
COMPILE_CACHE_PATH = "/tokenyard/compiled"

_SHARED_VARIABLES = ("HF_", "AWS_", "GOOGLE_", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_NEVER_SHARED = ("/bin/", "/dev/", "/lib/", "/opt/tokenyard/", "/tmp/", "/usr/", "/tokenyard/")
"""A mount there is meant for the engine's image, and would break ours."""


def location(model: Model) -> PathSource:
    """Where the engine finds its weights."""
    source = parse_source(model.spec.source)
    if isinstance(source, PathSource):
        return source
    if isinstance(source, VolumeSource):
        return PathSource(str(PurePosixPath(VOLUMES_PATH, source.claim, source.path)))
    return PathSource(f"{LINK_FOLDER}/{short_name(source)}")


def token_variable(model: Model) -> Object:
    secret = model.spec.source_secret or DEFAULT_SOURCE_SECRET
    return objects.from_secret("HF_TOKEN", "token", secret, optional=True)


def is_downloaded(model: Model) -> bool:
    is_in_place = isinstance(parse_source(model.spec.source), PathSource | VolumeSource)
    return model.engine.reads_source and not is_in_place


def is_cache_shared(model: Model, pool: GPUPool) -> bool:
    return bool(model.spec.storage.claim or pool.spec.cache_path)


def compile_cache_variables(model: Model) -> dict[str, str]:
    folders = model.engine.compile_cache_variables if is_downloaded(model) else {}
    return {name: f"{COMPILE_CACHE_PATH}/{folder}" for name, folder in folders.items()}


def add_to(
    pod: Object,
    model: Model,
    pool: GPUPool,
    adapter_claims: Sequence[str],
    launch: Launch,
    commit: str | None,
) -> None:
    """`pod` is a pod's spec."""
    source, storage = parse_source(model.spec.source), model.spec.storage
    downloads = is_downloaded(model)
    claims = {*adapter_claims, *([source.claim] if isinstance(source, VolumeSource) else [])}
    mounts = [
        {"name": _claim_volume(pod, claim, model), "mountPath": f"{VOLUMES_PATH}/{claim}"}
        | {"readOnly": True}
        for claim in sorted(claims)
    ]
    if downloads or model.spec.adapters:
        cache_volume = _cache_volume(pod, model, pool)
        mounts.append({"name": cache_volume, "mountPath": CACHE_PATH})
    cache = [f"--cache={CACHE_PATH}", *([f"--size={storage.size}"] if storage.size else [])]
    link = location(model).path
    compiled = []

    if downloads:
        pod["volumes"].append({"name": "tokenyard-model", "emptyDir": {}})
        mounts.append({"name": "tokenyard-model", "mountPath": LINK_FOLDER})
        arguments = ["fetch", model.spec.source, *cache, f"--link={link}"]
        arguments += [f"--commit={commit}"] if commit else []
        arguments += model.engine.fetch_options(launch)
        if compile_cache_variables(model):
            # The one folder of the cache in which the engine may write.
            folder = f"compiled/{_compile_cache_name(model, engine_container(pod))}"
            compiled.append(f"--compile-cache={CACHE_PATH}/{folder}")
            mount = {"name": cache_volume, "mountPath": COMPILE_CACHE_PATH, "subPath": folder}
            engine_container(pod)["volumeMounts"].append(mount)
        pod["initContainers"].append(_reader(FETCH_CONTAINER, arguments + compiled, mounts, model))

    # In a shared cache, the sidecar keeps other pods from evicting these weights.
    if model.spec.adapters or (downloads and is_cache_shared(model, pool)):
        options = [*cache, *([f"--hold={link}"] if downloads else []), *compiled]
        pod["initContainers"].append(_sidecar(model, options, mounts, launch.host, launch.port))
    engine_container(pod)["volumeMounts"] += [each | {"readOnly": True} for each in mounts]
    if pool.spec.cache_path and not storage.claim:
        # All the Models of a namespace write in that folder, whichever users their pods name.
        for each in pod["initContainers"]:
            if each["name"] in (FETCH_CONTAINER, SIDECAR_CONTAINER):
                each["securityContext"]["runAsUser"] = own_image.USER


def _compile_cache_name(model: Model, engine: Object) -> str:
    """What an earlier image or other arguments compiled is then unused, and can be evicted."""
    return objects.object_name(model.name, unique_by=[engine["image"], engine["args"]])


def join_volumes_node(template: Object, model: Model, single_node_claims: Collection[str]) -> None:
    """On another node than the pods that have a ReadWriteOnce volume, a pod would wait for ever."""
    pod = template["spec"]
    mounted = (it.get("persistentVolumeClaim", {}).get("claimName") for it in pod["volumes"])
    claim = next((name for name in mounted if name in single_node_claims), None)
    if claim is None:
        return
    if model.spec.split.nodes > 1:
        raise RenderError(
            f"A replica spans nodes, and only one node can mount the claim {claim}. "
            "Use a claim that is ReadWriteMany."
        )
    template["metadata"]["annotations"][NODE_BOUND_ANNOTATION] = claim
    path = "affinity", "podAffinity", "requiredDuringSchedulingIgnoredDuringExecution"
    selector = {"matchLabels": {MODEL_LABEL: model.name}}
    term = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    field_at(pod, list, *path).append(term)


def keeper_service(model: Model) -> str:
    """A Service's name must begin with a letter, and a Model's need not."""
    return objects.object_name("keeper", model.name)


def use_keeper(template: Object, model: Model, commit: str | None) -> None:
    """Once `podTemplate` is merged. The pod is the same whether or not a keeper runs just now."""
    pod = template["spec"]
    fetch = fetch_container(pod)
    # A keeper elsewhere would take the one node that such a claim can be mounted on.
    is_bound = NODE_BOUND_ANNOTATION in template["metadata"]["annotations"]
    is_ours = f"--commit={commit}" in fetch.get("args", ())
    if is_bound or not is_ours or model.spec.storage.keep is False:
        return
    service = f"{keeper_service(model)}.{model.metadata.namespace}.svc"
    fetch["args"] = [*fetch["args"], f"--peer={service}:{KEEPER_PORT}"]
    fetch["env"] = [*fetch.get("env", ()), PEER_TOKEN]
    if model.spec.split.nodes == 1:
        packing.prefer_near(pod, model.name, {KEEPER_LABEL: model.name})


def has_keeper(pod: Object) -> bool:
    """Whether this pod's spec would copy from one."""
    return any(word.startswith("--peer=") for word in fetch_container(pod).get("args", ()))


def fetch_container(pod: Object) -> Object:
    """Empty if this pod's spec downloads nothing."""
    found: list[Object] = pod.get("initContainers", [])
    return next((each for each in found if each["name"] == FETCH_CONTAINER), {})


def share_engine_settings(pod: Object) -> None:
    """Once `podTemplate` is merged: what lets the engine reach weights lets our containers too."""
    engine = engine_container(pod)
    variables = [
        it for it in engine["env"] if str(it["name"]).upper().startswith(_SHARED_VARIABLES)
    ]
    mounts = [it for it in engine.get("volumeMounts", ()) if _may_share(str(it["mountPath"]))]
    for each in pod.get("initContainers", ()):
        if each["name"] in (FETCH_CONTAINER, SIDECAR_CONTAINER):
            each["env"] = _overlaid(variables, each.get("env", []), "name")
            each["volumeMounts"] = _overlaid(mounts, each.get("volumeMounts", []), "mountPath")


def _overlaid(under: list[Object], over: list[Object], key: str) -> list[Object]:
    return list({item[key]: item for item in [*under, *over]}.values())


def _may_share(mount_path: str) -> bool:
    folder = mount_path.rstrip("/") + "/"
    return not any(folder.startswith(it) or it.startswith(folder) for it in _NEVER_SHARED)


def _reader(name: str, arguments: list[str], mounts: list[Object], model: Model) -> Object:
    container = own_image.container(name, arguments, mounts)
    if model.spec.source_secret:
        container["envFrom"] = [{"secretRef": {"name": model.spec.source_secret}}]
    return container


def _sidecar(
    model: Model, options: list[str], mounts: list[Object], host: str, port: int
) -> Object:
    loopback = "[::1]" if ":" in host else "127.0.0.1"
    arguments = [
        *("sidecar", f"--host={host}", f"--port={SIDECAR_PORT}", f"--engine={model.engine.name}"),
        *(f"--engine-url=http://{loopback}:{port}", f"--served-name={model.served_name}"),
        *(f"--base-source={model.spec.source}", f"--volumes={VOLUMES_PATH}", *options),
    ]
    if room := model.spec.adapters:
        arguments += [f"--slots={room.slots}", f"--max-rank={room.max_rank}"]
    return _reader(SIDECAR_CONTAINER, arguments, mounts, model) | {
        # An init container that restarts is stopped only after the engine has drained.
        "restartPolicy": "Always",
        "ports": [{"name": SIDECAR_PORT_NAME, "containerPort": SIDECAR_PORT}],
        "env": [objects.from_secret("TOKENYARD_ENGINE_API_KEY", objects.API_KEY_FIELD)],
    }


def _claim_volume(pod: Object, claim: str, model: Model) -> str:
    """A pod that has one claim as two volumes never starts."""
    reference = {"claimName": claim, "readOnly": claim != model.spec.storage.claim}
    name = f"claim-{digest(claim)[:8]}"
    if (volume := {"name": name, "persistentVolumeClaim": reference}) not in pod["volumes"]:
        pod["volumes"].append(volume)
    return name


def _cache_volume(pod: Object, model: Model, pool: GPUPool) -> str:
    if claim := model.spec.storage.claim:
        owner = {"fsGroup": own_image.USER, "fsGroupChangePolicy": "OnRootMismatch"}
        pod["securityContext"] |= owner
        return _claim_volume(pod, claim, model)
    name = CACHE_VOLUME
    if pool.spec.cache_path is None:
        pod["volumes"].append({"name": name, "emptyDir": {}})
        return name
    folder = f"{pool.spec.cache_path}/{model.metadata.namespace}"
    pod["volumes"].append({"name": name, "hostPath": {"path": folder, "type": "DirectoryOrCreate"}})
    # The kubelet makes that folder for root, and fsGroup does not apply to it.
    chown = own_image.container(
        OWN_CACHE_CONTAINER,
        [str(own_image.USER), CACHE_PATH],
        [{"name": name, "mountPath": CACHE_PATH}],
    )
    capabilities = {"drop": ["ALL"], "add": ["CHOWN"]}
    as_root = {"runAsUser": 0, "runAsNonRoot": False, "capabilities": capabilities}
    pod["initContainers"].append(
        chown | {"command": ["chown"], "securityContext": own_image.CONFINED | as_root}
    )
    return name
