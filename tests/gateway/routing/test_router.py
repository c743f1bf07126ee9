"""What holds under every policy, and what each simple policy does."""

import random
from collections import Counter

import pytest

from tests.support.routers import GPU, in_flight, prompt, router_for, teach
from tokenyard_core.engines import EngineStats
from tokenyard_core.specs import ModelSpec
from tokenyard_gateway.routing.policies import POLICIES
from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import Refusal, ReplicaInfo, Usage

every_policy = pytest.mark.parametrize("policy", POLICIES)


def backends_chosen(router, requests, **options):
    return Counter(router.route(request, 0.0, **options).replica.name for request in requests)


@every_policy
def test_a_model_may_name_any_policy(policy):
    spec = ModelSpec.model_validate({"source": "hf://a/b", "routing": {"policy": policy}})
    assert spec.routing.policy == policy


def test_an_unknown_policy_lists_the_known():
    with pytest.raises(ValueError, match=r"'fastest'.*least-request"):
        Router("fastest")


@every_policy
def test_contexts_are_respected(policy):
    router = Router(policy, seed=0)
    lengths = {"short": 1000, "medium": 8000, "long": 32_000}
    router.set_replicas([ReplicaInfo(n, context_tokens=size) for n, size in lengths.items()])
    assert "short" not in backends_chosen(router, [prompt(2000, topic=1)] * 20)
    assert set(backends_chosen(router, [prompt(100, max_output_tokens=9000)] * 20)) == {"long"}
    assert set(backends_chosen(router, [prompt(1, prompt_tokens=8000)] * 20)) == {"long"}
    assert set(backends_chosen(router, [prompt(90_000)] * 5)) == {"long"}
    assert set(backends_chosen(router, [prompt(9000)] * 5, exclude={"long"})) == {"medium"}


@every_policy
@pytest.mark.parametrize("size", [3, 200])
def test_ejected_and_excluded_backends_are_not_chosen_even_for_their_cache(policy, size):
    router = router_for(map(str, range(size)), policy)
    request = prompt(500, topic=1, session="s")
    for name in "01":
        router.finish(router.route(request, 0.0, only=name), 0.0, None, ok=True)
    router.replicas.set_available("0", False)
    assert not {"0", "1"} & set(backends_chosen(router, [request] * 30, exclude={"1"}))


def test_with_nowhere_to_go_the_answer_is_no_backend():
    router = router_for("ab")
    router.replicas.set_available("a", False)
    for options in {"exclude": {"b"}}, {"only": "a"}, {"only": "gone"}:
        assert router.route(prompt(), 0.0, **options).reason == "no-backend"
    assert Router().route(prompt(), 0.0).reason == "no-backend"


@pytest.mark.parametrize("policy", ["slo", "prefix", "least-request", "least-kv", "round-robin"])
def test_a_burst_is_spread_before_any_engine_has_reported_it(policy):
    chosen = backends_chosen(router_for("abcd", policy), [prompt(500)] * 40)
    assert set(chosen.values()) == {10}


@pytest.mark.parametrize("policy", ["slo", "prefix"])
@pytest.mark.parametrize("size", [4, 1000])
def test_a_follow_up_turn_finds_its_cache(policy, size):
    router = router_for(map(str, range(size)), policy)
    for topic in range(10):
        first = router.route(prompt(100, topic), topic)
        router.finish(first, topic + 0.1, None, ok=True)
        second = router.route(prompt(160, topic), topic + 0.2)
        router.finish(second, topic + 0.3, None, ok=True)
        assert second.replica.name == first.replica.name


@pytest.mark.parametrize("policy", ["slo", "prefix"])
@pytest.mark.parametrize("slo", [(2.0, 0.05), (None, None)])
@pytest.mark.parametrize("other_load", [0, 20])
def test_load_overrides_affinity(policy, slo, other_load):
    router = router_for("abcd", policy, slo)
    for name in "abcd":
        backends_chosen(router, [prompt(10, streamed=False)] * other_load, only=name)
    chosen = backends_chosen(router, [prompt(2000, topic=1)] * 200)
    assert len(chosen) == 4
    assert min(chosen.values()) > 25


def test_a_restarted_engine_has_lost_its_cache():
    router = router_for("a")
    router.route(prompt(500, topic=1), 0.0)
    router.observe("a", EngineStats(prompt_tokens_total=500), 1.0)
    assert router.snapshot()[0].indexed_blocks
    router.observe("a", EngineStats(prompt_tokens_total=0), 2.0)
    assert not router.snapshot()[0].indexed_blocks


def test_an_engines_own_report_of_its_cache_attracts_requests():
    router, request = router_for("abcd", "prefix"), prompt(500, topic=1)
    router.replicas.report_cache("c", stored=request.blocks)
    assert router.route(request, 0.0).replica.name == "c"


def test_sessions_stay_put_on_every_gateway_and_through_scaling():
    def homes(names, seed):
        router = router_for(names, "session", seed=seed)
        return [router.route(prompt(session=f"user {n}"), 0.0).replica.name for n in range(200)]

    before, after = homes("abcd", seed=1), homes("edcba", seed=2)
    assert set(before) == set("abcd")
    assert {new for old, new in zip(before, after, strict=True) if new != old} == {"e"}


def test_least_kv_goes_by_share_of_each_cache():
    router = router_for(["small", "large"], "least-kv")
    router.observe("small", EngineStats(kv_capacity_tokens=10_000), 0.0)
    router.observe("large", EngineStats(kv_capacity_tokens=90_000), 0.0)
    assert backends_chosen(router, [prompt(100)] * 100)["small"] == pytest.approx(10, abs=1)


def test_power_of_two_never_takes_the_busiest():
    router = router_for("abc", "power-of-two")
    backends_chosen(router, [prompt()] * 50, only="a")
    assert "a" not in backends_chosen(router, [prompt()] * 50)


@pytest.mark.parametrize("policy", ["slo", "prefix", "least-request", "least-kv"])
def test_load_from_elsewhere_is_read_from_engine_metrics(policy):
    router = router_for("ab", policy)
    for now in -1.0, 0.0:
        router.observe("a", EngineStats(running=40, waiting=10), now)
    assert set(backends_chosen(router, [prompt()] * 10)) == {"b"}
    router.observe("a", EngineStats(running=0, waiting=0), 1.0)
    assert in_flight(router) == {"a": 0, "b": 10}


def test_reconfiguring_keeps_flights_and_caches():
    router = router_for("abcd", "random")
    sent = router.route(prompt(500, topic=1), 0.0)
    router.configure("prefix", None, None)
    assert router.route(prompt(600, topic=1), 0.0).replica.name == sent.replica.name
    assert in_flight(router)[sent.replica.name] == 2


@every_policy
def test_no_order_of_events_loses_a_request_or_leaves_load_behind(policy):
    source = random.Random(policy)
    router = router_for("abc", policy)
    now = teach(router, dict.fromkeys("abc", GPU))
    requests, waiting = [], []
    odd = [0, 1, 7, 300, 40_000, 10**7]

    def take(decision):
        if not isinstance(decision, Refusal):
            (requests if isinstance(decision, InFlightRequest) else waiting).append(decision)
        assert isinstance(decision, InFlightRequest | Waiting) or decision.retry_after_s > 0

    for _ in range(2500):
        now += source.choice([0, 0, 1e-6, 0.01, 0.5])
        name, action = source.choice("abcd"), source.randrange(12)
        if action < 3:
            request = prompt(
                source.choice(odd),
                max_output_tokens=source.choice([None, -1, 0, 5, 10**400]),
                streamed=source.random() < 0.7,
                generates=source.random() < 0.9,
            )
            take(router.route(request, now))
        elif action < 5 and requests:
            router.first_token(sent := source.choice(requests), now)
            sent.output_tokens += source.choice(odd)
        elif action < 8 and requests:
            usage = Usage(*(source.choice([*odd, -5, 10**400]) for _ in range(3)))
            router.finish(requests.pop(source.randrange(len(requests))), now, usage, ok=action > 5)
        elif action == 8:
            stats = EngineStats(source.choice(odd[:4]), 0, source.random(), source.choice(odd))
            router.observe(name, stats, now)
        elif action == 9 and waiting:
            router.cancel(waiting.pop())
        elif action == 10:
            router.replicas.set_available(name, source.random() < 0.8)
        elif source.random() < 0.1:
            contexts = [None, 4096, 10**6]
            names = source.sample("abcd", source.randrange(5))
            router.set_replicas(
                [ReplicaInfo(n, context_tokens=source.choice(contexts)) for n in names]
            )
        for released, decision in router.release(now):
            waiting.remove(released)
            take(decision)
        assert router.waiting == len(waiting)

    for sent in requests:
        router.finish(sent, now, None, ok=False)
    assert not any(one.in_flight for one in router.snapshot())


def test_a_prompt_with_a_picture_costs_what_its_text_does_and_teaches_nothing():
    router = router_for("a")
    now = teach(router, {"a": GPU})
    text_tokens = router.replicas.uncached_tokens(prompt(100_000))
    for _ in range(30):
        sent = router.route(prompt(100_000, has_media=True), now, may_wait=False)
        assert sent.prompt_tokens == text_tokens
        assert sent.predicted_ttft_s > GPU.step_s(prefill_tokens=100_000) / 2
        router.first_token(sent, now := now + 60)
        router.finish(sent, now := now + 60, Usage(130_000, 0, 100), ok=True)
    assert router.replicas.uncached_tokens(prompt(100_000)) == text_tokens
