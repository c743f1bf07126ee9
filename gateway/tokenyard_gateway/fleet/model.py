"""One served name at run time: its pods, its router, and the requests that wait for a pod."""

import asyncio
import time
from collections import deque
from dataclasses import replace
from functools import partial

from tokenyard_core.engines import dialect
from tokenyard_core.latency.fit import GENERIC_PRIOR
from tokenyard_core.wire.demand import Backlog, Meter
from tokenyard_core.wire.overview import ScalingDecision
from tokenyard_gateway.discovery.source import Backend, ServedModel
from tokenyard_gateway.fleet.admission import Admission
from tokenyard_gateway.fleet.ejection import Ejector
from tokenyard_gateway.fleet.leases.sidecar import Sidecar
from tokenyard_gateway.fleet.lora_usage import AdapterMeter
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.fleet.wake_calls import WakeCalls
from tokenyard_gateway.routing.policies import DEFAULT_POLICY
from tokenyard_gateway.routing.policies.base import USUAL_TTFT_S
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.routing.types import ReplicaInfo
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.telemetry.metrics import ModelMetrics
from tokenyard_gateway.transport.client.pool import ConnectionPool

_DECISIONS_KEPT = 8


class LiveModel:
    """One model, or its prefill role. The catalogue keeps it for as long as the name is served.

    Each engine server is seen three ways, under one name: discovery gives its address (`Backend`),
    the fleet keeps its connections and health (`Pod`), and the router models its load (`Replica`).
    """

    def __init__(
        self,
        spec: ServedModel,
        settings: Settings,
        metrics: ModelMetrics,
        calls: WakeCalls,
    ) -> None:
        self.name = spec.name
        self.created = int(time.time())
        self.metrics = metrics
        self.router = Router(explains=True)
        self.pods: dict[str, Pod] = {}
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self.meter = Meter(self._loop.time())
        self.adapter_meter = AdapterMeter()
        self.backlogs: dict[str, Backlog] = {}
        """By batch. Whoever runs a batch at this gateway keeps its entry, and removes it."""
        self.prefill: LiveModel | None = None
        self.decisions: deque[ScalingDecision] = deque(maxlen=_DECISIONS_KEPT)
        self.ejector = Ejector(self.name, self.pods, self.router, metrics)
        self.admission = Admission(
            self.name,
            self.pods,
            self.router,
            self.ejector,
            self.meter,
            calls,
            settings.wake_timeout_s,
            settings.flex_wait_s,
        )
        self._describing = False
        self.update(spec)

    def update(self, spec: ServedModel) -> None:
        settings = self._settings
        self.spec = spec
        self.dialect = dialect(spec.engine)
        self.slo_ttft_s = ttft_s = spec.slo_ttft_s or settings.slo_ttft_s
        self.slo_tpot_s = tpot_s = spec.slo_tpot_s or settings.slo_tpot_s
        if (decision := spec.standing.decision) and decision not in self.decisions:
            if self.decisions and self.decisions[-1].reason == decision.reason == "Steady":
                self.decisions.pop()
            self.decisions.append(decision)
        self.policy = policy = spec.policy or settings.policy or DEFAULT_POLICY
        self.router.configure(policy, ttft_s, tpot_s, spec.slo_attainment)
        self.follows_sessions = policy == "session"
        self.admission.brief_wait_s = (ttft_s or USUAL_TTFT_S) / 2
        self.router.set_shares(spec.shares)
        self.metrics.set_targets(ttft_s, tpot_s, spec.slo_attainment)
        before = dict(self.pods)
        self.pods.clear()
        for backend in spec.backends:
            pod = before.get(backend.name)
            if pod is None or not pod.backend.is_same_server(backend):
                pod = self._new_pod(backend)
            pod.backend = backend
            self.pods[backend.name] = pod
        self._describe_backends()
        self.ejector.pods_changed()
        self.admission.set_asleep(spec.may_sleep and not self.pods)

    @property
    def longest_context_tokens(self) -> int:
        """Of the replicas that run or would be started. 0 if nobody has said."""
        promised, running = self.spec.longest_context_tokens, 0
        for pod in self.pods.values():
            running = max(running, pod.context_tokens or 0)
            if pod.backend.hosted:
                continue  # It has only a part of its offering's memory.
            offering = self.spec.offerings.get(pod.backend.offering or "")
            if pod.context_tokens and offering and (offering.context_tokens or 0) >= promised:
                promised = 0  # The longest offering runs, and its engine knows better.
        return max(promised, running)

    @property
    def cost_per_hour(self) -> float | None:
        """Of all the GPUs that it holds, busy or idle. None if any has no price."""
        prices = [*(pod.cost_per_hour for pod in self.pods.values()), *self.spec.unready_prices]
        return None if None in prices else sum(filter(None, prices))

    @property
    def is_priced(self) -> bool:
        """Whether a request's cost will be known, wherever it runs."""
        if self.prefill and not self.prefill.is_priced:
            return False
        if not (self.pods or self.spec.unready_prices):
            return self.spec.are_pools_priced
        return self.cost_per_hour is not None

    @property
    def known_cost_per_hour(self) -> float:
        """Of its prefill pods too. GPUs that have no price are left out."""
        prices = [*(pod.cost_per_hour for pod in self.pods.values()), *self.spec.unready_prices]
        return sum(filter(None, prices)) + (self.prefill.known_cost_per_hour if self.prefill else 0)

    def cost_of(self, prompt_tokens: float, output_tokens: float) -> float:
        """Roughly what an uncached request adds to a busy replica's work, at that one's price."""
        step, price = GENERIC_PRIOR, None
        if pod := next(iter(self.pods.values()), None):
            step = self.router.replicas.by_name[pod.name].speed.model
            price = pod.backend.price_per_hour
        elif offering := next(iter(self.spec.offerings.values()), None):
            step, price = offering.step or step, offering.price_per_hour
        seconds = step.prefill_s(prompt_tokens, 0.0) + output_tokens * step.decode_s(prompt_tokens)
        return (price or 0.0) * seconds / 3600

    def _new_pod(self, backend: Backend) -> Pod:
        timeout_s = self._settings.connect_timeout_s
        pod = Pod(backend, timeout_s)
        if backend.sidecar_url:
            pool = ConnectionPool(backend.sidecar_url, backend.api_key, timeout_s)
            pod.sidecar = Sidecar(pool, partial(self.router.replicas.report_adapters, backend.name))
        return pod

    def backends_changed(self) -> None:
        """Tell the router of a new context length. Many calls make one update."""
        if not self._describing:
            self._describing = True
            self._loop.call_soon(self._describe_backends)

    def _describe_backends(self) -> None:
        self._describing = False
        self.router.set_replicas([self.describe(pod) for pod in self.pods.values()])
        self.admission.set_longest_context(self.longest_context_tokens)

    def describe(self, pod: Pod) -> ReplicaInfo:
        backend = pod.backend
        info = ReplicaInfo(
            backend.name,
            backend.offering,
            context_tokens=pod.context_tokens,
            adapters_per_batch=self.spec.adapters_per_batch if backend.sidecar_url else 0,
        )
        offering = self.spec.offerings.get(backend.offering or "")
        if backend.hosted:
            prior = offering.step if offering else None
            return replace(info, prior=prior, is_shared=True)
        # An estimate by which a running replica could not run says nothing of it.
        if not (offering and offering.gpu and offering.kv_tokens):
            return info
        return replace(
            info,
            accelerator=offering.gpu.name,
            context_tokens=pod.context_tokens or offering.context_tokens,
            prior=offering.step,
            kv_capacity_tokens=offering.kv_tokens,
        )
