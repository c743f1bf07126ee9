"""The manual's lists of routes, policies and metrics are whole, and its sample policy runs."""

import re
from pathlib import Path

import httpx

from tests.support.engines import SimulatedEngine
from tests.support.gateways import GatewayProcess
from tokenyard_gateway.protocol.endpoints import POST_ENDPOINTS
from tokenyard_gateway.routing.policies import POLICIES
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.types import ReplicaInfo, RoutingRequest

DOCS = Path(__file__).parents[2] / "docs"


def quoted(page):
    return set(re.findall(r"`([^`\s]+)`", (DOCS / page).read_text()))


def test_every_route_and_policy_is_listed():
    assert POST_ENDPOINTS.keys() <= quoted("gateway.md")
    assert POLICIES.keys() <= quoted("routing.md")


def test_every_metric_of_a_gateway_is_listed(tmp_path, redis_server):
    env = {"TOKENYARD_ADMIN_KEY": "admin", "TOKENYARD_REDIS_URL": redis_server.url}
    with (
        SimulatedEngine(tmp_path) as engine,
        GatewayProcess(tmp_path, [engine.url], env=env) as gateway,
    ):
        headers = {"Authorization": "Bearer admin"}
        page = httpx.get(f"{gateway.admin_url}/metrics", headers=headers, trust_env=False).text

    names = set(re.findall(r"(?m)^# TYPE tokenyard_(\w+)", page))
    assert {"tenant_budget", "open_batches", "redis_connected"} <= names
    assert names <= quoted("monitoring.md")


def test_the_sample_policy_spreads_requests():
    [sample] = re.findall(r"(?s)```python\n(.*?)```", (DOCS / "development.md").read_text())
    exec(sample, defined := {})
    router = Router(defined["ShortestLine"])
    router.set_replicas([ReplicaInfo("a"), ReplicaInfo("b")])

    sent = [router.route(RoutingRequest((), 4000, None, None, None), now=0.0) for _ in range(2)]

    assert sent[0].replica is not sent[1].replica
