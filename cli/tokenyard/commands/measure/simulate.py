"""`tokenyard simulate`: replays a trace against a simulated fleet, in virtual time."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tokenyard.commands.options import (
    HtmlPath,
    JsonPath,
    Network,
    Rates,
    Requests,
    Source,
    Tensor,
    TraceSource,
)


def simulate(
    trace: TraceSource = "chat",
    fleet: Annotated[
        str | None,
        Option(help="Engines by their GPU, such as 4xH100,4xA100.", show_default="8xH100"),
    ] = None,
    source: Source = None,
    tensor: Tensor = None,
    file: Annotated[
        list[Path] | None,
        Option("--file", "-f", metavar="FILE", help="Autoscale this Model on these GPUPools."),
    ] = None,
    model: Annotated[str | None, Option(help="Which Model, if the files hold several.")] = None,
    scaling: Annotated[
        list[str] | None,
        Option(
            help="With -f: slo, fixed=N, or kpa, apa or hpa=TARGET. Repeat it to compare.",
            show_default="the Model's",
        ),
    ] = None,
    startup: Annotated[
        str | None, Option(help="With -f: how long a replica takes to start.", show_default="2m")
    ] = None,
    arrivals: Annotated[
        str | None,
        Option(
            help="With -f: when the trace's requests arrive. steady, bursts, spikes, waves, "
            "clumps, office, a CSV file of rates, or another trace.",
            show_default="at the trace's own times",
        ),
    ] = None,
    duration: Annotated[
        str | None,
        Option(help="With --arrivals: for how long, such as 48h.", show_default="a file, or 3h"),
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(
            help="A policy or a peer's rule, with any admission rule, as in dynamo+cap. "
            "Repeat it to compare, or say all.",
            show_default="slo",
        ),
    ] = None,
    rate: Rates = None,
    rate_of: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL=RATE",
            help="With -f and Models that share GPUs: in place of --rate for one. Repeat it.",
            show_default="0.05",
        ),
    ] = None,
    goodput: Annotated[
        bool,
        Option(
            "--goodput", help="Search for the highest rate with 90% in SLO and at most 1% refused."
        ),
    ] = False,
    requests: Requests = None,
    slo_ttft: Annotated[
        str | None, Option(help="Target time to first token.", show_default="2s, or the Model's")
    ] = None,
    slo_tpot: Annotated[
        str | None,
        Option(help="Target time per output token.", show_default="50ms, or the Model's"),
    ] = None,
    host_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Give each engine a host tier, such as 64Gi.")
    ] = None,
    redis_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Give the engines a shared tier, such as 512Gi.")
    ] = None,
    prefill: Annotated[
        str | None, Option(metavar="FLEET", help="More GPUs, which only prefill, such as 2xH100.")
    ] = None,
    through_cache: Annotated[
        bool, Option("--through-cache", help="With --prefill: move KV by Redis, and not by NIXL.")
    ] = False,
    network: Network = None,
    batch: Annotated[
        str | None,
        Option(metavar="TRACE", help="Also run this trace's requests as a batch, in spare room."),
    ] = None,
    batch_requests: Annotated[
        int | None, Option(min=1, help="How many of them.", show_default="as for --requests")
    ] = None,
    batch_window: Annotated[
        str | None, Option(help="With -f: when the batch is due.", show_default="24h")
    ] = None,
    gateways: Annotated[int, Option(min=1, max=64, help="Gateways that split the traffic.")] = 1,
    sharing: Annotated[
        bool, Option(help="Whether the gateways share what they place, as through Redis.")
    ] = True,
    noisy: Annotated[
        bool, Option("--noisy", help="Give steps noise, and costs that the latency model lacks.")
    ] = False,
    seed: Annotated[int, Option(min=0, help="Seed of generated traces, noise and ties.")] = 0,
    json_path: JsonPath = None,
    html_path: HtmlPath = None,
) -> None:
    """Replay a trace through the real router and simulated engines, and compare policies."""
    given = dict(locals())
    from tokenyard.commands.measure import simulate_fleet, simulate_manifests
    from tokenyard.commands.measure.simulate_options import SimulateOptions

    options = SimulateOptions(**given)
    if file:
        simulate_manifests.run(options, file)
    else:
        simulate_fleet.run(options)
