"""Parts a model's reasoning from its answer, at the place where a grammar does."""

from cluster.api.parsers.message_parser import MessageParser, ParsedText
from cluster.api.parsers.syntax import ReasoningMarkers
from cluster.api.pipeline.reasoning_state import ReasoningState

# Lone surrogates, which no decoded text has.
_STAND_INS = ReasoningMarkers("\ud800", "\ud801")


class ReasoningParser:
    """It gives the answer as content.

    Where a marker is one token, a grammar takes only that token for it, and the same letters in
    other tokens for text. Each marker in `marker_tokens` is read in that way.
    """

    def __init__(
        self,
        thinking: ReasoningMarkers,
        thought: ReasoningState,
        marker_tokens: dict[str, int],
        is_structured: bool,
    ) -> None:
        pairs = zip(thinking, _STAND_INS, strict=True)
        stand_ins = {marker: own for marker, own in pairs if marker in marker_tokens}
        self._by_token = {marker_tokens[marker]: (marker, own) for marker, own in stand_ins.items()}
        self._markers = {ord(own): marker for marker, own in stand_ins.items()}
        self._parser = MessageParser(
            ReasoningMarkers(*(stand_ins.get(marker, marker) for marker in thinking)),
            is_reasoning=thought in (ReasoningState.OPENED, ReasoningState.IN_PROGRESS),
            syntax=None,
            names=(),
            max_calls=0,
            is_midway=thought is ReasoningState.IN_PROGRESS,
            is_structured=is_structured,
        )

    def push(self, text: str, last_token: int | None, is_last: bool) -> ParsedText:
        if last_token in self._by_token:
            marker, stand_in = self._by_token[last_token]
            text = text.removesuffix(marker) + stand_in
        parted, markers = self._parser.push(text, is_last), self._markers
        if not markers:
            return parted
        return ParsedText(parted.reasoning.translate(markers), parted.content.translate(markers))
