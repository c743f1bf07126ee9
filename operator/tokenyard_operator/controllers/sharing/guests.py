"""A Model that may live on a host, and the endpoints that it would have there. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenyard_autoscaler import Sharing
from tokenyard_autoscaler.from_specs import sharing_of
from tokenyard_core.kube.resources import Object
from tokenyard_core.specs import GPUPool, Model
from tokenyard_core.wire.host import Endpoint
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.controllers.model.admission import Findings, RenderedRole
from tokenyard_operator.controllers.model.diagnosis import Diagnosis, ReadyReason
from tokenyard_operator.controllers.model.role import RunnableRole
from tokenyard_operator.render import engine_resources, host_endpoint, host_pod, weights
from tokenyard_operator.render.overrides import RenderError

_SHARE_OF_NODE_MEMORY = 0.7
"""The rest is for the node's other pods."""


@dataclass(slots=True)
class RenderedGuest:
    """Made once for each `RenderedRole`. `plan` hands it from pass to pass, with what it made."""

    rendered: RenderedRole
    sharing: Sharing
    mounts: set[str] = field(default_factory=set)
    _endpoints: dict[tuple[str, float], Endpoint] = field(default_factory=dict)
    _templates: dict[str, Object] = field(default_factory=dict)

    @classmethod
    def of(cls, rendered: RenderedRole) -> "RenderedGuest":
        """Raises `RenderError` for a Model that cannot share a pod."""
        inputs, usable = rendered.inputs, {offering.pool for offering, _ in rendered.pods}
        model, pools = (
            inputs.blueprint.model,
            [it for it in inputs.sizing.pools if it.name in usable],
        )
        key = host_pod.group_key(model)
        guest = cls(rendered, sharing_of(key, model.spec, inputs.blueprint.facts, pools))
        for pool in guest.sharing.footprints:
            guest.mounts |= host_endpoint.mounts_of(guest.endpoint(pool, 1.0))
        return guest

    @property
    def model(self) -> Model:
        return self.rendered.inputs.blueprint.model

    def pool(self, name: str) -> GPUPool:
        """As far as its namespace lets it be used."""
        return next(each for each in self.rendered.inputs.sizing.pools if each.name == name)

    def endpoint(self, pool: str, memory_share: float) -> Endpoint:
        inputs, key = self.rendered.inputs, (pool, memory_share)
        if key not in self._endpoints:
            footprint = self.sharing.footprints[pool]
            self._endpoints[key] = host_endpoint.endpoint(
                inputs.blueprint, self.pool(pool), footprint, memory_share, inputs.installation
            )
        return self._endpoints[key]

    def template(self, pool: str) -> Object:
        """Of a host."""
        if pool not in self._templates:
            installation = self.rendered.inputs.installation
            self._templates[pool] = host_pod.template(self.model, self.pool(pool), installation)
        return self._templates[pool]

    def disk_bytes(self, pool: str) -> float:
        """What its download takes of the node's own disk."""
        model, facts = self.model, self.rendered.inputs.blueprint.facts
        is_kept = weights.is_downloaded(model) and not weights.is_cache_shared(
            model, self.pool(pool)
        )
        return engine_resources.disk_bytes(facts) if facts and is_kept else 0.0


def with_guest(
    admitted: RunnableRole[Object] | Diagnosis,
    findings: Findings,
    before: Mapping[str, RenderedGuest],
    guests: dict[str, RenderedGuest],
) -> RunnableRole[Object] | Diagnosis:
    """A role that shares GPUs is added to `guests`, or else held."""
    if isinstance(admitted, Diagnosis) or not admitted.model.spec.gpu_sharing:
        return admitted
    rendered, known = findings.rendered[admitted.name], before.get(admitted.name)
    try:
        is_same = known and known.rendered.pods is rendered.pods
        guests[admitted.name] = known if known and is_same else RenderedGuest.of(rendered)
    except RenderError as error:
        return Diagnosis(ReadyReason.INVALID_SPEC, str(error))
    return admitted


def host_memory_bytes(pool: GPUPool, nodes: Sequence[NodeHardware]) -> float | None:
    """What a host may take on any of the pool's nodes."""
    resource, selector = pool.spec.resource_name, pool.spec.node_selector.items()
    for_each_gpu = (
        _SHARE_OF_NODE_MEMORY * node.allocatable["memory"] / node.gpus(resource)
        for node in nodes
        if node.gpus(resource) and "memory" in node.allocatable and selector <= node.labels.items()
    )
    return min(for_each_gpu, default=None)
