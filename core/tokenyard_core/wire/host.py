"""A host: GPUs that Models share, under a supervisor that alone starts, sleeps and wakes engines.

    python -m tokenyard_runtime.host --config FILE --state FOLDER --host ADDRESS --port PORT

FILE holds a `HostConfig`, and is read again whenever it changes. The key that gateways show is in
`KEY_VARIABLE`. SIGTERM drains every engine. A host pod has `HOST_LABEL` and no Model's label, and
carries its `HostConfig` in `CONFIG_ANNOTATION`, where gateways and its supervisor both read it.

A gateway calls the supervisor with the engines' key as a bearer token:

    POST LEASE_PATH  Claims  Replaces all that this gateway claimed, and answers with `HostState`.
    GET  STATE_PATH          `HostState`, with no claim made.

Claims last `LEASE_S`. One on an awake endpoint is a lease: it stays awake until the gateway drops
the claim. One on any other asks for a wake. To end a lease the host shows the endpoint as draining:
the gateway then sends it nothing new, and says when its last request there has ended.

The supervisor calls an engine with a key that only those two have, in `SLEEP_KEY_VARIABLE`:

    POST SLEEP_PATH  Refuses new requests, waits for the open ones, and answers once asleep.
    POST WAKE_PATH   Answers once it serves again.

In between, the engine answers health and metrics, and any other request with 503 and
`ASLEEP_HEADER`. So a lease that ran out costs a retry, and never an answer.

This module is copied into engines' images, so it imports nothing but msgspec, which vLLM has.
"""

from typing import Literal

from msgspec import Struct

HOST_PORT = 8100
LEASE_PATH, STATE_PATH, HEALTH_PATH = "/endpoints/lease", "/endpoints", "/healthz"
LEASE_S = 4.0
MAX_WAIT_S = 2.0
KEY_VARIABLE = "TOKENYARD_ENGINE_API_KEY"

SLEEP_PATH, WAKE_PATH = "/tokenyard/sleep", "/tokenyard/wake"
SLEEP_KEY_VARIABLE = "TOKENYARD_SLEEP_KEY"
ASLEEP_HEADER = "x-tokenyard-asleep"

State = Literal["cold", "starting", "awake", "draining", "asleep", "waking", "failed"]
"""`draining` lasts from the end of its leases until it is asleep, or has stopped."""


class Endpoint(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One Model's engine on one host."""

    name: str
    """Unique on the host, and fit for a file name. Another command or port takes another name."""
    model: str
    served_name: str
    port: int
    command: list[str]
    memory_share: float
    """Of each GPU while it is awake. `command` must hold the engine to it."""
    asleep_share: float = 0.0
    """What it keeps of each GPU while it sleeps."""
    wake_s: float = 1.0
    start_s: float = 60.0
    """Estimates, until the host has timed its own."""
    is_kept_started: bool = True
    """Otherwise it stays cold until it is claimed."""
    weights_identity: str | None = None
    context_tokens: int | None = None
    """What `command` serves, since a gateway cannot ask an engine that sleeps."""
    environment: dict[str, str] = {}
    """Added to the supervisor's own."""
    environment_files: dict[str, str] = {}
    """Variables whose values are in files."""
    optional_variables: list[str] = []
    """Those of them that stay unset if the file is missing."""
    key_variable: str = KEY_VARIABLE
    """Where the engine expects the key that gateways show."""
    health_path: str = "/health"
    drain_s: float = 120.0
    """How long its open requests may take, once it is taken out."""
    user: int | None = None
    """The user ID that it runs as, and no neighbour does. Unset, the supervisor's."""
    fetch: list[str] = []
    """The arguments of a `tokenyard fetch` that must succeed before it starts."""
    fetch_secret: str | None = None
    """A folder, each of whose files is a variable for that command."""
    fetch_variables: list[str] = []
    """Those of the engine's variables that the command gets too."""


class HostConfig(Struct, frozen=True, kw_only=True, omit_defaults=True):
    endpoints: list[Endpoint] = []
    """One that is taken out drains and stops."""


class Claim(Struct, frozen=True, omit_defaults=True):
    open: int = 0
    """Requests that were sent to the endpoint, or are about to be."""
    waiting: int = 0
    """Requests that wait for it to wake."""
    deadline_in_s: float | None = None
    """Until the earliest of those is late, and negative once it is."""
    is_hung: bool = False
    """It is awake and has requests, and has long made no progress. The host restarts it."""


class Claims(Struct, frozen=True):
    gateway: str
    """Unique to the gateway's process."""
    sequence: int
    """Rises with each call, so that one which is overtaken changes nothing."""
    claims: dict[str, Claim] = {}
    """By endpoint."""
    seen: int | None = None
    """A `HostState.version`. While that is current, the answer waits, up to `MAX_WAIT_S`."""


class EndpointState(Struct, frozen=True, omit_defaults=True):
    state: State
    ready_in_s: float = 0.0
    """An estimate of the time until it would serve a request that came now."""
    sleeps: int = 0
    """Counts sleeps and exits. Each empties the engine's prefix cache."""
    awake_s: float = 0.0
    """In all, how long it has held its share of the GPUs."""
    has_served: bool = False
    """It has been awake at least once."""
    failure: str | None = None
    """Why it last failed, until it is next awake. It may quote the engine: not for clients."""
    failures: int = 0
    """In a row, with no long run between them."""
    log_tail: str = ""
    """What the engine said before that failure. Only `STATE_PATH` gives it."""
    is_downloading: bool = False


class HostState(Struct, frozen=True):
    version: int
    """Changes whenever an endpoint's `state` does."""
    endpoints: dict[str, EndpointState] = {}
    """One that the supervisor has not yet read of is missing."""
