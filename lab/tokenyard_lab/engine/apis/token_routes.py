"""vLLM's `--enable-scale-out` routes, which do a chat request's three steps one at a time.

Render turns a request into token ids, generate turns those into more ids, and derender parses
ids into a chat reply. Derender keeps nothing: its caller carries the state.
"""

import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenyard_gateway.protocol.streams.sse import DONE, data_event
from tokenyard_lab.engine import bodies, fake_model, replies
from tokenyard_lab.engine.answers.parser import Parser
from tokenyard_lab.engine.bodies import RequestError, TokenId
from tokenyard_lab.engine.replies import Json, PendingChoice, ReplyWriter

_NO_MESSAGES = [bodies.ChatMessage("user")]


class _Grammar(Struct):
    structural_tag: str = ""
    """Here, the tools of which one must be called, a line each."""


class _Sampling(Struct, omit_defaults=True):
    max_tokens: bodies.Positive | None = None
    n: int = 1
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: str | list[str] | None = None
    structured_outputs: _Grammar | None = None


class _ParseContext(Struct):
    tools: list[bodies.Tool] | None = None
    tool_choice: bodies.ToolChoice = "none"
    parallel_tool_calls: bool | None = True
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}


def rendered(body: bodies.Chat, prompt: bytes, room: int, *, is_response: bool) -> Json:
    max_tokens = body.limits(body.max_completion_tokens or body.max_tokens, room).max_tokens
    grammar = _Grammar("\n".join(names)) if (names := body.must_call()) else None
    options = {**(body.chat_template_kwargs or {}), "enable_thinking": body.thinks()}
    choice = body.tool_choice or ("auto" if body.tools else "none")
    context = _ParseContext(
        body.tools, choice, body.parallel_tool_calls, body.include_reasoning, options
    )
    return {
        "request_id": ("resp_" if is_response else "chatcmpl-") + secrets.token_hex(8),
        "token_ids": fake_model.to_ids(prompt),
        "sampling_params": _Sampling(
            max_tokens, body.n or 1, body.min_tokens, body.ignore_eos, body.stop, grammar
        ),
        "model": body.model,
        "features": None,
        "reasoning_parser_kwargs": {"chat_template_kwargs": options},
        "parse_context": None if is_response else context,
        "output_mode": "tokens",
        "stream": bool(body.stream),
        "stream_options": body.stream_options,
        "return_token_ids": body.return_token_ids,
        "cache_salt": body.cache_salt,
        "kv_transfer_params": body.kv_transfer_params,
    }


class Generate(bodies.Generation, kw_only=True):
    token_ids: Annotated[list[TokenId], Meta(min_length=1)]
    sampling_params: _Sampling
    request_id: str = ""
    output_mode: Literal["tokens", "text", "derender"] = "tokens"
    parse_context: _ParseContext | None = None

    def __post_init__(self) -> None:
        sampling = self.sampling_params
        self.n, self.stop = max(sampling.n, 1), sampling.stop
        self.min_tokens, self.ignore_eos = sampling.min_tokens, sampling.ignore_eos

    def must_call(self) -> list[str]:
        grammar = self.sampling_params.structured_outputs
        return grammar.structural_tag.splitlines() if grammar else []


class Writer(ReplyWriter):
    def __init__(self, model: str, body: Generate, choices: Sequence[PendingChoice]) -> None:
        if body.output_mode == "derender" and body.parse_context is None:
            raise RequestError(
                "output_mode='derender' requires parse_context on a server with a tool or "
                "reasoning parser. Use the one returned by /render."
            )
        context = msgspec.structs.asdict(body.parse_context or _ParseContext())
        self.choices = choices
        self._model = model
        self._body = body
        self._chat = bodies.Chat(messages=_NO_MESSAGES, **context)
        self._parsers = [replies.parser_for(self._chat) for _ in choices]
        self._options = body.stream_options or bodies.StreamOptions()
        self._head = {
            "request_id": f"generate-tokens-{body.request_id or secrets.token_hex(8)}",
            "output_mode": body.output_mode,
        }

    def whole(self) -> Json:
        choices = [self._entry(choice, choice.job.output_tokens) for choice in self.choices]
        own = {"model": self._model, "created": int(time.time()), "choices": choices}
        return self._head | own | self._prompt_ids() | {"usage": self._total_usage()}

    def next_events(self, choice: PendingChoice, stop: int) -> bytes:
        entry = self._entry(choice, stop)
        if entry.get("delta") == {} and not (entry["token_ids"] or entry["finish_reason"]):
            return b""
        if "delta" in entry and not choice.sent_tokens:
            entry["delta"]["role"] = "assistant"
        chunk: Json = self._head | {"choices": [entry], "usage": None}
        if self._options.include_usage and self._options.continuous_usage_stats:
            chunk["usage"] = replies.token_usage(choice.job.prompt_tokens, stop)
        return data_event(chunk if choice.sent_tokens else chunk | self._prompt_ids())

    def last_events(self) -> bytes:
        usage = self._head | {"choices": [], "usage": self._total_usage()}
        return (data_event(usage) if self._options.include_usage else b"") + DONE

    def _entry(self, choice: PendingChoice, stop: int) -> Json:
        ended = stop == choice.job.output_tokens
        entry: Json = {
            "index": choice.index,
            "token_ids": fake_model.to_ids(choice.unsent(stop)),
            "finish_reason": choice.answer.finish_reason if ended else None,
            "stop_reason": choice.answer.stop_reason if ended else None,
            "logprobs": None,
        }
        tokens = choice.answer.visible(choice.sent_tokens, stop)
        if self._body.output_mode == "text":
            entry["text"] = fake_model.decode(tokens)
        elif self._body.output_mode == "derender":
            parser = self._parsers[choice.index]
            entry |= _parsed(parser, tokens, entry["finish_reason"], self._chat, self._body.stream)
            if not self._chat.include_reasoning:
                entry["token_ids"] = None
        return entry

    def _prompt_ids(self) -> Json:
        ids = fake_model.to_ids(self.choices[0].prompt) if self._body.return_token_ids else None
        return {"prompt_token_ids": ids} if ids else {}

    def _total_usage(self) -> Json:
        job = self.choices[0].job
        made = sum(choice.job.output_tokens for choice in self.choices)
        usage = replies.token_usage(job.prompt_tokens, made)
        usage["prompt_tokens_details"] = {"cached_tokens": job.cached_tokens or 0}
        if self._body.output_mode == "derender":
            reasoning_tokens = sum(parser.reasoning_tokens for parser in self._parsers)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return usage


class _GeneratedChoice(Struct):
    index: int
    token_ids: list[TokenId] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class _Generated(Struct):
    choices: list[_GeneratedChoice]
    request_id: str = ""
    usage: dict[str, Any] | None = None


class _StreamState(Struct):
    output_token_ids: list[TokenId] = []
    output_chunk_lens: list[bodies.Positive] = []
    role_sent: bool = False
    tools_streamed: bool = False
    last_tool_call_ids: list[str] = []

    def __post_init__(self) -> None:
        if sum(self.output_chunk_lens) != len(self.output_token_ids):
            raise ValueError("output_chunk_lens must sum to len(output_token_ids)")


class Derender(bodies.Body, kw_only=True):
    chat_request: bodies.Chat
    stream: bool = False
    generate_response: _Generated | None = None
    generate_chunk: _Generated | None = None
    stream_state: _StreamState | None = None
    prompt_tokens: int | None = None


def derendered(body: Derender, model: str) -> Json:
    field = "generate_chunk" if body.stream else "generate_response"
    if (generated := getattr(body, field)) is None:
        raise RequestError(f"Object missing required field `{field}`", f"body.{field}")
    if body.stream and len(generated.choices) > 1:
        raise RequestError("A chunk may hold one choice: each has a state of its own.")
    state = body.stream_state or _StreamState()
    parsers = [
        replies.parser_for(body.chat_request, state.last_tool_call_ids) for _ in generated.choices
    ]
    pairs = zip(generated.choices, parsers, strict=True)
    choices = [_derender_choice(choice, parser, body, state) for choice, parser in pairs]
    reply = {"id": generated.request_id, "created": int(time.time()), "model": model}
    if body.stream:
        details = {"reasoning_tokens": sum(parser.reasoning_tokens for parser in parsers)}
        counts = generated.usage
        counts = None if counts is None else {**counts, "completion_tokens_details": details}
        own = {"object": "chat.completion.chunk", "choices": choices, "usage": counts}
        return {"chunk": reply | own, "stream_state": state}
    made = sum(len(choice.token_ids or ()) for choice in generated.choices)
    usage = replies.token_usage(body.prompt_tokens or 0, made)
    return reply | {"object": "chat.completion", "choices": choices, "usage": usage}


def _derender_choice(
    choice: _GeneratedChoice, parser: Parser, body: Derender, state: _StreamState
) -> Json:
    """Moves `state` on, if this is a stream."""
    ids = choice.token_ids or []
    parser.feed(fake_model.from_ids(state.output_token_ids))
    tokens = fake_model.from_ids(ids)
    entry = _parsed(parser, tokens, choice.finish_reason, body.chat_request, body.stream)
    if body.stream:
        if not state.role_sent:
            entry["delta"]["role"], state.role_sent = "assistant", True
        state.output_token_ids += ids
        state.output_chunk_lens += [len(ids)] if ids else []
        state.tools_streamed, state.last_tool_call_ids = bool(parser.calls), parser.call_ids
    return {"index": choice.index, "stop_reason": choice.stop_reason, "logprobs": None, **entry}


def _parsed(
    parser: Parser, tokens: bytes, finish: str | None, chat: bodies.Chat, streamed: bool | None
) -> Json:
    deltas = parser.feed(tokens)
    reason = finish and replies.chat_finish_reason(finish, parser, chat.tool_choice)
    if streamed:
        return {"delta": replies.chat_delta(deltas), "finish_reason": reason}
    return {"message": replies.chat_message(deltas), "finish_reason": reason}
