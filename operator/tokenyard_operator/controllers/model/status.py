"""A Model's `status`, and the Events that announce changes in it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from itertools import zip_longest

from tokenyard_autoscaler import Decision, ModelState
from tokenyard_core.engines.vllm import cache_support
from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube.resources import (
    MEMBER_LABEL,
    MODEL_LABEL,
    ROLE_LABEL,
    Object,
    condition_of,
)
from tokenyard_core.offerings import Offering
from tokenyard_core.served_names import served_name
from tokenyard_core.specs import Model, ModelSpec
from tokenyard_operator.cluster.conditions import MAX_MESSAGE_LENGTH, Condition, status_with
from tokenyard_operator.cluster.events import Event, timestamp
from tokenyard_operator.controllers.model.admission import Findings
from tokenyard_operator.controllers.model.diagnosis import Diagnosis
from tokenyard_operator.controllers.model.facts import requests
from tokenyard_operator.controllers.model.role_changes import RoleChanges
from tokenyard_operator.controllers.model.rollout import contention
from tokenyard_operator.controllers.model.workload import Workload


@dataclass(frozen=True, slots=True)
class ScalingResult:
    """The autoscaler's answer for a role that is not held."""

    spec: ModelSpec
    decision: Decision
    state: ModelState

    @property
    def message(self) -> str:
        return self.decision.explanation.message[:MAX_MESSAGE_LENGTH]

    @property
    def is_asleep(self) -> bool:
        return self.spec.may_sleep and self.decision.is_idle

    def is_new_for(self, workload: Workload) -> bool:
        before = workload.status.get("scaling", {})
        said = before.get("reason"), before.get("message")
        return said != (self.decision.explanation.reason, self.message)


@dataclass(frozen=True, slots=True)
class RoleReport:
    workload: Workload
    outcome: RoleChanges
    decided: ScalingResult | None


def diagnosis_of(roles: Sequence[RoleReport]) -> Diagnosis:
    """Decode's, unless prefill is worse off."""
    decode, prefill = roles[0].outcome.finding, roles[-1].outcome.finding
    if prefill.reason.is_ready or prefill.reason.rank >= decode.reason.rank:
        return decode
    return replace(prefill, message=f"Prefill: {prefill.message}")


def model_status(roles: Sequence[RoleReport], findings: Findings, now: datetime) -> Object:
    """Equal to the Model's present status unless something has changed."""
    decode, finding = roles[0], diagnosis_of(roles)
    model = decode.workload.model
    name = served_name(model.raw) if decode.workload.holds_name else None
    served = {pod.served_name for pod in decode.workload.pods if pod.is_ready}
    if name and (name in served or name in decode.outcome.hosted_names):
        available = True, "Serving", f"Requests for {name} are served."
    elif decode.decided and decode.decided.is_asleep:
        available = False, "Asleep", "A request waits for it to start."
    else:
        available = False, "NotServing", "No replica takes requests."
    ready = Condition("Ready", finding.reason.is_ready, finding.reason.value, finding.message)
    conditions = [ready, Condition("Available", *available), *findings.pool_conditions]
    conditions += contention.conditions(
        [role.decided.decision.contention for role in roles if role.decided]
    )
    if isinstance(model.parsed, Model) and model.parsed.spec.kv_cache:
        conditions.append(
            Condition("KVCacheSupported", *cache_support(model.parsed.spec.engine.image))
        )
    if findings.source:
        conditions.append(requests.facts_condition(findings.reading))
    status = status_with(model, now, *conditions)
    if not findings.source and decode.outcome.is_held:
        status["conditions"] += filter(None, [condition_of(model.raw, requests.CONDITION)])
    status |= _learned(decode, findings) | _role_status(decode, findings, now)
    # One pod for each replica, as an HPA expects.
    heads = f",{MEMBER_LABEL}=0" if decode.workload.groups else ""
    status["selector"] = f"{MODEL_LABEL}={model.key[1]},!{ROLE_LABEL}{heads}"
    status["rollout"] = findings.rollout
    if findings.last_start:
        status["lastStart"] = findings.last_start
    if name:
        status["servedName"] = name
    if decode.outcome.places:
        status["places"] = list(decode.outcome.places)
    if len(roles) > 1:
        status["prefill"] = _role_status(roles[1], findings, now)
    return status


def events_of(roles: Sequence[RoleReport]) -> list[Event]:
    """Of each new decision, and of a new reason for the Ready condition."""
    events = []
    for role in roles:
        if role.decided and role.decided.is_new_for(role.workload):
            explanation = role.decided.decision.explanation
            is_fault = explanation.reason == "NoData" or explanation.unreachable is not None
            whose = "Prefill: " if role.workload.is_prefill else ""
            events.append(Event(explanation.reason, whose + role.decided.message, is_fault))
    finding = diagnosis_of(roles)
    if condition_of(roles[0].workload.model.raw, "Ready").get("reason") != finding.reason:
        events.append(Event(finding.reason.value, finding.message, finding.reason.is_fault))
    return events


def _learned(decode: RoleReport, findings: Findings) -> Object:
    """Old facts stay until new ones are read: they describe the pods that run meanwhile."""
    before = decode.workload.model.status
    kept = ("facts", "factsOf", "nodes") if findings.source or decode.outcome.is_held else ()
    status = {name: before[name] for name in kept if name in before}
    if isinstance(findings.reading, ModelFacts):
        status |= {"facts": findings.reading.to_json(), "factsOf": findings.source}
    elif not decode.outcome.is_held:
        status = {name: value for name, value in status.items() if name == "nodes"}
    if findings.nodes:
        seen = sorted(findings.nodes.items())
        status["nodes"] = [each.model_dump(exclude_none=True) for _, each in seen]
    return status


def _offering_status(offering: Offering, replicas: int, decision: Decision) -> Object:
    price = offering.price_per_hour
    fields = {
        "name": offering.name,
        "pool": offering.pool,
        "parallelism": asdict(offering.shape),
        "gpus": offering.gpus,
        "replicas": replicas,
        "kvTokens": offering.kv_tokens,
        "contextTokens": offering.context_tokens,
        "pricePerHour": price and round(price, 4),
        "shares": list(decision.shares.get(offering.name, ())) or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _pool_status(role: RoleReport, offerings: Sequence[Object]) -> list[Object]:
    workload = role.workload
    replicas: Counter[str] = Counter()
    if role.decided:
        for each in offerings:
            replicas[each["pool"]] += each["replicas"]
    elif workload.holds_name:
        for deployed in workload.deployed:
            replicas[deployed.pool] += deployed.replicas
    pools = []
    for name, count in sorted(replicas.items()):
        ready = sum(pod.is_ready and pod.pool == name for pod in workload.pods)
        rows = [each.get("shares", ()) for each in offerings if each["pool"] == name]
        shares = [round(sum(column), 6) for column in zip_longest(*rows, fillvalue=0)]
        pools.append(
            {"name": name, "replicas": count, "readyReplicas": ready}
            | ({"shares": shares} if shares else {})
        )
    return pools


def _role_status(role: RoleReport, findings: Findings, now: datetime) -> Object:
    workload, decided = role.workload, role.decided
    ready = [pod for pod in workload.pods if pod.is_ready]
    if decided:
        offerings = [
            _offering_status(each, count, decided.decision)
            for each, count in role.outcome.replicas.items()
        ]
    else:
        is_kept = role.outcome.is_held and workload.holds_name
        offerings = workload.status.get("offerings", []) if is_kept else []

    def with_ready(each: Object) -> Object:
        names = each["name"], None
        count = sum(pod.pool == each["pool"] and pod.offering in names for pod in ready)
        return each | {"readyReplicas": count}

    status: Object = {
        "replicas": len(workload.pods),
        "readyReplicas": len(ready),
        "pools": _pool_status(role, offerings),
    }
    if offerings:
        status["offerings"] = sorted(map(with_ready, offerings), key=lambda each: each["name"])
    longest = decided.decision.longest_context_tokens if decided else 0
    if longest:
        status["longestContext"] = longest
    if sized_for := findings.sized_for.get(workload.name, workload.status.get("sizedFor")):
        status["sizedFor"] = sized_for
    scaling = _scaling(workload, decided, now) if decided else workload.status.get("scaling")
    return status | {"scaling": scaling} if scaling and workload.holds_name else status


def _scaling(workload: Workload, decided: ScalingResult, now: datetime) -> Object:
    explanation, before = decided.decision.explanation, workload.status.get("scaling", {})
    fields = {
        "policy": decided.spec.scaling_policy,
        "reason": explanation.reason,
        "message": decided.message,
        "costPerHour": explanation.cost_per_hour and round(explanation.cost_per_hour, 4),
        "limit": explanation.limit,
        "decidedAt": timestamp(now) if decided.is_new_for(workload) else before["decidedAt"],
        "state": decided.state.to_status(),
    }
    return {name: value for name, value in fields.items() if value is not None}
