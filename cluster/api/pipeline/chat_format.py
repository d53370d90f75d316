"""One model's dialects, applied to a request: the grammar that it must follow, and its parsers."""

import math
from typing import Any

from cluster.api.grammars.builders import Grammar, argument_grammars, lark
from cluster.api.openai.bodies import ChatBody
from cluster.api.openai.messages import NamedTool
from cluster.api.parsers.call_grammar import TEXT_RULE, CallGrammar, literal, text_with
from cluster.api.parsers.message_parser import MessageParser
from cluster.api.parsers.reasoning import ReasoningParser
from cluster.api.parsers.syntax import CALL_ID, LLAMA, JsonCallSyntax, calling_of, thinking_of
from cluster.api.pipeline.reasoning_state import ReasoningState, reasoning_state_after
from cluster.api.protocol.errors import ApiError
from cluster.api.tokenization.tokenizer import Tokenizer


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, tool_call_parser: str, reasoning_parser: str) -> None:
        self._tokenizer = tokenizer
        self._calling = calling = calling_of(tool_call_parser, tokenizer.chat_template)
        self._thinking = thinking_of(reasoning_parser, tokenizer.chat_template)
        markers = [*(self._thinking or ())]
        markers += (
            (calling.opening, calling.closing, calling.after_name, CALL_ID) if calling else ()
        )
        self._tokens = {m: t for m in markers if (t := tokenizer.token_of(m)) is not None}
        # A parser must see these, even where special tokens are skipped.
        self.marker_texts = {token: marker for marker, token in self._tokens.items()}
        self._text_tokens = [t for t in tokenizer.added_text_tokens() if t not in self.marker_texts]

    def reasoning_state_after(self, body: ChatBody, prompt: list[int]) -> ReasoningState:
        if not self._thinking:
            return ReasoningState.ENDED
        return reasoning_state_after(body, prompt, self._thinking, self._tokenizer)

    def reasoning_parser(
        self, thought: ReasoningState, is_structured: bool, has_grammar: bool
    ) -> ReasoningParser | None:
        if not self._thinking or (is_structured and thought is ReasoningState.ENDED):
            return None
        return ReasoningParser(
            self._thinking, thought, self._tokens if has_grammar else {}, is_structured
        )

    def call_parser(self, body: ChatBody) -> MessageParser | None:
        """It parts the answer into content and calls."""
        if not (calling := self._calling_for(body)):
            return None
        names = {tool.function.name for tool in body.tools}
        max_calls = math.inf if body.parallel_tool_calls else 1
        return MessageParser(None, False, calling, names, max_calls)

    def call_schemas(self, body: ChatBody, is_structured: bool) -> dict[str, dict[str, Any]]:
        """By name, the schemas of the functions whose arguments must fit them."""
        choice, functions = body.tool_choice, [tool.function for tool in body.tools]
        if not self._calling_for(body):
            functions = []
        elif isinstance(choice, NamedTool):
            functions = [f for f in functions if f.name == choice.function.name]
        elif choice == "auto" and not is_structured:
            functions = [f for f in functions if f.strict]
        return {f.name: {"type": "object"} | f.parameters for f in functions}

    def with_calls(self, body: ChatBody, answer: Grammar | None) -> Grammar | None:
        """A grammar for any other answer must still let the model call."""
        if not (calling := self._calling_for(body)):
            return answer
        arguments = argument_grammars(self.call_schemas(body, is_structured=bool(answer)))
        if body.tool_choice != "auto":
            if not arguments:
                raise ApiError("tool_choice", "it asks for a tool that is not in tools")
            return self._calls(body, calling, arguments).only_calls()
        if answer:
            calls = self._calls(body, calling, arguments).only_calls()
            return lark("start: @calls | @own", calls=calls, own=answer)
        # No grammar can serve these, so a strict call is only checked once it is finished.
        if not arguments or body.min_tokens or body.use_beam_search:
            return None
        if not self._tokenizer.takes_grammars:
            return None
        lax = {tool.function.name: {"type": "object"} for tool in body.tools}
        return self._calls(body, calling, argument_grammars(lax) | arguments).text_or_calls(
            self._text_tokens
        )

    def after_reasoning(self, answer: Grammar, thought: ReasoningState) -> Grammar:
        """The model may think freely first."""
        thinking = self._thinking
        if not thinking or thought is ReasoningState.ENDED:
            return answer
        ending = f"/(?s:.*)/ {literal(thinking.closing, self._tokens)}"
        rule = f"thought{'' if thinking.closing in self._tokens else '[lazy]'}: {ending}"
        first = f'{text_with(self._text_tokens)} thought "\\n\\n"?'
        if thought is ReasoningState.NOT_STARTED:
            first = f"({literal(thinking.opening, self._tokens)} {first})?"
        return lark(f"start: {first} @answer\n{rule}\n{TEXT_RULE}", answer=answer)

    def _calls(
        self, body: ChatBody, calling: JsonCallSyntax, arguments: dict[str, Grammar]
    ) -> CallGrammar:
        is_named = isinstance(body.tool_choice, NamedTool)
        # Llama's template refuses a history with several calls in one message.
        is_single = is_named or not body.parallel_tool_calls or self._calling is LLAMA
        return CallGrammar(calling, self._tokens, arguments, is_single)

    def _calling_for(self, body: ChatBody) -> JsonCallSyntax | None:
        if body.tool_choice == "none" or (body.tool_choice == "auto" and not body.tools):
            return None
        if not self._calling and body.tool_choice == "auto":
            raise ApiError(
                "tools",
                "this model has no known form for calls; set tool_choice, or serve it"
                " with --tool-call-parser",
            )
        return self._calling or LLAMA  # any model can be made to write this one
