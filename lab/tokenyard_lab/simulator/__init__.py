"""A fleet in virtual time: the production router and autoscaler, and the simulated engine."""

from tokenyard_lab.simulator.cluster import ALL_POLICIES
from tokenyard_lab.simulator.driver import History, replay, simulate
from tokenyard_lab.simulator.fleet import ROUGH, SimulatedEngine, parse_fleet
from tokenyard_lab.simulator.goodput import attained, rough_capacity_per_s, search_goodput
from tokenyard_lab.simulator.scenario import (
    BatchWork,
    ElasticFleet,
    Scenario,
    SimulatedOffering,
    Split,
)

__all__ = [
    "ALL_POLICIES",
    "ROUGH",
    "BatchWork",
    "ElasticFleet",
    "History",
    "Scenario",
    "SimulatedEngine",
    "SimulatedOffering",
    "Split",
    "attained",
    "parse_fleet",
    "replay",
    "rough_capacity_per_s",
    "search_goodput",
    "simulate",
]
