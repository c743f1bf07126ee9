"""Reading values from a `config.json`, whose keys differ by family and may hold anything."""

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

MAX_LAYERS = 4096
_LARGEST_SIZE = 2**31
_LANGUAGE_SECTIONS = (
    *("thinker_config", "text_config", "llm_config", "language_config", "lm_config"),
    *("decoder", "decoder_config", "attn_config", "ffn_config"),
)
_CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "seq_len"),
    *("max_target_positions", "max_sequence_length", "max_seq_length"),
)
_SEVEN_BILLION = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "intermediate_size": 11008,
    "vocab_size": 32000,
}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
# Transformers leaves a key out of a nested section when it has the family's default value, and
# some families have their pattern of windows only in code.
_FAMILY_DEFAULTS: Mapping[str, Config] = {
    "llama": _SEVEN_BILLION,
    "mistral": _SEVEN_BILLION | {"num_key_value_heads": 8, "intermediate_size": 14336},
    "gemma": {"head_dim": 256},
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": _GEMMA
    | {"sliding_window_pattern": 6, "max_position_embeddings": 131072, "vocab_size": 262208},
    "cohere2": {"sliding_window_pattern": 4},
    "llama4_text": {"no_rope_layer_interval": 4},
}


def language_model(config: Config) -> Config:
    """The keys of the part that reads and writes text, wherever they are nested."""
    flat = dict(config)
    for key in _LANGUAGE_SECTIONS:
        flat |= {name: value for name, value in section(flat, key).items() if value is not None}
    defaults = _FAMILY_DEFAULTS.get(str(flat.get("model_type")), {})
    return {**defaults, **flat}


def section(config: Config, key: str) -> Config:
    found = config.get(key)
    return found if isinstance(found, Mapping) else {}


def items(config: Config, *keys: str) -> list[Any]:
    """The first of `keys` that holds a list with something in it, or an empty one."""
    return next((config[key] for key in keys if type(config.get(key)) is list and config[key]), [])


def size(config: Config, *keys: str) -> int:
    """The first of `keys` that holds a positive whole number, or 0. Of a list, the largest."""
    for key in keys:
        values = items(config, key) or [config.get(key)]
        if sizes := [n for n in values if type(n) is int and 0 < n < _LARGEST_SIZE]:
            return max(sizes)
    return 0


def required(config: Config, *keys: str) -> int:
    if found := size(config, *keys):
        return found
    raise ValueError(f"config.json has no usable {keys[0]}, so the model's size is unknown")


def factor(config: Config, key: str) -> float:
    """A positive number of any kind, or 0."""
    value = config.get(key)
    return value if isinstance(value, int | float) and 0 < value < _LARGEST_SIZE else 0


def at(values: list[Any], index: int) -> Any:
    """A layer's entry in a list that may be a shorter pattern to repeat."""
    return values[index % len(values)]


def hidden_size(config: Config) -> int:
    return required(config, "hidden_size", "n_embd", "d_model", "n_embed", "dim")


def attention_heads(config: Config) -> int:
    keys = ("n_head", "n_heads", "decoder_attention_heads", "num_heads")
    return size(config, "num_attention_heads", *keys)


def context_tokens(config: Config) -> int | None:
    """The longest sequence, by vLLM's rule: the least stated limit, times a plain RoPE stretch."""
    stated = [found for key in _CONTEXT_KEYS if (found := size(config, key))]
    tokens = size(config, "model_max_length") or min(stated, default=0)
    is_stretched = rope_type(config) in ("linear", "dynamic")
    if is_stretched and "gemma3" not in str(config.get("model_type")):
        tokens = int(tokens * (factor(_rope(config), "factor") or 1))
    return tokens or None


def rope_type(config: Config) -> object:
    rope = _rope(config)
    return rope.get("rope_type") or rope.get("type")


def _rope(config: Config) -> Config:
    return section(config, "rope_parameters") or section(config, "rope_scaling")
