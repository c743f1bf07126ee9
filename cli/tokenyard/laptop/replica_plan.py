"""Which replicas to start and which to retire, by the operator's rules. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tokenyard.laptop.desired_state import (
    MAX_REPLICAS_PER_MODEL,
    DesiredState,
    LocalRole,
    ReplicaTemplate,
)
from tokenyard.laptop.host_plan import DesiredGuest, GuestState, observed_hosts, plan_guests
from tokenyard_autoscaler import Decision, ModelObservation, ModelState, Observed, step
from tokenyard_core.offerings.names import pool_in
from tokenyard_operator.controllers.model import unhealthy_pods
from tokenyard_operator.controllers.model.autoscaler_input import observe
from tokenyard_operator.controllers.model.role import DemandReports, ReplicaState
from tokenyard_operator.controllers.model.rollout import replicas_to_keep
from tokenyard_operator.controllers.model.unhealthy_pods import PodFaultHistory, Replacement


@dataclass(frozen=True, slots=True)
class ReplicaPlan:
    """One pass's changes, and what the next pass needs of it. The mappings are by role."""

    start: Sequence[ReplicaTemplate] = ()
    retire: Sequence[str] = ()
    unhealthy: Sequence[Replacement] = ()
    """Retired too. The next pass starts their successors."""
    decisions: Mapping[str, Decision] = field(default_factory=dict)
    states: Mapping[str, ModelState] = field(default_factory=dict)
    faults: PodFaultHistory = field(default_factory=PodFaultHistory)
    guests: Sequence[DesiredGuest] = ()
    """All the engines that should be on shared GPUs."""


def plan_replicas(
    desired: DesiredState,
    running: Mapping[ReplicaState, ReplicaTemplate],
    demand: Mapping[str, DemandReports],
    before: ReplicaPlan,
    now: float,
    guests: Mapping[DesiredGuest, GuestState] = {},
) -> ReplicaPlan:
    """`demand` is by role. This may spend seconds in the solver."""
    own = {name: [it for it in running if it.model == name] for name in desired.roles}
    observations = []
    for name, role in desired.roles.items():
        last = before.decisions[name].replicas if name in before.decisions else {}
        placed = Counter(role.counted_as(pool_in(it), it) for it in Counter(last).elements())
        seen = observe(role, own[name], placed, demand[name], (), desired.priority_classes)
        observations.append(_capped(replace(seen, sharing=desired.sharing.get(name)), role))
    observed = Observed(observations, desired.pools, hosts=observed_hosts(guests))
    decisions, states = step(observed, before.states, now)

    start: list[ReplicaTemplate] = []
    kept: set[ReplicaState] = set()
    failing: list[ReplicaState] = []
    unhealthy: list[Replacement] = []
    for name, role in desired.roles.items():
        counts = decisions[name].replicas
        # A Model that takes over a served name succeeds the replicas that answer to it.
        related = [
            it for it in running if it.model == name or running[it].demand_name == role.demand_name
        ]
        by_revision = {role.revisions[offering]: count for offering, count in counts.items()}
        current, old = replicas_to_keep(related, by_revision, decisions[name].drain)
        kept.update(current, old)
        missing = Counter(counts) - Counter(running[each].offering for each in current)
        start += [role.templates[offering] for offering in missing.elements()]
        failing += unhealthy_pods.failing(own[name], demand[name])
        if not missing and len(current) + len(old) == len(related):
            due = unhealthy_pods.replacements(own[name], demand[name], before.faults, now)
            unhealthy += unhealthy_pods.next_to_go(due, all(it.is_ready for it in current))
    retire = [each.name for each in running if each not in kept]
    faults = before.faults.after(failing, unhealthy, now)
    served = {running[each].demand_name for each in kept if each.is_ready}
    hosted = plan_guests(desired, decisions, guests, served)
    return ReplicaPlan(start, retire, unhealthy, decisions, states, faults, hosted)


def _capped(observation: ModelObservation, role: LocalRole) -> ModelObservation:
    """Real replicas would compete for one machine, so there are more only if that is asked for."""
    scaling = role.model.spec.scaling
    most = min(scaling.most_replicas, MAX_REPLICAS_PER_MODEL)
    if scaling.max_replicas is None and not role.model.engine.is_simulated:
        most = max(scaling.min_replicas, 1)
    return replace(observation, scaling=replace(observation.scaling, max_replicas=most))
