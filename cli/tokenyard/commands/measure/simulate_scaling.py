"""`tokenyard simulate -f`: the part of the command in which a Model is autoscaled."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import typer

from tokenyard.commands.measure.model_input import Subject
from tokenyard.commands.options import positive_s
from tokenyard_autoscaler import ModelObservation, Observed, Scaling, step
from tokenyard_autoscaler.from_specs import scaling_of
from tokenyard_lab.planning.fleets import Planner, Question
from tokenyard_lab.planning.timeline import Timelines
from tokenyard_lab.report.output import print_tables, write_json
from tokenyard_lab.report.page import page
from tokenyard_lab.report.progress import ReplayProgress
from tokenyard_lab.simulator import ROUGH, ElasticFleet, Scenario, simulate
from tokenyard_lab.simulator.autoscaling import metric_named
from tokenyard_lab.simulator.hpa import HorizontalPodAutoscaler
from tokenyard_lab.simulator.scenario import Controller, as_targets
from tokenyard_lab.traces import Trace
from tokenyard_lab.traces.arrivals import MAX_DURATION_S

_FORMS = "slo, fixed=REPLICAS, or kpa, apa or hpa=TARGET"
_MOST_REPLICAS = 1000
_OPENING_S = 60.0


def read_scalings(given: Sequence[str], subject: Subject) -> dict[str, Scaling | Controller]:
    """By label; the Model's own if none is given. Raises ValueError."""
    own = scaling_of(subject.model.spec)
    metric_named(subject.model.spec.scaling.metric)
    scalings: dict[str, Scaling | Controller] = {}
    for text in given:
        policy, _, value = text.strip().lower().partition("=")
        try:
            number = float(value or 0)
        except ValueError:
            number = -1.0
        if policy == "slo" and not value:
            scalings[text] = replace(own, policy="slo")
        elif not 1e-6 < number <= _MOST_REPLICAS:
            raise ValueError(f"--scaling {text}: write {_FORMS}, with a number up to 1000")
        elif policy == "fixed" and number.is_integer():
            scalings[text] = Scaling("fixed", int(number))
        elif policy == "hpa":
            scalings[text] = HorizontalPodAutoscaler(number, own.max_replicas)
        elif policy in ("kpa", "apa"):
            scalings[text] = replace(own, policy="kpa" if policy == "kpa" else "apa", target=number)
        else:
            raise ValueError(f"--scaling {text}: write {_FORMS}")
    return scalings or {own.policy: own}


def fleet_of(subject: Subject, startup: str, noisy: bool) -> ElasticFleet:
    offered, spec = subject.offerings, subject.model.spec
    if noisy:
        offered = [replace(each, profile=replace(each.profile, quirks=ROUGH)) for each in offered]
    metric, startup_s = metric_named(spec.scaling.metric), positive_s("--startup", startup)
    namespace = subject.model.metadata.namespace or "default"
    return ElasticFleet(offered, {}, None, {}, metric, startup_s, namespace=namespace)


def run(
    subject: Subject,
    trace: Trace,
    scalings: dict[str, Scaling | Controller],
    scenario: Scenario,
    json_path: Path | None,
    html_path: Path | None,
) -> None:
    spec = subject.model.spec
    if not 0 < trace.duration_s < MAX_DURATION_S:
        raise ValueError("to autoscale, a trace must last between a moment and a week: set --rate")
    if spec.disaggregation:
        raise ValueError("two roles are not autoscaled in simulation: use `plan`, or --prefill")
    fleet = scenario.fleet
    assert isinstance(fleet, ElasticFleet)
    histories = {}
    for label, scaling in scalings.items():
        typer.echo(f"Simulating {label}: {len(trace.requests)} requests", err=True)
        scaled = replace(fleet, initial=_first_fleet(subject, trace, scaling), scaling=scaling)
        scenario = replace(scenario, fleet=scaled, tiers=subject.tiers)
        with ReplayProgress(len(trace.requests), subject.slo) as progress:
            histories[label] = simulate(trace, scenario, progress.count)
    prices = {each.name: each.offering.price_per_hour for each in subject.offerings}
    timelines = Timelines(trace, subject.slo, histories, prices)
    title = f"{subject.model.name} on {trace.name} (simulated)"
    notes = [*subject.notes, f"A replica takes {fleet.startup_s:g} s to start."]
    hours = f"{trace.duration_s / 3600:.3g} h"
    notes.append(f"Costs cover the {hours} from the first request to the last, and no time beyond.")
    for label, history in histories.items():
        bound = [
            why for _, why in history.decisions if why.unreachable or why.limit == "maxReplicas"
        ]
        if held := history.waited_for_wake:
            notes.append(
                f"{label}: {held} requests waited for a wake-up; minReplicas: 1 avoids it."
            )
        if history.batch:
            notes.append(f"{label}: {history.batch.describe()}")
        notes += [f"{label}: {why.message}" for why in bound[-1:]]
    print_tables(title, timelines.answer(), [timelines.table()], notes)
    if json_path:
        figures = {"title": title, "simulated": True, "runs": timelines.as_json(), "notes": notes}
        write_json(json_path, figures)
    if html_path:
        html = page(title, timelines.answer(), notes, [timelines.table()], list(timelines.charts()))
        html_path.write_text(html, encoding="utf-8")


def _first_fleet(subject: Subject, trace: Trace, scaling: Scaling | Controller) -> dict[str, int]:
    """A run opens on the fleet for its first minute, unless the model may be asleep."""
    own = scaling if isinstance(scaling, Scaling) else scaling_of(subject.model.spec)
    most = own.max_replicas or _MOST_REPLICAS

    def cheapest_first(replicas: int) -> dict[str, int]:
        offerings = [each.offering for each in subject.offerings]
        model = ModelObservation("", Scaling("fixed", replicas), as_targets(subject.slo), offerings)
        pools = list({each.pool for each in subject.offerings})
        return dict(step(Observed([model], pools), {}, 0.0)[0][""].replicas)

    if isinstance(scaling, Scaling) and own.policy == "fixed":
        return cheapest_first(own.replicas)
    if not own.min_replicas:
        return {}
    opening = [one for one in trace.requests if one.arrival_s <= _OPENING_S]
    if not opening[-1].arrival_s:
        return cheapest_first(own.min_replicas)
    opening_trace = replace(trace, requests=opening)
    question = Question(opening_trace, subject.offerings, subject.slo, own.min_replicas, most)
    # Only `slo` mixes offerings: the others fill the first that can meet the target.
    chooses = isinstance(scaling, Scaling) and own.policy == "slo"
    names = [each.name for each in subject.offerings] if chooses else list(cheapest_first(1))
    fleet = Planner(question).predicted(names, subject.slo)
    return dict(fleet.replicas) if fleet else cheapest_first(most)
