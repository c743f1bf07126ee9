"""`tokenyard simulate -f`: from manifests to the simulation of one Model, or of all that share."""

from dataclasses import replace
from pathlib import Path

from tokenyard.commands.measure import simulate_scaling, simulate_sharing
from tokenyard.commands.measure.model_input import (
    chosen_model,
    models_by_name,
    read_manifests,
    read_rates,
    subject_of,
)
from tokenyard.commands.measure.simulate_options import SimulateOptions
from tokenyard.commands.options import exit_on
from tokenyard_core.manifests import Loaded
from tokenyard_lab.simulator import Scenario

_USUAL_STARTUP = "2m"


def run(options: SimulateOptions, files: list[Path]) -> None:
    with exit_on(ValueError):
        manifests = read_manifests(files)
        shares_gpus = not options.model and any(it.spec.gpu_sharing for it in manifests.models)
        options.check(shares_gpus=shares_gpus)
        [policy] = options.policies()
        common = Scenario(
            (), options.slo(), policy, options.gateways, options.sharing, options.seed
        )
        (_share if shares_gpus else _autoscale)(options, manifests, common)


def _autoscale(options: SimulateOptions, manifests: Loaded, common: Scenario) -> None:
    batch, [trace] = options.batch_work(), options.replays()
    model = chosen_model(manifests, options.model)
    subject = subject_of(model, manifests, options.slo_ttft, options.slo_tpot, options.network)
    scalings = simulate_scaling.read_scalings(options.scaling or (), subject)
    fleet = simulate_scaling.fleet_of(subject, options.startup or _USUAL_STARTUP, options.noisy)
    scenario = replace(common, fleet=fleet, slo=subject.slo, batch=batch)
    simulate_scaling.run(subject, trace, scalings, scenario, options.json_path, options.html_path)


def _share(options: SimulateOptions, manifests: Loaded, common: Scenario) -> None:
    named = models_by_name(manifests)
    rate_per_s = options.rate[0] if options.rate else simulate_sharing.USUAL_RATE_PER_S
    rates = dict.fromkeys(named, rate_per_s) | read_rates(options.rate_of or (), named)
    duration_s = options.duration_s() or simulate_sharing.USUAL_DURATION_S
    traffic = simulate_sharing.TrafficOptions(
        options.trace, options.arrivals or "steady", duration_s, rates, options.requests
    )
    targets = options.slo_ttft, options.slo_tpot
    subjects = {
        name: subject_of(each, manifests, *targets, options.network, needs_target=False)
        for name, each in named.items()
    }
    models = simulate_sharing.models_of(
        manifests, subjects, traffic, common, options.startup or _USUAL_STARTUP, options.noisy
    )
    simulate_sharing.run(models, duration_s, options.json_path, options.html_path)
