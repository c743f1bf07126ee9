"""What the chart offers around its two Deployments: ways in, limits on them, and scaling."""

import pytest
import yaml

from tests.support.chart import of_kind, rendered
from tests.support.release import Admin
from tokenyard_core.kube.resources import HOST_LABEL, MODEL_LABEL
from tools.cluster.client import CommandFailed

APPS = {"namespaceSelector": {"matchLabels": {"team": "apps"}}}
VALUES = {
    "gateway": {"autoscaling": {"enabled": True, "maxReplicas": 5}, "service": {"port": 8000}},
    "ingress": {"enabled": True, "host": "llm.example.com", "className": "x", "tlsSecret": "tls"},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "public"}], "hostnames": ["*.a.com"]},
    "networkPolicy": {"enabled": True, "clients": [APPS], "modelNamespaces": ["default"]},
    "monitoring": {
        "labels": {"release": "prometheus"},
        "serviceMonitor": {"enabled": True},
        "alerts": {"enabled": True, "disabled": ["TokenyardTenantLimited"]},
        "dashboard": {"enabled": True},
    },
    "agent": {"enabled": True, "namespace": "kube-system"},
}
NEED_A_CRD = ("HTTPRoute", "ServiceMonitor", "PrometheusRule")
LONG_NAME = "r" * 53


@pytest.fixture(scope="module")
def documents(kube):
    return rendered(kube, VALUES, namespace="home")


def pods(documents):
    """By component."""
    found = [each["spec"].get("template", each) for each in documents if "spec" in each]
    return {
        each["metadata"]["labels"]["app.kubernetes.io/component"]: each
        for each in found
        if "containers" in each["spec"]
    }


def selects(selector, labels):
    needed = {each["key"] for each in selector.get("matchExpressions", ())}
    return selector.get("matchLabels", {}).items() <= labels.items() and needed <= labels.keys()


def test_a_restricted_namespace_admits_everything_but_the_agent(kube, namespace):
    kube.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    # The agent at its least: this API server allows no privileged pod anywhere.
    mildest = {"agent": VALUES["agent"] | {"kernelLog": "", "nvml": False}}
    documents = rendered(kube, VALUES | mildest, LONG_NAME, namespace)
    built_in = [each for each in documents if each["kind"] not in (*NEED_A_CRD, "Pod")]
    strictly = ["--dry-run=server", "--warnings-as-errors", "--filename=-"]
    kube.kubectl("create", *strictly, stdin=yaml.safe_dump_all(built_in))

    def admit(component):
        spec = pods(documents)[component]["spec"] | {"serviceAccountName": "default"}
        admin.create_pod({"metadata": {"name": component}, "spec": spec})

    admin = Admin(kube, namespace)
    with admin.http:
        for component in ("gateway", "operator", "test"):
            admit(component)
        with pytest.raises(AssertionError, match="violates PodSecurity"):
            admit("agent")


def test_the_agent_takes_its_account_and_its_policy_to_its_own_namespace(documents):
    for kind in ("DaemonSet", "ServiceAccount"):
        assert of_kind(documents, kind)["tokenyard-agent"]["metadata"]["namespace"] == "kube-system"
    (subject,) = of_kind(documents, "ClusterRoleBinding")["tokenyard-agent"]["subjects"]
    assert subject["namespace"] == "kube-system"
    policy = of_kind(documents, "ValidatingAdmissionPolicy")["tokenyard-agent"]["spec"]
    assert ":kube-system:tokenyard-agent" in policy["matchConditions"][0]["expression"]


def test_ways_in_lead_to_the_endpoint_and_never_to_an_admin_port(documents):
    (rule,) = of_kind(documents, "Ingress")["tokenyard-gateway"]["spec"]["rules"]
    by_ingress = rule["http"]["paths"][0]["backend"]["service"]
    (route,) = of_kind(documents, "HTTPRoute")["tokenyard-gateway"]["spec"]["rules"]
    assert route["backendRefs"] == [{"name": by_ingress["name"], "port": 8000}]
    assert route["timeouts"] == {"request": "0s"}
    (port,) = of_kind(documents, "Service")[by_ingress["name"]]["spec"]["ports"]
    assert (port["port"], port["targetPort"]) == (by_ingress["port"]["number"], "http")


def test_network_policies_let_in_only_those_who_need_a_port(documents):
    labels = {name: pod["metadata"]["labels"] for name, pod in pods(documents).items()}
    places = {name: ("home", labels[name]) for name in ("gateway", "operator", "test")} | {
        "engine": ("default", {MODEL_LABEL: "m"}),
        "host": ("default", {HOST_LABEL: "h"}),
        "neighbour": ("default", {}),
        "impostor": ("default", labels["gateway"]),
        "prometheus": ("monitoring", {}),
        "app": ("apps", {}),
    }

    def is_peer(peer, caller, home):
        namespace, own = places[caller]
        of_namespace = {"kubernetes.io/metadata.name": namespace, "team": namespace}
        here = {"matchLabels": {"kubernetes.io/metadata.name": home}}
        is_within = selects(peer.get("namespaceSelector", here), of_namespace)
        return is_within and selects(peer.get("podSelector", {}), own)

    def callers(target, port):
        home, own = places[target]
        return {
            caller
            for policy in of_kind(documents, "NetworkPolicy").values()
            if policy["metadata"]["namespace"] == home
            and selects(policy["spec"]["podSelector"], own)
            for rule in policy["spec"]["ingress"]
            if {"port": port} in rule.get("ports", [{"port": port}])
            for caller in places
            if any(is_peer(peer, caller, home) for peer in rule["from"])
        }

    ours = {"gateway", "operator", "test"}
    assert callers("gateway", "http") == {*ours, "app"}
    assert callers("gateway", "admin") == callers("operator", "admin") == {*ours, "prometheus"}
    assert callers("engine", "http") == {*ours, "prometheus", "engine"}
    assert callers("host", "http") == {*ours, "prometheus"}


def test_the_service_monitor_reaches_both_admin_ports_under_fixed_job_names(documents):
    (monitor,) = of_kind(documents, "ServiceMonitor").values()
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    (endpoint,) = monitor["spec"]["endpoints"]
    variables = pods(documents)["gateway"]["spec"]["containers"][0]["env"]
    admin_key = {"secretKeyRef": endpoint["authorization"]["credentials"]}
    assert {"name": "TOKENYARD_ADMIN_KEY", "valueFrom": admin_key} in variables
    scraped = {}
    for service in of_kind(documents, "Service").values():
        if selects(monitor["spec"]["selector"], labels := service["metadata"]["labels"]):
            (port,) = (
                each for each in service["spec"]["ports"] if each["name"] == endpoint["port"]
            )
            for component, pod in pods(documents).items():
                if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items():
                    # A headless Service maps no ports, so the numbers must agree.
                    own = {"name": port["targetPort"], "containerPort": port["port"]}
                    assert own in pod["spec"]["containers"][0]["ports"]
                    scraped[labels[monitor["spec"]["jobLabel"]]] = component
    assert scraped == {"tokenyard-gateway": "gateway", "tokenyard-operator": "operator"}


def test_an_alert_can_be_left_out(documents):
    (group,) = of_kind(documents, "PrometheusRule")["tokenyard-alerts"]["spec"]["groups"]
    names = {rule["alert"] for rule in group["rules"]}
    assert "TokenyardGatewayDown" in names
    assert "TokenyardTenantLimited" not in names


def test_an_upgrade_does_not_undo_the_autoscalers_choice(documents):
    scaler = of_kind(documents, "HorizontalPodAutoscaler")["tokenyard-gateway"]["spec"]
    assert (scaler["minReplicas"], scaler["maxReplicas"]) == (2, 5)
    scaled = of_kind(documents, "Deployment")[scaler["scaleTargetRef"]["name"]]
    assert "replicas" not in scaled["spec"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"ingress": {"enabled": True}}, "Set ingress.host"),
        ({"ingress": {"host": "https://llm.example.com"}}, "host"),
        ({"httpRoute": {"enabled": True}}, "Set httpRoute.parentRefs"),
        ({"gateway": {"autoscaling": {"enabled": True, "maxReplicas": 1}}}, "above maxReplicas"),
        ({"networkPolicy": {"clients": [{"matchLabels": {"a": "b"}}]}}, "matchLabels"),
        ({"monitoring": {"alerts": {"enabled": True, "disabled": ["Down"]}}}, "Down, which is no"),
        ({"tracing": {"endpoint": "collector:4318"}}, "endpoint"),
    ],
)
def test_wrong_values_are_refused_by_name(kube, values, named):
    with pytest.raises(CommandFailed, match=named):
        rendered(kube, values)
