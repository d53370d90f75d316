"""The JSON of completions and of chat completions."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec

from cluster.api.openai.bodies import ChatBody, GenerationBody
from cluster.api.openai.encoding import encoded
from cluster.api.parsers.message_parser import ParsedText, ToolCallDelta
from cluster.api.pipeline.output_processor import ChoiceDelta
from cluster.api.tokenization.tokenizer import Tokenizer
from workers.protocol.requests import Sample

Json = dict[str, Any]

_encode = msgspec.json.Encoder().encode


def usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


class OpenAIWriter(ABC):
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, body: GenerationBody, model: str, tokenizer: Tokenizer) -> None:
        self.id = id = f"{self.ID_PREFIX}-{secrets.token_hex(16)}"
        self._is_streamed = body.stream
        self._shows_reasoning = isinstance(body, ChatBody) and body.include_reasoning
        self._has_logprobs, self._has_ids = body.alternatives is not None, body.return_token_ids
        self._token_text, self._token_bytes = tokenizer.token_text, tokenizer.token_bytes
        if body.return_tokens_as_token_ids:
            self._token_text = cache("token_id:{}".format)
        kind = self.CHUNK_OBJECT if body.stream else self.OBJECT
        self._head = {"id": id, "object": kind, "created": int(time.time()), "model": model}
        self._open_head = _encode(self._head).removesuffix(b"}")

    def pieces(self, deltas: list[ChoiceDelta], closing: Json) -> Iterator[bytes]:
        """The whole answer, a choice at a time, so that a large one is never in memory at once."""
        yield self._open_head + b',"choices":['
        for number, delta in enumerate(deltas):
            yield (b"," if number else b"") + _encode(self._choice(delta))
        yield b"]," + _encode(closing).removeprefix(b"{")

    def events(self, delta: ChoiceDelta, usage: Json | None) -> bytes:
        """What streams this delta. The head is the same for each, so it is encoded only once."""
        choice = _encode(self._choice(delta))
        used = _encode(usage) if usage else b"null"
        return b'data: %b,"choices":[%b],"usage":%b}\n\n' % (self._open_head, choice, used)

    def closing_event(self, fields: Json) -> bytes:
        return b"data: %b\n\n" % _encode(self._head | {"choices": []} | fields)

    def _choice(self, delta: ChoiceDelta) -> Json:
        is_call = delta.chose_to_call and delta.finish == "stop"
        choice = {
            "index": delta.index,
            **self._content(delta),
            "logprobs": self._logprobs(delta) if self._has_logprobs else None,
            "finish_reason": "tool_calls" if is_call else delta.finish,
        }
        if self._has_ids:
            choice["token_ids"] = [sample.token for sample in delta.samples]
            choice["prompt_token_ids"] = delta.prompt
        return choice

    @abstractmethod
    def _content(self, delta: ChoiceDelta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: ChoiceDelta) -> Json: ...


class CompletionWriter(OpenAIWriter):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def _content(self, delta: ChoiceDelta) -> Json:
        if not (echo := delta.echo):
            return {"text": delta.text}
        return {"text": echo.text + delta.text, "prompt_logprobs": echo.prompt_logprobs}

    def _logprobs(self, delta: ChoiceDelta) -> Json:
        samples, offsets = delta.samples, delta.text_offsets
        if echo := delta.echo:
            samples, offsets = echo.samples + samples, echo.text_offsets + offsets
        return {
            "tokens": [self._token_text(sample.token) for sample in samples],
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": [encoded(self._by_text(sample)) for sample in samples],
            "text_offset": offsets,
        }

    def _by_text(self, sample: Sample) -> Json | None:
        if sample.logprob is None:
            return None
        by_text: Json = {}
        # Pieces of characters all read U+FFFD; the likeliest of them keeps that key.
        for token, logprob in (*sample.alternatives, (sample.token, sample.logprob)):
            by_text.setdefault(self._token_text(token), logprob)
        return by_text


class ChatWriter(OpenAIWriter):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def pieces(self, deltas: list[ChoiceDelta], closing: Json) -> Iterator[bytes]:
        if echo := deltas[0].echo:
            closing = closing | {"prompt_logprobs": echo.prompt_logprobs}
        return super().pieces(deltas, closing)

    def events(self, delta: ChoiceDelta, usage: Json | None) -> bytes:
        if delta.prompt is None:
            return super().events(delta, usage)
        # The role comes alone, or OpenAI's client counts the first token's logprob twice.
        role, rest = ChoiceDelta(delta.index, delta.prompt), replace(delta, prompt=None)
        return super().events(role, usage) + super().events(rest, usage)

    def _content(self, delta: ChoiceDelta) -> Json:
        role = {} if delta.prompt is None else {"role": "assistant"}
        parts = self._parts(delta.message) if delta.message else {"content": delta.text}
        return {"delta" if self._is_streamed else "message": role | parts}

    def _parts(self, message: ParsedText) -> Json:
        parts: Json = {}
        if message.reasoning and self._shows_reasoning:  # clients know it by either name
            parts = dict.fromkeys(["reasoning", "reasoning_content"], message.reasoning)
        if message.calls:
            parts["tool_calls"] = [self._call(*call) for call in message.calls.items()]
        return {"content": message.content or (None if parts else "")} | parts

    def _call(self, index: int, call: ToolCallDelta) -> Json:
        place = {"index": index} if self._is_streamed else {}
        if not call.id:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call.id, "type": "function", "function": function}

    def _logprobs(self, delta: ChoiceDelta) -> Json:
        return {"content": [encoded(self._entries(sample)) for sample in delta.samples]}

    def _entries(self, sample: Sample) -> Json:
        others = [self._entry(*other) for other in sample.alternatives]
        return self._entry(sample.token, sample.logprob) | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float | None) -> Json:
        text, data = self._token_text(token), self._token_bytes(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}
