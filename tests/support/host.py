"""A host's supervisor as `tokenyard inject` leaves it, and the calls that a gateway makes."""

import itertools
import sys

import httpx
import msgspec

from tokenyard.commands.parts.inject import inject
from tokenyard_core.wire.host import (
    KEY_VARIABLE,
    LEASE_PATH,
    STATE_PATH,
    Claim,
    Claims,
    HostConfig,
    HostState,
)
from tools.processes import Process, free_port

KEY = "engine-key"
_HTTP = httpx.Client(trust_env=False, timeout=60)


class Host(Process):
    def __init__(self, folder, *options, python=sys.executable, env=None, address=None, key=KEY):
        inject(folder / "python")
        address, port = address or ("127.0.0.1", free_port())
        self.folder, self.config = folder, folder / "config.json"
        self.url, self.endpoints = f"http://{address}:{port}", {}
        self._headers = {"Authorization": f"Bearer {key}"}
        self._sequence = itertools.count()
        self.configure()
        command = [python, folder / "python/host", f"--config={self.config}", f"--port={port}"]
        command += [f"--state={folder / 'state'}", f"--host={address}", *options]
        super().__init__(command, folder / "host.log", env={KEY_VARIABLE: key, **(env or {})})

    def start(self):
        super().start()
        self.wait_until(self.state, "the supervisor", ignore=httpx.TransportError)

    def __exit__(self, *_):
        print(self.output()[-6000:])
        self.kill()

    def configure(self, *endpoints):
        self.endpoints |= {each.name: each for each in endpoints}
        fresh = self.config.with_suffix(".new")
        fresh.write_bytes(msgspec.json.encode(HostConfig(endpoints=list(endpoints))))
        fresh.replace(self.config)

    def state(self):
        return msgspec.json.decode(
            _HTTP.get(self.url + STATE_PATH, headers=self._headers).content, type=HostState
        )

    def states(self):
        return {name: each.state for name, each in self.state().endpoints.items()}

    def wait_for(self, timeout_s=60, **states):
        self.wait_until(lambda: self.states() == states, f"{states}", timeout_s=timeout_s)

    def claim(self, gateway="a", seen=None, **claims):
        body = msgspec.json.encode(Claims(gateway, next(self._sequence), claims, seen))
        reply = _HTTP.post(self.url + LEASE_PATH, content=body, headers=self._headers)
        return msgspec.json.decode(reply.content, type=HostState)

    def wake(self, name, gateway="a", timeout_s=60):
        """It then holds a lease."""

        def is_awake():
            told = self.claim(gateway, **{name: Claim(waiting=1, deadline_in_s=0)})
            return name in told.endpoints and told.endpoints[name].state == "awake"

        self.wait_until(is_awake, f"{name} to wake", timeout_s=timeout_s)
        self.claim(gateway, **{name: Claim(open=1)})

    def ask(self, name, path="/", method="GET", **options):
        url = f"http://127.0.0.1:{self.endpoints[name].port}{path}"
        return _HTTP.request(method, url, headers=self._headers, **options)
