"""What the overview calls trouble, and how a request is found and explained."""

import re
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert, structs
from rich.console import Console

from tests.support.scripted_engine import hang, replies
from tests.support.tenants import ask
from tokenyard.views.status import overview_view
from tokenyard_core.wire.explanation import ENDINGS, timeline, verdict
from tokenyard_core.wire.overview import Overview, ScalingDecision
from tokenyard_core.wire.overview.health import judged
from tokenyard_core.wire.overview.merging import merged
from tokenyard_core.wire.request_record import AttemptRecord, RequestRecord
from tokenyard_gateway.admin.request_search import Search, search
from tokenyard_gateway.discovery.source import ServedModel
from tokenyard_gateway.discovery.statuses import read_roles
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.telemetry.request_log import MAX_RECORDS, RequestLog
from tools.waiting import await_until


async def admin(gateway, path, **params):
    return await gateway.http.get(
        gateway.admin_url + path, params=params, headers={"x-api-key": "k"}
    )


async def overview(gateway):
    return convert((await admin(gateway, "/overview")).json(), Overview)


async def test_a_last_pod_that_stays_in_routing_is_shown_down_until_it_is_back(fleet):
    gateway, [engine] = await fleet(replies(), admin_key="k")

    async def is_shown(state, ready):
        [model] = (await overview(gateway)).models
        return (model.state, model.offerings[0].ready) == (state, ready)

    await engine.stop()
    await await_until(lambda: is_shown("Down", 0), "the dead engine to show")
    await engine.start()
    await await_until(lambda: is_shown("Ready", 1), "its return to show")


@pytest.mark.parametrize(
    ("handler", "problem"), [(hang, "pod-0 is hung."), (replies(401), "refuses the gateway's key")]
)
async def test_a_pod_that_answers_polls_and_no_request_is_not_ready(
    fleet, monkeypatch, handler, problem
):
    monkeypatch.setattr("tokenyard_gateway.fleet.health._RECENT_WORK_S", 0.0)
    gateway, _ = await fleet(handler, admin_key="k", first_token_timeout_s=0.3, idle_timeout_s=0.3)

    async def failing_model():
        await ask(gateway, None, stream=True)
        [model] = (await overview(gateway)).models
        return model.state == "Down" and model

    assert problem in (await await_until(failing_model, "the fault to show")).problems[0]


async def test_a_backend_that_has_never_answered_is_an_alert(start_gateway):
    gateway = await start_gateway(admin_key="k")
    gateway.publish([], is_partial=True)

    assert [(it.about, it.health) for it in (await overview(gateway)).alerts] == [
        ("fleet", "failing")
    ]


async def test_a_fault_that_one_gateway_sees_is_in_the_merged_status(fleet):
    gateway, _ = await fleet(replies(), admin_key="k")
    well = await overview(gateway)
    [model] = well.models
    hung = structs.replace(model, pods=[structs.replace(model.pods[0], state="timeout")])

    [both] = merged([well, structs.replace(well, models=[hung])]).models

    assert (model.health, both.health, both.problems) == ("ok", "failing", ["pod-0 is hung."])


async def test_status_opens_with_the_trouble_and_says_how_long_a_start_takes(start_gateway):
    crash = {"type": "Ready", "status": "False", "reason": "CrashLoop", "message": "[red]It exits."}
    start = {"totalSeconds": 90, "imageSeconds": 30, "downloadSeconds": 0, "loadSeconds": 60}
    advice, _ = read_roles({"status": {"conditions": [crash], "lastStart": start}})
    models = ServedModel("a", (), may_sleep=True), ServedModel("z", (), standing=advice.standing)
    gateway, console = await start_gateway(*models, admin_key="k"), Console(width=200)

    with console.capture() as shown:
        console.print(overview_view(await overview(gateway)))

    assert shown.get().startswith("z: [red]It exits.\n")
    assert shown.get().index("CrashLoop") < shown.get().index("Asleep")
    assert "z: its last start took 90 s, image 30 s, load 60 s" in shown.get()


@pytest.mark.parametrize(
    ("attainment", "words"), [(0.8996, "89.9% met the SLO, and 90% should."), (0.9996, " 99.9% ")]
)
async def test_status_never_rounds_misses_away(fleet, attainment, words):
    gateway, _ = await fleet(replies(), admin_key="k")
    one, console = await overview(gateway), Console(width=200)
    [model] = one.models
    model = structs.replace(model, traffic=structs.replace(model.traffic, attainment=attainment))

    with console.capture() as shown:
        console.print(overview_view(structs.replace(one, models=[judged(model)])))

    assert words in shown.get()


@pytest.mark.parametrize("width", [60, 80, 120])
async def test_status_fits_a_terminal_and_ends_with_the_trouble(fleet, width):
    gateway, _ = await fleet(replies(), admin_key="k")
    one = await overview(gateway)
    [model] = one.models
    like = partial(structs.replace, model, engine="simulated")
    scaled = [ScalingDecision(0, "ScaledUp", "Why.")]
    models = [
        like(name="failing-finetune", reason="CrashLoop", message="It exits.", pods=[]),
        *(like(name=f"serving-finetune-{at}", decisions=scaled) for at in range(9)),
        *(like(name=f"quiet-{at}", reason="Asleep", pods=[], decisions=scaled) for at in range(30)),
    ]
    console = Console(width=width)

    with console.capture() as shown:
        console.print(overview_view(merged([structs.replace(one, models=models)])))

    assert re.search(r"^failing-finetune .*CrashLoop", shown.get(), re.MULTILINE)
    assert all(it.name in shown.get() for it in models)
    assert "simulated" in shown.get().lower()
    assert "\n\nModels: 1 failing, of 40." in shown.get()
    assert shown.get().count("\n") <= 35


async def test_an_id_is_found_by_its_start_unless_several_start_so(fleet):
    gateway, _ = await fleet(replies(), admin_key="k")
    for name in "job-0001", "job-0001-b", "job-0002-a":
        await ask(gateway, None, headers={"x-request-id": name})

    for typed, found in ("job-0001", "job-0001"), ("job-0002", "job-0002-a"):
        assert [it["id"] for it in (await admin(gateway, "/requests", id=typed)).json()] == [found]
    for typed, status in ("job-000", 409), ("job", 404), ("", 404):
        assert (await admin(gateway, "/requests", id=typed)).status_code == status
    for wrong in {"outcome": "odd"}, {"limit": 0}, {"limit": 1001}:
        assert (await admin(gateway, "/requests/search", **wrong)).status_code == 400


async def test_no_number_of_one_tenants_refusals_pushes_out_a_failure():
    log = RequestLog(Settings())
    log.add(RequestRecord("failure", 0.0, 503, "a", "m"))
    for number in range(MAX_RECORDS):
        log.add(RequestRecord(f"refusal-{number}", 1.0 + number, 429, "b"))

    assert [it.outcome for it in await search(log, Search())] == ["limited", "failed"]
    assert [it.status for it in log.find("failure")] == [503]


def test_an_unstreamed_answer_is_held_to_both_targets_and_blames_its_queue():
    tries = [AttemptRecord("pod", False, 2.0, None, 3.0, "ok", 0.1)]
    targets = {"slo_ttft_s": 1.0, "slo_tpot_s": 0.1, "met_slo": False}
    record = RequestRecord("id", 0, 200, "a", "m", total_s=3, output_tokens=6, attempts=tries)

    assert verdict(structs.replace(record, **targets)) == (
        "The whole answer took 3.00 s, 1.50 s over its 1.50 s target. "
        "Longest delay: queue at the gateway, 2.00 s."
    )


_TIMES = st.lists(st.integers(0, 20).map(lambda it: it / 8), min_size=6, max_size=6)


@given(st.lists(st.tuples(_TIMES, st.booleans(), st.sampled_from(["ok", *ENDINGS])), max_size=3))
def test_a_timeline_accounts_for_every_moment_once(tries):
    attempts, now = [], 0.0
    for (queue, wake, prefill, decode, pause, rest), has_tokens, ending in tries:
        first = now + queue + wake + prefill
        end = first + decode + pause + rest
        times = now + queue, first if has_tokens else None, end
        pauses = {"wake_s": wake, "paused_at_s": first + decode, "pause_s": pause}
        attempts.append(AttemptRecord("pod", False, *times, ending, 0.1, **pauses))
        now = end
    record = RequestRecord("id", 0, 200, "a", "m", total_s=now, attempts=attempts)

    spans = timeline(record)

    assert [0, *(it.end_s for it in spans)] == [*(it.start_s for it in spans), now]
    assert verdict(record).endswith(".")
