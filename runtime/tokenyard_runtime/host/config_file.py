"""Follows the file that says which endpoints a host has."""

import logging
import re
from pathlib import Path

import msgspec

from tokenyard_core.wire.host import HostConfig

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,199}")

log = logging.getLogger(__name__)


class ConfigFile:
    """What the file last held. Whoever polls it keeps one for the life of the process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: bytes | str | None = None

    def read_if_changed(self) -> HostConfig | None:
        """A file that is missing or wrong changes nothing, and is complained of once."""
        try:
            content: bytes | str = self._path.read_bytes()
        except OSError as error:
            content = error.strerror or str(error)
        if content == self._seen:
            return None
        self._seen = content
        try:
            if isinstance(content, str):
                raise ValueError(content)
            return _parse(content)
        except (ValueError, msgspec.DecodeError) as error:
            log.error("Cannot use %s, so what runs stays as it is: %s", self._path, error)
            return None


def _parse(content: bytes) -> HostConfig:
    config = msgspec.json.decode(content, type=HostConfig)
    for each in config.endpoints:
        if not _NAME.fullmatch(each.name):
            raise ValueError(f"{each.name!r} is not fit for a file name")
        if not (each.command and 0 < each.memory_share <= 1):
            raise ValueError(f"{each.name} needs a command, and a memory_share from 0 to 1")
    for field in ("name", "port"):
        if len({getattr(each, field) for each in config.endpoints}) < len(config.endpoints):
            raise ValueError(f"two endpoints have one {field}")
    return config
