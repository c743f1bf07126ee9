"""Gateways for tests: one on the test's own event loop, and one as the real command."""

import asyncio
import sys
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tokenyard_gateway.server import serve
from tokenyard_gateway.settings import Settings
from tools.processes import Process, free_port
from tools.waiting import await_until

IDLE_GAUGES = (
    *("open_requests", "held_body_bytes", "queued_requests", "backend_in_flight_requests"),
    *("background_queued_requests", "background_running_requests"),
)


def sum_of(page: str, name: str, **labels: str) -> float:
    return sum(
        sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.name == f"tokenyard_{name}" and labels.items() <= sample.labels.items()
    )


def is_idle(page: str) -> bool:
    return not any(sum_of(page, name) for name in IDLE_GAUGES)


class LocalGateway:
    """Its own fleet source: `publish` changes what it serves."""

    def __init__(self, fleet, find_peers=None, **settings):
        self._find_peers = find_peers
        self._fleet = fleet
        self._settings = Settings(port=free_port(), admin_port=free_port(), **settings)
        self.port = self._settings.port
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{self._settings.admin_port}"
        self.stop = asyncio.Event()

    async def run(self, publish):
        self.publish = publish
        publish(self._fleet)
        await asyncio.Event().wait()

    async def __aenter__(self):
        listening = asyncio.Event()
        self.task = asyncio.create_task(
            serve(self, self._settings, self.stop, lambda *_: listening.set(), self._find_peers)
        )
        await asyncio.wait_for(listening.wait(), 30)
        self.http = httpx.AsyncClient(base_url=self.url, timeout=60, verify=False, trust_env=False)
        return self

    async def __aexit__(self, *_):
        try:
            if not self.stop.is_set():
                await await_until(self.idle, "every counter to return to zero", timeout_s=15)
        finally:
            await self.http.aclose()
            self.stop.set()
            await asyncio.wait_for(self.task, 15)

    async def metrics(self) -> str:
        headers = {"x-api-key": self._settings.admin_key or ""}
        return (await self.http.get(f"{self.admin_url}/metrics", headers=headers)).text

    async def metric(self, name, **labels):
        return sum_of(await self.metrics(), name, **labels)

    async def idle(self):
        return is_idle(await self.metrics())


class GatewayProcess(Process):
    """`tokenyard gateway` in front of `backends`, started when it is ready."""

    def __init__(self, log_folder: Path, backends, *flags: object, env=None):
        self.port, admin_port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{admin_port}"
        command = [sys.executable, "-m", "tokenyard", "gateway", *flags]
        command += ["--port", self.port, "--admin-port", admin_port]
        command += [f"--backend={url}" for url in backends]
        env = {"XDG_STATE_HOME": log_folder} | (env or {})
        super().__init__(command, log_folder / f"gateway-{self.port}.log", env=env)

    def start(self):
        super().start()
        self.wait_until(
            lambda: self.admin("/readyz").is_success, "the gateway is ready", ignore=httpx.HTTPError
        )

    def admin(self, path):
        return httpx.get(self.admin_url + path, timeout=30, trust_env=False, verify=False)

    def metric(self, name, **labels):
        return sum_of(self.admin("/metrics").text, name, **labels)

    def idle(self):
        return is_idle(self.admin("/metrics").text)
