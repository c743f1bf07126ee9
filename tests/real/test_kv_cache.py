"""Two real vLLM servers and a real Redis.

vLLM's own prefix caching is off, since it would hide a wrong block. Their host memory holds only
about two prompts. The truth is what a server says when it has found nothing in any cache.
"""

import contextlib
import itertools
import json
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.gateways import LocalGateway
from tests.support.programs import required
from tests.support.redis import RedisServer
from tokenyard_core.engines import ENGINES
from tokenyard_gateway.discovery.source import Backend, ServedModel
from tokenyard_kvcache.store import LIFETIME_S, ONE_OFF_PENALTY_S
from tools.cpu_vllm.caching import JOINED, cached_server
from tools.waiting import await_until, wait_until

BLOCK, PROMPT = 32, 200
CACHED = PROMPT // BLOCK * BLOCK
OPTIONS = [
    *("--no-enable-prefix-caching", f"--block-size={BLOCK}", "--max-model-len=512"),
    *("--num-gpu-blocks-override=24", "--enable-lora", "--max-lora-rank=8"),
]
_seeds = itertools.count()


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), "--requirepass", "secret") as server:
        server.public_url = server.url
        server.url = server.url.replace("//", "//:secret@")
        yield server


@pytest.fixture(scope="module")
def servers(redis, tmp_path_factory):
    env = {"TOKENYARD_KV_PASSWORD": "secret", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    folder = tmp_path_factory.mktemp("vllm")
    with contextlib.ExitStack() as running:
        with required():
            pair = [
                cached_server(folder, redis.public_url, "20Mi", *OPTIONS, is_nested=nested, **env)
                for nested in (False, True)
            ]
        for server in pair:
            running.enter_context(server)
        for server in pair:
            server.wait_ready()
            server.wait_until(lambda s=server: JOINED in s.output(), "the tier to join")
        yield pair
        assert not any("The KV cache failed" in server.output() for server in pair)


def new_prompt(tokens=PROMPT):
    return random.Random(next(_seeds)).choices(range(100, 20_000), k=tokens)


def body(prompt, **fields):
    fixed = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    return {"model": "smol", "prompt": prompt, **fixed, **fields}


def outcome(reply):
    """The tokens, and how much of the prompt was cached."""
    answer = reply.raise_for_status().json()
    details = answer["usage"]["prompt_tokens_details"] or {}
    return answer["choices"][0]["token_ids"], details.get("cached_tokens", 0)


def post(server, path, fields, timeout=120):
    return httpx.post(server.url + path, json=fields, timeout=timeout, trust_env=False)


def ask(server, prompt, **fields):
    return outcome(post(server, "/v1/completions", body(prompt, **fields)))


def computed(server, redis, prompt=None, **fields):
    """A prompt and its true answer, once all of it is in Redis."""
    prompt, before = prompt or new_prompt(), redis.client().dbsize()
    tokens, cached = ask(server, prompt, **fields)
    assert cached == 0
    wait_until(lambda: redis.client().dbsize() >= before + len(prompt) // BLOCK, "the saves")
    return prompt, tokens


def stats(server):
    return ENGINES["vllm"].read_stats(httpx.get(f"{server.url}/metrics", trust_env=False).text)


def test_what_a_computed_b_serves_from_redis_and_then_from_host_memory(servers, redis):
    a, b = servers
    prompt, truth = computed(a, redis)

    assert ask(b, prompt) == ask(b, prompt) == (truth, CACHED)

    wait_until(lambda: stats(b).hit_tokens == {"gpu": 0, "host": CACHED, "redis": CACHED}, "hits")
    tiers = stats(b).tiers
    assert tiers.read_bytes == CACHED * tiers.token_bytes == stats(a).tiers.written_bytes
    assert tiers.host_tokens == 20 * 2**20 // (BLOCK * tiers.token_bytes) * BLOCK
    assert not list(Path("/dev/shm").glob("vllm_offload_*"))


def test_a_request_can_limit_what_is_fetched(servers, redis):
    a, b = servers
    prompt, truth = computed(a, redis)

    assert ask(b, prompt, kv_transfer_params={"max_fetch_tokens": 64}) == (truth, 64)
    post(b, "/v1/completions", body(prompt, vllm_xargs={"kv_transfer_params": "nonsense"}))
    assert ask(b, prompt) == (truth, CACHED)


def test_one_off_prompts_leave_host_memory_and_redis_first(servers, redis):
    a, _ = servers
    one_off, from_host = {"one_off_from": 0}, {"max_fetch_tokens": 0}
    session, truth = computed(a, redis)
    client = redis.client()
    earlier = set(client.keys())

    for _ in range(stats(a).tiers.host_tokens // CACHED + 1):
        last, _ = computed(a, redis, kv_transfer_params=one_off)

    assert ask(a, last, kv_transfer_params=from_host)[1] == CACHED
    assert ask(a, session, kv_transfer_params=from_host) == (truth, CACHED)
    assert min(map(client.ttl, set(client.keys()) - earlier)) <= LIFETIME_S - ONE_OFF_PENALTY_S


def test_another_salt_never_hits(servers, redis):
    a, b = servers
    prompt, truth = computed(a, redis, cache_salt="one")

    assert ask(b, prompt, cache_salt="two") == (truth, 0)
    assert ask(b, prompt, cache_salt="one") == (truth, CACHED)


def write_adapter(folder, seed):
    source, tensors, data = random.Random(seed), {}, b""
    for name, shape in ("A", [8, 576]), ("B", [192, 8]):
        count = shape[0] * shape[1]
        values = struct.pack(f"<{count}f", *(source.gauss(0, 0.5) for _ in range(count)))
        entry = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data + values)]}
        tensors[f"base_model.model.model.layers.0.self_attn.v_proj.lora_{name}.weight"] = entry
        data += values
    header = json.dumps(tensors).encode().ljust(512)
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(struct.pack("<Q", 512) + header + data)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def test_an_adapter_is_shared_only_at_a_content_addressed_path(servers, redis, tmp_path):
    def load(server, name, path):
        fields = {"lora_name": name, "lora_path": path}
        post(server, "/v1/load_lora_adapter", fields).raise_for_status()

    a, b = servers
    for server in servers:
        load(server, "same", write_adapter(tmp_path / ("0" * 32), seed=0))
    for seed, server in enumerate(servers):
        load(server, "moved", write_adapter(tmp_path / (str(seed) * 32), seed))
        load(server, "overwritten", write_adapter(tmp_path / "latest", seed))
    prompt, truth = computed(a, redis, new_prompt(70), model="same")
    computed(a, redis, prompt, model="moved")
    ask(a, prompt, model="overwritten")

    assert ask(b, prompt, model="same") == (truth, 64)
    new_truth, cached = ask(b, prompt, model="moved")
    assert (new_truth != truth, cached) == (True, 0)
    assert ask(b, prompt, model="overwritten") == (new_truth, 0)


def corrupt(redis):
    for key in redis.client().keys("tokenyard:kv1:*"):
        if redis.client().strlen(key) > 1000 and key[-1] % 2:
            redis.client().setrange(key, 1000, bytes(100_000))
    return contextlib.nullcontext()


def flush(redis):
    redis.client().flushall()
    return contextlib.nullcontext()


@contextlib.contextmanager
def kill(redis):
    redis.kill()
    yield
    redis.start()


@pytest.mark.parametrize("fault", [corrupt, flush, RedisServer.frozen, kill])
def test_a_fault_of_redis_under_load_changes_no_answer(servers, redis, fault):
    a, b = servers
    cases = [computed(a, redis, new_prompt(100)) for _ in range(4)]

    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(ask, b, prompt) for prompt, _ in cases[:2]]
        with fault(redis):
            answers += [threads.submit(ask, b, prompt) for prompt, _ in cases[2:]]
            assert [each.result()[0] for each in answers] == [truth for _, truth in cases]

    # Both find Redis again, and fill it with what they hold.
    for server in servers:
        redis.client().flushall()
        wait_until(
            lambda s=server: ask(s, cases[3][0]) and redis.client().dbsize() >= 3, "a refill"
        )


def test_requests_that_are_preempted_or_aborted_leave_only_true_blocks(servers, redis):
    a, b = servers
    # Four of these fit the engine's 24 blocks at first, and then outgrow them.
    cases = [computed(a, redis, new_prompt(156), max_tokens=12) for _ in range(4)]
    cases += [computed(a, redis, new_prompt(90), max_tokens=12)]
    with pytest.raises(httpx.ReadTimeout):
        post(b, "/v1/completions", body(cases[0][0], max_tokens=300), timeout=0.05)

    with ThreadPoolExecutor(5) as threads:
        answers = list(threads.map(lambda case: ask(b, case[0], max_tokens=12)[0], cases))

    assert answers == [truth for _, truth in cases]
    page = httpx.get(f"{b.url}/metrics", trust_env=False).text
    assert ENGINES["vllm"].read_metric(page, "vllm:num_preemptions_total") > 0


async def test_a_prefill_and_a_decode_server_answer_as_one_does(servers):
    prefill, decode = (Backend(name, it.url) for name, it in zip("pd", servers, strict=True))
    model = ServedModel(
        "smol", (decode,), prefill=ServedModel("smol", (prefill,)), min_prefill_tokens=64
    )
    prompt = new_prompt()
    truth, _ = ask(servers[0], prompt, cache_salt="alone")
    async with LocalGateway([model]) as gateway:
        reply = await gateway.http.post("/v1/completions", json=body(prompt))

        assert outcome(reply) == (truth, CACHED)
        assert reply.headers["x-tokenyard-backend"] == "d"
        assert await gateway.metric("hand_overs_total", result="done") == 1
        await await_until(
            lambda: gateway.metric("engine_cache_hit_tokens_total", backend="d", tier="redis"),
            "the hits to show under the common name",
        )
