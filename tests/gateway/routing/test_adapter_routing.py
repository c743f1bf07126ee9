import pytest

from tests.support.routers import GPU, prompt, teach
from tokenyard_gateway.routing.policies import POLICIES
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.types import Refusal, ReplicaInfo


def adapting(policy="slo", per_batch=(4, 4, 4)):
    router = Router(policy, seed=0)
    router.set_replicas(
        [ReplicaInfo(name, adapters_per_batch=n) for name, n in zip("abc", per_batch, strict=True)]
    )
    return router, teach(router, dict.fromkeys("abc", GPU))


def start(router, now, adapter, **fields):
    sent = router.route(prompt(adapter=adapter, **fields), now)
    router.first_token(sent, now)
    return sent.replica.name


@pytest.mark.parametrize("policy", POLICIES)
def test_a_request_goes_where_its_adapter_is_loaded(policy):
    router, now = adapting(policy)
    router.replicas.report_adapters("b", ["x"])

    assert {start(router, now + at, "x") for at in range(4)} == {"b"}


@pytest.mark.parametrize(("spread", "pods"), [(None, 3), (2, 2)])
def test_a_hot_adapter_spreads_as_far_as_it_may(spread, pods):
    router, now = adapting()

    used = {start(router, now, "x", tokens=4000, adapter_spread=spread) for _ in range(300)}

    assert len(used) == pods


def test_a_pod_whose_batch_is_full_of_adapters_is_passed_over_though_it_has_this_one():
    router, now = adapting()
    router.replicas.report_adapters("a", ["x"])
    for adapter in "pqrs":
        router.route(prompt(adapter=adapter), now, only="a")

    assert start(router, now, "x") != "a"


def test_only_pods_with_room_for_adapters_get_them():
    router, now = adapting(per_batch=(0, 4, 0))
    assert {start(router, now, name) for name in "pqrstu"} == {"b"}

    router, now = adapting(per_batch=(0, 0, 0))
    assert isinstance(router.route(prompt(adapter="x"), now), Refusal)
