"""What tokenyard must know about an engine: how to talk to it, and how to start it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import ClassVar

from tokenyard_core.engines.launch import Launch
from tokenyard_core.engines.logs import LogPatterns, LogReading, read_log
from tokenyard_core.engines.stats import EngineStats, MetricNames, read_metric, read_stats

DRAIN_TIMEOUT_S = 120
"""How long an engine may take, after SIGTERM, to finish the requests that it holds."""
KV_EVENTS_PORT = 5557
"""Where a pod publishes KV events. It replays them on the next port."""


class Feature(Enum):
    """What only some engines have, as an error message names it."""

    STORED_RESPONSES = "stored responses"
    KV_EVENTS = "KV events"
    GGUF = "GGUF files"
    TENSOR_PARALLEL = "tensor parallelism"
    QUANTIZATION = "quantisation at load"
    GROUPS = "replicas on several nodes"
    KV_CACHE = "the shared KV cache"
    ADAPTERS = "adapters that load while it runs"
    ROLES = "prefill and decode roles"
    SLEEP = "the sleep by which Models share a GPU"


class Dialect:
    """How to talk to a running engine."""

    name: ClassVar[str]
    metric_names: ClassVar[MetricNames]
    health_path: ClassVar[str] = "/health"
    metrics_path: ClassVar[str] = "/metrics"
    kv_events_path: ClassVar[str | None] = None
    """Says on which ports the engine publishes KV events, if it does."""
    resumes_streams: ClassVar[bool] = False
    """Has vLLM's `/tokenize` for chat messages, and `continue_final_message`."""
    counts_each_chunk: ClassVar[bool] = False
    """Has `stream_options.continuous_usage_stats`. Counting chunks is no substitute: with
    speculative decoding, one chunk holds several tokens."""
    pairs_at_once: ClassVar[bool] = False
    """Its prefill and decode servers take a request together, as SGLang's do, and neither can
    answer alone. Otherwise they take it in turn, as vLLM's do."""
    load_adapter_path: ClassVar[str] = "/v1/load_lora_adapter"
    unload_adapter_path: ClassVar[str] = "/v1/unload_lora_adapter"

    def load_adapter_body(self, name: str, path: str) -> dict[str, object]:
        return {"lora_name": name, "lora_path": path}

    def unload_adapter_body(self, name: str) -> dict[str, object]:
        return {"lora_name": name}

    def loaded_adapters(self, models_reply: object) -> list[str]:
        """From a parsed `/v1/models` reply."""
        cards = models_reply.get("data") if isinstance(models_reply, dict) else None
        return [
            str(card["id"])
            for card in (cards if isinstance(cards, list) else ())
            if isinstance(card, dict) and card.get("parent") and "id" in card
        ]

    def adapter_as_model(self, served_name: str, adapter: str) -> str:
        """What a request for a loaded adapter gives as `model`."""
        return adapter

    def read_stats(self, metrics_text: str) -> EngineStats:
        return read_stats(metrics_text, self.metric_names)

    def read_metric(self, metrics_text: str, name: str) -> float | None:
        return read_metric(metrics_text, name, self.metric_names)


class Engine(Dialect, ABC):
    """A dialect that tokenyard can also start, and so a value of `engine.name`."""

    image: ClassVar[str | None]
    """None is tokenyard's own image."""
    rocm_image: ClassVar[str | None] = None
    """For AMD's cards, if one image serves them all."""
    compile_cache_variables: ClassVar[Mapping[str, str]] = {}
    """Each names a folder of compiled kernels, which is given here relative to their cache."""
    adapts_every_rank: ClassVar[bool] = False
    """An adapter that is loaded once reaches all data-parallel ranks."""
    image_command: ClassVar[Sequence[str]]
    """What comes before `arguments` in the image."""
    local_command: ClassVar[Sequence[str]]
    """What comes before `arguments` on a laptop."""
    install_advice: ClassVar[str]
    api_key_variable: ClassVar[str]
    features: ClassVar[frozenset[Feature]]
    reads_one_file: ClassVar[bool] = False
    """Its weights are a GGUF file, and not a folder."""
    needs_gpu: ClassVar[bool] = True
    reads_source: ClassVar[bool] = True
    is_simulated: ClassVar[bool] = False
    needs_guard: ClassVar[bool] = False
    """Its arguments name `tokenyard_guard`, which whoever starts it puts on its Python path."""
    key_arguments: ClassVar[Sequence[str]] = ()
    """Those of `arguments` without which it would answer callers that have no key."""
    reserved_flags: ClassVar[Mapping[str, str]]
    """Flags that `engine.args` may not hold, each with what to do instead."""
    log_patterns: ClassVar[LogPatterns]

    @abstractmethod
    def arguments(self, launch: Launch) -> list[str]: ...

    def fetch_options(self, launch: Launch) -> list[str]:
        """Make `tokenyard fetch` take the weights that `arguments` loads, and no others."""
        return ["--one-file"] if self.reads_one_file else []

    def environment(self, launch: Launch) -> dict[str, str]:
        """Defaults, which `engine.env` overrides. The caller adds `api_key_variable`."""
        return {}

    def member_arguments(self, *, is_head: bool) -> list[str] | None:
        """Added for one node of a group without Ray. `{rank}` and `{head}` stand for its number and
        the head's address. None if that node runs no engine process."""
        return [] if is_head else None

    def drain_timeout_s(self, args: Sequence[str]) -> int:
        """How long to wait between SIGTERM and SIGKILL, given the user's `args`."""
        return DRAIN_TIMEOUT_S

    def drain_script(self, port: int) -> str | None:
        """For an engine that drops its requests on SIGTERM: a script that ends once it has none."""
        return None

    def read_log(self, tail: str) -> LogReading:
        return read_log(tail, self.log_patterns)
