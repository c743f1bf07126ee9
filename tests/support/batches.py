"""Batch files for tests, and the official client, made to check every reply against its types."""

import csv
import json

import httpx
import openai

from tokenyard_gateway.tenancy.usage import USAGE_PATH
from tools.waiting import await_until

ADMIN = {"x-api-key": "admin"}
CHAT = "/v1/chat/completions"
ENDINGS = ("completed", "failed", "expired", "cancelled")


def line(custom_id, text=None, url=CHAT, **body):
    if url == CHAT:
        body = {"messages": [{"role": "user", "content": text or custom_id}], **body}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "m", **body}}


def numbered(count, **body):
    return [line(f"r{number}", **body) for number in range(count)]


def as_file(lines):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in lines).encode()


def client_of(gateway, key="none"):
    return openai.AsyncOpenAI(
        base_url=f"{gateway.url}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(verify=False, trust_env=False),
        _strict_response_validation=True,
    )


async def upload(client, content, **options):
    content = content if isinstance(content, bytes) else as_file(content)
    return await client.files.create(file=("input.jsonl", content), purpose="batch", **options)


async def submit(client, content, endpoint=CHAT, window="24h", **options):
    file = await upload(client, content)
    return await client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=window, **options
    )


async def reaches(client, batch, condition, timeout_s=60):
    async def look():
        now = await client.batches.retrieve(batch.id)
        assert not now.model_extra
        return now if condition(now) else None

    return await await_until(look, "the batch to get that far", timeout_s=timeout_s)


async def ended(client, batch, timeout_s=60):
    return await reaches(client, batch, lambda it: it.status in ENDINGS, timeout_s)


async def results(client, batch):
    """The output and the errors, each by `custom_id`. Fails if any is there twice."""
    files = []
    for file_id in batch.output_file_id, batch.error_file_id:
        content = (await client.files.content(file_id)).content if file_id else b""
        files.append([json.loads(each) for each in content.splitlines()])
    names = [each["custom_id"] for lines in files for each in lines]
    counts = batch.request_counts
    assert len(set(names)) == len(names) == counts.total
    assert [len(lines) for lines in files] == [counts.completed, counts.failed]
    return [{each["custom_id"]: each for each in lines} for lines in files]


async def usage_of(gateway):
    """Requests, prompt tokens and output tokens that were billed, by tenant and model."""
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
        page = await http.get(gateway.admin_url + USAGE_PATH, headers=ADMIN)
    sums = {}
    for row in csv.DictReader(page.raise_for_status().text.splitlines()):
        key, columns = (row["tenant"], row["model"]), ("requests", "prompt_tokens", "output_tokens")
        before = sums.get(key, (0, 0, 0))
        sums[key] = tuple(int(row[it]) + n for it, n in zip(columns, before, strict=True))
    return sums
