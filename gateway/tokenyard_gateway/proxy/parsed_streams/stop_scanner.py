"""Looking for stop strings in the rest of an answer.

`protocol/streams/stop_strings.py` says why.
"""

import msgspec

from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.protocol.streams.chunks import Choice
from tokenyard_gateway.protocol.streams.stop_strings import as_list, first_stop, may_be_stopping
from tokenyard_gateway.protocol.streams.token_routes import Rendered
from tokenyard_gateway.protocol.streams.transcript import Trace
from tokenyard_gateway.proxy.parsed_streams.pod_calls import call


class _Text(msgspec.Struct):
    prompt: str = ""
    tokens: list[int] = []


_decode_text = msgspec.json.Decoder(_Text).decode
_encode = msgspec.json.Encoder().encode


class StopStringScanner:
    """Passes on the steps of one attempt once they cannot be part of a stop string."""

    def __init__(self, pod: Pod, rendered: Rendered, trace: Trace) -> None:
        self._pod, self._model = pod, rendered.settings.model
        sampling = rendered.settings.sampling_params
        self._stops = as_list(sampling.get("stop"))
        self._keeps_stop = bool(sampling.get("include_stop_str_in_output"))
        self._steps = [Choice(token_ids=step) for step in trace.steps()]
        self.ids = [token for step in self._steps for token in step.token_ids or ()]
        # The first pod found no stop string in its own.
        self._unchecked_tokens = max(len(self.ids), sampling.get("min_tokens") or 0)
        self._unchecked_text: str | None = None
        self._passed_characters = 0
        self.has_stopped = False

    async def check(self, steps: list[Choice]) -> list[Choice]:
        self._steps += steps
        self.ids += [token for step in steps for token in step.token_ids or ()]
        ending = steps[-1].finish_reason
        # The token that ends an answer is no part of its text.
        text = await self._text(len(self.ids) - (ending == "stop"))
        if len(self.ids) > self._unchecked_tokens:
            if self._unchecked_text is None:
                self._unchecked_text = await self._text(self._unchecked_tokens)
            if found := first_stop(text, self._stops, len(self._unchecked_text.rstrip("\ufffd"))):
                return await self._stop_at(text, *found)
        if not ending and may_be_stopping(text, self._stops):
            return []
        passed, self._steps, self._passed_characters = self._steps, [], len(text)
        return passed

    async def _stop_at(self, text: str, stop: str, end: int) -> list[Choice]:
        """It may begin inside a token, so the text before it is spelled anew."""
        too_few, enough = self._unchecked_tokens, len(self.ids)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            has_it = (await self._text(middle)).startswith(text[:end])
            too_few, enough = (too_few, middle) if has_it else (middle, enough)
        del self.ids[enough:]
        self.has_stopped = True
        rest = text[self._passed_characters : end if self._keeps_stop else end - len(stop)]
        # Some tokenizers put a space before a text. Here it goes before the line break.
        lead, ids = await self._spelling("\n"), await self._spelling("\n" + rest)
        ids = ids[len(lead) :] if ids[: len(lead)] == lead else await self._spelling(rest)
        last = Choice(finish_reason="stop", stop_reason=stop)
        return [*(Choice(token_ids=[token]) for token in ids), last]

    async def _text(self, tokens: int) -> str:
        body = _encode({"model": self._model, "tokens": self.ids[:tokens]})
        return _decode_text(await call(self._pod, b"/detokenize", body)).prompt

    async def _spelling(self, text: str) -> list[int]:
        body = _encode({"model": self._model, "prompt": text, "add_special_tokens": False})
        return _decode_text(await call(self._pod, b"/tokenize", body)).tokens
