"""An engine's pod template, as a pure function of its Model, the model's facts and an offering.

Nothing here may depend on tokenyard's version, the time, the replica count, a price or an
estimate: whatever changes a pod template restarts engines.
"""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from tokenyard_core.engines import Launch, Role
from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube.resources import (
    ENGINE_CONTAINER,
    ENGINE_PORT_NAME,
    KV_IDENTITY_ANNOTATION,
    MODEL_LABEL,
    OFFERING_ANNOTATION,
    POOL_LABEL,
    ROLE_LABEL,
    SERVED_NAME_ANNOTATION,
    WEIGHTS_ANNOTATION,
    Object,
    engine_container,
)
from tokenyard_core.offerings import Offering
from tokenyard_core.offerings.launches import launch_of, why_not_launchable
from tokenyard_core.specs import GPUPool, KVCache, Model
from tokenyard_operator.cluster.drift import digest
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.kinds import MANAGED_BY, REVISION_ANNOTATION
from tokenyard_operator.render import (
    devices,
    engine_resources,
    kv_cache,
    multi_node,
    objects,
    own_image,
    packing,
    weights,
)
from tokenyard_operator.render.overrides import RenderError, check_overrides, keep_key_check, merge
from tokenyard_operator.render.pod_user import follow_pod_user

ENGINE_PORT = 8000
PRE_STOP_S = 5
"""Between a pod's deletion and SIGTERM: time for every gateway to stop sending to it."""
EXIT_MARGIN_S = 15
INJECTED_PATH = "/tokenyard/python"


@dataclass(frozen=True, slots=True)
class Blueprint:
    """One role of a Model, with what other resources add to it."""

    model: Model
    is_prefill: bool = False
    cache: KVCache | None = None
    adapter_claims: Sequence[str] = ()
    facts: ModelFacts | None = None
    offering: Offering | None = None
    single_node_claims: Collection[str] = ()
    """Those of its namespace that are ReadWriteOnce."""
    adjust_launch: Callable[[Launch], Launch] | None = None

    @property
    def commit(self) -> str | None:
        """It is part of the pod's revision, so pods that agree on that run the same weights."""
        return self.facts.commit if self.facts else None


def pod_template(blueprint: Blueprint, pool: GPUPool, installation: Installation) -> Object:
    """Raises `RenderError` for a Model that cannot run as written."""
    if blueprint.offering:
        blueprint = replace(blueprint, model=blueprint.model.with_shape(blueprint.offering.shape))
    model = blueprint.model
    if problem := why_not_launchable(model, blueprint.facts):
        raise RenderError(problem)
    template = _default_template(blueprint, pool, installation)
    if model.spec.pod_template:
        merged = merge(template, model.spec.pod_template)
        check_overrides(template, merged, model.engine.api_key_variable, pool.spec.resource_name)
        keep_key_check(merged, model.engine.key_arguments)
        template = merged
    # These add to what `podTemplate` gave, where a merge would have replaced one with the other.
    pod = template["spec"]
    weights.share_engine_settings(pod)
    weights.use_keeper(template, model, blueprint.commit)
    follow_pod_user(pod)
    devices.avoid_unfit_nodes(pod)
    devices.count_claimed(template, pool, _gpus_per_pod(model))
    is_off_gpus = model.engine.needs_gpu and not devices.pod_gpus(template, pool)
    overrides = (model.spec.pod_template or {}).get("spec") or {}
    engine_resources.yield_to_user(pod, overrides, is_off_gpus=is_off_gpus)
    if model.spec.split.nodes > 1:
        multi_node.spread_terms(pod)  # Each group adds its own, so there must be a list.
    else:
        packing.pack(pod, model.name, devices.pod_gpus(template, pool))
    if blueprint.cache or model.engine.needs_guard:
        _extend_python_path(engine_container(pod))
    if installation.image is None and own_image.is_used(pod):
        raise RenderError(
            "Its pods need tokenyard's image, which the operator was not told. "
            "Start the operator with --image."
        )
    template["metadata"]["annotations"][REVISION_ANNOTATION] = digest(template)
    return template


def check(model: Model) -> None:
    """Raises the `RenderError` that it would meet in any cluster."""
    anywhere = Installation(root_key="", image="tokenyard", ray_image="ray")
    pod_template(Blueprint(model), objects.ANY_NODE, anywhere)


def _default_template(blueprint: Blueprint, pool: GPUPool, installation: Installation) -> Object:
    model, engine = blueprint.model, blueprint.model.engine
    host = "::" if installation.ipv6 else "0.0.0.0"
    role: Role = "prefill" if blueprint.is_prefill else "decode"
    launch = replace(
        launch_of(
            model,
            blueprint.facts,
            blueprint.offering,
            host,
            ENGINE_PORT,
            pool.spec.accelerator,
            role,
        ),
        source=weights.location(model),
        cache=kv_cache.access(blueprint.cache, model, blueprint.facts, blueprint.offering)
        if blueprint.cache
        else None,
    )
    launch = blueprint.adjust_launch(launch) if blueprint.adjust_launch else launch
    container = _engine_container(blueprint, launch, pool, installation)
    pod: Object = {
        "initContainers": [],
        "containers": [container],
        # A container's own /dev/shm is 64 MiB, too little for NCCL and PyTorch.
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
        "automountServiceAccountToken": False,
        # A Service named vllm would otherwise set VLLM_PORT to a URL, on which vLLM fails.
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": PRE_STOP_S
        + engine.drain_timeout_s(launch.args)
        + EXIT_MARGIN_S,
    }
    template = {"metadata": _metadata(blueprint, pool, installation), "spec": pod}
    gpus = _gpus_per_pod(model)
    if engine.needs_gpu or pool is not objects.ANY_NODE:
        devices.ask_for_gpus(template, model.name, pool, gpus)
        pod["tolerations"] = tolerations(pool)
    if model.spec.priority_class_name:
        pod["priorityClassName"] = model.spec.priority_class_name
    if pool.spec.node_selector:
        pod["nodeSelector"] = dict(pool.spec.node_selector)
    if blueprint.cache or launch.nodes > 1 or engine.needs_guard:
        _inject_python(pod)
    weights.add_to(pod, model, pool, blueprint.adapter_claims, launch, blueprint.commit)
    weights.join_volumes_node(template, model, blueprint.single_node_claims)
    if blueprint.cache and launch.cache:
        kv_cache.join(pod, blueprint.cache, launch.cache.host_bytes)
    if launch.nodes > 1:
        container["command"] = [*_launcher(model, launch, gpus), *container["command"]]
        container["env"] += [
            _from_field("POD_NAME", "metadata.name"),
            objects.from_secret("TOKENYARD_GROUP_TOKEN", objects.GROUP_TOKEN_FIELD),
        ]
    if installation.image_pull_secrets and own_image.is_used(pod):
        pod["imagePullSecrets"] = [{"name": name} for name in installation.image_pull_secrets]
    return template


def _gpus_per_pod(model: Model) -> int:
    return model.spec.split.gpus // model.spec.split.nodes


def _metadata(blueprint: Blueprint, pool: GPUPool, installation: Installation) -> Object:
    model = blueprint.model
    labels = {MODEL_LABEL: model.name, POOL_LABEL: pool.name} | MANAGED_BY
    labels |= {ROLE_LABEL: "prefill"} if blueprint.is_prefill else {}
    annotations = {SERVED_NAME_ANNOTATION: model.served_name}
    if blueprint.offering:
        annotations[OFFERING_ANNOTATION] = blueprint.offering.name
    if model.spec.disaggregation:
        annotations[KV_IDENTITY_ANNOTATION] = model.kv_identity(blueprint.commit)
    annotations[WEIGHTS_ANNOTATION] = model.weights_identity(blueprint.commit)
    annotations |= objects.key_annotation(model.metadata.namespace or "", installation)
    labels |= multi_node.for_schedulers(model.metadata.labels or {})
    return {"labels": labels, "annotations": annotations}


def _engine_container(
    blueprint: Blueprint, launch: Launch, pool: GPUPool, installation: Installation
) -> Object:
    model, engine = blueprint.model, blueprint.model.engine
    health = {"httpGet": {"path": engine.health_path, "port": ENGINE_PORT_NAME}}
    image = model.spec.engine.image or _default_image(model, launch, pool, installation)
    # The image with Ray is built on the supported vLLM, whatever its tag.
    if image != installation.ray_image:
        launch = replace(launch, image=image)
    container: Object = {
        "name": ENGINE_CONTAINER,
        "image": image,
        "command": list(engine.image_command),
        "args": engine.arguments(launch),
        "env": _environment(
            model, engine.environment(launch) | weights.compile_cache_variables(model)
        ),
        "ports": [{"name": ENGINE_PORT_NAME, "containerPort": ENGINE_PORT}],
        "startupProbe": health | _probe_timing(period_s=2, limit_s=objects.STARTUP_LIMIT_S),
        "readinessProbe": health | _probe_timing(period_s=5, limit_s=15),
        # An engine that has failed this has nothing left to drain.
        "livenessProbe": health
        | _probe_timing(period_s=10, limit_s=120)
        | {"terminationGracePeriodSeconds": 10},
        "lifecycle": {"preStop": _pre_stop(engine.drain_script(ENGINE_PORT))},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }
    if engine.image is None:
        container["securityContext"] = {"runAsNonRoot": True, **own_image.CONFINED}
        container["resources"] = own_image.resources()
    else:
        keeps_download = weights.is_downloaded(model) and not weights.is_cache_shared(model, pool)
        container["resources"] = engine_resources.for_engine(
            engine, launch, blueprint.facts, _gpus_per_pod(model), keeps_download=keeps_download
        )
    return container


def _runs_on_ray(model: Model, launch: Launch) -> bool:
    return launch.nodes > 1 and launch.uses_ray and not model.engine.is_simulated


def _default_image(model: Model, launch: Launch, pool: GPUPool, installation: Installation) -> str:
    engine = model.engine
    if engine.image is None:
        return own_image.PLACEHOLDER
    if (image := pool.spec.image_of(engine)) is None:
        raise RenderError(
            f"{engine.name} has no one image for AMD's cards. Set engineImages.{engine.name} in "
            f"the GPUPool {pool.name}."
        )
    if not _runs_on_ray(model, launch) or image not in (engine.image, engine.rocm_image):
        return image
    if installation.ray_image is None or pool.spec.vendor == "amd":
        raise RenderError(
            "The stock vLLM image has no Ray. Build the Dockerfile's target vllm-ray, and name it "
            "in the chart's rayImage (for CUDA), a GPUPool's engineImages or spec.engine.image; "
            "or set spec.parallelism.backend to native, which needs no Ray."
        )
    return installation.ray_image


def _launcher(model: Model, launch: Launch, gpus: int) -> list[str]:
    """See `tokenyard_runtime.group`."""
    words = ["python3", f"{INJECTED_PATH}/group.py", f"--nodes={launch.nodes}"]
    words += [f"--service={multi_node.service_name(model.name)}", f"--port={ENGINE_PORT}"]
    if _runs_on_ray(model, launch):
        return [*words, f"--ray-gpus={gpus}", "--"]
    head, worker = (json.dumps(model.engine.member_arguments(is_head=it)) for it in (True, False))
    return [*words, f"--head-arguments={head}", f"--worker-arguments={worker}", "--"]


def _inject_python(pod: Object) -> None:
    mount = {"name": "tokenyard-python", "mountPath": INJECTED_PATH}
    pod["volumes"].append({"name": mount["name"], "emptyDir": {}})
    pod["initContainers"].append(own_image.container("inject", ["inject", INJECTED_PATH], [mount]))
    engine_container(pod)["volumeMounts"].append(mount | {"readOnly": True})


def _extend_python_path(engine: Object) -> None:
    """The user's may come from a ConfigMap, so it is Kubernetes that joins the two."""
    theirs = "TOKENYARD_USER_PYTHONPATH"
    variables = [
        it | {"name": theirs} if it["name"] == "PYTHONPATH" else it for it in engine["env"]
    ]
    path = INJECTED_PATH if variables == engine["env"] else f"{INJECTED_PATH}:$({theirs})"
    engine["env"] = [*variables, {"name": "PYTHONPATH", "value": path}]


def _pre_stop(drain_script: str | None) -> Object:
    if drain_script is None:
        return {"sleep": {"seconds": PRE_STOP_S}}
    return {"exec": {"command": ["sh", "-c", f"sleep {PRE_STOP_S}; {drain_script}"]}}


def _probe_timing(period_s: int, limit_s: int) -> Object:
    return {"periodSeconds": period_s, "timeoutSeconds": 5, "failureThreshold": limit_s // period_s}


def tolerations(pool: GPUPool) -> list[Object]:
    """The pool's, and one for the taint that providers put on GPU nodes."""
    usual = {"key": pool.spec.resource_name, "operator": "Exists", "effect": "NoSchedule"}
    given = [each.model_dump(exclude_none=True) for each in pool.spec.tolerations]
    return given if usual in given else [*given, usual]


def _environment(model: Model, defaults: dict[str, str]) -> list[Object]:
    # A variable can use only those that come before it.
    variables = [_from_field("POD_IP", "status.podIP"), weights.token_variable(model)]
    variables += [{"name": name, "value": value} for name, value in defaults.items()]
    variables += [variable.model_dump(exclude_none=True) for variable in model.spec.engine.env]
    variables.append(objects.from_secret(model.engine.api_key_variable, objects.API_KEY_FIELD))
    return list({variable["name"]: variable for variable in variables}.values())


def _from_field(variable: str, path: str) -> Object:
    return {"name": variable, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}
