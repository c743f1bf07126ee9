"""Chat and text completion streams."""

import re

import msgspec

from tokenyard_gateway.errors import GatewayError
from tokenyard_gateway.protocol.streams.chunks import (
    ABORTED,
    CUT_REASONS,
    CallDelta,
    Chunk,
    Delta,
    decode_chunk,
)
from tokenyard_gateway.protocol.streams.grammar import Hold
from tokenyard_gateway.protocol.streams.layout import EventLayout, layout_of
from tokenyard_gateway.protocol.streams.reader import ClientStream
from tokenyard_gateway.protocol.streams.sse import DONE, data_event

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_choices = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode
_encode = msgspec.json.Encoder().encode
_IDENTITY_FIELDS = ("id", "object", "created", "model")
_NULL = msgspec.Raw(b"null")
# Nearly every read from vLLM is one such event: plain text, and null everywhere else.
_ORDINARY_TOKEN = re.compile(
    rb"""(data:\ \{"id":[^\[\r\n]*+\[\{"index":0,
        (?:"delta":\{"content":"([^"\\\r\n]++)"\}|"text":"([^"\\\r\n]++)")
        (?:,"\w++":null)*\}\])
    ,"usage":\{"prompt_tokens":\d++,"total_tokens":\d++,"completion_tokens":(\d{1,9})
        (?:,"\w++":(?:null|\{"reasoning_tokens":\d++\}))*\}
    ((?:,"\w++":null)*\}\n\n)""",
    re.VERBOSE,
)
# The same where no text is kept: a piece of text, reasoning or arguments, or of none as yet.
_ORDINARY_STEP = re.compile(
    rb"""(data:\ \{"id":[^\[\r\n]*+\[\{"index":0,"delta":\{
        (?:"(?:(content|reasoning)":STRING
            |(tool_calls)":\[\{"index":\d++,"function":\{"arguments":STRING\}\}\]))?\}
        (?:,"\w++":null)*+)
    (?:,"token_ids":(\[\d{1,9}(?:,\d{1,9})*+\]))?\}\]
    ,"usage":\{"prompt_tokens":\d++,"total_tokens":\d++,"completion_tokens":(\d{1,9})
        (?:,"\w++":(?:null|\{"reasoning_tokens":\d++\}))*+\}
    ((?:,"\w++":null)*+\}\n\n)""".replace(b"STRING", rb'"(?:[^"\\\r\n]++|\\[^\r\n])++"'),
    re.VERBOSE,
)
# Such a step is sent as the engine wrote it, so only its kind matters.
_KINDS = {
    b"content": Delta(content="…"),
    b"reasoning": Delta(reasoning="…"),
    b"tool_calls": Delta(tool_calls=[CallDelta(0)]),
    None: Delta(),
}


class CompletionStream(ClientStream):
    """The engine may be asked for usage and token ids. The client is shown what it asked for."""

    def __init__(
        self,
        hold: Hold = Hold.NOTHING,
        *,
        chat: bool,
        one_choice: bool = True,
        final_usage: bool = True,
        running_usage: bool = True,
        token_ids: bool = True,
    ) -> None:
        super().__init__(hold)
        self._chat = chat
        self._one_choice = one_choice
        self.transcript.is_complete = one_choice
        self._show_final_usage = final_usage
        self._show_running_usage = running_usage
        self._show_ids = token_ids
        self._hides_ids = self._hides_prompt_ids = False
        self._identity: dict[str, msgspec.Raw] | None = None
        self._usage_sent = False
        self._layout: EventLayout | None = None

    def trace_tokens(self, *, lag_tokens: int = 0, hides_reasoning: bool = False) -> None:
        super().trace_tokens(lag_tokens=lag_tokens, hides_reasoning=hides_reasoning)
        self._hides_prompt_ids = not self._show_ids
        # As in vLLM: the ids would give the reasoning away.
        self._show_ids &= not hides_reasoning
        self._hides_ids = not self._show_ids

    def feed(self, data: bytes) -> bytes:
        """A short cut for the commonest reads, with the result that `_accept` would give."""
        transcript = self.transcript
        if not (self.tokens and self._one_choice and self._splitter.between_events):
            return super().feed(data)
        if self._layout and (piece := self._layout.text_of(data)):
            self.tokens += 1
            transcript.add_text(piece, self.tokens)
            return data
        if not transcript.is_complete:
            return self._feed_step(data)
        match = None if self.hold else _ORDINARY_TOKEN.fullmatch(data)
        if match is None:
            return super().feed(data)
        before_usage, content, text, count, after_usage = match.groups()
        self.tokens = max(self.tokens, int(count))
        transcript.add_text((content or text).decode("utf-8", "replace"), self.tokens)
        return data if self._show_running_usage else before_usage + after_usage

    def _feed_step(self, data: bytes) -> bytes:
        match = _ORDINARY_STEP.fullmatch(data)
        if match is None or self._lag_tokens or (self._show_running_usage and self._hides_ids):
            return super().feed(data)
        head, text_kind, call_kind, ids, count, tail = match.groups()
        self.tokens = max(self.tokens, int(count))
        kind = text_kind or call_kind
        if self._hides_reasoning and kind == b"reasoning":
            data = b""
        elif self._hides_ids:
            data = b'%b,"token_ids":null}]%b' % (head, tail) if kind else b""
        elif not self._show_running_usage:
            data = data[: match.end(4 if ids else 1) + len("}]")] + tail
        return self.write(_KINDS[kind], ids or b"", data)

    def _accept(self, event: bytes, data: bytes) -> bytes:
        if data == b"[DONE]":
            self.whole = self.ended = True
            return self._pass_after_unsent(event)
        try:
            chunk = decode_chunk(data)
        except (ValueError, RecursionError):
            return self._accept_unreadable(event, data)
        if chunk.error:
            return self._engine_error(event, chunk.error)
        if self._identity is None and chunk.choices:
            first = _decode_fields(data)
            self._identity = {it: first[it].copy() for it in _IDENTITY_FIELDS if it in first}
            if self.transcript.is_complete:
                prompt_ids = chunk.prompt_token_ids or chunk.choices[0].prompt_token_ids
                self.transcript.prompt_ids = prompt_ids
        finished = self._note(chunk)
        if self.failure:
            return b""
        if chunk.usage is not None:
            final = finished or not chunk.choices
            if final or self.reported is None:
                self.reported = chunk.usage.normalised()
                self.reasoning_tokens = chunk.usage.reasoning_tokens
            if not chunk.choices:
                self._usage_sent = True
                return self._pass_after_unsent(event) if self._show_final_usage else b""
        event = self._as_asked(event, data, chunk)
        if finished and (self._one_choice or not self._is_under_grammar):
            self.hold = Hold.NOTHING
            return self._pass_after_unsent(event)
        if not self.tokens:
            return self._hold(event)
        if not (chunk.choices and (self.hold or self.transcript.trace or self._unsent)):
            self._learn_layout(event, chunk)
            return self._pass(event)
        choice = chunk.choices[0]
        delta = choice.delta or Delta(choice.text)
        shows_more = delta.tool_calls if self._hides_reasoning else delta.more_than_text
        is_shown = delta.content or shows_more or not self._hides_ids
        ids = b"" if choice.token_ids is None else _encode(choice.token_ids)
        return self.write(delta, ids, event + b"\n\n" if is_shown else b"")

    def _learn_layout(self, event: bytes, chunk: Chunk) -> None:
        if chunk.usage is not None or len(chunk.choices) != 1 or self._hides_ids:
            return
        choice = chunk.choices[0]
        delta = choice.delta or Delta(choice.text)
        text = delta.content or delta.reasoning or delta.reasoning_content
        if type(text) is str and text and not choice.token_ids:
            self._layout = layout_of(event, text) or self._layout

    def _pass_after_unsent(self, event: bytes) -> bytes:
        return self._release() + self._pass(event)

    def _as_asked(self, event: bytes, data: bytes, chunk: Chunk) -> bytes:
        hides_usage = chunk.usage is not None and not self._show_running_usage
        if not (hides_usage or self._hides_ids):
            return event
        fields = _decode_fields(data)
        if hides_usage:
            del fields["usage"]
        if self._hides_prompt_ids and chunk.prompt_token_ids:
            fields["prompt_token_ids"] = _NULL
        has_ids = chunk.choices and chunk.choices[0].token_ids is not None
        if self._hides_ids and (has_ids or (self._hides_reasoning and chunk.choices)):
            choices = [it | {"token_ids": _NULL} for it in _decode_choices(fields["choices"])]
            if self._hides_reasoning and (delta := chunk.choices[0].delta) and delta.reasoning:
                shown = _decode_fields(choices[0]["delta"])
                del shown["reasoning"]
                choices[0]["delta"] = msgspec.Raw(_encode(shown))
            fields["choices"] = msgspec.Raw(_encode(choices))
        return b"data: " + _encode(fields)

    def _note(self, chunk: Chunk) -> bool:
        """Record the chunk's output, and say whether it finishes a choice."""
        finished = False
        for choice in chunk.choices:
            if choice.finish_reason in CUT_REASONS:
                self.failure = ABORTED
                return False
            delta = choice.delta
            text = choice.text if delta is None else delta.content
            other = delta is not None and delta.more_than_text
            if other:
                self.transcript.is_complete = False
            if chunk.usage is not None and self._one_choice:
                self.tokens = max(chunk.usage.completion_tokens or 0, self.tokens)
                if not self.tokens and (text or other):
                    self.tokens = 1
            elif choice.token_ids:
                self.tokens += len(choice.token_ids)
            elif text or other:
                self.tokens += 1
            if self.transcript.is_complete:
                self.transcript.add_text(text or "", self.tokens)
                if choice.token_ids:
                    self.transcript.output_ids += choice.token_ids
            if choice.finish_reason:
                finished = True
                self.whole = self._one_choice
        return finished

    def _accept_unreadable(self, event: bytes, data: bytes) -> bytes:
        if not data:
            # A comment keeps a connection alive; before the first token there is none to keep.
            return self._pass(event) if self._has_begun else b""
        self.forget()
        self.tokens += 1
        return self._pass_after_unsent(event)

    def wrap_up(self) -> bytes:
        usage = self._usage()
        if usage is None or self._usage_sent or not self._show_final_usage:
            return DONE
        return self._event([], usage=usage) + DONE

    def _delta_events(self, delta: Delta, token_ids: bytes) -> bytes:
        ids = msgspec.Raw(token_ids) if token_ids and self._show_ids else None
        if not (delta.content or delta.more_than_text or ids):
            return b""
        return self._choice_event(delta, finish_reason=None, token_ids=ids)

    def _closing_events(self, finish_reason: str, stop_reason: int | str | None) -> bytes:
        last = self._choice_event(Delta(""), finish_reason=finish_reason, stop_reason=stop_reason)
        return last + self.wrap_up()

    def error_event(self, error: GatewayError) -> bytes:
        return data_event({"error": error.details})

    def _choice_event(self, delta: Delta, **fields: object) -> bytes:
        output: dict[str, object] = {"delta": delta} if self._chat else {"text": delta.content}
        choices = [{"index": 0, **output, "logprobs": None, **fields}]
        if self._show_running_usage and (usage := self._usage()):
            return self._event(choices, usage=usage)
        return self._event(choices)

    def _event(self, choices: object, **fields: object) -> bytes:
        return data_event({**(self._identity or {}), "choices": choices, **fields})

    def _usage(self) -> dict[str, object] | None:
        usage = self.usage
        if usage is None:
            return None
        counts: dict[str, object] = {
            "prompt_tokens": usage.prompt_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "completion_tokens": usage.output_tokens,
        }
        if usage.cached_tokens is not None:
            counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
        if self.reasoning_tokens is not None:
            counts["completion_tokens_details"] = {"reasoning_tokens": self.reasoning_tokens}
        return counts
