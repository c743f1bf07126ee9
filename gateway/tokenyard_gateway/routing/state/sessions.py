"""Tells a session's next turn from a new session.

A turn is known by its prompt, which repeats an earlier one nearly to its end. So no client has to
name its sessions, and one is still known after the caches have lost it. But a short task after a
shared prompt has no block of its own, and agents rewrite their history. So a turn is also known by
holding more of the model's answers than some earlier prompt that opened alike.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import filterfalse

from msgspec import Struct

from tokenyard_gateway.routing.state.block_hashes import whole_blocks
from tokenyard_gateway.routing.state.prefix_index import PrefixIndex

MAX_SESSIONS = 32_768

_LOOSE_END_BYTES = 2048
"""Clients rewrite the end of a prompt, as when they move a reminder to the newest message."""


class _LastTurn(Struct, frozen=True, gc=False):
    text_bytes: int
    is_follow_up: bool


class Sessions:
    """The latest turn of each, by a block near its end. A `Router` owns one for its whole life."""

    def __init__(self, index: PrefixIndex) -> None:
        self._index = index
        self._last_turns: OrderedDict[int, _LastTurn] = OrderedDict()
        self._fewest_answers: OrderedDict[int, int] = OrderedDict()
        """By a prompt's first block. Those of a first turn are its application's examples."""

    def is_follow_up(self, blocks: Sequence[int], text_bytes: int, answers: int = 0) -> bool:
        return (
            self._has_own_answer(blocks, answers) or self._followed(blocks, text_bytes) is not None
        )

    def note(self, blocks: Sequence[int], text_bytes: int, answers: int = 0) -> None:
        """A prompt has been sent to a replica, and is not in the index yet."""
        firm_blocks = min(whole_blocks(text_bytes - _LOOSE_END_BYTES), len(blocks))
        ends = blocks[max(firm_blocks - 1, 0) :]
        if (followed := self._followed(blocks, text_bytes)) is not None:
            del self._last_turns[followed]
            end = followed if followed in ends else next(iter(ends), None)
        else:
            # Only its own text will do: every question after a popular prompt repeats that.
            end = next(filterfalse(self._index.holders.__contains__, ends), None)
        if end is not None:
            is_follow_up = followed is not None or self._has_own_answer(blocks, answers)
            self._last_turns[end] = _LastTurn(text_bytes, is_follow_up)
        if blocks:
            fewest = self._fewest_answers
            fewest[blocks[0]] = min(answers, fewest.pop(blocks[0], answers))
        for known in self._last_turns, self._fewest_answers:
            if len(known) > MAX_SESSIONS:
                known.popitem(last=False)

    def _has_own_answer(self, blocks: Sequence[int], answers: int) -> bool:
        return bool(blocks) and answers > self._fewest_answers.get(blocks[0], answers)

    def _followed(self, blocks: Sequence[int], text_bytes: int) -> int | None:
        """The key of its session's latest turn. A retry is whatever its first try was."""
        for end in filter(self._last_turns.__contains__, reversed(blocks)):
            last = self._last_turns[end]
            is_retry = text_bytes == last.text_bytes and last.is_follow_up
            return end if is_retry or text_bytes > last.text_bytes else None
        return None
