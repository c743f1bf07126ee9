"""Which replicas hold which prompt prefixes.

One map takes a block's hash to a bitmask of its holders. Hashes are chained and engines evict a
chain from its end, so holders only thin out along a prompt, and bisection finds every replica's
match without visiting replicas or most blocks.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from tokenyard_gateway.routing.state.block_hashes import BLOCK_BYTES, BLOCK_OFFSETS

MAX_INDEXED_BLOCKS = 250_000

Matches = list[tuple[int, int]]
"""(bytes matched, bitmask of the replicas that hold at least that much), longest first."""


class PrefixIndex:
    """Holds at most `max_blocks` entries, shared evenly among its caches."""

    def __init__(self, max_blocks: int = MAX_INDEXED_BLOCKS) -> None:
        self.holders: dict[int, int] = {}
        self.blocks_per_cache = max_blocks
        self._max_blocks = max_blocks
        self._caches: dict[int, CacheView] = {}

    def __len__(self) -> int:
        return sum(map(len, self._caches.values()))

    def resize(self, *, add: int, remove: Iterable["CacheView"] = ()) -> list["CacheView"]:
        """Forget the caches in `remove`, and return `add` new ones."""
        for cache in remove:
            cache.clear()
            del self._caches[cache.slot]
        total = len(self._caches) + add
        free = [slot for slot in range(total) if slot not in self._caches]
        added = [CacheView(self, slot) for slot in free[:add]]
        self._caches.update((cache.slot, cache) for cache in added)
        self.blocks_per_cache = self._max_blocks // max(total, 1)
        for cache in self._caches.values():
            cache.evict()
        return added

    def match(self, blocks: Sequence[int]) -> Matches:
        holders = self.holders.get
        matches: Matches = []
        known = 0  # Blocks that every replica in `mask` is known to hold.
        while known < len(blocks) and (mask := holders(blocks[known], 0)):
            if matches and not (mask := mask & matches[-1][1]):
                break
            known += 1
            limit = len(blocks)
            while known < limit:
                middle = (known + limit) // 2
                if holders(blocks[middle], 0) & mask == mask:
                    known = middle + 1
                else:
                    limit = middle
            matches.append((BLOCK_OFFSETS[known], mask))
        matches.reverse()
        return matches


class CacheView:
    """What one replica's cache is believed to hold.

    Blocks that were sent there are modelled: they age out of an LRU as large as the engine's
    cache. Blocks that the engine itself reported stay until it reports them gone.
    """

    __slots__ = ("_index", "_modelled", "_reported", "_used_bytes", "bit", "capacity_bytes", "slot")

    def __init__(self, index: PrefixIndex, slot: int) -> None:
        self.slot = slot
        self.bit = 1 << slot
        self.capacity_bytes = 1 << 21
        self._index = index
        self._modelled: OrderedDict[int, int] = OrderedDict()
        self._reported: OrderedDict[int, None] = OrderedDict()
        self._used_bytes = 0

    def __len__(self) -> int:
        return len(self._modelled) + len(self._reported)

    def touch(self, blocks: Sequence[int]) -> None:
        """Record that a prompt was sent here. Its last block will be the first to go."""
        modelled, reported = self._modelled, self._reported
        holders, bit = self._index.holders, self.bit
        position, added_bytes = len(blocks), 0
        for block in reversed(blocks):
            position -= 1
            if block not in holders:
                holders[block] = bit
            elif block in modelled:
                modelled.move_to_end(block)
                continue
            elif block in reported:
                continue
            else:
                holders[block] |= bit
            modelled[block] = size = BLOCK_BYTES[position]
            added_bytes += size
        self._used_bytes += added_bytes
        self.evict()

    def demote(self, blocks: Sequence[int]) -> None:
        """They will go before all others."""
        for block in filter(self._modelled.__contains__, blocks):
            self._modelled.move_to_end(block, last=False)

    def extend(self, block: int, size_bytes: int) -> None:
        """Count an answer, which takes cache space too, as part of its prompt's last block."""
        if block in self._modelled:
            self._modelled[block] += size_bytes
            self._used_bytes += size_bytes

    def evict(self) -> None:
        modelled, reported = self._modelled, self._reported
        excess_blocks = len(modelled) + len(reported) - self._index.blocks_per_cache
        used_bytes, capacity_bytes = self._used_bytes, self.capacity_bytes
        gone: list[int] = []
        while modelled and (used_bytes > capacity_bytes or len(gone) < excess_blocks):
            block, size = modelled.popitem(False)
            used_bytes -= size
            gone.append(block)
        while len(gone) < excess_blocks:
            gone.append(reported.popitem(False)[0])
        self._used_bytes = used_bytes
        self._release(gone)

    def report(self, stored: Sequence[int], dropped: Iterable[int]) -> None:
        """Apply the engine's own word. `stored` is in prompt order."""
        holders = self._index.holders
        for block in dropped:
            if block in self._modelled or block in self._reported:
                self._used_bytes -= self._modelled.pop(block, 0)
                self._reported.pop(block, None)
                self._release([block])
        for block in reversed(stored):
            self._used_bytes -= self._modelled.pop(block, 0)
            self._reported[block] = None
            self._reported.move_to_end(block)
            holders[block] = holders.get(block, 0) | self.bit
        self.evict()

    def clear(self) -> None:
        self.report((), [*self._modelled, *self._reported])

    def _release(self, blocks: Iterable[int]) -> None:
        holders, bit = self._index.holders, self.bit
        for block in blocks:
            if (others := holders.pop(block)) != bit:
                holders[block] = others ^ bit
