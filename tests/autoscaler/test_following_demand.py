"""How `slo` follows bursts and days, through `step`."""

import json

import pytest

from tests.support.scaling import STARTUP_S, Service, World
from tokenyard_autoscaler import ModelState, Pod, Scaling
from tokenyard_autoscaler.policies.daily import SLOT_S, DailyPattern
from tokenyard_autoscaler.policies.rules import SAMPLE_S, RateHistory
from tokenyard_core.durations import DAY_S

CARRIES = 3
MORNING = "0 " * 3 + "20 " * 3 + "0 " * 138
"""Busy from 1,800 s to 3,600 s."""


def total(service):
    return sum(service.replicas.values())


def restarted(world, **changes):
    status = json.loads(json.dumps(world.state["model"].to_status() | changes))
    world.state = {"model": ModelState.from_status(status)}


def burst(world, model):
    """It is over before a replica can start. Returns the fleet through the lull that follows."""
    model.rate = 30
    world.run(STARTUP_S - 4)
    model.rate = 0
    return [total(model) for _ in world.ticks(120)]


def test_bursts_shorter_than_a_start_get_a_standing_fleet_that_outlives_a_restart():
    world = World(model := Service(rate=1, carries=CARRIES))
    world.now = 2800
    world.run(40)
    for _ in range(5):
        burst(world, model)
    lull = burst(world, model)
    assert 10 <= min(lull) <= max(lull) <= 13
    restarted(world)
    assert min(total(model) for _ in world.ticks(200)) == lull[-1]


def test_a_replica_serves_for_a_while_before_it_goes():
    world = World(model := Service(rate=2))
    world.run(200)
    burst_at, model.rate = world.now, 30
    world.run(6)
    model.rate, ready_at = 2, {}
    for now in world.ticks(120):
        assert all(now - ready_at.get(name, now) >= STARTUP_S / 2 for name in model.decision.drain)
        ready_at |= {pod.name: pod.ready_at for pod in model.pods if pod.ready_at}
    assert max(ready_at.values()) > burst_at


@pytest.mark.parametrize(("is_overspent", "is_held"), [(True, True), (False, False)])
def test_capacity_is_held_longer_while_the_budget_is_overspent(is_overspent, is_held):
    world = World(model := Service(rate=20))
    world.run(60)
    restarted(world, budget={"requests": 1e6, "missed": 2e5 * is_overspent, "seconds": 5e4})
    world.run(140)
    model.rate = 1
    world.run(160)
    assert (total(model) > 4) == is_held


@pytest.mark.parametrize(("took_s", "believed"), [(600, True), (5, False), (90_000, False)])
def test_a_fleet_that_is_taken_over_shows_a_slow_start(took_s, believed):
    world = World(Service(rate=1, pods=[Pod("old", "cheap/tp1", 900 - took_s, 900)]))
    world.run(2)
    assert world.state["model"].saved.startup_s == ({"cheap/tp1": took_s} if believed else {})


def test_what_is_added_to_a_fleet_that_was_taken_over_is_not_kept_as_long():
    world = World(model := Service(rate=10))
    world.run(60)
    restarted(world, rule=[10_800, False, False])
    world.run(60)
    model.rate = 40
    world.run(10)
    most, model.rate = total(model), 10
    world.run(240)
    assert total(model) < most


def test_a_day_is_learned_and_fits_in_the_status():
    history = RateHistory()
    for now in range(0, DAY_S + 20, int(SAMPLE_S)):
        history = history.after(20.0 if 1800 <= now < 3600 else 0.0, 0.05, now)
    assert history.day.to_text() == MORNING.strip()
    assert DailyPattern.from_text(MORNING) == history.day


def test_the_status_is_written_once_an_hour_and_then_holds_the_pattern():
    world, statuses = World(Service(rate=10)), set()
    world.now = 3600 - SLOT_S - 100
    world.run(300)
    for _ in world.ticks(500):
        statuses.add(json.dumps(world.state["model"].to_status()))
    assert len(statuses) == 2
    day = DailyPattern.from_text(world.state["model"].saved.day)
    assert day.highest(3300, 3300) == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("min_replicas", [0, 1])
def test_after_a_restart_replicas_are_ready_for_the_morning(min_replicas):
    world = World(model := Service(rate=1, scaling=Scaling(min_replicas=min_replicas, idle_s=10)))
    world.now = 1500
    world.run(60)
    model.rate = 0
    restarted(world, day=MORNING, rule=[900, False, True])
    world.run(180)
    assert total(model) == min_replicas
    world.run(56)
    assert model.ready.total() >= 20 / CARRIES
    assert "earlier days" in model.decision.explanation.message


@pytest.mark.parametrize(
    "stored", [{"headroom": 1.4}, {"day": "1 2"}, {"day": "nan " * 144}, {"rule": [7, True, True]}]
)
def test_state_from_another_release_opens(stored):
    state = ModelState.from_status({"planned": {"cheap/tp1": 3}, "correction": 0.8} | stored)
    assert (state.saved.planned, state.experience.correction.factor) == ({"cheap/tp1": 3}, 0.8)
    assert state.experience.history.day == DailyPattern()


def history_of(rates):
    history = RateHistory()
    for position, rate in enumerate(rates):
        history = history.after(rate, 0.05, position * SAMPLE_S)
    return history


@pytest.mark.parametrize(
    ("rates", "is_uneven"),
    [
        ([5] * 60, False),
        ([0] * 60, False),
        ([1] * 30 + [9] * 30, False),
        ([9] * 30 + [1] * 30, False),
        ([0] * 25 + [9] * 10 + [0] * 25, False),
        (([9] * 5 + [0] * 15) * 3, True),
    ],
)
def test_only_peaks_that_come_again_make_traffic_uneven(rates, is_uneven):
    assert (history_of(rates).unevenness(0.05) > 0.3) == is_uneven


@pytest.mark.parametrize(("startup_s", "is_chased"), [(10, True), (100, False), (550, False)])
def test_peaks_are_chased_only_if_they_outlast_a_start(startup_s, is_chased):
    history = history_of(([9] * 10 + [0] * 25) * 6)
    assert history.peaks_pass(0.05, startup_s) != is_chased


def test_a_higher_burst_that_will_pass_like_the_others_orders_no_fleet_of_its_size():
    world = World(model := Service(rate=1, carries=CARRIES))
    world.run(40)
    for _ in range(5):
        standing = burst(world, model)[-1]
    model.rate = 90
    world.run(4)
    model.rate = 0
    assert max(total(model) for _ in world.ticks(40)) < 1.5 * standing


def test_a_weekend_leaves_the_pattern_and_a_month_ends_it():
    day, mornings = DailyPattern.from_text(MORNING), []
    for _ in range(30):
        history = RateHistory(day=day)
        for now in range(1500, 3620, int(SAMPLE_S)):
            history = history.after(0.0, 0.05, now)
        day = history.day
        mornings.append(day.highest(1800, 3599))
    assert mornings[1] > 16
    assert mornings[-1] < 1
