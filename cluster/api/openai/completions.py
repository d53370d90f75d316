"""`/v1/completions`: from its body to a request, and from events to its JSON."""

from dataclasses import replace
from typing import Annotated

import msgspec
from pydantic import BeforeValidator, Field

from cluster.api.openai.bodies import GenerationBody, TextOrTokens
from cluster.api.openai.writer import Json, OpenAIWriter, encoded
from cluster.api.protocol.body import Refused
from cluster.api.protocol.events import ChoiceDelta
from cluster.api.protocol.requests import GenerationRequest, OutputOptions
from cluster.api.protocol.sampling_body import LogprobCount
from cluster.api.tokenization.tokenizer import Tokenizer
from workers.protocol.requests import Sample

MAX_PROMPTS = 1024
DEFAULT_MAX_TOKENS = 16


def _as_prompts(value: object) -> object:
    """Wrap one prompt, whether text or token ids, in a list."""
    is_one = isinstance(value, str) or (
        isinstance(value, list) and not (value and isinstance(value[0], str | list))
    )
    return [value] if is_one else value


def _as_count(value: object) -> object:
    """Accept a chat's boolean `logprobs`, which some clients send to completions too."""
    if isinstance(value, bool):
        return 1 if value else None
    return value


_Prompts = Annotated[list[TextOrTokens], Field(max_length=MAX_PROMPTS, fail_fast=True)]


class CompletionBody(GenerationBody):
    """The body of `/v1/completions`."""

    prompt: Annotated[_Prompts, BeforeValidator(_as_prompts, TextOrTokens | _Prompts)]
    logprobs: Annotated[LogprobCount | None, BeforeValidator(_as_count, LogprobCount | bool)] = (
        Field(default=None, description="The number of alternatives. False is off, and true is 1.")
    )
    add_special_tokens: bool = True
    echo: bool = Field(
        default=False,
        description="The text and the logprobs begin with the prompt's. The first token's logprob"
        " is null.",
    )
    tools: Refused = None

    def to_request(self) -> GenerationRequest:
        return replace(
            super().to_request(),
            prompts=self.prompt,
            add_special_tokens=self.add_special_tokens,
            default_max_tokens=DEFAULT_MAX_TOKENS,
        )

    def output_options(self) -> OutputOptions:
        return replace(super().output_options(), logprobs=self.logprobs, echo=self.echo)


class CompletionWriter(OpenAIWriter):
    """Writes `text_completion` objects."""

    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, body: CompletionBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, model, tokenizer)
        self._n = body.n
        # By the number of the prompt, whose choices all repeat them.
        self._encoded_prompt_logprobs: dict[int, list[msgspec.Raw | None] | None] = {}

    def _content(self, delta: ChoiceDelta) -> Json:
        if not (delta.start and (echo := delta.start.echo)):
            return {"text": delta.text}
        number = delta.index // self._n
        if number not in self._encoded_prompt_logprobs:
            self._encoded_prompt_logprobs[number] = self._prompt_logprobs(echo)
        return {
            "text": echo.text + delta.text,
            "prompt_logprobs": self._encoded_prompt_logprobs[number],
        }

    def _logprobs(self, delta: ChoiceDelta) -> Json:
        samples, offsets = delta.samples, delta.text_offsets
        if self._output.echo and delta.start and (echo := delta.start.echo):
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
        # A token of the prompt has more if `prompt_logprobs` asks for more.
        alternatives = sample.alternatives[: self._output.logprobs]
        by_text: Json = {}
        # Pieces of characters all read U+FFFD; the likeliest of them keeps that key.
        for token, logprob in (*alternatives, (sample.token, sample.logprob)):
            by_text.setdefault(self._token_text(token), logprob)
        return by_text
