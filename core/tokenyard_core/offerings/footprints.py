"""What a model takes of a GPU that it shares, and of the host memory in which it sleeps."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil

from tokenyard_core.facts import ModelFacts
from tokenyard_core.latency.gpu_catalogue import GPU
from tokenyard_core.latency.memory import KVRoom, MemoryBudget, free_bytes_per_gpu, kv_room
from tokenyard_core.latency.shape import Shape
from tokenyard_core.latency.wake import USUAL_WAKE_S, wake_s
from tokenyard_core.offerings.hardware import why_unusable
from tokenyard_core.offerings.needs import Needs, needs_of, stated_memory_share
from tokenyard_core.offerings.offer import Offering, offering_for, unsized_offering
from tokenyard_core.specs import GPUPool, ModelSpec

ASLEEP_BYTES = 2**30
"""What a sleeping engine keeps on the GPU: the driver's context and its CUDA graphs."""
_PROCESS_BYTES = 4 * 2**30
"""An engine's own host memory."""
_UNSIZED_SHARE = 0.8
"""Where the model or the card is unknown, engines take turns."""
_SHARES_IN_A_GPU = 100


@dataclass(frozen=True, slots=True)
class Footprint:
    """Of one model in one pool."""

    offering: Offering
    """One whole GPU."""
    needs: Needs | None = None
    """None if the model or the card is unknown."""
    stated_share: float | None = None
    """From `engine.args`."""

    @property
    def weight_bytes(self) -> float:
        return self.needs.model.weight_bytes if self.needs else 0.0

    @property
    def host_bytes(self) -> float:
        """An engine keeps the memory that it slept in, even while it is awake."""
        return self.weight_bytes + _PROCESS_BYTES if self.needs else 0.0

    @property
    def wake_s(self) -> float:
        gpu = self.offering.gpu
        return wake_s(self.weight_bytes, gpu) if gpu else USUAL_WAKE_S

    @property
    def asleep_share(self) -> float:
        gpu = self.offering.gpu
        return ASLEEP_BYTES / (gpu.memory_gib * 2**30) if gpu else 0.0

    def room(self, memory_share: float) -> KVRoom | None:
        """What its KV cache holds with that share, if that is known."""
        needs, gpu = self.needs, self.offering.gpu
        return _room(needs, gpu, memory_share) if needs and gpu else None

    def kv_bytes(self, memory_share: float) -> int | None:
        """The size of that cache, in whole MiB. None if it is unknown, or the model has none."""
        needs, gpu = self.needs, self.offering.gpu
        if not (needs and gpu and needs.model.caches):
            return None
        budget = MemoryBudget(memory_share, needs.reserved_bytes, needs.kv_bytes)
        return (
            max(int(free_bytes_per_gpu(needs.model, gpu, Shape(), budget)) >> 20 << 20, 0) or None
        )

    def share_for(self, context_tokens: float = 0, kv_tokens: float = 0) -> float | None:
        """The least with which it holds these, and the context that it must. None if none does."""
        if self.stated_share or not self.needs:
            return self.stated_share or _UNSIZED_SHARE
        context_tokens = max(context_tokens, self.needs.least_context_tokens)
        low, high = 0, _SHARES_IN_A_GPU + 1
        while high - low > 1:
            middle = ceil((low + high) / 2)
            room = self.room(middle / _SHARES_IN_A_GPU)
            is_enough = room and room.context_tokens >= context_tokens and room.tokens >= kv_tokens
            low, high = (low, middle) if is_enough else (middle, high)
        return high / _SHARES_IN_A_GPU if high <= _SHARES_IN_A_GPU else None


@lru_cache(maxsize=8192)
def _room(needs: Needs, gpu: GPU, memory_share: float) -> KVRoom:
    longest = needs.most_context_tokens or needs.model.max_context_tokens
    budget = MemoryBudget(memory_share, needs.reserved_bytes, needs.kv_bytes)
    return kv_room(replace(needs.model, max_context_tokens=longest), gpu, Shape(), budget)


def footprints(
    facts: ModelFacts | None, spec: ModelSpec, pools: Iterable[GPUPool]
) -> dict[str, Footprint]:
    """By pool, for those that `spec` allows and in which one GPU holds the model."""
    found, stated = {}, stated_memory_share(spec)
    for pool in pools:
        if spec.pools and pool.name not in spec.pools:
            continue
        if facts is None:
            found[pool.name] = Footprint(unsized_offering(pool), None, stated)
        elif not why_unusable(pool, facts.architecture, spec):
            offering, needs = offering_for(facts, spec, pool, Shape()), needs_of(facts, spec)
            if offering.context_tokens is None:
                found[pool.name] = Footprint(offering, None, stated)
            elif offering.context_tokens >= needs.least_context_tokens:
                found[pool.name] = Footprint(offering, needs, stated)
    return found
