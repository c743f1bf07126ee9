"""Records what each model's GPUs cost, busy or idle, so that the export can show the idle part.

Every gateway sees the same GPUs, so all write the same row, each going on from the newest copy
that it has. The row holds the cost so far, the moment up to which that counts, and the cost again
as its progress, so that the copy which knows most wins.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from tokenyard_core.durations import DAY_S
from tokenyard_gateway.tenancy.usage.recorder import UsageRecorder
from tokenyard_gateway.tenancy.usage.rows import BILL, Row, StoreError, Used, tagged

_SAMPLE_S, _WRITE_EVERY = 1.0, 5
_KEPT_SAMPLES = 600


class Sample(NamedTuple):
    began_at: float
    ended_at: float
    costs_per_hour: Mapping[str, float]


def extended(before: Used, model: str, day_start: float, samples: Iterable[Sample]) -> Used:
    cost, until = before.cost or 0.0, day_start + before.cached_tokens / 1000
    for began_at, ended_at, costs_per_hour in samples:
        if (ended_at := min(ended_at, day_start + DAY_S)) > max(began_at, until):
            cost += costs_per_hour.get(model, 0.0) * (ended_at - max(began_at, until)) / 3600
            until = ended_at
    return Used(0, round(cost * 1e6), round((until - day_start) * 1000), 0, cost)


class Bill:
    """One for each gateway, whose `run` lasts as long as the process."""

    def __init__(
        self,
        recorder: UsageRecorder,
        costs_per_hour: Callable[[], Mapping[str, float]],
        base_of: Callable[[str], str | None],
    ) -> None:
        self._recorder = recorder
        self._costs_per_hour = costs_per_hour
        self._base_of = base_of
        self._samples: deque[Sample] = deque(maxlen=_KEPT_SAMPLES)
        self._sampled_at = time.time()
        self._costs: Mapping[str, float] = {}

    async def run(self) -> None:
        try:
            while True:
                for _ in range(_WRITE_EVERY):
                    await asyncio.sleep(_SAMPLE_S)
                    self._sample()
                await self.write()
        finally:
            await self.write()

    async def write(self) -> None:
        """If it fails, the next write makes up for it."""
        self._sample()
        samples, rows = list(self._samples), []
        models = {model for each in samples for model in each.costs_per_hour}
        moments = (samples[0].began_at, samples[-1].ended_at) if samples else ()
        with contextlib.suppress(StoreError):
            for day_start in {moment // DAY_S * DAY_S for moment in moments}:
                day = str(datetime.fromtimestamp(day_start, UTC).date())
                known = await self._recorder.ledger.read(day, day, BILL, _by_model)
                rows += await asyncio.to_thread(_rows, known, models, day, day_start, samples)
                rows += self._links(day)
            if rows:
                await self._recorder.restate(rows)
                self._samples = deque(list(self._samples)[-30:], _KEPT_SAMPLES)

    def _sample(self) -> None:
        now = time.time()
        if self._costs:
            self._samples.append(Sample(self._sampled_at, now, self._costs))
        self._sampled_at, self._costs = now, self._costs_per_hour()

    def _links(self, day: str) -> list[Row]:
        """Which model's GPUs each adapter in use runs on."""
        names = {key[-1] for key, _ in self._recorder.served()}
        bases = ((name, self._base_of(name)) for name in names)
        return [(tagged("base", base), (day, BILL, name), Used(1)) for name, base in bases if base]


def _by_model(rows: Iterator[Row]) -> dict[str, Used]:
    return {key[2]: used for run, key, used in rows if run == BILL}


def _rows(
    known: Mapping[str, Used], models: set[str], day: str, day_start: float, samples: list[Sample]
) -> list[Row]:
    totals = ((it, extended(known.get(it, Used()), it, day_start, samples)) for it in models)
    return [(BILL, (day, BILL, model), used) for model, used in totals if used.cost]
