"""Calls to a pod's token routes that are answered whole."""

from math import inf
from typing import Self

from tokenyard_gateway.fleet.health import Fault
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.protocol.streams.token_routes import RENDER, Rendered
from tokenyard_gateway.protocol.upstream import UpstreamRequest
from tokenyard_gateway.proxy import resume
from tokenyard_gateway.proxy.attempt import AttemptFailedError, TryElsewhereError
from tokenyard_gateway.proxy.reply_memory import ReplyMemory

_TIMEOUT_S = 60.0


class NoRoomError(Exception):
    pass


class Rendering:
    """A `with` block in which a rendered prompt counts in `--body-memory`, as it arrives."""

    def __init__(self, pod: Pod, request: InferenceRequest) -> None:
        self._pod, self._request = pod, request
        self._memory = ReplyMemory(request.http)
        self.status = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._memory.release()

    async def of(self, upstream: UpstreamRequest, most_bytes: float = inf) -> Rendered | None:
        reply = bytearray()

        def keep(part: bytes) -> None:
            size = len(reply) + len(part)
            if size > most_bytes or not self._memory.holds_rendered(size):
                raise NoRoomError
            reply.extend(part)

        target = upstream.target + RENDER
        self.status = await self._pod.pool.fetch_into(keep, target, upstream.body, _TIMEOUT_S)
        try:
            return Rendered(reply, self._request) if self.status == 200 else None
        except (ValueError, RecursionError):
            return None


async def call(pod: Pod, path: bytes, body: bytes) -> bytes:
    status, reply = await pod.pool.fetch(path, body, _TIMEOUT_S)
    if status != 200:
        raise refusal(status)
    return reply


def refusal(status: int) -> Exception:
    if status >= 500:
        return AttemptFailedError(Fault.ERROR, f"the engine gave status {status}")
    # Another pod may have routes that this one lacks, or has closed as it shuts down.
    error = resume.cut(f"the next pod refused to continue it, with status {status}")
    return TryElsewhereError(error, avoids_pod=True)
