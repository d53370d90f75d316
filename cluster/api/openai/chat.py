"""`/v1/chat/completions`: from its body to a request, and from events to its JSON."""

from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt

from cluster.api.openai.bodies import GenerationBody
from cluster.api.openai.messages import ConversationBody
from cluster.api.openai.writer import Json, OpenAIWriter, encoded
from cluster.api.protocol.body import Refused
from cluster.api.protocol.events import ChoiceDelta, ToolCallDelta, Usage
from cluster.api.protocol.requests import FieldNames, GenerationRequest, OutputOptions
from cluster.api.protocol.sampling_body import LogprobCount
from cluster.api.tokenization.tokenizer import Tokenizer
from workers.protocol.requests import Sample


def _as_flag(value: object) -> object:
    return bool(value) if value in (0, 1) else value


class ChatBody(GenerationBody, ConversationBody):
    """The body of `/v1/chat/completions`."""

    max_completion_tokens: NonNegativeInt | None = None
    logprobs: Annotated[bool, BeforeValidator(_as_flag)] = False
    top_logprobs: LogprobCount = 0
    echo: Refused = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = Field(
        default=True, description="False hides the reasoning, which is still generated."
    )

    def to_request(self) -> GenerationRequest:
        limit_field, max_tokens = "max_tokens", self.max_tokens
        if self.max_completion_tokens is not None:
            limit_field, max_tokens = "max_completion_tokens", self.max_completion_tokens
        return replace(
            super().to_request(),
            conversation=self.to_conversation(self.parallel_tool_calls),
            add_special_tokens=self.add_special_tokens,
            max_tokens=max_tokens,
            field_names=FieldNames(prompt="messages", max_tokens=limit_field),
        )

    def output_options(self) -> OutputOptions:
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return replace(super().output_options(), logprobs=logprobs)


class ChatWriter(OpenAIWriter):
    """Writes a `chat.completion` object, or its chunks."""

    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, model, tokenizer)
        self._shows_reasoning = body.include_reasoning

    def stream_delta(self, delta: ChoiceDelta, usage: Usage | None) -> bytes:
        if not delta.start:
            return super().stream_delta(delta, usage)
        # The role comes alone, or OpenAI's client counts the first token's logprob twice.
        role, rest = ChoiceDelta(delta.index, delta.start), replace(delta, start=None)
        return super().stream_delta(role, usage) + super().stream_delta(rest, usage)

    def _extras(self, choices: list[ChoiceDelta]) -> Json:
        start = choices[0].start
        if start and start.echo:
            return {"prompt_logprobs": self._prompt_logprobs(start.echo)}
        return {}

    def _content(self, delta: ChoiceDelta) -> Json:
        message: Json = {"role": "assistant"} if delta.start else {}
        message["content"] = delta.text
        if delta.reasoning and self._shows_reasoning:
            message["content"] = delta.text or None
            # Clients know it by either name.
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            message["content"] = delta.text or None
            message["tool_calls"] = [self._call(*call) for call in delta.tool_calls.items()]
        return {"delta" if self._output.stream else "message": message}

    def _call(self, index: int, call: ToolCallDelta) -> Json:
        place = {"index": index} if self._output.stream else {}
        if not call.id:
            return place | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": call.id, "type": "function", "function": function}

    def _logprobs(self, delta: ChoiceDelta) -> Json:
        return {"content": [encoded(self._with_alternatives(sample)) for sample in delta.samples]}

    def _with_alternatives(self, sample: Sample) -> Json:
        others = [self._entry(*other) for other in sample.alternatives]
        return self._entry(sample.token, sample.logprob) | {"top_logprobs": others}

    def _entry(self, token: int, logprob: float | None) -> Json:
        text, data = self._token_text(token), self._tokenizer.token_bytes(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}
