"""The part of a spec that says where replicas run, and how many."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import Field

from tokenyard_core.specs.scaling import ScalingPolicy, ScalingSpec
from tokenyard_core.specs.schema import Name, Rule, Spec, unique


class Replicated(Spec):
    pools: Annotated[list[Name], Field(max_length=32), unique()] = Field(default=[])
    """The GPUPools that the Model may use. Unset, it may use any that its weights fit, and with
    no GPUPool at all, any node that offers `nvidia.com/gpu`."""
    replicas: int | None = Field(default=None, ge=0, le=1000)
    """A fixed number of engine servers. Setting it, as `kubectl scale` does, selects the `fixed`
    policy until it is removed. Unset, `scaling` decides."""
    scaling: ScalingSpec = ScalingSpec()
    """How the number of replicas follows demand."""

    @property
    def scaling_policy(self) -> ScalingPolicy:
        return self.scaling.policy or ("slo" if self.replicas is None else "fixed")

    @property
    def may_sleep(self) -> bool:
        """Whether it scales to zero, and a request wakes it."""
        return self.scaling_policy != "fixed" and self.scaling.min_replicas == 0

    rules: ClassVar[Sequence[Rule]] = (
        Rule(
            "replicas",
            "replicas belongs to the fixed policy; remove replicas or scaling.policy",
            "!has(self.replicas) || !has(self.scaling.policy) || self.scaling.policy == 'fixed'",
            lambda spec: spec.replicas is None or spec.scaling_policy == "fixed",
        ),
        Rule(
            "scaling.policy",
            "the fixed policy takes one pool; list a single pool, or choose another policy",
            "!has(self.scaling.policy) || self.scaling.policy != 'fixed' "
            "|| !has(self.pools) || size(self.pools) <= 1",
            lambda spec: spec.scaling.policy != "fixed" or len(spec.pools) <= 1,
        ),
        Rule(
            "replicas",
            "replicas takes one pool; list a single pool, or remove replicas",
            "!has(self.replicas) || !has(self.pools) || size(self.pools) <= 1",
            lambda spec: spec.replicas is None or len(spec.pools) <= 1,
        ),
    )
