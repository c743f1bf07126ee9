"""Whether a role can run as written, and in which ways: facts, then offerings, then pods. Pure.

A Model that cannot be acted on (it is invalid, nothing fits, its source is still being read, or the
API server refused its objects) is *held*: what it runs keeps running and keeps its GPUs, and its
status says why.
"""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic import ValidationError

from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube.resources import Object, condition_of
from tokenyard_core.offerings import Offering, Refusal, Shape
from tokenyard_core.sources import VolumeSource, parse_source
from tokenyard_core.specs import GPUPool, KVCache, Model
from tokenyard_core.specs.status import NodeType
from tokenyard_operator.cluster.claims import single_node_claims
from tokenyard_operator.cluster.conditions import Condition
from tokenyard_operator.cluster.custom_resources import Invalid
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.nodes import NodeHardware, node_type
from tokenyard_operator.cluster.pods import revision_of
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.controllers.model import sizing, usable_pools
from tokenyard_operator.controllers.model.diagnosis import Diagnosis, ReadyReason
from tokenyard_operator.controllers.model.facts import requests
from tokenyard_operator.controllers.model.facts.requests import FactsReading, FactsRequest
from tokenyard_operator.controllers.model.role import RunnableRole
from tokenyard_operator.controllers.model.workload import Workload, no_such_pool
from tokenyard_operator.render import devices, engine_pod, objects
from tokenyard_operator.render.overrides import RenderError

_POOLS_ARE_GONE = (
    "The last GPUPool is gone, so what runs keeps serving and nothing new starts. Create a pool; "
    "one with an empty spec takes any GPU node."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class _RoleInputs:
    declared: Model
    blueprint: engine_pod.Blueprint
    sizing: sizing.SizingInputs
    nodes: Sequence[NodeHardware]
    installation: Installation


@dataclass(frozen=True, slots=True)
class RenderedRole:
    """A pod for each offering. Making them is most of a pass, so the next pass may reuse them."""

    inputs: _RoleInputs
    pods: list[tuple[Offering, Object]]


@dataclass(frozen=True, slots=True, kw_only=True)
class AdmissionContext:
    """What is the same for every Model in one pass."""

    cluster: Cluster
    installation: Installation
    pools: Mapping[str, GPUPool | Invalid]
    pool_notes: Mapping[str, str]
    """By pool: what is wrong with it, and what is done meanwhile."""
    nodes: Sequence[NodeHardware]
    facts: Mapping[str, FactsReading]
    before: Mapping[str, RenderedRole]
    """The last pass's, by the role's name."""
    node_types: Mapping[str, NodeType | None]
    """By pool."""


@dataclass(slots=True)
class Findings:
    """What admission learns of a Model's roles, for its status. `plan` makes one in each pass."""

    source: str | None = None
    """Set if its engine reads its source, and admission came as far as that."""
    reading: FactsReading | None = None
    request: FactsRequest | None = None
    nodes: dict[str, NodeType] = field(default_factory=dict)
    sized_for: dict[str, str] = field(default_factory=dict)
    rendered: dict[str, RenderedRole] = field(default_factory=dict)
    """Both are by the role's name."""
    rollout: Object = field(default_factory=dict)
    last_start: Object | None = None
    pool_conditions: list[Condition] = field(default_factory=list)


class _Held(Exception):
    def __init__(self, reason: ReadyReason, message: str) -> None:
        self.diagnosis = Diagnosis(reason, message)


def admit(
    workload: Workload, role: Model, context: AdmissionContext, findings: Findings
) -> RunnableRole[Object] | Diagnosis:
    """What the role asks for, or why it is held. It adds to `findings` in both cases."""
    try:
        return _admit(workload, role, context, findings)
    except _Held as held:
        return held.diagnosis
    except RenderError as error:
        return Diagnosis(ReadyReason.INVALID_SPEC, str(error))
    except Refusal as refusal:
        return Diagnosis(ReadyReason(refusal.reason), str(refusal))


def _admit(
    workload: Workload, role: Model, context: AdmissionContext, findings: Findings
) -> RunnableRole[Object]:
    model = role.with_adapters() if workload.had_adapters else role
    sized_for = sizing.sizing_id(model, role)
    if has_run := workload.has_run_as(sized_for):
        findings.sized_for[workload.name] = sized_for
    blueprint = _blueprint(workload, model, context.cluster)
    pools = _pools(model, context.pools, workload)
    findings.pool_conditions = findings.pool_conditions or usable_pools.conditions(
        model, workload, pools, context.pool_notes
    )
    if not context.pools and workload.uses_pools:
        raise _Held(ReadyReason.NO_SUCH_POOL, _POOLS_ARE_GONE)
    _check_growth(model, pools, workload)
    facts = _facts(workload, role, pools, context, findings, has_run=has_run)

    everywhere = [each for each in context.pools.values() if isinstance(each, GPUPool)] or pools
    if not usable_pools.may_use_cache_path(model, workload):
        everywhere = list(map(usable_pools.without_cache_path, everywhere))
    if facts:
        findings.nodes = _node_types(workload, model, everywhere, context)
    declared = workload.model.parsed
    assert isinstance(declared, Model)
    running = workload.model_shapes if declared.prefill else workload.shapes
    inputs = _RoleInputs(
        declared=declared.model_copy(update={"status": None}),
        blueprint=replace(blueprint, model=model.model_copy(update={"status": None}), facts=facts),
        sizing=sizing.SizingInputs(
            facts=facts,
            pools=everywhere,
            nodes=findings.nodes,
            has_run=has_run,
            running=list(dict.fromkeys(running)),
        ),
        nodes=context.nodes,
        installation=context.installation,
    )
    before = context.before.get(workload.name)
    rendered = before.pods if before and before.inputs == inputs else _rendered(inputs)
    findings.rendered[workload.name] = RenderedRole(inputs, rendered)
    if facts:
        findings.sized_for[workload.name] = sized_for
    return RunnableRole(
        name=workload.name,
        demand_name=workload.demand_name,
        model=model,
        offerings={each.name: each for each, _ in rendered},
        templates={each.name: template for each, template in rendered},
        revisions={each.name: revision_of(template) for each, template in rendered},
        missing_cache=_why_no_cache(workload, use.name, context.cluster)
        if (use := model.spec.kv_cache) and not blueprint.cache
        else None,
        missing_pools=[name for name in model.spec.pools if name not in context.pools],
    )


def _blueprint(workload: Workload, model: Model, cluster: Cluster) -> engine_pod.Blueprint:
    cache = None
    if use := model.spec.kv_cache:
        declared = cluster.caches.items.get((workload.model.key[0], use.name))
        if declared and isinstance(declared.parsed, KVCache):
            cache = declared.parsed
        elif workload.rollout.is_edit:
            # Otherwise it was lost, and a cache only saves time: the Model goes on without it.
            raise _Held(ReadyReason.NO_SUCH_CACHE, _why_no_cache(workload, use.name, cluster))
    texts = {it.spec.source for it in workload.adapters if it.spec.source.startswith("pvc:")}
    sources = map(parse_source, texts if model.spec.adapters else ())
    claims = sorted({source.claim for source in sources if isinstance(source, VolumeSource)})
    bound = single_node_claims(cluster.claims.items, workload.model.key[0])
    return engine_pod.Blueprint(model, workload.is_prefill, cache, claims, single_node_claims=bound)


def _why_no_cache(workload: Workload, name: str, cluster: Cluster) -> str:
    declared = cluster.caches.items.get((workload.model.key[0], name))
    if declared and isinstance(declared.parsed, Invalid):
        return declared.parsed.message
    return f"No KVCache in this namespace is named {name}. Create it, or correct spec.kvCache.name."


def _pools(
    model: Model, declared: Mapping[str, GPUPool | Invalid], workload: Workload
) -> list[GPUPool]:
    """One that cannot be used holds only a Model that runs on it, or that has no other."""
    names = model.spec.pools or list(declared)
    pools = [pool for name in names if isinstance(pool := declared.get(name), GPUPool)]
    for name in names:
        is_needed = not pools or name in workload.deployed_pools
        if isinstance(invalid := declared.get(name), Invalid) and is_needed:
            raise _Held(ReadyReason.INVALID_SPEC, invalid.message)
    if names and not pools:
        raise _Held(ReadyReason.NO_SUCH_POOL, no_such_pool(names).message)
    return pools or [objects.ANY_NODE]


def _check_growth(model: Model, pools: Sequence[GPUPool], workload: Workload) -> None:
    """A Model that grew beyond every limit is held. A limit that was lowered still binds."""
    gpus = model.spec.split.gpus
    fits = any(pool.spec.allows(gpus, workload.model.key[0]) for pool in pools)
    deployed = [workload.deployed_gpus(it) for it in pools if it.name in workload.deployed_pools]
    if model.spec.replicas != 0 and not fits and any(each < gpus for each in deployed):
        raise _Held(
            ReadyReason.GPU_LIMIT,
            f"A replica now needs {gpus} GPUs, more than the maxGPUs of any of its pools, so the "
            "earlier spec keeps running. Raise maxGPUs, or lower spec.parallelism.",
        )


def _facts(
    workload: Workload,
    model: Model,
    pools: Sequence[GPUPool],
    context: AdmissionContext,
    findings: Findings,
    *,
    has_run: bool,
) -> ModelFacts | None:
    if not model.engine.reads_source:
        return None
    if findings.source is None:
        reading = requests.reading_of(workload.model, model, context.facts)
        if not isinstance(reading, ModelFacts):
            owner = workload.model.raw
            findings.request = requests.request_for(owner, model, pools, context.installation)
            reading = reading if findings.request else requests.ONLY_IN_ENGINE_POD
        findings.source, findings.reading = requests.source_id(model), reading
    if held := requests.why_held(model, findings.reading, has_run):
        ready = condition_of(workload.model.raw, "Ready")
        is_current = ready.get("observedGeneration") == workload.model.generation
        if has_run and is_current and ready["reason"] in set(ReadyReason):
            raise _Held(ReadyReason(ready["reason"]), ready["message"])  # Nothing has changed.
        raise _Held(held.reason, held.message)
    return findings.reading if isinstance(findings.reading, ModelFacts) else None


def _node_types(
    workload: Workload, model: Model, pools: Sequence[GPUPool], context: AdmissionContext
) -> dict[str, NodeType]:
    """A pool may have no node while nothing runs on it, so the status remembers the last seen."""
    remembered = {}
    for each in workload.model.status.get("nodes", ()):
        with contextlib.suppress(ValidationError):
            remembered[each["pool"]] = NodeType.model_validate(each)
    match model.spec.pod_template:
        case {"spec": {"nodeSelector": dict(selector)}}:
            seen = {pool.name: node_type(pool, context.nodes, selector) for pool in pools}
        case _:
            seen = dict(context.node_types)
    return {
        pool.name: found
        for pool in pools
        if model.engine.needs_gpu or pool is not objects.ANY_NODE
        if (found := seen.get(pool.name) or remembered.get(pool.name))
    }


def _rendered(inputs: _RoleInputs) -> list[tuple[Offering, Object]]:
    """Without those that cannot be rendered, unless no other is left or replicas run in one."""
    blueprint, pools = inputs.blueprint, {pool.name: pool for pool in inputs.sizing.pools}
    offered = sizing.role_offerings(blueprint.model.spec, inputs.declared, inputs.sizing)
    rendered = []
    errors: list[Exception] = []
    unfit: dict[str, str | None] = {}
    running = set(inputs.sizing.running)
    for offering in offered:
        pool = pools[offering.pool]
        is_running = not running.isdisjoint([(pool.name, offering.shape), (pool.name, None)])
        try:
            template = engine_pod.pod_template(
                replace(blueprint, offering=offering), pool, inputs.installation
            )
        except RenderError as error:
            if is_running:
                raise
            errors.append(error)
            continue
        if pool.name not in unfit:
            unfit[pool.name] = devices.why_no_node_fits(
                template, (it.labels for it in inputs.nodes)
            )
        if (why := unfit[pool.name]) and not is_running:
            errors.append(Refusal("NoPoolFits", f"No pool can run it. {pool.name}: {why}"))
            continue
        # An engine on CPUs asks for none, and `podTemplate` may ask for any number.
        gpus = devices.pod_gpus(template, pool) * offering.shape.nodes
        is_usual = gpus == offering.gpus
        rendered.append((offering if is_usual else replace(offering, pod_gpus=gpus), template))
    if not rendered:
        raise errors[0]
    if blueprint.model.spec.parallelism:
        return rendered
    matching = [(it, pod) for it, pod in rendered if it.gpus == it.shape.gpus]
    if usable := matching or [(it, pod) for it, pod in rendered if it.shape == Shape()]:
        return usable
    raise RenderError(
        "spec.podTemplate asks for a number of GPUs that no shape which fits takes. Remove that "
        f"limit: the model would run as {offered[0].shape} on {offered[0].pool}."
    )
