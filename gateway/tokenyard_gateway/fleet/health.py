"""When a pod is taken out of routing, and when it is tried again. No I/O.

`/health` is not consulted: an engine whose GPU has hung still answers it. A pod is condemned by
what happens to requests, and returns only by doing real work.

A hang and a very long step look alike from outside. So a silence counts only once it is well over
both the step that the latency model expects and the longest that the pod has lately come out of.
"""

from dataclasses import dataclass
from enum import Enum
from math import inf

_STRIKES = 3
_MISSED_POLLS = 2
_RECENT_WORK_S = 2.0
_FIRST_BACKOFF_S = 1.0
_MAX_BACKOFF_S = 30.0
_FORGIVEN_AFTER_S = 60.0
_REPLACED_WITHIN_S = 120.0
"""A slow pod passes any probe. If nothing has replaced it by then, it is timed afresh."""
_EXPECTED_STEP_MARGIN = 2.0
_SEEN_STEP_MARGIN = 1.5
_LONGEST_SEEN_STEP_S = 60.0
_STEP_REMEMBERED_S = 300.0


class Fault(Enum):
    UNREACHABLE = "unreachable"
    """The pod never saw the request."""
    UNAUTHORIZED = "unauthorized"
    """It refused the gateway's key, which says nothing of the request."""
    ERROR = "error"
    """It answered with a server error."""
    LOST = "lost"
    """It dropped the request."""
    TIMEOUT = "timeout"
    SLOW = "slow"
    """It answers, at a fraction of its peers' speed."""

    @property
    def spared_request(self) -> bool:
        """The pod did no work on it, so it cannot be to blame."""
        return self in (Fault.UNREACHABLE, Fault.UNAUTHORIZED)


KEY_REFUSED = "the engine refuses the gateway's key; restart it with the current key"


@dataclass(slots=True)
class PodHealth:
    """One pod's failures and signs of work. Its `Pod` owns it for its whole life."""

    ejected_for: Fault | None = None
    strikes: int = 0
    failing_since: float = inf
    heard_at: float = 0.0
    """When it last showed work being done."""
    prefilling_at: float = -inf
    """When it last showed work that made no token."""
    missed_polls: int = 0
    """In a row. They eject no pod, and are only shown."""
    _last_fault: Fault | None = None
    _silence_s: float = 0.0
    _seen_step_s: float = 0.0
    _seen_step_until: float = 0.0
    _hung_at: float = -inf
    _asked_at: float = 0.0
    _probe_at: float = 0.0
    _backoff_s: float = 0.0
    _readmitted_at: float = 0.0

    @property
    def is_hung(self) -> bool:
        return self._hung_at > self.heard_at

    @property
    def fault(self) -> Fault | None:
        """What is wrong with it, even if it stays in routing, as a model's last pod does."""
        if self.ejected_for or self.is_hung:
            return self.ejected_for or Fault.TIMEOUT
        if self.missed_polls >= _MISSED_POLLS:
            return Fault.UNREACHABLE
        enough = 1 if self._last_fault is Fault.UNAUTHORIZED else _STRIKES
        return self._last_fault if self.strikes >= enough else None

    def asked(self, now: float) -> None:
        if self._asked_at <= self.heard_at:
            self._asked_at = now

    def worked(self, now: float) -> None:
        self.heard_at, self.strikes, self.failing_since = now, 0, inf
        self.missed_polls = 0

    def stood_still(self, now: float, in_flight: int) -> None:
        """Its metrics were read, and are as they were."""
        is_working = self.ejected_for is None and self.owes_work(in_flight)
        self._silence_s = self.quiet_s(now) if is_working else 0.0

    def stepped(self, now: float, *, made_tokens: bool) -> None:
        """Its metrics have moved."""
        step_s, self._silence_s = min(self._silence_s, _LONGEST_SEEN_STEP_S), 0.0
        if not self.is_hung and (step_s > self._seen_step_s or now > self._seen_step_until):
            self._seen_step_s, self._seen_step_until = step_s, now + _STEP_REMEMBERED_S
        self.heard_at = now
        if not made_tokens:
            self.prefilling_at = now

    def patience_s(self, now: float, expected_step_s: float) -> float:
        """How long a silence may still be one step."""
        seen_step_s = self._seen_step_s if now <= self._seen_step_until else 0.0
        return max(_EXPECTED_STEP_MARGIN * expected_step_s, _SEEN_STEP_MARGIN * seen_step_s)

    def quiet_s(self, now: float) -> float:
        return now - max(self.heard_at, self._asked_at)

    def failed(self, fault: Fault, now: float) -> bool:
        """Record a failure, and say whether the pod should now be ejected."""
        self.failing_since = min(self.failing_since, now)
        self.strikes += 1
        self._last_fault = fault
        hung = fault is Fault.TIMEOUT and now - self.heard_at > _RECENT_WORK_S
        # The requests that are moved off a hung pod are lost to it, which is no sign of life.
        if fault is not Fault.LOST:
            self._hung_at = now if hung else -inf
        return hung or self.strikes >= _STRIKES or fault.spared_request

    def withdraw_strike(self) -> bool:
        """Take back a strike that was the request's fault. Says whether to readmit the pod."""
        self.strikes = max(0, self.strikes - 1)
        return self.ejected_for is Fault.ERROR and self.strikes < _STRIKES

    def eject(self, fault: Fault, now: float) -> None:
        self.ejected_for = fault
        # A pod that passes probes and fails real requests stays out for longer each time.
        flapping = fault is not Fault.UNREACHABLE and now - self._readmitted_at < _FORGIVEN_AFTER_S
        doubled = min(2 * self._backoff_s, _MAX_BACKOFF_S) if flapping else 0.0
        self._backoff_s = max(_FIRST_BACKOFF_S, doubled)
        self._probe_at = now + (_REPLACED_WITHIN_S if fault is Fault.SLOW else self._backoff_s)

    def readmit(self, now: float) -> None:
        self.ejected_for, self._silence_s = None, 0.0
        self.heard_at = self._readmitted_at = now

    def wants_probe(self, now: float, in_flight: int, silence_s: float) -> bool:
        if self.ejected_for is not None:
            return now >= self._probe_at
        if self.strikes >= _STRIKES:
            return True
        return self.is_silent(now, in_flight, silence_s)

    def is_silent(self, now: float, in_flight: int, silence_s: float) -> bool:
        return self.owes_work(in_flight) and self.quiet_s(now) > silence_s

    def owes_work(self, in_flight: int) -> bool:
        return in_flight > 0 or self._asked_at > self.heard_at
