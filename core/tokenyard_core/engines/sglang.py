"""SGLang 1.0. Its flags, routes and metrics are taken from its source; it has not been run."""

from typing import ClassVar

from tokenyard_core.engines import flags
from tokenyard_core.engines.dialects import Engine, Feature
from tokenyard_core.engines.launch import Launch
from tokenyard_core.engines.logs import LogPatterns
from tokenyard_core.engines.stats import MetricNames


class SGLang(Engine):
    name = "sglang"
    image = "lmsysorg/sglang:v1.0.1"
    compile_cache_variables: ClassVar = {
        "TORCHINDUCTOR_CACHE_DIR": "inductor",
        "TRITON_CACHE_DIR": "triton",
    }
    image_command = local_command = ("sglang", "serve")
    install_advice = "install it with: pip install sglang==1.0.1"
    api_key_variable = "SGLANG_API_KEY"
    # It reads no variable for its key, so whoever starts it expands this one.
    key_arguments = ("--api-key", f"$({api_key_variable})")
    features = frozenset(
        [Feature.TENSOR_PARALLEL, Feature.QUANTIZATION, Feature.ADAPTERS, Feature.ROLES]
    )
    pairs_at_once = True
    counts_each_chunk = True
    load_adapter_path, unload_adapter_path = "/load_lora_adapter", "/unload_lora_adapter"
    metric_names = MetricNames(
        prefix="sglang:",
        running="sglang:num_running_reqs",
        waiting="sglang:num_queue_reqs",
        kv_usage="sglang:token_usage",
        kv_capacity_tokens="sglang:max_total_num_tokens",
        prompt_tokens_total="sglang:prompt_tokens_total",
        generated_tokens_total="sglang:generation_tokens_total",
        steps_total="sglang:realtime_tokens_total",
        counts_finished_only=True,
    )
    reserved_flags: ClassVar = {
        **dict.fromkeys(["--model", "--model-path"], flags.USE_SOURCE),
        "--served-model-name": flags.USE_SERVED_NAME,
        **dict.fromkeys(["--api-key", "--admin-api-key"], flags.OWN_API_KEY),
        **dict.fromkeys(["--host", "--port", "--ssl-certfile"], flags.OWN_ADDRESS),
        **dict.fromkeys(
            ["--tp-size", "--tensor-parallel-size", "--pp-size", "--pipeline-parallel-size"],
            flags.USE_PARALLELISM,
        ),
        **dict.fromkeys(
            ["--max-lora-rank", "--max-device-loras", "--max-host-loras"], flags.USE_ADAPTERS
        ),
        "--disaggregation-mode": "set spec.disaggregation instead",
    }
    log_patterns = LogPatterns(
        prefix=r"^\[[\d-]+ [\d:.]+[^\]]*\] ",
        loading=r"Load weight|KV Cache is allocated|Capture cuda graph",
        compiled=r"(?i)^Capture (?:target decode )?cuda graph end\.\D{1,20}(\d{1,9}\.\d+) s",
        out_of_memory=r"^[\w.]*OutOfMemoryError\b|^[\w.]*Error: .*(out of|Not enough) memory",
        error=r"^[\w.]*(Error|Exception)\b: |^sglang( serve)?: error: ",
        aftermath=r"Received sigquit|scheduler died",
    )

    def arguments(self, launch: Launch) -> list[str]:
        defaults = [["--enable-metrics"], ["--enable-cache-report"]]
        if launch.task == "generate":
            defaults += launch.parsers.sglang_flags()
        elif launch.task != "transcribe":
            defaults += [["--is-embedding"]]
        if launch.memory_share:
            defaults += [["--mem-fraction-static", f"{launch.memory_share:.3f}"]]
        # It refuses media at internal addresses by itself, but would read any file of its pod.
        if "--allowed-local-media-paths" not in map(flags.flag_name, launch.args):
            defaults += [["--no-allow-local-media-files"]]
        owned = ["--model-path", launch.weights_path, "--served-model-name", launch.served_name]
        owned += ["--host", launch.host, "--port", str(launch.port)]
        owned += self.key_arguments
        # Its tensor size counts the GPUs of all the ranks that share the experts.
        stage_gpus = str(launch.tensor_parallel * launch.data_parallel)
        owned += ["--tp-size", stage_gpus]
        owned += ["--pp-size", str(launch.pipeline_parallel)]
        if launch.data_parallel > 1:
            owned += ["--dp-size", str(launch.data_parallel), "--enable-dp-attention"]
        if launch.expert_parallel:
            owned += ["--ep-size", stage_gpus]
        if launch.quantizes_to_fp8:
            owned += ["--quantization", "fp8"]
        if launch.context_tokens:
            defaults += [["--context-length", str(launch.context_tokens)]]
        if room := launch.adapters:
            defaults += [["--lora-target-modules", "all"]]
            owned += ["--enable-lora", "--max-lora-rank", str(room.max_rank)]
            # Without an admin key, it refuses every call that loads or unloads an adapter.
            owned += ["--admin-api-key", f"$({self.api_key_variable})"]
            # The base model takes a place in a batch. The sidecar alone limits what is loaded.
            owned += ["--max-device-loras", str(room.per_batch + 1)]
        if launch.role:
            defaults += [["--disaggregation-transfer-backend", "nixl"]]
            owned += ["--disaggregation-mode", launch.role]
            owned += ["--disaggregation-bootstrap-port", str(launch.transfer_port)]
        return [*flags.unless_given(defaults, launch.args), *launch.args, *owned]

    def environment(self, launch: Launch) -> dict[str, str]:
        # Its health check would otherwise wait in line, and a busy pod would be killed.
        return {"HF_HUB_DISABLE_TELEMETRY": "1", "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}

    def adapter_as_model(self, served_name: str, adapter: str) -> str:
        return f"{served_name}:{adapter}"
