"""How one simulated engine was started."""

from dataclasses import dataclass

from tokenyard_lab.engine.profiles import EngineProfile


@dataclass(frozen=True, slots=True)
class EngineSettings:
    model: str
    profile: EngineProfile
    max_model_len: int
    host: str
    port: int
    api_key: str | None
    speed: float
    seed: int
    stream_interval: int
    trim_messages: bool
    shutdown_timeout_s: float
    kv_events_port: int | None = None
    adapter_slots: int = 0
    max_adapter_rank: int = 16
    token_routes: bool = False
    sleep_mode: bool = False
    sleep_key: str | None = None
    """Set on a host, whose supervisor alone may then put it to sleep."""
