"""The values that are stored, as JSON, and their ids. No I/O.

An id begins with the time at which it was made, and a file's ends with how long it is kept. So
paging and expiry need only a listing of names.
"""

import hashlib
import re
import secrets
from typing import Literal

from msgspec import Struct

from tokenyard_core.durations import DAY_S
from tokenyard_gateway.tenancy.caller import Caller
from tokenyard_gateway.tenancy.usage.rows import Row, Used, tagged

KEPT_S = 30 * DAY_S
FILE_ID = re.compile(r"file-[0-9a-f]{32}")
BATCH_ID = re.compile(r"batch_[0-9a-f]{26}")

Ending = Literal["completed", "failed", "expired", "cancelled"]


class File(Struct, frozen=True):
    id: str
    size: int
    filename: str
    purpose: Literal["batch", "batch_output"]


class Problem(Struct, frozen=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class Tokens(Struct, frozen=True):
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0


class Segment(Struct, frozen=True):
    """One object of result lines: those for the output file, then those for the error file."""

    name: str
    requests: list[int]
    """By their places in the input, from zero."""
    output_bytes: int
    error_bytes: int


class Batch(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One entry of a journal: the whole state of a batch at one moment. Times are Unix time."""

    id: str
    owner: str
    tenant: str
    key: str = ""
    """The name of the API key that made it."""
    endpoint: str
    input: File
    window: str
    expires_at: int
    metadata: dict[str, str] | None = None
    output_kept_s: int = KEPT_S

    serial: int = 0
    holder: str | None = None
    """The gateway that runs it."""
    segment: Segment | None = None
    """The results that this entry adds."""

    models: list[str] = []
    """As its requests name them."""
    total: int = 0
    completed: int = 0
    failed: int = 0
    tokens: Tokens = Tokens()
    bill: list[tuple[str, str, Used]] = []
    """By day and model."""
    problems: list[Problem] = []

    in_progress_at: int | None = None
    cancelling_at: int | None = None
    ending: Ending | None = None
    """Once it is set, no request is sent, and it never changes."""
    finalizing_at: int | None = None
    file_ids: tuple[str, str] | None = None
    """For its output and its errors. Once they are chosen, no result is added."""
    ended_at: int | None = None

    @property
    def status(self) -> str:
        if self.ending and self.ended_at:
            return self.ending
        if self.cancelling_at:
            return "cancelling"
        if self.in_progress_at:
            return "finalizing" if self.ending else "in_progress"
        return "validating"

    @property
    def left(self) -> int:
        return self.total - self.completed - self.failed

    @property
    def usage_rows(self) -> list[Row]:
        run = tagged(self.id, self.key)
        return [(run, (day, self.tenant, model), used) for day, model, used in self.bill]


def owner_of(caller: Caller) -> str:
    return hashlib.sha256(caller.identity.encode()).hexdigest()[:24]


def new_batch_id(now: float) -> str:
    return f"batch_{_stamp(now)}"


def new_content_key(now: float) -> str:
    """A file's id but for its end, which a form may give only after the content."""
    return f"file-{_stamp(now)}"


def file_id_of(key: str, kept_s: int) -> str:
    return f"{key}{kept_s:06x}"


def content_key(file_id: str) -> str:
    return file_id[:-6]


def created_at(any_id: str) -> int:
    return int(any_id.removeprefix("file-").removeprefix("batch_")[:11], 16) // 1000


def file_expires_at(file_id: str) -> int:
    return created_at(file_id) + int(file_id[-6:], 16)


def _stamp(now: float) -> str:
    return f"{int(now * 1000):011x}{secrets.randbits(60):015x}"
