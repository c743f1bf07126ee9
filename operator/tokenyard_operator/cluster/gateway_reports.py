"""Finds every gateway, and keeps the latest demand report of each."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import httpx

from tokenyard_core.kube.client import Client
from tokenyard_core.kube.mirror import Mirror
from tokenyard_core.kube.resources import GATEWAY_PODS, Object, admin_port, is_serving, pod_url
from tokenyard_core.waiting import wait_at_most
from tokenyard_core.wire.demand import ModelDemand
from tokenyard_core.wire.demand.polling import PATIENCE_S, POLL_S, DemandFeed


@dataclass(frozen=True, slots=True)
class _Address:
    url: str
    must_answer: bool
    """False for a pod that is starting or stopping. It may hold requests, but may also be gone."""


class GatewayReports:
    """Polls the gateways' pods, and the admin ports at `urls`, for one term as leader."""

    def __init__(
        self, namespace: str, urls: Sequence[str], key: str, on_change: Callable[[], None]
    ) -> None:
        self._named = [_Address(url, must_answer=True) for url in urls]
        self._key = key
        self._on_change = on_change
        # Only the operator's own namespace: a pod elsewhere could copy the labels, and be sent the
        # key. kopf takes one selector for each kind, and its watch of pods is for the engines.
        pods = replace(GATEWAY_PODS, field_selector=f"metadata.namespace={namespace}")
        self._moved = asyncio.Event()
        self._pods = Mirror(pods, _read_pod, self._moved.set)
        self._feeds: dict[str, DemandFeed] = {}
        self._must_answer: set[str] = set()
        self._all_asked = asyncio.Event()

    def demand_for(self, served_name: str) -> dict[str, ModelDemand | None]:
        return {
            feed.identity: feed.demand_for(served_name)
            for url, feed in self._feeds.items()
            if feed.report or (feed.was_asked and url in self._must_answer)
        }

    async def first_reports(self) -> None:
        """Wait for them, or a new leader would report that it has no data."""
        await wait_at_most(self._all_asked, 2 * (POLL_S + PATIENCE_S))

    async def run(self, client: Client, watch_timeout_s: int) -> None:
        polls: dict[str, asyncio.Task[None]] = {}
        limits = httpx.Limits(max_connections=None)
        async with (
            httpx.AsyncClient(trust_env=False, limits=limits) as http,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(self._pods.run(client, watch_timeout_s))
            while True:
                await self._moved.wait()
                self._moved.clear()
                addresses = [*self._named, *self._pods.items.values()]
                self._must_answer = {each.url for each in addresses if each.must_answer}
                urls = {each.url for each in addresses}
                for url in polls.keys() - urls:
                    polls.pop(url).cancel()
                    del self._feeds[url]
                for url in urls - polls.keys():
                    feed = self._feeds[url] = DemandFeed(url, self._key)
                    polls[url] = tasks.create_task(feed.run(http, self._note_change))
                self._note_change()

    def _note_change(self) -> None:
        if all(feed.was_asked for feed in self._feeds.values()):
            self._all_asked.set()
        self._on_change()


def _read_pod(pod: Object) -> _Address | None:
    status = pod.get("status", {})
    port = admin_port(pod)
    # The address of a pod that has ended may be another's by now.
    if not (port and (address := status.get("podIP")) and status.get("phase") == "Running"):
        return None
    return _Address(pod_url(address, port), is_serving(pod))
