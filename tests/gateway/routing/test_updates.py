"""Sharing between routers, with the test as the transport."""

import random

import msgspec
import pytest

from tests.support.routers import GPU, in_flight, prompt, router_for, teach
from tokenyard_core.engines import EngineStats
from tokenyard_gateway.routing.peers.updates import Updates
from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.state.replica import InFlightRequest


def send(source, target, now):
    if updates := source.drain_updates(now):
        wire = msgspec.msgpack.encode(updates)
        target.apply_updates("peer", msgspec.msgpack.decode(wire, type=Updates), now)


@pytest.fixture
def routers():
    pair = router_for("abcd", seed=1), router_for("abcd", seed=2)
    for router in pair:
        router.drain_updates(0.0)
    return pair


def test_a_peer_learns_placements_load_and_speed(routers):
    one, other = routers
    now = teach(one, {"a": GPU})
    sent = one.route(prompt(2000, topic=1), now, only="a")
    send(one, other, now)
    assert in_flight(other) == in_flight(one)
    assert other.snapshot()[0].model == one.snapshot()[0].model
    one.finish(sent, now, None, ok=True)
    send(one, other, now)
    assert not any(in_flight(other).values())
    assert other.route(prompt(2100, topic=1), now).replica.name == "a"


@pytest.mark.parametrize("seed", range(5))
def test_lost_batches_are_repaired_within_a_second(routers, seed):
    (one, other), source, requests = routers, random.Random(seed), []
    for tick in range(200):
        now = tick / 20
        requests.append(one.route(prompt(streamed=source.random() < 0.8), now))
        one.first_token(source.choice(requests), now)
        if source.random() < 0.8:
            one.finish(requests.pop(source.randrange(len(requests))), now, None, ok=True)
        if source.random() < 0.5:
            one.drain_updates(now)
        else:
            send(one, other, now)
    send(one, other, now + 1)
    assert in_flight(other) == in_flight(one)


def test_a_silent_peer_is_forgotten(routers):
    one, other = routers
    one.route(prompt(), 0.0, only="b")
    send(one, other, 0.0)
    other.observe("a", EngineStats(), 3.0)
    assert in_flight(other)["b"] == 1
    other.observe("a", EngineStats(), 4.0)
    assert in_flight(other)["b"] == 0


def test_backends_that_only_the_peer_knows_are_ignored(routers):
    one, other = routers[0], router_for("a")
    teach(one, {"b": GPU})
    one.route(prompt(), 100.0, only="b")
    send(one, other, 100.0)
    assert in_flight(other) == {"a": 0}


def test_an_idle_router_sends_only_a_heartbeat(routers):
    sent = [routers[0].drain_updates(tick / 20) for tick in range(1, 61)]
    assert sum(updates is not None for updates in sent) == 3


def test_gateways_take_turns_once_their_bursts_collide_and_stop_if_batches_do(routers):
    one, other = routers
    now = teach(one, dict.fromkeys("abcd", GPU))
    for _ in range(10):
        now += 0.05
        for router in routers:
            router.finish(router.route(prompt(30_000), now, may_wait=False), now, None, ok=False)
        send(other, one, now)
        send(one, other, now)

    kept, cancelled = one.route(prompt(), now), one.route(prompt(), now)
    assert isinstance(kept, Waiting)
    assert one.release(now + 0.02) == []
    assert len(one.drain_updates(now + 0.05).placed) == 2
    one.cancel(cancelled)
    assert [waiting for waiting, _ in one.release(now + 0.06)] == [kept]
    assert sum(in_flight(one).values()) == 1

    stranded = one.route(prompt(), now + 0.07)
    assert [waiting for waiting, _ in one.release(now + 0.25)] == [stranded]
    assert isinstance(one.route(prompt(), now + 0.25), InFlightRequest)
