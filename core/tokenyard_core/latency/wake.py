"""How long a sleeping engine takes to wake: its weights cross from host memory to its GPUs."""

from tokenyard_core.latency.gpu_catalogue import GPU

USUAL_WAKE_S = 1.0
"""For a model or a GPU of which nothing is known."""

_LINK_EFFICIENCY = 0.6
"""Weights are copied one allocation at a time, and each is first mapped again."""
_OVERHEAD_S = 0.1
_COHERENT_LINK_GB_PER_S = 450.0
"""Grace's NVLink to its GPU, which takes the place of PCIe."""


def wake_s(weight_bytes: float, gpu: GPU, gpus: int = 1) -> float:
    """Each of `gpus` copies its own part. A sleep copies the same bytes out, and takes as long."""
    return _OVERHEAD_S + weight_bytes / gpus / (_host_gb_per_s(gpu) * 1e9 * _LINK_EFFICIENCY)


def _host_gb_per_s(gpu: GPU) -> float:
    """Sixteen PCIe lanes, of the generation that came with the card's architecture."""
    if gpu.name.startswith(("GH", "GB")):
        return _COHERENT_LINK_GB_PER_S
    major = gpu.compute_capability[0] if gpu.compute_capability else 9
    return 16.0 if major < 8 else 32.0 if major == 8 else 64.0
