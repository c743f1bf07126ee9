"""The Files API, through the official client."""

import asyncio
import os
import random
import time

import openai
import pytest

from tests.support.batches import ended, numbered, results, submit, upload
from tests.support.tenants import tenant
from tokenyard_gateway.batches.files import PART_BYTES
from tokenyard_gateway.batches.store import Store
from tokenyard_gateway.batches.uploads import MAX_FORM_BYTES
from tokenyard_gateway.batches.worker import Worker
from tools.waiting import await_until

DAY_S = 86_400
FORM = b'--b\r\ncontent-disposition: form-data; name="file"; filename="a"\r\n\r\n'


def stored(tmp_path, folder=""):
    """`os.walk` passes over a folder that is deleted meanwhile."""
    return [name for _, _, names in os.walk(tmp_path / "files/v1" / folder) for name in names]


async def begin_upload(gateway, length):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    head = b"POST /v1/files HTTP/1.1\r\ncontent-type: multipart/form-data; boundary=b\r\n"
    writer.write(head + b"content-length: %d\r\n\r\n%b" % (length, FORM))
    return reader, writer


@pytest.mark.parametrize("size", [1, PART_BYTES, 2 * PART_BYTES + 1])
async def test_a_file_comes_back_as_it_was_sent_until_it_is_deleted(serving, tmp_path, size):
    client, _, _ = await serving(max_body_bytes=1000)
    content = random.Random(size).randbytes(size)
    file = await client.files.create(file=("nächtlich.jsonl", content), purpose="batch")
    assert (file.bytes, file.filename, file.purpose) == (size, "nächtlich.jsonl", "batch")
    assert file.expires_at - file.created_at == 30 * DAY_S
    assert await client.files.retrieve(file.id) == file
    assert (await client.files.content(file.id)).content == content
    assert (await client.files.delete(file.id)).deleted
    with pytest.raises(openai.NotFoundError):
        await client.files.content(file.id)
    assert not stored(tmp_path)


async def test_paging_goes_on_past_a_deleted_cursor(serving):
    client, _, _ = await serving()
    assert not (await client.files.list()).data
    ids = [(await upload(client, b"x")).id for _ in range(5)]
    assert [it.id async for it in client.files.list(limit=2, order="asc")] == ids
    assert not (await client.files.list(purpose="batch_output")).data
    deleted = [(await client.files.delete(it.id)).id async for it in client.files.list(limit=2)]
    assert deleted == ids[::-1]


async def test_a_form_may_have_its_fields_after_its_file(serving):
    _, gateway, _ = await serving()
    fields = {"purpose": "batch", "expires_after[anchor]": "created_at"}
    fields["expires_after[seconds]"] = "3600"
    parts = [("file", ("a", b"x")), *((name, (None, value)) for name, value in fields.items())]
    file = (await gateway.http.post("/v1/files", files=parts)).json()
    assert file["expires_at"] - file["created_at"] == 3600


async def test_a_refused_upload_says_why_and_leaves_nothing(serving, tmp_path):
    client, gateway, _ = await serving()
    large = b"x" * (PART_BYTES + 1)
    with pytest.raises(openai.BadRequestError, match="'purpose' must be 'batch'"):
        await client.files.create(file=("a", large), purpose="vision")
    with pytest.raises(openai.BadRequestError, match="empty"):
        await upload(client, b"")
    with pytest.raises(openai.BadRequestError, match="from 3600 to"):
        await upload(client, b"x", expires_after={"anchor": "created_at", "seconds": 5})
    form = {"content-type": "multipart/form-data; boundary=b"}
    for headers, body, cause in [
        ({}, large, "Send multipart/form-data"),
        (form, FORM + large, "cut short"),
        (form, b"--b\r\n\0\0", "malformed"),
        (form, FORM + b"x\r\n" + FORM, "one file at a time"),
        (form | {"content-encoding": "gzip"}, FORM, "without compressing"),
    ]:
        assert cause in (await gateway.http.post("/v1/files", headers=headers, content=body)).text
    assert not stored(tmp_path)


async def test_an_upload_over_the_limit_is_refused_from_its_head(serving):
    _, gateway, _ = await serving()
    reader, writer = await begin_upload(gateway, MAX_FORM_BYTES + 1)
    assert b"over 200 MiB" in await reader.read()
    writer.close()


async def test_an_upload_that_stalls_leaves_nothing(serving, tmp_path):
    _, gateway, _ = await serving(idle_timeout_s=1)
    reader, writer = await begin_upload(gateway, 3 * PART_BYTES)
    writer.write(b"x" * (PART_BYTES + 1000))
    assert b" 408 " in await reader.read()
    writer.close()
    await await_until(lambda: not stored(tmp_path))


@pytest.mark.parametrize("is_mid_write", [False, True])
async def test_an_upload_whose_client_leaves_leaves_nothing(
    serving, tmp_path, monkeypatch, is_mid_write
):
    put, writes, may_write = Store.put, [], asyncio.Event()

    async def write(*arguments):
        await may_write.wait()
        return await put(*arguments)

    async def put_that_cannot_be_called_back(*arguments):
        writes.append(asyncio.create_task(write(*arguments)))
        return await asyncio.shield(writes[-1])

    monkeypatch.setattr(Store, "put", put_that_cannot_be_called_back)
    _, gateway, _ = await serving()
    reader, writer = await begin_upload(gateway, 3 * PART_BYTES)
    writer.write(b"x" * (PART_BYTES + 1000))
    await await_until(lambda: writes)
    if not is_mid_write:
        may_write.set()
        await writes[0]
        assert stored(tmp_path)
    writer.write_eof()
    await reader.read()
    writer.close()
    may_write.set()
    await writes[0]
    await await_until(lambda: not stored(tmp_path))


async def test_tenants_have_their_own_files_batches_and_room(serving, connect):
    _, gateway, _ = await serving(files_limit_bytes=100_000)
    gateway.publish(gateway._fleet, [tenant("a"), tenant("b")])
    a, b = await connect(gateway, "key-of-a"), await connect(gateway, "key-of-b")
    batch = await ended(a, await submit(a, numbered(1)))
    file = await upload(a, b"x" * 60_000)
    with pytest.raises(openai.APIStatusError, match="--files-limit"):
        await upload(a, b"x" * 60_000)
    assert not (await b.files.list()).data
    assert not (await b.batches.list()).data
    await upload(b, b"x" * 60_000)
    asked = {"endpoint": batch.endpoint, "completion_window": "24h"}
    for call in [
        b.files.retrieve(file.id),
        b.files.content(batch.output_file_id),
        b.files.delete(file.id),
        b.batches.retrieve(batch.id),
        b.batches.cancel(batch.id),
        b.batches.create(input_file_id=file.id, **asked),
    ]:
        with pytest.raises(openai.NotFoundError):
            await call
    await a.files.delete(file.id)
    await upload(a, b"x" * 60_000)

    namesake = tenant("a")
    namesake = namesake.model_copy(
        update={"metadata": namesake.metadata.model_copy(update={"uid": "later"})}
    )
    gateway.publish(gateway._fleet, [namesake])
    assert not (await a.files.list()).data
    with pytest.raises(openai.AuthenticationError):
        await upload(b, b"x")


async def test_everything_that_is_stored_expires(serving, shared, tmp_path):
    client, _, _ = await serving()
    expiry = {"anchor": "created_at", "seconds": 3600}
    batch = await ended(client, await submit(client, numbered(2), output_expires_after=expiry))
    await results(client, batch)
    await await_until(lambda: not stored(tmp_path, "open"))
    abandoned = tmp_path / "files/v1/content/someone/file-0/0"
    abandoned.parent.mkdir(parents=True)
    abandoned.write_bytes(b"half an upload")
    sweeper = Worker(shared["files_url"], 0, None, None)

    await sweeper.sweep(time.time() + 3601)
    assert [it.id async for it in client.files.list()] == [batch.input_file_id]
    assert len(stored(tmp_path, "content")) == 2
    await sweeper.sweep(time.time() + 38 * DAY_S)
    assert not stored(tmp_path)


async def test_without_a_store_the_error_names_the_chart_value(serving):
    client, _, _ = await serving(files_url=None)
    for call in upload(client, b"x" * PART_BYTES), client.batches.list():
        with pytest.raises(openai.BadRequestError, match=r"gateway\.files\.url"):
            await call


async def test_a_store_that_cannot_be_written_stops_only_batches(serving, tmp_path, caplog):
    (tmp_path / "files").write_text("not a folder")
    client, gateway, _ = await serving()
    with pytest.raises(openai.InternalServerError, match="cannot use its file store"):
        await upload(client, b"x")
    assert "Not a directory" in caplog.text
    assert await gateway.metric("files_errors_total")
    assert (await gateway.http.post("/v1/completions", json={"prompt": "a"})).is_success
