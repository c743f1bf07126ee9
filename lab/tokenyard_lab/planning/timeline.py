"""Autoscaled replays as a table, as JSON and as plots over time."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from tokenyard_autoscaler.observed import by_pool, label
from tokenyard_lab.report import SLO, summarize
from tokenyard_lab.report.charts import Curve, amount_chart, share_chart
from tokenyard_lab.report.tables import Table
from tokenyard_lab.simulator import History
from tokenyard_lab.traces import Trace

_MOST_SLICES, _REQUESTS_PER_SLICE = 120, 40


@dataclass(frozen=True, slots=True)
class Timelines:
    trace: Trace
    slo: SLO
    histories: Mapping[str, History]
    """By the name of the policy."""
    replica_prices: Mapping[str, float | None]

    def table(self) -> Table:
        rows = []
        for name, history in self.histories.items():
            summary, cost = summarize(history.outcomes, self.slo), self._cost(history)
            totals = [sum(moment.paid.values()) for moment in history.moments]
            rows.append(
                [
                    *(name, f"{summary.attainment:.1%}", str(summary.shed), str(summary.failed)),
                    f"{min(totals)} to {max(totals)}",
                    f"{sum(history.replica_hours.values()):.2f}",
                    "-" if cost is None else f"{cost:.2f}",
                ]
            )
        header = ["scaling", "in SLO", "shed", "failed", "replicas", "replica hours", "cost $"]
        names, met = list(self.histories), self._cheapest_first()
        best = names.index(met[0]) if met and len(names) > 1 else None
        missed = [at for at, name in enumerate(names) if name not in met]
        return Table("Replicas are paid for while they start and drain", header, rows, best, missed)

    def answer(self) -> str:
        target, is_one = f"the target of {self.slo.attainment * 100:g}%", len(self.histories) == 1
        met = self._cheapest_first()
        name = met[0] if met else max(self.histories, key=self._attainment)
        cost = self._cost(self.histories[name])
        reached = f"{self._attainment(name):.1%} in SLO" + (f" for ${cost:.2f}" if cost else "")
        if is_one:
            return f"{name} {'met' if met else 'missed'} {target}, with {reached}."
        if not met:
            return f"Every scaling missed {target}. The nearest is {name}, with {reached}."
        return f"The cheapest scaling that met {target} is {name}, with {reached}."

    def _cheapest_first(self) -> list[str]:
        """Those that met the target."""
        met = [name for name in self.histories if self._attainment(name) >= self.slo.attainment]
        hours = {name: sum(self.histories[name].replica_hours.values()) for name in met}
        return sorted(met, key=lambda name: self._cost(self.histories[name]) or hours[name])

    def _attainment(self, name: str) -> float:
        outcomes = self.histories[name].outcomes
        return sum(each.meets(self.slo) for each in outcomes) / (len(outcomes) or 1)

    def as_json(self) -> list[dict[str, object]]:
        return [
            {
                "label": name,
                **asdict(summarize(history.outcomes, self.slo)),
                "cost": self._cost(history),
                "replica_hours": by_pool(history.replica_hours),
                "replicas": [
                    {**moment._asdict(), "paid": by_pool(moment.paid), "offerings": moment.paid}
                    for moment in history.moments
                ],
                "decisions": [
                    {"at_s": at_s, "reason": why.reason, "message": why.message}
                    for at_s, why in history.decisions
                ],
            }
            for name, history in self.histories.items()
        ]

    def charts(self) -> Iterator[str]:
        arrivals_min = np.array([request.arrival_s for request in self.trace.requests]) / 60
        slices = min(max(len(arrivals_min) // _REQUESTS_PER_SLICE, 1), _MOST_SLICES)
        counts, edges = np.histogram(arrivals_min, slices)
        middles = (edges[1:] + edges[:-1]) / 2
        load = list(zip(middles, counts / np.diff(edges) / 60, strict=True))
        yield amount_chart("Requests a second", "minutes", [Curve("offered", load)])
        replicas, attainment = [], []
        for name, history in self.histories.items():
            for offering in (each for each, hours in history.replica_hours.items() if hours):
                title = f"{name} on {label(offering)}" if len(history.replica_hours) > 1 else name
                replicas.append(Curve(title, self._staircase(history, offering)))
            met = [float(outcome.meets(self.slo)) for outcome in history.outcomes]
            hits = np.histogram(arrivals_min, edges, weights=met)[0]
            shares = [(x, hit / n) for x, hit, n in zip(middles, hits, counts, strict=True) if n]
            attainment.append(Curve(name, shares))
        yield amount_chart("Replicas paid for", "minutes", replicas)
        yield share_chart("In SLO", "minutes", attainment, target_share=self.slo.attainment)

    def _staircase(self, history: History, offering: str) -> list[tuple[float, float]]:
        end_s = self.trace.duration_s
        moments = [moment for moment in history.moments if moment.at_s <= end_s]
        ends_s = [*(moment.at_s for moment in moments[1:]), end_s]
        return [
            (at_s / 60, moment.paid.get(offering, 0))
            for moment, until_s in zip(moments, ends_s, strict=True)
            for at_s in (moment.at_s, until_s)
        ]

    def _cost(self, history: History) -> float | None:
        total = 0.0
        for offering, hours in history.replica_hours.items():
            if (price := self.replica_prices[offering]) is None:
                return None
            total += price * hours
        return total
