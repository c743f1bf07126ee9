"""What the gateway keeps about one backend of one model."""

import asyncio
from math import inf

from tokenyard_core.engines import EngineStats
from tokenyard_gateway.discovery.source import Backend
from tokenyard_gateway.fleet.charged_time import ChargedTime
from tokenyard_gateway.fleet.health import PodHealth
from tokenyard_gateway.fleet.leases.hosted_engine import HostedEngine
from tokenyard_gateway.fleet.leases.sidecar import Sidecar
from tokenyard_gateway.fleet.output_meter import OutputMeter
from tokenyard_gateway.fleet.scaling_metric import ScalingGauge
from tokenyard_gateway.kv_events.labels import Labels
from tokenyard_gateway.protocol.endpoints import Probe
from tokenyard_gateway.protocol.streams.token_routes import TokenRoutes
from tokenyard_gateway.transport.client.connection import Connection
from tokenyard_gateway.transport.client.pool import ConnectionPool

POD_HEADER = b"x-tokenyard-backend"


class Pod:
    """Its `LiveModel` keeps it for as long as discovery gives the same server."""

    def __init__(self, backend: Backend, connect_timeout_s: float) -> None:
        self.backend = backend
        self.header = (POD_HEADER, backend.name.encode())
        self.pool = ConnectionPool(backend.url, backend.api_key, connect_timeout_s)
        self.health = PodHealth()
        self.in_flight = 0
        self.busy_at = -inf
        """When its metrics last moved, for any gateway's request."""
        self.last_chances: set[Connection] = set()
        """Requests that have come to nothing on another pod, and would fail if moved again."""
        self.stats = EngineStats()
        self.output_meter = OutputMeter()
        self.charged_time = ChargedTime()
        self.saved_s: dict[str, float] = {}
        """The prefill time that each tier of its cache has saved."""
        self.sidecar: Sidecar | None = None
        self.engine: HostedEngine | None = None
        """Set if it shares a host."""
        self.gauge = ScalingGauge()
        self.context_tokens = backend.hosted.context_tokens if backend.hosted else None
        self.token_routes = TokenRoutes.ABSENT
        self.parser_turn = asyncio.Lock()
        """Taken by each call that has it parse the tokens of a continued answer."""
        self.labels: Labels | None = None
        """Set while the gateway follows the pod's KV events."""
        self.probe: Probe | None = None
        """Follows the last answer, since the gateway is not told what kind of model this is."""

    @property
    def name(self) -> str:
        return self.backend.name

    @property
    def cost_per_hour(self) -> float | None:
        """Busy or idle. Those of a host's engines add up to its price."""
        if not (self.backend.hosted and self.engine):
            return self.backend.price_per_hour
        price = self.backend.hosted.host.price_per_hour
        return None if price is None else price * self.engine.cost_share
