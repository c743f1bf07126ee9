"""What a pass is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenyard_autoscaler import ModelState
from tokenyard_core.kube.priority_classes import PriorityClass
from tokenyard_core.specs import GPUPool
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.controllers.cold_starts.keepers import KeeperChanges
from tokenyard_operator.controllers.model import unhealthy_pods
from tokenyard_operator.controllers.model.admission import RenderedRole
from tokenyard_operator.controllers.model.diagnosis import Logs
from tokenyard_operator.controllers.model.facts.requests import FactsReading
from tokenyard_operator.controllers.model.role import DemandReports
from tokenyard_operator.controllers.packing.reservations import Packing
from tokenyard_operator.controllers.sharing.guests import RenderedGuest
from tokenyard_operator.controllers.sharing.live_hosts import HostStates


@dataclass(frozen=True, slots=True, kw_only=True)
class PlanInputs:
    """What is known besides the cluster's objects."""

    refusals: Mapping[str, str] = field(default_factory=dict)
    """By the owner's uid: why the API server has just refused its objects."""
    logs: Logs = field(default_factory=dict)
    facts: Mapping[str, FactsReading] = field(default_factory=dict)
    """By `source_id`: what has been read, and no status has yet."""
    nodes: Sequence[NodeHardware] = ()
    priority_classes: Sequence[PriorityClass] = ()
    keeper_pods: Sequence[Pod] = ()
    demand: Mapping[str, DemandReports] = field(default_factory=dict)
    """By served name."""
    host_states: HostStates = field(default_factory=dict)
    states: Mapping[str, ModelState] = field(default_factory=dict)
    faults: unhealthy_pods.PodFaultHistory = field(default_factory=unhealthy_pods.PodFaultHistory)
    packing: Packing = field(default_factory=Packing)
    guests: Mapping[str, RenderedGuest] = field(default_factory=dict)
    keepers: KeeperChanges = field(default_factory=KeeperChanges)
    rendered: Mapping[str, RenderedRole] = field(default_factory=dict)
    pools: Mapping[str, GPUPool] = field(default_factory=dict)
    """These six are the last plan's."""
