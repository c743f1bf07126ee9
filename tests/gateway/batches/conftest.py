import pytest

from tests.support.batches import client_of
from tokenyard_gateway.batches import run, sending, worker


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(run, "_TICK_S", 0.05)
    monkeypatch.setattr(sending, "_FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(sending, "_LONGEST_PAUSE_S", 0.1)
    monkeypatch.setattr(worker, "ROUND_S", 0.1)


@pytest.fixture
def shared(tmp_path):
    """Settings for gateways that have one store and one ledger."""
    return {"files_url": str(tmp_path / "files"), "state_dir": tmp_path, "admin_key": "admin"}


@pytest.fixture
def connect(stack):
    async def start(gateway, key="none"):
        return await stack.enter_async_context(client_of(gateway, key))

    return start


@pytest.fixture
def serving(fleet, shared, connect):
    """A client, its gateway, and that gateway's one pod."""

    async def start(handler=None, **settings):
        gateway, [engine] = await fleet(handler, **shared | settings)
        return await connect(gateway), gateway, engine

    return start
