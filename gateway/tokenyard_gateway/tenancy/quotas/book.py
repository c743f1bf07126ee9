"""All of one gateway's quotas, and its side of the exchange with other gateways. It does no I/O.

A gateway is in one of three states:

    alone     there is no Redis, and it has the whole of every limit
    joined    it spends its spare, and a request for which that is too little waits for more
    cut off   its messages do not come back, and it holds each tenant to its own share

One message is under way at a time, so under load they grow and do not multiply.
"""

import secrets
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf

import msgspec

from tokenyard_core.specs.tenant import Limits
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.tenancy.quotas.allowance import NEVER, Claim
from tokenyard_gateway.tenancy.quotas.quota import Quota, Reservation

CHANNEL = "tokenyard:quotas:1"
"""The number changes with the format, so that two releases never misread each other."""

_ROUTINE_S = 0.2
_PROBE_S = 0.09
_ECHO_OVERDUE_S = 1.0
_PEER_GONE_S = 3.0
_FIRST_LISTEN_S = 0.2
_REJOIN_S = 1.0
"""The others take up to this long to find that Redis is back."""
_SPARE_WAIT_S = 5.0
"""A last resort: by then a gateway that cannot give up its spare has been taken for gone."""
_RELEASE_WAIT_S = 0.05
"""A client can be back before word has come that its last request, elsewhere, has ended."""
_GUESS_WAIT_S = 10.0
"""How long a request waits for a new tenant's first answers to show that it fits."""
_MAX_GUESS_WAITERS = 256
_MAX_MESSAGE_BYTES = 64 * 2**20

QuotaDecision = Reservation | GatewayError
Claims = dict[str, tuple[Claim, Claim, Claim]]
_SpentByGateway = dict[str, dict[int, int]]


class _Message(msgspec.Struct, array_like=True):
    gateway: str
    number: int
    clock: float
    wants_all: bool
    claims: msgspec.Raw
    of_others: dict[str, tuple[_SpentByGateway, _SpentByGateway]] = {}
    """Each tenant's requests and tokens, for a newcomer. So an upgrade forgives nothing."""


_decode_message = msgspec.msgpack.Decoder(_Message).decode
_decode_claims = msgspec.msgpack.Decoder(Claims).decode
_encode = msgspec.msgpack.Encoder().encode


@dataclass(slots=True, eq=False)
class Waiter:
    """A request that waits in the book until other gateways have answered for its quota."""

    quota: Quota
    tokens: int
    since: float
    on_outcome: Callable[[QuotaDecision], None]
    guess: Callable[[], int] | None = None
    """Gives `tokens` anew, if they are a guess."""
    waits_for_guess_until: float = -inf


class QuotaBook:
    """Every tenant's quota on one gateway. The `QuotaGate` owns it, and does its I/O."""

    def __init__(self, *, shared: bool) -> None:
        self.quotas: dict[str, Quota] = {}
        self.is_cut_off = False
        self.urgent = False
        """Someone waits for the next message."""
        self.listed_others = 0
        """How many other gateways the cluster lists, for one that has never heard from any."""
        self._shared = shared
        self._id = secrets.token_hex(8)
        self._heard_at: dict[str, float] = {}
        self._waiters: dict[Quota, deque[Waiter]] = {}
        self._changed: set[Quota] = set()
        self._under_way: list[Quota] | None = None
        self._number = 0
        self._sent_at = -inf
        self._ticked_at = self._unanswered_since = inf
        self._wants_all = True
        self._owes_all = False
        self._may_ask_at = inf

    def configure(self, limits: Mapping[str, Limits]) -> None:
        for name in limits.keys() | self.quotas.keys():
            quota = self._quota(name)
            if quota.set_limits(limits.get(name, _NO_LIMITS)) and self._shared:
                self._changed.add(quota)
            if name not in limits and not any(each.used or each.spare for each in quota.allowances):
                del self.quotas[name]

    # Requests

    def enter(
        self, quota: Quota, tokens: int, now: float, *, is_guess: bool = False
    ) -> Reservation | None:
        """Raises the refusal. None means that the request must `wait`."""
        quota.expire(now)
        may_wait = is_guess and len(self._waiters.get(quota, ())) < _MAX_GUESS_WAITERS
        if may_wait and _may_come_to_fit(quota, tokens):
            return None
        outcome = self._decide(quota, tokens, 0.0, now)
        if isinstance(outcome, GatewayError):
            raise outcome
        return outcome

    def wait(self, waiter: Waiter) -> None:
        if waiter.guess:
            waiter.waits_for_guess_until = waiter.since + _GUESS_WAIT_S
        self._waiters.setdefault(waiter.quota, deque()).append(waiter)
        if self._shared and waiter.quota.fits(waiter.tokens):
            self._tell_at_once(waiter.quota)

    def settle(self, reservation: Reservation, tokens: int, now: float) -> None:
        quota = reservation.quota
        if self._shared:
            self._changed.add(quota)
            spent, slots = quota.tokens, quota.slots
            used = spent.used + max(tokens - reservation.tokens, 0)
            if self._heard_at and (2 * used > spent.limit or 2 * slots.used > slots.limit):
                self.urgent = True
        quota.settle(reservation, tokens, now)
        if quota in self._waiters:
            self._serve_waiters(quota, now)

    def is_joining(self, now: float) -> bool:
        """For a moment after it starts, it knows neither the others nor that Redis is down."""
        return self._shared and bool(self.quotas) and not self.is_cut_off and now < self._may_ask_at

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    def _decide(
        self, quota: Quota, tokens: int, waited_s: float, now: float
    ) -> QuotaDecision | None:
        if self.is_cut_off:
            if refusal := quota.refusal(tokens, self.gateways, now):
                return refusal
        elif not quota.fits(tokens):
            spent, slots = quota.tokens, quota.slots
            may_free = spent.used > spent.own_used or slots.used > slots.own_used
            if may_free and waited_s < _RELEASE_WAIT_S:
                return None
            return quota.refusal(tokens, None, now)
        elif self._shared and not quota.has_spare(tokens) and waited_s < _SPARE_WAIT_S:
            return None
        reservation = quota.reserve(tokens, now)
        if self._shared:
            self._changed.add(quota)
        return reservation

    def _serve_waiters(self, quota: Quota, now: float) -> None:
        quota.expire(now)
        staying: deque[Waiter] = deque()
        for waiter in self._waiters.pop(quota):
            # The limit may have been lowered meanwhile.
            waiter.tokens = min(
                waiter.guess() if waiter.guess else waiter.tokens, quota.tokens.limit
            )
            if now < waiter.waits_for_guess_until and _may_come_to_fit(quota, waiter.tokens):
                waiter.since = now
                staying.append(waiter)
                continue
            outcome = self._decide(quota, waiter.tokens, now - waiter.since, now)
            if outcome is None:
                staying.append(waiter)
            else:
                waiter.on_outcome(outcome)
                self.urgent = self.urgent or (self._shared and isinstance(outcome, Reservation))
        if staying:
            self._waiters[quota] = staying

    # Other gateways

    def tick(self, connected: bool, now: float) -> None:
        """Call it often while requests wait, and otherwise a few times a second."""
        if (stalled_s := now - self._ticked_at) > _ECHO_OVERDUE_S / 2:
            # What has come meanwhile is still unread.
            self._unanswered_since += stalled_s
            self._heard_at = {name: at + stalled_s for name, at in self._heard_at.items()}
        self._ticked_at = now
        overdue = now - self._unanswered_since > _ECHO_OVERDUE_S
        if overdue or not (connected or self._may_ask_at == inf):
            self._cut_off(now)
        elif now >= self._may_ask_at:
            if self.is_cut_off:
                self._rejoin()
            for gateway, heard_at in list(self._heard_at.items()):
                if now - heard_at > _PEER_GONE_S:
                    self._forget(gateway)
        for quota in list(self._waiters):
            self._serve_waiters(quota, now)
            if any(quota.fits(each.tokens) for each in self._waiters.get(quota, ())):
                self._tell_at_once(quota)

    def write(self, now: float) -> bytes | None:
        """The next message, if one is due."""
        may_ask = now >= self._may_ask_at and not self.is_cut_off
        due = (self.urgent and may_ask) or now - self._sent_at >= _ROUTINE_S
        # Until one comes back they are only probes, and any may be lost.
        if is_probe := self._may_ask_at == inf:
            due = now - self._sent_at >= _PROBE_S
        if not due or not (is_probe or self._under_way is None):
            return None
        self._under_way, claims = [] if is_probe else list(self._changed), {}
        self._unanswered_since = min(self._unanswered_since, now)
        for quota in self._under_way:
            quota.expire(now)
            claims[quota.name] = self._claims(quota, may_ask, now)
        if may_ask:
            self._changed.clear()
        self._number, self._sent_at, self.urgent = self._number + 1, now, False
        raw = msgspec.Raw(_encode(claims))
        wants_all, self._wants_all = self._wants_all and not is_probe, self._wants_all and is_probe
        of_others = self._spent_by_others() if self._owes_all and not is_probe else {}
        self._owes_all = self._owes_all and is_probe
        return _encode(_Message(self._id, self._number, now, wants_all, raw, of_others))

    def read(self, data: bytes, now: float) -> None:
        """Raises ValueError for what no gateway wrote."""
        if len(data) > _MAX_MESSAGE_BYTES:
            raise ValueError(f"it has {len(data):,} bytes")
        message = _decode_message(data)
        if message.gateway != self._id:
            self._hear(message, now)
        elif self._may_ask_at == inf:
            self._may_ask_at = now + (_REJOIN_S if self.is_cut_off else _FIRST_LISTEN_S)
            self._heard_at = dict.fromkeys(self._heard_at, now)
            self._under_way, self._unanswered_since, self._sent_at = None, inf, -inf
        elif message.number == self._number and self._under_way is not None:
            self._hear_own(self._under_way, now)

    @property
    def gateways(self) -> int:
        return 1 + (len(self._heard_at) or (self.listed_others if self.is_cut_off else 0))

    def _claims(self, quota: Quota, may_ask: bool, now: float) -> list[Claim]:
        if not may_ask:
            return [allowance.statement() for allowance in quota.allowances]
        requests = tokens = 0
        for waiter in self._waiters.get(quota, ()):
            if quota.fits(waiter.tokens):
                requests += 1
                tokens += waiter.tokens
        gateways = self.gateways
        return [
            quota.requests.claim(requests, gateways, now),
            quota.tokens.claim(tokens, gateways, now),
            quota.slots.claim(requests, gateways, now),
        ]

    def _spent_by_others(self) -> dict[str, tuple[_SpentByGateway, _SpentByGateway]]:
        spent = {
            name: (quota.requests.spent_by_others(), quota.tokens.spent_by_others())
            for name, quota in self.quotas.items()
        }
        return {name: both for name, both in spent.items() if any(both)}

    def _hear_own(self, claimed: list[Quota], now: float) -> None:
        self._under_way, self._unanswered_since = None, inf
        for quota in claimed:
            for allowance in quota.allowances:
                if not allowance.granted():
                    self._tell_at_once(quota)
            if quota in self._waiters:
                self._serve_waiters(quota, now)

    def _hear(self, message: _Message, now: float) -> None:
        if not abs(now - message.clock) < NEVER:
            raise ValueError("its clock is impossible")
        claims, ahead_s = _decode_claims(message.claims), round(now - message.clock)
        # One that was taken for gone has lost its spare here, and must state it again.
        self._wants_all = self._wants_all or message.gateway not in self._heard_at
        self._heard_at[message.gateway] = now
        if message.wants_all:
            self._changed.update(self.quotas.values())
            self.urgent = self._owes_all = True
        for name, both in message.of_others.items():
            for allowance, by_gateway in zip(self._quota(name).allowances, both, strict=False):
                for gateway in by_gateway.keys() - {self._id}:
                    allowance.hear_of(
                        gateway, _on_our_clock(by_gateway[gateway], ahead_s, now), now
                    )
        for name, three in claims.items():
            quota = self._quota(name)
            quota.expire(now)
            for allowance, claim in zip(quota.allowances, three, strict=True):
                if allowance is not quota.slots:
                    claim.used = _on_our_clock(claim.used, ahead_s, now)
                if allowance.hear(message.gateway, claim, now):
                    self._tell_at_once(quota)
                elif quota not in self._waiters and allowance.trim(self.gateways, now):
                    self._changed.add(quota)
            if quota in self._waiters:
                self._serve_waiters(quota, now)

    def _tell_at_once(self, quota: Quota) -> None:
        self._changed.add(quota)
        self.urgent = True

    def _cut_off(self, now: float) -> None:
        if not self.is_cut_off:
            self._changed.update(self.quotas.values())
            for quota in self.quotas.values():
                quota.expire(now)
                for allowance in quota.allowances:
                    allowance.cut_off(self.gateways)
        self.is_cut_off, self._wants_all = True, True
        self._under_way, self._may_ask_at = None, inf

    def _rejoin(self) -> None:
        self.is_cut_off = False
        for quota in self.quotas.values():
            self._tell_at_once(quota)
            for allowance in quota.allowances:
                allowance.spare = 0

    def _forget(self, gateway: str) -> None:
        del self._heard_at[gateway]
        for quota in self.quotas.values():
            for allowance in quota.allowances:
                allowance.forget(gateway)

    def _quota(self, name: str) -> Quota:
        """Another gateway may know of a tenant first."""
        if name not in self.quotas:
            self.quotas[name] = Quota(name)
        return self.quotas[name]


_NO_LIMITS = Limits()


def _may_come_to_fit(quota: Quota, guessed_tokens: int) -> bool:
    return not quota.fits(guessed_tokens) and quota.may_be_overcautious


def _on_our_clock(used: dict[int, int], ahead_s: int, now: float) -> dict[int, int]:
    if not ahead_s and min(used, default=NEVER) > now:
        return used
    return {until + ahead_s: amount for until, amount in used.items() if until + ahead_s > now}
