"""Everything about a gateway that its operator can set."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

MIB = 1024 * 1024
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_TRUSTED_URL = re.compile(
    r"(https://[^/@\s]+|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?)(/\S*)?"
)
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8080
    admin_port: int = 9090
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    """Keys that clients may present. With none, anyone may call."""
    demand_key: str | None = field(default=None, repr=False)
    """What the autoscaler presents for the demand report. With none, there is no report."""
    admin_key: str | None = field(default=None, repr=False)
    """For what the admin port says of tenants and requests."""
    tenant_secret: str | None = field(default=None, repr=False)
    """Behind cache salts and response ids. Without it, one is made and kept in `state_dir`."""
    oidc_issuers: tuple[str, ...] = ()
    """Whose tokens count as keys, each without a last slash."""
    oidc_audience: str = ""
    state_dir: Path | None = None
    """For what must outlive a gateway: usage, and the secret above."""
    files_url: str | None = None
    """A folder or a bucket, for batches and their files. With none, there are no batches."""
    files_limit_bytes: int = 10 * 1024 * MIB
    """What one tenant may keep there."""

    policy: str | None = None
    """For models that name none, like the two targets below."""
    slo_ttft_s: float | None = None
    slo_tpot_s: float | None = None
    redis_url: str | None = field(default=None, repr=False)
    """Where gateways tell each other what they placed."""

    logs_every_request: bool = False
    """Otherwise only those that fail, are retried or miss their SLO."""
    traces: bool = False

    media_hosts: tuple[str, ...] = ()
    """From which engines without tokenyard's guard may fetch media. `*` matches any text."""
    cors_origins: tuple[str, ...] = ()
    """Whose pages may call from a browser. `*` is anyone's."""
    max_body_bytes: int = 64 * MIB
    body_memory_bytes: int = 512 * MIB
    """Bodies are kept until their answer ends, for retries. This bounds their sum."""

    connect_timeout_s: float = 5.0
    first_token_timeout_s: float = 300.0
    idle_timeout_s: float = 60.0
    wake_timeout_s: float = 600.0
    flex_wait_s: float = 300.0
    keep_alive_s: float = 15.0
    """How long a stream may be silent. Zero is for ever."""

    drain_delay_s: float = 0.0
    """How long to keep accepting once not ready, while load balancers catch up."""
    drain_timeout_s: float = 300.0


def is_tracing_asked(environment: Mapping[str, str]) -> bool:
    return any(environment.get(f"OTEL_EXPORTER_OTLP_{kind}ENDPOINT") for kind in ("", "TRACES_"))


def origins_from(urls: Iterable[str]) -> tuple[str, ...]:
    """As browsers write them. Raises ValueError."""
    origins = []
    for url in urls:
        if not _ORIGIN.fullmatch(origin := url.strip().lower().removesuffix("/")):
            advice = "give a scheme and a host with no path, such as https://app.example.com, or *"
            raise ValueError(f"{url!r} is not an origin; {advice}")
        default = _DEFAULT_PORT.fullmatch(origin)
        origins.append((default[1] or default[2]) if default else origin)
    return tuple(origins)


def is_trusted_url(url: str) -> bool:
    """Whether nobody on the way could change what it answers."""
    return _TRUSTED_URL.fullmatch(url) is not None


def issuers_from(urls: Iterable[str], audience: str | None) -> tuple[str, ...]:
    """Raises ValueError."""
    issuers = tuple(dict.fromkeys(url.strip().rstrip("/") for url in urls))
    for issuer in issuers:
        if not is_trusted_url(issuer):
            raise ValueError(f"{issuer!r} is not an https:// address, as in a token's `iss`")
    if bool(issuers) != bool(audience):
        raise ValueError("give --oidc-issuer and --oidc-audience together")
    return issuers


def files_url_from(text: str) -> str:
    """A folder's full path, or a bucket's URL. Raises ValueError."""
    if "://" not in (text := text.strip().removeprefix("file://")):
        if not text or (folder := Path(text).expanduser().absolute()).is_file():
            raise ValueError(f"{text!r} is not a folder")
        return str(folder)
    if not re.fullmatch(r"(s3|gs)://[\w.-]+(/[^?#]*)?", text):
        raise ValueError("give a folder, s3://BUCKET/PATH or gs://BUCKET/PATH")
    return text


def media_hosts_from(environment: Mapping[str, str]) -> tuple[str, ...]:
    """Raises ValueError."""
    hosts = tuple(re.findall(r"[^\s,;]+", environment.get("TOKENYARD_MEDIA_HOSTS", "").lower()))
    for host in hosts:
        if not re.fullmatch(r"\*|(\*\.)?[a-z0-9.-]+", host):
            advice = "list names such as images.example.com or *.example.com, without a scheme"
            raise ValueError(f"TOKENYARD_MEDIA_HOSTS has {host!r}; {advice} or a port")
    return hosts
