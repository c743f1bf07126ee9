"""One model's replicas: which there are, and what engines, sidecars and hosts report of them."""

from collections.abc import Iterable, Sequence
from math import inf
from statistics import median

from tokenyard_core.engines import EngineStats
from tokenyard_gateway.routing.filters import Candidates, context_needed
from tokenyard_gateway.routing.learning.calibration import Calibration
from tokenyard_gateway.routing.learning.slow_replicas import slow_replicas
from tokenyard_gateway.routing.policies.base import MatchedRequest, RoutingContext
from tokenyard_gateway.routing.state.kv_tiers import Link, SharedTier
from tokenyard_gateway.routing.state.prefix_index import PrefixIndex
from tokenyard_gateway.routing.state.reconciler import Reconciler
from tokenyard_gateway.routing.state.replica import Replica
from tokenyard_gateway.routing.types import ReplicaInfo, ReplicaSnapshot, RoutingRequest


class Replicas:
    """Their load, speed and caches, and no choice among them. A `Router` owns one for its life."""

    def __init__(self, context: RoutingContext, calibration: Calibration) -> None:
        self.by_name: dict[str, Replica] = {}
        self.candidates = Candidates(())
        self.index = PrefixIndex()
        self._context = context
        self._workload = context.workload
        self._calibration = calibration
        self._reconcilers: dict[str, Reconciler] = {}
        self._shared: SharedTier | None = None

    def update(self, replicas: Sequence[ReplicaInfo]) -> None:
        """Keeps what is known of names that stay. Requests on the others still finish cleanly."""
        infos = {info.name: info for info in replicas}
        gone = [self.by_name.pop(name) for name in list(self.by_name) if name not in infos]
        for left in gone:
            del self._reconcilers[left.name]
        caches = self.index.resize(
            add=len(infos) - len(self.by_name), remove=[replica.cache for replica in gone]
        )
        for name, info in infos.items():
            replica = self.by_name.get(name)
            if replica is None:
                replica = Replica(info, caches.pop(), self._calibration.speed_for(info))
                self.by_name[name] = replica
                self._reconcilers[name] = Reconciler(replica)
            elif replica.info != info:
                replica.info, replica.speed = info, self._calibration.speed_for(info)
                if replica.kv_capacity_tokens == inf:
                    replica.kv_capacity_tokens = info.kv_capacity_tokens or inf
            self._size_cache(replica)
        self._calibration.track(self.by_name.values())
        self._context.replicas_by_slot = {r.cache.slot: r for r in self.by_name.values()}
        self.candidates = Candidates(self.by_name.values())

    def set_available(self, name: str, available: bool) -> None:
        replica = self.by_name.get(name)
        if replica is not None and replica.available != available:
            replica.available = available
            replica.speed.timings.clear()
            self.candidates = Candidates(self.by_name.values())

    def observe(self, name: str, stats: EngineStats, now: float) -> None:
        if replica := self.by_name.get(name):
            self._reconcilers[name].observe(stats, self._workload.mean_prompt_tokens, now)
            self._calibration.refresh(replica, now)
            if stats.tiers:
                self._shared = self._shared or SharedTier()
                replica.link = replica.link or Link(self._shared, stats.tiers, now)
                replica.link.observe(stats.tiers, now)
            self._size_cache(replica)

    def report_adapters(
        self, name: str, loaded: Iterable[str], load_s: float | None = None
    ) -> None:
        """Take a sidecar's word for what is loaded, and for how long a load has just taken."""
        if replica := self.by_name.get(name):
            replica.adapters.report(loaded, load_s)

    def report_wake(self, name: str, wake_s: float) -> None:
        """Take a host's word for how long a request would wait for a wake: 0 while it is awake."""
        if replica := self.by_name.get(name):
            if wake_s and not replica.wake_s:
                replica.cache.clear()
            replica.wake_s = wake_s

    def report_cache(
        self,
        name: str,
        *,
        stored: Sequence[int] = (),
        dropped: Iterable[int] = (),
        cleared: bool = False,
    ) -> None:
        """Take an engine's word for its cache, in hashes from `block_hashes`.

        Applied in the order cleared, dropped, stored. A stored block is no longer evicted by the
        model: it stays until it is dropped.
        """
        if replica := self.by_name.get(name):
            if cleared:
                replica.cache.clear()
            replica.cache.report(stored, dropped)

    def prefill_token_s(self, name: str) -> float:
        return replica.speed.model.prefill_token_s if (replica := self.by_name.get(name)) else 0.0

    def longest_chunk_s(self, name: str, chunk_tokens: float) -> float:
        return replica.longest_chunk_s(chunk_tokens) if (replica := self.by_name.get(name)) else 0

    def slow_replicas(self, now: float) -> list[str]:
        return [replica.name for replica in slow_replicas(self.candidates.available, now)]

    def uncached_tokens(self, request: RoutingRequest) -> float:
        """What the best placed replica would have to compute."""
        matched = self.match(request, 0.0)
        shared_tokens = matched.shared_tokens * self._shared.trust if self._shared else 0.0
        cached_tokens = max(matched.prompt_tokens * matched.longest_share(), shared_tokens)
        return matched.prompt_tokens - cached_tokens

    def context_needed(self, request: RoutingRequest, most_tokens: int) -> int | None:
        """For its prompt and answer, or None if that is surely more than `most_tokens`."""
        return context_needed(self.match(request, 0.0), most_tokens)

    def snapshot(self) -> list[ReplicaSnapshot]:
        return [
            ReplicaSnapshot(
                name=replica.name,
                available=replica.available,
                in_flight=replica.own_requests,
                background=len(replica.background.running),
                other_in_flight=replica.requests - replica.own_requests,
                indexed_blocks=len(replica.cache),
                model=replica.speed.fit.model,
                learned=replica.speed.fit.learned,
                ttft_error=median(errors) if (errors := replica.speed.ttft_errors) else None,
                tpot_error=median(errors) if (errors := replica.speed.tpot_errors) else None,
            )
            for replica in self.by_name.values()
        ]

    def match(self, request: RoutingRequest, now: float) -> MatchedRequest:
        workload = self._workload
        tokens = request.prompt_tokens or (
            workload.template_tokens + workload.tokens_per_byte * request.prompt_bytes + 1.0
        )
        if not request.generates:
            tokens = min(tokens, workload.mean_prompt_tokens)
        matched = MatchedRequest(
            request, now - request.waited_s, tokens, self.index.match(request.blocks)
        )
        if request.prefilled:
            matched.shared_tokens = tokens
        elif self._shared and (shared := self._shared.matched_bytes(request.blocks)):
            matched.shared_tokens = tokens * request.share_through(shared)
        return matched

    def _size_cache(self, replica: Replica) -> None:
        if replica.kv_capacity_tokens < inf:
            host_tokens = replica.link.stats.host_tokens if replica.link else 0
            tokens = max(replica.kv_capacity_tokens, host_tokens)
            replica.cache.capacity_bytes = size = int(tokens / self._workload.tokens_per_byte)
            if replica.link:
                replica.link.shared.returns.patience_bytes = size * len(self.by_name)
