"""Traffic to plan for: made from a rate and lengths, and summed up as a gateway would."""

import random
from collections.abc import Sequence
from math import log

from tokenyard_autoscaler.policies.capacity import Sizes
from tokenyard_autoscaler.policies.traffic import TrafficHistory
from tokenyard_core.wire.demand import Meter, ModelDemand, prompt_class
from tokenyard_lab.traces import Trace, TraceRequest

_BLOCK_TOKENS = 512
_SPREAD = 0.5
_LEAST_REQUESTS, _MOST_REQUESTS, _ENOUGH_S = 1500, 50_000, 180


def requests_to_check(rate_per_s: float) -> int:
    """Enough for a fleet to fill, and for attainment to be known to about a point."""
    return int(min(max(rate_per_s * _ENOUGH_S, _LEAST_REQUESTS), _MOST_REQUESTS))


def steady(
    rate_per_s: float, lengths: Sequence[tuple[float, float, float]], requests: int, seed: int = 0
) -> Trace:
    """Poisson arrivals. Each of `lengths` is a weight, and the mean tokens in and out of some
    log-normal requests."""
    source, at_s, drawn = random.Random(seed), 0.0, []
    for _, *means in source.choices(lengths, [weight for weight, _, _ in lengths], k=requests):
        at_s += source.expovariate(1)
        prompt, output = (
            max(round(source.lognormvariate(log(mean) - _SPREAD**2 / 2, _SPREAD)), 1)
            for mean in means
        )
        drawn.append(TraceRequest(at_s, prompt, output))
    return Trace.of("steady traffic", drawn, _BLOCK_TOKENS).at_rate(rate_per_s)


def sizes_of(trace: Trace, cached_tokens: Sequence[int] | None = None) -> Sizes:
    sizes = traffic_of(trace, cached_tokens).sizes()
    assert sizes is not None
    return sizes


def traffic_of(trace: Trace, cached_tokens: Sequence[int] | None = None) -> TrafficHistory:
    meter = Meter(0.0)
    for position, request in enumerate(trace.requests):
        size, cached = (
            prompt_class(request.prompt_tokens),
            cached_tokens and cached_tokens[position],
        )
        meter.offered(size, request.arrival_s)
        meter.answered(size, "", request.prompt_tokens, cached or 0, request.output_tokens)
    report = ModelDemand(meter.counters(trace.duration_s))
    return TrafficHistory().after({"": report}, 0.0)
