"""The objects around engine pods, as pure functions. `engine_pod` renders the pods themselves."""

import base64
from collections.abc import Iterable, Mapping

from tokenyard_core.kube.engine_keys import derived_key, engine_key
from tokenyard_core.kube.resources import (
    ENGINE_KEY_SECRET,
    MODEL_LABEL,
    POOL_LABEL,
    ROLE_LABEL,
    Key,
    Object,
    key_of,
)
from tokenyard_core.specs import API_VERSION, GPUPool
from tokenyard_operator.cluster.drift import digest, stamped
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.kinds import KEY_DIGEST_ANNOTATION, MANAGED_BY, SLOT_LABEL

STARTUP_LIMIT_S = 2 * 60 * 60

ANY_NODE = GPUPool.model_validate(
    {"apiVersion": API_VERSION, "kind": "GPUPool", "metadata": {"name": "default"}, "spec": {}}
)
"""Stands in while the cluster has no GPUPool."""

API_KEY_FIELD, CACHE_PASSWORD_FIELD, GROUP_TOKEN_FIELD = "api-key", "kv-password", "group-token"
_NAME_STEM_LENGTH = 38
"""Leaves room for our suffix, the ReplicaSet's and the pod's within 63 characters."""


def object_name(*words: str, unique_by: object = None) -> str:
    """A DNS label that differs wherever the words do, however they are joined and cut."""
    stem = "-".join(words).replace(".", "-")[:_NAME_STEM_LENGTH].rstrip("-")
    return f"{stem}-{digest([words, unique_by])[:8]}"


def owned(
    owner: Object,
    kind: tuple[str, str],
    name: str,
    spec: Object,
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
) -> Object:
    """An object that goes when its owner does. `kind` is the apiVersion and the kind."""
    metadata = {
        "namespace": owner["metadata"]["namespace"],
        "name": name,
        "labels": {**(labels or {}), **MANAGED_BY},
        "annotations": dict(annotations or {}),
        "ownerReferences": [_reference(owner) | {"controller": True, "blockOwnerDeletion": True}],
    }
    return stamped({"apiVersion": kind[0], "kind": kind[1], "metadata": metadata, "spec": spec})


def shared_by(
    owners: Iterable[Object], kind: tuple[str, str], name: str, spec: Object, labels: Object
) -> Object:
    """An object that goes when the last of its owners does."""
    ordered = sorted(owners, key=key_of)
    metadata = {
        "namespace": ordered[0]["metadata"]["namespace"],
        "name": name,
        "labels": labels | MANAGED_BY,
        "ownerReferences": list(map(_reference, ordered)),
    }
    return stamped({"apiVersion": kind[0], "kind": kind[1], "metadata": metadata, "spec": spec})


def deployment_key(model: Key, pool: str, *, is_prefill: bool = False, slot: int = 0) -> Key:
    namespace, name = model
    words = [name, "prefill", pool] if is_prefill else [name, pool]
    return namespace, object_name(*words, unique_by=slot or None)


def deployment(
    model: Object,
    template: Object,
    replicas: int,
    strategy: Object,
    annotations: Mapping[str, str],
    slot: int = 0,
) -> Object:
    """The selector of slot 0 matches the pods of other slots too. That is harmless, since a
    controller leaves alone what another owns, and a selector can never be changed."""
    on_pods = template["metadata"]["labels"] | ({SLOT_LABEL: str(slot)} if slot else {})
    template = template | {"metadata": template["metadata"] | {"labels": on_pods}}
    selected = MODEL_LABEL, POOL_LABEL, ROLE_LABEL, SLOT_LABEL
    labels = {key: on_pods[key] for key in selected if key in on_pods}
    selector: Object = {"matchLabels": labels}
    if not (is_prefill := ROLE_LABEL in labels):
        selector["matchExpressions"] = [{"key": ROLE_LABEL, "operator": "DoesNotExist"}]
    spec = {
        "replicas": replicas,
        "selector": selector,
        "strategy": strategy,
        "revisionHistoryLimit": 2,
        "progressDeadlineSeconds": STARTUP_LIMIT_S,
        "template": template,
    }
    _, name = deployment_key(key_of(model), labels[POOL_LABEL], is_prefill=is_prefill, slot=slot)
    return owned(model, ("apps/v1", "Deployment"), name, spec, labels, annotations)


def disruption_budget(model: Object, pods: int | None = None) -> Object:
    """Lets one go, of `pods` or else of as many as the controllers of existing pods want."""
    labels = {MODEL_LABEL: model["metadata"]["name"]}
    limit = {"maxUnavailable": 1} if pods is None else {"minAvailable": max(pods - 1, 0)}
    spec = {
        **limit,
        "selector": {"matchLabels": labels},
        # A pod that crashes, or loads for an hour, must not keep its node from being drained.
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    name = object_name(labels[MODEL_LABEL])
    return owned(model, ("policy/v1", "PodDisruptionBudget"), name, spec, labels)


def headless_service(owner: Object, name: str, selector: Mapping[str, str]) -> Object:
    """Gives each pod of a StatefulSet a name in DNS, ready or not."""
    spec = {"clusterIP": "None", "selector": dict(selector), "publishNotReadyAddresses": True}
    return owned(owner, ("v1", "Service"), name, spec, selector)


def network_policy(owner: Object, name: str, selector: Object, ingress: list[Object]) -> Object:
    spec = {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": ingress}
    kind = "networking.k8s.io/v1", "NetworkPolicy"
    return owned(owner, kind, name, spec, selector["matchLabels"])


def key_secret(namespace: str, owners: Iterable[Object], installation: Installation) -> Object:
    """Every Model and KVCache of the namespace owns it, so it goes when the last one does."""
    key = engine_key(installation.root_key, namespace)
    values = {API_KEY_FIELD: key} | {
        field: derived_key(installation.root_key, f"{field}/{namespace}")
        for field in (CACHE_PASSWORD_FIELD, GROUP_TOKEN_FIELD)
    }
    references = sorted(map(_reference, owners), key=lambda each: (each["kind"], each["name"]))
    return stamped(
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {
                "namespace": namespace,
                "name": ENGINE_KEY_SECRET,
                "labels": MANAGED_BY,
                "ownerReferences": references,
            },
            "data": {name: base64.b64encode(it.encode()).decode() for name, it in values.items()},
        }
    )


def key_annotation(namespace: str, installation: Installation) -> dict[str, str]:
    """For a pod that reads that Secret. It does so once, so a new key must make new pods."""
    return {KEY_DIGEST_ANNOTATION: digest(engine_key(installation.root_key, namespace))}


def from_secret(variable: str, key: str, name: str = ENGINE_KEY_SECRET, **more: object) -> Object:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key, **more}}}


def _reference(owner: Object) -> Object:
    name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
    return {"apiVersion": API_VERSION, "kind": owner["kind"], "name": name, "uid": uid}
