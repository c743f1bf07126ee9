"""A first guess at a model's speed and memory on a GPU, from its architecture and a data sheet.

Decoding is bound by memory traffic: the weights once a step, and each sequence's KV. Prefill is
bound by arithmetic. The guess is where the latency model starts; live traffic then corrects it.
"""

from dataclasses import dataclass

from tokenyard_core.latency import StepModel
from tokenyard_core.latency.architecture import Architecture
from tokenyard_core.latency.gpu_catalogue import GPU
from tokenyard_core.latency.memory import TYPICAL_CONTEXT_TOKENS, MemoryBudget, kv_room
from tokenyard_core.latency.shape import Shape

# Round figures that reproduce measurements of Llama-3.1-8B on one H100.
_BANDWIDTH_EFFICIENCY = 0.8
_COMPUTE_EFFICIENCY = 0.7
_LAYER_OVERHEAD_S = 30e-6

_ALL_REDUCE_LATENCY_S = 10e-6
_NETWORK_LATENCY_S = 50e-6
_NETWORK_GB_PER_S = 25.0
"""For each GPU, between nodes. Nothing tells us the true figure; this is 200 Gbit/s."""
# Experts read per step level off as the batch grows. A line has to agree with that curve
# somewhere: it does at one sequence and at this many.
TYPICAL_BATCH = 64
_BUSIEST_EXPERTS = 1.2
"""With whole experts on each GPU, a step waits for the GPU that was dealt the most tokens."""


@dataclass(frozen=True, slots=True)
class Estimate:
    step: StepModel
    kv_capacity_tokens: int
    """What the replica can hold beside the weights."""
    context_tokens: int
    """The longest sequence that it can serve."""

    @property
    def fits(self) -> bool:
        """Whether the weights fit, with any room left for KV."""
        return self.kv_capacity_tokens > 0


def estimate(model: Architecture, gpu: GPU, tensor: int = 1, pipeline: int = 1) -> Estimate:
    """For one replica of `tensor` x `pipeline` GPUs on one node."""
    return estimate_shape(model, gpu, Shape(tensor, pipeline), MemoryBudget())


def estimate_shape(model: Architecture, gpu: GPU, shape: Shape, budget: MemoryBudget) -> Estimate:
    room = kv_room(model, gpu, shape, budget)
    return Estimate(_step_model(model, gpu, shape), room.tokens, room.context_tokens)


def _step_model(model: Architecture, gpu: GPU, shape: Shape) -> StepModel:
    """A pipeline adds memory but no speed to a step, which passes through its stages in turn.

    Data-parallel ranks share out the sequences, but one prompt's attention runs on one of them.
    Experts are spread over the GPUs of all ranks.
    """
    byte_s = 1 / (gpu.memory_gb_per_s * 1e9 * _BANDWIDTH_EFFICIENCY)
    flop_s = 1 / (gpu.tflops_16bit * 1e12 * _COMPUTE_EFFICIENCY)
    parameter_s = 2 * flop_s * max(model.activation_bits, gpu.narrowest_float_bits) / 16
    expert_gpus = shape.stage_gpus / (_BUSIEST_EXPERTS if shape.expert else 1)

    share = model.active_expert_share
    read_bytes = (model.shared_bytes + model.embedding_bytes) / shape.tensor
    read_bytes += share * model.expert_bytes / expert_gpus
    typical_share = share_of_experts_read(share, TYPICAL_BATCH)
    expert_bytes_per_sequence = model.expert_bytes * (typical_share - share) / (TYPICAL_BATCH - 1)

    shared_s = model.shared_parameters * parameter_s / shape.tensor
    experts_s = share * model.expert_parameters * parameter_s / expert_gpus
    latency_s, exchange_s = _communication_s(model, gpu, shape)
    decode_s = (shared_s + exchange_s) / shape.data + experts_s
    sequence_bytes, token_bytes = _cache_reads(model, shape.tensor)
    return StepModel(
        base_s=read_bytes * byte_s + model.layers * _LAYER_OVERHEAD_S + latency_s,
        prefill_token_s=shared_s + experts_s + exchange_s,
        sequence_s=max(decode_s, expert_bytes_per_sequence * byte_s / expert_gpus)
        + sequence_bytes * byte_s / shape.data,
        context_token_s=token_bytes * byte_s / shape.data,
        attention_s=model.attention_flops_per_pair * flop_s / shape.tensor,
    )


def _cache_reads(model: Architecture, tensor: int) -> tuple[float, float]:
    """Bytes that one GPU moves to decode a token: for the sequence, and for each token in it."""
    sequence_bytes = 2 * model.state_bytes / tensor  # read, and written back
    token_bytes = 0.0
    for cache in model.caches:
        own_bytes = cache.bytes_per_token / min(tensor, cache.heads)
        limit = cache.window_tokens or cache.read_tokens
        if limit and limit < TYPICAL_CONTEXT_TOKENS:
            sequence_bytes += own_bytes * limit
        else:
            token_bytes += own_bytes
    return sequence_bytes, token_bytes


def _communication_s(model: Architecture, gpu: GPU, shape: Shape) -> tuple[float, float]:
    """The time that GPUs spend on each other: for a step, and for each token in it."""
    node_gpus = shape.gpus // shape.nodes
    vector_bytes = model.hidden_size * 2

    def link(group: int) -> tuple[float, float]:
        """The latency of an exchange among `group` GPUs, and the time of a byte."""
        if group > node_gpus:
            rate = min(_NETWORK_GB_PER_S, gpu.link_gb_per_s)
            return _NETWORK_LATENCY_S, 1 / (rate * 1e9 * _BANDWIDTH_EFFICIENCY)
        return _ALL_REDUCE_LATENCY_S, 1 / (gpu.link_gb_per_s * 1e9 * _BANDWIDTH_EFFICIENCY)

    # Each is (how many in a step, among how many GPUs, vectors that a GPU sends for a token).
    exchanges = [(shape.pipeline - 1, shape.gpus, 1.0)]
    if shape.tensor > 1:
        exchanges.append((2 * model.layers, shape.tensor, 2 * (shape.tensor - 1) / shape.tensor))
    if shape.data > 1 and model.experts:  # A token goes to its experts' ranks, and comes back.
        ranks = min(model.experts * model.active_expert_share, shape.data - 1)
        exchanges.append((2 * model.layers, shape.stage_gpus, ranks / shape.tensor))
    step_s = sum(count * link(group)[0] for count, group, _ in exchanges)
    token_s = sum(count * sent * vector_bytes * link(group)[1] for count, group, sent in exchanges)
    return step_s, token_s


def share_of_experts_read(active_share: float, tokens: float) -> float:
    """By a step of `tokens`, each of which picks its experts at random."""
    return float(1 - (1 - active_share) ** tokens)
