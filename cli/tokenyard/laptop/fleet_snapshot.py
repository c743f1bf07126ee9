"""What the gateway is told of the replicas: which are ready, and why others are not."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from tokenyard.laptop.desired_state import DesiredState, local_name
from tokenyard.laptop.processes.host import LocalGuest
from tokenyard.laptop.processes.replica import LocalReplica
from tokenyard_autoscaler import Decision
from tokenyard_core.specs import Model
from tokenyard_core.wire.demand import prefill_name
from tokenyard_core.wire.overview import ScalingDecision
from tokenyard_gateway.discovery.source import RoleAdvice, ServedModel, Standing, served_model


def fleet_snapshot(
    desired: DesiredState,
    holders: Mapping[str, Model],
    replicas: Collection[LocalReplica | LocalGuest],
    decisions: Mapping[str, Decision],
    explanations: Mapping[str, ScalingDecision],
) -> list[ServedModel]:
    """A name that was given up stays for as long as its replicas do."""

    def served_role(model: Model, name: str, demand_name: str) -> ServedModel:
        offerings = desired.roles[name].offerings if name in desired.roles else {}
        prices = {each.name: each.price_per_hour for each in offerings.values()}
        backends = [
            it if it.hosted else replace(it, price_per_hour=prices.get(each.template.offering))
            for each in replicas
            if (it := each.backend) and each.template.demand_name == demand_name
        ]
        standing = _failures([each for each in replicas if each.template.model == name])
        if model.spec.replicas == 0 and not (backends or standing.reason):
            standing = Standing("ScaledToZero", "It has no replica, as spec.replicas asks.")
        advice = RoleAdvice(facts=desired.facts.get(name), standing=standing)
        if decision := decisions.get(name):
            if decision.is_at_gpu_limit and not standing.reason:
                standing = Standing("GPULimit", decision.shortfall or "")
            advice = replace(
                advice,
                shares=decision.shares,
                # Whatever its pool, a real engine gets this machine's memory.
                longest_context_tokens=decision.longest_context_tokens * model.engine.is_simulated,
                standing=replace(standing, replicas=decision.replicas, decision=explanations[name]),
            )
        adapters = desired.adapters.get(demand_name, ())
        return served_model(model, backends, offerings.values(), advice, adapters)

    # Until an edit's replicas are ready, those of the old engine answer.
    engines = {it.template.launch.served_name: it.template.engine for it in replicas if it.backend}
    fleet = []
    for name in dict.fromkeys([*desired.served, *engines]):
        model = holders[name]
        served = served_role(model, local_name(model), name)
        if role := model.prefill:
            prefill = served_role(role, prefill_name(local_name(model)), prefill_name(name))
            served = replace(served, prefill=prefill)
        fleet.append(replace(served, engine=engines.get(name, model.engine).name))
    return fleet


def _failures(replicas: Collection[LocalReplica | LocalGuest]) -> Standing:
    if (failed := next((each for each in replicas if each.failure), None)) is None:
        return Standing()
    reason = "Degraded" if any(each.backend for each in replicas) else "Failing"
    return Standing(reason, f"{failed.name}: {failed.failure}")
