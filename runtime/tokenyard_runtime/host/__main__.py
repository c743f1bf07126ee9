"""The supervisor's process. `tokenyard_core.wire.host` gives its command line."""

import argparse
import asyncio
import logging
import os
import signal
import sys
from pathlib import Path

import aiohttp
from aiohttp import web

from tokenyard_core.addresses import url_host
from tokenyard_core.wire.host import HOST_PORT, KEY_VARIABLE
from tokenyard_runtime.host.config_file import ConfigFile
from tokenyard_runtime.host.server import application
from tokenyard_runtime.host.supervisor import Supervisor

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


async def _serve(options: argparse.Namespace) -> None:
    options.state.mkdir(parents=True, exist_ok=True)
    if options.private:
        options.private.chmod(0o700)
        options.state.chmod(0o711)  # Or one engine could make another's home before it does.
    address = _LOOPBACK.get(options.host, options.host)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True), timeout=aiohttp.ClientTimeout()
    ) as http:
        supervisor = Supervisor(
            ConfigFile(options.config),
            url_host(address),
            options.state,
            options.fetched,
            http,
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, supervisor.shut_down)
        app = application(supervisor, os.environ[KEY_VARIABLE])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        try:
            await web.TCPSite(runner, options.host, options.port).start()
            await supervisor.run()
        finally:
            await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the engines that share a host's GPUs.")
    parser.add_argument("--config", type=Path, required=True, help="a HostConfig, as JSON")
    parser.add_argument("--state", type=Path, required=True, help="a folder for engines' homes")
    parser.add_argument("--host", default="127.0.0.1", help="where it and its engines listen")
    parser.add_argument("--port", type=int, default=HOST_PORT)
    parser.add_argument("--fetched", type=Path, help="the folder in which the fetcher reports")
    parser.add_argument("--private", type=Path, help="a folder to close to engines")
    options = parser.parse_args()
    if not os.environ.get(KEY_VARIABLE):
        parser.error(f"set {KEY_VARIABLE} to the key that gateways show")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", stream=sys.stdout)
    try:
        asyncio.run(_serve(options))
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
