"""Flex and batch requests run only in the room that online traffic leaves."""

import random

import pytest

from tests.support.routers import GPU, prompt, router_for, teach
from tokenyard_gateway.routing.queues import background
from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import NO_BACKEND, Refusal, ReplicaInfo, ServiceTier, Share

ONLINE, FLEX, BATCH = ServiceTier
KV_TOKENS = 100_000


def taught(names="a", **options):
    router = router_for(names, **options)
    router.set_replicas([ReplicaInfo(name, kv_capacity_tokens=KV_TOKENS) for name in names])
    return router, teach(router, dict.fromkeys(names, GPU))


def fill(router, now, seconds=10):
    """Background requests show their first tokens at once, and never end."""
    running = []
    for tick in range(seconds * 20):
        for _, sent in router.release(now + tick / 20):
            router.first_token(sent, now + tick / 20)
            running.append(sent)
    return running, now + seconds


def test_classes_go_in_order_and_tenants_take_turns_within_one():
    router, now = taught()
    a, b, high = Share("a"), Share("b"), Share("high", priority=9)
    for tier, share in [(BATCH, high), (FLEX, a), (FLEX, a), (FLEX, b)]:
        router.route(prompt(tier=tier, share=share), now)
    running, _ = fill(router, now)
    assert [sent.request.share.tenant for sent in running] == ["a", "b", "a", "high"]


@pytest.mark.parametrize("slo", [(2.0, 0.05), (None, None)])
def test_it_leaves_memory_and_the_newest_of_the_lowest_class_give_more_back(slo):
    router, now = taught(slo=slo)
    for _ in range(30):
        router.route(prompt(5000, tier=BATCH), now)
    running, now = fill(router, now, seconds=3)
    assert 0.6 * KV_TOKENS < 5000 * len(running) < 0.85 * KV_TOKENS
    assert router.evictions(now) == []
    assert isinstance(router.route(prompt(40_000), now), InFlightRequest)
    evicted = router.evictions(now)
    assert 3 <= len(evicted) <= 8
    assert evicted == running[::-1][: len(evicted)]
    assert router.evictions(now) == []


def test_an_online_request_does_not_avoid_it():
    router, now = taught("ab")
    router.first_token(router.route(prompt(2000), now, only="b"), now)
    for _ in range(12):
        router.route(prompt(5000, tier=BATCH), now, only="a")
    running, now = fill(router, now, seconds=3)
    assert [sent.replica.name for sent in running] == ["a"] * 12
    assert router.route(prompt(2000), now).replica.name == "a"


def test_an_online_request_at_another_gateway_evicts_it():
    (here, now), (there, _) = taught(), taught()
    there.drain_updates(now)
    here.drain_updates(now)
    for _ in range(14):
        here.route(prompt(5000, tier=FLEX), now)
    _, now = fill(here, now, seconds=3)
    there.apply_updates("here", here.drain_updates(now), now)
    assert [(it.background, it.other_in_flight) for it in there.snapshot()] == [(14, 0)]
    there.route(prompt(40_000), now, may_wait=False)
    assert there.evictions(now) == []
    here.apply_updates("there", there.drain_updates(now), now)
    assert here.evictions(now)


def test_its_adapters_take_only_the_places_that_online_ones_leave():
    router, now = taught()
    router.set_replicas([ReplicaInfo("a", kv_capacity_tokens=KV_TOKENS, adapters_per_batch=2)])
    for number, adapter in enumerate("xxyz"):
        router.route(prompt(tier=BATCH, adapter=adapter), now + number / 100)
    running, now = fill(router, now + 1, seconds=3)
    assert [sent.request.adapter for sent in running] == ["x", "x", "y"]
    assert router.evictions(now) == []
    online = router.route(prompt(adapter="w"), now)
    assert online.lead_s < 1
    assert router.evictions(now) == [running[2]]
    router.finish(running[2], now, None, ok=False)
    router.first_token(online, now)
    assert fill(router, now, seconds=1)[0] == []
    router.finish(online, now + 1, None, ok=False)
    assert [sent.request.adapter for sent in fill(router, now + 1, seconds=1)[0]] == ["z"]


def test_it_does_not_flush_a_long_session_that_has_just_paused():
    router, now = taught()
    router.finish(router.route(prompt(60_000, topic="agent"), now), now + 2, None, ok=False)
    for _ in range(30):
        router.route(prompt(5000, tier=BATCH), now)
    written = 0
    for tick in range(100, 600):
        for _, sent in router.release(now + tick / 50):
            router.finish(sent, now + tick / 50, None, ok=False)
            written += 5000
    assert 0 < written <= KV_TOKENS - 60_000
    assert router.release(now + 60)


def test_a_prompt_that_online_work_keeps_out_holds_up_nobody():
    router, now = taught()
    router.first_token(router.route(prompt(20_000), now), now)
    router.route(prompt(80_000, tier=FLEX), now)
    small = router.route(prompt(tier=BATCH), now)
    assert [waiting for waiting, _ in router.release(now + 0.01)] == [small]


@pytest.mark.parametrize("left", ["", "b"])
def test_it_does_not_wait_for_replicas_that_will_never_come(left):
    router, now = taught()
    waiting = router.route(prompt(tier=BATCH, hosts=frozenset("a")), now)
    router.set_replicas([ReplicaInfo(name) for name in left])
    assert router.release(now) == [(waiting, NO_BACKEND)]


@pytest.mark.parametrize("seed", range(8))
def test_whatever_happens_each_leaves_once_and_flex_has_its_answer_in_time(seed, monkeypatch):
    monkeypatch.setattr(background, "MAX_BACKGROUND", 20)
    source, (router, now) = random.Random(seed), taught("ab")
    router.set_flex_wait(3.0)
    waiting, running = {}, []
    for _ in range(300):
        now += 0.1
        request = prompt(source.choice([100, 5000, 60_000]), tier=source.choice(list(ServiceTier)))
        request.share = source.choice([None, Share("a"), Share("b", 1)])
        decisions = [router.route(request, now)]
        if isinstance(decisions[0], Waiting):
            waiting[decisions[0]] = now
        for released, decision in router.release(now):
            waited_s = now - waiting.pop(released)
            decisions.append(decision)
            if isinstance(decision, Refusal) and decision.reason == "no-spare-room":
                assert (released.share.tier, waited_s > 2.99) == (FLEX, True)
        running += [each for each in decisions if isinstance(each, InFlightRequest)]
        evicted = router.evictions(now)
        assert all(sent.request.tier for sent in evicted)
        for sent in list(running):
            router.first_token(sent, now)
            if sent in evicted or source.random() < 0.1:
                router.finish(sent, now, None, ok=False)
                running.remove(sent)
        if waiting and source.random() < 0.05:
            router.cancel(cancelled := source.choice(list(waiting)))
            del waiting[cancelled]
        assert all(now - since < 3.5 for it, since in waiting.items() if it.share.tier is FLEX)
        assert router.waiting + router.background[0] == len(waiting)
        assert router.background[1] == sum(bool(sent.request.tier) for sent in running)
