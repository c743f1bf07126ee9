"""The default policy: fewest predicted SLO misses, then least added latency.

A placement can cost a miss in two ways. The request itself may be late, behind other prefills or
a full KV cache, or decode too slowly. And its prefill stalls the streams already there, which
pushes some past their TPOT. Both are counted as chances, since predictions have errors and
answers' lengths are unknown.

Added latency is the request's own, plus the delay that it puts on the others. It settles the
choice when no misses are in sight. It is priced in misses, and is not only a tie-break, because
the GPU time that a request wastes now is what later requests will lack. That price rises
steeply with a replica's load, which keeps long prefills away from streams that have no slack.

Gateways that share nothing would all choose the same replica at once. So each keeps to the
replicas that others use least, and all send a named session to one home, found by its hash.
"""

from collections.abc import Sequence
from itertools import islice
from math import inf, sqrt
from operator import attrgetter

from msgspec import Struct

from tokenyard_gateway.routing.policies.base import (
    USUAL_TPOT_S,
    MatchedRequest,
    Policy,
    RoutingContext,
)
from tokenyard_gateway.routing.policies.load_costs import adapter_wait_s, fetch
from tokenyard_gateway.routing.policies.session import Session
from tokenyard_gateway.routing.state.replica import Replica, steps_to_first_token

# The weights are ratios, and the same for every workload and fleet.
_MISSES_PER_BUDGET = 0.35
"""Adding a typical request's whole latency allowance costs this many misses."""
_OWN_DECODE_WEIGHT = 0.25
_NEIGHBOUR_WEIGHT = 0.4
_DRAG_WEIGHT = 0.3
"""A request's context slows its neighbours only while both run."""
_FUTURE_WEIGHT = 2.0
"""Prefill also delays requests yet to come: about this many for each one on an average replica.
A slow replica will get fewer of them, so its seconds are cheaper, and it takes what cannot gain
from a fast one: prompts that are in time anywhere, and prompts that are in time nowhere."""
_PLACE_WEIGHT = 8.0
"""In answers' times: the price of taking the last place for an adapter in a replica's batch."""
_AFFINITY_DISCOUNT = 0.6
"""Keeps noise in the learned speeds from moving a conversation off its cache."""
_PREFILL_PERSISTENCE = 0.85
"""How much of a replica's recent prefill load is expected to go on."""
_UNCERTAINTY = 0.2
"""A prediction this far under its limit is safe, and this far over it is a sure miss."""
_SLOT_WAIT_MARGIN = 1.6
"""Answers end at random, so the wait for a slot is far less certain than that for a prefill."""
_TPOT_SURE_MISS = 2.0
"""Times the target. The prefills to come are a guess, and a stream may outlast a busy spell."""
_CONGESTION_WEIGHT = 3.0
"""Work costs this much more on a replica with no time to spare, rising as its load's cube."""
_PATIENCES_PER_MISS = 3.0
"""A wait in an engine's line costs a miss at this many times `patience_s`, rising as its square."""
_UNSEEN_MISSES = 0.4
_UNSEEN_STALL = 1.6
"""On a replica that others fill unseen: the risk of landing behind their prompts, and of theirs
landing behind a prefill as long as the TTFT target."""
_HOME_WEIGHT = 10.0
"""In prefills. Other gateways have probably cached a session's prompt at its home."""
_USABLE_KV = 0.97
_STREAMS_CHECKED = 24


_requests = attrgetter("requests")
_prefill_rate = attrgetter("speed.prefill_tokens_per_s")


class Forecast(Struct, frozen=True):
    replica: Replica
    own_miss: float
    """The chance that the request misses a target."""
    misses: float
    """That, and how many requests already there it is expected to make miss."""
    ttft_s: float
    """From now."""


class Slo(Policy):
    weighs_loads = True
    queues = True

    def __init__(self, context: RoutingContext) -> None:
        super().__init__(context)
        self._by_session = Session(context)

    def choose(self, matched: MatchedRequest, replicas: Sequence[Replica], now: float) -> Replica:
        return replicas[0] if len(replicas) == 1 else self.forecast(matched, replicas, now).replica

    def forecast(
        self,
        matched: MatchedRequest,
        replicas: Sequence[Replica],
        now: float,
        start_within_s: float | None = None,
        is_lost: bool = False,
    ) -> Forecast:
        """The best placement. With `start_within_s`, that limit on its wait replaces its TTFT.
        A request that `is_lost` has missed already, so its TPOT does not count."""
        # One flat function, because it runs for every request and a call costs as much as a line.
        context, everyone, home = self.context, replicas, None
        if len(replicas) > 1:
            replicas = self.shortlist(matched, replicas)
        slo_ttft_s, slo_tpot_s = context.slo_ttft_s, context.slo_tpot_s
        ttft_scale_s = context.deadline_s
        tpot_scale_s = slo_tpot_s if slo_tpot_s < inf else USUAL_TPOT_S
        prompt, output = matched.prompt_tokens, context.workload.mean_output_tokens
        price = _MISSES_PER_BUDGET / (ttft_scale_s + tpot_scale_s * output)
        if (limit := matched.request.max_output_tokens) and 0 < limit < output:
            output = float(limit)
        context_tokens, adapter = prompt + 0.5 * output, matched.request.adapter
        future = _FUTURE_WEIGHT * sum(map(_requests, replicas)) / sum(map(_prefill_rate, replicas))
        # A popular prefix must spread, and copying it pays off over all the requests that follow.
        copy_below = (max(map(_requests, replicas)) - 4) / 1.5 if matched.popularity > 3 else 0.0

        own_weight = matched.weight if start_within_s is None else 1.0
        least_cost, best = inf, (replicas[0], 1.0, 1.0, inf)
        predictions = matched.predictions = None if matched.predictions is None else {}
        for replica in replicas:
            model, neighbours = replica.speed.model, replica.requests
            cached_share = matched.cached_share(replica) if matched.matches else 0.0
            new = unheld = prompt - prompt * cached_share
            lead_s = replica.wake_s
            if matched.shared_tokens:
                fetched, lead_s = fetch(matched, replica, context, now)
                new -= fetched
            # The model's `prefill_s` and `decode_s`, and below its `step_s`.
            prefill_s = new * (model.prefill_token_s + model.attention_s * (prompt - 0.5 * new))
            drag_s = model.sequence_s + model.context_token_s * context_tokens
            if neighbours:
                step_s = model.base_s + model.context_token_s * replica.context_tokens
                step_s += model.sequence_s * neighbours + model.experts_s * sqrt(neighbours)
                has_line = bool(replica.prefilling) or replica.untimed_until > now
                wait_s = backlog_s = replica.backlog_s(now) if has_line else 0.0
                if neighbours >= replica.slots:
                    answers = _SLOT_WAIT_MARGIN * (neighbours + 1 - replica.slots) / replica.slots
                    wait_s = max(wait_s, answers * context.workload.mean_output_tokens * step_s)
                if replica.context_tokens + prompt + output > 0.9 * replica.kv_capacity_tokens:
                    wait_s += self._steps_until_room(replica, prompt, unheld, output) * step_s
            else:
                step_s, backlog_s, wait_s = model.least_s, 0.0, 0.0

            charged_s, affinity = prefill_s, cached_share
            if neighbours < copy_below:
                affinity = matched.longest_share()
                copying_s = prefill_s * (affinity - cached_share) / (1.0 - cached_share)
                charged_s += copying_s / matched.popularity - copying_s
            added_s = lead_s
            if adapter and adapter not in replica.adapters.running:
                loading_s = adapter_wait_s(adapter, replica, output * step_s)
                lead_s += loading_s
                # A load stalls the engine, and a place in its batch is then lost to others.
                places = replica.info.adapters_per_batch or 1
                crowding = (len(replica.adapters.running) + 1) / places
                added_s += loading_s * (1.0 + neighbours * _NEIGHBOUR_WEIGHT)
                added_s += output * step_s * _PLACE_WEIGHT * crowding
            later = future / model.prefill_token_s
            added_s += (
                wait_s
                + charged_s * (1.0 + later)
                + output * (step_s + drag_s) * _OWN_DECODE_WEIGHT
                + neighbours * (charged_s + drag_s * output * _DRAG_WEIGHT) * _NEIGHBOUR_WEIGHT
            )
            discounted = price * (1.0 - _AFFINITY_DISCOUNT * affinity)
            cost = discounted * added_s
            if unseen := replica.unseen_share:
                if matched.request.session is None:
                    cost += unseen * (_UNSEEN_MISSES + _UNSEEN_STALL * prefill_s / ttft_scale_s)
                elif replica is (home := home or self._by_session.choose(matched, everyone, now)):
                    cost -= unseen * _HOME_WEIGHT * discounted * prefill_s * (1.0 + later)
            if cost >= least_cost and predictions is None:
                continue
            # A stream keeps its TPOT while prefill and decoding together leave this under 1.
            prefill_share = replica.prefill_share(now) if neighbours else 0.0
            load = prefill_share + step_s / tpot_scale_s
            congestion = _CONGESTION_WEIGHT * (load * load * load if load < 1.0 else 1.0)
            cost += discounted * (charged_s + drag_s * output) * later * congestion
            if wait_s:  # A miss is a miss, but the lost must not pile up on one sacrificed replica.
                cost += (wait_s / (_PATIENCES_PER_MISS * context.patience_s)) ** 2
            if cost >= least_cost and predictions is None:
                continue

            busy = _PREFILL_PERSISTENCE * prefill_share
            decode_share = 1.0 - busy if busy < 0.8 else 0.2
            steps_s = step_s * steps_to_first_token(new, neighbours > 0)
            ttft_s = wait_s + lead_s + replica.speed.overhead_s + prefill_s + steps_s
            if predictions is not None:
                tpot_s = (step_s + drag_s) / decode_share
                predictions[replica] = 1.0 - new / prompt, ttft_s, tpot_s
                if cost >= least_cost:
                    continue
            if start_within_s is None:
                own_miss = _chance_over(ttft_s, slo_ttft_s - (now - matched.arrived_at))
            else:
                own_miss = _chance_over(wait_s + lead_s, start_within_s)
            other_misses = 0.0
            if step_s + drag_s + backlog_s + prefill_s > slo_tpot_s * 0.125:
                step_limit_s = slo_tpot_s * decode_share
                if output >= 2.0 and not is_lost:
                    # Room that is left for other tenants must be sure, and no gamble.
                    too_slow = _chance_too_slow if start_within_s is None else _chance_over
                    own_miss += (1.0 - own_miss) * too_slow(step_s + drag_s, step_limit_s)
                if cost + own_miss * own_weight >= least_cost:
                    continue
                spare_s = step_limit_s - step_s
                if neighbours and spare_s - backlog_s - prefill_s < 0.5 * slo_tpot_s:
                    other_misses = self._streams_pushed_over(
                        replica, backlog_s, prefill_s, spare_s, spare_s - drag_s, now
                    )
            cost += own_miss * own_weight + other_misses
            if cost < least_cost:
                least_cost, best = cost, (replica, own_miss, own_miss + other_misses, ttft_s)
        return Forecast(*best)

    def within_reach(self, matched: MatchedRequest, replicas: Sequence[Replica]) -> bool:
        """Whether some replica would meet both targets if it had nothing else to do."""
        prompt = matched.prompt_tokens
        for replica in self.shortlist(matched, replicas):
            model = replica.speed.model
            new = 1.0 if matched.request.prefilled else matched.new_tokens(replica)
            ttft_s = replica.wake_s + replica.speed.overhead_s + model.prefill_s(new, prompt - new)
            ttft_s += model.base_s * steps_to_first_token(new, is_busy=False)
            tpot_s = model.step_s(sequences=1, context_tokens=prompt)
            if ttft_s < self.context.slo_ttft_s and tpot_s < self.context.slo_tpot_s:
                return True
        return False

    def _steps_until_room(
        self, replica: Replica, prompt: float, new: float, output: float
    ) -> float:
        """Until enough answers end to free KV cache. All of it turns over in one answer's time."""
        held = replica.kv_tokens
        needed = new + (prompt - new) * replica.kv_per_context_token + output
        lacking = held + needed - _USABLE_KV * replica.kv_capacity_tokens
        return max(lacking, 0.0) / max(held, needed) * self.context.workload.mean_output_tokens

    def _streams_pushed_over(
        self,
        replica: Replica,
        backlog_s: float,
        stall_s: float,
        spare_before_s: float,
        spare_after_s: float,
        now: float,
    ) -> float:
        """How many more streams would miss their TPOT after a further stall of `stall_s`.

        TPOT is a mean, so a stream that is behind catches up by the spare time in each later
        step. It misses if it ends first.
        """
        slo_s, chance_to_end = self.context.slo_tpot_s, self.context.workload.chance_to_end
        spare_before_s = max(spare_before_s, slo_s / 50)
        spare_after_s = max(spare_after_s, slo_s / 50)
        misses, checked, debt_s = 0.0, 0, 0.0
        for sent in islice(reversed(replica.prefilling), _STREAMS_CHECKED):
            if not sent.late:
                caught_up_at = 1 + (debt_s + stall_s) / spare_after_s
                misses += sent.weight * chance_to_end(0, 1 + debt_s / spare_before_s, caught_up_at)
            debt_s += sent.prefill_s
        if not (streams := len(replica.decoding)):
            return misses
        replica.advance(now)
        steps, stream_misses = replica.steps, 0.0
        for sent in islice(replica.decoding, 0, None, 1 + streams // _STREAMS_CHECKED):
            checked += 1
            if sent.first_token_at is None or sent.late:
                continue
            made = steps - sent.step_mark
            debt_s = backlog_s + now - sent.first_token_at - made * slo_s
            if debt_s + stall_s > 0:
                caught_up_at = made + (debt_s + stall_s) / spare_after_s
                was_at = made + debt_s / spare_before_s if debt_s > 0 else made
                stream_misses += sent.weight * chance_to_end(made, was_at, caught_up_at)
        return misses + stream_misses * (streams + replica.unseen_requests) / checked


def _chance_too_slow(tpot_s: float, limit_s: float) -> float:
    if tpot_s <= limit_s:
        return _chance_over(tpot_s, limit_s)
    return min(0.5 + 0.5 * (tpot_s / limit_s - 1) / (_TPOT_SURE_MISS - 1), 1.0)


def _chance_over(predicted_s: float, limit_s: float) -> float:
    if predicted_s <= limit_s * (1.0 - _UNCERTAINTY):
        return 0.0
    if predicted_s >= limit_s * (1.0 + _UNCERTAINTY):
        return 1.0
    return 0.5 + (predicted_s / limit_s - 1) / (2 * _UNCERTAINTY)
