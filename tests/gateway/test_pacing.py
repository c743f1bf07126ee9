"""Work that grows with the fleet leaves turns for requests, and still comes out whole."""

import asyncio
import time
from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families

from tokenyard_gateway.discovery.source import ServedModel
from tokenyard_gateway.fleet.catalogue import Catalogue
from tokenyard_gateway.pacing import paced
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.telemetry.metrics import Metrics
from tools.waiting import await_until


async def test_other_tasks_run_during_long_work():
    other = asyncio.create_task(asyncio.sleep(0))
    seen = [other.done() async for _ in paced(map(time.sleep, [0.003] * 5))]
    assert (seen[0], seen[-1]) == (False, True)


async def test_an_edit_of_every_model_is_spread_over_turns_and_the_last_one_wins(monkeypatch):
    monkeypatch.setattr("tokenyard_gateway.fleet.catalogue._UPDATE_TURN_S", 1e-4)
    catalogue = Catalogue(Settings(), Metrics())
    models = [ServedModel(f"m{number}", ()) for number in range(200)]
    for ttft_s in None, 1.0, 2.0:
        catalogue.publish([replace(each, slo_ttft_s=ttft_s) for each in models])
    await await_until(lambda: {it.slo_ttft_s for it in catalogue.models.values()} == {2.0})
    await catalogue.close()


def test_prometheus_reads_the_page_though_counters_change_while_it_is_written():
    metrics, name = Metrics(), 'a "b" \\ c\n'
    model, page = metrics.for_model(name), ""
    model.answered(0.1, 1.0, 10)
    for status, line in enumerate(metrics.lines()):
        model.count("chat", status, None)
        metrics.for_model(f"later-{status}")
        page += line
    families = {each.name: each.samples for each in text_string_to_metric_families(page)}
    assert {it.labels["model"] for samples in families.values() for it in samples} == {name}
    ttft = {it.labels.get("le", it.name): it.value for it in families["tokenyard_ttft_seconds"]}
    assert [ttft[it] for it in ("0.05", "0.1", "+Inf", "tokenyard_ttft_seconds_sum")] == [
        0,
        1,
        1,
        0.1,
    ]
