"""Pure decisions about how many replicas run of which offerings. `step` is the way in."""

from tokenyard_autoscaler.decide import step
from tokenyard_autoscaler.decision import Decision, Explanation, Place, Shares
from tokenyard_autoscaler.observed import (
    Host,
    ModelObservation,
    Observed,
    Pod,
    Pool,
    Scaling,
    Sharing,
    Targets,
)
from tokenyard_autoscaler.state import ModelState

__all__ = [
    "Decision",
    "Explanation",
    "Host",
    "ModelObservation",
    "ModelState",
    "Observed",
    "Place",
    "Pod",
    "Pool",
    "Scaling",
    "Shares",
    "Sharing",
    "Targets",
    "step",
]
