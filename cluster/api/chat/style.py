"""One model's dialects, applied to a request: the grammar that it must follow, and its parser."""

import json
import math
import re

from cluster.api.chat.dialects import CALL_ID, LLAMA, Calling, calling_of, thinking_of
from cluster.api.chat.parser import MessageParser
from cluster.api.conversation import NamedTool
from cluster.api.errors import ApiError
from cluster.api.grammar import Grammar, lark, of_schema
from cluster.api.schemas import ChatBody
from cluster.api.tokenizer import Tokenizer

TAIL_TOKENS = 16  # of a prompt, which show whether it has opened the reasoning


class ChatStyle:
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

    def parser(self, body: ChatBody, prompt: list[int]) -> MessageParser | None:
        calling, thinking = self._calling_for(body), self._thinking
        if not (calling or thinking):
            return None
        is_thinking = bool(thinking and self._tail(prompt).endswith(thinking.opening))
        names = {tool.function.name for tool in body.tools}
        most_calls = math.inf if body.parallel_tool_calls else 1
        return MessageParser(thinking, is_thinking, calling, names, most_calls)

    def with_calls(self, body: ChatBody, answer: Grammar | None) -> Grammar | None:
        """A grammar for any other answer must still let the model call."""
        calling = self._calling_for(body)
        if calling and body.tool_choice != "auto":
            return self._calls(body, calling)
        if calling and answer:
            return lark("start: @calls | @own", calls=self._calls(body, calling), own=answer)
        return answer

    def after_reasoning(self, answer: Grammar, prompt: list[int]) -> Grammar:
        """The model may think freely first."""
        thinking, tail = self._thinking, self._tail(prompt)
        if not thinking or tail.endswith(thinking.closing):
            return answer
        ending = f"/(?s:.*)/ {self._literal(thinking.closing)}"
        thought = f"thought{'' if thinking.closing in self._tokens else '[lazy]'}: {ending}"
        first = 'thought "\\n\\n"?'
        if not tail.endswith(thinking.opening):
            first = f"({self._literal(thinking.opening)} {first})?"
        return lark(f"start: {first} @answer\n{thought}", answer=answer)

    def _calls(self, body: ChatBody, calling: Calling) -> Grammar:
        choice = body.tool_choice
        functions = [tool.function for tool in body.tools]
        if is_named := isinstance(choice, NamedTool):
            functions = [f for f in functions if f.name == choice.function.name]
        if not functions:
            raise ApiError("tool_choice", "it asks for a tool that is not in tools")
        calls, parts = [], {}
        for number, function in enumerate(functions):
            before, after = calling.call.split("ARGUMENTS")
            before = before.replace("NAME", function.name)
            calls.append(f"{self._literal(before)} @tool{number} {self._literal(after)}")
            parts[f"tool{number}"] = of_schema({"type": "object"} | function.parameters)
        more = f"({self._literal(calling.between)} call)*"
        # Llama's template refuses a history with several calls in one message.
        is_single = is_named or not body.parallel_tool_calls or self._calling is LLAMA
        body_rule = "call" if is_single else f"call {more}"
        start = f"{self._literal(calling.before)} {body_rule} {self._literal(calling.after)}"
        return lark(f"start: {start}\ncall: {' | '.join(calls)}", **parts)

    def _calling_for(self, body: ChatBody) -> Calling | None:
        if body.tool_choice == "none" or (body.tool_choice == "auto" and not body.tools):
            return None
        if not self._calling and body.tool_choice == "auto":
            raise ApiError(
                "tools",
                "this model has no known form for calls; set tool_choice, or serve it"
                " with --tool-call-parser",
            )
        return self._calling or LLAMA  # any model can be made to write this one

    def _tail(self, prompt: list[int]) -> str:
        return self._tokenizer.decode(prompt[-TAIL_TOKENS:], skip_special_tokens=False).rstrip()

    def _literal(self, text: str) -> str:
        """In Lark. A marker that is one token can be matched only by its id."""
        markers = "|".join(map(re.escape, self._tokens))
        pieces = filter(None, re.split(f"({markers})", text) if markers else [text])
        return " ".join(
            f"<[{self._tokens[piece]}]>"
            if piece in self._tokens
            else json.dumps(piece, ensure_ascii=False)
            for piece in pieces
        )
