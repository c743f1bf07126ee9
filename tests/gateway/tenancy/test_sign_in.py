"""Named keys, keys that expire, wildcards, and tokens from an issuer."""

import asyncio
import gzip
import itertools
import re
import time

import httpx
import jwt
import pytest

from tests.support.gateways import GatewayProcess
from tests.support.issuer import AUDIENCE, Issuer
from tests.support.release import NAMESPACE, ROOT_KEY, Admin, installed
from tests.support.tenants import as_, ask, tenant, tenant_manifest
from tokenyard_core.api_keys import key_hash
from tokenyard_core.kube.resources import TENANTS
from tokenyard_core.specs.tenant import ApiKey, expiry_time
from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.tenancy.oidc import issuers
from tokenyard_gateway.transport.server.body_memory import UNVERIFIED
from tokenyard_gateway.transport.server.connection_slots import ConnectionSlots
from tools.waiting import await_until

SEARCH = tenant("search", oidc={"claim": "groups", "values": ["search"]}, models=["m"])
ADS = tenant("ads", oidc={"claim": "groups", "values": ["ads"]}, models=["n"])


async def test_a_key_works_until_it_expires_and_models_take_wildcards(serve, start_engine):
    engine = await start_engine()
    expiries = {"old": "2020-01-01", "new": "2999-01-01T12:00:00+02:00"}
    keys = [
        {"name": name, "hash": key_hash(f"key-of-{name}"), "expires": expires}
        for name, expires in expiries.items()
    ]
    models = dict.fromkeys(["llama-8b", "llama-70b", "my-llama-8b", "a.b", "axb"], engine)
    gateway = await serve(models, [tenant("a", keys=keys, models=["llama-*", "a.*"])])

    listed = (await gateway.http.get("/v1/models", headers=as_("new"))).json()["data"]
    assert [each["id"] for each in listed] == ["a.b", "llama-70b", "llama-8b"]
    assert (await ask(gateway, "new", "llama-8b")).status_code == 200
    assert (await ask(gateway, "new", "my-llama-8b")).status_code == 404
    refusal = await ask(gateway, "old", "llama-8b")
    assert refusal.status_code == 401
    assert "'old' expired on 2020-01-01" in refusal.text


def test_a_cluster_takes_just_the_expiries_that_a_gateway_can_read():
    pattern = ApiKey.model_json_schema()["properties"]["expires"]["anyOf"][0]["pattern"]
    days = itertools.product((2000, 2027, 2028, 2100, 9999), range(14), range(33))
    times = "T23:59", " 12:00:00.5+02:00", "T25:00", "T12:60", "T12:00:61Z", "T12:00+24:00"
    times += "T12:00:00+0000", "T12:00:00-0530", " 12:00:00+02", "T12:00+2400"
    texts = ["{}-{:02}-{:02}".format(*it) for it in days] + [f"2027-01-31{it}" for it in times]
    for text in texts:
        if re.search(pattern, text):
            assert expiry_time(text) > 0
        else:
            with pytest.raises(ValueError, match="not a day"):
                expiry_time(text)


@pytest.fixture
def issuer(monkeypatch):
    monkeypatch.setattr(issuers, "MIN_PAUSE_S", 0.01)
    with Issuer() as issuer:
        yield issuer


@pytest.fixture
def start(serve, start_engine, issuer, tmp_path):
    async def start():
        engines = dict.fromkeys("mn", await start_engine())
        trust = {"oidc_issuers": (issuer.url,), "oidc_audience": AUDIENCE}
        return await serve(engines, [SEARCH, ADS], state_dir=tmp_path, **trust)

    return start


async def status(gateway, token, model="m", **headers):
    headers["authorization"] = f"Bearer {token}"
    return (await ask(gateway, None, model, headers=headers)).status_code


async def test_a_token_is_its_tenants_key_only_if_all_of_it_is_right(start, issuer):
    gateway, ours = await start(), {"groups": ["other", "search"]}
    claims = jwt.decode(good := issuer.token(**ours), options={"verify_signature": False})
    head, _, signature = good.split(".")
    bad = [
        issuer.token(**ours, exp=int(time.time()) - 1),
        issuer.token(**ours, exp=None),
        issuer.token(**ours, nbf=int(time.time()) + 600),
        issuer.token(**ours, aud="another"),
        issuer.token(**ours, aud=None),
        issuer.token(**ours, iss=f"{issuer.url}/another"),
        jwt.encode(claims, None, "none"),
        jwt.encode(claims, "s" * 32, "HS256", {"kid": issuer.key_id}),
        f"{head}.{issuer.token(groups=['ads']).split('.')[1]}.{signature}",
        "a.b.c",
    ]

    assert [await status(gateway, good, model) for model in "mmn"] == [200, 200, 404]
    assert [await status(gateway, each) for each in bad] == [401] * len(bad)
    assert await status(gateway, issuer.token(groups=["other"])) == 403
    assert (await ask(gateway, "search")).status_code == 200

    brief = issuer.token(**ours, exp=int(time.time()) + 2)

    async def has_expired():
        reply = await ask(gateway, None, headers={"authorization": f"Bearer {brief}"})
        return reply.json()["error"]["message"] if reply.status_code == 401 else None

    assert re.match("The token .*expired", await await_until(has_expired))
    gateway.change([ADS])
    assert await status(gateway, good) == 403


async def test_a_token_of_two_tenants_names_the_one_that_it_acts_for(start, issuer):
    gateway, token = await start(), issuer.token(groups=["ads", "search"])
    chosen = [{"openai-project": name} for name in ("search", "ads", "search", "other")]

    assert [await status(gateway, token, **each) for each in chosen] == [200, 404, 200, 403]
    assert await status(gateway, token) == 403


async def test_a_token_is_never_billed_to_another_tenant_than_the_one_that_it_names(start, issuer):
    gateway, token = await start(), issuer.token(groups="search")
    chosen = [{}, {"openai-project": "ads"}, {"openai-project": "search"}] * 2

    assert [await status(gateway, token, **each) for each in chosen] == [200, 403, 200] * 2


async def test_keys_rotate_and_outlast_an_outage_of_the_issuer_and_a_restart(start, issuer):
    gateway, old = await start(), issuer.token(groups="search")
    assert await status(gateway, old) == 200
    issuer.rotate()
    assert await status(gateway, issuer.token(groups="search")) == 200
    assert await status(gateway, old) == 401

    issuer.is_down = True
    for each in gateway, await start():
        assert await status(each, issuer.token(groups="search", sub="new")) == 200
    issuer.rotate()
    assert await status(gateway, issuer.token(groups="search")) == 503


async def test_keys_are_still_refreshed_after_the_authorities_could_not_be_read(
    start, issuer, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(issuers, "REFRESH_S", 0.05)
    monkeypatch.setattr(issuers, "_RETRY_S", 0.05)
    gateway, old = await start(), issuer.token(groups="search")
    assert await status(gateway, old) == 200

    async def has_warned():
        return "SSL_CERT_FILE" in caplog.text

    async def is_refused():
        return await status(gateway, old) == 401

    with monkeypatch.context() as broken:
        broken.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
        await await_until(has_warned)
    issuer.rotate()
    await await_until(is_refused)


async def test_a_token_of_an_unknown_key_reaches_nothing_and_holds_little(start, issuer):
    gateway, key_id = await start(), issuer.key_id
    issuer.key_id = "made-up"
    headers = {"authorization": f"Bearer {issuer.token(groups='search')}"}
    issuer.key_id = key_id

    for path in "/openapi.json", "/v1/models", "/v1/files", "/nowhere":
        assert (await gateway.http.get(path, headers=headers)).status_code == 401
    upload = await gateway.http.post("/v1/files", headers=headers, files={"file": b"x" * 2**20})
    assert upload.status_code == 401
    packed = {"content": gzip.compress(b" " * 20 * 2**20, 1)}
    headers["content-encoding"] = "gzip"
    refusal = await gateway.http.post("/v1/completions", headers=headers, **packed)
    assert refusal.json()["error"]["code"] == "body_memory"


def test_tokens_of_unknown_keys_hold_few_connections():
    slots = ConnectionSlots(64)
    for connection in range(4):
        slots.add(connection)
    slots.claim(0, UNVERIFIED)
    slots.claim(1, UNVERIFIED)
    with pytest.raises(GatewayError):
        slots.claim(2, UNVERIFIED)
    slots.claim(3, "search")


async def test_a_real_service_accounts_token(kube, namespace, stack, tmp_path):
    home = Admin(installed(kube), NAMESPACE)
    stack.callback(home.http.close)
    stack.callback(home.delete, TENANTS)
    oidc = {"claim": "kubernetes.io/namespace", "values": [namespace]}
    home.create(TENANTS, tenant_manifest("apps", oidc=oidc))
    kube.kubectl("create", "serviceaccount", "app", f"--namespace={namespace}")
    env = {
        "KUBECONFIG": kube.service_account_kubeconfig(NAMESPACE, "tokenyard-gateway"),
        "TOKENYARD_ENGINE_ROOT_KEY": ROOT_KEY,
        "HTTPS_PROXY": "http://127.0.0.1:1",  # The issuer's name leads nowhere here.
        "NO_PROXY": "127.0.0.1",
    }
    trust = "--oidc-issuer=https://kubernetes.default.svc", f"--oidc-audience={AUDIENCE}"
    gateway = GatewayProcess(tmp_path, [], "--kubernetes", *trust, env=env)
    await asyncio.to_thread(stack.enter_context, gateway)

    def status_with(*words):
        headers = {"authorization": f"Bearer {kube.kubectl('create', 'token', *words).strip()}"}
        return httpx.get(f"{gateway.url}/v1/models", headers=headers, trust_env=False).status_code

    assert status_with("app", f"--namespace={namespace}", f"--audience={AUDIENCE}") == 200
    assert status_with("app", f"--namespace={namespace}") == 401
    stranger = "tokenyard-operator", f"--namespace={NAMESPACE}", f"--audience={AUDIENCE}"
    assert status_with(*stranger) == 403
