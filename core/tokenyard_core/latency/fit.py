"""Refits a `StepModel` from timed spans of an engine's work.

A span is any stretch whose length and contents are known: a request's wait for its first token,
its decoding, or a row of a benchmark. Its time is the sum of the steps in it, plus a fixed
overhead if it includes a round trip.

The fit minimises a robust loss on log(observed / predicted), over the logarithms of the
coefficients. So coefficients stay positive, a millisecond engine and a minute-long CPU prefill
are the same problem, and an outlier's pull is bounded. The prior says "this shape, at any scale":
it lets all coefficients move together almost freely, the prefill and decode groups less so, and
single ones least. One span therefore sets the scale, and terms that traffic never separates keep
their proportions.
"""

from dataclasses import astuple
from math import sqrt
from typing import NamedTuple

import numpy as np

from tokenyard_core.latency.step import StepModel

GENERIC_PRIOR = StepModel(
    base_s=0.01,
    prefill_token_s=4e-5,
    sequence_s=3e-5,
    context_token_s=6e-8,
    attention_s=1e-9,
    experts_s=2e-4,
)
"""The proportions of a mid-sized model on a data-centre GPU, for when nothing is known."""

_WINDOW = 384
_PRIOR_OVERHEAD_S = 0.005
_TYPICAL_ERROR = 0.15
_LEARNED_AFTER_SPANS = 24
_MAX_SPANS_BETWEEN_FITS = 64


class Span(NamedTuple):
    """Totals over a stretch of steps."""

    steps: float
    prefill_tokens: float = 0.0
    sequences: float = 0.0
    context_tokens: float = 0.0
    attention_pairs: float = 0.0
    round_trips: float = 0.0

    def terms(self) -> tuple[float, ...]:
        """What each of `StepModel`'s coefficients multiplies, then the overhead."""
        return (*self[:5], sqrt(self.steps * self.sequences), self.round_trips)

    def could_take(self, elapsed_s: float) -> bool:
        """False for a measurement that cannot be real, such as one with a NaN in it."""
        return 1e-9 < elapsed_s < 1e9 and self.steps >= 1 and min(self) >= 0 and sum(self) < 1e18


def _prior_precision() -> np.ndarray:
    decode = np.array([1.0, 0, 1, 1, 0, 1, 0])
    prefill = np.array([0.0, 1, 0, 0, 1, 0, 0])
    groups = np.outer(decode, decode) + np.outer(prefill, prefill)
    alone = np.diag(np.square([0.5, 0.5, 1.0, 0.8, 1.0, 1.5, 1.0]))
    return np.linalg.inv(9.0 + groups + alone)


_PRIOR_PRECISION = _prior_precision()


class OnlineFit:
    """The model that best explains the last `_WINDOW` spans, which is how it follows drift."""

    def __init__(self, prior: StepModel | None = None) -> None:
        self.model = prior or GENERIC_PRIOR
        self.overhead_s = _PRIOR_OVERHEAD_S
        """What a request costs outside the engine's steps: network, parsing, tokenizing."""
        self.spans_seen = 0
        self.learned = False
        """Whether enough has been seen to refuse a request on this model's word."""
        # A coefficient of zero has no logarithm, and could never grow.
        floor = np.array(astuple(GENERIC_PRIOR)) * self.model.base_s / GENERIC_PRIOR.base_s / 10
        given = np.array(astuple(self.model))
        self._log_prior = np.log([*np.where(given > 0, given, floor), _PRIOR_OVERHEAD_S])
        self._log_coefficients = self._log_prior.copy()
        self._spans = np.zeros((_WINDOW, len(self._log_prior)))
        self._elapsed_s = np.zeros(_WINDOW)
        self._next_fit_at = 1

    def predict_s(self, span: Span) -> float:
        model = self.model
        return (
            model.base_s * span.steps
            + model.prefill_token_s * span.prefill_tokens
            + model.sequence_s * span.sequences
            + model.context_token_s * span.context_tokens
            + model.attention_s * span.attention_pairs
            + model.experts_s * sqrt(span.steps * span.sequences)
            + self.overhead_s * span.round_trips
        )

    def add(self, span: Span, elapsed_s: float) -> None:
        """Learn from one span. Refits after each at first, then ever less often."""
        if not span.could_take(elapsed_s):
            return
        row = self.spans_seen % len(self._elapsed_s)
        self._spans[row] = span.terms()
        self._elapsed_s[row] = elapsed_s
        self.spans_seen += 1
        self.learned = self.spans_seen >= _LEARNED_AFTER_SPANS
        if self.spans_seen >= self._next_fit_at:
            self.refit()

    def forget(self) -> None:
        """Drop every span, because the engine has changed."""
        self.spans_seen, self.learned, self._next_fit_at = 0, False, 1

    def refit(self) -> None:
        """Run a few Gauss-Newton steps from the last solution."""
        count = min(self.spans_seen, len(self._elapsed_s))
        if not count:
            return
        spans, log_elapsed = self._spans[:count], np.log(self._elapsed_s[:count])
        solution = self._log_coefficients
        for _ in range(12):
            terms = spans * np.exp(solution)
            predicted = terms.sum(axis=1)
            residuals = log_elapsed - np.log(predicted)
            spread = max(1.5 * float(np.sort(np.abs(residuals))[count // 2]), 0.02)
            cauchy_weights = 1 / (1 + np.square(residuals / (2 * spread)))
            # A handful of spans can be fitted exactly, which says little about the noise.
            variance = (count * min(spread, 0.5) ** 2 + 8 * _TYPICAL_ERROR**2) / (count + 8)
            jacobian = terms / predicted[:, None]
            weighted = jacobian.T * (cauchy_weights / variance)
            step = np.linalg.solve(
                weighted @ jacobian + _PRIOR_PRECISION,
                weighted @ residuals - _PRIOR_PRECISION @ (solution - self._log_prior),
            )
            largest = float(np.abs(step).max())
            solution = solution + step / max(largest, 1.0)
            if largest < 0.1:
                break
        self._log_coefficients = solution
        *coefficients, self.overhead_s = np.exp(solution).tolist()
        self.model = StepModel(*coefficients)
        self._next_fit_at = self.spans_seen + min(1 + self.spans_seen // 6, _MAX_SPANS_BETWEEN_FITS)
