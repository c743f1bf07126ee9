"""How an engine pod gets its GPUs, and stays off nodes whose GPUs its image cannot use."""

from collections.abc import Iterable, Mapping

from tokenyard_core.engines.images import LabelRule, label_rules, why_refused
from tokenyard_core.kube.resources import (
    CLAIMED_GPUS_ANNOTATION,
    QUARANTINE_LABEL,
    Object,
    claimed_gpus,
    engine_container,
    engine_limits,
    gpu_count,
)
from tokenyard_core.specs import GPUPool
from tokenyard_operator.render import objects
from tokenyard_operator.render.overrides import field_at

_CLAIM = "tokenyard-gpus"
_DEVICE_CLASS_ANNOTATION = "tokenyard.dev/device-class"


def ask_for_gpus(template: Object, model_name: str, pool: GPUPool, gpus: int) -> None:
    pod = template["spec"]
    resources = engine_container(pod).setdefault("resources", {})
    if device_class := pool.spec.device_class_name:
        name = objects.object_name(model_name, "gpus", unique_by=[device_class, gpus])
        pod["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": name}]
        resources["claims"] = [{"name": _CLAIM}]
        template["metadata"]["annotations"][_DEVICE_CLASS_ANNOTATION] = device_class
    else:
        resources.setdefault("limits", {})[pool.spec.resource_name] = gpus
    if pool.spec.runtime_class_name:
        pod["runtimeClassName"] = pool.spec.runtime_class_name


def rename_claim_template(pod: Object, unique_by: str) -> None:
    for each in pod.get("resourceClaims", ()):
        if each.get("name") == _CLAIM:
            name = each["resourceClaimTemplateName"]
            each["resourceClaimTemplateName"] = objects.object_name(name, unique_by=unique_by)


def count_claimed(template: Object, pool: GPUPool, gpus: int) -> None:
    """Once `podTemplate` is merged. An engine that has a claim and no GPU limit takes from that
    claim the `gpus` that its command uses."""
    pod = template["spec"]
    has_claim = engine_container(pod).get("resources", {}).get("claims")
    if has_claim and not gpu_count(engine_limits(pod), pool.spec.resource_name):
        template["metadata"]["annotations"][CLAIMED_GPUS_ANNOTATION] = str(gpus)


def pod_gpus(template: Object, pool: GPUPool) -> int:
    limited = gpu_count(engine_limits(template["spec"]), pool.spec.resource_name)
    return limited or claimed_gpus(template)


def claim_templates(model: Object, template: Object) -> list[Object]:
    """What must exist before pods can be made from this template. The name follows the content,
    which Kubernetes lets nobody change."""
    device_class = template["metadata"]["annotations"].get(_DEVICE_CLASS_ANNOTATION)
    exactly = {"deviceClassName": device_class, "count": claimed_gpus(template)}
    spec = {"spec": {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}}}
    kind = "resource.k8s.io/v1", "ResourceClaimTemplate"
    return [
        objects.owned(model, kind, each["resourceClaimTemplateName"], spec)
        for each in template["spec"].get("resourceClaims", ())
        if device_class and each.get("name") == _CLAIM
    ]


def avoid_unfit_nodes(pod: Object) -> None:
    """Once `podTemplate` is merged. A node that lacks a label passes its rule."""
    path = "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"
    terms = field_at(pod, list, *path, "nodeSelectorTerms")
    if not terms:
        terms.append({})
    for term in terms:  # A node need match only one of them.
        expressions = field_at(term, list, "matchExpressions")
        expressions.append({"key": QUARANTINE_LABEL, "operator": "DoesNotExist"})
        expressions += [
            {"key": rule.label, "operator": "NotIn", "values": list(rule.refused)}
            for rule in _rules(pod)
        ]


def why_no_node_fits(template: Object, node_labels: Iterable[Mapping[str, str]]) -> str | None:
    """Why, if its image can use none of the GPU nodes that its selector names."""
    pod = template["spec"]
    selector, rules = pod.get("nodeSelector", {}), _rules(pod)
    reasons = [
        why_refused(rules, labels)
        for labels in node_labels
        if selector.items() <= labels.items() and (selector or _has_gpus(labels))
    ]
    return reasons[0] if reasons and all(reasons) else None


def _has_gpus(labels: Mapping[str, str]) -> bool:
    return any(key.startswith(("nvidia.com/", "amd.com/")) for key in labels)


def _rules(pod: Object) -> list[LabelRule]:
    engine = engine_container(pod)
    return label_rules(engine["image"], {it["name"]: it.get("value") for it in engine["env"]})
