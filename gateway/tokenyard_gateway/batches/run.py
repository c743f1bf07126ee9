"""One gateway's turn at one batch. Each step begins from the journal, so any can be done again.

check     reads the file, and fails the batch if a line is bad
send      until every request has a result, or it is cancelled, expires, or loses its key or room
give up   writes an error for each request that has no result
publish   joins the segments into the output and error files, and saves the last state
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from tokenyard_core.waiting import wait_at_most
from tokenyard_gateway.batches.files import PART_BYTES, ContentGoneError, Files
from tokenyard_gateway.batches.input_file import LineSplitter, read_request
from tokenyard_gateway.batches.journal import Journals
from tokenyard_gateway.batches.plan import MAX_REQUESTS, Plan, Planner, lines_of
from tokenyard_gateway.batches.records import (
    Batch,
    Ending,
    File,
    Problem,
    Segment,
    content_key,
    file_id_of,
    new_content_key,
)
from tokenyard_gateway.batches.results import Result, unanswered, with_results
from tokenyard_gateway.batches.sending import LaneSender, SendContext
from tokenyard_gateway.batches.store import StoreUnavailableError, each
from tokenyard_gateway.tenancy.usage.recorder import UsageRecorder
from tokenyard_gateway.tenancy.usage.rows import StoreError

_TICK_S = 1.0
_LONGEST_GAP_S = 10.0
_ENTRIES_PER_TICK_OF_GAP = 100
"""A long batch writes less often, so that its journal stays short."""
_MEASURE_ROOM_EVERY_S = 60.0
_LAST_WRITE_S = 5.0
_INPUT_GONE = Problem("file_not_found", "The input file has been deleted.", "input_file_id")
_TENANT_GONE = Problem("tenant_not_found", "The Tenant that made this batch has been deleted.")
_KEY_REVOKED = Problem("key_revoked", "The key that made this batch has been revoked.")
_UNANSWERED = {
    "expired": "The batch's window ended before this request was answered.",
    "cancelled": "The batch was cancelled before this request was answered.",
    "failed": "The batch failed before this request was answered. See its errors.",
}

_Due = tuple[Ending, Problem | None]


class _LostError(Exception):
    """Another gateway has taken the batch."""


@dataclass(slots=True)
class RunContext:
    """What all of a gateway's runs share, for as long as it runs."""

    gateway: str
    files: Files
    journals: Journals
    sending: SendContext
    usage: UsageRecorder
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Whole files are read one at a time, so that their buffers do not add up."""
    results: Counter[str] = field(default_factory=Counter)

    async def bill(self, batch: Batch) -> bool:
        """Says whether its bill so far will outlive this gateway."""
        try:
            await self.usage.restate(batch.usage_rows)
        except StoreError:
            return False
        return True


class BatchRun:
    """The worker makes it once the journal names this gateway, and drops it when `run` ends."""

    def __init__(self, context: RunContext, batch: Batch) -> None:
        self.batch = batch
        self.wakeup = asyncio.Event()
        """Has it look at the journal at once."""
        self._context = context
        self._done = bytearray(MAX_REQUESTS)
        """A flag for each request. A set would take megabytes for every open batch."""
        self._unwritten: dict[int, Result] = {}
        self._unwritten_bytes = self._room_bytes = 0

    async def run(self) -> None:
        """Raises `StoreUnavailableError` only where no finished work would be lost."""
        with contextlib.suppress(_LostError):
            async for segment in self._context.journals.segments(self.batch):
                self._mark_done(segment)
            await self._context.bill(self.batch)
            try:
                if not self.batch.ending and (plan := await self._check()):
                    await self._send(plan)
                if self.batch.left and not self.batch.file_ids:
                    await self._give_up()
            except* ContentGoneError:
                await self._end("failed", _INPUT_GONE)
            await self._publish()

    async def _check(self) -> Plan | None:
        """None if that has ended it."""
        context, batch = self._context, self.batch
        if batch.in_progress_at and (due := self._due_ending()):
            await self._end(*due)
            return None
        if not (caller := context.sending.caller_of(batch)):
            await self._end("failed", _TENANT_GONE)
            return None
        done = self._done if batch.in_progress_at else None
        planner = Planner(
            batch.endpoint, caller, context.sending.catalogue, context.sending.memory, done
        )
        async with context.reading:
            plan = await planner.read(context.files.stream(batch.owner, batch.input))
        if plan.problems:
            await self._end("failed", *plan.problems)
            return None
        if not batch.in_progress_at:
            total, models, now = len(plan.starts), sorted(plan.names), int(time.time())
            await self._write(
                lambda it: replace(it, total=total, models=models, in_progress_at=now)
            )
        return plan

    async def _send(self, plan: Plan) -> None:
        context = self._context
        self._room_bytes = await context.files.room_bytes(self.batch.owner)
        senders = [
            LaneSender(
                context.sending, context.files, self.batch, plan, it, self._add, self._is_backed_up
            )
            for it in plan.lanes.values()
        ]
        try:
            due = self._due_ending() or await self._keep_writing(senders)
        except asyncio.CancelledError:
            with contextlib.suppress(StoreUnavailableError, TimeoutError, _LostError):
                async with asyncio.timeout(_LAST_WRITE_S):
                    await self._write()
            raise
        if due:
            await self._end(*due)
        else:
            error = context.files.no_room()
            await self._end("failed", Problem(error.code, error.message))

    async def _keep_writing(self, senders: list[LaneSender]) -> _Due | None:
        """None if it has run out of room."""
        clock, lanes = time.monotonic, [asyncio.create_task(it.run()) for it in senders]
        written_at = measured_at = clock()
        try:
            while not (due := self._due_ending()) and self._room_bytes >= 0:
                for sender, lane in zip(senders, lanes, strict=True):
                    if lane.done():
                        lane.result()  # Raises what ended it.
                    else:
                        sender.report_backlog()
                await wait_at_most(self.wakeup, _TICK_S)
                self.wakeup.clear()
                gap_s = min(self.batch.serial / _ENTRIES_PER_TICK_OF_GAP * _TICK_S, _LONGEST_GAP_S)
                with contextlib.suppress(StoreUnavailableError):
                    await self._catch_up()
                    if clock() - written_at >= gap_s or self._unwritten_bytes >= PART_BYTES:
                        written_at = clock()
                        await self._write()
                    if clock() - measured_at >= _MEASURE_ROOM_EVERY_S or self._room_bytes < 0:
                        measured_at = clock()
                        self._room_bytes = await self._context.files.room_bytes(self.batch.owner)
        finally:
            for lane in lanes:
                lane.cancel()
            await asyncio.gather(*lanes, return_exceptions=True)
        return due

    async def _give_up(self) -> None:
        batch, index = self.batch, 0
        reason = f"batch_{batch.ending}", _UNANSWERED[batch.ending or ""]
        splitter = LineSplitter(batch.input.size)
        async with self._context.reading:
            async for line in lines_of(
                self._context.files.stream(batch.owner, batch.input), splitter
            ):
                if not self._done[index]:
                    custom_id, _ = read_request(line.data, splitter.encoding, batch.endpoint)
                    self._add(unanswered(batch.id, index, custom_id, *reason))
                if self._unwritten_bytes >= PART_BYTES:
                    await self._write()
                index += 1
        await self._write()

    async def _publish(self) -> None:
        """All that it writes follows from the journal, so two gateways would write the same."""
        context, now = self._context, time.time()
        if not self.batch.file_ids:
            ids = tuple(file_id_of(new_content_key(now), self.batch.output_kept_s) for _ in "12")
            await self._write(lambda it: replace(it, file_ids=ids))
        batch = self.batch
        assert batch.file_ids
        output, errors = (
            context.files.writer(batch.owner, content_key(it)) for it in batch.file_ids
        )
        async with context.reading:
            async for group in _grouped(context.journals.segments(batch)):
                segments = iter(group)
                async for data in each(partial(context.journals.read_segment, batch), group):
                    split = next(segments).output_bytes
                    await output.write(memoryview(data)[:split])
                    await errors.write(memoryview(data)[split:])
            kinds = zip(batch.file_ids, (output, errors), ("output", "error"), strict=True)
            for file_id, writer, kind in kinds:
                if writer.size:
                    await writer.flush()
                    file = File(file_id, writer.size, f"{batch.id}_{kind}.jsonl", "batch_output")
                    await context.files.add(batch.owner, file)
        ended = replace(batch, ended_at=int(time.time()), segment=None)
        await context.journals.save(ended)
        self.batch = ended

    def _due_ending(self) -> _Due | None:
        batch = self.batch
        if batch.cancelling_at:
            return "cancelled", None
        if batch.left == len(self._unwritten):
            return "completed", None
        if time.time() >= batch.expires_at:
            return "expired", None
        is_revoked = self._context.sending.directory.has_revoked(batch.tenant, batch.key)
        return ("failed", _KEY_REVOKED) if is_revoked else None

    def _add(self, result: Result) -> None:
        self._unwritten[result.request] = result
        self._unwritten_bytes += len(result.line)
        if self._unwritten_bytes >= PART_BYTES or len(self._unwritten) == self.batch.left:
            self.wakeup.set()

    def _is_backed_up(self) -> bool:
        return self._unwritten_bytes >= 2 * PART_BYTES

    async def _end(self, ending: Ending, *problems: Problem | None) -> None:
        def ended(batch: Batch) -> Batch:
            # A cancel that was accepted holds, even if it came at the last moment.
            decided = batch.ending or ("cancelled" if batch.cancelling_at else ending)
            told = list(dict.fromkeys([*batch.problems, *filter(None, problems)]))
            at = batch.finalizing_at or int(time.time())
            return replace(batch, ending=decided, problems=told, finalizing_at=at)

        while True:
            try:
                return await self._write(ended)
            except StoreUnavailableError as error:
                if not self._unwritten:
                    raise
                await asyncio.sleep(error.retry_after_s or 0)

    async def _write(self, change: Callable[[Batch], Batch] | None = None) -> None:
        """Stores the results that it has, a part's worth to an entry, and then the change."""
        context, owed = self._context, list(self._unwritten)
        while (owed := [it for it in owed if it in self._unwritten]) or change:
            results, segment = _part_of(self._unwritten[it] for it in owed), None
            changed = with_results(self.batch, results, str(datetime.now(UTC).date()))
            if results:
                segment = await context.journals.add_segment(
                    self.batch,
                    [it.request for it in results],
                    output=b"".join(it.line for it in results if it.is_ok),
                    errors=b"".join(it.line for it in results if not it.is_ok),
                )
            is_last = len(results) == len(owed)
            if change and is_last:
                changed = change(changed)
            if entry := await context.journals.append(changed, segment):
                self._advance(entry, [segment] if segment else [])
                await context.bill(entry)
                if is_last:
                    return
            else:
                await self._catch_up(is_behind=True)

    async def _catch_up(self, *, is_behind: bool = False) -> None:
        """With a cancel, a rival's claim, or an entry of its own whose write seemed to fail."""
        journals, before = self._context.journals, self.batch
        if is_behind:
            last = await journals.find(before.owner, before.id, before)
        else:
            last = await journals.last_entry(before)
        if last is None or last.ended_at or last.holder != self._context.gateway:
            raise _LostError
        self._advance(last, [it async for it in journals.segments(last, before.serial)])

    def _mark_done(self, segment: Segment) -> None:
        for request in segment.requests:
            self._done[request] = True

    def _advance(self, entry: Batch, segments: list[Segment]) -> None:
        self.batch = entry
        for segment in segments:
            self._mark_done(segment)
            self._room_bytes -= segment.output_bytes + segment.error_bytes
            for result in filter(None, (self._unwritten.pop(it, None) for it in segment.requests)):
                self._unwritten_bytes -= len(result.line)
                self._context.results["completed" if result.is_ok else "failed"] += 1
                for model, used in result.charges:
                    self._context.usage.show(entry.tenant, model, used)


def _part_of(results: Iterable[Result]) -> list[Result]:
    taken, size = list[Result](), 0
    for result in results:
        size += len(result.line)
        if taken and size > PART_BYTES:
            break
        taken.append(result)
    return taken


async def _grouped(segments: AsyncIterator[Segment]) -> AsyncIterator[list[Segment]]:
    """Into as many as may be in memory at once."""
    group, size = list[Segment](), 0
    async for segment in segments:
        size += segment.output_bytes + segment.error_bytes
        if group and size > PART_BYTES:
            yield group
            group, size = [], segment.output_bytes + segment.error_bytes
        group.append(segment)
    yield group
