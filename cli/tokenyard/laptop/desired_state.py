"""From manifests to the engine servers that may run on this machine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tokenyard.laptop.cluster_only_fields import cluster_only
from tokenyard.laptop.sizing import (
    Readings,
    as_simulated,
    facts_of,
    host_tier_bytes,
    local_offerings,
    local_pools,
)
from tokenyard.source_facts import beside
from tokenyard_autoscaler import Pool, Sharing
from tokenyard_autoscaler.from_specs import pool_of, sharing_of
from tokenyard_core.engines import Engine, Launch, Role
from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube.priority_classes import PriorityClass
from tokenyard_core.manifests import Loaded, ManifestError, Problem
from tokenyard_core.offerings.launches import launch_of
from tokenyard_core.offerings.names import pool_in
from tokenyard_core.quantities import parse_quantity_bytes
from tokenyard_core.served_names import manifest_claims, served_names
from tokenyard_core.sources import PathSource, parse_source
from tokenyard_core.specs import Adapter, GPUPool, KVCache, Model, ModelRoute, Resource, Tenant
from tokenyard_core.wire.demand import prefill_name
from tokenyard_operator.controllers.model.role import RunnableRole
from tokenyard_operator.render.objects import ANY_NODE

LOOPBACK = "127.0.0.1"
MAX_REPLICAS_PER_MODEL = 64

_LOCAL_SIZE = "1Gi"


class RedisShard(NamedTuple):
    cache: str
    number: int


@dataclass(frozen=True, slots=True)
class ReplicaTemplate:
    """All that makes one server differ from another. An edit that keeps it restarts nothing."""

    model: str
    """The name of its role."""
    engine: Engine
    launch: Launch
    """Its port is chosen at each start."""
    source: str = ""
    commit: str | None = None
    weights_identity: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    offering: str = ""
    """By name."""
    shards: tuple[RedisShard | str, ...] = ()
    """Of its KV cache: local ones, or URLs."""
    host_bytes: int = 0
    storage_size: str | None = None
    kv_identity: str | None = None

    @property
    def pool(self) -> str:
        return pool_in(self.offering)

    @property
    def downloads(self) -> bool:
        return self.engine.reads_source and not isinstance(self.launch.source, PathSource)

    @property
    def demand_name(self) -> str:
        name = self.launch.served_name
        return prefill_name(name) if self.launch.role == "prefill" else name

    @property
    def revision(self) -> str:
        return f"{hash(self):x}"


LocalRole = RunnableRole[ReplicaTemplate]


@dataclass(frozen=True, slots=True)
class DesiredState:
    """What the manifests ask for. Each edit makes a new one."""

    roles: Mapping[str, LocalRole]
    """Of each Model that may run, oldest first."""
    pools: Sequence[Pool]
    served: Mapping[str, Model]
    """The holder of each served name."""
    seniority: Sequence[str]
    """Every Model, oldest first."""
    notes: Sequence[Problem]
    facts: Mapping[str, ModelFacts] = field(default_factory=dict)
    """By role, where they are known."""
    adapters: Mapping[str, Sequence[Adapter]] = field(default_factory=dict)
    """By served name."""
    shards: Mapping[RedisShard, int] = field(default_factory=dict)
    """The size of each local Redis."""
    tenants: Sequence[Tenant] = ()
    routes: Sequence[ModelRoute] = ()
    priority_classes: Sequence[PriorityClass] = ()
    sharing: Mapping[str, Sharing] = field(default_factory=dict)
    """By role, for those that may share a GPU."""
    guest_templates: Mapping[tuple[str, str], ReplicaTemplate] = field(default_factory=dict)
    """By role and pool: what such a role is on one GPU, before it is given its share."""
    declared_pools: Sequence[GPUPool] = ()


EMPTY = DesiredState(roles={}, pools=(), served={}, seniority=(), notes=())


def desired_state(loaded: Loaded, readings: Readings, before: DesiredState = EMPTY) -> DesiredState:
    """A Model is as old as its first appearance; within one reading, file order decides.

    Raises ManifestError if a Model has no way to run.
    """
    entries = {
        local_name(each.resource): (each.resource, each)
        for each in loaded.manifests
        if isinstance(each.resource, Model)
    }
    seniority = [key for key in dict.fromkeys([*before.seniority, *entries]) if key in entries]
    notes = [
        *loaded.skipped,
        *(note for each in loaded.manifests for note in cluster_only(each, loaded)),
    ]

    oldest_first = [*(entries[key][0] for key in seniority), *_local_adapters(loaded)]
    names = served_names(manifest_claims([*oldest_first, *loaded.of(ModelRoute)]))
    served = {n: it.resource for n, it in names.models.items() if isinstance(it.resource, Model)}
    adapters = {name: names.adapters.get(claim.key, ()) for name, claim in names.models.items()}
    for refusal in names.refusals:
        if isinstance(model := refusal.claim.resource, Model):
            why = f"the older {local_name(served[model.served_name])} holds {model.served_name!r}"
            document = entries[local_name(model)][1].document
            notes.append(
                document.problem(refusal.field, f"{local_name(model)} does not run: {why}")
            )

    caches = {local_name(cache): cache for cache in loaded.of(KVCache)}
    pools = loaded.pools or [ANY_NODE]
    roles: dict[str, LocalRole] = {}
    known: dict[str, ModelFacts] = {}
    sharing: dict[str, Sharing] = {}
    guests: dict[tuple[str, str], ReplicaTemplate] = {}
    problems = []
    for name, model in served.items():
        key = local_name(model)
        # Losing its last Adapter is no reason to restart a Model.
        if adapters[name] or (key in before.roles and before.roles[key].model.spec.adapters):
            model = served[name] = model.with_adapters()
        document = entries[key][1].document
        facts, unread = facts_of(model, document.file, readings)
        notes += [document.problem(("spec", "source"), unread)] if unread else []
        placed = model if loaded.pools else _anywhere(model)
        try:
            for role in _roles(placed, document.file, facts, pools, caches):
                roles[role.name] = role
                known |= {role.name: facts} if facts else {}
            if shared := model.spec.gpu_sharing:
                group, usable = local_name(model, shared.group), local_pools(model, facts, pools)
                sharing[key] = sharing_of(group, placed.spec, facts, usable)
                guests |= _guest_templates(placed, document.file, facts, sharing[key], pools)
        except ValueError as error:
            if model.spec.replicas != 0:
                problems.append(document.problem(("spec",), str(error)))
    if problems:
        raise ManifestError(problems)
    shards = {
        shard: parse_quantity_bytes(cache.spec.shard_size or _LOCAL_SIZE)
        for cache in caches.values()
        for shard in _shards(cache)
        if isinstance(shard, RedisShard)
    }
    return DesiredState(
        roles=roles,
        pools=[pool_of(pool) for pool in pools],
        declared_pools=loaded.pools,
        served=served,
        seniority=seniority,
        notes=notes,
        facts=known,
        adapters=adapters,
        shards=shards,
        tenants=loaded.of(Tenant),
        routes=names.routes,
        priority_classes=loaded.priority_classes,
        sharing=sharing,
        guest_templates=guests,
    )


def _anywhere(model: Model) -> Model:
    """Without GPUPools in the files, the pools that a Model names do not apply."""
    fields: dict[str, object] = {"pools": []}
    if roles := model.spec.disaggregation:
        prefill = roles.prefill.model_copy(update={"pools": []})
        fields["disaggregation"] = roles.model_copy(update={"prefill": prefill})
    return model.model_copy(update={"spec": model.spec.model_copy(update=fields)})


def _roles(
    model: Model,
    file: str,
    facts: ModelFacts | None,
    pools: Sequence[GPUPool],
    caches: Mapping[str, KVCache],
) -> Iterator[LocalRole]:
    key, cards = local_name(model), {pool.name: pool.spec.accelerator for pool in pools}
    for name, role in (key, model), (prefill_name(key), model.prefill):
        if role is None:
            continue
        offered = {each.name: each for each in local_offerings(role, model, facts, pools)}
        templates = {}
        for each in offered.values():
            kind: Role = "decode" if role is model else "prefill"
            launch = launch_of(role, facts, each, LOOPBACK, 0, cards[each.pool], kind)
            if role.engine.is_simulated:
                launch = as_simulated(launch, facts, each)
            commit = facts.commit if facts else None
            template = _template(name, role, each.name, _local(launch, file), commit, caches)
            templates[each.name] = replace(template, host_bytes=host_tier_bytes(role, facts, each))
        yield RunnableRole(
            name=name,
            demand_name=model.served_name if role is model else prefill_name(model.served_name),
            model=role,
            offerings=offered,
            templates=templates,
            revisions={offering: each.revision for offering, each in templates.items()},
        )


def _guest_templates(
    model: Model, file: str, facts: ModelFacts | None, sharing: Sharing, pools: Sequence[GPUPool]
) -> dict[tuple[str, str], ReplicaTemplate]:
    key, commit, templates = local_name(model), facts.commit if facts else None, {}
    for pool in pools:
        if footprint := sharing.footprints.get(pool.name):
            offering = footprint.offering
            launch = launch_of(model, facts, offering, LOOPBACK, 0, pool.spec.accelerator)
            templates[key, pool.name] = _template(
                key, model, offering.name, _local(launch, file), commit, {}
            )
    return templates


def _template(
    key: str,
    model: Model,
    offering: str,
    launch: Launch,
    commit: str | None,
    caches: Mapping[str, KVCache],
) -> ReplicaTemplate:
    use = model.spec.kv_cache
    return ReplicaTemplate(
        model=key,
        engine=model.engine,
        launch=launch,
        source=launch.source.path if isinstance(launch.source, PathSource) else model.spec.source,
        commit=commit,
        weights_identity=model.weights_identity(commit),
        env=local_env(model),
        offering=offering,
        shards=_shards(caches[local_name(model, use.name)]) if use else (),
        storage_size=model.spec.storage.size,
        kv_identity=model.kv_identity(commit) if model.spec.disaggregation else None,
    )


def _shards(cache: KVCache) -> tuple[RedisShard | str, ...]:
    if cache.spec.external:
        return tuple(cache.spec.external.urls)
    return tuple(RedisShard(local_name(cache), number) for number in range(cache.spec.shards or 1))


def _local_adapters(loaded: Loaded) -> Iterator[Adapter]:
    for manifest in loaded.manifests:
        if isinstance(adapter := manifest.resource, Adapter):
            if isinstance(source := parse_source(adapter.spec.source), PathSource):
                path = beside(manifest.document.file, source).path
                spec = adapter.spec.model_copy(update={"source": path})
                adapter = adapter.model_copy(update={"spec": spec})
            yield adapter


def _local(launch: Launch, manifest_file: str) -> Launch:
    source = launch.source
    source = beside(manifest_file, source) if isinstance(source, PathSource) else source
    return replace(launch, source=source, nodes=1)


def local_env(model: Model) -> tuple[tuple[str, str], ...]:
    literal = (each for each in model.spec.engine.env if each.value_from is None)
    return tuple(sorted((each.name, each.value or "") for each in literal))


def local_name(resource: Resource, neighbour: str | None = None) -> str:
    """As messages and logs name it, or its `neighbour` in the same namespace."""
    namespace, name = resource.metadata.namespace, neighbour or resource.name
    return name if namespace in (None, "default") else f"{namespace}/{name}"
