"""The fields that the bodies of completions and of chat completions have in common."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
)

from cluster.api.openai.structured_outputs import Choices, ResponseFormat, Structure
from cluster.api.protocol.body import BodyPart, whole_numbers
from cluster.api.protocol.requests import (
    GenerationRequest,
    OutputOptions,
    StructuredOutput,
)
from cluster.api.protocol.sampling_body import LogprobCount, SamplingBody

MAX_CHOICES = 128  # of one prompt


def _not_zero(count: int) -> int:
    if not count:
        raise ValueError("it must be above 0, or -1 for as many as fit")
    return count


TextOrTokens = Annotated[list[int], Field(fail_fast=True), BeforeValidator(whole_numbers)] | str


class StreamOptions(BodyPart):
    """Which chunks of a stream carry the usage."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(SamplingBody):
    """OpenAI's and vLLM's options for generating, whatever the prompt is made of."""

    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: NonNegativeInt | None = None
    return_token_ids: bool = Field(
        default=False,
        description="Adds token_ids to each choice, and prompt_token_ids to its first chunk.",
    )
    return_tokens_as_token_ids: bool = Field(
        default=False, description="Names the tokens in logprobs as token_id:N."
    )
    return_timings: bool = Field(
        default=False,
        description="Adds timings, one for each prompt. A stream has them in a last chunk with no"
        " choices.",
    )
    use_beam_search: bool = False
    length_penalty: float = Field(1.0, ge=-10, le=10)
    prompt_logprobs: LogprobCount | None = Field(
        default=None,
        description="The number of alternatives to each token of the prompt, in vLLM's form. The"
        " first token's entry is null, and cached_tokens is 0.",
    )
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), AfterValidator(_not_zero)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Structure = Structure()
    # vLLM's earlier spelling of `structured_outputs`.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def to_request(self) -> GenerationRequest:
        request = super().to_request()
        return replace(
            request,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            n=self.n,
            max_tokens=self.max_tokens,
            sampling=replace(
                request.sampling,
                use_beam_search=self.use_beam_search,
                length_penalty=self.length_penalty,
            ),
            structures=self._structures(),
            json_options=self.structured_outputs.json_options(),
        )

    def output_options(self) -> OutputOptions:
        return replace(
            super().output_options(),
            token_ids=self.return_token_ids,
            prompt_logprobs=self.prompt_logprobs,
        )

    def _structures(self) -> list[StructuredOutput]:
        """Every structure that any field asks for."""
        guided = (
            StructuredOutput("guided_json", "json_schema", self.guided_json),
            StructuredOutput("guided_regex", "regex", self.guided_regex),
            StructuredOutput("guided_choice", "choice", self.guided_choice),
            StructuredOutput("guided_grammar", "grammar", self.guided_grammar),
        )
        return [
            *self.response_format.structures(),
            *self.structured_outputs.structures(),
            *(structure for structure in guided if structure.value is not None),
        ]
