"""Input files as people save them, and what is said of bad ones."""

import codecs
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.batches import CHAT, as_file, ended, line, numbered, results, submit
from tokenyard_gateway.batches import plan
from tokenyard_gateway.batches.input_file import LineSplitter, read_request


@given(
    texts=st.lists(st.text("a\n\u2028\u0a00\u010aé🙂", min_size=1, max_size=8), max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n", "\r\n \t\r\n"]),
    ends_in_newline=st.booleans(),
    piece_bytes=st.integers(1, 300),
)
def test_a_file_reads_the_same_however_it_is_saved_and_cut(
    texts, encoding, newline, ends_in_newline, piece_bytes
):
    lines = [line(text) for text in texts]
    text = newline.join(json.dumps(it, ensure_ascii=False) for it in lines)
    text = "\ufeff" * ("16" in encoding) + text + newline * ends_in_newline
    data, splitter, found = text.encode(encoding), LineSplitter(10_000), []
    for at in range(0, len(data), piece_bytes):
        found += splitter.feed(data[at : at + piece_bytes])
    found += splitter.end()
    requests = [read_request(it.data, splitter.encoding, CHAT) for it in found]
    assert [it.custom_id for it in requests] == texts
    assert [json.loads(it.body) for it in requests] == [it["body"] for it in lines]
    assert [it.number for it in found] == [1 + n * newline.count("\n") for n in range(len(texts))]
    assert all(data[it.start :].startswith(it.data) for it in found)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
        lambda text: b"".join(codecs.BOM_UTF8 + it.encode() for it in text.splitlines(True)),
    ],
    ids=["by PowerShell", "joined from files with marks"],
)
async def test_such_a_file_runs(serving, saved):
    client, _, engine = await serving()
    lines = [line("é"), line("🙂")]
    batch = await ended(client, await submit(client, saved(as_file(lines).decode())))
    assert (await results(client, batch))[0].keys() == {"é", "🙂"}
    assert {it.json["messages"][0]["content"] for it in engine.requests} == {"é", "🙂"}


async def test_every_bad_line_is_named_and_nothing_runs(serving):
    client, _, engine = await serving(max_body_bytes=2000)
    bad = [
        (b'{"custom_id": "cut\n', "not one whole JSON object"),
        (as_file([line("r0")]), "Line 1 has the custom_id 'r0' too"),
        (as_file([line(7)]), "'custom_id' must be a string"),
        (as_file([line("a") | {"method": "GET"}]), "'method' must be"),
        (as_file([line("b", url="/v1/embeddings")]), "must be the batch's endpoint"),
        (as_file([line("c") | {"body": "text"}]), "'body' must be a JSON object"),
        (as_file([line("d", model="n")]), "The model 'n' does not exist"),
        (as_file([line("e", stream=True)]), "Leave 'stream' out"),
        (as_file([line("é")]).decode().encode("cp1252"), "Save the file as UTF-8"),
        (as_file([line("n", temperature=float("nan"))]), "JSON has no NaN"),
        (b"# Tonight's requests\n", "has no comments"),
        (as_file([[line("f")]]), "JSON array"),
        (as_file([line("g"), line("h")]).replace(b"\n", b"\r", 1), "carriage return"),
        (b'{"body":' + b"[" * 1900 + b"\n", "not one whole JSON object"),
        (as_file([line("i", "long " * 400)]), "over 2,000 bytes"),
    ]
    content = as_file(numbered(1)) + b"\n" + b"".join(data for data, _ in bad)
    batch = await ended(client, await submit(client, content))
    assert (batch.status, batch.output_file_id, engine.requests) == ("failed", None, [])
    assert [it.line for it in batch.errors.data] == list(range(3, 3 + len(bad)))
    for error, (_, cause) in zip(batch.errors.data, bad, strict=True):
        assert cause in error.message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n \n", "has no requests"),
        (gzip.compress(as_file(numbered(1)), mtime=0), "gzip"),
        (json.dumps(numbered(2), indent=1).encode(), "JSON array"),
        (json.dumps(line("a"), indent=1).encode(), "spread over several lines"),
        (b"```json\n" + as_file(numbered(1)) + b"```\n", "Markdown fence"),
        (as_file(numbered(4)), "may have 3 requests"),
    ],
    ids=["blank", "packed", "an array", "indented", "fenced", "long"],
)
async def test_a_file_that_is_wrong_as_a_whole(serving, monkeypatch, content, cause):
    monkeypatch.setattr(plan, "MAX_REQUESTS", 3)
    client, _, _ = await serving()
    batch = await ended(client, await submit(client, content))
    [error] = batch.errors.data
    assert cause in error.message
