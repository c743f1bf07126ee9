import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.engines import SimulatedEngine
from tokenyard_core.latency.gpu_catalogue import find_gpu
from tokenyard_core.latency.wake import wake_s
from tokenyard_core.wire.host import ASLEEP_HEADER, SLEEP_KEY_VARIABLE, SLEEP_PATH, WAKE_PATH
from tokenyard_lab.engine.profiles import LLAMA_8B

SPEED = 10
LONG = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    flags = ["--speed", SPEED, "--enable-sleep-mode"]
    with (
        SimulatedEngine(tmp_path_factory.mktemp("engine"), *flags) as engine,
        httpx.Client(base_url=engine.url, timeout=30) as client,
    ):
        yield client


def cached_tokens(http):
    reply = http.post("/v1/completions", json={"prompt": "words " * 100, "max_tokens": 1})
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_request_waits_out_a_sleep_and_finds_the_prefix_cache_empty(http):
    cached_tokens(http)
    assert cached_tokens(http) > 0
    http.post("/sleep").raise_for_status()
    assert http.get("/is_sleeping").json() == {"is_sleeping": True}
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(lambda: (cached_tokens(http), time.monotonic()))
        began = time.monotonic()
        http.post("/wake_up").raise_for_status()
        cached, answered = waiting.result()
    assert cached == 0
    assert answered - began >= 0.9 * wake_s(LLAMA_8B.weight_bytes, find_gpu("H100")) / SPEED
    assert http.get("/is_sleeping").json() == {"is_sleeping": False}


@pytest.mark.parametrize(("mode", "finishes"), [("wait", True), ("abort", False)])
def test_only_a_sleep_that_waits_lets_open_requests_finish(http, mode, finishes):
    received = b""
    with http.stream("POST", "/v1/completions", json=LONG) as reply:
        http.post("/sleep", params={"mode": mode}).raise_for_status()
        try:
            received = reply.read()
        except httpx.RemoteProtocolError:
            assert not finishes
    http.post("/wake_up").raise_for_status()
    assert received.endswith(b"[DONE]\n\n") == finishes


def test_a_wake_takes_longer_for_more_weights_a_slower_link_or_fewer_gpus():
    h100, a100 = find_gpu("H100"), find_gpu("A100")
    assert wake_s(16e9, h100) < wake_s(64e9, h100) < wake_s(64e9, a100)
    assert wake_s(64e9, h100, gpus=4) == wake_s(16e9, h100)


def test_on_a_host_only_the_supervisor_sleeps_it_and_requests_are_then_refused(
    tmp_path, monkeypatch
):
    monkeypatch.setenv(SLEEP_KEY_VARIABLE, "supervisor")
    flags, order = ["--speed", SPEED, "--enable-sleep-mode"], {"Authorization": "Bearer supervisor"}
    with SimulatedEngine(tmp_path, *flags) as engine, httpx.Client(base_url=engine.url) as http:
        assert (http.post("/sleep").status_code, http.post(SLEEP_PATH).status_code) == (404, 401)
        with http.stream("POST", "/v1/completions", json=LONG) as reply:
            http.post(SLEEP_PATH, headers=order, timeout=30).raise_for_status()
            assert reply.read().endswith(b"[DONE]\n\n")
        refusal = http.post("/v1/completions", json={"prompt": "a"})
        assert refusal.status_code == 503
        assert ASLEEP_HEADER in refusal.headers
        assert http.get("/health").is_success
        http.post(WAKE_PATH, headers=order).raise_for_status()
        assert http.post("/v1/completions", json={"prompt": "a"}).is_success
