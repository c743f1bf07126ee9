"""The faults of a drill, the same on a node and on a laptop.

A GPU fault is written as the driver or DCGM would write it, into files of the drill's own, which
the watcher reads as it does the real ones. The machine's kernel log is never written to.
"""

import asyncio
import contextlib
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenyard_core.wire.drills import Fault
from tokenyard_runtime.gpu.allocations import CHECKPOINT_NAME, checkpoint_of
from tokenyard_runtime.gpu.dcgm import read_dcgm
from tokenyard_runtime.gpu.log_tail import FileFollower
from tokenyard_runtime.gpu.signals import Reading

DRILL = "drill"
"""The source of every finding that a drill caused."""
_SLICE_S = 0.05
_PCI_ADDRESS = "ffff:ff:1f"

SendSignal = Callable[[signal.Signals], None]
"""To all of one engine's processes."""


class FakeGpu:
    """A kernel log, a DCGM page and a kubelet checkpoint, in a folder."""

    def __init__(self, folder: Path) -> None:
        self._log = folder / "kernel.log"
        self._page = folder / "dcgm.prom"
        self.checkpoint = folder / CHECKPOINT_NAME
        self._log.write_text("")
        self.follower = FileFollower(self._log, cursor="file:")
        self.is_broken = False

    def gauges(self) -> Reading | None:
        return read_dcgm(str(self._page)) if self._page.exists() else None

    @contextlib.contextmanager
    def broken(self, fault: Fault, holder: str) -> Iterator[None]:
        gpu = f"GPU-{uuid.uuid4()}"
        self.checkpoint.write_bytes(checkpoint_of(gpu, holder))
        if fault is Fault.ECC:
            self._page.write_text(f'DCGM_FI_DEV_ECC_DBE_VOL_TOTAL{{gpu="0",UUID="{gpu}"}} 1\n')
        else:
            # 119 condemns one GPU, where 79 would also move the node's other engines.
            prefix = f"[{time.monotonic():12.6f}] NVRM:"
            with self._log.open("a") as log:
                log.write(f"{prefix} GPU at PCI:{_PCI_ADDRESS}: {gpu}\n")
                log.write(f"{prefix} Xid (PCI:{_PCI_ADDRESS}): 119, Timeout waiting for GSP\n")
        self.is_broken = True
        try:
            yield
        finally:
            self.is_broken = False
            self._page.unlink(missing_ok=True)
            self.checkpoint.unlink(missing_ok=True)


async def inject_fault(
    fault: Fault, limit_s: float, send: SendSignal, gpu: FakeGpu, holder: str
) -> None:
    """Until cancelled, or for `limit_s`. Whatever it stopped, it lets run again."""
    if fault is Fault.ENGINE_CRASH:
        send(signal.SIGKILL)
    elif fault in (Fault.XID, Fault.ECC):
        with gpu.broken(fault, holder):
            await asyncio.sleep(limit_s)
    else:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limit_s):
                    await (_hang(send) if fault is Fault.HANG else _run_at_half_speed(send))
        finally:
            send(signal.SIGCONT)


async def _hang(send: SendSignal) -> None:
    send(signal.SIGSTOP)
    await asyncio.Future()


async def _run_at_half_speed(send: SendSignal) -> None:
    while True:
        for number in (signal.SIGSTOP, signal.SIGCONT):
            send(number)
            await asyncio.sleep(_SLICE_S)
