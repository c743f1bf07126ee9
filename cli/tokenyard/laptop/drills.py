"""`tokenyard up --drills`: injects what `tokenyard drill` asks for.

Each replica stands on a pretend node of its own. Its GPU is watched, and its findings are judged,
by the code that does so in a cluster.
"""

import asyncio
import contextlib
import signal
import tempfile
import time
from collections.abc import Coroutine
from pathlib import Path

import msgspec

from tokenyard.laptop.console import say, warn
from tokenyard.laptop.processes.guard import GuardedProcess
from tokenyard.laptop.supervisor import Supervisor
from tokenyard_core.wire.drills import DrillReply, DrillRequest, Fault
from tokenyard_lab.drills.laptop import RESTORED, Greeting, socket_path
from tokenyard_lab.drills.site import DrillError
from tokenyard_operator.controllers.gpu_health.decisions import (
    EnginePod,
    GPUNode,
    QuarantinePolicy,
    decide,
    explain,
)
from tokenyard_runtime.gpu.injection import DRILL, FakeGpu, inject_fault
from tokenyard_runtime.gpu.open_findings import OpenFindings, advance
from tokenyard_runtime.gpu.watcher import LOOK_EVERY_S, GpuWatcher

OPERATOR_AWAY_S = 10.0
_POLL_S = 0.1
_POOL = ("laptop",)

Injection = Coroutine[None, None, None]


class LocalDrills:
    """The server that `tokenyard drill` talks to. It lives as long as `tokenyard up --drills`."""

    def __init__(self, supervisor: Supervisor, metrics_url: str) -> None:
        self._supervisor = supervisor
        self._greeting = Greeting(metrics_url)
        self._one_at_a_time = asyncio.Lock()

    async def serve(self, port: int) -> None:
        """Until cancelled. Holding the port shows that a socket by its name is a dead one's."""
        async with asyncio.TaskGroup() as clients:

            def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
                clients.create_task(self._serve_client(reader, writer))

            try:
                path = socket_path(port)
                server = await asyncio.start_unix_server(admit, path)
            except (DrillError, OSError) as error:
                warn(f"note: drills cannot be run: {error}")
                return
            try:
                await asyncio.Future()
            finally:
                server.close()
                path.unlink(missing_ok=True)

    async def _serve_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            _send(writer, self._greeting)
            if not (line := await reader.readline()):
                return
            try:
                request = msgspec.json.decode(line, type=DrillRequest)
            except msgspec.DecodeError as error:
                _send(writer, DrillReply("", f"not a drill request: {error}"))
                return
            try:
                injection = self._injection(request, writer)
            except DrillError as error:
                _send(writer, DrillReply(request.id, str(error)))
                return
            say(f"Drill: {request.fault} {request.replica}".rstrip())
            _send(writer, DrillReply(request.id))
            async with self._one_at_a_time, asyncio.TaskGroup() as tasks:
                fault = tasks.create_task(injection)
                with contextlib.suppress(OSError):
                    await reader.read(1)
                fault.cancel()

    def _injection(self, request: DrillRequest, writer: asyncio.StreamWriter) -> Injection:
        if self._one_at_a_time.locked():
            raise DrillError("another drill is running")
        if request.fault is Fault.OPERATOR_LOSS:
            return self._pause_supervisor(min(OPERATOR_AWAY_S, request.limit_s), writer)
        if request.fault is Fault.REDIS_LOSS:
            if not self._supervisor.caches.processes:
                raise DrillError("no Redis runs here; give a Model a KVCache")
            return self._kill_redis(writer)
        replica = self._supervisor.replicas.get(request.replica)
        if replica is None or replica.process is None:
            raise DrillError(f"no replica {request.replica} runs; run the drill again")
        return self._afflict_replica(request, replica.process, writer)

    async def _pause_supervisor(self, pause_s: float, writer: asyncio.StreamWriter) -> None:
        async with self._supervisor.plan_lock:
            await asyncio.sleep(pause_s)
        _write(writer, RESTORED)

    async def _kill_redis(self, writer: asyncio.StreamWriter) -> None:
        caches = self._supervisor.caches
        lost = caches.processes
        for process in lost:
            process.send_signal(signal.SIGKILL)
        while set(lost) & set(caches.processes) or not await caches.are_listening():  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        _write(writer, RESTORED)

    async def _afflict_replica(
        self, request: DrillRequest, process: GuardedProcess, writer: asyncio.StreamWriter
    ) -> None:
        _write(writer, RESTORED)  # The gateway shows all that there is to see.
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as repair:
            repair.callback(self._supervisor.gpu_faults.pop, request.replica, None)
            gpu = FakeGpu(Path(folder))
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(self._watch(gpu, request.replica))
                await inject_fault(
                    request.fault, request.limit_s, process.send_signal, gpu, request.replica
                )
                watching.cancel()

    async def _watch(self, gpu: FakeGpu, name: str) -> None:
        watcher = GpuWatcher({DRILL: gpu.follower}, {DRILL: gpu.gauges}, [gpu.checkpoint])
        ledger, supervisor = OpenFindings(), self._supervisor
        with contextlib.closing(watcher):
            while name in supervisor.replicas:
                now = time.time()
                ledger = advance(ledger, watcher.look(now), now)
                watcher.settle()
                async with supervisor.plan_lock:
                    self._respond(name, ledger, now)
                await asyncio.sleep(LOOK_EVERY_S)

    def _respond(self, name: str, ledger: OpenFindings, now: float) -> None:
        replicas = self._supervisor.replicas
        if ledger.findings:
            self._supervisor.gpu_faults[name] = ledger.findings
        nodes = [
            GPUNode(name=each, pools=_POOL, findings=ledger.findings if each == name else ())
            for each in replicas
        ]
        pods = {
            each.name: [
                EnginePod(
                    uid=each.name,
                    name=each.name,
                    model=each.template.model,
                    created_at=each.created_at,
                    ready_at=each.ready_at,
                )
            ]
            for each in replicas.values()
        }
        for decision in decide(nodes, pods, QuarantinePolicy(), now):
            for finding, response in decision.new_responses():
                warn(explain(decision.node.name, finding, response))
            for pod in decision.replace:
                self._supervisor.replace(pod.name)


def _send(writer: asyncio.StreamWriter, message: msgspec.Struct) -> None:
    _write(writer, msgspec.json.encode(message) + b"\n")


def _write(writer: asyncio.StreamWriter, line: bytes) -> None:
    if not writer.is_closing():
        writer.write(line)
