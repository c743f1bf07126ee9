"""Carries out the plan, and tells the gateway which replicas are ready."""

import asyncio
import dataclasses
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import httpx

from tokenyard.laptop.adapters import keep_warm
from tokenyard.laptop.console import say, warn
from tokenyard.laptop.desired_state import DesiredState, ReplicaTemplate
from tokenyard.laptop.fleet_snapshot import fleet_snapshot
from tokenyard.laptop.host_plan import HostKey
from tokenyard.laptop.processes.caches import LocalCaches
from tokenyard.laptop.processes.command_lines import CommandLines
from tokenyard.laptop.processes.host import LocalHost
from tokenyard.laptop.processes.replica import LocalReplica
from tokenyard.laptop.replica_plan import ReplicaPlan, plan_replicas
from tokenyard_core.specs import Model
from tokenyard_core.waiting import wait_at_most
from tokenyard_core.wire.demand.polling import POLL_S, DemandFeed
from tokenyard_core.wire.gpu_findings import Finding
from tokenyard_core.wire.overview import ScalingDecision
from tokenyard_gateway.discovery.source import Publish, ServedModel


class Supervisor:
    """The owner of every local process, and the gateway's FleetSource. `tokenyard up` has one.

    The engines live in `supervise`, not in `run`, so that they outlast the gateway's drain.
    """

    def __init__(
        self, desired: DesiredState, logs: Path, on_serving: Callable[[Model], None]
    ) -> None:
        self.desired = desired
        self._plan = ReplicaPlan()
        self._explanations: dict[str, ScalingDecision] = {}
        self._logs = logs
        self.caches = LocalCaches(logs)
        self._commands = CommandLines(logs, self.caches)
        self._fleet: list[ServedModel] = []
        self._adapter_commits: Mapping[str, str] = {}
        self._on_serving = on_serving
        self._changed = asyncio.Event()
        self._publish: Publish | None = None
        self.replicas: dict[str, LocalReplica] = {}
        self._hosts: dict[HostKey, LocalHost] = {}
        self._holders = dict(desired.served)
        """Also the last holders of names that were given up, whose replicas may still serve."""
        self._announced: set[str] = set()
        self.gpu_faults: dict[str, Sequence[Finding]] = {}
        """By replica. Only drills cause any, and each ends with its drill."""
        self.plan_lock = asyncio.Lock()
        """Nothing is scaled, started or retired while someone else holds it."""
        self._numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))

    def apply(self, desired: DesiredState) -> None:
        self.desired = desired
        self._holders |= desired.served
        self._changed.set()

    def replace(self, name: str) -> None:
        """It gets no more requests and drains, while the plan starts another."""
        self.replicas.pop(name).retire()
        self._publish_fleet()
        self._changed.set()

    async def run(self, publish: Publish) -> None:
        self._publish = publish
        self._changed.set()
        await asyncio.Future()

    async def supervise(self, feed: DemandFeed) -> None:
        """Until cancelled, and then stops every engine."""
        # Loopback traffic must not go to a proxy named in the environment.
        async with httpx.AsyncClient(trust_env=False) as client, asyncio.TaskGroup() as tasks:
            self._publish_fleet()
            tasks.create_task(feed.run(client, self._changed.set))
            tasks.create_task(self.caches.run())
            key = self._commands.engine_key
            tasks.create_task(keep_warm(lambda: (self.desired, self._fleet), feed, key, self._pin))
            while True:
                await wait_at_most(self._changed, POLL_S)
                self._changed.clear()
                if feed.was_asked:
                    async with self.plan_lock:
                        await self._carry_out_plan(feed, client, tasks)

    async def _carry_out_plan(
        self, feed: DemandFeed, client: httpx.AsyncClient, tasks: asyncio.TaskGroup
    ) -> None:
        desired, now = self.desired, time.time()
        self.caches.apply(desired.shards)
        running = {each.state: each.template for each in self.replicas.values()}
        demand = {
            name: {feed.identity: feed.demand_for(role.demand_name)}
            for name, role in desired.roles.items()
        }
        guests = {key: it.state for host in self._hosts.values() for key, it in host.guests.items()}
        plan = await asyncio.to_thread(
            plan_replicas, desired, running, demand, self._plan, now, guests
        )
        self._report_decisions(plan, now)
        self._plan = plan
        for name in plan.retire:
            self.replicas.pop(name).retire()
        for each in plan.unhealthy:
            fault = "is far slower than its peers" if each.is_slow else "fails its requests"
            warn(f"{each.pod.name}: it {fault}; replacing it")
            self.replace(each.pod.name)
        for template in plan.start:
            replica = self._new_replica(template, client)
            self.replicas[replica.name] = replica
            tasks.create_task(replica.run())
        self._seat_guests(plan, client, tasks)
        self._publish_fleet()

    def _seat_guests(
        self, plan: ReplicaPlan, client: httpx.AsyncClient, tasks: asyncio.TaskGroup
    ) -> None:
        for guest in plan.guests:
            if (host := self._hosts.get(guest.host)) is None:
                name = f"{guest.host.group.replace('/', '.')}-{guest.host.name}"
                folder = self._logs / self._numbered(f"{name}.host")
                host = LocalHost(name, folder, self._commands, client, self._changed.set)
                self._hosts[guest.host] = host
                tasks.create_task(host.run())
            if guest not in host.guests:
                host.add(guest, self._numbered(guest.template.model))
        prices = {pool.name: pool.price_per_hour for pool in self.desired.pools}
        for key, host in self._hosts.items():
            for guest in host.guests.keys() - plan.guests:
                host.remove(guest)
            host.apply(prices.get(key.pool))
        self._hosts = {key: host for key, host in self._hosts.items() if host.guests}

    def _report_decisions(self, plan: ReplicaPlan, now: float) -> None:
        for name, decision in plan.decisions.items():
            last, why = self._plan.decisions.get(name), decision.explanation
            if last is None or why != last.explanation:
                self._explanations[name] = ScalingDecision(now, why.reason, why.message)
                if last and why.reason != "Fixed":
                    say(f"{name}: {why.reason}: {why.message}")
            if decision.shortfall and decision.shortfall != (last and last.shortfall):
                warn(f"note: {name}: {decision.shortfall}")

    def _new_replica(self, template: ReplicaTemplate, client: httpx.AsyncClient) -> LocalReplica:
        name = self._numbered(template.model)
        log = self._logs / f"{name}.log"
        return LocalReplica(name, template, log, self._commands, client, self._changed.set)

    def _numbered(self, name: str) -> str:
        stem = name.replace("/", ".").replace("#", "-")
        return f"{stem}-{next(self._numbers[stem])}"

    def _pin(self, adapter_commits: Mapping[str, str]) -> None:
        if adapter_commits != self._adapter_commits:
            self._adapter_commits = adapter_commits
            self._publish_fleet()

    def _publish_fleet(self) -> None:
        if self._publish is None:
            return
        adapters = {
            name: [it.at_commit(self._adapter_commits.get(it.ref.engine_name)) for it in declared]
            for name, declared in self.desired.adapters.items()
        }
        guests = (each for host in self._hosts.values() for each in host.guests.values())
        self._fleet = fleet_snapshot(
            dataclasses.replace(self.desired, adapters=adapters),
            self._holders,
            [*self.replicas.values(), *guests],
            self._plan.decisions,
            self._explanations,
        )
        desired, faults = self.desired, dict(self.gpu_faults)
        self._publish(self._fleet, desired.tenants, desired.routes, faults, desired.declared_pools)
        for model in self._fleet:
            if model.backends and model.name not in self._announced:
                self._announced.add(model.name)
                self._on_serving(self._holders[model.name])
