"""How fast a simulated engine is, and how much it holds."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenyard_core.facts import ModelFacts
from tokenyard_core.latency import StepModel, attention_pairs, gpu_catalogue, roofline
from tokenyard_core.latency.architecture import Architecture
from tokenyard_core.latency.memory import MemoryBudget
from tokenyard_core.latency.shape import Shape
from tokenyard_core.latency.wake import USUAL_WAKE_S, wake_s
from tokenyard_lab.engine.speeds import experts_read_s, true_step

LLAMA_8B = Architecture.from_config(
    {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": False,
        "max_position_embeddings": 131072,
    }
)
_LLAMA_8B_NAMES = ("llama-3.1-8b", "llama-3-8b")
_PADDED_BATCH_STEP = 16


@dataclass(frozen=True, slots=True)
class Quirks:
    """Ways in which a true step differs from any `StepModel`, so that no router has it exactly."""

    noise: float = 0.0
    """The relative spread of step times. A draw lasts until the batch changes, so that it
    does not average out over a request."""
    padding_s: float = 0.0
    """For every 16 sequences or part of that, as when a batch is padded to a CUDA graph's size."""
    eager_s: float = 0.0
    """For a step with any prefill, as when it falls out of the CUDA graph."""

    def slowdown(self, source: random.Random) -> float:
        return source.lognormvariate(-(self.noise**2) / 2, self.noise) if self.noise else 1.0


@dataclass(frozen=True, slots=True)
class EngineProfile:
    step: StepModel
    kv_capacity_tokens: int
    block_tokens: int = 16
    max_batched_tokens: int = 8192
    max_sequences: int = 1024
    quirks: Quirks = field(default_factory=Quirks)
    token_bytes: float = LLAMA_8B.kv_bytes_per_token
    adapters_per_batch: int = 1
    context_tokens: int | None = None
    active_expert_share: float = 0.0
    """If set, a step pays for the experts that its tokens pick, in place of `step`'s term."""
    tensor: int = 1
    wake_s: float = USUAL_WAKE_S
    """To wake from a sleep, and to fall asleep."""

    def __post_init__(self) -> None:
        if not 0 < self.max_sequences <= self.max_batched_tokens:
            raise ValueError(
                f"a step of {self.max_batched_tokens} tokens "
                f"cannot serve {self.max_sequences} sequences"
            )

    @property
    def longest_tokens(self) -> int:
        """The longest sequence that it serves."""
        return min(self.context_tokens or self.kv_capacity_tokens, self.kv_capacity_tokens)

    def step_s(self, chunks: Sequence[tuple[int, int]], sequences: int, context: int) -> float:
        """A step's time before noise; a chunk is (tokens already computed, tokens to compute)."""
        extra_s = self.quirks.padding_s * math.ceil(sequences / _PADDED_BATCH_STEP)
        prefill = sum(new for _, new in chunks) if chunks else 0
        if share := self.active_expert_share:
            extra_s += experts_read_s(self.step, share, prefill + sequences)
            extra_s -= self.step.experts_s * math.sqrt(sequences)
        if not chunks:
            return self.step.step_s(0, sequences, context) + extra_s
        pairs = sum(attention_pairs(new, computed) for computed, new in chunks)
        return self.step.step_s(prefill, sequences, context, pairs) + extra_s + self.quirks.eager_s


def is_built_in(source: str) -> bool:
    name = source.lower().removesuffix("-instruct")
    return name.startswith("hf://") and name.endswith(_LLAMA_8B_NAMES)


def facts_for(source: str | None) -> ModelFacts:
    """Llama-3.1-8B's are built in, and are the default. Blocks, and raises ValueError."""
    if source is None or is_built_in(source):
        return ModelFacts(LLAMA_8B)
    from tokenyard_core.facts.reader import read_facts  # Slow to import, for an engine's start.
    from tokenyard_core.sources.errors import FetchError

    try:
        return read_facts(source)
    except FetchError as error:
        advice = "To go without it, give as the source a folder that holds its config.json"
        raise ValueError(f"cannot read {source}: {str(error).rstrip('.')}. {advice}") from None


def profile_of(
    model: Architecture,
    gpu: gpu_catalogue.GPU,
    shape: Shape,
    kv_tokens: int,
    context_tokens: int | None,
) -> EngineProfile:
    return EngineProfile(
        true_step(model, gpu, shape),
        max(kv_tokens, context_tokens or 0),
        token_bytes=max(model.kv_bytes_per_token, 1),
        context_tokens=context_tokens,
        active_expert_share=model.active_expert_share,
        tensor=shape.tensor,
        wake_s=wake_s(model.weight_bytes, gpu, shape.gpus),
    )


def profile_on(
    accelerator: str, model: Architecture = LLAMA_8B, tensor: int = 1, memory_share: float = 1.0
) -> EngineProfile:
    """One replica on `tensor` GPUs. Raises ValueError, with what would do."""
    name = "Llama-3.1-8B" if model == LLAMA_8B else "the model"
    if tensor not in model.tensor_sizes:
        choices = ", ".join(map(str, model.tensor_sizes))
        raise ValueError(f"--tensor {tensor} does not divide the heads of {name}: use {choices}")
    gpu = gpu_catalogue.find_gpu(accelerator)
    if gpu and roofline.estimate(model, gpu, tensor).fits:
        guess = roofline.estimate_shape(model, gpu, Shape(tensor), MemoryBudget(memory_share))
        if not guess.fits:
            raise ValueError(f"{name} does not fit {memory_share:g} of {accelerator}: give it more")
        return profile_of(model, gpu, Shape(tensor), guess.kv_capacity_tokens, guess.context_tokens)
    cards = [it.name for it in gpu_catalogue.CATALOGUE if roofline.estimate(model, it, tensor).fits]
    sizes = [n for n in model.tensor_sizes if gpu and roofline.estimate(model, gpu, n).fits]
    ways = [f"choose one of {', '.join(cards)}"] if cards else []
    ways += [f"give --tensor {size}" for size in sizes[:1]]
    advice = ", or ".join(ways) or "choose a larger GPU and a higher --tensor"
    raise ValueError(f"cannot simulate {name} on {accelerator!r}: {advice}")


def llama_8b(accelerator: str = "H100") -> EngineProfile:
    """Llama-3.1-8B on one GPU. Change any field with `dataclasses.replace`."""
    return profile_on(accelerator)
