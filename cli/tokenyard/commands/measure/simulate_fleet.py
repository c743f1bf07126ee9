"""`tokenyard simulate` without `-f`: compares routing policies on a fixed fleet."""

from dataclasses import replace

import typer

from tokenyard.commands.measure.simulate_options import SimulateOptions
from tokenyard.commands.options import INTERRUPTED, exit_on, network_bytes_per_s
from tokenyard_core.quantities import parse_quantity_bytes
from tokenyard_lab.engine.profiles import facts_for
from tokenyard_lab.report import Report, Run, publish, summarize
from tokenyard_lab.report.progress import ReplayProgress
from tokenyard_lab.simulator import (
    ROUGH,
    Scenario,
    SimulatedEngine,
    Split,
    parse_fleet,
    rough_capacity_per_s,
    search_goodput,
    simulate,
)
from tokenyard_lab.simulator.tiers import REDIS_BYTES_PER_S, Tiers
from tokenyard_lab.traces import Trace


def run(options: SimulateOptions) -> None:
    fleet = "8xH100" if options.fleet is None else options.fleet
    with exit_on(ValueError):
        options.check()
        slo, policies = options.slo(), options.policies()
        bytes_per_s = network_bytes_per_s(options.network)
        engines, prefillers = _engines(options, fleet)
        common = Scenario(
            engines,
            slo,
            gateways=options.gateways,
            sharing=options.sharing,
            seed=options.seed,
            tiers=_tiers(options.host_memory, options.redis_memory, bytes_per_s),
            split=Split(prefillers, options.through_cache, bytes_per_s) if prefillers else None,
            batch=options.batch_work(),
        )
        replays = options.replays()

    runs: list[Run] = []
    gpus = f"{options.tensor} GPUs" if (options.tensor or 1) > 1 else "one GPU"
    notes = [f"Every engine is a simulation of {options.source or 'Llama-3.1-8B'} on {gpus}."]
    trace, interrupted = replays[0], False
    try:
        for name in policies:
            scenario = replace(common, policy=name)
            if options.goodput:
                notes += _search(trace, scenario, rough_capacity_per_s(trace, engines), runs)
            else:
                runs.extend(_run(one, scenario, notes) for one in replays)
    except KeyboardInterrupt:
        interrupted = True
        notes.append("Interrupted: only the runs that had ended are shown.")
    if runs:
        title = f"{trace.name} on {fleet}"
        title += f", with {options.prefill} for prefill" if options.prefill else ""
        publish(Report(title, slo, runs, True, notes), options.json_path, options.html_path)
    if interrupted:
        raise typer.Exit(INTERRUPTED)


def _engines(
    options: SimulateOptions, fleet: str
) -> tuple[list[SimulatedEngine], list[SimulatedEngine]]:
    """The fleet's own, and those that only prefill."""
    quirks = ROUGH if options.noisy else None
    model, tensor = facts_for(options.source).architecture, options.tensor or 1
    engines = parse_fleet(fleet, quirks, model, tensor)
    prefillers = parse_fleet(options.prefill, quirks, model, tensor) if options.prefill else []
    return engines, [replace(each, name=f"prefill-{each.name}") for each in prefillers]


def _tiers(host: str | None, redis: str | None, bytes_per_s: float | None) -> Tiers | None:
    if not (host or redis):
        return None
    return Tiers(
        parse_quantity_bytes(host) if host else None,
        parse_quantity_bytes(redis) if redis else 0,
        bytes_per_s or REDIS_BYTES_PER_S,
    )


def _run(trace: Trace, scenario: Scenario, notes: list[str]) -> Run:
    pace = f"{trace.rate_per_s:.3g} a second" if trace.duration_s else "all at once"
    typer.echo(f"Simulating {scenario.policy}: {len(trace.requests)} requests, {pace}", err=True)
    with ReplayProgress(len(trace.requests), scenario.slo) as progress:
        history = simulate(trace, scenario, progress.count)
    if history.batch:
        notes.append(f"{scenario.policy}, {pace}: {history.batch.describe()}")
    return Run(scenario.policy, history.outcomes)


def _search(trace: Trace, scenario: Scenario, guess: float, runs: list[Run]) -> list[str]:
    """Adds each run to `runs` as it ends, and returns any warning about the result."""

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
