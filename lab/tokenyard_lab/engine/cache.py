"""The KV cache of a simulated engine.

Memory is in one of three states. A full block with a hash is *held* while any running job uses
it, and counted once however many do. It turns *idle* when the last one lets go, and stays
reusable until its space is needed. Everything else that a job has claimed is *private*.

Private memory is counted in tokens, not in whole blocks. vLLM's blocks are 16 tokens, so little
is lost, and a trace that names only 512-token blocks does not distort how many jobs fit.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol


class CacheListener(Protocol):
    """Told of every change to the set of reusable blocks, as vLLM's KV events tell it."""

    def stored(self, chain: Sequence[int], start: int, stop: int) -> None:
        """`chain[start:stop]` became reusable; `chain` is the job's own `block_hashes`."""

    def removed(self, hashes: Sequence[int]) -> None: ...


class PrefixCache:
    """One engine's KV memory. Its scheduler owns it for as long as the engine runs."""

    def __init__(
        self, capacity_tokens: int, block_tokens: int, listener: CacheListener | None = None
    ) -> None:
        self.capacity_tokens = capacity_tokens
        self.block_tokens = block_tokens
        self._listener = listener
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._private_tokens = 0

    @property
    def free_tokens(self) -> int:
        """What can still be claimed, if need be by evicting idle blocks."""
        held_tokens = len(self._holders) * self.block_tokens
        return self.capacity_tokens - held_tokens - self._private_tokens

    @property
    def usage(self) -> float:
        """The share in use by running jobs. As in vLLM's metric, idle blocks count as free."""
        return 1 - self.free_tokens / self.capacity_tokens

    def match(self, chain: Sequence[int]) -> tuple[int, int]:
        """How many leading blocks of `chain` are here, and how many of those are idle."""
        holders, idle = self._holders, self._idle
        held_count = idle_count = 0
        for block in chain:
            if block in holders:
                held_count += 1
            elif block in idle:
                idle_count += 1
            else:
                break
        return held_count + idle_count, idle_count

    def hold(self, blocks: Sequence[int]) -> None:
        holders, idle = self._holders, self._idle
        for block in blocks:
            if block in holders:
                holders[block] += 1
            else:
                holders[block] = 1
                idle.pop(block, None)

    def claim(self, tokens: int) -> None:
        """Take private memory, evicting the least recently used idle blocks to make room."""
        self._private_tokens += tokens
        excess = len(self._idle) - self.free_tokens // self.block_tokens
        if excess > 0:
            evicted = [self._idle.popitem(last=False)[0] for _ in range(excess)]
            if self._listener:
                self._listener.removed(evicted)

    def store(self, chain: Sequence[int], start: int, stop: int) -> None:
        """Turn private memory into the held blocks `chain[start:stop]`."""
        blocks = chain[start:stop]
        if self._listener:
            first_new = start + self.match(blocks)[0]
            if first_new < stop:
                self._listener.stored(chain, first_new, stop)
        self._private_tokens -= len(blocks) * self.block_tokens
        self.hold(blocks)

    def clear(self) -> None:
        """Forget every block that no job holds."""
        if self._listener and self._idle:
            self._listener.removed(list(self._idle))
        self._idle.clear()

    def release(self, blocks: Sequence[int], private_tokens: int) -> None:
        self._private_tokens -= private_tokens
        holders, idle = self._holders, self._idle
        # Tail first, so that it is evicted first: a block is useless without those before it.
        for block in reversed(blocks):
            if holders[block] > 1:
                holders[block] -= 1
            else:
                del holders[block]
                idle[block] = None
