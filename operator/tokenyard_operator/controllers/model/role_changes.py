"""What must change so that one role of a Model runs as the autoscaler has decided. Pure."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tokenyard_autoscaler import Decision
from tokenyard_core.durations import parse_duration_s
from tokenyard_core.kube.resources import ENGINE_DEPLOYMENTS, Key, Object
from tokenyard_core.offerings import Offering
from tokenyard_core.specs import ModelSpec
from tokenyard_operator.cluster import kinds
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.cluster.writes import Removal
from tokenyard_operator.controllers.model import multi_node, rollout
from tokenyard_operator.controllers.model.diagnosis import (
    Diagnosis,
    ReadyReason,
    diagnose,
    failed_start,
    worst,
)
from tokenyard_operator.controllers.model.role import RunnableRole
from tokenyard_operator.controllers.model.rollout import contention, imposed, topology_change
from tokenyard_operator.controllers.model.rollout.assignments import (
    Assignment,
    assign,
    controllers,
    unassigned,
)
from tokenyard_operator.controllers.model.rollout.offering_changes import (
    PendingChanges,
    PlanContext,
    progress,
    run,
    run_last,
)
from tokenyard_operator.controllers.model.workload import Workload, no_such_pool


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


def remove(workload: Workload) -> list[Removal]:
    live = (each for each in workload.deployments if not each.is_terminating)
    return [
        *(Removal(ENGINE_DEPLOYMENTS, each.key) for each in live),
        *(Removal(kinds.STATEFUL_SETS, each.controller.key) for each in workload.groups),
    ]


@dataclass(slots=True)
class _Tally:
    """How far one role's offerings have come, counted during one call to `converge`."""

    up_to_date: int = 0
    is_rolling: bool = False
    is_waiting: bool = False
    ready_by_pool: Counter[str] = field(default_factory=Counter)
    missing_by_pool: Counter[str] = field(default_factory=Counter)

    def has_enough(self, spec: ModelSpec) -> bool:
        """Whether an autoscaled role runs its least number of new replicas."""
        is_autoscaled = spec.scaling_policy != "fixed"
        return is_autoscaled and self.up_to_date >= max(spec.scaling.min_replicas, 1)


def converge(
    workload: Workload,
    runnable: RunnableRole[Object],
    decision: Decision,
    context: PlanContext,
    pace: imposed.Pace,
) -> RoleChanges:
    steps = PendingChanges(findings=list(_obstacles(runnable, decision)))
    decided = {runnable.offerings[name]: count for name, count in decision.replicas.items()}
    assignments = assign(workload, list(decided))
    for each in assignments:
        steps.marks |= _marks(each, decided[each.offering], decision.drain)
    must_wait = pace.behind or pace.download
    if must_wait and (sizes := imposed.resize_only(workload, assignments, decided)) is not None:
        unready = (
            diagnose(it, runnable.model, context.logs) for it in workload.pods if not it.is_ready
        )
        faults = [each for each in (*steps.findings, *unready) if each.reason.is_fault]
        finding = worst([*faults, pace.download or imposed.queued(pace)])
        return RoleChanges(finding, decided, shrink=sizes, marks=steps.marks, is_waiting=True)

    last = imposed.last_to_serve(assignments, runnable) if pace.is_imposed else None
    tally = _run_offerings(steps, workload, runnable, decision, context, assignments, last)
    finding = _finding(steps, runnable, decision, context, tally)
    formers = unassigned(workload, assignments)
    _retire_formers(steps, formers, runnable, decision, context, tally)
    is_needed = pace.is_imposed and not (last or tally.up_to_date)
    if is_needed and (held := _keep_last_replica(steps, formers, decision, finding)):
        finding, tally.is_waiting = held, not decided
    elif runnable.model.spec.may_sleep and decision.is_idle and not workload.is_prefill:
        finding = failed_start(workload.model) or finding
    return RoleChanges(
        finding,
        decided,
        steps.apply,
        steps.delete,
        steps.shrink,
        steps.marks,
        is_settled=tally.up_to_date == len(workload.pods) == sum(decision.replicas.values()),
        is_waiting=tally.is_waiting and len(assignments) <= 1,
    )


def _run_offerings(
    steps: PendingChanges,
    workload: Workload,
    runnable: RunnableRole[Object],
    decision: Decision,
    context: PlanContext,
    assignments: Sequence[Assignment],
    last: Assignment | None,
) -> _Tally:
    tally, spec = _Tally(), runnable.model.spec
    for each in assignments:
        offering = each.offering
        replicas, revision = decision.replicas[offering.name], runnable.revisions[offering.name]
        rolls = rollout.is_rolling(each.pods, revision)
        wanted = multi_node.DesiredGroups(
            replicas=replicas,
            revision=revision,
            may_exceed_replicas=rolls
            and context.spare.take(offering, 1, workload.model.key[0]) > 0,
            placement_limit_s=parse_duration_s(spec.scaling.pending_timeout),
            first_to_go=decision.drain,
        )
        ready = sum(pod.is_ready and pod.revision == revision for pod in each.pods)
        tally.is_rolling |= rolls
        tally.up_to_date += min(ready, replicas)
        tally.ready_by_pool[offering.pool] += ready
        tally.missing_by_pool[offering.pool] += max(replicas - ready, 0)
        if each is last and replicas == 1:
            tally.is_waiting = not run_last(steps, workload, runnable, each, wanted, context)
        else:
            run(steps, workload, runnable, each, wanted, context)
    return tally


def _finding(
    steps: PendingChanges,
    runnable: RunnableRole[Object],
    decision: Decision,
    context: PlanContext,
    tally: _Tally,
) -> Diagnosis:
    spec, wanted = runnable.model.spec, sum(decision.replicas.values())
    findings = [*steps.findings, *(_why_unready(it, runnable, context) for it in steps.starting)]
    finding = worst(findings) if findings else progress(spec, wanted, tally.up_to_date == wanted)
    if tally.has_enough(spec) and not tally.is_rolling and finding.reason.comes_with_growth:
        message = f"{tally.up_to_date} of {wanted} replicas are ready. {finding.message}"
        return replace(finding, reason=ReadyReason.SCALING, message=message)
    return finding


def _retire_formers(
    steps: PendingChanges,
    formers: Mapping[str, Workload],
    runnable: RunnableRole[Object],
    decision: Decision,
    context: PlanContext,
    tally: _Tally,
) -> None:
    """`formers` is what still runs, by pool, of offerings that are no longer wanted."""
    is_complete = tally.up_to_date == sum(decision.replicas.values())
    for pool, former in formers.items():
        # The autoscaler keeps an offering that it could buy for as long as that is needed.
        given_up = tally.has_enough(runnable.model.spec) and all(
            runnable.counted_as(pool, each.offering)
            in runnable.offerings.keys() - decision.replicas
            for each in former.deployed
        )
        if is_complete or given_up or pool in decision.contention.vacates:
            steps.delete += remove(former)
        elif pool in tally.ready_by_pool:
            new = topology_change.Successors(
                missing=tally.missing_by_pool[pool],
                ready=tally.ready_by_pool[pool],
                starting=[pod for pod in steps.starting if pod.pool == pool],
            )
            _retire(steps, former, new, context.now)
        else:
            steps.delete += [
                removal
                for removal, pods in controllers(former)
                if not _still_serves(pool, pods, steps.starting, context)
            ]


def _keep_last_replica(
    steps: PendingChanges, formers: Mapping[str, Workload], decision: Decision, finding: Diagnosis
) -> Diagnosis | None:
    """Takes back the removal that would leave nothing serving, and says why. None if none would."""
    if not (decision.replicas or decision.shortfall):
        return None
    is_out_of_power = decision.explanation.limit == "powerBudget" and decision.contention.yields_to
    lost = formers if is_out_of_power else decision.contention.vacates
    may_stay = [it for pool, it in formers.items() if pool not in lost]
    if not (spared := imposed.spare_last(may_stay, steps.delete)):
        return None
    removal, pod, sizes = spared
    steps.delete.remove(removal)
    steps.shrink |= sizes
    if decision.replicas:
        return imposed.blocked(pod, finding.message)
    message = f"{decision.shortfall} Until then, its last replica keeps serving."
    return Diagnosis(ReadyReason.GPU_LIMIT, message)


def _obstacles(runnable: RunnableRole[Object], decision: Decision) -> Iterator[Diagnosis]:
    """What is known to be in the way before any pod is looked at."""
    if runnable.missing_pools:
        yield no_such_pool(runnable.missing_pools)
    if runnable.missing_cache:
        message = f"{runnable.missing_cache} Meanwhile it runs without the cache."
        yield Diagnosis(ReadyReason.NO_SUCH_CACHE, message)
    # Where nodes are what is short, the Pending pod says so in the scheduler's words.
    if decision.is_at_gpu_limit:
        message = f"{contention.yielding(decision.contention)} {decision.shortfall}".strip()
        yield Diagnosis(ReadyReason.GPU_LIMIT, message)
    if decision.contention.awaits:
        yield Diagnosis(ReadyReason.STARTING, contention.waiting(decision.contention))


def _still_serves(
    pool: str, pods: Sequence[Pod], starting: Sequence[Pod], context: PlanContext
) -> bool:
    """Of a pool that the Model has left."""
    # A pool that is gone was probably renamed, and its pods hold the very GPUs that the new
    # ones wait for.
    is_in_the_way = pool not in context.pools and any(
        rollout.waits_for_room(new, pods, context.now) for new in starting
    )
    return any(pod.is_ready for pod in pods) and not is_in_the_way


def _why_unready(pod: Pod, runnable: RunnableRole[Object], context: PlanContext) -> Diagnosis:
    finding = diagnose(pod, runnable.model, context.logs)
    note = context.fragmentation.get(pod.key)
    return replace(finding, message=f"{note} {finding.message}") if note else finding


def _retire(
    steps: PendingChanges, former: Workload, new: topology_change.Successors, now: float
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
