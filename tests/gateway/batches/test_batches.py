"""A batch's life at one gateway, through the official client."""

import asyncio
import itertools
import json
import random
import time
from types import SimpleNamespace

import openai
import pytest
from aiohttp import web
from typer.testing import CliRunner

from tests.support.batches import (
    ADMIN,
    CHAT,
    as_file,
    ended,
    line,
    numbered,
    reaches,
    results,
    submit,
    upload,
    usage_of,
)
from tests.support.scripted_engine import USAGE, hang, in_turn, model_on, replies
from tests.support.tenants import ask, route, tenant
from tokenyard.main import app
from tokenyard_core.api_keys import key_hash
from tokenyard_core.wire.admin_paths import OVERVIEW_PATH
from tokenyard_gateway.batches import run, sending
from tools.waiting import await_until


async def echo(request):
    """Over several lines, which a line of results cannot be."""
    details = {"completion_tokens_details": {"reasoning_tokens": 1}}
    answer = {"asked": await request.json(), "usage": USAGE | details}
    return web.Response(text=json.dumps(answer, indent=1), content_type="application/json")


@pytest.mark.parametrize(
    ("endpoint", "field"),
    [
        (CHAT, "user"),
        ("/v1/completions", "prompt"),
        ("/v1/embeddings", "input"),
        ("/v1/responses", "input"),
    ],
)
async def test_a_batch_runs_and_is_billed(serving, endpoint, field):
    client, gateway, engine = await serving(echo)
    lines = [line(f"r{n}", url=endpoint, **{field: f"text {n}"}) for n in range(5)]
    made = await submit(client, lines, endpoint, metadata={"job": "nightly"})
    assert (made.status, made.expires_at - made.created_at) == ("validating", 86_400)
    batch = await ended(client, made)
    assert (batch.status, batch.model, batch.metadata) == ("completed", "m", {"job": "nightly"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    output, _ = await results(client, batch)
    for each in lines:
        result = output[each["custom_id"]]
        assert (result["error"], result["response"]["status_code"]) == (None, 200)
        assert result["response"]["body"]["asked"][field] == each["body"][field]
    assert {it.target for it in engine.requests} == {endpoint}
    usage = batch.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (35, 10, 45)
    assert usage.output_tokens_details.reasoning_tokens == 5
    assert await usage_of(gateway) == {("(none)", "m"): (5, 35, 10)}
    assert await gateway.metric("tenant_requests_total") == 5
    assert await gateway.metric("batch_requests_total", result="completed") == 5
    assert (await client.files.retrieve(batch.output_file_id)).purpose == "batch_output"


async def test_batches_are_listed_newest_first(serving):
    client, _, _ = await serving()
    made = [await submit(client, numbered(1)) for _ in range(3)]
    assert [it.id async for it in client.batches.list(limit=2)] == [it.id for it in made[::-1]]


async def test_what_cannot_be_a_batch_is_refused_at_once(serving):
    client, _, _ = await serving()
    file = await upload(client, numbered(1))
    good = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
    for change, cause in [
        ({"endpoint": "/v1/moderations"}, "'endpoint' must be one of"),
        ({"completion_window": "soon"}, "as in 24h"),
        ({"metadata": {"k": "v" * 513}}, "metadata"),
        ({"extra_body": {"windw": 1}}, "unknown field `windw`"),
        ({"input_file_id": "../" + file.id}, "There is no file"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause):
            await client.batches.create(**good | change)


async def test_routes_and_a_tenants_models_apply(start_engine, start_gateway, shared, connect):
    first, second = await start_engine(echo), await start_engine(echo, model="n")
    models = [model_on(first), model_on(second, name="n"), model_on(second, name="private")]
    gateway = await start_gateway(*models, **shared)
    gateway.publish(models, [tenant("a", models=["m", "n", "best"])], [route("best", {"n": 1})])
    client = await connect(gateway, "key-of-a")
    refused = await ended(client, await submit(client, [line("x", model="private")]))
    assert refused.errors.data[0].code == "model_not_found"
    await ended(client, await submit(client, [line("x"), line("y", model="best")]))
    assert [it.json["model"] for it in second.requests] == ["n"]
    assert "cache_salt" in first.requests[0].json
    assert await usage_of(gateway) == {("a", "m"): (1, 7, 2), ("a", "n"): (1, 7, 2)}


async def test_a_stuck_model_holds_up_no_other(start_engine, start_gateway, shared, connect):
    models = model_on(await start_engine()), model_on(name="asleep", may_sleep=True)
    gateway = await start_gateway(*models, **shared)
    client = await connect(gateway)
    lines = [*numbered(300, model="asleep"), line("last")]
    batch = await submit(client, lines)
    await reaches(client, batch, lambda it: it.request_counts.completed == 1)
    assert await gateway.metric("batch_backlog_requests", model="asleep") == 300
    await client.batches.cancel(batch.id)
    await ended(client, batch)
    assert await gateway.metric("batch_backlog_requests") == 0


async def test_it_leaves_a_tenant_room_for_online_requests(serving, connect):
    async def handler(request):
        return await (echo if b"Hello" in await request.read() else hang)(request)

    _, gateway, engine = await serving(handler)
    gateway.publish(gateway._fleet, [tenant("a", limits={"concurrency": 4})])
    client = await connect(gateway, "key-of-a")
    batch = await submit(client, numbered(20))
    await await_until(lambda: engine.open_requests)

    async def asks_gpus_only_for_the_open_ones():
        return await gateway.metric("batch_backlog_requests") == 3

    await await_until(asks_gpus_only_for_the_open_ones)
    assert (await ask(gateway, "a")).is_success
    await client.batches.cancel(batch.id)


async def test_its_retries_leave_a_tenant_room_too(start_engine, start_gateway, shared, connect):
    models = [model_on(await start_engine()), model_on(name="down")]
    gateway = await start_gateway(*models, **shared)
    gateway.publish(models, [tenant("a", limits={"requestsPerMinute": 8})])
    client = await connect(gateway, "key-of-a")
    batch = await submit(client, numbered(4, model="down"))

    async def has_retried():
        return await gateway.metric("requests_total", status="503") > 4

    await await_until(has_retried)
    await ended(client, await submit(client, numbered(1, model="down"), window="2s"))
    assert (await ask(gateway, "a")).is_success
    await client.batches.cancel(batch.id)


@pytest.mark.parametrize("is_named", [False, True])
async def test_it_ends_when_its_key_is_revoked(serving, connect, is_named):
    _, gateway, engine = await serving(in_turn(echo, hang))
    kept, leaked = key_hash("kept"), key_hash("leaked")
    keys = {"keys": [{"name": "ci", "hash": leaked}]} if is_named else {"keyHashes": [kept, leaked]}
    gateway.publish(gateway._fleet, [tenant("a", **{"keyHashes": [kept]} | keys)])
    client = await connect(gateway, "kept")
    batch = await submit(await connect(gateway, "leaked"), numbered(3))
    await reaches(client, batch, lambda it: it.request_counts.completed == 1)
    other = await submit(client, numbered(1))
    gateway.publish(gateway._fleet, [tenant("a", keyHashes=[kept])])
    batch = await ended(client, batch)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "key_revoked")
    assert [len(it) for it in await results(client, batch)] == [1, 2]
    await await_until(lambda: engine.open_requests == 1)
    await reaches(client, other, lambda it: it.status == "in_progress")
    await client.batches.cancel(other.id)


async def test_requests_that_share_a_prefix_are_sent_together(serving, monkeypatch):
    monkeypatch.setattr(sending, "_OPEN_PER_POD", 1)
    client, _, engine = await serving()
    names = ["".join(it) for it in itertools.product("abc", "xyz", "12")]
    random.Random(0).shuffle(names)
    lines = [line(it, it[0] * 3000 + it[1] * 3000 + it[2]) for it in names]
    await ended(client, await submit(client, lines))
    sent = [it.json["messages"][0]["content"] for it in engine.requests]
    runs = [len(list(itertools.groupby(it[:size] for it in sent))) for size in (3000, 6000)]
    assert runs == [3, 9]


@pytest.mark.parametrize(
    ("handler", "status", "tries"),
    [
        (replies(400, {"error": {"message": "too long"}}), 400, 1),
        (replies(500, {"error": {"message": "it broke"}}), 500, 3),
        (in_turn(*[replies(429)] * 5, replies()), 200, 6),
        (in_turn(replies(500), replies()), 200, 2),
        (replies(body={"logprob": float("-inf")}), 200, 1),
    ],
)
async def test_only_what_may_pass_is_sent_again(serving, handler, status, tries):
    client, gateway, engine = await serving(handler)
    batch = await ended(client, await submit(client, numbered(1)))
    result = (await results(client, batch))[status != 200]["r0"]
    assert (batch.status, result["response"]["status_code"]) == ("completed", status)
    assert len(engine.requests) == tries
    assert (await usage_of(gateway))["(none)", "m"][0] == 1


async def test_it_waits_out_an_engine_that_is_down(serving):
    client, gateway, engine = await serving()
    await engine.stop()
    batch = await submit(client, numbered(2))

    async def has_tried_often():
        return await gateway.metric("requests_total", status="503") > 10

    await await_until(has_tried_often)
    await engine.start()
    assert (await ended(client, batch)).request_counts.completed == 2


async def test_large_answers_are_kept_whole(serving):
    sizes = {"a": 17_000_000, "b": 3_000_000, "c": 3_000_000}

    async def handler(request):
        text = b"x" * sizes[(await request.json())["input"]]
        return web.Response(body=b'{"text": "%b"}' % text, content_type="application/json")

    client, _, _ = await serving(handler)
    lines = [line(it, url="/v1/embeddings", input=it) for it in sizes]
    batch = await ended(client, await submit(client, lines, "/v1/embeddings"))
    output, _ = await results(client, batch)
    assert {name: len(it["response"]["body"]["text"]) for name, it in output.items()} == sizes


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
async def test_one_that_ends_early_keeps_its_answers(serving, monkeypatch, ending):
    client, gateway, engine = await serving(in_turn(echo, hang))
    batch = await submit(client, numbered(4))
    await reaches(client, batch, lambda it: it.request_counts.completed == 1)
    if ending == "cancelled":
        page = await gateway.http.get(gateway.admin_url + OVERVIEW_PATH, headers=ADMIN)
        [shown] = page.json()["batches"]
        assert (shown["id"], shown["status"], shown["total"]) == (batch.id, "in_progress", 4)
        await client.files.delete(batch.input_file_id)
        assert (await client.batches.cancel(batch.id)).status in ("cancelling", "cancelled")
    else:
        later = SimpleNamespace(time=lambda: batch.expires_at, monotonic=time.monotonic)
        monkeypatch.setattr(run, "time", later)
    batch = await ended(client, batch)
    output, errors = await results(client, batch)
    assert (batch.status, len(output)) == (ending, 1)
    assert {it["error"]["code"] for it in errors.values()} == {f"batch_{ending}"}
    assert await usage_of(gateway) == {("(none)", "m"): (1, 7, 2)}
    await await_until(lambda: not engine.open_requests)
    if ending == "expired":
        with pytest.raises(openai.BadRequestError, match="its status is expired"):
            await client.batches.cancel(batch.id)


async def test_results_stop_at_the_storage_limit(serving):
    handler = in_turn(replies(body={"text": "x" * 200_000}), hang)
    client, _, _ = await serving(handler, files_limit_bytes=100_000)
    batch = await ended(client, await submit(client, numbered(3)))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_limit_exceeded")
    assert [len(it) for it in await results(client, batch)] == [1, 2]


async def test_the_command(serving, tmp_path):
    async def handler(request):
        return await (replies(400) if b'"r3"' in await request.read() else echo)(request)

    client, gateway, _ = await serving(handler)
    (file := tmp_path / "night.jsonl").write_bytes(as_file(numbered(8, text="word " * 40)[::-1]))

    async def command(*flags):
        words = list(map(str, ["batch", file, "--url", gateway.url, *flags]))
        ran = await asyncio.to_thread(CliRunner().invoke, app, words, catch_exceptions=False)
        return ran.stderr, ran.exit_code

    said, status = await command()
    assert (status, "8 answered, 0 failed" in said) == (0, True)
    written = (tmp_path / "night.results.jsonl").read_text().splitlines()
    assert [json.loads(it)["custom_id"] for it in written] == [f"r{n}" for n in range(8)][::-1]
    assert "\n\n" not in said
    assert (await client.files.list()).data == [], "it gives the tenant's room back"

    file.write_bytes(as_file(numbered(5)))
    batch = await submit(client, file.read_bytes())
    said, status = await command("--resume", batch.id, "-o", tmp_path / "out")
    statuses = [
        json.loads(it)["response"]["status_code"]
        for it in (tmp_path / "out").read_text().splitlines()
    ]
    assert (status, statuses) == (1, [200, 200, 200, 400, 200])
    assert f"{file}:4: " in said
    assert len((await client.files.list()).data) == 3, "it deletes only what it made"

    file.write_bytes(as_file(numbered(1)) + b"oops\n")
    said, status = await command()
    assert (status, f"{file}:2: The line is not" in said) == (1, True)

    file.write_bytes(b"")
    assert "night.jsonl is empty" in (await command())[0]


async def test_the_command_says_once_why_requests_failed(serving, tmp_path):
    async def handler(request):
        if b'"r2"' in await request.read():
            return web.json_response({"error": {"message": "Too \x1blong."}}, status=400)
        return await asyncio.Event().wait()

    _, gateway, _ = await serving(handler)
    (file := tmp_path / "night.jsonl").write_bytes(as_file(numbered(4)))
    words = ["batch", str(file), "--url", gateway.url, "--window=3s"]
    said = (await asyncio.to_thread(CliRunner().invoke, app, words)).stderr
    assert [it for it in said.splitlines() if it.startswith(str(file))] == [
        f"{file}:1: The batch's window ended before this request was answered.",
        f"{file}:3: Too  long.",
    ]
