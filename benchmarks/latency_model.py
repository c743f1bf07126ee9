"""How well the latency model predicts TPOT measured on real GPUs.

    python -m benchmarks.latency_model aiconfigurator-silicon.csv

The file holds the silicon measurements published with ai-dynamo/aiconfigurator. Each row is a
closed loop of `batch_size` clients against one configuration: a model, GPU, engine, precision and
parallelism. Each workload of a configuration is left out in turn, with any repeats of it, and is
predicted by the gateway's own fitter from the others.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenyard_core.latency import StepModel, attention_pairs, roofline
from tokenyard_core.latency.architecture import Architecture
from tokenyard_core.latency.fit import OnlineFit, Span
from tokenyard_core.latency.gpu_catalogue import find_gpu
from tokenyard_core.latency.memory import MemoryBudget
from tokenyard_core.latency.shape import Shape

MIN_WORKLOADS = 8
SHAPE_COLUMNS = ("tp_size", "attention_dp_size", "moe_ep_size")
CONFIGURATION_COLUMNS = (
    *("model_path", "system", "backend", "backend_version", "precision", "gemm_quant_mode"),
    *("moe_quant_mode", "tp_size", "pp_size", "attention_dp_size", "moe_tp_size", "moe_ep_size"),
)


def shape(layers: int, hidden: int, width: int, heads: int, vocabulary: int, **more: object):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        **more,
    }


LATENT_ATTENTION_AND_EXPERTS = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
}
DEEPSEEK = shape(61, 7168, 18432, 128, 129280, n_routed_experts=256, first_k_dense_replace=3)
KIMI = shape(61, 7168, 18432, 64, 163840, n_routed_experts=384, first_k_dense_replace=1)
# Sizes from each model's config.json, by a part of its name. Others start from no estimate.
DENSE = {
    "Llama-3.1-8B": shape(32, 4096, 14336, 32, 128256),
    "Llama-3.1-70B": shape(80, 8192, 28672, 64, 128256),
    "Qwen3-32B": shape(64, 5120, 25600, 64, 151936),
}
CONFIGS = {
    **DENSE,
    "DeepSeek-": DEEPSEEK | LATENT_ATTENTION_AND_EXPERTS,
    "Kimi-K2": KIMI | LATENT_ATTENTION_AND_EXPERTS,
    "MiniMax-M2": shape(62, 3072, 1536, 48, 200064, num_local_experts=256, num_experts_per_tok=8),
    "Qwen3-235B": shape(94, 4096, 1536, 64, 151936, num_experts=128, num_experts_per_tok=8)
    | {"num_key_value_heads": 4},
    "gpt-oss-120b": shape(36, 2880, 2880, 64, 201088, num_local_experts=128, experts_per_token=4)
    | {
        "head_dim": 64,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 18,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
QUANTIZATIONS = {
    "fp8": {"quant_method": "fp8"},
    "fp4": {"quant_algo": "NVFP4"},
    "int4": {"bits": 4},
}

Row = dict[str, str]


class Prediction(NamedTuple):
    model: str
    fitted_error: float
    unaided_error: float
    roofline_error: float | None


def token_span(row: Row) -> Span:
    """The mean step that one client's decoding shares with the others' requests."""
    clients, prompt, output = (float(row[column]) for column in ("batch_size", "isl", "osl"))
    prefills = (clients - 1) / output
    return Span(
        steps=1,
        prefill_tokens=prefills * prompt,
        sequences=clients,
        context_tokens=clients * (prompt + output / 2),
        attention_pairs=prefills * attention_pairs(prompt, 0),
    )


def roofline_model(row: Row) -> StepModel | None:
    config = next((one for name, one in CONFIGS.items() if name in row["model_path"]), None)
    gpu = find_gpu(row["system"])
    if config is None or gpu is None:
        return None
    config = {"quantization_config": QUANTIZATIONS.get(row["precision"]), **config}
    tensor, data, experts = (int(float(row[column] or 1)) or 1 for column in SHAPE_COLUMNS)
    spread = Shape(tensor, data=data, expert=experts > 1)
    return roofline.estimate_shape(
        Architecture.from_config(config), gpu, spread, MemoryBudget()
    ).step


def predictions(rows: list[Row]) -> Iterator[Prediction]:
    """For the rows of one configuration."""
    points = [(token_span(row), float(row["silicon_tpot_ms"]) / 1000) for row in rows]
    workloads = {span for span, _ in points}
    if len(workloads) < MIN_WORKLOADS:
        return
    prior = roofline_model(rows[0])
    for left_out in workloads:
        fits = [OnlineFit(prior), OnlineFit()]
        for fit in fits:
            for span, tpot_s in points:
                if span != left_out:
                    fit.add(span, tpot_s)
            fit.refit()
        for tpot_s in (tpot_s for span, tpot_s in points if span == left_out):
            fitted, unaided = (abs(fit.predict_s(left_out) / tpot_s - 1) for fit in fits)
            alone = abs(prior.step_s(*left_out[1:5]) / tpot_s - 1) if prior else None
            yield Prediction(rows[0]["model_path"], fitted, unaided, alone)


def table_row(name: str, group: list[Prediction]) -> str:
    cells = []
    for errors in list(zip(*group, strict=True))[1:]:
        known = [error for error in errors if error is not None]
        cells.append("{:.1%} / {:.1%}".format(*np.percentile(known, [50, 90])) if known else "-")
    with_roofline = sum(one.roofline_error is not None for one in group)
    return f"| {name} | {len(group)} | {' | '.join(cells)} | {with_roofline} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("timings", type=Path, help="aiconfigurator-silicon.csv")
    configurations = defaultdict(list)
    with parser.parse_args().timings.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            if row["mode"] == "agg" and float(row["silicon_tpot_ms"] or 0) > 0:
                configurations[tuple(row[column] for column in CONFIGURATION_COLUMNS)].append(row)
    everything = [one for rows in configurations.values() for one in predictions(rows)]
    groups = {name: [one for one in everything if name in one.model] for name in CONFIGS}
    dense = [one for name in DENSE for one in groups[name]]
    experts = [one for one in everything if not any(name in one.model for name in DENSE)]
    groups |= {"all dense": dense, "all mixtures of experts": experts, "all": everything}

    print(
        f"GPU measurements: {len(everything)} of {sum(map(len, configurations.values()))} rows; "
        f"the rest are in configurations with under {MIN_WORKLOADS} workloads.\n"
        "Error of predicted TPOT, median / p90. The roofline's efficiencies were chosen to match "
        "Llama-3.1-8B on one H100, which is among these rows.\n\n"
        "| model | rows | fitted | fitted with no estimate | roofline alone | with a roofline |\n"
        "|---|---|---|---|---|---|"
    )
    for name, group in groups.items():
        if group:
            print(table_row(name.rstrip("-"), group))


if __name__ == "__main__":
    main()
