"""`tokenyard up`: laptop mode."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tokenyard.commands.options import (
    CorsOrigins,
    FilesUrl,
    ManifestFiles,
    MoreFiles,
    OidcAudience,
    OidcIssuers,
    exit_on,
    parsing,
)


def up(
    file: ManifestFiles = None,
    more_files: MoreFiles = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The endpoint's port; 0 picks a free one.")
    ] = 8080,
    drills: Annotated[
        bool, typer.Option("--drills", help="Let `tokenyard drill` inject faults.")
    ] = False,
    cors_origin: CorsOrigins = None,
    oidc_issuer: OidcIssuers = None,
    oidc_audience: OidcAudience = None,
    files_url: FilesUrl = None,
) -> None:
    """Serve manifests from local processes, on loopback, and follow edits to them.

    With no file, a simulated fleet serves the model `demo`.

    Clients need one of the comma-separated keys in TOKENYARD_API_KEY, if that is set.
    """
    import sys
    import tempfile

    import uvloop

    from tokenyard.commands.gateway_settings import common_settings
    from tokenyard.dashboard.address import recall
    from tokenyard.laptop.desired_state import LOOPBACK, desired_state
    from tokenyard.laptop.folders import facts_folder, state_folder
    from tokenyard.laptop.manifest_watch import ManifestWatch
    from tokenyard.laptop.server import DEMO, DEMO_FOR_DRILLS, serve_locally
    from tokenyard.laptop.sizing import KnownFacts
    from tokenyard_core.manifests import ManifestError
    from tokenyard_gateway.settings import files_url_from
    from tokenyard_gateway.transport.server.listener import CannotListenError

    paths = [*(file or ()), *(more_files or ())]
    with exit_on(ManifestError, status=1, prefix=""):
        files = ManifestWatch(paths or [DEMO_FOR_DRILLS if drills else DEMO])
        facts = KnownFacts(facts_folder())
        first = desired_state(files.first, facts.of(files.first))
    if not paths:
        typer.echo("No manifest given, so the fleet is SIMULATED. Serve a real model with -f FILE.")

    common = common_settings(cors_origin, oidc_issuer, oidc_audience)
    with parsing("--files"):
        files_url = files_url_from(files_url or str(state_folder() / "files"))
    dashboard = recall(port)
    settings = replace(
        common,
        host=LOOPBACK,
        port=port,
        admin_port=dashboard.port,
        admin_key=common.admin_key or dashboard.key,
        state_dir=state_folder(),
        files_url=files_url,
    )
    try:
        with tempfile.TemporaryDirectory(prefix="tokenyard-", ignore_cleanup_errors=True) as logs:
            uvloop.run(serve_locally(files, facts, first, settings, Path(logs), drills=drills))
    except* CannotListenError as failures:
        sys.exit(f"error: {failures.exceptions[0]}; choose another with --port")
