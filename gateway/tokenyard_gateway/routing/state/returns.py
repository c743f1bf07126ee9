"""Tells which prompts will not come again, so that the KV cache's tiers evict theirs first.

Prompts are of one *kind* if they open alike, as an application's do. Those that open like no other
are a kind too. A prompt *returns* when a later one repeats what was new in it, as a session's next
turn does, or another question on a document. A kind is *one-off* once a long run of its prompts
has failed to return, and stops being so at the first that does. So a kind of which nothing is
known, or which ever gains from the cache, is evicted in the usual order.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from tokenyard_gateway.routing.state.block_hashes import BLOCK_OFFSETS
from tokenyard_gateway.routing.types import RoutingRequest

ONE_OFF_AFTER = 100
"""Prompts in a row that did not return."""

_MAX_KINDS = 4096
_MAX_WATCHED = 32_768
_LEAST_NEW_BYTES = 1024
_TOKENS_MARGIN = 1.25


def first_token_of(block: int, request: RoutingRequest, prompt_tokens: float) -> int:
    """It errs late, so that no text which prompts share is taken for one-off."""
    return int(_TOKENS_MARGIN * prompt_tokens * request.share_through(BLOCK_OFFSETS[block]))


@dataclass(slots=True)
class _Kind:
    unreturned: int = 0


class Returns:
    """A router's `SharedTier` owns one. Time is counted in new bytes, as a cache ages by them."""

    def __init__(self) -> None:
        self.patience_bytes = 0
        """How long a prompt has to return: for as long as the fleet's host memory keeps it."""
        self._new_bytes = 0
        self._kinds: OrderedDict[int | None, _Kind] = OrderedDict()
        self._awaited: OrderedDict[int, tuple[_Kind, int]] = OrderedDict()
        self._overdue: OrderedDict[int, _Kind] = OrderedDict()
        """Redis keeps prompts for longer, so one of these that returns still counts."""

    def note(self, blocks: Sequence[int], known_blocks: int) -> bool:
        """Whether the prompt is one-off. Its first `known_blocks` have been seen before."""
        for block in self._awaited.keys() & blocks:
            self._awaited.pop(block)[0].unreturned = 0
        for block in self._overdue.keys() & blocks:
            self._overdue.pop(block).unreturned = 0
        new_bytes = BLOCK_OFFSETS[len(blocks)] - BLOCK_OFFSETS[known_blocks]
        if new_bytes < _LEAST_NEW_BYTES:
            return False
        kind = self._kind(blocks[0] if known_blocks else None)
        self._new_bytes += new_bytes
        # The ends of what is new say little: a template may run on, and clients rewrite the last.
        self._awaited[blocks[(known_blocks + len(blocks)) // 2]] = kind, self._new_bytes
        self._give_up_waiting()
        return kind.unreturned >= ONE_OFF_AFTER

    def _kind(self, opening: int | None) -> _Kind:
        kind = self._kinds.setdefault(opening, _Kind())
        self._kinds.move_to_end(opening)
        if len(self._kinds) > _MAX_KINDS:
            self._kinds.popitem(last=False)
        return kind

    def _give_up_waiting(self) -> None:
        while self._awaited:
            block, (kind, noted_at) = next(iter(self._awaited.items()))
            has_time = self._new_bytes - noted_at <= self.patience_bytes
            if has_time and len(self._awaited) <= _MAX_WATCHED:
                return
            del self._awaited[block]
            kind.unreturned += 1
            self._overdue[block] = kind
            if len(self._overdue) > _MAX_WATCHED:
                self._overdue.popitem(last=False)
