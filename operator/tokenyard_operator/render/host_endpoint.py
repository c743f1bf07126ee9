"""A Model's engine on a host: what is its own in the pod that it would have alone. Pure."""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count, pairwise

from msgspec import structs

from tokenyard_core.engines.flags import last_value
from tokenyard_core.kube.resources import WEIGHTS_ANNOTATION, Object, engine_container
from tokenyard_core.offerings import unsized_offering
from tokenyard_core.offerings.footprints import Footprint
from tokenyard_core.offerings.launches import on_host
from tokenyard_core.specs import GPUPool, Model
from tokenyard_core.wire.host import Endpoint
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.kinds import NODE_BOUND_ANNOTATION
from tokenyard_operator.render import devices, engine_pod, host_pod, objects, weights
from tokenyard_operator.render.host_pod import SECRETS_PATH
from tokenyard_operator.render.overrides import RenderError

_FIRST_PORT, _FIRST_USER = 8200, 20000
_OF_THE_SUPERVISOR = (
    *("command", "args", "lifecycle", "ports", "workingDir"),
    *("startupProbe", "readinessProbe", "livenessProbe"),
)
_SOURCES = {"secretKeyRef": "secret", "configMapKeyRef": "configMap"}
_REFERENCE = re.compile(r"\$(\$|\(([^)]*)\))")
_OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_KEY = re.compile(r"(?!\.\.|\.$)[\w.-]{1,253}", re.ASCII)


def _refusal(what: str, why: str) -> RenderError:
    return RenderError(f"With spec.gpuSharing, {why}. Remove {what}, or spec.gpuSharing.")


def endpoint(
    blueprint: engine_pod.Blueprint,
    pool: GPUPool,
    footprint: Footprint,
    memory_share: float,
    installation: Installation,
) -> Endpoint:
    """`seated` gives it a port and a user. Raises `RenderError` for what cannot share a pod."""
    model = blueprint.model
    blueprint = replace(
        blueprint,
        offering=footprint.offering,
        adjust_launch=lambda launch: on_host(launch, footprint, memory_share),
    )
    alone = engine_pod.pod_template(blueprint, pool, installation)
    _check(model, alone, pool)
    engine = engine_container(alone["spec"])
    common = engine_container(host_pod.template(model, pool, installation)["spec"])["env"]
    variables = [it for it in engine["env"] if not host_pod.is_for_one_engine(it, model)]
    values = _literal_values(variables, common)
    own = [each for each in variables if each not in common]
    files = {each["name"]: _file_of(each) for each in own if each.get("valueFrom")}
    room = footprint.room(memory_share)
    fetch = weights.fetch_container(alone["spec"])
    secret = model.spec.source_secret if fetch else None
    dropped: tuple[str, ...] = ("--compile-cache=",)
    if not weights.is_cache_shared(model, pool):
        dropped += ("--size=",)  # It would count the neighbours' weights, and no others are kept.
    made = Endpoint(
        name="",
        model=model.name,
        served_name=model.served_name,
        port=engine_pod.ENGINE_PORT,
        command=[_expanded(word, values) for word in (*engine["command"], *engine["args"])],
        memory_share=memory_share,
        weights_identity=alone["metadata"]["annotations"][WEIGHTS_ANNOTATION],
        environment={it["name"]: values[it["name"]] or "" for it in own if it["name"] not in files},
        environment_files={name: file for name, (file, _) in files.items()},
        optional_variables=[name for name, (_, is_optional) in files.items() if is_optional],
        key_variable=model.engine.api_key_variable,
        health_path=model.engine.health_path,
        drain_s=float(model.engine.drain_timeout_s(model.spec.engine.args)),
        fetch=[
            _expanded(word, {})
            for word in fetch.get("args", ())[1:]
            if not word.startswith(dropped)
        ],
        fetch_secret=f"{SECRETS_PATH}/secret/{secret}" if secret else None,
        fetch_variables=[each["name"] for each in own if each in fetch.get("env", ())],
    )
    name = objects.object_name(model.name, unique_by=made)
    if fetch:  # Two sources may end in the same word.
        link = weights.location(model).path
        moved = link.replace(weights.LINK_FOLDER, f"{weights.LINK_FOLDER}/{name}", 1)
        made = structs.replace(
            made,
            command=[moved if word == link else word for word in made.command],
            fetch=[f"--link={moved}" if it == f"--link={link}" else it for it in made.fetch],
        )
    return structs.replace(
        made,
        name=name,
        asleep_share=round(footprint.asleep_share, 4),
        wake_s=round(footprint.wake_s, 2),
        context_tokens=room.context_tokens if room else None,
    )


def check(model: Model) -> None:
    """Raises the `RenderError` that a Model which shares would meet in any cluster."""
    anywhere, pool = Installation(root_key="", image="tokenyard"), objects.ANY_NODE
    endpoint(engine_pod.Blueprint(model), pool, Footprint(unsized_offering(pool)), 1.0, anywhere)


def seated(new: Endpoint, live: Sequence[Endpoint], taken: Collection[int]) -> Endpoint:
    """On the port that it has among `live`, or else on one that is not `taken`."""
    ports = (each.port for each in live if each.name == new.name)
    port = next(ports, None) or next(it for it in count(_FIRST_PORT) if it not in taken)
    words = pairwise(["", *new.command])
    command = [str(port) if flag == "--port" else word for flag, word in words]
    return structs.replace(new, port=port, user=_FIRST_USER + port - _FIRST_PORT, command=command)


def mounts_of(each: Endpoint) -> set[str]:
    """As in `HostNeeds.mounts`."""
    return set(map(_mount_of, filter(None, [*each.environment_files.values(), each.fetch_secret])))


def likely_mounts(model: Model) -> set[str]:
    """For a Model that has no endpoint yet, as while its source is read."""
    variables = (each.model_dump() for each in model.spec.engine.env if each.value_from)
    mounts = set()
    for variable in (weights.token_variable(model), *variables):
        with contextlib.suppress(RenderError):
            mounts.add(_mount_of(_file_of(variable)[0]))
    return mounts


def _mount_of(path: str) -> str:
    return "/".join(path.removeprefix(f"{SECRETS_PATH}/").split("/")[:2])


def _check(model: Model, alone: Object, pool: GPUPool) -> None:
    stated, engine = host_pod.engine_overrides(model), engine_container(alone["spec"])
    if field := next((each for each in _OF_THE_SUPERVISOR if each in stated), None):
        what = f"the engine's {field} from spec.podTemplate"
        raise _refusal(what, "the container runs a supervisor, which starts the engines")
    contexts = alone["spec"].get("securityContext") or {}, stated.get("securityContext") or {}
    if any(it.get("runAsUser") or it.get("runAsNonRoot") for it in contexts):
        why = "the supervisor must be root, to give each engine a user of its own"
        raise _refusal("runAsUser and runAsNonRoot from spec.podTemplate", why)
    if contexts[1].keys() & {"capabilities", "privileged", "allowPrivilegeEscalation"} - {
        name for name, value in contexts[1].items() if value is False
    }:
        why = "no engine has any privilege, so that none can read another's Secret"
        raise _refusal("the engine's capabilities and privileges from spec.podTemplate", why)
    if devices.pod_gpus(alone, pool) > 1:
        raise _refusal("the GPU limit from spec.podTemplate", "Models share single GPUs")
    if claim := alone["metadata"]["annotations"].get(NODE_BOUND_ANNOTATION):
        raise RenderError(
            f"With spec.gpuSharing a Model moves between nodes, and only one node can mount the "
            f"claim {claim}. Use a claim that many can, or remove spec.gpuSharing."
        )
    if any(each["name"] == "VLLM_SERVER_DEV_MODE" for each in engine["env"]):
        raise _refusal("VLLM_SERVER_DEV_MODE", "only the supervisor may put an engine to sleep")
    if any(
        last_value(it, engine["args"]) not in ("", "1") for it in ("--api-server-count", "-asc")
    ):
        raise _refusal("--api-server-count", "one server must know of all open requests")


def _literal_values(variables: Iterable[Object], common: Sequence[Object]) -> dict[str, str | None]:
    """None for a value that only the kubelet knows, as it does those of `common`."""
    values: dict[str, str | None] = {}
    for each in variables:
        is_known = not each.get("valueFrom") and not (each in common and "$(" in str(each))
        values[each["name"]] = _expanded(str(each.get("value", "")), values) if is_known else None
    return values


def _expanded(text: str, values: Mapping[str, str | None]) -> str:
    """As the kubelet would."""

    def value_of(found: re.Match[str]) -> str:
        if (value := "$" if found[1] == "$" else values.get(found[2], found[0])) is None:
            why = "an engine's arguments and literal variables are visible to its neighbours"
            raise _refusal(found[0], why)
        return value

    return _REFERENCE.sub(value_of, text)


def _file_of(variable: Object) -> tuple[str, bool]:
    """With whether it may be missing."""
    for field, kind in _SOURCES.items():
        match variable["valueFrom"].get(field):
            case {"name": str(name), "key": str(key)} as source if _OBJECT_NAME.fullmatch(
                name
            ) and _KEY.fullmatch(key):
                return f"{SECRETS_PATH}/{kind}/{name}/{key}", bool(source.get("optional"))
    why = "a valueFrom in spec.engine.env must name a key of a Secret or of a ConfigMap"
    raise _refusal(f"the variable {variable['name']}", why)
