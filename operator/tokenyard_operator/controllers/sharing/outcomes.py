"""Adds a Model's places on hosts to what became of its own replicas. Pure."""

from dataclasses import replace

from tokenyard_autoscaler import Decision
from tokenyard_core.specs import Model
from tokenyard_operator.controllers.model.diagnosis import Diagnosis, Logs, ReadyReason, worst
from tokenyard_operator.controllers.model.role_changes import RoleChanges
from tokenyard_operator.controllers.model.workload import Workload
from tokenyard_operator.controllers.sharing.hosts import HostPlanner
from tokenyard_operator.controllers.sharing.place_status import diagnose_place, place_status


def with_places(
    outcome: RoleChanges,
    workload: Workload,
    decision: Decision | None,
    hosts: HostPlanner,
    logs: Logs,
) -> RoleChanges:
    key, model = workload.model.key, workload.model.parsed
    found = hosts.engines_of(key)
    serving = [endpoint for host, endpoint in found if host.serves(endpoint)]
    outcome = replace(
        outcome,
        places=[place_status(*each) for each in found],
        hosted_names={each.served_name for each in serving},
    )
    if decision is None or not isinstance(model, Model) or not model.spec.gpu_sharing:
        return outcome
    wanted = hosts.wanted_by(key, decision)
    findings = [diagnose_place(hosts.live.get(at), each, model, logs) for at, each in wanted]
    if outcome.finding.reason != ReadyReason.SCALED_TO_ZERO or not (findings or decision.places):
        findings.append(outcome.finding)
    finding = worst(findings or [Diagnosis(ReadyReason.SCALING, "It is leaving its host.")])
    # A move is no fault of the Model's, but an edit is not done until the new engine serves.
    is_moving = any(pod.is_ready for pod in workload.pods) or any(
        place.is_leaving for place in decision.places
    )
    if is_moving and decision.places and finding.reason.comes_with_growth:
        message = f"It serves where it is until its new place does. {finding.message}"
        finding = replace(finding, reason=ReadyReason.SCALING, message=message)
    if not finding.reason.is_ready and (pods := hosts.outdated_pods(key)):
        note = (
            f"Pod {pods[0]} lacks a Secret or a setting that its group now has, and takes no new "
            "Model. It is replaced once a GPU is free; delete it to restart its Models now."
        )
        finding = replace(finding, message=f"{finding.message} {note}")
    return replace(outcome, finding=finding)
