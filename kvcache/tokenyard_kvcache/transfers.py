"""An engine's traffic with the store, in the background. No method waits for Redis.

Lookups, loads and saves each have their own threads, so none queues behind another kind. Every
load and save is reported exactly once by `finished`, whatever happens to it.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenyard_kvcache.store import Block, BlockStore

HAND_OVER_WAIT_S = 10.0

_LOAD_THREADS, _SAVE_THREADS, _LOOKUP_THREADS = 8, 4, 4
_PIECE_BYTES = 16 * 2**20
"""A larger load is cut up, so that it can use several connections."""
_MARK_POLL_S = 0.005
log = logging.getLogger(__name__)


@dataclass(slots=True)
class RequestState:
    """What is remembered of one of the engine's requests."""

    uses_store: bool = True
    fetch_tokens: float = float("inf")
    """How far it may load, from the first block that it asks for."""
    one_off_from: float = float("inf")
    """The token from which its prompt will not come again."""
    publishes: str | None = None
    """A mark to leave once its saves have landed."""
    awaits: str | None = None
    """A mark to wait for before it looks anything up."""
    began_at: float = field(default_factory=time.monotonic)
    _first_end_token: int | None = None
    _known: dict[bytes, bool | None] = field(default_factory=dict)
    _unasked: list[Block] = field(default_factory=list)
    _answer_by: float = 0.0
    _poll_at: float = 0.0
    _is_handed_over: bool = False
    _open_saves: int = 0
    _has_ended: bool = False


class JobResult(NamedTuple):
    job: int
    is_load: bool
    succeeded: Sequence[bool]
    """For each block."""
    moved_bytes: int
    busy_s: float


@dataclass(slots=True)
class _Load:
    job: int
    request: RequestState
    blocks: Sequence[Block]
    loaded: list[bool]
    pieces_left: int


class Transfers:
    """Its methods are for one thread at a time."""

    def __init__(self, timeout_s: float, max_unsaved_bytes: int) -> None:
        self.store: BlockStore | None = None
        """Until it is set, everything misses and nothing is saved."""
        self.open_jobs = 0
        self._timeout_s, self._max_unsaved_bytes = timeout_s, max_unsaved_bytes
        self._lookups = ThreadPoolExecutor(_LOOKUP_THREADS, "kv-lookup")
        self._loads = ThreadPoolExecutor(_LOAD_THREADS, "kv-load")
        self._saves = ThreadPoolExecutor(_SAVE_THREADS, "kv-save")
        self._outcomes: queue.SimpleQueue[JobResult] = queue.SimpleQueue()
        self._asking: dict[int, RequestState] = {}
        self._lock = threading.Lock()
        self._unsaved_bytes = self._open_loads = 0
        self._loading_since = 0.0

    def holds(self, request: RequestState, block: Block) -> bool | None:
        """None until it is known: call `flush`, and ask again."""
        if request._first_end_token is None:
            request._first_end_token = block.end_token
        # By position, because a hybrid model asks for the same tokens once for each kind of layer.
        is_allowed = max(block.end_token - request._first_end_token, 0) < request.fetch_tokens
        if not (self.store and request.uses_store and is_allowed):
            return False
        if block.key not in request._known:
            request._known[block.key] = None
            request._unasked.append(block)
            request._answer_by = time.monotonic() + self._timeout_s
            self._asking[id(request)] = request
        elif request._known[block.key] is None and time.monotonic() > request._answer_by:
            request._known[block.key] = False
        return request._known[block.key]

    def flush(self) -> None:
        """Send the questions that have gathered, a batch for each request."""
        now = time.monotonic()
        for request in list(self._asking.values()):
            request._answer_by = now + self._timeout_s
            if request.awaits and now - request.began_at < HAND_OVER_WAIT_S:
                if now >= request._poll_at:
                    request._poll_at = float("inf")
                    self._lookups.submit(self._look_for_mark, request)
                continue
            blocks, request._unasked = request._unasked, []
            del self._asking[id(request)]
            self._lookups.submit(self._look_up, request, blocks)

    def load(self, job: int, request: RequestState, blocks: Sequence[Block]) -> None:
        self.open_jobs += 1
        per_piece = max(_PIECE_BYTES // max(len(blocks[0].memory), 1), 1) if blocks else 1
        starts = range(0, max(len(blocks), 1), per_piece)
        load = _Load(job, request, blocks, [False] * len(blocks), len(starts))
        with self._lock:
            if not self._open_loads:
                self._loading_since = time.monotonic()
            self._open_loads += 1
        for start in starts:
            self._loads.submit(self._load_piece, load, slice(start, start + per_piece))

    def save(self, job: int, request: RequestState, blocks: Sequence[Block]) -> None:
        """Dropped if too much waits already: the engine cannot reuse memory that is being saved.

        A hand-over's is always kept, since another server is about to ask for it.
        """
        self.open_jobs += 1
        size = sum(len(block.memory) for block in blocks)
        with self._lock:
            has_room = not self._unsaved_bytes or (
                self._unsaved_bytes + size <= self._max_unsaved_bytes
            )
            is_wanted = has_room or request.publishes is not None
            if is_taken := is_wanted and request.uses_store and self.store is not None:
                self._unsaved_bytes += size
                request._open_saves += 1
        if is_taken:
            self._saves.submit(self._save, job, request, blocks, size)
        else:
            self._outcomes.put(JobResult(job, False, [False] * len(blocks), 0, 0.0))

    def end(self, request: RequestState) -> None:
        """It will ask for nothing more."""
        self._asking.pop(id(request), None)
        with self._lock:
            request._has_ended = True
            is_saved = not request._open_saves
        if is_saved and request.publishes and self.store:
            self._lookups.submit(self.store.mark, request.publishes)

    def finished(self) -> list[JobResult]:
        outcomes = [self._outcomes.get() for _ in range(self._outcomes.qsize())]
        self.open_jobs -= len(outcomes)
        return outcomes

    def drain(self) -> None:
        """Blocks until no job touches the engine's memory."""
        for outcome in [self._outcomes.get() for _ in range(self.open_jobs)]:
            self._outcomes.put(outcome)

    def close(self) -> None:
        for threads in self._lookups, self._loads, self._saves:
            threads.shutdown(cancel_futures=True)
        if self.store:
            self.store.close()

    # On the background threads

    def _look_for_mark(self, request: RequestState) -> None:
        if self.store and request.awaits and self.store.is_marked(request.awaits) is False:
            request._poll_at = time.monotonic() + _MARK_POLL_S
        else:
            request.awaits, request._is_handed_over = None, True

    def _look_up(self, request: RequestState, blocks: Sequence[Block]) -> None:
        if time.monotonic() > request._answer_by:
            return
        found = self._try(lambda store: store.find(blocks, _reused_since(request)), blocks)
        for block, exists in zip(blocks, found, strict=True):
            if request._known[block.key] is None:
                request._known[block.key] = exists

    def _load_piece(self, load: _Load, piece: slice) -> None:
        blocks = load.blocks[piece]
        load.loaded[piece] = self._try(lambda store: store.load(blocks), blocks)
        with self._lock:
            load.pieces_left -= 1
            if load.pieces_left:
                return
            # Overlapping loads share their time, so that bytes over time is the link's speed.
            now = time.monotonic()
            busy_s, self._loading_since = now - self._loading_since, now
            self._open_loads -= 1
        # The engine asks again after a failure, or once its own memory has lost the block. Each
        # is fetched once at most, or a request could go round for ever.
        load.request._known.update((block.key, False) for block in load.blocks)
        moved = _size(load.blocks, load.loaded)
        self._outcomes.put(JobResult(load.job, True, load.loaded, moved, busy_s))

    def _save(self, job: int, request: RequestState, blocks: Sequence[Block], size: int) -> None:
        started = time.monotonic()
        held = self._try(lambda store: store.find(blocks, _reused_since(request)), blocks)
        new = [block for block, exists in zip(blocks, held, strict=True) if not exists]
        # A hand-over's blocks are about to be read, whatever becomes of its prompt.
        one_off_from = float("inf") if request.publishes else request.one_off_from
        saved = self._try(lambda store: store.save(new, request.began_at, one_off_from), new)
        with self._lock:
            self._unsaved_bytes -= size
            request._open_saves -= 1
            is_last = request._has_ended and not request._open_saves
        outcomes = iter(saved)
        succeeded = [exists or next(outcomes) for exists in held]
        busy_s = time.monotonic() - started
        self._outcomes.put(JobResult(job, False, succeeded, _size(new, saved), busy_s))
        if is_last and request.publishes and self.store:
            self.store.mark(request.publishes)

    def _try(self, call: Callable[[BlockStore], list[bool]], blocks: Sequence[Block]) -> list[bool]:
        try:
            if self.store:
                return call(self.store)
        except Exception:
            log.exception("The KV cache failed; recomputing")
        return [False] * len(blocks)


def _reused_since(request: RequestState) -> float | None:
    """Taking over a prompt from its prefill is no sign that it will come again."""
    return None if request._is_handed_over else request.began_at


def _size(blocks: Sequence[Block], moved: Sequence[bool]) -> int:
    return sum(len(block.memory) for block, was in zip(blocks, moved, strict=True) if was)
