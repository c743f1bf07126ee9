"""A session's next turn is not refused while its tenant's new sessions are let in."""

import heapq
import itertools
import random
from bisect import bisect_left
from collections import Counter

import pytest

from benchmarks.tenancy.next_turns import TARGETS, refusals
from tests.support.routers import GPU, prompt, router_for, teach
from tokenyard_gateway.routing.queues.lines import Waiting
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import Share, Usage
from tokenyard_lab import traces
from tokenyard_lab.simulator import Scenario, parse_fleet, simulate

TICK_S = 0.05
TURN_TOKENS = 6000
"""An engine takes about 0.12 s for each, so it can serve eight a second."""


class Fleet:
    """Gateways that hear most of each other's news, before one engine that prefills in order."""

    def __init__(self, gateways, seed):
        self.source = random.Random(seed)
        self.routers = [router_for("a", seed=seed) for _ in range(gateways)]
        self.now = self.free_at = max(teach(router, {"a": GPU}) for router in self.routers)
        self.decided = []
        """When, whose, whether it is a next turn, and whether it was placed."""
        self._events, self._numbers, self._waiting = [], itertools.count(), {}

    def run(self, sessions_per_s, turns, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for share, rate in sessions_per_s.items():
                if self.source.random() < rate * TICK_S:
                    self._send(share, next(self._numbers), 0, turns[share])
            while self._events and self._events[0][0] <= self.now:
                *_, act, arguments = heapq.heappop(self._events)
                act(*arguments)
            for number, router in enumerate(self.routers):
                self._exchange(number, router)
                for waiting, decision in router.release(self.now):
                    self._decide(router, self._waiting.pop(waiting), decision)
        return self.decided

    def _exchange(self, number, router):
        updates = router.drain_updates(self.now)
        if updates and (updates.placed or self.source.random() > 0.1):
            for other in self.routers:
                if other is not router:
                    other.apply_updates(str(number), updates, self.now)

    def _at(self, at, act, *arguments):
        heapq.heappush(self._events, (at, next(self._numbers), act, arguments))

    def _send(self, *turn):
        share, session, done, _ = turn
        router = self.source.choice(self.routers)
        request = prompt(TURN_TOKENS * (done + 1), topic=session, share=share)
        if isinstance(decision := router.route(request, self.now), Waiting):
            self._waiting[decision] = turn
        else:
            self._decide(router, turn, decision)

    def _decide(self, router, turn, decision):
        share, session, done, turns = turn
        is_placed = isinstance(decision, InFlightRequest)
        self.decided.append((self.now, share, done > 0, is_placed))
        if is_placed:
            self.free_at = max(self.free_at, self.now) + GPU.prefill_token_s * TURN_TOKENS
            self._at(self.free_at, self._answer, router, decision)
            if done + 1 < turns:
                pause_s = 0.2 + self.source.expovariate(2)
                self._at(self.free_at + pause_s, self._send, share, session, done + 1, turns)
        elif done:
            self._at(self.now + decision.retry_after_s, self._send, *turn)

    def _answer(self, router, sent):
        router.first_token(sent, self.now)
        router.finish(sent, self.now, Usage(round(sent.prompt_tokens), None, 1), ok=False)


@pytest.mark.parametrize("seed", range(6))
def test_no_gateway_lets_in_a_new_session_around_the_refusal_of_a_next_turn(seed):
    shares = [[None], [Share("a"), Share("b", weight=2)]][seed % 2]
    fleet = Fleet(gateways=1 + seed // 2, seed=seed)
    rates = {share: fleet.source.uniform(3, 5) / len(shares) for share in shares}
    fleet.run(rates, dict.fromkeys(shares, 5), seconds=35)
    decided = fleet.run(dict.fromkeys(shares, 1), dict.fromkeys(shares, 1), seconds=35)
    for share in shares:
        own = [(at, is_turn, placed) for at, whose, is_turn, placed in decided if whose == share]
        let_in = [at for at, is_turn, placed in own if placed and not is_turn]
        refused = [at for at, is_turn, placed in own if is_turn and not placed]
        assert refused
        assert let_in[-1] > refused[0], "the gate opens again"
        assert not [
            at for at in refused if bisect_left(let_in, at - 0.5) < bisect_left(let_in, at + 5)
        ]


@pytest.mark.parametrize("gateways", [1, 3])
def test_a_tenant_of_next_turns_takes_no_room_from_one_of_new_sessions(gateways):
    agents, single = Share("agents"), Share("single")
    fleet = Fleet(gateways, seed=0)
    decided = fleet.run({agents: 3, single: 1.5}, {agents: 5, single: 1}, seconds=50)
    counts = Counter((whose, placed) for _, whose, _, placed in decided)
    assert any(is_turn and not placed for _, _, is_turn, placed in decided)
    assert counts[single, False] <= 0.05 * counts[single, True]


def test_chats_that_open_with_a_short_question_are_not_undercut_either():
    trace = traces.load("chat", 2000, 0).at_rate(16)
    history = simulate(trace, Scenario(parse_fleet("1xH100"), TARGETS, gateways=3))
    counts = refusals(trace, history)
    assert counts.next_turns > 20
    assert counts.undercut == 0
