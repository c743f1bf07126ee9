"""`tokenyard plan`, and `tokenyard simulate` with autoscaling."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from tokenyard.main import app

EXAMPLE = Path(__file__).parents[2] / "examples/autoscaling.yaml"
STEADY = ["--rate", 2, "--prompt-tokens", 500, "--output-tokens", 40, "--requests", 150]
PROBLEM = {
    "gpu_info": {"small": {"cost": 1, "tputs": [[10]]}, "large": {"cost": 3, "tputs": [[40]]}},
    "workload_distribution": [[1]],
    "total_request_rate": 50,
}


def tokenyard(*arguments):
    return CliRunner().invoke(app, [str(each) for each in arguments])


def solve(folder, problem, *arguments):
    path = folder / "problem.json"
    path.write_bytes(problem if isinstance(problem, bytes) else json.dumps(problem).encode())
    return tokenyard("plan", "--problem", path, "--json", *arguments)


@pytest.mark.parametrize(
    ("slices", "cost", "replicas"),
    [(1, 5, {"small": 5, "large": 0}), (5, 4, {"small": 1, "large": 1})],
)
def test_finer_slices_let_a_bucket_span_two_types(tmp_path, slices, cost, replicas):
    answer = json.loads(solve(tmp_path, PROBLEM, "--slice-factor", slices).stdout)
    assert answer == {"cost_per_hour": cost, "replicas": replicas}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_problem_reads_the_same_as_an_editor_saves_it(tmp_path, encoding):
    saved = json.dumps(PROBLEM, indent=2).replace("\n", "\r\n").encode(encoding)
    assert solve(tmp_path, saved).stdout == solve(tmp_path, PROBLEM).stdout != ""


@pytest.mark.parametrize(
    ("problem", "advice"),
    [
        (b'{"gpu_info": \n', "problem.json:2:1: not JSON"),
        (b'{"gpu_info": {}, "gpu_info": {}}', "given twice"),
        (b"", "the file is empty"),
        (b"```json\n{}\n```", "remove the Markdown fence"),
        (b"// exported\n{}", "remove the comments"),
        (b'{"slice_factor": 1,\n}', "remove the comma"),
        ([], "one object"),
        (PROBLEM | {"sliceFactor": 5}, "did you mean slice_factor?"),
        (PROBLEM | {"total_request_rate": float("nan")}, "a number, not NaN"),
        (PROBLEM | {"total_request_rate": -1}, "total_request_rate"),
        (PROBLEM | {"total_request_rate": True}, "a number"),
        (PROBLEM | {"workload_distribution": [[0.5, 0.5]]}, "one throughput for each bucket"),
        (PROBLEM | {"gpu_info": {"off": {"cost": 1, "tputs": [[0]]}}}, "no GPU type can serve"),
    ],
)
def test_a_bad_problem_says_what_is_wrong(tmp_path, problem, advice):
    result = solve(tmp_path, problem)
    assert result.exit_code == 2
    assert advice in result.stderr


@settings(max_examples=60)
@given(
    field=st.sampled_from([*PROBLEM, "slice_factor"]),
    value=st.recursive(
        st.none() | st.floats() | st.integers() | st.text(max_size=3),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
        max_leaves=4,
    ),
)
def test_any_value_in_a_problem_is_solved_or_refused(tmp_path_factory, field, value):
    result = solve(tmp_path_factory.getbasetemp(), PROBLEM | {field: value})
    assert result.exit_code in (0, 2), result.exception


def test_the_plan_attains_its_slo_and_is_no_dearer_than_any_pool_alone(tmp_path):
    result = tokenyard("plan", "-f", EXAMPLE, *STEADY, "--json", "--html", tmp_path / "plan.html")
    plan = json.loads(result.stdout)
    assert (result.exit_code, plan["replicas"], plan["cost_per_hour"]) == (0, {"l40s": 1}, 1)
    assert plan["simulated_attainment"] >= 0.9
    assert plan["alone"]["h100"]["cost_per_hour"] == 3
    tokens_per_hour = 2 * 540 * 3600
    assert plan["cost_per_million_tokens"] == pytest.approx(1e6 / tokens_per_hour, rel=0.25)
    assert "<svg" in (tmp_path / "plan.html").read_text()


def test_a_tighter_target_buys_the_faster_gpu():
    plan = json.loads(tokenyard("plan", "-f", EXAMPLE, *STEADY, "--slo-tpot=12ms", "--json").stdout)
    assert plan["replicas"] == {"h100": 1}
    assert plan["alone"]["l40s"]["problem"]


def test_an_impossible_target_fails_with_the_best_that_can_be_had():
    result = tokenyard("plan", "-f", EXAMPLE, *STEADY, "--slo-tpot=1ms", "--json")
    assert result.exit_code == 1
    assert "the best on an idle replica" in json.loads(result.stdout)["problem"]


def test_a_model_sleeps_through_the_zero_rates_of_its_arrivals(tmp_path):
    (rates := tmp_path / "rates.csv").write_text("second,requests_per_second\n0,1\n30,0\n115,0\n")
    arrivals = ["--arrivals", rates, "--duration", "230s", "--startup", "10s"]
    result = tokenyard("simulate", "-f", EXAMPLE, *arrivals, "--json", tmp_path / "out.json")
    assert result.exit_code == 0
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    reasons = [decision["reason"] for decision in run["decisions"]]
    assert "Woke" in reasons[reasons.index("Asleep") :]
    assert re.search(r"Costs cover the 0\.06\d* h from the first request", result.output)


def test_a_simulated_model_wakes_and_each_policy_is_charged_for_what_it_ran(tmp_path):
    files = ["--json", tmp_path / "out.json", "--html", tmp_path / "out.html"]
    traffic = ["--trace", "shared-prompt", "--requests", 150, "--rate", 0.5, "--startup", "10s"]
    policies = ["--scaling", "slo", "--scaling", "fixed=2"]
    assert tokenyard("simulate", "-f", EXAMPLE, *traffic, *policies, *files).exit_code == 0
    slo, fixed = json.loads(files[1].read_text())["runs"]
    assert slo["failed"] == slo["shed"] == 0
    assert slo["replicas"][0]["ready"] == 0
    assert 0 < slo["cost"] < fixed["cost"] == pytest.approx(2 * 300 / 3600, rel=0.1)
    assert slo["decisions"]
    assert "Replicas paid for" in files[3].read_text()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["plan"], "with -f"),
        (["plan", "-f", EXAMPLE], "give a --trace"),
        (["plan", "-f", EXAMPLE, "--trace", "chat", "--prompt-tokens", 9], "its own lengths"),
        (["plan", "-f", EXAMPLE, *STEADY, "--model", "other"], "the files hold elastic"),
        (["plan", "-f", EXAMPLE.with_name("llama-8b.yaml"), *STEADY], "no GPUPool"),
        (["plan", "--problem", "p.json", "--rate", 1], "says it all"),
        (["simulate", "-f", EXAMPLE, "--scaling", "kpa"], "hpa=TARGET"),
        (["simulate", "--scaling", "slo"], "-f"),
    ],
)
def test_bad_options_say_what_to_do(arguments, advice):
    result = tokenyard(*arguments)
    assert result.exit_code == 2
    assert advice in result.stderr
