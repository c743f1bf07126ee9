"""Each host as it is found: its ReplicaSet, its pod, and what its supervisor says. Pure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tokenyard_core.kube.resources import Key
from tokenyard_core.wire.host import Endpoint, EndpointState, HostState
from tokenyard_operator.cluster.pods import HostPod
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.cluster.workloads import ReplicaSet

HostStates = Mapping[str, HostState]
"""By the pod's uid."""

_STARTED = ("awake", "draining", "asleep", "waking")


@dataclass(frozen=True, slots=True)
class LiveHost:
    controller: ReplicaSet
    pods: Sequence[HostPod]
    """Those that terminate, and were evicted, too."""
    state: HostState | None

    @property
    def key(self) -> Key:
        return self.controller.key

    @property
    def endpoints(self) -> Sequence[Endpoint]:
        return self.controller.host.endpoints

    @property
    def pod(self) -> HostPod | None:
        return _newest(self.pods)

    def cannot_start(self, now: float) -> bool:
        if any(now < (each.drains_until or 0) for each in self.pods):
            return False  # Its new pod may be waiting for the GPU of its old one.
        if self.pod is None:
            return self.controller.create_failure is not None
        containers = self.pod.unready_containers
        return self.pod.unschedulable is not None or any(
            it.is_crash_looping or it.lacks_image for it in containers
        )

    @property
    def is_unused(self) -> bool:
        """It is known that no request could be lost with its pod."""
        if self.pod is None or not self.pod.is_ready:
            return True
        return self.state is not None and not any(map(self.serves, self.endpoints))

    def state_of(self, endpoint: Endpoint) -> EndpointState | None:
        return self.state.endpoints.get(endpoint.name) if self.state else None

    def serves(self, endpoint: Endpoint) -> bool:
        """Its engine has started, and is awake or asleep."""
        state = self.state_of(endpoint)
        return bool(state and state.has_served and state.state in _STARTED)


def _newest(pods: Sequence[HostPod]) -> HostPod | None:
    return max((it for it in pods if it.is_live), key=lambda it: it.created_at, default=None)


def live_hosts(cluster: Cluster, states: HostStates) -> Iterator[LiveHost]:
    pods: dict[Key, list[HostPod]] = defaultdict(list)
    for (namespace, _), each in cluster.host_pods.items():
        pods[namespace, each.owner].append(each)
    for key, controller in sorted(cluster.replica_sets.items.items()):
        if not controller.is_terminating:
            pod = _newest(pods[key])
            state = states.get(pod.uid) if pod and pod.is_ready else None
            yield LiveHost(controller, pods[key], state)
