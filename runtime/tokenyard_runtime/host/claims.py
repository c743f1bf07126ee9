"""What all gateways now claim of a host's endpoints. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

from tokenyard_core.wire.host import LEASE_S, Claim, Claims


@dataclass(frozen=True, slots=True)
class ClaimTotals:
    open: int = 0
    waiting: int = 0
    deadline: float | None = None
    """The earliest of those that wait, on the supervisor's clock."""
    oldest_at: float = inf
    """When the gateway that has been silent longest made its claim."""
    is_hung: bool = False


class ClaimBook:
    """Each gateway's last word, until it lapses. The supervisor owns one for its life."""

    def __init__(self) -> None:
        self._by_gateway: dict[str, tuple[Claims, float]] = {}

    def record(self, claims: Claims, now: float) -> None:
        self._by_gateway = {
            gateway: said for gateway, said in self._by_gateway.items() if now < said[1] + LEASE_S
        }
        before = self._by_gateway.get(claims.gateway)
        if before is None or before[0].sequence < claims.sequence:
            self._by_gateway[claims.gateway] = claims, now

    def demand(self, endpoint: str, now: float) -> ClaimTotals:
        claims = list(self._claims_on(endpoint, now))
        deadlines = (at + it.deadline_in_s for it, at in claims if it.deadline_in_s is not None)
        return ClaimTotals(
            open=sum(max(it.open, 0) for it, _ in claims),
            waiting=sum(max(it.waiting, 0) for it, _ in claims),
            deadline=min(deadlines, default=None),
            oldest_at=min((at for _, at in claims), default=inf),
            is_hung=any(it.is_hung for it, _ in claims),
        )

    def _claims_on(self, endpoint: str, now: float) -> Iterator[tuple[Claim, float]]:
        for said, at in self._by_gateway.values():
            if now < at + LEASE_S and endpoint in said.claims:
                yield said.claims[endpoint], at
