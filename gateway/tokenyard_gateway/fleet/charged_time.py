"""Keeps what a pod's requests are charged within the time that it worked. No I/O.

A request's prefill is charged as predicted. On a pod that is faster than that, the charges would
add up to more than it costs, so all are scaled down alike.
"""

from math import exp

_MEMORY_S = 300.0


class ChargedTime:
    """Fading sums over a pod's last few busy minutes. Its `Pod` owns it."""

    def __init__(self) -> None:
        self._estimated_s = self._worked_s = 0.0

    def charge_s(self, estimated_s: float, equal_share_s: float) -> float:
        """For a request that ends. Equal shares add up to the time worked, whoever sent them."""
        kept = exp(-equal_share_s / _MEMORY_S)
        self._estimated_s = self._estimated_s * kept + estimated_s
        self._worked_s = self._worked_s * kept + equal_share_s
        if self._estimated_s <= self._worked_s:
            return estimated_s
        return estimated_s * self._worked_s / self._estimated_s
