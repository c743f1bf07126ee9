"""Chat and completion replies, whole or streamed, field for field as vLLM writes them."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tokenyard_gateway.protocol.streams.sse import DONE, data_event
from tokenyard_lab.engine import fake_model
from tokenyard_lab.engine.answers.parser import Delta, Parser
from tokenyard_lab.engine.bodies import Chat, Generation, StreamOptions, Tool, ToolChoice
from tokenyard_lab.engine.realtime import Watch
from tokenyard_lab.engine.scheduler import Job

FINGERPRINT = "tokenyard-simulated"

Json = dict[str, Any]


@dataclass(slots=True)
class PendingChoice:
    index: int
    prompt: bytes
    answer: fake_model.Generated
    job: Job[Watch]
    sent_tokens: int = 0

    def unsent(self, stop: int) -> bytes:
        size = fake_model.TOKEN_BYTES
        return self.answer.tokens[self.sent_tokens * size : stop * size]


class ReplyWriter(ABC):
    """How much of one request's answer has been sent. It lives as long as the handler."""

    choices: Sequence[PendingChoice]

    @abstractmethod
    def whole(self) -> Json: ...

    def first_events(self) -> bytes:
        """What is sent before there is a token."""
        return b""

    @abstractmethod
    def next_events(self, choice: PendingChoice, stop: int) -> bytes:
        """The events that take `choice` from its `sent_tokens` up to token `stop`."""

    @abstractmethod
    def last_events(self) -> bytes: ...


class _ChoicesWriter(ReplyWriter):
    """What the chat and completion APIs share."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, body: Generation, choices: Sequence[PendingChoice]) -> None:
        self.choices = choices
        self._choices_per_prompt = body.n or 1
        self._with_ids = self._with_output_ids = bool(body.return_token_ids)
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(8)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def _whole_choice(self, choice: PendingChoice) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, choice: PendingChoice, stop: int) -> Json | None: ...

    def _finish_reason(self, choice: PendingChoice) -> str:
        return choice.answer.finish_reason

    def _opening(self, choice: PendingChoice) -> bytes:
        return b""

    def whole(self) -> Json:
        choices = []
        for choice in self.choices:
            own = self._whole_choice(choice)
            choices.append(self._choice(choice, choice.job.output_tokens, own))
        return {**self._head, "choices": choices, **self._totals()}

    def next_events(self, choice: PendingChoice, stop: int) -> bytes:
        opening = b"" if choice.sent_tokens else self._opening(choice)
        if (own := self._chunk_choice(choice, stop)) is None:
            return opening
        return opening + self._event(choice, stop, {"choices": [self._choice(choice, stop, own)]})

    def last_events(self) -> bytes:
        usage = {**self._head, "choices": [], **self._totals()}
        return (data_event(usage) if self._options.include_usage else b"") + DONE

    def _choice(self, choice: PendingChoice, stop: int, own: Json) -> Json:
        entry = {"index": choice.index, **own, "logprobs": None, "finish_reason": None}
        if stop == choice.job.output_tokens:
            entry["finish_reason"] = self._finish_reason(choice)
            entry["stop_reason"] = choice.answer.stop_reason
        entry["token_ids"] = self._ids(choice.unsent(stop)) if self._with_output_ids else None
        return entry

    def _event(self, choice: PendingChoice, stop: int, fields: Json) -> bytes:
        chunk = {**self._head, **fields}
        if self._options.include_usage:
            if self._options.continuous_usage_stats:
                chunk["usage"] = token_usage(choice.job.prompt_tokens, stop)
        elif stop == choice.job.output_tokens:
            chunk["system_fingerprint"] = FINGERPRINT
        return data_event(chunk)

    def _totals(self) -> Json:
        prompts = [choice.job for choice in self.choices[:: self._choices_per_prompt]]
        usage = token_usage(
            sum(job.prompt_tokens for job in prompts),
            sum(choice.job.output_tokens for choice in self.choices),
        )
        cached_tokens = sum(job.cached_tokens or 0 for job in prompts)
        usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        return {"usage": usage, "system_fingerprint": FINGERPRINT}

    def _ids(self, tokens: bytes) -> Sequence[int] | None:
        return fake_model.to_ids(tokens) if self._with_ids else None


class ChatWriter(_ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, body: Chat, choices: Sequence[PendingChoice]) -> None:
        super().__init__(model, body, choices)
        self._tool_choice = body.tool_choice
        self._parsers = [parser_for(body) for _ in choices]
        # Ids would give away the reasoning.
        self._with_output_ids &= body.include_reasoning

    def whole(self) -> Json:
        return {**super().whole(), "prompt_token_ids": self._ids(self.choices[0].prompt)}

    def _whole_choice(self, choice: PendingChoice) -> Json:
        tokens = choice.answer.visible(0, choice.job.output_tokens)
        return {"message": chat_message(self._parsers[choice.index].feed(tokens))}

    def _chunk_choice(self, choice: PendingChoice, stop: int) -> Json | None:
        deltas = self._parsers[choice.index].feed(choice.answer.visible(choice.sent_tokens, stop))
        if stop == choice.job.output_tokens:
            return {"delta": chat_delta(deltas) or {"content": ""}}
        return {"delta": chat_delta(deltas)} if deltas or self._with_output_ids else None

    def _finish_reason(self, choice: PendingChoice) -> str:
        parser = self._parsers[choice.index]
        return chat_finish_reason(choice.answer.finish_reason, parser, self._tool_choice)

    def _totals(self) -> Json:
        totals = super()._totals()
        reasoning_tokens = sum(parser.reasoning_tokens for parser in self._parsers)
        totals["usage"]["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
        return totals

    def _opening(self, choice: PendingChoice) -> bytes:
        delta = {"role": "assistant", "content": ""}
        entry = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._event(
            choice, 0, {"choices": [entry], "prompt_token_ids": self._ids(choice.prompt)}
        )


class CompletionWriter(_ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _whole_choice(self, choice: PendingChoice) -> Json:
        text = choice.answer.text(0, choice.job.output_tokens)
        return {"text": text, "prompt_token_ids": self._ids(choice.prompt)}

    def _chunk_choice(self, choice: PendingChoice, stop: int) -> Json:
        text = choice.answer.text(choice.sent_tokens, stop)
        prompt_ids = None if choice.sent_tokens else self._ids(choice.prompt)
        return {"text": text, "stop_reason": None, "prompt_token_ids": prompt_ids}


def parser_for(body: Chat, call_ids: Sequence[str] = ()) -> Parser:
    parallel = body.parallel_tool_calls is not False
    return Parser(reasoning=body.include_reasoning, parallel_calls=parallel, call_ids=call_ids)


def chat_delta(deltas: Sequence[Delta]) -> Json:
    fields: Json = {}
    for delta in deltas:
        if delta.kind != "call":
            fields[delta.kind] = fields.get(delta.kind, "") + delta.text
            continue
        function = {"arguments": delta.text} if delta.text else {}
        call: Json = {"index": delta.call_index, "function": function}
        if delta.call_id:
            call |= {"id": delta.call_id, "type": "function"}
            call["function"] = {"name": delta.name, **function}
        fields.setdefault("tool_calls", []).append(call)
    return fields


def chat_message(parts: Sequence[Delta]) -> Json:
    message = {"role": "assistant", "content": None if parts else "", "refusal": None}
    fields = chat_delta(parts)
    for call in fields.get("tool_calls", ()):
        del call["index"]
        call["function"].setdefault("arguments", "")
    return {**message, "reasoning": None, **fields}


def chat_finish_reason(reason: str, parser: Parser, tool_choice: ToolChoice) -> str:
    """Like OpenAI, vLLM says "stop" after a call that the request named."""
    called = reason == "stop" and parser.calls and not isinstance(tool_choice, Tool)
    return "tool_calls" if called else reason


def token_usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }
