"""One engine server to start, as a pod or as a local process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tokenyard_core.engines.parsers import Parsers
from tokenyard_core.sources import PathSource, Source

POD_IP = "$(POD_IP)"
"""In a pod's arguments and environment, Kubernetes puts its address in place of this."""
TRANSFER_PORT = 5600

Role = Literal["prefill", "decode"]
Task = Literal["generate", "embed", "score", "transcribe"]


@dataclass(frozen=True, slots=True)
class CacheAccess:
    urls: tuple[str, ...]
    """Of the Redis shards. The password is in `tokenyard_kvcache.settings.PASSWORD_VARIABLE`."""
    host_bytes: int


@dataclass(frozen=True, slots=True)
class AdapterLimits:
    slots: int
    per_batch: int
    max_rank: int


@dataclass(frozen=True, slots=True)
class Launch:
    source: Source
    """An engine is given only a `PathSource`: any other is downloaded or mounted first."""
    served_name: str
    host: str
    port: int
    args: Sequence[str] = ()
    image: str | None = None
    """Unset, the engine is the supported version."""
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False
    quantizes_to_fp8: bool = False
    context_tokens: int | None = None
    """Unset, as many as fit."""
    model_context_tokens: int | None = None
    task: Task = "generate"
    parsers: Parsers = field(default_factory=Parsers)
    memory_share: float | None = None
    """Of the card, where other engines use the rest."""
    kv_bytes: int | None = None
    """On each GPU. An engine that measured what is left would count its neighbours' wakes too."""
    sleeps: bool = False
    """It runs on a host, whose supervisor may put it to sleep."""
    stored_responses: bool = False
    kv_events: bool = False
    accelerator: str | None = None
    nodes: int = 1
    uses_ray: bool = True
    cache: CacheAccess | None = None
    role: Role | None = None
    transfer: Literal["nixl", "cache"] | None = None
    transfer_port: int = TRANSFER_PORT
    """Where the other role's engine first calls this one."""
    adapters: AdapterLimits | None = None

    @property
    def shares_machine(self) -> bool:
        """Its other ports must then be free ones, and as private as `host` is."""
        return self.host not in ("0.0.0.0", "::")

    @property
    def weights_path(self) -> str:
        if not isinstance(self.source, PathSource):
            raise ValueError(f"{self.source} has not been downloaded")
        return self.source.path
