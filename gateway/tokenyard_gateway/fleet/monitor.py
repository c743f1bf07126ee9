"""Watching one pod: its context length, its metrics, and whether it still does any work."""

import asyncio
import logging
import random
from collections.abc import Callable
from math import inf

import msgspec

from tokenyard_core.engines import EngineStats
from tokenyard_gateway.fleet.health import KEY_REFUSED, Fault
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.pacing import Turnstile
from tokenyard_gateway.protocol.streams import token_routes
from tokenyard_gateway.transport.client.connection import ConnectionLostError
from tokenyard_gateway.transport.client.pool import UnreachableError

_log = logging.getLogger(__name__)
_FETCH_TIMEOUT_S = 2.0
_PROBE_TIMEOUT_S = 5.0
_READS_PER_PROBE = 5
_SILENCE_S = 5.0
_LARGEST_CHUNK_TOKENS = 8192
_CONTEXT_REFRESH_S = 30.0
_RESTART_AFTER_S = 30.0
"""A host is asked to restart an engine that has hung for this long."""


class PodMonitor:
    """The polling of one pod. The catalogue runs it until the pod leaves."""

    def __init__(self, model: LiveModel, pod: Pod, interval_s: Callable[[], float]) -> None:
        self._model, self._pod, self._interval_s = model, pod, interval_s
        self._loop = asyncio.get_running_loop()
        self._last_read: EngineStats | None = None
        self._read_at = 0.0
        self._context_due_at = 0.0
        self._is_frozen = False

    async def run(self, polls: Turnstile) -> None:
        try:
            while True:
                await polls.wait()
                try:
                    await self._look()
                except Exception:
                    _log.exception("Could not watch %s", self._pod.name)
                await asyncio.sleep(self._interval_s() * random.uniform(0.8, 1.2))
        finally:
            self._pod.pool.close()

    async def _look(self) -> None:
        pod = self._pod
        if pod.engine and not (pod.engine.is_awake or pod.in_flight):
            # It is meant to be silent, and a probe would be refused.
            pod.health.worked(self._loop.time())
            self._model.ejector.readmit(pod)
            await self._read_metrics()
            return
        if self._loop.time() >= self._context_due_at:
            await self._read_context_length()
        await self._read_metrics()
        now, silence_s = self._loop.time(), _SILENCE_S
        if pod.health.is_silent(now, pod.in_flight, silence_s):
            silence_s = max(silence_s, self._patience_s() - _PROBE_TIMEOUT_S)
        if pod.health.wants_probe(now, pod.in_flight, silence_s):
            await self._probe()
        if pod.engine:
            pod.engine.is_hung = pod.health.is_hung and pod.health.quiet_s(now) > _RESTART_AFTER_S

    def _patience_s(self) -> float:
        pod = self._pod
        # To a gateway that cannot see its steps, a whole prefill is one.
        chunk_tokens = _LARGEST_CHUNK_TOKENS if self._shows_steps() else inf
        expected_s = self._model.router.replicas.longest_chunk_s(pod.name, chunk_tokens)
        return pod.health.patience_s(self._loop.time(), expected_s)

    def _shows_steps(self) -> bool:
        return self._last_read is not None and self._last_read.shows_steps

    def _is_overdue(self) -> bool:
        return self._pod.health.quiet_s(self._loop.time()) >= self._patience_s()

    async def _get(self, path: str) -> bytes | None:
        pod, started_at, self._is_frozen = self._pod, self._loop.time(), False
        try:
            status, body = await pod.pool.fetch(path.encode(), None, _FETCH_TIMEOUT_S)
        except (UnreachableError, ConnectionLostError, TimeoutError) as error:
            self._is_frozen = isinstance(error, TimeoutError) and pod.health.heard_at < started_at
            pod.health.missed_polls += pod.health.heard_at < started_at
            # With its web server silent too, there is no need to wait for a probe to say so.
            if self._is_frozen and pod.health.owes_work(pod.in_flight) and self._is_overdue():
                self._model.ejector.pod_failed(pod, Fault.TIMEOUT, "it answers nothing")
            # It may come back as another process, with other flags.
            self._context_due_at = 0.0
            return None
        pod.health.missed_polls = 0
        return body if status == 200 else None

    async def _read_context_length(self) -> None:
        self._context_due_at = self._loop.time() + _CONTEXT_REFRESH_S
        length = context_length(await self._get("/v1/models") or b"", self._model.name)
        if length is not None and length != self._pod.context_tokens:
            self._pod.context_tokens = length
            self._model.backends_changed()
        if length is not None and self._model.dialect.resumes_streams:
            await self._look_for_token_routes()

    async def _look_for_token_routes(self) -> None:
        pod, (path, body) = self._pod, token_routes.trial_request(self._model.name)
        try:
            status, reply = await pod.pool.fetch(path, body, _FETCH_TIMEOUT_S)
        except (UnreachableError, ConnectionLostError, TimeoutError):
            self._context_due_at = self._loop.time() + _SILENCE_S
            return
        if status < 500:
            pod.token_routes = token_routes.routes_shown_by(reply)

    async def _read_metrics(self) -> None:
        dialect = self._model.dialect
        page = await self._get(dialect.metrics_path)
        text = page.decode(errors="replace") if page else ""
        before = self._pod.stats
        stats = self._pod.stats = dialect.read_stats(text) if page else EngineStats()
        self._count_savings(before, stats)
        now = self._loop.time()
        if metric := self._model.spec.scaling_metric:
            self._pod.gauge.note(metric, dialect.read_metric(text, metric), now)
        self._model.router.observe(self._pod.name, stats, now)
        self._model.ejector.compare_speeds(now)
        if page:
            self._note_progress(stats, now)
            if not dialect.metric_names.counts_finished_only:
                self._pod.output_meter = self._pod.output_meter.after(stats, now)

    def _note_progress(self, stats: EngineStats, now: float) -> None:
        pod, before = self._pod, self._last_read
        if before and stats.progress == before.progress:
            pod.health.stood_still(now, pod.in_flight)
        else:
            made_tokens = (
                before is None
                or stats.generated_tokens_total != before.generated_tokens_total
                or pod.health.heard_at > self._read_at
            )
            if before:
                pod.busy_at = now
            was_hung = pod.health.is_hung and pod.health.ejected_for is Fault.TIMEOUT
            pod.health.stepped(now, made_tokens=made_tokens)
            # Its probes may wait behind a long prefill, and the operator would soon delete it.
            if was_hung and before:
                self._model.ejector.readmit(pod)
        self._last_read, self._read_at = stats, now

    def _count_savings(self, before: EngineStats, after: EngineStats) -> None:
        if before.hit_tokens and after.hit_tokens:
            saved_s, token_s = (
                self._pod.saved_s,
                self._model.router.replicas.prefill_token_s(self._pod.name),
            )
            for tier, tokens in after.hit_tokens.items():
                added_s = max(tokens - before.hit_tokens[tier], 0) * token_s
                saved_s[tier] = saved_s.get(tier, 0.0) + added_s

    async def _probe(self) -> None:
        model, pod = self._model, self._pod
        started_at = self._loop.time()
        path, body = model.dialect.health_path.encode(), None
        if pod.health.ejected_for is Fault.UNAUTHORIZED:
            path = b"/v1/models"  # The health route asks for no key.
        if pod.probe is not None:
            path, body = (
                pod.probe.path,
                msgspec.json.encode({"model": model.name, **pod.probe.fields}),
            )
        try:
            status, _ = await self._fetch_while_watching(path, body)
        except TimeoutError:
            if pod.health.heard_at < started_at and self._is_overdue():
                model.ejector.pod_failed(pod, Fault.TIMEOUT, "it has stopped making tokens")
                self._move_requests()
        except (UnreachableError, ConnectionLostError) as error:
            model.ejector.pod_failed(pod, Fault.UNREACHABLE, str(error))
        else:
            if pod.engine and not pod.engine.is_awake and status == 503:
                pod.health.worked(self._loop.time())
            elif status == 401:
                model.ejector.pod_failed(pod, Fault.UNAUTHORIZED, KEY_REFUSED)
            elif status >= 500 and status != 501:
                model.ejector.pod_failed(
                    pod, Fault.ERROR, f"a probe got status {status}", probed=True
                )
            else:
                pod.health.worked(self._loop.time())
                model.ejector.readmit(pod)

    async def _fetch_while_watching(self, path: bytes, body: bytes | None) -> tuple[int, bytes]:
        """A probe waits its turn behind a long prefill, which only the metrics show."""
        fetch = asyncio.create_task(self._pod.pool.fetch(path, body, _PROBE_TIMEOUT_S))
        try:
            while True:
                await asyncio.wait([fetch], timeout=_PROBE_TIMEOUT_S / _READS_PER_PROBE)
                if fetch.done():
                    return fetch.result()
                if not self._is_frozen:
                    await self._read_metrics()
        finally:
            fetch.cancel()

    def _move_requests(self) -> None:
        pod, now = self._pod, self._loop.time()
        if self._model.ejector.in_service(pod):
            return
        if self._is_frozen:
            pod.pool.abandon("the pod has frozen")
        # An engine that shows no steps may only be busy with an answer that is not streamed.
        elif self._shows_steps() and pod.health.is_silent(now, pod.in_flight, _SILENCE_S):
            pod.pool.abandon("the pod has hung", sparing=pod.last_chances)


def context_length(models_page: bytes, name: str) -> int | None:
    """From a `/v1/models` reply. An adapter has the length of the model that it adapts."""
    try:
        cards = {card["id"]: card for card in msgspec.json.decode(models_page)["data"]}
        card = cards[name]
        card = cards.get(card.get("parent"), card)
        length = card.get("max_model_len") or card["meta"]["n_ctx"]
    except (ValueError, LookupError, TypeError):
        return None
    return length if type(length) is int and length > 0 else None
