"""The fields for sampling and stopping that the body of every generating API has."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt

from cluster.api.protocol.requests import (
    GenerationRequest,
    OutputOptions,
    SamplingOptions,
    StopOptions,
)
from cluster.api.protocol.sampling_fields import SamplingFields
from cluster.api.protocol.unsupported import refuse_unsupported

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BAD_WORDS = 128
MAX_ALLOWED_TOKENS = 1 << 19
MAX_LOGPROBS = 20
MAX_TOKEN_IDS = 1024  # in `logit_bias`, and in `stop_token_ids`


def _as_texts(value: object) -> object:
    """Wrap one text in a list, and drop the empty ones that clients send to mean none."""
    texts = [value] if isinstance(value, str) else value
    return [text for text in texts if text not in ("", None)] if isinstance(texts, list) else texts


def _as_seed(seed: int | None) -> int | None:
    return None if seed == -1 else seed


def _few_entries(value: object) -> object:
    # Before the entries are checked, since a million bad ones would each get an error.
    if isinstance(value, dict) and len(value) > MAX_TOKEN_IDS:
        raise ValueError(f"at most {MAX_TOKEN_IDS} tokens may be named")
    return value


def _encodable(text: str) -> str:
    text.encode()  # JSON can spell a lone surrogate; UTF-8 cannot
    return text


Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Bias = Annotated[float, Field(ge=-100, le=100)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Salt = Annotated[str, AfterValidator(_encodable)]
TokenKey = Annotated[int, Field(strict=False)]  # the keys of a JSON object are strings
_StopList = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
Stops = Annotated[_StopList, BeforeValidator(_as_texts, Stop | _StopList)]
_BadWords = Annotated[list[Stop], Field(max_length=MAX_BAD_WORDS, fail_fast=True)]
_Allowed = Annotated[list[int], Field(min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True)]
_Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
_Biases = Annotated[
    dict[TokenKey, Bias],
    Field(max_length=MAX_TOKEN_IDS, json_schema_extra={"propertyNames": {"pattern": "^[0-9]+$"}}),
]


class SamplingBody(SamplingFields):
    """The options for generating one choice, under vLLM's names."""

    stream: bool = False
    min_tokens: NonNegativeInt = 0
    logit_bias: Annotated[_Biases, BeforeValidator(_few_entries)] = {}
    allowed_token_ids: _Allowed | None = None
    bad_words: Annotated[_BadWords, BeforeValidator(_as_texts, Stop | _BadWords)] = []
    seed: Annotated[_Seed | None, AfterValidator(_as_seed)] = None
    stop: Stops = Field(
        default=[], description="They apply only after any reasoning. Empty ones are dropped."
    )
    stop_token_ids: list[int] = Field(
        [],
        max_length=MAX_TOKEN_IDS,
        fail_fast=True,
        description="They apply within reasoning too. A final stop token counts in the usage, and"
        " has a logprob.",
    )
    ignore_eos: bool = Field(
        default=False, description="Under a grammar, the text still ends at the model's end token."
    )
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: Salt = ""
    priority: int = Field(
        0,
        ge=-(2**63),
        lt=2**63,
        description="Under --scheduling-policy priority, a lower number is admitted sooner and"
        " preempted later, among requests with the same API key and cache_salt.",
    )

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        refuse_unsupported(data)
        return super().parse(data)

    def to_request(self) -> GenerationRequest:
        """The request for these fields, to which a subclass adds its prompts or conversation."""
        return GenerationRequest(
            cache_salt=self.cache_salt,
            min_tokens=self.min_tokens,
            sampling=self._sampling_options(),
            stop=StopOptions(
                strings=self.stop,
                token_ids=self.stop_token_ids,
                ignore_eos=self.ignore_eos,
                include_in_output=self.include_stop_str_in_output,
            ),
            output=self.output_options(),
            priority=self.priority,
        )

    def output_options(self) -> OutputOptions:
        return OutputOptions(
            stream=self.stream,
            skip_special_tokens=self.skip_special_tokens,
        )

    def _sampling_options(self) -> SamplingOptions:
        given = self.model_fields_set  # the model's defaults come before those declared here
        return SamplingOptions(
            temperature=self.temperature if "temperature" in given else None,
            top_k=self.top_k if "top_k" in given else None,
            top_p=self.top_p if "top_p" in given else None,
            min_p=self.min_p if "min_p" in given else None,
            repetition_penalty=self.repetition_penalty if "repetition_penalty" in given else None,
            frequency_penalty=self.frequency_penalty if "frequency_penalty" in given else None,
            presence_penalty=self.presence_penalty if "presence_penalty" in given else None,
            logit_bias=self.logit_bias,
            allowed_token_ids=self.allowed_token_ids or (),
            bad_words=self.bad_words,
            seed=self.seed,
        )
