"""The facts of a model, and how they follow from its files."""

from dataclasses import astuple, dataclass, field, replace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, with_config
from pydantic.alias_generators import to_camel

from tokenyard_core.engines.launch import Task
from tokenyard_core.engines.parsers import Parsers, chat_template_of, choose_parsers
from tokenyard_core.facts.model_files import ModelFiles
from tokenyard_core.facts.other_formats import pooling_task
from tokenyard_core.facts.remote_code import needs_remote_code
from tokenyard_core.latency.architecture import Architecture, Config
from tokenyard_core.latency.architecture import config as keys
from tokenyard_core.sources.commits import is_commit
from tokenyard_core.sources.errors import FetchError, Reason

_UNPACKED_BY = 1.4
"""Weights are nearly random, so no compressor does better."""
_BIDIRECTIONAL_FAMILIES = ("bert", "mpnet", "electra", "clip", "siglip", "gte", "new")
_MAX_NAME_CHARS = 100
_LARGEST = 2**53


@with_config(ConfigDict(alias_generator=to_camel, validate_by_name=True, allow_inf_nan=False))
@dataclass(frozen=True, slots=True)
class ModelFacts:
    """Under 2 KB as JSON, and with nothing secret in it, so that a Model's `status` can keep it."""

    architecture: Architecture
    download_bytes: int = 0
    """What a copy of the source takes on a disk."""
    family: str = ""
    """Its `model_type`."""
    task: Task = "generate"
    is_multimodal: bool = False
    """Whether it has an encoder of images or sound, which needs memory to work in."""
    needs_remote_code: bool = False
    parsers: Parsers = field(default_factory=Parsers)
    has_long_rope: bool = False
    guessed_because: str | None = None
    """Why only its size is known, if so. The rest of `architecture` is then a cautious guess."""
    commit: str | None = None
    """The state of the source that these describe, and that every replica downloads."""

    @property
    def weight_bytes(self) -> float:
        return self.architecture.weight_bytes

    @property
    def context_tokens(self) -> int | None:
        """The longest sequence that the model allows, if it says."""
        return self.architecture.max_context_tokens

    def to_json(self) -> dict[str, Any]:
        """With no nulls, which the API server would drop."""
        found: dict[str, Any] = _JSON.dump_python(
            self, mode="json", by_alias=True, exclude_none=True
        )
        return found

    @staticmethod
    def from_json(data: object) -> "ModelFacts":
        """Raises ValueError. Fields that a later release added are ignored."""
        facts = _JSON.validate_python(data)
        if not _is_possible(facts.architecture) or not 0 <= facts.download_bytes < _LARGEST:
            raise ValueError("these are not the sizes of a model")
        if facts.commit is not None and not is_commit(facts.commit):
            raise ValueError("this is not a commit")
        return facts


_JSON = TypeAdapter(ModelFacts)


def _is_possible(model: Architecture) -> bool:
    """A report comes from a tenant's pod, which may say anything."""
    values = [*astuple(model), *(value for cache in model.caches for value in astuple(cache))]
    numbers = [each for each in (*values, *model.tensor_sizes) if isinstance(each, int | float)]
    divisors = [
        model.layers,
        model.kv_bits,
        *model.tensor_sizes,
        *(it.heads for it in model.caches),
    ]
    return (
        all(0 <= each < _LARGEST for each in numbers)
        and all(divisors)
        and 1 in model.tensor_sizes
        and model.active_expert_share <= 1
    )


def facts_from(files: ModelFiles) -> ModelFacts:
    """Raises `FetchError` if the files are damaged, or give neither sizes nor weights."""
    config = files.config()
    stored_bytes = sum(files.sizes[path] for path in files.weight_files())
    stored_bytes = stored_bytes or int(files.packed_bytes * _UNPACKED_BY)
    guessed_because = None
    try:
        if not config:
            raise ValueError("no config.json or params.json could be read from the source")
        architecture = _weighed(Architecture.from_config(config), config, stored_bytes)
    except ValueError as error:
        if not stored_bytes:
            advice = "check that the source is a model's folder"
            raise FetchError(Reason.INVALID, f"{error}, and it has no weights: {advice}") from None
        context_tokens = keys.context_tokens(keys.language_model(config))
        architecture = Architecture.guess(stored_bytes, context_tokens)
        guessed_because = str(error)
    task = _task(files, config)
    return ModelFacts(
        architecture=_for_task(architecture, task, files, config),
        download_bytes=sum(files.sizes.values()) or files.packed_bytes + stored_bytes,
        family=str(config.get("model_type") or "")[:_MAX_NAME_CHARS],
        task=task,
        is_multimodal=_is_multimodal(files, config),
        needs_remote_code=needs_remote_code(files),
        parsers=_parsers(files, task),
        has_long_rope=keys.rope_type(keys.language_model(config)) in ("longrope", "su"),
        guessed_because=guessed_because,
        commit=files.commit,
    )


def _weighed(described: Architecture, config: Config, stored_bytes: int) -> Architecture:
    """A folder that holds only a config, as one does for planning, is sized by that."""
    if not stored_bytes:
        return described
    is_wide = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    # Engines load 32 bits as 16. Some configs say float32 of files that are not, so check.
    if is_wide and not described.quantization and stored_bytes > 1.5 * described.weight_bytes:
        stored_bytes //= 2
    return described.with_weights(stored_bytes)


def _task(files: ModelFiles, config: Config) -> Task:
    name = str((keys.items(config, "architectures") or [""])[0])
    if name.endswith(("Classification", "RewardModel", "Ranking")):
        return "score"
    if "max_source_positions" in config or "ASR" in name or "Asr" in name:
        return "transcribe"
    is_bare = name.endswith(("Model", "ForMaskedLM")) and "LMHead" not in name
    if pooled := pooling_task(files.gguf or {}):
        return pooled
    if "modules.json" in files.paths:
        return "embed"
    generates = "generation_config.json" in files.paths or _is_multimodal(files, config)
    return "embed" if is_bare and not generates else "generate"


def _parsers(files: ModelFiles, task: Task) -> Parsers:
    """llama.cpp, which serves a GGUF, chooses its own."""
    if files.gguf is not None or task in ("embed", "score"):
        return Parsers()
    config, tokenizer = files.json("config.json"), files.json("tokenizer_config.json")
    parsers = choose_parsers(config, chat_template_of(files.contents), files.paths, tokenizer)
    return Parsers(format=parsers.format) if task == "transcribe" else parsers


def _is_multimodal(files: ModelFiles, config: Config) -> bool:
    towers = ("vision_config", "audio_config", "thinker_config", "num_mel_bins")
    return any(map(config.get, towers)) or any("mmproj" in path for path in files.sizes)


def _for_task(model: Architecture, task: Task, files: ModelFiles, config: Config) -> Architecture:
    if task not in ("embed", "score"):
        return model
    limits = [model.max_context_tokens]
    family = str(config.get("model_type"))
    if any(word in family for word in _BIDIRECTIONAL_FAMILIES) or config.get("is_causal") is False:
        model = replace(model, caches=())  # It reads its input in one pass, and keeps nothing.
        limits.append(keys.size(files.json("tokenizer_config.json"), "model_max_length"))
    stated = keys.size(files.json("sentence_bert_config.json"), "max_seq_length")
    return replace(model, max_context_tokens=stated or min(filter(None, limits), default=None))
