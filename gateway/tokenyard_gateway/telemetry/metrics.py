"""Counters of what happened to requests. Label values come from the fleet, never from a client."""

from collections import Counter, deque
from collections.abc import Iterator

from tokenyard_gateway.routing.types import Usage
from tokenyard_gateway.telemetry.exposition import Histogram, counter, histogram, labels

_TTFT_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)
_TPOT_BUCKETS_S = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1)
_DURATION_BUCKETS_S = (0.05, 0.25, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_ATTAINMENT_WINDOW = 1000
_USUAL_OUTPUT_TOKENS = 256
_LABELLED_COUNTERS = {
    "tokens": ("tokens", "kind", "Tokens charged: prompt, cached or output."),
    "slo_requests": ("slo", "result", "Requests that met or missed the SLO."),
    "hand_overs": ("remote_prefills", "result", "Prompts for prefill pods: done, skipped, failed."),
}
_COUNTERS = {
    "retries": "Attempts repeated before the first token.",
    "resumes": "Streams continued on another pod.",
    "evictions": "Flex and batch requests stopped to make room for online ones.",
    "ejections": "Times that a pod was taken out of routing.",
}
_HISTOGRAMS = {
    "ttft": "Time to a stream's first token.",
    "tpot": "A stream's mean time per later token.",
    "duration": "Time to a whole answer.",
}


class Metrics:
    """A gateway's counters. A model's series last until the model is removed."""

    def __init__(self) -> None:
        self.refused: Counter[int] = Counter()
        """By status."""
        self._models: dict[str, ModelMetrics] = {}

    def for_model(self, name: str) -> "ModelMetrics":
        self._models[name] = ModelMetrics(name)
        return self._models[name]

    def forget(self, model: str) -> None:
        del self._models[model]

    def count_refusal(self, status: int) -> None:
        self.refused[status] += 1

    def lines(self) -> Iterator[str]:
        """Requests may run between any two, so whatever they can resize is copied first."""
        models = list(self._models.values())
        yield from counter(
            "requests",
            "Requests by final status; 499 is a client that left.",
            (
                (f"{labels(endpoint=endpoint)},{it.label},{labels(status=str(status))}", count)
                for it in models
                for (endpoint, status), count in list(it.requests.items())
            ),
        )
        for name, (field, label, text) in _LABELLED_COUNTERS.items():
            samples = (
                (f'{it.label},{label}="{value}"', count)
                for it in models
                for value, count in list(getattr(it, field).items())
            )
            yield from counter(name, text, samples)
        for name, text in _COUNTERS.items():
            yield from counter(name, text, ((it.label, getattr(it, name)) for it in models))
        for name, text in _HISTOGRAMS.items():
            series = ((it.label, getattr(it, name)) for it in models)
            yield from histogram(f"{name}_seconds", text, series)
        yield from counter(
            "refused_requests",
            "Requests refused before they were matched to a model.",
            [(labels(status=str(status)), count) for status, count in self.refused.items()],
        )


class ModelMetrics:
    """One model's counters, which its `LiveModel` keeps. Only the event loop touches them."""

    def __init__(self, model: str) -> None:
        self.label = labels(model=model)
        self.requests: Counter[tuple[str, int]] = Counter()
        self.tokens = {"prompt": 0, "cached": 0, "output": 0}
        self.slo = {"met": 0, "missed": 0}
        self.remote_prefills: dict[str, int] = {}
        self.retries = 0
        self.resumes = 0
        self.evictions = 0
        self.ejections = 0
        self.ttft = Histogram(_TTFT_BUCKETS_S)
        self.tpot = Histogram(_TPOT_BUCKETS_S)
        self.duration = Histogram(_DURATION_BUCKETS_S)
        self._answered_tokens = 0
        self._recent: deque[bool] = deque(maxlen=_ATTAINMENT_WINDOW)
        self._ttft_target_s: float | None = None
        self._tpot_target_s: float | None = None
        self.attainment_target: float | None = None

    def set_targets(
        self, ttft_s: float | None, tpot_s: float | None, attainment: float | None
    ) -> None:
        if (ttft_s, tpot_s) != (self._ttft_target_s, self._tpot_target_s):
            self._recent.clear()
        self._ttft_target_s, self._tpot_target_s = ttft_s, tpot_s
        self.attainment_target = attainment

    @property
    def attainment(self) -> float | None:
        return sum(self._recent) / len(self._recent) if self._recent else None

    def count(self, endpoint: str, status: int, usage: Usage | None) -> None:
        self.requests[endpoint, status] += 1
        if usage is not None and usage.plausible():
            tokens = self.tokens
            tokens["prompt"] += usage.prompt_tokens
            tokens["cached"] += usage.cached_tokens or 0
            tokens["output"] += usage.output_tokens

    def count_remote_prefill(self, result: str) -> None:
        self.remote_prefills[result] = self.remote_prefills.get(result, 0) + 1

    def answered(self, ttft_s: float | None, total_s: float, output_tokens: int) -> bool | None:
        """Returns whether it met the SLO, or None if it is not judged."""
        self.duration.observe(total_s)
        self._answered_tokens += output_tokens
        if ttft_s is not None:
            self.ttft.observe(ttft_s)
            if output_tokens > 1:
                self.tpot.observe((total_s - ttft_s) / (output_tokens - 1))
        return self._judge(self.is_in_time(ttft_s, total_s, output_tokens))

    def likely_output_tokens(self, limit: int | None) -> int:
        """For an answer that was never seen: the mean of those that were, within its limit."""
        answers = sum(self.duration.counts)
        usual = self._answered_tokens // answers if answers else _USUAL_OUTPUT_TOKENS
        return min(usual, limit or usual)

    def failed(self, *, streamed: bool) -> bool | None:
        """A miss only where an answer would be judged, or failures would be all that counts."""
        ttft_s, tpot_s = self._ttft_target_s, self._tpot_target_s
        is_judged = (ttft_s or tpot_s) if streamed else (ttft_s and tpot_s)
        return self._judge(False if is_judged else None)

    def is_in_time(self, ttft_s: float | None, total_s: float, output_tokens: int) -> bool | None:
        """An unstreamed answer has no `ttft_s`. It is held to the sum of both targets, if set."""
        later_tokens = max(0, output_tokens - 1)
        ttft_target_s, tpot_target_s = self._ttft_target_s, self._tpot_target_s
        if ttft_s is None:
            if not (ttft_target_s and tpot_target_s):
                return None
            return total_s <= ttft_target_s + tpot_target_s * later_tokens
        if not (ttft_target_s or tpot_target_s):
            return None
        tpot_s = (total_s - ttft_s) / later_tokens if later_tokens else 0.0
        return ttft_s <= (ttft_target_s or ttft_s) and tpot_s <= (tpot_target_s or tpot_s)

    def _judge(self, met: bool | None) -> bool | None:
        if met is not None:
            self._recent.append(met)
            self.slo["met" if met else "missed"] += 1
        return met
