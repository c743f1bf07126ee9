"""Carries out the decisions about the findings on Nodes."""

import asyncio
import logging
import time
from collections import defaultdict

from tokenyard_core.kube.client import ApiError
from tokenyard_core.kube.mirror import Mirror
from tokenyard_core.kube.resources import ENGINE_PODS, NODES
from tokenyard_core.specs import GPUPool
from tokenyard_core.waiting import wait_at_most
from tokenyard_operator.cluster.events import Event
from tokenyard_operator.cluster.pods import HostPod
from tokenyard_operator.controllers.context import ControllerContext
from tokenyard_operator.controllers.gpu_health.decisions import (
    EnginePod,
    GPUNode,
    NodeDecision,
    QuarantinePolicy,
    decide,
    explain,
)
from tokenyard_operator.controllers.gpu_health.nodes import ObservedNode, patch_for

_PASS_EVERY_S = 1.0
"""For changes to pods and pools. One to a Node starts a pass at once."""

log = logging.getLogger(__name__)


class GPUHealthController:
    """Quarantines nodes and replaces their pods for one term as leader. Its state is on Nodes."""

    def __init__(
        self, context: ControllerContext, policy: QuarantinePolicy, timeout_s: int
    ) -> None:
        self._watch_timeout_s = timeout_s
        self._cluster = context.cluster
        self._writer = context.writer
        self._client = context.client
        self._changed = asyncio.Event()
        # kopf would hold every Node whole while it lists them: see docs/benchmarks.md.
        self._nodes = Mirror(NODES, ObservedNode.read, self._changed.set)
        self._policy = policy

    def nodes(self) -> list[GPUNode]:
        return [each.node for each in self._nodes.items.values()]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._nodes.run(self._client, self._watch_timeout_s))
            while True:
                self._changed.clear()
                if any(node.findings or node.responses for node in self.nodes()):
                    await self._act()
                await wait_at_most(self._changed, _PASS_EVERY_S)

    def _live_pods(self) -> dict[str, list[EnginePod]]:
        by_node = defaultdict(list)
        for pod in (*self._cluster.pods.items.values(), *self._cluster.host_pods.values()):
            if pod.node and pod.is_live:
                namespace, name = pod.key
                guests = pod.host.endpoints if isinstance(pod, HostPod) else ()
                by_node[pod.node].append(
                    EnginePod(
                        uid=pod.uid,
                        name=f"{namespace}/{name}",
                        model=f"{namespace}/{pod.model}",
                        guests=tuple(f"{namespace}/{each.model}" for each in guests),
                        created_at=pod.created_at,
                        ready_at=pod.ready_at,
                    )
                )
        return by_node

    async def _act(self) -> None:
        pools = [pool for pool in self._cluster.pools.items.values() if isinstance(pool, GPUPool)]
        nodes = [node.among(pools) for node in self._nodes.items.values()]
        for decision in decide(nodes, self._live_pods(), self._policy, time.time()):
            try:
                await self._carry_out(decision)
            except ApiError as error:
                log.warning("Node %s: cannot write; trying again: %s", decision.node.name, error)
                if decision.lifts_quarantine:
                    return  # The decisions after it count on the room that it would have made.

    async def _carry_out(self, decision: NodeDecision) -> None:
        if not decision.changes_node:
            await self._replace_pods(decision)
            return
        # The label comes first, or a replacement might be put on the same node.
        written = await self._writer.patch(NODES, ("", decision.node.name), patch_for(decision))
        try:
            await self._replace_pods(decision)
        finally:
            await self._record_events(decision, written["metadata"]["uid"])
            await self._until_seen(decision)

    async def _replace_pods(self, decision: NodeDecision) -> None:
        """Gateways drop a terminating pod at once. It drains, and its owner makes another."""
        for pod in decision.replace:
            namespace, name = pod.name.split("/")
            try:
                await self._writer.delete(ENGINE_PODS, (namespace, name), pod.uid)
                log.warning("Node %s: replacing %s", decision.node.name, pod.name)
            except ApiError as error:
                if not error.is_stale:
                    raise

    async def _record_events(self, decision: NodeDecision, node_uid: str) -> None:
        """On the Node, and on each affected Model, whose owner may not be allowed to see Nodes."""
        name = decision.node.name
        node = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid}
        for finding, response in decision.new_responses():
            event = Event("GPUFault", explain(name, finding, response))
            log.warning("%s", event.message)
            await self._writer.record(node, event)
            for model in list(self._cluster.models.items.values()):
                if "/".join(model.key) in response.models:
                    await self._writer.record(model.reference, event)
        if decision.lifts_quarantine:
            message = f"Node {name} takes engines again."
            await self._writer.record(node, Event("QuarantineLifted", message, is_warning=False))

    async def _until_seen(self, decision: NodeDecision) -> None:
        """Deciding again from a copy that lacks our own write could overrun the cap."""
        key, deadline = ("", decision.node.name), time.monotonic() + self._watch_timeout_s
        while (seen := self._nodes.items.get(key)) and time.monotonic() < deadline:
            if seen.node.responses == decision.responses:
                break
            self._changed.clear()
            await wait_at_most(self._changed, _PASS_EVERY_S)
        self._changed.set()
