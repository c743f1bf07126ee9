"""`tokenyard simulate`: replays a trace against a simulated fleet, in virtual time."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tokenyard.commands.options import (
    INTERRUPTED,
    HtmlPath,
    JsonPath,
    Network,
    Rates,
    Requests,
    Source,
    Tensor,
    TraceSource,
    exit_on,
    network_bytes_per_s,
    positive_s,
)

if TYPE_CHECKING:
    from tokenyard_lab.report import Run
    from tokenyard_lab.simulator import Scenario
    from tokenyard_lab.simulator.tiers import Tiers
    from tokenyard_lab.traces import Trace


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
    from tokenyard.commands.measure.model_input import (
        chosen_model,
        models_by_name,
        read_manifests,
        read_rates,
        subject_of,
    )
    from tokenyard_lab import traces
    from tokenyard_lab.engine.profiles import facts_for
    from tokenyard_lab.report import SLO, Report, check_writable, publish
    from tokenyard_lab.simulator import ALL_POLICIES, ROUGH, BatchWork, Scenario, Split, parse_fleet
    from tokenyard_lab.simulator.goodput import rough_capacity_per_s

    with exit_on(ValueError):
        if goodput and rate:
            raise ValueError("--goodput chooses the rates itself: leave out --rate")
        if not file and (model or scaling or startup or arrivals):
            raise ValueError("autoscaling needs a Model and its GPUPools: give them with -f")
        manifests = read_manifests(file) if file else None
        shares_gpus = (
            manifests and not model and any(it.spec.gpu_sharing for it in manifests.models)
        )
        if rate_of and not shares_gpus:
            raise ValueError("--rate-of is for -f with Models that have gpuSharing, and no --model")
        if scaling and shares_gpus:
            raise ValueError("Models that share GPUs scale as they say: for --scaling, add --model")
        if duration and not (arrivals or shares_gpus):
            raise ValueError("--duration is of --arrivals. To shorten a trace, use --requests")
        if (batch_requests and not batch) or (batch_window and not (batch and file)):
            raise ValueError("--batch-requests needs --batch, and --batch-window needs -f too")
        if batch and (goodput or shares_gpus):
            raise ValueError("--batch is for one model at a given rate: not for --goodput")
        work = None
        if batch:
            window_s = positive_s("--batch-window", batch_window or "24h")
            work = BatchWork(traces.load(batch, batch_requests, seed + 1), window_s)
        slo = SLO(
            positive_s("--slo-ttft", "2s" if slo_ttft is None else slo_ttft),
            positive_s("--slo-tpot", "50ms" if slo_tpot is None else slo_tpot),
        )
        policies = _policies(policy or ["slo"], ALL_POLICIES)
        if file and (fleet or goodput or len(policies) > 1 or len(rate or ()) > 1):
            raise ValueError("-f takes one --policy and one --rate, and no --fleet or --goodput")
        if file and (source or tensor):
            raise ValueError("with -f, the Model says its source and parallelism")
        served = facts_for(source).architecture, tensor or 1
        fleet = "8xH100" if fleet is None else fleet
        engines = parse_fleet(fleet, ROUGH if noisy else None, *served)
        if file and (host_memory or redis_memory or prefill):
            raise ValueError("with -f, the manifests say whether there is a cache or a split")
        tiers = _tiers(host_memory, redis_memory, network_bytes_per_s(network))
        split = None
        if prefill:
            prefillers = parse_fleet(prefill, ROUGH if noisy else None, *served)
            prefillers = [replace(each, name=f"prefill-{each.name}") for each in prefillers]
            split = Split(prefillers, through_cache, network_bytes_per_s(network))
        elif through_cache or (network and not (redis_memory or file)):
            raise ValueError("nothing moves KV: add --prefill, or for --network, --redis-memory")
        for given in [Path(trace), Path(arrivals or trace), Path(batch or trace), *(file or ())]:
            check_writable(json_path, html_path, keep=given)
        duration_s = None if duration is None else positive_s("--duration", duration)
        if manifests and shares_gpus:
            from tokenyard.commands.measure import simulate_sharing

            named = models_by_name(manifests)
            rates = dict.fromkeys(named, rate[0] if rate else simulate_sharing.USUAL_RATE_PER_S)
            rates |= read_rates(rate_of or (), named)
            duration_s = duration_s or simulate_sharing.USUAL_DURATION_S
            traffic = simulate_sharing.TrafficOptions(
                trace, arrivals or "steady", duration_s, rates, requests
            )
            subjects = {
                name: subject_of(each, manifests, slo_ttft, slo_tpot, network, needs_target=False)
                for name, each in named.items()
            }
            usual = Scenario((), slo, policies[0], gateways, sharing, seed)
            models = simulate_sharing.models_of(
                manifests, subjects, traffic, usual, startup or "2m", noisy
            )
            simulate_sharing.run(models, duration_s, json_path, html_path)
            return
        if arrivals:
            times_s = traces.arrival_times(arrivals, duration_s, rate[0] if rate else None, seed)
            loaded, rate = traces.load_at(trace, times_s[:requests], seed), None
        else:
            loaded = traces.load(trace, requests, seed)
        replays = [loaded.at_rate(one) for one in rate] if rate else [loaded]
        if manifests:
            from tokenyard.commands.measure import simulate_scaling

            subject = subject_of(
                chosen_model(manifests, model), manifests, slo_ttft, slo_tpot, network
            )
            scalings = simulate_scaling.read_scalings(scaling or (), subject)
            elastic = simulate_scaling.fleet_of(subject, startup or "2m", noisy)
            scenario = Scenario(
                elastic, subject.slo, policies[0], gateways, sharing, seed, batch=work
            )
            simulate_scaling.run(subject, replays[0], scalings, scenario, json_path, html_path)
            return

    runs: list[Run] = []
    gpus = f"{tensor} GPUs" if tensor and tensor > 1 else "one GPU"
    notes = [f"Every engine is a simulation of {source or 'Llama-3.1-8B'} on {gpus}."]
    interrupted = False
    try:
        for name in policies:
            scenario = Scenario(
                engines, slo, name, gateways, sharing, seed, (), tiers, split, batch=work
            )
            if goodput:
                notes += _search(loaded, scenario, rough_capacity_per_s(loaded, engines), runs)
            else:
                runs.extend(_run(one, scenario, notes) for one in replays)
    except KeyboardInterrupt:
        interrupted = True
        notes.append("Interrupted: only the runs that had ended are shown.")
    if runs:
        title = f"{loaded.name} on {fleet}" + (f", with {prefill} for prefill" if prefill else "")
        publish(Report(title, slo, runs, True, notes), json_path, html_path)
    if interrupted:
        raise typer.Exit(INTERRUPTED)


def _policies(given: Sequence[str], known: Collection[str]) -> list[str]:
    from tokenyard_lab.baselines.admission import ADMISSIONS

    names = [name.strip().lower() for group in given for name in group.split(",")]
    for name, plus, admission in (each.partition("+") for each in names):
        if plus and (admission not in ADMISSIONS or name == "all"):
            rules = ", ".join(f"+{rule}" for rule in ADMISSIONS)
            raise ValueError(f"--policy: one policy's name may be followed by one of {rules}")
        if name != "all" and name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
            raise ValueError(f"--policy: there is no {name!r}; {advice}")
    return list(dict.fromkeys(it for name in names for it in (known if name == "all" else [name])))


def _tiers(host: str | None, redis: str | None, bytes_per_s: float | None) -> "Tiers | None":
    from tokenyard_core.quantities import parse_quantity_bytes
    from tokenyard_lab.simulator.tiers import REDIS_BYTES_PER_S, Tiers

    if not (host or redis):
        return None
    return Tiers(
        parse_quantity_bytes(host) if host else None,
        parse_quantity_bytes(redis) if redis else 0,
        bytes_per_s or REDIS_BYTES_PER_S,
    )


def _run(trace: "Trace", scenario: "Scenario", notes: list[str]) -> "Run":
    from tokenyard_lab.report import Run
    from tokenyard_lab.report.progress import ReplayProgress
    from tokenyard_lab.simulator import simulate

    pace = f"{trace.rate_per_s:.3g} a second" if trace.duration_s else "all at once"
    typer.echo(f"Simulating {scenario.policy}: {len(trace.requests)} requests, {pace}", err=True)
    with ReplayProgress(len(trace.requests), scenario.slo) as progress:
        history = simulate(trace, scenario, progress.count)
    if history.batch:
        notes.append(f"{scenario.policy}, {pace}: {history.batch.describe()}")
    return Run(scenario.policy, history.outcomes)


def _search(trace: "Trace", scenario: "Scenario", guess: float, runs: "list[Run]") -> list[str]:
    """Adds each run to `runs` as it ends, and returns any warning about the result."""
    from tokenyard_lab.report import summarize
    from tokenyard_lab.simulator import search_goodput

    def attains(rate_per_s: float) -> bool:
        runs.append(_run(trace.at_rate(rate_per_s), scenario, []))
        return summarize(runs[-1].outcomes, scenario.slo).attains(scenario.slo)

    found = search_goodput(attains, guess)
    if found and (span_s := trace.at_rate(found).duration_s) < 60:
        return [
            f"At {scenario.policy}'s goodput the trace lasts {span_s:.0f} s, too short to fill the "
            "fleet, so the figure is too high: use more --requests."
        ]
    return []
