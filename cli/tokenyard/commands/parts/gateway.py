"""`tokenyard gateway`"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from tokenyard.commands.options import (
    CorsOrigins,
    FilesUrl,
    Logs,
    OidcAudience,
    OidcIssuers,
    exit_on,
    parsing,
)
from tokenyard_core.addresses import url_host
from tokenyard_core.durations import parse_duration_s
from tokenyard_core.logs import LogFormat, log_to_stderr
from tokenyard_core.quantities import parse_quantity_bytes

if TYPE_CHECKING:
    from tokenyard_gateway.discovery.source import FleetSource
    from tokenyard_gateway.settings import Settings

_MIN_SECRET_CHARS = 32


def _seconds(text: str) -> float:
    with parsing():
        return parse_duration_s(text)


def _positive_seconds(text: str) -> float:
    if seconds := _seconds(text):
        return seconds
    raise typer.BadParameter("give a duration above zero, such as 2s or 50ms")


def _size_bytes(text: str) -> int:
    with parsing():
        return parse_quantity_bytes(text, needs_unit=False)


def _duration(text: str, *, zero: bool = False) -> Any:
    return Option(parser=_seconds if zero else _positive_seconds, metavar="DURATION", help=text)


def _size(text: str) -> Any:
    return Option(parser=_size_bytes, metavar="SIZE", help=text)


def _default(text: str) -> Any:
    """A default as a user would type it, which goes through the option's parser."""
    return text


def gateway(
    backend: Annotated[
        list[str] | None, Option(metavar="URL", help="A running engine. Repeatable.")
    ] = None,
    backend_api_key: Annotated[
        str | None, Option(envvar="TOKENYARD_BACKEND_API_KEY", help="The engines' API key.")
    ] = None,
    stored_responses: Annotated[
        bool, Option("--stored-responses", help="Say that the engines store responses.")
    ] = False,
    kubernetes: Annotated[
        bool, Option("--kubernetes", help="Serve the cluster's Models, in place of --backend.")
    ] = False,
    allow_anonymous: Annotated[
        bool, Option("--allow-anonymous", help="With --kubernetes, run without client keys.")
    ] = False,
    file: Annotated[
        list[Path] | None,
        Option("--file", "-f", metavar="FILE", help="Tenants and ModelRoutes, for --backend."),
    ] = None,
    state_dir: Annotated[
        Path | None,
        Option(
            file_okay=False,
            help="The folder that keeps usage.",
            show_default="with -f or --redis, that of `tokenyard up`",
        ),
    ] = None,
    files_url: FilesUrl = None,
    files_limit: Annotated[int, _size("The most that a tenant may store in --files.")] = _default(
        "10GiB"
    ),
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, help="The endpoint's port; 0 picks a free one.")
    ] = 8080,
    admin_port: Annotated[
        int,
        Option(
            min=0,
            max=65535,
            help="The port of probes, metrics and the dashboard; 0 picks a free one.",
        ),
    ] = 0,
    policy: Annotated[
        str | None, Option(help="Routing policy for models that name none.", show_default="slo")
    ] = None,
    slo_ttft: Annotated[float | None, _duration("Target time to the first token.")] = None,
    slo_tpot: Annotated[float | None, _duration("Target time per later token.")] = None,
    redis: Annotated[
        str | None,
        Option(
            metavar="URL",
            envvar="TOKENYARD_REDIS_URL",
            help="Where gateways share load, limits and usage.",
        ),
    ] = None,
    cors_origin: CorsOrigins = None,
    oidc_issuer: OidcIssuers = None,
    oidc_audience: OidcAudience = None,
    max_body_size: Annotated[int, _size("The largest request body.")] = _default("64MiB"),
    body_memory: Annotated[
        int | None,
        _size("Memory for all open bodies. Default: 512MiB, or --max-body-size if larger."),
    ] = None,
    connect_timeout: Annotated[
        float, _duration("How long to wait for a connection to a pod.")
    ] = _default("5s"),
    first_token_timeout: Annotated[
        float, _duration("How long to wait for a pod's first token.")
    ] = _default("5m"),
    idle_timeout: Annotated[float, _duration("How long to wait for each later token.")] = _default(
        "60s"
    ),
    wake_timeout: Annotated[float, _duration("How long to wait for a sleeping model.")] = _default(
        "10m"
    ),
    flex_wait: Annotated[float, _duration("How long a flex request waits for room.")] = _default(
        "5m"
    ),
    keep_alive: Annotated[
        float,
        _duration("The time between a silent stream's keep-alives; 0s sends none.", zero=True),
    ] = _default("15s"),
    drain_delay: Annotated[
        float, _duration("How long to keep accepting after SIGTERM.", zero=True)
    ] = _default("0s"),
    drain_timeout: Annotated[
        float, _duration("How long open requests may then run.", zero=True)
    ] = _default("5m"),
    log_format: Logs = LogFormat.TEXT,
    log_requests: Annotated[
        bool, Option("--log-requests", help="Log every request, not only slow and failed ones.")
    ] = False,
) -> None:
    """Serve one OpenAI-compatible endpoint in front of many engines.

    Clients need one of the keys in TOKENYARD_API_KEY (comma-separated), if that is set, and a
    key of some kind once there is a Tenant. TOKENYARD_ADMIN_KEY opens the dashboard and usage.
    """
    from tokenyard.commands.gateway_settings import common_settings
    from tokenyard.laptop.folders import state_folder
    from tokenyard_core.kube.engine_keys import demand_key, root_key_from_environment
    from tokenyard_gateway.routing.policies import POLICIES
    from tokenyard_gateway.settings import files_url_from

    common = common_settings(cors_origin, oidc_issuer, oidc_audience)
    if policy is not None and policy not in POLICIES:
        raise typer.BadParameter(f"use one of {', '.join(POLICIES)}", param_hint="--policy")
    if bool(backend) == kubernetes:
        raise typer.BadParameter("give either --backend URL or --kubernetes")
    body_memory = body_memory or max(common.body_memory_bytes, max_body_size)
    if body_memory < max_body_size:
        raise typer.BadParameter("it must be at least --max-body-size", param_hint="--body-memory")
    if kubernetes and (backend_api_key or stored_responses):
        raise typer.BadParameter("--backend-api-key and --stored-responses go with --backend")
    if kubernetes and not (common.api_keys or allow_anonymous or oidc_issuer):
        raise typer.BadParameter("set TOKENYARD_API_KEY, or pass --allow-anonymous")
    if common.api_keys and allow_anonymous:
        raise typer.BadParameter("unset TOKENYARD_API_KEY", param_hint="--allow-anonymous")
    if kubernetes and file:
        raise typer.BadParameter("apply them to the cluster instead", param_hint="--file")
    source = _url_source(backend, backend_api_key, stored_responses) if backend else _cluster()
    tenant_secret = root_key_from_environment() if kubernetes else _tenant_secret()
    if file or redis:
        state_dir = state_dir or state_folder()
    # A pod's own folder would go with it, and no other gateway could read it.
    if files_url or not kubernetes:
        with parsing("--files"):
            files_url = files_url_from(files_url or str((state_dir or state_folder()) / "files"))
    if file:
        source = _with_manifests(source, file)
        if redis and not tenant_secret:
            advice = f"gateways that do not share {state_dir} need one TOKENYARD_TENANT_SECRET"
            typer.echo(f"note: {advice}", err=True)
    settings = replace(
        common,
        host=host,
        port=port,
        admin_port=admin_port,
        demand_key=demand_key(root_key_from_environment()) if kubernetes else None,
        tenant_secret=tenant_secret,
        state_dir=state_dir,
        files_url=files_url,
        files_limit_bytes=files_limit,
        policy=policy,
        slo_ttft_s=slo_ttft,
        slo_tpot_s=slo_tpot,
        redis_url=_redis_url(redis) if redis else None,
        max_body_bytes=max_body_size,
        body_memory_bytes=body_memory,
        connect_timeout_s=connect_timeout,
        first_token_timeout_s=first_token_timeout,
        idle_timeout_s=idle_timeout,
        keep_alive_s=keep_alive,
        wake_timeout_s=wake_timeout,
        flex_wait_s=flex_wait,
        drain_delay_s=drain_delay,
        drain_timeout_s=drain_timeout,
        logs_every_request=log_requests,
    )
    log_to_stderr(log_format)
    _run(source, settings, in_cluster=kubernetes)


def _url_source(urls: list[str], api_key: str | None, stored_responses: bool) -> "FleetSource":
    from tokenyard_gateway.discovery.urls import UrlSource, backend_from_url

    api_key = api_key and api_key.strip()
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise typer.BadParameter("it must be one line of ASCII", param_hint="--backend-api-key")
    with parsing("--backend"):
        backends = [backend_from_url(url, api_key) for url in urls]
    return UrlSource(backends, stored_responses=stored_responses)


def _with_manifests(source: "FleetSource", paths: list[Path]) -> "FleetSource":
    from tokenyard.laptop.static_backends import WithManifests
    from tokenyard_core.manifests import ManifestError

    with exit_on(ManifestError, status=1, prefix=""):
        return WithManifests(source, paths)


def _tenant_secret() -> str | None:
    import os

    secret = os.environ.get("TOKENYARD_TENANT_SECRET", "").strip()
    if 0 < len(secret) < _MIN_SECRET_CHARS:
        advice = f"use {_MIN_SECRET_CHARS} characters or more, as from `openssl rand -hex 32`"
        raise typer.BadParameter(advice, param_hint="TOKENYARD_TENANT_SECRET")
    return secret or None


def _redis_url(typed: str) -> str:
    from tokenyard_gateway.transport.redis_channel import check_url

    with parsing("--redis"):
        check_url(url := typed.strip())
    return url


def _cluster() -> "FleetSource":
    from tokenyard_core.kube.credentials import ConfigurationError
    from tokenyard_gateway.discovery.kubernetes import KubernetesSource

    try:
        return KubernetesSource.from_environment()
    except ConfigurationError as error:
        raise typer.BadParameter(str(error), param_hint="--kubernetes") from error


def _run(source: "FleetSource", settings: "Settings", *, in_cluster: bool) -> None:
    import asyncio
    import logging
    import signal
    from functools import partial

    import uvloop

    from tokenyard_core.kube.client import Client
    from tokenyard_core.kube.credentials import Credentials
    from tokenyard_gateway.server import serve
    from tokenyard_gateway.tenancy.usage.gateway_pods import GatewayPods
    from tokenyard_gateway.transport.server.listener import CannotListenError

    host = url_host(settings.host)

    def announce(port: int, admin_port: int) -> None:
        logging.info("Serving http://%s:%d/v1", host, port)
        logging.info("Probes and metrics: http://%s:%d/metrics", host, admin_port)
        if settings.admin_key:
            logging.info("Dashboard: http://%s:%d/", host, admin_port)

    async def until_signalled() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        numbers = (signal.SIGTERM, signal.SIGINT)

        def drain() -> None:
            logging.info("Finishing open requests. Press Ctrl+C to stop at once.")
            loop.remove_signal_handler(signal.SIGINT)
            stop.set()

        for number in numbers:
            loop.add_signal_handler(number, drain)
        peers = GatewayPods.of_this_pod() if in_cluster else None
        ask_cluster = None
        if in_cluster and settings.oidc_issuers:
            ask_cluster = partial(Client(Credentials.from_environment()).request, "GET")
        await serve(source, settings, stop, announce, peers, ask_cluster)

    try:
        uvloop.run(until_signalled())
    except CannotListenError as error:
        typer.echo(f"error: {error}. Choose another with --host, --port or --admin-port.", err=True)
        raise typer.Exit(1) from error
