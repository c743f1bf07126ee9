"""Writes keepers apart from their Models, so that a cluster which refuses them stops no Model."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from tokenyard_core.kube.client import ApiError
from tokenyard_core.kube.resources import Key, key_of
from tokenyard_operator.cluster.writer import Writer
from tokenyard_operator.controllers.cold_starts.keepers import KeeperChanges

RETRY_S = 60.0

log = logging.getLogger(__name__)


class KeeperWriter:
    """Remembers which writes have failed lately. `ModelController` owns it for a term as leader."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._retry_at: dict[Key, float] = {}

    async def write(self, changes: KeeperChanges) -> None:
        now, writer = time.monotonic(), self._writer
        self._retry_at = {key: at for key, at in self._retry_at.items() if now < at}
        writes = {it.key: partial(writer.delete, it.resource, it.key) for it in changes.delete}
        writes |= {key_of(each): partial(writer.apply, each) for each in changes.apply}
        await asyncio.gather(
            *(self._try(key, write) for key, write in writes.items() if key not in self._retry_at)
        )

    async def _try(self, key: Key, write: Callable[[], Awaitable[None]]) -> None:
        try:
            await write()
        except ApiError as error:
            log.warning("Cannot write the keeper %s/%s: %s", *key, error)
            self._retry_at[key] = time.monotonic() + RETRY_S
