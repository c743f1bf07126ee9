"""The part of `tokenyard plan` that says which Models share GPUs, which should, and the saving."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tokenyard.commands.measure.model_input import Subject
from tokenyard_autoscaler import Sharing
from tokenyard_autoscaler.from_specs import sharing_of
from tokenyard_core.manifests import Loaded
from tokenyard_core.specs import Adapter, GPUPool
from tokenyard_core.specs.model import GPUSharing
from tokenyard_core.specs.model_rules import MODEL_RULES
from tokenyard_lab.planning.fleets import Question
from tokenyard_lab.planning.sharing import PlannedHost, hosts_for
from tokenyard_lab.report.tables import Table
from tokenyard_operator.render import host_endpoint
from tokenyard_operator.render.host_pod import group_key
from tokenyard_operator.render.overrides import RenderError

_ANY_GROUP = GPUSharing(group="shared")


def sharing_for(subject: Subject, pools: Sequence[GPUPool]) -> Sharing | None:
    """As its manifest says, or as it would be with `gpuSharing`. None if it may not have that."""
    spec = subject.model.spec
    spec = spec.model_copy(update={"gpu_sharing": spec.gpu_sharing or _ANY_GROUP})
    if not all(rule.holds(spec) for rule in MODEL_RULES):
        return None
    model = subject.model.model_copy(update={"spec": spec})
    if not subject.model.spec.gpu_sharing:
        try:
            host_endpoint.check(model)
        except RenderError:
            return None
    return sharing_of(group_key(model), spec, subject.facts, pools)


@dataclass(frozen=True, slots=True)
class SharingPlan:
    declared: Sequence[PlannedHost]
    """Of Models that have `gpuSharing`."""
    advised: Sequence[PlannedHost]
    """Of those that have not."""
    alone_per_hour: Mapping[str, float]
    """The least that a replica of each Model costs."""

    def saving_per_hour(self, hosts: Sequence[PlannedHost]) -> float:
        alone = sum(self.alone_per_hour[name] for host in hosts for name in host.guests)
        return round(alone - sum(host.price_per_hour for host in hosts), 6)

    def tables(self) -> list[Table]:
        rows = [
            [
                *(host.pool, ", ".join(host.guests), f"{host.price_per_hour:.2f}"),
                *(f"{self.saving_per_hour([host]):.2f}", "yes" if host in self.declared else "no"),
            ]
            for host in (*self.declared, *self.advised)
        ]
        header = ["pool", "Models", "$/h", "saves $/h", "has gpuSharing"]
        return [Table("Shared GPUs, one in each row", header, rows)] if rows else []

    def notes(self) -> list[str]:
        if not (names := [name for host in self.advised for name in host.guests]):
            return []
        return [
            f"{', '.join(names)} should share GPUs: {len(self.advised)} would do for the "
            f"{len(names)}, and save ${self.saving_per_hour(self.advised):.2f}/h. "
            "Give each of them gpuSharing: {group: shared}."
        ]

    def as_json(self) -> list[dict[str, object]]:
        return [
            {
                "pool": host.pool,
                "memory_shares": host.guests,
                "cost_per_hour": host.price_per_hour,
                "saving_per_hour": self.saving_per_hour([host]),
                "declared": host in self.declared,
            }
            for host in (*self.declared, *self.advised)
        ]


def plan_sharing(
    subjects: Mapping[str, Subject], questions: Mapping[str, Question], loaded: Loaded
) -> SharingPlan:
    pools = loaded.pools
    adapted = {(it.metadata.namespace, it.spec.model) for it in loaded.of(Adapter)}
    able = {name: found for name, it in subjects.items() if (found := sharing_for(it, pools))}
    declared = {name: it for name, it in able.items() if subjects[name].model.spec.gpu_sharing}
    keys = {name: (it.model.metadata.namespace, it.model.name) for name, it in subjects.items()}
    others = {n: it for n, it in able.items() if n not in declared and keys[n] not in adapted}
    alone = {
        name: min(it.offering.price_per_hour or 0 for it in questions[name].offerings)
        for name in able
    }
    advised = [
        host
        for host in hosts_for(questions, others)
        if len(host.guests) > 1 and host.price_per_hour < sum(map(alone.__getitem__, host.guests))
    ]
    return SharingPlan(hosts_for(questions, declared), advised, alone)
