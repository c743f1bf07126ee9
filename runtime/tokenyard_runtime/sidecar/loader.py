"""Loads the adapters that are called or should be warm, once each, and remembers what failed."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from time import monotonic

from tokenyard_core.wire.sidecar import AdapterRef, SidecarState, Warm
from tokenyard_runtime.downloads import Entry
from tokenyard_runtime.sidecar.engine import EngineUnreachableError
from tokenyard_runtime.sidecar.inspection import CheckedAdapter, Inspector, RefusedError
from tokenyard_runtime.sidecar.loaded_adapters import LoadedAdapters, NoSlotError

RECONCILE_S = 1.0
_FIRST_RETRY_S, _LAST_RETRY_S = 2.0, 300.0
_BACKGROUND_WORKERS = 2
"""To warm, and as many to check. They are few, so that a request's load never waits for them."""
_MAX_REMEMBERED = 20_000
log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Failure:
    message: str
    pause_s: float
    retry_at: float
    by_engine: bool
    is_transient: bool


class Loader:
    """Loads under way, and what has passed or failed. There is one for the life of the sidecar."""

    def __init__(self, adapters: LoadedAdapters, inspector: Inspector) -> None:
        self._adapters, self._inspector = adapters, inspector
        self._warm, self._news = Warm(), asyncio.Condition()
        self._loads: dict[str, asyncio.Task[Exception | None]] = {}
        self._checks: set[str] = set()
        self._callers: Counter[str] = Counter()
        self._passed: dict[str, CheckedAdapter] = {}
        self._failures: dict[str, _Failure] = {}
        self._outage: str | None = None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._unload_unwanted())
            for _ in range(_BACKGROUND_WORKERS):
                tasks.create_task(self._keep_warm())
                tasks.create_task(self._keep_checking())
            while True:
                await asyncio.sleep(RECONCILE_S)
                await self.reconcile()

    async def reconcile(self) -> None:
        try:
            await self._adapters.refresh()
            self._outage = None
        except EngineUnreachableError as error:
            if str(error) != self._outage:
                log.warning("Waiting, since %s", error)
            self._outage = str(error)
        await self._announce()

    async def load(self, ref: AdapterRef) -> None:
        """Leases it, or raises `RefusedError`, `NoSlotError` or `EngineUnreachableError`."""
        name = ref.engine_name
        self._callers[name] += 1
        try:
            await self._adapters.refresh()
            while not self._adapters.lease(name):
                if self._is_backing_off(name):
                    failure = self._failures[name]
                    raise RefusedError(failure.message, is_transient=failure.is_transient)
                if error := await asyncio.shield(self._start(ref)):
                    raise error
        finally:
            self._callers -= Counter([name])

    def hold(self, names: Iterable[str]) -> None:
        for name in names:
            self._adapters.lease(name)

    async def set_warm(self, warm: Warm) -> None:
        if warm != self._warm:
            self._warm, self._adapters.warm = warm, {ref.engine_name for ref in warm.keep}
            await self._announce()

    def state(self, about: Iterable[str] | None = None) -> SidecarState:
        """With `about`, it leaves out the long lists that only the sender of `Warm` reads."""
        loaded = self._adapters.slots
        failed = {
            name: self._failures[name].message
            for name in (self._failures if about is None else about)
            if name in self._failures and name not in loaded
        }
        asked = (ref.engine_name for ref in self._warm.check) if about is None else ()
        checked = [name for name in asked if name in self._passed and name not in failed]
        read = ((name, self._passed.get(name)) for name in (loaded if about is None else ()))
        commits = {name: each.commit for name, each in read if each and each.commit}
        return SidecarState(list(loaded), checked, failed, commits)

    async def _keep_warm(self) -> None:
        while True:
            await self._next_news()
            for ref in self._warm.keep:
                name = ref.engine_name
                if name in self._adapters.slots or name in self._loads:
                    continue
                is_possible = not self._outage and self._adapters.has_room_to_warm()
                if is_possible and name in self._adapters.warm and not self._is_backing_off(name):
                    await asyncio.shield(self._start(ref))

    async def _keep_checking(self) -> None:
        while True:
            await self._next_news()
            for ref in self._warm.check:
                name, failure = ref.engine_name, self._failures.get(ref.engine_name)
                # Only a load can tell whether the engine has changed its mind.
                is_known = failure.by_engine if failure else name in self._passed
                if is_known or name in self._checks or self._is_backing_off(name):
                    continue
                self._checks.add(name)
                with contextlib.suppress(RefusedError):
                    (await self._obtain(ref)).release()
                    self._failures.pop(name, None)
                self._checks.remove(name)

    async def _unload_unwanted(self) -> None:
        while True:
            await self._next_news()
            with contextlib.suppress(EngineUnreachableError):
                await self._adapters.unload_unwanted()

    def _start(self, ref: AdapterRef) -> asyncio.Task[Exception | None]:
        if ref.engine_name not in self._loads:
            self._loads[ref.engine_name] = asyncio.create_task(self._load(ref))
        return self._loads[ref.engine_name]

    async def _load(self, ref: AdapterRef) -> Exception | None:
        """It returns its error, since all who waited for it may have left."""
        name = ref.engine_name
        try:
            entry = await self._obtain(ref)
            try:
                await self._adapters.admit(name, entry, lambda: name in self._callers)
            except RefusedError as error:
                self._note_failure(name, error, by_engine=True)
                raise
            self._failures.pop(name, None)
        except (RefusedError, NoSlotError, EngineUnreachableError) as error:
            return error
        finally:
            del self._loads[name]
        return None

    async def _obtain(self, ref: AdapterRef) -> Entry:
        name = ref.engine_name
        try:
            entry = await asyncio.to_thread(self._inspector.obtain, ref, self._passed.get(name))
        except Exception as error:  # One adapter's files must never stop the sidecar.
            if not isinstance(error, RefusedError):
                log.exception("Cannot read %s", name)
                error = RefusedError(f"it cannot be read ({type(error).__name__})")
            self._note_failure(name, error, by_engine=False)
            raise error from None
        self._passed[name] = CheckedAdapter(entry.folder, entry.commit)
        if len(self._passed) > _MAX_REMEMBERED:
            del self._passed[next(iter(self._passed))]
        return entry

    def _note_failure(self, name: str, error: RefusedError, *, by_engine: bool) -> None:
        before = self._failures.pop(name, None)
        pause_s = min(2 * before.pause_s, _LAST_RETRY_S) if before else _FIRST_RETRY_S
        self._failures[name] = _Failure(
            str(error), pause_s, monotonic() + pause_s, by_engine, error.is_transient
        )
        # Its owner may repair the files in place, so the next try asks the source again.
        self._passed.pop(name, None)
        if len(self._failures) > _MAX_REMEMBERED:
            del self._failures[next(iter(self._failures))]
        log.warning("Cannot load %s, and will not try for %.0f s: %s", name, pause_s, error)

    def _is_backing_off(self, name: str) -> bool:
        return name in self._failures and monotonic() < self._failures[name].retry_at

    async def _announce(self) -> None:
        async with self._news:
            self._news.notify_all()

    async def _next_news(self) -> None:
        async with self._news:
            await self._news.wait()
