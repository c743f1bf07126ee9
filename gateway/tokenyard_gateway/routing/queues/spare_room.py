"""How much background work a replica can take, and what must leave when online work needs more.

Background work can make an online request miss in five ways, and each has a limit for starting
more and one for evicting:

    its prefill   delays a newcomer's first token, and stalls the streams that run
    its decoding  makes every step longer
    its KV        leaves a newcomer no memory
    its slots     leave a newcomer no place in the batch
    its adapters  leave none for a newcomer's adapter

Nor may it start where it would flush a paused session from the cache (`kept_prefixes.py`).
"""

from collections.abc import Iterator, Sequence
from math import inf

from tokenyard_gateway.routing.policies.base import USUAL_TPOT_S, MatchedRequest, RoutingContext
from tokenyard_gateway.routing.queues.kept_prefixes import KeptPrefixes
from tokenyard_gateway.routing.state.replica import InFlightRequest, Replica

_START_BACKLOG_DEADLINES = 0.05
_EVICT_BACKLOG_DEADLINES = 0.5
_START_STEP, _EVICT_STEP = 0.6, 0.8
"""Of the longest step that would keep the TPOT target beside the replica's online prefills."""
_OPEN_KV, _START_KV, _EVICT_KV = 0.75, 0.85, 0.92
_START_SLOTS = 0.9
_PACE = 0.85
"""Of the TPOT target. The rest is a stream's reserve against online prefills."""
_MOST_MISSES = 0.02
_SLOWDOWN = 2.0
"""Without a target to keep, a step may take this many times as long as it would have."""
_QUIET_S = 30.0
_UNMODELLED = {False: 4, True: 32}
"""By whether the model is quiet: the most requests on a replica whose speed is not known."""


class SpareRoom:
    """Asks the latency model for a `BackgroundQueue`, which owns it."""

    def __init__(self, context: RoutingContext) -> None:
        self._context = context
        self._kept = KeptPrefixes(context)
        self._online_at = -inf
        """When the model last had an online request. Long after that, no pace is kept."""

    def placed(self, sent: InFlightRequest, blocks: Sequence[int], now: float) -> None:
        """Any request, by any gateway."""
        self._kept.placed(sent, blocks, now)
        if not sent.request.tier:
            self._online_at = now

    def is_open(self, replica: Replica, now: float) -> bool:
        """Whether it could start a small request."""
        load = replica.background
        if self._kept.spare_tokens(replica, now) <= 0:
            return False
        if not (requests := replica.requests + len(load.running)):
            return True
        if replica.prefilling or replica.untimed_until > now:
            return False
        replica.advance(now)
        is_modelled = replica.speed.fit.learned
        return (
            load.backlog_s(now) < _START_BACKLOG_DEADLINES * self._context.deadline_s
            and (is_modelled or requests < _UNMODELLED[self._is_quiet(replica, now)])
            and requests + 1 <= _START_SLOTS * replica.slots
            and _kv_usage(replica, load.context_tokens) < _OPEN_KV
            and replica.step_s() < self._longest_step_s(replica, _START_STEP, now)
        )

    def fits(self, matched: MatchedRequest, replica: Replica, now: float, *, alone: bool) -> bool:
        """With `alone`, whether it would if the replica had no other background work."""
        load, model = replica.background, replica.speed.model
        others, other_tokens = (0, 0.0) if alone else (len(load.running), load.context_tokens)
        prompt, new = matched.prompt_tokens, matched.new_tokens(replica)
        if self._kept.spare_tokens(replica, now) < new and not alone:
            return False
        if (adapter := matched.request.adapter) and not _has_place(adapter, replica, alone):
            return False
        if not (requests := replica.requests + others):
            return True
        step_s = model.step_s(0.0, requests + 1, replica.context_tokens + other_tokens + prompt)
        stall_s = model.prefill_s(new, prompt - new) + (0.0 if alone else load.backlog_s(now))
        return (
            _kv_usage(replica, other_tokens) + prompt / replica.kv_capacity_tokens < _START_KV
            and step_s < self._longest_step_s(replica, (_START_STEP + _EVICT_STEP) / 2, now)
            and not self._stalls_streams(replica, stall_s, step_s, now)
        )

    def surplus(self, replica: Replica, now: float) -> Iterator[InFlightRequest]:
        """What must leave it, whichever gateway sent that. The newest lose least, and go first."""
        load, model = replica.background, replica.speed.model
        if replica.wake_s:  # A neighbour waits for its GPU. Those with a lead are not on it yet.
            yield from (sent for sent in load.running if sent.evictable and not sent.lead_s)
            return
        replica.advance(now)
        requests, tokens = replica.requests + len(load.running), load.context_tokens
        longest_s = self._longest_step_s(replica, _EVICT_STEP, now) if replica.requests else inf
        delays_online = False
        if replica.prefilling or replica.untimed_until > now:
            line_s = replica.backlog_s(now) + load.backlog_s(now)
            delays_online = line_s > _EVICT_BACKLOG_DEADLINES * self._context.deadline_s

        def is_over() -> bool:
            return requests > 1 and (
                (replica.requests > 0 and requests > replica.slots)
                or _kv_usage(replica, tokens) > _EVICT_KV
                or model.step_s(0.0, requests, replica.context_tokens + tokens) > longest_s
            )

        crowding = _crowding_adapters(replica)
        if not (delays_online or crowding or is_over()):
            return
        for sent in sorted(load.running, key=_leaving_order):
            is_ahead = sent in load.prefilling or (not sent.first_token_at and sent.due_at > now)
            is_in_way = (delays_online and is_ahead) or sent.request.adapter in crowding
            if sent.evicted or (sent.evictable and (is_in_way or is_over())):
                requests -= 1
                tokens -= load.tokens_of(sent, replica.steps)
                yield sent

    def _is_quiet(self, replica: Replica, now: float) -> bool:
        return not replica.requests and now - self._online_at > _QUIET_S

    def _tpot_s(self, replica: Replica) -> float:
        if self._context.slo_tpot_s < inf:
            return self._context.slo_tpot_s
        return max(USUAL_TPOT_S, _SLOWDOWN * _online_step_s(replica) / _START_STEP)

    def _longest_step_s(self, replica: Replica, share: float, now: float) -> float:
        if self._is_quiet(replica, now):
            return inf
        step_s = share * self._tpot_s(replica) * (1.0 - replica.prefill_share(now))
        return step_s if replica.requests else max(step_s, _SLOWDOWN * _online_step_s(replica))

    def _stalls_streams(self, replica: Replica, stall_s: float, step_s: float, now: float) -> bool:
        """TPOT is a mean, so a stream misses only if it ends before it has caught up."""
        pace_s, chance_to_end = _PACE * self._tpot_s(replica), self._context.workload.chance_to_end
        misses = 0.0
        for sent in reversed(replica.decoding):
            made = replica.steps - sent.step_mark
            debt_s = stall_s + now - (sent.first_token_at or sent.placed_at) - made * pace_s
            if debt_s > 0 and not sent.late:
                steps_behind = debt_s / max(pace_s - step_s, pace_s / 50)
                misses += chance_to_end(made, made, made + steps_behind)
                if misses > _MOST_MISSES:
                    return True
        return False


def _leaving_order(sent: InFlightRequest) -> tuple[bool, int, float]:
    return not sent.evicted, -sent.request.tier, -sent.placed_at


def _has_place(adapter: str, replica: Replica, alone: bool) -> bool:
    adapters = replica.adapters
    in_use = {*adapters.running, *(() if alone else adapters.background)}
    return adapter in in_use or len(in_use) < replica.info.adapters_per_batch


def _crowding_adapters(replica: Replica) -> list[str]:
    """Those whose places online requests wait for. The ones with fewest requests lose least."""
    online, background = replica.adapters.running, replica.adapters.background
    spare = [name for name in background if name not in online]
    if (excess := len(online) + len(spare) - replica.info.adapters_per_batch) <= 0:
        return []
    return sorted(spare, key=lambda name: (background[name], name))[:excess]


def _online_step_s(replica: Replica) -> float:
    return replica.speed.model.step_s(0.0, replica.requests or 1, replica.context_tokens)


def _kv_usage(replica: Replica, background_tokens: float) -> float:
    tokens = replica.kv_tokens + background_tokens * replica.kv_per_context_token
    return tokens / replica.kv_capacity_tokens
