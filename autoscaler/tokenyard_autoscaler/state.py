"""What `step` carries from one call to the next."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from tokenyard_autoscaler.decision import Explanation
from tokenyard_autoscaler.lessons import Lessons, Trial
from tokenyard_autoscaler.observed import ModelObservation, Scaling
from tokenyard_autoscaler.pods import Starts
from tokenyard_autoscaler.policies.budget import Correction, ErrorBudget
from tokenyard_autoscaler.policies.daily import DailyPattern
from tokenyard_autoscaler.policies.hindsight import Hindsight
from tokenyard_autoscaler.policies.metric import MetricMemory
from tokenyard_autoscaler.policies.rules import RULES, RateHistory, Rule
from tokenyard_autoscaler.policies.slo import Experience, SloMemory
from tokenyard_autoscaler.policies.traffic import TrafficHistory
from tokenyard_autoscaler.sharing.usage import Lodging, ModelActivity
from tokenyard_autoscaler.solver.stuck import FailedStart
from tokenyard_core.wire.demand import PoolSpeed

Factor = Annotated[float, msgspec.Meta(ge=0.1, le=10)]


class Saved(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """What should outlive the process. It is small, changes seldom, and goes by offering."""

    planned: dict[str, int] | None = None
    """The fleet that is being moved to."""
    shares: dict[str, list[float]] = {}
    explanation: Explanation | None = None
    shortfall: str | None = None
    speeds: dict[str, PoolSpeed] = {}
    revisions: dict[str, str] = {}
    """What each offering ran when something was learned of it."""
    startup_s: dict[str, float] = {}
    correction: Factor = 1.0
    headroom: Factor | None = None
    """When the fleet was last changed."""
    budget: ErrorBudget = ErrorBudget()
    rule: Rule | None = None
    day: str = ""
    """A `DailyPattern`. Like the two above, it is brought up to date once an hour."""
    blocked_at: dict[str, float] = {}
    """When each pool was found unable to schedule."""
    failed_start: FailedStart | None = None
    lessons: Lessons = msgspec.field(default_factory=Lessons)
    for_batches: dict[str, int] = {}
    """Replicas beyond `planned`, without which a batch would miss its window."""
    lodging: Lodging | None = None
    """Set while it may share GPUs."""

    def with_experience(self, known: Experience) -> "Saved":
        if not known.history.span_s:
            return self
        return msgspec.structs.replace(
            self,
            budget=ErrorBudget(*map(round, msgspec.structs.astuple(known.budget))),
            rule=RULES[known.hindsight.rule],
            day=known.history.day.to_text(),
        )


@dataclass(frozen=True, slots=True)
class BacklogReview:
    """What the next review of a model's batches measures their progress from."""

    at: float
    heard_at: float
    requests: dict[str, int]
    """Left, by batch."""
    ready_s: dict[str, float] = field(default_factory=dict)
    """How long the replicas bought for them have been ready since, in all."""


@dataclass(frozen=True, slots=True)
class ModelState:
    """One model's memory. The caller of `step` keeps it for as long as the model exists."""

    saved: Saved = field(default_factory=Saved)
    traffic: TrafficHistory = field(default_factory=TrafficHistory)
    starts: Starts = field(default_factory=Starts)
    slo: SloMemory = field(default_factory=SloMemory)
    experience: Experience = field(default_factory=Experience)
    metric: MetricMemory = field(default_factory=MetricMemory)
    trial: Trial = field(default_factory=Trial)
    usage: ModelActivity | None = None
    backlog: BacklogReview | None = None
    stepped_at: float | None = None
    active_at: float | None = None
    """When it last had a request, or was still on its way to being able to take one."""
    starting_since: float | None = None
    """Since when it has had replicas, none of them ready, and no request."""

    def running(self, model: ModelObservation) -> "ModelState":
        """By the model's offerings, and without what was learned of other revisions."""
        saved, named = self.saved, model.by_offering
        stale = {
            name
            for name, old in named(saved.revisions).items()
            if model.revisions.get(name, old) != old
        }
        saved = msgspec.structs.replace(
            saved,
            planned=None if saved.planned is None else named(saved.planned),
            shares=named(saved.shares),
            speeds={name: it for name, it in named(saved.speeds).items() if name not in stale},
            startup_s={
                name: it for name, it in named(saved.startup_s).items() if name not in stale
            },
            lessons=saved.lessons.without(stale),
        )
        return replace(self, saved=saved)

    def refused(self, now: float) -> "ModelState":
        """Its objects cannot be made, which `step` never sees: a model is then held."""
        failed = FailedStart.noting(self.saved.failed_start, Scaling().pending_s, now)
        return replace(self, saved=msgspec.structs.replace(self.saved, failed_start=failed))

    def to_status(self) -> dict[str, Any]:
        """Plain JSON values."""
        status: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self.saved))
        return {key: value for key, value in status.items() if key != "lessons" or value}

    @classmethod
    def from_status(cls, status: object) -> "ModelState":
        """What cannot be read is forgotten, which is safe: the running fleet is then held."""
        try:
            saved = msgspec.convert(status, Saved)
        except msgspec.ValidationError:
            return cls()
        hindsight = Hindsight(RULES.index(saved.rule)) if saved.rule in RULES else Hindsight()
        if saved.headroom:
            hindsight = replace(
                hindsight, headroom=saved.headroom, inherited_headroom=saved.headroom
            )
        experience = Experience(
            RateHistory(day=DailyPattern.from_text(saved.day)),
            hindsight,
            budget=saved.budget,
            correction=Correction(saved.correction, saved.correction),
        )
        return cls(saved, experience=experience)
