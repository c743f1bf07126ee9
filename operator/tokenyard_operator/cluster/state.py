"""The operator's cache of the cluster: one store for each kind that it watches."""

import asyncio
from typing import Any

from tokenyard_core.kube import resources
from tokenyard_core.kube.name_records import NameRecord
from tokenyard_core.kube.resources import Key, Object, Resource, key_of
from tokenyard_core.specs import Adapter, KVCache, Model, ModelRoute
from tokenyard_operator.cluster import kinds
from tokenyard_operator.cluster.claims import Claim
from tokenyard_operator.cluster.custom_resources import CustomResource, parse_pool
from tokenyard_operator.cluster.drift import Applied
from tokenyard_operator.cluster.pods import HostPod, Pod
from tokenyard_operator.cluster.store import ObjectStore
from tokenyard_operator.cluster.workloads import DaemonSet, Deployment, ReplicaSet, StatefulSet


class Cluster:
    """Kept current by `Watches` on every replica, leading or not, until the process ends."""

    def __init__(self) -> None:
        self.models = ObjectStore(lambda obj: CustomResource.read(Model, obj))
        self.adapters = ObjectStore(lambda obj: CustomResource.read(Adapter, obj))
        self.caches = ObjectStore(lambda obj: CustomResource.read(KVCache, obj))
        self.routes = ObjectStore(lambda obj: CustomResource.read(ModelRoute, obj))
        self.pools = ObjectStore(parse_pool)
        self.deployments = ObjectStore(Deployment.read)
        self.pods = ObjectStore(Pod.read)
        self.stateful_sets = ObjectStore(StatefulSet.read)
        self.daemon_sets = ObjectStore(DaemonSet.read)
        self.claims = ObjectStore(Claim.read)
        self.replica_sets = ObjectStore(ReplicaSet.read)
        self.stores: dict[Resource, ObjectStore[Any]] = {
            resources.MODELS: self.models,
            resources.ADAPTERS: self.adapters,
            resources.KV_CACHES: self.caches,
            resources.MODEL_ROUTES: self.routes,
            resources.GPU_POOLS: self.pools,
            resources.ENGINE_DEPLOYMENTS: self.deployments,
            resources.ENGINE_PODS: self.pods,
            kinds.STATEFUL_SETS: self.stateful_sets,
            kinds.DAEMON_SETS: self.daemon_sets,
            kinds.CLAIMS: self.claims,
            kinds.REPLICA_SETS: self.replica_sets,
        }
        for resource in kinds.BY_KIND.values():
            if resource is not kinds.CLAIM_TEMPLATES:
                self.stores.setdefault(resource, ObjectStore(Applied.read))
        self.host_pods: dict[Key, HostPod] = {}
        self.name_records: dict[Key, NameRecord] = {}
        """Only the leader watches these two."""
        self.changed = asyncio.Event()
        """Starts a pass over the Models."""

    def has(self, resource: Resource, key: Key) -> bool:
        return key in self.stores[resource].items

    def is_current(self, wanted: Object) -> bool:
        live = self.stores[kinds.BY_KIND[wanted["kind"]]].items.get(key_of(wanted))
        if live is None:
            return False
        applied: Applied = live if isinstance(live, Applied) else live.applied
        return applied.matches(wanted)

    def snapshot(self) -> "Cluster":
        """For another thread to read."""
        copy = Cluster()
        for resource, store in self.stores.items():
            copy.stores[resource].items = dict(store.items)
        copy.name_records = dict(self.name_records)
        copy.host_pods = dict(self.host_pods)
        return copy
