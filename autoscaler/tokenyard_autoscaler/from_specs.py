"""What `step` is told of a Model and a GPUPool."""

from collections.abc import Iterable

from tokenyard_autoscaler.observed import Pool, Quota, Scaling, Sharing, Standing, Targets
from tokenyard_core.durations import parse_duration_s
from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube.priority_classes import PriorityClass, class_named
from tokenyard_core.offerings import gpu_of
from tokenyard_core.offerings.footprints import footprints
from tokenyard_core.quantities import parse_quantity_bytes
from tokenyard_core.specs import GPUPool, Model, ModelSpec

_LEAST_TARGET = 1e-9
"""Keeps a metric over its target finite."""


def scaling_of(spec: ModelSpec) -> Scaling:
    scaling = spec.scaling
    return Scaling(
        policy=spec.scaling_policy,
        replicas=1 if spec.replicas is None else spec.replicas,
        min_replicas=scaling.min_replicas,
        max_replicas=scaling.most_replicas,
        target=max(scaling.target or 1.0, _LEAST_TARGET),
        counts_queue="waiting" in (scaling.metric or ""),
        idle_s=parse_duration_s(scaling.idle_timeout),
        pending_s=parse_duration_s(scaling.pending_timeout),
    )


def targets_of(spec: ModelSpec) -> Targets:
    return Targets(spec.slo.ttft_s, spec.slo.tpot_s, spec.slo.attainment)


def standing_of(model: Model, classes: Iterable[PriorityClass]) -> Standing:
    namespace = model.metadata.namespace or "default"
    found = class_named(model.spec.priority_class, classes)
    return Standing(namespace, f"{namespace}/{model.name}", found.value, found.may_preempt)


def sharing_of(
    group: str, spec: ModelSpec, facts: ModelFacts | None, pools: Iterable[GPUPool]
) -> Sharing:
    return Sharing(group, footprints(facts, spec, pools))


def pool_of(pool: GPUPool, seen_host_bytes: float | None = None) -> Pool:
    """`seen_host_bytes` is what its nodes have for each GPU."""
    gpu, spec = gpu_of(pool), pool.spec
    quotas = tuple(Quota(it.namespace, it.guaranteed_gpus or 0, it.max_gpus) for it in spec.quotas)
    watts = gpu.watts if gpu else None
    stated = spec.host_memory_per_gpu
    host_bytes = parse_quantity_bytes(stated) if stated else seen_host_bytes
    return Pool(pool.name, spec.price_per_hour, spec.max_gpus, watts, quotas, spec.spot, host_bytes)
