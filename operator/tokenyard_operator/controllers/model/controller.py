"""Carries out plans, one pass after another, while this replica leads."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import aiohttp

from tokenyard_core.kube.client import ApiError
from tokenyard_core.kube.mirror import Mirror
from tokenyard_core.kube.priority_classes import PRIORITY_CLASSES, PriorityClass
from tokenyard_core.kube.resources import (
    ENGINE_DEPLOYMENTS,
    ENGINE_PODS,
    HOST_PODS,
    NODES,
    RESERVED_LABEL,
    Key,
    Object,
    key_of,
)
from tokenyard_core.served_names import served_name
from tokenyard_core.waiting import wait_at_most
from tokenyard_core.wire.demand import prefill_name
from tokenyard_core.wire.demand.polling import POLL_S
from tokenyard_operator.cluster.custom_resources import CustomResource
from tokenyard_operator.cluster.kinds import KEEPER_PODS
from tokenyard_operator.cluster.nodes import NodeHardware
from tokenyard_operator.cluster.pods import DELETION_COST_ANNOTATION, FIRST_TO_GO, HostPod, Pod
from tokenyard_operator.cluster.writes import Writes
from tokenyard_operator.controllers.cold_starts.keepers import KeeperChanges
from tokenyard_operator.controllers.cold_starts.writer import KeeperWriter
from tokenyard_operator.controllers.context import ControllerContext
from tokenyard_operator.controllers.model import unhealthy_pods
from tokenyard_operator.controllers.model.engine_logs import EngineLogs
from tokenyard_operator.controllers.model.facts.reader import FactsReader
from tokenyard_operator.controllers.model.plan import ClusterPlan, PlanInputs, plan
from tokenyard_operator.controllers.packing.reservations import Packing
from tokenyard_operator.controllers.sharing.hosts import HostChanges
from tokenyard_operator.controllers.sharing.supervisors import Supervisors

MIN_PAUSE_S = 0.05
MAX_PAUSE_S = 1.0
IDLE_PASS_S = 5.0
"""Only a gateway's report tells of a slow pod, and reports start no pass."""
RETRY_S = 2.0
MAX_RETRY_S = 120.0
_TRANSIENT = (None, 401, 409, 429, 502, 503, 504)
"""Not 500: that is how server-side apply answers a misspelt field."""

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _RefusedApply:
    generation: int
    """The owner's. An edit is tried at once."""
    message: str
    delay_s: float
    retry_at: float


class ModelController:
    """Reconciles all Models and KVCaches, and remembers refused objects, for one term as leader."""

    def __init__(self, context: ControllerContext, watch_timeout_s: int) -> None:
        self._context = context
        self._watch_timeout_s = watch_timeout_s
        self._client = context.client
        self._cluster = context.cluster
        self._installation = context.installation
        self._gateways = context.gateways
        self._writer = context.writer
        self._changed = context.cluster.changed
        self._refusals: dict[str, _RefusedApply] = {}
        self._next_pass_s = IDLE_PASS_S

    async def run(self) -> None:
        async with aiohttp.ClientSession() as http, asyncio.TaskGroup() as tasks:
            logs = EngineLogs(self._client, tasks, self._changed.set)
            facts = FactsReader(self._context, tasks, self._changed.set)
            nodes = Mirror(NODES, NodeHardware.read, self._changed.set)
            tasks.create_task(nodes.run(self._client, self._watch_timeout_s))
            classes = Mirror(PRIORITY_CLASSES, PriorityClass.read, self._changed.set)
            tasks.create_task(classes.run(self._client, self._watch_timeout_s))
            keeper_pods = Mirror(KEEPER_PODS, Pod.read, self._changed.set)
            tasks.create_task(keeper_pods.run(self._client, self._watch_timeout_s))
            keeper_writer = KeeperWriter(self._writer)
            while not (nodes.is_synced and classes.is_synced and keeper_pods.is_synced):
                self._changed.clear()
                await self._changed.wait()
            supervisors = await self._follow_hosts(tasks, http)
            planned: ClusterPlan | None = None
            while True:
                self._changed.clear()
                started = time.monotonic()
                cluster = self._cluster.snapshot()
                names = {served_name(model.raw) for model in cluster.models.items.values()}
                names |= set(map(prefill_name, names))
                known = PlanInputs(
                    refusals=self._standing_refusals(),
                    logs=dict(logs.readings),
                    facts=dict(facts.readings),
                    nodes=list(nodes.items.values()),
                    priority_classes=list(classes.items.values()),
                    keeper_pods=list(keeper_pods.items.values()),
                    demand={name: self._gateways.demand_for(name) for name in names},
                    rendered=planned.rendered if planned else {},
                    pools=planned.pools if planned else {},
                    host_states=supervisors.states,
                    guests=planned.guests if planned else {},
                    states=planned.states if planned else {},
                    faults=planned.faults if planned else unhealthy_pods.PodFaultHistory(),
                    packing=planned.packing if planned else Packing(),
                    keepers=planned.keepers if planned else KeeperChanges(),
                )
                # The solver must not keep the Lease from being renewed.
                planned = await asyncio.to_thread(
                    plan, cluster, self._installation, known, datetime.now(UTC)
                )
                planning_s = time.monotonic() - started
                logs.follow(planned.logs)
                facts.follow(planned.sources)
                self._next_pass_s = POLL_S if planned.follows_clock else IDLE_PASS_S
                await self._write_all(planned.keys, planned.writes)
                await self._write_hosts(planned.hosts)
                await keeper_writer.write(planned.keepers)
                await asyncio.gather(*(self._reserve(*it) for it in planned.packing.labels.items()))
                await wait_at_most(self._changed, self._next_pass_s)
                # Let a burst of events gather, and leave the watches most of the processor.
                await asyncio.sleep(min(max(MIN_PAUSE_S, 3 * planning_s), MAX_PAUSE_S))

    async def _follow_hosts(
        self, tasks: asyncio.TaskGroup, http: aiohttp.ClientSession
    ) -> Supervisors:
        """Returns once they are known: a move would otherwise lose the place that it is leaving."""
        is_synced = asyncio.Event()

        def on_change() -> None:
            self._cluster.host_pods = pods.items
            self._changed.set()
            is_synced.set()

        pods = Mirror(HOST_PODS, HostPod.read, on_change)
        tasks.create_task(pods.run(self._client, self._watch_timeout_s))
        await is_synced.wait()
        supervisors = Supervisors(self._cluster, self._installation.root_key)
        await supervisors.poll(http)
        tasks.create_task(supervisors.run(http))
        return supervisors

    async def _write_hosts(self, changes: HostChanges) -> None:
        models = self._cluster.models.items
        for obj in changes.apply:
            owners = ((key_of(obj)[0], it["name"]) for it in obj["metadata"]["ownerReferences"])
            await self._apply(obj, [models[key] for key in owners if key in models])
        writes = [self._writer.patch(*each) for each in changes.annotate]
        removals = [self._writer.delete(each.resource, each.key) for each in changes.delete]
        for write in (*writes, *removals):
            try:
                await write
            except ApiError as error:
                level = logging.DEBUG if error.is_stale else logging.WARNING
                log.log(level, "Cannot change a host: %s", error)
                self._next_pass_s = min(self._next_pass_s, RETRY_S)

    async def _write_all(self, secrets: Sequence[Object], writes: Sequence[Writes]) -> None:
        # Keys first: a pod that starts before its key changes would keep the old one.
        keyless = set()
        for secret in secrets:
            namespace, _ = key_of(secret)
            users = [
                it.subject for it in writes if it.subject.key[0] == namespace and not it.is_held
            ]
            if not await self._apply(secret, users):
                keyless.add(namespace)
        await asyncio.gather(
            *(self._write(it) for it in writes if it.is_held or it.subject.key[0] not in keyless)
        )

    async def _write(self, writes: Writes) -> None:
        subject = writes.subject
        await asyncio.gather(*(self._mark(*each) for each in writes.marks.items()))
        for obj in writes.apply:
            if not await self._apply(obj, [subject]):
                return
        if not writes.is_held:
            self._refusals.pop(subject.uid, None)
        try:
            for key, replicas in writes.shrink.items():
                await self._writer.patch(ENGINE_DEPLOYMENTS, key, {"spec": {"replicas": replicas}})
                log.info("Scaled Deployment %s/%s to %d", *key, replicas)
            for removal in writes.delete:
                await self._writer.delete(removal.resource, removal.key)
                if removal.event:
                    await self._writer.record(subject.reference, removal.event)
        except ApiError as error:
            level = logging.DEBUG if error.is_stale else logging.WARNING
            log.log(level, "%s/%s: cannot write: %s", *subject.key, error)
        else:
            if await self._writer.set_status(subject, writes.status, writes.events):
                return
        self._next_pass_s = min(self._next_pass_s, RETRY_S)

    async def _apply(self, obj: Object, users: Sequence[CustomResource[Any]]) -> bool:
        what = f"{obj['kind']} {'/'.join(key_of(obj))}"
        try:
            await self._writer.apply(obj)
        except ApiError as error:
            log.warning("Cannot apply %s: %s", what, error)
            if error.status in _TRANSIENT:
                self._next_pass_s = min(self._next_pass_s, RETRY_S)
            else:
                for user in users:
                    self._note_refusal(user, f"The API server refused {what}: {error}")
            return False
        log.info("Applied %s", what)
        return True

    async def _mark(self, pod: Key, is_first_to_go: bool) -> None:
        """If this fails the ReplicaSet chooses, which costs only some cache: any pod drains."""
        annotations = {DELETION_COST_ANNOTATION: FIRST_TO_GO if is_first_to_go else None}
        try:
            await self._writer.patch(ENGINE_PODS, pod, {"metadata": {"annotations": annotations}})
        except ApiError as error:
            log.warning("Cannot set the deletion cost of pod %s/%s: %s", *pod, error)

    async def _reserve(self, node: str, gpus: str | None) -> None:
        labels = {RESERVED_LABEL: gpus}
        try:
            await self._writer.patch(NODES, ("", node), {"metadata": {"labels": labels}})
        except ApiError as error:
            log.warning("Cannot change the reservation of node %s: %s", node, error)
        else:
            log.info("Node %s is %s", node, f"reserved for {gpus} GPUs" if gpus else "open again")

    def _note_refusal(self, owner: CustomResource[Any], message: str) -> None:
        before = self._refusals.get(owner.uid)
        delay_s = min(2 * before.delay_s, MAX_RETRY_S) if before else RETRY_S
        retry_at = time.monotonic() + delay_s
        self._refusals[owner.uid] = _RefusedApply(owner.generation, message, delay_s, retry_at)
        self._changed.set()
        asyncio.get_running_loop().call_later(delay_s, self._changed.set)

    def _standing_refusals(self) -> dict[str, str]:
        stores = self._cluster.models, self._cluster.caches
        generations = {it.uid: it.generation for store in stores for it in store.items.values()}
        self._refusals = {
            uid: each
            for uid, each in self._refusals.items()
            if each.generation == generations.get(uid)
        }
        now = time.monotonic()
        return {uid: each.message for uid, each in self._refusals.items() if now < each.retry_at}
