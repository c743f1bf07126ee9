"""A changed pod template restarts every engine of every user, so each change must be deliberate.

After a deliberate one, run this file with `UPDATE_GOLDEN=1`, and say in `CHANGELOG.md` that an
upgrade replaces pods.
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests.support.model_configs import LLAMA_8B, dense, facts_of
from tests.support.planned_cluster import World
from tests.support.rendered_pods import TEMPLATE

EXAMPLES = Path(__file__).parents[3] / "examples"
GOLDEN = Path(__file__).with_name("golden")
POOLS = EXAMPLES / "gpu-pools.yaml"
LLAMA_3 = {"architectures": ["LlamaForCausalLM"], "rope_scaling": {"rope_type": "llama3"}}


def llama(config, gigabytes):
    return facts_of(config | LLAMA_3, {"model.safetensors": int(gigabytes * 1e9)})


def qwen(config, gigabytes):
    sizes, config = {"model.safetensors": int(gigabytes * 1e9)}, config | {"head_dim": 128}
    return facts_of(config, sizes, tokenizer_config={"chat_template": TEMPLATE})


FACTS = {
    "hf://meta-llama/Llama-3.2-3B-Instruct": llama(
        dense(28, 3072, 8192, 24, 8, 128256, 131072), 6.4
    ),
    "hf://meta-llama/Llama-3.1-8B-Instruct": llama(LLAMA_8B, 16.1),
    "hf://meta-llama/Llama-3.1-405B-Instruct": llama(
        dense(126, 16384, 53248, 128, 8, 128256, 131072), 811.7
    ),
    "hf://Qwen/Qwen3-8B": qwen(dense(36, 4096, 12288, 32, 8, 151936, 40960), 16.4),
    "hf://Qwen/Qwen3-32B": qwen(dense(64, 5120, 25600, 64, 8, 151936, 40960), 65.5),
}


def documents(path):
    return list(yaml.safe_load_all(path.read_text()))


def pod_templates(example):
    """Of each workload that the operator makes for an example, by kind and name."""
    resources = documents(example)
    if any("pools" in each["spec"] for each in resources):
        resources += [each for each in documents(POOLS) if each["kind"] == "GPUPool"]
    world = World()
    # A hub always names a commit, and only then do pods look for a keeper.
    world.facts = {source: replace(facts, commit="c" * 40) for source, facts in FACTS.items()}
    world.installation = replace(world.installation, ray_image="vllm-ray:1")
    stores = {
        "Model": world.cluster.models,
        "Adapter": world.cluster.adapters,
        "KVCache": world.cluster.caches,
    }
    for each in resources:
        name = each["metadata"]["name"]
        if each["kind"] == "GPUPool":
            world.pool(name, **each["spec"])
        elif each["kind"] in stores:
            world.declare(stores[each["kind"]], each["kind"], name, each["spec"])
    applied = [obj for planned in world.step().values() for obj in planned.writes.apply]
    return {
        f"{obj['kind']}/{obj['metadata']['name']}": obj["spec"]["template"]
        for obj in (*applied, *world.planned.hosts.apply)
        if "template" in obj.get("spec", {})
    }


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_an_examples_pods_are_rendered_as_before(example):
    templates = pod_templates(example)
    assert templates
    rendered = json.dumps(templates, indent=1, sort_keys=True) + "\n"
    golden = GOLDEN / f"{example.stem}.json"
    if os.environ.get("UPDATE_GOLDEN"):
        golden.write_text(rendered)
    assert rendered == golden.read_text()
