import asyncio
import logging
import re

import pytest
from aiohttp import web

from tests.support.scripted_engine import DONE, chunk, in_turn, model_on, reset, streams
from tests.support.tenants import as_, ask, tenant
from tokenyard_core.wire.sidecar import AdapterRef
from tokenyard_gateway.discovery.source import ServedAdapter
from tokenyard_gateway.protocol.endpoints import POST_ENDPOINTS, Api

ANN, BOB = tenant("ann", models=["m"]), tenant("bob", models=["other"])
GUARDED = {"guards_media": True}
STORED = {"stored_responses": True}


def storing():
    """A pod with vLLM's store, which names a response by the body's `request_id`."""
    store = set()

    async def handler(request):
        if request.path.startswith("/v1/responses/"):
            wanted = request.path.split("/")[3]
            return web.json_response({"id": wanted}, status=200 if wanted in store else 404)
        body = await request.json() if request.content_type == "application/json" else {}
        store.add(made := body.get("request_id", f"resp_{len(store)}"))
        return web.json_response({"id": made})

    return handler


def every_route(http, response_id, headers):
    for path, endpoint in POST_ENDPOINTS.items():
        if endpoint.api is Api.AUDIO:
            yield http.post(path, data={"model": "m"}, files={"file": b"RIFF"}, headers=headers)
        else:
            yield http.post(path, json={"model": "m"}, headers=headers)
    yield http.get("/v1/models/m", headers=headers)
    yield http.get(f"/v1/responses/{response_id}", headers=headers)
    yield http.post(f"/v1/responses/{response_id}/cancel", headers=headers)


async def raw(gateway, head, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(
        b"%b\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (head, len(body), body)
    )
    reply = await reader.read()
    writer.close()
    return int(reply.split()[1])


async def test_every_route_refuses_no_key_a_revoked_key_and_another_tenants(
    serve, start_engine, caplog
):
    caplog.set_level(logging.DEBUG, "tokenyard_gateway")
    engine = await start_engine(storing())
    engine.routes.clear()
    gone = tenant("gone")
    engines = {"m": engine, "other": await start_engine()}
    gateway = await serve(engines, [ANN, BOB, gone], model=STORED | GUARDED)
    assert (await ask(gateway, "gone")).is_success
    gateway.change([ANN, BOB, tenant("gone", keyHashes=[])])
    made = (await ask(gateway, "ann", path="/v1/responses")).json()["id"]
    for headers in as_("ann"), {"x-api-key": "key-of-ann"}:
        assert {(await each).status_code for each in every_route(gateway.http, made, headers)} == {
            200
        }

    engine.received.clear()
    for headers, status in ({}, 401), (as_("gone"), 401), (as_("bob"), 404):
        for request in every_route(gateway.http, made, headers):
            assert (await request).status_code == status
    for headers in {}, as_("gone"):
        for path in "/v1/models", "/v1/models/", "/openapi.json", "/metrics", "/usage.csv":
            assert (await gateway.http.get(path, headers=headers)).status_code == 401
    assert engine.received == []
    assert (await gateway.http.get("/health")).is_success
    assert "key-of" not in caplog.text + await gateway.metrics()


async def test_a_tenant_cannot_tell_anothers_model_from_none(serve, start_engine):
    engines = {"m": await start_engine(), "other": await start_engine()}
    gateway = await serve(engines, [ANN, BOB])
    listed = await gateway.http.get("/v1/models", headers=as_("ann"))
    assert [card["id"] for card in listed.json()["data"]] == ["m"]
    hidden = await ask(gateway, "ann", "other")
    assert "other" not in (await ask(gateway, "ann", "othe")).text
    gateway.publish([model_on(engines["m"])], [ANN])
    assert (await ask(gateway, "ann", "other")).text == hidden.text


async def test_a_request_without_a_model_gets_the_only_one_that_its_tenant_has(serve, start_engine):
    engines = {"m": await start_engine(), "other": await start_engine()}
    gateway = await serve(engines, [BOB, tenant("none", models=[])])
    assert (await ask(gateway, "bob", None)).is_success
    assert engines["other"].requests[0].json["model"] == "other"
    gateway.publish([model_on(engines["m"])], [BOB, tenant("none", models=[])])
    assert [(await ask(gateway, who, None)).status_code for who in ("bob", "none")] == [400, 400]


async def test_adapters_are_allowed_one_by_one_and_hide_their_base(serve, start_engine):
    adapters = {"adapters": (ServedAdapter(AdapterRef("tuned", "1", "hf://a/b")),)}
    tenants = [tenant("base", models=["secret"]), tenant("tuner", models=["tuned"]), tenant("all")]
    gateway = await serve({"secret": await start_engine()}, tenants, model=adapters)
    for name in "tuned", "tuned@1", "secret:tuned@1":
        assert (await ask(gateway, "base", name)).status_code == 404
    assert (await ask(gateway, "tuner", "secret")).status_code == 404
    told = [
        await ask(gateway, "tuner", "tuned"),
        await ask(gateway, "tuner", "tuned", "/v1/responses", previous_response_id="a"),
        await gateway.http.get("/v1/models", headers=as_("tuner")),
    ]
    assert [each.status_code for each in told] == [503, 400, 200]
    assert all("tuned" in each.text and "secret" not in each.text for each in told)
    assert (await gateway.http.get("/v1/models/tuned", headers=as_("all"))).json()[
        "parent"
    ] == "secret"


async def test_path_tricks_reach_nothing(serve, start_engine):
    engine = await start_engine()
    gateway = await serve({"m": engine}, [ANN, BOB], model=STORED)
    paths = [
        b"/health/../v1/chat/completions",
        b"/health%2f..%2fv1/chat/completions",
        b"/health?/../v1/chat/completions",
        b"//v1/chat/completions",
        b"/v1/chat/completions/",
        b"/v1/chat/completions;x",
        b"/v1/%63hat/completions",
        b"/v1/models/other/../m",
        b"/v1/models/%6d",
        b"/v1/responses/..%2f..%2fv1%2fload_lora_adapter",
        b"/v1/responses/x/../../completions",
    ]
    for path in paths:
        for method in b"GET", b"POST":
            for key in b"", b"\r\nx-api-key: key-of-bob":
                head = b"%b %b HTTP/1.1%b" % (method, path, key)
                status = await raw(gateway, head, b'{"model": "m"}')
                assert status in (401, 404, 405) or path.startswith(b"/health?"), head
    assert engine.received == []


@pytest.mark.parametrize("second", [b'"model"', b'"mod\\u0065l"'])
@pytest.mark.parametrize("tail", [b"", b', "lenient": NaN'])
async def test_an_engine_gets_one_model_field_the_one_that_was_checked(
    serve, start_engine, second, tail
):
    engines = {"m": await start_engine(), "other": await start_engine()}
    gateway = await serve(engines, [ANN])
    for first, last, status in (b"m", b"other", 404), (b"other", b"m", 200):
        body = b'{"model": "%b", "priority": -9, %b: "%b", "pri\\u006frity": -9%b}'
        body %= (first, second, last, tail)
        reply = await gateway.http.post("/v1/completions", content=body, headers=as_("ann"))
        assert reply.status_code == status
    [sent] = engines["m"].requests
    assert sent.json["model"] == "m"
    assert not re.search(rb"other|-9", sent.body)
    assert engines["other"].requests == []


async def test_a_form_reaches_its_engine_with_only_the_fields_that_were_read(serve, start_engine):
    gateway = await serve({"m": (engine := await start_engine())}, [ANN])
    parts = [
        b'name="model"\r\n\r\nm',
        b"name*=utf-8''model\r\n\r\nother",
        b'name="vllm_xargs"\r\n\r\n{}',
        b'name="file"; filename="a b.wav"\r\ncontent-type: audio/wav\r\n\r\nRI\r\nFF',
    ]
    form = b"".join(b"--x\r\ncontent-disposition: form-data; %b\r\n" % each for each in parts)
    headers = as_("ann") | {"content-type": "multipart/form-data; boundary=x"}
    await gateway.http.post("/v1/audio/transcriptions", content=form + b"--x--", headers=headers)
    [sent] = engine.requests
    boundary = sent.headers["content-type"].split("=")[1].encode()
    assert sent.body.replace(boundary, b"x") == (
        b'--x\r\ncontent-disposition: form-data; name="model"\r\n\r\nm\r\n'
        b'--x\r\ncontent-disposition: form-data; name="file"; filename="a_b.wav"\r\n'
        b"content-type: audio/wav\r\n\r\nRI\r\nFF\r\n--x--\r\n"
    )


async def test_keys_are_required_from_the_first_tenant_on_and_the_installs_own_is_free(
    serve, start_engine
):
    engines = {"m": await start_engine()}
    gateway = await serve(engines)
    assert (await ask(gateway, None)).is_success
    twin = tenant("twin", keyHashes=ANN.spec.key_hashes)
    for tenants in [BOB], [], [ANN, twin]:
        gateway.change(tenants)
        assert [(await ask(gateway, who)).status_code for who in (None, "ann")] == [401, 401]

    gateway = await serve(engines, [BOB], api_keys=("key-of-install",))
    assert (await ask(gateway, "install", priority=-1, cache_salt="mine")).is_success
    assert engines["m"].requests[-1].json.items() >= {"priority": -1, "cache_salt": "mine"}.items()


async def test_claude_codes_header_names_a_session(start_engine, start_gateway):
    engines = [await start_engine() for _ in range(4)]
    gateway = await start_gateway()
    gateway.publish([model_on(*engines, policy="session")], [tenant("ops", maySteer=True)])

    async def pods(header):
        replies = [await ask(gateway, "ops", headers={header: str(n)}) for n in range(12)]
        return [reply.headers["x-tokenyard-backend"] for reply in replies]

    by_claude_code = await pods("X-Claude-Code-Session-Id")
    assert by_claude_code == await pods("x-session-id")
    assert len(set(by_claude_code)) > 1


async def test_only_a_tenant_that_may_steer_can(start_engine, start_gateway):
    engines = [await start_engine() for _ in range(4)]
    gateway = await start_gateway()
    gateway.publish([model_on(*engines, policy="session")], [ANN, tenant("ops", maySteer=True)])
    steering = {"priority": -5, "vllm_xargs": {"a": 1}, "routed_dp_rank": 1, "session_id": "s"}
    reaching = {"request_id": "resp_1", "rid": "r", "lora_path": "x", "extra_key": "k"}
    for who, kept, pods in ("ann", {}, 1), ("ops", steering, 4):
        used = set()
        for number in range(24):
            headers = {"x-session-id": str(number), "x-vllm-priority": "-9"}
            reply = await ask(
                gateway, who, headers=headers, user=str(number), **steering, **reaching
            )
            used.add(name := reply.headers["x-tokenyard-backend"])
        sent = next(each for each in engines if each.name == name).requests[-1]
        assert {k: v for k, v in sent.json.items() if k in steering | reaching} == kept
        assert not {"x-session-id", "x-vllm-priority"} & sent.headers.keys()
        assert len(used) == pods


async def test_salts_differ_by_tenant_and_agree_across_gateways_and_apis(
    serve, start_engine, tmp_path
):
    engine = await start_engine()
    tenants = [ANN, tenant("cy"), tenant("di", cacheGroup="ann"), tenant("ed", cacheGroup="ann")]
    first = await serve({"m": engine}, tenants, state_dir=tmp_path)
    second = await serve({"m": engine}, tenants, model=GUARDED, state_dir=tmp_path)
    elsewhere = await serve({"m": engine}, tenants, state_dir=tmp_path / "other")

    async def salt(gateway, who, **options):
        assert (await ask(gateway, who, **options)).is_success
        return engine.requests[-1].json["cache_salt"]

    anns = await salt(first, "ann")
    for path, endpoint in POST_ENDPOINTS.items():
        if endpoint.runs_model and endpoint.api is not Api.AUDIO:
            assert await salt(second, "ann", path=path, cache_salt=None) == anns
    assert await salt(first, "di") == await salt(second, "ed")
    others = [
        await salt(first, "cy"),
        await salt(first, "di"),
        await salt(elsewhere, "ann"),
        await salt(first, "cy", cache_salt=anns),
        await salt(first, "ann", cache_salt="user-1"),
        await salt(first, "ann", cache_salt="user-2"),
    ]
    assert len({anns, *others}) == 7
    assert (tmp_path / "tenant-secret").stat().st_mode & 0o077 == 0


async def test_a_route_that_would_ignore_the_salt_is_refused_to_tenants(serve, start_engine):
    engine = await start_engine()
    gateway = await serve({"m": engine}, [ANN], api_keys=("key-of-admin",))
    refusal = await ask(gateway, "ann", path="/v2/embed")
    assert (refusal.status_code, "Use /v1/embeddings" in refusal.text) == (400, True)
    assert not engine.requests
    assert (await ask(gateway, "admin", path="/v2/embed")).is_success


async def test_the_routers_index_is_salted_too(start_engine, start_gateway):
    gateway = await start_gateway()
    gateway.publish([model_on(await start_engine())], [ANN, tenant("cy")])
    counts = []
    for who in "ann", "ann", "cy":
        await ask(gateway, who, messages=[{"role": "user", "content": "x" * 1000}])
        counts.append(await gateway.metric("backend_cached_blocks"))
    assert counts[0] > 0
    assert counts == [counts[0], counts[0], 2 * counts[0]]


async def test_a_resumed_stream_keeps_its_salt(start_engine, start_gateway):
    script = in_turn(streams(chunk("Hi"), reset), streams(chunk(" there", "stop"), DONE))
    engines = [await start_engine(script), await start_engine(script)]
    gateway = await start_gateway()
    gateway.publish([model_on(*engines)], [ANN])
    assert "there" in (await ask(gateway, "ann", stream=True, priority=-1)).text
    first, second = (each.requests[0].json for each in engines)
    assert first["cache_salt"] == second["cache_salt"]
    assert "priority" not in first | second


async def test_a_stored_response_is_its_tenants_alone_on_every_gateway(serve, start_engine):
    engines, tenants = {"m": await start_engine(storing())}, [ANN, tenant("cy", maySteer=True)]
    options = {"model": STORED, "tenant_secret": "s" * 32, "api_keys": ("key-of-install",)}
    first, second = (
        await serve(engines, tenants, **options),
        await serve(engines, tenants, **options),
    )
    made = (await ask(first, "ann", path="/v1/responses")).json()["id"]
    assert (await ask(first, "cy", path="/v1/responses", request_id=made)).json()["id"] != made
    for gateway in second, first:
        for who, status in ("cy", 404), ("ann", 200), ("cy", 404), ("install", 200):
            replies = [
                await gateway.http.get(f"/v1/responses/{made}", headers=as_(who)),
                await gateway.http.post(f"/v1/responses/{made}/cancel", headers=as_(who)),
                await ask(gateway, who, path="/v1/responses", previous_response_id=made),
            ]
            assert [each.status_code for each in replies] == [status] * 3
