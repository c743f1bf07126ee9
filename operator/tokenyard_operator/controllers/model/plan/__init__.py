"""From the observed cluster to the writes that it needs. Pure.

A pass spans all Models, since they share pools. It admits each role, scales them together,
works out each one's changes, and makes the writes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from tokenyard_autoscaler import ModelState
from tokenyard_core.kube.resources import Object, is_terminating
from tokenyard_core.specs import GPUPool
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.cluster.writes import Writes
from tokenyard_operator.controllers.cold_starts import timings
from tokenyard_operator.controllers.cold_starts.keepers import KeeperChanges
from tokenyard_operator.controllers.model import unhealthy_pods
from tokenyard_operator.controllers.model.admission import RenderedRole
from tokenyard_operator.controllers.model.diagnosis import LogQuery
from tokenyard_operator.controllers.model.facts.requests import FactsRequest
from tokenyard_operator.controllers.model.plan.admitted_roles import AdmittedRoles
from tokenyard_operator.controllers.model.plan.inputs import PlanInputs
from tokenyard_operator.controllers.model.plan.scaling import ClusterScaling, scale, spare_room
from tokenyard_operator.controllers.model.plan.writes import key_secrets, model_writes
from tokenyard_operator.controllers.model.role import ReplicaState
from tokenyard_operator.controllers.model.role_changes import converge
from tokenyard_operator.controllers.model.rollout.imposed import Role, RolloutTurns
from tokenyard_operator.controllers.model.rollout.offering_changes import PlanContext
from tokenyard_operator.controllers.model.status import RoleReport, ScalingResult, diagnosis_of
from tokenyard_operator.controllers.model.workload import Workload, workloads_of
from tokenyard_operator.controllers.packing.reservations import Packing
from tokenyard_operator.controllers.sharing.guests import RenderedGuest
from tokenyard_operator.controllers.sharing.hosts import HostChanges
from tokenyard_operator.controllers.sharing.outcomes import with_places
from tokenyard_operator.render.kv_cache import plan_cache

__all__ = ["ClusterPlan", "PlanInputs", "plan"]


@dataclass(frozen=True, slots=True)
class ClusterPlan:
    keys: Sequence[Object]
    """Secrets to apply, before anything else in their namespaces."""
    writes: Sequence[Writes]
    states: Mapping[str, ModelState]
    faults: unhealthy_pods.PodFaultHistory
    packing: Packing
    keepers: KeeperChanges
    rendered: Mapping[str, RenderedRole]
    pools: Mapping[str, GPUPool]
    """Those that could be used."""
    guests: Mapping[str, RenderedGuest]
    hosts: HostChanges
    sources: Mapping[str, FactsRequest]
    """Those whose facts the next plan should be given, by `source_id`."""
    logs: set[LogQuery]
    """Likewise."""
    follows_clock: bool
    """The next plan may differ even if no object changes."""


def plan(
    cluster: Cluster, installation: Installation, known: PlanInputs, now: datetime
) -> ClusterPlan:
    """It may spend seconds in the solver."""
    now_s = now.timestamp()
    models = list(workloads_of(cluster))
    admitted = AdmittedRoles(cluster, installation, known, now_s)
    for workload in (role for roles in models for role in roles):
        admitted.add(workload)
    scaling = scale(cluster, installation, known, [it[0] for it in models], admitted, now_s)
    turns = RolloutTurns(admitted.runnable, scaling.decisions, now_s)
    failing, replacements = _unhealthy(turns.in_order(), known, now_s)
    reports = _reports(models, admitted, scaling, turns, installation, known, now_s)

    logs = set(scaling.logs)
    writes = []
    for roles in reports:
        decode, is_held = roles[0].workload, any(each.outcome.is_held for each in roles)
        record = turns.record(decode, is_held=is_held, has_pools=admitted.has_pools)
        found = admitted.findings[decode.model.uid]
        found.rollout = replace(record, fetched=admitted.keepers.fetched(decode)).to_status()
        found.last_start, start_log = timings.last_start(decode, known.logs, now_s)
        logs |= {log for log in (start_log, diagnosis_of(roles).log) if log}
        writes.append(model_writes(roles, found, replacements[decode.model.uid], cluster, now))
    replaced = [
        it for each in writes for it in replacements[each.subject.uid] if it.removal in each.delete
    ]
    writes += [
        plan_cache(cache, cluster, installation, known.refusals.get(cache.uid), now)
        for cache in cluster.caches.items.values()
        if not is_terminating(cache.raw)
    ]
    keepers, findings = admitted.keepers.changes(), admitted.findings.values()
    return ClusterPlan(
        keys=list(key_secrets(cluster, writes, keepers.apply, installation)),
        writes=writes,
        states=scaling.states,
        faults=known.faults.after(failing, replaced, now_s),
        packing=scaling.packing,
        keepers=keepers,
        rendered={name: it for each in findings for name, it in each.rendered.items()},
        pools=admitted.valid_pools,
        guests=admitted.guests,
        hosts=scaling.hosts.converge(scaling.decisions, scaling.observed.pools, installation),
        sources={it.source: it.request for it in findings if it.source and it.request},
        logs=logs,
        follows_clock=scaling.follows_clock
        or bool(keepers.waiting_since)
        or any(pod.unschedulable for pod in cluster.pods.items.values())
        or any(not group.is_placed for it, _ in admitted.runnable for group in it.groups),
    )


def _reports(
    models: Sequence[Sequence[Workload]],
    admitted: AdmittedRoles,
    scaling: ClusterScaling,
    turns: RolloutTurns,
    installation: Installation,
    known: PlanInputs,
    now: float,
) -> list[list[RoleReport]]:
    """For each role of each Model: what was decided, and what must change."""
    decisions = scaling.decisions
    context = PlanContext(
        pools=admitted.pools,
        spare=spare_room(scaling.observed, decisions),
        logs=known.logs,
        fragmentation=scaling.packing.notes,
        own_image=installation.image or "",
        now=now,
    )
    changes = dict(admitted.not_runnable)
    decided: dict[str, ScalingResult] = {}
    for workload, role in turns.in_order():
        name = workload.name
        decided[name] = ScalingResult(role.model.spec, decisions[name], scaling.states[name])
        pace = replace(turns.pace(workload, role), download=admitted.keepers.wait_of(workload))
        changes[name] = converge(workload, role, decisions[name], context, pace)
        if not changes[name].is_waiting:
            turns.begin(workload)
    for workload, *_ in models:
        name = workload.name
        changes[name] = with_places(
            changes[name], workload, decisions.get(name), scaling.hosts, known.logs
        )
    return [
        [RoleReport(role, changes[role.name], decided.get(role.name)) for role in roles]
        for roles in models
    ]


def _unhealthy(
    roles: Sequence[Role], known: PlanInputs, now: float
) -> tuple[list[ReplicaState], dict[str, list[unhealthy_pods.Replacement]]]:
    """The replicas that gateways find failing, and by each Model's uid, those to replace."""
    failing: list[ReplicaState] = []
    replacements: dict[str, list[unhealthy_pods.Replacement]] = defaultdict(list)
    for workload, _ in roles:
        demand = known.demand.get(workload.demand_name, {})
        failing += unhealthy_pods.failing(workload.replicas, demand)
        replacements[workload.model.uid] += unhealthy_pods.replacements(
            workload.replicas, demand, known.faults, now
        )
    return failing, replacements
