from hypothesis import given
from hypothesis import strategies as st

from tokenyard_lab.engine import fake_model
from tokenyard_lab.engine.fake_model import StopRules, chat_prompt, decode, encode, generate


def asking(question, answer_so_far=""):
    return chat_prompt([("user", question), ("assistant", answer_so_far)], leave_open=True)


@given(st.text())
def test_text_survives_the_trip_through_token_ids(text):
    assert decode(fake_model.from_ids(fake_model.to_ids(encode(text)))) == text


@given(st.text(max_size=30), st.integers(0, 100))
def test_a_cut_chat_answer_continues_to_the_same_end(question, cut):
    whole = generate(asking(question), StopRules(1000))
    sent = whole.text(0, cut)
    assert whole.finish_reason == "stop"
    assert encode(sent) == whole.tokens[: cut * 4]
    assert encode(sent) + generate(asking(question, sent), StopRules(1000)).tokens == whole.tokens


@given(st.text(min_size=1, max_size=30), st.integers(0, 49))
def test_a_cut_completion_continues_from_text_or_from_ids(prompt, cut):
    whole = generate(encode(prompt), StopRules(50))
    for resumed in (encode(prompt + whole.text(0, cut)), encode(prompt) + whole.tokens[: cut * 4]):
        assert generate(resumed, StopRules(50 - cut)).text(0, 50) == whole.text(cut, 50)


@given(st.integers(0, 150), st.integers(1, 9))
def test_an_answer_ends_before_its_stop_string_wherever_that_falls(start, length):
    text = generate(b"Once", StopRules(60)).text(0, 60)
    stop = text[start : start + length]
    answer = generate(b"Once", StopRules(60, stop=[stop]))
    pieces = [answer.text(index, index + 1) for index in range(fake_model.count(answer.tokens))]
    assert "".join(pieces) == text[: text.index(stop)]
    assert (answer.finish_reason, answer.stop_reason) == ("stop", stop)


def test_output_has_what_trips_up_a_relay():
    text = generate(b"Once", StopRules(500)).text(0, 500)
    assert {"\n", '"', "é", "猫", "🙂"} <= set(text)


def test_an_answer_can_be_made_to_run_past_its_end():
    assert fake_model.count(generate(asking("Hi"), StopRules(900, ignore_eos=True)).tokens) == 900
    assert fake_model.count(generate(asking("Hi"), StopRules(900, min_tokens=700)).tokens) == 701


@given(st.text(max_size=30))
def test_a_chat_answer_is_sentences_that_survive_a_cut_and_a_trim(question):
    answer = generate(asking(question), StopRules(1000))
    pieces = [answer.text(index, index + 1) for index in range(fake_model.count(answer.tokens))]
    assert "".join(pieces) == answer.text(0, 1000)
    assert "".join(pieces).endswith(".")
    assert all(piece.isspace() or piece == piece.rstrip() for piece in pieces)


@given(st.text(max_size=30))
def test_a_chat_answer_says_that_no_model_wrote_it(question):
    _, opening, *_ = generate(asking(question), StopRules(1000)).text(0, 1000).split("\n\n")
    assert "simul" in opening or "pretend" in opening


@given(st.text(min_size=1, max_size=9), st.integers(0, 50))
def test_an_answer_that_the_user_began_continues_too(start, cut):
    whole = generate(asking("Hi", start), StopRules(60))
    rest = generate(asking("Hi", start) + whole.tokens[: cut * 4], StopRules(60 - cut))
    assert whole.text(0, cut) + rest.text(0, 60) == whole.text(0, 60)
