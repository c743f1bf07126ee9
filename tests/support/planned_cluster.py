"""A cluster in memory for the operator's `plan`, in which minutes pass at once."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count
from math import inf

from tests.support.model_configs import LLAMA_8B, facts_of
from tests.support.model_hub import TINY
from tests.support.release import ROOT_KEY, manifest
from tokenyard_core.kube.client import FIELD_MANAGER
from tokenyard_core.specs import Model
from tokenyard_core.wire.demand import Meter, ModelDemand, prompt_class
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.kinds import BY_KIND
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.controllers.cold_starts.keepers import KeeperChanges
from tokenyard_operator.controllers.model.facts.requests import source_id
from tokenyard_operator.controllers.model.plan import PlanInputs, plan

SOURCE = "hf://org/model"
START = datetime(2030, 1, 1, tzinfo=UTC)
TICK_S, STARTUP_S = 2, 10
PROMPT_TOKENS, OUTPUT_TOKENS = 1000, 100
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
_APPLIED = {
    "manager": FIELD_MANAGER,
    "operation": "Apply",
    "fieldsV1": {"f:metadata": {}, "f:spec": {}},
}


class Planned:
    """One resource's share of a plan."""

    def __init__(self, writes):
        self.writes, self.status, self.delete = writes, writes.status, writes.delete
        self.ready = next(it for it in writes.status["conditions"] if it["type"] == "Ready")
        self.reason, self.message = self.ready["reason"], self.ready["message"]

    def applied(self, kind="Deployment"):
        return [each for each in self.writes.apply if each["kind"] == kind]


def pools_of(planned):
    return {pool["name"]: pool["replicas"] for pool in planned.status["pools"]}


class World:
    """Keeps the objects that plans apply."""

    def __init__(self, power_budget_w=None):
        self.installation = Installation(
            root_key=ROOT_KEY, image="own:1", power_budget_w=power_budget_w
        )
        self.cluster = Cluster()
        self.now, self.states = START, {}
        self.planned = None
        self.facts = {}
        """What reading each source gives. None is a reading that has not ended."""
        self.usual_facts = facts_of(TINY)
        self._versions = count(1)

    def put(self, store, obj, **metadata):
        metadata["resourceVersion"] = next(self._versions)
        store.put(obj | {"metadata": obj["metadata"] | metadata})

    def pool(self, name, **spec):
        self.put(self.cluster.pools, manifest("GPUPool", name, spec))

    def model(self, name, second=0, status=None, **spec):
        self.declare(self.cluster.models, "Model", name, {"source": SOURCE} | spec, second, status)

    def declare(self, store, kind, name, spec, second=0, status=None):
        self.put(
            store,
            manifest(kind, name, spec) | {"status": status or {}},
            namespace="ns",
            uid=name,
            generation=1,
            creationTimestamp=(START + timedelta(seconds=second)).isoformat(),
        )

    def step(self, **known):
        models = [each.parsed for each in self.cluster.models.items.values()]
        facts = {
            source_id(each): reading
            for each in models
            if isinstance(each, Model)
            and (reading := self.facts.get(each.spec.source, self.usual_facts))
        }
        known["rendered"] = self.planned.rendered if self.planned else {}
        known["pools"] = self.planned.pools if self.planned else {}
        known["keepers"] = self.planned.keepers if self.planned else KeeperChanges()
        planned = plan(self.cluster, self.installation, PlanInputs(facts=facts, **known), self.now)
        self.planned = planned
        self.states, self.faults = planned.states, planned.faults
        for each in [*planned.writes, planned.keepers]:
            for obj in each.apply:
                self.keep(obj)
        for removal in planned.keepers.delete:
            self.cluster.daemon_sets.forget(removal.key)
        return {each.subject.key[1]: Planned(each) for each in planned.writes}

    def keep(self, obj):
        """As if the operator had applied it."""
        if store := self.cluster.stores.get(BY_KIND[obj["kind"]]):
            self.put(store, obj, managedFields=[_APPLIED], creationTimestamp=self.now.isoformat())

    def step_and_report(self, **known):
        """Also writes each status."""
        plans = self.step(**known)
        for each in plans.values():
            self.put(self.cluster.models, each.writes.subject.raw | {"status": each.status})
        return plans

    def start_pod(self, deployment, name, status=READY):
        self.put(
            self.cluster.pods,
            deployment["spec"]["template"] | {"status": status},
            namespace="ns",
            name=name,
            creationTimestamp=self.now.isoformat(),
        )


class BusyWorld(World):
    """Also has gateways, statuses, and pods that take time to start."""

    def __init__(self, power_budget_w=None):
        super().__init__(power_budget_w)
        self.rates = {}
        """For each Model, the requests per second at each gateway. None is a silent gateway."""
        self.nodes = {}
        """The pods that a pool has room for."""
        self.crashing = set()
        """Pools on which the engine never starts."""
        self.events = []
        self.usual_facts = facts_of(LLAMA_8B)
        self._meters, self._templates = {}, {}

    def run(self, seconds):
        """Returns the plans of each tick, by Model."""
        return [self._tick() for _ in range(0, seconds, TICK_S)]

    def pods(self, pool):
        return [pod for pod in self.cluster.pods.items.values() if pod.pool == pool]

    def _tick(self):
        self.now += timedelta(seconds=TICK_S)
        demand = {
            name: {str(at): self._report((name, at), rate) for at, rate in enumerate(rates)}
            for name, rates in self.rates.items()
        }
        plans = self.step(demand=demand, states=self.states)
        for each in plans.values():
            self.put(self.cluster.models, each.writes.subject.raw | {"status": each.status})
            self.events += [
                it.about(each.writes.subject.reference, self.now) for it in each.writes.events
            ]
            for deployment in each.applied():
                self._templates[deployment["metadata"]["name"]] = deployment["spec"]["template"]
            for removal in each.delete:
                self.cluster.stores[removal.resource].forget(removal.key)
        self._run_pods()
        return plans

    def _report(self, key, rate):
        if rate is None:
            return None
        now, size = self.now.timestamp(), prompt_class(PROMPT_TOKENS)
        meter = self._meters.setdefault(key, Meter(now - TICK_S))
        for position in range(rate * TICK_S):
            meter.offered(size, now - TICK_S + position / rate)
            meter.answered(size, "", PROMPT_TOKENS, 0, OUTPUT_TOKENS)
        return ModelDemand(meter.counters(now))

    def _run_pods(self):
        before, self.cluster.pods.items = self.cluster.pods.items, {}
        seated = Counter()
        for (namespace, name), deployment in self.cluster.deployments.items.items():
            for number in range(deployment.replicas):
                key = namespace, f"{name}-{number}"
                created_at = before[key].created_at if key in before else self.now.timestamp()
                seated[deployment.pool] += 1
                has_node = seated[deployment.pool] <= self.nodes.get(deployment.pool, inf)
                self._put_pod(key, self._templates[name], created_at, has_node, deployment.pool)

    def _put_pod(self, key, template, created_at, has_node, pool):
        created = datetime.fromtimestamp(created_at, UTC)
        loaded = created + timedelta(seconds=STARTUP_S)
        if has_node:
            condition = {"type": "Ready", "status": str(self.now >= loaded)}
            condition["lastTransitionTime"] = loaded.isoformat()
        else:
            condition = {"type": "PodScheduled", "reason": "Unschedulable"}
            condition["message"] = "Insufficient nvidia.com/gpu"
        status = {"phase": "Running", "conditions": [condition]}
        if pool in self.crashing:
            restarts = (self.now - created).seconds // STARTUP_S
            status = {"containerStatuses": [{"name": "engine", "restartCount": restarts}]}
        self.put(
            self.cluster.pods,
            template | {"status": status},
            namespace=key[0],
            name=key[1],
            creationTimestamp=created.isoformat(),
        )
