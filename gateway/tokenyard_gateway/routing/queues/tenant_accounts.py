"""Whose turn it is: the higher priority's, and then that of the tenant furthest behind its share.

A tenant's standing is the rate at which it has been served tokens, divided by its weight. Always
serving the lowest standing makes them equal among tenants that keep waiting, which is sharing by
weight. The rate is taken over half a minute, so that a burst within a tenant's share is forgiven.
A tenant that begins to flood is held to the last moment's rate too, or it would shut out the rest
for that long.
"""

from math import exp, inf

from tokenyard_gateway.routing.peers.updates import Updates
from tokenyard_gateway.routing.state.overload import Overload
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.state.traffic_stats import TrafficStats
from tokenyard_gateway.routing.types import Order, Share, Usage

_LONG_S = 30.0
_SHORT_S = 3.0
_FLOOD = 3.0
"""Offering this many times a rate is enough to be held to it."""
_SURGE = 1.5
_WELL_BEHIND = 0.9
_QUIET = 0.5
_REMEMBERED_S = 600.0
_LONGEST_GAP_S = 120.0
_EXPECTED_FOR_GAPS = 3.0
"""A tenant is expected back for this many times the gap between two of its requests."""
_NEWS_LASTS_S = 0.15

Rank = tuple[Order, float]
"""The lowest goes first."""


class _Rates:
    """One tenant's tokens a second, for its weight. Dropped after `_REMEMBERED_S` of silence."""

    __slots__ = ("at", "long", "offered", "offered_at", "short", "usually_offered")

    def __init__(self, now: float) -> None:
        self.at = now
        self.offered_at = -inf
        self.long = self.short = self.offered = self.usually_offered = 0.0

    def add(self, tokens: float, now: float) -> float:
        """Returns the standing."""
        if (since_s := self.at - now) < 0:
            self.at = now
            self.long *= (kept := exp(since_s / _LONG_S))
            self.usually_offered *= kept
            self.short *= (kept := exp(since_s / _SHORT_S))
            self.offered *= kept
        if tokens:
            self.long = max(self.long + tokens / _LONG_S, 0.0)
            self.short = max(self.short + tokens / _SHORT_S, 0.0)
        if self.offered < _SURGE * self.usually_offered:
            return self.long
        return max(self.long, min(self.short, self.offered / _FLOOD))


class TenantAccounts:
    """What each tenant has offered and been served, at all gateways. A `Router` owns one for
    online requests, and one for background work."""

    def __init__(
        self, workload: TrafficStats, overload: Overload, *, is_background: bool = False
    ) -> None:
        self._is_background = is_background
        self._workload = workload
        self._overload = overload
        self._rates: dict[Share, _Rates] = {}
        self._leaders: dict[Order, _Rates] = {}
        """For each priority, the tenant with the highest standing."""
        self._served_at: dict[Order, float] = {}
        self._seen = _RunnerUp()
        self._expected = _RunnerUp()
        self._held_up_elsewhere: dict[Share, float] = {}
        self._tidy_at = -inf

    def are_competing(self, now: float, is_guarded: bool = True) -> bool:
        """Whether two tenants are expected back. One request is no sign of that, but it counts
        in a flood, and briefly where nothing else keeps a tenant from filling the engines."""
        if now < self._expected.second:
            return True
        since_s = now - self._seen.second
        return since_s < _REMEMBERED_S and (
            self._overload.many_are_late() or (not is_guarded and since_s < _LONG_S)
        )

    def collided(self, now: float) -> None:
        """Two tenants are waiting at once."""
        self._expected.second = max(self._expected.second, now + _LONG_S)

    def offered(self, share: Share, prompt_tokens: float, now: float) -> None:
        rates = self._rates_of(share, now)
        rates.add(0.0, now)
        tokens = (prompt_tokens + self._workload.mean_output_tokens) / share.weight
        rates.offered += tokens / _SHORT_S
        rates.usually_offered += tokens / _LONG_S
        if (gap_s := now - rates.offered_at) <= _LONGEST_GAP_S:
            self._expected.note(share, now + max(_EXPECTED_FOR_GAPS * gap_s, _LONG_S))
        rates.offered_at = now
        self._seen.note(share, now)

    def placed(self, share: Share, prompt_tokens: float, now: float) -> float:
        """Charges an estimate, and returns it."""
        tokens = prompt_tokens + self._workload.mean_output_tokens
        self._charge(share, tokens, now)
        return tokens

    def finished(self, sent: InFlightRequest, usage: Usage | None, now: float) -> None:
        """Replaces the estimate with what was served."""
        if share := sent.request.share:
            served = sent.prompt_tokens + sent.output_tokens
            if usage and usage.plausible():
                served = usage.prompt_tokens + usage.output_tokens
            self._charge(share, served - sent.charged_tokens, now)

    def hear(self, updates: Updates, now: float) -> None:
        """Take in whom another gateway has served, and whom it cannot."""
        for placed in updates.placed:
            if placed.share and bool(placed.share.tier) == self._is_background:
                self.offered(placed.share, placed.prompt_tokens, now)
                if self.are_competing(now):
                    self.placed(placed.share, placed.prompt_tokens, now)
        heard = self._held_up_elsewhere.items()
        self._held_up_elsewhere = {share: until for share, until in heard if until > now}
        if updates.held_up:
            self._held_up_elsewhere[updates.held_up] = now + _NEWS_LASTS_S

    def rank(self, share: Share, now: float) -> Rank:
        rates = self._rates.get(share)
        return share.order, rates.add(0.0, now) if rates else 0.0

    def gives_way(self, share: Share, now: float) -> bool:
        """To a tenant that waits at another gateway, and precedes it by more than views differ."""
        for other, until in self._held_up_elsewhere.items():
            order, standing = self.rank(share, now)
            if until > now and self.rank(other, now) < (order, _WELL_BEHIND * standing):
                return True
        return False

    def precedence(self, share: Share, now: float) -> int:
        """One for being well behind an equal, and one for a lower priority being served too."""
        leader = self._leaders.get(share.order)
        is_behind = leader and self.rank(share, now)[1] < _WELL_BEHIND * leader.add(0.0, now)
        return bool(is_behind) + (not self.is_lowest(share, now))

    def is_lowest(self, share: Share, now: float) -> bool:
        """No lower priority has lately been served."""
        own_order = share.order
        for order, served_at in self._served_at.items():
            if order > own_order and now - served_at < _LONG_S:
                return False
        return True

    def is_quiet(self, share: Share, now: float) -> bool:
        """It asks for far less than an equal is served, so it is not what fills the fleet."""
        rates = self._rates_of(share, now)
        leader = self._leaders.get(share.order, rates)
        leader.add(0.0, now)
        return max(rates.add(0.0, now), rates.usually_offered) < _QUIET * leader.long

    def _charge(self, share: Share, tokens: float, now: float) -> None:
        rates, order = self._rates_of(share, now), share.order
        standing = rates.add(tokens / share.weight, now)
        leader = self._leaders.get(order)
        if leader is not rates and (leader is None or standing > leader.add(0.0, now)):
            self._leaders[order] = rates
        self._served_at[order] = now

    def _rates_of(self, share: Share, now: float) -> _Rates:
        if (rates := self._rates.get(share)) is None:
            if now >= self._tidy_at:
                self._tidy_at = now + _REMEMBERED_S
                self._rates = {s: r for s, r in self._rates.items() if now - r.at < _REMEMBERED_S}
            rates = self._rates[share] = _Rates(now)
        return rates


class _RunnerUp:
    """Of the latest time noted for each tenant, keeps the second latest."""

    def __init__(self) -> None:
        self._leader: Share | None = None
        self._first = self.second = -inf

    def note(self, share: Share, at: float) -> None:
        if share != self._leader:
            self.second = max(self.second, min(at, self._first))
        if at > self._first:
            self._leader, self._first = share, at
