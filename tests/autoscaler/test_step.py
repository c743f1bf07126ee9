import json
from dataclasses import replace

import msgspec
import pytest

from tests.support.scaling import CHEAP, DEAR, FAST, SLOW, STARTUP_S, Service, World
from tokenyard_autoscaler import ModelObservation, ModelState, Pool, Scaling, Targets, decide
from tokenyard_autoscaler.recommendation import LONGEST_START_S
from tokenyard_core.wire.demand import BackendLoad


def total(service):
    return sum(service.replicas.values())


def settled(service, seconds=150, **world):
    world = World(service, **world)
    world.run(seconds)
    return world


def test_steady_traffic_gets_a_steady_fleet_and_a_steady_status():
    world = settled(model := Service(rate=10), 200)
    status = world.state["model"].to_status()
    for _ in world.ticks(60):
        assert world.state["model"].to_status() == status
    why = model.decision.explanation
    assert 3 <= total(model) <= 6
    assert why.cost_per_hour == 0.5 * total(model)
    assert "1,000 tokens in" in why.message
    assert f"{total(model)} on cheap at ${why.cost_per_hour:.2f}/h" in why.message


def test_a_burst_is_answered_in_seconds_and_loading_pods_are_not_ordered_twice():
    world = settled(model := Service(rate=5))
    before, model.rate = total(model), 25
    world.run(8)
    assert total(model) >= 3 * before
    most = max(total(model) for _ in world.ticks(100))
    assert most <= total(model) * 1.25


def test_a_ramp_is_met_ahead_of_time():
    world = settled(climbing := Service(rate=10), 60)
    for _ in world.ticks(120):
        climbing.rate += 1
    assert world.state["model"].slo.wanted_per_s > 1.05 * climbing.rate
    settled(steady := Service(rate=climbing.rate))
    assert total(climbing) > total(steady)


@pytest.mark.parametrize("rate", range(8, 20))
def test_a_load_that_wavers_a_little_never_stops_and_starts_a_replica(rate):
    world = World(model := Service(rate=rate))
    opening = [total(model) for _ in world.ticks(200)]
    top = opening.index(max(opening))
    # A new model's extra headroom comes once, and goes once.
    assert opening == sorted(opening[:top]) + sorted(opening[top:], reverse=True)
    sizes = opening[-1:]
    for wave in 1.02, 0.98, 1.02, 0.98, 1.02:
        model.rate = rate * wave
        sizes += [total(model) for _ in world.ticks(100)]
    assert sizes == sorted(sizes)


def test_a_lull_is_waited_out_before_anything_is_removed():
    world = settled(model := Service(rate=20))
    before, model.rate = total(model), 1
    world.run(20)
    assert total(model) >= before - 1
    world.run(120)
    assert total(model) == 1
    assert model.decision.explanation.reason == "ScaledDown"


def test_cached_tokens_need_no_replicas_and_long_prompts_need_more():
    fleets = []
    for tokens in (2000, 1900, 100), (2000, 0, 100), (6000, 0, 100):
        settled(model := Service(rate=10, tokens=tokens), 80)
        fleets.append(total(model))
    assert 2 * fleets[0] < fleets[1] < fleets[2] / 2


def test_demand_is_summed_over_gateways():
    settled(one := Service(rate=21))
    settled(three := Service(rate=21, gateways=3))
    assert three.replicas == one.replicas


def test_misses_on_a_fleet_that_should_be_enough_add_replicas():
    world = settled(model := Service(rate=10))
    before, model.missing = total(model), True
    world.run(120)
    assert total(model) > before
    assert world.state["model"].saved.correction < 0.8


@pytest.mark.parametrize("silent", [{0}, {0, 1}])
@pytest.mark.parametrize("scaling", [Scaling(min_replicas=0, idle_s=10), Scaling("kpa", target=2)])
def test_silence_is_not_read_as_zero(silent, scaling):
    world = settled(model := Service(scaling=scaling, rate=20, gateways=2, total_metric=12))
    before = model.replicas
    model.silent, model.rate, model.total_metric = silent, 0, 0
    world.run(400)
    assert model.replicas == before
    assert model.decision.explanation.reason == "NoData"


def test_a_restarted_gateway_is_neither_a_burst_nor_a_lull():
    world = settled(model := Service(rate=20), 200)  # Until its first headroom is released.
    before = model.replicas
    model.meters.clear()
    assert all(model.replicas == before for _ in world.ticks(100))


@pytest.mark.parametrize("overflow", [[DEAR], []])
def test_a_restart_from_status_changes_nothing(overflow):
    world = settled(model := Service(rate=20), 200, pools=[replace(CHEAP, max_gpus=3), *overflow])
    before, status = model.decision, world.state["model"].to_status()
    assert len(json.dumps(status)) < 2000
    world.state = {"model": ModelState.from_status(json.loads(json.dumps(status)))}
    assert all(model.decision == before for _ in world.ticks(100))


@pytest.mark.parametrize("status", [None, "x", {"planned": 3}, {"correction": 0}])
def test_an_unreadable_status_holds_the_fleet(status):
    world = settled(model := Service(rate=20))
    before, world.state = model.replicas, {"model": ModelState.from_status(status)}
    assert all(model.replicas == before for _ in world.ticks(40))


def test_a_model_sleeps_from_readiness_and_wakes_for_a_held_request():
    world = World(model := Service(scaling=Scaling(min_replicas=0, idle_s=10)))
    world.run(STARTUP_S + 10)
    assert total(model) == 1
    world.run(6)
    assert (model.replicas, model.decision.explanation.reason) == ({}, "Asleep")
    model.held = 1
    world.run(2)
    assert (model.replicas, model.decision.explanation.reason) == ({"cheap": 1}, "Woke")


@pytest.mark.parametrize(
    ("is_failing", "held", "after_s", "replicas"),
    [(True, 0, 0, 0), (True, 1, 0, 1), (False, 0, 3600, 1), (False, 0, LONGEST_START_S, 0)],
)
def test_a_model_that_never_starts_sleeps_unless_a_request_waits(
    is_failing, held, after_s, replicas
):
    world = World(model := Service(scaling=Scaling(min_replicas=0, idle_s=10), held=held))
    for tick, _ in enumerate(world.ticks(40)):
        stuck = {"created_at": 1e9, "ready_at": None, "is_failing": is_failing}
        model.pods = [replace(pod, **stuck) for pod in model.pods]
        if tick == 2:
            model.meters.clear()
            world.now += after_s
    assert total(model) == replicas
    assert ("did not start" in model.decision.explanation.seen) == (replicas == 0)


def test_a_running_stream_keeps_a_model_awake():
    model = Service(scaling=Scaling(min_replicas=0, idle_s=10))
    model.loads = {"pod-0": BackendLoad("pod-0", in_flight=1)}
    settled(model)
    assert total(model) == 1


@pytest.mark.parametrize("most", [None, 8])
def test_new_replicas_are_ready_before_old_ones_go(most):
    model = Service(rate=10, scaling=Scaling(max_replicas=most))
    world = settled(model, pools=[replace(CHEAP, max_gpus=0), DEAR])
    assert model.replicas == {"dear": 1}
    world.pools[0] = CHEAP
    for _ in world.ticks(100):
        assert model.ready["dear"] or model.ready["cheap"] == total(model) > 2
    assert set(model.replicas) == {"cheap"}


def test_a_small_saving_moves_nothing():
    model = Service(rate=10, estimates={"a": SLOW, "b": SLOW})
    world = settled(model, pools=[Pool("a", 1.0), Pool("b", 1.01)])
    world.pools[1] = Pool("b", 0.98)
    world.run(100)
    assert set(model.replicas) == {"a"}


def test_the_pod_with_the_least_work_and_cache_is_drained():
    world = settled(model := Service(scaling=Scaling("fixed", 3)), 30)
    for name, in_flight, cached in ("pod-0", 2, 0), ("pod-1", 1, 9000), ("pod-2", 9, 0):
        model.loads[name] = BackendLoad(name, in_flight, cache_value=cached)
    model.scaling = Scaling("fixed", 2)
    world.run(2)
    assert model.decision.drain == ["pod-0"]


def test_demand_leaves_a_pool_that_cannot_schedule_and_returns_later():
    model = Service(rate=10, scaling=Scaling(pending_s=60))
    world = settled(model, 50, pools=[CHEAP, DEAR], nodes={"cheap": 1})
    assert model.ready["dear"] == 1
    assert model.decision.explanation.limit == "unschedulable"
    assert sum(pod.unschedulable for pod in model.pods) <= 1
    world.run(60)
    assert not any(pod.unschedulable for pod in model.pods)
    world.nodes = {}
    world.run(340)
    assert set(model.replicas) == {"cheap"}


@pytest.mark.parametrize("pools", [[CHEAP], [CHEAP, DEAR]])
def test_one_pod_stays_pending_and_the_pool_is_used_as_soon_as_it_gets_a_node(pools):
    world = settled(model := Service(rate=10), 100, pools=pools, nodes={"cheap": 1})
    assert sum(pod.unschedulable for pod in model.pods) == 1
    world.nodes = {}
    world.run(100)
    assert set(model.replicas) == {"cheap"}
    assert model.decision.shortfall is None


@pytest.mark.parametrize(
    ("scaling", "world", "replicas", "limit"),
    [
        (Scaling(max_replicas=2), {}, 2, "maxReplicas"),
        (Scaling(min_replicas=30), {}, 30, "minReplicas"),
        (Scaling(), {"pools": [replace(CHEAP, max_gpus=3)]}, 3, "maxGPUs"),
        (Scaling(), {"power_budget_w": 250, "pools": [CHEAP, DEAR]}, 2, "powerBudget"),
        (Scaling("fixed", 5), {"power_budget_w": 250}, 2, "powerBudget"),
        (Scaling(), {"pools": []}, 0, "noPool"),
    ],
)
def test_the_limit_that_binds_is_named(scaling, world, replicas, limit):
    settled(model := Service(rate=20, scaling=scaling), 60, **world)
    assert (total(model), model.decision.explanation.limit) == (replicas, limit)
    assert bool(model.decision.shortfall) == (limit != "minReplicas")


def test_models_share_a_pool_and_a_woken_one_gets_its_first_replica():
    busy = Service("busy", rate=40)
    sleepy = Service("sleepy", scaling=Scaling(min_replicas=0, idle_s=2))
    world = World(busy, sleepy, pools=[replace(CHEAP, max_gpus=4)])
    world.run(60)
    assert (total(busy), total(sleepy)) == (4, 0)
    sleepy.rate = sleepy.held = 1
    assert all(total(busy) + total(sleepy) <= 4 for _ in world.ticks(30))
    assert (total(busy), total(sleepy)) == (3, 1)


def test_long_prompts_are_planned_onto_the_pool_that_can_serve_them_in_time():
    model = Service(rate=1, tokens=(30_000, 0, 100))
    settled(model, 100, pools=[CHEAP, DEAR])
    assert set(model.replicas) == {"dear"}


def test_a_split_fleet_comes_with_shares_for_the_router():
    settled(model := Service(rate=34), 100, pools=[replace(CHEAP, max_gpus=6), DEAR])
    shares = model.decision.shares
    assert set(shares) == set(model.placed) == {"cheap/tp1", "dear/tp1"}
    assert shares["cheap/tp1"][3] + shares["dear/tp1"][3] == pytest.approx(1, abs=0.011)
    assert shares["dear/tp1"][3] > shares["cheap/tp1"][3]


def test_an_impossible_slo_is_reported_with_the_best_figure_and_does_not_run_away():
    settled(model := Service(rate=2, targets=Targets(5, 0.001), missing=True), 300)
    assert "TPOT 30.2ms" in model.decision.explanation.unreachable
    assert total(model) <= 3


def test_a_failed_solver_keeps_the_fleet(monkeypatch):
    world = settled(model := Service(rate=10), pools=[CHEAP, DEAR])
    before, model.rate = model.replicas, 50
    monkeypatch.setattr(decide, "SOLVER_TIME_LIMIT_S", 0)
    world.run(20)
    assert (model.replicas, model.decision.explanation.limit) == (before, "solver")


@pytest.mark.parametrize("gpus", [0, 1])
def test_it_scales_with_no_slo_and_no_price(gpus):
    model = Service(rate=60, targets=Targets(), estimates={"": FAST}, gpus=gpus)
    settled(model, pools=[Pool("")])
    assert 2 <= total(model) <= 4
    assert model.decision.explanation.cost_per_hour is None


def test_with_no_speed_known_it_follows_the_queue():
    world = settled(model := Service(rate=5, estimates={}), 40)
    assert total(model) == 1
    model.queued = 10
    world.run(STARTUP_S + 14)
    assert total(model) == 3
    model.queued = 0
    world.run(340)
    assert total(model) == 2


@pytest.mark.parametrize("policy", ["kpa", "apa"])
def test_metric_policies_hold_the_target_and_shrink_late(policy):
    world = settled(model := Service(scaling=Scaling(policy, target=10), total_metric=60), 300)
    assert total(model) == 6
    model.total_metric = None
    world.run(400)
    assert (total(model), model.decision.explanation.reason) == (6, "NoData")
    model.total_metric = 30
    world.run(100)
    assert total(model) == 6
    world.run(260)
    assert total(model) == 3


def test_kpa_panics_on_twice_the_load_and_apa_tolerates_a_tenth_more():
    world = settled(kpa := Service(scaling=Scaling("kpa", target=10), total_metric=40), 300)
    kpa.total_metric = 160
    world.run(62)
    assert total(kpa) == 16
    world = settled(apa := Service(scaling=Scaling("apa", target=10), total_metric=40), 300)
    apa.total_metric = 43
    world.run(100)
    assert total(apa) == 4


@pytest.mark.parametrize("policy", ["kpa", "apa"])
def test_a_metric_of_waiting_requests_counts_those_at_the_gateway(policy):
    scaling = Scaling(policy, target=2, counts_queue=True)
    settled(model := Service(rate=1, scaling=scaling, total_metric=0, queued=8), 300)
    assert total(model) == 4


def test_what_was_measured_of_one_revision_is_not_believed_of_the_next():
    status = {"revisions": {"a": "1", "b": "1"}, "startupS": {"a": 9, "b": 9}}
    speeds = {"a": SLOW, "b": FAST}
    state = ModelState.from_status(status | {"speeds": msgspec.to_builtins(speeds)})
    saved = state.running(ModelObservation("", revisions={"a": "2", "b": "1"})).saved
    assert (saved.speeds, saved.startup_s) == ({"b": FAST}, {"b": 9})
