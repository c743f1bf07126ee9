import gzip
import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenyard_lab.traces import Trace, TraceError, TraceRequest, load, prompt_text

ROWS = [(0.0, 374, 44), (4.25, 1396, 109), (61.5, 879, 55)]
START = datetime(2023, 11, 16, 23, 59, 46, 500_000)
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
RECORDS = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 0, "input_length": 1024, "output_length": 6, "hash_ids": [0, 3]},
    {"timestamp": 1500, "input_length": 1600, "output_length": 7, "hash_ids": [0, 1, 4, 5]},
]


def azure(spelling="%Y-%m-%d %H:%M:%S.%f0", row="{},{},{}", header=HEADER):
    rows = [
        row.format((START + timedelta(seconds=at)).strftime(spelling), prompt, output)
        for at, prompt, output in ROWS
    ]
    return "\n".join([header, *rows]) + "\n"


def mooncake(records=RECORDS):
    return "".join(json.dumps(record) + "\n" for record in records)


def reversed_after(text, kept):
    lines = text.splitlines()
    return "\n".join(lines[:kept] + lines[kept:][::-1])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path)

    return read


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank-rows": lambda text: "\n" + text.replace("\n", "\n \n"),
    "title": lambda text: f"Requêtes, November\n\n{text}".encode("cp1252"),
    "fenced": lambda text: f"```\n{text}```\n",
    "upper-case": str.upper,
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("text", [azure(), mooncake()], ids=["azure", "mooncake"])
def test_how_a_file_was_saved_changes_nothing(read, text, save):
    assert read(save(text)) == read(text)


@pytest.mark.parametrize(
    "text",
    [
        azure(),
        reversed_after(azure(), 1),
        azure("%Y-%m-%dT%H:%M:%S.%fZ"),
        azure("%m/%d/%Y %I:%M:%S.%f %p"),
        azure("%d/%m/%y %H:%M:%S.%f"),
        azure("%d %b %Y %H:%M:%S.%f"),
        azure("%d.%m.%Y %H:%M:%S,%f", "{};{};{}", HEADER.replace(",", ";")),
        azure(row="{}\t{}\t{}", header="timestamp\tcontext_tokens\tGenerated Tokens"),
        azure(row='"{}", "{:,}", {}.0'),
        azure(row="{2},x,{0},{1}", header="GeneratedTokens,note,TIMESTAMP,ContextTokens"),
        azure() + f",,\n{HEADER}\n",
        f"{HEADER}\n0,374,44\n4.25,1396,109\n61.5,879,55",
        f"{HEADER}\n1700000000000,374,44\n1700000004250,1396,109\n1700000061500,879,55",
    ],
)
def test_an_azure_trace_is_read_however_it_is_spelled(read, text):
    assert [request[:3] for request in read(text).requests] == ROWS


def test_a_mooncake_trace_keeps_its_shared_prefixes(read):
    trace = read(mooncake())
    by_output = {request.output_tokens: request for request in trace.requests}
    assert (trace.block_tokens, trace.duration_s) == (512, 1.5)
    assert by_output[5].hash_ids == by_output[7].hash_ids[:2]
    assert by_output[5].hash_ids[0] == by_output[6].hash_ids[0]
    assert by_output[5].hash_ids[1] != by_output[6].hash_ids[1]


@pytest.mark.parametrize(
    "text",
    [
        reversed_after(mooncake(), 0),
        json.dumps(RECORDS, indent=2),
        "timestamp,input_length,output_length,hash_ids\n"
        + "".join('{},{},{},"{}"\n'.format(*record.values()) for record in RECORDS),
    ],
)
def test_a_mooncake_trace_may_be_unsorted_a_list_or_a_table(read, text):
    assert read(text) == read(mooncake())


def test_another_block_size_is_noticed(read):
    assert read(mooncake([RECORDS[0] | {"input_length": 40}])).block_tokens == 16


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (azure().replace("1396", "many"), "line 3: 'many' is not a number of tokens"),
        (azure().replace("1396", "-1"), "line 3: '-1' is not a number of tokens"),
        (azure().replace("1396", "1,396"), "line 3: 4 values under 3 column names"),
        (azure().replace("1396", "1.000"), "line 3: '1.000' could be units or thousands"),
        (azure().replace(",109", ""), "line 3: it has no output length"),
        (azure() + "#N/A,1,1", "line 5: '#N/A' is not a date"),
        (azure() + "2023-13-11 10:00:00,1,1", "line 5: .* is not a date"),
        (azure("%m/%d/%Y %H:%M"), "line 2: .* with seconds"),
        (f"{HEADER}\n1/2/2024 23:59:59,1,1\n2/2/2024 0:00:00,1,1", "line 3: .* day or the month"),
        (f"{HEADER}\n45246.76,1,1\n45246.77,1,1", "line 2: .* a spreadsheet's days"),
        (f'{HEADER}\n45,1,1\n"1,118",1,1', "line 3: '1,118' could be thousands or a fraction"),
        (azure() + "Total,9,9", "line 5: 'Total' .* a total or a note, remove it"),
        ("\nTIMESTAMP;ContextTokens\n0;1", "line 2: no column holds the output length"),
        ("time,in,out\n0,1,1", "line 1: expected a CSV header with TIMESTAMP"),
        ("\n" + mooncake()[:-9], "line 4: not valid JSON"),
        (mooncake().replace("1500", "NaN"), "line 3: 'nan' is not a time"),
        (mooncake().replace("[0, 3]", '["a"]'), "line 2: .* not a list of whole numbers"),
        (mooncake().replace("1600", "9000"), "line 3: 4 hash_ids do not cover 9000 tokens"),
        (gzip.compress(azure().encode(), mtime=0)[:-12], "cannot read it"),
        (b"PK\x03\x04", "save the trace as plain CSV"),
        (HEADER, "no requests"),
        ("", "no requests"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)


@given(
    st.sampled_from([azure(), azure("%d/%m/%Y %H:%M:%S"), mooncake()]),
    st.integers(0, 250),
    st.integers(0, 5),
    st.text('0123456789-+:.,;"e[]{}/ \n\x00٣', max_size=6),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(read, text, at, length, damage):
    try:
        requests = read(text[:at] + damage + text[at + length :]).requests
    except TraceError:
        return
    assert all(one.arrival_s >= 0 and one.prompt_tokens and one.output_tokens for one in requests)


def test_a_mistyped_source_is_explained(tmp_path):
    with pytest.raises(TraceError, match="did you mean agents"):
        load("agent")
    with pytest.raises(TraceError, match="Is a directory"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["chat", "shared-prompt", "agents"])
def test_a_generator_is_repeatable_steady_and_shares_prefixes(name):
    trace = load(name, 2000)
    assert load(name, 100).requests == trace.requests[:100] != load(name, 100, seed=1).requests
    assert trace.requests[1000].arrival_s == pytest.approx(trace.duration_s / 2, rel=0.15)
    blocks = [block for request in trace.requests for block in request.hash_ids]
    assert 0.5 < 1 - len(set(blocks)) / len(blocks) < 0.95


def test_each_turn_of_a_session_extends_the_last():
    last, follow_ups = {}, 0
    for request in load("agents", 500).requests:
        if before := last.get(request.session):
            follow_ups += 1
            assert request.hash_ids[: len(before.hash_ids)] == before.hash_ids
            assert request.prompt_tokens > before.prompt_tokens + before.output_tokens
        last[request.session] = request
    assert follow_ups > 300


def test_a_trace_is_rescaled_to_a_rate():
    assert load("chat", 200).at_rate(50).duration_s == pytest.approx(4)
    burst = Trace.of("burst", [TraceRequest(7, 1, 1)] * 3, 16)
    assert [request.arrival_s for request in burst.at_rate(2).requests] == [0, 0.5, 1]
    with pytest.raises(TraceError, match="above 0"):
        burst.at_rate(0)


def test_prompts_share_text_as_far_as_they_share_blocks():
    requests = [TraceRequest(0, 56, 1, ids) for ids in [(1, 2, 3), (1, 2, 4), (1, 2, 3)]]
    trace = Trace.of("three", requests, 16)
    first, twin, branch = (prompt_text(request, 16) for request in trace.requests)
    salted = prompt_text(trace.requests[0], 16, salt="other")
    assert len(first) == 56 * 4
    for other, shared_bytes in [(twin, 192), (branch, 128), (salted, 0)]:
        assert first[:shared_bytes] == other[:shared_bytes]
        assert first[: shared_bytes + 16] != other[: shared_bytes + 16]


def test_qwen_bailian_and_burstgpt_count_in_seconds(read):
    turns = [
        {"chat_id": 7, "timestamp": at, "input_length": prompt, "output_length": output}
        for at, prompt, output in ROWS
    ]
    burst = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    burst += "".join(f"{5 + at},m,{prompt},{output},1,API log\n" for at, prompt, output in ROWS)
    for text in mooncake(turns), burst:
        assert [request[:3] for request in read(text).requests] == ROWS


@pytest.mark.parametrize("save", [mooncake, json.dumps, lambda it: json.dumps(it, indent=1)])
def test_the_start_of_a_sorted_trace_is_read_without_the_rest(tmp_path, save):
    records = [RECORDS[at % 3] | {"timestamp": at // 7} for at in range(3000)]
    (path := tmp_path / "trace").write_text(save(records))
    whole = load(path).requests
    assert len(whole) == 3000
    path.write_text(save(records) + "\nnot JSON")
    assert load(path, 10).requests == whole[:10]
    with pytest.raises(TraceError, match=f"line {save(records).count(chr(10)) + 2}: not valid"):
        load(path)
    path.write_text(save(records[::-1]))
    assert load(path, 10).requests == whole[:10]
