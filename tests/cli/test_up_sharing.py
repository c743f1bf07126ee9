"""Models that share a GPU under `tokenyard up`, with simulated engines."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.gateways import sum_of
from tests.support.laptop import Up
from tools.processes import Process
from tools.waiting import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/gpu-sharing.yaml"
MODELS = "support", "search", "summaries"
HOST = "quiet-l40s-shared-0"
# Each fits the GPU only alone.
ARGS = ["--speed=10", "--gpu-memory-utilization=0.8"]
# Moves take minutes, so the waits are shortened. What is decided, and by whom, stays the same.
IMPATIENT_UP = """
from tokenyard_autoscaler.sharing import groups, homes
homes.BUSY_FOR_S, homes.QUIET_FOR_S, groups.REVIEW_EVERY_S = 3.0, 3.0, 1.0
groups._RELIEF_SETTLE_S = 3600.0  # Or on a slow machine they would be given a second host.
from tokenyard.main import app
app()
"""


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    pool, *models = yaml.safe_load_all(EXAMPLE.read_text())
    for each in models:
        each["spec"]["engine"]["args"] = ARGS
        each["spec"]["scaling"] = {"maxReplicas": 1}
    (folder / "all.yaml").write_text(yaml.safe_dump_all([pool, *models]))
    command = [sys.executable, "-c", IMPATIENT_UP, "up", "--port=0", "-f", folder / "all.yaml"]
    with Process(command, folder / "up.log", env={"HOME": folder, "TMPDIR": folder}) as process:
        up = Up(process)
        for name in MODELS:
            up.says(f"Serving {name}")
        yield up
        print(process.output()[-4000:])


def metric(up, name, **labels):
    url, key = up.says(r"Dashboard: (\S+)/#key=(\S+)").groups()
    page = httpx.get(f"{url}/metrics", headers={"x-api-key": key}, trust_env=False).text
    return sum_of(page, name, **labels)


def ask(up, model, prompt=None, tokens=20):
    body = {"model": model, "prompt": prompt or model, "max_tokens": tokens, "ignore_eos": True}
    return up.client.post("/completions", json=body).raise_for_status()


def answer(up, model):
    reply = ask(up, model)
    assert reply.headers["x-tokenyard-backend"].startswith(f"{HOST}/{model}-")
    assert reply.json()["model"] == model
    return reply.json()["choices"][0]["text"]


def test_three_models_on_one_gpu_each_answer_through_sleeps_and_wakes(up):
    wakes = metric(up, "shared_engine_wakes_total")
    first, second = ([answer(up, name) for name in MODELS] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3
    assert metric(up, "shared_engine_wakes_total") >= wakes + 5
    assert metric(up, "shared_engine_awake") == 1
    assert metric(up, "shared_engine_cost_per_hour", host=HOST) == pytest.approx(1.0)


def test_models_that_are_called_without_pause_take_turns_and_lose_nothing(up):
    answered, enough = dict.fromkeys(MODELS, 0), threading.Event()

    def keep_asking(model):
        while not enough.is_set():
            assert ask(up, model, tokens=30).json()["usage"]["completion_tokens"] == 30
            answered[model] += 1

    wakes, began = metric(up, "shared_engine_wakes_total"), time.monotonic()
    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_asking, name) for name in MODELS]
        try:
            wait_until(lambda: min(answered.values()) >= 15, "every Model to have turns")
        finally:
            enough.set()
        for each in callers:
            each.result()
    wakes = metric(up, "shared_engine_wakes_total") - wakes
    assert wakes <= 2 + time.monotonic() - began  # No turn is shorter than a second.
    assert metric(up, "retries_total") == metric(up, "ejections_total") == 0


def test_a_killed_engine_leaves_its_neighbours_serving_and_comes_back(up):
    def engines():
        found = (it for it in up.descendants() if "engine" in it.cmdline())
        return {it.cmdline()[it.cmdline().index("--model") + 1]: it for it in found}

    texts, before = {name: answer(up, name) for name in MODELS}, engines()
    before.pop(MODELS[-1]).kill()
    up.says(f"{MODELS[-1]}-1: its engine was killed")
    assert {name: answer(up, name) for name in MODELS} == texts
    assert before.items() <= engines().items()


def test_a_busy_model_moves_to_a_replica_of_its_own_and_back(up):
    def backend(prompt):
        return ask(up, "search", prompt, tokens=1).headers["x-tokenyard-backend"]

    prompts = (f"{number} {'word ' * 4000}" for number in range(10**6))
    deadline = time.monotonic() + 120
    while backend(next(prompts)) != "search-2":
        assert time.monotonic() < deadline, "it stayed on its host"
    up.says(f"search-1: leaving {HOST}")
    assert answer(up, "support")
    up.says("search-2: stopped")
    assert answer(up, "search")
