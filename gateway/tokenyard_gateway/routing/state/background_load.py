"""The flex and batch requests on one replica.

They are kept apart from its other figures, so that no policy steers an online request away from
work that would be evicted for it. Only what must know an engine's true pace adds the two.
"""

from math import exp
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenyard_gateway.routing.state.replica import InFlightRequest

SHARE_WINDOW_S = 8.0


class BackgroundLoad:
    """A `Replica` owns one for its whole life. `steps` is always that replica's step counter."""

    def __init__(self) -> None:
        self.running: dict[InFlightRequest, None] = {}
        """From every gateway, oldest first."""
        self.prefilling: dict[InFlightRequest, None] = {}
        """Those of them that are yet to show a first token."""
        self.context_tokens = 0.0
        self._prefilled_at = self._recent_prefill_s = self._last_placed_at = 0.0

    @property
    def streams(self) -> int:
        return len(self.running) - len(self.prefilling)

    def backlog_s(self, now: float) -> float:
        """Of prefill. An overdue first token shows a wait that the model lacks, as for a slot."""
        untimed_s = max(self._prefilled_at - now, 0.0)
        for head in self.prefilling:
            return max(untimed_s, now - head.due_at)
        return untimed_s

    def prefill_share(self, now: float) -> float:
        fading = exp(min(self._last_placed_at - now, 0.0) / SHARE_WINDOW_S)
        return self._recent_prefill_s * fading / SHARE_WINDOW_S

    def add(self, sent: "InFlightRequest", steps: float, now: float) -> None:
        self.running[sent] = None
        self.context_tokens += sent.prompt_tokens
        self._prefilled_at = max(self._prefilled_at, now) + sent.prefill_s
        self._recent_prefill_s = self.prefill_share(now) * SHARE_WINDOW_S + sent.prefill_s
        self._last_placed_at = now
        sent.step_mark = steps
        if sent.request.streamed and sent.request.generates:
            self.prefilling[sent] = None

    def first_token(self, sent: "InFlightRequest", steps: float, now: float) -> None:
        del self.prefilling[sent]
        sent.step_mark = steps
        if sent is next(reversed(self.running)):
            self._prefilled_at = now

    def remove(self, sent: "InFlightRequest", steps: float, now: float) -> None:
        del self.running[sent]
        self.context_tokens -= self.tokens_of(sent, steps)
        self.prefilling.pop(sent, None)
        if sent.first_token_at is None and now < sent.due_at:
            self._prefilled_at -= min(sent.prefill_s, sent.due_at - now)
        if not self.running:
            self.context_tokens = self._prefilled_at = 0.0

    def tokens_of(self, sent: "InFlightRequest", steps: float) -> float:
        return sent.prompt_tokens + (0.0 if sent in self.prefilling else steps - sent.step_mark)

    def recount(self, steps: float) -> None:
        """From the tokens really seen, where there are any."""
        for sent in self.running:
            if sent.output_tokens:
                sent.step_mark = steps - sent.output_tokens
        self.context_tokens = sum(self.tokens_of(sent, steps) for sent in self.running)
