"""What the gateway must know about an unstreamed answer, without decoding its content."""

import msgspec

from tokenyard_gateway.protocol.streams.chunks import CUT_REASONS
from tokenyard_gateway.protocol.usage import BilledUnits, ReportedUsage
from tokenyard_gateway.routing.types import Usage


class ReplySummary(msgspec.Struct, frozen=True):
    usage: Usage | None
    aborted: bool
    """An engine that is stopping answers 200 with the text so far."""


class _Choice(msgspec.Struct, gc=False):
    finish_reason: str | None = None


class _Meta(msgspec.Struct, gc=False):
    billed_units: BilledUnits | None = None


class _Reply(msgspec.Struct, gc=False):
    usage: ReportedUsage | None = None
    meta: _Meta | None = None
    choices: tuple[_Choice, ...] = ()
    type: str | None = None
    stop_reason: object = None


_decode = msgspec.json.Decoder(_Reply).decode


def summarise(body: bytes) -> ReplySummary:
    try:
        reply = _decode(body)
    except (ValueError, RecursionError):
        return ReplySummary(None, aborted=False)
    aborted = reply.type == "message" and reply.stop_reason is None
    for choice in reply.choices:
        aborted = aborted or choice.finish_reason in CUT_REASONS
    counted = reply.usage or (reply.meta and reply.meta.billed_units)
    return ReplySummary(counted.normalised() if counted else None, aborted)
