"""The rule by which engines take turns on one GPU."""

import random
from dataclasses import replace
from math import inf

import pytest

from tokenyard_core.wire.host_turns import (
    PATIENCE_S,
    START_PATIENCE_S,
    Guest,
    Turns,
    ready_in_s,
    turns,
)

NOW = 1000.0


def awake(name, share, since=0.0, **fields):
    return Guest(name, "awake", since, share, **fields)


def called(name, share, deadline=NOW + 5):
    return Guest(name, "asleep", 0.0, share, waiting=1, waiting_since=NOW, deadline=deadline)


def test_small_engines_are_awake_together():
    guests = [awake("a", 0.3), called("b", 0.3), called("c", 0.4)]
    assert turns(guests, NOW) == Turns(wake=("b", "c"))


def test_what_sleepers_keep_takes_room_too():
    sleeper = Guest("c", "asleep", 0.0, 0.5, asleep_share=0.05)
    assert turns([awake("a", 0.5), called("b", 0.5), sleeper], NOW) == Turns(drain=("a",))


def test_the_longest_idle_goes_first_and_no_more_than_are_needed():
    guests = [
        awake("busy", 0.3, open=1),
        awake("lately", 0.3, used_at=990),
        awake("old", 0.3, used_at=10),
        called("new", 0.4),
    ]
    assert turns(guests, NOW) == Turns(drain=("old",))
    assert ready_in_s(guests[-1], guests, NOW) == 2


def test_memory_that_is_freed_for_the_earliest_deadline_goes_to_no_other():
    draining = Guest("old", "draining", 999, 0.5)
    assert turns([draining, called("first", 0.9, NOW), called("small", 0.3)], NOW) == Turns()


def test_a_fresh_turn_is_given_up_only_when_idle_and_to_save_a_deadline():
    fresh = awake("a", 0.9, since=NOW - 2)
    assert turns([fresh, called("b", 0.9, NOW + 2.5)], NOW).drain == ("a",)
    assert turns([fresh, called("b", 0.9, NOW + 20)], NOW) == Turns()
    assert turns([fresh, called("b", 0.9, NOW + 1)], NOW) == Turns()
    assert turns([replace(fresh, open=1), called("b", 0.9, NOW + 2.5)], NOW) == Turns()


@pytest.mark.parametrize("deadline_in_s", [1, 2.5, 3.5, 20])
@pytest.mark.parametrize("age_s", [0, 2, 60])
def test_the_predicted_wait_follows_an_idle_neighbours_turn(age_s, deadline_in_s):
    guests = [awake("a", 0.9, since=NOW - age_s), called("b", 0.9, NOW + deadline_in_s)]
    waited_s = next(n / 4 for n in range(100) if turns(guests, NOW + n / 4).drain)
    assert ready_in_s(guests[1], guests, NOW) == waited_s + 2


def test_a_start_that_nobody_waits_for_is_patient_with_a_busy_engine():
    guests = [awake("a", 0.9, open=1), Guest("b", "cold", NOW, 0.9)]
    assert turns(guests, NOW + 1) == Turns()
    assert turns(guests, NOW + START_PATIENCE_S) == Turns(drain=("a",))


@pytest.mark.parametrize("age_s", [0, START_PATIENCE_S])
@pytest.mark.parametrize(("serving", "at_once"), [(0.1, 4), (0.5, 2), (0.7, 1), (0.9, 4)])
def test_starts_leave_room_for_a_neighbour_that_fits_beside_one(serving, at_once, age_s):
    old, new = Guest("old", "asleep", 0.0, serving), [Guest(n, "cold", NOW, 0.2) for n in "abcd"]
    started = turns([old, *new], NOW + age_s).wake
    assert len(started) == at_once
    new = [replace(it, state="starting") if it.name in started else it for it in new]
    assert turns([old, *new], NOW + age_s) == Turns()


def test_background_work_is_patient_with_a_busy_engine():
    batch = called("b", 0.9, deadline=inf)
    assert turns([awake("a", 0.9), batch], NOW) == Turns(drain=("a",))
    assert turns([awake("a", 0.9, open=1), batch], NOW + PATIENCE_S - 1) == Turns()
    assert turns([awake("a", 0.9, open=1), batch], NOW + PATIENCE_S) == Turns(drain=("a",))


@pytest.mark.parametrize("seed", range(20))
def test_under_endless_load_memory_fits_swaps_are_few_and_none_starves(seed):
    source, tick_s, request_s = random.Random(seed), 0.25, 2.0
    guests = {
        name: Guest(name, "cold", 0.0, source.choice([0.1, 0.3, 0.5, 0.9]), source.uniform(0.3, 2))
        for name in "abcde"[: source.randint(2, 5)]
    }
    ttft_s = {name: source.choice([0.5, 5, inf]) for name in guests}
    due = dict.fromkeys(guests, inf)
    for now in (tick * tick_s for tick in range(1200)):
        for name, each in guests.items():
            if now >= due[name]:
                state = "asleep" if each.state == "draining" else "awake"
                each, due[name] = replace(each, state=state, since=now), inf
            if each.state == "awake":
                each = replace(each, open=1, waiting=0, waiting_since=inf, deadline=inf)
            elif not each.waiting:
                each = replace(each, waiting=1, waiting_since=now, deadline=now + ttft_s[name])
            assert now - each.waiting_since < 90
            guests[name] = each
        moves = turns(list(guests.values()), now)
        for name in moves.drain:
            assert now - guests[name].since >= 4 * guests[name].wake_s
            due[name] = now + request_s + guests[name].wake_s
            guests[name] = replace(guests[name], state="draining", since=now, open=0)
        for name in moves.wake:
            due[name] = now + guests[name].wake_s
            guests[name] = replace(guests[name], state="waking", since=now)
        holding = [it for it in guests.values() if it.state not in ("asleep", "cold")]
        assert sum(each.memory_share for each in holding) <= 1 + 1e-5
