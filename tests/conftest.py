import contextlib
import itertools
import signal
from pathlib import Path

import hypothesis
import pytest

from tests.support.programs import required
from tests.support.redis import RedisServer
from tools.cluster.control_plane import ControlPlane
from tools.processes import Process

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")

_namespace_numbers = itertools.count(1)


def pytest_sessionstart():
    # Treat SIGTERM as Ctrl-C, so that fixtures still stop their servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def state_homes(tmp_path_factory):
    """Keeps what `tokenyard` stores out of the user's home, for fixtures that outlive a test."""
    folder = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder / "shared"))
        yield (folder / str(number) for number in itertools.count())


@pytest.fixture(autouse=True)
def state_home(state_homes, monkeypatch):
    """No test finds another's usage, batches or running fleet."""
    monkeypatch.setenv("XDG_STATE_HOME", str(next(state_homes)))


@pytest.fixture
def spawn(tmp_path):
    """`spawn(command, env=, cwd=)` starts a `Process` that is killed when the test ends."""
    numbers = itertools.count(1)
    with contextlib.ExitStack() as running:

        def start(command, **options):
            log = tmp_path / f"{Path(command[0]).name}-{next(numbers)}.log"
            process = Process(command, log, **options)
            running.callback(lambda: print(f"--- {log.name}\n{process.output()[-6000:]}"))
            return running.enter_context(process)

        yield start


@pytest.fixture(scope="session")
def kube(tmp_path_factory):
    """A real control plane that all tests share. It starts with no nodes and no CRDs."""
    with required():
        control_plane = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    with control_plane:
        yield control_plane


@pytest.fixture
def namespace(kube):
    """The name of a new namespace, whose deletion begins when the test ends."""
    name = f"test-{next(_namespace_numbers)}"
    kube.kubectl("create", "namespace", name)
    yield name
    kube.kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server
