"""The gateway's calls to one host's supervisor. See `tokenyard_core.wire.host`.

One call is always open, and is answered when an engine's state changes. Another goes out whenever
this gateway's claims change. Both carry all the claims, so either may overtake the other.
"""

import asyncio
import logging
import secrets

import msgspec

from tokenyard_core.wire.host import LEASE_PATH, LEASE_S, MAX_WAIT_S, Claims, HostState
from tokenyard_gateway.fleet.leases.book import LeaseBook
from tokenyard_gateway.fleet.leases.host_costs import HostCosts
from tokenyard_gateway.fleet.leases.hosted_engine import HostedEngine
from tokenyard_gateway.transport.client.connection import ConnectionLostError
from tokenyard_gateway.transport.client.pool import ConnectionPool, UnreachableError

_log = logging.getLogger(__name__)
_TIMEOUT_S = 2.0
_RETRY_S = 0.25
_SHORTEST_POLL_S = 0.01
_decode_state = msgspec.json.Decoder(HostState).decode


class HostClient:
    """`HostClients` runs one for each host, until it has no engine in the fleet or in use."""

    def __init__(self, name: str, pool: ConnectionPool) -> None:
        self._engines: dict[str, HostedEngine] = {}
        self._name = name
        self._pool = pool
        self._clock = asyncio.get_running_loop().time
        self._book = LeaseBook(LEASE_S)
        self._costs = HostCosts()
        self._gateway = secrets.token_hex(8)
        self._sequence = 0
        self._claimed_from: dict[str, int] = {}
        """The first of the calls that have all had a claim on an engine."""
        self._claims_changed = asyncio.Event()
        self._state: HostState | None = None
        self._heard_at_sequence = 0
        self._is_silent = False

    def engine(self, name: str) -> HostedEngine:
        if name not in self._engines:
            self._engines[name] = HostedEngine(
                name, self._book, self._costs, self._claims_changed.set
            )
            self._claims_changed.set()
        return self._engines[name]

    async def run(self) -> None:
        telling = asyncio.create_task(self._tell_changes())
        try:
            while self._keeps_engines():
                known = None if self._is_silent else self._state
                await self._call(known.version if known else None)
                await asyncio.sleep(_RETRY_S if self._is_silent else _SHORTEST_POLL_S)
        finally:
            telling.cancel()
            self._pool.close()

    def _keeps_engines(self) -> bool:
        self._engines = {name: it for name, it in self._engines.items() if it.is_needed}
        return bool(self._engines)

    async def _tell_changes(self) -> None:
        while True:
            await self._claims_changed.wait()
            self._claims_changed.clear()
            await self._call(None)

    def _claims(self, seen: int | None, now: float) -> Claims:
        self._sequence += 1
        claims = {name: claim for name, it in self._engines.items() if (claim := it.claim(now))}
        for name in self._claimed_from.keys() - claims.keys():
            self._book.lost(name)
        self._claimed_from = {it: self._claimed_from.get(it, self._sequence) for it in claims}
        return Claims(self._gateway, self._sequence, claims, seen)

    async def _call(self, seen: int | None) -> None:
        asked_at = self._clock()
        claims = self._claims(seen, asked_at)
        timeout_s = _TIMEOUT_S + (0.0 if seen is None else MAX_WAIT_S)
        try:
            body = msgspec.json.encode(claims)
            status, reply = await self._pool.fetch(LEASE_PATH.encode(), body, timeout_s)
            if status != 200:
                raise ValueError(f"status {status}")
            state = _decode_state(reply)
        except (UnreachableError, ConnectionLostError, TimeoutError, ValueError) as error:
            if claims.sequence > self._heard_at_sequence:
                self._note_silence(error)
        else:
            self._note(state, claims.sequence, asked_at)

    def _note(self, state: HostState, sequence: int, asked_at: float) -> None:
        # A call that began after the last answer may show a lower version: the host has restarted.
        is_overtaken = sequence <= self._heard_at_sequence
        if not (self._state and is_overtaken and state.version < self._state.version):
            self._state, self._heard_at_sequence = state, self._sequence
            for name, endpoint in state.endpoints.items():
                self._costs.report(name, endpoint.awake_s, self._clock())
        self._is_silent = False
        leased = [name for name, first in self._claimed_from.items() if first <= sequence]
        self._book.granted(leased, asked_at, self._clock())
        for name, engine in list(self._engines.items()):
            engine.report(self._state.endpoints.get(name))

    def _note_silence(self, error: Exception) -> None:
        if not self._is_silent:
            _log.warning("The host %s does not answer, so it wakes nothing: %r", self._name, error)
        self._is_silent = True
        for engine in list(self._engines.values()):
            engine.report(engine.reported, is_host_silent=True)
