"""From a Model's planned roles to its writes, and the keys that those need. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from tokenyard_core.kube.resources import Object, is_terminating
from tokenyard_core.specs import Model
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.kinds import NETWORK_POLICIES, SERVICES
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.cluster.writes import Removal, Writes
from tokenyard_operator.controllers.model import unhealthy_pods
from tokenyard_operator.controllers.model.admission import Findings
from tokenyard_operator.controllers.model.status import RoleReport, events_of, model_status
from tokenyard_operator.render import multi_node, objects


def model_writes(
    roles: Sequence[RoleReport],
    findings: Findings,
    replacements: Sequence[unhealthy_pods.Replacement],
    cluster: Cluster,
    now: datetime,
) -> Writes:
    decode = roles[0].workload
    apply = [obj for role in roles for obj in role.outcome.apply]
    delete = [removal for role in roles for removal in role.outcome.delete]
    if is_held := roles[0].outcome.is_held:
        # A prefill pod of the new spec would be of no use to decode pods of the old one.
        apply, delete = [], [] if decode.holds_name else delete
    elif isinstance(model := decode.model.parsed, Model):
        has_groups = model.spec.split.nodes > 1 or any(
            each.shape.nodes > 1 for each in roles[0].outcome.replicas
        )
        companions = [_disruption_budget(roles[0], has_groups=has_groups)]
        if has_groups:
            companions += multi_node.shared(decode.model.raw, model)
        elif not decode.groups:
            key = decode.model.key[0], multi_node.service_name(model.name)
            left = [kind for kind in (SERVICES, NETWORK_POLICIES) if cluster.has(kind, key)]
            delete += [Removal(kind, key) for kind in left]
        apply = [*(each for each in companions if not cluster.is_current(each)), *apply]
        if not (apply or delete):
            is_settled = all(role.outcome.is_settled for role in roles)
            delete = [it.removal for it in unhealthy_pods.next_to_go(replacements, is_settled)]
    return Writes(
        decode.model,
        model_status(roles, findings, now),
        apply,
        delete,
        shrink={} if is_held else {key: n for it in roles for key, n in it.outcome.shrink.items()},
        marks={pod: mark for role in roles for pod, mark in role.outcome.marks.items()},
        events=events_of(roles),
        is_held=is_held,
    )


def _disruption_budget(role: RoleReport, *, has_groups: bool) -> Object:
    workload = role.workload
    if not has_groups:
        return objects.disruption_budget(workload.model.raw)
    # Kubernetes would not miss a group that has no pods, as one that is parked or not yet made.
    wanted = sum(each.shape.nodes * count for each, count in role.outcome.replicas.items())
    # A rollout's extra group has ready workers long before it serves.
    deployed = sum(it.controller.replicas for it in workload.groups)
    deployed += sum(it.replicas for it in workload.deployments)
    return objects.disruption_budget(workload.model.raw, max(wanted, deployed))


def key_secrets(
    cluster: Cluster,
    writes: Sequence[Writes],
    keepers: Sequence[Object],
    installation: Installation,
) -> Iterator[Object]:
    owners: dict[str, list[Object]] = defaultdict(list)
    for store in (cluster.models, cluster.caches):
        for (namespace, _), owner in store.items.items():
            owners[namespace] += [] if is_terminating(owner.raw) else [owner.raw]
    active = {each.subject.key[0] for each in writes if not each.is_held}
    for namespace in sorted(active | {each["metadata"]["namespace"] for each in keepers}):
        wanted = objects.key_secret(namespace, owners[namespace], installation)
        if not cluster.is_current(wanted):
            yield wanted
