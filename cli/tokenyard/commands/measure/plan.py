"""`tokenyard plan`: the cheapest fleets for Models and their traffic."""

import json
import math
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tokenyard.commands.options import Network, exit_on, positive_s

if TYPE_CHECKING:
    from tokenyard.commands.measure.model_input import Subject
    from tokenyard_lab.planning.fleets import Candidate, Question
    from tokenyard_lab.traces import Trace

_MOST_TOKENS = 10_000_000


def plan(
    file: Annotated[
        list[Path] | None,
        Option("--file", "-f", metavar="FILE", help="Manifests with Models and GPUPools."),
    ] = None,
    model: Annotated[str | None, Option(help="Plan only this Model.", show_default="all")] = None,
    trace: Annotated[
        str | None,
        Option(help="A trace file, or a generator: chat, shared-prompt, agents or coding."),
    ] = None,
    rate: Annotated[
        float | None, Option(help="Requests a second.", show_default="the trace's own")
    ] = None,
    rate_of: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL=RATE", help="In place of --rate for one of several Models. Repeat it."
        ),
    ] = None,
    prompt_tokens: Annotated[
        int | None, Option(min=1, max=_MOST_TOKENS, help="Mean prompt length, without a trace.")
    ] = None,
    output_tokens: Annotated[
        int | None, Option(min=1, max=_MOST_TOKENS, help="Mean answer length, without a trace.")
    ] = None,
    requests: Annotated[
        int | None,
        Option(
            min=2,
            max=1_000_000,
            help="Simulate this many.",
            show_default="all of a file; generators choose",
        ),
    ] = None,
    slo_ttft: Annotated[str | None, Option(help="In place of the Model's slo.ttft.")] = None,
    slo_tpot: Annotated[str | None, Option(help="In place of the Model's slo.tpot.")] = None,
    power_budget: Annotated[
        float | None, Option(min=0, metavar="WATTS", help="The most that the GPUs may draw.")
    ] = None,
    network: Network = None,
    problem: Annotated[
        Path | None, Option(metavar="FILE", help="Solve this Mélange problem instead.")
    ] = None,
    slice_factor: Annotated[
        int | None, Option(min=1, max=10_000, help="In place of the problem's slice_factor.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Seed of generated traffic.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the answer as JSON.")] = False,
    html_path: Annotated[
        Path | None, Option("--html", help="Write a report that plots cost against the SLO.")
    ] = None,
) -> None:
    """Find the cheapest mix of GPUs that holds each Model's SLO, over all pools and shapes."""
    with exit_on(ValueError, TimeoutError):
        if problem:
            traffic = trace, rate, rate_of, prompt_tokens, output_tokens, requests
            others = file, model, html_path, slo_ttft, slo_tpot, power_budget, network
            if any(each is not None for each in (*traffic, *others)):
                raise ValueError("--problem says it all: only --slice-factor and --json go with it")
            _solve_problem(problem, slice_factor, as_json)
            return
        if slice_factor:
            raise ValueError("--slice-factor goes with --problem")
        if not file:
            raise ValueError("give a Model and its GPUPools with -f, or a --problem")
        if power_budget is not None and math.isnan(power_budget):
            raise ValueError("--power-budget must be a number of watts")
        from tokenyard.commands.measure import plan_several
        from tokenyard.commands.measure.model_input import (
            chosen_model,
            models_by_name,
            read_manifests,
            read_rates,
            subject_of,
        )
        from tokenyard_lab.report import check_writable

        for given in [*file, Path(trace or ".")]:
            check_writable(html_path, keep=given)
        loaded = read_manifests(file)
        watts = math.inf if power_budget is None else power_budget
        models = models_by_name(loaded)
        rates = read_rates(rate_of or (), models)
        at_rate = cache(
            lambda it: _traffic(trace, it, prompt_tokens, output_tokens, requests, seed)
        )
        read = partial(
            subject_of,
            loaded=loaded,
            slo_ttft=slo_ttft,
            slo_tpot=slo_tpot,
            network_gb_per_s=network,
        )
        if model is None and len(models) > 1:
            # A bad flag is no one Model's problem.
            for flag, target in ("--slo-ttft", slo_ttft), ("--slo-tpot", slo_tpot):
                if target is not None:
                    positive_s(flag, target)
            traces = {name: at_rate(rates.get(name, rate)) for name in models}
            plan_several.run(
                loaded, traces, partial(read, needs_target=False), watts, as_json, html_path
            )
            return
        subject = read(models.get(model or "") or chosen_model(loaded, model))
        replayed = at_rate(rates.get(model or subject.model.name, rate))

    title = f"{subject.model.name}: {replayed.name} at {replayed.rate_per_s:.3g} requests a second"
    question = subject.question(replayed, watts, seed)
    _answer(question, subject, f"{title} (simulated)", as_json, html_path)


def _solve_problem(path: Path, slice_factor: int | None, as_json: bool) -> None:
    from tokenyard_lab.planning.melange import read_problem, solve
    from tokenyard_lab.report.output import print_tables
    from tokenyard_lab.report.tables import Table

    problem = read_problem(path)
    problem.slice_factor = slice_factor or problem.slice_factor
    if abs(problem.total_share - 1) > 0.01:
        typer.echo(
            f"warning: workload_distribution adds up to {problem.total_share:g}, not 1, "
            "which scales total_request_rate by as much",
            err=True,
        )
    answer = solve(problem)
    if not answer.optimal:
        typer.echo("warning: time ran out before this was proved to be the cheapest", err=True)
    if as_json:
        typer.echo(json.dumps({"cost_per_hour": answer.cost_per_hour, "replicas": answer.replicas}))
        return
    rows = [[name, str(count)] for name, count in answer.replicas.items()]
    table = Table(f"At slice factor {problem.slice_factor}", ["GPU", "replicas"], rows)
    print_tables(path.name, f"The cheapest mix costs ${answer.cost_per_hour:.2f}/h.", [table], [])


def _traffic(
    trace: str | None,
    rate: float | None,
    prompt_tokens: int | None,
    output_tokens: int | None,
    requests: int | None,
    seed: int,
) -> "Trace":
    from tokenyard_lab import traces
    from tokenyard_lab.planning.workloads import requests_to_check, steady

    if rate is not None and not 1e-3 <= rate <= 1e5:
        raise ValueError(f"--rate {rate:g}: give from 0.001 to 100,000 requests a second")
    if trace is None:
        if not (rate and prompt_tokens and output_tokens):
            raise ValueError("give a --trace, or --rate, --prompt-tokens and --output-tokens")
        lengths = [(1, prompt_tokens, output_tokens)]
        return steady(rate, lengths, requests or requests_to_check(rate), seed)
    if prompt_tokens or output_tokens:
        raise ValueError("a trace has its own lengths: leave out the token options")
    loaded = traces.load(trace, requests, seed)
    loaded = loaded.at_rate(rate) if rate else loaded
    if not loaded.duration_s:
        raise ValueError(f"{trace} has no rate: it needs two requests or more, and else --rate")
    return loaded


def _answer(
    question: "Question",
    subject: "Subject",
    title: str,
    as_json: bool,
    html_path: Path | None,
) -> None:
    from tokenyard_autoscaler.explain import describe
    from tokenyard_core.engines import Feature
    from tokenyard_lab.planning import output
    from tokenyard_lab.planning.disaggregation import SplitFleet, cheapest_split
    from tokenyard_lab.planning.fleets import Planner
    from tokenyard_lab.planning.kv_cache import compare_cache
    from tokenyard_lab.report.output import print_tables
    from tokenyard_lab.report.page import page

    def announce(fleet: "Candidate") -> None:
        typer.echo(f"Simulated {describe(fleet.replicas)}: {fleet.attainment:.1%} in SLO", err=True)

    def announce_split(fleet: SplitFleet) -> None:
        roles = f"prefill {fleet.prefill}, decode {fleet.decode}"
        typer.echo(f"Simulated {roles}: {fleet.attainment:.1%} in SLO", err=True)

    def announce_other_cache(fleet: "Candidate") -> None:
        typer.echo(f"Simulated {describe(fleet.replicas)} with another KV cache", err=True)

    planner = Planner(question, announce)
    found = planner.plan()
    notes = [*output.shape_notes(found.cheapest, question), *output.limit_notes(planner)]
    notes += output.problems(found)
    split = None
    if subject.split:
        roles = replace(question, offerings=subject.split_offerings)
        split = cheapest_split(roles, subject.split, planner.sizes, announce_split)
        notes.append(output.splitting_note(found, split, subject.split.split))
    cached, engine = None, subject.model.engine
    # A simulated engine stands in for vLLM.
    if subject.generates and (Feature.KV_CACHE in engine.features or engine.is_simulated):
        cached = compare_cache(question, found.cheapest, announce_other_cache)
        notes += cached.notes() if cached else []
    notes += subject.notes
    most_replicas = subject.model.spec.scaling.most_replicas
    if (fleet := found.cheapest.fleet) and (total := sum(fleet.replicas.values())) > most_replicas:
        notes.append(f"To let the autoscaler reach it, set scaling.maxReplicas to {total} or more.")
    if question.trace.duration_s < 60:
        notes.append("The traffic lasts under a minute, too short to fill a fleet: use more of it.")
    table = output.table(found, question)
    if as_json:
        more = {
            "split": output.split_as_json(found, split),
            "kv_cache": cached and cached.as_json(),
            "notes": notes,
        }
        typer.echo(json.dumps(output.as_json(found, question) | more, indent=2))
    else:
        print_tables(title, output.answer(found), [table], notes)
    if html_path:
        charts = list(output.cost_charts(planner, found, question))
        html = page(title, output.answer(found), notes, [table], charts)
        html_path.write_text(html, encoding="utf-8")
    if found.cheapest.problem:
        raise typer.Exit(1)
