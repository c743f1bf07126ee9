"""Engine pods, cut down to what planning reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Self

import msgspec

from tokenyard_core.kube.resources import (
    CONFIG_ANNOTATION,
    ENGINE_CONTAINER,
    HOST_LABEL,
    MEMBER_LABEL,
    MODEL_LABEL,
    OFFERING_ANNOTATION,
    POOL_LABEL,
    ROLE_LABEL,
    SERVED_NAME_ANNOTATION,
    SIDECAR_CONTAINER,
    SIDECAR_PORT_NAME,
    Key,
    Object,
    claimed_gpus,
    condition_of,
    has_ended,
    is_serving,
    is_terminating,
    key_of,
)
from tokenyard_core.wire.host import Endpoint, HostConfig
from tokenyard_operator.cluster import kinds
from tokenyard_operator.cluster.fields import number_in, requests_of, unix_time

DELETION_COST_ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
FIRST_TO_GO = "-1000"
"""A ReplicaSet that shrinks removes, of its ready pods, those that cost least."""

_KUEUE_GATE, _KUEUE_LABEL = "kueue.x-k8s.io/admission", "kueue.x-k8s.io/queue-name"
_RESTARTS_OF_A_LOOP = 2
_CONFIG_ERRORS = {"CreateContainerConfigError", "CreateContainerError"}
_IMAGE_ERRORS = {
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImageInspectError",
    "ImagePullBackOff",
    "InvalidImageName",
    "RegistryUnavailable",
}


@dataclass(frozen=True, slots=True)
class Container:
    name: str
    image: str
    is_init: bool
    restarts: int
    state: Object
    last_exit: Object

    @property
    def is_crash_looping(self) -> bool:
        return self.restarts >= _RESTARTS_OF_A_LOOP

    @property
    def lacks_image(self) -> bool:
        return self.state.get("waiting", {}).get("reason") in _IMAGE_ERRORS

    @property
    def is_misconfigured(self) -> bool:
        return self.state.get("waiting", {}).get("reason") in _CONFIG_ERRORS


@dataclass(frozen=True, slots=True)
class Pod:
    key: Key
    uid: str
    model: str
    pool: str
    offering: str | None
    """None on a pod of an earlier release."""
    slot: int
    """Which of the role's Deployments on that pool it belongs to."""
    is_prefill: bool
    group: str | None
    member: int | None
    """Its place in the group, of which 0 is the head."""
    node: str | None
    node_selector: Mapping[str, str]
    address: str | None
    sidecar_port: int | None
    sidecar_arguments: tuple[str, ...]
    served_name: str
    key_digest: str | None
    revision: str
    replica_set: str
    requests: Mapping[str, float]
    """What it takes of a node, by resource."""
    claimed_gpus: int
    is_node_bound: bool
    """A ReadWriteOnce claim keeps it on the node of its Model's other pods."""
    is_live: bool
    """Neither terminating nor ended, as an evicted pod is."""
    drains_until: float | None
    """If it is terminating and still has its node: when its grace period ends."""
    priority: int
    eviction: str | None
    """Why the kubelet ended it, or refused to start it."""
    created_at: float
    scheduled_at: float | None
    ready_at: float | None
    engine_restarts: int
    is_marked: bool
    """Its deletion cost makes it the first to go."""
    unschedulable: str | None
    """The scheduler's explanation."""
    queue: str | None
    is_queued: bool
    """Kueue has not admitted it yet."""
    unready_containers: tuple[Container, ...]
    runs: Mapping[str, tuple[float, float | None]]
    """For each container that runs or has ended: when it began, and when it ended."""

    @property
    def is_scheduled(self) -> bool:
        return self.node is not None

    @property
    def is_ready(self) -> bool:
        return self.ready_at is not None

    def gpus(self, resource_name: str) -> int:
        return int(self.requests.get(resource_name, 0)) or self.claimed_gpus

    @classmethod
    def read(cls, obj: Object) -> Self:
        labels, status = obj["metadata"].get("labels", {}), obj.get("status", {})
        annotations = obj["metadata"].get("annotations", {})
        scheduling = condition_of(obj, "PodScheduled")
        is_unschedulable = scheduling.get("reason") == "Unschedulable"
        # A pod that is deleted may end as Failed too, but is given no reason.
        is_evicted = status.get("phase") == "Failed" and "reason" in status
        is_draining = is_terminating(obj) and "nodeName" in obj["spec"] and not has_ended(obj)
        created = obj["metadata"]["creationTimestamp"]
        scheduled = scheduling.get("lastTransitionTime") or created
        readied = condition_of(obj, "Ready").get("lastTransitionTime") or created
        return cls(
            key=key_of(obj),
            uid=obj["metadata"].get("uid", ""),
            model=labels.get(MODEL_LABEL, ""),
            pool=labels.get(POOL_LABEL, ""),
            offering=annotations.get(OFFERING_ANNOTATION),
            slot=number_in(labels, kinds.SLOT_LABEL) or 0,
            is_prefill=labels.get(ROLE_LABEL) == "prefill",
            group=labels.get(kinds.GROUP_LABEL),
            member=number_in(labels, MEMBER_LABEL),
            node=obj["spec"].get("nodeName"),
            node_selector=obj["spec"].get("nodeSelector", {}),
            address=status.get("podIP"),
            sidecar_port=_sidecar_port(obj["spec"]),
            sidecar_arguments=_sidecar_arguments(obj["spec"]),
            key_digest=annotations.get(kinds.KEY_DIGEST_ANNOTATION),
            served_name=annotations.get(SERVED_NAME_ANNOTATION, ""),
            revision=revision_of(obj),
            replica_set=labels.get("pod-template-hash", ""),
            requests=requests_of(obj["spec"]),
            claimed_gpus=claimed_gpus(obj),
            is_node_bound=kinds.NODE_BOUND_ANNOTATION in annotations,
            eviction=status.get("message", "") if is_evicted else None,
            is_live=not (is_terminating(obj) or has_ended(obj)),
            drains_until=unix_time(obj["metadata"]["deletionTimestamp"]) if is_draining else None,
            priority=obj["spec"].get("priority", 0),
            created_at=unix_time(created),
            scheduled_at=unix_time(scheduled) if "nodeName" in obj["spec"] else None,
            ready_at=unix_time(readied) if is_serving(obj) else None,
            engine_restarts=sum(
                each.get("restartCount", 0)
                for each in status.get("containerStatuses", ())
                if each["name"] == ENGINE_CONTAINER
            ),
            is_marked=annotations.get(DELETION_COST_ANNOTATION) == FIRST_TO_GO,
            unschedulable=scheduling.get("message", "") if is_unschedulable else None,
            queue=labels.get(_KUEUE_LABEL),
            is_queued={"name": _KUEUE_GATE} in obj["spec"].get("schedulingGates", ()),
            runs=_runs(status),
            unready_containers=tuple(
                Container(
                    name=each["name"],
                    image=each.get("image", ""),
                    is_init=is_init,
                    restarts=each.get("restartCount", 0),
                    state=each.get("state", {}),
                    last_exit=each.get("lastState", {}).get("terminated", {}),
                )
                for is_init in (True, False)
                for each in status.get(
                    "initContainerStatuses" if is_init else "containerStatuses", ()
                )
                if not each.get("ready")
            ),
        )


@dataclass(frozen=True, slots=True)
class HostMarks:
    """What a host's pod, or the template of it, says of the host."""

    group: str
    name: str
    config: str
    endpoints: Sequence[Endpoint]
    mounts: frozenset[str]
    """Each is `secret/NAME` or `configMap/NAME`."""

    @classmethod
    def read(cls, pod: Object) -> Self:
        annotations, volumes = (
            pod["metadata"].get("annotations", {}),
            pod["spec"].get("volumes", ()),
        )
        config = annotations.get(CONFIG_ANNOTATION, "")
        try:
            endpoints = msgspec.json.decode(config, type=HostConfig).endpoints
        except (ValueError, RecursionError):
            endpoints = []
        mounts = frozenset(
            f"{kind}/{each[kind].get(field)}"
            for each in volumes
            for kind, field in (("secret", "secretName"), ("configMap", "name"))
            if kind in each and each["name"].startswith(kinds.GUEST_VOLUME_PREFIX)
        )
        group = annotations.get(kinds.HOST_GROUP_ANNOTATION, "")
        return cls(
            group, annotations.get(kinds.HOST_NAME_ANNOTATION, ""), config, endpoints, mounts
        )


@dataclass(frozen=True, slots=True)
class HostPod(Pod):
    owner: str
    """The name of its ReplicaSet."""
    host: HostMarks

    @classmethod
    def read(cls, obj: Object) -> Self:
        pod = Pod.read(obj)
        values = {each.name: getattr(pod, each.name) for each in fields(Pod)}
        return cls(**values, owner=obj["metadata"]["labels"][HOST_LABEL], host=HostMarks.read(obj))


def revision_of(pod: Object) -> str:
    return str(pod["metadata"].get("annotations", {}).get(kinds.REVISION_ANNOTATION, ""))


def _runs(status: Object) -> dict[str, tuple[float, float | None]]:
    runs = {}
    for each in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        state = each.get("state", {})
        run = state.get("running") or state.get("terminated") or {}
        if began := run.get("startedAt"):
            ended = run.get("finishedAt")
            runs[each["name"]] = unix_time(began), unix_time(ended) if ended else None
    return runs


def _sidecar_port(pod_spec: Object) -> int | None:
    containers = [*pod_spec.get("initContainers", ()), *pod_spec["containers"]]
    ports = (port for each in containers for port in each.get("ports", ()))
    return next((p["containerPort"] for p in ports if p.get("name") == SIDECAR_PORT_NAME), None)


def _sidecar_arguments(pod_spec: Object) -> tuple[str, ...]:
    found = (it for it in pod_spec.get("initContainers", ()) if it["name"] == SIDECAR_CONTAINER)
    return tuple(word for each in found for word in each.get("args", ()))
