"""One role of a Model, with all that runs for it. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tokenyard_core.kube.resources import Key, Object, condition_of, is_terminating
from tokenyard_core.offerings import Shape
from tokenyard_core.served_names import served_name
from tokenyard_core.sources import VolumeSource, parse_source
from tokenyard_core.specs import Adapter, GPUPool, Model
from tokenyard_core.wire.demand import prefill_name
from tokenyard_operator.cluster.custom_resources import Invalid, ObservedModel
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.cluster.workloads import Deployment, ReplicaSet
from tokenyard_operator.controllers.adapter import admission
from tokenyard_operator.controllers.model.diagnosis import Diagnosis, ReadyReason
from tokenyard_operator.controllers.model.facts.requests import CONDITION
from tokenyard_operator.controllers.model.multi_node import Group
from tokenyard_operator.controllers.model.role import ReplicaState
from tokenyard_operator.controllers.model.rollout.record import RolloutRecord
from tokenyard_operator.render import objects


class Placement(NamedTuple):
    pool: str
    offering: str | None
    """None for what an earlier release placed."""
    replicas: int

    @property
    def shape(self) -> Shape | None:
        return Shape.from_name((self.offering or "").partition("/")[2])


@dataclass(slots=True)
class Workload:
    """What the cluster holds for one role. `workloads_of` makes it anew for each plan."""

    model: ObservedModel
    name_conflict: str | None
    """Why another Model has its name, if one does."""
    is_prefill: bool = False
    adapters: Sequence[Adapter] = ()
    """Those that are admitted to the Model."""
    deployments: list[Deployment] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    pods: list[Pod] = field(default_factory=list)
    """The live ones, and of a group only its head."""
    evicted: list[Pod] = field(default_factory=list)
    draining: list[Pod] = field(default_factory=list)
    hosts: list[ReplicaSet] = field(default_factory=list)
    """Those on which it has an engine, and next their pods."""
    host_pods: list[Pod] = field(default_factory=list)
    rollout: RolloutRecord = field(default_factory=RolloutRecord)
    """Its Model's."""

    @property
    def name(self) -> str:
        """What the autoscaler knows it by."""
        return prefill_name(self.model.uid) if self.is_prefill else self.model.uid

    @property
    def demand_name(self) -> str:
        name = served_name(self.model.raw)
        return prefill_name(name) if self.is_prefill else name

    @property
    def role(self) -> Model | Invalid | None:
        """None for a prefill role that the Model no longer has."""
        model = self.model.parsed
        return model.prefill if self.is_prefill and isinstance(model, Model) else model

    @property
    def status(self) -> Object:
        return dict(self.model.status.get("prefill", {})) if self.is_prefill else self.model.status

    @property
    def holds_name(self) -> bool:
        return self.name_conflict is None

    @property
    def had_adapters(self) -> bool:
        """Its pods keep their room when the last Adapter goes, so that they need not restart."""
        return bool(self.adapters) or any(it.had_adapters for it in self.deployments)

    @property
    def uses_pools(self) -> bool:
        """It has run on a GPUPool, whether or not it runs now."""
        placed = {each.pool for each in (*self.placed, *self.deployed)}
        return self.rollout.uses_pools or bool(placed - {objects.ANY_NODE.name})

    @property
    def deployed(self) -> list[Placement]:
        """One for each Deployment and group."""
        return [
            *(Placement(it.pool, it.offering, it.replicas) for it in self.deployments),
            *(Placement(it.controller.pool, it.controller.offering, 1) for it in self.groups),
        ]

    @property
    def deployed_pools(self) -> set[str]:
        return {each.pool for each in self.deployed}

    @property
    def placed(self) -> list[Placement]:
        """The last decision, rather than the Deployments: someone may have scaled those."""
        return _decided(self.status) or self.deployed

    @property
    def shapes(self) -> list[tuple[str, Shape | None]]:
        """The pools and shapes that it runs in, or is about to."""
        return [(each.pool, each.shape) for each in (*self.placed, *self.deployed)]

    @property
    def model_shapes(self) -> list[tuple[str, Shape | None]]:
        """Those of both of its Model's roles."""
        status = self.model.status
        both = [*_decided(status), *_decided(status.get("prefill", {}))]
        return [*self.shapes, *((each.pool, each.shape) for each in both)]

    def has_run_as(self, sizing_id: str) -> bool:
        """Whether this spec was accepted before: by this release, or by one that sized nothing."""
        if "sizedFor" in self.status or condition_of(self.model.raw, CONDITION):
            return self.status.get("sizedFor") == sizing_id
        return bool(self.deployed) or "scaling" in self.status

    @property
    def replicas(self) -> list[ReplicaState]:
        return [
            ReplicaState(
                key=pod.key,
                model=pod.model,
                pool=pod.pool,
                offering=pod.offering,
                revision=pod.revision,
                created_at=pod.created_at,
                ready_at=pod.ready_at,
                node=pod.node,
                is_unschedulable=pod.unschedulable is not None,
                is_crash_looping=any(each.is_crash_looping for each in pod.unready_containers),
                cannot_start=any(
                    it.lacks_image or it.is_misconfigured for it in pod.unready_containers
                ),
            )
            for pod in self.pods
        ]

    def replica_gpus(self, pool: GPUPool) -> list[tuple[int, int]]:
        """For each Deployment and group there: its replicas, and the GPUs of one."""
        resource = pool.spec.resource_name
        groups = [each.controller for each in self.groups if each.controller.pool == pool.name]
        return [
            *((it.replicas, it.pod_gpus(resource)) for it in self.deployments_in(pool.name)),
            *((1, it.pod_gpus(resource) * it.replicas) for it in groups),
        ]

    def deployed_gpus(self, pool: GPUPool) -> int:
        """Of its largest replica there."""
        return max((gpus for _, gpus in self.replica_gpus(pool)), default=0)

    def deployments_in(self, pool: str) -> list[Deployment]:
        return [each for each in self.deployments if each.pool == pool]

    def pods_of(self, deployment: Deployment) -> list[Pod]:
        place = deployment.pool, deployment.slot
        return [pod for pod in self.pods if not pod.group and (pod.pool, pod.slot) == place]


def _decided(status: Object) -> list[Placement]:
    by_offering = [
        Placement(each["pool"], each["name"], each["replicas"])
        for each in status.get("offerings", ())
    ]
    return by_offering or [
        Placement(each["name"], None, each["replicas"]) for each in status.get("pools", ())
    ]


def workloads_of(cluster: Cluster) -> Iterator[list[Workload]]:
    """Each Model's roles, decode first, for the oldest Model first.

    A Model that is being deleted is left to the garbage collector.
    """
    models = [model for model in cluster.models.items.values() if not is_terminating(model.raw)]
    models.sort(key=lambda model: (model.raw["metadata"]["creationTimestamp"], model.key))
    admitted = admission.admit(cluster)
    conflicts = {key: it.message for key, it in admitted.names.refused(Model).items()}
    roles = {
        (*it.key, is_prefill): Workload(
            it, conflicts.get(it.key), is_prefill, admitted.adapters.get(it.key, ())
        )
        for it in models
        for is_prefill in (False, True)
    }
    _add_what_runs(cluster, roles)
    for model in models:
        decode, prefill = (roles[*model.key, is_prefill] for is_prefill in (False, True))
        record = RolloutRecord.read(model, _adapter_needs(decode))
        controllers = *decode.deployments, *prefill.deployments, *decode.hosts
        was_refused = any(it.was_cache_path_refused for it in decode.hosts)
        if was_refused or any(it.is_cache_path_refused for it in controllers):
            record = replace(record, is_cache_path_refused=True)
        record = _with_refusal(record, [decode, prefill])
        decode.rollout = prefill.rollout = record
        has_prefill = prefill.deployments or isinstance(prefill.role, Model)
        yield [decode, prefill] if has_prefill else [decode]


def _with_refusal(record: RolloutRecord, roles: Sequence[Workload]) -> RolloutRecord:
    """A refusal is remembered, since it goes with the Deployment that gives its GPUs back."""
    controllers = (it for role in roles for it in (*role.deployments, *role.hosts))
    refusals = [it.refused_at for it in controllers if it.refused_at]
    if refusals:
        return replace(record, pods_refused_at=max(refusals))
    pods = (pod for role in roles for pod in (*role.pods, *role.host_pods))
    newest = max((pod.created_at for pod in pods), default=0)
    is_over = newest > (record.pods_refused_at or 0)
    return replace(record, pods_refused_at=None) if is_over else record


def _adapter_needs(workload: Workload) -> list[str]:
    """What the Model's Adapters ask of its pods."""
    texts = (it.spec.source for it in workload.adapters if it.spec.source.startswith("pvc:"))
    claims = {it.claim for it in map(parse_source, texts) if isinstance(it, VolumeSource)}
    needs_slots = workload.had_adapters and "adapters" not in workload.model.raw["spec"]
    return ["slots"] * needs_slots + [f"pvc://{claim}" for claim in sorted(claims)]


def _add_what_runs(cluster: Cluster, roles: Mapping[tuple[str, str, bool], Workload]) -> None:
    for key, each in sorted(cluster.deployments.items.items()):
        # Someone else's Deployment may borrow our labels, but hardly our hashed name.
        model = key[0], each.model
        ours = objects.deployment_key(model, each.pool, is_prefill=each.is_prefill, slot=each.slot)
        if key == ours and (workload := roles.get((key[0], each.model, each.is_prefill))):
            workload.deployments.append(each)
    for (namespace, name), host in cluster.replica_sets.items.items():
        pods = [
            it for key, it in cluster.host_pods.items() if (key[0], it.owner) == (namespace, name)
        ]
        for guest in {each.model for each in host.host.endpoints}:
            if workload := roles.get((namespace, guest, False)):
                workload.hosts.append(host)
                workload.host_pods += pods
    members: dict[Key, list[Pod]] = defaultdict(list)
    for (namespace, _), pod in cluster.pods.items.items():
        workload = roles.get((namespace, pod.model, pod.is_prefill))
        if workload and pod.drains_until:
            workload.draining.append(pod)
        if pod.group:
            members[namespace, pod.group].append(pod)
        elif workload:
            workload.pods += [pod] if pod.is_live else []
            workload.evicted += [] if pod.eviction is None else [pod]
    for key, controller in sorted(cluster.stateful_sets.items.items()):
        workload = roles.get((key[0], controller.model, False))
        if workload and controller.owner == workload.model.uid and not controller.is_terminating:
            workload.groups.append(group := Group(controller, members[key]))
            workload.pods += filter(None, [group.as_replica])


def no_such_pool(names: Sequence[str]) -> Diagnosis:
    return Diagnosis(
        ReadyReason.NO_SUCH_POOL,
        f"No GPUPool is named {' or '.join(names)}. Create it, or correct spec.pools; "
        "`kubectl get gpupools` lists those that exist.",
    )
