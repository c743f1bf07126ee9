"""A gateway's life: listen, serve, drain."""

import asyncio
import contextlib
import ctypes
import resource
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING

from tokenyard_gateway.admin.site import admin_site
from tokenyard_gateway.app import Gateway
from tokenyard_gateway.discovery.source import FleetSource
from tokenyard_gateway.garbage_collection import keep_collections_short
from tokenyard_gateway.settings import MIB, Settings
from tokenyard_gateway.tenancy.usage.peers import FindPeers
from tokenyard_gateway.transport.server.listener import MAX_CONNECTIONS, Listener

if TYPE_CHECKING:
    from tokenyard_gateway.tenancy.oidc.issuers import AskCluster

_LAST_WORDS_S = 2.0
_MAX_ADMIN_CONNECTIONS = 2048
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


async def serve(
    source: FleetSource,
    settings: Settings,
    stop: asyncio.Event,
    on_listening: Callable[[int, int], None] | None = None,
    find_peers: FindPeers | None = None,
    ask_cluster: "AskCluster | None" = None,
) -> None:
    """Serve until `stop` is set, then drain. A port of 0 is chosen, and given to `on_listening`."""
    # Each request also has a connection to its engine.
    share = _allow_open_files(2 * (MAX_CONNECTIONS + _MAX_ADMIN_CONNECTIONS) + 1024)
    _return_large_blocks()
    gateway = Gateway(settings, find_peers, ask_cluster)
    async with contextlib.AsyncExitStack() as cleanup:
        if tracing := gateway.request_log.tracing:
            cleanup.push_async_callback(asyncio.to_thread, tracing.close)
        cleanup.push_async_callback(gateway.catalogue.close)
        collector = partial(keep_collections_short, lambda: not gateway.site.answering)
        jobs: list[Callable[[], Coroutine[None, None, None]]] = [collector, gateway.gate.run]
        jobs += [gateway.recorder.run, gateway.bill.run, gateway.budgets.run]
        for background in jobs + ([gateway.sign_in.issuers.run] if gateway.sign_in else []):
            cleanup.push_async_callback(_cancel, asyncio.create_task(background()))
        batches = asyncio.create_task(gateway.batches.run() if gateway.batches else stop.wait())
        cleanup.push_async_callback(_cancel, batches)
        public = Listener(gateway.site, settings.host, settings.port, int(share * MAX_CONNECTIONS))
        cleanup.callback(public.close)
        admin_limit = int(share * _MAX_ADMIN_CONNECTIONS)
        admin = Listener(admin_site(gateway), settings.host, settings.admin_port, admin_limit)
        cleanup.callback(admin.close)
        discovery = asyncio.create_task(source.run(gateway.publish))
        cleanup.push_async_callback(_cancel, discovery)
        stopped = asyncio.create_task(stop.wait())
        cleanup.push_async_callback(_cancel, stopped)
        if on_listening is not None:
            on_listening(public.port, admin.port)
        await asyncio.wait([stopped, discovery], return_when=asyncio.FIRST_COMPLETED)

        gateway.site.draining = True
        # Another gateway carries its batches on while it drains.
        await _cancel(batches)
        await asyncio.sleep(settings.drain_delay_s)
        await public.drain(settings.drain_timeout_s)
        gateway.abandon_requests()
        await public.drain(_LAST_WORDS_S)
        if discovery.done():
            discovery.result()


async def _cancel(task: asyncio.Task[object]) -> None:
    task.cancel()
    await asyncio.wait([task])


def _return_large_blocks() -> None:
    """glibc would come to keep freed bodies of up to 32 MiB, on top of `--body-memory`."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, MIB)
        mallopt(_M_TRIM_THRESHOLD, 8 * MIB)


def _allow_open_files(wanted: int) -> float:
    """Returns the share of them that the system grants."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft < allowed:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] / wanted, 1.0)
