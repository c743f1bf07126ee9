"""What a gateway would see of a trace's request, without building and hashing its text."""

from functools import lru_cache

from tokenyard_core.wire.demand.sizes import BYTES_PER_TOKEN
from tokenyard_gateway.routing.state.block_hashes import BLOCK_OFFSETS, whole_blocks
from tokenyard_gateway.routing.types import RoutingRequest
from tokenyard_lab.traces import TraceRequest


@lru_cache
def _trace_block_at_each_end(block_tokens: int) -> list[int]:
    return [(end - 1) // (block_tokens * BYTES_PER_TOKEN) for end in BLOCK_OFFSETS[1:]]


def as_seen_by_gateway(request: TraceRequest, block_tokens: int) -> RoutingRequest:
    """It carries no token count and no output limit, which would give the answer's length away."""
    prompt_bytes = request.prompt_tokens * BYTES_PER_TOKEN
    ids, known = request.hash_ids, len(request.hash_ids)
    ends = _trace_block_at_each_end(block_tokens)[: whole_blocks(prompt_bytes)]
    # Text past the blocks that the trace names is unique to its request.
    blocks = [
        hash((ids[at], position) if at < known else (request.number, position, 0))
        for position, at in enumerate(ends)
    ]
    return RoutingRequest(blocks, prompt_bytes, session=request.session)
