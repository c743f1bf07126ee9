"""Each peer's rule, at the thresholds that define it."""

import pytest

from tests.support.routers import GPU, prompt, router_for, teach
from tokenyard_gateway.routing.types import ReplicaInfo, RoutingRequest
from tokenyard_lab.baselines import BASELINES


def choice(rule, loads, cached_share, load_tokens=10):
    """Where a prompt goes when `warm` holds that share of it, given each one's streams."""
    router, request = router_for(loads, BASELINES[rule]), prompt(256, topic=1)
    router.replicas.report_cache("warm", stored=request.blocks[: round(16 * cached_share)])
    for name, load in loads.items():
        for _ in range(load):
            router.first_token(router.route(prompt(load_tokens), 0.0, only=name), 0.0)
    return router.route(request, 0.0).replica.name


@pytest.mark.parametrize(
    ("rule", "loads", "cached_share", "expected"),
    [
        ("aibrix", {"warm": 8, "cold": 0}, 1, "warm"),
        ("aibrix", {"warm": 9, "cold": 0}, 1, "cold"),
        ("aibrix", {"warm": 5, "cold": 0, "b": 1, "c": 1}, 1, "cold"),
        ("aibrix-chart", {"warm": 16, "cold": 0, "b": 1, "c": 1}, 1, "warm"),
        ("sglang", {"warm": 64, "cold": 0}, 5 / 16, "warm"),
        ("sglang", {"warm": 1, "cold": 0}, 4 / 16, "cold"),
        ("sglang", {"warm": 65, "cold": 0}, 1, "cold"),
        ("sglang", {"warm": 270, "cold": 200}, 1, "warm"),
        ("dynamo", {"warm": 12, "cold": 0}, 0.5, "warm"),
        ("dynamo", {"warm": 13, "cold": 0}, 0.5, "cold"),
        ("llm-d-weighted", {"warm": 50, "cold": 0}, 1 / 16, "warm"),
        ("llm-d-affinity", {"warm": 50, "cold": 0}, 0.5, "warm"),
        ("llm-d-affinity-held", {"warm": 50, "cold": 0}, 13 / 16, "warm"),
        ("llm-d-affinity-held", {"warm": 50, "cold": 0}, 12 / 16, "cold"),
    ],
)
def test_thresholds(rule, loads, cached_share, expected):
    assert choice(rule, loads, cached_share) == expected


def test_dynamo_counts_a_shared_prefix_once():
    router = router_for(["shared", "distinct"], BASELINES["dynamo"])
    for name, topics in ("shared", [1] * 9), ("distinct", [2, 3]):
        for topic in topics:
            router.first_token(router.route(prompt(256, topic), 0.0, only=name), 0.0)
    assert router.route(prompt(256, topic=4), 0.0).replica.name == "shared"


def test_llm_d_trades_a_match_against_the_queue():
    router, request = router_for(["warm", "cold"], BASELINES["llm-d-weighted"]), prompt(256, 1)
    router.replicas.report_cache("warm", stored=request.blocks[:10])
    for _ in range(3):
        router.route(prompt(), 0.0, only="warm")
    assert router.route(request, 0.0).replica.name == "cold"


def test_kubeai_knows_a_conversation_without_a_session_by_its_opening():
    router = router_for("abcd", BASELINES["kubeai"])

    def backend(tokens, topic):
        flight = router.route(prompt(tokens, topic), 0.0)
        router.finish(flight, 0.0, None, ok=False)
        return flight.replica.name

    homes = [{backend(tokens, topic) for tokens in (1100, 2000, 9000)} for topic in range(1, 9)]
    assert {len(home) for home in homes} == {1}
    assert len(set().union(*homes)) > 1


def test_kubeai_keeps_a_conversation_on_one_backend_up_to_its_load_bound():
    router, request = router_for("abcd", BASELINES["kubeai"]), RoutingRequest((), 100, session="s")
    for name in "abcd" * 20:
        router.route(request, 0.0, only=name)
    chosen = [router.route(request, 0.0).replica.name for _ in range(20)]
    assert len(set(chosen[:8])) == 1 < len(set(chosen))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("llm-d-latency", "fast"),
        ("llm-d-latency-packed", "slow"),
        ("aibrix-least-latency", "fast"),
        ("aibrix-slo", "fast"),
    ],
)
def test_rules_that_predict_go_by_learned_speeds(rule, expected):
    router = router_for(["slow", "fast"], BASELINES[rule])
    now = teach(router, {"slow": GPU.scaled(3), "fast": GPU})
    assert router.route(prompt(2000), now + 60).replica.name == expected


@pytest.mark.parametrize(("ahead_tokens", "expected"), [(2000, "H100"), (2400, "A100")])
def test_the_data_sheet_rule_gives_an_h100_three_times_an_a100s_tokens(ahead_tokens, expected):
    router = router_for([], BASELINES["data-sheet"])
    router.set_replicas([ReplicaInfo(card, accelerator=card) for card in ("H100", "A100")])
    router.route(prompt(ahead_tokens), 0.0, only="H100")
    assert router.route(prompt(1000), 0.0).replica.name == expected
