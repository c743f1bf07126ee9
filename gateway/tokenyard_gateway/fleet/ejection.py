"""Takes a model's failing or slow pods out of routing, and puts them back.

`health` judges one pod. The rules here look at all of them, so that a model always keeps some.
"""

import asyncio
import logging
from collections.abc import Collection, Mapping

from tokenyard_gateway.fleet.health import Fault
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.routing.router import Router
from tokenyard_gateway.telemetry.metrics import ModelMetrics

_log = logging.getLogger(__name__)
_COMPARE_SPEEDS_EVERY_S = 3.0


class Ejector:
    """Decides which pods the router may use. A `LiveModel` owns one for its whole life."""

    def __init__(
        self, model: str, pods: Mapping[str, Pod], router: Router, metrics: ModelMetrics
    ) -> None:
        self._model = model
        self._pods = pods
        self._router = router
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()
        self._compare_speeds_at = 0.0

    def pods_changed(self) -> None:
        for name, pod in self._pods.items():
            self._router.replicas.set_available(name, pod.health.ejected_for is None)
        if not self._pods_in_service():
            for pod in self._pods.values():
                self.readmit(pod)

    def readmit_possibly_recovered(self, exclude: Collection[str]) -> None:
        """A pod that was down may be back before its probe has found that out."""
        for name, pod in self._pods.items():
            was_down = pod.health.ejected_for in (Fault.UNREACHABLE, Fault.LOST, Fault.SLOW)
            if was_down and name not in exclude:
                self.readmit(pod)

    def pod_failed(self, pod: Pod, fault: Fault, detail: str, *, probed: bool = False) -> None:
        now = self._loop.time()
        if not pod.health.failed(fault, now) or not self.in_service(pod):
            return
        if self._pods_in_service() == 1:
            for other in self._pods.values():
                if other.health.ejected_for is Fault.SLOW:
                    self.readmit(other)
        # Errors may be the requests' own, so without a failed probe they take out half at most.
        must_stay = 1 if probed or fault is not Fault.ERROR else len(self._pods) / 2
        if self._pods_in_service() - 1 >= must_stay:
            self._eject(pod, fault, detail)
        elif fault is Fault.UNAUTHORIZED and pod.health.strikes == 1:
            _log.warning("%s is the last pod of %s, but %s", pod.name, self._model, detail)

    def compare_speeds(self, now: float) -> None:
        """Eject pods that have silently slowed down, but never so many that under half are left."""
        if now >= self._compare_speeds_at:
            self._compare_speeds_at = now + _COMPARE_SPEEDS_EVERY_S
            for name in self._router.replicas.slow_replicas(now):
                if self._pods_in_service() - 1 >= len(self._pods) / 2:
                    self._eject(self._pods[name], Fault.SLOW, "it is far slower than its peers")

    def _eject(self, pod: Pod, fault: Fault, detail: str) -> None:
        # After the colon come the engine's own words, which may quote a prompt.
        _log.warning("Ejected %s of %s: %s", pod.name, self._model, detail.partition(":")[0])
        pod.health.eject(fault, self._loop.time())
        self._router.replicas.set_available(pod.name, False)
        self._metrics.ejections += 1

    def readmit(self, pod: Pod) -> None:
        if pod.health.ejected_for is not None and self._pods.get(pod.name) is pod:
            _log.info("Readmitted %s of %s", pod.name, self._model)
            pod.health.readmit(self._loop.time())
            self._router.replicas.set_available(pod.name, True)

    def withdraw_strike(self, name: str) -> None:
        if (pod := self._pods.get(name)) and pod.health.withdraw_strike():
            self.readmit(pod)

    def in_service(self, pod: Pod) -> bool:
        return pod.health.ejected_for is None and self._pods.get(pod.name) is pod

    def _pods_in_service(self) -> int:
        return sum(pod.health.ejected_for is None for pod in self._pods.values())
