"""The facts of the Models that run here, and their offerings by the operator's rules."""

import contextlib
import hashlib
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from tokenyard.source_facts import FactsQuery, query_for, read_all
from tokenyard_core.engines import Launch
from tokenyard_core.engines.flags import flag_name
from tokenyard_core.facts import ModelFacts
from tokenyard_core.manifests import Loaded
from tokenyard_core.offerings import Offering, gpu_of
from tokenyard_core.offerings.host_tier import longest_prompt_bytes, room_for
from tokenyard_core.offerings.launches import why_not_launchable
from tokenyard_core.quantities import parse_quantity_bytes
from tokenyard_core.sources.errors import FetchError, Reason
from tokenyard_core.specs import GPUPool, Model
from tokenyard_lab.engine import profiles
from tokenyard_operator.controllers.model import sizing
from tokenyard_operator.controllers.model.facts.requests import why_held

Readings = Mapping[FactsQuery, ModelFacts | FetchError]

_OWN_SPEED_FLAGS = {"--accelerator", "--source", "--tensor", "--profile"}
_SIMULATED_CARD = "H100"
"""What `tokenyard engine` is unless it is told."""
_SHARED_MEMORY = Path("/dev/shm")
_TIERS_IN_SHARED_MEMORY = 8
_LEAST_TIER_BYTES = 2**30


class KnownFacts:
    """Reads each source once, so that an edit restarts only what it changes. `up` has one."""

    def __init__(self, folder: Path) -> None:
        """`folder` keeps them for when a source is out of reach, as its download is kept."""
        self._folder = folder
        self._read: dict[FactsQuery, ModelFacts] = {}

    def of(self, loaded: Loaded) -> Readings:
        """Blocks."""
        wanted = [
            query_for(model, each.document.file)
            for each in loaded.manifests
            if isinstance(model := each.resource, Model) and not _is_built_in(model)
        ]
        readings = read_all(query for query in wanted if query not in self._read)
        for query, reading in readings.items():
            if facts := self._settled(query, reading):
                self._read[query] = facts
        return readings | self._read

    def _settled(self, query: FactsQuery, reading: ModelFacts | FetchError) -> ModelFacts | None:
        file = self._folder / f"{hashlib.sha256(repr(query).encode()).hexdigest()}.json"
        with contextlib.suppress(OSError, ValueError):
            if isinstance(reading, ModelFacts):
                self._folder.mkdir(parents=True, exist_ok=True)
                file.write_bytes(msgspec.json.encode(reading.to_json()))
            elif reading.reason == Reason.UNREACHABLE:
                return ModelFacts.from_json(msgspec.json.decode(file.read_bytes()))
        return reading if isinstance(reading, ModelFacts) else None


def _is_built_in(model: Model) -> bool:
    return model.engine.is_simulated and profiles.is_built_in(model.spec.source)


def facts_of(model: Model, file: str, readings: Readings) -> tuple[ModelFacts | None, str | None]:
    """With a note, if its source could not be read."""
    reading = readings.get(query_for(model, file))
    is_simulated = model.engine.is_simulated
    if is_simulated and not _OWN_SPEED_FLAGS.isdisjoint(map(flag_name, model.spec.engine.args)):
        return None, None
    if isinstance(reading, ModelFacts) and not _is_built_in(model):
        return reading, None
    facts = profiles.facts_for(None) if is_simulated else None
    if not isinstance(reading, FetchError):
        return facts, None
    instead = "Llama-3.1-8B is simulated" if is_simulated else "it runs unsized, with no parsers"
    return facts, f"cannot be read ({str(reading).rstrip('.')}), so {instead}"


def local_offerings(
    role: Model, declared: Model, facts: ModelFacts | None, pools: Sequence[GPUPool]
) -> list[Offering]:
    """Never empty. Raises ValueError, which says why the role cannot run."""
    if facts and not role.engine.is_simulated and (held := why_held(role, facts, has_run=False)):
        raise ValueError(held.message)
    pools = local_pools(role, facts, pools)
    offered = sizing.role_offerings(
        role.spec, declared, sizing.SizingInputs(facts=facts, pools=pools)
    )
    if not role.engine.is_simulated:
        # A faster or longer shape would take GPUs that this machine may not have.
        smallest = {it.pool: it for it in sorted(offered, key=lambda it: it.gpus, reverse=True)}
        offered = [each for each in offered if each is smallest[each.pool]]
    problems = [why_not_launchable(role.with_shape(each.shape), facts) for each in offered]
    if all(problems):
        raise ValueError(next(iter(problems), "None of its pools is in these files."))
    return [each for each, problem in zip(offered, problems, strict=True) if not problem]


def local_pools(
    role: Model, facts: ModelFacts | None, pools: Sequence[GPUPool]
) -> Sequence[GPUPool]:
    """With a card for a simulated engine whose speed depends on it."""
    if role.engine.is_simulated and facts and facts.architecture != profiles.LLAMA_8B:
        return [pool if gpu_of(pool) else _with_simulated_card(pool) for pool in pools]
    return pools


def host_tier_bytes(role: Model, facts: ModelFacts | None, offering: Offering) -> int:
    """Unset, it holds the longest prompt, if that leaves this machine room for other replicas."""
    if (use := role.spec.kv_cache) is None:
        return 0
    if use.host_memory:
        return parse_quantity_bytes(use.host_memory)
    shared_bytes = shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.is_dir() else 0
    wanted_bytes = room_for(longest_prompt_bytes(role.spec, facts, offering))
    return max(min(wanted_bytes, shared_bytes // _TIERS_IN_SHARED_MEMORY), _LEAST_TIER_BYTES)


def _with_simulated_card(pool: GPUPool) -> GPUPool:
    spec = pool.spec.model_copy(update={"accelerator": _SIMULATED_CARD})
    return pool.model_copy(update={"spec": spec})


def as_simulated(launch: Launch, facts: ModelFacts | None, offering: Offering) -> Launch:
    """With the offering's speed and memory, if it has any."""
    if not (facts and offering.gpu and offering.kv_tokens):
        return launch
    profile = profiles.profile_of(
        facts.architecture,
        offering.gpu,
        offering.shape,
        offering.kv_tokens,
        offering.context_tokens,
    )
    return replace(launch, args=(*launch.args, "--profile", msgspec.json.encode(profile).decode()))
