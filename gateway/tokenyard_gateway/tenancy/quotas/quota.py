"""A tenant's three limits together: whether a request may start, and what it is told."""

from math import ceil

from msgspec import Struct

from tokenyard_core.specs.tenant import Limits
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.tenancy.quotas.allowance import NEVER, WINDOW_S, Allowance

_UNKNOWN_OUTPUT_TOKENS = 4096
"""Until a tenant's first answer, since a reasoning model's can be this long."""
_LEARNING_ANSWERS = 16
_SLOT_RETRY_S = 1.0
"""Nobody knows when an open request will end."""


class Reservation(Struct, frozen=True):
    """What one request holds of a quota, from admission until the accountant settles it."""

    quota: "Quota"
    tokens: int
    until: int
    holds_slot: bool


class Quota:
    """One tenant's three limits. The `QuotaBook` keeps it while the tenant has limits."""

    __slots__ = (
        "_answers",
        "_expire_at",
        "_output_tokens",
        "_stated",
        "_unsettled",
        "allowances",
        "name",
        "requests",
        "slots",
        "tokens",
    )

    def __init__(self, name: str) -> None:
        self.name = name
        self.allowances = Allowance(), Allowance(), Allowance()
        self.requests, self.tokens, self.slots = self.allowances
        self._output_tokens = 0.0
        """The usual answer to a request that states no limit. It rises faster than it falls."""
        self._answers = 0
        self._stated: object = None
        self._expire_at = 0
        self._unsettled: dict[int, int] = {}
        """The tokens of this gateway's open requests, by the second at which they stop counting."""

    def set_limits(self, limits: Limits) -> bool:
        """Says whether they are new."""
        stated = limits.requests_per_minute, limits.tokens_per_minute, limits.concurrency
        if stated == self._stated:
            return False
        self._stated = stated
        changed = False
        for allowance, limit in zip(self.allowances, stated, strict=True):
            if allowance.limit != (limit or 0):
                allowance.limit, allowance.spare, changed = limit or 0, 0, True
        return changed

    def expire(self, now: float) -> None:
        if now >= self._expire_at:
            self._expire_at = int(now) + 1
            self.requests.expire(now)
            self.tokens.expire(now)

    def check_prompt(self, prompt_tokens: int) -> None:
        limit = self.tokens.limit
        if limit and prompt_tokens > limit:
            message = (
                f"The prompt has about {prompt_tokens:,} tokens, and the tenant '{self.name}' may "
                f"use {limit:,} a minute. Shorten it, or ask for a higher limit."
            )
            raise GatewayError(429, "request_too_large", message)

    def cost(self, prompt_tokens: int, max_output_tokens: int | None, answers: int) -> int:
        """Room for a longer answer than the whole limit is not needed: most answers end early."""
        limit = self.tokens.limit
        if max_output_tokens is not None:
            return min(prompt_tokens + answers * max_output_tokens, limit)
        # Short answers end first, so the first few say little of those that are still open.
        doubt = max(1 - self._answers / _LEARNING_ANSWERS, 0) ** 2
        unknown = doubt * min(answers * _UNKNOWN_OUTPUT_TOKENS, limit / 4)
        return min(prompt_tokens + ceil(max(answers * self._output_tokens, unknown)), limit)

    def learn(self, output_tokens: int) -> None:
        """From an answer to a request that stated no limit."""
        weight = 0.3 if output_tokens > self._output_tokens else 0.1
        self._answers += 1
        weight = max(weight, 1 / self._answers)
        self._output_tokens += weight * (output_tokens - self._output_tokens)

    @property
    def may_be_overcautious(self) -> bool:
        """Whether only guesses, which the next answers will correct, may be in a request's way."""
        spent = self.tokens
        is_open = bool(self._unsettled) or spent.used > spent.own_used
        return self._answers < _LEARNING_ANSWERS and is_open and self.fits(0)

    def fits(self, tokens: int) -> bool:
        requests, spent, slots = self.allowances
        return not (
            0 < requests.limit <= requests.used
            or 0 < spent.limit < spent.used + tokens
            or 0 < slots.limit <= slots.used
        )

    def has_spare(self, tokens: int) -> bool:
        requests, spent, slots = self.allowances
        return not (
            (requests.limit and not requests.spare)
            or spent.spare < tokens
            or (slots.limit and not slots.spare)
        )

    def reserve(self, tokens: int, now: float) -> Reservation:
        until = int(now) + WINDOW_S
        if self.requests.limit:
            self.requests.spend(1, until)
        if tokens:
            self.tokens.spend(tokens, until)
            self._unsettled[until] = self._unsettled.get(until, 0) + tokens
        if self.slots.limit:
            self.slots.spend(1, NEVER)
        return Reservation(self, tokens, until, bool(self.slots.limit))

    def settle(self, reservation: Reservation, tokens: int, now: float) -> None:
        if reservation.holds_slot:
            self.slots.refund(1, NEVER)
        if reservation.tokens and (
            left := self._unsettled.pop(reservation.until) - reservation.tokens
        ):
            self._unsettled[reservation.until] = left
        more = tokens - reservation.tokens
        if more < 0:
            self.tokens.refund(-more, reservation.until)
        elif more and self.tokens.limit:
            self.tokens.overdraw(more, now)

    def refusal(self, tokens: int, gateways: int | None, now: float) -> GatewayError | None:
        """Why the request may not start. With `gateways`, this one is cut off from the others."""
        longest_s, reason = 0.0, ""
        units = "requests a minute", "tokens a minute", "open requests"
        for allowance, amount, unit in zip(self.allowances, (1, tokens, 1), units, strict=True):
            if not allowance.limit:
                continue
            over = allowance.used + amount > allowance.limit
            wait_s = _wait_s(allowance, amount, gateways, now)
            if wait_s and allowance is self.slots:
                wait_s = _SLOT_RETRY_S
            elif wait_s > _SLOT_RETRY_S and allowance is self.tokens:
                # An open request may end at any moment, and give back nearly all that it reserved.
                unsettled = sum(held for until, held in self._unsettled.items() if until > now)
                wait_s = max(_wait_s(allowance, amount - unsettled, gateways, now), _SLOT_RETRY_S)
            if wait_s > longest_s:
                part = "its limit" if over else "this gateway's share of its limit"
                longest_s, reason = wait_s, f"{part} of {allowance.limit:,} {unit}"
        if not longest_s:
            return None
        message = f"The tenant '{self.name}' is at {reason}. Try again in {ceil(longest_s)} s."
        return GatewayError(429, "rate_limit_exceeded", message, retry_after_s=longest_s)

    def headers(self, now: float) -> bytes:
        """OpenAI's, as header lines."""
        lines = b""
        for allowance, form in (self.requests, _REQUEST_HEADERS), (self.tokens, _TOKEN_HEADERS):
            if limit := allowance.limit:
                used = allowance.used
                reset_s = allowance.whole_at - int(now) if used else 0
                lines += form % (limit, limit - used if used < limit else 0, reset_s)
        return lines


def _wait_s(allowance: Allowance, amount: int, gateways: int | None, now: float) -> float:
    wait_s = allowance.wait_s(amount, now) if allowance.used + amount > allowance.limit else 0.0
    if gateways is None:
        return wait_s
    return max(wait_s, allowance.share_wait_s(amount, gateways, now))


_HEADERS = b"x-ratelimit-limit-?: %d\r\nx-ratelimit-remaining-?: %d\r\nx-ratelimit-reset-?: %ds\r\n"
_REQUEST_HEADERS = _HEADERS.replace(b"?", b"requests")
_TOKEN_HEADERS = _HEADERS.replace(b"?", b"tokens")
