"""Which node is being freed in each pool, and which replicas must leave it. Pure.

1. A pod has waited for GPUs that are free, but on different nodes. One node gets a label that
   keeps smaller pods off it.
2. Once the label is seen, the pods in the way are *leaving*. `step` starts a successor for each,
   and stops it when that is ready.
3. The label goes when the pod has a node, or when nothing has happened for a minute.

Only a waiting pod starts this, so a pool in which everything runs is never rearranged.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tokenyard_core.kube.resources import RESERVED_LABEL, Key
from tokenyard_core.specs import GPUPool
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.controllers.packing.seats import Seating, reservation_for
from tokenyard_operator.render.objects import STARTUP_LIMIT_S

PATIENCE_S = 3.0
"""For the scheduler to notice a node that has just become free."""
STALL_S = 60.0
RETRY_NODE_AFTER_S = 3600.0


@dataclass(frozen=True, slots=True)
class Packing:
    """One pass's answer. `plan` hands it to the next; a new leader starts from the labels."""

    labels: Mapping[str, str | None] = field(default_factory=dict)
    """By node: the reservations to write, and None for those to remove."""
    leaving: Collection[Key] = ()
    notes: Mapping[Key, str] = field(default_factory=dict)
    """For each waiting pod, how its pool is fragmented."""
    progress_at: Mapping[str, float] = field(default_factory=dict)
    """By reserved node."""
    given_up_at: Mapping[str, float] = field(default_factory=dict)


def plan_packing(
    pools: Collection[GPUPool],
    nodes: Sequence[NodeHardware],
    pods: Collection[Pod],
    movable: Collection[Key],
    before: Packing,
    now: float,
) -> Packing:
    labelled = {it.name: it.labels[RESERVED_LABEL] for it in nodes if RESERVED_LABEL in it.labels}
    given_up_at = {
        node: at for node, at in before.given_up_at.items() if now - at < RETRY_NODE_AFTER_S
    }
    given_up_at |= {node: now for node, at in before.progress_at.items() if now - at > STALL_S}
    reserved: dict[str, str] = {}
    progress_at, notes, leaving = {}, {}, set[Key]()
    for pool in pools:
        if not (waiting := _waiting(pool, pods, now)):
            continue
        seating = Seating.of(pool, nodes, pods)
        taken = {*given_up_at, *reserved}
        chosen = _choose(seating, waiting, movable, {*labelled, *before.progress_at}, taken)
        for pod in waiting:
            notes[pod.key] = _note(pool, seating, pod, chosen[0] if chosen else None)
        if chosen:
            node, pod, in_the_way = chosen
            reserved[node] = str(reservation_for(pod.gpus(seating.resource)))
            if labelled.get(node) == reserved[node]:
                leaving |= {each.key for each in in_the_way}
            is_moving = _is_moving(node, in_the_way, pods, now)
            progress_at[node] = now if is_moving else before.progress_at.get(node, now)
    labels = {
        node: reserved.get(node)
        for node in {*labelled, *reserved}
        if labelled.get(node) != reserved.get(node)
    }
    return Packing(labels, leaving, notes, progress_at, given_up_at)


def _waiting(pool: GPUPool, pods: Collection[Pod], now: float) -> list[Pod]:
    """The highest priority first, and then the oldest."""
    resource = pool.spec.resource_name
    causes = f"Insufficient {resource}", "cannot allocate all claims"
    waiting = [
        pod
        for pod in pods
        if pod.is_live and pod.pool == pool.name and reservation_for(pod.gpus(resource))
        if any(cause in (pod.unschedulable or "") for cause in causes)
        and now - pod.created_at >= PATIENCE_S
    ]
    return sorted(waiting, key=lambda pod: (-pod.priority, pod.created_at, pod.key))


def _choose(
    seating: Seating,
    waiting: Sequence[Pod],
    movable: Collection[Key],
    reserved: Collection[str],
    barred: Collection[str],
) -> tuple[str, Pod, list[Pod]] | None:
    """A node, the pod that it is for, and those in the way. A reservation stands while it can."""
    for node in (it for it in seating.nodes if it in reserved and it not in barred):
        for pod in waiting:
            if (in_the_way := seating.in_the_way(node, pod, movable)) is not None:
                return node, pod, in_the_way
    # A pod that seems to have a seat is kept off it by something that no move would cure.
    for pod in (each for each in waiting if not seating.seats_for(each)):
        if found := seating.node_to_free(pod, movable, barred):
            return found, pod, seating.in_the_way(found, pod, movable) or []
    return None


def _is_moving(node: str, in_the_way: Sequence[Pod], pods: Collection[Pod], now: float) -> bool:
    """A successor is starting, or a pod is draining from the node."""
    models = {(pod.key[0], pod.model) for pod in in_the_way}
    starting = (pod for pod in pods if pod.is_live and pod.is_scheduled and not pod.is_ready)
    return any(pod.node == node and now < (pod.drains_until or 0) for pod in pods) or any(
        (pod.key[0], pod.model) in models and now - pod.created_at < STARTUP_LIMIT_S
        for pod in starting
    )


def _note(pool: GPUPool, seating: Seating, pod: Pod, node: str | None) -> str:
    free, gpus = seating.free_gpus, pod.gpus(seating.resource)
    action = f"Node {node} is being freed." if node else ""
    if not max(free, default=0) < gpus <= sum(free):
        return action
    return (
        f"The pool {pool.name} is fragmented: {sum(free)} GPUs are free, but at most {max(free)} "
        f"on one node, and a pod needs {gpus}. {action or 'No replica can move to free one.'}"
    )
