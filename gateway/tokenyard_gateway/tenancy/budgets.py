"""Holds tenants to their budgets. What a tenant has spent is what usage says, so it outlives
whatever usage outlives.

A gateway hears of the others' spending a few seconds late. So it takes each of them to have spent
as much lately as it has, and to have as much under way. Far from the limit that changes nothing.
Close to it, requests wait for news, and each round spends a part of what is left.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta

from tokenyard_core.specs.tenant import Budget
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.tenancy.quotas.book import QuotaBook
from tokenyard_gateway.tenancy.usage.recorder import UsageRecorder
from tokenyard_gateway.tenancy.usage.rows import StoreError, Used

NEWS_S = 2.0
"""How long one gateway's usage takes to reach Redis, at the most."""
_TREND_S = 60.0
_CAUTION = 2
"""Open requests may turn out dearer than the usual one."""
_REFRESH_S = 0.25
_PAUSE_PER_WORK, _LONGEST_PAUSE_S = 20, 2.0
_WAIT_S, _POLL_S = 10.0, 0.05
_MAX_WAITERS = 1024


def period_of(budget: Budget, today: date) -> tuple[date, date]:
    """Its first day, and the first of the next."""
    if budget.period == "day":
        return today, today + timedelta(days=1)
    first = today.replace(day=1)
    return first, (first + timedelta(days=31)).replace(day=1)


class Purse:
    """One tenant's budget as this gateway sees it. `Budgets` keeps it while the tenant has one."""

    def __init__(self, tenant: str, budget: Budget) -> None:
        self.tenant = tenant
        self.budget = budget
        self.is_known = False
        self.recorded = 0.0
        """In the period, by all gateways, as of the last refresh."""
        self.since_refresh = 0.0
        self.open_requests = self.waiters = 0
        self.usual_cost = 0.0
        self._lately: deque[tuple[float, float]] = deque()
        self._lately_sum = 0.0
        self._marks: deque[tuple[float, float]] = deque(maxlen=2)
        """When, and what had been spent: the older is a minute or two ago."""

    @property
    def spent(self) -> float:
        return self.recorded + self.since_refresh

    @property
    def renews_on(self) -> date:
        return period_of(self.budget, datetime.now(UTC).date())[1]

    def has_room(self, gateways: int) -> bool:
        under_way = _CAUTION * self.open_requests * self.usual_cost
        unheard = (gateways - 1) * (self._lately_sum + under_way)
        return self.is_known and self.spent + under_way + unheard < self.budget.amount

    def is_close(self, now: float) -> bool:
        """Whether it may run out within minutes, so that news is worth asking for."""
        if not self._marks or now - self._marks[-1][0] > _TREND_S:
            self._marks.append((now, self.spent))
        left = self.budget.amount - self.spent
        return left > 0 and (self.waiters > 0 or left < 4 * (self.spent - self._marks[0][1]))

    def settle(self, cost: float, now: float) -> None:
        self.open_requests -= 1
        if cost:
            self.since_refresh += cost
            self.usual_cost += (0.1 if self.usual_cost else 1) * (cost - self.usual_cost)
            self._lately_sum += cost
            if self._lately and now - self._lately[-1][0] < _REFRESH_S:
                now, before = self._lately.pop()
                cost += before
            self._lately.append((now, cost))

    def take_as_heard(self, until: float) -> None:
        while self._lately and self._lately[0][0] < until:
            self._lately_sum -= self._lately.popleft()[1]

    def refusal(self) -> GatewayError:
        amount, period = self.budget.amount, self.budget.period
        message = (
            f"The tenant '{self.tenant}' has spent its budget of {amount:g} for the {period}. "
            f"It renews on {self.renews_on} at 00:00 UTC."
        )
        return GatewayError(429, "insufficient_quota", message)


class Budgets:
    """One for each gateway, whose `run` lasts as long as the process."""

    def __init__(self, recorder: UsageRecorder, book: QuotaBook) -> None:
        self.purses: dict[str, Purse] = {}
        self._recorder = recorder
        self._book = book
        self._changed = asyncio.Event()

    def configure(self, budgets: Mapping[str, Budget]) -> None:
        self.purses = {
            name: self.purses.get(name) or Purse(name, it) for name, it in budgets.items()
        }
        for name, purse in self.purses.items():
            purse.is_known &= purse.budget.period == budgets[name].period
            purse.budget = budgets[name]
        self._changed.set()

    async def enter(self, purse: Purse) -> None:
        """Raises the refusal. Otherwise the purse's `settle` must follow."""
        give_up_at = time.monotonic() + _WAIT_S
        while not purse.has_room(self._book.gateways):
            if purse.is_known and purse.spent >= purse.budget.amount:
                raise purse.refusal()
            if time.monotonic() > give_up_at or purse.waiters >= _MAX_WAITERS:
                message = f"The tenant '{purse.tenant}' has so little of its budget left that "
                message += "other requests may spend it. Try again in a moment."
                if not purse.is_known:
                    message = f"What the tenant '{purse.tenant}' has spent cannot be read just now."
                raise GatewayError(429, "rate_limit_exceeded", message, retry_after_s=NEWS_S)
            purse.waiters += 1
            try:
                await asyncio.sleep(_POLL_S)
            finally:
                purse.waiters -= 1
        purse.open_requests += 1

    async def run(self) -> None:
        has_caught_up, replicator = False, self._recorder.replicator
        while True:
            if not self.purses:
                self._changed.clear()
                await self._changed.wait()
                continue
            today, began_at = datetime.now(UTC).date(), time.monotonic()
            close = [it for it in self.purses.values() if it.is_known and it.is_close(began_at)]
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
        purses = [(it, it.budget, it.since_refresh) for it in self.purses.values()]
        firsts = {period_of(budget, today)[0] for _, budget, _ in purses}
        totals = {first: await self._recorder.by_tenant(first, today) for first in firsts}
        for purse, budget, counted in purses:
            used = totals[period_of(budget, today)[0]].get(purse.tenant, Used())
            purse.recorded = used.cost or 0.0
            purse.since_refresh -= counted
            purse.is_known = purse.budget.period == budget.period
            purse.usual_cost = purse.usual_cost or purse.recorded / max(used.requests, 1)
            # Cut off from the others, it never hears, and so keeps to its share of what was left.
            purse.take_as_heard(heard_at - NEWS_S)
