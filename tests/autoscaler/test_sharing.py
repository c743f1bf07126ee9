"""`step` with Models that share GPUs, against hosts and pods that take time to start."""

import json
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count

import pytest

from tests.support.model_configs import LLAMA_8B, LLAMA_70B, dense, facts_of
from tokenyard_autoscaler import (
    Host,
    ModelObservation,
    ModelState,
    Observed,
    Pod,
    Scaling,
    Targets,
    step,
)
from tokenyard_autoscaler.from_specs import pool_of, sharing_of
from tokenyard_autoscaler.observed import Standing
from tokenyard_autoscaler.sharing.groups import host_bytes
from tokenyard_core.offerings import offerings
from tokenyard_core.specs import API_VERSION, GPUPool, ModelSpec
from tokenyard_core.wire.demand import BackendLoad, Meter, ModelDemand, prompt_class

CONFIGS = {
    "1b": dense(16, 2048, 8192, 32, 8, 128256, 131072),
    "8b": LLAMA_8B,
    "32b": dense(64, 5120, 25600, 64, 8, 151936, 40960, head_dim=128),
    "70b": LLAMA_70B,
}
SPEC = ModelSpec.model_validate({"source": "hf://org/name", "gpuSharing": {"group": "g"}})
START_S, TICK_S = 30, 15


def pool(name="h100", accelerator="H100", price=3.0, **spec):
    spec = {"accelerator": accelerator, "pricePerHour": price, **spec}
    resource = {"apiVersion": API_VERSION, "kind": "GPUPool", "metadata": {"name": name}}
    return GPUPool.model_validate(resource | {"spec": spec})


@cache
def facts(size):
    return facts_of(CONFIGS[size])


@dataclass
class Service:
    name: str
    size: str = "8b"
    presence: float = 0.0
    rate: float = 0.0
    shares: bool = True
    min_replicas: int = 1
    priority: int = 0
    held: int = 0
    misses: float = 0.0
    context_tokens: int = 0
    pods: list = field(default_factory=list)
    meter: Meter = field(default_factory=lambda: Meter(0.0))
    owed: float = 0.0


class World:
    def __init__(self, services, pools=None, seed=0):
        self.services, self.pools = {it.name: it for it in services}, pools or [pool()]
        self.sites = [pool_of(each) for each in self.pools]
        self.now, self.state, self.decisions, self.moves = 0.0, {}, {}, 0
        self.hosts, self.joined_at, self.without_nodes = {}, {}, set()
        self._random, self._numbers, self._known = random.Random(seed), count(), {}

    def run(self, seconds, check=lambda: None):
        for _ in range(seconds // TICK_S):
            self.now += TICK_S
            models = [self._observe(each) for each in self.services.values()]
            hosts = [self._as_seen(host) for host in self.hosts.values()]
            observed = Observed(models, self.sites, hosts=hosts)
            self.decisions, self.state = step(observed, self.state, self.now)
            self._apply()
            check()
        return self

    def restart(self):
        saved = {name: json.dumps(each.to_status()) for name, each in self.state.items()}
        self.state = {name: ModelState.from_status(json.loads(it)) for name, it in saved.items()}

    def homes(self, name):
        return [host.name for host in self.hosts.values() if name in host.guests]

    def serves(self, name):
        on_host = any(name in self._as_seen(host).serving for host in self.hosts.values())
        return on_host or any(
            self.now >= it.created_at + START_S for it in self.services[name].pods
        )

    def gpus(self):
        pods = (pod for each in self.services.values() for pod in each.pods)
        return len(self.hosts) + sum(int(pod.offering.rpartition("tp")[2]) for pod in pods)

    def sharing(self, name):
        return self._sized(self.services[name].size)[1]

    def _sized(self, size):
        if size not in self._known:
            offered = offerings(facts(size), SPEC, self.pools).offered
            self._known[size] = offered, sharing_of("g", SPEC, facts(size), self.pools)
        return self._known[size]

    def _as_seen(self, host):
        if host.pool in self.without_nodes:
            return replace(host, unschedulable=True)
        started = [n for n in host.guests if self.now >= self.joined_at[host.name, n] + START_S]
        return replace(host, serving=started)

    def _observe(self, service):
        service.owed += service.rate * TICK_S
        for _ in range(arrived := int(service.owed)):
            service.meter.offered(prompt_class(1000), self.now - self._random.random() * TICK_S)
            service.meter.answered(prompt_class(1000), "", 1000, 0, 200)
            service.meter.judged(not service.misses or self._random.random() >= service.misses)
        service.owed -= arrived
        load = BackendLoad("any", in_flight=int(self._random.random() < service.presence))
        report = ModelDemand(
            service.meter.counters(self.now),
            held=service.held,
            backends=[load],
            context_tokens=service.context_tokens,
        )
        offered, sharing = self._sized(service.size)
        return ModelObservation(
            service.name,
            Scaling(min_replicas=service.min_replicas, max_replicas=4),
            Targets(5.0, 0.1, 0.95),
            offered,
            Counter(pod.offering for pod in service.pods),
            [
                replace(pod, ready_at=at if self.now >= (at := pod.created_at + START_S) else None)
                for pod in service.pods
            ],
            {"gateway": report},
            standing=Standing("team", f"team/{service.name}", service.priority),
            sharing=sharing if service.shares else None,
        )

    def _apply(self):
        hosts, joined_at = {}, {}
        for name, decision in self.decisions.items():
            service = self.services[name]
            service.pods = [pod for pod in service.pods if pod.name not in decision.drain]
            lacking = Counter(decision.replicas) - Counter(pod.offering for pod in service.pods)
            service.pods += [Pod(str(next(self._numbers)), n, self.now) for n in lacking.elements()]
            self.moves += lacking.total()
            for place in decision.places:
                old = self.hosts.get(place.host) or Host("g", place.host, place.pool, self.now)
                assert old.guests.get(name, place.memory_share) == place.memory_share
                host = hosts.setdefault(place.host, replace(old, guests={}))
                host.guests[name] = place.memory_share
                self.moves += name not in old.guests
                joined_at[place.host, name] = self.joined_at.get((place.host, name), self.now)
        self.hosts, self.joined_at = hosts, joined_at


def quiet(count, size="8b", **fields):
    return [Service(f"{size}-{n}", size, **fields) for n in range(count)]


def all_serve(world):
    def check():
        assert [name for name in world.services if not world.serves(name)] == []

    return check


def test_quiet_models_share_one_gpu_and_small_ones_fit_awake_together():
    world = World(quiet(5, "1b")).run(60)
    assert world.gpus() == 1
    assert sum(world.hosts["h100-0"].guests.values()) <= 1
    decision = world.decisions["1b-0"]
    assert (decision.replicas, decision.is_idle) == ({}, False)
    assert "of the GPU of h100-0, shared with 4 other Models, at $0.60/h" in (
        decision.explanation.message
    )


@pytest.mark.parametrize(("memory", "hosts"), [("256Gi", 1), ("40Gi", 3)])
def test_host_memory_bounds_who_sleeps_on_a_host(memory, hosts):
    assert World(quiet(6), [pool(hostMemoryPerGPU=memory)]).run(60).gpus() == hosts


def test_hosts_go_where_they_do_most_for_their_price():
    pools = [pool(), pool("l4", "L4", 0.7), pool("spot", price=0.1, spot=True)]
    assert set(World(quiet(2, "1b"), pools).run(60).hosts) == {"l4-0"}
    assert set(World([*quiet(2, "1b"), *quiet(1, "32b")], pools).run(60).hosts) == {"h100-0"}


def test_a_busy_model_gets_replicas_and_comes_back_and_is_never_unserved():
    world = World(quiet(3, presence=0.01, rate=0.01)).run(60)
    busy = world.services["8b-0"]
    busy.rate, busy.presence = 30, 1
    world.run(240, all_serve(world))
    assert busy.pods
    assert not world.homes("8b-0")
    assert "It left its shared GPU" in world.decisions["8b-0"].explanation.message
    busy.rate, busy.presence = 0.01, 0.01
    world.run(540, all_serve(world))
    assert busy.pods
    world.run(600, all_serve(world))
    assert (busy.pods, world.gpus()) == ([], 1)


def test_large_models_that_collide_are_parted_and_rejoin_when_they_are_quiet():
    world = World(quiet(2, "32b")).run(60)
    assert world.gpus() == 1
    for each in world.services.values():
        each.presence, each.rate = 0.4, 0.1
    world.run(600, all_serve(world))
    assert world.gpus() == 2
    for each in world.services.values():
        each.presence = each.rate = 0
    assert world.run(2 * 3600, all_serve(world)).gpus() == 1


def missing_world(misses):
    world = World(quiet(3, "1b", rate=0.2)).run(60)
    world.services["1b-0"].misses = misses
    return world, world.services["1b-0"]


@pytest.mark.parametrize("helped_by", ["room", "replicas", "nothing"])
def test_a_model_that_is_seen_to_miss_its_slo_gets_the_least_that_helps(helped_by):
    world, late = missing_world(0.3)

    def follow():
        all_serve(world)()
        is_helped = {"room": "h100-0" not in world.homes(late.name), "replicas": late.pods}
        late.misses = 0.0 if is_helped.get(helped_by) else late.misses

    world.run(420, follow)
    assert world.homes(late.name) == ["h100-1"]
    assert "of its requests met its SLO" in world.decisions[late.name].explanation.message
    moves = world.run(1800, follow).moves
    assert bool(late.pods) == (helped_by == "replicas")
    assert world.gpus() == (1 if helped_by == "nothing" else 2)
    world.restart()
    assert world.run(420, follow).moves == moves


def test_misses_that_the_slo_allows_or_that_a_neighbours_start_causes_move_nothing():
    world, late = missing_world(0.02)
    moves = world.run(1200).moves
    late.misses, world.joined_at["h100-0", "1b-1"] = 1.0, world.now + 120
    world.run(150)
    late.misses = 0.02
    assert world.run(600).moves == moves


def test_misses_are_forgotten_when_a_neighbour_leaves():
    world, late = missing_world(1.0)
    world.services["1b-1"].rate, world.services["1b-1"].presence = 300, 1.0
    world.run(90)
    world.services["1b-1"].rate, late.misses = 0.2, 0.0
    assert world.run(420).services["1b-1"].pods
    assert world.homes(late.name) == ["h100-0"]


def test_a_long_prompt_gets_a_place_that_holds_it():
    world = World(quiet(2)).run(60)
    footprint = world.sharing("8b-0").footprints["h100"]

    def context_tokens():
        [place] = world.decisions["8b-0"].places
        return footprint.room(place.memory_share).context_tokens

    assert context_tokens() < 100_000 < world.decisions["8b-0"].longest_context_tokens
    world.services["8b-0"].context_tokens = 100_000
    world.run(120, all_serve(world))
    assert context_tokens() >= 100_000


def test_a_model_too_large_for_one_gpu_runs_on_its_own_and_says_why():
    world = World(quiet(1, "70b")).run(60)
    assert not world.hosts
    assert world.decisions["70b-0"].replicas
    assert "no single GPU" in world.decisions["70b-0"].explanation.message


def test_with_no_minimum_an_idle_model_gives_up_its_place_until_a_request_comes():
    world = World(quiet(1, min_replicas=0)).run(120)
    assert world.gpus() == 1
    assert world.run(360).gpus() == 0
    assert world.decisions["8b-0"].is_idle
    world.services["8b-0"].held = 1
    assert world.run(TICK_S).gpus() == 1


def test_a_full_pool_crowds_its_hosts_and_names_who_is_left_out():
    world = World(quiet(3, "32b", presence=0.5), [pool(maxGPUs=1)]).run(600)
    [left_out] = [it for it in world.decisions.values() if not it.places]
    assert "Raise maxGPUs or hostMemoryPerGPU" in left_out.shortfall
    moves, said = world.moves, world.decisions
    world.run(600)
    assert (world.gpus(), world.moves, world.decisions) == (1, moves, said)


def test_a_host_has_its_highest_guests_priority():
    world = World([Service("research", shares=False, priority=5)], [pool(maxGPUs=1)]).run(60)
    world.services["low"] = Service("low")
    world.run(60)
    assert world.decisions["low"].contention.yields_to == ("team/research",)
    world.services["prod"] = Service("prod", priority=9)
    world.run(180)
    assert set(world.hosts["h100-0"].guests) == {"low", "prod"}
    assert world.decisions["research"].contention.yields_to == ("team/prod",)
    world.services["urgent"] = Service("urgent", shares=False, priority=10)
    world.run(90)
    assert (world.hosts, world.serves("urgent")) == ({}, True)
    assert world.decisions["prod"].contention.yields_to == ("team/urgent",)


def test_a_host_that_cannot_start_gives_back_the_gpu_that_it_took():
    world = World([Service("research", shares=False)], [pool(maxGPUs=1)]).run(60)
    world.services["prod"], world.without_nodes = Service("prod", priority=9), {"h100"}
    assert not world.run(120).serves("research")
    assert world.run(600).serves("research")


def test_hosts_count_in_a_namespaces_ceiling():
    pools = [pool(quotas=[{"namespace": "team", "maxGPUs": 2}])]
    assert World(quiet(8, "32b"), pools).run(120).gpus() == 2


def test_models_that_fill_a_pool_start_to_share_it_for_one_that_has_nothing():
    world = World(quiet(3, shares=False), [pool(maxGPUs=2)]).run(60)
    for each in world.services.values():
        each.shares = True
    world.run(1200)
    all_serve(world)()
    assert world.gpus() == 1


def test_guests_leave_a_node_before_it_goes_and_a_pool_that_has_none():
    world = World(quiet(2), [pool(), pool("dear", price=5)])
    world.without_nodes = {"h100"}
    assert set(world.run(120).hosts) == {"dear-0"}
    world.hosts["dear-0"] = replace(world.hosts["dear-0"], is_leaving=True)
    assert set(world.run(120, all_serve(world)).hosts) == {"dear-1"}


def test_the_only_host_stays_pending_for_a_node_autoscaler():
    world = World(quiet(2))
    world.without_nodes = {"h100"}
    assert world.run(900).hosts["h100-0"].created_at == TICK_S


def test_an_engine_that_keeps_failing_gets_a_gpu_to_itself():
    world = World(quiet(2)).run(60)
    world.hosts["h100-0"] = replace(world.hosts["h100-0"], failing=["8b-0"])
    world.run(900)
    assert world.services["8b-0"].pods
    assert set(world.hosts["h100-0"].guests) == {"8b-1"}


def random_world(seed):
    source, services = random.Random(seed), []
    for number in range(source.randint(3, 6)):
        presence = source.choice([0, 0.01, 0.05, 0.3, 1])
        size = source.choice(["1b", "8b", "32b"])
        services.append(Service(f"m{number}", size, presence, presence / 2))
    pools = [pool(maxGPUs=source.choice([3, 100])), pool("l40s", "L40S", 1.5, maxGPUs=2)]
    return World(services, pools[: source.randint(1, 2)], seed)


@pytest.mark.parametrize("seed", range(3))
def test_limits_and_memory_hold_and_steady_load_and_a_restart_move_nothing(seed):
    world, has_served = random_world(seed), set()

    def check():
        for each in world.pools:
            assert sum(it.pool == each.name for it in world.hosts.values()) <= each.spec.max_gpus
        for host in world.hosts.values():
            prints = {name: world.sharing(name).footprints[host.pool] for name in host.guests}
            asleep = sum(each.asleep_share for each in prints.values())
            [site] = [it for it in world.sites if it.name == host.pool]
            for name, each in prints.items():
                assert host.guests[name] + asleep - each.asleep_share <= 1 + 1e-9
                assert sum(it.host_bytes for it in prints.values()) <= host_bytes(site, each)
        serving = set(filter(world.serves, world.services))
        assert has_served <= serving
        has_served.update(serving)

    moves = world.run(3600, check).moves
    world.run(600, check).restart()
    assert world.run(600, check).moves == moves
    world.state = {}
    assert world.run(120, check).moves == moves
