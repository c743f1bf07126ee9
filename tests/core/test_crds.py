"""The API server and `tokenyard validate` judge manifests alike."""

import contextlib
import re
import ssl
from pathlib import Path

import httpx
import pytest
import yaml
from pydantic import ValidationError

from tokenyard_core.engines import ENGINES
from tokenyard_core.specs import API_VERSION, KINDS
from tokenyard_core.specs.generated import generated_files
from tools.cluster.client import CommandFailed
from tools.waiting import wait_until

ROOT = Path(__file__).parents[2]

GOOD_MODELS = [
    "{}",
    "source: hf://org/name@v1.0",
    "source: hf://org/name@v1.0/a/folder",
    "scaling: {policy: kpa, metric: 'vllm:num_requests_running', target: 50}",
    "source: hf://org/name@refs/pr/7",
    "source: /models/my model",
    "source: file:///models/llama",
    "source: ./llama",
    "{source: s3://bucket/models/llama/, storage: {claim: weights, size: 500Gi}}",
    "source: gs://bucket",
    f"source: 'https://host:8443/llama.tar.gz?a=b#sha256={'0' * 64}'",
    "source: pvc://claim/llama",
    "{kvCache: {name: shared, hostMemory: 64Gi}, disaggregation: {transfer: cache}}",
    "{engine: {name: sglang}, adapters: {}, disaggregation: {prefill: {replicas: 2}}}",
    "parallelism: {tensor: 8, pipeline: 2, nodes: 2, backend: native}",
    "parallelism: {tensor: 16, nodes: 2}",
    "{gpuSharing: {group: small}, parallelism: {}, scaling: {policy: slo, minReplicas: 0}}",
    "{source: hf://org/name/q4/model.gguf, engine: {name: llamacpp}}",
    "{source: /a@b/model.gguf, engine: {name: llamacpp}, parallelism: {pipeline: 2}}",
    "{servedName: 'meta-llama/Llama-3.1:latest', sourceSecret: my.token}",
    "{replicas: 0, pools: [h100]}",
    "pools: [h100, a100.spot]",
    "{replicas: null, slo: null, engine: {name: null, args: null}}",
    "slo: {ttft: 1m30s, tpot: 0.5ms, attainment: 1}",
    "{parallelism: {tensor: 4, pipeline: 2}, routing: {policy: power-of-two}}",
    "scaling: {minReplicas: 0, maxReplicas: 1, idleTimeout: 30s, pendingTimeout: 10m}",
    "scaling: {minReplicas: 20}",
    "scaling: {policy: kpa, metric: 'vllm:num_requests_waiting', target: 4}",
    "scaling: {policy: apa, metric: kv_cache_usage_perc, target: 0.5}",
    "{scaling: {policy: fixed}, replicas: 3, pools: [h100]}",
    "{scaling: {minReplicas: 0}, replicas: 3}",
    "storedResponses: true",
    "routing: {kvEvents: true}",
    "engine: {args: [--max-model-len, '8192', --model-impl=auto, '{\"a\": \"--port 1\"}']}",
    "engine: {name: simulated, args: [--api-key-like, -tp]}",
    "engine: {image: 'registry.test:5000/vllm@sha256:abc', env: [{name: A, value: ''}, {name: B}]}",
    "engine: {env: [{name: A, valueFrom: {secretKeyRef: {name: s, key: k}}}]}",
    "podTemplate: {spec: {containers: [{name: engine, anything: [1]}]}}",
]
BAD_MODELS = [
    "source: null",
    "source: ''",
    "source: org/name",
    "source: hf://name",
    "source: hf://org/name/../other",
    "scaling: {policy: kpa, metric: gpu_cache_usage_perc, target: 50}",
    "scaling: {policy: apa, metric: 'vllm:kv_cache_usage_perc', target: 1}",
    "scaling: {policy: kpa, metric: 'sglang:token_usage', target: 80}",
    "source: ftp://host/model",
    "source: s3://bucket/../other",
    "source: pvc://claim/a/../../b",
    "source: http://host/model.tar",
    "source: https://huggingface.co/org/name",
    "{engine: {name: sglang}, kvCache: {name: shared}}",
    "{engine: {name: llamacpp}, adapters: {}}",
    "{engine: {name: llamacpp}, disaggregation: {}}",
    "{engine: {name: sglang}, parallelism: {tensor: 2, nodes: 2}}",
    "{kvCache: {name: shared}, parallelism: {pipeline: 2, nodes: 2}}",
    "{adapters: {}, parallelism: {pipeline: 2, nodes: 2}}",
    "{disaggregation: {}, parallelism: {pipeline: 2, nodes: 2}}",
    "{kvCache: {name: shared}, engine: {args: [--kv_transfer_config, '{}']}}",
    "kvCache: {name: shared, hostMemory: 16GB}",
    "disaggregation: {transfer: cache}",
    "gpuSharing: {}",
    "gpuSharing: {group: Not a name}",
    *(
        f"{{gpuSharing: {{group: small}}, {excluded}}}"
        for excluded in (
            "engine: {name: sglang}",
            "parallelism: {tensor: 2}",
            "parallelism: {data: 2}",
            "disaggregation: {}",
            "kvCache: {name: shared}",
            "adapters: {}",
            "routing: {kvEvents: true}",
            "storedResponses: true",
            "replicas: 1",
            "scaling: {policy: fixed}",
            "scaling: {minReplicas: 2}",
        )
    ),
    "disaggregation: {prefill: {replicas: 2, pools: [a, b]}}",
    "adapters: {maxRank: 12}",
    "parallelism: {tensor: 4, nodes: 3}",
    "parallelism: {tensor: 2, pipeline: 3, nodes: 2}",
    "parallelism: {backend: ray}",
    'source: "hf://org/name\\n"',
    "source: hf://org/name/model.gguf",
    "{engine: {name: llamacpp}, parallelism: {tensor: 2}}",
    "{engine: {name: simulated}, storedResponses: true}",
    "storedResponses: 'true'",
    "{engine: {name: llamacpp}, routing: {kvEvents: true}}",
    "replica: 1",
    "replicas: -1",
    "replicas: 1001",
    "replicas: '2'",
    "replicas: 1.5",
    "replicas: true",
    "{replicas: 2, pools: [a, b]}",
    "{replicas: 2, scaling: {policy: slo}}",
    "{scaling: {policy: fixed}, pools: [a, b]}",
    "scaling: {policy: hpa}",
    "scaling: {minReplicas: -1}",
    "scaling: {maxReplicas: 0, minReplicas: 0}",
    "scaling: {minReplicas: 3, maxReplicas: 2}",
    "scaling: {policy: kpa, target: 1}",
    "scaling: {policy: apa, metric: m}",
    "scaling: {policy: apa, metric: m, target: 0}",
    "scaling: {policy: apa, metric: 'rate(m[1m])', target: 1}",
    "scaling: {metric: m}",
    "scaling: {policy: slo, target: 1}",
    "scaling: {idleTimeout: 0s}",
    "scaling: {pendingTimeout: 60}",
    "pools: [a, a]",
    "pools: [H100]",
    "pools: [null]",
    "pools: h100",
    "servedName: my model",
    "servedName: -x",
    "sourceSecret: My_Token",
    "slo: {ttft: 2}",
    "slo: {ttft: '0'}",
    "slo: {ttft: 0.0s}",
    "slo: {tpot: 50 ms}",
    "slo: {tpot: -1s}",
    "slo: {attainment: 0}",
    "slo: {attainment: 99}",
    "slo: {p99: 1s}",
    "parallelism: {tensor: 0}",
    "routing: {policy: fastest}",
    "podTemplate: [a]",
    "engine: vllm",
    "engine: {name: tgi}",
    "engine: {image: a b}",
    "engine: {args: [--max-model-len, 8192]}",
    "engine: {args: ['--max-model-len 8192']}",
    "engine: {args: [--served_model_name=a=b]}",
    'engine: {args: ["a\\0b"]}',
    f"engine: {{args: {['x'] * 129}}}",
    "engine: {env: {A: b}}",
    "engine: {env: [{name: A=B}]}",
    "engine: {env: [{name: A}, {name: A}]}",
    "engine: {env: [{name: A, value: a, valueFrom: {}}]}",
    "engine: {env: [{name: VLLM_ENABLE_RESPONSES_API_STORE, value: '1'}]}",
    *(f"engine: {{env: [{{name: {engine.api_key_variable}}}]}}" for engine in ENGINES.values()),
    *(
        f"engine: {{name: {engine.name}, args: [{flag}]}}"
        for engine in ENGINES.values()
        for flag in engine.reserved_flags
    ),
]
GOOD_POOLS = [
    "{}",
    "{accelerator: H100 SXM, pricePerHour: 2, maxGPUs: 0, resourceName: amd.com/gpu}",
    "nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100, spot: ''}",
    "tolerations: [{operator: Exists}]",
    "tolerations: [{key: a, value: b, effect: NoExecute, tolerationSeconds: 5}]",
]
BAD_POOLS = [
    "maxGpus: 8",
    "pricePerHour: -1",
    "pricePerHour: $2",
    "accelerator: ''",
    "resourceName: gpu",
    "nodeSelector: {spot: true}",
    "nodeSelector: {gpu: NVIDIA H100}",
    "nodeSelector: {a b: c}",
    "tolerations: [{value: a}]",
    "tolerations: [{key: a, operator: Exists, value: b}]",
    "tolerations: [{key: a, tolerationSeconds: 5}]",
    "tolerations: [{key: a, effect: Never}]",
]
GOOD_NAMES = ["llama-3.1-8b", "7b", "n" * 63]
BAD_NAMES = ["n" * 64, "Llama", "a..b", "a_b"]
REQUIRED = {
    "Model": {"source": "hf://org/name"},
    "Adapter": {"source": "hf://org/name", "model": "base"},
    "ModelRoute": {"targets": [{"model": "a"}]},
}
GOOD_OTHERS = [
    ("Adapter", "{source: s3://bucket/a, revision: 'v 2', minReplicas: 2, maxReplicas: 2}"),
    ("KVCache", "{shards: 3, shardSize: 64Gi}"),
    ("KVCache", "shardSize: 1.5Gi"),
    ("KVCache", "external: {urls: ['rediss://kv@redis.test:6380/1'], passwordSecret: redis}"),
    ("Tenant", f"{{keyHashes: [{'a' * 64}], models: [], limits: {{concurrency: 1}}}}"),
    ("ModelRoute", "{targets: [{model: a, weight: 0}, {model: b}], fallbacks: [c]}"),
]
BAD_OTHERS = [
    ("Adapter", "{minReplicas: 2, maxReplicas: 1}"),
    ("KVCache", "{shards: 2, external: {urls: ['redis://a']}}"),
    ("KVCache", "external: {urls: ['redis://:password@a']}"),
    ("KVCache", "external: {urls: []}"),
    ("KVCache", "shardSize: 0Gi"),
    ("Tenant", "keyHashes: [ty-a-key-itself]"),
    ("ModelRoute", "targets: [{model: a, weight: 0}]"),
    ("ModelRoute", "targets: [{model: a}, {model: a}]"),
]


def manifest(kind, name, spec="{}"):
    required = REQUIRED.get(kind, {})
    return {
        "apiVersion": API_VERSION,
        "kind": kind,
        "metadata": {"name": name},
        "spec": required | yaml.safe_load(spec),
    }


def manifests(models, pools, others, names):
    return [
        *(manifest(kind, f"other-{at}", spec) for at, (kind, spec) in enumerate(others)),
        *(manifest("Model", f"model-{at}", spec) for at, spec in enumerate(models)),
        *(manifest("GPUPool", f"pool-{at}", spec) for at, spec in enumerate(pools)),
        *(manifest(kind, name) for kind in KINDS for name in names),
    ]


GOOD = manifests(GOOD_MODELS, GOOD_POOLS, GOOD_OTHERS, GOOD_NAMES)
BAD = manifests(BAD_MODELS, BAD_POOLS, BAD_OTHERS, BAD_NAMES)


def as_trial(resource):
    return resource | {"kind": f"Trial{resource['kind']}"}


@pytest.fixture(scope="module")
def trial_crds(kube):
    """The committed CRDs under other names, since the chart's tests own the real ones."""
    for path in (ROOT / "crds").glob("*.yaml"):
        crd = yaml.safe_load(path.read_text())
        kind, plural = f"Trial{crd['spec']['names']['kind']}", crd["spec"]["names"]["plural"]
        crd["spec"]["names"] = {"kind": kind, "plural": f"trial{plural}"}
        name = crd["metadata"]["name"] = f"trial{crd['metadata']['name']}"
        kube.apply(crd)
        wait_until(lambda name=name: kube.items(name) == [], name, ignore=CommandFailed)
    yield
    kube.kubectl("delete", "crd", *(f"trial{kind.lower()}s.tokenyard.dev" for kind in KINDS))


def test_generated_files_are_current():
    stale = [
        str(path)
        for path, text in generated_files().items()
        if (ROOT / path).read_text(encoding="utf-8") != text
    ]
    assert not stale, "run: python -m tokenyard_core.specs"


def test_specs_refuse_every_bad_manifest():
    accepted = []
    for resource in BAD:
        with contextlib.suppress(ValidationError):
            accepted.append(KINDS[resource["kind"]].model_validate(resource))
    assert not accepted


@pytest.fixture
def dry_run(kube, namespace, trial_crds):
    """Submits a resource as kubectl would, without kubectl's limit on requests per second."""
    trust = ssl.create_default_context(cafile=kube.ca_file)
    trust.load_cert_chain(kube.folder / "admin.crt", kube.folder / "admin.key")
    paths = {kind: f"namespaces/{namespace}/trial{kind.lower()}s" for kind in KINDS}
    paths["GPUPool"] = "trialgpupools"
    with httpx.Client(
        base_url=f"{kube.url}/apis/{API_VERSION}",
        params={"dryRun": "All", "fieldValidation": "Strict"},
        verify=trust,
        trust_env=False,
        timeout=60,
    ) as client:
        yield lambda resource: client.post(paths[resource["kind"]], json=as_trial(resource))


def test_api_server_refuses_every_bad_manifest(dry_run):
    assert [each for each in BAD if dry_run(each).status_code not in (400, 422)] == []


def test_api_server_and_specs_read_every_good_manifest_alike(dry_run):
    for sent in GOOD:
        reply, kind = dry_run(sent), KINDS[sent["kind"]]
        assert reply.status_code == 201, reply.text
        stored = kind.model_validate(reply.json() | {"kind": sent["kind"]})
        assert stored.spec == kind.model_validate(sent).spec


def test_a_model_without_replicas_can_be_scaled_and_listed(kube, namespace, trial_crds):
    kube.apply(as_trial(manifest("Model", "llama-3.1")), namespace=namespace)
    assert "replicas" not in kube.get("trialmodel", "llama-3.1", namespace=namespace)["spec"]

    kube.kubectl("scale", "-n", namespace, "trialmodel/llama-3.1", "--replicas=3")
    kube.patch_status("trialmodel", "llama-3.1", {"servedName": "chat"}, namespace=namespace)

    assert kube.get("trialmodel", "llama-3.1", namespace=namespace)["spec"]["replicas"] == 3
    table = kube.kubectl("get", "-n", namespace, "trialmodels", "-owide")
    assert re.search(r"READY .* SERVED AS .*\nllama-3.1 .* chat +vllm +hf://org/name", table)


FILLED_IN_BY_THE_FIRST_RELEASE = {
    "minReplicas",
    "operator",
    "resourceName",
    "weight",
    "scaling",
    "idleTimeout",
    "pendingTimeout",
    "storage",
    "engine",
    "name",
    "slo",
    "attainment",
    "parallelism",
    "tensor",
    "pipeline",
    "nodes",
    "routing",
    "kvEvents",
    "storedResponses",
    "prefill",
    "transfer",
    "minPromptTokens",
    "slots",
    "perBatch",
    "maxRank",
    "limits",
    "priority",
    "maySteer",
}


def filled_in_fields(schema):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        if "default" in field:
            yield name
        yield from filled_in_fields(field)


@pytest.mark.parametrize("path", sorted((ROOT / "crds").glob("*.yaml")), ids=lambda it: it.stem)
def test_the_api_server_fills_in_no_field_that_the_release_before_would_refuse(path):
    (version,) = yaml.safe_load(path.read_text())["spec"]["versions"]
    spec = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    assert set(filled_in_fields(spec)) <= FILLED_IN_BY_THE_FIRST_RELEASE
