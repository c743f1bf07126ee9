"""One limit of one tenant, as one gateway sees it.

What a gateway has *used* is a set of amounts, each of which stops counting at some second. Beside
that it holds a *spare*: a part of the limit that no other gateway may take, so that requests can
spend it without asking. The used and the spare of all gateways never add up to more than the limit.

Gateways tell each other their `Claim`s, and all hear them in the same order, their own included.
A claim may ask for more spare, which the others count as taken from then on. Its sender takes what
is still free at the claim's place in that order. If its waiting requests need more than is free,
all give up their spare, and it asks again.
"""

from math import ceil, inf

from msgspec import Struct

WINDOW_S = 60
NEVER = 2**62
"""When an open request stops counting by itself."""

_CONTENDED_S = 1
_MAX_INSTALMENTS = 60
_ROUNDING_ERROR = 1e-6


class Claim(Struct, array_like=True, gc=False):
    used: dict[int, int]
    """Amounts, by the second at which they stop counting."""
    spare: int = 0
    asked: int = 0
    is_short: bool = False
    """Its requests wait for spare that others hold."""


class Allowance:
    """This gateway's share of one limit. It lives as long as the `Quota` that owns it."""

    __slots__ = (
        "_asked",
        "_contended_until",
        "_lead",
        "_own",
        "_peers",
        "limit",
        "own_used",
        "spare",
        "used",
        "whole_at",
    )

    def __init__(self) -> None:
        self.limit = 0
        """Zero while there is none."""
        self.used = self.own_used = self.spare = 0
        self.whole_at = 0
        """The second by which all that is used now has stopped counting."""
        self._own: dict[int, int] = {}
        self._peers: dict[str, Claim] = {}
        self._asked = 0
        self._contended_until = 0.0
        self._lead = 0.0
        """While cut off, the part of the limit by which its share is above an equal one."""

    def spend(self, amount: int, until: int) -> None:
        self._own[until] = self._own.get(until, 0) + amount
        self.own_used += amount
        self.used += amount
        self.spare = self.spare - amount if self.spare > amount else 0
        if until > self.whole_at:
            self.whole_at = until

    def overdraw(self, amount: int, now: float) -> None:
        """Spends what is already used. What a minute has no room for is carried to the next."""
        minutes = ceil(amount / self.limit / _MAX_INSTALMENTS)
        size = minutes * self.limit
        while amount:
            full, taken = divmod(self.used, size)
            part = min(amount, size - taken)
            self.spend(part, int(now) + WINDOW_S * ceil((full * size + taken + part) / self.limit))
            amount -= part

    def refund(self, amount: int, until: int) -> None:
        if until in self._own:
            self._own[until] -= amount
            self.own_used -= amount
            self.used -= amount
            self.spare += amount

    def expire(self, now: float) -> None:
        freed = _drop_expired(self._own, now)
        self.own_used -= freed
        for peer in self._peers.values():
            freed += _drop_expired(peer.used, now)
        self.used -= freed

    def wait_s(self, amount: int, now: float) -> float:
        """Until `amount` fits the limit, if nothing more is spent."""
        everyone = [self._own, *(peer.used for peer in self._peers.values())]
        return _until_freed(everyone, self.used + amount - self.limit) - now

    # Among other gateways

    def cushion(self, gateways: int, now: float) -> int:
        """The spare worth holding. Half of what is left stays free, for whoever has a burst."""
        left = self.limit - self.used
        return left // (2 * gateways) if left > 0 and now >= self._contended_until else 0

    def trim(self, gateways: int, now: float) -> bool:
        """Gives up spare that others' spending has made too large a part. Says whether it did."""
        cushion = self.cushion(gateways, now)
        if self.spare <= 1.5 * cushion + 1 or self.whole_at == NEVER:
            return False
        self.spare = cushion
        return True

    def claim(self, waiting: int, gateways: int, now: float) -> Claim:
        """`waiting` is what requests wait to spend. `granted` must follow, on hearing it back."""
        left = max(self.limit - self.used, 0)
        self.spare = min(self.spare, left)
        needed, free = min(waiting, left) - self.spare, self._free()
        if needed > free:
            # Two that each kept a part of what they need would wait for each other.
            self.spare = self._asked = 0
            return Claim(self._own, is_short=True)
        self._asked = max(min(needed + self.cushion(gateways, now), free), 0)
        return Claim(self._own, self.spare, self._asked)

    def statement(self) -> Claim:
        """A claim that asks for nothing."""
        self._asked = 0
        return Claim(self._own, self.spare)

    def granted(self) -> bool:
        """Says whether it got all that it asked for."""
        asked, self._asked = self._asked, 0
        grant = asked and min(asked, self._free())
        self.spare += grant
        return grant == asked

    def hear(self, gateway: str, claim: Claim, now: float) -> bool:
        """Says whether that gateway waits to hear from this one."""
        before = self._peers.get(gateway)
        self.used += sum(claim.used.values()) - (sum(before.used.values()) if before else 0)
        self.whole_at = max(self.whole_at, max(claim.used, default=0))
        self._peers[gateway] = claim
        claim.spare += claim.asked
        if claim.is_short:
            self.spare, self._contended_until = 0, now + _CONTENDED_S
        return claim.is_short

    def spent_by_others(self) -> dict[str, dict[int, int]]:
        return {gateway: claim.used for gateway, claim in self._peers.items() if claim.used}

    def hear_of(self, gateway: str, used: dict[int, int], now: float) -> None:
        """At second hand, which matters only for a gateway that left before this one came."""
        if used and gateway not in self._peers:
            self.hear(gateway, Claim(used), now)

    def forget(self, gateway: str) -> None:
        """It has gone, with its open requests. What it spent still counts."""
        if claim := self._peers.get(gateway):
            self.used -= claim.used.pop(NEVER, 0)
            claim.spare = 0
        self._peers = {name: it for name, it in self._peers.items() if it.used or it.spare}

    def _free(self) -> int:
        free = self.limit - self.used - self.spare
        for peer in self._peers.values():
            free -= peer.spare
        return free if free > 0 else 0

    # Cut off from them

    def cut_off(self, gateways: int) -> None:
        """Each keeps what it holds and an equal part of the rest, so steady traffic goes on.

        The shares then stay as they are: none can grow without knowing that another has shrunk.
        """
        held = self.limit - self._free()
        lead = self.own_used + self.spare - held / gateways
        self._lead = lead / self.limit if self.limit else 0.0
        for gateway in list(self._peers):
            self.forget(gateway)

    def share_wait_s(self, amount: int, gateways: int, now: float) -> float:
        """Until `amount` fits this gateway's share. Zero if it does."""
        share = max(ceil(self.limit * (1 / gateways + self._lead) - _ROUNDING_ERROR), 1)
        excess = self.own_used + min(amount, share) - share
        return _until_freed([self._own], excess) - now if excess > 0 else 0.0


def _drop_expired(used: dict[int, int], now: float) -> int:
    """Returns the amount that has stopped counting."""
    freed = 0
    while used and (oldest := min(used)) <= now:
        freed += used.pop(oldest)
    return freed


def _until_freed(everyone: list[dict[int, int]], excess: int) -> float:
    for until, amount in sorted(entry for used in everyone for entry in used.items()):
        excess -= amount
        if excess <= 0:
            return until
    return inf
