"""`tokenyard drill` against `tokenyard up`. The slow drills are in benchmarks/drills.py."""

import json
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tests.support.laptop import UP, Up
from tools.processes import Process
from tools.waiting import wait_until

DRILL = [sys.executable, "-m", "tokenyard", "drill", "--streams=4"]

FLEET = """
apiVersion: tokenyard.dev/v1alpha1
kind: Model
metadata: {name: chat}
spec:
  source: hf://meta-llama/Llama-3.1-8B-Instruct
  replicas: 2
  engine: {name: simulated, args: [--speed=4]}
"""


def command_for_up(folder, *options):
    (folder / "fleet.yaml").write_text(FLEET)
    return [*UP, "--port=0", "-f", folder / "fleet.yaml", *options]


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    env = {"TMPDIR": folder, "XDG_STATE_HOME": folder}
    with Process(command_for_up(folder, "--drills"), folder / "log", env=env) as process:
        up = Up(process)
        up.says("chat-1: ready")
        up.says("chat-2: ready")
        yield up
        assert process.stop() == 0, process.output()


def drill(up, *arguments):
    return subprocess.run([*DRILL, f"--url={up.url}", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [("engine-crash", "was killed by signal 9"), ("xid", r"xid-119 .*action reset-gpu")],
)
def test_a_fault_is_survived_and_measured(up, fault, evidence):
    run = drill(up, fault, "--json")
    assert run.returncode == 0, run.stdout + run.stderr
    (result,) = json.loads(run.stdout)
    assert result["requests"] >= 4
    assert 0 < result["requests_with_tools"] < result["requests"]
    assert result["requests_lost"] == 0
    assert 0 <= result["detect_s"] < result["recover_s"]
    up.says(f"{result['target']}.*{evidence}")
    url, key = up.says(r"Dashboard: (\S+)#key=(\S+)").groups()
    overview = partial(up.client.get, f"{url}overview", headers={"x-api-key": key})
    wait_until(lambda: not overview().json()["gpu_faults"], "the drilled fault to clear")


def test_a_drill_that_is_killed_leaves_no_fault_behind(up, spawn):
    killed = spawn([*DRILL, f"--url={up.url}", "hang"])
    engine = up.engine(up.says(r"Drill: hang (\S+)")[1])
    wait_until(lambda: engine.status() == psutil.STATUS_STOPPED, "the engine to hang")
    killed.kill()
    wait_until(lambda: engine.status() != psutil.STATUS_STOPPED, "the engine to go on")


def test_a_drill_that_does_not_recover_in_time_fails(up):
    run = drill(up, "operator-loss", "--timeout=200ms")
    assert run.returncode == 1
    assert "never" in run.stdout


def test_drills_are_refused_unless_enabled(up, spawn, tmp_path):
    plain = Up(spawn(command_for_up(tmp_path), env={"XDG_STATE_HOME": tmp_path}))
    for run, advice in [
        (drill(plain, "engine-crash"), "Start `tokenyard up --drills`"),
        (drill(up, "redis-loss"), "give a Model a KVCache"),
        (drill(up, "earthquake"), "give engine-crash, hang"),
    ]:
        assert (run.returncode, run.stdout) == (2, "")
        assert advice in run.stderr
