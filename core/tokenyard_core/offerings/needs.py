"""What a Model's spec asks of every replica, from its fields and from `engine.args`."""

import re
from dataclasses import dataclass
from typing import Literal

from tokenyard_core.engines import ENGINES, Feature
from tokenyard_core.engines.flags import flag_name, last_value
from tokenyard_core.facts import ModelFacts
from tokenyard_core.latency.architecture import Architecture
from tokenyard_core.latency.memory import MemoryBudget, adapter_bytes_per_gpu
from tokenyard_core.latency.shape import Shape
from tokenyard_core.specs import ModelSpec

LEAST_CONTEXT_TOKENS = 32_768
_SHARE_WITH_NIXL = 0.92
"""NIXL turns off vLLM's extensible KV cache, with which it would take the whole card."""
_SHARE_OF_SGLANG = 0.92
_ENCODER_WORKSPACE_BYTES = 2**30
_CONTEXT_FLAGS = ("--max-model-len", "--context-length", "--ctx-size", "-c")

RefusalReason = Literal["InvalidShape", "InvalidContext", "InvalidQuantization", "NoPoolFits"]


class Refusal(ValueError):
    """The Model cannot run as it is written. The text says what would do."""

    def __init__(self, reason: RefusalReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True, slots=True)
class Needs:
    model: Architecture
    """As it is once loaded, which may be narrower than its files."""
    least_context_tokens: int
    most_context_tokens: int | None
    """Set if the spec fixes the context."""
    memory_share: float
    reserved_bytes: float
    """On each GPU."""
    kv_bytes: int | None
    """On each GPU, if the spec fixes it."""
    adapters_per_batch: int
    adapter_rank: int
    expert_adapter_rank: int

    def adapter_bytes(self, shape: Shape) -> float:
        """On each GPU."""
        one = adapter_bytes_per_gpu(self.model, shape, self.adapter_rank, self.expert_adapter_rank)
        return one * self.adapters_per_batch

    def budget(self, shape: Shape) -> MemoryBudget:
        reserved_bytes = self.reserved_bytes + self.adapter_bytes(shape)
        return MemoryBudget(self.memory_share, reserved_bytes, self.kv_bytes)


def needs_of(facts: ModelFacts, spec: ModelSpec) -> Needs:
    model, args = facts.architecture, spec.engine.args
    asked = (spec.quantization or "") + last_value("--quantization", args) + last_value("-q", args)
    if "fp8" in asked and not model.quantization:
        model = model.in_fp8()
    cache_type = last_value("--kv-cache-dtype", args) or last_value("--cache-type-k", args)
    if cache_type not in ("", "auto"):
        model = model.with_kv_bits(16 if re.search("16|32", cache_type) else 8)
    fixed = _context_in_args(spec) or spec.context_length
    usual = min(LEAST_CONTEXT_TOKENS, facts.context_tokens or LEAST_CONTEXT_TOKENS)
    room = spec.adapters.limits if spec.adapters else None
    rank = room.max_rank if room else 0
    kv_bytes = _count(last_value("--kv-cache-memory-bytes", args)) or None
    return Needs(
        model=model,
        least_context_tokens=fixed or usual,
        most_context_tokens=fixed,
        # Given the cache's size, vLLM ignores the share.
        memory_share=1.0 if kv_bytes else _memory_share(spec),
        kv_bytes=kv_bytes,
        reserved_bytes=_ENCODER_WORKSPACE_BYTES * facts.is_multimodal
        - _number(last_value("--cpu-offload-gb", args)) * 2**30,
        adapters_per_batch=room.per_batch if room else 0,
        adapter_rank=rank,
        expert_adapter_rank=int(_number(last_value("--max-expert-lora-rank", args))) or rank,
    )


def check_needs(facts: ModelFacts, spec: ModelSpec) -> None:
    """Raises `Refusal` for what no GPU could mend."""
    stored = facts.architecture.quantization
    if spec.quantization == "fp8" and stored not in (None, "fp8"):
        message = f"the weights are {stored} already: remove spec.quantization"
        raise Refusal("InvalidQuantization", message)
    if spec.context_length and _context_in_args(spec) not in (None, spec.context_length):
        message = "engine.args sets another context than spec.contextLength: remove that flag"
        raise Refusal("InvalidContext", message)
    limit = facts.context_tokens
    # These stretch a model's context by its user's own choice.
    is_stretched = any("override" in flag_name(word) for word in spec.engine.args)
    if spec.context_length and limit and spec.context_length > limit and not is_stretched:
        message = f"spec.contextLength is {spec.context_length}, and the model allows {limit}"
        raise Refusal("InvalidContext", f"{message}: lower it, or remove it")


def _context_in_args(spec: ModelSpec) -> int | None:
    for flag in _CONTEXT_FLAGS:
        if tokens := _count(last_value(flag, spec.engine.args)):
            return tokens
    return None


def single_node_because(spec: ModelSpec) -> str | None:
    if Feature.GROUPS not in ENGINES[spec.engine.name].features:
        return f"the engine {spec.engine.name}"
    fields = {
        "spec.kvCache": spec.kv_cache,
        "spec.adapters": spec.adapters,
        "spec.disaggregation": spec.disaggregation,
    }
    return next((name for name, value in fields.items() if value), None)


def uses_nixl(spec: ModelSpec) -> bool:
    return spec.disaggregation is not None and spec.disaggregation.transfer == "nixl"


def stated_memory_share(spec: ModelSpec) -> float | None:
    for flag in ("--gpu-memory-utilization", "--mem-fraction-static"):
        if 0 < (share := _number(last_value(flag, spec.engine.args))) <= 1:
            return share
    return None


def _memory_share(spec: ModelSpec) -> float:
    if share := stated_memory_share(spec):
        return share
    if spec.engine.name == "sglang":
        return _SHARE_OF_SGLANG
    return _SHARE_WITH_NIXL if uses_nixl(spec) else 1.0


def _count(text: str) -> int:
    """As vLLM reads one: `1k` is 1000, and `1K` is 1024."""
    power = "kmgt".find(text[-1:].lower() or " ") + 1
    return int(_number(text.rstrip("kKmMgGtT")) * (1024 if text[-1:].isupper() else 1000) ** power)


def _number(text: str) -> float:
    return float(text) if re.fullmatch(r"[0-9]{0,9}[.]?[0-9]{1,9}", text) else 0.0
