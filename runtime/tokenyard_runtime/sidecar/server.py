"""The sidecar's process and its API, which `tokenyard_core.wire.sidecar` describes."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiohttp import web

from tokenyard_core.engines import Engine
from tokenyard_core.sources import HubSource, PathSource, Source, VolumeSource
from tokenyard_core.wire.sidecar import HOLD_PATH, LOAD_PATH, WARM_PATH, AdapterRef, Hold, Warm
from tokenyard_runtime.downloads import Cache, Entry
from tokenyard_runtime.keyed_api import json_reply, keyed_application, read_body
from tokenyard_runtime.sidecar.engine import EngineApi, EngineUnreachableError
from tokenyard_runtime.sidecar.inspection import Inspector, RefusedError
from tokenyard_runtime.sidecar.loaded_adapters import LoadedAdapters, NoSlotError
from tokenyard_runtime.sidecar.loader import Loader

HEALTH_PATH = "/healthz"
_MAX_BODY_BYTES = 16 * 2**20
_FETCHES_AT_ONCE = 8
_RESTART_S = 60.0
_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")


@dataclass(frozen=True, slots=True, kw_only=True)
class SidecarSettings:
    host: str
    port: int
    key: str
    engine: Engine
    engine_url: str
    served_name: str
    base_source: Source
    cache: Cache
    hold: Path | None
    compile_cache: Path | None
    volumes: Path | None
    slots: int
    """With 0 it only holds the weights."""
    max_rank: int


async def serve(settings: SidecarSettings, on_listening: Callable[[int], None]) -> None:
    """Serve until cancelled."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_FETCHES_AT_ONCE))
    app = keyed_application(settings.key, HEALTH_PATH, _MAX_BODY_BYTES)
    async with contextlib.AsyncExitStack() as stack:
        cache, compiled = settings.cache, settings.compile_cache
        weights = cache.hold(settings.hold) if settings.hold else None
        kernels = cache.hold_compile_cache(compiled) if compiled else None
        for entry in filter(None, (weights, kernels)):
            stack.enter_context(entry)
            stack.callback(asyncio.create_task(_keep_in_use(entry)).cancel)
        loader = None
        if settings.slots:
            # An engine closes idle connections, and a load must not fail on one that it just has.
            http = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(keepalive_timeout=2),
                headers={"Authorization": f"Bearer {settings.key}"},
            )
            loader = _loader(settings, await stack.enter_async_context(http))
            # Gateways would take an empty first answer to mean that the adapters are gone.
            await loader.reconcile()
            app.add_routes(_routes(loader))
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, settings.host, settings.port).start()
        on_listening(runner.addresses[0][1])
        await (loader.run() if loader else asyncio.Event().wait())


async def _keep_in_use(entry: Entry) -> None:
    """The lock dies with this process, and the engine may outlive it."""
    while True:
        with contextlib.suppress(OSError):
            entry.keep_for(_RESTART_S)
        await asyncio.sleep(_RESTART_S / 3)


def _loader(settings: SidecarSettings, http: aiohttp.ClientSession) -> Loader:
    base = settings.base_source
    inspector = Inspector(
        settings.cache,
        volumes=settings.volumes,
        base_folder=_base_folder(settings),
        base_repository=base.repository if isinstance(base, HubSource) else None,
        max_rank=settings.max_rank,
        needs_weights=not settings.engine.is_simulated,
    )
    engine = EngineApi(http, settings.engine_url, settings.engine, settings.served_name)
    return Loader(LoadedAdapters(engine, settings.cache, settings.slots), inspector)


def _base_folder(settings: SidecarSettings) -> Path | None:
    base = settings.base_source
    if isinstance(base, VolumeSource) and settings.volumes:
        return settings.volumes / base.claim / base.path
    return settings.hold or (Path(base.path) if isinstance(base, PathSource) else None)


def _routes(loader: Loader) -> list[web.RouteDef]:
    def reply(about: Iterable[str] | None, status: int = 200) -> web.Response:
        return json_reply(loader.state(about), status)

    async def load(request: web.Request) -> web.Response:
        ref = await read_body(request, AdapterRef)
        _require_names([ref])
        try:
            await loader.load(ref)
        except RefusedError as error:
            return reply([ref.engine_name], 503 if error.is_transient else 422)
        except NoSlotError:
            return reply((), 429)
        except EngineUnreachableError:
            return reply((), 503)
        return reply(())

    async def hold(request: web.Request) -> web.Response:
        names = (await read_body(request, Hold)).engine_names
        loader.hold(names)
        return reply(names)

    async def warm(request: web.Request) -> web.Response:
        wanted = await read_body(request, Warm)
        _require_names([*wanted.keep, *wanted.check])
        await loader.set_warm(wanted)
        return reply(None)

    return [web.post(LOAD_PATH, load), web.post(HOLD_PATH, hold), web.put(WARM_PATH, warm)]


def _require_names(refs: Iterable[AdapterRef]) -> None:
    if not all(_WORD.fullmatch(ref.name) and _WORD.fullmatch(ref.version) for ref in refs):
        raise web.HTTPBadRequest(text="names and versions take letters, digits, '.', '_' and '-'\n")
