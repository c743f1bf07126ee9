"""Carries out the drill that a Node's annotation asks for, on one of that node's engine pods."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec

from tokenyard_core.kube.client import ApiError, Client
from tokenyard_core.kube.resources import ENGINE_CONTAINER, ENGINE_PODS, MODEL_LABEL, Object
from tokenyard_core.wire.drills import DrillReply, DrillRequest, Fault
from tokenyard_runtime.gpu.injection import FakeGpu, inject_fault

_PROC = Path("/proc")
_MIN_CONTAINER_ID_CHARACTERS = 32

log = logging.getLogger(__name__)


class _RefusedError(Exception):
    pass


class NodeDrills:
    """The drill that runs on this node, if any. The agent owns it while drills are enabled."""

    def __init__(self, client: Client, node: str, gpu: FakeGpu) -> None:
        self._client = client
        self._node = node
        self.gpu = gpu
        self._followed: str | None = None
        self._is_first = True
        self._running: asyncio.Task[None] | None = None
        self.reply: DrillReply | None = None

    async def follow(self, annotation: str | None) -> None:
        is_left_over, self._is_first = self._is_first, False
        if annotation == self._followed:
            return
        await self.stop()
        self._followed, self.reply = annotation, None
        if annotation is None:
            return
        try:
            request = msgspec.json.decode(annotation, type=DrillRequest)
        except msgspec.DecodeError as error:
            self.reply = DrillReply("", f"not a drill request: {error}")
            return
        try:
            await self._start(request, is_left_over)
            self.reply = DrillReply(request.id)
        except (_RefusedError, ApiError) as error:
            self.reply = DrillReply(request.id, str(error))
        log.warning(
            "Drill %s on %s: %s", request.fault, request.replica, self.reply.refusal or "on"
        )

    async def stop(self) -> None:
        if running := self._running:
            self._running = None
            running.cancel()
            await asyncio.wait([running])

    async def _start(self, request: DrillRequest, is_left_over: bool) -> None:
        if not (request.fault.strikes_a_replica and request.namespace and request.replica):
            raise _RefusedError("an agent injects faults only into a named engine pod")
        path = ENGINE_PODS.path(request.namespace, request.replica)
        pod = await self._client.request("GET", path)
        if MODEL_LABEL not in pod["metadata"].get("labels", {}):
            raise _RefusedError(f"{request.replica} is not an engine pod")
        if pod["spec"].get("nodeName") != self._node:
            raise _RefusedError(f"{request.replica} is not on {self._node}")
        container = _engine_container_id(pod)
        pids = await asyncio.to_thread(lambda: list(_processes_in(container)))
        send = partial(_send, pids, container)
        try:
            send(signal.SIGCONT)  # The last agent may have died while they were stopped.
        except PermissionError:
            raise _RefusedError(f"the agent may not signal {request.replica}'s engine") from None
        if is_left_over:
            raise _RefusedError("the agent has restarted, which ends a drill")
        if not pids and request.fault not in (Fault.XID, Fault.ECC):
            raise _RefusedError(f"the agent sees no process of {request.replica}'s engine")
        fault = inject_fault(request.fault, request.limit_s, send, self.gpu, pod["metadata"]["uid"])
        self._running = asyncio.create_task(fault)


def _engine_container_id(pod: Object) -> str:
    for status in pod.get("status", {}).get("containerStatuses", ()):
        if status["name"] == ENGINE_CONTAINER:
            return str(status.get("containerID", "")).rpartition("/")[2]
    return ""


def _processes_in(container: str) -> Iterator[int]:
    for entry in _PROC.iterdir():
        if entry.name.isdecimal() and _is_in(container, int(entry.name)):
            yield int(entry.name)


def _is_in(container: str, pid: int) -> bool:
    """Every runtime names a container's cgroup after its id. Part of an id would match others."""
    if len(container) < _MIN_CONTAINER_ID_CHARACTERS:
        return False
    try:
        return container in (_PROC / str(pid) / "cgroup").read_text()
    except OSError:
        return False


def _send(pids: list[int], container: str, number: signal.Signals) -> None:
    for pid in pids:
        # A process may have ended, and its id have gone to a stranger.
        if _is_in(container, pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
