"""The Tenant resource: who a key belongs to, and what they may use."""

from datetime import UTC, datetime
from math import inf
from typing import Annotated, Literal

from pydantic import Field

from tokenyard_core.specs.resource import Resource
from tokenyard_core.specs.schema import Name, Spec, matching, unique

KeyHash = Annotated[
    str,
    Field(max_length=64),
    matching(r"[0-9a-f]{64}", "a key's SHA-256 in lower-case hex; `tokenyard keys` writes them"),
]


ModelPattern = Annotated[
    str,
    Field(max_length=253),
    matching(
        r"[A-Za-z0-9*][A-Za-z0-9._:/@+*-]*",
        "a served name, in which * stands for any text: use letters, digits and . _ : / @ + -",
    ),
]


def expiry_time(text: str) -> float:
    """In Unix time. Raises ValueError."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a day or a time: write it as 2027-01-31") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


# Exact, since a day that a cluster took and no calendar has would stop all of its Tenant's keys.
_IN_ANY_YEAR = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_BY_FOUR = r"(0[48]|[2468][048]|[13579][26])"
_DAY = rf"([1-9]\d{{3}}-({_IN_ANY_YEAR})|([1-9]\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_HOUR, _SIXTIETH = r"([01]\d|2[0-3])", r"[0-5]\d"
_TIME = rf"[T ]{_HOUR}:{_SIXTIETH}(:{_SIXTIETH}(\.\d+)?)?(Z|[+-]{_HOUR}(:?{_SIXTIETH})?)?"
_MOMENT = f"{_DAY}({_TIME})?".replace(r"\d", "[0-9]")  # Python's \d takes other scripts' digits.
Expiry = Annotated[
    str,
    Field(max_length=40),
    matching(_MOMENT, "a day or a time: write 2027-01-31, or 2027-01-31T12:00:00Z"),
]


class ApiKey(Spec):
    name: Name
    """What usage calls it."""
    hash: KeyHash
    """Its SHA-256."""
    expires: Expiry | None = None
    """The day, such as 2027-01-31, or the time from which it is refused. UTC, unless it says."""

    @property
    def expires_at(self) -> float:
        return expiry_time(self.expires) if self.expires else inf


class Budget(Spec):
    amount: float = Field(ge=0, le=10**12)
    """In the currency of the pools' `pricePerHour`."""
    period: Literal["day", "month"]
    """It renews at the start of each, in UTC."""


class OIDC(Spec):
    claim: Annotated[str, Field(min_length=1, max_length=253)]
    """Such as `groups`, `sub`, or `kubernetes.io/namespace` for a ServiceAccount's namespace."""
    values: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=512)]],
        Field(min_length=1, max_length=1024),
    ]
    """A token belongs to this Tenant if that claim is, or lists, one of these."""


class Limits(Spec):
    requests_per_minute: int | None = Field(default=None, ge=1, le=10**9)
    """Unset, no limit, as for the others."""
    tokens_per_minute: int | None = Field(default=None, ge=1, le=10**12)
    """Prompt and output tokens together."""
    concurrency: int | None = Field(default=None, ge=1, le=10**6)
    """Requests open at once."""


class TenantSpec(Spec):
    key_hashes: Annotated[list[KeyHash], Field(max_length=256), unique()] = Field(default=[])
    """The SHA-256 of each key that has no name and never expires."""
    keys: Annotated[list[ApiKey], Field(max_length=256), unique("name")] = Field(default=[])
    """Its other keys."""
    oidc: OIDC | None = None
    """Which tokens of the gateway's `--oidc-issuer` count as its keys."""
    budget: Budget | None = None
    """The most that its requests may cost, over all gateways and models."""
    models: Annotated[list[ModelPattern], Field(max_length=1024), unique()] | None = None
    """The served names that it may see and call, in which `*` stands for any text. Unset, all."""
    limits: Limits = Limits()
    """Summed over all gateways and models."""
    priority: int = Field(default=0, ge=-100, le=100)
    """Where requests wait, a higher priority goes first, and a lower one is shed first."""
    weight: int = Field(default=1, ge=1, le=1000)
    """Its share of tokens among the waiting tenants of its priority."""
    cache_group: Name | None = None
    """Tenants that name the same group share cached prompts. Unset, it shares with none."""
    may_steer: bool = False
    """Lets its requests set the engine's `priority`, and choose a session."""

    @property
    def all_hashes(self) -> list[str]:
        return [*self.key_hashes, *(key.hash for key in self.keys)]


class Tenant(Resource):
    """A team, with its keys and limits. Only those in the gateway's namespace count."""

    kind: Literal["Tenant"]
    spec: TenantSpec = TenantSpec()
    """Its keys, and what they may use."""
