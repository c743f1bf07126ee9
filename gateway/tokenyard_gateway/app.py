"""The public port. Inference goes to the `Dispatcher`, files to `batches`, the rest to FastAPI."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenyard_core.specs import GPUPool, ModelRoute, Tenant
from tokenyard_core.wire.gpu_findings import Finding
from tokenyard_gateway.batches import api as batch_api
from tokenyard_gateway.batches.sending import SendContext
from tokenyard_gateway.batches.uploads import MAX_FORM_BYTES
from tokenyard_gateway.batches.worker import Worker
from tokenyard_gateway.discovery.source import ServedModel
from tokenyard_gateway.fleet.catalogue import Catalogue
from tokenyard_gateway.protocol.endpoints import POST_ENDPOINTS
from tokenyard_gateway.proxy.accounting import Accountant
from tokenyard_gateway.proxy.dispatch import Dispatcher
from tokenyard_gateway.proxy.models_api import model_routes
from tokenyard_gateway.proxy.stored_responses import RESPONSE_ID
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.telemetry.metrics import Metrics
from tokenyard_gateway.telemetry.request_log import RequestLog
from tokenyard_gateway.tenancy.api_keys import UnverifiedError
from tokenyard_gateway.tenancy.budgets import Budgets
from tokenyard_gateway.tenancy.caller import UNRESTRICTED
from tokenyard_gateway.tenancy.directory import Directory
from tokenyard_gateway.tenancy.quotas.gate import QuotaGate
from tokenyard_gateway.tenancy.usage.bill import Bill
from tokenyard_gateway.tenancy.usage.peers import FindPeers
from tokenyard_gateway.tenancy.usage.recorder import UsageRecorder
from tokenyard_gateway.transport.server.asgi import through_asgi
from tokenyard_gateway.transport.server.body_memory import UNVERIFIED, BodyMemory
from tokenyard_gateway.transport.server.body_stream import BodyStream
from tokenyard_gateway.transport.server.cors import Cors, is_preflight
from tokenyard_gateway.transport.server.messages import HttpReply, HttpRequest
from tokenyard_gateway.transport.server.site import Site

if TYPE_CHECKING:
    from tokenyard_gateway.tenancy.oidc.issuers import AskCluster
    from tokenyard_gateway.tenancy.oidc.sign_in import SignIn

_CHAT_PATH = "/v1/chat/completions"
_STORED_ROUTES = {
    "GET": re.compile(rf"/v1/responses/({RESPONSE_ID})"),
    "POST": re.compile(rf"/v1/responses/({RESPONSE_ID})/cancel"),
}


class Gateway:
    """The parts of one gateway process, wired together. `serve` makes one and runs it."""

    def __init__(
        self,
        settings: Settings,
        find_peers: FindPeers | None = None,
        ask_cluster: "AskCluster | None" = None,
    ) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.catalogue = Catalogue(settings, self.metrics)
        self.gate = QuotaGate(settings.redis_url, find_peers)
        self.recorder = UsageRecorder(settings, find_peers)
        self.request_log = RequestLog(settings)
        self.tenant_names: list[str] = []
        self.gpu_faults: Mapping[str, Sequence[Finding]] = {}
        self.pools: Sequence[GPUPool] = ()
        self.site = Site(
            handle=self._handle,
            screen=self._screen,
            on_refusal=lambda error: self.metrics.count_refusal(error.status),
            memory=BodyMemory(settings.body_memory_bytes, settings.max_body_bytes),
            body_stall_s=settings.idle_timeout_s,
            cors=Cors(settings.cors_origins) if settings.cors_origins else None,
        )
        self.bill = Bill(self.recorder, self.catalogue.costs_per_hour, self.catalogue.base_of)
        self.budgets = Budgets(self.recorder, self.gate.book)
        self.sign_in: SignIn | None = None
        if settings.oidc_issuers:
            from tokenyard_gateway.tenancy.oidc import sign_in

            self.sign_in = sign_in.SignIn(settings, ask_cluster)
        self._directory = Directory(settings, self.gate.book, self.budgets, self.sign_in)
        accountant = Accountant(self.gate, self.budgets, self.recorder, self.request_log)
        self._dispatcher = Dispatcher(settings, self.catalogue, accountant)
        self._other_routes = model_routes(self.catalogue, self._directory, lambda: self.ready)
        self.batches: Worker | None = None
        if url := settings.files_url:
            sending = SendContext(
                self._dispatcher, self.catalogue, self._directory, self.site.memory
            )
            self.batches = Worker(url, settings.files_limit_bytes, sending, self.recorder)

    @property
    def ready(self) -> bool:
        is_joining = self.gate.book.is_joining(self.gate.now())
        return self.catalogue.loaded and not (is_joining or self.site.draining)

    def publish(
        self,
        models: Sequence[ServedModel],
        tenants: Sequence[Tenant] = (),
        routes: Sequence[ModelRoute] = (),
        gpu_faults: Mapping[str, Sequence[Finding]] = {},
        pools: Sequence[GPUPool] = (),
        *,
        is_partial: bool = False,
    ) -> None:
        self.tenant_names = [tenant.name for tenant in tenants]
        self.gpu_faults = gpu_faults
        self.pools = pools
        self._directory.update(tenants)
        self.catalogue.is_partial = is_partial
        self.catalogue.publish(models, routes)

    async def chat_as_admin(self, request: HttpRequest, reply: HttpReply) -> None:
        await self._dispatcher.infer(
            POST_ENDPOINTS[_CHAT_PATH], replace(request, path=_CHAT_PATH), reply, UNRESTRICTED
        )

    def abandon_requests(self) -> None:
        """End every open request with an error that its client can see."""
        self._dispatcher.is_stopping = True
        for task in self.site.answering:
            task.cancel()

    def _screen(self, request: HttpRequest) -> str | None:
        is_open = request.path == "/health" or (self.site.cors and is_preflight(request))
        # A body that needed no key would let anyone take memory.
        if is_open and not request.announces_body:
            request.needs_key = False
            return None
        try:
            caller = self._directory.identify(request.headers)
            tenant = caller.name if caller.is_tenant else None
        except UnverifiedError as unverified:
            assert self.sign_in
            # At once, so that a retry succeeds if there is no room for this one to wait.
            self.sign_in.issuers.ask(unverified.issuer)
            tenant = UNVERIFIED
        if request.path == batch_api.UPLOAD_PATH and request.method == "POST":
            request.stream = BodyStream(MAX_FORM_BYTES)
        return tenant

    async def _ask_issuer(self, request: HttpRequest) -> None:
        """The first token that a new key has signed waits. Raises if it is still no good."""
        try:
            self._directory.identify(request.headers)
        except UnverifiedError as unverified:
            assert self.sign_in
            await self.sign_in.issuers.refresh(unverified.issuer)
            self._directory.identify(request.headers)

    async def _handle(self, request: HttpRequest, reply: HttpReply) -> None:
        # The key is looked up again, since it may have been revoked while the body arrived.
        method, path, identify = request.method, request.path, self._directory.identify
        if request.tenant == UNVERIFIED:
            await self._ask_issuer(request)
        if method == "POST" and (endpoint := POST_ENDPOINTS.get(path)):
            await self._dispatcher.infer(endpoint, request, reply, identify(request.headers))
        elif method in _STORED_ROUTES and (route := _STORED_ROUTES[method].fullmatch(path)):
            await self._dispatcher.fetch_stored(route[1], request, reply, identify(request.headers))
        elif self.site.cors and is_preflight(request):
            reply.whole(200, self.site.cors.preflight_headers(request), b"")
        elif route := batch_api.ROUTE.fullmatch(path):
            await batch_api.answer(self.batches, route, request, reply, identify(request.headers))
        else:
            await through_asgi(self._other_routes, request, reply)
