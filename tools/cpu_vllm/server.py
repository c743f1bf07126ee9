"""Servers of the small model on real vLLM, sized so that two run on two cores."""

from collections.abc import Mapping
from pathlib import Path

import httpx

from tools.cpu_vllm.build import vllm_environment
from tools.isolation import require_isolation
from tools.processes import Process, free_port
from tools.small_model import REPOSITORY, hub_cache

CPU_ARGUMENTS = [
    "--dtype=float32",
    "--enforce-eager",
    "--max-num-seqs=16",
    "--max-num-batched-tokens=512",
    f"--kv-cache-memory-bytes={256 * 2**20}",
    "--gpu-memory-utilization=0.1",
]


def cpu_variables() -> dict[str, str]:
    """Return the environment in which vLLM takes one thread and makes no outside call."""
    return {
        "HF_HUB_CACHE": str(hub_cache()),
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
        # The worker then runs in the engine's process, as on one GPU, and PyTorch loads once less.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }


class VllmServer(Process):
    """`vllm serve` on loopback. Later `arguments` win, so they can replace any default here.

    Starting returns at once, so that several servers load side by side: call `wait_ready` next.
    After `kill` or `stop`, `start` brings the server back on the same port.
    """

    def __init__(
        self,
        folder: Path,
        *arguments: str,
        model_name: str = "smol",
        source: str = REPOSITORY,
        env: Mapping[str, str] | None = None,
    ) -> None:
        require_isolation()
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.model_name = model_name
        command = [
            vllm_environment() / "bin/vllm",
            "serve",
            source,
            f"--served-model-name={model_name}",
            "--host=127.0.0.1",
            f"--port={port}",
            "--max-model-len=2048",
            "--enable-prompt-tokens-details",
            *CPU_ARGUMENTS,
            *arguments,
        ]
        variables = {"HOME": str(folder), **cpu_variables(), **(env or {})}
        super().__init__(command, folder / f"vllm-{port}.log", env=variables, cwd=folder)

    def wait_ready(self) -> None:
        self.wait_until(
            lambda: httpx.get(f"{self.url}/health", trust_env=False).is_success,
            "vLLM to load",
            timeout_s=600,
            ignore=httpx.TransportError,
        )
