"""How much memory requests' bodies and unread replies may take, and whose they are. No I/O."""

from tokenyard_gateway.errors import GatewayError, unavailable

_MIB = 2**20
_SPARE_SHARE = 1 / 4
UNVERIFIED, UNVERIFIED_SHARE = "(unverified)", 1 / 32
"""In place of a tenant, for all whose tokens cannot be checked yet. Anyone can send one of those,
so together they get only this much of the memory and of the connections."""


class BodyMemory:
    """A `Site` has one for its whole life. Its connections and requests hold and release bytes.

    A tenant may hold no more than it leaves free, so some always remains for the others.
    """

    def __init__(self, limit_bytes: int, max_body_bytes: int) -> None:
        self.limit_bytes = max(limit_bytes, max_body_bytes)
        self.max_body_bytes = max_body_bytes
        self.held_bytes = 0
        self._by_tenant: dict[str, int] = {}

    def too_large(self) -> GatewayError:
        message = f"The request body is over {self.max_body_bytes:,} bytes."
        return GatewayError(413, "body_too_large", message)

    def hold(self, tenant: str | None, more_bytes: int) -> None:
        """Bytes count as they arrive, not as declared: a stalled upload holds only what it sent."""
        held = self.held_bytes + more_bytes
        if held > self.limit_bytes:
            raise _full()
        if tenant is not None:
            own = self._by_tenant.get(tenant, 0) + more_bytes
            # While nobody else holds any, there is room for one body of the largest size.
            is_over = own > self.limit_bytes - held and not own == held <= self.max_body_bytes
            if is_over or (tenant == UNVERIFIED and own > UNVERIFIED_SHARE * self.limit_bytes):
                message = f"The open requests of the tenant '{tenant}' hold its share of memory."
                raise GatewayError(429, "body_memory", message, retry_after_s=1)
            self._by_tenant[tenant] = own
        self.held_bytes = held

    def add(self, tenant: str | None, change_bytes: int) -> None:
        """For bytes that are released, or that are in memory already and cannot be refused."""
        self.held_bytes += change_bytes
        if tenant is not None and (own := self._by_tenant.pop(tenant, 0) + change_bytes):
            self._by_tenant[tenant] = own

    def check_spare(self, own_bytes: int) -> None:
        """For a flex request, which holds its body for minutes while it waits."""
        if self.held_bytes > max(_SPARE_SHARE * self.limit_bytes, own_bytes):
            message = "The gateway has no spare memory for flex requests now. Try again later."
            raise GatewayError(429, "resource_unavailable", message, retry_after_s=10)

    def check_room(self, working_bytes: int) -> None:
        """For memory that is given back before any other request runs."""
        if working_bytes > self.limit_bytes:
            message = (
                f"Reading this request would take {working_bytes // _MIB:,} MiB, and the gateway "
                f"has {self.limit_bytes // _MIB:,} MiB for all. Split it, or raise --body-memory."
            )
            raise GatewayError(413, "body_too_large", message)
        if self.held_bytes + working_bytes > self.limit_bytes:
            raise _full()


def _full() -> GatewayError:
    return unavailable("body_memory", "The gateway holds too many large requests.")
