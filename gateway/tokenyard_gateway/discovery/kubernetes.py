"""The fleet of a Kubernetes cluster, from watches of its resources and engine pods.

Of what the operator writes it needs only the records of names, so it works while the operator is
down. While the API server is down, it publishes nothing and the gateway keeps the last fleet.
"""

import asyncio
import logging
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from pydantic import ValidationError

from tokenyard_core.kube import resources
from tokenyard_core.kube.client import Client
from tokenyard_core.kube.credentials import Credentials
from tokenyard_core.kube.engine_keys import engine_key, root_key_from_environment
from tokenyard_core.kube.mirror import Mirror
from tokenyard_core.kube.name_records import NameRecord, name_records_in
from tokenyard_core.kube.resources import Key, Object
from tokenyard_core.served_names import (
    Claimant,
    NameClaim,
    NameRefusal,
    ServedNames,
    served_name,
    served_names,
)
from tokenyard_core.specs import Adapter, GPUPool, Model, ModelRoute, Tenant
from tokenyard_core.specs.resource import Metadata
from tokenyard_gateway.discovery.hosts import HostedPod, read_host
from tokenyard_gateway.discovery.pods import EnginePod, offerings_in_use, read_pod
from tokenyard_gateway.discovery.source import (
    Publish,
    RoleAdvice,
    ServedModel,
    log_new_refusals,
    served_model,
)
from tokenyard_gateway.discovery.statuses import read_faults, read_roles
from tokenyard_gateway.pacing import paced

WATCH_TIMEOUT_S = 20
MIN_PAUSE_S = 0.05
MAX_PAUSE_S = 1.0
"""Well within the time that a deleted pod waits before it stops its engine."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _WatchedModel:
    claim: NameClaim
    own: RoleAdvice
    prefill: RoleAdvice


class KubernetesSource:
    """A FleetSource that lives as long as the gateway. Its watches last for one `run`."""

    def __init__(
        self,
        credentials: Credentials,
        root_key: str,
        watch_timeout_s: int = WATCH_TIMEOUT_S,
        namespace: str | None = None,
    ) -> None:
        """Only Tenants and name records in `namespace` count: by default, the credentials' own."""
        namespace = namespace or credentials.namespace
        kind = resources.TENANTS
        self._tenants = resources.InNamespace(kind.group, kind.version, kind.plural, namespace)
        self._name_records = name_records_in(namespace)
        self._credentials = credentials
        self._root_key = root_key
        self._watch_timeout_s = watch_timeout_s
        self._made: dict[Key, tuple[object, ServedModel]] = {}
        """Each model of the last fleet, and what it was made from."""

    @classmethod
    def from_environment(cls) -> Self:
        """Raises `ConfigurationError`, whose message says what to set."""
        root_key = root_key_from_environment()
        return cls(
            Credentials.from_environment(),
            root_key,
            namespace=os.environ.get("TOKENYARD_NAMESPACE"),
        )

    async def run(self, publish: Publish) -> None:
        changed = asyncio.Event()
        models = Mirror(resources.MODELS, _read_model, changed.set)
        pools = Mirror(resources.GPU_POOLS, _read_pool, changed.set)
        pods = Mirror(resources.ENGINE_PODS, read_pod, changed.set)
        hosts = Mirror(resources.HOST_PODS, read_host, changed.set)
        adapters = Mirror(resources.ADAPTERS, partial(_read_claim, Adapter), changed.set)
        routes = Mirror(resources.MODEL_ROUTES, partial(_read_claim, ModelRoute), changed.set)
        tenants = Mirror(self._tenants, _read_tenant, changed.set)
        records = Mirror(self._name_records, NameRecord.read, changed.set)
        mirrors = models, pools, pods, hosts, adapters, routes, tenants, records
        # Only the dashboard shows these, so nothing waits for them.
        nodes = Mirror(resources.NODES, read_faults, changed.set)
        published = None
        refusals: Sequence[NameRefusal] = ()
        async with aclosing(Client(self._credentials)) as client, asyncio.TaskGroup() as tasks:
            for mirror in (*mirrors, nodes):
                tasks.create_task(mirror.run(client, self._watch_timeout_s))
            while True:
                await changed.wait()
                changed.clear()
                if not all(mirror.is_synced for mirror in mirrors):
                    continue
                started = time.monotonic()
                watched = {**models.items}
                claims = [each.claim for each in watched.values()]
                claims += [*adapters.items.values(), *routes.items.values()]
                # In a thread, since thousands of names would hold up every stream.
                names = await asyncio.to_thread(served_names, claims, [*records.items.values()])
                log_new_refusals(names.refusals, refusals)
                refusals = names.refusals
                engines: list[tuple[Key, EnginePod | HostedPod]] = [*sorted(pods.items.items())]
                engines += [(key, it) for key in sorted(hosts.items) for it in hosts.items[key]]
                fleet = await self._fleet(names, watched, {**pools.items}, engines)
                snapshot = fleet, list(tenants.items.values()), names.routes
                faults = {name: found for (_, name), found in nodes.items.items()}
                shown = faults, list(pools.items.values())
                if (*snapshot, *shown) != published:
                    publish(*(published := (*snapshot, *shown)))
                # However fast pods come and go, this takes a small share of the event loop.
                pause_s = 20 * (time.monotonic() - started)
                await asyncio.sleep(min(max(pause_s, MIN_PAUSE_S), MAX_PAUSE_S))

    async def _fleet(
        self,
        names: ServedNames,
        models: Mapping[Key, _WatchedModel],
        pools: Mapping[Key, GPUPool],
        pods: Sequence[tuple[Key, EnginePod | HostedPod]],
    ) -> list[ServedModel]:
        pods_by_model: dict[Key, list[EnginePod | HostedPod]] = defaultdict(list)
        for (namespace, _), pod in pods:
            pods_by_model[namespace, pod.model].append(pod)
        made = {}
        async for name, claim in paced(sorted(names.models.items())):
            key, watched = claim.key, models[claim.key]
            # After a rename, pods started under the old name would answer 404.
            own = [pod for pod in pods_by_model[key] if pod.served_name in (None, name)]
            inputs = watched, own, pools, names.adapters.get(key, ())
            if (known := self._made.get(key)) is None or known[0] != inputs:
                known = inputs, _served_model(*inputs, engine_key(self._root_key, key[0]))
            made[key] = known
        self._made = made
        return [model for _, model in made.values()]


def _served_model(
    watched: _WatchedModel,
    pods: Sequence[EnginePod | HostedPod],
    pools: Mapping[Key, GPUPool],
    adapters: Sequence[Adapter],
    api_key: str,
) -> ServedModel:
    def role_of(model: Model, advice: RoleAdvice, *, is_prefill: bool) -> ServedModel:
        placed = [pod for pod in pods if pod.is_prefill == is_prefill]
        own = [pod for pod in placed if pod.is_ready]
        backends = [pod.backend(model.spec, pools, api_key) for pod in own]
        offerings = offerings_in_use(own, model.spec, advice.facts, pools)
        served = served_model(model, backends, offerings, advice, () if is_prefill else adapters)
        unready = tuple(pod.price(model.spec, pools) for pod in placed if not pod.is_ready)
        usable = [it for it in pools.values() if it.name in (model.spec.pools or [it.name])]
        are_priced = bool(usable) and all(it.spec.price_per_hour is not None for it in usable)
        return replace(served, unready_prices=unready, are_pools_priced=are_priced)

    if not isinstance(model := watched.claim.resource, Model):
        ready = [pod for pod in pods if pod.is_ready and not pod.is_prefill]
        backends = tuple(pod.backend(None, pools, api_key) for pod in ready)
        unready = tuple(pod.price(None, pools) for pod in pods if not pod.is_ready)
        name, standing = watched.claim.name, watched.own.standing
        return ServedModel(name, backends, standing=standing, unready_prices=unready)
    served = role_of(model, watched.own, is_prefill=False)
    if role := model.prefill:
        served = replace(served, prefill=role_of(role, watched.prefill, is_prefill=True))
    return served


def _read_model(obj: Object) -> _WatchedModel:
    claim = _read_claim(Model, obj)
    if claim.problem:
        log.warning("Serving %s with default settings: its Model is invalid", served_name(obj))
    return _WatchedModel(claim, *read_roles(obj))


def _read_claim(kind: type[Claimant], obj: Object) -> NameClaim:
    try:
        return NameClaim.from_object(kind, obj, kind.model_validate(_essentials(obj)))
    except ValidationError:
        return NameClaim.from_object(kind, obj, "it is invalid, and its status says why")


def _read_tenant(obj: Object) -> Tenant:
    """One that is invalid or being deleted has no keys, and still makes keys required."""
    name = obj["metadata"]["name"]
    try:
        if not resources.is_terminating(obj):
            return Tenant.model_validate(_essentials(obj))
    except ValidationError as error:
        fields = ", ".join(".".join(map(str, each["loc"])) for each in error.errors())
        log.warning("Refusing the keys of the Tenant %s, which is invalid at %s", name, fields)
    return Tenant.model_construct(
        api_version="tokenyard.dev/v1alpha1",
        kind="Tenant",
        metadata=Metadata.model_construct(name=name),
    )


def _essentials(obj: Object) -> Object:
    """Without what changes often, and would make a resource seem new."""
    kept = ("namespace", "name", "uid", "creationTimestamp")
    metadata = {key: value for key, value in obj["metadata"].items() if key in kept}
    status = {k: v for k, v in obj.get("status", {}).items() if k in ("commit", "commitOf")}
    return {**obj, "metadata": metadata, "status": status or None}


def _read_pool(obj: Object) -> GPUPool | None:
    try:
        return GPUPool.model_validate(_essentials(obj))
    except ValidationError:
        log.warning("Ignoring the invalid GPUPool %s", obj["metadata"]["name"])
        return None
