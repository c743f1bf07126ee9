"""What the operator and the nodes' agents have written. The gateway can serve without it."""

from collections.abc import Sequence
from datetime import datetime

from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube.resources import Object, condition_of
from tokenyard_core.wire.gpu_findings import FINDINGS_ANNOTATION, Finding, decode_findings
from tokenyard_core.wire.overview import LastStart, ScalingDecision
from tokenyard_gateway.discovery.source import RoleAdvice, Standing

_START_PARTS = ("scheduling", "image", "download", "load", "compile")


def read_roles(model: Object) -> tuple[RoleAdvice, RoleAdvice]:
    """Its own pods', and its prefill pods'."""
    status, ready = model.get("status", {}), condition_of(model, "Ready")
    try:
        facts = ModelFacts.from_json(status.get("facts"))
    except ValueError:
        facts = None
    return _role(status, ready, facts), _role(status.get("prefill", {}), {}, facts)


def _role(status: Object, ready: Object, facts: ModelFacts | None) -> RoleAdvice:
    offerings = status.get("offerings", ())
    return RoleAdvice(
        facts=facts,
        shares={each["name"]: each["shares"] for each in offerings if "shares" in each},
        longest_context_tokens=status.get("longestContext", 0),
        standing=Standing(
            ready.get("reason", ""),
            ready.get("message", ""),
            {each["name"]: each["replicas"] for each in offerings},
            _decision(status.get("scaling", {})),
            _last_start(status.get("lastStart", {})),
        ),
    )


def _decision(scaling: Object) -> ScalingDecision | None:
    try:
        at = datetime.fromisoformat(scaling["decidedAt"]).timestamp()
        return ScalingDecision(at, scaling["reason"], scaling["message"])
    except (KeyError, ValueError):
        return None


def _last_start(start: Object) -> LastStart | None:
    parts = {name: seconds for name in _START_PARTS if (seconds := start.get(f"{name}Seconds"))}
    return LastStart(start["totalSeconds"], parts) if "totalSeconds" in start else None


def read_faults(node: Object) -> Sequence[Finding] | None:
    try:
        annotations = node["metadata"].get("annotations", {})
        return decode_findings(annotations.get(FINDINGS_ANNOTATION)) or None
    except ValueError:
        return None
