"""A simulated engine's true speed: the roofline's estimate, corrected by measurements on GPUs."""

from dataclasses import replace
from math import log, sqrt
from typing import NamedTuple

from tokenyard_core.latency import StepModel, roofline
from tokenyard_core.latency.architecture import Architecture
from tokenyard_core.latency.gpu_catalogue import GPU
from tokenyard_core.latency.memory import MemoryBudget
from tokenyard_core.latency.roofline import TYPICAL_BATCH, share_of_experts_read
from tokenyard_core.latency.shape import Shape


class Measured(NamedTuple):
    """How many times the roofline's estimate each cost was, on H100s and H200s."""

    model: str
    has_experts: bool
    active_billions: float
    tensor: int
    base: float
    prefill_token: float
    sequence: float
    context_token: float
    experts: float


# Printed by benchmarks.engine_speeds. No measured prompt is long enough to show attention's cost.
MEASURED = (
    Measured("Llama-3.1-8B", False, 7.0, 1, 0.99, 0.95, 0.77, 0.87, 1.00),
    Measured("Llama-3.1-8B", False, 7.0, 2, 1.02, 1.04, 0.92, 0.89, 1.00),
    Measured("Llama-3.1-8B", False, 7.0, 4, 1.08, 1.04, 1.76, 0.98, 1.00),
    Measured("Llama-3.1-8B", False, 7.0, 8, 1.16, 1.12, 3.18, 1.13, 1.00),
    Measured("Llama-3.1-70B", False, 68.5, 2, 0.98, 1.07, 0.91, 0.95, 1.00),
    Measured("Llama-3.1-70B", False, 68.5, 4, 1.07, 1.16, 1.12, 0.98, 1.00),
    Measured("Llama-3.1-70B", False, 68.5, 8, 1.24, 1.02, 1.43, 1.04, 1.00),
    Measured("Qwen3-32B", False, 31.2, 2, 0.95, 1.00, 1.13, 1.01, 1.00),
    Measured("Qwen3-32B", False, 31.2, 4, 1.04, 1.03, 1.69, 1.09, 1.00),
    Measured("Qwen3-32B", False, 31.2, 8, 1.19, 1.04, 2.92, 0.96, 1.00),
    Measured("DeepSeek", True, 35.7, 8, 3.10, 1.49, 0.99, 0.75, 0.87),
    Measured("Kimi-K2", True, 30.5, 8, 2.45, 1.99, 1.03, 0.93, 1.30),
    Measured("MiniMax-M2", True, 9.8, 4, 3.19, 1.78, 1.06, 1.41, 0.63),
    Measured("MiniMax-M2", True, 9.8, 8, 2.04, 2.03, 1.18, 1.04, 1.25),
    Measured("Qwen3-235B", True, 20.9, 4, 1.78, 2.42, 3.68, 1.17, 0.44),
    Measured("Qwen3-235B", True, 20.9, 8, 1.74, 3.30, 4.82, 1.22, 0.56),
    Measured("gpt-oss-120b", True, 4.6, 2, 1.61, 2.24, 1.14, 0.89, 0.95),
    Measured("gpt-oss-120b", True, 4.6, 4, 1.62, 2.42, 1.06, 0.90, 1.00),
    Measured("gpt-oss-120b", True, 4.6, 8, 1.67, 2.34, 1.09, 1.03, 1.32),
)


def nearest_measured(model: Architecture, tensor: int) -> Measured:
    """Of its kind, dense or not: the model nearest in size, over the nearest number of GPUs."""
    billions = max(model.active_parameters, 1) / 1e9
    return min(
        (each for each in MEASURED if each.has_experts == bool(model.experts)),
        key=lambda it: (abs(log(it.active_billions / billions)), abs(log(it.tensor / tensor))),
    )


def experts_read_s(step: StepModel, active_share: float, tokens: float) -> float:
    """The curve that `step` has a square root for. The two agree at a typical batch."""
    typical = share_of_experts_read(active_share, TYPICAL_BATCH)
    all_experts_s = step.experts_s * sqrt(TYPICAL_BATCH) / typical
    return all_experts_s * share_of_experts_read(active_share, tokens)


def estimated_step(model: Architecture, gpu: GPU, shape: Shape) -> StepModel:
    """The roofline's, with the reading of experts as a term of its own."""
    whole = roofline.estimate_shape(model, gpu, shape, MemoryBudget()).step
    if not (share := model.active_expert_share):
        return whole
    rest = roofline.estimate_shape(replace(model, expert_bits=0), gpu, shape, MemoryBudget()).step
    all_experts_s = (whole.base_s - rest.base_s) / share
    typical_s = all_experts_s * share_of_experts_read(share, TYPICAL_BATCH)
    return replace(rest, experts_s=typical_s / sqrt(TYPICAL_BATCH))


def true_step(model: Architecture, gpu: GPU, shape: Shape) -> StepModel:
    step, measured = estimated_step(model, gpu, shape), nearest_measured(model, shape.tensor)
    return StepModel(
        base_s=step.base_s * measured.base,
        prefill_token_s=step.prefill_token_s * measured.prefill_token,
        sequence_s=step.sequence_s * measured.sequence,
        context_token_s=step.context_token_s * measured.context_token,
        attention_s=step.attention_s,
        experts_s=step.experts_s * measured.experts,
    )
