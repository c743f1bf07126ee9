"""One request from its bytes to its account: parse it, then offer it to each model in turn."""

import asyncio

from tokenyard_gateway.errors import INTERNAL_ERROR, GatewayError, bad_request, unavailable
from tokenyard_gateway.fleet.catalogue import Catalogue
from tokenyard_gateway.protocol.endpoints import STORED_RESPONSE, Api, Endpoint
from tokenyard_gateway.protocol.media_urls import check_hosts
from tokenyard_gateway.protocol.request import InferenceRequest, parse_request
from tokenyard_gateway.proxy.accounting import Account, Accountant, Charge
from tokenyard_gateway.proxy.exchange import Exchange
from tokenyard_gateway.proxy.gathered import exchange_for
from tokenyard_gateway.proxy.keep_alive import KeptAliveSink, OpenStreams
from tokenyard_gateway.proxy.lifecycle import Destination, Outcome, State
from tokenyard_gateway.proxy.sink import Sink
from tokenyard_gateway.proxy.stored_responses import StoredResponse, StoredResponses, check_storable
from tokenyard_gateway.routing.types import ServiceTier
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.tenancy.caller import Caller
from tokenyard_gateway.transport.server.messages import HttpRequest

_STOPPING = unavailable("shutting_down", "The gateway stopped before the answer was complete.")


class Dispatcher:
    """Runs all of a gateway's inference requests, each in its caller's task."""

    def __init__(self, settings: Settings, catalogue: Catalogue, accountant: Accountant) -> None:
        self.is_stopping = False
        """From then on, a cancelled request was cancelled by the gateway and not by its client."""
        self._settings = settings
        self._catalogue = catalogue
        self._accountant = accountant
        self._stored = StoredResponses()
        self._streams = OpenStreams(settings.keep_alive_s)
        self._clock = asyncio.get_running_loop().time

    async def infer(
        self,
        endpoint: Endpoint,
        http: HttpRequest,
        sink: Sink,
        caller: Caller,
        tier: ServiceTier = ServiceTier.ONLINE,
        charge: Charge | None = None,
    ) -> None:
        """Ends the sink, or raises `GatewayError` if no model's turn could end it."""
        account = self._accountant.open(endpoint, http, charge)
        request = stream = None
        try:
            request = parse_request(endpoint, http, caller, self._clock(), tier)
            names = self._catalogue.destinations(request)
            if request.tier is ServiceTier.FLEX and http.memory:
                http.memory.check_spare(http.held_bytes)
            if caller.tracker:
                model = self._catalogue.first_served(names)
                await self._accountant.enter_budget(account, request, caller.tracker, model)
            if caller.quota:
                await self._accountant.reserve(account, request, caller.quota, sink)
            if _asks_for_stream(request):
                stream = KeptAliveSink(sink, request)
                self._streams.add(stream)
            await self._try_models(request, names, stream or sink, account)
        except GatewayError as error:
            self._accountant.record_refusal(account, endpoint, caller.name, error)
            if not (stream and stream.has_sent_head):
                raise
            stream.refuse(error)
        finally:
            if stream:
                self._streams.remove(stream)
            self._accountant.close(account)
            # A failed attempt's traceback is a cycle, which would keep the body until collected.
            if request and (body := request.body or request.form):
                body.release()

    async def fetch_stored(
        self, response_id: str, http: HttpRequest, sink: Sink, caller: Caller
    ) -> None:
        models = self._catalogue.models
        stored = await self._stored.find(response_id, models.values(), caller)
        request = parse_request(STORED_RESPONSE, http, caller, self._clock())
        to = Destination(stored.model, models[stored.model], None, request.arrived_at, stored.pod)
        exchange = Exchange(request, to, sink, self._settings, stored.renames)
        try:
            await self._run(exchange)
        finally:
            self._accountant.record_fetch(stored, exchange.outcome())

    async def _try_models(
        self, request: InferenceRequest, names: list[str], sink: Sink, account: Account
    ) -> None:
        only_pod = None
        if request.endpoint.api is Api.RESPONSES:
            names, only_pod = await self._follow_stored(request, names)
            if isinstance(sink, KeptAliveSink):
                specs = (self._catalogue.resolve(name)[0].spec for name in names)
                sink.may_be_stored = any(map(request.stores_response, specs))
        began_at = request.arrived_at
        may_come_back = True
        while True:
            name, *names = names
            is_fallback = bool(account.records)
            try:
                model, adapter = self._catalogue.resolve(name)
                to = Destination(name, model, adapter, began_at, only_pod, bool(names), is_fallback)
                _check_fit(request, to, self._settings)
            except GatewayError as unfit:
                if not names and is_fallback:
                    # A model that could take it has failed, so it is worth sending again.
                    message = f"No model could answer for '{request.model}'. {unfit.message}"
                    raise unavailable("no_ready_pod", message) from None
                if not names:
                    raise
            else:
                outcome = await self._try_model(request, to, sink, account)
                if outcome.state is not State.FELL_BACK:
                    return
                # If the rest fail too, the first model that was only busy is worth waiting for.
                if outcome.status == 429 and may_come_back:
                    names.append(name)
                    may_come_back = False
            began_at = self._clock()

    async def _try_model(
        self, request: InferenceRequest, to: Destination, sink: Sink, account: Account
    ) -> Outcome:
        exchange = exchange_for(request, to, sink, self._settings)
        try:
            await self._run(exchange)
        finally:
            outcome = exchange.outcome()
            self._accountant.record(account, request, outcome)
            pod = outcome.pod if request.stores_response(to.model.spec) else None
            if pod and outcome.state is not State.FELL_BACK:
                is_charged = outcome.usage is not None
                stored = StoredResponse(
                    to.model.name, pod, exchange.renames, is_charged, to.name, request.caller
                )
                self._stored.remember(exchange.response_json, stored)
        return outcome

    async def _run(self, exchange: Exchange) -> None:
        """If it is interrupted, tell the client why, unless that is because it has left."""
        try:
            await exchange.run()
        except asyncio.CancelledError:
            if self.is_stopping:
                exchange.fail(_STOPPING)
            raise
        except Exception:
            exchange.fail(INTERNAL_ERROR)
            raise

    async def _follow_stored(
        self, request: InferenceRequest, names: list[str]
    ) -> tuple[list[str], str | None]:
        """A response that follows a stored one has one model and one pod to go to."""
        assert request.body is not None
        previous = request.body.get("previous_response_id")
        models = {name: self._catalogue.resolve(name)[0] for name in names}
        if not (previous and any(model.spec.stored_responses for model in models.values())):
            return names, None
        stored = await self._stored.find(str(previous), models.values(), request.caller)
        able = [name for name, model in models.items() if model.name == stored.model]
        return [stored.destination if stored.destination in able else able[0]], stored.pod


def _asks_for_stream(request: InferenceRequest) -> bool:
    if request.form:
        return request.form.asks_for_stream()
    return request.streamed and request.endpoint.api is not Api.OTHER


def _check_fit(request: InferenceRequest, to: Destination, settings: Settings) -> None:
    if request.prompt.media_hosts and not to.model.spec.guards_media:
        check_hosts(request.prompt.media_hosts, settings.media_hosts, to.name)
    needs_guard = request.endpoint.needs_guard_for_salt and request.caller.is_tenant
    if needs_guard and not to.model.spec.guards_media:
        message = f"The engine of '{to.name}' cannot keep tenants' caches apart on this route."
        raise bad_request(f"{message} Use /v1/embeddings.")
    if request.caller.tracker and not to.model.is_priced:
        message = (
            f"The tenant '{request.caller.name}' has a budget, and '{to.name}' runs on GPUs that "
            "have no price. Set pricePerHour in its GPUPools."
        )
        raise GatewayError(403, "model_not_priced", message)
    if to.adapter and request.body is None:
        raise bad_request("This endpoint takes no adapter; name its base model.", "model")
    if request.endpoint.api is Api.RESPONSES and request.body is not None:
        check_storable(request.body, to.model, to.name)
