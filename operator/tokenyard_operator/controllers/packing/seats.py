"""Which pods sit on a pool's nodes, and the fewest that must move to seat another. Pure."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tokenyard_core.kube.resources import Key
from tokenyard_core.specs import GPUPool
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.render.packing import RESERVATION_SIZES


@dataclass(frozen=True, slots=True)
class Seating:
    """One pool, as far as engine pods tell: GPUs that other workloads hold look free."""

    resource: str
    nodes: Mapping[str, NodeHardware]
    """Those that take pods."""
    pods: Mapping[str, Sequence[Pod]]
    """The live ones, by node."""

    @classmethod
    def of(cls, pool: GPUPool, nodes: Iterable[NodeHardware], pods: Iterable[Pod]) -> "Seating":
        resource, selector = pool.spec.resource_name, pool.spec.node_selector.items()
        members = {
            node.name: node
            for node in sorted(nodes, key=lambda node: node.name)
            if node.takes_pods and node.gpus(resource) and selector <= node.labels.items()
        }
        seated = defaultdict(list)
        for pod in pods:
            if pod.is_live and pod.node in members:
                seated[pod.node].append(pod)
        return cls(resource, members, {name: seated[name] for name in members})

    @property
    def free_gpus(self) -> list[int]:
        """On each node."""
        return [max(int(self.free(name)[self.resource]), 0) for name in self.nodes]

    def seats_for(self, pod: Pod) -> list[str]:
        return [name for name in self._open_to(pod) if self._fits(pod, self.free(name))]

    def in_the_way(self, node: str, waiting: Pod, movable: Collection[Key]) -> list[Pod] | None:
        """The pods that must leave for `waiting` to fit there. None if that cannot be done."""
        if node not in self._open_to(waiting):
            return None
        size, free, leaving = reservation_for(waiting.gpus(self.resource)), self.free(node), []
        smaller = [it for it in self.pods[node] if 0 < it.gpus(self.resource) < size]
        for pod in sorted(smaller, key=lambda it: (-it.gpus(self.resource), it.key)):
            if pod.key in movable and not self._fits(waiting, free):
                free.update(self._takes(pod))
                leaving.append(pod)
        return leaving if self._fits(waiting, free) else None

    def node_to_free(
        self, waiting: Pod, movable: Collection[Key], barred: Collection[str] = ()
    ) -> str | None:
        """The one with the fewest GPUs to move, of those whose pods all have room elsewhere."""
        options = [
            (sum(pod.gpus(self.resource) for pod in leaving), name, leaving)
            for name in self.nodes
            if name not in barred and (leaving := self.in_the_way(name, waiting, movable))
        ]
        options.sort(key=lambda each: each[:2])
        return next((name for _, name, pods in options if self._fit_elsewhere(pods, name)), None)

    def _fit_elsewhere(self, pods: Sequence[Pod], node: str) -> bool:
        free = {name: self.free(name) for name in self.nodes}
        for pod in pods:
            others = (free[name] for name in self._open_to(pod) if name != node)
            if not (seats := [each for each in others if self._fits(pod, each)]):
                return False
            min(seats, key=lambda each: each[self.resource]).subtract(self._takes(pod))
        return True

    def _open_to(self, pod: Pod) -> list[str]:
        wanted = pod.node_selector.items()
        return [name for name, node in self.nodes.items() if wanted <= node.labels.items()]

    def free(self, name: str) -> Counter[str]:
        node = self.nodes[name]
        free = _in_units(node.allocatable)
        free[self.resource] = int(node.allocatable.get(self.resource, node.gpus(self.resource)))
        for pod in self.pods[name]:
            free.subtract(self._takes(pod))
        return free

    def _takes(self, pod: Pod) -> Counter[str]:
        takes = _in_units(pod.requests)
        takes[self.resource] = pod.gpus(self.resource)
        return takes

    def _fits(self, pod: Pod, free: Counter[str]) -> bool:
        return all(amount <= free[name] for name, amount in (+self._takes(pod)).items())


def reservation_for(gpus: int) -> int:
    """The value of a reserved node's label. 0 for a pod that any free GPU would seat."""
    return max((size for size in RESERVATION_SIZES if size <= gpus), default=0)


def _in_units(amounts: Mapping[str, float]) -> Counter[str]:
    """Whole numbers, as the scheduler counts: CPUs go by thousandths."""
    return Counter({name: round(n * (1000 if name == "cpu" else 1)) for name, n in amounts.items()})
