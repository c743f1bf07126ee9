"""What gateways say to each other, and the checks on what is heard."""

import secrets
from collections import OrderedDict
from collections.abc import Mapping

import msgspec

from tokenyard_gateway.routing.peers.updates import Placement, Updates
from tokenyard_gateway.routing.state.block_hashes import BLOCK_BYTES

CHANNEL = "tokenyard:routing:2"
"""The number changes with the format, so that two releases never misread each other."""

_MAX_MESSAGE_BYTES = 16 * 2**20
_MAX_REMEMBERED_GATEWAYS = 1024
_MAX_TOKENS = 2**31


class PeerMessage(msgspec.Struct, array_like=True, frozen=True):
    gateway_id: str
    number: int
    by_model: Mapping[str, Updates]


_decode = msgspec.msgpack.Decoder(PeerMessage).decode


class PeerCodec:
    """One gateway's side of the channel, for the life of its process."""

    def __init__(self) -> None:
        self._gateway_id = secrets.token_hex(8)
        self._own_id = msgspec.msgpack.encode(self._gateway_id)
        """Redis sends each message back, and decoding it would cost as much as writing it."""
        self._sent = 0
        self._last_heard: OrderedDict[str, int] = OrderedDict()

    def write(self, by_model: Mapping[str, Updates]) -> bytes:
        self._sent += 1
        return msgspec.msgpack.encode(PeerMessage(self._gateway_id, self._sent, by_model))

    def read(self, data: bytes) -> PeerMessage | None:
        """None for this gateway's own, and for one that was overtaken. ValueError for garbage."""
        if data.startswith(self._own_id, 1):  # After the array's one-byte header.
            return None
        message = _checked(data)
        sender = message.gateway_id
        if message.number <= self._last_heard.get(sender, 0):
            return None
        self._last_heard[sender] = message.number
        self._last_heard.move_to_end(sender)
        if len(self._last_heard) > _MAX_REMEMBERED_GATEWAYS:
            self._last_heard.popitem(last=False)
        return message


def _checked(data: bytes) -> PeerMessage:
    if len(data) > _MAX_MESSAGE_BYTES:
        raise ValueError(f"it has {len(data):,} bytes")
    try:
        message = _decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    for updates in message.by_model.values():
        if not all(map(_is_possible, [*updates.placed, *(updates.open_requests or ())])):
            raise ValueError("it places an impossible request")
    return message


def _is_possible(placement: Placement) -> bool:
    sized = 0 <= placement.cached_tokens <= placement.prompt_tokens < _MAX_TOKENS
    is_weighed = placement.share is None or placement.share.weight > 0
    return sized and is_weighed and len(placement.blocks) <= len(BLOCK_BYTES)
