"""What `step` is told of hosts, and what must change so that they are as it has decided. Pure.

1. `step` moves a Model new place first. An edit is no move to it, so that is done here: the old
   engine stays until the new one serves, on the same host or, with another image, on another.
2. A Model that is held keeps its engines, and its host keeps its GPU.
3. A host whose pod is out of date, or whose node is going, is *leaving*: `step` moves its guests to
   another. If nothing serves there, the pod is replaced where it stands.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tokenyard_autoscaler import Decision, Host, ModelObservation, Place, Pool, Scaling
from tokenyard_autoscaler.observed import Standing
from tokenyard_autoscaler.sharing.groups import host_bytes
from tokenyard_core.kube.resources import CONFIG_ANNOTATION, HOST_PODS, Key, Object, Resource
from tokenyard_core.offerings import unsized_offering
from tokenyard_core.specs import GPUPool, Model
from tokenyard_core.wire.host import Endpoint
from tokenyard_operator.cluster import kinds
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.cluster.pods import revision_of
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.cluster.writes import Removal
from tokenyard_operator.controllers.model.workload import Workload
from tokenyard_operator.controllers.sharing.guests import RenderedGuest
from tokenyard_operator.controllers.sharing.live_hosts import HostStates, LiveHost, live_hosts
from tokenyard_operator.render import host_endpoint, host_pod, own_image
from tokenyard_operator.render.host_pod import HostNeeds
from tokenyard_operator.render.weights import DEFAULT_SOURCE_SECRET

_FAILURES_OF_A_LOOP = 4


@dataclass(frozen=True, slots=True)
class HostChanges:
    apply: Sequence[Object] = ()
    annotate: Sequence[tuple[Resource, Key, Object]] = ()
    """Merge patches."""
    delete: Sequence[Removal] = ()


@dataclass(slots=True)
class _Wanted:
    """One host's guests, as one call of `converge` gathers them."""

    name: str
    pool: str
    group: str
    endpoints: list[Endpoint] = field(default_factory=list)


class HostPlanner:
    """The hosts of one pass. `plan` makes it once it knows which Models can run."""

    def __init__(
        self,
        cluster: Cluster,
        states: HostStates,
        workloads: Sequence[Workload],
        guests: Mapping[str, RenderedGuest],
        pools: Mapping[str, GPUPool],
        nodes: Sequence[NodeHardware],
    ) -> None:
        self.live = {each.key: each for each in live_hosts(cluster, states)}
        self._cluster, self._pools = cluster, pools
        self._nodes = {node.name: node for node in nodes}
        self._workloads = {it.model.key: it for it in workloads if it.holds_name}
        self._guests = {
            key: guests[it.name] for key, it in self._workloads.items() if it.name in guests
        }
        self._groups: dict[str, list[RenderedGuest]] = defaultdict(list)
        for guest in self._guests.values():
            self._groups[guest.sharing.group].append(guest)
        self._found: dict[Key, list[tuple[LiveHost, Endpoint]]] = defaultdict(list)
        for host in self.live.values():
            for endpoint in host.endpoints:
                self._found[host.key[0], endpoint.model].append((host, endpoint))

    def engines_of(self, model: Key) -> Sequence[tuple[LiveHost, Endpoint]]:
        return self._found.get(model, ())

    def wanted_by(self, model: Key, decision: Decision) -> list[tuple[Key, Endpoint]]:
        """The host and the engine for each place that is not only kept until another serves."""
        return [
            (self._key_of(model, it.host), self._guests[model].endpoint(it.pool, it.memory_share))
            for it in self._lasting(model, decision)
        ]

    def outdated_pods(self, model: Key) -> list[str]:
        """Of the hosts that it might live on, and that take no new guest."""
        group = self._guests[model].sharing.group if model in self._guests else None
        hosts = (it for it in self.live.values() if it.controller.host.group == group)
        return [it.pod.key[1] for it in hosts if it.pod and self._is_outdated(it)]

    def observed(self, now: float) -> Iterator[Host]:
        yield from (self._observed(each, now) for each in self.live.values())
        for (namespace, _), pod in self._cluster.host_pods.items():
            if (namespace, pod.owner) not in self.live and (
                pod.is_live or now < (pod.drains_until or 0)
            ):
                yield Host(pod.host.group, pod.host.name, pod.pool, is_terminating=True)

    def reservations(self) -> Iterator[ModelObservation]:
        """The GPUs of hosts on which `step` knows of nobody."""
        for host in self.live.values():
            if (pool := self._pools.get(host.controller.pool)) and not self._known_on(host):
                offering = unsized_offering(pool, gpus=1)
                yield ModelObservation(
                    name="/".join(host.key),
                    scaling=Scaling("fixed", replicas=1),
                    offerings=[offering],
                    placed={offering.name: 1},
                    standing=Standing(host.key[0], is_pinned=True),
                )

    def _wanted(self, decisions: Mapping[str, Decision]) -> dict[Key, _Wanted]:
        wanted: dict[Key, _Wanted] = {}
        for model, workload in self._workloads.items():
            decision = decisions.get(workload.name)
            for host, endpoint in self.engines_of(model):
                if decision is None or self._is_still_needed(model, decision, host, endpoint):
                    marks = host.controller.host
                    new = _Wanted(marks.name, host.controller.pool, marks.group)
                    wanted.setdefault(host.key, new).endpoints.append(endpoint)
        for model, guest in self._guests.items():
            for place in self._lasting(model, decisions[self._workloads[model].name]):
                key = self._key_of(model, place.host)
                new = _Wanted(place.host, place.pool, guest.sharing.group)
                endpoint = guest.endpoint(place.pool, place.memory_share)
                self._seat(endpoint, wanted.setdefault(key, new), self.live.get(key))
        return {key: each for key, each in wanted.items() if each.endpoints}

    def converge(
        self, decisions: Mapping[str, Decision], offers: Sequence[Pool], installation: Installation
    ) -> HostChanges:
        wanted = self._wanted(decisions)
        apply, annotate = list[Object](), list[tuple[Resource, Key, Object]]()
        delete = [Removal(kinds.REPLICA_SETS, key) for key in self.live if key not in wanted]
        for key, each in wanted.items():
            config, host = host_pod.config_text(each.endpoints), self.live.get(key)
            marks = {"metadata": {"annotations": {CONFIG_ANNOTATION: config}}}
            if objects := self._rendered(key, each, offers, installation):
                is_current = self._cluster.is_current(objects[-1])
                apply += [] if is_current else objects
                if is_current and host and host.pod and self._must_restart(host):
                    delete.append(Removal(HOST_PODS, host.pod.key))
            elif host and host.controller.host.config != config:
                annotate.append((kinds.REPLICA_SETS, key, {"spec": {"template": marks}}))
            # The ReplicaSet first, since the next pass starts from what that says.
            if host and host.pod and host.pod.host.config != config == host.controller.host.config:
                annotate.append((HOST_PODS, host.pod.key, marks))
        return HostChanges(apply, annotate, delete)

    def _lasting(self, model: Key, decision: Decision) -> list[Place]:
        return [
            each
            for each in decision.places
            if not each.is_leaving and each.pool in self._guests[model].sharing.footprints
        ]

    def _key_of(self, model: Key, host: str) -> Key:
        guest = self._guests[model]
        assert guest.model.spec.gpu_sharing
        group = guest.model.spec.gpu_sharing.group
        return model[0], host_pod.replica_set_name(group, guest.sharing.group, host)

    def _known_on(self, host: LiveHost) -> dict[str, list[Endpoint]]:
        """By the name that `step` knows: the engines of Models that are now of its group."""
        known = defaultdict(list)
        for endpoint in host.endpoints if host.controller.pool in self._pools else ():
            guest = self._guests.get(model := (host.key[0], endpoint.model))
            if guest and guest.sharing.group == host.controller.host.group:
                known[self._workloads[model].name].append(endpoint)
        return known

    def _observed(self, host: LiveHost, now: float) -> Host:
        known, marks = self._known_on(host), host.controller.host

        def is_failing(endpoint: Endpoint) -> bool:
            said = host.state_of(endpoint)
            return bool(said and said.failures >= _FAILURES_OF_A_LOOP and not host.serves(endpoint))

        return Host(
            marks.group,
            marks.name,
            host.controller.pool,
            host.pod.created_at if host.pod else host.controller.created_at,
            guests={name: max(it.memory_share for it in each) for name, each in known.items()},
            serving={name for name, each in known.items() if any(map(host.serves, each))},
            failing={name for name, each in known.items() if all(map(is_failing, each))},
            unschedulable=host.cannot_start(now),
            is_leaving=self._is_losing_its_node(host)
            or (self._is_outdated(host) and not self._must_restart(host)),
        )

    def _is_losing_its_node(self, host: LiveHost) -> bool:
        """Kubernetes would wait five minutes for a node that has died."""
        node = self._nodes.get(host.pod.node or "") if host.pod else None
        pool = self._pools.get(host.controller.pool)
        is_spot = bool(pool and pool.spec.spot)
        return bool(node and node.has_notice and host.pod and (is_spot or not host.pod.is_ready))

    def _renderer(self, group: str, pool: str) -> RenderedGuest | None:
        """Any guest will do, unless one has found that the namespace refuses `cachePath`."""
        able = (it for it in self._groups.get(group, ()) if pool in it.sharing.footprints)
        return min(able, key=lambda it: bool(it.pool(pool).spec.cache_path), default=None)

    def _mounts(self, group: str) -> set[str]:
        return {path for guest in self._groups[group] for path in guest.mounts}

    def _spare_mounts(self, member: Model) -> set[str]:
        """What Models that are yet to come may need, so that they find the pod fit for them."""
        mounts = {f"secret/{DEFAULT_SOURCE_SECRET}"}
        group = member.spec.gpu_sharing
        for (namespace, _), workload in self._workloads.items():
            model = workload.model.parsed
            is_near = namespace == member.metadata.namespace
            if is_near and isinstance(model, Model) and model.spec.gpu_sharing == group:
                mounts |= host_endpoint.likely_mounts(model)
        return mounts

    def _is_outdated(self, host: LiveHost) -> bool:
        group, pool = host.controller.host.group, host.controller.pool
        if host.pod is None or (guest := self._renderer(group, pool)) is None:
            return False
        is_same = host.pod.revision == revision_of(guest.template(pool))
        return not (is_same and self._mounts(group) <= host.pod.host.mounts)

    def _must_restart(self, host: LiveHost) -> bool:
        """With another key than the gateways', it is of no use either."""
        group, pool = host.controller.host.group, host.controller.pool
        if host.pod is None or (guest := self._renderer(group, pool)) is None:
            return False
        key_digest = guest.template(pool)["metadata"]["annotations"][kinds.KEY_DIGEST_ANNOTATION]
        return self._is_outdated(host) and (host.is_unused or host.pod.key_digest != key_digest)

    def _is_still_needed(
        self, model: Key, decision: Decision, host: LiveHost, endpoint: Endpoint
    ) -> bool:
        """For an engine that runs. One that is wanted as it is will be seated anyway."""
        if not (host.serves(endpoint) or (host.state is None and not host.is_unused)):
            return False
        successors = [
            (self.live.get(key), each)
            for key, each in self.wanted_by(model, decision)
            if (key, each.name) != (host.key, endpoint.name)
        ]
        has_successor = any(live and live.serves(each) for live, each in successors)
        pods = self._workloads[model].pods
        if self._workloads[model].name in self._known_on(host):
            places = [it for it in decision.places if it.host == host.controller.host.name]
            if host.state is None and not places and (successors or decision.replicas):
                # It is moving, and without the supervisor `step` cannot know that this serves.
                return not (has_successor or any(pod.is_ready for pod in pods))
            return any(it.is_leaving or not has_successor for it in places)
        # An edit has taken the Model out of this host's group, or the host's pool is gone.
        if has_successor or decision.is_idle or any(pod.is_ready for pod in pods):
            return False
        lacks_room = (
            decision.shortfall
            or any(live and live.pod and live.pod.unschedulable for live, _ in successors)
            or any(pod.unschedulable for pod in pods)
        )
        return not lacks_room or bool(self._known_on(host))

    def _seat(self, endpoint: Endpoint, wanted: _Wanted, host: LiveHost | None) -> None:
        lacks_mounts = (
            host and host.pod and not host_endpoint.mounts_of(endpoint) <= host.pod.host.mounts
        )
        if not lacks_mounts and all(each.name != endpoint.name for each in wanted.endpoints):
            live = host.endpoints if host else ()
            taken = {each.port for each in (*live, *wanted.endpoints)}
            wanted.endpoints.append(host_endpoint.seated(endpoint, live, taken))

    def _rendered(
        self, key: Key, wanted: _Wanted, offers: Sequence[Pool], installation: Installation
    ) -> list[Object]:
        """The ReplicaSet is last. Nothing, if no Model of its group can run now."""
        if (guest := self._renderer(wanted.group, wanted.pool)) is None:
            return []
        models = sorted({(key[0], each.model) for each in wanted.endpoints})
        offer = next(each for each in offers if each.name == wanted.pool)
        here = (self._guests[it] for it in models if it in self._guests)
        needs = HostNeeds(
            wanted.endpoints,
            self._mounts(wanted.group).union(
                *map(host_endpoint.mounts_of, wanted.endpoints), self._spare_mounts(guest.model)
            ),
            host_bytes(offer, guest.sharing.footprints[wanted.pool]),
            sum(it.disk_bytes(wanted.pool) for it in here if wanted.pool in it.sharing.footprints),
            guest.pool(wanted.pool).spec.cache_path != self._pools[wanted.pool].spec.cache_path,
        )
        owners = [self._workloads[each].model.raw for each in models]
        template = own_image.filled_in(guest.template(wanted.pool), installation.image or "")
        everyone = [
            self._workloads[model].model.raw
            for model, each in self._guests.items()
            if each.sharing.group == wanted.group
        ]
        return [
            *host_pod.claim_templates(everyone, template),
            host_pod.replica_set(template, guest.model, wanted.name, needs, owners),
        ]
