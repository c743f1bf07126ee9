"""The node agent: keeps what its Node says about the GPUs true.

The Node holds all its state, so a restarted agent goes on where the last one stopped.
"""

import asyncio
import contextlib
import logging
import math
import signal
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tokenyard_core.kube.client import ApiError, Client
from tokenyard_core.kube.credentials import ConfigurationError, Credentials
from tokenyard_core.kube.mirror import Mirror
from tokenyard_core.kube.resources import NODES, Object
from tokenyard_core.waiting import wait_at_most
from tokenyard_runtime.gpu.dcgm import read_dcgm
from tokenyard_runtime.gpu.injection import DRILL, FakeGpu
from tokenyard_runtime.gpu.log_tail import Follower, follow
from tokenyard_runtime.gpu.node_drills import NodeDrills
from tokenyard_runtime.gpu.node_status import OwnNode, changes, condition_for
from tokenyard_runtime.gpu.nvml import Nvml
from tokenyard_runtime.gpu.open_findings import OpenFindings, advance, with_cursor, without_source
from tokenyard_runtime.gpu.watcher import (
    KERNEL_LOG,
    LOOK_EVERY_S,
    GaugeSource,
    GpuWatcher,
    InBackground,
)

_DCGM_EVERY_S = 1.0
_NVML_EVERY_S = 3.0
_CURSOR_EVERY_S = 5.0
"""A sick GPU can log without end. Its repeats are recorded only this often."""
_RETRY_S = 1.0
_WATCH_TIMEOUT_S = 300
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentSettings:
    node: str
    kernel_log: Path | None
    nvml: bool
    dcgm: str | None
    checkpoint: Path | None
    drills: bool


async def run(credentials: Credentials, settings: AgentSettings) -> None:
    """Until SIGTERM or SIGINT."""
    async with contextlib.aclosing(Client(credentials)) as client:
        work = asyncio.create_task(_Agent(client, settings).run())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, work.cancel)
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()


class _Agent:
    """The agent's loop and its view of its own Node. There is one for the life of the process."""

    def __init__(self, client: Client, settings: AgentSettings) -> None:
        self._client = client
        self._settings = settings
        self._key = ("", settings.node)
        self._changed = asyncio.Event()
        own = replace(NODES, field_selector=f"metadata.name={settings.node}")
        self._mirror = Mirror(own, OwnNode.read, self._changed.set)
        self._drills: NodeDrills | None = None
        self._sources: set[str] = set()
        self._written_at = -math.inf

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            mirroring = asyncio.create_task(self._mirror.run(self._client, _WATCH_TIMEOUT_S))
            cleanup.callback(mirroring.cancel)
            await self._changed.wait()
            if (node := self._mirror.items.get(self._key)) is None:
                name = self._settings.node
                raise ConfigurationError(f"There is no Node {name}. Give this one's with --node.")
            if self._settings.drills:
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
                self._drills = NodeDrills(self._client, self._settings.node, FakeGpu(folder))
                cleanup.push_async_callback(self._drills.stop)
            watcher = cleanup.enter_context(contextlib.closing(self._watcher(node.ledger)))
            log.info("Watching the GPUs of %s", self._settings.node)
            while not mirroring.done():
                self._changed.clear()
                if node := self._mirror.items.get(self._key):
                    await self._look(watcher, node)
                await wait_at_most(self._changed, LOOK_EVERY_S)
            mirroring.result()

    def _watcher(self, ledger: OpenFindings) -> GpuWatcher:
        settings = self._settings
        boot = _BOOT_ID.read_text().strip() if _BOOT_ID.exists() else ""
        logs: dict[str, Follower] = {}
        gauges: dict[str, GaugeSource] = {}
        checkpoints = [settings.checkpoint] if settings.checkpoint else []
        if settings.kernel_log:
            logs[KERNEL_LOG] = follow(settings.kernel_log, ledger.memory.cursor, boot)
        if settings.nvml:
            gauges["nvml"] = InBackground("NVML", Nvml().read, _NVML_EVERY_S)
        if settings.dcgm:
            gauges["dcgm"] = InBackground("DCGM", partial(read_dcgm, settings.dcgm), _DCGM_EVERY_S)
        self._sources = {*logs, *gauges}
        if self._drills:
            gpu = self._drills.gpu
            logs[DRILL], gauges[DRILL] = gpu.follower, gpu.gauges
            checkpoints.append(gpu.checkpoint)
        return GpuWatcher(logs, gauges, checkpoints, boot)

    async def _look(self, watcher: GpuWatcher, node: OwnNode) -> None:
        if drills := self._drills:
            await drills.follow(node.drill_request)
        now = time.time()
        ledger = advance(node.ledger, watcher.look(now), now)
        if not (drills and drills.gpu.is_broken):
            ledger = without_source(ledger, DRILL)
        is_blind = self._sources <= watcher.problems.keys()
        condition = condition_for(ledger.findings, sorted(watcher.problems.values()), is_blind)
        reply = drills.reply if drills else None
        patch = changes(node, ledger, condition, reply, now)
        if patch and self._wrote_lately():
            but_for_cursor = with_cursor(ledger, node.ledger.memory.cursor)
            patch = changes(node, but_for_cursor, condition, reply, now) and patch
        if patch is None or await self._write(patch):
            watcher.settle()
            known = {finding.id for finding in node.ledger.findings}
            for finding in ledger.findings:
                if finding.id not in known:
                    log.warning("%s", finding)

    def _wrote_lately(self) -> bool:
        return time.monotonic() - self._written_at < _CURSOR_EVERY_S

    async def _write(self, patch: Object) -> bool:
        try:
            written = await self._client.request(
                "PATCH",
                f"{NODES.path(*self._key)}/status",
                patch,
                content_type="application/strategic-merge-patch+json",
            )
        except ApiError as error:
            if error.status != 409:
                log.warning("Cannot write to the Node; trying again: %s", error)
                await asyncio.sleep(_RETRY_S)
            return False
        self._mirror.items[self._key] = OwnNode.read(written)
        self._written_at = time.monotonic()
        return True
