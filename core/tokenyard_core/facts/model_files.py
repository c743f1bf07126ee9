"""A source as the facts see it: its files' sizes, and the content of the few small ones."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenyard_core.facts.other_formats import config_from_gguf, config_from_params
from tokenyard_core.latency.architecture import Config
from tokenyard_core.latency.architecture.config import section
from tokenyard_core.sources.errors import FetchError, Reason

_INDEX = "model.safetensors.index.json"
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_SMALL_FILES = (
    *("config.json", "params.json", *_QUANTIZATION_FILES),
    *("tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "modules.json", "sentence_bert_config.json"),
)
_SHARD_NUMBER = re.compile(r"-[0-9]+(?=-of-[0-9]+)")
_SECOND_COPY = re.compile(r"[.](fp32|fp16|bf16)[.-]|^consolidated")


@dataclass(frozen=True, slots=True)
class ModelFiles:
    paths: tuple[str, ...]
    """All that the source holds."""
    sizes: Mapping[str, int]
    """Of the files that a download takes, in bytes."""
    contents: Mapping[str, bytes] = field(default_factory=dict)
    """Of those that `small_files` names."""
    gguf: Config | None = None
    """The metadata in a GGUF's header, with the length in place of a long array."""
    packed_bytes: int = 0
    """The size of an archive that cannot be looked into without downloading it."""
    commit: str | None = None

    def json(self, path: str) -> Config:
        """Empty if there is no such file."""
        try:
            parsed: Any = json.loads(self.contents.get(path, b"{}"))
        except (ValueError, RecursionError) as error:
            raise FetchError(Reason.INVALID, f"{path} is not valid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise FetchError(Reason.INVALID, f"{path} does not hold a JSON object")
        return parsed

    def config(self) -> Config:
        """Its settings in the words of `config.json`, whichever files they are in."""
        if self.gguf is not None:
            return config_from_gguf(self.gguf)
        config = self.json("config.json") or config_from_params(self.json("params.json"))
        declared = section(config, "quantization_config") or section(
            section(config, "text_config"), "quantization_config"
        )
        beside = next(filter(None, map(self.json, _QUANTIZATION_FILES)), None)
        return {**config, "quantization_config": beside} if beside and not declared else config

    def weight_files(self) -> list[str]:
        """Those that an engine loads: one format, in one precision, at the top of the source."""
        if self.gguf is not None:
            return [path for path in self.sizes if path.endswith(".gguf")]
        indexed = set(map(str, section(self.json(_INDEX), "weight_map").values()))
        if indexed and indexed <= self.sizes.keys():
            return sorted(indexed)
        for suffix in (".safetensors", ".bin", ".pt", ".pth"):
            if found := _at_top(self.sizes, suffix):
                return [path for path in found if not _SECOND_COPY.search(path)] or found
        return []


def small_files(paths: Collection[str]) -> list[str]:
    """Those of `paths` whose content is needed."""
    series = {_SHARD_NUMBER.sub("", path) for path in _at_top(paths, ".safetensors")}
    # An index can take tens of megabytes, so it is read only if there is a choice to settle.
    wanted = (*_SMALL_FILES, _INDEX) if len(series) > 1 else _SMALL_FILES
    return [path for path in wanted if path in paths]


def _at_top(paths: Collection[str], suffix: str) -> list[str]:
    return [path for path in paths if path.endswith(suffix) and "/" not in path]
