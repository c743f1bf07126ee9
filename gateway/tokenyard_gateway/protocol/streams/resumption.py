"""What to ask of another pod so that it carries on a cut plain text, or why it cannot.

Token ids are the faithful way: the prompt and the answer so far go to `/v1/completions`, where no
chat template can touch them. They come from the stream if it carried them, else from the new pod's
`/tokenize`. Failing that the text goes back through the template with `continue_final_message`.
"""

from dataclasses import dataclass
from typing import Any

from tokenyard_gateway.protocol.json_values import Fields
from tokenyard_gateway.protocol.prompt import one_choice
from tokenyard_gateway.protocol.streams.continuation import Continuation
from tokenyard_gateway.protocol.streams.grammar import GRAMMAR_FIELDS
from tokenyard_gateway.protocol.streams.reader import ClientStream
from tokenyard_gateway.protocol.streams.transcript import Transcript

CHAT_PATH = b"/v1/chat/completions"
COMPLETIONS_PATH = b"/v1/completions"

_OBSTACLES = {
    "tool calls": ("functions",),
    "structured output": GRAMMAR_FIELDS,
    "logprobs": ("top_logprobs", "logprob_token_ids"),
    "beam search": ("use_beam_search",),
    "a prompt that the engine echoes or reshapes": (
        "echo",
        "suffix",
        "prompt_embeds",
        "truncate_prompt_tokens",
    ),
}
_WITHOUT_TOKENS = "unless their tokens are kept, which takes vLLM's --enable-scale-out"
_TEMPLATE_FIELDS = (
    "messages",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
    "documents",
    "tools",
)
_CHAT_ONLY_FIELDS = ("tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs")


class CannotResumeError(Exception):
    """Its text completes the sentence 'an answer cannot be continued with ...'."""


@dataclass(frozen=True, slots=True)
class Resumption:
    path: bytes
    body: Fields
    reader: Continuation


def check_resumable(request: Fields, transcript: Transcript) -> None:
    """`request` is a chat or text completion request."""
    for obstacle, names in _OBSTACLES.items():
        if any(request.get(name) for name in names):
            raise CannotResumeError(obstacle)
    if request.get("response_format") not in (None, {"type": "text"}):
        raise CannotResumeError("structured output")
    # In text completions, `logprobs: 0` asks for the chosen token's.
    has_count = any(type(request.get(name)) is int for name in ("logprobs", "prompt_logprobs"))
    if has_count or request.get("logprobs"):
        raise CannotResumeError("logprobs")
    if not one_choice(request.get("n"), request.get("prompt")):
        raise CannotResumeError("more than one choice")
    if request.get("include_reasoning") is False:
        raise CannotResumeError("hidden reasoning")
    offers_tools = request.get("tools") and request.get("tool_choice") != "none"
    if offers_tools or not transcript.is_complete:
        raise CannotResumeError(f"reasoning or tool calls {_WITHOUT_TOKENS}")
    # An engine holds back text that may begin a stop string, so the ids run ahead of it.
    if transcript.output_ids and request.get("stop"):
        raise CannotResumeError("token ids and stop strings together")


def known_prompt_ids(request: Fields, transcript: Transcript) -> list[int] | None:
    prompt = _prompt(request)
    return prompt if isinstance(prompt, list) else transcript.prompt_ids


def prompt_to_tokenize(request: Fields) -> Fields | None:
    """The `/tokenize` body for the prompt. None if it has media, which token ids do not carry."""
    if "messages" not in request:
        return {**_pick(request, "model", "add_special_tokens"), "prompt": _prompt(request)}
    for message in request["messages"]:
        content = message.get("content")
        if isinstance(content, list) and any(part.get("type") != "text" for part in content):
            return None
    return _pick(request, "model", *_TEMPLATE_FIELDS)


def output_to_tokenize(request: Fields, transcript: Transcript) -> Fields:
    text = transcript.text.decode()
    return {**_pick(request, "model"), "prompt": text, "add_special_tokens": False}


def from_token_ids(
    request: Fields,
    stream: ClientStream,
    prompt_ids: list[int],
    output_ids: list[int],
    context_tokens: int | None,
) -> Resumption | None:
    """None if the ids are not the prompt that the first pod saw, or no limit can be stated."""
    if stream.reported and stream.reported.prompt_tokens not in (0, len(prompt_ids)):
        return None
    body = _with_remaining_limits(request, len(output_ids))
    # A chat with no limit may fill the context, but a completion with none stops at 16 tokens.
    if "max_tokens" not in body:
        if context_tokens is None:
            return None
        body["max_tokens"] = max(0, context_tokens - len(prompt_ids) - len(output_ids))
    for name in (*_TEMPLATE_FIELDS, *_CHAT_ONLY_FIELDS):
        body.pop(name, None)
    body["prompt"] = prompt_ids + output_ids
    return Resumption(COMPLETIONS_PATH, body, Continuation(stream, len(output_ids)))


def from_text(request: Fields, stream: ClientStream, *, continues_messages: bool) -> Resumption:
    text = stream.transcript.text.decode()
    if "messages" not in request:
        prompt = _prompt(request)
        if not isinstance(prompt, str):
            raise CannotResumeError("a prompt of token ids on this engine")
        body = {**_with_remaining_limits(request, stream.tokens), "prompt": prompt + text}
        return Resumption(COMPLETIONS_PATH, body, Continuation(stream, stream.tokens))
    if not continues_messages:
        raise CannotResumeError("this engine")
    # Some templates trim a message, so trailing whitespace is left for the engine to make again.
    kept = text.rstrip()
    kept_tokens = stream.transcript.tokens_to_last_word
    body = _with_remaining_limits(request, kept_tokens)
    if kept:
        body["messages"] = _ending_with(kept, request)
        body.update(continue_final_message=True, add_generation_prompt=False)
    reader = Continuation(stream, kept_tokens, repeated=text[len(kept) :])
    return Resumption(CHAT_PATH, body, reader)


def _ending_with(text: str, request: Fields) -> list[Fields]:
    *earlier, last = request["messages"]
    if not request.get("continue_final_message"):
        return [*earlier, last, {"role": "assistant", "content": text}]
    if not isinstance(last.get("content"), str):
        raise CannotResumeError("a final message given in parts")
    return [*earlier, {**last, "content": last["content"] + text}]


def _with_remaining_limits(request: Fields, made_tokens: int) -> Fields:
    """A `max_tokens` of zero means that the answer had already reached its limit."""
    body = dict(request)
    newer, older = body.pop("max_completion_tokens", None), body.pop("max_tokens", None)
    if (limit := int(newer or older or 0)) > 0:
        body["max_tokens"] = max(0, limit - made_tokens)
    if body.get("min_tokens"):
        body["min_tokens"] = max(0, int(body["min_tokens"]) - made_tokens)
    return body


def _prompt(request: Fields) -> Any:
    prompt = request.get("prompt")
    batch_of_one = isinstance(prompt, list) and len(prompt) == 1 and type(prompt[0]) is not int
    return prompt[0] if prompt and batch_of_one else prompt


def _pick(request: Fields, *names: str) -> Fields:
    return {name: request[name] for name in names if name in request}
