"""Checks a batch's requests, and puts them in order. It keeps where each is, and none of its text.

Requests are sorted by the router's own hashes of their prompts. Each hash covers all the text
before it, so prompts that share a prefix come out together, and those that share more, closer.
"""

from array import array
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import xxhash

from tokenyard_gateway.batches.input_file import OTHER_FORMAT, Line, LineSplitter, read_request
from tokenyard_gateway.batches.records import Problem
from tokenyard_gateway.errors import GatewayError, bad_request
from tokenyard_gateway.fleet.catalogue import Catalogue
from tokenyard_gateway.pacing import paced
from tokenyard_gateway.protocol.endpoints import POST_ENDPOINTS
from tokenyard_gateway.protocol.request import InferenceRequest, parse_request
from tokenyard_gateway.tenancy.caller import Caller
from tokenyard_gateway.transport.server.body_memory import BodyMemory
from tokenyard_gateway.transport.server.messages import HttpRequest

MAX_REQUESTS = 50_000
MAX_PROBLEMS = 100

_USUAL_OUTPUT_TOKENS = 256
_MAX_NAMES = 64
_MAX_NAME_CHARS = 256


@dataclass(slots=True)
class Lane:
    """A batch's requests for one model, which do not wait for those of another."""

    model: str
    order: "array[int]" = field(default_factory=lambda: array("I"))
    output_tokens: int = 0
    """An estimate, in all."""


@dataclass(slots=True)
class Plan:
    """Its arrays have an item for each request of the file. Lanes have only those left to do."""

    encoding: str = "utf-8"
    starts: "array[int]" = field(default_factory=lambda: array("I"))
    sizes: "array[int]" = field(default_factory=lambda: array("I"))
    prompt_tokens: "array[int]" = field(default_factory=lambda: array("I"))
    lanes: dict[str, Lane] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    """Of the models, adapters and routes that it asks for, up to a limit."""
    problems: list[Problem] = field(default_factory=list)


class Planner:
    """Makes one `Plan`. With `done`, the batch has been checked before, and is being carried on."""

    def __init__(
        self,
        endpoint: str,
        caller: Caller,
        catalogue: Catalogue,
        memory: BodyMemory,
        done: bytearray | None = None,
    ) -> None:
        self._endpoint = endpoint
        self._caller = caller
        self._catalogue = catalogue
        self._memory = memory
        self._done = done
        self._plan = Plan()
        self._line_of_id: dict[int, int] = {}
        self._sort_keys: dict[int, bytes] = {}

    async def read(self, pieces: AsyncIterator[bytes]) -> Plan:
        plan, splitter = self._plan, LineSplitter(self._memory.max_body_bytes)
        try:
            async for line in lines_of(pieces, splitter):
                plan.encoding = splitter.encoding
                if len(plan.starts) == MAX_REQUESTS:
                    message = f"A batch may have {MAX_REQUESTS:,} requests. Split the file here."
                    plan.problems.append(Problem("too_many_requests", message, None, line.number))
                    break
                self._add(line)
                is_other_format = plan.problems and plan.problems[0].code == OTHER_FORMAT
                if is_other_format or len(plan.problems) == MAX_PROBLEMS:
                    break
        except GatewayError as error:
            if error.status >= 500:
                raise
            plan.problems.append(Problem(error.code, error.message, None, splitter.number))
        if not (plan.starts or plan.problems):
            plan.problems.append(Problem("empty_file", "The file has no requests."))
        for lane in plan.lanes.values():
            lane.order = array("I", sorted(lane.order, key=self._sort_keys.__getitem__))
        return plan

    def _add(self, line: Line) -> None:
        plan, index = self._plan, len(self._plan.starts)
        plan.starts.append(line.start)
        plan.sizes.append(len(line.data))
        plan.prompt_tokens.append(0)
        if self._done is not None and self._done[index]:
            return
        model, key, output_tokens = "", b"", 0
        try:
            request = self._parse(line)
            plan.prompt_tokens[index] = request.guess_prompt_tokens()
            if request.endpoint.prompt_fields:
                output_tokens = request.route.max_output_tokens or _USUAL_OUTPUT_TOKENS
            name = self._catalogue.destinations(request)[0]
            model = self._catalogue.resolve(name)[0].name
            hashes = array("I", [it & 0xFFFFFFFF for it in request.route.blocks])
            key = xxhash.xxh32_digest(name.encode()) + hashes.tobytes()
            if len(plan.names) < _MAX_NAMES:
                plan.names.add((request.model or name)[:_MAX_NAME_CHARS])
        except GatewayError as error:
            # Otherwise it is sent all the same, and what is still wrong then is its result.
            if error.status < 500 and self._done is None:
                plan.problems.append(Problem(error.code, error.message, error.param, line.number))
        lane = plan.lanes.get(model) or plan.lanes.setdefault(model, Lane(model))
        lane.order.append(index)
        lane.output_tokens += output_tokens
        self._sort_keys[index] = key

    def _parse(self, line: Line) -> InferenceRequest:
        custom_id, body = read_request(line.data, self._plan.encoding, self._endpoint)
        first = self._line_of_id.setdefault(
            xxhash.xxh3_128_intdigest(custom_id.encode()), line.number
        )
        if first != line.number:
            message = f"Line {first} has the custom_id '{custom_id}' too. Each must be unique."
            raise GatewayError(400, "duplicate_custom_id", message, param="custom_id")
        http = HttpRequest(b"", "POST", self._endpoint, b"", {}, body, self._memory)
        try:
            request = parse_request(POST_ENDPOINTS[self._endpoint], http, self._caller)
        finally:
            http.count(-http.held_bytes)
        assert request.body is not None
        for name in "stream", "background":
            if request.body.get(name):
                raise bad_request(f"A batch's answers are whole. Leave '{name}' out.", name)
        if request.asks_for_bytes:
            raise bad_request("A batch's answers are JSON. Use base64.", "encoding_format")
        return request


async def lines_of(pieces: AsyncIterator[bytes], splitter: LineSplitter) -> AsyncIterator[Line]:
    async for piece in pieces:
        async for line in paced(splitter.feed(piece)):
            yield line
    for line in splitter.end():
        yield line
