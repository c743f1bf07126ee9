"""The routes under `/v1/files` and `/v1/batches`. A caller finds only what its tenant made."""

import asyncio
import math
import re
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct

from tokenyard_core.durations import parse_duration_s
from tokenyard_gateway.batches.files import READ_BYTES, ContentGoneError
from tokenyard_gateway.batches.input_file import ENDPOINTS
from tokenyard_gateway.batches.journal import MAX_WINDOW_S
from tokenyard_gateway.batches.records import KEPT_S, Batch, File, new_batch_id, owner_of
from tokenyard_gateway.batches.store import StoreUnavailableError, each
from tokenyard_gateway.batches.uploads import kept_seconds, store_upload
from tokenyard_gateway.batches.views import View, batch_view, file_view, page_view
from tokenyard_gateway.batches.worker import Worker
from tokenyard_gateway.errors import GatewayError, bad_request
from tokenyard_gateway.tenancy.caller import Caller
from tokenyard_gateway.transport.server.messages import HttpReply, HttpRequest

UPLOAD_PATH = "/v1/files"
ROUTE = re.compile(r"/v1/(files|batches)(?:/([^/]{1,200})(/content|/cancel)?)?")
MAX_OPEN_BATCHES = 100

_MAX_CREATION_BYTES = 2**17
_NO_STORE = (
    "Batches need a place for their files. Set the chart's gateway.files.url to a bucket, or "
    "gateway.files.claim to a volume claim. Without the chart, pass --files."
)
_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]


class _Expiry(Struct):
    anchor: object = None
    seconds: object = None


class _Creation(Struct, forbid_unknown_fields=True):
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: Annotated[dict[_Key, _Value], Meta(max_length=16)] | None = None
    output_expires_after: _Expiry | None = None


async def answer(
    worker: Worker | None, route: re.Match[str], http: HttpRequest, reply: HttpReply, caller: Caller
) -> None:
    """`route` is a match of `ROUTE`."""
    if worker is None:
        raise GatewayError(400, "files_not_configured", _NO_STORE)
    owner, files = owner_of(caller), worker.files
    kind, name, action = route.groups()
    match http.method, kind, bool(name), action:
        case "POST", "files", False, None:
            view = file_view(await store_upload(http, files, owner))
        case "GET", "files", False, None:
            view = await _list_files(worker, owner, _query(http))
        case "GET", "files", True, None:
            view = file_view(await _file(worker, owner, name))
        case "GET", "files", True, "/content":
            return await _download(worker, owner, await _file(worker, owner, name), http, reply)
        case "DELETE", "files", True, None:
            await files.unlist(owner, (await _file(worker, owner, name)).id)
            await asyncio.shield(worker.release_input(owner, name))
            view = {"id": name, "object": "file", "deleted": True}
        case "POST", "batches", False, None:
            view = batch_view(await _create(worker, caller, http.body))
        case "GET", "batches", False, None:
            view = await _list_batches(worker, owner, _query(http))
        case "GET", "batches", True, None:
            view = batch_view(_found(await worker.find(owner, name), name))
        case "POST", "batches", True, "/cancel":
            batch = _found(await worker.cancel(owner, name), name)
            if not batch.cancelling_at:
                message = f"The batch cannot be cancelled: its status is {batch.status}."
                raise GatewayError(400, "batch_not_cancellable", message)
            view = batch_view(batch)
        case _:
            raise GatewayError(
                405, "unknown_route", f"There is no route {http.method} {http.path}."
            )
    return reply.whole(200, [(b"content-type", b"application/json")], msgspec.json.encode(view))


async def _file(worker: Worker, owner: str, file_id: str) -> File:
    if file := await worker.files.find(owner, file_id):
        return file
    raise _no_file(file_id)


def _no_file(file_id: str) -> GatewayError:
    message = f"There is no file '{file_id[:200]}'. It may have expired or been deleted."
    return GatewayError(404, "file_not_found", message)


def _found(batch: Batch | None, batch_id: str) -> Batch:
    if batch is None:
        raise GatewayError(404, "batch_not_found", f"There is no batch '{batch_id}'.")
    return batch


async def _download(
    worker: Worker, owner: str, file: File, http: HttpRequest, reply: HttpReply
) -> None:
    http.hold(2 * min(file.size, READ_BYTES))
    try:
        async for piece in worker.files.stream(owner, file):
            if not reply.status:
                reply.start([(b"content-type", b"application/octet-stream")])
            if caught_up := reply.write(piece):
                await caught_up
    except (ContentGoneError, StoreUnavailableError) as error:
        if not reply.status:
            raise error if isinstance(error, GatewayError) else _no_file(file.id) from None
        return reply.abort()
    return reply.end(b"")


async def _create(worker: Worker, caller: Caller, body: bytes) -> Batch:
    if len(body) > _MAX_CREATION_BYTES:
        raise bad_request("The request is too large. Upload a batch's requests to /v1/files.")
    try:
        asked = msgspec.json.decode(body, type=_Creation)
    except (ValueError, RecursionError) as error:
        raise bad_request(f"The request does not describe a batch: {error}.") from None
    if asked.endpoint not in ENDPOINTS:
        raise bad_request(f"'endpoint' must be one of {', '.join(ENDPOINTS)}.", "endpoint")
    window_s, kept_s = _window_s(asked.completion_window), KEPT_S
    if expiry := asked.output_expires_after:
        kept_s = kept_seconds(expiry.anchor, expiry.seconds, "output_expires_after")
    owner = owner_of(caller)
    file = await _file(worker, owner, asked.input_file_id)
    if file.purpose != "batch":
        raise bad_request("That file holds a batch's results, not requests.", "input_file_id")
    if await worker.files.room_bytes(owner) <= 0:
        raise worker.files.no_room()
    if sum(it.owner == owner for it in await worker.journals.marks()) >= MAX_OPEN_BATCHES:
        message = f"You have {MAX_OPEN_BATCHES} open batches. Wait for one to end, or cancel one."
        raise GatewayError(429, "too_many_batches", message)
    now = time.time()
    batch = Batch(
        id=new_batch_id(now),
        owner=owner,
        tenant=caller.name,
        key=caller.key,
        endpoint=asked.endpoint,
        input=file,
        window=asked.completion_window,
        expires_at=int(now) + window_s,
        metadata=asked.metadata,
        output_kept_s=kept_s,
    )
    return await worker.create(batch)


def _window_s(text: str) -> int:
    try:
        seconds = math.ceil(parse_duration_s(text))
    except ValueError:
        seconds = 0
    if not 0 < seconds <= MAX_WINDOW_S:
        message = (
            f"'completion_window' must be a duration up to {MAX_WINDOW_S // 3600}h, as in 24h."
        )
        raise bad_request(message, "completion_window")
    return seconds


async def _list_files(worker: Worker, owner: str, query: dict[str, str]) -> View:
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise bad_request("'order' must be 'asc' or 'desc'.", "order")
    limit, purpose = _limit(query, 10_000, 10_000), query.get("purpose")
    ids = _after(await worker.files.ids(owner), query, newest_first=order == "desc")
    found = each(partial(worker.files.find, owner), ids)
    views = (file_view(it) async for it in found if it and purpose in (None, it.purpose))
    return await _page(views, limit)


async def _list_batches(worker: Worker, owner: str, query: dict[str, str]) -> View:
    limit = _limit(query, 20, 100)
    ids = _after(await worker.journals.ids(owner), query, newest_first=True)
    found = each(partial(worker.find, owner), ids)
    return await _page((batch_view(it) async for it in found if it), limit)


def _query(http: HttpRequest) -> dict[str, str]:
    return dict(parse_qsl(http.query.decode("latin-1")))


def _limit(query: dict[str, str], default: int, most: int) -> int:
    text = query.get("limit", str(default))
    if not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= most):
        raise bad_request(f"'limit' must be from 1 to {most:,}.", "limit")
    return int(text)


def _after(ids: list[str], query: dict[str, str], *, newest_first: bool) -> list[str]:
    """The cursor need not exist, so that a client may delete files as it pages through them."""
    after = query.get("after")
    if newest_first:
        return [it for it in reversed(ids) if after is None or it < after]
    return [it for it in ids if after is None or it > after]


async def _page(views: AsyncIterator[View], limit: int) -> View:
    items: list[View] = []
    async for view in views:
        if len(items) == limit:
            return page_view(items, has_more=True)
        items.append(view)
    return page_view(items, has_more=False)
