import base64
import json
import re
import shutil
import typing

import pytest
import typer.main
import yaml

from tests.support.chart import of_kind, rendered
from tests.support.release import CHART, IMAGE, NAMESPACE, Admin, helm_install, installed
from tokenyard.main import app
from tokenyard_core.kube.resources import ENGINE_PODS, MODEL_LABEL, MODELS, NODES, QUARANTINE_LABEL
from tokenyard_core.specs.model import Policy
from tokenyard_operator.cluster.kinds import MANAGED_BY, SERVICES
from tools.cluster.client import CommandFailed
from tools.waiting import wait_until

EVERYTHING = {
    "image": {"repository": "registry.example:5000/team/tokenyard", "tag": 20260101},
    "imagePullSecrets": [{"name": "login"}],
    "rayImage": "ray:1",
    "ipv6": True,
    "engineRootKey": {"existingSecret": "my-root"},
    "redis": {"url": "redis://:password@redis:6379/0"},
    "hubLookup": False,
    "tracing": {"endpoint": "http://collector:4318"},
    "operator": {
        "powerBudgetWatts": 2_000_000,
        "nodeSelector": {"role": "system"},
        "podLabels": {"team": "ml"},
    },
    "gateway": {
        "auth": {"existingSecret": "my-keys", "adminExistingSecret": "my-admin"},
        "policy": "prefix",
        "slo": {"ttft": "2s", "tpot": "50ms"},
        "maxBodySize": "8MiB",
        "files": {"claim": "batches", "limit": "1Ti"},
        "corsOrigins": ["https://app.example", "*"],
        "timeouts": {"connect": "1s", "firstToken": "1m", "idle": "30s", "wake": "20m"},
        "drain": {"delaySeconds": 0, "timeoutSeconds": 600},
        "extraEnv": [{"name": "TZ", "value": "UTC"}],
        "tolerations": [{"operator": "Exists"}],
    },
}


def pod_spec(documents, component):
    specs = (each["spec"]["template"]["spec"] for each in documents if each["kind"] == "Deployment")
    return next(spec for spec in specs if spec["containers"][0]["name"] == component)


def release_keys(kube):
    secrets = kube.items(
        "secrets", namespace=NAMESPACE, selector="app.kubernetes.io/name=tokenyard"
    )
    return {key: base64.b64decode(value) for each in secrets for key, value in each["data"].items()}


@pytest.mark.parametrize(
    ("release", "values"),
    [("1.x", {"gateway": {"auth": {"allowAnonymous": True}}}), ("r" * 53, EVERYTHING)],
)
def test_any_release_name_installs_and_its_pods_pass_restricted_security(
    kube, namespace, release, values
):
    kube.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted")
    documents = rendered(kube, values, release, namespace)
    strictly = ["--dry-run=server", "--warnings-as-errors", "--filename=-"]
    without_hooks = [each for each in documents if each["kind"] != "Pod"]
    kube.kubectl("create", *strictly, stdin=yaml.safe_dump_all(without_hooks))

    for component in ("operator", "gateway"):
        name, *arguments = pod_spec(documents, component)["containers"][0]["args"]
        typer.main.get_command(app).commands[name].make_context(name, arguments)


def test_batches_are_kept_in_a_claim_or_a_bucket(kube):
    spec = pod_spec(rendered(kube, EVERYTHING), "gateway")
    assert {"--files=/files", "--files-limit=1Ti"} <= set(spec["containers"][0]["args"])
    assert {"name": "files", "mountPath": "/files"} in spec["containers"][0]["volumeMounts"]
    assert {"name": "files", "persistentVolumeClaim": {"claimName": "batches"}} in spec["volumes"]
    values = {"gateway": {"files": {"url": "s3://team/batches", "existingSecret": "s3"}}}
    [container] = pod_spec(rendered(kube, values), "gateway")["containers"]
    assert "--files=s3://team/batches" in container["args"]
    assert container["envFrom"] == [{"secretRef": {"name": "s3"}}]


def test_values_reach_the_pods(kube):
    documents = rendered(kube, EVERYTHING)
    gateway, operator = pod_spec(documents, "gateway"), pod_spec(documents, "operator")
    image = "registry.example:5000/team/tokenyard:20260101"
    for spec in (gateway, operator):
        assert spec["containers"][0]["image"] == image
        assert spec["imagePullSecrets"] == [{"name": "login"}]
    assert {
        f"--image={image}",
        "--ray-image=ray:1",
        "--image-pull-secret=login",
        "--host=::",
    } <= set(operator["containers"][0]["args"])
    assert "--power-budget=2000000" in operator["containers"][0]["args"]
    assert "--cors-origin=https://app.example" in gateway["containers"][0]["args"]
    assert "--wake-timeout=20m" in gateway["containers"][0]["args"]
    assert operator["nodeSelector"] == {"role": "system"}
    assert "--drain-timeout=600s" in gateway["containers"][0]["args"]
    assert gateway["terminationGracePeriodSeconds"] > 600
    sources = {
        each["name"]: each.get("value") or each["valueFrom"].get("secretKeyRef", {}).get("name")
        for each in gateway["containers"][0]["env"]
    }
    assert sources == {
        "HF_HUB_OFFLINE": "1",
        "TZ": "UTC",
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector:4318",
        "TOKENYARD_NAMESPACE": None,
        "TOKENYARD_ADMIN_KEY": "my-admin",
        "TOKENYARD_API_KEY": "my-keys",
        "TOKENYARD_ENGINE_ROOT_KEY": "my-root",
        "TOKENYARD_REDIS_URL": "tokenyard-redis",
    }
    secrets = [each["metadata"]["name"] for each in documents if each["kind"] == "Secret"]
    assert secrets == ["tokenyard-redis"]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": {"repository": ""}}, "Set image.repository"),
        ({"image": {"repository": f"{IMAGE}:1"}}, "image.tag"),
        ({"gateway": {"replica": 3}}, "replica"),
        ({"gateway": {"slo": {"ttft": "2 seconds"}}}, "ttft"),
        ({"gateway": {"auth": {"existingSecret": "a", "allowAnonymous": True}}}, "exclude"),
        ({"gateway": {"files": {"url": "s3://a", "claim": "b"}}}, "exclude"),
        ({"redis": {"existingSecret": "a", "url": "redis://redis"}}, "exclude"),
    ],
)
def test_wrong_values_are_refused_by_name(kube, values, named):
    with pytest.raises(CommandFailed, match=named):
        rendered(kube, values)


def test_a_client_stays_on_one_gateway_unless_gateways_share_what_they_know(kube):
    def affinity(values):
        service = of_kind(rendered(kube, values), "Service")["tokenyard-gateway"]
        return service["spec"]["sessionAffinity"]

    assert affinity({"redis": {"bundled": {"enabled": False}}}) == "ClientIP"
    assert affinity({}) == affinity({"redis": {"existingSecret": "redis"}}) == "None"


def test_the_schema_offers_every_policy():
    schema = json.loads((CHART / "values.schema.json").read_text())
    offered = schema["properties"]["gateway"]["properties"]["policy"]["enum"]
    assert set(offered) == {"", *typing.get_args(Policy)}


@pytest.mark.parametrize(
    ("account", "verb", "target"),
    [
        ("gateway", "get", "secrets/tokenyard-engine-key"),
        ("gateway", "patch", "pods"),
        ("gateway", "list", "configmaps"),
        ("operator", "list", "configmaps"),
        ("operator", "list", "secrets"),
        ("operator", "create", "secrets"),
        ("operator", "get", "secrets/database-password"),
        ("operator", "patch", "secrets/hf-token"),
        ("operator", "create", "pods"),
        ("gateway", "list", "tenants.tokenyard.dev"),
        ("operator", "update", "models.tokenyard.dev"),
    ],
)
def test_service_accounts_lack_what_they_do_not_need(kube, account, verb, target):
    user = f"system:serviceaccount:{NAMESPACE}:tokenyard-{account}"
    resource, _, name = target.partition("/")
    resource, _, group = resource.partition(".")
    asked = {
        "verb": verb,
        "group": group,
        "resource": resource,
        "name": name,
        "namespace": "default",
    }
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SubjectAccessReview",
        "spec": {"user": user, "resourceAttributes": asked},
    }
    with Admin(installed(kube), NAMESPACE).http as http:
        answer = http.post("/apis/authorization.k8s.io/v1/subjectaccessreviews", json=review)
    assert answer.json()["status"]["allowed"] is False


def test_the_operator_may_write_only_what_is_its_own(kube, namespace):
    admin = Admin(installed(kube), namespace)
    for name, labels in [("engine", {MODEL_LABEL: "m"}), ("other", {})]:
        spec = {"containers": [{"name": "app", "image": "app"}]}
        admin.create_pod({"metadata": {"name": name, "labels": labels}, "spec": spec})
    admin.create(NODES, {"metadata": {"name": "node"}})
    for name, labels in [("ours", MANAGED_BY), ("other", {})]:
        service = {"metadata": {"name": name, "labels": labels}, "spec": {"clusterIP": "None"}}
        admin.create(SERVICES, service)

    def may(method, kind, name, **changes):
        headers = {"Impersonate-User": f"system:serviceaccount:{NAMESPACE}:tokenyard-operator"}
        if changes:
            headers["Content-Type"] = "application/strategic-merge-patch+json"
        path = kind.path("" if kind is NODES else namespace, name) + "?dryRun=All"
        return admin.http.request(method, path, json=changes or None, headers=headers).is_success

    cost = {"annotations": {"controller.kubernetes.io/pod-deletion-cost": "-1"}}
    quarantine = {"labels": {QUARANTINE_LABEL: "true"}, "annotations": {"tokenyard.dev/a": "b"}}
    image = {"containers": [{"name": "app", "image": "other"}]}
    try:
        wait_until(lambda: not may("DELETE", ENGINE_PODS, "other"), "the policies to be in force")
        assert may("DELETE", ENGINE_PODS, "engine")
        assert may("PATCH", ENGINE_PODS, "engine", metadata=cost)
        assert not may("PATCH", ENGINE_PODS, "other", metadata=cost)
        assert may("PATCH", NODES, "node", metadata=quarantine)
        for kind, name, spec in [
            (ENGINE_PODS, "engine", image),
            (NODES, "node", {"unschedulable": True}),
        ]:
            assert not may("PATCH", kind, name, spec=spec)
            assert not may("PATCH", kind, name, metadata={"labels": {"a": "b"}})
            assert not may("PATCH", kind, name, metadata={"annotations": {"a": "b"}})
        assert may("DELETE", SERVICES, "ours")
        assert not may("DELETE", SERVICES, "other")
        assert not may("PATCH", SERVICES, "other", metadata={"labels": MANAGED_BY})
    finally:
        admin.clean_up()


def test_keys_crds_and_models_through_upgrade_uninstall_and_reinstall(kube, namespace, tmp_path):
    admin = Admin(installed(kube), namespace)
    model = admin.create_model("survivor")
    keys = release_keys(kube)
    assert min(len(keys["api-key"]), len(keys["root-key"])) >= 32

    newer = shutil.copytree(CHART, tmp_path / "newer")
    crd = newer / "files/crds/models.tokenyard.dev.yaml"
    crd.write_text(crd.read_text().replace("name: Reason", "name: Why"))
    try:
        notes = helm_install(kube, chart=newer)
        assert '"Why"' in json.dumps(kube.get("crd", "models.tokenyard.dev")["spec"])
        assert release_keys(kube) == keys
        how_to_read = re.findall(r"\$\(kubectl (.*?) \|", notes.replace("'", ""))
        told = [base64.b64decode(kube.kubectl(*command.split())) for command in how_to_read]
        assert told == [keys["api-key"], keys["admin-key"]]

        kube.helm("uninstall", "tokenyard", f"--namespace={NAMESPACE}")
        assert admin.get(MODELS, "survivor") == model
        assert kube.get("clusterrole", "tokenyard-operator") is None
    finally:
        helm_install(kube)
        admin.clean_up()
    assert release_keys(kube)["root-key"] == keys["root-key"]
