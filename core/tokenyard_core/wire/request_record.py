"""What happened to one request. Its times are seconds since it arrived."""

from collections.abc import Sequence

from msgspec import Struct, field

CLIENT_LEFT = 499
"""The status of a request whose client went away first, as in nginx's logs."""


class CandidateEstimate(Struct, frozen=True, gc=False):
    """What the router expected of one pod, at the moment that it chose."""

    backend: str
    requests: int
    cached_share: float
    ttft_s: float
    tpot_s: float
    is_planned: bool = False
    """The autoscaler's plan gave this request to its pool."""
    wake_s: float = 0.0
    """The part of `ttft_s` that was for its engine to wake, on a shared GPU."""


class AttemptRecord(Struct, gc=False):
    backend: str
    is_prefill: bool
    started_s: float
    first_token_s: float | None
    ended_s: float
    outcome: str
    """`ok`, `left` if the client did, `evicted`, another `detour`, or the pod's fault."""
    predicted_ttft_s: float
    candidates: Sequence[CandidateEstimate] = ()
    why: str = ""
    wake_s: float = 0.0
    """How long it waited there for the engine to wake. `predicted_ttft_s` is for what followed."""
    paused_at_s: float = 0.0
    pause_s: float = 0.0
    """The longest time without a token, after the first."""

    @property
    def has_failed(self) -> bool:
        return self.outcome not in ("ok", "left")


class RequestRecord(Struct, gc=False):
    id: str
    at: float
    """Unix time."""
    status: int
    tenant: str
    model: str | None = None
    """The Model that was to answer. None if the request was refused before it had one."""
    adapter: str | None = None
    endpoint: str | None = None
    error: str | None = None
    fell_back: bool = field(default=False, name="passed_on")
    """This model failed, and the request went on to a fallback, which has its own record."""
    policy: str | None = None
    began_s: float = 0.0
    """When this model's turn came: for a fallback, after the others had failed."""
    ttft_s: float | None = None
    total_s: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    met_slo: bool | None = None
    slo_ttft_s: float | None = None
    slo_tpot_s: float | None = None
    attempts: Sequence[AttemptRecord] = field(default=(), name="tries")
    limit: str | None = None
    """What a tenant that was refused with a 429 was told."""

    @property
    def queue_s(self) -> float:
        return (self.attempts[0].started_s if self.attempts else self.total_s) - self.began_s

    @property
    def ended_at(self) -> float:
        return self.at + self.total_s

    @property
    def tpot_s(self) -> float | None:
        if self.ttft_s is None or self.output_tokens < 2:
            return None
        return (self.total_s - self.ttft_s) / (self.output_tokens - 1)

    @property
    def is_notable(self) -> bool:
        has_failed = self.status >= 500 or self.status == 429
        if has_failed or self.met_slo is False:
            return True
        return any(it.has_failed for it in self.attempts)
