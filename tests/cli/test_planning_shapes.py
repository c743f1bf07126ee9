"""`tokenyard plan` over shapes and for several Models, and other models in the simulator."""

import json

import pytest
import yaml
from typer.testing import CliRunner

from tests.support.model_configs import BGE_M3, DEEPSEEK_V3, LLAMA_8B, LLAMA_70B
from tokenyard.main import app

LIGHT = ["--rate", 1, "--prompt-tokens", 500, "--output-tokens", 30, "--requests", 80]
H100 = {"accelerator": "H100", "pricePerHour": 3}
L4 = {"accelerator": "L4", "pricePerHour": 0.5}


def tokenyard(*arguments):
    return CliRunner().invoke(app, [str(each) for each in arguments])


@pytest.fixture
def source(tmp_path):
    def write(config, name="model"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return str(tmp_path / name)

    return write


@pytest.fixture
def manifests(tmp_path, source):
    def resource(kind, name, spec):
        header = {"apiVersion": "tokenyard.dev/v1alpha1", "kind": kind}
        return header | {"metadata": {"name": name}, "spec": spec}

    def write(pools, **models):
        resources = [resource("GPUPool", name, spec) for name, spec in pools.items()]
        for name, (config, spec) in models.items():
            usual = {"source": source(config, name), "slo": {"ttft": "2s", "tpot": "50ms"}}
            resources.append(resource("Model", name, usual | spec))
        (tmp_path / "all.yaml").write_text(yaml.safe_dump_all(resources))
        return tmp_path / "all.yaml"

    return write


def plan(path, *flags):
    result = tokenyard("plan", "-f", path, "--json", *flags)
    return result.exit_code, json.loads(result.stdout)


def test_the_plan_chooses_the_shape_and_says_it(manifests):
    path = manifests({"h100": H100}, big=(LLAMA_70B, {}))
    status, answer = plan(path, *LIGHT, "--slo-tpot=22ms")
    assert (status, answer["replicas"], answer["cost_per_hour"]) == (0, {"h100": 1}, 12)
    assert [each["name"] for each in answer["offerings"]] == ["h100/tp4"]
    assert "{tensor: 4}" in answer["notes"][0]


def test_a_relative_source_starts_from_its_manifests_folder(manifests):
    path = manifests({"h100": H100}, small=(LLAMA_8B, {"source": "./small"}))
    assert plan(path, *LIGHT)[1]["cost_per_hour"] == 3


def test_a_stated_shape_is_kept(manifests):
    path = manifests({"h100": H100}, big=(LLAMA_70B, {"parallelism": {"tensor": 8}}))
    assert plan(path, *LIGHT)[1]["cost_per_hour"] == 24


@pytest.mark.parametrize(("tensor", "why"), [(3, "do not divide"), (1, "do not fit")])
def test_a_shape_that_cannot_run_is_refused_with_those_that_can(manifests, tensor, why):
    path = manifests({"h100": H100}, big=(LLAMA_70B, {"parallelism": {"tensor": tensor}}))
    result = tokenyard("plan", "-f", path, *LIGHT)
    assert result.exit_code == 2
    assert why in result.stderr
    assert "{tensor: 4}" in result.stderr


def test_prompts_past_the_models_limit_are_never_promised(manifests):
    short = LLAMA_8B | {"max_position_embeddings": 512}
    status, answer = plan(manifests({"h100": H100}, small=(short, {})), *LIGHT)
    assert status == 1
    assert "longer than" in answer["problem"]
    assert "Loosen the SLO" not in answer["problem"]
    assert any("512 tokens" in note for note in answer["notes"])


def test_one_long_prompt_gets_a_replica_that_holds_it(manifests, tmp_path):
    rows = [
        {"timestamp": 5000 * at, "input_length": 100_000 if at == 39 else 200, "output_length": 9}
        for at in range(40)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    path = manifests({"l4": L4}, small=(LLAMA_8B, {"slo": {"tpot": "200ms"}}))
    status, answer = plan(path, "--trace", tmp_path / "trace.jsonl")
    assert status == 0
    assert max(each["context_tokens"] for each in answer["offerings"]) > 100_000


@pytest.mark.parametrize(("sessions", "pays"), [(2, False), (6, True)])
def test_the_cache_pays_once_sessions_outgrow_the_gpu(manifests, tmp_path, sessions, pays):
    rows = [
        {"timestamp": 500 * at, "input_length": 20_480, "output_length": 9}
        | {"hash_ids": [at % sessions * 40 + block for block in range(40)]}
        for at in range(100)
    ]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, rows)))
    spec = {
        "slo": {"ttft": "700ms"},
        "parallelism": {"tensor": 1},
        "engine": {"args": [f"--kv-cache-memory-bytes={8 * 2**30}"]},
    }
    path = manifests({"h100": H100}, small=(LLAMA_8B, spec))
    _, answer = plan(path, "--trace", trace)
    assert answer["kv_cache"]["pays"] == pays
    assert any("would pay with kvCache.hostMemory 24Gi" in it for it in answer["notes"]) == pays

    use = {"kvCache": {"name": "c", "hostMemory": "24Gi"}}
    *others, model = yaml.safe_load_all(path.read_text())
    cache = model | {"kind": "KVCache", "metadata": {"name": "c"}, "spec": {}}
    path.write_text(yaml.safe_dump_all([*others, cache, model | {"spec": model["spec"] | use}]))
    _, cached = plan(path, "--trace", trace)
    assert cached["cost_per_hour"] == 3
    assert cached["kv_cache"] == {
        "pays": pays,
        "cost_per_hour_without": answer["cost_per_hour"],
        "with_more_memory": None,
    }


def test_models_share_pools_and_those_that_do_not_fit_are_named(manifests):
    path = manifests(
        {"h100": H100 | {"maxGPUs": 6}, "l4": L4 | {"maxGPUs": 1}},
        one=(LLAMA_70B, {"parallelism": {"tensor": 4}}),
        two=(LLAMA_70B, {"parallelism": {"tensor": 4}}),
        huge=(DEEPSEEK_V3, {}),
        embedder=(BGE_M3, {"slo": {}}),
    )
    status, answer = plan(path, *LIGHT, "--rate-of", "embedder=3")
    problems = {name: each["problem"] for name, each in answer["models"].items()}
    assert (status, answer["gpus"], answer["cost_per_hour"]) == (1, {"h100": 4, "l4": 1}, 12.5)
    assert "No pool can run it" in problems.pop("huge")
    (left_out,) = filter(None, problems.values())
    assert "it needs 1 on h100/tp4" in left_out
    assert "embedder" in tokenyard("plan", "-f", path, *LIGHT).stdout


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--rate-of=c=1", "the files hold a, b"),
        ("--rate-of=a=fast", "a=2.5"),
        ("--rate-of=a=0", "from 0.001"),
        ("--slo-ttft=soon", "--slo-ttft"),
    ],
)
def test_a_bad_flag_for_several_models_says_what_to_do(manifests, flag, advice):
    path = manifests({"h100": H100}, a=(LLAMA_8B, {}), b=(LLAMA_8B, {}))
    result = tokenyard("plan", "-f", path, *LIGHT, flag)
    assert result.exit_code == 2
    assert advice in result.stderr


def test_an_autoscaled_simulation_runs_the_shape_that_fits(manifests, tmp_path):
    path, out = manifests({"h100": H100}, big=(LLAMA_70B, {})), tmp_path / "out.json"
    traffic = ["--trace", "shared-prompt", "--requests", 40, "--rate", 0.5, "--slo-tpot", "22ms"]
    result = tokenyard("simulate", "-f", path, *traffic, "--scaling", "fixed=1", "--json", out)
    assert result.exit_code == 0
    (run,) = json.loads(out.read_text())["runs"]
    assert run["replicas"][-1]["offerings"] == {"h100/tp4": 1}
    assert run["cost"] == pytest.approx(12 * run["replica_hours"]["h100"])


def test_a_fleet_can_serve_another_model(source):
    flags = ["--fleet", "H100", "--requests", 30, "--rate", 0.2, "--source", source(LLAMA_70B)]
    assert "give --tensor 2" in tokenyard("simulate", *flags).stderr
    assert "use 1, 2, 4" in tokenyard("simulate", *flags, "--tensor", 3).stderr
    assert "on 4 GPUs" in tokenyard("simulate", *flags, "--tensor", 4).stdout
    assert "give --tensor 2" in tokenyard("engine", *flags[-2:]).stderr


def test_a_plan_gives_a_full_pool_to_the_higher_priority(manifests, tmp_path):
    four = {"parallelism": {"tensor": 4}}
    path = manifests(
        {"h100": H100 | {"quotas": [{"namespace": "default", "maxGPUs": 6}]}},
        low=(LLAMA_70B, four),
        high=(LLAMA_70B, four | {"priorityClassName": "critical"}),
    )
    assert "no PriorityClass critical" in plan(path, *LIGHT)[1]["notes"][-1]
    (classes := tmp_path / "classes.yaml").write_text(
        "apiVersion: scheduling.k8s.io/v1\nkind: PriorityClass\n"
        "metadata: {name: critical}\nvalue: 9"
    )
    models = plan(path, "-f", classes, *LIGHT)[1]["models"]
    assert [name for name, each in models.items() if each["problem"]] == ["low"]


SHARED = {"gpuSharing": {"group": "small"}}
QUIET = ["--rate", 0.01, "--prompt-tokens", 500, "--output-tokens", 30, "--requests", 80]


def test_the_plan_says_which_models_should_share_and_what_that_saves(manifests):
    others = {"busy": (LLAMA_8B, {}), "big": (LLAMA_70B, {}), "pinned": (LLAMA_8B, {"replicas": 1})}
    never_root = {"podTemplate": {"spec": {"securityContext": {"runAsNonRoot": True}}}}
    others |= dict.fromkeys(["refused", "refused-too"], (LLAMA_8B, never_root))
    path = manifests({"h100": H100}, a=(LLAMA_8B, {}), b=(LLAMA_8B, {}), **others)
    status, answer = plan(path, *QUIET, "--rate-of", "busy=200")
    [host] = answer["sharing"]
    assert (status, set(host["memory_shares"]), host["declared"]) == (0, {"a", "b"}, False)
    assert "a, b should share GPUs: 1 would do for the 2, and save $3.00/h" in str(answer["notes"])


def test_models_that_share_fit_a_pool_that_replicas_would_not(manifests):
    path = manifests({"h100": H100 | {"maxGPUs": 1}}, **dict.fromkeys("abc", (LLAMA_8B, SHARED)))
    status, answer = plan(path, *QUIET)
    assert (status, answer["gpus"], answer["cost_per_hour"]) == (0, {"h100": 1}, 3)
    assert answer["models"]["b"]["cost_per_hour"] == 1
    assert answer["sharing"][0]["saving_per_hour"] == 6


def test_models_that_share_are_simulated_together(manifests, tmp_path):
    patient = SHARED | {"slo": {"ttft": "10s"}}
    path = manifests({"h100": H100}, **dict.fromkeys("abc", (LLAMA_8B, patient)))
    flags = "--duration=2m", "--rate-of=c=0.00001", "--json", tmp_path / "out.json"
    result = tokenyard("simulate", "-f", path, *flags)
    assert result.exit_code == 0, result.output
    shared, unshared = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert (shared["attainment"], shared["wakes"]) == (1, 2)
    assert [run["cost"] for run in (shared, unshared)] == pytest.approx([0.1, 0.3])
    refused = tokenyard("simulate", "-f", path, "--rate-of=a=1", "--model=a")
    assert "--rate-of is for" in refused.output
