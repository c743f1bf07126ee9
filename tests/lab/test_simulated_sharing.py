"""Several models on one simulated GPU, through the real router, `step` and turn rule."""

import pytest

from tests.support.model_configs import LLAMA_8B, facts_of
from tokenyard_autoscaler.from_specs import sharing_of
from tokenyard_core.specs import API_VERSION, GPUPool, Model
from tokenyard_lab.planning.offerings import simulated_offerings
from tokenyard_lab.report import SLO
from tokenyard_lab.simulator import ElasticFleet, Scenario
from tokenyard_lab.simulator.together import SimulatedModel, simulate_together
from tokenyard_lab.traces import Trace, TraceRequest

FACTS = facts_of(LLAMA_8B)


def resource(kind, **spec):
    header = {"apiVersion": API_VERSION, "kind": kind.__name__, "metadata": {"name": "it"}}
    return kind.model_validate(header | {"spec": spec})


def run(share, gpus=1, **times_s):
    pools = [resource(GPUPool, accelerator="H100", pricePerHour=3, maxGPUs=gpus)]
    engine = {"args": ["--gpu-memory-utilization", str(share)]}
    model = resource(Model, source="/model", gpuSharing={"group": "g"}, engine=engine)
    fleet = ElasticFleet(simulated_offerings(model, FACTS, pools)[0], {}, startup_s=20)
    models = [
        SimulatedModel(
            name,
            Trace(name, [TraceRequest(at, 200, 200, number=n) for n, at in enumerate(times)], 16),
            Scenario(fleet, SLO(5, 0.1)),
            sharing=sharing_of("g", model.spec, FACTS, pools),
        )
        for name, times in times_s.items()
    ]
    return simulate_together(models), fleet.offerings[0].profile.wake_s


def test_engines_that_compute_at_once_slow_each_other():
    history, _ = run(0.4, a=[1, 10], b=[5, 10])
    alone, together = history.models["a"].outcomes
    assert together.tpot_s == pytest.approx(2 * alone.tpot_s, rel=0.05)
    assert history.wakes == 2


def test_a_request_waits_for_a_neighbours_answer_and_sleep_and_for_its_own_wake():
    history, wake_s = run(0.9, a=[1, 10], b=[10.5])
    (first, second), [late] = history.models["a"].outcomes, history.models["b"].outcomes
    assert first.ttft_s - second.ttft_s == pytest.approx(wake_s, abs=0.01)
    assert second.tpot_s == pytest.approx(first.tpot_s)
    answered_at = second.arrival_s + second.total_s
    assert late.arrival_s + late.ttft_s == pytest.approx(answered_at + 2 * wake_s, abs=0.05)


def test_two_that_alternate_are_served_in_batches_and_then_parted_with_nothing_lost():
    times_s = [n * 0.7 for n in range(560)]
    history, wake_s = run(0.9, gpus=2, a=times_s[::2], b=times_s[1::2])
    outcomes = [it for each in history.models.values() for it in each.outcomes]
    assert all(each.meets(SLO(10, 0.1)) for each in outcomes)
    assert history.wakes * 2 * wake_s < (history.gpus[-1][0] + 20) / 2
    assert [gpus for _, gpus in history.gpus] == [{"it": 1}, {"it": 2}]
    assert max(each.ttft_s for each in outcomes if each.arrival_s > 370) < 0.1
