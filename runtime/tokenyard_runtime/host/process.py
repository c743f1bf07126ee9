"""One run of an endpoint's command, apart from its neighbours.

With `Endpoint.user` it has a user and a home of its own. The kernel then keeps it from other
engines' environments, memory and files, and from the supervisor's.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenyard_core.wire.host import KEY_VARIABLE, SLEEP_KEY_VARIABLE, Endpoint

GROUP_GUARD = ("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0")
"""Leads a process group, and kills all of it when its input closes, however its parent ended."""
_POLL_S = 0.05
_REAP_LIMIT_S = 10.0
_TAIL_LINES, _LINE_BYTES = 200, 2**16


class StartError(Exception):
    """The message is for the Model's status."""


class Process:
    """A command with its children. Whoever starts it must `kill` it in the end."""

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str], user: int | None = None
    ) -> None:
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._guard = subprocess.Popen(
            GROUP_GUARD, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env={}, process_group=0
        )
        try:
            self._child = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._guard.pid,
                user=user,
                group=user,
                # The others may be what opens the GPUs' device files, or a volume.
                extra_groups=None if user is None else [it for it in os.getgroups() if it],
                umask=-1 if user is None else 0o077,
                cwd=None if user is None else env["HOME"],
            )
        except (OSError, ValueError) as error:
            self._guard.communicate()
            raise StartError(f"cannot run {command[0]}: {error}") from None
        self._copier = threading.Thread(target=self._copy_output, args=(name,), daemon=True)
        self._copier.start()

    def exit_reason(self) -> str | None:
        """None while it runs."""
        return exit_reason(self._child)

    @property
    def has_succeeded(self) -> bool:
        return self._child.poll() == 0

    async def wait(self) -> str:
        while (reason := self.exit_reason()) is None:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        return reason

    def terminate(self) -> None:
        self._child.terminate()

    async def kill(self) -> None:
        """Returns once its children have gone too, since they are what holds GPU memory."""
        group = self._guard.pid
        # macOS answers "not permitted" for a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
        self._child.kill()
        await self.wait()
        self._guard.communicate()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REAP_LIMIT_S):
                # In a container its orphans are ours to reap. Elsewhere they hold its output.
                while _reap(group) or self._copier.is_alive():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)

    def _copy_output(self, name: str) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            while line := output.readline(_LINE_BYTES):
                text = line.decode(errors="replace").rstrip("\n")
                self.tail.append(text)
                with contextlib.suppress(OSError):
                    os.write(sys.stdout.fileno(), f"[{name}] {text}\n".encode())


def exit_reason(child: subprocess.Popen[bytes]) -> str | None:
    status = child.poll()
    if status is None:
        return None
    return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"


def _reap(group: int) -> bool:
    """Whether a child of ours is left in the group."""
    try:
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def inherited(endpoint: Endpoint) -> dict[str, str]:
    """The environment that the endpoint's Model asks for."""
    variables = {**os.environ, **endpoint.environment}
    for name, file in endpoint.environment_files.items():
        try:
            variables[name] = os.fsdecode(Path(file).read_bytes())
        except OSError as error:
            if name not in endpoint.optional_variables:
                raise StartError(f"{name} has no value: {file}: {error.strerror}") from None
    return variables


def start_engine(endpoint: Endpoint, home: Path, sleep_key: str) -> Process:
    variables = inherited(endpoint)
    variables[endpoint.key_variable] = os.environ[KEY_VARIABLE]
    variables[SLEEP_KEY_VARIABLE] = sleep_key
    # It opens vLLM's own sleep routes, and may come from an image, `envFrom` or a shell.
    variables.pop("VLLM_SERVER_DEV_MODE", None)
    if endpoint.user is not None:
        try:
            home.mkdir(mode=0o700, exist_ok=True)
            os.chown(home, endpoint.user, endpoint.user)
        except OSError as error:
            raise StartError(f"cannot give it a home in {home}: {error.strerror}") from None
        # The image has no such account, and PyTorch needs its name.
        variables |= {"HOME": str(home), "TMPDIR": str(home), "USER": f"engine-{endpoint.user}"}
    return Process(endpoint.name, endpoint.command, variables, endpoint.user)
