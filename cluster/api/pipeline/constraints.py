"""What a request promises of each answer, and the checks that a finished one must pass."""

from dataclasses import dataclass, field
from typing import Any

from cluster.api.grammars.json_schema.checks import SchemaCheck
from cluster.api.parsers.message_parser import ParsedText
from cluster.api.pipeline.reasoning_state import ReasoningState


@dataclass(frozen=True)
class OutputConstraints:
    """One for all the choices of a call."""

    thought: ReasoningState = ReasoningState.ENDED
    is_structured: bool = False
    schema: dict[str, Any] | str | None = None  # of an answer that is no call
    call_schemas: dict[str, dict[str, Any]] = field(default_factory=dict)
    names_a_function: bool = False
    requires_a_call: bool = False  # to any function

    @property
    def has_schemas(self) -> bool:
        return self.schema is not None or bool(self.call_schemas)

    @property
    def has_grammar(self) -> bool:
        return self.is_structured or bool(self.call_schemas)

    def checks(self, answer: ParsedText) -> list[SchemaCheck]:
        calls = list(answer.calls.values())
        if (self.names_a_function or self.requires_a_call) and not calls:
            return [SchemaCheck("the call", {}, "")]
        if self.schema is not None and not calls:
            return [SchemaCheck("the answer", self.schema, answer.content)]
        return [
            SchemaCheck(f"the call to {call.name}", self.call_schemas[call.name], call.arguments)
            for call in calls
            if call.name in self.call_schemas
        ]
