"""`tokenyard fetch --serve`, and the fetches that copy from it."""

import random
import sys

import httpx
import pytest
from huggingface_hub import constants

from tests.support.file_servers import COMMIT, Hub, Web
from tokenyard_runtime.downloads import Cache, FetchError, KeeperService, Want, copy_name, fetch
from tokenyard_runtime.downloads.transfer import RANGE_BYTES
from tools.processes import free_port
from tools.waiting import wait_until

SOURCE, TOKEN = "hf://org/model", "a-token-of-tests"
FILES = {
    "config.json": b"{}",
    "merges.txt": b"",
    "model.safetensors": random.Random(0).randbytes(RANGE_BYTES + 1000),
    "pooling/config.json": b"[]",
}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


class Kept:
    """A keeper that has fetched the hub's model."""

    def __init__(self, spawn, folder, hub):
        self.folder, self.hub, self.port = folder, hub, free_port()
        words = [sys.executable, "-m", "tokenyard", "fetch", SOURCE]
        words += [f"--cache={folder / 'keeper'}", f"--link={folder / 'link'}"]
        words += [f"--commit={COMMIT}", f"--serve=127.0.0.1:{self.port}"]
        self.process = spawn(words)
        name = copy_name(SOURCE, Want.FOLDER, COMMIT)
        wait_until(
            lambda: KeeperService("127.0.0.1", self.port, TOKEN).find(name), "the keeper to listen"
        )

    def fetch(self, cache, token=TOKEN, commit=COMMIT):
        peer, store = KeeperService("127.0.0.1", self.port, token), Cache(self.folder / cache)
        with fetch(SOURCE, store, commit=commit, peer=peer) as entry:
            return entry.is_copy, contents(entry.folder)


@pytest.fixture
def kept(spawn, tmp_path, monkeypatch):
    with Web() as cdn, Hub(cdn) as hub:
        hub.put(FILES)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("TOKENYARD_PEER_TOKEN", TOKEN)
        for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        yield Kept(spawn, tmp_path, hub)


def test_a_peer_needs_no_source_and_gets_only_its_own_commit_with_the_token(kept):
    kept.hub.token = "gated-from-now-on"

    assert kept.fetch("a") == (True, FILES)
    with pytest.raises(FetchError):
        kept.fetch("b", token="another")
    with pytest.raises(FetchError):
        kept.fetch("c", commit="e" * 40)
    for path in ("/", "/0", f"/{COMMIT}"):
        assert httpx.get(f"http://127.0.0.1:{kept.port}{path}", trust_env=False).status_code == 404


def test_a_keeper_that_is_damaged_or_dead_leaves_the_source_to_answer(kept):
    weights = (kept.folder / "link").resolve() / "model.safetensors"
    weights.unlink()
    weights.write_bytes(bytes(len(FILES["model.safetensors"])))
    assert kept.fetch("damaged") == (False, FILES)

    weights.unlink()
    assert kept.fetch("cut-short") == (False, FILES)
    assert not list((kept.folder / "cut-short" / "partial").iterdir())

    kept.process.child.kill()
    kept.process.child.wait()
    assert kept.fetch("dead") == (False, FILES)
