"""Deployments, StatefulSets and DaemonSets, cut down to what planning reads."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

from tokenyard_core.kube import resources
from tokenyard_core.kube.resources import (
    MODEL_LABEL,
    OFFERING_ANNOTATION,
    POOL_LABEL,
    ROLE_LABEL,
    Key,
    Object,
    condition_of,
    is_terminating,
    key_of,
)
from tokenyard_operator.cluster import kinds
from tokenyard_operator.cluster.drift import Applied
from tokenyard_operator.cluster.fields import number_in, requests_of, unix_time
from tokenyard_operator.cluster.pods import HostMarks, revision_of


@dataclass(frozen=True, slots=True)
class _PodOwner:
    key: Key
    model: str
    pool: str
    offering: str | None
    replicas: int
    limits: Object
    claimed_gpus: int
    revision: str
    own_image: str
    is_terminating: bool
    applied: Applied

    def pod_gpus(self, resource_name: str) -> int:
        return resources.gpu_count(self.limits, resource_name) or self.claimed_gpus


def _owner_fields(obj: Object, labels: Mapping[str, str]) -> Object:
    template = obj["spec"]["template"]
    return {
        "key": key_of(obj),
        "model": labels.get(MODEL_LABEL, ""),
        "pool": labels.get(POOL_LABEL, ""),
        "offering": template["metadata"].get("annotations", {}).get(OFFERING_ANNOTATION),
        "claimed_gpus": resources.claimed_gpus(template),
        "replicas": obj["spec"]["replicas"],
        "limits": resources.engine_limits(template["spec"]),
        "revision": revision_of(template),
        "own_image": obj["metadata"].get("annotations", {}).get(kinds.OWN_IMAGE_ANNOTATION, ""),
        "is_terminating": is_terminating(obj),
        "applied": Applied.read(obj),
    }


@dataclass(frozen=True, slots=True)
class Deployment(_PodOwner):
    is_prefill: bool
    slot: int
    requests: Mapping[str, float]
    """Of one pod."""
    had_adapters: bool
    create_failure: str | None
    """Why its pods are refused: a quota, Pod Security, a webhook."""
    refused_at: float | None
    mounts_cache_path: bool

    @property
    def is_cache_path_refused(self) -> bool:
        """Pod Security and OpenShift both name the kind of volume, and the latter its range."""
        words = ("hostPath", "must be in the ranges")
        return self.mounts_cache_path and any(it in (self.create_failure or "") for it in words)

    @classmethod
    def read(cls, obj: Object) -> Self:
        # Anyone can change the labels, but nobody can change the selector.
        selector = obj["spec"]["selector"].get("matchLabels", {})
        annotations = obj["metadata"].get("annotations", {})
        failure = condition_of(obj, "ReplicaFailure")
        failed = failure.get("lastTransitionTime")
        return cls(
            **_owner_fields(obj, selector),
            is_prefill=ROLE_LABEL in selector,
            slot=number_in(selector, kinds.SLOT_LABEL) or 0,
            had_adapters=kinds.ADAPTERS_ANNOTATION in annotations,
            requests=requests_of(obj["spec"]["template"]["spec"]),
            create_failure=failure.get("message"),
            refused_at=unix_time(failed) if failed else None,
            mounts_cache_path=any(
                each["name"] == kinds.CACHE_VOLUME and "hostPath" in each
                for each in obj["spec"]["template"]["spec"].get("volumes", ())
            ),
        )


@dataclass(frozen=True, slots=True)
class ReplicaSet(Deployment):
    """A host's."""

    created_at: float
    host: HostMarks
    was_cache_path_refused: bool

    @classmethod
    def read(cls, obj: Object) -> Self:
        alike, template = Deployment.read(obj), obj["spec"]["template"]
        annotations = template["metadata"].get("annotations", {})
        return cls(
            **{each.name: getattr(alike, each.name) for each in fields(Deployment)},
            created_at=unix_time(obj["metadata"]["creationTimestamp"]),
            host=HostMarks.read(template),
            was_cache_path_refused=kinds.NO_CACHE_PATH_ANNOTATION in annotations,
        )


@dataclass(frozen=True, slots=True)
class StatefulSet(_PodOwner):
    """A group, or a KVCache's shards."""

    owner: str | None
    """By uid."""
    ready_replicas: int
    is_rolled_out: bool
    created_at: float
    formed: str | None
    failed_placements: int
    retry_at: int | None
    eviction: str | None

    @classmethod
    def read(cls, obj: Object) -> Self:
        metadata, status = obj["metadata"], obj.get("status", {})
        annotations = metadata.get("annotations", {})
        return cls(
            **_owner_fields(obj, obj["spec"]["template"]["metadata"]["labels"]),
            owner=next((each["uid"] for each in metadata.get("ownerReferences", ())), None),
            ready_replicas=status.get("readyReplicas", 0),
            is_rolled_out=status.get("observedGeneration") == metadata.get("generation")
            and status.get("updatedReplicas") == obj["spec"]["replicas"],
            created_at=unix_time(metadata["creationTimestamp"]),
            formed=annotations.get(kinds.FORMED_ANNOTATION),
            failed_placements=number_in(annotations, kinds.ATTEMPTS_ANNOTATION) or 0,
            retry_at=number_in(annotations, kinds.RETRY_ANNOTATION),
            eviction=annotations.get(kinds.EVICTION_ANNOTATION),
        )


@dataclass(frozen=True, slots=True)
class DaemonSet:
    """A Model's keeper."""

    key: Key
    model: str
    node: str
    disk_bytes: int
    applied: Applied

    @classmethod
    def read(cls, obj: Object) -> Self:
        pod = obj["spec"]["template"]["spec"]
        affinity = pod.get("affinity", {}).get("nodeAffinity", {})
        match affinity.get("requiredDuringSchedulingIgnoredDuringExecution"):
            case {"nodeSelectorTerms": [{"matchFields": [{"values": [str(node)]}]}]}:
                pass
            case _:
                node = ""
        is_ours = kinds.MANAGED_BY.items() <= obj["metadata"]["labels"].items()
        return cls(
            key=key_of(obj),
            model=obj["metadata"]["labels"][kinds.KEEPER_LABEL] if is_ours else "",
            node=node,
            disk_bytes=int(requests_of(pod).get("ephemeral-storage", 0)),
            applied=Applied.read(obj),
        )
