"""Replicas that share a GPU, and so may be asleep."""

import pytest

from tests.support.routers import GPU, prompt, teach
from tokenyard_gateway.routing.policies import POLICIES
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import ReplicaInfo, Share, Usage


def shared(names, policy="slo"):
    router = Router(policy, 2.0, 0.05, seed=0)
    router.set_replicas([ReplicaInfo(it, "h100/tp1", prior=GPU, is_shared=True) for it in names])
    return router


@pytest.mark.parametrize("policy", POLICIES)
def test_an_idle_replica_that_is_awake_is_preferred(policy):
    router = shared("ab", policy)
    router.replicas.report_wake("a", 0.5)
    for now in range(20):
        sent = router.route(prompt(), now)
        assert sent.replica.name == "b"
        router.finish(sent, now + 0.5, None, ok=False)


def test_a_wake_is_preferred_to_a_longer_line():
    router = shared("ab")
    router.replicas.report_wake("a", 0.5)
    router.route(prompt(100_000), 0.0, only="b")
    sent = router.route(prompt(), 0.0)
    assert sent.replica.name == "a"
    assert sent.predicted_ttft_s == pytest.approx(0.5, abs=0.05)


def test_requests_for_a_sleeping_engine_are_neither_queued_nor_shed():
    router = shared("a")
    now = teach(router, {"a": GPU})
    router.replicas.report_wake("a", 30.0)
    assert all(isinstance(router.route(prompt(), now + i), InFlightRequest) for i in range(30))


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("tokens", [1000, 10_000])
def test_a_flood_during_a_wake_does_not_get_ahead_of_another_tenant(tokens, streamed):
    router = shared("a")
    now = teach(router, {"a": GPU})
    router.replicas.report_wake("a", 0.5)
    flood = [prompt(tokens, share=Share("flood"), streamed=streamed) for _ in range(300)]
    sent = [it for each in flood if isinstance(it := router.route(each, now), InFlightRequest)]
    assert 0 < sum(each.prefill_s for each in sent) < 2.0
    assert router.waiting == len(flood) - len(sent)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_wake_is_neither_learned_nor_charged(streamed):
    router = shared("a")
    now = teach(router, {"a": GPU})
    before = router.snapshot()[0].model.step_s(1000, 1, 1000)
    for _ in range(30):
        router.replicas.report_wake("a", 1.0)
        sent = router.route(prompt(1000, streamed=streamed), now)
        router.replicas.report_wake("a", 0.0)
        router.woke(sent, now := now + 20.0)
        router.first_token(sent, now := now + GPU.step_s(1000))
        now += 49 * GPU.step_s(0, 1, 1025)
        assert sent.replica_s(now) < 0.5
        router.finish(sent, now, Usage(1000, 0, 50), ok=True)
    assert router.snapshot()[0].model.step_s(1000, 1, 1000) == pytest.approx(before, rel=0.1)


def test_an_engine_that_a_neighbour_slows_is_not_called_slow():
    router = shared("abc")
    now = teach(router, dict.fromkeys("abc", GPU))
    for _ in range(30):
        now = teach(router, {"a": GPU.scaled(2.5), "b": GPU, "c": GPU}, now, requests=1)
        assert router.replicas.slow_replicas(now) == []
