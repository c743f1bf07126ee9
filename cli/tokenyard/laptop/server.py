"""Runs the gateway, the engines and the manifest watch together, until a signal."""

import asyncio
import contextlib
import os
import secrets
import signal
from dataclasses import replace
from pathlib import Path

from tokenyard.admin_ports import KEY_VARIABLE, announced
from tokenyard.dashboard.address import DashboardAddress, remember
from tokenyard.laptop.console import request_to_paste, say, warn
from tokenyard.laptop.desired_state import EMPTY, DesiredState, desired_state
from tokenyard.laptop.manifest_watch import ManifestWatch
from tokenyard.laptop.sizing import KnownFacts
from tokenyard.laptop.supervisor import Supervisor
from tokenyard_core.manifests import ManifestError
from tokenyard_core.specs import Model
from tokenyard_core.wire.demand.polling import DemandFeed
from tokenyard_gateway.server import serve
from tokenyard_gateway.settings import Settings

DEMO = Path(__file__).parent / "demos" / "fleet.yaml"
DEMO_FOR_DRILLS = DEMO.with_name("drills.yaml")

_SIMULATED = " (SIMULATED: made-up text, modelled timing)"


async def serve_locally(
    files: ManifestWatch,
    facts: KnownFacts,
    first: DesiredState,
    settings: Settings,
    logs: Path,
    *,
    drills: bool = False,
) -> None:
    url, demand_key = "", secrets.token_hex(32)
    engines: list[asyncio.Task[None]] = []

    def on_serving(model: Model) -> None:
        label = _SIMULATED if model.engine.is_simulated else ""
        needs_key = bool(settings.api_keys or supervisor.desired.tenants)
        request = request_to_paste(url, model.served_name, needs_key=needs_key)
        say(f"\nServing {model.served_name}{label}. Try:\n\n{request}\n")

    # Engines start only now, so that a busy port costs nothing.
    def on_listening(port: int, admin_port: int) -> None:
        nonlocal url
        url = f"http://{settings.host}:{port}"
        admin_url, admin_key = f"http://{settings.host}:{admin_port}", settings.admin_key or ""
        metrics_url = f"{admin_url}/metrics"
        cleanup.enter_context(announced(admin_url, admin_key))
        # A key of the user's own is neither printed nor kept. The page then asks for it.
        is_theirs = admin_key == os.environ.get(KEY_VARIABLE, "").strip()
        if settings.port:
            remember(port, DashboardAddress(admin_port, "" if is_theirs else admin_key))
        say(f"Endpoint: {url}/v1")
        say(f"Dashboard: {admin_url}/" + ("" if is_theirs else f"#key={admin_key}"))
        say(f"Metrics: {metrics_url}")
        say(f"Logs: {logs}")
        feed = DemandFeed(admin_url, demand_key)
        engines.append(tasks.create_task(supervisor.supervise(feed)))
        if drills:
            from tokenyard.laptop.drills import LocalDrills

            say(f"Drills: tokenyard drill all --url {url}")
            engines.append(tasks.create_task(LocalDrills(supervisor, metrics_url).serve(port)))

    supervisor = Supervisor(first, logs, on_serving)
    _show_notes(supervisor.desired)
    stop = _stop_on_signals()
    async with contextlib.AsyncExitStack() as cleanup, asyncio.TaskGroup() as tasks:
        watching = tasks.create_task(_apply_edits(files, facts, supervisor, stop))
        await serve(supervisor, replace(settings, demand_key=demand_key), stop, on_listening)
        for task in (watching, *engines):
            task.cancel()


async def _apply_edits(
    files: ManifestWatch, facts: KnownFacts, supervisor: Supervisor, stop: asyncio.Event
) -> None:
    async for edit in files.edits():
        if stop.is_set():
            return
        # Keys wait neither for a source to be read, nor for the rest of the edit to be right.
        supervisor.apply(before := replace(supervisor.desired, tenants=files.tenants))
        try:
            if isinstance(edit, ManifestError):
                raise edit
            supervisor.apply(desired_state(edit, await asyncio.to_thread(facts.of, edit), before))
        except ManifestError as error:
            warn(f"{error}\nThe edit is ignored, and nothing that runs has changed.")
            continue
        say("Applying the edit.")
        _show_notes(supervisor.desired, before)


def _show_notes(desired: DesiredState, before: DesiredState = EMPTY) -> None:
    shown = {(note.field, note.message) for note in before.notes}
    for note in desired.notes:
        if (note.field, note.message) not in shown:
            warn(f"note: {note}")
    if all(model.spec.replicas == 0 for model in desired.served.values()):
        warn("note: no Model has a replica, so nothing is served until you edit the files")


def _stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()

    def on_signal() -> None:
        if not stop.is_set():
            say("Stopping once open requests end. Press Ctrl-C again to stop at once.")
        stop.set()
        # The default ends this process on the spot, and the guards then end the engines.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # `nohup` asks that a hang-up be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
    return stop
