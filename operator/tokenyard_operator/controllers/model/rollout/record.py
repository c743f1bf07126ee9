"""`status.rollout`: what tells an edit by a Model's owner from a change imposed on it. Pure.

Both end as a new pod template, so only a memory of the spec can tell them apart. When in doubt, as
with a status from an earlier release, a change counts as imposed, which is the careful side.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from tokenyard_core.kube.resources import Object
from tokenyard_operator.cluster.custom_resources import ObservedModel
from tokenyard_operator.cluster.drift import digest
from tokenyard_operator.cluster.events import timestamp
from tokenyard_operator.cluster.fields import unix_time

_NOT_IN_PODS = ("pools", "replicas", "scaling", "slo", "policy", "minPromptTokens")
"""Editing these asks for no restart. Most are ways to make room for a rollout that waits."""
_NESTED = ("routing", "disaggregation", "prefill")


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutRecord:
    spec_digest: str = ""
    adapter_needs: Sequence[str] = ()
    is_edit: bool = True
    """The owner has asked for pods that do not all run yet."""
    started_at: float | None = None
    """When an imposed change got its turn."""
    uses_pools: bool = False
    is_cache_path_refused: bool = False
    """Its namespace has refused a pod that mounts it. An edit of the Model tries again."""
    pods_refused_at: float | None = None
    fetched: str | None = None
    """The weights and image for which it has waited, or need not."""

    @classmethod
    def read(cls, model: ObservedModel, adapter_needs: Sequence[str]) -> Self:
        """What its status says, brought up to date with its spec and Adapters."""
        spec_digest, status = digest(_for_pods(model.raw["spec"])), model.status
        before = status.get("rollout")
        if before is None:
            is_edit = "scaling" not in status
        else:
            # A release may give stored Models a new default, but never a new generation.
            is_new = status.get("observedGeneration") != model.generation
            is_edit = (
                before.get("isEdit", False)
                or (is_new and before.get("specDigest") != spec_digest)
                or not set(adapter_needs) <= set(before.get("adapterNeeds", ()))
            )
        started_at = (before or {}).get("startedAt")
        is_same_spec = (before or {}).get("specDigest") == spec_digest
        refused_at = (before or {}).get("podsRefusedAt") if is_same_spec else None
        return cls(
            spec_digest=spec_digest,
            adapter_needs=adapter_needs,
            is_edit=is_edit,
            started_at=unix_time(started_at) if started_at else None,
            uses_pools=(before or {}).get("usesPools", False),
            is_cache_path_refused=is_same_spec and (before or {}).get("isCachePathRefused", False),
            fetched=(before or {}).get("fetched"),
            pods_refused_at=unix_time(refused_at) if refused_at else None,
        )

    def to_status(self) -> Object:
        at, refused_at = self.started_at, self.pods_refused_at
        fields = {
            "specDigest": self.spec_digest,
            "adapterNeeds": list(self.adapter_needs),
            "isEdit": self.is_edit,
            "startedAt": at and timestamp(datetime.fromtimestamp(at, UTC)),
            "fetched": self.fetched,
            "usesPools": self.uses_pools,
            "isCachePathRefused": self.is_cache_path_refused,
            "podsRefusedAt": refused_at and timestamp(datetime.fromtimestamp(refused_at, UTC)),
        }
        return {name: value for name, value in fields.items() if value}


def _for_pods(spec: Object) -> Object:
    kept = {
        name: _for_pods(value) if name in _NESTED else value
        for name, value in spec.items()
        if name not in _NOT_IN_PODS
    }
    return {name: value for name, value in kept.items() if value != {}}
