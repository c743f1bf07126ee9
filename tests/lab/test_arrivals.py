import gzip

import numpy as np
import pytest

from tokenyard_lab import traces
from tokenyard_lab.traces import TraceError, arrival_times
from tokenyard_lab.traces.arrivals import PATTERNS, retimed

RATES = "second,requests_per_second\n0,2.5\n100,0\n200,1\n"


def saved(tmp_path, content):
    path = tmp_path / "given"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_repeats_for_a_seed_and_has_the_mean_rate_asked_for(pattern):
    times_s = arrival_times(pattern, 3600, 2, seed=1)
    assert times_s == sorted(times_s) == arrival_times(pattern, 3600, 2, seed=1)
    assert times_s != arrival_times(pattern, 3600, 2, seed=2)
    assert len(times_s) == pytest.approx(7200, rel=0.05)


def test_bursts_go_from_nothing_to_about_600_requests_a_minute():
    minutes = np.bincount(np.array(arrival_times("bursts"), int) // 60)
    assert np.mean(minutes == 0) > 0.3
    assert 500 < minutes.max() < 700


def test_a_file_of_rates_repeats_and_may_hold_zeros(tmp_path):
    counts = np.bincount(np.array(arrival_times(saved(tmp_path, RATES), 600), int) // 100)
    assert counts == pytest.approx([250, 0, 100] * 2, rel=0.25)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + RATES.replace("\n", "\r\n"),
        RATES.encode("utf-16"),
        f"```csv\n{RATES}#a note\n```\n",
        "second,requests_per_second\n0.000,2.500\n100.000,0.000\n200.000,1.000\n",
        gzip.compress(RATES.encode(), mtime=0),
        "A day\n\nRequests per second;Second;note\n1;200;\n\n2,5;0;x\n0;100;\n",
    ],
)
def test_rates_are_read_however_they_were_saved(tmp_path, content):
    assert arrival_times(saved(tmp_path, content)) == arrival_times(saved(tmp_path, RATES))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RATES + "300,-1\n", "line 5: '-1' is not a number"),
        (RATES + "300\n", "line 5: '' is not a number"),
        ('second,requests_per_second\n0,1\n"3,600",2\n', "line 3: .* write 3600 or 3.6000"),
        ("second;requests_per_second\n0;1,5\n3.600;2\n", "line 3: '3.600' could be thousands"),
        (RATES + '300,"1,200"\n', "line 5: '1,200' could be thousands"),
        ("time,rps\n0,1\n60,2\n", "expected a CSV header with second and requests_per_second"),
        (RATES + "200,7\n", "two different rates"),
        ("second,requests_per_second\n0,1\n", "two rates or more"),
        ("second,requests_per_second\n0,0\n60,0\n", "every rate is zero"),
        ("second,requests_per_second\n0,1e9\n60,0\n", "the limit is"),
        ("second,requests_per_second\n0,1\n1e9,0\n", "a week"),
    ],
)
def test_bad_rates_are_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(TraceError, match=message):
        arrival_times(saved(tmp_path, content))


def test_a_traces_times_are_replayed_and_another_rate_leaves_them_in_place(tmp_path):
    given_s = [*range(500), *range(1500, 2000)]
    rows = "".join(f"{at_s},10,10\n" for at_s in given_s)
    path = saved(tmp_path, "TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    assert arrival_times(path) == given_s
    for rate in 0.2, 1.7:
        times_s = arrival_times(path, rate_per_s=rate)
        assert len(times_s) == pytest.approx(2000 * rate, rel=0.1)
        assert not any(501 < at_s < 1500 for at_s in times_s)


def test_requests_that_come_round_again_share_no_prefix_with_the_first_lap():
    trace = retimed(traces.load("shared-prompt", 5), range(10))
    first, again = trace.requests[0], trace.requests[5]
    assert (again.arrival_s, again.prompt_tokens) == (5, first.prompt_tokens)
    assert set(first.hash_ids).isdisjoint(again.hash_ids)
