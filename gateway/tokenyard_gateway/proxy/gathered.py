"""An unstreamed flex or batch request, asked for as a stream so that an eviction loses nothing."""

from collections.abc import Iterable

from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.fleet.pod import POD_HEADER
from tokenyard_gateway.protocol.endpoints import Api
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.protocol.streams.gathering import AnswerAssembler, as_stream
from tokenyard_gateway.proxy.exchange import Exchange
from tokenyard_gateway.proxy.lifecycle import Destination, Outcome, State
from tokenyard_gateway.proxy.sink import Sink
from tokenyard_gateway.settings import Settings

_JSON = b"content-type", b"application/json"
_NOT_A_STREAM = 502


def exchange_for(
    request: InferenceRequest, to: Destination, sink: Sink, settings: Settings
) -> Exchange:
    is_background = request.tier and not request.stores_response(to.model.spec)
    if is_background and (streamed := as_stream(request)):
        return _GatheredExchange(request, streamed, to, sink, settings)
    return Exchange(request, to, sink, settings)


class _GatheredExchange(Exchange):
    """Its client has seen nothing, so an answer that cannot be continued is asked for again."""

    def __init__(
        self,
        request: InferenceRequest,
        streamed: InferenceRequest,
        to: Destination,
        sink: Sink,
        settings: Settings,
    ) -> None:
        self._asked, self._client = request, sink
        self._gatherer = _GatheringSink(request.endpoint.api, sink)
        self._again: Exchange | None = None
        super().__init__(streamed, to, self._gatherer, settings)

    async def run(self) -> None:
        await super().run()
        if self._state is not State.FELL_BACK and not self._client.ended:
            self._again = Exchange(
                self._asked, self._to, self._client, self._settings, attempts=self._attempts
            )
            await self._again.run()

    def fail(self, error: GatewayError) -> None:
        if self._again:
            self._again.fail(error)
        elif error.code != "stream_cut":
            self._gatherer.status = 0
            super().fail(error)

    def outcome(self) -> Outcome:
        return self._again.outcome() if self._again else super().outcome()

    def _may_stop(self) -> bool:
        return True


class _GatheringSink:
    """Passes on a whole answer or a refusal, and nothing of a stream that holds neither."""

    def __init__(self, api: Api, client: Sink) -> None:
        self.status = 0
        self.header_lines = client.header_lines
        self.ended = False
        self._client = client
        self._gathering = AnswerAssembler(api)
        self._headers = [_JSON]

    def whole(self, status: int, headers: Iterable[tuple[bytes, bytes]], body: bytes) -> None:
        if status != _NOT_A_STREAM:
            self.status, self.ended = status, True
            self._client.whole(status, headers, body)

    def refuse(self, error: GatewayError) -> None:
        self.status, self.ended = error.status, True
        self._client.refuse(error)

    def start(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.status = 200
        self._headers = [_JSON, *(each for each in headers if each[0] == POD_HEADER)]

    def write(self, data: bytes) -> None:
        self._gathering.feed(data)

    def end(self, data: bytes) -> None:
        self._gathering.feed(data)
        if body := self._gathering.body():
            self.whole(200, self._headers, body)

    def abort(self) -> None:
        """The client has been sent nothing that it must be warned of."""
