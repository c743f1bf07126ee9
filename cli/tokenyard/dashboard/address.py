"""The port and key of the dashboard of `tokenyard up`, kept from one run to the next."""

import contextlib
import os
import secrets
import socket
from pathlib import Path

import msgspec

from tokenyard.laptop.desired_state import LOOPBACK
from tokenyard.laptop.folders import state_folder


class DashboardAddress(msgspec.Struct, frozen=True):
    port: int
    key: str


def recall(endpoint_port: int) -> DashboardAddress:
    """That of the last run on this endpoint. Its port is 0 where a free one is to be picked."""
    with contextlib.suppress(OSError, OverflowError, msgspec.DecodeError):
        kept = msgspec.json.decode(_path(endpoint_port).read_bytes(), type=DashboardAddress)
        # If another program has the port, an open page has sent it the key, so both are replaced.
        socket.create_server((LOOPBACK, kept.port)).close()
        return DashboardAddress(kept.port, kept.key or secrets.token_hex(16))
    return DashboardAddress(0, secrets.token_hex(16))


def remember(endpoint_port: int, address: DashboardAddress) -> None:
    path = _path(endpoint_port)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(msgspec.json.encode(address))


def _path(endpoint_port: int) -> Path:
    return state_folder() / "dashboards" / f"{endpoint_port}.json"
