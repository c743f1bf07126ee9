"""Outcomes of requests, and the figures drawn from them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Literal

import numpy as np

MOST_REFUSED = 0.01
"""A rate at which more is refused is no goodput, however well the rest is served."""
PROMPT_LENGTHS = {"<2k": 2000, "2-8k": 8000, "8-32k": 32_000, "32k+": inf}
"""Each class, and the tokens that its prompts stay under."""


@dataclass(frozen=True, slots=True)
class SLO:
    ttft_s: float = 2.0
    tpot_s: float = 0.05
    attainment: float = 0.9


@dataclass(slots=True)
class Outcome:
    """One request. Its times run from `arrival_s`, so they include any wait and any retries."""

    arrival_s: float
    status: Literal["ok", "shed", "failed"]
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    ttft_s: float | None = None
    total_s: float | None = None
    backend: str | None = None
    error: str | None = None
    retries: int = 0

    @property
    def was_refused(self) -> bool:
        """At least once, whatever became of its retries."""
        return self.status == "shed" or self.retries > 0

    @property
    def tpot_s(self) -> float | None:
        """The mean time per token after the first."""
        if self.ttft_s is None or self.total_s is None or self.output_tokens < 2:
            return None
        return (self.total_s - self.ttft_s) / (self.output_tokens - 1)

    def meets(self, slo: SLO) -> bool:
        in_time = self.ttft_s is not None and self.ttft_s <= slo.ttft_s
        return self.status == "ok" and in_time and (self.tpot_s or 0.0) <= slo.tpot_s


@dataclass(frozen=True, slots=True)
class Percentiles:
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Percentiles | None":
        known = [value for value in values if value is not None]
        return cls(*np.percentile(known, [50, 90, 99]).tolist()) if known else None


@dataclass(frozen=True, slots=True)
class LengthSummary:
    requests: int
    attainment: float
    refused_share: float


@dataclass(frozen=True, slots=True)
class Summary:
    requests: int
    refused_share: float
    """Refused at least once."""
    shed: int
    """Refused to the end."""
    failed: int
    attainment: float
    """The share of all requests sent that met the SLO. A shed or failed one is a miss."""
    token_attainment: float
    """The same, with each request weighed by its prompt's tokens."""
    by_prompt_length: Mapping[str, LengthSummary]
    offered_per_s: float | None
    """None, like the next two, if every request arrived at once."""
    within_slo_per_s: float | None
    tokens_within_slo_per_s: float | None
    ttft_s: Percentiles | None
    """Of the requests that were answered, like the next two."""
    tpot_s: Percentiles | None
    slowest_ttft_s: float
    """Shows a backlog that too few requests stand in to move a percentile."""
    cache_hit_share: float | None
    """Of prompt tokens. None if the endpoint never reported any."""
    backends: Mapping[str, int]
    errors: Mapping[str, int]

    def attains(self, slo: SLO) -> bool:
        """Whether its rate counts as goodput."""
        return self.attainment >= slo.attainment and self.refused_share <= MOST_REFUSED


def summarize(outcomes: Sequence[Outcome], slo: SLO) -> Summary:
    answered = [one for one in outcomes if one.status == "ok"]
    arrivals_s = [one.arrival_s for one in outcomes]
    span_s = max(arrivals_s, default=0.0) - min(arrivals_s, default=0.0)
    met = [one.prompt_tokens for one in answered if one.meets(slo)]
    cached = [one.cached_tokens for one in answered if one.cached_tokens is not None]
    prompt_tokens = sum(one.prompt_tokens for one in answered)
    return Summary(
        requests=len(outcomes),
        refused_share=sum(one.was_refused for one in outcomes) / (len(outcomes) or 1),
        shed=sum(one.status == "shed" for one in outcomes),
        failed=sum(one.status == "failed" for one in outcomes),
        attainment=len(met) / (len(outcomes) or 1),
        token_attainment=sum(met) / (sum(one.prompt_tokens for one in outcomes) or 1),
        by_prompt_length=_by_prompt_length(outcomes, slo),
        offered_per_s=len(outcomes) / span_s if span_s else None,
        within_slo_per_s=len(met) / span_s if span_s else None,
        tokens_within_slo_per_s=sum(met) / span_s if span_s else None,
        ttft_s=Percentiles.of(one.ttft_s for one in answered),
        tpot_s=Percentiles.of(one.tpot_s for one in answered),
        slowest_ttft_s=max((one.ttft_s or 0.0 for one in answered), default=0.0),
        cache_hit_share=sum(cached) / prompt_tokens if cached and prompt_tokens else None,
        backends=dict(sorted(Counter(one.backend for one in outcomes if one.backend).items())),
        errors=dict(Counter(one.error for one in outcomes if one.error).most_common()),
    )


def _by_prompt_length(outcomes: Sequence[Outcome], slo: SLO) -> dict[str, LengthSummary]:
    summaries, least = {}, 0.0
    for name, under in PROMPT_LENGTHS.items():
        if own := [one for one in outcomes if least <= one.prompt_tokens < under]:
            met, refused = sum(one.meets(slo) for one in own), sum(one.was_refused for one in own)
            summaries[name] = LengthSummary(len(own), met / len(own), refused / len(own))
        least = under
    return summaries


@dataclass(frozen=True, slots=True)
class Run:
    """One replay. Runs with the same label, at different rates, make a sweep."""

    label: str
    outcomes: Sequence[Outcome]
    send_lag_s: Percentiles | None = None
    """How late a live client sent its requests."""


@dataclass(frozen=True)
class Report:
    title: str
    slo: SLO
    runs: Sequence[Run]
    simulated: bool
    notes: Sequence[str] = ()

    @property
    def heading(self) -> str:
        return f"{self.title} (simulated)" if self.simulated else self.title

    @cached_property
    def sweeps(self) -> Mapping[str, Sequence[tuple[Run, Summary]]]:
        """Each label's runs, from the lowest rate to the highest."""
        sweeps: dict[str, list[tuple[Run, Summary]]] = {}
        for run in self.runs:
            sweeps.setdefault(run.label, []).append((run, summarize(run.outcomes, self.slo)))
        for sweep in sweeps.values():
            sweep.sort(key=lambda pair: pair[1].offered_per_s or 0.0)
        return sweeps

    @property
    def has_sweep(self) -> bool:
        return len(self.runs) > len(self.sweeps)

    def best_run(self, label: str) -> tuple[Run, Summary] | None:
        """The run at the highest rate that attained the SLO. That rate is the goodput."""
        passed = [pair for pair in self.sweeps[label] if pair[1].attains(self.slo)]
        return passed[-1] if passed else None
