import json
from collections import Counter
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from tokenyard.main import app
from tokenyard_gateway.routing.state.block_hashes import block_hashes
from tokenyard_lab import traces
from tokenyard_lab.report import SLO, summarize
from tokenyard_lab.simulator import ROUGH, Scenario, attained, parse_fleet, replay, search_goodput
from tokenyard_lab.simulator.prompts import as_seen_by_gateway
from tokenyard_lab.traces import Trace, TraceRequest

MIXED = Scenario(parse_fleet("1xH100,1xA100", ROUGH), SLO())


def summary(trace, scenario=MIXED, **changes):
    return summarize(replay(trace, replace(scenario, **changes)), scenario.slo)


def simulate(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)])


def test_a_replay_repeats_exactly_for_its_seed():
    trace, scenario = traces.load("agents", 200).at_rate(12), replace(MIXED, gateways=2)
    assert replay(trace, scenario) == replay(trace, scenario)
    assert replay(trace, scenario) != replay(trace, replace(scenario, seed=1))


def test_a_pause_of_years_is_skipped_and_keeps_the_cache():
    requests = [TraceRequest(at_s, 4000, 10, tuple(range(250))) for at_s in (0, 1e8)]
    first, later = replay(
        Trace.of("sparse", requests, 16), replace(MIXED, gateways=2, fleet=MIXED.fleet[:1])
    )
    assert (later.arrival_s, later.status) == (1e8, "ok")
    assert 0 < later.ttft_s < first.ttft_s


def test_a_lone_request_takes_what_the_engines_model_says():
    [engine] = fleet = parse_fleet("H100")
    [outcome] = replay(Trace.of("one", [TraceRequest(0, 4000, 101)], 16), Scenario(fleet, SLO()))
    assert outcome.ttft_s == pytest.approx(engine.profile.step_s([(0, 4000)], 0, 0))
    assert outcome.tpot_s == pytest.approx(engine.profile.step.step_s(0, 1, 4050), rel=1e-3)


def test_the_router_sees_the_prefixes_that_real_text_has_and_nothing_of_the_answer():
    trace = traces.load("agents", 60)
    seen = [as_seen_by_gateway(one, trace.block_tokens) for one in trace.requests]
    texts = [traces.prompt_text(one, trace.block_tokens).encode() for one in trace.requests]
    hashed = [block_hashes(text, b"") for text in texts]
    names = {
        pair for a, b in zip(seen, hashed, strict=True) for pair in zip(a.blocks, b, strict=True)
    }
    assert len(names) == len(dict(names)) == len({real for _, real in names})
    longer = trace.requests[0]._replace(output_tokens=9999)
    assert as_seen_by_gateway(longer, trace.block_tokens) == seen[0]


def test_slo_beats_the_peers_on_a_mixed_fleet():
    trace = traces.load("shared-prompt", 700).at_rate(9)
    theirs = max(summary(trace, policy=name).attainment for name in ("dynamo", "sglang"))
    assert summary(trace).attainment > max(0.9, theirs)


def test_overload_sheds_and_the_useful_rate_holds():
    trace = traces.load("shared-prompt", 1200)
    normal, doubled = summary(trace.at_rate(10)), summary(trace.at_rate(20))
    assert normal.refused_share < 0.05 < doubled.refused_share
    assert doubled.within_slo_per_s > 0.85 * normal.within_slo_per_s


def test_overload_refuses_all_sizes_alike_and_serves_many_in_time():
    trace = traces.load("shared-prompt", 1200)
    normal, doubled = summary(trace.at_rate(9)), summary(trace.at_rate(18))
    assert normal.refused_share < 0.05 < doubled.refused_share
    assert doubled.within_slo_per_s > 0.7 * normal.within_slo_per_s
    short, long = (doubled.by_prompt_length[it].refused_share for it in ("2-8k", "8-32k"))
    assert long == pytest.approx(short, abs=0.1)


def test_engines_with_few_slots_are_not_buried():
    fleet = [replace(e, profile=replace(e.profile, max_sequences=4)) for e in parse_fleet("2xH100")]
    result = summary(traces.load("chat", 600).at_rate(5), fleet=fleet)
    assert result.refused_share
    assert result.ttft_s.p90 < 30


def test_sharing_keeps_conversations_on_their_caches():
    trace, fleet = traces.load("agents", 500), parse_fleet("4xH100")
    alone = summary(trace, fleet=fleet).cache_hit_share
    assert summary(trace, fleet=fleet, gateways=4).cache_hit_share > 0.97 * alone
    assert summary(trace, fleet=fleet, gateways=4, sharing=False).cache_hit_share < 0.95 * alone


def test_a_request_that_fits_no_engine_fails():
    trace = Trace.of("huge", [TraceRequest(0, 10**7, 1), TraceRequest(1, 10, 1)], 16)
    assert Counter(one.status for one in replay(trace, MIXED)) == {"failed": 1, "ok": 1}


@pytest.mark.parametrize("guess", [0.5, 37, 900])
def test_goodput_is_found_from_any_guess(guess):
    assert 37 / 1.02 <= search_goodput(lambda rate: rate <= 37, guess) <= 37
    assert search_goodput(lambda rate: False, guess) is None


def test_a_refused_client_retries_twice_and_its_latency_counts_from_the_first_try():
    busy = Scenario(parse_fleet("H100"), SLO(), "dynamo+busy")
    for ahead_tokens, status, retries in (20_000, "ok", 1), (120_000, "shed", 2):
        requests = [TraceRequest(0, ahead_tokens, 2), TraceRequest(0.3, 100, 2)]
        _, refused = replay(Trace.of("two", requests, 16), busy)
        assert (refused.status, refused.retries, refused.arrival_s) == (status, retries, 0.3)
        assert refused.was_refused
        assert status == "shed" or 0.375 < refused.ttft_s < 0.6


def test_refusing_cannot_win_goodput():
    requests = [TraceRequest(5 * n, 120_000 if n % 25 == 24 else 2000, 20) for n in range(100)]
    trace, scenario = Trace.of("few huge", requests, 16), Scenario(parse_fleet("2xH100"), SLO())
    shedding = replace(scenario, policy="llm-d-latency+shed")
    assert summarize(replay(trace, shedding), SLO()).attainment >= 0.9
    assert attained(trace, shedding) is None
    assert attained(trace, replace(scenario, policy="dynamo+cap")).refused_share == 0.01
    assert attained(trace, scenario).refused_share == 0


def test_the_command_runs_every_policy_and_writes_its_reports(tmp_path):
    files = ["--json", tmp_path / "out.json", "--html", tmp_path / "out.html"]
    result = simulate("--requests", 60, "--fleet", "2 x h100 + A100", "--policy", "all", *files)
    assert result.exit_code == 0
    assert "(simulated)" in result.stdout
    runs = json.loads(files[1].read_text())["runs"]
    assert {"slo", "random", "dynamo", "kubeai"} < {run["label"] for run in runs}
    assert all(sum(run["backends"].values()) == 60 for run in runs)
    assert "<svg" in files[3].read_text()


def test_the_command_searches_for_goodput_and_warns_of_a_short_trace(tmp_path):
    result = simulate("--requests", 150, "--fleet", "H100", "--goodput", "--json", tmp_path / "o")
    assert json.loads((tmp_path / "o").read_text())["goodput_per_s"]["slo"] > 1
    assert "use more --requests" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--policy", "dinamo"], "did you mean dynamo?"),
        (["--policy", "dynamo+hat"], "+cap, +busy, +shed"),
        (["--fleet", "4xH100,"], "like 4xH100,4xA100"),
        (["--fleet", "0xH100"], "like 4xH100,4xA100"),
        (["--fleet", "4xZ80"], "choose one of"),
        (["--fleet", "99999xH100"], "at most 1024"),
        (["--rate", "0"], "above 0"),
        (["--rate", "5", "--goodput"], "leave out --rate"),
        (["--slo-ttft", "soon"], "--slo-ttft"),
        (["--trace", "caht"], "did you mean chat?"),
    ],
)
def test_bad_options_say_what_to_do(arguments, advice):
    result = simulate(*arguments)
    assert result.exit_code == 2
    assert advice in result.stderr


def test_gateways_that_share_nothing_keep_a_session_on_one_replica():
    trace = traces.load("agents", 500).at_rate(8)
    fleet = Scenario(parse_fleet("4xH100"), SLO())
    one, blind = (summary(trace, fleet, gateways=n, sharing=False) for n in (1, 4))
    assert blind.cache_hit_share > one.cache_hit_share - 0.12
