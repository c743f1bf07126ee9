"""What follows when an engine says that a request is too long for it.

Only an engine can count a prompt's tokens, and it refuses at once and at no cost to its GPU. So
the gateway never refuses by its own guess: it asks a replica, and then looks for a longer one.
"""

import re

from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.proxy.attempt import EngineReply
from tokenyard_gateway.routing.types import RoutingRequest

_TOO_LONG = re.compile(rb"context (length|size)|model length|max_model_len|maximum allowed length")
_OPENING_BYTES = 300
"""Further on, an error may quote the client's own text."""


def is_too_long(reply: EngineReply) -> bool:
    return reply.status == 400 and _TOO_LONG.search(reply.body, 0, _OPENING_BYTES) is not None


def context_to_ask_for(model: LiveModel, route: RoutingRequest, refused_tokens: int) -> int | None:
    """None if no replica that runs, or that would be started, can hold the request."""
    longest = model.longest_context_tokens
    if route.tier:  # No replica is started for background work.
        longest = max((pod.context_tokens or 0 for pod in model.pods.values()), default=0)
    needed = model.router.replicas.context_needed(route, longest)
    return max(needed, refused_tokens + 1) if needed and longest > refused_tokens else None


def explained(reply: EngineReply, model: LiveModel, name: str, refused_tokens: int) -> EngineReply:
    """An engine names its own limit, which need not be the model's or the fleet's."""
    longest = max(model.longest_context_tokens, refused_tokens)
    allowed = model.spec.allowed_context_tokens or 0
    if max(longest, allowed) <= refused_tokens:
        return reply
    # Clients know this refusal by its opening words, which are OpenAI's.
    message = (
        f"This model's maximum context length is {longest} tokens, and the prompt with its answer "
        "needs more. Shorten the prompt, or lower max_tokens."
    )
    if allowed > longest:
        message += (
            f" The model behind '{name}' allows {allowed}: its owner can raise spec.contextLength, "
            "with a GPUPool that has the memory for it."
        )
    error = GatewayError(400, "context_length_exceeded", message)
    return EngineReply(error.status, error.headers, error.body)
