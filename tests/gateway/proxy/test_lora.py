"""Which version of an adapter answers, with sidecars that load as a test tells them to."""

import asyncio
from dataclasses import replace

import pytest
from aiohttp import web

from tests.support.batches import client_of, ended, numbered, results, submit, usage_of
from tests.support.release import manifest
from tests.support.scripted_engine import USAGE, model_on
from tokenyard_core.specs import Adapter
from tokenyard_core.wire.sidecar import HOLD_PATH
from tokenyard_gateway.discovery.source import ServedAdapter
from tools.waiting import await_until

DETAIL = "s3://private/tuned is not in /tokenyard/cache"


def ref(uid="first", revision="1"):
    spec = {"model": "m", "source": "s3://private/tuned", "revision": revision}
    metadata = {"name": "tuned", "uid": uid}
    return Adapter.model_validate(manifest("Adapter", "tuned", spec) | {"metadata": metadata}).ref


OLD, NEW = ref().engine_name, ref(revision="2").engine_name


class Pod:
    """An engine and its sidecar, which answers each load with `load_status()`."""

    def __init__(self, loaded, status):
        self.loaded, self.load_status = set(loaded), lambda: status
        self.holds, self.loads = [], 0

    async def serve_sidecar(self, request):
        body, status, failed = await request.json(), 200, {}
        if request.path == HOLD_PATH:
            self.holds.append(body["engine_names"])
        else:
            name, status = f"{body['name']}@{body['version']}", self.load_status()
            self.loads += 1
            if status == 200:
                self.loaded.add(name)
            elif status != 429:
                failed[name] = DETAIL
        return web.json_response({"loaded": list(self.loaded), "failed": failed}, status=status)

    async def serve_engine(self, request):
        model = self.answered_with[0]
        answer = {"id": "resp_1", "model": model, "usage": USAGE, "kv_transfer_params": {"a": 1}}
        return web.json_response(answer)

    @property
    def answered_with(self):
        return [each.json["model"] for each in self.engine.requests if each.body]


@pytest.fixture
def start_pod(start_engine):
    async def start(*loaded, status=200):
        pod = Pod(loaded, status)
        pod.engine = await start_engine(pod.serve_engine)
        sidecar = await start_engine(pod.serve_sidecar)
        pod.backend = replace(pod.engine.backend, sidecar_url=sidecar.backend.url)
        return pod

    return start


@pytest.fixture
def serve(start_gateway):
    """A gateway that serves `tuned` at its second revision, and knows what the pods have."""

    async def start(pod, prefill=None, uid="first", **fields):
        fields |= {"adapters": (ServedAdapter(ref(uid, "2")),), "adapters_per_batch": 4}
        role = prefill and model_on(prefill, **fields)
        gateway = await start_gateway(model_on(pod, prefill=role, **fields))
        pods = [each for each in (pod, prefill) if each]
        await await_until(lambda: all(len(each.holds) > 1 for each in pods if each.loaded))
        return gateway

    return start


async def ask(gateway):
    return await gateway.http.post("/v1/completions", json={"model": "tuned", "prompt": "a b c"})


async def test_a_batch_loads_its_adapter_and_is_billed_under_its_name(
    start_pod, start_gateway, tmp_path
):
    pod = await start_pod()
    model = model_on(pod, adapters=(ServedAdapter(ref()),), adapters_per_batch=4)
    gateway = await start_gateway(model, files_url=str(tmp_path), admin_key="admin")
    async with client_of(gateway) as client:
        batch = await ended(client, await submit(client, numbered(3, model="tuned")))
        answers, _ = await results(client, batch)
    assert [it["response"]["body"]["model"] for it in answers.values()] == ["tuned"] * 3
    assert pod.answered_with == [OLD] * 3
    assert await usage_of(gateway) == {("(none)", "tuned"): (3, 21, 6)}


@pytest.mark.parametrize(("uid", "status", "used"), [("first", 200, [OLD]), ("second", 422, [])])
async def test_old_weights_stand_in_only_for_their_own_adapter(start_pod, serve, uid, status, used):
    pod = await start_pod(OLD, status=422)
    gateway = await serve(pod, uid=uid)
    assert ((await ask(gateway)).status_code, pod.answered_with) == (status, used)


@pytest.mark.parametrize(
    ("status", "code"), [(422, "adapter_refused"), (503, "adapter_not_loaded")]
)
async def test_a_client_is_told_whether_to_retry_and_not_what_the_sidecar_said(
    start_pod, serve, status, code
):
    reply = await ask(await serve(await start_pod(status=status)))
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)
    assert ("retry-after" in reply.headers) == (status == 503)
    assert "see the Adapter's status" in reply.text
    assert not any(word in reply.text for word in ("s3://", "/cache", "@"))


@pytest.mark.parametrize("on_prefill", [422, 200])
async def test_vllms_decode_pod_keeps_to_the_old_weights_if_it_cannot_load_the_new(
    start_pod, serve, on_prefill
):
    decode, prefill = await start_pod(OLD, status=422), await start_pod(status=on_prefill)
    reply = await ask(await serve(decode, prefill, engine="vllm"))
    assert (reply.status_code, decode.answered_with, prefill.loads) == (200, [OLD], 1)
    assert "kv_transfer_params" not in decode.engine.requests[0].json


@pytest.mark.parametrize(("on_prefill", "used"), [([], NEW), ([OLD], OLD)])
async def test_sglangs_pair_uses_the_old_weights_only_if_both_have_them(
    start_pod, serve, on_prefill, used
):
    decode, prefill = await start_pod(OLD), await start_pod(*on_prefill)

    async def after_the_prefill(request):
        await await_until(lambda: prefill.answered_with)
        return await decode.serve_engine(request)

    decode.engine.handler = after_the_prefill
    assert (await ask(await serve(decode, prefill, engine="sglang"))).status_code == 200
    assert decode.answered_with == prefill.answered_with == [f"m:{used}"]


async def test_with_every_slot_in_use_the_old_weights_give_theirs_up(start_pod, serve):
    pod = await start_pod(OLD, status=429)
    gateway = await serve(pod)
    assert (await ask(gateway)).status_code == 200
    await await_until(lambda: pod.loads)
    await gateway.idle()

    # An answer from the old weights outlasts several of the sidecar's waits for a slot.
    pod.load_status = lambda: 429 if pod.loads < 5 else 200
    assert (await ask(gateway)).status_code == 200
    assert pod.answered_with == [OLD, NEW]


async def test_with_every_slot_in_use_by_others_a_client_is_told_to_retry(start_pod, serve):
    pod = await start_pod("other@1", status=429)
    reply = await ask(await serve(pod))
    assert (reply.status_code, "retry-after" in reply.headers, pod.loads) == (503, True, 1)


async def test_a_lease_is_renewed_while_a_pod_that_has_left_still_answers(start_pod, serve):
    pod = await start_pod()
    gateway = await serve(pod)

    async def leave_and_go_on(request):
        gateway.publish([model_on()])
        pod.holds.clear()
        await await_until(lambda: pod.holds.count([NEW]) >= 2, "renewals", timeout_s=15)
        return await pod.serve_engine(request)

    def is_renewing():
        return any("keep_leases" in repr(task) for task in asyncio.all_tasks())

    pod.engine.handler = leave_and_go_on
    assert is_renewing()
    assert (await ask(gateway)).status_code == 200
    await await_until(lambda: not is_renewing(), "the renewals to end")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_stored_response_shows_the_adapters_own_name_at_any_gateway(
    start_pod, serve, engine
):
    pod = await start_pod()
    gateways = [await serve(pod, engine=engine, stored_responses=True) for _ in range(2)]
    await gateways[0].http.post("/v1/responses", json={"model": "tuned", "input": "a"})
    assert NEW in pod.answered_with[0]
    for gateway in gateways:
        assert (await gateway.http.get("/v1/responses/resp_1")).json()["model"] == "tuned"
