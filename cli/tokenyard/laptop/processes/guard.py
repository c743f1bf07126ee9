"""A process that cannot outlive this one.

No handler runs on SIGKILL, and engines have children of their own. So each engine joins the
process group of a guard: a shell that blocks on a pipe from us, and kills the whole group when
the kernel closes that pipe, however we ended. The separate group also keeps the terminal's
Ctrl-C from reaching an engine before its requests have drained.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from tokenyard_runtime.host.process import GROUP_GUARD, exit_reason

MAX_LOG_BYTES = 64 * 2**20
TAIL_BYTES = 64 * 2**10


class GuardedProcess:
    """One run of a command, with its children. Whoever starts it must `kill` it in the end."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        self._log = log
        self._guard = subprocess.Popen(
            GROUP_GUARD,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            with log.open("ab") as output:
                self._log_start = output.tell()
                self._child = subprocess.Popen(
                    command,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=self._guard.pid,
                )
        except BaseException:
            self._guard.communicate()
            raise
        self.pid = self._child.pid

    def exit_reason(self) -> str | None:
        """None while it runs."""
        return exit_reason(self._child)

    @property
    def has_succeeded(self) -> bool:
        return self._child.poll() == 0

    def terminate(self) -> None:
        self._child.terminate()

    def send_signal(self, number: signal.Signals) -> None:
        """To the whole group. The guard is never left stopped, since it must see us end."""
        if self._guard.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, number)
                os.kill(self._guard.pid, signal.SIGCONT)

    def kill(self) -> None:
        """Ends the whole group. Its id is ours until the guard is reaped, so it names no other."""
        # macOS answers "not permitted" for a group that holds only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._child.kill()
        self._guard.communicate()
        self._child.wait()

    def log_tail(self) -> str:
        """The end of what this run has written."""
        try:
            with self._log.open("rb") as log:
                log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - TAIL_BYTES))
                return log.read(TAIL_BYTES).decode(errors="replace")
        except OSError:
            return ""

    def trim_log(self) -> None:
        with contextlib.suppress(OSError):
            if self._log.stat().st_size > MAX_LOG_BYTES:
                os.truncate(self._log, 0)
                self._log_start = 0
