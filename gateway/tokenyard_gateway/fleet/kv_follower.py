"""Keeps a router told of one pod's cache, for as long as the pod publishes events."""

import asyncio
import logging
from urllib.parse import urlsplit

from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.kv_events.events import Ports, published_ports, read_events
from tokenyard_gateway.kv_events.labels import Labels
from tokenyard_gateway.kv_events.mirror import CacheMirror, Change
from tokenyard_gateway.pacing import Turnstile
from tokenyard_gateway.transport.client.connection import ConnectionLostError
from tokenyard_gateway.transport.client.pool import UnreachableError

_log = logging.getLogger(__name__)
_FETCH_TIMEOUT_S = 2.0
_RETRY_S = 1.0
_ASK_AGAIN_S = 30.0


class CacheFollower:
    """One pod's subscription to cache events. The catalogue runs it until the pod leaves."""

    def __init__(self, model: LiveModel, pod: Pod) -> None:
        self._model, self._pod = model, pod
        self._labels = Labels(model.name)
        self._mirror = CacheMirror(self._labels)
        self._problem: str | None = None

    async def run(self, polls: Turnstile) -> None:
        while True:
            await polls.wait()
            try:
                pause_s = await self._follow_if_published()
            except Exception:
                _log.exception("Could not follow the KV events of %s", self._pod.name)
                pause_s = _ASK_AGAIN_S
            await asyncio.sleep(pause_s)

    async def _follow_if_published(self) -> float:
        """Returns how long to wait before the next try."""
        if (path := self._model.dialect.kv_events_path) is None:
            return _ASK_AGAIN_S
        try:
            status, page = await self._pod.pool.fetch(path.encode(), None, _FETCH_TIMEOUT_S)
        except (UnreachableError, ConnectionLostError, TimeoutError):
            return _RETRY_S
        if status != 200 or (ports := published_ports(page)) is None:
            return _ASK_AGAIN_S
        return await self._follow(ports)

    async def _follow(self, ports: Ports) -> float:
        from tokenyard_gateway.kv_events.subscription import DisconnectedError, Subscription

        host = urlsplit(self._pod.backend.url).hostname or ""
        try:
            await Subscription(host, ports, self._apply, self._forget).run(self._connected)
        except (OSError, ValueError) as error:
            if str(error) != self._problem:
                _log.warning(
                    "No KV events from %s, so its cache is modelled: %s", self._pod.name, error
                )
            self._problem = str(error)
            if isinstance(error, DisconnectedError):
                self._report(Change(cleared=True))
            if isinstance(error, ValueError):
                # A replay would only bring the same batch again.
                return _ASK_AGAIN_S
        finally:
            self._pod.labels = None
            self._forget()
        return _RETRY_S

    def _connected(self) -> None:
        _log.info("Following the KV events of %s", self._pod.name)
        self._pod.labels, self._problem = self._labels, None

    def _apply(self, payload: bytes) -> None:
        for change in self._mirror.apply(read_events(payload)):
            self._report(change)

    def _forget(self) -> None:
        self._report(self._mirror.forget())

    def _report(self, change: Change) -> None:
        self._model.router.replicas.report_cache(
            self._pod.name, stored=change.stored, dropped=change.dropped, cleared=change.cleared
        )
