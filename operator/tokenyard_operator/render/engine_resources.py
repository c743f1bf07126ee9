"""What an engine's container asks of its node besides GPUs: CPU, memory and disk.

Requests are what it needs to run well, and fit the smallest cloud node that has its GPUs. Limits
are far above them: they are there because a ResourceQuota may demand some, and a LimitRange would
otherwise add its own, below the requests. Every figure is whole, so that it seldom changes.
"""

import math
import re
from fractions import Fraction

from kubernetes.utils import parse_quantity

from tokenyard_core.engines import Engine, Launch
from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube.resources import Object, engine_container
from tokenyard_operator.render.overrides import RenderError, field_at

_SIDES = "requests", "limits"
_GIB = 2**30
_SMALL_MODEL_BYTES = 2 * _GIB
_PROCESS_GIB = 4
"""For the API server and for each GPU's worker: Python, PyTorch and the driver's libraries."""
_LOADING_SHARE = 1 / 16
"""Weights pass through host memory a few files at a time."""
_MEDIA_GIB = 2
_LEAST_MEMORY_LIMIT_GIB = 32
"""Compiling kernels takes much more than serving does."""
_DISK_MARGIN = 1.1
_SCRATCH_GIB = 2
_KEEPS_MORE_ON_HOST = re.compile(
    r"--.*(offload|kv.transfer|hierarchical|hicache|sleep|processor.cache|cpu.moe|mlock)"
)
"""With such a flag, only the user knows how much host memory the engine takes."""


def for_engine(
    engine: Engine, launch: Launch, facts: ModelFacts | None, gpus: int, *, keeps_download: bool
) -> Object:
    """For one pod with `gpus`. It `keeps_download` on the node's own disk if it has no cache."""
    weight_bytes = facts.weight_bytes / launch.nodes if facts else 0
    is_small = gpus == 1 and weight_bytes <= _SMALL_MODEL_BYTES
    memory_gib = _PROCESS_GIB * (1 if is_small else 1 + gpus)
    memory_gib += int(weight_bytes * _LOADING_SHARE / _GIB + 0.5)
    memory_gib += _MEDIA_GIB if facts and facts.is_multimodal else 0
    limit_gib = max(4 * memory_gib, _LEAST_MEMORY_LIMIT_GIB)
    if engine.reads_one_file:  # llama.cpp runs the layers that no GPU holds from host memory.
        limit_gib += math.ceil(weight_bytes / _GIB)
    tier_gib = math.ceil(launch.cache.host_bytes / _GIB) + 1 if launch.cache else 0

    # A busy loop runs for each GPU and for each rank's scheduler.
    cpus = gpus + launch.data_parallel
    requests = {"cpu": "500m" if is_small else str(cpus), "memory": f"{memory_gib + tier_gib}Gi"}
    limits = {"cpu": str(4 * cpus)}
    if not any(map(_KEEPS_MORE_ON_HOST.match, launch.args)):
        limits["memory"] = f"{limit_gib + tier_gib}Gi"
    if facts and keeps_download:
        requests["ephemeral-storage"] = f"{disk_gib(facts) + _SCRATCH_GIB}Gi"
    return {"requests": requests, "limits": limits}


def disk_bytes(facts: ModelFacts) -> float:
    """For one download."""
    return facts.download_bytes * _DISK_MARGIN


def disk_gib(facts: ModelFacts) -> int:
    return math.ceil(disk_bytes(facts) / _GIB)


def yield_to_user(pod: Object, overrides: Object, *, is_off_gpus: bool) -> None:
    """Once `overrides` is merged into this pod's spec, our figures follow those that it states."""
    stated = {it["name"]: it.get("resources") or {} for it in _containers(overrides)}
    for container in _containers(pod):
        if not container.get("resources"):
            continue
        requests, limits = (field_at(container, dict, "resources", it) for it in _SIDES)
        theirs = stated.get(container["name"], {})
        their_requests, their_limits = (theirs.get(it) or {} for it in _SIDES)
        for name in ("cpu", "memory", "ephemeral-storage"):
            if name in their_limits:
                if name in limits and name not in their_requests:
                    requests.pop(name, None)  # Kubernetes then requests the whole limit.
            elif is_off_gpus and container is engine_container(pod):
                limits.pop(name, None)  # It computes on the host.
            elif name in limits and name in requests and name in their_requests:
                twice = math.ceil(2 * _amount(requests[name]))
                limits[name] = limits[name] if _amount(limits[name]) >= twice else str(twice)


def _containers(pod: Object) -> list[Object]:
    return [*(pod.get("initContainers") or ()), *(pod.get("containers") or ())]


def _amount(quantity: object) -> Fraction:
    try:
        return Fraction(parse_quantity(str(quantity)))  # type: ignore[no-untyped-call]
    except (ValueError, ArithmeticError):
        message = f"spec.podTemplate: {quantity!r} is not a quantity, such as 500m or 8Gi."
        raise RenderError(message) from None
