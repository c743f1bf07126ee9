"""The Deployment, or the groups, that run one offering of a role. Pure."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from tokenyard_autoscaler.solver.placement import Ledger
from tokenyard_core.kube.resources import Key, Object
from tokenyard_core.specs import GPUPool, Model, ModelSpec
from tokenyard_operator.cluster import kinds
from tokenyard_operator.cluster.events import Event
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.cluster.writes import Removal
from tokenyard_operator.controllers.model import multi_node, rollout
from tokenyard_operator.controllers.model.diagnosis import (
    Diagnosis,
    Logs,
    ReadyReason,
    diagnose,
    evictions,
    worst,
)
from tokenyard_operator.controllers.model.multi_node import Group
from tokenyard_operator.controllers.model.role import RunnableRole
from tokenyard_operator.controllers.model.rollout import imposed
from tokenyard_operator.controllers.model.rollout.assignments import Assignment
from tokenyard_operator.controllers.model.workload import Workload
from tokenyard_operator.render import devices, objects, own_image
from tokenyard_operator.render.multi_node import stateful_set

_CREATION_LIMIT_S = 15.0


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanContext:
    """What is the same for every Model in one pass."""

    pools: Mapping[str, GPUPool]
    spare: Ledger
    """A rollout borrows its extra replica from this."""
    logs: Logs
    fragmentation: Mapping[Key, str]
    """What to add to the diagnosis of a pod that fits no node."""
    own_image: str
    now: float


@dataclass(slots=True)
class PendingChanges:
    """What one call of `converge` gathers, offering by offering."""

    apply: list[Object] = field(default_factory=list)
    delete: list[Removal] = field(default_factory=list)
    shrink: dict[Key, int] = field(default_factory=dict)
    marks: dict[Key, bool] = field(default_factory=dict)
    findings: list[Diagnosis] = field(default_factory=list)
    starting: list[Pod] = field(default_factory=list)
    """Pods of the current revision that are wanted, and are not ready."""


def run(
    steps: PendingChanges,
    workload: Workload,
    runnable: RunnableRole[Object],
    assigned: Assignment,
    wanted: multi_node.DesiredGroups,
    context: PlanContext,
) -> None:
    run_it = _run_groups if assigned.offering.shape.nodes > 1 else _run_deployment
    run_it(steps, workload, runnable, assigned, wanted, context)


def run_last(
    steps: PendingChanges,
    workload: Workload,
    runnable: RunnableRole[Object],
    assigned: Assignment,
    wanted: multi_node.DesiredGroups,
    context: PlanContext,
) -> bool:
    """For the one replica that an imposed change may not stop. False if it cannot even begin."""
    pod = next(each for each in assigned.pods if each.is_ready)
    if wanted.may_exceed_replicas or imposed.has_begun(assigned, wanted.revision):
        run(steps, workload, runnable, assigned, replace(wanted, may_give_way=False), context)
        if imposed.lacks_room(assigned, steps.starting, context.now):
            causes = [diagnose(each, runnable.model, context.logs) for each in steps.starting]
            cause = worst([*steps.findings, *causes] or [progress(runnable.model.spec, 1, False)])
            steps.findings.append(imposed.blocked(pod, cause.message))
        return True
    if assigned.deployment and assigned.deployment.replicas != 1:
        steps.shrink[assigned.deployment.key] = 1
    cause_text = (
        f"The pool {assigned.offering.pool} is at its maxGPUs, or the power budget is used."
    )
    steps.findings.append(imposed.blocked(pod, cause_text))
    return False


def _run_deployment(
    steps: PendingChanges,
    workload: Workload,
    runnable: RunnableRole[Object],
    assigned: Assignment,
    wanted: multi_node.DesiredGroups,
    context: PlanContext,
) -> None:
    live, pods = assigned.deployment, assigned.pods
    image = own_image.choose(context.own_image, live, wanted.revision, pods)
    annotations = {kinds.OWN_IMAGE_ANNOTATION: image}
    declared = workload.model.parsed
    if runnable.model.spec.adapters and isinstance(declared, Model) and not declared.spec.adapters:
        annotations[kinds.ADAPTERS_ANNOTATION] = "true"
    deployment = objects.deployment(
        workload.model.raw,
        own_image.filled_in(runnable.templates[assigned.offering.name], image),
        wanted.replicas,
        rollout.choose_strategy(
            live, pods, wanted.revision, context.now, may_exceed_replicas=wanted.may_exceed_replicas
        )
        if wanted.may_give_way
        else rollout.START_FIRST,
        annotations,
        assigned.slot,
    )
    if live is None or not (live.is_terminating or live.applied.matches(deployment)):
        steps.apply += devices.claim_templates(workload.model.raw, deployment["spec"]["template"])
        steps.apply.append(deployment)

    current = [pod for pod in pods if pod.revision == wanted.revision]
    if sum(pod.is_ready for pod in current) < wanted.replicas:
        steps.starting += [pod for pod in current if not pod.is_ready]
        evicted = [pod for pod in workload.evicted if pod.revision == wanted.revision]
        steps.findings += evictions(evicted, current)
        if live and live.create_failure:
            steps.findings.append(Diagnosis(ReadyReason.POD_REJECTED, live.create_failure))


def _run_groups(
    steps: PendingChanges,
    workload: Workload,
    runnable: RunnableRole[Object],
    assigned: Assignment,
    wanted: multi_node.DesiredGroups,
    context: PlanContext,
) -> None:
    model, offering, existing = workload.model, assigned.offering, assigned.groups
    nodes = offering.shape.nodes
    changes = multi_node.arrange(existing, wanted, context.now)

    def rendered(name: str, image: str, failures: int, marks: Mapping[str, str]) -> Object:
        template = own_image.filled_in(runnable.templates[offering.name], image)
        members = 0 if kinds.RETRY_ANNOTATION in marks else nodes
        annotations = {kinds.OWN_IMAGE_ANNOTATION: image, kinds.ATTEMPTS_ANNOTATION: str(failures)}
        return stateful_set(model.raw, name, template, members, {**annotations, **marks})

    steps.delete += map(_removal, changes.delete)
    if changes.create:
        # Never a name that was used before: the pods of that group may still be draining.
        name = objects.object_name(
            model.key[1], offering.pool, unique_by=[context.now, offering.name]
        )
        steps.apply += devices.claim_templates(model.raw, runnable.templates[offering.name])
        steps.apply.append(rendered(name, context.own_image, changes.failed_placements, {}))
    for group in existing:
        live = group.controller
        if group in changes.delete or live.revision != wanted.revision:
            continue
        failures = live.failed_placements + (group.name in changes.park)
        marks = {}
        if retry_at := changes.park.get(group.name, live.retry_at):
            marks[kinds.RETRY_ANNOTATION] = f"{retry_at:.0f}"
            if group.eviction:
                marks[kinds.EVICTION_ANNOTATION] = group.eviction
        elif formed := live.formed or (group.fingerprint if group.is_ready else None):
            marks[kinds.FORMED_ANNOTATION] = formed
        if not live.applied.matches(
            updated := rendered(group.name, live.own_image, failures, marks)
        ):
            steps.apply.append(updated)
        steps.starting += [pod for pod in group.members if pod.is_live and not pod.is_ready]
        steps.findings += _group_findings(group, nodes, context.now)


def _removal(group: Group) -> Removal:
    event = Event("GroupReplaced", f"Group {group.name} is replaced: {group.loss}.")
    return Removal(kinds.STATEFUL_SETS, group.controller.key, event if group.loss else None)


def _group_findings(group: Group, nodes: int, now: float) -> Iterator[Diagnosis]:
    if group.eviction:
        yield Diagnosis(
            ReadyReason.EVICTED,
            f"Group {group.name} is tried again within 15 minutes. Its pod {group.eviction}",
        )
    elif group.is_parked:
        yield Diagnosis(
            ReadyReason.UNSCHEDULABLE,
            f"Group {group.name} found room on only some of the {nodes} nodes that it needs, and "
            "gave its GPUs back. It is tried again within 15 minutes; add nodes to its pool.",
        )
    # A StatefulSet, unlike a Deployment, tells only in its Events why its pods are refused.
    elif not group.members and now - group.controller.created_at > _CREATION_LIMIT_S:
        yield Diagnosis(
            ReadyReason.POD_REJECTED,
            f"Group {group.name} has no pods; "
            f"`kubectl describe statefulset {group.name}` says why.",
        )


def progress(spec: ModelSpec, replicas: int, is_complete: bool) -> Diagnosis:
    if not is_complete:
        return Diagnosis(ReadyReason.STARTING, "Waiting for pods to be created.")
    if replicas == 0 and spec.may_sleep:
        return Diagnosis(ReadyReason.SCALED_TO_ZERO, "It is idle, and the next request wakes it.")
    if replicas == 0:
        return Diagnosis(ReadyReason.SCALED_TO_ZERO, "spec.replicas is 0.")
    return Diagnosis(ReadyReason.READY, f"{replicas} of {replicas} replicas are ready.")
