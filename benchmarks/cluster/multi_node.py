"""Real vLLM, pipeline-parallel over two nodes, against one server of the same model."""

import functools
import tempfile
import time
from pathlib import Path

import openai

from tests.support.installation import cpu_vllm_model, gateway_client, wait_until_served
from tokenyard_core.kube.resources import MEMBER_LABEL
from tokenyard_operator.cluster.kinds import GROUP_LABEL
from tools.cpu_vllm.server import VllmServer
from tools.waiting import wait_until

_PROMPTS = ["The capital of France is", "def fibonacci(n):", "Rivers run to the sea because"]
_TOKENS, _LONG_TOKENS = 24, 100


def on_ray(cluster) -> None:
    _start(cluster, "ray")
    (worker,) = cluster.items("pods", selector=f"{MEMBER_LABEL}=1")
    old_group = f"{GROUP_LABEL}={worker['metadata']['labels'][GROUP_LABEL]}"
    with gateway_client(cluster) as client:
        stream = client.completions.create(
            model="smol",
            prompt="Once upon a time",
            max_tokens=_LONG_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        next(stream)
        started = time.monotonic()
        cluster.kubectl("delete", "pod", worker["metadata"]["name"], "--wait=false")
        assert list(stream)[-1].usage.completion_tokens == _LONG_TOKENS
    wait_until(
        lambda: not cluster.items("pods", selector=old_group), "the group to go", timeout_s=200
    )
    gone_s = time.monotonic() - started
    _check_answers(cluster)
    assert "GroupReplaced" in cluster.kubectl("events", "--for=model/smol")
    back_s = time.monotonic() - started
    print(f"worker deleted: its stream finished, the group ended after {gone_s:.0f} s,")
    print(f"and a new group had given the same answers after {back_s:.0f} s", flush=True)


def native(cluster) -> None:
    _start(cluster, "native")


def _start(cluster, backend):
    _single_server_answers()
    started = time.monotonic()
    parallelism = {"pipeline": 2, "nodes": 2, "backend": backend}
    cluster.apply(cpu_vllm_model("smol", replicas=1, parallelism=parallelism))
    _check_answers(cluster)
    took_s = time.monotonic() - started
    print(f"{len(_PROMPTS)} greedy answers equal one server's, after {took_s:.0f} s", flush=True)


def _check_answers(cluster):
    wait_until_served(cluster, "smol")
    members = cluster.items("pods", selector=GROUP_LABEL)
    assert sorted(pod["spec"]["nodeName"] for pod in members) == ["node-1", "node-2"]
    with gateway_client(cluster) as client:
        assert _answers(client) == _single_server_answers()


@functools.cache
def _single_server_answers():
    with tempfile.TemporaryDirectory() as folder, VllmServer(Path(folder)) as server:
        server.wait_ready()
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", http_client=direct) as client:
            return _answers(client)


def _answers(client):
    ask = functools.partial(
        client.completions.create, model="smol", max_tokens=_TOKENS, temperature=0
    )
    return [ask(prompt=prompt).choices[0].text for prompt in _PROMPTS]
