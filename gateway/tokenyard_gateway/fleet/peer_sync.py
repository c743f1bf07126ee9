"""Joins this gateway's routers to those of the others. No request ever waits for it."""

import asyncio
import logging
import random
from collections.abc import Mapping

from tokenyard_core.logs import RateLimitedLog
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.peer_messages import CHANNEL, PeerCodec
from tokenyard_gateway.transport.redis_channel import RedisChannel

_BATCH_EVERY_S = 0.05
_HEARTBEAT_S = 0.5


class PeerLink:
    """The channel to other gateways. With Redis, the catalogue owns one for its whole life."""

    def __init__(self, redis_url: str, models: Mapping[str, LiveModel]) -> None:
        self._models = models
        self._codec = PeerCodec()
        self._clock = asyncio.get_running_loop().time
        self._log = RateLimitedLog(logging.getLogger(__name__))
        self.channel = RedisChannel(redis_url, CHANNEL, self._hear, "Routing")

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.channel.run())
            tasks.create_task(self._tell())

    async def _tell(self) -> None:
        heartbeat_at = 0.0
        while True:
            # The jitter keeps two gateways from staying in step, each blind to the other's turn.
            await asyncio.sleep(_BATCH_EVERY_S * random.uniform(0.8, 1.2))
            now = self._clock()
            drained = {
                name: model.admission.drain_updates(now) for name, model in self._models.items()
            }
            by_model = {name: updates for name, updates in drained.items() if updates}
            if by_model or now >= heartbeat_at or not self.channel.connected:
                heartbeat_at = now + _HEARTBEAT_S
                self.channel.send(self._codec.write(by_model))

    def _hear(self, data: bytes) -> None:
        now = self._clock()
        try:
            message = self._codec.read(data)
        except ValueError as error:
            self._log.warning("Ignoring what no gateway wrote to Redis: %.200r", str(error))
            return
        if message is not None:
            for name, updates in message.by_model.items():
                if model := self._models.get(name):
                    model.router.apply_updates(message.gateway_id, updates, now)
