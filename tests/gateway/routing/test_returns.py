"""Which prompts the KV cache's tiers are told to evict first."""

import random

import pytest

from tests.support.routers import router_for
from tokenyard_core.engines import EngineStats, TierStats
from tokenyard_gateway.proxy.disaggregation import fetch_params
from tokenyard_gateway.routing.state.block_hashes import block_hashes
from tokenyard_gateway.routing.state.returns import ONE_OFF_AFTER
from tokenyard_gateway.routing.types import RoutingRequest
from tokenyard_lab.simulator.tiers import Blocks

HOST_TOKENS = 50_000
SETTLED = ONE_OFF_AFTER + 40


class Traffic:
    def __init__(self, has_tiers=True):
        self.router, self.text = router_for(["a"]), random.Random(0).randbytes
        tiers = TierStats(HOST_TOKENS, 2**17, 0, 0) if has_tiers else None
        self.router.observe("a", EngineStats(kv_capacity_tokens=20_000, tiers=tiers), 0.0)
        self.instructions = self.text(2000)

    def send(self, text):
        sent = self.router.route(RoutingRequest(block_hashes(text, b""), len(text)), 0.0, only="a")
        self.router.finish(sent, 0.0, None, ok=True)
        return sent

    def summarise(self, count=1):
        return [self.send(self.instructions + self.text(8000)) for _ in range(count)][-1]


def test_prompts_that_never_return_become_one_off_past_what_they_share():
    traffic = Traffic()
    assert fetch_params(traffic.summarise(ONE_OFF_AFTER)).get("one_off_from") is None
    sent = traffic.summarise(40)
    assert 0.2 <= fetch_params(sent)["one_off_from"] / sent.prompt_tokens < 0.3


def test_an_engine_without_the_tiers_is_told_nothing():
    assert fetch_params(Traffic(has_tiers=False).summarise(SETTLED)) == {}


def test_a_paused_session_outlasts_any_number_of_one_offs():
    traffic = Traffic()
    traffic.summarise(SETTLED)
    session = traffic.text(1000)
    for _ in range(4):
        session += traffic.text(10_000)
        sent = traffic.send(session)
        assert traffic.summarise(60).one_off_from is not None
    assert sent.one_off_from is None
    assert sent.local_tokens > 0.7 * sent.prompt_tokens


@pytest.mark.parametrize("lag", [1, 20, 60])
@pytest.mark.parametrize("has_instructions", [True, False])
def test_documents_are_not_one_off_if_even_a_few_are_asked_about_again(lag, has_instructions):
    traffic, documents = Traffic(), []
    for number in range(4 * ONE_OFF_AFTER):
        documents.append(traffic.instructions * has_instructions + traffic.text(8000))
        assert traffic.send(documents[-1] + traffic.text(100)).one_off_from is None
        if number >= lag and number % 40 == 0:
            assert traffic.send(documents[-lag] + traffic.text(100)).one_off_from is None


def test_a_popular_document_is_kept_though_its_questions_are_one_off():
    traffic = Traffic()
    document = traffic.text(30_000)
    sent = [traffic.send(document + traffic.text(8000)) for _ in range(SETTLED)][-1]
    assert sent.one_off_from >= sent.prompt_tokens * 30 / 38


def test_the_simulated_tiers_evict_one_offs_then_new_blocks_then_reused_ones():
    tier = Blocks(6)
    for at_s, chain in enumerate([[1, 2], [1, 2], [3, 4]]):
        tier.put(chain, at_s)
    for block in range(10, 30, 2):
        tier.put([block, block + 1], block, one_off={block, block + 1})
    assert [tier.held(chain, 99) for chain in ([1, 2], [3, 4], [26], [28, 29])] == [2, 2, 0, 2]
    tier.put([5, 6, 7], 40)
    assert [tier.held(chain, 99) for chain in ([1, 2], [3, 4], [28])] == [2, 1, 0]
