"""Keeps one size of request from paying for the others.

The fewest misses are had by letting the costliest requests miss every time. That is allowed only
within the Model's error budget: once more of a size are late than that, its misses count for more.
"""

from tokenyard_core.wire.demand import PROMPT_CLASSES, prompt_class

_LATE_REMEMBERED = 3.0
"""A share is taken over as many requests as the budget allows this many late ones in."""
_LEAST_GAIN = 0.01
_NEGLIGIBLE = 1e-6
"""With no more than this late, a fleet is spared the counting."""
_MOST_WEIGHT = 3.0


class SizeBudgets:
    """The share of each size that has lately been late. A router keeps one for its whole life."""

    def __init__(self) -> None:
        self.budget = 0.1
        """The share of requests that may miss."""
        self._late_shares = [0.0] * PROMPT_CLASSES
        self._late_share = 0.0

    def weight(self, prompt_tokens: float) -> float:
        """How many misses this request's counts for. Where all sizes do badly, none is favoured."""
        if self._late_share < _NEGLIGIBLE:
            return 1.0
        share = self._late_shares[prompt_class(int(prompt_tokens))]
        if share <= self.budget or share <= self._late_share:
            return 1.0
        return min(share / max(self.budget, self._late_share), _MOST_WEIGHT)

    def count(self, prompt_tokens: float, is_late: bool) -> None:
        if not is_late and self._late_share < _NEGLIGIBLE:
            return
        size, late = prompt_class(int(prompt_tokens)), float(is_late)
        gain = max(self.budget / _LATE_REMEMBERED, _LEAST_GAIN)
        self._late_shares[size] += gain * (late - self._late_shares[size])
        # All sizes together see more requests in the same time.
        self._late_share += gain / 4 * (late - self._late_share)
