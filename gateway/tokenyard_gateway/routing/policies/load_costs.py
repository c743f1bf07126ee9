"""What a request must wait to have loaded on a replica: weights, KV from elsewhere, an adapter."""

from tokenyard_gateway.routing.policies.base import MatchedRequest, RoutingContext
from tokenyard_gateway.routing.state.replica import InFlightRequest, Replica

_DELAYED_PER_NEIGHBOUR = 2.4
"""As in the `slo` policy: a prefill delays the requests that are there, and those yet to come."""
_SAFE_SHARE_OF_TTFT = 0.8
_LEAST_FETCH_TOKENS = 32.0
_PLACE_WAIT_MARGIN = 4.0
"""Most places are held by popular adapters, whose requests overlap and never give them up."""


def fetch(
    matched: MatchedRequest, replica: Replica, context: RoutingContext, now: float
) -> tuple[float, float]:
    """The tokens that it is expected to be spared computing, and how long they take to come."""
    link, local = replica.link, matched.prompt_tokens * matched.cached_share(replica)
    remote = min(matched.shared_tokens, matched.prompt_tokens - 1) - local
    if matched.request.prefilled:
        return max(remote, 0.0), 0.0
    if link is None or remote < _LEAST_FETCH_TOKENS:
        return 0.0, 0.0
    tokens = _worth_fetching(matched, replica, remote, context, now) * link.shared.trust
    return tokens, link.fetch_s(tokens, now) if tokens else 0.0


def adapter_wait_s(adapter: str, replica: Replica, answer_s: float) -> float:
    """To be loaded, and to get a place in the batch. `answer_s` is how long a place is held."""
    adapters, places = replica.adapters, replica.info.adapters_per_batch
    if adapter in adapters.running:
        return 0.0
    load_s = 0.0 if adapter in adapters.loaded else adapters.load_s
    ahead = max(len(adapters.running) + 1 - places, 0)
    return load_s + _PLACE_WAIT_MARGIN * answer_s * ahead / max(places, 1)


def as_sent(
    matched: MatchedRequest, replica: Replica, context: RoutingContext, now: float
) -> InFlightRequest:
    """The request as this replica's load, with what it must first wait to have loaded."""
    request, prompt, link = matched.request, matched.prompt_tokens, replica.link
    local = prompt * matched.cached_share(replica)
    if not (link or request.prefilled or request.adapter):
        sent = InFlightRequest(request, replica, prompt, local)
        sent.lead_s = replica.wake_s
        return sent
    fetched, lead_s = fetch(matched, replica, context, now)
    sent = InFlightRequest(request, replica, prompt, local + fetched)
    sent.local_tokens, sent.lead_s = local, lead_s
    if request.prefilled:
        sent.lead_s = 1e-3  # Its transfer is not modelled, so its TTFT must teach nothing.
    elif link:
        sent.hoped_tokens = fetched / link.shared.trust
        # Redis may hold more than this gateway knows of, so every request gets a limit.
        wanted = max(matched.shared_tokens - local, 0.0) or prompt - local
        if (limit := _worth_fetching(matched, replica, wanted, context, now)) < wanted:
            sent.fetch_limit = int(limit)
        if fetched:
            link.free_at = now + lead_s
    if request.adapter:
        answer_s = context.workload.mean_output_tokens * replica.step_s()
        sent.lead_s += adapter_wait_s(request.adapter, replica, answer_s)
    return sent


def _worth_fetching(
    matched: MatchedRequest, replica: Replica, tokens: float, context: RoutingContext, now: float
) -> float:
    assert replica.link
    model, new = replica.speed.model, matched.new_tokens(replica)
    start = matched.prompt_tokens - new
    ttft_s = now - matched.arrived_at + replica.backlog_s(now) + model.prefill_s(new, start)
    return replica.link.worth_fetching(
        tokens,
        model.prefill_s(tokens, start) / tokens,
        gpu_weight=1.0 + _DELAYED_PER_NEIGHBOUR * replica.requests,
        spare_s=_SAFE_SHARE_OF_TTFT * context.slo_ttft_s - ttft_s,
        now=now,
    )
