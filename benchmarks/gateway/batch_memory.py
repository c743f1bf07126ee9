"""How far the largest batch raises a gateway's peak resident memory.

    python -m tools.isolation .venv/bin/python -m benchmarks.gateway.batch_memory

A new gateway takes a file of 200 MB, runs it and serves its results. Its engines hold each request
for a while, so that the gateway has as many open as it allows, running or waiting. They answer
with as much as they were sent, so that the results are as large as the input.
"""

import asyncio
import contextlib
import json
import random
import tempfile
import time
from pathlib import Path
from typing import IO

import openai
import uvloop
from aiohttp import web

from benchmarks.gateway.instant_engine import MODEL
from benchmarks.gateway.load import API_KEY
from benchmarks.gateway.proxies import tokenyard
from tests.support.file_servers import Minio
from tests.support.scripted_engine import DONE, chunk
from tools.processes import free_port

_FILE_BYTES = 200_000_000
_PODS = 8
_HOLD_S = 1.0
_PATH = "/v1/chat/completions"
_CASES = ((500, "a folder"), (50_000, "MinIO"))


async def _engine(request: web.Request) -> web.StreamResponse:
    if request.path != _PATH:
        return web.json_response({"data": [{"id": MODEL, "owned_by": "vllm"}]})
    tokens = len(await request.read()) // 4
    usage = {"prompt_tokens": tokens, "completion_tokens": tokens}
    reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await reply.prepare(request)
    await reply.write(chunk("word", role="assistant"))
    await asyncio.sleep(_HOLD_S)
    await reply.write_eof(chunk(" foo" * tokens, "stop", usage=usage) + DONE)
    return reply


def _write_input(file: IO[bytes], requests: int) -> None:
    """Half of each prompt is one of 20 system prompts."""
    draw, half = random.Random(0), (_FILE_BYTES // requests - 200) // 4
    systems = [draw.randbytes(half).hex() for _ in range(20)]
    for number in range(requests):
        turns = ("system", draw.choice(systems)), ("user", draw.randbytes(half).hex())
        body = {"model": MODEL, "messages": [{"role": a, "content": b} for a, b in turns]}
        line = {"custom_id": f"r{number}", "method": "POST", "url": _PATH, "body": body}
        file.write(json.dumps(line).encode().ljust(_FILE_BYTES // requests - 1) + b"\n")
    file.seek(0)


def _measure(requests: int, store: str, ports: list[int]) -> None:
    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        url, env = f"{folder}/files", {}
        if store == "MinIO":
            url, env = "s3://weights", running.enter_context(Minio(folder)).env
        backends = (f"--backend=127.0.0.1:{port}" for port in ports)
        gateway = running.enter_context(tokenyard(folder, *backends, f"--files={url}", env=env))
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{gateway.port}/v1", api_key=API_KEY)
        _write_input(file := running.enter_context((folder / "input").open("w+b")), requests)
        idle_mb, idle_s = gateway.peak_memory_mb(), gateway.cpu_s()

        file_id = client.files.create(file=file, purpose="batch").id
        uploaded_mb = gateway.peak_memory_mb()
        batch = client.batches.create(
            input_file_id=file_id, endpoint=_PATH, completion_window="24h"
        )
        while not batch.output_file_id:
            assert batch.status in ("validating", "in_progress", "finalizing"), batch
            time.sleep(1)
            batch = client.batches.retrieve(batch.id)
        with client.files.with_streaming_response.content(batch.output_file_id) as reply:
            assert sum(1 for _ in reply.iter_lines()) == requests
        rise_mb = gateway.peak_memory_mb() - idle_mb
        print(
            f"{requests:,} requests, in {store}: idle {idle_mb:.0f} MB, uploaded "
            f"+{uploaded_mb - idle_mb:.0f} MB, in all +{rise_mb:.0f} MB; "
            f"{gateway.cpu_s() - idle_s:.0f} s of CPU",
            flush=True,
        )


async def main() -> None:
    app = web.Application(client_max_size=2**26)
    app.router.add_route("*", "/{path:.*}", _engine)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    ports = [free_port() for _ in range(_PODS)]
    for port in ports:
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    for requests, store in _CASES:
        await asyncio.to_thread(_measure, requests, store, ports)


if __name__ == "__main__":
    uvloop.run(main())
