"""The figures that are shown for a request are those that decided where it went."""

from math import sqrt

import pytest

from tests.support.routers import GPU, prompt, teach
from tokenyard_core.engines import EngineStats, TierStats
from tokenyard_core.latency import StepModel
from tokenyard_gateway.routing.policies import slo
from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.types import ReplicaInfo, Share

SPARSE = StepModel(0.01, 2e-5, 1e-4, 5e-8, attention_s=1e-9, experts_s=0.004)


def explaining(names="ab", prior=GPU, policy="slo", targets=(2.0, None)):
    router = Router(policy, *targets, seed=0, explains=True)
    router.set_replicas([ReplicaInfo(name, prior=prior, adapters_per_batch=4) for name in names])
    return router


def loading_an_adapter(router):
    return prompt(adapter="sql"), 0.3


def fetching_kv(router):
    tiers = TierStats(0, 2**13, 0, 0)
    for name in "ab":
        router.observe(name, EngineStats(kv_capacity_tokens=100_000, tiers=tiers), 0.0)
    router.finish(router.route(prompt(20_000, topic=1), 0.0, only="a"), 0.0, None, ok=False)
    router.replicas.report_cache("a", cleared=True)
    return prompt(20_000, topic=1), 0.15


def behind_prefills(router):
    for name in "aab":
        router.route(prompt(20_000), 0.0, only=name)
    return prompt(), 0.4


def short_of_kv(router):
    for name in "ab":
        router.observe(name, EngineStats(kv_capacity_tokens=10_000), 0.0)
        router.first_token(router.route(prompt(9000), 0.0, only=name), 0.0)
    return prompt(5000), 0.5


@pytest.mark.parametrize("arrange", [loading_an_adapter, fetching_kv, behind_prefills, short_of_kv])
def test_the_ttft_shown_is_the_one_that_was_held_against_the_target(arrange, monkeypatch):
    router = explaining()
    request, at_least_s = arrange(router)
    judged, chance_over = [], slo._chance_over
    monkeypatch.setattr(slo, "_chance_over", lambda *it: judged.append(it) or chance_over(*it))
    sent = router.route(request, 0.0)
    chosen, other = sent.estimates
    assert chosen.backend == sent.replica.name != other.backend
    assert (chosen.ttft_s, 2.0) in judged
    assert at_least_s < sent.predicted_ttft_s == chosen.ttft_s <= other.ttft_s


def test_a_request_that_waited_shows_the_figures_of_the_moment_it_left():
    router = explaining("a")
    now = teach(router, {"a": GPU})
    ahead = [router.route(prompt(50_000), now, may_wait=False) for _ in range(5)]
    assert isinstance(router.route(prompt(), now), Waiting)
    for sent in ahead:
        router.finish(sent, now, None, ok=False)
    [(_, sent)] = router.release(now + 0.1)
    assert [(each.requests, each.ttft_s < 0.05) for each in sent.estimates] == [(0, True)]


@pytest.mark.parametrize("policy", ["slo", "round-robin"])
@pytest.mark.parametrize("streams", [0, 9])
def test_predictions_use_every_term_of_the_latency_model(policy, streams):
    router = explaining("a", SPARSE, policy)
    for _ in range(streams):
        router.first_token(router.route(prompt(prompt_tokens=1), 0.0), 0.0)
    [estimate] = router.route(prompt(prompt_tokens=40_960), 0.0).estimates
    step_s = 0.01 + streams * (1e-4 + 5e-8) + 0.004 * sqrt(streams or 1)
    prefill_s = 2e-5 * 40_960 + 1e-9 * 40_960**2 / 2
    steps = 11.5 if streams else 11
    assert estimate.ttft_s == pytest.approx(prefill_s + steps * step_s, abs=0.01)
    assert estimate.tpot_s == pytest.approx(step_s + 1e-4 + 5e-8 * 40_960, rel=0.01)


def test_the_wait_behind_a_prefill_uses_every_term_too():
    router = explaining("a", SPARSE)
    for _ in range(9):
        router.first_token(router.route(prompt(prompt_tokens=1), 0.0), 0.0)
    ahead = router.route(prompt(prompt_tokens=40_960), 0.0)
    step_s = 0.01 + 9 * 1e-4 + 0.004 * 3
    expected_s = 2e-5 * 40_960 + 1e-9 * 40_960**2 / 2 + 10 * step_s
    assert ahead.replica.backlog_s(0.0) == pytest.approx(expected_s, rel=0.001)


@pytest.mark.parametrize(("tokens", "targets"), [(40_960, (1.5, None)), (100, (9.0, 0.012))])
def test_a_target_that_attention_or_experts_put_out_of_reach_is_known_to_be(tokens, targets):
    router = explaining("a", SPARSE, targets=targets)
    for tenant in "xxyy":
        router.route(prompt(prompt_tokens=400_000, share=Share(tenant)), 0.0, only="a")
    waiting = router.route(prompt(prompt_tokens=tokens, share=Share("x")), 0.0)
    assert not waiting.sheddable
