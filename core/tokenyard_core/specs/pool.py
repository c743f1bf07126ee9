"""The GPUPool resource: one kind of GPU, where to find it and what it costs."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from tokenyard_core.engines import Engine
from tokenyard_core.specs.resource import Resource
from tokenyard_core.specs.schema import (
    DNS_NAME,
    LABEL_KEY,
    LABEL_WORD,
    Checked,
    Image,
    LabelKey,
    LabelValue,
    Name,
    ObjectName,
    Quantity,
    Rule,
    Spec,
    matching,
    unique,
)

_AMD_CARD = re.compile(r"(?i)amd|radeon|instinct|(?<![a-z])mi[0-9]{2}")


def _check_selector_keys(selector: Mapping[str, str]) -> None:
    for key in selector:
        if not re.fullmatch(LABEL_KEY, key):
            raise ValueError(f"{key!r} is not a label key, such as example.com/gpu-type")


NodeSelector = Annotated[
    dict[str, LabelValue],
    Field(max_length=32),
    Checked(
        _check_selector_keys,
        **{
            "x-kubernetes-validations": [
                {
                    "rule": f"self.all(key, key.matches(r'^{LABEL_KEY}$'))",
                    "message": "each key must be a label key, such as example.com/gpu-type",
                }
            ]
        },
    ),
]


class Toleration(Spec):
    key: LabelKey | None = None
    """The taint's key. Unset, with `operator: Exists`, every taint is tolerated."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Whether the taint must have `value`, or may have any."""
    value: LabelValue | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Unset, any."""
    toleration_seconds: int | None = Field(default=None, ge=0, le=2**31 - 1)
    """How long a pod stays on a node after it gets a `NoExecute` taint. Unset, for ever."""

    rules = (
        Rule(
            "operator",
            "a toleration without a key needs operator: Exists",
            "has(self.key) || self.operator == 'Exists'",
            lambda it: it.key is not None or it.operator == "Exists",
        ),
        Rule(
            "value",
            "operator: Exists takes no value; remove it, or use operator: Equal",
            "self.operator != 'Exists' || !has(self.value) || self.value == ''",
            lambda it: it.operator != "Exists" or not it.value,
        ),
        Rule(
            "tolerationSeconds",
            "tolerationSeconds needs effect: NoExecute",
            "!has(self.tolerationSeconds) || (has(self.effect) && self.effect == 'NoExecute')",
            lambda it: it.toleration_seconds is None or it.effect == "NoExecute",
        ),
    )


class EngineImages(Spec):
    vllm: Image | None = None
    """vLLM's. Unset, the CUDA image, or the ROCm one on AMD's cards."""
    sglang: Image | None = None
    """SGLang's. Unset, the CUDA image. On AMD it must be set, since each card has its own."""
    llamacpp: Image | None = None
    """llama.cpp's. Unset, the CUDA image, or the ROCm one on AMD's cards."""


class Quota(Spec):
    namespace: Name
    """The namespace whose Models it counts."""
    guaranteed_gpus: int | None = Field(default=None, ge=0, le=1_000_000, alias="guaranteedGPUs")
    """The GPUs that they can always have. Others borrow those that they leave idle."""
    max_gpus: int | None = Field(default=None, ge=0, le=1_000_000, alias="maxGPUs")
    """The most GPUs that they may take together. Unset, no limit but the pool's."""

    rules = (
        Rule(
            "guaranteedGPUs",
            "guaranteedGPUs is over this quota's maxGPUs; lower it, or raise maxGPUs",
            "!has(self.guaranteedGPUs) || !has(self.maxGPUs) "
            "|| self.guaranteedGPUs <= self.maxGPUs",
            lambda it: it.max_gpus is None or (it.guaranteed_gpus or 0) <= it.max_gpus,
        ),
    )


class GPUPoolSpec(Spec):
    accelerator: (
        Annotated[
            str,
            Field(max_length=63),
            matching(r"[A-Za-z0-9][A-Za-z0-9 ._-]*", "a GPU type, such as H100 or A100-80GB"),
        ]
        | None
    ) = None
    """The GPU type, such as `H100`. It says which models fit, and about how fast they run. Unset,
    it is read from the pool's nodes."""
    node_selector: NodeSelector = Field(default={})
    """The labels of the pool's nodes."""
    tolerations: list[Toleration] = Field(default=[], max_length=32)
    """The taints of the pool's nodes that engine pods tolerate."""
    stated_resource_name: (
        Annotated[
            str,
            Field(max_length=317),
            matching(f"{DNS_NAME}/{LABEL_WORD}", "an extended resource, such as nvidia.com/gpu"),
        ]
        | None
    ) = Field(default=None, alias="resourceName")
    """The extended resource by which a pod asks for these GPUs. Unset, `nvidia.com/gpu`, or
    `amd.com/gpu` for AMD's cards."""
    device_class_name: ObjectName | None = None
    """A DeviceClass, such as `gpu.nvidia.com`. Pods then claim their GPUs by Dynamic Resource
    Allocation, which needs Kubernetes 1.34."""
    runtime_class_name: ObjectName | None = None
    """The RuntimeClass that gives containers their GPUs, where the default one does not."""
    engine_images: EngineImages = Field(default_factory=EngineImages)
    """The image of each engine on these nodes. A Model's `engine.image` comes first."""
    price_per_hour: float | None = Field(default=None, ge=0, le=1_000_000)
    """The price of one GPU for an hour, in the same currency for every pool."""
    spot: bool = Field(default_factory=bool)
    """Its nodes may be taken away at short notice. A Model that has other pools too keeps enough
    there to ride that out, and starts replacements there at the first notice."""
    max_gpus: int | None = Field(default=None, ge=0, le=1_000_000, alias="maxGPUs")
    """The most GPUs that all Models together may take from the pool. Unset, no limit."""
    quotas: Annotated[list[Quota], unique("namespace")] = Field(
        default_factory=list, max_length=256
    )
    """Each namespace's guarantee and ceiling. A namespace that is not listed has neither."""
    gpus_per_node: int | None = Field(default=None, ge=1, le=64)
    """The GPUs in each node, which is the most that one pod can take. Unset, it is read from the
    pool's nodes."""
    host_memory_per_gpu: Quantity | None = Field(default=None, alias="hostMemoryPerGPU")
    """The host memory that a pod may take with each GPU, in which Models that share it sleep.
    Unset, it is read from the pool's nodes, or else taken to be twice the GPU's."""
    cache_path: (
        Annotated[
            str,
            Field(max_length=255),
            matching(r"(?:/[A-Za-z0-9_][A-Za-z0-9._-]*)+", "a folder, such as /mnt/nvme/models"),
        ]
        | None
    ) = None
    """A folder on each node, in which the pods of a namespace share downloads. They mount it as a
    `hostPath`, which the `baseline` Pod Security level forbids."""

    rules = (
        Rule(
            "quotas",
            "the guarantees must fit in the pool; set its maxGPUs to at least their sum",
            "!has(self.quotas) || self.quotas.map(it, has(it.guaranteedGPUs) ? it.guaranteedGPUs "
            ": 0).sum() <= (has(self.maxGPUs) ? self.maxGPUs : 0)",
            lambda it: sum(each.guaranteed_gpus or 0 for each in it.quotas) <= (it.max_gpus or 0),
        ),
    )

    @property
    def vendor(self) -> Literal["nvidia", "amd"]:
        if self.stated_resource_name:
            return "amd" if self.stated_resource_name.startswith("amd.com/") else "nvidia"
        names = [self.device_class_name or "", *self.node_selector]
        is_amd = any("amd.com" in name for name in names)
        return "amd" if is_amd or _AMD_CARD.search(self.accelerator or "") else "nvidia"

    @property
    def resource_name(self) -> str:
        return self.stated_resource_name or f"{self.vendor}.com/gpu"

    def allows(self, gpus: int, namespace: str) -> bool:
        """Whether the namespace may ever have so many."""
        limits = [self.max_gpus, *(it.max_gpus for it in self.quotas if it.namespace == namespace)]
        return all(most is None or gpus <= most for most in limits)

    def image_of(self, engine: Engine) -> str | None:
        """None if the engine runs from tokenyard's own image, or has none for these cards."""
        stock = engine.rocm_image if self.vendor == "amd" else engine.image
        return self.engine_images.model_dump().get(engine.name) or stock


class GPUPool(Resource):
    """A set of nodes with one type of GPU, which Models in any namespace may use."""

    kind: Literal["GPUPool"]
    spec: GPUPoolSpec
    """The GPUs, where to find them and what they cost."""
