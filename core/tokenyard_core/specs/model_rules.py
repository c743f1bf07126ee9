"""What a Model may not ask for: what its engine lacks, and features that exclude each other."""

from collections.abc import Callable
from typing import Any

from tokenyard_core.engines import ENGINES, Feature
from tokenyard_core.engines.flags import flag_name
from tokenyard_core.specs.schema import Rule


def _needs(feature: Feature, field: str, cel: str, is_asked: Callable[[Any], object]) -> Rule:
    able = [name for name, engine in ENGINES.items() if feature in engine.features]
    return Rule(
        field,
        f"this engine lacks {feature.value}; change {field}, or set engine.name to "
        + " or ".join(able),
        f"!({cel}) || self.engine.name in {able}",
        lambda spec: not is_asked(spec) or spec.engine.name in able,
    )


def _unshared(field: str, why: str, cel: str, is_asked: Callable[[Any], object]) -> Rule:
    return Rule(
        field,
        f"{why}; remove {field}, or gpuSharing",
        f"!has(self.gpuSharing) || !({cel})",
        lambda spec: not (spec.gpu_sharing and is_asked(spec)),
    )


_SPANS_NODES = "has(self.parallelism) && self.parallelism.nodes > 1"
_TRANSFER_FLAG = "--kv-transfer-config"

MODEL_RULES = (
    _needs(
        Feature.STORED_RESPONSES,
        "storedResponses",
        "self.storedResponses",
        lambda it: it.stored_responses,
    ),
    _needs(
        Feature.KV_EVENTS,
        "routing.kvEvents",
        "self.routing.kvEvents",
        lambda it: it.routing.kv_events,
    ),
    _needs(
        Feature.GGUF,
        "source",
        "self.source.endsWith('.gguf')",
        lambda it: it.source.endswith(".gguf"),
    ),
    _needs(
        Feature.TENSOR_PARALLEL,
        "parallelism.tensor",
        "has(self.parallelism) && self.parallelism.tensor > 1",
        lambda it: it.split.tensor > 1,
    ),
    _needs(
        Feature.TENSOR_PARALLEL,
        "parallelism",
        "has(self.parallelism) && (has(self.parallelism.data) && self.parallelism.data > 1 "
        "|| has(self.parallelism.expert) && self.parallelism.expert)",
        lambda it: it.split.data > 1 or it.split.expert,
    ),
    _needs(
        Feature.QUANTIZATION,
        "quantization",
        "has(self.quantization) && self.quantization != 'none'",
        lambda it: it.quantization == "fp8",
    ),
    _needs(Feature.GROUPS, "parallelism.nodes", _SPANS_NODES, lambda it: it.split.nodes > 1),
    _needs(Feature.KV_CACHE, "kvCache", "has(self.kvCache)", lambda it: it.kv_cache),
    _needs(Feature.ADAPTERS, "adapters", "has(self.adapters)", lambda it: it.adapters),
    _needs(
        Feature.ROLES, "disaggregation", "has(self.disaggregation)", lambda it: it.disaggregation
    ),
    Rule(
        "kvCache",
        "the KV cache passes through one node's memory; remove kvCache, or parallelism.nodes",
        f"!has(self.kvCache) || !({_SPANS_NODES})",
        lambda it: not it.kv_cache or it.split.nodes == 1,
    ),
    Rule(
        "adapters",
        "a sidecar loads adapters on one node; remove adapters, or parallelism.nodes",
        f"!has(self.adapters) || !({_SPANS_NODES})",
        lambda it: not it.adapters or it.split.nodes == 1,
    ),
    Rule(
        "disaggregation",
        "a role's replica runs on one node; remove disaggregation, or parallelism.nodes",
        f"!has(self.disaggregation) || !({_SPANS_NODES})",
        lambda it: not it.disaggregation or it.split.nodes == 1,
    ),
    Rule(
        "disaggregation.transfer",
        "a transfer through the cache needs one; set kvCache, or use transfer: nixl",
        "!has(self.disaggregation) || self.disaggregation.transfer != 'cache' || has(self.kvCache)",
        lambda it: not it.disaggregation or it.disaggregation.transfer != "cache" or it.kv_cache,
    ),
    Rule(
        "engine.args",
        f"kvCache and disaggregation set {_TRANSFER_FLAG}; remove it",
        "!(has(self.kvCache) || has(self.disaggregation)) || !has(self.engine.args) || "
        f"self.engine.args.all(a, !a.replace('_', '-').startsWith('{_TRANSFER_FLAG}'))",
        lambda it: (
            not (it.kv_cache or it.disaggregation)
            or not any(flag_name(each).startswith(_TRANSFER_FLAG) for each in it.engine.args)
        ),
    ),
    _needs(Feature.SLEEP, "gpuSharing", "has(self.gpuSharing)", lambda it: it.gpu_sharing),
    _unshared(
        "parallelism",
        "Models share single GPUs",
        "has(self.parallelism) && (self.parallelism.tensor > 1 || self.parallelism.pipeline > 1 "
        "|| has(self.parallelism.data) && self.parallelism.data > 1)",
        lambda it: it.split.gpus > 1,
    ),
    _unshared(
        "disaggregation",
        "an engine that transfers KV cannot sleep",
        "has(self.disaggregation)",
        lambda it: it.disaggregation,
    ),
    _unshared(
        "kvCache",
        "sleeping Models take the host memory that the KV cache would",
        "has(self.kvCache)",
        lambda it: it.kv_cache,
    ),
    _unshared(
        "adapters",
        "a shared pod has no sidecar to load adapters",
        "has(self.adapters)",
        lambda it: it.adapters,
    ),
    _unshared(
        "routing.kvEvents",
        "a shared pod publishes no KV events",
        "self.routing.kvEvents",
        lambda it: it.routing.kv_events,
    ),
    _unshared(
        "storedResponses",
        "stored responses would be lost whenever the Model moves",
        "self.storedResponses",
        lambda it: it.stored_responses,
    ),
    _unshared(
        "replicas",
        "a Model that shares GPUs gets replicas by its demand",
        "has(self.replicas)",
        lambda it: it.replicas is not None,
    ),
    _unshared(
        "scaling.policy",
        "a Model that shares GPUs is scaled by the slo policy",
        "has(self.scaling.policy) && self.scaling.policy != 'slo'",
        lambda it: it.scaling.policy not in (None, "slo"),
    ),
    _unshared(
        "scaling.minReplicas",
        "a quiet Model has one place on a shared GPU, which counts as one replica",
        "self.scaling.minReplicas > 1",
        lambda it: it.scaling.min_replicas > 1,
    ),
)
