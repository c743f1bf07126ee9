"""The cache's tiers, split roles, adapters and a slow engine, in the simulator."""

import random
from dataclasses import replace
from statistics import mean

import pytest

from tokenyard_lab import traces
from tokenyard_lab.engine import Job, Scheduler, llama_8b
from tokenyard_lab.report import SLO, summarize
from tokenyard_lab.simulator import ROUGH, Scenario, Split, parse_fleet, replay, simulate
from tokenyard_lab.simulator.lora import AdapterTraffic
from tokenyard_lab.simulator.tiers import Tiers

GIB = 2**30


def test_each_tier_adds_hits_and_a_link_too_slow_to_pay_is_left_alone():
    trace = traces.load("shared-prompt", 700, 0).at_rate(12)
    fleet = [
        replace(each, profile=replace(each.profile, kv_capacity_tokens=100_000))
        for each in parse_fleet("2xH100")
    ]

    def run(tiers):
        return summarize(replay(trace, Scenario(fleet, SLO(), tiers=tiers)), SLO())

    none, host, redis = run(None), run(Tiers(32 * GIB, 0)), run(Tiers(4 * GIB, 512 * GIB))
    without_redis = run(Tiers(4 * GIB, 0))
    slow = run(Tiers(4 * GIB, 512 * GIB, redis_bytes_per_s=1e8))

    assert none.cache_hit_share + 0.1 < host.cache_hit_share
    assert none.cache_hit_share + 0.1 < redis.cache_hit_share
    assert slow.cache_hit_share < without_redis.cache_hit_share + 0.03
    assert slow.attainment > without_redis.attainment - 0.1


def test_splitting_keeps_prefills_from_stalling_streams_and_pays_for_its_transfer():
    trace, fleet = traces.load("chat", 500, 0).at_rate(15), parse_fleet("3xH100")
    scenario = Scenario(fleet[1:], SLO())

    whole = replay(trace, scenario)
    fast, slow = (
        replay(trace, replace(scenario, split=Split(fleet[:1], it))) for it in (False, True)
    )

    assert {each.backend for each in fast} == {"h100-1", "h100-2"}
    assert [each.output_tokens for each in fast] == [each.output_tokens for each in whole]
    assert mean(each.tpot_s or 0 for each in fast) < mean(each.tpot_s or 0 for each in whole)
    assert summarize(fast, SLO()).ttft_s.p50 < summarize(slow, SLO()).ttft_s.p50


def test_a_job_whose_adapter_has_no_place_in_the_batch_is_passed_over():
    scheduler = Scheduler(replace(llama_8b(), adapters_per_batch=1))
    for owner, adapter in enumerate(["x", "y", "x", None]):
        scheduler.submit(Job(owner, 100, 50, adapter=adapter))

    events = [(each.kind, each.job.owner) for each in scheduler.advance(60)]

    assert events.index(("first-token", 1)) > max(events.index(("finished", n)) for n in (0, 2))
    assert events.index(("first-token", 3)) < events.index(("finished", 0))


def test_knowing_adapters_attains_more_than_being_blind_to_them():
    trace = traces.load("chat", 600, 0).at_rate(14)
    fleet = [
        replace(each, profile=replace(each.profile, adapters_per_batch=8))
        for each in parse_fleet("4xH100")
    ]
    adapters = [str(each.number * 7 % 24) for each in trace.requests]

    def attainment(is_known, policy):
        lora = AdapterTraffic(adapters, slots=12, is_known=is_known)
        outcomes = replay(trace, Scenario(fleet, SLO(), policy, adapters=lora))
        return summarize(outcomes, SLO()).attainment

    assert attainment(True, "slo") > max(0.95, attainment(False, "least-request") + 0.1)


@pytest.mark.parametrize("gpus", ["2xH100", "2xH100,1xA100"])
def test_only_the_engine_that_drops_to_half_speed_is_found_and_within_a_minute(gpus):
    fleet = [replace(each, pool="any") for each in parse_fleet(gpus, ROUGH)]
    trace = traces.load("chat", 1800, 0).at_rate(12)

    found = simulate(trace, Scenario(fleet, SLO(), slowdowns={"h100-0": 80})).found_slow_at_s

    assert list(found) == ["h100-0"]
    assert 80 < found["h100-0"] < 140


@pytest.mark.parametrize(("gpus", "gateways"), [("3xA100", 1), ("2xH100", 2)])
def test_no_engine_looks_slow_when_100k_prompts_begin_to_arrive(gpus, gateways):
    source, requests, at_s = random.Random(1), [], 0.0
    while (at_s := at_s + source.expovariate(4)) < 400:
        is_long = at_s > 150 and source.random() < 0.03
        tokens = 100_000 if is_long else source.randrange(200, 2000)
        requests.append(traces.TraceRequest(at_s, tokens, source.randrange(100, 500)))
    fleet = [replace(each, pool="any") for each in parse_fleet(gpus, ROUGH)]
    scenario = Scenario(fleet, SLO(), gateways=gateways, sharing=False, slowdowns={})

    assert not simulate(traces.Trace.of("mixed", requests, 16), scenario).found_slow_at_s
