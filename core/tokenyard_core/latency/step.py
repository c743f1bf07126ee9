"""The time of one engine step, from what is in the batch."""

from dataclasses import dataclass
from math import sqrt
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Tokens = TypeVar("Tokens", float, "NDArray[np.float64]")
"""One request's count, or an array with a count for each of several."""


@dataclass(frozen=True, slots=True)
class StepModel:
    """The speed of one model on one kind of replica. Every coefficient is in seconds."""

    base_s: float
    """Per step: reading the weights, and launch overhead."""
    prefill_token_s: float
    """Per prompt token computed in the step."""
    sequence_s: float = 0.0
    """Per sequence that decodes a token in the step."""
    context_token_s: float = 0.0
    """Per token of context that the decoding sequences read."""
    attention_s: float = 0.0
    """Per pair of a prefilled token and an earlier token that it attends to."""
    experts_s: float = 0.0
    """Per square root of the sequences: a larger batch reads more of a sparse model's experts."""

    @property
    def least_s(self) -> float:
        """What a step takes before any tokens: its fixed cost, with one sequence's experts."""
        return self.base_s + self.experts_s

    def step_s(
        self,
        prefill_tokens: float = 0,
        sequences: float = 0,
        context_tokens: float = 0,
        attention_pairs: float = 0,
    ) -> float:
        return (
            self.base_s
            + self.prefill_token_s * prefill_tokens
            + self.sequence_s * sequences
            + self.context_token_s * context_tokens
            + self.attention_s * attention_pairs
            + self.experts_s * sqrt(sequences)
        )

    def scaled(self, factor: float) -> "StepModel":
        """The same replica, taking `factor` times as long over everything."""
        return StepModel(*(getattr(self, name) * factor for name in self.__slots__))

    def prefill_s(self, new_tokens: Tokens, cached_tokens: Tokens) -> Tokens:
        """What computing `new_tokens` of a prompt, after `cached_tokens`, adds to its steps."""
        pairs = attention_pairs(new_tokens, cached_tokens)
        return self.prefill_token_s * new_tokens + self.attention_s * pairs

    def decode_s(self, context_tokens: Tokens) -> Tokens:
        """What one more decoding sequence adds to each step."""
        return self.sequence_s + self.context_token_s * context_tokens


def attention_pairs(new_tokens: Tokens, cached_tokens: Tokens) -> Tokens:
    """The query-key pairs in prefilling `new_tokens` after `cached_tokens`, under a causal mask.

    The pairs of a prompt's chunks add up to those of the whole prompt.
    """
    return new_tokens * (cached_tokens + new_tokens / 2)
