"""Streams from two simulated replicas, through everything that happens in an upgrade."""

import contextlib
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from tests.support.installation import RELEASE_NAMESPACE, gateway_client, model, wait_until_served
from tools.cluster.images import CHECKOUT
from tools.waiting import wait_until

NEXT_TAG = "next"
_CLIENTS, _TOKENS, _OUTAGE_S = 8, 100, 60


def run(cluster) -> None:
    def apply(*args, **spec):
        engine = {"name": "simulated", "args": ["--speed=0.25", *args]}
        cluster.apply(model("sim", replicas=2, engine=engine, adapters={}, **spec))
        wait_until_served(cluster, "sim", timeout_s=240)
        wait_until(lambda: len(cluster.items("pods")) == 2, "old pods to end", timeout_s=240)

    def engines():
        return {
            pod["metadata"]["uid"]: [
                (each["image"], each["restartCount"])
                for kind in ("initContainerStatuses", "containerStatuses")
                for each in pod["status"][kind]
            ]
            for pod in cluster.items("pods")
        }

    def system_pods():
        """Not Redis's, which a new tag leaves running."""
        selector = "app.kubernetes.io/component in (gateway,operator)"
        pods = cluster.items("pods", namespace=RELEASE_NAMESPACE, selector=selector)
        return {it["metadata"]["uid"] for it in pods}

    apply()
    first, old_system = engines(), system_pods()
    with _streams(cluster, "helm upgrade"):
        cluster.helm(
            *("upgrade", "tokenyard", CHECKOUT / "charts/tokenyard", "--reset-then-reuse-values"),
            *(f"--namespace={RELEASE_NAMESPACE}", f"--set=image.tag={NEXT_TAG}", "--wait"),
        )
        wait_until(lambda: not old_system & system_pods(), "the old release to end", timeout_s=400)
        # The new operator has made a pass once it has answered an edit that restarts nothing.
        apply(slo={"ttft": "30s"})
    assert engines() == first, "the upgrade restarted an engine or a sidecar"

    with _streams(cluster, "Model roll-out"):
        apply("--seed=1")
    second = engines()
    assert not first.keys() & second.keys()
    assert all(
        f":{NEXT_TAG}" in it["spec"]["containers"][0]["image"] for it in cluster.items("pods")
    )

    with _streams(cluster, f"API server down for {_OUTAGE_S} s"):
        with cluster.api_server_down():
            time.sleep(_OUTAGE_S)
        apply("--seed=1", slo={"ttft": "20s"})
    assert engines() == second


@contextlib.contextmanager
def _streams(cluster, what):
    enough, started = threading.Event(), time.monotonic()

    def keep_asking(client):
        outcomes = Counter()
        while not enough.is_set():
            try:
                chunks = client.completions.create(
                    model="sim",
                    prompt=f"Request {outcomes.total()}",
                    max_tokens=_TOKENS,
                    stream=True,
                    stream_options={"include_usage": True},
                    extra_body={"ignore_eos": True},
                )
                usage = list(chunks)[-1].usage
                outcomes["whole" if usage and usage.completion_tokens == _TOKENS else "cut"] += 1
            except (openai.APIError, httpx.HTTPError) as error:
                outcomes[repr(error.__cause__ or error)] += 1
        return outcomes

    with gateway_client(cluster) as client, ThreadPoolExecutor(_CLIENTS) as threads:
        users = [threads.submit(keep_asking, client) for _ in range(_CLIENTS)]
        try:
            yield
        finally:
            enough.set()
        outcomes = sum((user.result() for user in users), Counter())
    whole = outcomes.pop("whole", 0)
    took_s = time.monotonic() - started
    print(f"{what}: {took_s:.0f} s, {whole} whole streams, {outcomes.total()} lost", flush=True)
    assert whole
    assert not outcomes, outcomes
