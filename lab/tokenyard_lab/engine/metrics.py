"""The simulated engine's Prometheus page, under vLLM's names."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from tokenyard_lab.engine.realtime import Watch
from tokenyard_lab.engine.scheduler import JobEvent, Scheduler

_LATENCY_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class EngineMetrics(Collector):
    """The server's histograms, for as long as it runs. Gauges are read from its scheduler."""

    def __init__(self, scheduler: Scheduler[Watch], model: str, speed: float) -> None:
        self._scheduler = scheduler
        self._speed = speed
        self._labels = {"engine": "0", "model_name": model}
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._ttft = self._histogram("time_to_first_token_seconds", "Time to first token.")
        self._tpot = self._histogram(
            "request_time_per_output_token_seconds", "Mean time between a request's tokens."
        )
        self._latency = self._histogram("e2e_request_latency_seconds", "Time to last token.")
        self._finished = Counter(
            "vllm:request_success",
            "Requests that have ended.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def observe(self, event: JobEvent[Watch]) -> None:
        watch = event.job.owner
        elapsed_s = (event.at_s - watch.submitted_s) / self._speed
        if event.kind == "first-token":
            self._ttft.observe(elapsed_s)
            return
        self._latency.observe(elapsed_s)
        if gaps := event.job.output_tokens - 1:
            self._tpot.observe((event.at_s - watch.first_token_s) / gaps / self._speed)

    def count_finish(self, reason: str) -> None:
        self._finished.labels(**self._labels, finished_reason=reason).inc()

    def collect(self) -> Iterator[Metric]:
        engine, totals = self._scheduler, self._scheduler.totals
        # As in vLLM, this is all that moves while a long prompt is computed.
        kv_usage = engine.kv_usage
        for kind, name, value, meaning in [
            (GaugeMetricFamily, "num_requests_running", engine.running, "Requests in the batch."),
            (GaugeMetricFamily, "num_requests_waiting", engine.waiting, "Requests in the queue."),
            (GaugeMetricFamily, "kv_cache_usage_perc", max(kv_usage, 0), "KV in use, 0 to 1."),
            (CounterMetricFamily, "prompt_tokens", totals.prompt_tokens, "Prompt tokens."),
            (CounterMetricFamily, "prompt_tokens_cached", totals.cached_tokens, "Not computed."),
            (CounterMetricFamily, "prefix_cache_queries", totals.prompt_tokens, "Tokens sought."),
            (CounterMetricFamily, "prefix_cache_hits", totals.cached_tokens, "Tokens found."),
            (CounterMetricFamily, "generation_tokens", totals.generated_tokens, "Output tokens."),
            (CounterMetricFamily, "num_preemptions", totals.preemptions, "Preemptions."),
        ]:
            metric = kind(f"vllm:{name}", meaning, labels=list(self._labels))
            metric.add_metric(list(self._labels.values()), value)
            yield metric
        yield self._steps()
        yield self._cache_config()

    def _steps(self) -> Metric:
        totals = self._scheduler.totals
        tokens = totals.prompt_tokens - totals.cached_tokens + totals.generated_tokens
        steps = HistogramMetricFamily(
            "vllm:iteration_tokens_total", "Tokens in a step.", labels=list(self._labels)
        )
        counted = totals.steps - totals.tokenless_steps
        steps.add_metric(list(self._labels.values()), [("+Inf", counted)], tokens)
        return steps

    def _cache_config(self) -> Metric:
        cache = self._scheduler.cache
        settings = {
            "block_size": cache.block_tokens,
            "enable_prefix_caching": True,
            "engine": 0,
            "kv_cache_size_tokens": cache.capacity_tokens,
            "num_gpu_blocks": cache.capacity_tokens // cache.block_tokens,
        }
        info = GaugeMetricFamily("vllm:cache_config_info", "The KV cache.", labels=list(settings))
        info.add_metric([str(value) for value in settings.values()], 1)
        return info

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"vllm:{name}",
            meaning,
            list(self._labels),
            registry=self._registry,
            buckets=_LATENCY_BUCKETS_S,
        ).labels(**self._labels)
