"""What is simulated. Every part of a `Scenario` works together with every other."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tokenyard_autoscaler import ModelObservation, Pool, Scaling, Shares, Targets
from tokenyard_core.offerings import Offering
from tokenyard_gateway.routing.types import Share
from tokenyard_lab.engine import EngineProfile
from tokenyard_lab.report import SLO
from tokenyard_lab.simulator.fleet import SimulatedEngine
from tokenyard_lab.simulator.lora import AdapterTraffic
from tokenyard_lab.simulator.tiers import REDIS_BYTES_PER_S, Tiers
from tokenyard_lab.traces import Trace

_FAST_NETWORK_BYTES_PER_S = 25e9
"""200 Gbit/s."""

Controller = Callable[[ModelObservation, float], int]
"""Sets the replicas of a `fixed` model from outside, as an HPA does."""


@dataclass(frozen=True, slots=True)
class SimulatedOffering:
    offering: Offering
    """What tokenyard believes until it has seen one run."""
    pool: Pool
    profile: EngineProfile
    """How a replica really behaves."""

    @property
    def name(self) -> str:
        return self.offering.name


@dataclass(frozen=True, slots=True)
class ElasticFleet:
    """Replicas of offerings, which may come and go. They are named like `l4/0`, `h100/tp4/1`."""

    offerings: Sequence[SimulatedOffering]
    initial: Mapping[str, int]
    """Replicas that are ready at the start."""
    scaling: Scaling | Controller | None = None
    """None keeps the initial fleet."""
    shares: Shares = field(default_factory=dict)
    """To route by, until the autoscaler gives others."""
    metric: str = "requests"
    startup_s: float = 120.0
    decide_every_s: float = 2.0
    namespace: str = "default"
    """Whose quotas apply."""
    spot_notice_at_s: float | None = None
    """When every spot node gets notice. They are gone 30 s later, and no others come."""


@dataclass(frozen=True, slots=True)
class Split:
    """Engines that compute long prompts, and send their KV to the fleet, which decodes."""

    prefill: Sequence[SimulatedEngine]
    """Their names must differ from the fleet's."""
    through_cache: bool = False
    """The KV is first saved, at the same speed, and only then loaded."""
    network_bytes_per_s: float | None = None
    min_prompt_tokens: int = 512

    @property
    def bytes_per_s(self) -> float:
        """Into each decode engine."""
        usual = REDIS_BYTES_PER_S if self.through_cache else _FAST_NETWORK_BYTES_PER_S
        return self.network_bytes_per_s or usual


@dataclass(frozen=True, slots=True)
class BatchWork:
    """Background work, all of which is there from the start. It shares no text with the trace."""

    work: Trace
    window_s: float = 24 * 3600.0


@dataclass(frozen=True, slots=True)
class Scenario:
    fleet: Sequence[SimulatedEngine] | ElasticFleet
    slo: SLO
    policy: str = "slo"
    """A policy or a peer's rule, and after a `+` any admission rule."""
    gateways: int = 1
    sharing: bool = True
    seed: int = 0
    shares: Sequence[Share] = ()
    """Whose each request of the trace is. Empty if there are no tenants."""
    tiers: Tiers | None = None
    split: Split | None = None
    adapters: AdapterTraffic | None = None
    slowdowns: Mapping[str, float] | None = None
    """When each of these engines drops to half speed. Unless it is None, gateways look for slow
    engines."""
    batch: BatchWork | None = None

    @property
    def admission(self) -> str:
        return self.policy.partition("+")[2]


def as_targets(slo: SLO) -> Targets:
    return Targets(slo.ttft_s, slo.tpot_s, slo.attainment)
