"""Steers pods that take part of a node together, so that whole nodes stay free."""

from tokenyard_core.kube.resources import MODEL_LABEL, RESERVED_LABEL, Object
from tokenyard_operator.render.overrides import field_at

RESERVATION_SIZES = (2, 4, 8)
_TOGETHER, _APART = 14, 100
"""Each counts once for every pod on a node: a replica's twin outweighs seven other neighbours."""


def pack(pod: Object, model_name: str, gpus: int) -> None:
    """Once `podTemplate` is merged, for a replica of one pod."""
    if not gpus or not (larger := [str(size) for size in RESERVATION_SIZES if size > gpus]):
        return
    any_engine = {"matchExpressions": [{"key": MODEL_LABEL, "operator": "Exists"}]}
    _prefer(pod, "podAffinity", _TOGETHER, {"labelSelector": any_engine, "namespaceSelector": {}})
    twins = {"matchLabels": {MODEL_LABEL: model_name}}
    _prefer(pod, "podAntiAffinity", _APART, {"labelSelector": twins})
    path = "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"
    for term in field_at(pod, list, *path, "nodeSelectorTerms"):
        field_at(term, list, "matchExpressions").append(
            {"key": RESERVED_LABEL, "operator": "NotIn", "values": larger}
        )


def prefer_near(pod: Object, model_name: str, labels: Object) -> None:
    """More than any neighbours, and still less than it avoids a replica of its own Model."""
    _prefer(pod, "podAffinity", _APART, {"labelSelector": {"matchLabels": labels}})
    twins = {"matchExpressions": [{"key": MODEL_LABEL, "operator": "In", "values": [model_name]}]}
    _prefer(pod, "podAntiAffinity", _APART, {"labelSelector": twins})


def _prefer(pod: Object, kind: str, weight: int, pods: Object) -> None:
    terms = field_at(pod, list, "affinity", kind, "preferredDuringSchedulingIgnoredDuringExecution")
    terms.append(
        {"weight": weight, "podAffinityTerm": pods | {"topologyKey": "kubernetes.io/hostname"}}
    )
