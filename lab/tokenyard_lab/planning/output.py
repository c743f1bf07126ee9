"""A plan as a table, as JSON and as a plot."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from math import inf

from tokenyard_autoscaler.explain import describe
from tokenyard_autoscaler.observed import by_pool, label
from tokenyard_lab.planning.disaggregation import SplitFleet
from tokenyard_lab.planning.fleets import FleetComparison, Planner, Question, SearchResult
from tokenyard_lab.report.charts import Curve, amount_chart
from tokenyard_lab.report.tables import Table, duration
from tokenyard_lab.simulator import SimulatedOffering, Split
from tokenyard_lab.traces import Trace

_SLO_FACTORS = 0.25, 0.35, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 2.5, 3


def table(plan: FleetComparison, question: Question) -> Table:
    rows = []
    for name, result in _results(plan):
        if (fleet := result.fleet) is None:
            rows.append([name, "none", "-", "-", "-", "-"])
            continue
        extra = result.cost_per_hour / (plan.cheapest.cost_per_hour or inf) - 1
        rows.append(
            [
                name,
                describe(fleet.replicas),
                f"{fleet.cost_per_hour:.2f}",
                f"{_per_million_tokens(fleet.cost_per_hour, question.trace):.3f}",
                f"{fleet.attainment:.1%}",
                "misses" if result.problem else f"+{extra:.0%}" if extra > 0 else "-",
            ]
        )
    slo = question.slo
    targets = (("TTFT", slo.ttft_s), ("TPOT", slo.tpot_s))
    limits = ", ".join(f"{name} {duration(limit_s)}" for name, limit_s in targets if limit_s < inf)
    caption = f"SLO: {limits} for {slo.attainment * 100:g}% of requests; tokens count in and out"
    header = ["fleet", "replicas", "$/h", "$/M tokens", "in SLO", "extra cost"]
    missed = [at for at, (_, result) in enumerate(_results(plan)) if result.problem]
    return Table(caption, header, rows, None if plan.cheapest.problem else 0, missed)


def answer(plan: FleetComparison) -> str:
    fleet = plan.cheapest.fleet
    if fleet is None or plan.cheapest.problem:
        return f"No fleet meets the target. {plan.cheapest.problem}"
    cost = f"${fleet.cost_per_hour:.2f}/h"
    met = f"{fleet.attainment:.1%} of requests in SLO"
    return f"The cheapest fleet is {describe(fleet.replicas)}, for {cost}, with {met}."


def problems(plan: FleetComparison) -> list[str]:
    results = list(_results(plan))[1 if len(plan.alone) == 1 else 0 :]
    return [f"{name}: {result.problem}" for name, result in results if result.problem]


def as_json(plan: FleetComparison, question: Question) -> dict[str, object]:
    alone = {pool: result_as_json(each, question) for pool, each in plan.alone.items()}
    return result_as_json(plan.cheapest, question) | {"alone": alone}


def result_as_json(result: SearchResult, question: Question | None) -> dict[str, object]:
    """A Model that was refused has no question."""
    fleet, offered = result.fleet, question.offerings if question else ()
    replicas = fleet.replicas if fleet else {}
    per_million = fleet and question and _per_million_tokens(fleet.cost_per_hour, question.trace)
    return {
        "cost_per_hour": fleet and fleet.cost_per_hour,
        "replicas": by_pool(replicas),
        "offerings": [
            _offering_as_json(it, replicas[it.name]) for it in offered if it.name in replicas
        ],
        "cost_per_million_tokens": per_million,
        "simulated_attainment": fleet and fleet.attainment,
        "problem": result.problem,
    }


def _offering_as_json(each: SimulatedOffering, replicas: int) -> dict[str, object]:
    return {
        "name": each.name,
        "pool": each.pool.name,
        "parallelism": asdict(each.offering.shape),
        "gpus_per_replica": each.offering.gpus,
        "context_tokens": each.profile.longest_tokens,
        "replicas": replicas,
    }


def shape_notes(result: SearchResult, question: Question) -> list[str]:
    replicas = result.fleet.replicas if result.fleet else {}
    return [
        f"A replica on {label(each.name)} has parallelism {each.offering.shape}, and holds a "
        f"context of {each.profile.longest_tokens:,} tokens."
        for each in question.offerings
        if each.name in replicas
    ]


def limit_notes(planner: Planner) -> list[str]:
    note = (
        f"{planner.past_limit:,} requests are longer than the {planner.limit_tokens:,} tokens that "
        "the model can be served with. They would be refused, and count as misses."
    )
    return [note] if planner.past_limit else []


def splitting_note(plan: FleetComparison, split: SplitFleet | None, how: Split) -> str:
    way = f"KV moving at {how.bytes_per_s / 1e9:g} GB/s" + " through the cache" * how.through_cache
    if split is None:
        return f"Splitting prefill from decode is not cheaper: with {way}, no split met the SLO."
    fleet = f"prefill {split.prefill} and decode {split.decode}, ${split.cost_per_hour:.2f}/h"
    if split.cost_per_hour < plan.cheapest.cost_per_hour:
        return f"Splitting prefill from decode is cheaper: {fleet}, with {way}."
    return f"Splitting prefill from decode is not cheaper: at best {fleet}, with {way}."


def split_as_json(plan: FleetComparison, split: SplitFleet | None) -> dict[str, object] | None:
    if split is None:
        return None
    return {
        "cheaper": split.cost_per_hour < plan.cheapest.cost_per_hour,
        "cost_per_hour": split.cost_per_hour,
        "prefill": {split.prefill.kind.pool.name: split.prefill.replicas},
        "decode": {split.decode.kind.pool.name: split.decode.replicas},
        "offerings": {"prefill": split.prefill.kind.name, "decode": split.decode.kind.name},
        "simulated_attainment": split.attainment,
    }


def cost_charts(planner: Planner, plan: FleetComparison, question: Question) -> Iterator[str]:
    """What each of the table's fleets would come to, were one target tighter or looser."""
    choices = {f"only {pool}": names for pool, names in question.pools.items()}
    if len(choices) > 1:
        choices["cheapest"] = [each.name for each in question.offerings]
    slo, results = question.slo, dict(_results(plan))
    margins = {title: planner.margin_of(names, results[title]) for title, names in choices.items()}
    by_target = {
        "TPOT": {f * slo.tpot_s: replace(slo, tpot_s=f * slo.tpot_s) for f in _SLO_FACTORS},
        "TTFT": {f * slo.ttft_s: replace(slo, ttft_s=f * slo.ttft_s) for f in _SLO_FACTORS},
    }
    for target, slos in by_target.items():
        if inf in slos:
            continue
        series = []
        for title, names in choices.items():
            known, points = results[title].cost_per_hour, []
            for factor, (limit_s, each) in zip(_SLO_FACTORS, slos.items(), strict=True):
                fleet = planner.predicted(names, each, margins[title])
                cost = fleet.cost_per_hour if fleet else inf
                # What was simulated bounds the rest: a looser target never costs more.
                cost = known if factor == 1 else (max if factor < 1 else min)(cost, known)
                points += [(1000 * limit_s, cost)] if cost < inf else []
            series.append(Curve(title, points))
        # A barely reachable target costs so much that it would flatten every other curve.
        ceiling = 6 * min((cost for one in series for _, cost in one.points), default=0) or inf
        ceiling = max(ceiling, plan.cheapest.cost_per_hour)
        shown = [Curve(s.name, [p for p in s.points if p[1] <= ceiling]) for s in series]
        yield amount_chart(f"Predicted $/h against {target}", f"{target} target, ms", shown)


def _results(plan: FleetComparison) -> Iterator[tuple[str, SearchResult]]:
    yield "cheapest", plan.cheapest
    yield from ((f"only {pool}", result) for pool, result in plan.alone.items())


def _per_million_tokens(cost_per_hour: float, trace: Trace) -> float:
    tokens = sum(one.prompt_tokens + one.output_tokens for one in trace.requests)
    return cost_per_hour * trace.duration_s / 3600 / tokens * 1e6
