import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.model_configs import DEEPSEEK_V3, LLAMA_8B, LLAMA_70B
from tokenyard_core.facts.reader import read_facts
from tokenyard_core.latency.architecture import Architecture
from tokenyard_core.latency.gpu_catalogue import CATALOGUE, find_gpu
from tokenyard_core.latency.memory import MemoryBudget
from tokenyard_core.latency.roofline import estimate, estimate_shape
from tokenyard_core.latency.shape import Shape
from tokenyard_core.sources.errors import FetchError

MIXTRAL = LLAMA_8B | {"vocab_size": 32000, "num_local_experts": 8, "num_experts_per_tok": 2}
WINDOW = {"sliding_window": 1024}
GPT2 = {
    "model_type": "gpt2",
    "n_layer": 12,
    "n_embd": 768,
    "n_head": 12,
    "vocab_size": 50257,
}


def on(config, gpu, **parallelism):
    return estimate(Architecture.from_config(config), find_gpu(gpu), **parallelism)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("h100", "H100"),
        ("NVIDIA-H100-80GB-HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("h100_sxm", "H100"),
        ("nvidia-h100-mega-80gb", "H100"),
        ("NVIDIA-A100-SXM4-40GB", "A100-40GB"),
        ("A100 40 GB", "A100-40GB"),
        ("a100-40g", "A100-40GB"),
        ("nvidia-a100-80gb", "A100"),
        ("nvidia-tesla-a100", "A100-40GB"),
        ("Tesla-V100-SXM2-32GB", "V100-32GB"),
        ("v100", "V100-16GB"),
        ("AMD Instinct MI300X", "MI300X"),
        ("NVIDIA-A100-80GB-PCIe", "A100-PCIe"),
        ("NVIDIA-A100-PCIE-40GB", "A100-PCIe-40GB"),
        ("NVIDIA-A800-SXM4-80GB", "A800"),
        ("Tesla-V100-PCIE-32GB", "V100-PCIe-32GB"),
        ("NVIDIA-H200-NVL", "H200-NVL"),
        ("NVIDIA-GH200-480GB", "GH200"),
        ("NVIDIA-GH200-144G-HBM3e", "GH200-144GB"),
        ("NVIDIA-GeForce-RTX-4090", "RTX-4090"),
        ("rtx5090", "RTX-5090"),
        ("NVIDIA-RTX-PRO-6000-Blackwell-Server-Edition", "RTX-PRO-6000"),
        ("AMD_Instinct_MI325X", "MI325X"),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "A100-40GB-MIG-1g.5gb"),
        ("NVIDIA-A100-SXM4-80GB-MIG-3g.40gb", "A100-MIG-3g.40gb"),
        ("NVIDIA-A10-12Q", "A10-12Q"),
        ("NVIDIA-H100-80GB-HBM3-SHARED", None),
        ("NVIDIA-A100-SXM4-40GB-MIG-INVALID", None),
        ("NVIDIA-RTX-6000-Ada-Generation", None),
        ("NVIDIA-GeForce-RTX-4090-Laptop-GPU", None),
        ("A1000", None),
        ("", None),
    ],
)
def test_a_gpu_is_found_by_the_names_in_use(typed, name):
    assert getattr(find_gpu(typed), "name", None) == name


def test_a_part_of_a_card_has_its_part_of_the_memory_and_speed():
    whole, third = find_gpu("A100"), find_gpu("NVIDIA-A100-SXM4-80GB-MIG-2g.20gb")
    assert 18 < third.memory_gib < 20
    assert third.tflops_16bit == pytest.approx(whole.tflops_16bit * 2 / 7)
    shared = find_gpu("NVIDIA-A100-SXM4-80GB-SHARED", time_slices=4)
    assert (shared.sharing, shared.memory_gib, shared.card_share) == ("time-sliced", 20, 0.25)


def test_no_card_is_mistaken_for_one_with_a_similar_name():
    assert [find_gpu(f"NVIDIA-{gpu.name}") for gpu in CATALOGUE] == list(CATALOGUE)


@pytest.mark.parametrize(
    ("config", "published_parameters", "kv_bytes"),
    [
        (GPT2, 124e6, 36_864),
        (LLAMA_8B, 8.03e9, 128 * 1024),
        ({"model_type": "llava", "text_config": LLAMA_8B}, 8.03e9, 128 * 1024),
        (LLAMA_70B, 70.6e9, 320 * 1024),
        (MIXTRAL, 46.7e9, 128 * 1024),
        (DEEPSEEK_V3, 671e9, 61 * 576 * 2),
        (
            LLAMA_8B | {"layer_types": ["sliding_attention", "full_attention"] * 16} | WINDOW,
            8.03e9,
            65536,
        ),
    ],
)
def test_sizes_match_the_published_ones(config, published_parameters, kv_bytes):
    model = Architecture.from_config(config)
    assert model.weight_bytes / 2 == pytest.approx(published_parameters, rel=0.01)
    assert model.kv_bytes_per_token == kv_bytes


@pytest.mark.parametrize(
    ("settings", "checkpoint_gb"),
    [
        ({"quant_method": "fp8"}, 9.1),
        ({"quant_method": "awq", "bits": 4}, 5.7),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 6.0),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 5.7),
        ({"config_groups": {"group_0": {"weights": {"num_bits": 8}}}}, 9.1),
    ],
)
def test_quantised_weights_are_smaller(settings, checkpoint_gb):
    model = Architecture.from_config(LLAMA_8B | {"quantization_config": settings})
    assert model.weight_bytes / 1e9 == pytest.approx(checkpoint_gb, rel=0.03)


def test_fp8_speeds_up_prefill_only_on_a_gpu_that_multiplies_it():
    fp8 = LLAMA_8B | {"quantization_config": {"quant_method": "fp8"}}
    for gpu, speedup in [("H100", 2), ("A100", 1)]:
        ratio = on(LLAMA_8B, gpu).step.prefill_token_s / on(fp8, gpu).step.prefill_token_s
        assert ratio == pytest.approx(speedup)


def test_what_fits_where():
    assert not on(LLAMA_8B, "T4").fits
    assert 20_000 < on(LLAMA_8B, "L4").kv_capacity_tokens < 131_072
    assert not on(LLAMA_70B, "H100").fits
    assert on(LLAMA_70B, "H100", tensor=4).kv_capacity_tokens > 131_072
    assert on(LLAMA_70B, "H100", pipeline=4).kv_capacity_tokens > 131_072


def test_tensor_parallelism_pays_less_than_in_full_and_does_not_split_latent_kv():
    assert 2 < on(LLAMA_70B, "H200").step.base_s / on(LLAMA_70B, "H200", tensor=4).step.base_s < 4
    four, eight = (on(DEEPSEEK_V3, "B200", tensor=count).step for count in (4, 8))
    assert four.context_token_s == eight.context_token_s


def test_experts_cost_what_is_used_and_a_batch_uses_more():
    dense, experts = on(LLAMA_8B, "H200").step, on(MIXTRAL, "H200").step
    assert 1.5 < experts.prefill_token_s / dense.prefill_token_s < 2
    assert experts.sequence_s > 5 * dense.sequence_s


def shaped(config, gpu, **shape):
    return estimate_shape(
        Architecture.from_config(config), find_gpu(gpu), Shape(**shape), MemoryBudget()
    )


def test_data_parallel_ranks_each_hold_and_read_their_own_latent_kv():
    fp8 = DEEPSEEK_V3 | {"quantization_config": {"quant_method": "fp8"}}
    copied, own = shaped(fp8, "B200", tensor=8), shaped(fp8, "B200", data=8, expert=True)
    assert own.kv_capacity_tokens > 5 * copied.kv_capacity_tokens
    assert own.step.context_token_s == copied.step.context_token_s / 8
    assert own.step.base_s > copied.step.base_s
    assert own.step.prefill_token_s > copied.step.prefill_token_s


def test_a_layer_split_over_nodes_waits_for_the_network_and_a_pipeline_hardly_does():
    one = shaped(LLAMA_70B, "H100", tensor=8).step
    across = shaped(LLAMA_70B, "H100", tensor=8, nodes=2).step
    staged = shaped(LLAMA_70B, "H100", tensor=8, pipeline=2, nodes=2).step
    assert across.prefill_token_s > 4 * one.prefill_token_s
    assert one.prefill_token_s < staged.prefill_token_s < 1.05 * one.prefill_token_s


def test_a_window_costs_by_the_sequence_and_not_by_the_token():
    windowed = LLAMA_8B | WINDOW | {"sliding_window_pattern": 4}
    full, mixed = on(LLAMA_8B, "L4"), on(windowed, "L4")
    assert mixed.step.context_token_s == full.step.context_token_s / 4
    assert mixed.step.sequence_s > full.step.sequence_s
    assert 2 < mixed.context_tokens / full.context_tokens < 4


KEYS = [*DEEPSEEK_V3, "quantization_config", "layer_types", "text_config", "model_type"]
VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_a_damaged_config_gives_an_estimate_or_says_what_it_lacks(damage):
    try:
        outcome = on(DEEPSEEK_V3 | damage, "H200", tensor=8).step.step_s(1, 1, 1, 1) > 0
    except ValueError as error:
        outcome = "has no usable" in str(error)
    assert outcome


def test_a_folders_config_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    assert read_facts(str(tmp_path)).architecture == Architecture.from_config(LLAMA_8B)


@pytest.mark.parametrize("content", [None, b"", b"[]", b"{}", b"\xff\xfe\x00", b"[" * 100_000])
def test_a_missing_or_broken_config_gives_no_estimate(tmp_path, content):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(FetchError):
        read_facts(str(tmp_path))
