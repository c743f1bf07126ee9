"""One model's router. It does no I/O and reads no clock, so a gateway and a simulator share it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from random import Random

from tokenyard_core.engines import EngineStats
from tokenyard_gateway.routing.explain import Explainer
from tokenyard_gateway.routing.learning.calibration import Calibration
from tokenyard_gateway.routing.peers.updates import Peers, Updates
from tokenyard_gateway.routing.planned_shares import PlannedShares
from tokenyard_gateway.routing.policies import DEFAULT_POLICY, POLICIES
from tokenyard_gateway.routing.policies.base import MatchedRequest, Policy, RoutingContext
from tokenyard_gateway.routing.policies.load_costs import as_sent
from tokenyard_gateway.routing.queues.background import BackgroundQueue
from tokenyard_gateway.routing.queues.lines import Outcomes, Waiting
from tokenyard_gateway.routing.queues.queue import Queue
from tokenyard_gateway.routing.queues.tenant_accounts import TenantAccounts
from tokenyard_gateway.routing.replicas import Replicas
from tokenyard_gateway.routing.state.block_hashes import whole_blocks
from tokenyard_gateway.routing.state.overload import Overload
from tokenyard_gateway.routing.state.replica import InFlightRequest, Replica
from tokenyard_gateway.routing.state.returns import first_token_of
from tokenyard_gateway.routing.state.sessions import Sessions
from tokenyard_gateway.routing.state.traffic_stats import TrafficStats
from tokenyard_gateway.routing.types import (
    NO_BACKEND,
    NO_SHARE,
    Refusal,
    ReplicaInfo,
    ReplicaSnapshot,
    RoutingRequest,
    Usage,
)

_CERTAINLY_LATE = 1.15
"""A request predicted this far past its TTFT target is no longer protected."""
_WAKE_BATCH = 32


class Router:
    """Takes each of one model's requests through filters, queue and policy, to a replica.

    A `LiveModel` or a simulated gateway owns one for its whole life.
    """

    def __init__(
        self,
        policy: str | type[Policy] = DEFAULT_POLICY,
        slo_ttft_s: float | None = None,
        slo_tpot_s: float | None = None,
        seed: int | None = None,
        explains: bool = False,
    ) -> None:
        self._workload = TrafficStats()
        self._context = RoutingContext(Random(seed), self._workload)
        self._explainer = Explainer(self._context) if explains else None
        self._calibration = Calibration(self._workload)
        self.replicas = Replicas(self._context, self._calibration)
        self._sessions = Sessions(self.replicas.index)
        self._shares: PlannedShares | None = None
        overload = Overload()
        self._peers = Peers(self.replicas.by_name, self._calibration, overload, self._sessions)
        self._accounts = TenantAccounts(self._workload, overload)
        self._queue = Queue(
            self._context, self._accounts, overload, self._calibration, self._rematch
        )
        self._background_accounts = TenantAccounts(self._workload, overload, is_background=True)
        self._background = BackgroundQueue(self._context, self._background_accounts, self._rematch)
        self._peers.on_placed = self._background.room.placed
        self._decided: dict[Waiting, InFlightRequest | Refusal] = {}
        self.configure(policy, slo_ttft_s, slo_tpot_s)

    def configure(
        self,
        policy: str | type[Policy],
        slo_ttft_s: float | None,
        slo_tpot_s: float | None,
        attainment: float = 0.9,
    ) -> None:
        """Change the policy or the targets. Requests, and all that was learned, are kept."""
        if isinstance(policy, str):
            if policy not in POLICIES:
                raise ValueError(f"unknown policy {policy!r}: use one of {', '.join(POLICIES)}")
            policy = POLICIES[policy]
        self._context.set_targets(slo_ttft_s, slo_tpot_s)
        self._context.sizes.budget = 1.0 - attainment
        if type(self._queue.policy) is not policy:
            self._queue.policy = policy(self._context)

    @property
    def waiting(self) -> int:
        """The online requests that wait for room, and not for a replica."""
        queue = self._queue
        decided = sum(not waiting.share.tier for waiting in self._decided)
        return len(queue) + decided - queue.held - len(queue.too_long)

    @property
    def held(self) -> int:
        """The requests that wait for the model to wake."""
        return self._queue.held

    @property
    def background(self) -> tuple[int, int]:
        """This gateway's flex and batch requests: those that wait, and those that run."""
        return len(self._background), len(self._background.running)

    def set_flex_wait(self, wait_s: float) -> None:
        self._background.flex_wait_s = wait_s

    @property
    def awaited_contexts(self) -> list[int]:
        """What each request needs that waits for a replica with a longer context."""
        return self._queue.too_long.contexts

    def set_longest_context(self, tokens: int, timeout_s: float) -> None:
        """Hold a request that no replica holds for up to this long, if it needs no more."""
        self._queue.too_long.longest_tokens = tokens
        self._queue.too_long.timeout_s = timeout_s

    def set_asleep(self, wake_timeout_s: float | None, now: float) -> None:
        """Hold each request for up to this long, since a replica will come. None ends that."""
        self._queue.set_asleep(wake_timeout_s, now)

    def set_shares(self, shares: Mapping[str, Sequence[float]]) -> None:
        """Follow the autoscaler's plan, if any: each offering's share of each prompt class."""
        if shares != (self._shares.by_offering if self._shares else {}):
            self._shares = PlannedShares(shares, self._context) if shares else None

    def set_replicas(self, replicas: Sequence[ReplicaInfo]) -> None:
        self.replicas.update(replicas)

    def observe(self, name: str, stats: EngineStats, now: float) -> None:
        """Correct a replica's load from its metrics. Call it about once a second."""
        self._peers.forget_silent(now)
        self.replicas.observe(name, stats, now)

    def snapshot(self) -> list[ReplicaSnapshot]:
        return self.replicas.snapshot()

    def woke(self, sent: InFlightRequest, now: float) -> None:
        """A request has waited for its replica to wake, and is sent only now.

        It is placed afresh, so that the wait is neither learned as slowness nor charged as work.
        """
        replica = sent.replica
        sent.late = sent.late or now - sent.placed_at > self._context.slo_ttft_s
        replica.remove(sent, now)
        sent.lead_s, sent.work_ahead, sent.odometer = 0.0, None, None
        self._calibration.watch(sent, now)
        replica.place(sent, now)
        replica.remember(sent.request.blocks)

    def route(
        self,
        request: RoutingRequest,
        now: float,
        *,
        exclude: Collection[str] = (),
        only: str | None = None,
        may_wait: bool = True,
    ) -> InFlightRequest | Waiting | Refusal:
        """Choose a replica, and count the request as its load from this moment."""
        if request.tier:
            return self._route_background(request, now, exclude, only, may_wait)
        matched = self.replicas.match(request, now)
        matched.is_follow_up = self._sessions.is_follow_up(
            request.blocks, request.text_bytes, request.earlier_answers
        )
        matched.weight = self._context.sizes.weight(matched.prompt_tokens)
        if matched.matches:
            matched.popularity = self._workload.count_use(
                request.blocks[whole_blocks(matched.matches[0][0]) - 1]
            )
        may_wait = may_wait and not exclude and only is None
        policy = self._queue.policy
        if only is not None:
            pinned = self.replicas.by_name.get(only)
            replicas = [pinned] if pinned and pinned.available and only not in exclude else []
        else:
            replicas = self.replicas.candidates.of(matched, exclude, policy.weighs_loads)
            if self._shares and request.generates:
                replicas = self._shares.narrow(matched, replicas, now)
        expects_replica = self._queue.wake_timeout_s is not None or request.least_context_tokens
        if not (replicas or (may_wait and expects_replica)):
            return NO_BACKEND
        if self.replicas.candidates.fits_none(matched):
            # The engine will refuse it at once, so it is no load, and will not be cached.
            matched = MatchedRequest(replace(request, blocks=(), generates=False), now, 1.0, [])
            may_wait = False
        if replicas and replicas[0].wake_s and all(each.wake_s for each in replicas):
            # The host must hear of the first deadlines. A crowd waits here, in its tenants' order.
            may_wait = may_wait and all(map(self._has_full_batch, replicas))
        if request.share:
            self._accounts.offered(request.share, matched.prompt_tokens, now)
        if self._explainer:
            self._explainer.watch(matched, now)
        if not may_wait:
            return self._place(matched, policy.choose(matched, replicas, now), now)
        defer = self._peers.turns.in_force(self._context.slo_ttft_s, now)
        outcome = self._queue.admit(matched, replicas, now, defer)
        return self._place(matched, outcome, now) if isinstance(outcome, Replica) else outcome

    def first_token(self, sent: InFlightRequest, now: float) -> None:
        if sent in sent.replica.prefilling or sent in sent.replica.background.prefilling:
            sent.replica.first_token(sent, now)
            self._calibration.first_token(sent)
            if outbox := self._peers.outbox:
                outbox.first_token(sent)

    def finish(self, sent: InFlightRequest, now: float, usage: Usage | None, ok: bool) -> None:
        """End a request, once. Only one that is `ok` and has usage is learned from."""
        sent.replica.remove(sent, now)
        if sent.request.tier:
            del self._background.running[sent]
            self._background_accounts.finished(sent, usage, now)
        else:
            sent.replica.own_requests -= 1
            self._accounts.finished(sent, usage, now)
        if outbox := self._peers.outbox:
            outbox.finished(sent)
        if ok and usage:
            self._calibration.finished(sent, usage, now)

    def release(self, now: float) -> list[tuple[Waiting, InFlightRequest | Refusal]]:
        """The waiting requests that are now placed or refused.

        While any wait, call this after each first token and finish, and every 20 ms.
        """
        if not self._peers.turns.in_force(self._context.slo_ttft_s, now):
            self._decide_waiting(now)
        decided = list(self._decided.items())
        self._decided.clear()
        return decided

    def evictions(self, now: float) -> list[InFlightRequest]:
        """Background requests to stop, `finish` and route again. While any run, ask every 20 ms."""
        return list(self._background.evictions(now))

    def cancel(self, waiting: Waiting) -> None:
        (self._background if waiting.share.tier else self._queue).cancel(waiting)
        if isinstance(sent := self._decided.pop(waiting, None), InFlightRequest):
            self.finish(sent, sent.replica.updated_at, None, ok=False)

    def drain_updates(self, now: float) -> Updates | None:
        """What other gateways should hear. Call it about every 50 ms, and send that at once."""
        self._peers.open_outbox()
        self._decide_waiting(now)
        held_up = self._queue.held_up or self._background.held_up
        return self._peers.drain(held_up, self._queue.gates.closures(now), now)

    def apply_updates(self, gateway_id: str, updates: Updates, now: float) -> None:
        """Take in another gateway's batch. Its id must change when it restarts."""
        self._peers.apply(gateway_id, updates, now)
        self._accounts.hear(updates, now)
        self._queue.gates.hear(updates.closures, now)
        self._background_accounts.hear(updates, now)

    def _route_background(
        self,
        request: RoutingRequest,
        now: float,
        exclude: Collection[str],
        only: str | None,
        may_wait: bool,
    ) -> InFlightRequest | Waiting | Refusal:
        share = (request.share or NO_SHARE)._replace(tier=request.tier)
        hosts = request.hosts if only is None else frozenset([only])
        request = replace(request, share=share, hosts=hosts)
        matched = self.replicas.match(request, now)
        matched.prompt_tokens += request.made_tokens
        replicas = self.replicas.candidates.of(matched, exclude, weighs_loads=True)
        expects_replica = self._queue.wake_timeout_s is not None and only is None
        if self.replicas.candidates.fits_none(matched):
            matched = MatchedRequest(replace(request, blocks=(), generates=False), now, 1.0, [])
        elif may_wait and not exclude and (replicas or expects_replica):
            return self._background.admit(matched, now)
        if not replicas:
            return NO_BACKEND
        return self._place(matched, self._queue.policy.choose(matched, replicas, now), now)

    def _has_full_batch(self, replica: Replica) -> bool:
        """Of requests that wait for it to wake, and that nothing can overtake any more."""
        waiting = [it.prefill_s for it in (*replica.prefilling, *replica.decoding) if it.lead_s]
        return len(waiting) >= _WAKE_BATCH or sum(waiting) > self._context.deadline_s / 3

    def _place(self, matched: MatchedRequest, replica: Replica, now: float) -> InFlightRequest:
        sent = as_sent(matched, replica, self._context, now)
        if self._explainer and matched.predictions is not None:
            others = self.replicas.candidates.of(matched, (), self._queue.policy.weighs_loads)
            sent.estimates = self._explainer.estimates(matched, replica, others, now)
        self._calibration.watch(sent, now)
        replica.place(sent, now)
        self._background.room.placed(sent, matched.request.blocks, now)
        if matched.request.tier:
            self._background.running[sent] = None
            accounts = self._background_accounts
        else:
            self._count_online(matched, sent, now)
            accounts = self._accounts
        if share := matched.request.share:
            sent.charged_tokens = accounts.placed(share, sent.prompt_tokens, now)
        if sent.estimates:
            # The ledger's own figure leaves out any wait for a slot or for KV cache.
            sent.predicted_ttft_s = sent.estimates[0].ttft_s
        if outbox := self._peers.outbox:
            outbox.placed(sent)
        blocks = matched.request.blocks
        if blocks and (first := replica.remember(blocks)) is not None:
            sent.one_off_from = first_token_of(first, matched.request, sent.prompt_tokens)
        return sent

    def _count_online(self, matched: MatchedRequest, sent: InFlightRequest, now: float) -> None:
        sent.replica.own_requests += 1
        ttft_s = now - matched.arrived_at + sent.predicted_ttft_s
        sent.late = ttft_s > _CERTAINLY_LATE * self._context.slo_ttft_s
        sent.weight = matched.stream_weight
        self._context.sizes.count(sent.prompt_tokens, sent.late)
        if blocks := matched.request.blocks:
            self._sessions.note(blocks, matched.request.text_bytes, matched.request.earlier_answers)

    def _decide_waiting(self, now: float) -> None:
        if not self.replicas.candidates.available and self._queue.wake_timeout_s is None:
            everyone = self._queue.clear() + self._background.clear()
            self._decided.update(dict.fromkeys(everyone, NO_BACKEND))
        if self._queue:
            self._carry_out(self._queue.release(now), now)
        if self._background:
            is_wanted = len(self._queue) > len(self._queue.too_long)
            spare = () if is_wanted else self.replicas.candidates.available
            self._carry_out(self._background.release(spare, now), now)

    def _carry_out(self, outcomes: Outcomes, now: float) -> None:
        for waiting, outcome in outcomes:
            self._decided[waiting] = (
                self._place(waiting.matched, outcome, now)
                if isinstance(outcome, Replica)
                else outcome
            )

    def _rematch(self, matched: MatchedRequest, now: float) -> list[Replica]:
        """Caches and the fleet change while a request waits."""
        matched.matches = self.replicas.index.match(matched.request.blocks)
        replicas = self.replicas.candidates.of(matched, (), self._queue.policy.weighs_loads)
        if self._shares and matched.request.generates and not matched.request.tier:
            replicas = self._shares.narrow(matched, replicas, now)
        if matched.predictions:
            matched.predictions = {}
        return replicas
