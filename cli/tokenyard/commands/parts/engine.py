"""`tokenyard engine`: a simulated engine."""

import os
from typing import Annotated

import typer
from typer import Option

from tokenyard.commands.options import Source, Tensor, exit_on
from tokenyard_core.addresses import url_host


def engine(
    model: Annotated[str, Option(help="The name to serve under.")] = "demo",
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    accelerator: Annotated[str, Option(help="The GPU whose speed and memory to take.")] = "H100",
    source: Source = None,
    tensor: Tensor = None,
    # How `tokenyard up` hands over an offering, whose source it has read already.
    profile_json: Annotated[str | None, Option("--profile", hidden=True)] = None,
    max_model_len: Annotated[
        int | None,
        Option(min=2, help="Context length.", show_default="the model's, or what KV holds"),
    ] = None,
    kv_cache_tokens: Annotated[
        int | None, Option(min=2, help="KV cache size.", show_default="what the GPU has room for")
    ] = None,
    gpu_memory_utilization: Annotated[
        float, Option(min=0.01, max=1, help="The share of the GPU's memory to take.")
    ] = 1.0,
    block_size: Annotated[int, Option(min=1, help="Tokens in a prefix cache block.")] = 16,
    max_num_seqs: Annotated[int, Option(min=1, help="Sequences in a step.")] = 1024,
    max_num_batched_tokens: Annotated[int, Option(min=1, help="Tokens in a step.")] = 8192,
    stream_interval: Annotated[
        int, Option(min=1, help="Tokens in each streamed event after the first.")
    ] = 1,
    speed: Annotated[
        float, Option(min=0.001, max=1e6, help="Run this many times faster than the GPU.")
    ] = 1.0,
    noise: Annotated[float, Option(min=0, max=1, help="Relative spread of step times.")] = 0.0,
    seed: Annotated[int, Option(help="Seed of the noise.")] = 0,
    trim_messages: Annotated[
        bool, Option("--trim-messages", help="Strip each message, as Llama's chat template does.")
    ] = False,
    enable_scale_out: Annotated[
        bool,
        Option("--enable-scale-out", help="Serve vLLM's render, generate and derender routes."),
    ] = False,
    enable_sleep_mode: Annotated[
        bool,
        Option("--enable-sleep-mode", help="Serve vLLM's sleep, wake_up and is_sleeping routes."),
    ] = False,
    kv_events_port: Annotated[
        int | None,
        Option(min=0, max=65534, help="Publish KV events here, and replay on the next. 0 picks."),
    ] = None,
    max_cpu_loras: Annotated[int, Option(min=0, help="Adapters that can be loaded at once.")] = 0,
    max_loras: Annotated[int, Option(min=1, help="Adapters in a step.")] = 16,
    max_lora_rank: Annotated[int, Option(min=1, help="The highest rank of an adapter.")] = 16,
    shutdown_timeout: Annotated[
        str, Option(help="How long open requests may run after SIGTERM.")
    ] = "120s",
) -> None:
    """Serve a simulated model: vLLM's API and a real model's timing, with made-up text.

    Requires the API key in TOKENYARD_ENGINE_API_KEY, if that is set.
    """
    import asyncio
    import signal
    from dataclasses import replace

    import msgspec
    import uvloop

    from tokenyard_core.durations import parse_duration_s
    from tokenyard_core.wire.host import SLEEP_KEY_VARIABLE
    from tokenyard_lab.engine import Quirks, profiles, server
    from tokenyard_lab.engine.settings import EngineSettings

    with exit_on(ValueError):
        shutdown_timeout_s = parse_duration_s(shutdown_timeout)
        if profile_json:
            profile = msgspec.json.decode(profile_json, type=profiles.EngineProfile)
        else:
            architecture = profiles.facts_for(source).architecture
            profile = profiles.profile_on(
                accelerator, architecture, tensor or 1, gpu_memory_utilization
            )
            profile = replace(profile, context_tokens=architecture.max_context_tokens)
        profile = replace(
            profile,
            kv_capacity_tokens=kv_cache_tokens or profile.kv_capacity_tokens,
            block_tokens=block_size,
            max_sequences=min(max_num_seqs, max_num_batched_tokens),
            max_batched_tokens=max_num_batched_tokens,
            quirks=Quirks(noise=noise),
            adapters_per_batch=max_loras,
        )
        capacity = profile.kv_capacity_tokens
        if max_model_len and max_model_len > capacity:
            raise ValueError(
                f"--max-model-len {max_model_len} does not fit a KV cache of {capacity} tokens: "
                "lower it, or raise --kv-cache-tokens"
            )

    settings = EngineSettings(
        model=model,
        profile=profile,
        max_model_len=max_model_len or profile.longest_tokens,
        host=host,
        port=port,
        api_key=os.environ.get("TOKENYARD_ENGINE_API_KEY"),
        speed=speed,
        seed=seed,
        stream_interval=stream_interval,
        trim_messages=trim_messages,
        shutdown_timeout_s=shutdown_timeout_s,
        kv_events_port=kv_events_port,
        adapter_slots=max_cpu_loras,
        max_adapter_rank=max_lora_rank,
        token_routes=enable_scale_out,
        sleep_mode=enable_sleep_mode,
        sleep_key=os.environ.get(SLEEP_KEY_VARIABLE),
    )

    def announce(bound_port: int) -> None:
        address = url_host(host)
        typer.echo(f"Simulated {accelerator} serving {model} at http://{address}:{bound_port}")

    async def serve_until_signalled() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await server.serve(settings, stop, announce)

    try:
        uvloop.run(serve_until_signalled())
    except OSError as error:
        typer.echo(f"error: cannot listen on {host} port {port}: {error.strerror}", err=True)
        raise typer.Exit(1) from None
