"""`tokenyard plan` for several Models, which share their pools."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import typer

from tokenyard.commands.measure.model_input import Subject, models_by_name
from tokenyard.commands.measure.plan_sharing import plan_sharing
from tokenyard_autoscaler.explain import describe
from tokenyard_autoscaler.from_specs import standing_of
from tokenyard_core.manifests import Loaded
from tokenyard_core.specs import Model
from tokenyard_lab.planning.fleets import Candidate, SearchResult
from tokenyard_lab.planning.output import result_as_json
from tokenyard_lab.planning.shared_pools import SharedPlan, plan_together
from tokenyard_lab.planning.sharing import PlannedHost
from tokenyard_lab.report.output import print_tables
from tokenyard_lab.report.page import page
from tokenyard_lab.report.tables import Table
from tokenyard_lab.traces import Trace

_NOTE = (
    "These fleets are predicted from estimated speeds, with 10% spare, and each Model's roles are "
    "kept together. To check one by simulation, add --model."
)


def run(
    loaded: Loaded,
    traffic: Mapping[str, Trace],
    subject_of: Callable[[Model], Subject],
    power_budget_w: float,
    as_json: bool,
    html_path: Path | None,
) -> None:
    """One Model's refusal is its own answer, and the others are planned without it."""
    subjects, refused = {}, {}
    for name, model in models_by_name(loaded).items():
        try:
            subjects[name] = subject_of(model)
        except ValueError as error:
            refused[name] = SearchResult(None, str(error))
    models, classes = models_by_name(loaded), loaded.priority_classes
    standings = {name: standing_of(model, classes) for name, model in models.items()}
    questions = {n: each.question(traffic[n], power_budget_w) for n, each in subjects.items()}
    sharing = plan_sharing(subjects, questions, loaded)
    hosts = {name: host for host in sharing.declared for name in host.guests}
    # A host is planned under the name of its first guest.
    asked = {name: each for name, each in questions.items() if name not in hosts}
    asked |= {next(iter(host.guests)): host.question(questions) for host in sharing.declared}
    plan = plan_together(asked, standings, power_budget_w)
    results = {
        name: _as_guest(hosts[name], plan)
        if name in hosts
        else refused.get(name) or plan.results[name]
        for name in traffic
    }
    problems = [f"{name}: {each.problem}" for name, each in results.items() if each.problem]
    notes = [_NOTE] + ["Time ran out before this was proved the cheapest."] * (not plan.is_optimal)
    notes += sharing.notes()
    named = {each.spec.priority_class or "" for each in models.values()}
    notes += [
        f"The files have no PriorityClass {name}, so it counts as 0. Add it with -f."
        for name in sorted(named - {"", *(each.name for each in classes)})
    ]

    rows = [
        [
            name,
            f"{traffic[name].rate_per_s:.3g}",
            _replicas(each, hosts.get(name)),
            f"{each.fleet.cost_per_hour:.2f}" if each.fleet else "-",
            "no" if each.problem else "yes",
        ]
        for name, each in results.items()
    ]
    usage = [
        [it.name, str(plan.gpus.get(it.name, 0)), "-" if most is None else str(most)]
        for it in loaded.pools
        for most in [it.spec.max_gpus]
    ]
    missed = [at for at, each in enumerate(results.values()) if each.problem]
    opening = "Every Model fits, and is predicted to meet its target."
    if missed:
        unfit = ", ".join(name for name, each in results.items() if each.problem)
        opening = f"These do not fit, or cannot meet their targets: {unfit}."
    tables = [
        Table("Models", ["Model", "requests/s", "replicas", "$/h", "fits"], rows, None, missed),
        Table("Pools", ["pool", "GPUs", "maxGPUs"], usage),
        *sharing.tables(),
    ]
    title = f"{len(results)} Models for ${plan.cost_per_hour:.2f}/h (predicted)"
    if as_json:
        fleets = {name: result_as_json(it, questions.get(name)) for name, it in results.items()}
        answer = {"cost_per_hour": plan.cost_per_hour, "gpus": plan.gpus, "models": fleets}
        typer.echo(json.dumps(answer | {"sharing": sharing.as_json(), "notes": notes}, indent=2))
    else:
        print_tables(title, opening, tables, [*problems, *notes])
    if html_path:
        html = page(title, opening, [*problems, *notes], tables, [])
        html_path.write_text(html, encoding="utf-8")
    if problems:
        raise typer.Exit(1)


def _as_guest(host: PlannedHost, plan: SharedPlan) -> SearchResult:
    """Guests divide the price evenly."""
    whole = plan.results[next(iter(host.guests))]
    part = whole.fleet and Candidate({}, whole.fleet.cost_per_hour / len(host.guests), {})
    return SearchResult(part, whole.problem)


def _replicas(result: SearchResult, host: PlannedHost | None) -> str:
    if result.fleet is None:
        return "none"
    return f"shared, on {host.pool}" if host else describe(result.fleet.replicas)
