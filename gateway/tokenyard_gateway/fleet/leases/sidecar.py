"""One pod's adapters, as its sidecar tells of them. See `tokenyard_core.wire.sidecar`."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence, Set

import msgspec

from tokenyard_core.wire.sidecar import (
    HOLD_PATH,
    LEASE_S,
    LOAD_PATH,
    AdapterRef,
    Hold,
    SidecarState,
)
from tokenyard_gateway.fleet.leases.book import LeaseBook
from tokenyard_gateway.transport.client.connection import ConnectionLostError
from tokenyard_gateway.transport.client.pool import ConnectionPool, UnreachableError

_log = logging.getLogger(__name__)
_RENEW_EVERY_S = 1.0
_HOLD_TIMEOUT_S = 2.0
_decode_state = msgspec.json.Decoder(SidecarState).decode


class NotLoadedError(Exception):
    """Clients read it, so it never quotes the sidecar, which names sources and paths."""

    def __init__(self, reason: str, *, is_refused: bool = False) -> None:
        super().__init__(reason)
        self.is_refused = is_refused
        """The adapter itself is at fault, and not this pod or this moment."""


class Sidecar:
    """The gateway's client of one sidecar. A `Pod` that has a sidecar owns one for its life."""

    def __init__(
        self, pool: ConnectionPool, on_report: Callable[[Set[str], float | None], None]
    ) -> None:
        self.loaded: Set[str] = frozenset()
        self.load_order: Sequence[str] = ()
        self.crowded_out: set[str] = set()
        """Those whose last load found every slot leased."""
        self._pool, self._on_report = pool, on_report
        self._clock = asyncio.get_running_loop().time
        self._book = LeaseBook(LEASE_S)
        self._loads: dict[str, asyncio.Task[NotLoadedError | None]] = {}

    async def keep_leases(self, is_needed: Callable[[], bool]) -> None:
        try:
            while is_needed():
                await self._hold(list(self._book.in_use))
                await asyncio.sleep(_RENEW_EVERY_S)
        finally:
            self._pool.close()

    @contextlib.contextmanager
    def using(self, engine_name: str) -> Iterator[None]:
        self._book.start(engine_name)
        try:
            yield
        finally:
            self._book.stop(engine_name)

    async def lease(self, engine_name: str) -> bool:
        """Whether it is loaded, and will stay so. A sidecar that is down evicts nothing."""
        if engine_name in self.loaded and not self._book.holds(engine_name, self._clock()):
            await self._hold([engine_name])
        return engine_name in self.loaded

    def load(self, ref: AdapterRef, timeout_s: float) -> asyncio.Future[NotLoadedError | None]:
        """It goes on if whoever asked leaves, or never waits."""
        name = ref.engine_name
        if name not in self._loads:
            self._loads[name] = asyncio.create_task(self._load(ref, timeout_s))
            self._loads[name].add_done_callback(lambda _: self._loads.pop(name))
        return asyncio.shield(self._loads[name])

    def forget(self, engine_name: str) -> None:
        """Its engine has restarted without it."""
        self.loaded = self.loaded - {engine_name}

    async def _hold(self, names: list[str]) -> None:
        asked_at = self._clock()
        with contextlib.suppress(NotLoadedError):
            _, state = await self._call(HOLD_PATH, Hold(names), _HOLD_TIMEOUT_S)
            self._note(state, names, asked_at, None)

    async def _load(self, ref: AdapterRef, timeout_s: float) -> NotLoadedError | None:
        name, asked_at, status = ref.engine_name, self._clock(), None
        try:
            status, state = await self._call(LOAD_PATH, ref, timeout_s)
        except NotLoadedError as error:
            return error
        finally:
            (self.crowded_out.add if status == 429 else self.crowded_out.discard)(name)
        is_loaded, now = status == 200, self._clock()
        self._note(state, [name] * is_loaded, now, now - asked_at if is_loaded else None)
        if status == 422:
            return NotLoadedError("it was refused; see the Adapter's status", is_refused=True)
        if name in state.failed:
            return NotLoadedError("its files cannot be fetched now; see the Adapter's status")
        if status == 503:
            return NotLoadedError("its engine is away")
        return None if is_loaded else NotLoadedError("every slot for adapters is in use")

    async def _call(self, path: str, body: object, timeout_s: float) -> tuple[int, SidecarState]:
        try:
            status, reply = await self._pool.fetch(
                path.encode(), msgspec.json.encode(body), timeout_s
            )
            if status not in (200, 422, 429, 503):
                raise ValueError(f"status {status}")
            return status, _decode_state(reply)
        except (UnreachableError, ConnectionLostError, TimeoutError, ValueError) as error:
            _log.debug("A sidecar failed %s: %r", path, error)
            raise NotLoadedError("its sidecar failed") from None

    def _note(
        self, state: SidecarState, leased: list[str], since: float, load_s: float | None
    ) -> None:
        self.loaded, now = frozenset(state.loaded), self._clock()
        self.load_order = state.loaded
        self.crowded_out -= self.loaded
        self._book.granted(leased, since, now)
        self._on_report(self.loaded, load_s)
