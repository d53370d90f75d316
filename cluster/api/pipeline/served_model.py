"""What the API knows of the model without asking a worker."""

from pathlib import Path
from typing import Any

from cluster.api.grammars.builders import as_text, asked_for, structure_of
from cluster.api.openai.bodies import ChatBody, GenerationBody
from cluster.api.openai.messages import NamedTool
from cluster.api.pipeline.chat_format import ChatFormat
from cluster.api.pipeline.constraints import OutputConstraints
from cluster.api.protocol.errors import ApiError
from cluster.api.tokenization.tokenizer import Tokenizer
from cluster.config.settings import Config
from workers.config.errors import StartupError
from workers.models.loading.files import read_json

_SAMPLING_FIELDS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


class ServedModel:
    def __init__(self, config: Config, folder: Path) -> None:
        self.names = config.model_names
        self.name = self.names[0]  # in answers and metrics
        self.tokenizer = Tokenizer(folder, config.chat_template, config.tool_call_parser)
        self.style = ChatFormat(self.tokenizer, config.tool_call_parser, config.reasoning_parser)
        path = folder / "generation_config.json"
        written = read_json(path) if path.is_file() else {}
        self._defaults = {name: written.get(name) for name in _SAMPLING_FIELDS}
        try:
            defaults = GenerationBody.parse(
                self._defaults | {"max_tokens": written.get("max_new_tokens")}
            )
        except ApiError as error:
            reason = str(error).replace("max_tokens", "max_new_tokens")
            raise StartupError(f"cannot use {path}: {reason}") from error
        self.default_max_tokens = defaults.max_tokens

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            served = " and ".join(map(repr, self.names))
            raise ApiError("model", f"this server has only {served}", status=404)

    def with_defaults(self, fields: dict[str, Any]) -> dict[str, Any]:
        return self._defaults | {name: v for name, v in fields.items() if v is not None}

    def grammar_for(self, body: GenerationBody, prompt: list[int]) -> tuple[str, str] | None:
        """The field that asks for one, and the grammar. Only a chat's depends on the prompt."""
        field, grammar = asked_for(body) or ("tools", None)
        if isinstance(body, ChatBody):
            grammar = self.style.with_calls(body, grammar)
        if not grammar:
            return None
        if not self.tokenizer.takes_grammars:
            raise ApiError(field, "this needs a tokenizer, which the model lacks")
        if isinstance(body, ChatBody):
            grammar = self.style.after_reasoning(
                grammar, self.style.reasoning_state_after(body, prompt)
            )
        return field, as_text(field, grammar)

    def contract_for(self, body: GenerationBody, prompt: list[int]) -> OutputConstraints:
        """For a body that `grammar_for` has taken."""
        _, kind, value = structure_of(body) or (None, None, None)
        schema, is_structured = value if kind == "json_schema" else None, kind is not None
        if not isinstance(body, ChatBody):
            return OutputConstraints(is_structured=is_structured, schema=schema)
        return OutputConstraints(
            thought=self.style.reasoning_state_after(body, prompt),
            is_structured=is_structured,
            schema=schema if body.tool_choice in ("auto", "none") else None,
            call_schemas=self.style.call_schemas(body, is_structured),
            names_a_function=isinstance(body.tool_choice, NamedTool),
            requires_a_call=body.tool_choice == "required",
        )
