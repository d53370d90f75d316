"""One choice of a response, as its tokens arrive."""

from dataclasses import dataclass, field

from cluster.api.chat.parser import Message, MessageParser
from cluster.api.conversation import NamedTool
from cluster.api.echo import Echo
from cluster.api.schemas import ChatBody, GenerationBody
from cluster.api.served_model import ServedModel
from cluster.api.text import StopScanner
from workers.request import FinishReason, Sample


@dataclass(slots=True)
class Delta:
    """A stretch of one choice. The whole choice is its deltas joined."""

    index: int
    prompt: list[int] | None  # only in the first
    text: str = ""
    samples: list[Sample] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)
    finish: FinishReason | None = None
    echo: Echo | None = None  # only in the first
    message: Message | None = None  # the text, parsed
    chose_to_call: bool = False  # in this or an earlier one

    def extend(self, later: "Delta") -> None:
        if self.message and later.message:
            self.message.extend(later.message)
        self.chose_to_call = later.chose_to_call
        self.text += later.text
        self.samples += later.samples
        self.text_offsets += later.text_offsets
        self.finish = later.finish


class Choice:
    def __init__(
        self, index: int, prompt: list[int], body: GenerationBody, model: ServedModel
    ) -> None:
        self.tokens = 0
        self.finish: FinishReason | None = None
        self._index = index
        self._prompt = prompt
        self._lists_tokens = body.lists_tokens
        self._min_tokens = body.min_tokens
        self._shows_stop = body.include_stop_str_in_output
        self._detokenizer = model.tokenizer.detokenizer(body.skip_special_tokens)
        self._parser: MessageParser | None = None
        if isinstance(body, ChatBody):
            self._parser = model.style.parser(body, prompt)
            self._may_choose = not isinstance(body.tool_choice, NamedTool)
        self._markers: dict[int, str] = model.style.marker_texts if self._parser else {}
        self._stops = StopScanner(body.stop, self._shows_stop)
        self._characters = 0
        self._echo: Echo | None = None

    def begin_with(self, echo: Echo) -> None:
        self._echo, self._characters = echo, len(echo.text)

    def push(self, samples: list[Sample], finish: FinishReason | None) -> Delta:
        """Tokens past a stop string are dropped: the worker knows nothing of text."""
        delta = Delta(self._index, None)
        if not self.tokens:
            delta.prompt, delta.echo = self._prompt, self._echo
        for number, sample in enumerate(samples, start=1):
            self.tokens += 1
            if self._lists_tokens:
                delta.samples.append(sample)
                delta.text_offsets.append(self._characters)
            is_stop_token = finish == "stop" and number == len(samples)
            if not is_stop_token or self._shows_stop:
                delta.text += self._scan(self._text_of(sample.token))
            if self._stops.stopped:
                break
        if finish and not self._stops.stopped:
            delta.text += self._scan(self._detokenizer.flush()) + self._stops.flush()
        self.finish = delta.finish = "stop" if self._stops.stopped else finish
        if self._parser:
            delta.message = self._parser.push(delta.text, is_last=bool(delta.finish))
            has_whole_calls = bool(self._parser.calls) and not self._parser.is_cut
            delta.chose_to_call = self._may_choose and has_whole_calls
        return delta

    def _text_of(self, token: int) -> str:
        if marker := self._markers.get(token):
            return self._detokenizer.flush() + marker
        return self._detokenizer.push(token)

    def _scan(self, text: str) -> str:
        self._characters += len(text)
        return text if self.tokens < self._min_tokens else self._stops.push(text)
