"""From an engine pod to a backend, and to the offering that it runs. Pure."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tokenyard_core.facts import ModelFacts
from tokenyard_core.kube import resources
from tokenyard_core.kube.resources import Key, Object
from tokenyard_core.offerings import Offering, Shape, offering_for
from tokenyard_core.offerings.names import shape_in
from tokenyard_core.offerings.shapes import stated_shape
from tokenyard_core.specs import GPUPool, ModelSpec
from tokenyard_core.wire.sidecar import SIDECAR_PORT
from tokenyard_gateway.discovery.hosts import HostedPod
from tokenyard_gateway.discovery.source import Backend


@dataclass(frozen=True, slots=True)
class EnginePod:
    """One that serves, or that holds GPUs on a node without serving."""

    name: str
    is_ready: bool
    model: str
    pool: str
    shape: Shape | None
    """None if its annotation does not say."""
    served_name: str | None
    url: str
    limits: Object
    is_prefill: bool
    sidecar_url: str | None
    kv_identity: str | None
    weights_identity: str | None

    def shape_under(self, spec: ModelSpec | None) -> Shape:
        return self.shape or (spec and stated_shape(spec)) or Shape()

    def price(self, spec: ModelSpec | None, pools: Mapping[Key, GPUPool]) -> float | None:
        """Of its whole replica, by the hour."""
        pool, shape = pools.get(("", self.pool)), self.shape_under(spec)
        if pool is None or pool.spec.price_per_hour is None:
            return None
        gpus = resources.gpu_count(self.limits, pool.spec.resource_name) * shape.nodes
        return pool.spec.price_per_hour * (gpus or shape.gpus)

    def backend(self, spec: ModelSpec | None, pools: Mapping[Key, GPUPool], key: str) -> Backend:
        return Backend(
            self.name,
            self.url,
            key,
            f"{self.pool}/{self.shape_under(spec).name}",
            self.sidecar_url,
            price_per_hour=self.price(spec, pools),
            kv_identity=self.kv_identity,
            weights_identity=self.weights_identity,
        )


def offerings_in_use(
    pods: Iterable[EnginePod | HostedPod],
    spec: ModelSpec,
    facts: ModelFacts | None,
    pools: Mapping[Key, GPUPool],
) -> list[Offering]:
    """With the estimates that the operator made, from the same values."""
    return [
        offering_for(facts, spec, pool, shape)
        for name, shape in sorted({(pod.pool, pod.shape_under(spec)) for pod in pods})
        if facts and (pool := pools.get(("", name)))
    ]


def read_pod(obj: Object) -> EnginePod | None:
    address = obj.get("status", {}).get("podIP", "")
    ports = resources.engine_container(obj["spec"]).get("ports", ())
    port = next(
        (p["containerPort"] for p in ports if p.get("name") == resources.ENGINE_PORT_NAME), None
    )
    is_ready = bool(address and port and resources.is_serving(obj))
    if not is_ready and (resources.has_ended(obj) or not obj["spec"].get("nodeName")):
        return None
    metadata = obj["metadata"]
    if metadata["labels"].get(resources.MEMBER_LABEL, "0") != "0":
        return None
    # A sidecar that only guards the weights has no slots.
    loads_adapters = any(
        each["name"] == resources.SIDECAR_CONTAINER
        and any(word.startswith("--slots") for word in each.get("args", ()))
        for each in obj["spec"].get("initContainers", ())
    )
    annotations = metadata.get("annotations", {})
    offering = annotations.get(resources.OFFERING_ANNOTATION, "")
    return EnginePod(
        name=metadata["name"],
        is_ready=is_ready,
        model=metadata["labels"][resources.MODEL_LABEL],
        pool=metadata["labels"].get(resources.POOL_LABEL, "default"),
        shape=shape_in(offering),
        served_name=annotations.get(resources.SERVED_NAME_ANNOTATION),
        url=resources.pod_url(address, port or 0),
        limits=resources.engine_limits(obj["spec"]),
        is_prefill=metadata["labels"].get(resources.ROLE_LABEL) == "prefill",
        sidecar_url=resources.pod_url(address, SIDECAR_PORT) if loads_adapters else None,
        kv_identity=annotations.get(resources.KV_IDENTITY_ANNOTATION),
        weights_identity=annotations.get(resources.WEIGHTS_ANNOTATION),
    )
