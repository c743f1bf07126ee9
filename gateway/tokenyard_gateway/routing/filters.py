"""Which replicas can take a request at all: those that are in service, fit it, and may adapt."""

from collections.abc import Collection, Iterable
from math import inf

from tokenyard_gateway.routing.policies.base import MatchedRequest
from tokenyard_gateway.routing.state.replica import Replica
from tokenyard_gateway.routing.types import MAX_TOKENS

_ESTIMATE_MARGIN = 1.25
"""A token count guessed from bytes must fit a context with this much to spare."""


def context_needed(matched: MatchedRequest, most_tokens: int) -> int | None:
    """For the prompt and the answer, or None if that is surely more than `most_tokens`."""
    answer_tokens = matched.request.max_output_tokens or 1
    if matched.prompt_tokens / _margin(matched) + answer_tokens > most_tokens:
        return None
    return min(int(matched.prompt_tokens) + answer_tokens, most_tokens)


def _margin(matched: MatchedRequest) -> float:
    return 1.0 if matched.request.prompt_tokens else _ESTIMATE_MARGIN


class Candidates:
    """Make a new one whenever the fleet changes."""

    def __init__(self, replicas: Iterable[Replica]) -> None:
        self.available = [replica for replica in replicas if replica.available]
        self._shares_gpus = any(replica.info.is_shared for replica in self.available)
        contexts = {replica: replica.info.context_tokens or inf for replica in self.available}
        self._longest_context_tokens = max(contexts.values(), default=inf)
        self._by_context = [
            (length, [replica for replica in self.available if contexts[replica] >= length])
            for length in sorted(set(contexts.values()), reverse=True)
        ]

    def fits_none(self, matched: MatchedRequest) -> bool:
        if matched.request.least_context_tokens:
            return False
        return matched.prompt_tokens > self._longest_context_tokens * _margin(matched)

    def of(
        self, matched: MatchedRequest, exclude: Collection[str], weighs_loads: bool
    ) -> list[Replica]:
        """Under a policy that cannot weigh a wake or an adapter's load, each is a last resort."""
        if (hosts := matched.request.hosts) is not None:
            exclude = {*exclude, *(it.name for it in self.available if it.name not in hosts)}
        is_plain = len(self._by_context) == 1 and not exclude
        replicas = self.available if is_plain else self._fitting(matched, exclude)
        if least := matched.request.least_context_tokens:
            replicas = [each for each in replicas if (each.info.context_tokens or inf) >= least]
        if not weighs_loads and self._shares_gpus:
            replicas = [replica for replica in replicas if not replica.wake_s] or replicas
        if (adapter := matched.request.adapter) is None:
            return replicas
        replicas = [replica for replica in replicas if replica.info.adapters_per_batch]
        holders = [replica for replica in replicas if adapter in replica.adapters.loaded]
        spread = (matched.request.adapter_spread or inf) if weighs_loads else 1
        return holders if len(holders) >= spread else replicas

    def _fitting(self, matched: MatchedRequest, exclude: Collection[str]) -> list[Replica]:
        """Those whose context fits; failing that the longest, whose own 400 the client gets."""
        request = matched.request
        needed = request.prompt_tokens or matched.prompt_tokens * _ESTIMATE_MARGIN
        needed += min(request.max_output_tokens or 1, MAX_TOKENS)
        candidates: list[Replica] = []
        for context_tokens, at_least_as_long in self._by_context:
            if candidates and context_tokens < needed:
                break
            candidates = at_least_as_long
            if exclude:
                candidates = [replica for replica in candidates if replica.name not in exclude]
        return candidates
