"""What is wrong with a fleet, judged from its overview. The dashboard and `status` both show it."""

from collections.abc import Iterator
from math import floor

from msgspec import structs

from tokenyard_core.wire.overview import Alert, Health, ModelView, Overview, PodView

_WORST_FIRST: tuple[Health, ...] = ("failing", "degraded", "starting", "ok", "resting")
_ON_ITS_WAY = ("ReadingSource", "Downloading", "Loading", "Starting")
_AT_REST = ("Ready", "Scaling", "RolloutQueued", "ScaledToZero", "Asleep")
_NOTICEABLE_SHARE = 0.01
_POD_FAULTS = {
    "timeout": "is hung",
    "unreachable": "does not answer",
    "unauthorized": "refuses the gateway's key",
    "error": "gives server errors",
    "lost": "drops requests",
    "slow": "is far slower than its peers",
    "failed": "cannot start",
}


def is_faulty(pod: PodView) -> bool:
    return pod.state in _POD_FAULTS


def floored_percent(share: float) -> float:
    """To one decimal. Rounding up would show a target as met, or a few misses as none."""
    return floor(1000 * share + 1e-9) / 10


def trouble_first(overview: Overview) -> Overview:
    """With its judged models in order, and the alerts."""
    models = sorted(overview.models, key=lambda it: (_WORST_FIRST.index(it.health), it.name))
    alerts = sorted(_alerts(overview), key=lambda it: _WORST_FIRST.index(it.health))
    return structs.replace(overview, models=models, alerts=alerts)


def judged(model: ModelView) -> ModelView:
    findings = sorted(_findings(model), key=lambda it: _WORST_FIRST.index(it[0]))
    health, state, _ = findings[0]
    problems = [words for _, _, words in findings if words]
    return structs.replace(model, health=health, state=state, problems=problems)


def _findings(model: ModelView) -> Iterator[tuple[Health, str, str]]:
    """Of those that are equally bad, the first names the state."""
    faulty = [pod for pod in model.pods if is_faulty(pod)]
    can_serve = len(faulty) < len(model.pods)
    if model.reason not in (*_AT_REST, *_ON_ITS_WAY):
        yield "degraded" if can_serve else "failing", model.reason, model.message
    for pod in faulty:
        words = f"{pod.name} {_POD_FAULTS[pod.state]}."
        yield ("degraded", "Degraded", words) if can_serve else ("failing", "Down", words)
    yield from _traffic_findings(model)
    states = {pod.state for pod in model.pods}
    if model.reason in _ON_ITS_WAY:
        yield "starting", model.reason, model.message
    elif not model.pods:
        yield "resting", model.reason, ""
    elif states <= {"cold", "starting"}:
        yield "starting", "Starting", ""
    elif any(it.ready < it.wanted for it in model.offerings):
        yield "starting", "Scaling", ""
    elif states == {"asleep"}:
        yield "resting", "Asleep", ""
    else:
        yield "ok", model.reason, ""


def _traffic_findings(model: ModelView) -> Iterator[tuple[Health, str, str]]:
    traffic = model.traffic
    of_all = f"of the last minute's {traffic.requests:,}"
    if traffic.failed > _NOTICEABLE_SHARE * traffic.requests:
        health: Health = "failing" if 2 * traffic.failed > traffic.requests else "degraded"
        yield health, "Errors", f"{traffic.failed:,} {of_all} failed."
    if traffic.refused > _NOTICEABLE_SHARE * traffic.requests:
        yield "degraded", "Overloaded", f"It refused {traffic.refused:,} {of_all}."
    if traffic.attainment is not None and traffic.attainment < model.slo_attainment:
        share, goal = floored_percent(traffic.attainment), 100 * model.slo_attainment
        yield "degraded", "MissingSLO", f"{share:g}% met the SLO, and {goal:g}% should."


def _alerts(overview: Overview) -> Iterator[Alert]:
    if overview.is_partial:
        words = "A backend or the cluster has yet to say what it serves, so models may be missing."
        yield Alert("fleet", "failing", words)
    for node, findings in overview.gpu_faults.items():
        for it in findings:
            yield Alert("gpu", "failing" if it.drain else "degraded", f"Node {node}, GPU {it}.")
    for tenant in overview.tenants:
        if (budget := tenant.budget) and budget.spent is not None and budget.spent >= budget.amount:
            words = f"The tenant {tenant.name} has spent its budget, until {budget.renews_on}."
            yield Alert("tenant", "degraded", words)
        elif tenant.limited:
            words = f"The tenant {tenant.name} is at a limit: {tenant.limited:,} refused"
            yield Alert("tenant", "degraded", f"{words} in the last minute.")
