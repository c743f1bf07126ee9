"""vLLM 0.35, with the defaults that it needs to work on the first try."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from tokenyard_core.engines import flags
from tokenyard_core.engines.dialects import DRAIN_TIMEOUT_S, KV_EVENTS_PORT, Engine, Feature
from tokenyard_core.engines.launch import POD_IP, CacheAccess, Launch
from tokenyard_core.engines.logs import LogPatterns
from tokenyard_core.engines.parsers import FORMAT_FLAGS, Parsers
from tokenyard_core.engines.stats import MetricNames, TierNames

RESPONSES_STORE_VARIABLE = "VLLM_ENABLE_RESPONSES_API_STORE"
CACHE_VERSION = "0.35"
_TOKEN_ROUTES_SINCE = (0, 35)
GUARD = "tokenyard_guard.vllm_middleware.Guard"
"""vLLM's own key check leaves many routes open, and it fetches media from any address."""
_EITHER_WAY = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}


class VLLM(Engine):
    name = "vllm"
    image = "vllm/vllm-openai:v0.35.0"
    rocm_image = "vllm/vllm-openai-rocm:v0.35.0"
    compile_cache_variables: ClassVar = {"VLLM_CACHE_ROOT": "vllm", "TRITON_CACHE_DIR": "triton"}
    adapts_every_rank = True
    image_command = local_command = ("vllm", "serve")
    install_advice = "install it with: pip install vllm==0.35.0"
    api_key_variable = "VLLM_API_KEY"
    features = frozenset(Feature) - {Feature.GGUF}
    kv_events_path = "/kv_event_sources"
    resumes_streams = True
    counts_each_chunk = True
    needs_guard = True
    key_arguments = ("--middleware", GUARD)  # They add up, and the last one sees a request first.
    metric_names = MetricNames(
        running="vllm:num_requests_running",
        waiting="vllm:num_requests_waiting",
        kv_usage="vllm:kv_cache_usage_perc",
        cache_config="vllm:cache_config_info",
        prompt_tokens_total="vllm:prompt_tokens_total",
        generated_tokens_total="vllm:generation_tokens_total",
        steps_total="vllm:iteration_tokens_total_count",
        ended_total="vllm:request_success_total",
        tiers=TierNames(
            info="vllm:kv_offload_config_info",
            hit_tokens="vllm:prompt_tokens_cached_by_source_total",
            read_bytes="vllm:kv_offload_tiering_read_bytes_total",
            read_s="vllm:kv_offload_tiering_read_time_total",
            written_bytes="vllm:kv_offload_tiering_write_bytes_total",
        ),
        prefix="vllm:",
    )
    reserved_flags: ClassVar = {
        "--model": flags.USE_SOURCE,
        "--served-model-name": flags.USE_SERVED_NAME,
        "--api-key": flags.OWN_API_KEY,
        "--config": "write the file's settings as args: tokenyard's defaults would override them",
        **dict.fromkeys(
            ["--host", "--port", "--uds", "--headless", "--grpc", "--ssl-certfile"],
            flags.OWN_ADDRESS,
        ),
        **dict.fromkeys(
            ["--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--nnodes"],
            flags.USE_PARALLELISM,
        ),
        **dict.fromkeys(["--max-loras", "--max-cpu-loras", "--max-lora-rank"], flags.USE_ADAPTERS),
    }
    log_patterns = LogPatterns(
        prefix=r"^(\(\S+ pid=\d+\) )*(\[rank\d+\]: ?)?([A-Z]+ [\d-]+ [\d:]+ \[\S+\] )?",
        loading=(
            r"Starting to load model|Loading \w+ checkpoint shards|Loading weights took"
            r"|Checkpoint size|Model loading took|torch\.compile|Capturing CUDA graph"
            r"|KV cache size|Starting vLLM"
        ),
        compiled=r"^init engine \(.*?\) took (\d{1,9}\.\d+) s",
        out_of_memory=(
            r"^[\w.]*(OutOfMemoryError|MemoryError)\b|^[\w.]*Error: .*(out of memory"
            r"|No available memory for the cache|than the available KV cache|Free memory on device"
            r"|Available memory on node|can't allocate memory|Cannot auto-fit)"
        ),
        error=r"^[\w.]*(Error|Exception)\b: |^vllm( serve)?: error: ",
        aftermath=r"^[\w.]+: .*(See root cause above|See stack trace)",
    )

    def arguments(self, launch: Launch) -> list[str]:
        model = launch.weights_path
        defaults = [
            ["--max-model-len", str(launch.context_tokens or "auto")],
            ["--shutdown-timeout", str(DRAIN_TIMEOUT_S)],
            ["--enable-prompt-tokens-details"],
        ]
        # The routes by which tool calls are continued. A vLLM that lacks the flag would not start.
        if (_version_in(_tag_of(launch.image)) or ()) >= _TOKEN_ROUTES_SINCE:
            defaults += [["--enable-scale-out"]]
        if launch.kv_events:
            defaults += [["--kv-events-config", _kv_events_config(launch)]]
        # No flag names the task: vLLM tells it from the same files.
        defaults += _parsers(launch).vllm_flags()
        if not launch.parsers.tool and flags.last_value("--tool-call-parser", launch.args):
            defaults += [["--enable-auto-tool-choice"]]
        if launch.memory_share:
            defaults += [["--gpu-memory-utilization", f"{launch.memory_share:.3f}"]]
        if launch.kv_bytes:
            defaults += [["--kv-cache-memory-bytes", str(launch.kv_bytes)]]
        if launch.sleeps:
            defaults += [["--enable-sleep-mode"]]
        owned = ["--served-model-name", launch.served_name]
        owned += ["--host", launch.host, "--port", str(launch.port)]
        owned += self.key_arguments
        if launch.tensor_parallel > 1:
            owned += ["--tensor-parallel-size", str(launch.tensor_parallel)]
        if launch.pipeline_parallel > 1:
            owned += ["--pipeline-parallel-size", str(launch.pipeline_parallel)]
        if launch.data_parallel > 1:
            owned += ["--data-parallel-size", str(launch.data_parallel)]
            # Each API server would keep adapters and stored responses to itself.
            if launch.adapters or launch.stored_responses:
                owned += ["--api-server-count", "1"]
        if launch.expert_parallel:
            owned += ["--enable-expert-parallel"]
        if launch.quantizes_to_fp8:
            owned += ["--quantization", "fp8"]
        if launch.nodes > 1 and launch.uses_ray:
            owned += ["--distributed-executor-backend", "ray"]
        elif launch.nodes > 1:
            owned += ["--distributed-executor-backend", "mp", "--nnodes", str(launch.nodes)]
        if room := launch.adapters:
            owned += ["--enable-lora", "--max-lora-rank", str(room.max_rank)]
            owned += ["--max-loras", str(room.per_batch), "--max-cpu-loras", str(room.slots)]
        if transfer := _transfer_config(launch):
            owned += ["--kv-transfer-config", json.dumps(transfer)]
        # vLLM takes abbreviations and a flag's last value, so this order settles those too.
        return [model, *flags.unless_given(defaults, launch.args), *launch.args, *owned]

    def fetch_options(self, launch: Launch) -> list[str]:
        load_format = flags.last_value("--load-format", launch.args) or _parsers(launch).format
        return ["--mistral"] if load_format == "mistral" else []

    def member_arguments(self, *, is_head: bool) -> list[str]:
        place = ["--node-rank", "{rank}", "--master-addr", "{head}"]
        return place if is_head else [*place, "--headless"]

    def drain_timeout_s(self, args: Sequence[str]) -> int:
        given = flags.last_value("--shutdown-timeout", args)
        return int(given) if re.fullmatch(r"[0-9]{1,9}", given) else DRAIN_TIMEOUT_S

    def environment(self, launch: Launch) -> dict[str, str]:
        variables = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        if launch.stored_responses:
            variables[RESPONSES_STORE_VARIABLE] = "1"
        if launch.kv_events and launch.shares_machine:
            variables["VLLM_HOST_IP"] = launch.host
        if launch.adapters:
            variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if launch.transfer == "nixl":
            host = launch.host if launch.shares_machine else POD_IP
            variables["VLLM_NIXL_SIDE_CHANNEL_HOST"] = host
            variables["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(launch.transfer_port)
            # NIXL needs Mamba's state in this order. Other models have none, and ignore it.
            variables["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS"
        return variables


def _tag_of(image: str | None) -> str:
    return (image or VLLM.image).partition("@")[0].rpartition("/")[2].partition(":")[2]


def _version_in(tag: str) -> tuple[int, int] | None:
    version = re.match(r"v(\d+)\.(\d+)\.\d", tag)
    return (int(version[1]), int(version[2])) if version else None


def cache_support(image: str | None) -> tuple[bool | None, str, str]:
    """Whether this image's vLLM can join a KV cache, with a condition's reason and message.

    None if the image's tag names no version. On any other vLLM, the connector does nothing.
    """
    tag = _tag_of(image)
    needs = f"kvCache needs vLLM {CACHE_VERSION}"
    if (version := _version_in(tag)) is None:
        return None, "UnknownVersion", f"{needs}, and the image's tag does not name a version."
    if ".".join(map(str, version)) == CACHE_VERSION:
        return True, "SupportedVersion", f"The image is vLLM {CACHE_VERSION}."
    advice = "It serves without the cache: change or remove spec.engine.image."
    return False, "UnsupportedVersion", f"{needs}, and the image is {tag}. {advice}"


def cache_connector(cache: CacheAccess, **settings: object) -> dict[str, object]:
    """The `--kv-transfer-config` that joins a server to the cache."""
    return {
        "kv_connector": "TokenyardConnector",
        "kv_connector_module_path": "tokenyard_kvcache.connector",
        **_EITHER_WAY,
        "kv_connector_extra_config": {
            "cpu_bytes_to_use": cache.host_bytes,
            "redis_urls": list(cache.urls),
            **settings,
        },
    }


def _transfer_config(launch: Launch) -> dict[str, object] | None:
    cache = launch.cache
    if cache:  # Each data-parallel rank makes a host tier of its own.
        cache = replace(cache, host_bytes=cache.host_bytes // launch.data_parallel)
    if launch.transfer != "nixl":
        return cache_connector(cache) if cache else None
    role = "kv_producer" if launch.role == "prefill" else "kv_consumer"
    nixl: dict[str, object] = {"kv_connector": "NixlConnector", **_EITHER_WAY, "kv_role": role}
    if cache is None:
        return nixl
    both = {"connectors": [nixl, cache_connector(cache, hand_over=False)]}
    return {"kv_connector": "MultiConnector", **_EITHER_WAY, "kv_connector_extra_config": both}


def _kv_events_config(launch: Launch) -> str:
    # Port 0 binds a free port on the node's own address, or on VLLM_HOST_IP. Any other port binds
    # every IPv4 address and no IPv6 one.
    events, replay = (KV_EVENTS_PORT, KV_EVENTS_PORT + 1) if launch.host == "0.0.0.0" else (0, 0)
    endpoints = {"endpoint": f"tcp://*:{events}", "replay_endpoint": f"tcp://*:{replay}"}
    return json.dumps({"enable_kv_cache_events": True, **endpoints})


def _parsers(launch: Launch) -> Parsers:
    """Less those that describe files which the user's own flags set aside."""
    parsers = launch.parsers
    if any(flags.last_value(it, launch.args) not in ("", "mistral") for it in FORMAT_FLAGS):
        reasoning = None if parsers.format else parsers.reasoning
        parsers = parsers.model_copy(update={"format": None, "reasoning": reasoning})
    if flags.last_value("--chat-template", launch.args):
        parsers = parsers.model_copy(update={"reasoning": None, "enable_thinking": None})
    return parsers
