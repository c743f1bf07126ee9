from dataclasses import fields, replace

import numpy as np
import pytest

from tests.support.scaling import FAST
from tokenyard_autoscaler import Targets
from tokenyard_autoscaler.policies.capacity import Sizes, capacity
from tokenyard_core.latency import StepModel
from tokenyard_core.latency.fit import GENERIC_PRIOR
from tokenyard_core.wire.demand import PoolSpeed, prompt_class


def test_a_small_kv_cache_limits_capacity_where_speed_alone_would_not():
    prompt, output = 2000, 1000
    sizes = Sizes(np.array([prompt_class(prompt)]), *np.array([[1.0], [prompt], [0], [output]]))
    speeds = {"roomy": FAST, "cramped": PoolSpeed(FAST.step, 10 * (prompt + output))}

    needed = capacity(sizes, speeds, Targets(5.0, 0.1), rate_per_s=10).replica_s

    # By Little's law: a replica holds ten requests, and each stays for all of its steps.
    assert needed["cramped"].sum() > output * FAST.step.base_s / 12
    assert needed["cramped"].sum() > 3 * needed["roomy"].sum()


@pytest.mark.parametrize("term", [each.name for each in fields(StepModel)])
def test_every_term_of_a_step_costs_capacity(term):
    sizes = Sizes(np.array([prompt_class(2000)]), *np.array([[1.0], [2000], [0], [300]]))
    slower = replace(GENERIC_PRIOR, **{term: 3 * getattr(GENERIC_PRIOR, term)})
    speeds = {"usual": PoolSpeed(GENERIC_PRIOR), "slower": PoolSpeed(slower)}

    needed = capacity(sizes, speeds, Targets(2.0, 0.05), rate_per_s=10).replica_s

    assert needed["slower"].sum() > 1.005 * needed["usual"].sum()
