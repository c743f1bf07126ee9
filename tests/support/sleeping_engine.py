"""A quick engine behind the sleep gate that vLLM gets. Give it a port, and perhaps an address.

GET /hold answers once the file named in its query exists.
"""

import asyncio
import json
import os
import subprocess
import sys
from types import SimpleNamespace

from tokenyard_runtime.guard.sleep import guarded


class Engine:
    async def sleep(self, level, mode):
        print(f"sleeps at level {level}, by {mode}", flush=True)

    async def wake_up(self):
        print("wakes", flush=True)


async def app(scope, _, send):
    if scope["path"] == "/hold":
        print("holds", flush=True)
        while not os.path.exists(scope["query"]):  # noqa: ASYNC110, ASYNC240
            await asyncio.sleep(0.01)
    about = {"pid": os.getpid(), "worker": WORKER.pid, "environment": dict(os.environ)}
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": json.dumps(about).encode()})


async def serve(reader, writer):
    method, target, _ = (await reader.readline()).decode().split()
    headers = []
    while line := (await reader.readline()).strip():
        name, _, value = line.partition(b": ")
        headers.append((name.lower(), value))

    async def send(message):
        if "status" in message:
            lines = b"".join(b"%s: %s\r\n" % each for each in message["headers"])
            writer.write(b"HTTP/1.0 %d -\r\n%s\r\n" % (message["status"], lines))
        writer.write(message.get("body", b""))

    path, _, query = target.partition("?")
    scope = {"type": "http", "method": method, "path": path, "query": query, "headers": headers}
    await GUARDED(scope | {"app": APP}, None, send)
    writer.close()


async def main():
    port, address, *_ = *sys.argv[1:], "127.0.0.1"
    await (await asyncio.start_server(serve, address, int(port))).serve_forever()


if __name__ == "__main__":
    APP = SimpleNamespace(state=SimpleNamespace(engine_client=Engine()))
    GUARDED = guarded(app, os.environ["TOKENYARD_ENGINE_API_KEY"])
    WORKER = subprocess.Popen(["sleep", "600"])
    asyncio.run(main())
