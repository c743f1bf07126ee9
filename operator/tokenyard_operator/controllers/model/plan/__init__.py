"""From the observed cluster to the writes that it needs. Pure.

This is the part that spans Models: served names, autoscaling within shared limits, and
each namespace's keys.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from tokenyard_autoscaler import Decision, ModelObservation, ModelState, Observed, step
from tokenyard_autoscaler.from_specs import pool_of
from tokenyard_autoscaler.solver.placement import Ledger
from tokenyard_core.kube.priority_classes import PriorityClass
from tokenyard_core.kube.resources import Object, is_terminating
from tokenyard_core.offerings import Offering, Shape
from tokenyard_core.specs import GPUPool
from tokenyard_operator.cluster.custom_resources import Invalid
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.nodes import NodeHardware, node_type
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.cluster.writes import Writes
from tokenyard_operator.controllers.cold_starts import timings
from tokenyard_operator.controllers.cold_starts.keepers import KeeperChanges, Keepers
from tokenyard_operator.controllers.model import autoscaler_input, unhealthy_pods, usable_pools
from tokenyard_operator.controllers.model.admission import (
    AdmissionContext,
    Findings,
    RenderedRole,
    admit,
)
from tokenyard_operator.controllers.model.diagnosis import Diagnosis, LogQuery, Logs, ReadyReason
from tokenyard_operator.controllers.model.facts.requests import FactsReading, FactsRequest
from tokenyard_operator.controllers.model.plan.writes import key_secrets, model_writes
from tokenyard_operator.controllers.model.role import DemandReports, ReplicaState, RunnableRole
from tokenyard_operator.controllers.model.role_changes import (
    RoleChanges,
    converge,
    remove,
)
from tokenyard_operator.controllers.model.rollout.imposed import Turns
from tokenyard_operator.controllers.model.rollout.offering_changes import PlanContext
from tokenyard_operator.controllers.model.status import (
    RoleReport,
    ScalingResult,
    diagnosis_of,
)
from tokenyard_operator.controllers.model.workload import (
    Workload,
    workloads_of,
)
from tokenyard_operator.controllers.packing.reservations import Packing, plan_packing
from tokenyard_operator.controllers.sharing.guests import (
    RenderedGuest,
    host_memory_bytes,
    with_guest,
)
from tokenyard_operator.controllers.sharing.hosts import HostChanges, HostPlanner
from tokenyard_operator.controllers.sharing.live_hosts import HostStates
from tokenyard_operator.controllers.sharing.outcomes import with_places
from tokenyard_operator.render import objects
from tokenyard_operator.render.kv_cache import plan_cache


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanInputs:
    """What is known besides the cluster's objects."""

    refusals: Mapping[str, str] = field(default_factory=dict)
    """By the owner's uid: why the API server has just refused its objects."""
    logs: Logs = field(default_factory=dict)
    facts: Mapping[str, FactsReading] = field(default_factory=dict)
    """By `source_id`: what has been read, and no status has yet."""
    nodes: Sequence[NodeHardware] = ()
    priority_classes: Sequence[PriorityClass] = ()
    keeper_pods: Sequence[Pod] = ()
    demand: Mapping[str, DemandReports] = field(default_factory=dict)
    """By served name."""
    host_states: HostStates = field(default_factory=dict)
    states: Mapping[str, ModelState] = field(default_factory=dict)
    faults: unhealthy_pods.PodFaultHistory = field(default_factory=unhealthy_pods.PodFaultHistory)
    packing: Packing = field(default_factory=Packing)
    guests: Mapping[str, RenderedGuest] = field(default_factory=dict)
    keepers: KeeperChanges = field(default_factory=KeeperChanges)
    rendered: Mapping[str, RenderedRole] = field(default_factory=dict)
    pools: Mapping[str, GPUPool] = field(default_factory=dict)
    """These six are the last plan's."""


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
    stored = {name: pool for (_, name), pool in cluster.pools.items.items()}
    declared, pool_notes = usable_pools.with_stand_ins(stored, known.pools)
    valid = {name: pool for name, pool in declared.items() if isinstance(pool, GPUPool)}
    pools = valid if declared else {objects.ANY_NODE.name: objects.ANY_NODE}
    models = list(workloads_of(cluster))

    outcomes: dict[str, RoleChanges] = {}
    runnable: list[tuple[Workload, RunnableRole[Object]]] = []
    reserved: list[ModelObservation] = []
    observations: list[ModelObservation] = []
    states: dict[str, ModelState] = {}
    findings: dict[str, Findings] = defaultdict(Findings)
    logs: set[LogQuery] = set()
    guests: dict[str, RenderedGuest] = {}
    given = AdmissionContext(
        cluster=cluster,
        installation=installation,
        pools=declared,
        pool_notes=pool_notes,
        nodes=known.nodes,
        facts=known.facts,
        before=known.rendered,
        node_types={name: node_type(pool, known.nodes, {}) for name, pool in pools.items()},
    )
    keepers = Keepers(
        cluster, installation, pools, known.nodes, known.keeper_pods, known.keepers, now.timestamp()
    )
    for workload in (role for roles in models for role in roles):
        if workload.name_conflict:
            # No request can reach its pods, so they give their GPUs back.
            conflict = Diagnosis(ReadyReason.NAME_CONFLICT, workload.name_conflict)
            outcomes[workload.name] = RoleChanges(conflict, delete=remove(workload), is_held=True)
            continue
        if (role := workload.role) is None:
            outcomes[workload.name] = RoleChanges(
                Diagnosis(ReadyReason.READY, ""), delete=remove(workload)
            )
            continue
        states[workload.name] = known.states.get(workload.name) or autoscaler_input.saved_state(
            workload
        )
        if isinstance(role, Invalid):
            admitted: RunnableRole[Object] | Diagnosis = Diagnosis(
                ReadyReason.INVALID_SPEC, role.message
            )
        elif refusal := known.refusals.get(workload.model.uid):
            admitted = Diagnosis(ReadyReason.APPLY_FAILED, refusal)
            if not workload.pods:
                states[workload.name] = states[workload.name].refused(now.timestamp())
        else:
            admitted = admit(workload, role, given, findings[workload.model.uid])
            admitted = with_guest(admitted, findings[workload.model.uid], known.guests, guests)
        if not isinstance(admitted, Diagnosis):
            facts = findings[workload.model.uid].reading
            keepers.consider(workload, admitted, facts, known.logs)
            # One that serves goes on scaling, and only its new pods wait.
            wait = keepers.wait_of(workload)
            if wait and not any(pod.is_ready for pod in workload.pods):
                admitted = wait
                guests.pop(workload.name, None)
        if isinstance(admitted, Diagnosis):
            outcomes[workload.name] = RoleChanges(admitted, is_held=True)
            reserved += autoscaler_input.reservations(workload, pools)
            continue
        runnable.append((workload, admitted))
        crashes = autoscaler_input.crashes(workload, admitted, known.logs)
        logs |= {each.log for each in crashes.values() if each.log}
        seen = autoscaler_input.observe(
            admitted,
            workload.replicas + [it.state for it in workload.groups if it.is_parked],
            autoscaler_input.placed_replicas(workload, admitted),
            known.demand.get(workload.demand_name, {}),
            [name for name, each in crashes.items() if each.is_out_of_gpu_memory],
            known.priority_classes,
        )
        guest = guests.get(workload.name)
        observations.append(replace(seen, sharing=guest.sharing) if guest else seen)

    packing = plan_packing(
        pools.values(),
        known.nodes,
        [*cluster.pods.items.values(), *cluster.host_pods.values()],
        {key for workload, role in runnable for key in autoscaler_input.movable(workload, role)},
        known.packing,
        now.timestamp(),
    )
    noticed = {node.name for node in known.nodes if node.has_notice}
    observations = [
        autoscaler_input.in_cluster(
            seen, workload, pools, packing.leaving, noticed, now.timestamp()
        )
        for seen, (workload, _) in zip(observations, runnable, strict=True)
    ]
    hosts = HostPlanner(
        cluster, known.host_states, [it[0] for it in models], guests, pools, known.nodes
    )
    offers = [pool_of(pool, host_memory_bytes(pool, known.nodes)) for pool in pools.values()]
    observed = Observed(
        [*reserved, *hosts.reservations(), *observations],
        offers,
        installation.power_budget_w,
        list(hosts.observed(now.timestamp())),
    )
    decisions, stepped = step(observed, states, now.timestamp())
    states = {name: stepped.get(name, state) for name, state in states.items()}
    context = PlanContext(
        pools=pools,
        spare=_spare_room(observed, decisions),
        logs=known.logs,
        fragmentation=packing.notes,
        own_image=installation.image or "",
        now=now.timestamp(),
    )
    decided: dict[str, ScalingResult] = {}
    failing: list[ReplicaState] = []
    replacements: dict[str, list[unhealthy_pods.Replacement]] = defaultdict(list)
    turns = Turns(runnable, decisions, context.now)
    for workload, each in turns.in_order():
        name = workload.name
        decided[name] = ScalingResult(each.model.spec, decisions[name], states[name])
        pace = replace(turns.pace(workload, each), download=keepers.wait_of(workload))
        outcomes[name] = converge(workload, each, decisions[name], context, pace)
        if not outcomes[name].is_waiting:
            turns.begin(workload)
        demand = known.demand.get(workload.demand_name, {})
        failing += unhealthy_pods.failing(workload.replicas, demand)
        replacements[workload.model.uid] += unhealthy_pods.replacements(
            workload.replicas, demand, known.faults, context.now
        )

    for workload, *_ in models:
        name = workload.name
        outcomes[name] = with_places(
            outcomes[name], workload, decisions.get(name), hosts, known.logs
        )
    reports = [
        [RoleReport(role, outcomes[role.name], decided.get(role.name)) for role in roles]
        for roles in models
    ]
    for roles in reports:
        decode, is_held = roles[0].workload, any(each.outcome.is_held for each in roles)
        record = turns.record(decode, is_held=is_held, has_pools=bool(declared))
        found = findings[decode.model.uid]
        found.rollout = replace(record, fetched=keepers.fetched(decode)).to_status()
        found.last_start, log = timings.last_start(decode, known.logs, context.now)
        logs |= {log} if log else set()
    kept = keepers.changes()
    writes = [
        model_writes(roles, findings[uid], replacements[uid], cluster, now)
        for roles in reports
        for uid in [roles[0].workload.model.uid]
    ]
    replaced = [
        it for each in writes for it in replacements[each.subject.uid] if it.removal in each.delete
    ]
    writes += [
        plan_cache(cache, cluster, installation, known.refusals.get(cache.uid), now)
        for cache in cluster.caches.items.values()
        if not is_terminating(cache.raw)
    ]
    return ClusterPlan(
        keys=list(key_secrets(cluster, writes, kept.apply, installation)),
        writes=writes,
        states=states,
        faults=known.faults.after(failing, replaced, context.now),
        packing=packing,
        keepers=kept,
        rendered={name: it for each in findings.values() for name, it in each.rendered.items()},
        pools=valid,
        guests=guests,
        hosts=hosts.converge(decisions, offers, installation),
        sources={it.source: it.request for it in findings.values() if it.source and it.request},
        logs=logs | {log for roles in reports if (log := diagnosis_of(roles).log)},
        follows_clock=any(
            it.scaling.policy != "fixed" or len(it.offerings) > 1 for it in observations
        )
        or bool(kept.waiting_since)
        or any(pod.unschedulable for pod in cluster.pods.items.values())
        or any(each.contention.awaits for each in decisions.values())
        or any(not group.is_placed for workload, _ in runnable for group in workload.groups),
    )


def _spare_room(observed: Observed, decisions: Mapping[str, Decision]) -> Ledger:
    spare = Ledger(observed.pools, observed.power_budget_w)
    for model in observed.models:
        for offering in model.offerings:
            replicas = decisions[model.name].replicas.get(offering.name, 0)
            spare.take(offering, replicas, model.standing.namespace)
    hosts = {
        (model.sharing.group, place.host): (place.pool, model.standing.namespace)
        for model in observed.models
        if model.sharing
        for place in decisions[model.name].places
    }
    for pool, namespace in hosts.values():
        spare.take(Offering(pool, Shape(), None), 1, namespace)
    return spare
