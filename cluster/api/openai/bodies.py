"""The bodies of completions and of chat completions."""

from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
)

from cluster.api.openai.messages import ConversationBody
from cluster.api.openai.structured_outputs import Choices, ResponseFormat, Structure
from cluster.api.openai.unsupported import refuse_unsupported
from cluster.api.protocol.body import Body, BodyPart, Refused, whole_numbers

MAX_CHOICES = 128  # of one prompt
MAX_PROMPTS = 1024
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BAD_WORDS = 128
MAX_ALLOWED_TOKENS = 1 << 19
MAX_LOGPROBS = 20
MAX_TOKEN_IDS = 1024  # in `logit_bias`, and in `stop_token_ids`


def _as_texts(value: object) -> object:
    """Clients send an empty text for none."""
    texts = [value] if isinstance(value, str) else value
    return [text for text in texts if text not in ("", None)] if isinstance(texts, list) else texts


def _as_count(value: object) -> object:
    """For clients that send a chat's boolean `logprobs` to completions."""
    if isinstance(value, bool):
        return 1 if value else None
    return value


def _as_flag(value: object) -> object:
    return bool(value) if value in (0, 1) else value


def _as_seed(seed: int | None) -> int | None:
    return None if seed == -1 else seed


def _as_prompts(value: object) -> object:
    is_one = isinstance(value, str) or (
        isinstance(value, list) and not (value and isinstance(value[0], str | list))
    )
    return [value] if is_one else value


def _few_entries(value: object) -> object:
    # Before the entries are checked, since a million bad ones would each get an error.
    if isinstance(value, dict) and len(value) > MAX_TOKEN_IDS:
        raise ValueError(f"at most {MAX_TOKEN_IDS} tokens may be named")
    return value


def _not_zero(count: int) -> int:
    if not count:
        raise ValueError("it must be above 0, or -1 for as many as fit")
    return count


def _encodable(text: str) -> str:
    text.encode()  # JSON can spell a lone surrogate; UTF-8 cannot
    return text


Stop = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Bias = Annotated[float, Field(ge=-100, le=100)]
LogprobCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Salt = Annotated[str, AfterValidator(_encodable)]
TextOrTokens = Annotated[list[int], Field(fail_fast=True), BeforeValidator(whole_numbers)] | str
TokenKey = Annotated[int, Field(strict=False)]  # the keys of a JSON object are strings
_Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
_BadWords = Annotated[list[Stop], Field(max_length=MAX_BAD_WORDS, fail_fast=True)]
_Allowed = Annotated[list[int], Field(min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True)]
_Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
_Prompts = Annotated[list[TextOrTokens], Field(max_length=MAX_PROMPTS, fail_fast=True)]
_Biases = Annotated[
    dict[TokenKey, Bias],
    Field(max_length=MAX_TOKEN_IDS, json_schema_extra={"propertyNames": {"pattern": "^[0-9]+$"}}),
]


class StreamOptions(BodyPart):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: NonNegativeInt | None = None
    min_tokens: NonNegativeInt = 0
    temperature: float = Field(1.0, ge=0, le=1e6)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=1e-3, le=1e3)
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: Annotated[_Biases, BeforeValidator(_few_entries)] = {}
    allowed_token_ids: _Allowed | None = None
    bad_words: Annotated[_BadWords, BeforeValidator(_as_texts, Stop | _BadWords)] = []
    seed: Annotated[_Seed | None, AfterValidator(_as_seed)] = None
    stop: Annotated[_Stops, BeforeValidator(_as_texts, Stop | _Stops)] = []
    stop_token_ids: list[int] = Field([], max_length=MAX_TOKEN_IDS, fail_fast=True)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_timings: bool = False
    cache_salt: Salt = ""
    use_beam_search: bool = False
    length_penalty: float = Field(1.0, ge=-10, le=10)
    prompt_logprobs: LogprobCount | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), AfterValidator(_not_zero)] | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: Structure = Structure()
    # Its earlier spelling.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    @property
    def structures(self) -> dict[str, Structure]:
        """By the fields that were given."""
        form, given = self.response_format, self.model_fields_set
        schema = form.json_schema.json_schema if form.json_schema else None
        asked: dict[str, Any] = {
            "response_format": {
                "json": schema if form.type == "json_schema" else None,
                "json_object": form.type == "json_object",
            },
            "structured_outputs": self.structured_outputs,
        }
        for kind in "json", "regex", "choice", "grammar":
            asked[f"guided_{kind}"] = {kind: getattr(self, f"guided_{kind}")}
        return {name: Structure.model_validate(v) for name, v in asked.items() if name in given}

    @property
    def tells_of_prompt(self) -> bool:
        return self.prompt_logprobs is not None

    @property
    def prompt_alternatives(self) -> int | None:
        """As `alternatives`, for the tokens of the prompt."""
        return self.prompt_logprobs

    @property
    def alternatives(self) -> int | None:
        """How many logprobs to give beside each token's own, or None for no logprobs."""
        raise NotImplementedError

    @property
    def lists_tokens(self) -> bool:
        """Whether the answer has an entry for each token, besides the text."""
        return self.alternatives is not None or self.return_token_ids

    @property
    def token_limit(self) -> tuple[str, int | None]:
        """The field that bounds the output, and its value."""
        return "max_tokens", self.max_tokens

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Self:
        refuse_unsupported(data)
        return super().parse(data)


class CompletionBody(GenerationBody):
    prompt: Annotated[_Prompts, BeforeValidator(_as_prompts, TextOrTokens | _Prompts)]
    logprobs: Annotated[LogprobCount | None, BeforeValidator(_as_count, LogprobCount | bool)] = None
    add_special_tokens: bool = True
    echo: bool = False
    tools: Refused = None

    @property
    def tells_of_prompt(self) -> bool:
        return self.echo or super().tells_of_prompt

    @property
    def prompt_alternatives(self) -> int | None:
        counts = self.prompt_logprobs, self.logprobs if self.echo else None
        return max((count for count in counts if count is not None), default=None)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class ChatBody(GenerationBody, ConversationBody):
    max_completion_tokens: NonNegativeInt | None = None
    logprobs: Annotated[bool, BeforeValidator(_as_flag)] = False
    top_logprobs: LogprobCount = 0
    echo: Refused = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @property
    def token_limit(self) -> tuple[str, int | None]:
        if self.max_completion_tokens is None:
            return super().token_limit
        return "max_completion_tokens", self.max_completion_tokens
