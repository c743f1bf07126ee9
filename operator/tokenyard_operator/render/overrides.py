"""Merging `spec.podTemplate` over the rendered pod template.

Much as `kubectl patch` does it: objects merge, null removes a field, and the lists below merge
item by item. Tolerations add up. Any other list is replaced.
"""

import copy
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from tokenyard_core.kube.resources import ENGINE_PORT_NAME, ROLE_LABEL, Object, engine_container

MAX_DEPTH = 32

_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "resourceClaims": "name",
    "claims": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
_ALTERNATIVES = ({"value", "valueFrom"}, {"exec", "grpc", "httpGet", "sleep", "tcpSocket"})
"""Fields that exclude each other: setting one drops the others."""
_SHELL = re.compile(r"\b(ba|da|a|z)?sh\0([^\0]*\0){0,4}?-[abd-z]*c[a-z]*\0(?P<script>[^\0]*)")
"""In a command line whose words are joined by NUL."""
_ALL_ARGUMENTS = re.compile(r"\$\{?[@*]")


T = TypeVar("T")


class RenderError(Exception):
    """The resource cannot be turned into pods. The message says what to change."""


def merge(template: Object, overrides: Object) -> Object:
    if _is_deeper(overrides, MAX_DEPTH):
        raise RenderError(f"spec.podTemplate is nested over {MAX_DEPTH} deep, which no pod is.")
    merged: Object = _merge(template, copy.deepcopy(overrides), "spec.podTemplate", "")
    if stray := merged.keys() - template.keys():
        raise RenderError(
            f"spec.podTemplate.{min(stray)} belongs under spec.podTemplate.spec or .metadata."
        )
    for section, ours in template["metadata"].items():
        for name, value in ours.items():
            if merged.get("metadata", {}).get(section, {}).get(name) != value:
                raise RenderError(
                    f"spec.podTemplate changes {name}, which tokenyard sets; remove it."
                )
    if "containers" not in merged.get("spec", {}):
        raise RenderError("spec.podTemplate removes the containers; remove that null.")
    main = template["spec"]["containers"][0]["name"]
    for container in [*merged["spec"]["containers"], *merged["spec"].get("initContainers", ())]:
        if "image" not in container:
            raise RenderError(
                f"spec.podTemplate's container {container['name']!r} has no image. "
                f"To change the main container, name it {main!r}."
            )
    return merged


def check_overrides(default: Object, merged: Object, key_variable: str, gpu_resource: str) -> None:
    """Refuse an engine pod that the API server would take, but tokenyard cannot work with."""
    if ROLE_LABEL in merged["metadata"]["labels"].keys() - default["metadata"]["labels"].keys():
        raise RenderError(f"spec.podTemplate sets {ROLE_LABEL}; use spec.disaggregation instead.")
    engine = engine_container(merged["spec"])
    if [port.get("name") for port in engine.get("ports", ())].count(ENGINE_PORT_NAME) != 1:
        raise RenderError(
            f"spec.podTemplate must leave the engine one port named {ENGINE_PORT_NAME!r}; "
            "give other ports other names."
        )
    key = next(it for it in engine_container(default["spec"])["env"] if it["name"] == key_variable)
    if key not in engine.get("env", ()):
        raise RenderError(
            f"spec.podTemplate changes {key_variable}, which tokenyard sets; remove it."
        )
    match engine.get("resources", {}):
        case {"limits": dict(limits)} if str(limits.get(gpu_resource, 0)).isdecimal():
            pass
        case dict(resources) if "limits" not in resources:
            pass
        case _:
            raise RenderError(
                "spec.podTemplate: the engine's resources.limits must be an object, "
                f"with a whole number for {gpu_resource}."
            )


def keep_key_check(merged: Object, key_arguments: Sequence[str]) -> None:
    """A `command` or `args` of the user's own must not leave the engine open to any pod."""
    if not key_arguments:
        return
    engine = engine_container(merged["spec"])
    args = field_at(engine, list, "args")
    line = "\0".join(map(str, (*engine.get("command", ()), *args)))
    if (shell := _SHELL.search(line)) and not _ALL_ARGUMENTS.search(shell["script"]):
        # What follows a script does not reach the engine. A script spells a variable its own way.
        if key_arguments[-1].strip("$()") not in shell["script"]:
            raise RenderError(
                "spec.podTemplate starts the engine from a script, where it would answer callers "
                f"that have no key. Add {' '.join(key_arguments)} to the engine's flags there."
            )
    elif key_arguments[-1] not in line:
        args += key_arguments


def field_at(parent: object, kind: type[T], *path: str) -> T:
    """What a merged template has at `path`, which is added where it is absent."""
    if isinstance(parent, dict) and len(path) > 1:
        return field_at(parent.setdefault(path[0], {}), kind, *path[1:])
    if isinstance(parent, dict) and isinstance(found := parent.setdefault(path[0], kind()), kind):
        return found
    raise RenderError(f"spec.podTemplate: {path[0]} or what holds it has the wrong type.")


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(child, depth - 1) for child in children)


def _merge(base: Any, override: Any, path: str, field: str) -> Any:
    expected = list if field in _MERGE_KEYS else type(base)
    if expected in (dict, list) and not isinstance(override, expected):
        raise RenderError(f"{path} must be {'a list' if expected is list else 'an object'}.")
    if isinstance(override, dict):
        return _merge_object(base if isinstance(base, dict) else {}, override, path)
    if field in _MERGE_KEYS:
        return _merge_items(base or [], override, path, field)
    if field == "tolerations" and base:
        return base + [each for each in override if each not in base]
    return override


def _merge_object(base: Object, override: Object, path: str) -> Object:
    displaced = {
        name
        for group in _ALTERNATIVES
        if any(override.get(name) is not None for name in group)
        for name in group - override.keys()
    }
    merged = {name: value for name, value in base.items() if name not in displaced}
    for name, value in override.items():
        if value is None:
            merged.pop(name, None)
        else:
            # The keys of these maps are the user's own words, not the names of fields.
            is_free_form = path.endswith((".labels", ".annotations", ".nodeSelector"))
            merged[name] = _merge(
                base.get(name), value, f"{path}.{name}", "" if is_free_form else name
            )
    return merged


def _merge_items(base: list[Object], override: list[Any], path: str, field: str) -> list[Object]:
    key = _MERGE_KEYS[field]
    merged = {item[key]: item for item in base}
    for index, item in enumerate(override):
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise RenderError(f"{path}[{index}] needs a {key}.")
        known = merged.get(item[key], {})
        if field in ("env", "volumeMounts") or (field == "volumes" and item.keys() - known.keys()):
            known = {}  # It names another source, and nothing of the old one applies.
        merged[item[key]] = _merge_object(known, item, f"{path}[{index}]")
    return list(merged.values())
