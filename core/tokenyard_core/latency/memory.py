"""What is left of a replica's GPU memory beside the weights, and how many tokens that holds."""

from bisect import bisect_right
from dataclasses import dataclass
from math import ceil

from tokenyard_core.latency.architecture import Architecture
from tokenyard_core.latency.gpu_catalogue import GPU
from tokenyard_core.latency.shape import Shape

TYPICAL_CONTEXT_TOKENS = 4096
"""Windows and states cost by the sequence, so tokens can be counted only at some length."""
_MAX_SEQUENCES = 1024
_LONGEST_CONTEXT_TOKENS = 2**24
_PREFILL_CHUNK_TOKENS = 8192
"""A window's layers hold the chunk that is being computed too."""

# The driver's context, activations and CUDA graphs. Engines run larger batches on larger cards.
_WORKSPACE_BYTES = 1.5 * 2**30
_WORKSPACE_SHARE = 0.04
_COLLECTIVE_BUFFER_BYTES = 2**30


@dataclass(frozen=True, slots=True)
class MemoryBudget:
    """The memory that an engine may use on each GPU."""

    share: float = 1.0
    """vLLM takes the whole card unless it is told otherwise."""
    reserved_bytes: float = 0.0
    """Set aside for other things, such as adapters. Negative for weights that are kept off it."""
    kv_bytes: int | None = None
    """The most that the KV cache takes. None for all that is left."""


@dataclass(frozen=True, slots=True)
class KVRoom:
    tokens: int
    """In the whole replica. 0 if the weights do not fit."""
    context_tokens: int
    """The longest single sequence, up to the model's own limit."""


def weight_bytes_per_gpu(model: Architecture, shape: Shape) -> float:
    """On the fullest GPU. Every data-parallel rank has its own copy of all but the experts."""
    expert_bytes = min(model.expert_bytes, model.weight_bytes)
    whole = (model.weight_bytes - expert_bytes) / shape.tensor + expert_bytes / shape.stage_gpus
    return whole * _fullest_stage(model, shape)


def adapter_bytes_per_gpu(model: Architecture, shape: Shape, rank: int, expert_rank: int) -> float:
    """One adapter's slot, which an engine fills for every matrix, whatever the adapter changes."""
    # Of an adapter's two matrices, tensor parallelism splits one and copies the other.
    shared = model.adapter_values_per_rank * (1 + 1 / shape.tensor) / 2
    experts = model.expert_adapter_values_per_rank
    # Unless experts are whole, the matrix on the hidden state's side is copied.
    split = experts if shape.expert else min(model.expert_parameters / model.hidden_size, experts)
    routed = experts - split + split / shape.stage_gpus
    return 2 * (shared * rank + routed * expert_rank) * _fullest_stage(model, shape)


def sequence_bytes_per_gpu(
    model: Architecture, shape: Shape, tokens: int, chunk_tokens: int = 0
) -> float:
    cached = sum(
        cache.bytes_per_token
        / min(shape.tensor, cache.heads)
        * min(tokens, (cache.window_tokens or tokens) + chunk_tokens)
        for cache in model.caches
    )
    return (cached + model.state_bytes / shape.tensor) * _fullest_stage(model, shape)


def free_bytes_per_gpu(model: Architecture, gpu: GPU, shape: Shape, budget: MemoryBudget) -> float:
    """For the KV cache. Negative if the weights do not fit."""
    card_bytes = gpu.memory_gib * 2**30
    free_bytes = card_bytes * (budget.share - _WORKSPACE_SHARE) - _WORKSPACE_BYTES
    free_bytes -= _COLLECTIVE_BUFFER_BYTES if shape.gpus > 1 else 0
    free_bytes -= weight_bytes_per_gpu(model, shape) + budget.reserved_bytes
    return min(free_bytes, budget.kv_bytes or free_bytes)


def kv_room(model: Architecture, gpu: GPU, shape: Shape, budget: MemoryBudget) -> KVRoom:
    free_bytes = free_bytes_per_gpu(model, gpu, shape, budget)
    lengths = range(1, (model.max_context_tokens or _LONGEST_CONTEXT_TOKENS) + 1)
    longest = bisect_right(
        lengths,
        free_bytes,
        key=lambda tokens: sequence_bytes_per_gpu(model, shape, tokens, _PREFILL_CHUNK_TOKENS),
    )
    if not longest:
        return KVRoom(0, 0)
    typical = min(longest, TYPICAL_CONTEXT_TOKENS)
    sequence_bytes = sequence_bytes_per_gpu(model, shape, typical)
    sequences = free_bytes / sequence_bytes if sequence_bytes else _MAX_SEQUENCES
    tokens = int(sequences * typical)
    return KVRoom(max(tokens, longest) * shape.data, longest)


def _fullest_stage(model: Architecture, shape: Shape) -> float:
    return ceil(model.layers / shape.pipeline) / model.layers
