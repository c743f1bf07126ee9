"""A host's supervisor, with engines that are processes behind the real sleep gate."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import msgspec
import pytest

from tests.support import sleeping_engine
from tests.support.file_servers import Hub, Web
from tests.support.host import Host
from tokenyard_core.wire import host as wire
from tokenyard_core.wire.host import Claim, Claims, Endpoint
from tokenyard_runtime.guard import sleep
from tokenyard_runtime.host.claims import ClaimBook
from tools.processes import Process, free_port
from tools.waiting import wait_until


def endpoint(name, memory_share=0.8, **fields):
    port = fields.pop("port", None) or free_port()
    fields.setdefault("command", [sys.executable, sleeping_engine.__file__, str(port)])
    return Endpoint(
        name=name,
        model=name,
        served_name=name,
        port=port,
        memory_share=memory_share,
        wake_s=0.01,
        **fields,
    )


def is_gone(pid):
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (ProcessLookupError, FileNotFoundError):
        return True


@pytest.fixture
def host(tmp_path):
    with Host(tmp_path) as host:
        yield host


def test_small_engines_are_awake_together_and_a_large_one_puts_them_to_sleep(host):
    host.configure(endpoint("a", 0.4), endpoint("b", 0.4))
    host.wait_for(a="awake", b="awake")
    pid = host.ask("a").json()["pid"]

    host.configure(*host.endpoints.values(), endpoint("large"))
    host.wait_for(a="asleep", b="asleep", large="awake")
    refusal = host.ask("a")
    assert (refusal.status_code, wire.ASLEEP_HEADER in refusal.headers) == (503, True)
    assert host.ask("a", "/health").status_code == 200
    assert "[a] sleeps at level 1, by wait" in host.output()

    host.wake("a")
    assert host.states() == {"a": "awake", "b": "asleep", "large": "asleep"}
    assert host.ask("a").json()["pid"] == pid
    assert host.state().endpoints["a"].sleeps == 1


def test_none_sleeps_with_a_request_open_whether_or_not_a_gateway_says_so(host, tmp_path):
    host.configure(endpoint("a"))
    host.wake("a")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(host.ask, "a", f"/hold?{tmp_path}/go")
        host.wait_until(lambda: "[a] holds" in host.output(), "the request to open")
        host.configure(host.endpoints["a"], endpoint("b"))

        def is_draining():
            host.claim("other", b=Claim(waiting=1, deadline_in_s=0))
            return host.claim(a=Claim(open=1)).endpoints["a"].state == "draining"

        host.wait_until(is_draining, "the lease to be called in")
        assert host.ask("a").status_code == 200, "a leased engine still takes requests"
        host.claim()
        host.wait_until(lambda: host.ask("a").status_code == 503, "the gate to shut")
        assert host.states() == {"a": "draining", "b": "cold"}
        assert "[a] sleeps" not in host.output()

        (tmp_path / "go").touch()
        assert answer.result().status_code == 200
    host.wait_for(a="asleep", b="awake")


def test_a_crash_or_a_hang_restarts_one_engine_and_leaves_its_neighbour_serving(host):
    host.configure(endpoint("a", 0.4), endpoint("b", 0.4))
    host.wait_for(a="awake", b="awake")
    crashing, neighbour = host.ask("a").json(), host.ask("b").json()

    os.kill(crashing["pid"], signal.SIGKILL)
    host.wait_for(a="failed", b="awake")
    assert is_gone(crashing["worker"])
    assert "killed by signal 9" in host.state().endpoints["a"].failure
    host.wait_for(a="awake", b="awake")
    hanging = host.ask("a").json()

    host.claim(a=Claim(open=1, is_hung=True))
    host.wait_for(a="failed", b="awake")
    assert is_gone(hanging["pid"])
    assert host.ask("b").json() == neighbour


def pauses_s(host, failure):
    return [
        float(it) for it in re.findall(rf"{failure}. It may start again in (\S+)", host.output())
    ]


def test_a_start_that_fails_slowly_leaves_the_gpu_to_its_neighbours_for_as_long(host):
    host.configure(endpoint("slow", command=["sh", "-c", "sleep 1.6; exit 3"]))
    host.wait_until(lambda: pauses_s(host, "status 3"), "it to fail")
    assert pauses_s(host, "status 3")[0] >= 1.6


def test_an_engine_that_cannot_start_says_why_and_is_tried_ever_less_often(host):
    host.configure(
        endpoint("loud", 0.2, command=["sh", "-c", "echo ValueError: no such dtype; exit 3"]),
        endpoint("absent", 0.2, command=["/no/such/engine"]),
        endpoint("secretless", 0.2, environment_files={"TOKEN": "/no/such/file"}),
    )
    host.wait_until(lambda: len(pauses_s(host, "status 3")) >= 2, "a retry")
    assert pauses_s(host, "status 3")[1] >= 2

    loud, absent, secretless = map(host.state().endpoints.get, ("loud", "absent", "secretless"))
    assert (loud.has_served, loud.log_tail) == (False, "ValueError: no such dtype")
    assert "cannot run /no/such/engine" in absent.failure
    assert "TOKEN has no value" in secretless.failure


def test_an_engine_that_is_taken_out_finishes_its_request_and_then_leaves_its_port(host, tmp_path):
    host.configure(endpoint("old", 0.3), stays := endpoint("stays", 0.3))
    host.wait_for(old="awake", stays="awake")
    neighbour = host.ask("stays").json()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(host.ask, "old", f"/hold?{tmp_path}/go")
        host.wait_until(lambda: "[old] holds" in host.output(), "the request to open")
        host.configure(stays, endpoint("new", 0.3, port=host.endpoints["old"].port))
        host.wait_for(old="draining", stays="awake", new="cold")
        (tmp_path / "go").touch()
        old = answer.result().json()

    host.wait_for(stays="awake", new="awake")
    assert is_gone(old["pid"])
    assert host.ask("stays").json() == neighbour


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_engine_outlives_its_supervisor(host, number):
    host.configure(endpoint("a"))
    host.wait_for(a="awake")
    engine = host.ask("a").json()

    host.child.send_signal(number)

    assert host.child.wait(30) == (0 if number == signal.SIGTERM else -number)
    wait_until(lambda: is_gone(engine["pid"]) and is_gone(engine["worker"]), "the engine to go")


def test_bad_callers_and_bad_files_change_nothing(host):
    host.configure(good := endpoint("a"))
    host.wait_for(a="awake")
    for path in (wire.SLEEP_PATH, wire.WAKE_PATH):
        assert host.ask("a", path, "POST").status_code == 401, "a gateway's key is not enough"
    assert httpx.post(host.url + wire.LEASE_PATH, trust_env=False).status_code == 401

    files = [b"", b"{", b'{"endpoints": 1}']
    for bad in (endpoint("../b"), endpoint("b", port=good.port), endpoint("b", 1.5)):
        files.append(msgspec.json.encode(wire.HostConfig(endpoints=[good, bad])))
    for content in files:
        complaints = host.output().count("Cannot use")
        (fresh := host.folder / "fresh").write_bytes(content)
        fresh.replace(host.config)
        host.wait_until(lambda n=complaints: host.output().count("Cannot use") > n, "a complaint")
        assert host.states() == {"a": "awake"}


def test_a_waiting_call_is_answered_by_the_next_change(host):
    version = host.state().version
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(host.claim, seen=version)
        host.configure(endpoint("a"))
        assert waiting.result().version != version


def test_each_engine_gets_only_its_own_variables(host, tmp_path):
    (tmp_path / "token").write_text("of a\n")
    files = {"HF_TOKEN_A": str(tmp_path / "token"), "UNSET": str(tmp_path / "absent")}
    host.configure(
        endpoint("a", 0.4, environment_files=files, optional_variables=["UNSET"]),
        endpoint("b", 0.4, environment={"PLAIN": "of b", "VLLM_SERVER_DEV_MODE": "1"}),
    )
    host.wait_for(a="awake", b="awake")

    a, b = (host.ask(name).json()["environment"] for name in "ab")
    assert (a["HF_TOKEN_A"], b["PLAIN"]) == ("of a\n", "of b")
    assert not {"PLAIN", "UNSET"} & a.keys()
    assert not {"HF_TOKEN_A", "VLLM_SERVER_DEV_MODE"} & b.keys()
    assert a[wire.SLEEP_KEY_VARIABLE] != b[wire.SLEEP_KEY_VARIABLE]


def test_an_engine_starts_once_its_own_secret_has_fetched_its_weights(tmp_path):
    fetched, secret = tmp_path / "fetched", tmp_path / "secret"
    fetched.mkdir()
    secret.mkdir()
    cache, options = f"--cache={tmp_path / 'a'}", [f"--fetched={fetched}"]

    def fetching(name, **fields):
        link = f"--link={fetched / name / 'weights'}"
        own_cache = f"--cache={tmp_path / name}"
        return endpoint(name, 0.4, fetch=["hf://org/model", own_cache, link], **fields)

    with Web() as cdn, Hub(cdn) as hub, Host(tmp_path, *options) as host:
        hub.put({"config.json": b"{}", "model.safetensors": b"weights"})
        hub.token = "hf_of_a"
        (secret / "HF_TOKEN").write_text(hub.token)
        host.configure(fetching("a", fetch_secret=str(secret)))
        host.wait_for(a="cold")
        command = [sys.executable, "-m", "tokenyard_runtime.host.fetcher", cache, *options]
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": 0, "HF_HOME": tmp_path}
        with Process([*command, f"--config={host.config}"], tmp_path / "log", env=env):
            host.wait_for(a="awake")
            host.configure(host.endpoints["a"], fetching("b"))
            host.wait_for(a="awake", b="failed")
            assert host.state().endpoints["b"].failure.startswith("error: AccessDenied")

    assert (fetched / "a/weights/config.json").exists()


def test_a_gateways_last_word_stands_until_it_lapses():
    book = ClaimBook()
    book.record(Claims("one", 2, {"a": Claim(open=1, waiting=1, deadline_in_s=5)}), now=0)
    book.record(Claims("one", 1, {}), now=1)
    book.record(Claims("two", 1, {"a": Claim(waiting=2, deadline_in_s=1)}), now=2)

    both, later = book.demand("a", 3), book.demand("a", wire.LEASE_S)
    assert (both.open, both.waiting, both.deadline) == (1, 3, 3)
    assert (later.open, later.waiting) == (0, 2)


def test_the_guard_and_the_wire_agree():
    assert (sleep.SLEEP_PATH, sleep.WAKE_PATH) == (wire.SLEEP_PATH, wire.WAKE_PATH)
    assert sleep.KEY_VARIABLE == wire.SLEEP_KEY_VARIABLE
