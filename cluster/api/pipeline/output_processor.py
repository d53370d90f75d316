"""One choice of a response, as its tokens arrive."""

from dataclasses import dataclass, field, replace

from cluster.api.grammars.json_schema.checks import SchemaCheck
from cluster.api.openai.bodies import ChatBody, GenerationBody
from cluster.api.parsers.message_parser import MessageParser, ParsedText
from cluster.api.parsers.reasoning import ReasoningParser
from cluster.api.pipeline.constraints import OutputConstraints
from cluster.api.pipeline.echo import Echo
from cluster.api.pipeline.served_model import ServedModel
from cluster.api.tokenization.detokenizer import StopChecker
from workers.protocol.requests import FinishReason, Sample


@dataclass(slots=True)
class ChoiceDelta:
    """A stretch of one choice. The whole choice is its deltas joined."""

    index: int
    prompt: list[int] | None  # only in the first
    text: str = ""  # in a chat, without the markers around its reasoning
    samples: list[Sample] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)
    finish: FinishReason | None = None
    echo: Echo | None = None  # only in the first
    message: ParsedText | None = None  # the text, parsed
    chose_to_call: bool = False  # in this or an earlier one

    def extend(self, later: "ChoiceDelta") -> None:
        if self.message and later.message:
            self.message.extend(later.message)
        self.chose_to_call = later.chose_to_call
        self.text += later.text
        self.samples += later.samples
        self.text_offsets += later.text_offsets
        self.finish = later.finish


class OutputProcessor:
    def __init__(
        self,
        index: int,
        prompt: list[int],
        body: GenerationBody,
        model: ServedModel,
        contract: OutputConstraints | None = None,
    ) -> None:
        """The choices of one call can share their `contract`."""
        self._contract = contract = contract or model.contract_for(body, prompt)
        self.tokens = 0
        self.finish: FinishReason | None = None
        self._index = index
        self._prompt = prompt
        self._lists_tokens = body.lists_tokens
        self._min_tokens = body.min_tokens
        self._shows_stop = body.include_stop_str_in_output
        self._detokenizer = model.tokenizer.detokenizer(body.skip_special_tokens)
        # The text loses its reasoning, then meets the stops, and what passes is read for calls.
        self._reasoning_parser: ReasoningParser | None = None
        self._call_parser: MessageParser | None = None
        self._markers: dict[int, str] = {}
        if isinstance(body, ChatBody):
            style = model.style
            self._reasoning_parser = style.reasoning_parser(
                contract.thought, contract.is_structured, contract.has_grammar
            )
            self._call_parser = style.call_parser(body)
            if self._reasoning_parser or self._call_parser or contract.is_structured:
                self._markers = style.marker_texts
        self._reasoning = ""  # since the last delta
        self._answer = ParsedText() if contract.has_schemas else None  # so far, for its checks
        self._client_stop_tokens = body.stop_token_ids
        self._end_text = ""  # of the model's own end token, where that is shown
        self._stops = StopChecker(body.stop, self._shows_stop)
        self._characters = 0
        self._echo: Echo | None = None

    def begin_with(self, echo: Echo) -> None:
        self._echo, self._characters = echo, len(echo.text)

    def push(self, samples: list[Sample], finish: FinishReason | None) -> ChoiceDelta:
        """Tokens past a stop string are dropped: the worker knows nothing of text."""
        delta = ChoiceDelta(self._index, None)
        if not self.tokens:
            delta.prompt, delta.echo = self._prompt, self._echo
        for number, sample in enumerate(samples, start=1):
            self.tokens += 1
            if self._lists_tokens:
                delta.samples.append(sample)
                delta.text_offsets.append(self._characters)
            is_stop_token = finish == "stop" and number == len(samples)
            if not is_stop_token or self._shows_stop:
                text = self._text_of(sample.token)
                delta.text += self._scan(text, sample.token)
                if is_stop_token and sample.token not in self._client_stop_tokens:
                    self._end_text = text
            if self._stops.stopped:
                break
        if finish and not self._stops.stopped:
            delta.text += self._scan(self._detokenizer.flush(), is_last=True) + self._stops.flush()
        self.finish = delta.finish = "stop" if self._stops.stopped else finish
        if self._reasoning_parser or self._call_parser:
            self._parse(delta)
        if self._answer:
            self._remember(self._answer, delta.message or ParsedText(content=delta.text))
        return delta

    def checks(self) -> list[SchemaCheck]:
        """What it must pass, now that it has finished. `length` already says that it is cut."""
        if not self._answer or self.finish != "stop":
            return []
        answer = replace(self._answer, content=self._answer.content.removesuffix(self._end_text))
        return self._contract.checks(answer)

    def _parse(self, delta: ChoiceDelta) -> None:
        if parser := self._call_parser:
            delta.message = parser.push(delta.text, is_last=bool(delta.finish))
            has_whole_calls = bool(parser.calls) and not parser.is_cut
            delta.chose_to_call = has_whole_calls and not self._contract.names_a_function
        else:
            delta.message = ParsedText(content=delta.text)
        delta.message.reasoning, self._reasoning = self._reasoning, ""
        delta.text = delta.message.reasoning + delta.text

    @staticmethod
    def _remember(answer: ParsedText, new: ParsedText) -> None:
        calls = {index: replace(call) for index, call in new.calls.items()}  # joining alters them
        answer.extend(ParsedText(content=new.content, calls=calls))

    def _text_of(self, token: int) -> str:
        if marker := self._markers.get(token):
            return self._detokenizer.flush() + marker
        return self._detokenizer.push(token)

    def _scan(self, text: str, token: int | None = None, is_last: bool = False) -> str:
        """The part of the answer that is now safe to show."""
        self._characters += len(text)
        if self._reasoning_parser:
            parted = self._reasoning_parser.push(text, token, is_last)
            self._reasoning += parted.reasoning
            text = parted.content
        return text if self.tokens < self._min_tokens else self._stops.push(text)
