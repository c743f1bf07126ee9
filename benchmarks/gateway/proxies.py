"""Starting each proxy on a core of its own, with authentication and metrics on."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks.gateway.instant_engine import MODEL
from benchmarks.gateway.load import API_KEY
from benchmarks.peers import peer_programs, sglang_router_command
from tokenyard_core.api_keys import key_hash
from tokenyard_core.specs import API_VERSION
from tools.processes import Process, free_port

NAMES = ("tokenyard", "tenants", "tenants-redis", "sglang-router", "litellm")
TENANT_KEYS = [f"sk-tenant-{number}" for number in range(1000)]
*_OTHER_CORES, _PROXY_CORE = sorted(os.sched_getaffinity(0))


class Proxy(Process):
    def __init__(self, command: list[object], port: int, log: Path, env: dict[str, str]) -> None:
        super().__init__(["taskset", "--cpu-list", _PROXY_CORE, *command], log, env=env)
        self.port = port
        self.keys = [API_KEY]

    def start(self) -> None:
        super().start()
        self.wait_until(self._answers, "a first answer", timeout_s=180, ignore=httpx.HTTPError)

    def cpu_s(self) -> float:
        """Of every thread and child, in user and kernel mode."""
        return sum(sum(process.cpu_times()[:2]) for process in self._tree())

    def peak_memory_mb(self) -> float:
        pages = (Path(f"/proc/{process.pid}/status").read_text() for process in self._tree())
        return sum(int(page.split("VmHWM:")[1].split()[0]) for page in pages) * 1024 / 1e6

    def _tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.child.pid)
        return [root, *root.children(recursive=True)]

    def _answers(self) -> bool:
        return httpx.post(
            f"http://127.0.0.1:{self.port}/v1/chat/completions",
            json={"model": MODEL, "messages": [{"role": "user", "content": "Hi"}]},
            headers={"authorization": f"Bearer {API_KEY}"},
            trust_env=False,
        ).is_success


def tokenyard(
    folder: Path, *source: str, env: dict[str, str] | None = None, python: str = sys.executable
) -> Proxy:
    port = free_port()
    command = [python, "-P", "-m", "tokenyard", "gateway", "--port", port, *source]
    command += ["--slo-ttft=2s", "--slo-tpot=500ms"]
    return Proxy(
        command,
        port,
        folder / f"tokenyard-{port}.log",
        {"TOKENYARD_API_KEY": API_KEY, "XDG_STATE_HOME": str(folder), **(env or {})},
    )


def with_tenants(folder: Path, *flags: str, python: str = sys.executable) -> Proxy:
    """Each request is from one of them, and is held to all three limits."""
    limits = {"requestsPerMinute": 100_000, "tokensPerMinute": 10**9, "concurrency": 1000}
    tenants = [
        {
            "apiVersion": API_VERSION,
            "kind": "Tenant",
            "metadata": {"name": f"tenant-{number}"},
            "spec": {"keyHashes": [key_hash(key)], "models": [MODEL], "limits": limits},
        }
        for number, key in enumerate(TENANT_KEYS)
    ]
    folder = Path(tempfile.mkdtemp(dir=folder))
    (folder / "tenants.json").write_text(json.dumps(tenants))
    running = tokenyard(
        folder, f"--file={folder}/tenants.json", f"--state-dir={folder}", *flags, python=python
    )
    running.keys = TENANT_KEYS
    return running


def proxy(name: str, folder: Path, engine_ports: list[int], redis_url: str = "") -> Proxy:
    """`tokenyard@FOLDER` and `tenants@FOLDER` run another checkout, from its own `.venv`."""
    name, _, checkout = name.partition("@")
    python = f"{checkout}/.venv/bin/python" if checkout else sys.executable
    port, urls = free_port(), [f"http://127.0.0.1:{each}" for each in engine_ports]
    if name == "tokenyard":
        return tokenyard(folder, *(f"--backend={url}" for url in urls), python=python)
    if name.startswith("tenants"):
        sharing = [f"--redis={redis_url}"] if name == "tenants-redis" else []
        return with_tenants(folder, *sharing, *(f"--backend={url}" for url in urls), python=python)
    if name == "sglang-router":
        command = [*sglang_router_command(port, urls), "--api-key", API_KEY]
        return Proxy(command, port, folder / "sglang-router.log", {})
    if name != "litellm":
        sys.exit(f"There is no proxy '{name}'. Choose from {', '.join(NAMES)}.")
    targets = [{"model": f"openai/{MODEL}", "api_base": f"{u}/v1", "api_key": "-"} for u in urls]
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": each} for each in targets],
        "general_settings": {"master_key": API_KEY},
        # By default it cuts a stream of 100 equal chunks, which all of these are.
        "litellm_settings": {"telemetry": False, "REPEATED_STREAMING_CHUNK_LIMIT": 100_000},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    command = [peer_programs() / "litellm", "--config", folder / "litellm.yaml"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOG": "ERROR", "DO_NOT_TRACK": "1"}
    return Proxy(command, port, folder / "litellm.log", env)


@contextlib.contextmanager
def instant_engines(
    folder: Path, count: int, token_interval_s: float, kind: str = "vllm"
) -> Iterator[list[int]]:
    """Also moves this process, and so the engines, off the proxy's core."""
    os.sched_setaffinity(0, _OTHER_CORES or [_PROXY_CORE])
    ports = [free_port() for _ in range(count)]
    command = [sys.executable, "-m", "benchmarks.gateway.instant_engine", kind]
    with Process([*command, token_interval_s, *ports], folder / "engines.log") as engines:
        engines.wait_until(
            lambda: httpx.get(f"http://127.0.0.1:{ports[-1]}/health", trust_env=False),
            "the engines to listen",
            ignore=httpx.HTTPError,
        )
        yield ports
