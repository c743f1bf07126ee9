"""What to do about the findings on each node.

1. A finding that drains a GPU quarantines its node. The pods on that GPU are replaced; all the
   node's, if it needs a reboot or nobody knows who holds the GPU.
2. Only a share of each pool is quarantined, because a false signal is apt to come from every node
   at once. The oldest findings go first, and the others wait for room.
3. A quarantine of ours ends with its findings. One that someone lifts by hand stays lifted.
4. An application's fault replaces the pod that alone held the GPU, and leaves the node be.

Each finding's response is recorded on its node, so nothing is done or reported twice.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct

from tokenyard_core.wire.gpu_findings import Action, Finding

SCHEDULER_LAG_S = 5.0
"""A pod made later than this after a quarantine is on the node by its owner's wish. Its
replacement would be too, without end."""


@dataclass(frozen=True, slots=True, kw_only=True)
class QuarantinePolicy:
    report_only: bool = False
    share: float = 0.25

    def most_quarantined(self, nodes: int) -> int:
        """At least one node, so that a small pool is protected too, but never the last."""
        if self.share in (0, 1):
            return int(self.share) * nodes
        return min(max(1, math.floor(self.share * nodes + 1e-9)), nodes - 1)


class FaultOutcome(StrEnum):
    REPORTED = "reported"
    RESTARTED = "restarted"
    QUARANTINED = "quarantined"
    CAPPED = "capped"
    OVERRIDDEN = "overridden"


class FaultResponse(Struct, frozen=True):
    outcome: FaultOutcome
    at: float
    models: tuple[str, ...] = ()
    """Those affected, as namespace/name."""
    labelled: bool = False
    """The node's label is ours to remove."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GPUNode:
    name: str
    pools: tuple[str, ...]
    is_quarantined: bool = False
    findings: tuple[Finding, ...] = ()
    responses: Mapping[str, FaultResponse] = field(default_factory=dict)
    """By the id of the finding."""


@dataclass(frozen=True, slots=True, kw_only=True)
class EnginePod:
    uid: str
    name: str
    model: str
    created_at: float
    ready_at: float | None
    guests: tuple[str, ...] = ()
    """Of a host: its Models, in place of `model`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeDecision:
    node: GPUNode
    is_quarantined: bool
    responses: Mapping[str, FaultResponse]
    replace: tuple[EnginePod, ...]

    @property
    def changes_node(self) -> bool:
        node = self.node
        return (self.is_quarantined, self.responses) != (node.is_quarantined, node.responses)

    @property
    def lifts_quarantine(self) -> bool:
        return self.node.is_quarantined and not self.is_quarantined

    def new_responses(self) -> Iterator[tuple[Finding, FaultResponse]]:
        for finding in self.node.findings:
            before, response = self.node.responses.get(finding.id), self.responses[finding.id]
            if before is None or before.outcome is not response.outcome:
                yield finding, response


def decide(
    nodes: Sequence[GPUNode],
    pods: Mapping[str, Sequence[EnginePod]],
    policy: QuarantinePolicy,
    now: float,
) -> list[NodeDecision]:
    """For the nodes on which something is to be done. `pods` are the live ones, by node."""
    sizes = Counter(pool for node in nodes for pool in node.pools)
    taken = Counter(pool for node in nodes if node.is_quarantined for pool in node.pools)
    decisions = []
    for node in sorted((each for each in nodes if each.findings or each.responses), key=_turn):
        has_room = all(taken[pool] < policy.most_quarantined(sizes[pool]) for pool in node.pools)
        decision = _decide(node, pods.get(node.name, ()), policy, has_room, now)
        for pool in node.pools:
            taken[pool] += decision.is_quarantined - node.is_quarantined
        if decision.changes_node or decision.replace:
            decisions.append(decision)
    return decisions


def _turn(node: GPUNode) -> tuple[bool, float, str]:
    """Quarantined nodes come first, since they may make room."""
    oldest = min((finding.at for finding in node.findings if finding.drain), default=math.inf)
    return not node.is_quarantined, oldest, node.name


def _decide(
    node: GPUNode, pods: Sequence[EnginePod], policy: QuarantinePolicy, has_room: bool, now: float
) -> NodeDecision:
    is_ours = not node.is_quarantined or any(each.labelled for each in node.responses.values())
    responses: dict[str, FaultResponse] = {}
    replace: dict[str, EnginePod] = {}
    for finding in node.findings:
        before, affected = node.responses.get(finding.id), _affected(finding, pods)
        if finding.drain:
            outcome = _quarantine_outcome(node, before, policy, has_room)
        elif before:
            outcome = before.outcome
        else:
            restarts = _to_restart(finding, affected) and not policy.report_only
            outcome = FaultOutcome.RESTARTED if restarts else FaultOutcome.REPORTED

        if before and before.outcome is outcome:
            response = before
        else:
            models = tuple(sorted({it for pod in affected for it in pod.guests or [pod.model]}))
            response = FaultResponse(
                outcome, now, models, is_ours and outcome is FaultOutcome.QUARANTINED
            )
        responses[finding.id] = response

        if outcome is FaultOutcome.QUARANTINED:
            cutoff = response.at + SCHEDULER_LAG_S
            replace |= {pod.uid: pod for pod in affected if pod.created_at <= cutoff}
        elif outcome is FaultOutcome.RESTARTED and not policy.report_only:
            replace |= {pod.uid: pod for pod in _to_restart(finding, affected)}

    needs_label = any(each.outcome is FaultOutcome.QUARANTINED for each in responses.values())
    return NodeDecision(
        node=node,
        is_quarantined=needs_label or not is_ours,
        responses=responses,
        replace=tuple(replace.values()),
    )


def _quarantine_outcome(
    node: GPUNode, before: FaultResponse | None, policy: QuarantinePolicy, has_room: bool
) -> FaultOutcome:
    was = before.outcome if before else None
    if was is FaultOutcome.OVERRIDDEN or (
        was is FaultOutcome.QUARANTINED and not node.is_quarantined
    ):
        return FaultOutcome.OVERRIDDEN
    if policy.report_only:
        return FaultOutcome.REPORTED
    return FaultOutcome.QUARANTINED if node.is_quarantined or has_room else FaultOutcome.CAPPED


def _affected(finding: Finding, pods: Sequence[EnginePod]) -> list[EnginePod]:
    if finding.pods is None or finding.action is Action.REBOOT_NODE:
        return list(pods)
    return [pod for pod in pods if pod.uid in finding.pods]


def _to_restart(finding: Finding, affected: Sequence[EnginePod]) -> list[EnginePod]:
    """Not one that has since crashed or come back by itself, nor one that has yet to serve.

    The kubelet restarts those, with a back-off and a log that tell of a bad revision.
    """
    if finding.action is not Action.RESTART_ENGINE or len(finding.pods or ()) != 1:
        return []
    if any(pod.guests for pod in affected):  # Its supervisor restarts only the engine at fault.
        return []
    return [pod for pod in affected if pod.ready_at is not None and pod.ready_at <= finding.at]


def explain(node: str, finding: Finding, response: FaultResponse) -> str:
    models = f"Models affected: {', '.join(response.models) or 'none'}."
    done = {
        FaultOutcome.REPORTED: "Nothing was changed.",
        FaultOutcome.RESTARTED: "Its engine pod is being replaced.",
        FaultOutcome.QUARANTINED: "The node is quarantined, and affected pods are being replaced.",
        FaultOutcome.CAPPED: "The node is not quarantined: its pool may lose no more nodes.",
        FaultOutcome.OVERRIDDEN: "Someone has lifted the quarantine.",
    }[response.outcome]
    return f"Node {node}, {finding}. {models} {done}"
