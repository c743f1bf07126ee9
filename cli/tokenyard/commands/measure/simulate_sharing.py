"""`tokenyard simulate -f` for Models with `gpuSharing`: all together, shared and then not."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import typer

from tokenyard.commands.measure.model_input import Subject
from tokenyard.commands.measure.plan_sharing import sharing_for
from tokenyard.commands.measure.simulate_scaling import fleet_of
from tokenyard_autoscaler.from_specs import scaling_of, standing_of
from tokenyard_core.manifests import Loaded
from tokenyard_lab import traces
from tokenyard_lab.report import summarize
from tokenyard_lab.report.output import print_tables, write_json
from tokenyard_lab.report.page import page
from tokenyard_lab.report.tables import Table
from tokenyard_lab.simulator import Scenario
from tokenyard_lab.simulator.together import JointHistory, SimulatedModel, simulate_together
from tokenyard_lab.traces import Trace

USUAL_RATE_PER_S, USUAL_DURATION_S = 0.05, 3600.0
_SEEDS_APART = 10_000


@dataclass(frozen=True, slots=True)
class TrafficOptions:
    """Each Model draws its own from these."""

    trace: str
    arrivals: str
    duration_s: float
    rates_per_s: Mapping[str, float]
    requests: int | None

    def of(self, name: str, subject: Subject, seed: int) -> Trace:
        times_s = traces.arrival_times(self.arrivals, self.duration_s, self.rates_per_s[name], seed)
        if not (times_s := times_s[: self.requests]):
            return replace(traces.load_at(self.trace, [0.0], seed), requests=[])
        trace = subject.question(traces.load_at(self.trace, times_s, seed)).trace
        # A trace begins at zero, where every Model's first request would collide.
        later = [it._replace(arrival_s=it.arrival_s + times_s[0]) for it in trace.requests]
        return replace(trace, requests=later)


def models_of(
    loaded: Loaded,
    subjects: Mapping[str, Subject],
    traffic: TrafficOptions,
    usual: Scenario,
    startup: str,
    noisy: bool,
) -> list[SimulatedModel]:
    """`usual` gives the policy, the gateways and the seed. Raises ValueError."""
    models = []
    for position, (name, subject) in enumerate(subjects.items()):
        spec, seed = subject.model.spec, usual.seed * _SEEDS_APART + position
        if spec.disaggregation:
            raise ValueError(f"{name}: two roles are not autoscaled in simulation: leave it out")
        if spec.scaling_policy == "fixed" and spec.replicas == 0:
            raise ValueError(f"{name} has no replicas to simulate: leave it out")
        fleet = fleet_of(subject, startup, noisy)
        sharing = sharing_for(subject, loaded.pools) if spec.gpu_sharing else None
        if sharing:
            whole = {each.name for each in fleet.offerings}
            known = {p: it for p, it in sharing.footprints.items() if it.offering.name in whole}
            sharing = replace(sharing, footprints=known)
        models.append(
            SimulatedModel(
                name,
                traffic.of(name, subject, seed),
                replace(usual, fleet=fleet, slo=subject.slo, seed=seed, tiers=subject.tiers),
                scaling_of(spec),
                standing_of(subject.model, loaded.priority_classes),
                sharing,
            )
        )
    if not any(each.trace.requests for each in models):
        raise ValueError("no request arrives in that time: raise --rate or --duration")
    return models


def run(
    models: Sequence[SimulatedModel],
    duration_s: float,
    json_path: Path | None,
    html_path: Path | None,
) -> None:
    ways = {"shared": models, "unshared": [replace(each, sharing=None) for each in models]}
    histories = {}
    for way, fleet in ways.items():
        requests = sum(len(each.trace.requests) for each in fleet)
        typer.echo(f"Simulating {len(fleet)} Models, {way}: {requests} requests", err=True)
        histories[way] = simulate_together(fleet)
    prices = {it.pool.name: it.pool.price_per_hour or 0 for m in models for it in m.fleet.offerings}
    totals, runs = [], []
    for way, history in histories.items():
        hours = history.gpu_hours(0, duration_s)
        cost = sum(prices[pool] * each for pool, each in hours.items())
        met = [it.meets(m.scenario.slo) for m in models for it in history.models[m.name].outcomes]
        figures = f"{sum(met) / len(met):.1%}", f"{sum(hours.values()):.2f}", f"{cost:.2f}"
        totals.append([way, *figures, str(len(history.starts_s)), str(history.wakes)])
        runs.append(
            {"label": way, "attainment": sum(met) / len(met), "gpu_hours": hours, "cost": cost}
            | {"starts": len(history.starts_s), "wakes": history.wakes}
            | {"models": {each.name: _as_json(each, history) for each in models}}
        )
    rows = [
        [
            *(each.name, str(len(each.trace.requests))),
            *(_attainment(each, history) for history in histories.values()),
            histories["shared"].models[each.name].decisions[-1][1].chosen.rstrip(","),
        ]
        for each in models
    ]
    missing = [[it.name for it in models if _misses(it, each)] for each in histories.values()]
    meeting = [at for at, names in enumerate(missing) if not names]
    best = min(meeting, key=lambda at: float(totals[at][2]), default=None)
    opening = f"Shared, they take {totals[0][2]} GPU hours, against {totals[1][2]} unshared, and "
    opening += (
        f"these miss their targets: {', '.join(missing[0])}."
        if missing[0]
        else "all meet their targets."
    )
    missed_ways = [at for at, names in enumerate(missing) if names]
    missed = [at for at, each in enumerate(models) if each.name in missing[0]]
    tables = [
        Table(
            "All Models",
            ["", "in SLO", "GPU hours", "cost $", "starts", "wakes"],
            totals,
            best,
            missed_ways,
        ),
        Table(
            "Each Model",
            ["Model", "requests", "in SLO", "if unshared", "at the end"],
            rows,
            None,
            missed,
        ),
    ]
    title = f"{len(models)} Models for {duration_s / 3600:.3g} h (simulated)"
    notes = [
        f"An engine takes {models[0].fleet.startup_s:g} s to start. Speeds and wake times are "
        "estimated from config.json and data sheets."
    ]
    print_tables(title, opening, tables, notes)
    if json_path:
        answer = {"title": title, "simulated": True, "runs": runs, "notes": notes}
        write_json(json_path, answer)
    if html_path:
        html_path.write_text(page(title, opening, notes, tables, []), encoding="utf-8")


def _misses(model: SimulatedModel, history: JointHistory) -> bool:
    outcomes, slo = history.models[model.name].outcomes, model.scenario.slo
    return sum(each.meets(slo) for each in outcomes) < slo.attainment * len(outcomes)


def _attainment(model: SimulatedModel, history: JointHistory) -> str:
    outcomes = history.models[model.name].outcomes
    return f"{summarize(outcomes, model.scenario.slo).attainment:.1%}" if outcomes else "-"


def _as_json(model: SimulatedModel, history: JointHistory) -> dict[str, object]:
    own = history.models[model.name]
    summary = asdict(summarize(own.outcomes, model.scenario.slo)) if own.outcomes else {}
    decisions = [
        {"at_s": at, "reason": it.reason, "message": it.message} for at, it in own.decisions
    ]
    return summary | {"decisions": decisions}
