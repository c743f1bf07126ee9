"""What must change so that one role of a Model runs as the autoscaler has decided. Pure."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tokenyard_autoscaler import Decision
from tokenyard_autoscaler.solver.placement import Ledger
from tokenyard_core.durations import parse_duration_s
from tokenyard_core.kube.resources import ENGINE_DEPLOYMENTS, Key, Object
from tokenyard_core.offerings import Offering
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
    failed_start,
    worst,
)
from tokenyard_operator.controllers.model.multi_node import Group
from tokenyard_operator.controllers.model.role import RunnableRole
from tokenyard_operator.controllers.model.rollout import contention, imposed, topology_change
from tokenyard_operator.controllers.model.rollout.assignments import (
    Assignment,
    assign,
    controllers,
    unassigned,
)
from tokenyard_operator.controllers.model.workload import Workload, no_such_pool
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


@dataclass(frozen=True, slots=True)
class RoleChanges:
    finding: Diagnosis
    replicas: Mapping[Offering, int] = field(default_factory=dict)
    """Empty if the role is held."""
    apply: Sequence[Object] = ()
    delete: Sequence[Removal] = ()
    shrink: Mapping[Key, int] = field(default_factory=dict)
    marks: Mapping[Key, bool] = field(default_factory=dict)
    """The pods to mark as first to go, or to unmark, before their Deployment shrinks."""
    is_held: bool = False
    is_settled: bool = False
    """Every wanted replica is ready, and no other runs."""
    is_waiting: bool = False
    """A change has not begun, for want of a turn, of room or of its weights."""
    places: Sequence[Object] = ()
    """The status of each engine that it has on a host."""
    hosted_names: Collection[str] = ()
    """The names that those serve."""


@dataclass(slots=True)
class _PendingChanges:
    """What one call of `converge` gathers, offering by offering."""

    apply: list[Object] = field(default_factory=list)
    delete: list[Removal] = field(default_factory=list)
    shrink: dict[Key, int] = field(default_factory=dict)
    marks: dict[Key, bool] = field(default_factory=dict)
    findings: list[Diagnosis] = field(default_factory=list)
    starting: list[Pod] = field(default_factory=list)
    """Pods of the current revision that are wanted, and are not ready."""


def remove(workload: Workload) -> list[Removal]:
    live = (each for each in workload.deployments if not each.is_terminating)
    return [
        *(Removal(ENGINE_DEPLOYMENTS, each.key) for each in live),
        *(Removal(kinds.STATEFUL_SETS, each.controller.key) for each in workload.groups),
    ]


def converge(
    workload: Workload,
    runnable: RunnableRole[Object],
    decision: Decision,
    context: PlanContext,
    pace: imposed.Pace,
) -> RoleChanges:
    spec = runnable.model.spec
    steps = _PendingChanges()
    if runnable.missing_pools:
        steps.findings.append(no_such_pool(runnable.missing_pools))
    if runnable.missing_cache:
        message = f"{runnable.missing_cache} Meanwhile it runs without the cache."
        steps.findings.append(Diagnosis(ReadyReason.NO_SUCH_CACHE, message))
    # Where nodes are what is short, the Pending pod says so in the scheduler's words.
    if decision.shortfall and decision.explanation.limit in ("maxGPUs", "powerBudget"):
        message = f"{contention.yielding(decision.contention)} {decision.shortfall}".strip()
        steps.findings.append(Diagnosis(ReadyReason.GPU_LIMIT, message))
    if decision.contention.awaits:
        steps.findings.append(
            Diagnosis(ReadyReason.STARTING, contention.waiting(decision.contention))
        )
    decided = {runnable.offerings[name]: count for name, count in decision.replicas.items()}
    assignments = assign(workload, list(decided))
    must_wait = pace.behind or pace.download
    if must_wait and (sizes := imposed.resize_only(workload, assignments, decided)) is not None:
        for each in assignments:
            steps.marks |= _marks(each, decided[each.offering], decision.drain)
        unready = (
            diagnose(it, runnable.model, context.logs) for it in workload.pods if not it.is_ready
        )
        faults = [each for each in (*steps.findings, *unready) if each.reason.is_fault]
        finding = worst([*faults, pace.download or imposed.queued(pace)])
        return RoleChanges(finding, decided, shrink=sizes, marks=steps.marks, is_waiting=True)
    last = imposed.last_to_serve(assignments, runnable) if pace.is_imposed else None
    is_waiting = False
    up_to_date = 0
    is_rolling = False
    ready_in: Counter[str] = Counter()
    missing_in: Counter[str] = Counter()
    for each in assignments:
        offering, replicas = each.offering, decided[each.offering]
        revision = runnable.revisions[offering.name]
        rolls = rollout.is_rolling(each.pods, revision)
        is_rolling |= rolls
        wanted = multi_node.DesiredGroups(
            replicas=replicas,
            revision=revision,
            may_exceed_replicas=rolls
            and context.spare.take(offering, 1, workload.model.key[0]) > 0,
            placement_limit_s=parse_duration_s(spec.scaling.pending_timeout),
            first_to_go=decision.drain,
        )
        ready = sum(pod.is_ready and pod.revision == revision for pod in each.pods)
        up_to_date += min(ready, replicas)
        ready_in[offering.pool] += ready
        missing_in[offering.pool] += max(replicas - ready, 0)
        steps.marks |= _marks(each, replicas, decision.drain)
        if each is last and replicas == 1:
            is_waiting = not _run_last(steps, workload, runnable, each, wanted, context)
        else:
            _run(steps, workload, runnable, each, wanted, context)

    wanted_replicas = sum(decision.replicas.values())
    is_complete = up_to_date == wanted_replicas
    findings = [*steps.findings, *(_why_unready(it, runnable, context) for it in steps.starting)]
    finding = worst(findings) if findings else _progress(spec, wanted_replicas, is_complete)
    is_autoscaled = spec.scaling_policy != "fixed"
    has_enough = is_autoscaled and up_to_date >= max(spec.scaling.min_replicas, 1)
    if has_enough and not is_rolling and finding.reason.comes_with_growth:
        message = f"{up_to_date} of {wanted_replicas} replicas are ready. {finding.message}"
        finding = replace(finding, reason=ReadyReason.SCALING, message=message)

    def still_serves(pool: str, pods: Sequence[Pod]) -> bool:
        """Of a pool that the Model has left."""
        # A pool that is gone was probably renamed, and its pods hold the very GPUs that the new
        # ones wait for.
        is_in_the_way = pool not in context.pools and any(
            rollout.waits_for_room(new, pods, context.now) for new in steps.starting
        )
        return any(pod.is_ready for pod in pods) and not is_in_the_way

    formers = unassigned(workload, assignments)
    for pool, former in formers.items():
        # The autoscaler keeps an offering that it could buy for as long as that is needed.
        given_up = has_enough and all(
            runnable.counted_as(pool, each.offering)
            in runnable.offerings.keys() - decision.replicas
            for each in former.deployed
        )
        if is_complete or given_up or pool in decision.contention.vacates:
            steps.delete += remove(former)
        elif pool in ready_in:
            starting = [pod for pod in steps.starting if pod.pool == pool]
            new = topology_change.Successors(
                missing=missing_in[pool], ready=ready_in[pool], starting=starting
            )
            _retire(steps, former, new, context.now)
        else:
            steps.delete += [it for it, pods in controllers(former) if not still_serves(pool, pods)]
    is_needed = pace.is_imposed and not (last or up_to_date) and (decided or decision.shortfall)
    is_out_of_power = decision.explanation.limit == "powerBudget" and decision.contention.yields_to
    lost = formers if is_out_of_power else decision.contention.vacates
    may_stay = [it for pool, it in formers.items() if pool not in lost]
    if is_needed and (spared := imposed.spare_last(may_stay, steps.delete)):
        removal, pod, sizes = spared
        steps.delete.remove(removal)
        steps.shrink |= sizes
        is_waiting = not decided
        if decided:
            finding = imposed.blocked(pod, finding.message)
        else:
            message = f"{decision.shortfall} Until then, its last replica keeps serving."
            finding = Diagnosis(ReadyReason.GPU_LIMIT, message)
    elif spec.may_sleep and decision.is_idle and not workload.is_prefill:
        finding = failed_start(workload.model) or finding
    is_settled = is_complete and len(workload.pods) == wanted_replicas
    return RoleChanges(
        finding,
        decided,
        steps.apply,
        steps.delete,
        steps.shrink,
        steps.marks,
        is_settled=is_settled,
        is_waiting=is_waiting and len(assignments) <= 1,
    )


def _why_unready(pod: Pod, runnable: RunnableRole[Object], context: PlanContext) -> Diagnosis:
    finding = diagnose(pod, runnable.model, context.logs)
    note = context.fragmentation.get(pod.key)
    return replace(finding, message=f"{note} {finding.message}") if note else finding


def _retire(
    steps: _PendingChanges, former: Workload, new: topology_change.Successors, now: float
) -> None:
    retirements = [topology_change.retire_groups(former.groups, new, now)]
    retirements += [
        topology_change.retire_pods(each, former.pods_of(each), new, now)
        for each in former.deployments
    ]
    for each in retirements:
        steps.delete += each.delete
        steps.shrink |= each.shrink


def _marks(assigned: Assignment, replicas: int, first_to_go: Collection[str]) -> dict[Key, bool]:
    if not (assigned.deployment and 0 < replicas < assigned.deployment.replicas):
        return {}
    pods = assigned.pods
    return {it.key: not it.is_marked for it in pods if it.is_marked != (it.key[1] in first_to_go)}


def _run(
    steps: _PendingChanges,
    workload: Workload,
    runnable: RunnableRole[Object],
    assigned: Assignment,
    wanted: multi_node.DesiredGroups,
    context: PlanContext,
) -> None:
    run = _run_groups if assigned.offering.shape.nodes > 1 else _run_deployment
    run(steps, workload, runnable, assigned, wanted, context)


def _run_last(
    steps: _PendingChanges,
    workload: Workload,
    runnable: RunnableRole[Object],
    assigned: Assignment,
    wanted: multi_node.DesiredGroups,
    context: PlanContext,
) -> bool:
    """For the one replica that an imposed change may not stop. False if it cannot even begin."""
    pod = next(each for each in assigned.pods if each.is_ready)
    if wanted.may_exceed_replicas or imposed.has_begun(assigned, wanted.revision):
        _run(steps, workload, runnable, assigned, replace(wanted, may_give_way=False), context)
        if imposed.lacks_room(assigned, steps.starting, context.now):
            causes = [diagnose(each, runnable.model, context.logs) for each in steps.starting]
            cause = worst([*steps.findings, *causes] or [_progress(runnable.model.spec, 1, False)])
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
    steps: _PendingChanges,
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
    steps: _PendingChanges,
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


def _progress(spec: ModelSpec, replicas: int, is_complete: bool) -> Diagnosis:
    if not is_complete:
        return Diagnosis(ReadyReason.STARTING, "Waiting for pods to be created.")
    if replicas == 0 and spec.may_sleep:
        return Diagnosis(ReadyReason.SCALED_TO_ZERO, "It is idle, and the next request wakes it.")
    if replicas == 0:
        return Diagnosis(ReadyReason.SCALED_TO_ZERO, "spec.replicas is 0.")
    return Diagnosis(ReadyReason.READY, f"{replicas} of {replicas} replicas are ready.")
