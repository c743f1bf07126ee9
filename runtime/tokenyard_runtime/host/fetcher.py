"""Downloads the weights of a host's endpoints, in tokenyard's image beside the engines'.

    python -m tokenyard_runtime.host.fetcher --config FILE --cache FOLDER --fetched FOLDER

Each download is a process of its own, which is given only its Model's variables.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import shutil
import signal
import sys
from pathlib import Path

from tokenyard_core.wire.host import Endpoint
from tokenyard_runtime.downloads import Cache
from tokenyard_runtime.host.config_file import ConfigFile
from tokenyard_runtime.host.downloads import Download
from tokenyard_runtime.host.engine import FIRST_PAUSE_S, LONGEST_PAUSE_S
from tokenyard_runtime.host.process import Process, StartError, inherited

_POLL_S = 0.2
_DOWNLOADS_AT_ONCE = 3
_RESTART_S = 60.0
"""How long weights outlast this process, since their engines do."""


async def _keep(
    endpoint: Endpoint, download: Download, cache: Cache, turn: asyncio.Semaphore
) -> None:
    """Fetch the weights, and keep them from eviction until cancelled.

    No failure ends it, since a container that is down makes the whole pod unready.
    """
    pause_s = FIRST_PAUSE_S
    while True:
        try:
            download.folder.mkdir(exist_ok=True)
            failure = None if download.is_done else await _fetch(endpoint, turn)
            if failure is None:
                await _hold(download, cache)
        except (OSError, StartError) as error:
            failure = str(error)
        with contextlib.suppress(OSError):
            download.report_failure(failure or "")
        await asyncio.sleep(pause_s)
        pause_s = min(2 * pause_s, LONGEST_PAUSE_S)


async def _hold(download: Download, cache: Cache) -> None:
    with contextlib.ExitStack() as held:
        links = filter(None, map(cache.hold, download.folder.iterdir()))
        entries = [held.enter_context(each) for each in links]
        download.report_done()
        while True:
            for entry in entries:
                entry.keep_for(_RESTART_S)
            await asyncio.sleep(_RESTART_S / 3)


async def _clear_unused(cache: Cache) -> None:
    while True:
        await asyncio.sleep(_RESTART_S)
        with contextlib.suppress(OSError):
            await asyncio.to_thread(cache.clear_unused)


async def _fetch(endpoint: Endpoint, turn: asyncio.Semaphore) -> str | None:
    """Why it failed, if it did."""
    command = [sys.executable, "-P", "-m", "tokenyard", "fetch", *endpoint.fetch]
    async with turn:
        process = Process(endpoint.name, command, _variables(endpoint))
        try:
            reason = await process.wait()
        finally:
            await process.kill()
    return None if process.has_succeeded else "".join(list(process.tail)[-1:]) or reason


def _variables(endpoint: Endpoint) -> dict[str, str]:
    """As in a pod of its own: the whole source Secret, under what the engine shares with it."""
    files = Path(endpoint.fetch_secret).glob("[!.]*") if endpoint.fetch_secret else ()
    secret = {file.name: os.fsdecode(file.read_bytes()) for file in files}
    own, shared = inherited(endpoint), endpoint.fetch_variables
    return {**os.environ, **secret, **{name: own[name] for name in shared if name in own}}


async def _follow(config: ConfigFile, cache: Cache, fetched: Path, *, is_own: bool) -> None:
    turn = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
    kept: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        if is_own:
            tasks.create_task(_clear_unused(cache))
        while True:
            if read := config.read_if_changed():
                wanted = {each.name: each for each in read.endpoints if each.fetch}
                for name in kept.keys() - wanted.keys():
                    kept.pop(name).cancel()
                    shutil.rmtree(Download(fetched, name).folder, ignore_errors=True)
                for name in wanted.keys() - kept.keys():
                    download = Download(fetched, name)
                    kept[name] = tasks.create_task(_keep(wanted[name], download, cache, turn))
            await asyncio.sleep(_POLL_S)


def main() -> None:
    parser = argparse.ArgumentParser(description="Download the weights of a host's endpoints.")
    for name in ("config", "cache", "fetched"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--own-cache", action="store_true", help="keep only what is in use")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    # Downloads resume, and a container's first process ignores what it does not handle.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    config, cache = ConfigFile(options.config), Cache(options.cache)
    asyncio.run(_follow(config, cache, options.fetched, is_own=options.own_cache))


if __name__ == "__main__":
    main()
