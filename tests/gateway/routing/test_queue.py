import random

import pytest

from tests.support.routers import CPU, GPU, in_flight, prompt, router_for, serve, teach
from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.queues.queue import MAX_WAITING
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import Refusal, ReplicaInfo, Share

OVERLOADED = Refusal("overloaded", retry_after_s=5.0)


def blocked(**options):
    """A taught router whose only backend is five seconds behind, its requests, and the time."""
    router = router_for("a", **options)
    now = teach(router, {"a": GPU})
    return router, [router.route(prompt(50_000), now, may_wait=False) for _ in range(5)], now


def release_for(router, now, seconds):
    return [pair for tick in range(seconds * 50) for pair in router.release(now + tick / 50)]


def test_a_request_waits_until_a_backend_can_take_it():
    router, requests, now = blocked()
    waiting = router.route(prompt(), now)
    assert isinstance(waiting, Waiting)
    assert router.release(now + 0.1) == []
    for sent in requests:
        router.finish(sent, now + 0.2, None, ok=False)
    [(released, sent)] = router.release(now + 0.4)
    assert (released, sent.replica.name, router.waiting) == (waiting, "a", 0)


def test_waiting_requests_go_to_a_new_backend_in_order_of_deadline():
    router, _, now = blocked()
    waiting = [router.route(prompt(), now + n / 100) for n in range(20)]
    router.set_replicas([ReplicaInfo("a"), ReplicaInfo("b")])
    released = router.release(now + 0.3)
    assert [(one, sent.replica.name) for one, sent in released] == [(one, "b") for one in waiting]


def test_a_few_late_requests_are_served_and_not_shed():
    router, _, now = blocked()
    for _ in range(3):
        router.route(prompt(), now)
    assert [type(decision) for _, decision in release_for(router, now, 11)] == [InFlightRequest] * 3


def overloaded():
    """Fifty requests have waited in vain, and one more is in line."""
    router, requests, now = blocked()
    for _ in range(50):
        router.route(prompt(), now)
    assert release_for(router, now, 9) == []
    router.route(prompt(), now + 9)
    decisions = [decision for _, decision in release_for(router, now + 9, 2)]
    assert decisions.count(OVERLOADED) > 45
    return router, requests, now + 11


def test_lasting_overload_refuses_at_once_and_ends_with_the_load():
    router, requests, now = overloaded()
    assert router.route(prompt(), now) == OVERLOADED
    assert isinstance(router.route(prompt(), now + 90), Waiting)
    for sent in requests:
        router.finish(sent, now + 90, None, ok=False)
    release_for(router, now + 90, 11)
    assert not any(router.route(prompt(), now + 102) == OVERLOADED for _ in range(10))


def test_overload_refuses_every_size_alike():
    router, _, now = overloaded()
    assert {router.route(prompt(tokens), now) for tokens in (10, 5000, 400_000)} == {OVERLOADED}


def test_overload_lets_in_no_retry_while_it_refuses_first_tries():
    router, _, now = overloaded()
    assert router.route(prompt(), now) == OVERLOADED
    router.set_replicas([ReplicaInfo(name) for name in "abcd"])
    assert router.route(prompt(is_retry=True), now + 1) == OVERLOADED
    assert isinstance(router.route(prompt(), now + 1), InFlightRequest)
    assert isinstance(router.route(prompt(is_retry=True), now + 3), InFlightRequest)


def test_overload_refuses_new_sessions_before_the_next_turns_of_others():
    router, _, now = overloaded()
    router.route(prompt(2000, topic=1), now, may_wait=False)
    assert router.route(prompt(2500, topic=2), now) == OVERLOADED
    assert isinstance(router.route(prompt(2500, topic=1), now), Waiting)


@pytest.mark.parametrize(
    ("attainment", "in_time", "refuses"), [(0.9, 4, False), (0.9, 3, True), (0.99, 3, False)]
)
def test_how_many_must_be_late_before_any_is_refused_goes_by_the_slo(attainment, in_time, refuses):
    router, _, now = blocked()
    router.configure("slo", 2.0, 0.05, attainment)
    router.set_replicas([ReplicaInfo("a"), ReplicaInfo("b")])
    decisions, only_a = [], frozenset("a")
    for tick in range(1000):
        at = now + tick / 50
        decisions.append(router.route(prompt(hosts=None if tick % 5 < in_time else only_a), at))
        if isinstance(decisions[-1], InFlightRequest) and decisions[-1].replica.name == "b":
            router.finish(decisions[-1], at, None, ok=False)
        decisions += [decision for _, decision in router.release(at)]
    assert sum(isinstance(decision, Waiting) for decision in decisions) > 50
    assert (OVERLOADED in decisions) == refuses


@pytest.mark.parametrize("waited_s", [3.0, 9.0, 11.0, 60.0])
def test_requests_made_late_by_their_prefill_pod_are_not_shed_while_there_is_room(waited_s):
    router = router_for("a")
    now = teach(router, {"a": GPU})
    router.first_token(router.route(prompt(), now), now)
    for _ in range(30):
        router.route(prompt(waited_s=waited_s), now)
        [(_, sent)] = release_for(router, now, 1)
        assert isinstance(sent, InFlightRequest)
        now += 1
        router.finish(sent, now, None, ok=False)


def test_a_prompt_too_long_ever_to_be_in_time_is_served_even_in_overload():
    router, _, now = blocked()
    router.route(prompt(), now - 0.001, may_wait=False)
    for _ in range(50):
        router.route(prompt(), now)
    huge = router.route(prompt(400_000), now)
    decisions = dict(release_for(router, now, 11))
    assert isinstance(decisions.get(huge, huge), InFlightRequest)
    assert sum(isinstance(decision, Refusal) for decision in decisions.values()) > 45


def test_a_prompt_that_fits_no_context_goes_straight_to_its_400_and_leaves_no_trace():
    router, _, now = blocked()
    router.set_replicas([ReplicaInfo("a", context_tokens=64_000)])
    assert isinstance(router.route(prompt(500_000, topic=1), now), InFlightRequest)
    assert router.snapshot()[0].indexed_blocks == 0


def test_the_queue_is_bounded():
    router, _, now = blocked()
    decisions = [router.route(prompt(), now) for _ in range(MAX_WAITING + 10)]
    assert router.waiting == MAX_WAITING
    assert {decision.reason for decision in decisions[MAX_WAITING:]} == {"overloaded"}


@pytest.mark.parametrize("options", [{"slo": (None, None)}, {"policy": "prefix"}])
def test_nothing_waits_without_an_slo_or_under_another_policy(options):
    router, _, now = blocked(**options)
    assert all(isinstance(router.route(prompt(), now), InFlightRequest) for _ in range(100))


def test_nothing_waits_on_the_word_of_an_unlearned_model():
    router = router_for("a")
    assert all(isinstance(router.route(prompt(50_000), 0.0), InFlightRequest) for _ in range(100))


def test_nothing_waits_for_an_engine_that_can_never_meet_the_slo():
    router = router_for("a")
    now = teach(router, {"a": CPU})
    assert all(isinstance(router.route(prompt(500), now), InFlightRequest) for _ in range(100))


def test_retries_pinned_requests_and_embeddings_never_wait():
    router, _, now = blocked()
    assert isinstance(router.route(prompt(), now, may_wait=False), InFlightRequest)
    assert isinstance(router.route(prompt(), now, only="a"), InFlightRequest)
    assert isinstance(router.route(prompt(generates=False), now), InFlightRequest)


def test_a_cancelled_request_is_never_placed():
    router, _, now = blocked()
    router.cancel(router.route(prompt(), now))
    assert (router.waiting, release_for(router, now, 11), in_flight(router)) == (0, [], {"a": 5})


def test_waiting_ends_when_the_backends_or_the_slo_go():
    router, _, now = blocked()
    router.route(prompt(), now)
    router.configure("slo", None, None)
    assert [decision.replica.name for _, decision in router.release(now)] == ["a"]
    router.configure("slo", 2.0, None)
    router.route(prompt(), now)
    router.set_replicas([])
    assert [decision.reason for _, decision in router.release(now)] == ["no-backend"]


def test_time_spent_before_routing_brings_a_deadline_forward():
    router, _, now = blocked()
    first, urgent = router.route(prompt(), now), router.route(prompt(waited_s=1.0), now)
    router.set_replicas([ReplicaInfo("a"), ReplicaInfo("b")])
    assert [one for one, _ in router.release(now + 0.1)] == [urgent, first]


def test_those_who_wait_as_a_model_falls_asleep_are_held_for_the_whole_timeout():
    router, _, now = blocked()
    router.route(prompt(), now)
    router.set_replicas([])
    router.set_asleep(30.0, now + 1)
    assert (router.release(now + 30.5), router.held, router.waiting) == ([], 1, 0)
    assert [decision.reason for _, decision in router.release(now + 31.5)] == ["wake-timeout"]


def test_a_lone_tenant_that_waited_for_a_wake_is_sent_at_once_and_never_shed():
    router = router_for("a")
    now = teach(router, {"a": GPU})
    router.replicas.set_available("a", False)
    router.set_asleep(600.0, now)
    for generates in [True, False] * 20:
        router.route(prompt(50_000, generates=generates), now)
    assert router.route(prompt(), now, may_wait=False).reason == "no-backend"
    router.replicas.set_available("a", True)
    router.set_asleep(None, now + 200)
    assert [type(decision) for _, decision in router.release(now + 200)] == [InFlightRequest] * 40


@pytest.mark.parametrize("seed", range(12))
def test_whatever_happens_each_waiting_request_leaves_exactly_once(seed):
    source = random.Random(seed)
    router, _, now = blocked(policy=source.choice(["slo", "slo", "prefix"]))
    shares = [None, Share("a"), Share("a", 3), Share("b", weight=2)][: source.randint(1, 4)]
    waiting = {}
    for step in range(300):
        now += source.expovariate(10)
        request = prompt(source.choice([100, 20_000, 400_000]), share=source.choice(shares))
        if isinstance(decision := router.route(request, now), Waiting):
            waiting[decision] = step
        if waiting and source.random() < 0.1:
            router.cancel(cancelled := source.choice(list(waiting)))
            del waiting[cancelled]
        if source.random() < 0.03:
            names = source.choice(["", "a", "ab"])
            router.set_replicas([ReplicaInfo(name) for name in names])
            router.set_asleep(source.choice([None, 2.0]) if not names else None, now)
        for released, _ in router.release(now):
            del waiting[released]
        assert router.waiting + router.held == len(waiting)
    assert {released for released, _ in router.release(now + 400)} == set(waiting)


def behind_young_streams():
    router = router_for("a")
    now = teach(router, {"a": GPU})
    for _ in range(12):
        now = serve(router, "a", GPU, 1000, 8, now + 0.1)
    for _ in range(4):
        router.first_token(router.route(prompt(), now, may_wait=False), now)
    return router, now


def test_a_prefill_with_time_to_spare_lets_young_streams_get_ahead_first():
    router, now = behind_young_streams()
    assert isinstance(router.route(prompt(30_000), now), Waiting)
    [(_, sent)] = release_for(router, now, 2)
    assert sent.placed_at + sent.predicted_ttft_s < now + 2


def test_a_prefill_that_harms_nobody_or_has_no_time_to_spare_is_not_paced():
    for request in prompt(100), prompt(30_000, waited_s=0.9):
        router, now = behind_young_streams()
        assert isinstance(router.route(request, now), InFlightRequest)
