"""Whether a tenant's budget has room for one more request. No I/O.

A gateway hears of the others' spending a few seconds late. So it takes each of them to have spent
as much lately as it has, and to have as much under way. Far from the limit that changes nothing.
Close to it, requests wait for that, and each round spends a part of what is left.
"""

from collections import deque
from datetime import UTC, date, datetime, timedelta

from tokenyard_core.specs.tenant import Budget
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.routing.types import ServiceTier

_TREND_S = 60.0
_CAUTION = 2
"""Open requests may turn out dearer than expected."""
_BACKGROUND_CAUTION = 8 * _CAUTION
"""These may be queued for hours, and must not set aside what online requests need meanwhile."""
_BUCKET_S = 0.25
"""Costs that are this close in time are kept as one."""


def period_of(budget: Budget, today: date) -> tuple[date, date]:
    """Its first day, and the first of the next."""
    if budget.period == "day":
        return today, today + timedelta(days=1)
    first = today.replace(day=1)
    return first, (first + timedelta(days=31)).replace(day=1)


class _RecentSpend:
    """What a `BudgetTracker` has spent within a span whose start moves on."""

    def __init__(self) -> None:
        self.total = 0.0
        self._costs: deque[tuple[float, float]] = deque()

    def add(self, cost: float, now: float) -> None:
        self.total += cost
        if self._costs and now - self._costs[-1][0] < _BUCKET_S:
            now, before = self._costs.pop()
            cost += before
        self._costs.append((now, cost))

    def forget(self, until: float) -> None:
        while self._costs and self._costs[0][0] < until:
            self.total -= self._costs.popleft()[1]


class BudgetTracker:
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
        self._open_estimates = 0.0
        """They bound a tenant's first requests, and those far larger than its usual one."""
        self._first_day: date | None = None
        self._unshared, self._unbilled = _RecentSpend(), _RecentSpend()
        self._marks: deque[tuple[float, float]] = deque(maxlen=2)
        """When, and what had been spent: the older is a minute or two ago."""

    @property
    def spent(self) -> float:
        return self.recorded + self.since_refresh

    @property
    def renews_on(self) -> date:
        return period_of(self.budget, datetime.now(UTC).date())[1]

    @property
    def is_spent(self) -> bool:
        """Not by the last period's figures, which it has for a moment after midnight."""
        is_current = self._first_day == period_of(self.budget, datetime.now(UTC).date())[0]
        return self.is_known and is_current and self.spent >= self.budget.amount

    def has_room(self, gateways: int, tier: ServiceTier = ServiceTier.ONLINE) -> bool:
        caution = _BACKGROUND_CAUTION if tier else _CAUTION
        expected = max(self.open_requests * self.usual_cost, self._open_estimates)
        under_way = caution * expected + self._unbilled.total
        unheard = (gateways - 1) * (self._unshared.total + under_way)
        return self.is_known and self.spent + under_way + unheard < self.budget.amount

    def is_close(self, now: float) -> bool:
        """Whether it may run out within minutes, so that the others' usage is worth reading."""
        if not self._marks or now - self._marks[-1][0] > _TREND_S:
            self._marks.append((now, self.spent))
        left = self.budget.amount - self.spent
        return left > 0 and (self.waiters > 0 or left < 4 * (self.spent - self._marks[0][1]))

    def open(self, estimate: float = 0.0) -> None:
        self.open_requests += 1
        self._open_estimates += estimate

    def settle(
        self, cost: float, now: float, estimate: float = 0.0, *, is_recorded: bool = True
    ) -> None:
        """`estimate` is the one that it was opened with."""
        self.open_requests -= 1
        self._open_estimates = self._open_estimates - estimate if self.open_requests else 0.0
        if cost:
            self.since_refresh += cost if is_recorded else 0.0
            self.usual_cost += (0.1 if self.usual_cost else 1) * (cost - self.usual_cost)
            (self._unshared if is_recorded else self._unbilled).add(cost, now)

    def take_as_heard(self, until: float) -> None:
        self._unshared.forget(until)

    def take_as_billed(self, until: float) -> None:
        self._unbilled.forget(until)

    def begin_period(self, first_day: date) -> None:
        """What the others may have spent in the last one, unheard, no longer matters."""
        if self._first_day not in (None, first_day):
            self._unshared = _RecentSpend()
            self._marks.clear()
        self._first_day = first_day

    def refusal(self) -> GatewayError:
        amount, period = self.budget.amount, self.budget.period
        message = (
            f"The tenant '{self.tenant}' has spent its budget of {amount:g} for the {period}. "
            f"It renews on {self.renews_on} at 00:00 UTC."
        )
        return GatewayError(429, "insufficient_quota", message)
