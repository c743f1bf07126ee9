"""Which batches this gateway runs: those made here, and those whose gateway has gone.

gateways/NAME    changes every few seconds while that gateway runs any, and goes when it stops
"""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from tokenyard_core.durations import DAY_S
from tokenyard_gateway.batches.files import Files
from tokenyard_gateway.batches.journal import Journals, Mark
from tokenyard_gateway.batches.records import Batch, content_key
from tokenyard_gateway.batches.run import BatchRun, RunContext
from tokenyard_gateway.batches.sending import SendContext
from tokenyard_gateway.batches.store import Store, StoreUnavailableError
from tokenyard_gateway.tenancy.caller import UNRESTRICTED
from tokenyard_gateway.tenancy.usage.recorder import UsageRecorder

_log = logging.getLogger(__name__)
ROUND_S = 2.0
SILENCE_S = 10.0
_SWEEP_EVERY_S = 600.0
_LONGEST_PAUSE_S = 300.0
_LEAVING_S = 3.0
_ENDED_SHOWN = 20


class Worker:
    """A gateway with `--files` has one. `run` lasts until the gateway begins to stop."""

    def __init__(
        self, url: str, limit_bytes: int, sending: SendContext, usage: UsageRecorder
    ) -> None:
        self.store = Store(url)
        self.files = Files(self.store, limit_bytes)
        self.journals = Journals(self.store)
        self.context = RunContext(secrets.token_hex(8), self.files, self.journals, sending, usage)
        self.runs: dict[str, BatchRun] = {}
        self.endings = Counter[str]()
        self._tasks: set[asyncio.Task[None]] = set()
        self._seen: dict[str, Batch] = {}
        """Every open batch, as of the last round."""
        self._ended = deque[Batch](maxlen=_ENDED_SHOWN)
        self._heard: dict[str, tuple[bytes | None, float]] = {}
        """Each holder's last heartbeat, and when it was first read. So no two clocks must agree."""
        self._failures = Counter[str]()
        self._has_beaten = self._is_stopping = False

    def recent(self) -> list[Batch]:
        """The open batches and the last that ended, newest first."""
        running = (it.batch for it in self.runs.values())
        known = {it.id: it for it in (*self._seen.values(), *running, *self._ended)}
        return [known[it] for it in sorted(known, reverse=True)]

    async def find(self, owner: str, batch_id: str) -> Batch | None:
        run = self.runs.get(batch_id)
        known = run.batch if run else self._seen.get(batch_id)
        return await self.journals.find(owner, batch_id, known)

    async def create(self, batch: Batch) -> Batch:
        if not self._is_stopping:
            await self._beat()
            batch = replace(batch, holder=self.context.gateway)
        await self.journals.create(batch)
        self._start(batch)
        return batch

    async def cancel(self, owner: str, batch_id: str) -> Batch | None:
        """One whose ending is decided is returned as it is."""
        while (batch := await self.find(owner, batch_id)) and not (
            batch.ending or batch.cancelling_at
        ):
            await self.journals.append(replace(batch, cancelling_at=int(time.time())))
        if batch and (run := self.runs.get(batch_id)):
            run.wakeup.set()
        return batch

    async def release_input(self, owner: str, file_id: str, but_for: str = "") -> None:
        """A deleted file's content is kept while a batch needs it."""
        users = {it.batch_id for it in await self.journals.marks() if it.file_id == file_id}
        if users <= {but_for} and not await self.files.find(owner, file_id):
            await self.files.delete_content(owner, content_key(file_id))

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                rounds = (self._keep_beating, ROUND_S), (self._look, ROUND_S)
                for step, every_s in *rounds, (self._sweep, _SWEEP_EVERY_S):
                    tasks.create_task(_repeat(step, every_s))
        finally:
            self._is_stopping = True
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._has_beaten:
                with contextlib.suppress(StoreUnavailableError, TimeoutError):
                    async with asyncio.timeout(_LEAVING_S):
                        await self.store.delete(f"gateways/{self.context.gateway}")

    async def _keep_beating(self) -> None:
        if self.runs:
            await self._beat()

    async def _beat(self) -> None:
        path, beat = f"gateways/{self.context.gateway}", secrets.token_hex(8).encode()
        await self.store.put(path, beat)
        # Some stores that speak S3 ignore the condition, on which "once" depends.
        if not self._has_beaten and await self.store.put(path, beat, if_absent=True):
            raise self.store.failure("it does not honour conditional writes (If-None-Match)")
        self._has_beaten = True

    async def _look(self) -> None:
        marks = await self.journals.marks()
        for batch_id in self._seen.keys() - {it.batch_id for it in marks}:
            last = self._seen.pop(batch_id)
            self._note_ended(await self.journals.find(last.owner, batch_id))
        for mark in marks:
            # One that is damaged must not hold up the others.
            with contextlib.suppress(StoreUnavailableError):
                if mark.batch_id not in self.runs:
                    await self._look_at(mark)
        holders = {it.holder for it in self._seen.values()}
        self._heard = {name: beat for name, beat in self._heard.items() if name in holders}

    async def _look_at(self, mark: Mark) -> None:
        if not (batch := await self.find(mark.owner, mark.batch_id)):
            return
        self._seen[batch.id] = batch
        if batch.ended_at:
            await self._close(batch)
        elif batch.id not in self.runs and self._may_run(batch) and await self._is_free(batch):
            await self._beat()
            # An entry even for its own, so that a write still under way from before cannot win.
            if claimed := await self.journals.append(replace(batch, holder=self.context.gateway)):
                _log.info("Carrying on with %s", batch.id)
                self._start(claimed)

    def _may_run(self, batch: Batch) -> bool:
        """Gateways in front of other models may share a state folder."""
        sending = self.context.sending
        if not sending.catalogue.loaded:
            return False
        if batch.ending or time.time() >= batch.expires_at:
            return True
        if not sending.caller_of(batch):
            return False
        is_served = any(sending.catalogue.behind(name, UNRESTRICTED) for name in batch.models)
        return is_served or not batch.models or bool(batch.cancelling_at)

    async def _is_free(self, batch: Batch) -> bool:
        holder, now = batch.holder, time.monotonic()
        if holder is None or holder == self.context.gateway:
            return True
        beat = await self.store.get(f"gateways/{holder}")
        if holder not in self._heard or self._heard[holder][0] != beat:
            self._heard[holder] = beat, now
        return beat is None or now - self._heard[holder][1] >= SILENCE_S

    def _start(self, batch: Batch) -> None:
        if batch.id not in self.runs and not self._is_stopping:
            self.runs[batch.id] = run = BatchRun(self.context, batch)
            self._tasks.add(task := asyncio.create_task(self._work(run)))
            task.add_done_callback(self._tasks.discard)

    async def _work(self, run: BatchRun) -> None:
        """After a failure, a later round takes the batch up again."""
        batch_id = run.batch.id
        try:
            await run.run()
            if run.batch.ended_at:
                self.endings[run.batch.status] += 1
                self._note_ended(run.batch)
                await self._close(run.batch)
            self._failures.pop(batch_id, None)
        except Exception as error:
            if not isinstance(error, StoreUnavailableError):
                _log.exception("Batch %s was interrupted", batch_id)
            self._failures[batch_id] += 1
            await asyncio.sleep(min(ROUND_S * (self._failures[batch_id] - 1), _LONGEST_PAUSE_S))
        finally:
            del self.runs[batch_id]

    async def _close(self, batch: Batch) -> None:
        """Its mark stays until its bill is safe, so that some gateway will bill it again."""
        if await self.context.bill(batch):
            await self.release_input(batch.owner, batch.input.id, but_for=batch.id)
            await self.journals.close(Mark.of(batch))

    def _note_ended(self, batch: Batch | None) -> None:
        if batch and batch.ended_at and all(it.id != batch.id for it in self._ended):
            self._ended.append(batch)

    async def _sweep(self) -> None:
        await self.sweep(time.time())

    async def sweep(self, now: float) -> None:
        await self.journals.sweep(now)
        marks = await self.journals.marks()
        in_use = {key for it in marks for key in (it.batch_id, content_key(it.file_id))}
        await self.files.sweep(in_use, now)
        for beat in [it async for it in self.store.walk("gateways")]:
            if now - beat.written_at > DAY_S:
                await self.store.delete(beat.path)


async def _repeat(step: Callable[[], Awaitable[None]], every_s: float) -> None:
    while True:
        try:
            await step()
        except StoreUnavailableError:
            pass
        except Exception:
            _log.exception("Tending batches failed")
        await asyncio.sleep(every_s)
