"""From a host, whose GPUs several models share, to a backend for each of its engines. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from tokenyard_core.kube import resources
from tokenyard_core.kube.resources import Key, Object
from tokenyard_core.offerings import Shape
from tokenyard_core.offerings.names import shape_in
from tokenyard_core.specs import GPUPool, ModelSpec
from tokenyard_core.wire.host import HOST_PORT, Endpoint, HostConfig
from tokenyard_gateway.discovery.source import Backend, Host, Hosted


def hosted_backend(host: Host, endpoint: Endpoint, key: str, offering: str) -> Backend:
    price, share = host.price_per_hour, endpoint.memory_share
    return Backend(
        f"{host.name}/{endpoint.name}",
        f"{host.url.rpartition(':')[0]}:{endpoint.port}",
        key,
        offering,
        price_per_hour=None if price is None else price * share,
        weights_identity=endpoint.weights_identity,
        hosted=Hosted(host, endpoint.name, share, endpoint.context_tokens),
    )


@dataclass(frozen=True, slots=True)
class HostedPod:
    """One engine's part of a host pod. It stands where an `EnginePod` would."""

    host: str
    url: str
    is_ready: bool
    pool: str
    shape: Shape
    limits: Object
    endpoint: Endpoint
    engines: int
    """On the host."""
    is_prefill = False

    @property
    def model(self) -> str:
        return self.endpoint.model

    @property
    def served_name(self) -> str:
        return self.endpoint.served_name

    def shape_under(self, spec: ModelSpec | None) -> Shape:
        return self.shape

    def price(self, spec: ModelSpec | None, pools: Mapping[Key, GPUPool]) -> float | None:
        """Its part, while the host is not ready and so cannot say who holds what."""
        price = self._host_price(pools)
        return None if price is None else price / self.engines

    def backend(self, spec: ModelSpec | None, pools: Mapping[Key, GPUPool], key: str) -> Backend:
        host = Host(self.host, self.url, self._host_price(pools))
        return hosted_backend(host, self.endpoint, key, f"{self.pool}/{self.shape.name}")

    def _host_price(self, pools: Mapping[Key, GPUPool]) -> float | None:
        pool = pools.get(("", self.pool))
        if pool is None or pool.spec.price_per_hour is None:
            return None
        gpus = resources.gpu_count(self.limits, pool.spec.resource_name)
        return pool.spec.price_per_hour * (gpus or self.shape.gpus)


def read_host(obj: Object) -> tuple[HostedPod, ...] | None:
    metadata, status = obj["metadata"], obj.get("status", {})
    annotations, address = metadata.get("annotations", {}), status.get("podIP", "")
    if resources.has_ended(obj) or not obj["spec"].get("nodeName"):
        return None
    try:
        text = annotations.get(resources.CONFIG_ANNOTATION, "")
        endpoints = msgspec.json.decode(text, type=HostConfig).endpoints
    except (ValueError, RecursionError):
        return None
    offering = annotations.get(resources.OFFERING_ANNOTATION, "")
    return tuple(
        HostedPod(
            host=metadata["name"],
            url=resources.pod_url(address, HOST_PORT),
            is_ready=bool(address) and resources.is_serving(obj),
            pool=metadata["labels"].get(resources.POOL_LABEL, "default"),
            shape=shape_in(offering) or Shape(),
            limits=resources.engine_limits(obj["spec"]),
            endpoint=endpoint,
            engines=len(endpoints),
        )
        for endpoint in endpoints
        if 0 < endpoint.port < 2**16 and 0 < endpoint.memory_share <= 1 and _is_name(endpoint.name)
    )


def _is_name(text: str) -> bool:
    """It goes into a header."""
    return text.isascii() and text.isprintable()
