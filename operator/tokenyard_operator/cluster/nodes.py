"""What the nodes of each pool say of their GPUs. Pure."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from tokenyard_core.kube.resources import QUARANTINE_LABEL, Object, condition_of
from tokenyard_core.latency.gpu_catalogue import find_gpu
from tokenyard_core.specs import GPUPool
from tokenyard_core.specs.status import NodeType
from tokenyard_operator.cluster.fields import amounts_of, number_in

_PRODUCT_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)
_COUNT_LABEL = "nvidia.com/gpu.count"
"""With DRA, a node's capacity has no GPUs."""
_NOTICE_TAINTS = {
    "cloud.google.com/impending-node-termination",
    "karpenter.sh/disrupted",
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/rebalance-recommendation",
    "aws-node-termination-handler/asg-lifecycle-termination",
    "remediator.kubernetes.azure.com/unschedulable",
}


@dataclass(frozen=True, slots=True)
class NodeHardware:
    labels: Mapping[str, str]
    devices: Mapping[str, int]
    """By resource name."""
    name: str = ""
    allocatable: Mapping[str, float] = field(default_factory=dict)
    takes_pods: bool = True
    """It is ready, and neither cordoned nor quarantined."""
    has_notice: bool = False
    """Were it a spot node, it would be about to go."""
    taints: tuple[Object, ...] = ()

    @classmethod
    def read(cls, obj: Object) -> Self | None:
        """None for a node without a GPU."""
        labels = obj["metadata"].get("labels", {})
        capacity = obj.get("status", {}).get("capacity", {})
        devices = {name: n for name in capacity if "/" in name and (n := number_in(capacity, name))}
        if not devices and _COUNT_LABEL not in labels:
            return None
        # A GPU node has about a hundred labels, and most are the same on every node.
        shared = {sys.intern(key): sys.intern(value) for key, value in labels.items()}
        is_up = condition_of(obj, "Ready").get("status") == "True"
        is_open = is_up and not obj.get("spec", {}).get("unschedulable")
        has_notice = _has_notice(obj)
        return cls(
            shared,
            devices,
            obj["metadata"].get("name", ""),
            amounts_of(obj.get("status", {}).get("allocatable", capacity)),
            takes_pods=is_open and not has_notice and QUARANTINE_LABEL not in labels,
            has_notice=has_notice or not is_open,
            taints=tuple(obj.get("spec", {}).get("taints") or ()),
        )

    @property
    def product(self) -> str | None:
        return next((self.labels[key] for key in _PRODUCT_LABELS if key in self.labels), None)

    def gpus(self, resource_name: str) -> int:
        if resource_name in self.devices:
            return self.devices[resource_name]
        is_claimed = not any(name.startswith("nvidia.com/") for name in self.devices)
        is_counted = is_claimed and resource_name == "nvidia.com/gpu"
        return (number_in(self.labels, _COUNT_LABEL) or 0) if is_counted else 0


def _has_notice(node: Object) -> bool:
    """AKS has one condition for every kind of event, some of which only pause the machine."""
    event = condition_of(node, "VMEventScheduled")
    return (
        any(taint["key"] in _NOTICE_TAINTS for taint in node.get("spec", {}).get("taints") or ())
        or condition_of(node, "PreemptScheduled").get("status") == "True"
        or (event.get("status") == "True" and "Preempt" in event.get("message", ""))
    )


def node_type(
    pool: GPUPool, nodes: Iterable[NodeHardware], selector: Mapping[str, object]
) -> NodeType | None:
    """Of the nodes of `pool` that also match `selector`. None if there are none.

    A pod may land on any of them, so the card is the one with the least memory.
    """
    resource = pool.spec.resource_name
    wanted = {**pool.spec.node_selector, **selector}.items()
    members = [
        node
        for node in nodes
        if node.gpus(resource) and all(node.labels.get(key) == value for key, value in wanted)
    ]
    if not members:
        return None
    cards = {name: find_gpu(name) for name in {node.product for node in members} if name}
    by_memory = sorted((card.memory_gib, name) for name, card in cards.items() if card)
    product = by_memory[0][1] if by_memory else None
    # A count that only larger cards reach would still leave the pod a node.
    gpus = max(node.gpus(resource) for node in members)
    return NodeType(pool=pool.name, gpus=gpus, accelerator=product, mixed=len(cards) > 1)
