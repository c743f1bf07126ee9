"""How many connections a port keeps, and who gives way when it is full. No I/O.

A connection is busy from the head of a request that shows a key until its reply has gone out.
Any other is spare, and the one that has been spare longest makes room for a new one. So only
busy connections can keep anyone out, and no caller may have all of those.
"""

from collections import OrderedDict
from math import ceil
from typing import Generic, TypeVar

from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.transport.server.body_memory import UNVERIFIED, UNVERIFIED_SHARE

Connection = TypeVar("Connection")

# Often the install's own keys are the only caller, and need leave little for others.
_OWN_KEYS_WEIGHT = 9


class ConnectionSlots(Generic[Connection]):
    """A `Listener` has one for its whole life. Its connections say when they are busy."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._spare: OrderedDict[Connection, None] = OrderedDict()
        self._busy: dict[Connection, str | None] = {}
        self._busy_by_tenant: dict[str | None, int] = {}

    def __len__(self) -> int:
        return len(self._spare) + len(self._busy)

    def connections(self) -> list[Connection]:
        return [*self._spare, *self._busy]

    def longest_spare(self) -> Connection | None:
        return next(iter(self._spare), None)

    def add(self, connection: Connection) -> None:
        self._spare[connection] = None

    def claim(self, connection: Connection, tenant: str | None) -> None:
        """A tenant may keep no more busy than it leaves for others."""
        if connection not in self._spare:
            return
        own = self._busy_by_tenant.get(tenant, 0) + 1
        left = self.limit - len(self._busy) - 1
        if tenant == UNVERIFIED:
            left = min(left, ceil(UNVERIFIED_SHARE * self.limit))
        if own > (left if tenant else left * _OWN_KEYS_WEIGHT):
            whose = f"The tenant '{tenant}'" if tenant else "This caller"
            message = f"{whose} has its share of the gateway's connections in use."
            raise GatewayError(429, "too_many_connections", message, retry_after_s=1)
        del self._spare[connection]
        self._busy[connection] = tenant
        self._busy_by_tenant[tenant] = own

    def release(self, connection: Connection) -> None:
        if connection in self._busy:
            tenant = self._busy.pop(connection)
            if own := self._busy_by_tenant.pop(tenant) - 1:
                self._busy_by_tenant[tenant] = own
            self._spare[connection] = None

    def remove(self, connection: Connection) -> None:
        self.release(connection)
        self._spare.pop(connection, None)
