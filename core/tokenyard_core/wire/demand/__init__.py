"""What gateways tell the autoscaler: the report, and the meter that fills it."""

from tokenyard_core.wire.demand.meter import Meter
from tokenyard_core.wire.demand.report import (
    Answered,
    BackendLoad,
    Backlog,
    Counters,
    GatewayReport,
    ModelDemand,
    PoolSpeed,
    prefill_name,
)
from tokenyard_core.wire.demand.sizes import PROMPT_CLASSES, output_class, prompt_class

__all__ = [
    "PROMPT_CLASSES",
    "Answered",
    "BackendLoad",
    "Backlog",
    "Counters",
    "GatewayReport",
    "Meter",
    "ModelDemand",
    "PoolSpeed",
    "output_class",
    "prefill_name",
    "prompt_class",
]
