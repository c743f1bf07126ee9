"""Which Models have a keeper, and which wait for theirs before they take a GPU. Pure.

1. A Model with new weights or a new image gets a keeper first. Its new pods wait while that is
   seen to work, and so take no GPU from anyone.
2. The keeper stays if the Model may sleep or grow, and otherwise goes once its replicas are ready.
3. A keeper only saves time. Whatever goes wrong with it, the Model goes on and its pods download
   for themselves. It gives way to any engine pod that needs its disk or its quota.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube.resources import Key, Object, condition_of, key_of
from tokenyard_core.offerings import Offering
from tokenyard_core.specs import GPUPool
from tokenyard_operator.cluster import kinds
from tokenyard_operator.cluster.drift import digest
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.cluster.workloads import DaemonSet
from tokenyard_operator.cluster.writes import Removal
from tokenyard_operator.controllers.cold_starts import keeper_nodes
from tokenyard_operator.controllers.model.diagnosis import Diagnosis, LogQuery, Logs, ReadyReason
from tokenyard_operator.controllers.model.role import RunnableRole
from tokenyard_operator.controllers.model.workload import Workload
from tokenyard_operator.controllers.packing.seats import Seating
from tokenyard_operator.render import keeper, objects, weights

WORTH_WAITING_BYTES = 100 * 2**20
NO_SIGN_S = 10.0
"""For a kubelet to say anything of the keeper's pod."""
PULL_LIMIT_S = 900.0
"""A kubelet says the same of a long pull as of a volume that will never mount."""


@dataclass(frozen=True, slots=True)
class KeeperChanges:
    """One pass's answer. None of these writes may hold up a Model."""

    apply: Sequence[Object] = ()
    delete: Sequence[Removal] = ()
    waiting_since: Mapping[str, float] = field(default_factory=dict)
    """By the uid of each Model that waits. `plan` hands it to the next pass."""


class Keepers:
    """The keepers of one pass. `plan` makes it, and tells it of each Model that can run."""

    def __init__(
        self,
        cluster: Cluster,
        installation: Installation,
        pools: Mapping[str, GPUPool],
        nodes: Sequence[NodeHardware],
        pods: Sequence[Pod],
        before: KeeperChanges,
        now: float,
    ) -> None:
        self._cluster = cluster
        self._installation = installation
        self._before = before
        self._now = now
        engines = [*cluster.pods.items.values(), *cluster.host_pods.values()]
        self._seatings = {name: Seating.of(pool, nodes, engines) for name, pool in pools.items()}
        self._nodes = {node.name: node for node in nodes}
        self._barred = keeper_nodes.in_the_way(self._seatings, engines)
        self._over_quota = {
            key[0]
            for key, each in cluster.deployments.items.items()
            if keeper_nodes.hold_quota(each.create_failure or "")
        }
        # A DaemonSet names its pods after itself.
        self._pods = {(it.key[0], it.key[1].rpartition("-")[0]): it for it in pods if it.is_live}
        self._live: dict[Key, list[DaemonSet]] = defaultdict(list)
        self._kept: Counter[str] = Counter()
        for (namespace, _), each in sorted(cluster.daemon_sets.items.items()):
            self._live[namespace, each.model].append(each)
            self._kept[each.node] += each.disk_bytes
        self._expected_gpus: Counter[str] = Counter()
        self._apply: list[Object] = []
        self._delete: list[Removal] = []
        self._waits: dict[str, Diagnosis] = {}
        self._fetched: dict[str, str] = {}

    def consider(
        self, workload: Workload, role: RunnableRole[Object], facts: object, logs: Logs
    ) -> None:
        """A Model's decode role must come first."""
        if not workload.is_prefill:
            live = self._live[workload.model.key]
            for each in live:
                self._kept[each.node] -= each.disk_bytes
            wanted = None
            is_kept = all(weights.has_keeper(each["spec"]) for each in role.templates.values())
            if is_kept and isinstance(facts, ModelFacts):
                wanted = self._keep(workload, role, facts, logs)
            self._delete += [Removal(kinds.DAEMON_SETS, it.key) for it in live if it.key != wanted]

    def wait_of(self, workload: Workload) -> Diagnosis | None:
        """Why the role gets no new pods yet, once its Model has been considered."""
        return self._waits.get(workload.model.uid)

    def fetched(self, workload: Workload) -> str | None:
        """For the Model's status: the weights and images that it need not wait for again."""
        return self._fetched.get(workload.model.uid, workload.rollout.fetched)

    def changes(self) -> KeeperChanges:
        since = {uid: self._before.waiting_since.get(uid, self._now) for uid in self._waits}
        return KeeperChanges(self._apply, self._delete, since)

    def _keep(
        self, workload: Workload, role: RunnableRole[Object], facts: ModelFacts, logs: Logs
    ) -> Key | None:
        spec, uid = role.model.spec, workload.model.uid
        content = digest([spec.source, facts.commit, spec.engine.name, spec.engine.image])
        is_large = facts.download_bytes >= WORTH_WAITING_BYTES
        is_new = is_large and workload.rollout.is_edit and workload.rollout.fetched != content
        is_new &= not any(it.revision in role.revisions.values() for it in workload.pods)
        # A host keeps its guests' weights itself, so their keepers only come first.
        is_guest = spec.gpu_sharing is not None
        is_new &= not (is_guest and (workload.pods or workload.model.status.get("places")))
        is_starting = bool(self._live[workload.model.key]) and not _is_settled(workload, role)
        is_needed = (spec.may_sleep and not is_guest) or is_new or is_starting
        may_grow = is_large and spec.scaling_policy != "fixed" and not is_guest
        wanted = None
        if (is_needed or may_grow) and spec.replicas != 0:
            share = keeper_nodes.MOST_DISK_SHARE if is_needed else keeper_nodes.SPARE_DISK_SHARE
            wanted = self._place(workload, role, facts, share)
        waited_s = self._now - self._before.waiting_since.get(uid, self._now)
        if is_new and wanted and (wait := _wait(self._pods.get(wanted), role, waited_s, logs)):
            self._waits[uid] = wait
        else:
            self._fetched[uid] = content
        return wanted

    def _place(
        self, workload: Workload, role: RunnableRole[Object], facts: ModelFacts, share: float
    ) -> Key | None:
        if workload.model.key[0] in self._over_quota:
            return None
        owner, host = workload.model.raw, "[::]" if self._installation.ipv6 else "0.0.0.0"
        if (place := self._where(workload, role, facts, share)) is None:
            return None
        offering, node = place
        template = role.templates[offering.name]
        disk = keeper.disk_bytes(template, facts)
        self._kept[node] += disk
        if not workload.pods and not role.model.spec.may_sleep:
            self._expected_gpus[node] += offering.gpus // offering.shape.nodes
        image = self._installation.image or ""
        hardware = self._nodes[node]
        daemon_set = keeper.daemon_set(owner, role.model, template, disk, hardware, image, host)
        wanted = keeper.service(owner, role.model), daemon_set
        self._apply += [each for each in wanted if not self._cluster.is_current(each)]
        return key_of(daemon_set)

    def _where(
        self, workload: Workload, role: RunnableRole[Object], facts: ModelFacts, share: float
    ) -> tuple[Offering, str] | None:
        """It stays on its node while that is in a pool that the Model may use, and lets it run."""
        placed = {each.pool for each in workload.placed if each.replicas}
        offerings = sorted(
            (it for it in role.offerings.values() if it.pool in self._seatings),
            key=lambda it: (it.pool not in placed, it.price_per_hour or 0, it.gpus, it.name),
        )
        live = self._live[workload.model.key]
        names = {it.node for it in live} - self._barred
        running = {it.node for it in live if it.key in self._pods}
        for node in (self._nodes[name] for name in sorted(names & self._nodes.keys())):
            for offering in offerings:
                template = role.templates[offering.name]
                disk = keeper.disk_bytes(template, facts)
                fits = not disk or keeper_nodes.is_within(node, self._kept[node.name] + disk, share)
                is_let_in = node.name in running or not keeper_nodes.is_tainted(node, template)
                if fits and is_let_in and keeper_nodes.suits(node, template):
                    return offering, node.name
        own_nodes = {pod.node for pod in workload.pods if pod.node}
        for offering in offerings:
            template = role.templates[offering.name]
            if name := keeper_nodes.choose(
                self._seatings[offering.pool],
                template,
                keeper.disk_bytes(template, facts),
                share,
                self._kept,
                self._expected_gpus,
                own_nodes,
                self._barred,
            ):
                return offering, name
        return None


def _is_settled(workload: Workload, role: RunnableRole[Object]) -> bool:
    """Hosts and prefill pods copy from it too, and only the Model's status tells of them here."""
    model, revisions = workload.model, role.revisions.values()
    is_ready = condition_of(model.raw, "Ready").get("status") == "True"
    if role.model.spec.gpu_sharing or ("prefill" in model.status and not is_ready):
        return is_ready
    return bool(workload.pods) and all(
        pod.is_ready and pod.revision in revisions for pod in workload.pods
    )


def _wait(
    pod: Pod | None, role: RunnableRole[Object], waited_s: float, logs: Logs
) -> Diagnosis | None:
    """None once the keeper is ready, or has given cause for doubt."""
    unready = {each.name: each for each in pod.unready_containers} if pod else {}
    has_failed = any(
        it.restarts or it.lacks_image or it.is_misconfigured or "terminated" in it.state
        for it in unready.values()
        if not it.is_init or it.restarts
    )
    if has_failed or (pod and pod.is_ready) or waited_s >= objects.STARTUP_LIMIT_S:
        return None
    fetch = unready.get(weights.FETCH_CONTAINER)
    prefix = "Before it takes a GPU,"
    if pod and fetch and "running" in fetch.state:
        query = LogQuery(pod.key, fetch.name, 0, False, False, role.model.engine)
        progress = f": {reading}" if (reading := logs.get(query)) else ""
        message = f"{prefix} pod {pod.key[1]} is downloading the weights{progress}."
        return Diagnosis(ReadyReason.DOWNLOADING, message, query)
    if pod and unready and waited_s < PULL_LIMIT_S:
        message = f"{prefix} pod {pod.key[1]} is pulling the engine's image."
        return Diagnosis(ReadyReason.DOWNLOADING, message)
    message = f"{prefix} its weights and image are fetched to a node."
    return Diagnosis(ReadyReason.DOWNLOADING, message) if waited_s < NO_SIGN_S else None
