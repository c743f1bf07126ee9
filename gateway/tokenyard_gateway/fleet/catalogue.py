"""Every model that the gateway serves, kept in step with the fleet's snapshots."""

import asyncio
import bisect
import difflib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenyard_core.model_routes import RouteTable
from tokenyard_core.specs import ModelRoute
from tokenyard_core.wire.demand import prefill_name
from tokenyard_gateway.discovery.source import ServedAdapter, ServedModel
from tokenyard_gateway.errors import GatewayError, bad_request, unavailable
from tokenyard_gateway.fleet.kv_follower import CacheFollower
from tokenyard_gateway.fleet.leases.hosts import HostClients
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.monitor import PodMonitor
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.fleet.wake_calls import WakeCalls
from tokenyard_gateway.pacing import Turnstile
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.telemetry.metrics import Metrics
from tokenyard_gateway.tenancy.caller import Caller

if TYPE_CHECKING:
    from tokenyard_gateway.fleet.peer_sync import PeerLink

_MAX_SCRAPES_PER_S = 200
_MAX_QUOTED_CHARS = 200
_UPDATE_TURN_S = 0.005
_NAMES_COMPARED = 200


class Catalogue:
    """The served names, and the tasks that watch their pods. A gateway has one for its life."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.models: dict[str, LiveModel] = {}
        self.adapters: dict[str, tuple[LiveModel, ServedAdapter | None]] = {}
        """With None for one that is preloaded, and so needs no lease."""
        self.roles: dict[str, LiveModel] = {}
        """All that has pods: the models, and their prefill roles under `prefill_name`."""
        self.routes = RouteTable()
        self.loaded = False
        self.is_partial = False
        """A name that is unknown may be that of a backend that has not answered yet."""
        self.wake_calls = WakeCalls()
        self._settings = settings
        self._metrics = metrics
        self._monitors: dict[Pod, asyncio.Task[None]] = {}
        self._unapplied: dict[str, ServedModel] = {}
        self._next_turn: asyncio.TimerHandle | None = None
        self._polls = Turnstile(0.5 / _MAX_SCRAPES_PER_S)
        self._leases: set[asyncio.Task[None]] = set()
        self._hosts = HostClients(settings.connect_timeout_s)
        self.peers: PeerLink | None = None
        self._sharing: list[asyncio.Task[None]] = []
        if settings.redis_url:
            from tokenyard_gateway.fleet import peer_sync

            self.peers = peer_sync.PeerLink(settings.redis_url, self.roles)
            self._sharing.append(asyncio.create_task(self.peers.run()))

    def publish(self, models: Sequence[ServedModel], routes: Sequence[ModelRoute] = ()) -> None:
        specs = {spec.name: spec for spec in models}
        specs |= {prefill_name(spec.name): spec.prefill for spec in models if spec.prefill}
        for key in self.roles.keys() - specs.keys():
            gone = self.roles.pop(key)
            gone.update(replace(gone.spec, backends=(), may_sleep=False, longest_context_tokens=0))
            self._metrics.forget(key)
        self._unapplied = {}
        for key, spec in specs.items():
            if role := self.roles.get(key):
                if role.spec is not spec:
                    self._unapplied[key] = spec
            else:
                metrics = self._metrics.for_model(key)
                self.roles[key] = LiveModel(spec, self._settings, metrics, self.wake_calls)
        self.models = {spec.name: self.roles[spec.name] for spec in models}
        self.adapters = {}
        for name, model in self.models.items():
            model.prefill = self.roles.get(prefill_name(name))
            self.adapters |= dict.fromkeys(specs[name].preloaded_adapters, (model, None))
            for adapter in specs[name].adapters:
                self.adapters[adapter.ref.name] = model, adapter
        self.routes = RouteTable(routes)
        self._apply_updates()
        self.loaded = True

    def _apply_updates(self) -> None:
        """An edit of a pool changes every model, so what does not fit in one turn is put off."""
        if self._next_turn:
            self._next_turn.cancel()
        turn_ends_at = time.thread_time() + _UPDATE_TURN_S
        while self._unapplied and time.thread_time() < turn_ends_at:
            key, spec = self._unapplied.popitem()
            if self.roles[key].spec == spec:
                self.roles[key].spec = spec
            else:
                self.roles[key].update(spec)
        self._watch_pods()
        if self._unapplied:
            self._next_turn = asyncio.get_running_loop().call_later(0.001, self._apply_updates)

    def destinations(self, request: InferenceRequest) -> list[str]:
        """The Models and Adapters that may answer a request, in the order to try them."""
        caller = request.caller
        if not (name := request.model):
            if len(names := self.names_for(caller)) != 1:
                if self.is_partial and not names:
                    raise unavailable("no_ready_pod", "No backend has said what it serves yet.")
                message = "Name a model in the 'model' field; GET /v1/models lists them."
                raise bad_request(message, "model")
            name = names[0]
        if name in self.models and caller.may_use(name):
            return [name]
        if found := self.behind(name, caller, request.conversation()):
            return found
        raise self.not_found(name, caller)

    def behind(self, name: str, caller: Caller, conversation: bytes = b"") -> list[str]:
        """Empty if, for this caller, there is no such name. A route grants nothing by itself."""
        is_known = name in self.models or name in self.adapters or name in self.routes.served
        if not (is_known and caller.may_use(name)):
            return []
        return list(filter(caller.may_use, self.routes.destinations(name, conversation)))

    def names_for(self, caller: Caller) -> list[str]:
        names = {*self.models, *self.adapters, *self.routes.served}
        return sorted(name for name in names if self.behind(name, caller))

    def costs_per_hour(self) -> dict[str, float]:
        return {name: cost for name, it in self.models.items() if (cost := it.known_cost_per_hour)}

    def base_of(self, adapter: str) -> str | None:
        return self.adapters[adapter][0].name if adapter in self.adapters else None

    def resolve(self, name: str) -> tuple[LiveModel, ServedAdapter | None]:
        """For a destination, which may have been deleted since it was chosen."""
        if model := self.models.get(name):
            return model, None
        if adapted := self.adapters.get(name):
            return adapted
        raise unavailable("no_ready_pod", f"The model '{name}' has just been removed.")

    def first_served(self, names: list[str]) -> LiveModel:
        """A route's destinations need not all exist."""
        served = (name for name in names if name in self.models or name in self.adapters)
        return self.resolve(next(served, names[-1]))[0]

    def not_found(self, name: str, caller: Caller) -> GatewayError:
        """The same whether or not the name exists for someone else."""
        wanted = name[:_MAX_QUOTED_CHARS]
        if self.is_partial and caller.may_use(name):
            message = f"No backend that is up serves '{wanted}', and some have not answered yet."
            return unavailable(
                "no_ready_pod", f"{message} {_advice(wanted, self.names_for(caller))}"
            )
        message = f"The model '{wanted}' does not exist. {_advice(wanted, self.names_for(caller))}"
        return GatewayError(404, "model_not_found", message, param="model")

    def _watch_pods(self) -> None:
        owners = {pod: model for model in self.roles.values() for pod in model.pods.values()}
        self._hosts.follow(owners)
        for pod in self._monitors.keys() - owners.keys():
            self._monitors.pop(pod).cancel()
        for pod in owners.keys() - self._monitors.keys():
            self._monitors[pod] = asyncio.create_task(self._watch(owners[pod], pod))
            self._keep_leases(pod)

    async def _watch(self, model: LiveModel, pod: Pod) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(PodMonitor(model, pod, self._scrape_interval_s).run(self._polls))
            tasks.create_task(CacheFollower(model, pod).run(self._polls))

    def _keep_leases(self, pod: Pod) -> None:
        """Also after the pod has left the fleet, until its last answer has ended."""
        if pod.sidecar:
            renewing = pod.sidecar.keep_leases(lambda: pod in self._monitors or pod.in_flight > 0)
            self._leases.add(task := asyncio.create_task(renewing))
            task.add_done_callback(self._leases.discard)

    def _scrape_interval_s(self) -> float:
        return max(1.0, len(self._monitors) / _MAX_SCRAPES_PER_S)

    async def close(self) -> None:
        if self._next_turn:
            self._next_turn.cancel()
        tasks = [*self._monitors.values(), *self._leases, *self._hosts.tasks, *self._sharing]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _advice(name: str, known_names: Sequence[str]) -> str:
    wanted, names = name.lower(), {known.lower(): known for known in known_names}
    # Comparing is slow, so of very many names only its neighbours in the alphabet are.
    ordered = sorted(names)
    end = max(bisect.bisect(ordered, wanted) + _NAMES_COMPARED // 2, _NAMES_COMPARED)
    close = difflib.get_close_matches(wanted, ordered[:end][-_NAMES_COMPARED:], cutoff=0.5)
    close = close or [known for known in names if wanted in known or known in wanted][:3]
    if close:
        return f"Did you mean {' or '.join(repr(names[each]) for each in close)}?"
    return "GET /v1/models lists those that do." if names else "No model is being served yet."
