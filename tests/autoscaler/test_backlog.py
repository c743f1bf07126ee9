"""Batches buy no GPU, unless one would miss its window or its model sleeps."""

import random
from itertools import groupby

import pytest

from tests.support.scaling import CHEAP, DEAR, FAST, SLOW, TICK_S, Service, World
from tokenyard_autoscaler import ModelState, Pool, Scaling
from tokenyard_autoscaler.policies.backlog import replica_s
from tokenyard_core.wire.demand import Backlog

SPEEDS = {"cheap": SLOW, "dear": FAST}
KPA = Scaling("kpa")
"""Its steps are quick, since it asks no solver."""
ONE = Backlog(1, 1000, 100, 0.0)


class Night:
    """One batch, of so many seconds of a cheap replica. Online traffic fills `busy` replicas."""

    def __init__(self, work_s, window_s, busy=1.0, pools=(CHEAP,), others=(), scaling=KPA):
        self.model = Service(scaling=scaling, rate=0.1, total_metric=0.5, background_queued=100)
        self.world = World(self.model, *others, pools=pools)
        self.world.run(60)
        self.left = work_s / replica_s(ONE, SLOW)
        self.busy, self.due_at = busy, self.world.now + window_s
        self.fleets = []

    def run(self, seconds):
        for _ in self.world.ticks(seconds):
            rate = sum(n / replica_s(ONE, SPEEDS[name]) for name, n in self.model.ready.items())
            self.left -= max(rate - self.busy / replica_s(ONE, SLOW), 0) * TICK_S
            left = max(round(self.left), 0)
            backlog = Backlog(left, left * 1000, left * 100, self.due_at)
            self.model.backlogs = {"batch": backlog} if left else {}
            self.fleets.append(self.model.replicas)
        return self

    @property
    def most(self):
        return max(sum(fleet.values()) for fleet in self.fleets)


def test_a_batch_that_spare_room_will_finish_buys_nothing():
    night = Night(work_s=400, window_s=900, busy=0.5).run(900)
    assert (night.left <= 0, night.most) == (True, 1)


def test_a_batch_with_a_long_window_waits_for_a_quiet_hour():
    assert Night(work_s=3600, window_s=86_400).run(400).most == 1


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_that_would_miss_ends_in_time_and_gives_its_replicas_back(seed):
    source = random.Random(seed)
    work_s = source.uniform(400, 2500)
    night = Night(work_s, window_s=1000, busy=source.uniform(0.8, 1.0)).run(1000)
    assert night.left <= 0
    paid_s = sum(sum(fleet.values()) - 1 for fleet in night.fleets) * TICK_S
    assert paid_s < 1.1 * work_s + 60 * night.most
    assert night.run(40).model.replicas == {"cheap": 1}


@pytest.mark.parametrize("work_s", [370, 400, 430, 460])
def test_what_a_bought_replica_does_is_not_taken_for_spare_room(work_s):
    night = Night(work_s, window_s=300, busy=0.0, scaling=Scaling("kpa", max_replicas=2)).run(300)
    assert night.left <= 0
    sizes = [size for size, _ in groupby(sum(fleet.values()) for fleet in night.fleets)]
    assert sizes in ([1, 2], [1, 2, 1])
    assert night.run(40).model.decision.explanation.reason == "ScaledDown"


@pytest.mark.parametrize(("price", "bought"), [(8.0, "cheap"), (1.0, "dear")])
def test_it_buys_what_does_the_work_for_least(price, bought):
    night = Night(8000, 1000, pools=(CHEAP, Pool(DEAR.name, price))).run(200)
    assert list(night.world.state["model"].saved.for_batches) == [f"{bought}/tp1"]
    assert "A batch needs" in night.model.decision.explanation.message


def test_it_stays_within_max_replicas_and_outlives_a_restart():
    night = Night(50_000, 1000, scaling=Scaling(max_replicas=3)).run(300)
    assert night.most == 3
    night.world.state = {"model": ModelState.from_status(night.world.state["model"].to_status())}
    assert night.run(100).fleets[-50:] == [{"cheap": 3}] * 50


def test_another_models_online_demand_takes_the_gpus_back():
    other = Service("other", rate=0.1)
    night = Night(50_000, 2000, pools=(Pool("cheap", 0.5, max_gpus=4),), others=[other]).run(300)
    assert night.model.replicas == {"cheap": 3}
    other.rate = 20
    night.run(30)
    assert (night.model.replicas, other.replicas) == ({"cheap": 1}, {"cheap": 3})


def test_a_batch_that_its_tenants_limit_holds_back_buys_nothing():
    night = Night(50_000, 1000)
    night.model.background_queued = 0
    assert night.run(300).most == 1


def test_a_batch_wakes_its_model_and_keeps_it_awake():
    world = World(model := Service(scaling=Scaling(min_replicas=0, idle_s=30)), pools=(CHEAP, DEAR))
    world.run(200)
    assert not model.replicas
    model.backlogs = {"batch": Backlog(10, 10_000, 1000, world.now + 86_400)}
    world.run(200)
    assert model.replicas == {"cheap": 1}
