"""Every write that a controller makes to the API server."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from tokenyard_core.kube.client import FIELD_MANAGER, ApiError, Client
from tokenyard_core.kube.resources import EVENTS, Key, Object, Resource, key_of
from tokenyard_operator.cluster.custom_resources import CustomResource
from tokenyard_operator.cluster.events import Event
from tokenyard_operator.cluster.kinds import BY_KIND, WITH_STATUS
from tokenyard_operator.cluster.leader_election import LeaderElector
from tokenyard_operator.cluster.state import Cluster

MAX_CONCURRENT_WRITES = 8

log = logging.getLogger(__name__)

ALTERED_STATUS = "The API server did not store a status as written"


class Writer:
    """Writes only while this replica holds the Lease, and puts each reply into the cache.

    Each controller owns one for a term as leader, so that none waits behind another's writes.
    """

    def __init__(self, client: Client, cluster: Cluster, elector: LeaderElector) -> None:
        self._client = client
        self._stores = cluster.stores
        self._elector = elector
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_WRITES)
        self._altered_kinds: set[str] = set()

    async def set_status(
        self, subject: CustomResource[Any], status: Object, events: Sequence[Event] = ()
    ) -> bool:
        """The one place that writes a status. If it is unchanged, no Event is recorded either.

        False if it failed, as it does when the resource has changed since `subject` was read.
        """
        if status == subject.status:
            return True
        kind = subject.raw["kind"]
        resource = WITH_STATUS[kind]
        path = f"{resource.path(*subject.key)}/status"
        try:
            written = await self._request("PUT", path, subject.raw | {"status": status})
        except ApiError as error:
            level = logging.DEBUG if error.is_stale else logging.WARNING
            log.log(level, "Cannot write the status of %s %s/%s: %s", kind, *subject.key, error)
            return False
        self._stores[resource].put(written)
        stored = written.get("status", {})
        if stored != status and kind not in self._altered_kinds:
            # It then looks out of date for ever, and is written again in every pass.
            self._altered_kinds.add(kind)
            fields = sorted(it for it in {*status, *stored} if status.get(it) != stored.get(it))
            log.warning("%s: %s of a %s. Is its CRD out of date?", ALTERED_STATUS, fields, kind)
        for event in events:
            await self.record(subject.reference, event)
        return True

    async def record(self, subject: Object, event: Event) -> None:
        """An Event that cannot be written is only logged."""
        name = "/".join(filter(None, (subject.get("namespace"), subject["name"])))
        log.info("%s: %s: %s", name, event.reason, event.message)
        obj = event.about(subject, datetime.now(UTC))
        try:
            await self._request("POST", EVENTS.path(obj["metadata"]["namespace"]), obj)
        except ApiError as error:
            log.warning("Cannot record an Event: %s", error)

    async def apply(self, obj: Object) -> None:
        """Server-side apply, taking back any of its fields that someone else has changed."""
        resource, params = BY_KIND[obj["kind"]], {"fieldManager": FIELD_MANAGER, "force": "true"}
        path, kind = resource.path(*key_of(obj)), "application/apply-patch+yaml"
        applied = await self._request("PATCH", path, obj, params=params, content_type=kind)
        if resource in self._stores:
            self._stores[resource].put(applied)

    async def create(self, resource: Resource, obj: Object) -> Object:
        """For a kind that the cache does not hold."""
        return await self._request("POST", resource.path(obj["metadata"]["namespace"]), obj)

    async def patch(self, resource: Resource, key: Key, changes: Object) -> Object:
        kind = "application/merge-patch+json"
        patched = await self._request("PATCH", resource.path(*key), changes, content_type=kind)
        if resource in self._stores:
            self._stores[resource].put(patched)
        return patched

    async def delete(self, resource: Resource, key: Key, uid: str | None = None) -> None:
        """With `uid`, it fails if another object has taken the name."""
        options: Object = {"preconditions": {"uid": uid}} if uid else {}
        options["propagationPolicy"] = "Background"  # Or a Job would leave its pod behind.
        deleted = await self._request("DELETE", resource.path(*key), options)
        # Or the next pass, ahead of the watch, might choose a second replica to go.
        store = self._stores.get(resource)
        if store and deleted["kind"] == "Pod":
            store.put(deleted)  # It stays while it drains.
        elif store:
            store.forget(key)
        log.info("Deleted %s %s/%s", resource.plural, *key)

    async def _request(self, method: str, path: str, body: Object | None, **options: Any) -> Object:
        async with self._slots:
            if not self._elector.is_held:
                raise ApiError(None, "this replica no longer holds the Lease")
            return await self._client.request(method, path, body, **options)
