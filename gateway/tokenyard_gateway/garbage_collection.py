"""Keeps the pauses of Python's garbage collector short."""

import asyncio
import gc
import resource
import sys
import time
from collections.abc import Callable

_SLOW_COLLECTION_S = 0.015
_NEW_OBJECTS_PER_YOUNG = 3000
"""At Python's own 700, a few open requests set one off, and it finds nothing to free."""
_YOUNG_COLLECTIONS_PER_MIDDLE = 1
_MIDDLE_COLLECTIONS_PER_FULL = 2
"""A full one takes about as long as all those since the last, and Python's own 10 are too many."""
_SWEEP_EVERY_S = 60.0
_IDLE_GROWTH = 1.05
_BUSY_GROWTH = 1.5


async def keep_collections_short(is_idle: Callable[[], bool]) -> None:
    """Python's full collection visits every object, and a large fleet has millions.

    So what survives a slow one is frozen, and later ones skip it. Cycles among frozen objects are
    collected once memory has grown: a little if no request is open, and otherwise by half.
    """
    started_at = 0.0

    def freeze_if_slow(phase: str, info: dict[str, int]) -> None:
        nonlocal started_at
        if info["generation"] == 2:
            if phase == "start":
                started_at = time.thread_time()
            elif time.thread_time() - started_at > _SLOW_COLLECTION_S:
                gc.freeze()

    thresholds = gc.get_threshold()
    gc.set_threshold(
        _NEW_OBJECTS_PER_YOUNG, _YOUNG_COLLECTIONS_PER_MIDDLE, _MIDDLE_COLLECTIONS_PER_FULL
    )
    gc.callbacks.append(freeze_if_slow)
    try:
        await asyncio.sleep(_SWEEP_EVERY_S)
        swept = _memory_use()
        while True:
            await asyncio.sleep(_SWEEP_EVERY_S)
            growth = max(now / then for now, then in zip(_memory_use(), swept, strict=True))
            if growth > (_IDLE_GROWTH if is_idle() else _BUSY_GROWTH):
                gc.unfreeze()
                gc.collect()
                swept = _memory_use()
    finally:
        gc.callbacks.remove(freeze_if_slow)
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _memory_use() -> tuple[int, int]:
    """Small objects, and the peak size, which also shows large ones."""
    return max(sys.getallocatedblocks(), 1), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
