"""Runs the scheduler against the wall clock.

The scheduler is told the time, and never waits for anything. A timer that fires late delays what
was due, but not what comes after it, so late timers add jitter and no drift.
"""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokenyard_lab.engine.scheduler import Job, JobEvent, Scheduler

_TIMER_RESOLUTION_S = 0.001


@dataclass(slots=True)
class Watch:
    """Owns a job: wakes its request's handler when there is something to send."""

    progress: asyncio.Event
    wake_at_tokens: int
    submitted_s: float = field(default=0.0, init=False)
    first_token_s: float = field(default=0.0, init=False)


class RealTimeEngine:
    """The server's scheduler and the one timer that advances it, for as long as it runs."""

    def __init__(
        self, scheduler: Scheduler[Watch], speed: float, on_event: Callable[[JobEvent[Watch]], None]
    ) -> None:
        self.scheduler = scheduler
        self._speed = speed
        self._on_event = on_event
        self._started_s = time.monotonic()
        self._caught_up_s = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def running(self, jobs: Sequence[Job[Watch]]) -> Iterator[None]:
        """Run `jobs`, and abort those that have not finished when the block is left."""
        now_s = self._catch_up()
        try:
            for job in jobs:
                job.owner.submitted_s = now_s
                self.scheduler.submit(job)
            self._set_timer(now_s)
            yield
        finally:
            for job in jobs:
                self.scheduler.abort(job)

    def resume(self) -> None:
        """The process has been stopped. Its GPU would have had no work, so that time is lost."""
        self._started_s = time.monotonic() - self._caught_up_s / self._speed

    def _catch_up(self) -> float:
        now_s = max((time.monotonic() - self._started_s) * self._speed, self._caught_up_s)
        self._caught_up_s = now_s
        for event in self.scheduler.advance(now_s):
            watch = event.job.owner
            if event.kind == "first-token":
                watch.first_token_s = event.at_s
            else:
                watch.progress.set()
            self._on_event(event)
        generated = self.scheduler.generated
        for job in self.scheduler.decoding:
            if generated(job) >= job.owner.wake_at_tokens:
                job.owner.progress.set()
        return now_s

    def _set_timer(self, now_s: float) -> None:
        if self._timer is None and (due_s := self.scheduler.next_step_s) < float("inf"):
            delay_s = max((due_s - now_s) / self._speed, _TIMER_RESOLUTION_S)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._set_timer(self._catch_up())
