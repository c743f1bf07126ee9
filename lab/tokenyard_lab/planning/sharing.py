"""The hosts on which `step` would settle for Models that share GPUs, predicted from traces."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from tokenyard_autoscaler import ModelObservation, Sharing
from tokenyard_autoscaler.sharing.demand import GpuDemand
from tokenyard_autoscaler.sharing.groups import host_pool
from tokenyard_autoscaler.sharing.homes import BUSY
from tokenyard_autoscaler.sharing.packing import Packer
from tokenyard_autoscaler.sharing.usage import ModelActivity
from tokenyard_lab.planning.fleets import Question
from tokenyard_lab.planning.workloads import traffic_of
from tokenyard_lab.simulator.scenario import as_targets


@dataclass(frozen=True, slots=True)
class PlannedHost:
    pool: str
    price_per_hour: float
    guests: Mapping[str, float]
    """Each one's share of the GPU's memory."""

    def question(self, questions: Mapping[str, Question]) -> Question:
        """One replica of a quiet guest takes just what the host does of the pool's limits."""
        guest = questions[next(iter(self.guests))]
        here = [it for it in guest.offerings if it.pool.name == self.pool and it.offering.gpus == 1]
        return replace(guest, offerings=here[:1], min_replicas=1, max_replicas=1)


def hosts_for(
    questions: Mapping[str, Question], sharing: Mapping[str, Sharing]
) -> list[PlannedHost]:
    """For the Models in `sharing`. One that is too busy or too large is on none of them."""
    groups: dict[str, dict[str, GpuDemand]] = {}
    for name, each in sharing.items():
        demand = _demand(questions[name], each)
        if demand.gpus_needed(questions[name].trace.rate_per_s, None) <= BUSY:
            groups.setdefault(each.group, {})[name] = demand
    hosts = []
    for group in groups.values():
        host_pools = {
            pool: host_pool(each.pools[pool], footprint)
            for each in group.values()
            for pool, footprint in each.footprints.items()
        }
        packer = Packer(host_pools, {name: each.choices for name, each in group.items()})
        for host in packer.consolidate(packer.seat({}, group), group).values():
            if shares := {name: guest.memory_share for name, guest in host.guests.items()}:
                hosts.append(PlannedHost(host.pool, host_pools[host.pool].price, shares))
    return hosts


def _demand(question: Question, sharing: Sharing) -> GpuDemand:
    trace, offerings = question.trace, [each.offering for each in question.offerings]
    model = ModelObservation(
        "", targets=as_targets(question.slo), offerings=offerings, sharing=sharing
    )
    pools = {each.pool.name: each.pool for each in question.offerings if each.offering.gpus == 1}
    longest = max(each.prompt_tokens + each.output_tokens for each in trace.requests)
    idle = GpuDemand(model, pools, ModelActivity(), traffic_of(trace), longest, {})
    # It may well land on its slowest card, which is usually the cheapest.
    request_s = max((each.request_s for each in idle.choices.values()), default=1.0)
    gaps_s = (later.arrival_s - each.arrival_s for each, later in pairwise(trace.requests))
    presence = sum(min(gap_s, request_s) for gap_s in gaps_s) / trace.duration_s
    usage = ModelActivity(
        long_presence=presence,
        long_per_s=trace.rate_per_s,
        open_when_present=trace.rate_per_s * request_s / presence,
    )
    return replace(idle, usage=usage)
