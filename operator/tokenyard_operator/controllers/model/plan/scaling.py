"""A pass's second stage: one step of the autoscaler, for all roles at once. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tokenyard_autoscaler import Decision, ModelObservation, ModelState, Observed, step
from tokenyard_autoscaler.from_specs import pool_of
from tokenyard_autoscaler.solver.placement import Ledger
from tokenyard_core.offerings import Offering, Shape
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.controllers.model import autoscaler_input
from tokenyard_operator.controllers.model.diagnosis import LogQuery
from tokenyard_operator.controllers.model.plan.admitted_roles import AdmittedRoles
from tokenyard_operator.controllers.model.plan.inputs import PlanInputs
from tokenyard_operator.controllers.model.workload import Workload
from tokenyard_operator.controllers.packing.reservations import Packing, plan_packing
from tokenyard_operator.controllers.sharing.guests import host_memory_bytes
from tokenyard_operator.controllers.sharing.hosts import HostPlanner


@dataclass(frozen=True, slots=True, kw_only=True)
class ClusterScaling:
    decisions: Mapping[str, Decision]
    states: Mapping[str, ModelState]
    observed: Observed
    packing: Packing
    hosts: HostPlanner
    logs: set[LogQuery]
    """Those that would tell why an engine ended."""
    follows_clock: bool


def scale(
    cluster: Cluster,
    installation: Installation,
    known: PlanInputs,
    models: Sequence[Workload],
    roles: AdmittedRoles,
    now: float,
) -> ClusterScaling:
    """`models` has each Model's main role, whether or not it can run."""
    pools = roles.pools
    packing = plan_packing(
        pools.values(),
        known.nodes,
        [*cluster.pods.items.values(), *cluster.host_pods.values()],
        {key for it, role in roles.runnable for key in autoscaler_input.movable(it, role)},
        known.packing,
        now,
    )
    noticed = {node.name for node in known.nodes if node.has_notice}
    observations: list[ModelObservation] = []
    logs: set[LogQuery] = set()
    for workload, role in roles.runnable:
        crashes = autoscaler_input.crashes(workload, role, known.logs)
        logs |= {each.log for each in crashes.values() if each.log}
        seen = autoscaler_input.observe(
            role,
            workload.replicas + [it.state for it in workload.groups if it.is_parked],
            autoscaler_input.placed_replicas(workload, role),
            known.demand.get(workload.demand_name, {}),
            [name for name, each in crashes.items() if each.is_out_of_gpu_memory],
            known.priority_classes,
        )
        if guest := roles.guests.get(workload.name):
            seen = replace(seen, sharing=guest.sharing)
        observations.append(
            autoscaler_input.in_cluster(seen, workload, pools, packing.leaving, noticed, now)
        )
    hosts = HostPlanner(cluster, known.host_states, models, roles.guests, pools, known.nodes)
    observed = Observed(
        [*roles.reserved, *hosts.reservations(), *observations],
        [pool_of(pool, host_memory_bytes(pool, known.nodes)) for pool in pools.values()],
        installation.power_budget_w,
        list(hosts.observed(now)),
    )
    decisions, stepped = step(observed, roles.states, now)
    return ClusterScaling(
        decisions=decisions,
        states={name: stepped.get(name, state) for name, state in roles.states.items()},
        observed=observed,
        packing=packing,
        hosts=hosts,
        logs=logs,
        follows_clock=any(
            it.scaling.policy != "fixed" or len(it.offerings) > 1 for it in observations
        )
        or any(each.contention.awaits for each in decisions.values()),
    )


def spare_room(observed: Observed, decisions: Mapping[str, Decision]) -> Ledger:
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
