"""The settings that `up` and `gateway` read alike, from flags and variables."""

import os
from collections.abc import Sequence

from tokenyard.commands.options import exit_on, parsing
from tokenyard_gateway.settings import (
    Settings,
    is_tracing_asked,
    issuers_from,
    media_hosts_from,
    origins_from,
)


def common_settings(
    cors_origins: Sequence[str] | None, oidc_issuers: Sequence[str] | None, audience: str | None
) -> Settings:
    """A bad value ends the command."""
    keys = map(str.strip, os.environ.get("TOKENYARD_API_KEY", "").split(","))
    with exit_on(ValueError):
        media_hosts = media_hosts_from(os.environ)
    with parsing("--oidc-issuer"):
        issuers = issuers_from(oidc_issuers or (), audience)
    with parsing("--cors-origin"):
        origins = origins_from(cors_origins or ())
    return Settings(
        api_keys=tuple(filter(None, keys)),
        admin_key=os.environ.get("TOKENYARD_ADMIN_KEY", "").strip() or None,
        media_hosts=media_hosts,
        cors_origins=origins,
        oidc_issuers=issuers,
        oidc_audience=audience or "",
        traces=is_tracing_asked(os.environ),
    )
