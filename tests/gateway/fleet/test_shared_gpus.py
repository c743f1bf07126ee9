"""Gateways in front of a real supervisor, whose simulated engines fit its GPU one at a time."""

import asyncio
import json
import sys
from dataclasses import replace

import msgspec
import psutil
import pytest

from tests.support.gateways import LocalGateway
from tests.support.host import KEY
from tests.support.host import Host as HostProcess
from tests.support.relay import Relay
from tests.support.tenants import route
from tokenyard_core.wire.admin_paths import OVERVIEW_PATH, REQUESTS_PATH
from tokenyard_core.wire.host import LEASE_S, Claim, Endpoint
from tokenyard_gateway.discovery.hosts import hosted_backend
from tokenyard_gateway.discovery.source import Host, ServedModel
from tokenyard_gateway.fleet.leases.host_costs import HostCosts
from tools.processes import free_port
from tools.waiting import await_until

PRICE = 3.0
ADMIN = {"x-api-key": "admin"}


def endpoint(name):
    port = free_port()
    command = [sys.executable, "-m", "tokenyard", "engine", f"--model={name}", f"--port={port}"]
    command += ["--speed=5"]
    return Endpoint(
        name=name, model=name, served_name=name, port=port, command=command, memory_share=0.8
    )


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with HostProcess(tmp_path_factory.mktemp("host")) as host:
        host.configure(*(msgspec.structs.replace(endpoint(it), wake_s=0.1) for it in "ab"))
        host.wait_until(
            lambda: [it.has_served for it in host.state().endpoints.values()] == [True, True],
            "both engines",
            timeout_s=120,
        )
        yield host


def running(host, name):
    lines = host.ask(name, "/metrics").text.splitlines()
    return next(it for it in lines if it.startswith("vllm:num_requests_running")).split()


def fleet(host, url=None):
    where = Host("h", url or host.url, PRICE)
    return [
        ServedModel(name, (hosted_backend(where, each, KEY, "h100/tp1"),), "simulated")
        for name, each in host.endpoints.items()
    ]


def gateway_for(host, **settings):
    return LocalGateway(fleet(host), admin_key="admin", **settings)


async def ask(gateway, model, **fields):
    body = {"model": model, "prompt": "words " * 400, "max_tokens": 4, "ignore_eos": True}
    return await gateway.http.post("/v1/completions", json=body | fields)


async def admin(gateway, path, **params):
    return (await gateway.http.get(gateway.admin_url + path, headers=ADMIN, params=params)).json()


def stream(gateway, model, tokens):
    body = {"model": model, "prompt": "a", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    return gateway.http.stream("POST", "/v1/completions", json=body)


async def test_a_wake_is_waited_for_recorded_and_counted_and_the_price_is_divided(host):
    async with gateway_for(host) as gateway:
        (await ask(gateway, "a")).raise_for_status()
        await await_until(lambda: gateway.metric("backend_cached_blocks", model="a"), "a prefix")
        wakes = await gateway.metric("shared_engine_wakes_total", model="a")
        (await ask(gateway, "b")).raise_for_status()
        assert await gateway.metric("backend_cached_blocks", model="a") == 0
        models = (await admin(gateway, OVERVIEW_PATH))["models"]
        pods = [(it["name"], pod["host"], pod["state"]) for it in models for pod in it["pods"]]
        assert pods == [("b", "h", "serving"), ("a", "h", "asleep")]
        assert sum(model["cost_per_hour"] for model in models) == pytest.approx(PRICE)

        reply = await ask(gateway, "a")
        assert reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        (record,) = await admin(gateway, REQUESTS_PATH, id=reply.headers["x-request-id"])
        (attempt,) = record["tries"]
        assert attempt["wake_s"] > 0.1
        assert attempt["candidates"][0]["wake_s"] > 0.1
        assert await gateway.metric("shared_engine_wakes_total", model="a") == wakes + 1
        assert await gateway.metric("shared_engine_awake", model="a", host="h") == 1


async def test_a_stream_keeps_its_engine_awake_while_another_gateways_stream_is_kept_alive(host):
    async with gateway_for(host) as first, gateway_for(host, keep_alive_s=0.2) as second:
        async with stream(first, "a", 5000) as running:
            lines = running.aiter_lines()
            await anext(lines)
            async with stream(second, "b", 4) as waiting:
                assert waiting.status_code == 200
                assert host.states()["b"] == "asleep"
                events = [line async for line in lines if line.startswith("data: {")]
                assert json.loads(events[-1][6:])["choices"][0]["finish_reason"] == "length"
                assert (await waiting.aread()).endswith(b"[DONE]\n\n")
        for gateway in first, second:
            for counter in "ejections_total", "retries_total", "resumes_total":
                assert await gateway.metric(counter) == 0


async def test_a_dead_gateways_lease_lapses_and_a_wait_that_times_out_is_not_charged(host):
    await asyncio.to_thread(host.wake, "a", gateway="dead")
    async with gateway_for(host, wake_timeout_s=LEASE_S / 20) as impatient:
        host.claim("dead", a=Claim(open=1))
        refusal = await ask(impatient, "b")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "wake_timeout")
        assert await impatient.metric("tenant_requests_total") == 0
    async with gateway_for(host) as gateway:
        (await ask(gateway, "b")).raise_for_status()


async def test_flex_work_gives_up_the_gpu_for_a_neighbours_request_and_still_ends_whole(host):
    async with gateway_for(host) as gateway:
        flex = asyncio.create_task(ask(gateway, "a", max_tokens=3000, service_tier="flex"))
        await await_until(lambda: "1.0" in running(host, "a"), "it to run")
        (await ask(gateway, "b")).raise_for_status()
        assert not flex.done()
        assert (await flex).json()["usage"]["completion_tokens"] == 3000
        assert await gateway.metric("evictions_total") == 1


async def test_flex_work_waits_for_its_targets_turn_where_an_online_request_falls_back(host):
    await asyncio.to_thread(host.wake, "b", gateway="other")
    host.claim("other", b=Claim(open=1))
    async with gateway_for(host, slo_ttft_s=0.2) as gateway:
        gateway.publish(fleet(host), [], [route("best", {"a": 1}, "b")])
        await await_until(lambda: gateway.metric("shared_engine_awake", model="b"), "its state")
        flex = asyncio.create_task(ask(gateway, "best", service_tier="flex"))
        assert (await ask(gateway, "best")).json()["model"] == "b"
        host.claim("other")
        assert (await flex).json()["model"] == "a"


async def test_cut_off_from_its_host_a_gateway_serves_on_and_a_sleep_costs_only_a_wait(host):
    with Relay(int(host.url.rpartition(":")[2])) as relay:
        async with LocalGateway(fleet(host, f"http://127.0.0.1:{relay.port}")) as gateway:
            (await ask(gateway, "a")).raise_for_status()
            with relay.down():
                (await ask(gateway, "a")).raise_for_status()
                await asyncio.to_thread(host.wake, "b", gateway="other")
                host.claim("other")
                refused = asyncio.create_task(ask(gateway, "a"))

                async def is_known_asleep():
                    return not await gateway.metric("shared_engine_awake", model="a")

                await await_until(is_known_asleep, "the engine to refuse it")
            (await refused).raise_for_status()
            assert await gateway.metric("ejections_total") == 0


async def test_requests_outlive_the_crash_of_their_only_engine(host):
    engines = psutil.Process(host.child.pid).children()
    [engine] = [each for each in engines if "--model=a" in each.cmdline()]
    async with gateway_for(host) as gateway, stream(gateway, "a", 3000) as streamed:
        lines = streamed.aiter_lines()
        await anext(lines)
        engine.suspend()
        # More than the retry budget.
        whole = [asyncio.create_task(ask(gateway, "a")) for _ in range(25)]

        async def are_all_sent():
            return await gateway.metric("backend_in_flight_requests", model="a") == 26

        await await_until(are_all_sent, "the engine to have them")
        engine.kill()
        (await ask(gateway, "b")).raise_for_status()
        events = [line async for line in lines if line.startswith("data: {")]
        assert json.loads(events[-1][6:])["choices"][0]["finish_reason"] == "length"
        assert {reply.status_code for reply in await asyncio.gather(*whole)} == {200}
        assert await gateway.metric("resumes_total") == 1


async def test_a_request_leaves_an_engine_that_will_not_start_once_another_can_serve(host):
    a, b = fleet(host)
    missing = msgspec.structs.replace(host.endpoints["a"], name="missing", port=free_port())
    stuck = hosted_backend(a.backends[0].hosted.host, missing, KEY, "h100/tp1")
    async with LocalGateway([replace(a, backends=(stuck,)), b]) as gateway:
        waiting = asyncio.create_task(ask(gateway, "a"))
        await await_until(lambda: gateway.metric("backend_in_flight_requests"), "it to wait")
        gateway.publish([replace(a, backends=(stuck, *a.backends)), b])
        assert (await waiting).headers["x-tokenyard-backend"] == "h/a"


async def test_a_request_that_waits_for_a_wake_is_held_if_its_model_is_scaled_to_zero(host):
    a, b = (replace(each, may_sleep=True) for each in fleet(host))
    missing = msgspec.structs.replace(host.endpoints["a"], name="missing", port=free_port())
    stuck = hosted_backend(a.backends[0].hosted.host, missing, KEY, "h100/tp1")
    async with LocalGateway([replace(a, backends=(stuck,)), b]) as gateway:
        waiting = asyncio.create_task(ask(gateway, "a"))
        await await_until(lambda: gateway.metric("backend_in_flight_requests"), "it to wait")
        gateway.publish([replace(a, backends=()), b])
        await await_until(lambda: gateway.metric("held_requests"), "it to be held")
        gateway.publish([a, b])
        (await waiting).raise_for_status()


@pytest.mark.parametrize(
    ("awake_s", "shares"),
    [
        ((0, 0), (0.5, 0.5)),
        ((100, 0), (0.9, 0.1)),
        ((75, 25), (0.7, 0.3)),
        ((100, 100), (0.5, 0.5)),
    ],
)
def test_engines_pay_for_what_they_hold_and_share_what_none_does(awake_s, shares):
    costs = HostCosts()
    for name, seconds in zip("ab", awake_s, strict=True):
        costs.add(name, 0.8)
        costs.report(name, 40.0, now=0.0)
        costs.report(name, 40.0 + seconds, now=100.0)
    assert (costs.share_of("a"), costs.share_of("b")) == pytest.approx(shares)
