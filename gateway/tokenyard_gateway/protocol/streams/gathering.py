"""Asking for an unstreamed answer as a stream, and putting it together again. No I/O.

An engine that is stopped gives nothing of an unstreamed answer, while a stream can be continued.
"""

from dataclasses import replace

import msgspec

from tokenyard_gateway.protocol.endpoints import Api
from tokenyard_gateway.protocol.json_values import Fields
from tokenyard_gateway.protocol.request import InferenceRequest
from tokenyard_gateway.protocol.streams.sse import EventSplitter, data_of

_APIS = (Api.CHAT, Api.COMPLETIONS, Api.RESPONSES)
_ONLY_WHOLE = (
    *("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "return_token_ids"),
    *("echo", "use_beam_search", "best_of", "functions", "background", "stream_options"),
)
"""What these ask for cannot be continued, or a stream gives it in another form."""
_IDENTITY = ("id", "created", "model", "service_tier", "system_fingerprint")
_TEXTS = ("content", "reasoning", "reasoning_content", "refusal")
_LAST_EVENTS = ("response.completed", "response.incomplete")


def as_stream(request: InferenceRequest) -> InferenceRequest | None:
    """None if a stream would not give the same answer."""
    body, api = request.body, request.endpoint.api
    if body is None or request.streamed or api not in _APIS or not request.route.generates:
        return None
    values = map(body.get, _ONLY_WHOLE)
    if any(it is not None and it is not False for it in values) or "logprobs" in str(
        body.get("include")
    ):
        return None
    body = body.copy()
    body.set("stream", True)
    if api is not Api.RESPONSES:
        body.set("stream_options", {"include_usage": True})
    route = replace(request.route, streamed=True)
    return msgspec.structs.replace(request, body=body, streamed=True, route=route)


class AnswerAssembler:
    """The answer so far of one request that `as_stream` made. Its sink owns it."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._splitter = EventSplitter()
        self._reply: Fields = {}
        self._ending: Fields = {}
        self._texts: dict[str, bytearray] = {}
        self._calls: dict[int, Fields] = {}
        self._is_broken = False

    def feed(self, data: bytes) -> None:
        try:
            for payload in map(data_of, self._splitter.feed(data)):
                if payload and payload != b"[DONE]":
                    self._accept(msgspec.json.decode(payload))
        except (ValueError, TypeError, LookupError, AttributeError):
            self._is_broken = True

    def body(self) -> bytes | None:
        """None unless the stream held a whole answer."""
        if self._is_broken or not (self._ending or self._api is Api.RESPONSES):
            return None
        if self._api is Api.RESPONSES:
            return msgspec.json.encode(self._reply) if self._reply else None
        texts = {name: text.decode() for name, text in self._texts.items()}
        kind, output = "text_completion", dict[str, object](text=texts.get("content", ""))
        if self._api is Api.CHAT:
            message: Fields = {"role": "assistant", "content": None if texts or self._calls else ""}
            message |= {"refusal": None, **texts}
            if self._calls:
                message["tool_calls"] = list(self._calls.values())
            kind, output = "chat.completion", {"message": message}
        choice = {"index": 0, **output, "logprobs": None, **self._ending}
        return msgspec.json.encode({"object": kind, "choices": [choice], **self._reply})

    def _accept(self, event: Fields) -> None:
        if self._api is Api.RESPONSES:
            if event.get("type") in _LAST_EVENTS:
                self._reply = event["response"]
            return
        for name in _IDENTITY:
            if event.get(name) is not None:
                self._reply.setdefault(name, event[name])
        if event.get("usage"):
            self._reply["usage"] = event["usage"]
        for choice in event["choices"]:
            self._add(choice.get("delta") or {"content": choice.get("text")})
            if choice.get("finish_reason"):
                self._ending = {it: choice.get(it) for it in ("finish_reason", "stop_reason")}

    def _add(self, delta: Fields) -> None:
        for name in _TEXTS:
            if piece := delta.get(name):
                self._texts.setdefault(name, bytearray()).extend(piece.encode())
        for piece in delta.get("tool_calls") or ():
            empty = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
            call, function = (
                self._calls.setdefault(piece["index"], empty),
                piece.get("function") or {},
            )
            call["id"] = call["id"] or piece.get("id") or ""
            call["function"]["name"] = call["function"]["name"] or function.get("name") or ""
            call["function"]["arguments"] += function.get("arguments") or ""
