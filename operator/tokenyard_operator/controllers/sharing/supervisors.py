"""Asks each host's supervisor which of its engines have started."""

import asyncio
import logging

import aiohttp
import msgspec

from tokenyard_core.kube.engine_keys import engine_key
from tokenyard_core.kube.resources import pod_url
from tokenyard_core.wire.host import HOST_PORT, STATE_PATH, HostState
from tokenyard_operator.cluster.pods import HostPod
from tokenyard_operator.cluster.state import Cluster

POLL_S = 1.0
_TIMEOUT = aiohttp.ClientTimeout(total=3)
_MAX_REPLY_BYTES = 2**20

log = logging.getLogger(__name__)


class Supervisors:
    """The last answer of each ready host pod. `ModelController` owns it for a term as leader."""

    def __init__(self, cluster: Cluster, root_key: str) -> None:
        self._cluster, self._root_key = cluster, root_key
        self.states: dict[str, HostState] = {}
        """By the pod's uid. One that falls silent keeps its last, so that nothing moves."""

    async def run(self, http: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            await self.poll(http)

    async def poll(self, http: aiohttp.ClientSession) -> None:
        pods = [each for each in self._cluster.host_pods.values() if each.is_ready]
        answers = await asyncio.gather(*(self._ask(http, each) for each in pods))
        self.states = {
            pod.uid: state
            for pod, answer in zip(pods, answers, strict=True)
            if (state := answer or self.states.get(pod.uid))
        }

    async def _ask(self, http: aiohttp.ClientSession, pod: HostPod) -> HostState | None:
        url = pod_url(pod.address or "", HOST_PORT) + STATE_PATH
        headers = {"Authorization": f"Bearer {engine_key(self._root_key, pod.key[0])}"}
        try:
            # Whoever can run a pod chooses the answer, so it is bounded and leads nowhere else.
            async with http.get(
                url, headers=headers, allow_redirects=False, auto_decompress=False, timeout=_TIMEOUT
            ) as reply:
                length = reply.content_length
                if reply.status != 200 or length is None or length > _MAX_REPLY_BYTES:
                    raise ValueError(f"status {reply.status}, with {length} bytes")
                return msgspec.json.decode(await reply.read(), type=HostState)
        except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
            log.debug("The supervisor of %s/%s did not answer: %r", *pod.key, error)
            return None
