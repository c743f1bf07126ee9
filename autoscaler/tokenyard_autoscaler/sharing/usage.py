"""What is remembered of a model that shares GPUs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import exp, inf
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from tokenyard_autoscaler.decision import Place
from tokenyard_autoscaler.sharing.misses import MissTally, Remedy
from tokenyard_autoscaler.solver.stuck import FailedStart

_LONG_S, _SHORT_S = 3600.0, 120.0
_LASTING = 0.9
"""A presence above this in the short window is no burst, and is believed at once."""
_FIRST_PRESENCE, _FIRST_WEIGHT_S = 0.01, 300.0
_INHERITED_WEIGHT_S = 1800.0
_LONGEST_SAMPLE_S = 15.0
_AFTERMATH_S = 60.0
_WORTH_SAVING = 1.5

Home = Literal["host", "own", "none"]


class Lodging(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The part that outlives the process."""

    home: Home
    why: str = ""
    place: Place | None = None
    """Where it lives, or is moving to."""
    moved_at: float = 0.0
    presence: Annotated[float, Meta(ge=0, le=1)] | None = None
    context_tokens: int = 0
    """The longest sequence that it has lately needed."""
    context_day: int = 0
    """When it last needed nearly so much, in days."""
    failed_start: FailedStart | None = None
    """Of the hosts that it has been given. It is kept here, since they come and go."""
    remedy: Remedy | None = None
    remedy_until: float = 0.0


@dataclass(frozen=True, slots=True)
class ModelActivity:
    """Fading means, over the time in which the model could serve and gateways were heard."""

    watched_s: float = _FIRST_WEIGHT_S
    long_presence: float = _FIRST_PRESENCE
    short_presence: float = 0.0
    long_per_s: float = 0.0
    open_when_present: float = 1.0
    sampled_at: float | None = None
    active_at: float | None = None
    """When it last had a request, or could not yet have taken one."""
    busy_since: float = inf
    quiet_since: float = inf
    closed_until: Mapping[str, float] = field(default_factory=dict)
    """For pools in which a host could not be had."""
    tally: MissTally = field(default_factory=MissTally)
    disturbed_at: float = -inf
    """When it was last moving, or an engine was starting beside it."""

    @classmethod
    def inherited(cls, saved: Lodging | None) -> "ModelActivity":
        if saved is None or saved.presence is None:
            return cls()
        return cls(_INHERITED_WEIGHT_S, saved.presence)

    @property
    def presence(self) -> float:
        """The share of the time in which it has a request open."""
        is_lasting = self.short_presence > _LASTING
        return max(self.long_presence, self.short_presence * is_lasting)

    def after(self, open_requests: int, arrivals: float, now: float) -> "ModelActivity":
        elapsed_s = self._elapsed_s(now)
        watched_s = self.watched_s * exp(-elapsed_s / _LONG_S) + elapsed_s
        long, short = elapsed_s / watched_s, 1 - exp(-elapsed_s / _SHORT_S)
        is_present = open_requests > 0
        return replace(
            self,
            watched_s=watched_s,
            long_presence=self.long_presence + long * (is_present - self.long_presence),
            short_presence=self.short_presence + short * (is_present - self.short_presence),
            long_per_s=self.long_per_s * (1 - long) + arrivals / watched_s,
            open_when_present=self.open_when_present
            + short * is_present * (open_requests - self.open_when_present),
            sampled_at=now,
        )

    def judged(self, met: float, missed: float, now: float) -> "ModelActivity":
        """Call it before `after`. A move's own misses must not cause the next."""
        if now - self.disturbed_at < _AFTERMATH_S:
            return self
        return replace(self, tally=self.tally.after(met, missed, self._elapsed_s(now)))

    def _elapsed_s(self, now: float) -> float:
        elapsed_s = 0.0 if self.sampled_at is None else now - self.sampled_at
        return min(max(elapsed_s, 0.0), _LONGEST_SAMPLE_S)

    def noted_in(self, saved: Lodging) -> Lodging:
        """Left as it was unless it has really moved, since each change is a write."""
        old, new = (max(it or 0, _FIRST_PRESENCE) for it in (saved.presence, self.long_presence))
        if saved.presence is not None and 1 / _WORTH_SAVING < new / old < _WORTH_SAVING:
            return saved
        return structs.replace(saved, presence=round(self.long_presence, 3))
