import random

import pytest

from tests.gateway.protocol.test_prompt_text import CHAT, MESSAGES, RESPONSES, read
from tokenyard_gateway.routing.policies.base import MatchedRequest
from tokenyard_gateway.routing.state.block_hashes import block_hashes
from tokenyard_gateway.routing.state.prefix_index import PrefixIndex
from tokenyard_gateway.routing.state.sessions import Sessions
from tokenyard_lab import traces
from tokenyard_lab.simulator.prompts import as_seen_by_gateway


def sender():
    index = PrefixIndex()
    [cache] = index.resize(add=1)
    cache.capacity_bytes = 1 << 40
    sessions = Sessions(index)

    def send(blocks, size, answers=0):
        is_follow_up = sessions.is_follow_up(blocks, size, answers)
        sessions.note(blocks, size, answers)
        cache.touch(blocks)
        return is_follow_up

    return send


def hashed(text):
    return block_hashes(text, b""), len(text)


# The second use of each shared prompt looks like a turn.
@pytest.mark.parametrize(
    ("name", "most_wrong"), [("coding", 8), ("chat", 8), ("shared-prompt", 120)]
)
def test_turns_are_told_from_new_sessions_by_their_prompts_alone(name, most_wrong):
    trace, send, seen, wrong = traces.load(name, 1000), sender(), set(), 0
    for request in trace.requests:
        routed = as_seen_by_gateway(request, trace.block_tokens)
        wrong += send(routed.blocks, routed.prompt_bytes) != (request.session in seen)
        seen.add(request.session)
    assert wrong <= most_wrong


def test_a_retry_is_what_its_first_try_was():
    text, send = random.Random(0).randbytes(200_000), sender()
    sizes = [150_000, 150_000, 150_010, 150_010, 190_000]
    assert [send(*hashed(text[:size])) for size in sizes] == [False, False, True, True, True]


def agent_turn(path, task, calls, *, tools_bytes, examples=()):
    """As the gateway reads an agent's request, after so many calls of a tool."""
    said = [{"role": "system", "content": "Be careful. " * 2000}, *examples]
    said.append({"role": "user", "content": task})
    for call in range(calls):
        result = f"{task} {call} " * 300
        if path == RESPONSES:
            said.append({"type": "function_call", "call_id": "c", "arguments": "{}"})
            said.append({"type": "function_call_output", "call_id": "c", "output": result})
        else:
            said += [{"role": "assistant", "content": "Hm."}, {"role": "user", "content": result}]
    tools = [{"name": "read", "description": "x" * tools_bytes}]
    return read(path, {"input" if path == RESPONSES else "messages": said, "tools": tools}).route


@pytest.mark.parametrize("examples", [(), [{"role": "assistant", "content": "Like this."}]])
@pytest.mark.parametrize("tools_bytes", [0, 60_000])
@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_agents_turns_are_known_whatever_their_tools_and_however_short_the_task(
    path, tools_bytes, examples
):
    send = sender()

    def is_follow_up(task, calls):
        route = agent_turn(path, task, calls, tools_bytes=tools_bytes, examples=examples)
        return send(route.blocks, route.text_bytes, route.earlier_answers)

    assert [is_follow_up("the first of all", calls) for calls in range(3)] == [False, True, True]
    for task in "fix a", "fix b", "a long task " * 500:
        turns = [is_follow_up(task, calls) for calls in (0, 1, 1, 2)]
        assert turns == [False, True, True, True], task


def test_tools_count_as_cached_with_the_text_that_follows_them():
    index = PrefixIndex()
    [cache] = index.resize(add=1)
    cache.capacity_bytes = 1 << 40
    cache.touch(agent_turn(CHAT, "fix a", 3, tools_bytes=60_000).blocks)

    def cached_share(tools_bytes):
        route = agent_turn(CHAT, "fix a", 4, tools_bytes=tools_bytes)
        return MatchedRequest(route, 0.0, 1.0, index.match(route.blocks)).longest_share()

    assert 0.95 < cached_share(60_000) < 1
    assert cached_share(60_001) == 0


def moving_a_reminder(said):
    *earlier, last = said
    return [*earlier, last | {"content": last["content"] + "Remember the rules. " * 80}]


def dropping_old_results(said):
    return [
        it | {"content": "cleared"} if 1 < at < len(said) - 1 else it for at, it in enumerate(said)
    ]


def stating_the_time(said):
    system, *rest = said
    return [system | {"content": f"{system['content']} It is 12:{len(said)}."}, *rest]


@pytest.mark.parametrize("rewrite", [moving_a_reminder, dropping_old_results, stating_the_time])
def test_turns_are_known_though_their_client_rewrites_the_conversation(rewrite):
    send = sender()

    def is_follow_up(task, calls):
        said = [{"role": "system", "content": "Be careful. " * 2000}]
        said.append({"role": "user", "content": task})
        for call in range(calls):
            result = f"{task[:6]} {call} " * 900
            said += [{"role": "assistant", "content": "Hm."}, {"role": "user", "content": result}]
        route = read(CHAT, {"messages": rewrite(said)}).route
        return send(route.blocks, route.text_bytes, route.earlier_answers)

    for task in "a long task " * 500, "fix a", "fix b":
        assert [is_follow_up(task, calls) for calls in range(4)] == [False, True, True, True], task
