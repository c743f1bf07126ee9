from itertools import permutations

import pytest
from msgspec.structs import replace

from benchmarks.tenancy.fairness import NOISY, QUIET, TARGETS, Sender, attainment, together, tokens
from tests.support.routers import GPU, prompt, router_for, teach
from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.queues.queue import MAX_WAITING
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import Refusal, ReplicaInfo, Share, Usage
from tokenyard_lab.simulator import Scenario, parse_fleet

HIGH, LOW = Share("high", priority=1), Share("low", priority=-1)
ONE_GPU = Scenario(parse_fleet("H100"), TARGETS)


def blocked(**options):
    """A taught router whose only backend is five seconds behind with two tenants' work."""
    router = router_for("a", **options)
    now = teach(router, {"a": GPU})
    for share in NOISY, NOISY, NOISY, LOW, LOW:
        router.route(prompt(50_000, share=share), now, may_wait=False)
    return router, now


def whose(waiting):
    return waiting.matched.request.share.tenant


@pytest.mark.parametrize("options", [{}, {"slo": (None, None)}, {"policy": "least-request"}])
def test_room_goes_by_priority_and_then_to_whoever_has_had_least(options):
    router, now = blocked(**options)
    for share in LOW, NOISY, QUIET, HIGH:
        assert isinstance(router.route(prompt(share=share), now), Waiting)
    router.set_replicas([ReplicaInfo("a"), ReplicaInfo("b")])
    released = router.release(now + 0.1)
    assert [whose(each) for each, _ in released] == ["high", "quiet", "noisy", "low"]
    assert {sent.replica.name for _, sent in released} == {"b"}


@pytest.mark.parametrize("priorities", sorted(set(permutations([-9, -9, 0, 9]))))
def test_priority_orders_the_requests_of_one_tenant(priorities):
    router = router_for("a")
    now = teach(router, {"a": GPU})
    for _ in range(5):
        router.route(prompt(50_000, share=NOISY), now, may_wait=False)
    for priority in priorities:
        router.route(prompt(share=NOISY._replace(priority=priority)), now)
    router.set_replicas([ReplicaInfo("a"), ReplicaInfo("b")])
    assert [each.share.priority for each, _ in router.release(now + 0.1)] == [9, 0, -9, -9]


def sent_at_once(visits_s, after_s):
    """Of a burst of 14, some time after a second tenant's visits."""
    router = router_for("a", slo=(2.0, None))
    now = teach(router, {"a": GPU})
    for at_s in visits_s:
        sent = router.route(prompt(share=QUIET), now + at_s)
        router.finish(sent, now + at_s, Usage(100, 0, 1), ok=True)
    burst = [router.route(prompt(7000, share=NOISY), now + after_s) for _ in range(14)]
    return sum(isinstance(each, InFlightRequest) for each in burst)


@pytest.mark.parametrize(
    ("visits_s", "after_s"), [([0], 0), ([0], 5), ([0], 500), ([0, 1], 40), ([0, 300], 301)]
)
def test_no_room_is_kept_for_a_tenant_that_is_not_expected_back(visits_s, after_s):
    assert sent_at_once(visits_s, after_s) == sent_at_once([], after_s) >= 13


@pytest.mark.parametrize(("visits_s", "after_s"), [([0, 1], 5), ([0, 60], 180)])
def test_room_is_kept_for_a_tenant_that_keeps_coming(visits_s, after_s):
    assert sent_at_once(visits_s, after_s) < 7


def test_a_woken_model_serves_by_priority_and_then_in_turns_by_weight():
    router = router_for("")
    router.set_asleep(60.0, 0.0)
    for share in [Share("a")] * 3 + [Share("b", weight=2)] * 4 + [Share("c", priority=1)]:
        router.route(prompt(share=share), 0.0)
    assert (router.release(50.0), router.held, router.waiting) == ([], 8, 0)
    router.set_replicas([ReplicaInfo("x")])
    router.set_asleep(None, 50.0)
    assert "".join(whose(each) for each, _ in router.release(50.0)) == "cabbabba"


def test_a_full_queue_sheds_the_lowest_priority_and_then_the_longest_line():
    router, now = blocked()
    for share in [LOW] * 2 + [NOISY] * (MAX_WAITING - 2):
        router.route(prompt(share=share), now)
    assert isinstance(router.route(prompt(share=LOW), now), Refusal)
    assert all(isinstance(router.route(prompt(share=QUIET), now), Waiting) for _ in range(3))
    assert sorted(whose(each) for each, _ in router.release(now)) == ["low", "low", "noisy"]
    assert isinstance(router.route(prompt(share=NOISY), now), Refusal)


def test_an_overloaded_tenants_next_turn_goes_before_its_new_sessions():
    router, now = blocked()
    for _ in range(30):
        router.route(prompt(share=NOISY), now)
    for tick in range(110):
        router.release(now + tick / 10)
    now += 11
    router.route(prompt(2000, topic=1, share=NOISY), now, may_wait=False)
    router.route(prompt(share=LOW), now, may_wait=False)
    opening = router.route(prompt(2500, topic=2, share=NOISY), now)
    turn = router.route(prompt(2500, topic=1, share=NOISY), now + 0.01)
    router.set_replicas([ReplicaInfo("a"), ReplicaInfo("b")])
    decided = dict(router.release(now + 0.1))
    assert isinstance(decided[opening], Refusal)
    assert isinstance(decided[turn], InFlightRequest)


def test_asking_for_several_choices_skips_no_queue_and_a_cancelled_request_leaves_it():
    router, now = blocked()
    waiting = router.route(prompt(share=NOISY, generates=False), now)
    assert isinstance(waiting, Waiting)
    router.cancel(waiting)
    assert router.waiting == 0


def test_without_a_target_nothing_is_shed_for_minutes():
    router, now = blocked(slo=(None, None))
    for _ in range(50):
        router.route(prompt(share=LOW), now)
    outcomes = [each for second in range(290) for _, each in router.release(now + second)]
    assert all(isinstance(each, InFlightRequest) for each in outcomes)
    router.release(now + 301)
    assert router.waiting == 0


def test_a_gateway_gives_way_to_a_tenant_that_waits_at_another():
    full, now = blocked()
    roomy = router_for("a")
    teach(roomy, {"a": GPU})
    roomy.route(prompt(share=QUIET), now)
    full.route(prompt(share=HIGH), now)
    full.release(now)
    roomy.apply_updates(
        "full", replace(full.drain_updates(now), placed=[], open_requests=None), now
    )
    assert isinstance(roomy.route(prompt(share=LOW), now), Waiting)
    assert roomy.release(now + 0.1) == []
    assert [whose(each) for each, _ in roomy.release(now + 0.2)] == ["low"]


def test_one_tenant_alone_is_routed_as_if_there_were_none():
    flood = {NOISY: Sender("shared-prompt", 12)}
    assert together(flood, ONE_GPU, 50) == together(flood, ONE_GPU, 50, told_apart=False)


def test_a_flood_costs_a_quiet_tenant_under_two_points():
    quiet = {QUIET: Sender("shared-prompt", 1.5)}
    flooded = quiet | {NOISY: Sender("shared-prompt", 20)}
    alone = attainment(together(quiet, ONE_GPU, 100)["quiet"])
    assert attainment(together(flooded, ONE_GPU, 100)["quiet"]) > alone - 2
    assert attainment(together(flooded, ONE_GPU, 60, told_apart=False)["quiet"]) < alone - 20


def test_weights_divide_tokens_and_not_requests():
    senders = {Share("heavy", weight=3): Sender("chat", 30), QUIET: Sender("agents", 5)}
    served = together(senders, ONE_GPU, 80)
    assert tokens(served["heavy"]) / tokens(served["quiet"]) == pytest.approx(3, rel=0.1)


def test_the_low_priority_is_shed_and_the_high_is_not():
    senders = {HIGH: Sender("shared-prompt", 3), LOW: Sender("shared-prompt", 10)}
    served = together(senders, ONE_GPU, 70)
    assert {name: {it.status for it in of} for name, of in served.items()} == {
        "high": {"ok"},
        "low": {"ok", "shed"},
    }


def test_a_quiet_tenants_long_prompts_get_past_a_flood():
    senders = {QUIET: Sender("agents", 0.5), NOISY: Sender("shared-prompt", 12)}
    long = [it for it in together(senders, ONE_GPU, 90)["quiet"] if it.prompt_tokens > 15_000]
    assert len(long) > 5
    assert not any(it.was_refused for it in long)


def test_tenants_that_the_fleet_keeps_up_with_are_served_as_well_as_one():
    senders = {QUIET: Sender("agents", 0.7), NOISY: Sender("agents", 0.7)}
    apart, as_one = (
        attainment([it for of in together(senders, ONE_GPU, told_apart=told).values() for it in of])
        for told in (True, False)
    )
    assert apart > as_one - 3
