"""Requests' records, the overview, logs and traces."""

import asyncio
import json
import logging
import shlex

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.engines import SimulatedEngine
from tests.support.gateways import GatewayProcess
from tests.support.programs import require_program
from tests.support.scripted_engine import (
    DONE,
    USAGE,
    chunk,
    in_turn,
    model_on,
    replies,
    reset,
    streams,
)
from tests.support.tenants import as_, route, tenant
from tokenyard_core.wire.overview import Overview, TenantView
from tokenyard_core.wire.overview.merging import merged
from tokenyard_core.wire.request_record import AttemptRecord, RequestRecord
from tokenyard_gateway.admin import overview
from tokenyard_gateway.discovery.source import ServedModel, Standing
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.wake_calls import WakeCalls
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.telemetry.metrics import Metrics
from tokenyard_gateway.telemetry.request_log import MAX_RECORDS, RequestLog
from tokenyard_gateway.telemetry.tracing import Tracing
from tools.processes import free_port

ADMIN = {"x-api-key": "admin"}
ANSWER = streams(chunk("Hi"), chunk(finish="stop", usage=USAGE), DONE)
SECRET = "the private prompt"
CHAT = {"model": "m", "messages": [{"role": "user", "content": SECRET * 50}], "stream": True}


async def ask(gateway, **fields):
    reply = await gateway.http.post("/v1/chat/completions", json=CHAT | fields)
    return reply.headers["x-request-id"]


async def admin(gateway, path, **params):
    return await gateway.http.get(gateway.admin_url + path, params=params, headers=ADMIN)


async def test_a_story_has_each_try_its_candidates_and_no_prompt(fleet, caplog):
    script = in_turn(reset, ANSWER)
    gateway, _ = await fleet(script, script, model={"policy": "slo"}, admin_key="admin")

    with caplog.at_level(logging.INFO):
        retried, cached = await ask(gateway), await ask(gateway)

    reply = await admin(gateway, "/requests", id=retried)
    [record] = reply.json()
    lost, answered = record["tries"]
    assert (lost["outcome"], answered["outcome"], record["status"]) == ("lost", "ok", 200)
    assert {each["backend"] for each in lost["candidates"]} == {"pod-0", "pod-1"}
    assert lost["started_s"] <= answered["started_s"] <= record["ttft_s"] <= record["total_s"]
    assert (record["prompt_tokens"], record["output_tokens"]) == (7, 2)
    [[again]] = [it["tries"] for it in (await admin(gateway, "/requests", id=cached)).json()]
    assert again["candidates"][0]["cached_share"] > 0.8
    logged = [record.fields for record in caplog.records if record.name == "tokenyard.requests"]
    assert [(each["request_id"], each["tries"]) for each in logged] == [(retried, 2)]
    assert SECRET not in reply.text + caplog.text + json.dumps(logged)


async def test_an_engines_error_that_quotes_a_prompt_is_not_logged(fleet, caplog):
    error = streams(f'data: {{"error": {{"message": "{SECRET}", "code": 500}}}}\n\n'.encode())
    gateway, _ = await fleet(error, ANSWER)

    for _ in range(8):
        await ask(gateway)

    assert "Ejected pod-0" in caplog.text
    assert SECRET not in caplog.text


async def test_the_overview_counts_what_was_answered_and_what_was_refused(fleet):
    slo = {"slo_ttft_s": 30.0}
    gateway, _ = await fleet(in_turn(ANSWER, replies(500)), model=slo, admin_key="admin")
    await ask(gateway)
    failed, unknown = await ask(gateway), await ask(gateway, model="other")

    overview = (await admin(gateway, "/overview")).json()

    [model] = overview["models"]
    assert (model["traffic"]["attainment"], model["pods"][0]["state"]) == (0.5, "serving")
    assert [each["id"] for each in overview["notable"]] == [failed]
    assert (await admin(gateway, "/requests", id=unknown)).json()[0]["error"] == "model_not_found"
    assert (await admin(gateway, "/requests", id="never")).status_code == 404


def test_gateways_overviews_add_up_by_their_traffic():
    views = [TenantView("a", 3, 30, 0, 1.0), TenantView("a", 1, 10, 2, 0.0)]

    both = merged([Overview([], [view], {}, []) for view in views])

    assert (both.tenants, both.gateways) == ([TenantView("a", 4, 40, 2, 0.75)], 2)


@pytest.mark.parametrize(
    "route", ["GET /overview", "GET /requests?id=a", "GET /requests/search", "POST /chat"]
)
async def test_the_admin_key_guards_all_data_and_no_client_key_will_do(
    start_engine, start_gateway, route
):
    method, path = route.split()
    engine = await start_engine(ANSWER)
    for admin_key, status in ("admin", 401), (None, 403):
        gateway = await start_gateway(model_on(engine), api_keys=("client",), admin_key=admin_key)
        for headers in {}, {"x-api-key": "client"}:
            reply = await gateway.http.request(method, gateway.admin_url + path, headers=headers)
            assert reply.status_code == status
        assert (await gateway.http.request(method, path, headers=ADMIN)).status_code == 401
    assert not engine.requests


async def test_without_tracing_a_traceparent_passes_as_it_is(fleet):
    gateway, [engine] = await fleet(ANSWER)
    parent = f"00-{'a' * 32}-{'b' * 16}-01"

    await gateway.http.post("/v1/chat/completions", json=CHAT, headers={"traceparent": parent})

    assert engine.requests[0].headers["traceparent"] == parent


def test_a_real_receiver_gets_the_trace_and_json_logs_name_the_request(spawn, tmp_path):
    # otel-tui is the OpenTelemetry Collector with a screen, and `script` gives it a terminal.
    port, screen = free_port(), "stty cols 240 rows 80; exec setpriv --pdeathsig KILL "
    command = [require_program("otel-tui"), "--disable-internal-metrics", "--host=127.0.0.1"]
    command += [f"--http={port}", f"--grpc={free_port()}"]
    screen += shlex.join(map(str, command))
    receiver = spawn(["script", "-qfc", screen, "/dev/null"], env={"TERM": "xterm"})
    url = f"http://127.0.0.1:{port}"
    receiver.wait_until(lambda: httpx.get(url, trust_env=False), "OTLP", ignore=httpx.HTTPError)
    flags, env = ["--log-format=json", "--log-requests"], {"OTEL_EXPORTER_OTLP_ENDPOINT": url}
    env["NO_PROXY"] = env["no_proxy"] = "127.0.0.1"
    with (
        SimulatedEngine(tmp_path, "--speed", 100, model="m") as engine,
        GatewayProcess(tmp_path, [engine.url], *flags, env=env) as gateway,
    ):
        headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "x-request-id": "traced"}
        httpx.post(
            f"{gateway.url}/v1/chat/completions", json=CHAT, headers=headers, trust_env=False
        )
        assert gateway.stop() == 0

    receiver.wait_until(lambda: "tokenyard-gateway" in receiver.output(), "the trace to show")
    lines = list(map(json.loads, gateway.output().splitlines()))
    assert [line["status"] for line in lines if line.get("request_id") == "traced"] == [200]
    assert SECRET not in receiver.output() + gateway.output()


async def test_a_trace_continues_the_clients_and_has_a_span_for_each_step(start_engine, tmp_path):
    collector, engine = await start_engine(replies()), await start_engine(ANSWER)
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.backend.url}/v1/traces"}
    env["NO_PROXY"] = env["no_proxy"] = "127.0.0.1"

    def call():
        with GatewayProcess(tmp_path, [engine.backend.url], env=env) as gateway:
            headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
            url = f"{gateway.url}/v1/chat/completions"
            httpx.post(url, json=CHAT, headers=headers, trust_env=False).raise_for_status()
            gateway.stop()

    await asyncio.to_thread(call)

    [export] = collector.received
    [resource] = ExportTraceServiceRequest.FromString(export.body).resource_spans
    spans = {span.name: span for span in resource.scope_spans[0].spans}
    assert {span.trace_id.hex() for span in spans.values()} == {"a" * 32}
    assert spans["chat"].parent_span_id.hex() == "b" * 16
    assert spans["queue"].parent_span_id == spans["engine"].parent_span_id == spans["chat"].span_id
    assert spans["chat"].span_id.hex() in engine.requests[0].headers["traceparent"]
    assert SECRET.encode() not in export.body


@pytest.mark.parametrize(("tpot_s", "judged", "attainment"), [(None, 0, None), (1.0, 1, 0.5)])
async def test_unstreamed_answers_and_failures_are_both_judged_or_neither(
    fleet, tpot_s, judged, attainment
):
    slo = {"slo_ttft_s": 30.0, "slo_tpot_s": tpot_s}
    gateway, _ = await fleet(in_turn(replies(), replies(500)), model=slo, admin_key="admin")
    for _ in range(2):
        await ask(gateway, stream=False)

    [model] = (await admin(gateway, "/overview")).json()["models"]

    assert model["traffic"]["attainment"] == attainment
    for result in "met", "missed":
        assert await gateway.metric("slo_requests_total", result=result) == judged


@pytest.mark.parametrize(("outcome", "is_notable"), [("left", False), ("lost", True)])
def test_a_client_that_leaves_is_no_trouble(outcome, is_notable):
    tries = [AttemptRecord("pod", False, 0.0, None, 1.0, outcome, 0.1)]

    assert RequestRecord("id", 0.0, 499, "a", attempts=tries).is_notable == is_notable


@pytest.fixture
def fall_back(start_engine, start_gateway):
    """A tenant's request waits 0.1 s for a sleeping model, and is then answered by `spare`."""

    async def run(spare_ttft_s):
        spare = model_on(await start_engine(ANSWER), name="spare", slo_ttft_s=spare_ttft_s)
        main = ServedModel("main", (), may_sleep=True, slo_ttft_s=0.2)
        gateway = await start_gateway(admin_key="admin")
        gateway.publish([main, spare], [tenant("a")], [route("r", {"main": 1}, "spare")])
        body = CHAT | {"model": "r"}
        reply = await gateway.http.post("/v1/chat/completions", json=body, headers=as_("a"))
        return gateway, reply.raise_for_status().headers["x-request-id"]

    return run


async def test_a_fallbacks_latency_includes_the_time_lost_before_it(fall_back):
    gateway, request_id = await fall_back(spare_ttft_s=0.08)

    lost, answered = (await admin(gateway, "/requests", id=request_id)).json()

    assert (lost["model"], answered["model"], answered["met_slo"]) == ("main", "spare", False)
    assert 0.09 < answered["began_s"] <= answered["tries"][0]["started_s"] <= answered["ttft_s"]
    assert await gateway.metric("ttft_seconds_sum", model="spare") == answered["ttft_s"]


@pytest.mark.parametrize(("last", "is_error"), [(200, False), (502, True)])
async def test_a_trace_ends_as_its_last_fallback_did(start_engine, monkeypatch, last, is_error):
    collector = await start_engine(replies())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{collector.backend.url}/v1/traces")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tracing, failed = Tracing(), RequestRecord("id", 1.0, 503, "a", "main", error="no_ready_pod")

    tracing.end(tracing.begin("chat", {}), [failed, RequestRecord("id", 1.0, last, "a", "spare")])
    await asyncio.to_thread(tracing.close)

    [resource] = ExportTraceServiceRequest.FromString(collector.received[0].body).resource_spans
    [root] = [span for span in resource.scope_spans[0].spans if span.name == "chat"]
    assert (root.status.code == root.status.STATUS_CODE_ERROR) == is_error
    assert "error.type" not in {each.key for each in root.attributes}


async def test_a_request_that_falls_back_counts_once_for_its_tenant(fall_back):
    gateway, _ = await fall_back(spare_ttft_s=30.0)

    overview = (await admin(gateway, "/overview")).json()

    [own], (_, spare) = overview["tenants"], overview["models"]
    assert (own["requests_per_s"], own["attainment"]) == (spare["traffic"]["requests_per_s"], 1)


async def test_curves_have_no_value_for_the_time_that_is_forgotten():
    settings, now, rate = Settings(), 1000.0, 150
    model = LiveModel(ServedModel("m", ()), settings, Metrics().for_model("m"), WakeCalls())
    request_log = RequestLog(settings)
    for number in range(2 * MAX_RECORDS, 0, -1):
        request_log.add(RequestRecord("id", now - number / rate, 200, "a", "m"))

    [view] = (await overview.overview({"m": model}, [], {}, request_log, 0.0, now)).models

    rates = [step and round(step.requests_per_s) for step in view.history]
    assert rates == [None] * 33 + [rate] * 27


async def test_a_target_set_by_flag_has_a_models_default_attainment(fleet):
    gateway, _ = await fleet(ANSWER, slo_ttft_s=2.0, admin_key="admin")

    [model] = (await admin(gateway, "/overview")).json()["models"]

    assert model["slo_attainment"] == await gateway.metric("slo_attainment_target_ratio") == 0.9


@pytest.mark.parametrize(("wanted", "state"), [(0, "Asleep"), (1, "Starting")])
async def test_a_model_that_is_waking_is_not_asleep(start_gateway, wanted, state):
    model = ServedModel("m", (), may_sleep=True, standing=Standing(replicas={"l4/tp1": wanted}))
    gateway = await start_gateway(model, admin_key="admin")

    assert (await admin(gateway, "/overview")).json()["models"][0]["state"] == state
