"""A change that a Model's owner did not make: a pool's edit or loss, or a new release. Pure.

It reaches many Models at once, and nobody has accepted a gap in any of them. So:

1. It never stops a role's last ready replica. Without room for a second, it waits and says so.
2. Models take turns, oldest first. One whose new pods fail keeps its turn, so that a bad change
   spreads no further. One whose new pods find no room gives it up after `pendingTimeout`.

A role with no ready replica has nothing to lose, and changes at once. Losing GPUs to a higher
priority or a guarantee is no such change: that may take a last replica.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tokenyard_autoscaler import Decision
from tokenyard_core.durations import parse_duration_s
from tokenyard_core.kube.resources import ENGINE_DEPLOYMENTS, Key, Object, condition_of
from tokenyard_core.offerings import Offering
from tokenyard_operator.cluster import kinds
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.cluster.writes import Removal
from tokenyard_operator.controllers.model import rollout
from tokenyard_operator.controllers.model.diagnosis import Diagnosis, ReadyReason
from tokenyard_operator.controllers.model.role import RunnableRole
from tokenyard_operator.controllers.model.rollout.assignments import Assignment, controllers
from tokenyard_operator.controllers.model.rollout.record import RolloutRecord
from tokenyard_operator.controllers.model.workload import Workload

MODELS_AT_A_TIME = 3
_STALLED = (ReadyReason.ROLLOUT_BLOCKED, ReadyReason.UNSCHEDULABLE, ReadyReason.POD_REJECTED)

Role = tuple[Workload, RunnableRole[Object]]


@dataclass(frozen=True, slots=True)
class Pace:
    is_imposed: bool = False
    behind: Sequence[str] = ()
    """The Models whose turn it is, if this one must wait for them."""
    download: Diagnosis | None = None
    """What its keeper is still fetching for the new pods."""


class RolloutTurns:
    """Which Models may roll. `plan` makes one in each pass, and tells it who has begun."""

    def __init__(
        self, roles: Sequence[Role], decisions: Mapping[str, Decision], now: float
    ) -> None:
        self._roles = roles
        self._now = now
        self._unfinished = {
            it.model.uid for it, role in roles if _has_unwanted_pods(it, role, decisions[it.name])
        }
        self._due = {
            it.name for it, role in roles if _is_imposed(it, role) and _serves_old(it, role)
        }
        self._started_at: dict[str, float] = {}
        self._rolling: dict[str, str] = {}
        for workload, role in roles:
            if workload.name in self._due and (since := workload.rollout.started_at):
                self._started_at[workload.model.uid] = since
                if not _has_stalled(workload, role, now - since):
                    self._rolling[workload.model.uid] = "/".join(workload.model.key)

    def in_order(self) -> list[Role]:
        """Rollouts that are under way come first, since they already use the spare GPUs."""
        return sorted(self._roles, key=lambda each: self._needs_turn(each[0]))

    def pace(self, workload: Workload, role: RunnableRole[Object]) -> Pace:
        must_wait = self._needs_turn(workload) and len(self._rolling) >= MODELS_AT_A_TIME
        return Pace(
            _is_imposed(workload, role), sorted(self._rolling.values()) if must_wait else ()
        )

    def begin(self, workload: Workload) -> None:
        if self._needs_turn(workload):
            self._started_at[workload.model.uid] = self._now
            self._rolling[workload.model.uid] = "/".join(workload.model.key)

    def record(self, decode: Workload, *, is_held: bool, has_pools: bool) -> RolloutRecord:
        """For the Model's next status."""
        before, uid = decode.rollout, decode.model.uid
        if is_held:
            return replace(before, uses_pools=decode.uses_pools)
        return replace(
            before,
            is_edit=before.is_edit and uid in self._unfinished,
            started_at=self._started_at.get(uid),
            uses_pools=has_pools,
        )

    def _needs_turn(self, workload: Workload) -> bool:
        return workload.name in self._due and workload.model.uid not in self._started_at


def _is_imposed(workload: Workload, role: RunnableRole[Object]) -> bool:
    """A new root key is not: gateways no longer reach the old pods, so none is worth keeping."""
    templates = role.templates.values()
    keys = {each["metadata"]["annotations"].get(kinds.KEY_DIGEST_ANNOTATION) for each in templates}
    return not workload.rollout.is_edit and all(pod.key_digest in keys for pod in workload.pods)


def _has_unwanted_pods(workload: Workload, role: RunnableRole[Object], decision: Decision) -> bool:
    """A shape stays on offer while it runs, so even a pod that is up to date may have to go."""
    wanted = {role.revisions[name] for name in decision.replicas}
    return any(pod.revision not in wanted for pod in workload.pods)


def _serves_old(workload: Workload, role: RunnableRole[Object]) -> bool:
    revisions = role.revisions.values()
    return any(pod.is_ready and pod.revision not in revisions for pod in workload.pods)


def _has_stalled(workload: Workload, role: RunnableRole[Object], rolling_s: float) -> bool:
    is_late = rolling_s >= parse_duration_s(role.model.spec.scaling.pending_timeout)
    return is_late and condition_of(workload.model.raw, "Ready").get("reason") in _STALLED


def resize_only(
    workload: Workload, assignments: Sequence[Assignment], decided: Mapping[Offering, int]
) -> dict[Key, int] | None:
    """The Deployments to scale as they are. None if the decision cannot be met without new pods."""
    live = {each.deployment.key: each for each in assignments if each.deployment}
    if not workload.groups and len(assignments) == len(live) == len(workload.deployments) > 0:
        sizes = {key: decided[each.offering] for key, each in live.items()}
        return {
            it.key: sizes[it.key] for it in workload.deployments if it.replicas != sizes[it.key]
        }
    deployed = sum(each.replicas for each in workload.deployed)
    is_whole = all(each.is_ready for each in workload.groups)
    return {} if is_whole and deployed == sum(decided.values()) else None


def last_to_serve(
    assignments: Sequence[Assignment], role: RunnableRole[Object]
) -> Assignment | None:
    """The one that must keep an old replica, while no new replica is ready."""
    serving = [each for each in assignments if any(pod.is_ready for pod in each.pods)]
    has_new = any(
        pod.is_ready and pod.revision == role.revisions[each.offering.name]
        for each in serving
        for pod in each.pods
    )
    return serving[0] if serving and not has_new else None


def has_begun(assigned: Assignment, revision: str) -> bool:
    """A replica beyond the first exists already, or has been asked for."""
    if assigned.deployment:
        return assigned.deployment.revision == revision
    return len(assigned.groups) > 1


def spare_last(
    formers: Sequence[Workload], delete: Sequence[Removal]
) -> tuple[Removal, Pod, dict[Key, int]] | None:
    """If `delete` leaves no ready replica: the removal to skip, its pod, and what to shrink."""
    serving = [
        (removal, pod, former)
        for former in formers
        for removal, pods in controllers(former)
        if (pod := next((each for each in pods if each.is_ready), None))
    ]
    if not serving or any(removal not in delete for removal, _, _ in serving):
        return None
    removal, pod, former = serving[0]
    kept = former.deployments if removal.resource == ENGINE_DEPLOYMENTS else ()
    return removal, pod, {it.key: 1 for it in kept if it.key == removal.key and it.replicas > 1}


def lacks_room(assigned: Assignment, starting: Sequence[Pod], now: float) -> bool:
    """Whether the old replica is what keeps the new one from starting."""
    old = [pod for pod in assigned.pods if pod.is_ready]
    refusal = assigned.deployment.create_failure if assigned.deployment else None
    return (
        "exceeded quota" in (refusal or "")
        or any(each.is_parked and not each.eviction for each in assigned.groups)
        or any(rollout.waits_for_room(new, old, now) for new in starting)
    )


def blocked(pod: Pod, cause: str) -> Diagnosis:
    """`pod` is the last that is ready."""
    namespace, name = pod.key
    return Diagnosis(
        ReadyReason.ROLLOUT_BLOCKED,
        "Its pool, its KVCache or tokenyard has changed, and a new replica has no room beside the "
        "last old one, which keeps serving. Make room for one more replica, or accept a gap in "
        f"service with `kubectl -n {namespace} delete pod {name}`. {cause}",
    )


def queued(pace: Pace) -> Diagnosis:
    return Diagnosis(
        ReadyReason.ROLLOUT_QUEUED,
        "Its pool, its KVCache or tokenyard has changed. It keeps serving, and gets new pods after "
        f"{', '.join(pace.behind)}. To go ahead of them, edit spec.podTemplate.",
    )
