"""Runs the drills on simulated engines, and holds them to their targets.

python -m benchmarks.drills laptop [FAULT...]
python -m tools.isolation .venv/bin/python -m benchmarks.drills cluster [FAULT...]
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from tests.support.installation import (
    cluster_with_images,
    describe,
    gateway_client,
    install_chart,
    model,
)
from tests.support.release import manifest
from tokenyard_core.specs.kv_cache import DEFAULT_IMAGE
from tokenyard_core.wire.drills import Fault
from tools.processes import Process, free_port
from tools.programs import find_program

TOKENYARD = [sys.executable, "-m", "tokenyard"]
DETECT_WITHIN_S = {"engine-crash": 5, "hang": 5, "xid": 5, "ecc": 5, "slow-gpu": 60}
SIMULATED = {"engine": {"name": "simulated"}, "replicas": 2, "slo": {"ttft": "2s", "tpot": "50ms"}}

Site = tuple[list[str], dict[str, str]]
"""The drill's options and environment."""


@contextlib.contextmanager
def laptop(folder: Path) -> Iterator[Site]:
    """A simulated engine takes no KVCache, so this Redis serves nobody: see `cluster`."""
    port, file = free_port(), folder / "fleet.yaml"
    fleet = [
        manifest("KVCache", "shared", {}),
        model("chat", source="hf://meta-llama/Llama-3.1-8B-Instruct", **SIMULATED),
    ]
    file.write_text(yaml.safe_dump_all(fleet))
    path = f"{Path(find_program('redis-server')).parent}{os.pathsep}{os.environ['PATH']}"
    command = [*TOKENYARD, "up", "--drills", f"--port={port}", "-f", str(file)]
    env = {"PATH": path, "XDG_STATE_HOME": str(folder)}
    with Process(command, folder / "up.log", env=env) as up:
        up.wait_until(lambda: "chat-2: ready" in up.output(), "two replicas")
        yield [f"--url=http://127.0.0.1:{port}"], {}
        print(up.output(), file=sys.stderr)
        up.stop()


@contextlib.contextmanager
def cluster(folder: Path) -> Iterator[Site]:
    """Two real nodes, two gateways that share a Redis, and two operators."""
    with cluster_with_images(folder) as nodes:
        try:
            nodes.apply(*_redis())
            install_chart(
                nodes,
                "redis.url=redis://redis.default.svc.cluster.local",
                # These nodes have no GPU, and no kernel of their own.
                "drills.enabled=true,agent.nvml=false,agent.kernelLog=",
            )
            nodes.apply(model("chat", **SIMULATED))
            nodes.kubectl("wait", "--for=condition=Ready", "model/chat", "--timeout=5m")
            nodes.kubectl("rollout", "status", "deployment/redis", "--timeout=1m")
            client = gateway_client(nodes)
            (redis,) = nodes.items("pods", selector="app=redis")
            options = [
                f"--url={client.base_url}",
                f"--redis-pod=default/{redis['metadata']['name']}",
            ]
            env = {"KUBECONFIG": str(nodes.kubeconfig), "TOKENYARD_API_KEY": client.api_key}
            yield ["--kubernetes", *options], env
        finally:
            print(*describe(nodes), sep="\n", file=sys.stderr)


def _redis() -> list[dict]:
    labels, command = {"app": "redis"}, ["redis-server", "--protected-mode", "no", "--save", ""]
    container = {"name": "redis", "image": DEFAULT_IMAGE, "command": command}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
    deployment = {"selector": {"matchLabels": labels}, "template": template}
    service = {"selector": labels, "ports": [{"port": 6379}]}
    named = {"metadata": {"name": "redis"}}
    return [
        {"apiVersion": "apps/v1", "kind": "Deployment", **named, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", **named, "spec": service},
    ]


def misses(result: dict) -> Iterator[str]:
    fault, limit_s = result["fault"], DETECT_WITHIN_S.get(result["fault"])
    if result["skipped"] or not result["passed"]:
        yield f"{fault}: skipped, lost requests or did not recover"
    if limit_s and (result["detect_s"] is None or result["detect_s"] > limit_s):
        yield f"{fault}: not detected within {limit_s} s"


def main() -> None:
    sites = {"laptop": laptop, "cluster": cluster}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", choices=sites)
    parser.add_argument("faults", nargs="*", default=list(Fault))
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the fleet is stopped.
    missed = []
    with tempfile.TemporaryDirectory() as folder, sites[arguments.site](Path(folder)) as site:
        options, env = site
        for fault in arguments.faults:
            command = [*TOKENYARD, "drill", fault, "--json", "--timeout=3m", *options]
            run = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, text=True)
            if run.returncode not in (0, 1):
                missed.append(f"{fault}: did not run")
            for result in json.loads(run.stdout or "[]"):
                print(json.dumps(result), flush=True)
                missed += misses(result)
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
