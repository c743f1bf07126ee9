"""The client behind `tokenyard batch`. It needs only OpenAI's Files and Batch APIs."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar, get_args
from urllib.parse import quote

import httpx
import msgspec
from msgspec import Struct, field
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from tokenyard_core.printable import printable
from tokenyard_gateway.batches.input_file import (
    ENDPOINTS,
    MAX_FILE_BYTES,
    LineSplitter,
    read_fields,
)
from tokenyard_gateway.batches.records import Ending, Problem
from tokenyard_gateway.errors import GatewayError

T = TypeVar("T")

_READ_BYTES = 2**20
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
_PATIENCE_S = 300.0
_LOG_EVERY_S = 30.0
_CAUSES_SHOWN, _MAX_CAUSE_CHARS = 5, 300


class BatchError(Exception):
    pass


class _UnavailableError(BatchError):
    pass


class _Counts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class _Errors(Struct):
    data: list[Problem] = []


class _Named(Struct):
    id: str = ""


class _Response(Struct):
    status_code: int = 200
    body: msgspec.Raw = msgspec.Raw()


class _Failure(Struct):
    message: str = ""


class _Result(Struct):
    custom_id: str = ""
    response: _Response | None = None
    error: _Failure | None = None

    @property
    def cause(self) -> str | None:
        """Why it failed, if it did."""
        if self.error:
            return self.error.message
        if self.response and (status := self.response.status_code) != 200:
            return _message_in(bytes(self.response.body)) or f"It got status {status}."
        return None


class BatchState(Struct):
    id: str
    status: str
    request_counts: _Counts = field(default_factory=_Counts)
    errors: _Errors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def file_ids(self) -> list[str]:
        return [it for it in (self.output_file_id, self.error_file_id) if it]


def read_input(path: Path) -> tuple[str, dict[str, int]]:
    """Its endpoint, and the line of each `custom_id`. Finding fault is left to the gateway."""
    if not path.is_file():
        raise ValueError(f"{path} is not a plain file. Save the requests to one first.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES // 2**20} MiB. Split it.")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty. Write one request on each line.")
    endpoint, places, splitter = None, {}, LineSplitter(MAX_FILE_BYTES)
    with path.open("rb") as file:
        for piece in chain(iter(lambda: file.read(_READ_BYTES), b""), [b""]):
            for line in splitter.feed(piece) if piece else splitter.end():
                with contextlib.suppress(GatewayError):
                    fields = read_fields(line.data, splitter.encoding)
                    places[str(fields.custom_id)] = line.number
                    endpoint = endpoint or next((it for it in ENDPOINTS if it == fields.url), None)
    return endpoint or ENDPOINTS[0], places


def report(batch: BatchState, failures: list[Problem], file: Path, output: Path) -> Iterator[str]:
    for it in [*(batch.errors.data if batch.errors else ()), *failures]:
        message = printable(it.message)
        yield f"{file}:{it.line}: {message}" if it.line else f"{file}: {message}"
    counts = batch.request_counts
    if batch.file_ids:
        outcome = f"{counts.completed:,} answered, {counts.failed:,} failed"
        yield f"Batch {batch.status}: {outcome}. The results are in {output}"
    else:
        yield f"Batch {batch.status}, with no results."


class BatchClient:
    """One command's connection. Its methods raise `BatchError`."""

    def __init__(self, url: str, key: str) -> None:
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self._url = url
        self._http = httpx.Client(base_url=f"{url}/v1", headers=headers, timeout=120)
        self._has_reached = False

    def close(self) -> None:
        self._http.close()

    def send(self, path: Path, endpoint: str, window: str) -> str:
        """Returns the batch's id."""
        with path.open("rb") as file:
            form = {"data": {"purpose": "batch"}, "files": {"file": (path.name, file)}}
            file_id = self._ask(_Named, "POST", "/files", **form).id
        try:
            asked = {"input_file_id": file_id, "endpoint": endpoint, "completion_window": window}
            return self._ask(_Named, "POST", "/batches", json=asked).id
        finally:
            # The batch keeps what it needs, and the tenant has the room back when it ends.
            self.delete(file_id)

    def delete(self, file_id: str) -> None:
        """If that fails, the file stays until it expires."""
        with contextlib.suppress(BatchError):
            self._ask(_Named, "DELETE", f"/files/{file_id}")

    def wait(self, batch_id: str) -> BatchState:
        console, path = Console(stderr=True), f"/batches/{quote(batch_id, safe='')}"
        columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        pause_s, log_at = _FIRST_PAUSE_S, 0.0
        is_log = not console.is_terminal
        with Progress(*columns, console=console, transient=True, disable=is_log) as progress:
            bar = progress.add_task("", total=None)
            while True:
                batch = self._patiently(lambda: self._ask(BatchState, "GET", path))
                if batch.status in get_args(Ending):
                    return batch
                counts, label = batch.request_counts, batch.status
                done = counts.completed + counts.failed
                progress.update(bar, description=label, completed=done, total=counts.total or None)
                if is_log and time.monotonic() >= log_at:
                    log_at = time.monotonic() + _LOG_EVERY_S
                    console.out(f"{label}: {done:,} of {counts.total:,}" if done else label)
                time.sleep(pause_s)
                pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)

    def save_results(
        self, batch: BatchState, places: dict[str, int], output: Path
    ) -> list[Problem]:
        """Answers and errors together, ordered on disk, since they may be gigabytes.

        Returns the first few causes of failure, each with the first line that had it.
        """
        failures: dict[str, Problem] = {}
        with tempfile.TemporaryFile(dir=output.parent) as unordered:
            self._patiently(lambda: self._download(batch, unordered))
            unordered.seek(0)
            starts, start = [], 0
            for line in unordered:
                starts.append((places.get(_decode(line, _Result).custom_id, 0), start))
                start += len(line)
            with output.open("wb") as ordered:
                for number, start in sorted(starts):
                    unordered.seek(start)
                    ordered.write(line := unordered.readline())
                    if len(failures) < _CAUSES_SHOWN and (cause := _decode(line, _Result).cause):
                        shown = Problem("failed", cause[:_MAX_CAUSE_CHARS], line=number)
                        failures.setdefault(cause, shown)
        return list(failures.values())

    def _download(self, batch: BatchState, into: IO[bytes]) -> None:
        into.seek(0)
        for file_id in batch.file_ids:
            with self._reply("GET", f"/files/{file_id}/content") as reply:
                into.writelines(reply.iter_bytes())

    def _patiently(self, call: Callable[[], T]) -> T:
        """A batch outlives a restart of its gateway, and so should the wait for it."""
        give_up_at = time.monotonic() + _PATIENCE_S
        while True:
            try:
                return call()
            except _UnavailableError:
                if not self._has_reached or time.monotonic() >= give_up_at:
                    raise
                time.sleep(_LONGEST_PAUSE_S)

    def _ask(self, kind: type[T], method: str, path: str, **options: Any) -> T:
        with self._reply(method, path, **options) as reply:
            return _decode(reply.read(), kind)

    @contextlib.contextmanager
    def _reply(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as reply:
                if not reply.is_success:
                    kind = _UnavailableError if reply.is_server_error else BatchError
                    raise kind(_refusal(reply))
                self._has_reached = True
                yield reply
        except httpx.HTTPError as error:
            raise _UnavailableError(f"{self._url} does not answer: {error}") from None


def _refusal(reply: httpx.Response) -> str:
    return _message_in(reply.read()) or f"{reply.url} answered with status {reply.status_code}"


def _message_in(body: bytes) -> str | None:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return None


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise BatchError(f"the endpoint's reply is not of OpenAI's Batch API: {error}") from None
