"""Which node a keeper goes on, and how much of a node's disk keepers may take. Pure."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from tokenyard_core.kube.resources import Object
from tokenyard_operator.cluster.fields import requests_of
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.controllers.packing.seats import Seating

DISK = "ephemeral-storage"
MOST_DISK_SHARE = 0.5
"""For the keepers of Models that sleep or are about to start."""
SPARE_DISK_SHARE = 0.25
"""For those that only speed up a further replica."""
_SHORTAGES = tuple(f"Insufficient {name}" for name in (DISK, "cpu", "memory"))
_EXCEEDED = re.compile(r"exceeded quota: .*?requested: (.*?), used: ")
_HELD = re.compile(rf"((requests|limits)\.)?(cpu|memory|{DISK})|(count/)?pods")


def suits(node: NodeHardware, template: Object) -> bool:
    """Whether it is open to these engine pods, by their selector and their required labels."""
    pod = template["spec"]
    affinity = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return pod.get("nodeSelector", {}).items() <= node.labels.items() and any(
        all(_matches(node.labels, rule) for rule in term.get("matchExpressions", ()))
        for term in affinity["nodeSelectorTerms"]
    )


def _matches(labels: Mapping[str, str], rule: Object) -> bool:
    key, values = rule.get("key"), rule.get("values") or ()
    holds = {"In": labels.get(key or "") in values, "Exists": key in labels}
    holds |= {"NotIn": not holds["In"], "DoesNotExist": not holds["Exists"]}
    return holds.get(rule.get("operator", ""), True)


def is_tainted(node: NodeHardware, template: Object) -> bool:
    """Whether it would turn these pods away."""
    tolerations = template["spec"].get("tolerations", ())
    return any(
        not any(_tolerates(each, taint) for each in tolerations)
        for taint in node.taints
        if taint.get("effect") != "PreferNoSchedule"
    )


def _tolerates(toleration: Object, taint: Object) -> bool:
    is_any_value = toleration.get("operator") == "Exists"
    return all(toleration.get(it) in (None, "", taint.get(it)) for it in ("key", "effect")) and (
        is_any_value or toleration.get("value", "") == taint.get("value", "")
    )


def hold_quota(refusal: str) -> bool:
    """Whether keepers take some of all that a refused pod lacks. They take no GPU."""
    found = _EXCEEDED.search(refusal)
    amounts = found[1].split(",") if found else ()
    return bool(found) and all(_HELD.fullmatch(each.partition("=")[0]) for each in amounts)


def is_within(node: NodeHardware, kept_bytes: float, share: float) -> bool:
    return kept_bytes <= share * node.allocatable.get(DISK, 0)


def choose(
    seating: Seating,
    template: Object,
    disk: int,
    share: float,
    kept: Counter[str],
    expected_gpus: Counter[str],
    own_nodes: Collection[str],
    barred: Collection[str],
) -> str | None:
    """Where the Model runs, or else where packing would put it: on the fullest node with room.

    `kept` has the bytes of other keepers, and `expected_gpus` what their Models are about to take.
    """
    gpus = requests_of(template["spec"]).get(seating.resource, 1)
    options = []
    for name, node in seating.nodes.items():
        free = seating.free(name)
        copies = 1 if name in own_nodes else 2  # An engine's pod has one of its own.
        has_room = is_within(node, kept[name] + disk, share) and (
            kept[name] + copies * disk <= free[DISK]
        )
        is_open = name not in barred and not is_tainted(node, template)
        if is_open and (has_room or not disk) and suits(node, template):
            free_gpus = free[seating.resource] - expected_gpus[name]
            options.append((name not in own_nodes, free_gpus < gpus, free_gpus, kept[name], name))
    return min(options)[-1] if options else None


def in_the_way(seatings: Mapping[str, Seating], pods: Iterable[Pod]) -> set[str]:
    """For each pod that waits for what keepers may hold, a node that would seat it without them."""
    return {
        seats[0]
        for pod in pods
        if pod.is_live and any(words in (pod.unschedulable or "") for words in _SHORTAGES)
        if pod.pool in seatings and (seats := seatings[pod.pool].seats_for(pod))
    }
