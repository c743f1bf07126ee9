"""Whether a failed request may go to another pod. No I/O.

Two bounds keep one poisonous request from taking down a fleet: each request has its own, and
each model has a budget, so that an outage does not multiply the load.
"""

from tokenyard_gateway.fleet.health import Fault

_MAX_FRUITLESS = 3
_MAX_FRUITLESS_DEATHS = 2
_MAX_RESUMES = 3
_MAX_PODS = 16

_RETRIES_PER_REQUEST = 0.2
_MAX_SAVED_RETRIES = 20.0


class RetryBudget:
    """The retries that one model's requests have earned. Its `Admission` owns it."""

    __slots__ = ("_saved",)

    def __init__(self) -> None:
        self._saved = _MAX_SAVED_RETRIES

    def earn(self) -> None:
        if self._saved < _MAX_SAVED_RETRIES:
            self._saved += _RETRIES_PER_REQUEST

    def spend(self) -> bool:
        if self._saved < 1:
            return False
        self._saved -= 1
        return True


class RequestFailures:
    """The failures of one request."""

    def __init__(self) -> None:
        self.faults: dict[str, Fault] = {}
        self._count = self._fruitless = self._deaths = self._resumes = 0

    def allows_another(
        self, pod: str, fault: Fault, *, made_tokens: bool, pod_at_fault: bool, budget: RetryBudget
    ) -> bool:
        """`pod_at_fault` retries are free: a dead pod's many requests must all find a new home."""
        self.faults[pod] = fault
        self._count += 1
        if made_tokens:
            self._resumes += 1
            self._fruitless, self._deaths = 1, 1
        elif not fault.spared_request:
            self._fruitless += 1
            self._deaths += fault is not Fault.ERROR
        within_limits = (
            self._count < _MAX_PODS
            and self._fruitless < _MAX_FRUITLESS
            and self._deaths < _MAX_FRUITLESS_DEATHS
            and self._resumes <= _MAX_RESUMES
        )
        free = pod_at_fault or fault.spared_request
        return within_limits and (free or budget.spend())

    def wrongly_blamed(self) -> list[str]:
        """Pods whose strikes to withdraw: the request drew errors wherever it went."""
        erring = [pod for pod, fault in self.faults.items() if fault is Fault.ERROR]
        return erring if len(erring) > 1 else []
