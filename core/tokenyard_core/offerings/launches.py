"""From a Model, its facts and one of its offerings, to the engine server that a replica starts."""

from dataclasses import replace

from tokenyard_core.engines import Launch, Role
from tokenyard_core.facts import ModelFacts
from tokenyard_core.offerings.footprints import Footprint
from tokenyard_core.offerings.needs import uses_nixl
from tokenyard_core.offerings.offer import Offering
from tokenyard_core.specs import Model

_SHARE_OF_A_SLICE = 0.95
"""The rest is for the driver's context, which an engine does not count as its own."""


def launch_of(
    model: Model,
    facts: ModelFacts | None,
    offering: Offering | None,
    host: str,
    port: int,
    accelerator: str | None = None,
    role: Role = "decode",
) -> Launch:
    """The caller puts in what depends on the place: `cache`, and a downloaded `source`."""
    shaped = model.with_shape(offering.shape) if offering else model
    launch = shaped.launch(host, port, accelerator, role)
    if offering and offering.gpu and offering.gpu.sharing == "time-sliced":
        launch = replace(launch, memory_share=offering.gpu.card_share * _SHARE_OF_A_SLICE)
    if facts is None:
        return launch
    return replace(
        launch,
        task=facts.task,
        parsers=facts.parsers,
        context_tokens=launch.context_tokens or _stated_context(facts, offering),
        model_context_tokens=facts.context_tokens,
    )


def on_host(launch: Launch, footprint: Footprint, memory_share: float) -> Launch:
    """The same engine, held to its share of a GPU that others use too."""
    return replace(
        launch,
        sleeps=True,
        memory_share=memory_share * (launch.memory_share or 1.0),
        kv_bytes=footprint.kv_bytes(memory_share),
    )


def why_not_launchable(model: Model, facts: ModelFacts | None) -> str | None:
    """Features that the engine would accept together, and then fail on or get wrong."""
    spec, engine = model.spec, model.engine
    if engine.is_simulated:
        return None
    if spec.split.data > 1 and spec.routing.kv_events:
        return (
            "Each data-parallel rank has a cache of its own, and requests are not routed to ranks. "
            "Remove spec.routing.kvEvents, or use replicas in place of spec.parallelism.data."
        )
    if spec.split.data > 1 and spec.adapters and not engine.adapts_every_rank:
        return (
            f"{engine.name} cannot load adapters into data-parallel ranks. Remove "
            "spec.parallelism.data, or set spec.engine.name to vllm."
        )
    if spec.split.pipeline > 1 and uses_nixl(spec) and not engine.pairs_at_once:
        return (
            "A vLLM with pipeline stages cannot receive KV over NIXL. Use spec.parallelism.tensor, "
            "or set spec.disaggregation.transfer to cache."
        )
    if facts is None or facts.task == "generate":
        return None
    if spec.disaggregation:
        return f"A model whose task is to {facts.task} has no roles. Remove spec.disaggregation."
    if spec.kv_cache and (facts.task == "transcribe" or not facts.architecture.caches):
        return "This model has no KV that another pod could use. Remove spec.kvCache."
    return None


def _stated_context(facts: ModelFacts, offering: Offering | None) -> int | None:
    """Left alone, an engine measures the longest context that fits, which an offering only
    estimates. With LongRoPE it would stop at the short context that the model was trained on."""
    if not facts.has_long_rope:
        return None
    held = offering.context_tokens if offering else None
    if not held or held == facts.context_tokens:
        return facts.context_tokens
    # A power of two, so that a slightly different estimate gives the same command.
    return 1 << (held.bit_length() - 1)
