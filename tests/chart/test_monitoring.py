"""A real Prometheus scrapes a fleet: the operator, a gateway, an engine, a Tenant, a GPU fault."""

import contextlib
import json
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.support.chart import of_kind, rendered
from tests.support.engines import SimulatedEngine
from tests.support.gateways import GatewayProcess
from tests.support.operator_process import Operator
from tests.support.programs import require_program, required
from tests.support.redis import RedisServer
from tests.support.release import CHART, NAMESPACE, ROOT_KEY, Admin, installed
from tests.support.tenants import as_, tenant_manifest
from tokenyard_core.engines import ENGINES
from tokenyard_core.kube import resources
from tokenyard_core.kube.engine_keys import engine_key
from tokenyard_core.wire import gpu_findings
from tools.processes import Process, free_port
from tools.promtool import find_promtool
from tools.waiting import wait_until

API_KEY = "the-release-key"
ADMIN_KEY = "key-of-admin"
HELLO = {"model": "chat", "messages": [{"role": "user", "content": "Hello " * 99}], "max_tokens": 4}
VLLM_METRICS = Path(__file__).parents[1] / "core/recordings/vllm-0.35-metrics.txt"
SELECTOR = re.compile(r"\b((?:tokenyard|process)_\w+|up)\b(?:\{([^}]*)\})?")


def promtool(*arguments, stdin=""):
    with required():
        command = [find_promtool(), *arguments]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def monitoring(kube):
    values = {"monitoring": {"alerts": {"enabled": True}, "dashboard": {"enabled": True}}}
    documents = rendered(kube, values)
    grafana = of_kind(documents, "ConfigMap")["tokenyard-grafana"]["data"]["tokenyard.json"]
    return SimpleNamespace(
        rules=of_kind(documents, "PrometheusRule")["tokenyard-alerts"]["spec"],
        dashboard=json.loads(grafana),
        test=of_kind(documents, "Pod")["tokenyard-test"]["spec"]["containers"][0],
    )


def add_model(admin, name, port):
    """With a pod that stands for the engine at that port."""
    admin.create_model(name, engine={"name": "simulated"}, slo={"ttft": "9s", "tpot": "1s"})
    container = {
        "name": "engine",
        "image": "engine",
        "ports": [{"name": "http", "containerPort": port}],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
    }
    metadata = {
        "name": name,
        "labels": {resources.MODEL_LABEL: name, resources.POOL_LABEL: "h100"},
        "annotations": {resources.SERVED_NAME_ANNOTATION: name},
    }
    spec = {"nodeName": "well", "containers": [container]}
    admin.create_pod({"metadata": metadata, "spec": spec})
    admin.set_pod_ready(name, address="127.0.0.1")


def tiered_engine(folder, port):
    """Only a metrics page: the simulated engine does not count hits by tier, as vLLM does."""
    (folder / "health").touch()
    hits = f'{ENGINES["vllm"].metric_names.tiers.hit_tokens}{{source="host"}} 64\n'
    (folder / "metrics").write_text(VLLM_METRICS.read_text() + hits)
    command = [sys.executable, "-m", "http.server", "--bind=127.0.0.1", port]
    return Process(command, folder / "tiered.log", cwd=folder)


def declare_fleet(kube, admin, ports):
    for node in ("sick", "well"):
        kube.add_fake_node(node)
    admin.create_pool("h100", accelerator="H100", pricePerHour=3)
    for name, port in ports.items():
        add_model(admin, name, port)
    greedy = tenant_manifest("greedy", limits={"requestsPerMinute": 1})
    frugal = tenant_manifest("frugal", budget={"amount": 5, "period": "day"})
    kube.apply(tenant_manifest("search"), greedy, frugal, namespace=NAMESPACE)
    finding = gpu_findings.Finding(
        id="1",
        gpu="GPU-1",
        code="xid-48",
        action=gpu_findings.Action("reset-gpu"),
        drain=True,
        meaning="a double-bit error",
        source="kernel",
        at=time.time(),
        pods=(),
    )
    found = {gpu_findings.FINDINGS_ANNOTATION: gpu_findings.encode_findings([finding])}
    admin.patch(resources.NODES, "sick", {"metadata": {"annotations": found}})


@pytest.fixture(scope="module")
def fleet(kube, monitoring, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    server, port = require_program("prometheus"), free_port()
    installed(kube).kubectl("create", "namespace", "monitored")
    admin = Admin(kube, "monitored")
    engine_options = {"model": "chat", "api_key": engine_key(ROOT_KEY, admin.namespace)}
    engine = SimulatedEngine(folder, "--speed", 10, **engine_options)
    with contextlib.ExitStack() as running:
        running.callback(admin.clean_up)
        running.callback(kube.kubectl, "delete", "tenants", "--all", f"--namespace={NAMESPACE}")
        tiered_port = free_port()
        running.enter_context(tiered_engine(folder, tiered_port))
        declare_fleet(kube, admin, {"chat": engine.port, "tiered": tiered_port})
        as_operator = kube.service_account_kubeconfig(NAMESPACE, "tokenyard-operator")
        operator = Operator(as_operator, folder / "operator.log", "--gpu-faults=quarantine")
        running.enter_context(operator)
        running.enter_context(engine)
        env = {
            "KUBECONFIG": kube.service_account_kubeconfig(NAMESPACE, "tokenyard-gateway"),
            "TOKENYARD_NAMESPACE": NAMESPACE,
            "TOKENYARD_ENGINE_ROOT_KEY": ROOT_KEY,
            "TOKENYARD_API_KEY": API_KEY,
            "TOKENYARD_ADMIN_KEY": ADMIN_KEY,
            "TOKENYARD_REDIS_URL": running.enter_context(RedisServer(folder)).url,
            "HF_HUB_OFFLINE": 1,
        }
        gateway = running.enter_context(GatewayProcess(folder, [], "--kubernetes", env=env))
        operator.wait_for_log("Leading")
        admin_urls = {
            "gateway": gateway.admin_url,
            "operator": str(operator.probe("/metrics").url).removesuffix("/metrics"),
        }
        jobs = [
            {
                "job_name": f"tokenyard-{name}",
                "static_configs": [{"targets": [url[7:]]}],
                "authorization": {"credentials": ADMIN_KEY},
            }
            for name, url in admin_urls.items()
        ]
        often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": often, "rule_files": ["rules.json"], "scrape_configs": jobs}
        (folder / "rules.json").write_text(json.dumps(monitoring.rules))
        (folder / "config.json").write_text(json.dumps(config))
        flags = ["--config.file=config.json", f"--web.listen-address=127.0.0.1:{port}"]
        running.enter_context(Process([server, *flags], folder / "prometheus.log", cwd=folder))
        http = running.enter_context(httpx.Client(trust_env=False, verify=False, timeout=60))

        def ask(who):
            url, body = f"{gateway.url}/v1/chat/completions", HELLO | {"stream": True}
            return http.post(url, json=body, headers=as_(who)).status_code

        def prometheus(path, **params):
            reply = http.get(f"http://127.0.0.1:{port}/api/v1/{path}", params=params)
            assert reply.is_success, reply.text
            return reply.json()["data"]

        assert [ask(who) for who in ("search", "greedy", "greedy", "nobody")] == [
            200,
            200,
            429,
            401,
        ]
        ready = f"http://127.0.0.1:{port}/-/ready"
        wait_until(lambda: http.get(ready).is_success, "Prometheus", ignore=httpx.HTTPError)
        yield SimpleNamespace(
            gateway=gateway, admin_urls=admin_urls, http=http, ask=ask, prometheus=prometheus
        )


def panel_queries(dashboard):
    for panel in dashboard["panels"]:
        for target in panel.get("targets", ()):
            query = target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m")
            yield query, re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])


def test_every_query_of_the_dashboard_gives_series_with_its_legends_labels(fleet, monitoring):
    def gives(query, labels):
        results = fleet.prometheus("query", query=query)["result"]
        return results and all(set(labels) <= set(each["metric"]) for each in results)

    queries = list(panel_queries(monitoring.dashboard))
    assert len(queries) > 25
    for query, labels in queries:
        wait_until(partial(gives, query, labels), query, timeout_s=30)

    variable = monitoring.dashboard["templating"]["list"][-1]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
    assert fleet.prometheus(f"label/{label}/values", **{"match[]": metric}) == ["chat", "tiered"]
    ids = [panel["id"] for panel in monitoring.dashboard["panels"]]
    assert len(ids) == len(set(ids))


def test_every_alert_is_evaluated_over_series_and_labels_that_exist(fleet, monitoring):
    def labels_of(metric):
        series = wait_until(lambda: fleet.prometheus("series", **{"match[]": metric}), metric)
        return {label for each in series for label in each}

    (written,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    rules = monitoring.rules["groups"][0]["rules"]
    assert rules == sorted(written["rules"], key=lambda rule: rule["alert"])
    for rule in rules:
        grouped = re.findall(r"\w+", " ".join(re.findall(r" by \((.*?)\)", rule["expr"])))
        told = re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])
        selectors = SELECTOR.findall(rule["expr"])
        assert selectors
        for metric, matchers in selectors:
            assert {*grouped, *told, *re.findall(r"(\w+)[=!]", matchers)} <= labels_of(metric)

    def evaluated():
        loaded = fleet.prometheus("rules")["groups"][0]["rules"]
        return {each["name"]: each["state"] for each in loaded if each["health"] == "ok"}

    expected = dict.fromkeys(["TokenyardGatewayDown", "TokenyardOperatorDown"], "inactive")
    expected["TokenyardGPUFault"] = "firing"
    wait_until(lambda: expected.items() <= evaluated().items(), "the fault's alert")
    assert len(evaluated()) == len(rules)


def test_alerts_fire_on_faults_and_only_then():
    promtool("test", "rules", Path(__file__).with_name("alert_cases.yaml"))


def test_both_pages_follow_prometheus_conventions(fleet):
    for url in fleet.admin_urls.values():
        page = fleet.http.get(f"{url}/metrics", headers=as_("admin")).text
        assert "\ntokenyard_" in page
        promtool("check", "metrics", stdin=page)


def test_no_client_can_create_a_label_value(fleet):
    mark = "made-up"
    headers = dict.fromkeys(("x-request-id", "x-session-id", "x-tenant", "user-agent"), mark)
    for method, path, body in [
        ("POST", "/v1/chat/completions", HELLO | {"user": mark, "prompt_cache_key": mark}),
        ("POST", f"/v1/chat/completions?{mark}", HELLO | {"max_tokens": mark}),
        ("POST", "/v1/chat/completions", HELLO | {"model": mark}),
        ("POST", "/v1/chat/completions", HELLO | {"model": f"chat:{mark}"}),
        ("POST", f"/v1/chat/completions/{mark}", HELLO),
        ("POST", f"/v1/responses/{mark}/cancel", HELLO),
        ("GET", f"/v1/responses/{mark}", None),
        ("GET", f"/v1/models/{mark}", None),
        ("PUT", f"/{mark}", HELLO),
    ]:
        for who in ("search", "greedy", mark):
            url = fleet.gateway.url + path
            fleet.http.request(method, url, json=body, headers=headers | as_(who))
    page = fleet.http.get(f"{fleet.gateway.admin_url}/metrics", headers=as_("admin")).text
    assert 'tokenyard_refused_requests_total{status="404"}' in page
    assert mark not in page


@pytest.mark.parametrize(
    ("keys", "outcome"), [(f"{API_KEY},old", "answered 200"), ("wrong", "answered 401, not 200")]
)
def test_helms_test_passes_only_with_a_working_release(fleet, monitoring, keys, outcome):
    env = {
        "GATEWAY_URL": fleet.gateway.url,
        "ADMIN_URL": fleet.admin_urls["gateway"],
        "OPERATOR_URL": fleet.admin_urls["operator"],
        "API_KEY": keys,
    }
    assert {each["name"] for each in monitoring.test["env"]} == set(env)
    command = [sys.executable, *monitoring.test["command"][1:]]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert f"/v1/models {outcome}" in result.stdout + result.stderr
    assert (result.returncode == 0) == ("not" not in outcome)
