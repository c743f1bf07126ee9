"""Mistral's `params.json` and a GGUF's metadata, put into the words of `config.json`."""

from collections.abc import Mapping
from typing import Any

from tokenyard_core.engines.launch import Task
from tokenyard_core.latency.architecture import Config
from tokenyard_core.latency.architecture.config import at, items, section, size

_RANK_POOLING = 4
_PARAMS_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "quantization": "quantization_config",
    "vision_encoder": "vision_config",
    "expert_hidden_dim": "moe_intermediate_size",
}
_GGUF_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.q_lora_rank": "q_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "leading_dense_block_count": "first_k_dense_replace",
    "full_attention_interval": "full_attention_interval",
    "ssm.state_size": "mamba_d_state",
    "ssm.inner_size": "mamba_d_ssm",
    "ssm.conv_kernel": "mamba_d_conv",
    "shortconv.l_cache": "conv_L_cache",
}


def config_from_params(params: Config) -> Config:
    if not params:
        return {}
    flat = {**params, **section(params, "moe")}
    return {"tie_word_embeddings": False} | {_PARAMS_KEYS.get(k, k): v for k, v in flat.items()}


def config_from_gguf(metadata: Config) -> Config:
    family = str(metadata.get("general.architecture"))
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    config: dict[str, Any] = {ours: own[key] for key, ours in _GGUF_KEYS.items() if key in own}
    config["model_type"] = {"gemma3": "gemma3_text"}.get(family, family)
    config["vocab_size"] = size(own, "vocab_size", "tokenizer.ggml.tokens")
    if size(config, "kv_lora_rank"):
        key = size(own, "attention.key_length_mla", "attention.key_length")
        config["qk_nope_head_dim"] = key - size(config, "qk_rope_head_dim")
        config["v_head_dim"] = size(own, "attention.value_length_mla", "attention.value_length")
    has_window = items(config, "sliding_window_pattern") or ([1, 0] if family == "gpt-oss" else [])
    kv_heads = items(config, "num_key_value_heads")
    if has_window or kv_heads:
        config["layer_types"] = [
            _layer_type(at(kv_heads or [1], index), at(has_window or [0], index))
            for index in range(max(len(kv_heads), len(has_window)))
        ]
        config["per_layer_config"] = [{"num_key_value_heads": heads} for heads in kv_heads]
    return config


def _layer_type(kv_heads: object, has_window: object) -> str:
    if not kv_heads:
        return "recurrent"
    return "sliding_attention" if has_window else "full_attention"


def pooling_task(metadata: Mapping[str, Any]) -> Task | None:
    """A GGUF's, if it does not generate."""
    pooling = metadata.get(f"{metadata.get('general.architecture')}.pooling_type")
    if pooling == _RANK_POOLING:
        return "score"
    return "embed" if pooling else None
