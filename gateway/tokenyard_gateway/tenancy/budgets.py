"""Holds tenants to their budgets, and refreshes what each has spent from recorded usage."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from math import inf

from tokenyard_core.specs.tenant import Budget
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.routing.types import ServiceTier
from tokenyard_gateway.tenancy.budget_tracker import BudgetTracker, period_of
from tokenyard_gateway.tenancy.quotas.book import QuotaBook
from tokenyard_gateway.tenancy.usage.recorder import UsageRecorder
from tokenyard_gateway.tenancy.usage.rows import StoreError, Used

USAGE_LAG_S = 2.0
"""How long one gateway's usage takes to reach Redis, at the most."""
BATCH_USAGE_LAG_S = 12.0
"""How long a batch's request takes to reach usage, which it does only once its answer is stored."""
_REFRESH_S = 0.25
_PAST_DAYS_S = 10.0
"""Summing a month of thousands of tenants takes long, and its earlier days seldom change."""
_PAUSE_PER_WORK, _LONGEST_PAUSE_S = 20, 2.0
_WAIT_S, _POLL_S = 10.0, 0.05
_MAX_WAITERS = 1024


class Budgets:
    """One for each gateway, whose `run` lasts as long as the process."""

    def __init__(self, recorder: UsageRecorder, book: QuotaBook) -> None:
        self.trackers: dict[str, BudgetTracker] = {}
        self._recorder = recorder
        self._book = book
        self._changed = asyncio.Event()
        self._past: dict[tuple[date, date], dict[str, Used]] = {}
        self._past_read_at = -inf

    def configure(self, budgets: Mapping[str, Budget]) -> None:
        self.trackers = {
            name: self.trackers.get(name) or BudgetTracker(name, it) for name, it in budgets.items()
        }
        for name, tracker in self.trackers.items():
            tracker.is_known &= tracker.budget.period == budgets[name].period
            tracker.budget = budgets[name]
        self._changed.set()

    async def enter(self, tracker: BudgetTracker, tier: ServiceTier, estimate: float) -> None:
        """Raises the refusal. Otherwise the tracker's `settle` must follow."""
        # A batch tries again by itself, and would take all the places for waiting.
        give_up_at = time.monotonic() + (0.0 if tier is ServiceTier.BATCH else _WAIT_S)
        while not tracker.has_room(self._book.gateways, tier):
            if tracker.is_spent:
                raise tracker.refusal()
            if time.monotonic() >= give_up_at or tracker.waiters >= _MAX_WAITERS:
                message = f"The tenant '{tracker.tenant}' has so little of its budget left that "
                message += "other requests may spend it. Try again in a moment."
                if not tracker.is_known:
                    message = (
                        f"What the tenant '{tracker.tenant}' has spent cannot be read just now."
                    )
                raise GatewayError(429, "rate_limit_exceeded", message, retry_after_s=USAGE_LAG_S)
            tracker.waiters += 1
            try:
                await asyncio.sleep(_POLL_S)
            finally:
                tracker.waiters -= 1
        tracker.open(estimate)

    async def run(self) -> None:
        has_caught_up, replicator = False, self._recorder.replicator
        while True:
            if not self.trackers:
                self._changed.clear()
                await self._changed.wait()
                continue
            today, began_at = datetime.now(UTC).date(), time.monotonic()
            close = [it for it in self.trackers.values() if it.is_known and it.is_close(began_at)]
            if replicator and (close or not has_caught_up):
                # With Redis down, it goes by its own copy.
                with contextlib.suppress(StoreError):
                    await replicator.refresh(
                        today if has_caught_up else today.replace(day=1), today
                    )
            has_caught_up = True
            with contextlib.suppress(StoreError):
                await self._refresh(today, replicator.heard_at if replicator else began_at)
            work_s = time.monotonic() - began_at
            pause_s = work_s if close else min(_PAUSE_PER_WORK * work_s, _LONGEST_PAUSE_S)
            await asyncio.sleep(max(_REFRESH_S, pause_s))

    async def _refresh(self, today: date, heard_at: float) -> None:
        trackers = [(it, it.budget, it.since_refresh) for it in self.trackers.values()]
        began_at = time.monotonic()
        firsts = {period_of(budget, today)[0] for _, budget, _ in trackers}
        totals = {first: await self._totals(first, today) for first in firsts}
        for tracker, budget, counted in trackers:
            first, used = period_of(budget, today)[0], Used()
            for part in totals[first]:
                used.add(part.get(tracker.tenant, Used()))
            tracker.begin_period(first)
            tracker.take_as_billed(began_at - BATCH_USAGE_LAG_S)
            tracker.recorded = used.cost or 0.0
            tracker.since_refresh -= counted
            tracker.is_known = tracker.budget.period == budget.period
            tracker.usual_cost = tracker.usual_cost or tracker.recorded / max(used.requests, 1)
            # Cut off from the others, it never hears, and so keeps to its share of what was left.
            tracker.take_as_heard(heard_at - USAGE_LAG_S)

    async def _totals(self, first: date, today: date) -> list[dict[str, Used]]:
        """By tenant, in parts that add up. Yesterday's may still be on its way."""
        yesterday, now = today - timedelta(days=1), time.monotonic()
        if first >= yesterday:
            return [await self._recorder.by_tenant(first, today)]
        past = first, yesterday - timedelta(days=1)
        if past not in self._past or now - self._past_read_at > _PAST_DAYS_S:
            self._past, self._past_read_at = {past: await self._recorder.by_tenant(*past)}, now
        return [self._past[past], await self._recorder.by_tenant(yesterday, today)]
