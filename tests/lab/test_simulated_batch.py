from dataclasses import replace

from typer.testing import CliRunner

from tokenyard.main import app
from tokenyard_lab import traces
from tokenyard_lab.report import SLO, summarize
from tokenyard_lab.simulator import BatchWork, Scenario, parse_fleet, simulate


def test_a_batch_ends_whole_through_its_evictions_and_online_requests_stay_in_time():
    trace, work = traces.load("chat", 200).at_rate(2.5), traces.load("chat", 70, 1)
    [engine] = parse_fleet("H100")
    small = replace(engine, profile=replace(engine.profile, kv_capacity_tokens=120_000))
    history = simulate(trace, Scenario([small], SLO(), gateways=2, batch=BatchWork(work)))
    assert history.batch.evictions
    assert sorted(each[1:] for each in history.batch.finished) == sorted(
        (each.prompt_tokens, each.output_tokens) for each in work.requests
    )
    assert summarize(history.outcomes, SLO()).attainment >= 0.98


def test_the_command_says_how_far_the_batch_came():
    flags = ["simulate", "--fleet=H100", "--requests=30", "--rate=1", "--batch-requests=5"]
    assert "needs --batch" in CliRunner().invoke(app, flags).output
    assert "5 of 5 answers" in " ".join(
        CliRunner().invoke(app, [*flags, "--batch=chat"]).output.split()
    )
