"""A batch on real vLLM, with its files in a real MinIO, while a gateway and an engine die."""

import contextlib

from openai.types.chat import ChatCompletion

from tests.support.batches import client_of, ended, line, reaches, results, submit, usage_of
from tests.support.file_servers import Minio
from tests.support.gateways import GatewayProcess
from tools.waiting import await_until

REQUESTS, ANSWER_TOKENS = 20, 24


async def test_every_request_is_answered_and_billed_once(start_vllm, redis_server, tmp_path):
    # Two at a time, so that answers come one after another and the kills fall between them.
    servers = start_vllm("--max-num-seqs=2", count=2)
    async with contextlib.AsyncExitStack() as running:
        minio = running.enter_context(Minio(tmp_path))
        env = minio.env | {"TOKENYARD_ADMIN_KEY": "admin"}
        flags = "--files=s3://weights/batches", f"--redis={redis_server.url}"
        gateways, clients = [], []
        for name in "first", "second":
            own = f"--state-dir={tmp_path / name}"
            gateway = GatewayProcess(tmp_path, [it.url for it in servers], *flags, own, env=env)
            gateways.append(running.enter_context(gateway))
            clients.append(await running.enter_async_context(client_of(gateway)))
        (first, second), (maker, client) = gateways, clients
        options = {
            "model": "smol",
            "max_tokens": ANSWER_TOKENS,
            "ignore_eos": True,
            "temperature": 0,
        }
        lines = [line(f"r{n}", f"Count up from {n}.", **options) for n in range(REQUESTS)]

        batch = await submit(maker, lines)
        await reaches(client, batch, lambda it: it.request_counts.completed, timeout_s=300)
        first.kill()
        await await_until(lambda: second.metric("batch_requests_total"), timeout_s=300)

        def is_busy(server):
            backend = server.url.removeprefix("http://")
            return second.metric("engine_running_requests", backend=backend)

        (await await_until(lambda: next(filter(is_busy, servers), None))).kill()
        batch = await ended(client, batch, timeout_s=600)

        output, errors = await results(client, batch)
        assert (batch.status, errors) == ("completed", {})
        assert output.keys() == {it["custom_id"] for it in lines}
        assert 0 < second.metric("batch_requests_total") < REQUESTS
        assert second.metric("ejections_total")
        bodies = [it["response"]["body"] for it in output.values()]
        usages = [ChatCompletion.model_validate(it, strict=True).usage for it in bodies]
        assert {it.completion_tokens for it in usages} == {ANSWER_TOKENS}
        tokens = sum(it.prompt_tokens for it in usages), ANSWER_TOKENS * REQUESTS
        assert (batch.usage.input_tokens, batch.usage.output_tokens) == tokens
        assert await usage_of(second) == {("(none)", "smol"): (REQUESTS, *tokens)}
