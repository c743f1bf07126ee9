"""Reads the Models and pools that `plan` and `simulate` work on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import NamedTuple

from tokenyard.commands.options import network_bytes_per_s, positive_s
from tokenyard.source_facts import query_for
from tokenyard_core.engines import Feature
from tokenyard_core.facts import ModelFacts
from tokenyard_core.manifests import Loaded, ManifestError, load, read_files
from tokenyard_core.offerings import Shape
from tokenyard_core.quantities import parse_quantity_bytes
from tokenyard_core.specs import KVCache, Model
from tokenyard_core.specs.kv_cache import DEFAULT_SHARD_SIZE
from tokenyard_core.specs.model import Disaggregation
from tokenyard_lab.engine.profiles import facts_for
from tokenyard_lab.planning.disaggregation import SplitQuestion
from tokenyard_lab.planning.fleets import Question
from tokenyard_lab.planning.offerings import simulated_offerings, speeds_note
from tokenyard_lab.report import SLO
from tokenyard_lab.simulator import SimulatedOffering, Split
from tokenyard_lab.simulator.fleet import MAX_ENGINES
from tokenyard_lab.simulator.tiers import REDIS_BYTES_PER_S, Tiers
from tokenyard_lab.traces import Trace

_EXTERNAL_REDIS_BYTES = 256 * 2**30


class Subject(NamedTuple):
    model: Model
    offerings: list[SimulatedOffering]
    slo: SLO
    notes: list[str]
    tiers: Tiers | None
    split: SplitQuestion | None
    """None if the Model's roles cannot be split."""
    split_offerings: list[SimulatedOffering]
    generates: bool
    """False for a model that only embeds or scores its input."""
    facts: ModelFacts

    def question(self, trace: Trace, power_budget_w: float = inf, seed: int = 0) -> Question:
        scaling = self.model.spec.scaling
        if not self.generates:
            trace = replace(trace, requests=[it._replace(output_tokens=1) for it in trace.requests])
        return Question(
            trace,
            self.offerings,
            self.slo,
            min_replicas=max(scaling.min_replicas, 1),
            max_replicas=scaling.max_replicas or MAX_ENGINES,
            power_budget_w=power_budget_w,
            seed=seed,
            tiers=self.tiers,
            namespace=self.model.metadata.namespace or "default",
        )


def read_manifests(files: Sequence[Path]) -> Loaded:
    """Raises ValueError."""
    try:
        loaded = load(read_files(files))
    except ManifestError as error:
        raise ValueError(str(error)) from None
    if not loaded.models:
        raise ValueError("the files hold no Model: add one with -f")
    return loaded


def chosen_model(loaded: Loaded, name: str | None) -> Model:
    models = [model for model in loaded.models if name in (None, model.name)]
    if len(models) != 1:
        names = ", ".join(model.name for model in loaded.models)
        raise ValueError(f"choose one Model with --model: the files hold {names}")
    return models[0]


def models_by_name(loaded: Loaded) -> dict[str, Model]:
    """A name that several namespaces have is written NAMESPACE/NAME."""
    counts = Counter(model.name for model in loaded.models)
    return {
        it.name if counts[it.name] == 1 else f"{it.metadata.namespace or 'default'}/{it.name}": it
        for it in loaded.models
    }


def read_rates(given: Sequence[str], models: Mapping[str, Model]) -> dict[str, float]:
    """Raises ValueError."""
    rates = {}
    for text in given:
        name, _, number = (part.strip() for part in text.partition("="))
        if name not in models:
            raise ValueError(f"--rate-of {text}: the files hold {', '.join(models)}")
        try:
            rates[name] = float(number)
        except ValueError:
            raise ValueError(f"--rate-of {text}: write it like {name}=2.5") from None
    return rates


def subject_of(
    model: Model,
    loaded: Loaded,
    slo_ttft: str | None,
    slo_tpot: str | None,
    network_gb_per_s: float | None = None,
    *,
    needs_target: bool = True,
) -> Subject:
    """It reads the Model's source. Raises ValueError."""
    targets = model.spec.slo
    ttft_s = targets.ttft_s if slo_ttft is None else positive_s("--slo-ttft", slo_ttft)
    tpot_s = targets.tpot_s if slo_tpot is None else positive_s("--slo-tpot", slo_tpot)
    if needs_target and not (ttft_s or tpot_s):
        raise ValueError(f"{model.name} has no slo: set one, or give --slo-ttft or --slo-tpot")
    declared = (it for it in loaded.manifests if isinstance(it.resource, Model))
    file = next(it.document.file for it in declared if it.resource.metadata == model.metadata)
    facts = facts_for(query_for(model, file).source if model.engine.reads_source else None)
    offered, notes = simulated_offerings(model, facts, loaded.pools)
    notes.append(speeds_note(facts))
    if model.spec.gpu_sharing:
        notes.append("This is for GPUs of its own. To see it share, give its whole group at once.")
    generates = facts.task not in ("embed", "score")
    slo = SLO(ttft_s or inf, tpot_s or inf, targets.attainment)
    network = network_bytes_per_s(network_gb_per_s)
    tiers = _tiers(model, loaded.of(KVCache), network, notes)
    decode = offered if model.prefill else [it for it in offered if _can_split(it.offering.shape)]
    if Feature.ROLES not in model.engine.features or not decode:
        return Subject(model, offered, slo, notes, tiers, None, [], generates, facts)
    prefill = (
        simulated_offerings(model.prefill, facts, loaded.pools)[0] if model.prefill else decode
    )
    asked = model.spec.disaggregation or Disaggregation()
    how = SplitQuestion(
        Split([], asked.transfer == "cache", network, asked.min_prompt_tokens),
        *([each.name for each in role] for role in (prefill, decode)),
    )
    both = {each.name: each for each in (*decode, *prefill)}
    return Subject(model, offered, slo, notes, tiers, how, list(both.values()), generates, facts)


def _can_split(shape: Shape) -> bool:
    """A role's replica is one pod, and NIXL hands nothing over between pipelines."""
    return shape.nodes == shape.pipeline == 1


def _tiers(
    model: Model, caches: Sequence[KVCache], network: float | None, notes: list[str]
) -> Tiers | None:
    if (use := model.spec.kv_cache) is None:
        return None
    if (cache := next((each.spec for each in caches if each.name == use.name), None)) is None:
        raise ValueError(f"{model.name} names the KVCache {use.name}: add it with -f")
    shard_bytes = parse_quantity_bytes(cache.shard_size or DEFAULT_SHARD_SIZE)
    tiers = Tiers(
        parse_quantity_bytes(use.host_memory) if use.host_memory else None,
        _EXTERNAL_REDIS_BYTES if cache.external else shard_bytes * (cache.shards or 1),
        network or REDIS_BYTES_PER_S,
        None if cache.external else cache.shards or 1,
    )
    notes.append(
        f"The KV cache is taken to hold {tiers.redis_bytes / 2**30:,.0f} GiB in Redis, at "
        f"{tiers.redis_bytes_per_s / 1e9:g} GB/s for each pod and shard. Its cost is not counted."
    )
    return tiers
